//! Processes that share a segment are killed or frozen at random. They use the store directly, so no
//! checksum can hide a wrong byte.

use std::io::{Read as _, Write as _};
use std::ops::ControlFlow;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use kvrelay_store::{BlockStore, Delivery, ObjectName, Read, Write};
use rustix::process::{Pid, Signal, kill_process};

use super::Segment;

const URL: &str = "KVRELAY_TEST_SEGMENT";
const KILLS: usize = 1000;
/// With objects of 30 KB on average, that is twice what the segment holds.
const NAMES: u8 = 250;
const READY: u8 = 1;

/// Each object has one byte throughout, from which its length follows.
fn object(name: u8, fill: u8) -> Write {
    Write::new(ObjectName::from_bytes([name; 32]), vec![fill; length(name, fill)])
}

fn length(name: u8, fill: u8) -> usize {
    1 + usize::from(name ^ fill).pow(2) * 3 / 2
}

fn check(name: u8, bytes: &[u8]) {
    assert!(bytes.iter().all(|byte| *byte == bytes[0]) && bytes.len() == length(name, bytes[0]));
}

async fn one_call(store: &dyn BlockStore) -> kvrelay::Result<()> {
    let name = fastrand::u8(..NAMES);
    let read = Read::new(ObjectName::from_bytes([name; 32]), 0..u64::MAX);
    match fastrand::u8(..10) {
        0 => store.delete(&[read.name]).await,
        1..5 => {
            store
                .put((0..8).map(|_| object(fastrand::u8(..NAMES), fastrand::u8(..))).collect())
                .await
        }
        _ => {
            let delivery = Delivery::new(vec![read], move |bytes| {
                bytes.inspect(|bytes| check(name, bytes));
                ControlFlow::Continue(())
            });
            store.deliver(delivery).await
        }
    }
}

struct User(Child);

impl User {
    /// Returns when the process has made some calls.
    fn start(segment: &Segment, in_own_pid_namespace: bool) -> Self {
        let mut command = Command::new(if in_own_pid_namespace { "unshare" } else { "env" });
        if in_own_pid_namespace {
            command.args(["--map-root-user", "--pid", "--kill-child"]);
        }
        command
            .arg(std::env::current_exe().unwrap())
            .args(["shm::kills::a_thousand", "--nocapture"]);
        let mut user =
            Self(command.env(URL, segment.url()).stdout(Stdio::piped()).spawn().unwrap());
        user.wait_for_progress();
        user
    }

    fn wait_for_progress(&mut self) {
        let mut byte = [0];
        while byte != [READY] {
            self.0.stdout.as_mut().unwrap().read_exact(&mut byte).expect("a process has failed");
        }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn assert_alive(&mut self) {
        assert_eq!(self.0.try_wait().unwrap(), None, "a process has failed");
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
        // A process in a PID namespace dies after `unshare` does, and its output ends then.
        let _ = self.0.stdout.take().map(|mut rest| rest.read_to_end(&mut Vec::new()));
    }
}

async fn use_until_killed(url: &str) {
    let store = kvrelay_store::open(url).unwrap();
    for call in 1u64.. {
        match one_call(&*store).await {
            Err(error) if !error.to_string().contains("a frozen process") => panic!("{error}"),
            _ if call == 5 => std::io::stdout().write_all(&[READY, b'\n']).unwrap(),
            _ => {}
        }
    }
}

#[tokio::test]
async fn a_thousand_kills_leave_no_lock_no_wrong_byte_and_no_lost_room() {
    if let Ok(url) = std::env::var(URL) {
        return use_until_killed(&url).await;
    }
    let (segment, mut rng) = (Segment::created(), fastrand::Rng::with_seed(0));
    let (capacity, survivor) = (Segment::created().capacity().await, segment.open());
    let mut users = Vec::from_iter((0..4).map(|nth| User::start(&segment, nth % 2 == 0)));
    for _ in 0..KILLS {
        std::thread::sleep(Duration::from_micros(rng.u64(..2000)));
        users.iter_mut().for_each(User::assert_alive);
        drop(users.swap_remove(rng.usize(..4)));
        // This handle never opens the segment again, so only a call can repair what the kill has left.
        one_call(&*survivor).await.unwrap();
        users.push(User::start(&segment, rng.bool()));
    }
    users.iter_mut().for_each(User::assert_alive);
    drop(users);
    let pages = (0..=u16::MAX).take(3 * capacity).map(|nth| {
        let name = std::array::from_fn(|at| if at < 2 { nth.to_le_bytes()[at] } else { at as u8 });
        Write::new(ObjectName::from_bytes(name), vec![1; 4096])
    });
    survivor.put(pages.collect()).await.unwrap();
    assert_eq!(survivor.list(None).await.unwrap().objects.len(), capacity);
}

#[tokio::test]
async fn beside_a_frozen_process_reads_end_and_mostly_hit() {
    let (segment, kept) = (Segment::created(), object(NAMES, 7));
    let (store, user) = (segment.open(), User::start(&segment, false));
    let read = [Read::new(kept.name, 0..u64::MAX)];
    let mut hits = 0;
    for _ in 0..200 {
        store.put(vec![kept.clone()]).await.unwrap();
        user.signal(Signal::STOP);
        // The other process may have evicted the object just before.
        let is_listed =
            store.list(None).await.unwrap().objects.iter().any(|it| it.name == kept.name);
        let found = store.get(&read).await.unwrap().pop().unwrap();
        user.signal(Signal::CONT);
        assert!(found.as_ref().is_none_or(|bytes| *bytes == kept.bytes));
        hits += usize::from(is_listed && found.is_some());
    }
    assert!(hits >= 100, "{hits}");
}
