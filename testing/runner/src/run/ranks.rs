//! A replica's ranks, as threads that hear and say nothing but serialised messages.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use kvrelay::{Hello, Report, Result, Stack, error};
use kvrelay_testing_engine::{Batch, Findings, Rank, Shape};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum FromRank {
    Hello(Box<Hello>),
    Executed(Findings),
    Report(Report),
    Failed(kvrelay::Error),
}

enum ToRank {
    Batch(Arc<[u8]>),
    Wake,
    Stop,
}

fn encode(message: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(message).unwrap_or_default()
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes)
        .map_err(|cause| error!(Protocol, "a message between ranks is malformed: {cause}"))
}

pub(super) struct RankThreads(Vec<(Sender<ToRank>, JoinHandle<()>)>);

impl RankThreads {
    /// `deliver` is given each [`FromRank`], encoded.
    pub(super) fn start(
        shape: &Shape,
        stack: &Stack,
        deliver: impl Fn(Vec<u8>) + Clone + Send + 'static,
    ) -> Result<Self> {
        let mut threads = Self(Vec::new());
        for id in 0..shape.ranks() {
            let (sender, inbox) = mpsc::channel();
            let (shape, stack, deliver, waker) =
                (shape.clone(), stack.clone(), deliver.clone(), sender.clone());
            let thread = std::thread::Builder::new().name(format!("rank-{id}")).spawn(move || {
                let say = |message: FromRank| deliver(encode(&message));
                let served = catch_unwind(AssertUnwindSafe(|| {
                    serve(Rank::new(&shape, &stack, id)?, waker, &inbox, say)
                }));
                if let Err(error) =
                    served.unwrap_or_else(|_| Err(error!(Panicked, "rank {id} panicked")))
                {
                    say(FromRank::Failed(error));
                }
            });
            threads.0.push((
                sender,
                thread.map_err(|cause| error!(Unavailable, "cannot start rank {id}: {cause}"))?,
            ));
        }
        Ok(threads)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn broadcast(&self, batch: &Batch) {
        let bytes: Arc<[u8]> = encode(batch).into();
        self.0.iter().for_each(|(rank, _)| drop(rank.send(ToRank::Batch(bytes.clone()))));
    }
}

impl Drop for RankThreads {
    fn drop(&mut self) {
        self.0.iter().for_each(|(rank, _)| drop(rank.send(ToRank::Stop)));
        self.0.drain(..).for_each(|(_, thread)| drop(thread.join()));
    }
}

fn serve(
    mut rank: Rank,
    waker: Sender<ToRank>,
    inbox: &Receiver<ToRank>,
    say: impl Fn(FromRank),
) -> Result<()> {
    rank.worker.set_waker(move || drop(waker.send(ToRank::Wake)));
    say(FromRank::Hello(Box::new(rank.worker.hello())));
    for message in inbox {
        let findings = match message {
            ToRank::Batch(bytes) => Some(rank.execute(decode(&bytes)?)),
            ToRank::Wake => None,
            ToRank::Stop => break,
        };
        rank.worker
            .take_report()
            .map(FromRank::Report)
            .into_iter()
            .chain(findings.map(FromRank::Executed))
            .for_each(&say);
    }
    Ok(())
}
