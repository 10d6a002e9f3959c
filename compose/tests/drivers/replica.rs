//! Replicas agree on each hit, and tell a transfer's end only when no rank touches its blocks.

use std::ops::Range;
use std::time::{Duration, Instant};

use kvrelay::*;
use pretty_assertions::assert_eq;

use crate::rig::{self, Memory, RECURRENT, STALE};

const OFFLOAD: &str = r#"{"kv_connector": "OffloadingConnector",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 1e6, "block_size": 8}}"#;
const WINDOW: &[Retention] = &[Retention::Full, Retention::Window(6)];

struct Engine {
    replicas: Vec<Replica>,
    memories: Vec<Memory>,
}

impl Engine {
    fn start(config: &str, groups: &[Retention]) -> Result<Self> {
        let cache = rig::cache(groups, 64).with_prefix_cache().resuming_at_multiples_of(4)?;
        let stack = Stack::from_json(config, &cache)?;
        let start = |rank| {
            let (memory, registered) = Memory::register(&cache);
            (memory, Worker::new(&stack, &cache, RankId::new(rank), registered).unwrap())
        };
        let (memories, workers): (_, Vec<_>) = (0..2).map(start).unzip();
        let hellos = Vec::from_iter(workers.iter().map(Worker::hello));
        let replicas =
            workers.into_iter().map(|it| Replica::new(&stack, &cache, it, hellos.clone()));
        Ok(Self { replicas: replicas.collect::<Result<_>>()?, memories })
    }

    fn on_all<T: PartialEq + std::fmt::Debug>(&mut self, call: impl FnMut(&mut Replica) -> T) -> T {
        let [first, second]: [T; 2] =
            Vec::from_iter(self.replicas.iter_mut().map(call)).try_into().unwrap();
        assert_eq!(first, second);
        first
    }

    fn round(&mut self) -> Result<Vec<(TransferId, Outcome)>> {
        let messages = Vec::from_iter(self.replicas.iter_mut().map(Replica::begin_round));
        self.on_all(|replica| replica.end_round(messages.clone(), || Ok(())))
    }

    /// The outcomes of the rounds until no work is pending.
    fn settle(&mut self) -> Vec<Outcome> {
        let (mut outcomes, deadline) = (Vec::new(), Instant::now() + Duration::from_secs(60));
        while self.on_all(|replica| replica.has_pending_work()) {
            assert!(Instant::now() < deadline, "work stays pending after {outcomes:?}");
            outcomes.extend(self.round().unwrap().into_iter().map(|(_, outcome)| outcome));
            std::thread::yield_now();
        }
        outcomes
    }

    /// Saves 16 tokens, whose blocks are filled with their ids.
    fn save(&mut self, tables: [Range<u32>; 2]) {
        for (group, table) in tables.iter().enumerate() {
            for (memory, block) in
                self.memories.iter().flat_map(|it| table.clone().map(move |n| (it, n)))
            {
                memory.write(group, block, [block as u8; 4]);
            }
        }
        self.on_all(|replica| replica.save("a", prompt(), &[], 16, &blocks(&tables)));
        assert_eq!(self.settle(), [Outcome::SaveEnded]);
    }

    fn lookup(&mut self, local_tokens: u32, expected: u32) -> TransferId {
        let id = self.on_all(|replica| {
            replica.lookup("b", prompt(), Default::default(), local_tokens, u32::MAX)
        });
        assert_eq!(self.settle(), [Outcome::Hit(expected)]);
        id
    }
}

fn prompt() -> Prompt {
    Prompt::new(Vec::from_iter(0..18))
}

fn blocks(tables: &[Range<u32>; 2]) -> Vec<Vec<BlockId>> {
    tables.iter().map(|table| table.clone().map(BlockId::new).collect()).collect()
}

fn filled(ids: Range<u8>) -> Vec<u8> {
    ids.flat_map(|id| [id; 4]).collect()
}

#[test]
fn a_hit_after_the_engine_s_own_fills_whole_blocks_on_every_rank() {
    let mut engine = Engine::start(OFFLOAD, WINDOW).unwrap();
    engine.save([0..4, 10..13]);
    let id = engine.lookup(4, 16);
    engine.on_all(|replica| replica.load(id, &blocks(&[20..23, 30..32])));
    assert_eq!(engine.settle(), [Outcome::Loaded]);
    for memory in &engine.memories {
        assert_eq!(
            (memory.read(0, 20..23), memory.read(1, 30..32)),
            (filled(1..4), filled(11..13))
        );
    }
    let stats = engine.replicas[0].scheduler().unwrap().stats();
    let usage = &stats.usage;
    assert_eq!(
        [usage.local_compute, usage.local_cache_hit, usage.external_kv_transfer],
        [2, 4, 12]
    );
    assert_eq!(stats.pins, 0);
}

#[test]
fn a_window_that_starts_inside_a_chunk_is_kept() {
    let config = OFFLOAD.replace("8}", r#"8, "offload_prompt_only": false}"#);
    let mut engine = Engine::start(&config, WINDOW).unwrap();
    // The window's blocks have the tokens 4..12, and a hit at 8 would need 3..8.
    engine.on_all(|it| {
        it.save("a", Prompt::new(Vec::from_iter(0..13)), &[], 12, &blocks(&[0..3, 10..12]))
    });
    assert_eq!(engine.settle(), [Outcome::SaveEnded]);
    engine.lookup(0, 12);
}

#[test]
fn a_state_is_the_one_block_of_its_group() {
    let mut engine = Engine::start(OFFLOAD, RECURRENT).unwrap();
    engine.save([0..4, 7..8]);
    let id = engine.lookup(0, 16);
    engine.on_all(|replica| replica.load(id, &blocks(&[20..24, 9..10])));
    assert_eq!(engine.settle(), [Outcome::Loaded]);
    assert_eq!(engine.memories[1].read(1, 9..10), [7; 4]);
}

#[test]
fn a_load_waits_for_the_device_and_a_released_one_ends_only_with_its_jobs() {
    let mut engine = Engine::start(OFFLOAD, WINDOW).unwrap();
    engine.save([0..4, 10..13]);
    let id = engine.lookup(0, 16);
    engine.on_all(|replica| replica.load(id, &blocks(&[20..24, 30..32])));
    let messages = Vec::from_iter(engine.replicas.iter_mut().map(Replica::begin_round));
    let (device_is_done, wait) = std::sync::mpsc::channel();
    engine.replicas[0].end_round(messages.clone(), || Ok(())).unwrap();
    engine.replicas[1].end_round(messages, move || wait.recv().unwrap()).unwrap();
    for _ in 0..1000 {
        assert_eq!(engine.round(), Ok(vec![]));
    }
    assert_eq!(engine.memories[1].read(0, 20..24), [STALE; 16]);

    engine.on_all(|replica| replica.release(id));
    device_is_done.send(Ok(())).unwrap();
    assert!(matches!(engine.settle()[..], [Outcome::LoadFailed(_)]));
    assert_eq!(engine.replicas[0].scheduler().unwrap().stats().pins, 0);
}

#[test]
fn misuse_on_all_ranks_is_an_outcome_and_on_one_rank_an_error_on_all() {
    let mut engine = Engine::start(OFFLOAD, WINDOW).unwrap();
    engine.on_all(|replica| replica.lookup("empty", Prompt::new([]), Default::default(), 0, 0));
    engine.on_all(|replica| replica.save("long", prompt(), &[], 99, &blocks(&[0..1, 0..1])));
    engine.on_all(|replica| replica.save("shifted", prompt(), &[], 8, &blocks(&[0..4, 0..1])));
    engine.on_all(|replica| replica.save("outside", prompt(), &[], 8, &blocks(&[63..65, 0..1])));
    use Outcome::{Hit, SaveRefused};
    assert!(matches!(
        engine.settle()[..],
        [Hit(0), SaveRefused(_), SaveRefused(_), SaveRefused(_)]
    ));
    engine.save([0..4, 10..13]);
    let id = engine.lookup(0, 16);
    engine.on_all(|replica| replica.load(id, &blocks(&[20..21, 30..32])));
    let [Outcome::LoadFailed(error)] = &engine.settle()[..] else { panic!("it has loaded") };
    assert!(error.to_string().contains("no block at place 0"), "{error}");

    let id = engine.lookup(0, 16);
    engine.replicas[0].load(id, &blocks(&[20..24, 30..32]));
    engine.replicas[1].load(id, &blocks(&[21..25, 30..32]));
    assert!(engine.round().unwrap_err().to_string().contains("rank 1 has made other calls"));
}

#[test]
fn a_reset_forgets() {
    let mut engine = Engine::start(OFFLOAD, WINDOW).unwrap();
    engine.save([0..4, 10..13]);
    engine.on_all(|replica| replica.reset(rig::identity().private()));
    engine.lookup(0, 0);
}

#[test]
fn a_prefiller_keeps_its_blocks_until_a_decoder_has_loaded_them() {
    let start = || {
        Engine::start(r#"{"kv_connector": "TcpConnector", "kv_role": "kv_both"}"#, RECURRENT)
            .unwrap()
    };
    let (mut prefiller, mut decoder) = (start(), start());
    prefiller.save([0..4, 7..8]);
    let hand_off = |replica: &mut Replica| {
        replica.hand_off("a", prompt(), TransferParams::for_prefill(), 16, &blocks(&[0..4, 7..8])).1
    };
    let params = Vec::from_iter(prefiller.replicas.iter_mut().map(hand_off));
    let [Some(params), None] = &params[..] else { panic!("only rank 0 has params: {params:?}") };
    for _ in 0..100 {
        assert_eq!(prefiller.round(), Ok(vec![]));
    }
    std::thread::scope(|scope| {
        let prefilling = scope.spawn(|| prefiller.settle());
        let id =
            decoder.on_all(|replica| replica.lookup("b", prompt(), params.clone(), 0, u32::MAX));
        assert_eq!(decoder.settle(), [Outcome::Hit(16)]);
        decoder.on_all(|replica| replica.load(id, &blocks(&[20..24, 9..10])));
        assert_eq!(decoder.settle(), [Outcome::Loaded]);
        assert_eq!(prefilling.join().unwrap(), [Outcome::SaveEnded]);
    });
    let memory = &decoder.memories[1];
    assert_eq!((memory.read(0, 20..24), memory.read(1, 9..10)), (filled(0..4), vec![7; 4]));
}
