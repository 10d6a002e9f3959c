//! A replica's ranks. They are threads, but exchange only serialised messages, as processes would.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use kvrelay::{Hello, Report, Result, Stack, error};
use kvrelay_testing_engine::{Batch, CacheShape, Rank, Verification};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum FromRank {
    Hello(Box<Hello>),
    Executed(Verification),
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
    rmp_serde::from_slice(bytes).map_err(|cause| {
        error!(Protocol, "a message between ranks is malformed").with_source(cause)
    })
}

pub(super) struct RankThreads(Vec<(Sender<ToRank>, JoinHandle<()>)>);

impl RankThreads {
    /// `deliver` is given each [`FromRank`], encoded.
    pub(super) fn start(
        shape: &CacheShape,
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
                thread.map_err(|cause| {
                    error!(Unavailable, "cannot start rank {id}").with_source(cause)
                })?,
            ));
        }
        Ok(threads)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn broadcast(&self, batch: &Batch) {
        let bytes: Arc<[u8]> = encode(batch).into();
        for (rank, _) in &self.0 {
            let _ = rank.send(ToRank::Batch(bytes.clone()));
        }
    }
}

impl Drop for RankThreads {
    fn drop(&mut self) {
        for (rank, _) in &self.0 {
            let _ = rank.send(ToRank::Stop);
        }
        for (_, thread) in self.0.drain(..) {
            let _ = thread.join();
        }
    }
}

fn serve(
    mut rank: Rank,
    waker: Sender<ToRank>,
    inbox: &Receiver<ToRank>,
    say: impl Fn(FromRank),
) -> Result<()> {
    rank.worker.set_waker(move || {
        let _ = waker.send(ToRank::Wake);
    });
    say(FromRank::Hello(Box::new(rank.worker.hello())));
    for message in inbox {
        let verification = match message {
            ToRank::Batch(bytes) => Some(rank.execute(decode(&bytes)?)),
            ToRank::Wake => None,
            ToRank::Stop => break,
        };
        if let Some(report) = rank.worker.take_report() {
            say(FromRank::Report(report));
        }
        if let Some(verification) = verification {
            say(FromRank::Executed(verification));
        }
    }
    Ok(())
}
