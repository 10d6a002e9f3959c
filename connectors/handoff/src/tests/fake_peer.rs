//! A real engine against a peer that speaks the protocol and says untrue things.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use kvrelay_core::connector::{RequestView, Status};
use kvrelay_core::geometry::CacheLayout;
use kvrelay_core::plan::RemoteBlocks;
use kvrelay_core::{GroupId, RegionId, RemoteBlockId, RequestId, Result, TransferParams, error};
use pretty_assertions::assert_eq;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::config::Settings;
use crate::config::tests::resolve;
use crate::handle::{Handle, LeaseRef};
use crate::lab;
use crate::lab::engine::{Engine, GROUP, MODEL, Model, prompt};
use crate::secret::Nonce;
use crate::wire::{
    Address, Client, Connection, Description, EngineRequest, Listener, RankDescription,
    RankRequest, Service,
};

pub(super) const INCARNATION: Nonce = Nonce([1; 16]);

pub(super) async fn reply(connection: &mut Connection, answer: impl Serialize) -> Result<()> {
    connection.send(&Result::<_>::Ok(answer)).await
}

/// Grants every claim. Its description is JSON, so that it can be one that no builder would make.
pub(super) struct FakeDesk(pub(super) Value);

impl Service for FakeDesk {
    type Request = EngineRequest;

    async fn answer(&self, request: EngineRequest, connection: &mut Connection) -> Result<()> {
        match request {
            EngineRequest::Ping => reply(connection, INCARNATION).await,
            EngineRequest::Describe => reply(connection, &self.0).await,
            EngineRequest::Claim { .. } => reply(connection, Duration::MAX).await,
            EngineRequest::Release { .. } => reply(connection, ()).await,
        }
    }
}

enum FakeRank {
    /// Says that it holds these, and hangs up after 100 bytes of them.
    Holds(RemoteBlocks),
    AnnouncesFrame(u32),
}

impl Service for FakeRank {
    type Request = RankRequest;

    async fn answer(&self, request: RankRequest, connection: &mut Connection) -> Result<()> {
        match (self, request) {
            (Self::AnnouncesFrame(bytes), _) => connection.write(&bytes.to_be_bytes()).await,
            (Self::Holds(blocks), RankRequest::Open { .. }) => reply(connection, [blocks]).await,
            (Self::Holds(_), _) => {
                reply(connection, ()).await?;
                connection.write(&[0; 100]).await?;
                Err(error!(Stopped, "it hangs up"))
            }
        }
    }
}

fn holds(group: GroupId, tokens: Range<u32>, blocks: &[u32]) -> FakeRank {
    let blocks = blocks.iter().copied().map(RemoteBlockId::new).collect();
    FakeRank::Holds(RemoteBlocks::new(group, tokens, blocks))
}

pub(super) fn description(model: Model, address: Address) -> Description {
    let (cache, layout) = model.describe();
    Description {
        incarnation: INCARNATION,
        transport: "TcpConnector".to_owned(),
        layout: CacheLayout::new(&cache, vec![layout]).unwrap(),
        ranks: vec![RankDescription { address, transport: Vec::new() }],
    }
}

struct FakePeer {
    address: Address,
    settings: Arc<Settings>,
    _runtime: Runtime,
}

impl FakePeer {
    fn start(rank: FakeRank, falsify: impl FnOnce(&mut Value)) -> Self {
        let (settings, runtime) = (Arc::new(resolve("{}", &[]).unwrap()), Runtime::new().unwrap());
        let [desk_port, rank_port] = [(); 2].map(|()| Listener::bind(&settings, 0).unwrap());
        let mut description = json!(description(MODEL, rank_port.address.clone()));
        falsify(&mut description);
        let address = desk_port.address.clone();
        runtime.spawn(desk_port.serve(Arc::new(FakeDesk(description))));
        runtime.spawn(rank_port.serve(Arc::new(rank)));
        Self { address, settings, _runtime: runtime }
    }

    /// Promises 39 tokens of `prompt(1)`.
    fn params(&self) -> TransferParams {
        let (address, lease) = (self.address.clone(), Nonce([2; 16]));
        let handle = lab::handle(LeaseRef { address, incarnation: INCARNATION, lease });
        lab::params(handle.sign(&self.settings))
    }
}

#[test]
fn untrue_blocks_fail_the_load_with_both_values_and_touch_no_other_block() {
    let mut decoder = Engine::tcp(json!({}));
    for (rank, values) in [
        (holds(GROUP, 0..39, &[1, 2]), ["2 blocks are given", "which span 3"]),
        (holds(GROUP, 0..32, &[1, 2]), ["[0..32]", "0..39"]),
        (holds(GroupId::new(9), 0..39, &[1, 2, 3]), ["tokens []", "0..39"]),
        (holds(GROUP, 0..39, &[1, 2, 512]), ["block 512", "num_blocks is 512"]),
        (holds(GROUP, 0..39, &[1, u32::MAX, 3]), ["block 4294967295", "num_blocks is 512"]),
        (holds(GROUP, 0..u32::MAX, &[1, 2, 3]), ["0..4294967295", "1 to 1073741824"]),
        (holds(GROUP, 0..39, &[1, 2, 3]), ["after 100", "of 2496 bytes"]),
        (FakeRank::AnnouncesFrame(u32::MAX), ["4294967295 bytes", "the most is 67108864"]),
    ] {
        let peer = FakePeer::start(rank, |_| ());
        let admitted = decoder.admit(prompt(1), &peer.params());
        let error = decoder.load(&admitted).unwrap_err().to_string();
        assert!(values.iter().all(|value| error.contains(value)), "{values:?}: {error}");
        assert_eq!(error.matches("peer 127.0.0.1:").count(), 1, "{error}");
        assert_eq!(decoder.serve(admitted), 0);
        decoder.until_unpinned();
    }
    let mut prefiller = Engine::tcp(json!({}));
    assert_eq!(decoder.decode(prompt(1), &prefiller.prefill(prompt(1))), 39);
}

#[test]
fn a_peer_whose_rank_cannot_be_reached_is_not_ready() {
    // Bound but not listening, it refuses connections and keeps others off the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let rank = closed.local_addr().unwrap().to_string();
    let peer = FakePeer::start(holds(GROUP, 0..39, &[1, 2, 3]), |description| {
        description["ranks"][0]["address"] = json!(rank)
    });
    let mut decoder = Engine::tcp(json!({"peers": [peer.address]}));
    decoder.until(|decoder| match decoder.status() {
        Status::NotReady(why) => {
            why.to_string().contains(&format!("peer {rank}: cannot connect")).then_some(())
        }
        status => panic!("it reports {status:?}"),
    });
}

#[test]
fn an_impossible_description_is_refused_with_both_values() {
    const PART: &str = "/layout/ranks/0/layers/0/parts/0";
    for (pointer, value, values) in [
        ("/layout/ranks/0/regions/0", json!(u64::MAX), ["18446744073709551615", "281474976710656"]),
        ("/layout/ranks/0/regions/0", json!(1000), ["ends at byte", "has 1000 bytes"]),
        (
            "/layout/ranks/0/groups/0/num_blocks",
            json!(u32::MAX),
            ["ends at byte", "has 524288 bytes"],
        ),
        (&format!("{PART}/block_stride"), json!(u64::MAX), ["ends at byte", "has 524288 bytes"]),
        (&format!("{PART}/offset"), json!(u64::MAX), ["ends at byte", "has 524288 bytes"]),
        ("/layout/ranks", json!(vec![MODEL.describe().1; 2]), ["serves 1 ranks", "describes 2"]),
    ] {
        let peer = FakePeer::start(holds(GROUP, 0..39, &[1, 2, 3]), |description| {
            *description.pointer_mut(pointer).unwrap() = value;
        });
        let mut decoder = Engine::tcp(json!({"peers": [peer.address]}));
        let error = decoder.until_unhealthy().to_string();
        assert!(values.iter().all(|value| error.contains(value)), "{pointer}: {error}");
        assert_eq!(decoder.decode(prompt(1), &peer.params()), 0);
    }
}

#[test]
fn a_prefiller_sends_no_byte_beyond_the_lease() {
    const PAGE: u64 = 1024;
    let mut prefiller = Engine::tcp(json!({}));
    let settings = Arc::new(resolve("{}", &[]).unwrap());
    let at = Handle::find(&prefiller.prefill(prompt(1)), "TcpConnector", &settings).0.unwrap().at;
    Runtime::new().unwrap().block_on(async {
        let desk = Client::new(at.address, settings.clone());
        let mut description: Description = desk.call(&EngineRequest::Describe).await.unwrap();
        let rank = Client::new(description.ranks.remove(0).address, settings);
        // The lease has blocks 511, 509 and 507.
        for (region, offset, len, sent) in [
            (0, 510 * PAGE, 1, 0),
            (0, 509 * PAGE, PAGE + 1, 0),
            (0, 512 * PAGE, 1, 0),
            (0, u64::MAX, 2, 0),
            (0, 511 * PAGE, u64::MAX, 0),
            (1, 511 * PAGE, 1, 0),
            (0, 511 * PAGE, PAGE, PAGE as usize),
        ] {
            let runs = vec![(RegionId::new(region), offset, len)];
            let ((), mut exchange) =
                rank.begin(&RankRequest::Read { lease: at.lease, runs }).await.unwrap();
            let mut page = vec![0; len.min(PAGE) as usize];
            assert_eq!(exchange.fill(&mut page).await, Ok(sent), "{len} at {offset}");
        }
    });
}

#[test]
fn a_rank_serves_no_lease_under_a_handle_that_was_remade_for_another_prompt() {
    let (mut prefiller, mut decoder) = (Engine::tcp(json!({})), Engine::tcp(json!({})));
    assert_eq!(decoder.decode(prompt(3), &prefiller.prefill(prompt(3))), 39);
    let (settings, params) = (resolve("{}", &[]).unwrap(), prefiller.prefill(prompt(1)));
    let other = RequestView::new(
        RequestId::new(1),
        String::new(),
        MODEL.describe().0.identity(),
        prompt(2),
        params.clone(),
    );
    let handle = Handle {
        prefix: other.key(39).unwrap(),
        ..Handle::find(&params, "TcpConnector", &settings).0.unwrap()
    };
    assert_eq!(
        decoder
            .decode(prompt(2), &params.with_text(TransferParams::HANDLES, handle.sign(&settings))),
        0
    );

    // The decoder may have heard of the refused claim in time. The rank refuses by itself.
    let settings = Arc::new(settings);
    Runtime::new().unwrap().block_on(async {
        let desk = Client::new(handle.at.address, settings.clone());
        let mut description: Description = desk.call(&EngineRequest::Describe).await.unwrap();
        let rank = Client::new(description.ranks.remove(0).address, settings);
        let open = RankRequest::Open { lease: handle.at.lease, prefix: handle.prefix };
        let error = rank.call::<Vec<RemoteBlocks>>(&open).await.unwrap_err().to_string();
        assert!(error.ends_with("the lease is for another prompt"), "{error}");
    });
}

#[test]
fn a_description_does_not_grow_with_the_pool() {
    let [small, large] = [1000, 1_000_000].map(|blocks| {
        let address = Address { host: "127.0.0.1".to_owned(), port: 5600 };
        rmp_serde::to_vec(&description(Model { blocks, ..MODEL }, address)).unwrap().len()
    });
    // The number of blocks and the region's size may each take a wider integer.
    assert!(large <= small + 2 * 4, "{small} bytes grow to {large}");
}
