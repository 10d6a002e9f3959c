//! The publisher against peers that misbehave. `python/tests/contract` has it against libzmq.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use kvrelay_core::events::CacheEvent;
use kvrelay_zmq::{Publisher, PublisherConfig};
use serde_json::{Value, json};

const PATIENCE: Duration = Duration::from_secs(60);

fn try_start(mut keys: Value) -> kvrelay_core::Result<Publisher> {
    keys.as_object_mut().unwrap().entry("endpoint").or_insert("tcp://127.0.0.1:0".into());
    Publisher::start(&PublisherConfig::from_json(&keys.to_string())?)
}

fn event(change: Value) -> CacheEvent {
    serde_json::from_value(json!({"connector": "disk", "medium": "Storage", "change": change}))
        .unwrap()
}

fn stored(tokens: Vec<u32>) -> CacheEvent {
    event(json!({"Stored": {
        "group": 1, "retention": {"Window": 9}, "hashes": [[9, 0, 0, 0, 0, 0, 0, 1, 2], [3]], "parent": [4],
        "first_token": 2, "block_size": 2, "tokens": tokens, "lookahead": [14], "adapter": "sql",
    }}))
}

struct Peer(TcpStream);

impl Peer {
    fn greet(stream: TcpStream, kind: &str) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut peer = Self(stream);
        peer.write(&[&b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x01NULL"[..], &[0; 48]].concat());
        let ready = [b"\x05READY\x0bSocket-Type\0\0\0", &[kind.len() as u8][..], kind.as_bytes()];
        peer.write(&[&[4, ready.concat().len() as u8], &ready.concat()[..]].concat());
        peer.read(64);
        assert!(peer.message()[0].starts_with(b"\x05READY"));
        peer
    }

    /// The answer to a ping shows that the subscription before it has been read.
    fn subscribe(address: Option<SocketAddr>, topic: &[u8]) -> Self {
        let mut peer = Self::greet(TcpStream::connect(address.unwrap()).unwrap(), "SUB");
        peer.write(&[&[0, topic.len() as u8 + 1, 1], topic].concat());
        peer.ping();
        peer
    }

    fn ping(&mut self) {
        self.write(b"\x04\x08\x04PING\0\0x");
        assert_eq!(self.message(), [b"\x04PONGx"]);
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    fn read(&mut self, count: u64) -> Vec<u8> {
        let mut bytes = vec![0; count as usize];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn message(&mut self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        loop {
            let flags = self.read(1)[0];
            let length = number(&self.read(if flags & 2 == 0 { 1 } else { 8 }));
            frames.push(self.read(length));
            if flags & 1 == 0 {
                return frames;
            }
        }
    }

    /// The numbers of the batches that a replay from `first` gives.
    fn replay(&mut self, first: u64) -> Vec<u64> {
        self.write(&[&[1, 0, 0, 8], &first.to_be_bytes()[..]].concat());
        std::iter::repeat_with(|| number(&self.message()[2]))
            .take_while(|n| *n != u64::MAX)
            .collect()
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

#[test]
fn a_batch_has_the_fields_of_vllm() {
    let publisher = try_start(json!({"topic": "kv@a", "data_parallel_rank": 3})).unwrap();
    let [mut ours, mut other] =
        [&b"kv"[..], b"kv@b"].map(|topic| Peer::subscribe(publisher.address(), topic));
    let removed = event(json!({"Removed": {"group": 1, "hashes": [[3]]}}));
    let cleared = event(json!("Cleared"));
    publisher.publish(&[]);
    publisher.publish(&[stored(vec![10, 11, 12, 13]), removed, cleared.clone(), cleared]);

    let [topic, sequence, batch] = &ours.message()[..] else { panic!("not three frames") };
    assert_eq!((&topic[..], &sequence[..]), (&b"kv@a"[..], &[0; 8][..]));
    let (_, events, rank): (f64, Value, u16) = rmp_serde::from_slice(batch).unwrap();
    let expected = json!([
        {"type": "BlockStored", "block_hashes": [258, 3], "parent_block_hash": 4, "token_ids": [10, 11, 12, 13],
         "block_size": 2, "lora_id": null, "medium": "STORAGE", "lora_name": "sql", "group_idx": 1,
         "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 9,
         "lookahead_token_ids": [[12], [14]]},
        {"type": "BlockRemoved", "block_hashes": [3], "medium": "STORAGE", "group_idx": 1},
        {"type": "AllBlocksCleared"},
    ]);
    assert_eq!((events, rank), (expected, 3));
    assert!(publisher.flush(PATIENCE));
    other.ping();
}

#[test]
fn a_subscriber_that_stops_reading_holds_nothing_up_and_sees_a_gap() {
    const BATCHES: u64 = 100;
    let keys = json!({"buffer_bytes": 1.2e6, "replay_endpoint": "tcp://127.0.0.1:0"});
    let publisher = try_start(keys).unwrap();
    let [mut stalled, mut keen] = [(); 2].map(|()| Peer::subscribe(publisher.address(), b""));
    // Each is 0.5 MB, and together they are far more than a socket's buffers hold.
    let events = [stored(vec![u32::MAX; 100_000])];
    for sequence in 0..BATCHES {
        publisher.publish(&events);
        assert_eq!(number(&keen.message()[1]), sequence);
    }
    assert!(!publisher.flush(Duration::ZERO));
    let missed = std::iter::repeat_with(|| number(&stalled.message()[1]));
    assert!(missed.take_while(|sequence| sequence + 1 < BATCHES).count() < BATCHES as usize / 2);

    let replay = TcpStream::connect(publisher.replay_address().unwrap()).unwrap();
    assert_eq!(Peer::greet(replay, "DEALER").replay(0), [BATCHES - 2, BATCHES - 1]);
}

#[test]
fn malformed_input_costs_its_sender_alone() {
    let keys = json!({"buffer_steps": 3, "replay_endpoint": "tcp://127.0.0.1:0"});
    let publisher = try_start(keys).unwrap();
    (0..5).for_each(|_| publisher.publish(&[event(json!("Cleared"))]));
    let dial = || TcpStream::connect(publisher.replay_address().unwrap()).unwrap();

    let (mut stranger, mut boaster) = (Peer(dial()), Peer::greet(dial(), "DEALER"));
    stranger.write(&[b'G'; 64]);
    boaster.write(&[&[2][..], &[0xff; 5000]].concat());
    for Peer(mut stream) in [stranger, boaster] {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let end = stream.read_to_end(&mut Vec::new()).map_err(|cause| cause.kind());
        assert!(matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }

    let mut router = Peer::greet(dial(), "DEALER");
    router.write(b"\0\x03bad");
    assert_eq!(
        [0, 4, u64::MAX].map(|first| router.replay(first)),
        [vec![2, 3, 4], vec![4], vec![]]
    );
}

#[test]
fn it_dials_a_subscriber_again_that_has_hung_up() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("tcp://{}", listener.local_addr().unwrap());
    let publisher = try_start(json!({"endpoint": endpoint, "connect": true})).unwrap();
    drop(listener.accept());
    let mut subscriber = Peer::greet(listener.accept().unwrap().0, "SUB");
    assert!(!publisher.wait_for_subscriber(Duration::ZERO));
    subscriber.write(&[0, 1, 1]);
    assert!(publisher.wait_for_subscriber(PATIENCE));
    publisher.publish(&[event(json!("Cleared"))]);
    assert_eq!(number(&subscriber.message()[1]), 0);
}

#[test]
fn a_bad_config_is_refused_with_its_cause() {
    let first = try_start(json!({})).unwrap();
    let taken = format!("tcp://{}", first.address().unwrap());
    for (keys, cause) in [
        (json!({"endpoint": "ipc:///kv"}), "endpoint: `ipc:///kv` is not tcp://HOST:PORT"),
        (json!({"replay_endpoint": taken}), "replay_endpoint: cannot listen on 127.0.0.1"),
        (json!({"connect": true}), "it must name a host and a port"),
        (
            json!({"endpoint": "tcp://127.0.0.1:65535", "data_parallel_rank": 1}),
            "no port for rank 1",
        ),
        (json!({"buffer_steps": 0}), "buffer_steps"),
        (json!({"topics": "kv"}), "the nearest is `topic`"),
    ] {
        let refusal = try_start(keys).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
