//! The offload tier, against `memcpy` of the same pages on as many threads, or against itself.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::time::Duration;

use kvrelay::TransferParams;
use serde_json::json;

use super::{KEPT_BYTES, KEPT_TOKENS};
use crate::Outcome;
use crate::engine::Engine;
use crate::measure::{Times, timed};
use crate::pool::{Pool, Shape, dense, time_memcpy};

/// Long enough for a save to reach the executor's threads, and a small part of its time.
const SAVE_HEAD_START: Duration = Duration::from_millis(2);

/// A tier with room for just so many `prompts`. A new one then evicts another, as in a full tier.
fn tier(pool: &Pool, prompts: u64) -> Outcome<Engine<'_>> {
    let bytes = prompts * KEPT_BYTES + (8 << 20);
    let extra = json!({"cpu_bytes_to_use": bytes, "eviction_policy": "lru"});
    Engine::start(pool, "OffloadingConnector", extra)
}

fn save_one(engine: &mut Engine<'_>, text: u32) -> Outcome<Duration> {
    let before = engine.counted("bytes_saved");
    let time = timed(|| {
        let _no_params = engine.compute(text, TransferParams::default())?;
        engine.settle();
        Ok(())
    })?;
    check_saved(engine, before, KEPT_BYTES)?;
    Ok(time)
}

fn check_saved(engine: &Engine<'_>, before: u64, expected: u64) -> Outcome<()> {
    match engine.counted("bytes_saved") - before {
        saved if saved == expected => Ok(()),
        saved => Err(format!("{saved} bytes were saved, and {expected} should have been").into()),
    }
}

pub(super) fn save() -> Outcome<Times> {
    let pool = Pool::filled(Shape::PLAIN, 1)?;
    let (pages, page_bytes) = (pool.pages(0, KEPT_TOKENS), pool.shape.page_bytes());
    let (_buffer, runs) = dense(pages.len(), page_bytes)?;
    let (mut engine, mut text) = (tier(&pool, 1)?, 0);
    let ours = || {
        text += 1;
        save_one(&mut engine, text)
    };
    let baseline = || {
        // SAFETY: both are lists of whole pages, and no job runs.
        Ok(unsafe { time_memcpy(&pages, &runs, page_bytes) })
    };
    let times = Times::compare(ours, baseline)?;
    engine.load(text, TransferParams::default(), KEPT_TOKENS)?;
    Ok(times)
}

pub(super) fn load() -> Outcome<Times> {
    let pool = Pool::filled(Shape::PLAIN, 1)?;
    let (pages, page_bytes) = (pool.pages(0, KEPT_TOKENS), pool.shape.page_bytes());
    let (_buffer, runs) = dense(pages.len(), page_bytes)?;
    let mut engine = tier(&pool, 1)?;
    save_one(&mut engine, 0)?;
    Times::compare(
        || engine.load(0, TransferParams::default(), KEPT_TOKENS),
        // SAFETY: both are lists of whole pages, and no job runs.
        || Ok(unsafe { time_memcpy(&runs, &pages, page_bytes) }),
    )
}

/// A load that arrives while another prompt is being saved, against the same load alone.
pub(super) fn load_while_saving() -> Outcome<Times> {
    let pool = Pool::filled(Shape::PLAIN, 1)?;
    let saved_table = pool.second_table();
    let (engine, mut text) = (RefCell::new(tier(&pool, 2)?), 0);
    save_one(&mut engine.borrow_mut(), 0)?;
    let load = |engine: &mut Engine<'_>| engine.load(0, TransferParams::default(), KEPT_TOKENS);
    let busy = || {
        let engine = &mut *engine.borrow_mut();
        let before = engine.counted("bytes_saved");
        text += 1;
        let _no_params = engine.compute_in(saved_table.clone(), text, TransferParams::default())?;
        std::thread::sleep(SAVE_HEAD_START);
        // The save must be unfinished when the load arrives, and must finish in the end.
        engine.step();
        check_saved(engine, before, 0)?;
        let time = load(engine)?;
        check_saved(engine, before, KEPT_BYTES)?;
        Ok(time)
    };
    Times::compare(busy, || load(&mut engine.borrow_mut()))
}
