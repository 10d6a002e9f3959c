//! Each limit on a message admits what it promises, and refuses more without allocating for it.

use std::sync::Arc;

use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::{RegionId, Result};
use kvrelay_testing_handoff::allocations::{Counting, measure};
use kvrelay_testing_handoff::engine::{MODEL, Model};
use pretty_assertions::assert_eq;
use serde::de::IgnoredAny;

use super::limits::{MAX_NESTING, MAX_RANKS, MAX_REPLY_BYTES, MAX_REQUEST_BYTES, decode};
use super::{
    Address, Client, Connection, EngineDescription, EngineRequest, Listener, RankDescription,
    RankRequest, Service,
};
use crate::config::tests::resolve;
use crate::secret::Nonce;
use crate::tcp::{NAME, RUNS_PER_REQUEST};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Room for an error's text and a task, but not for a buffer.
const LITTLE: usize = 4096;

fn rank_description() -> RankDescription {
    let address = Address { host: "127.0.0.1".to_owned(), port: 5600 };
    RankDescription { address, transport: Vec::new() }
}

#[test]
fn the_largest_read_fits_a_request() {
    let runs = vec![(RegionId::new(u32::MAX), u64::MAX, u64::MAX); RUNS_PER_REQUEST];
    let request = rmp_serde::to_vec(&RankRequest::Read { lease: Nonce([0; 16]), runs }).unwrap();
    assert!(request.len() <= MAX_REQUEST_BYTES, "{}", request.len());
}

#[test]
fn a_reply_is_refused_by_its_length() {
    struct Oversized;
    impl Service for Oversized {
        type Request = EngineRequest;

        async fn answer(&self, request: EngineRequest, connection: &mut Connection) -> Result<()> {
            match request {
                EngineRequest::Ping => connection.reply(Ok(())).await,
                _ => connection.write(&(MAX_REPLY_BYTES as u32 + 1).to_be_bytes()).await,
            }
        }
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let settings = Arc::new(resolve("{}", &[]).unwrap());
    let listener = Listener::bind(&settings, 0).unwrap();
    let client = Client::new(listener.address.clone(), settings);
    runtime.spawn(listener.serve(Arc::new(Oversized)));
    runtime.block_on(client.call::<()>(&EngineRequest::Ping)).unwrap();
    let (reply, allocated) =
        measure(|| runtime.block_on(client.call::<()>(&EngineRequest::Describe)));
    let error = reply.unwrap_err().to_string();
    assert!(error.ends_with("a frame has 67108865 bytes, and the most is 67108864"), "{error}");
    assert!(allocated < LITTLE, "{allocated}");
}

#[test]
fn ranks_are_refused_by_their_number() {
    let (cache, rank) = MODEL.describe();
    let address = rank_description();
    let description = |described: usize, served: usize| {
        let layout = (cache.identity(), 1, vec![&rank; described]);
        rmp_serde::to_vec(&(Nonce([1; 16]), NAME, layout, vec![&address; served])).unwrap()
    };
    let limit: EngineDescription = decode(&description(MAX_RANKS, MAX_RANKS)).unwrap();
    assert_eq!(limit.layout.ranks().len(), 1024);
    assert!(CacheLayout::new(&cache, vec![rank.clone(); MAX_RANKS + 1]).is_err());

    let (_, one_rank) = measure(|| decode::<EngineDescription>(&description(1, 1)).unwrap());
    for bytes in [description(MAX_RANKS + 1, 1), description(1, MAX_RANKS + 1)] {
        let (decoded, allocated) = measure(|| decode::<EngineDescription>(&bytes));
        assert_eq!(decoded.unwrap_err().to_string(), "it has 1025 ranks, and the most is 1024");
        assert!(allocated < one_rank + LITTLE, "{allocated}");
    }
}

#[test]
fn nesting_is_refused_at_its_first_level_too_many() {
    let nested = |levels| [vec![0x91; levels], vec![0]].concat();
    assert!(decode::<IgnoredAny>(&nested(MAX_NESTING)).is_ok());
    assert!(decode::<IgnoredAny>(&nested(MAX_NESTING + 1)).is_err());

    // A struct may come as a map, and the value of an unknown key may be anything.
    let hidden = [&b"\x81\xa1?"[..], &nested(MAX_REQUEST_BYTES)].concat();
    let (decoded, allocated) = measure(|| decode::<EngineDescription>(&hidden));
    assert_eq!(
        (decoded.unwrap_err().to_string(), allocated),
        ("depth limit exceeded".to_owned(), 0)
    );
}

#[test]
fn a_description_does_not_grow_with_the_pool() {
    let [small, large] = [1000, 1_000_000].map(|blocks| {
        let (cache, rank) = Model { blocks, ..MODEL }.describe();
        let description = EngineDescription {
            incarnation: Nonce([1; 16]),
            transport: NAME.to_owned(),
            layout: CacheLayout::new(&cache, vec![rank]).unwrap(),
            ranks: vec![rank_description()],
        };
        rmp_serde::to_vec(&description).unwrap().len()
    });
    // The number of blocks and the region's size may each take a wider integer.
    assert!(large <= small + 2 * 4, "{small} bytes grow to {large}");
}
