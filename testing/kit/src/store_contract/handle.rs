//! Opens the store under test, and gives up on it when no call returns.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};

use kvrelay::{Result, error};
use kvrelay_store::{Abilities, BlockStore, Delivery, Listing, ObjectName, Read, Write};

use crate::Kit;
use crate::faults::{FaultyStore, Switch};
use crate::sim::{CheckResult, require};
use crate::subject::Origin;

/// One process's view of the store. It counts the calls that return, so that a long check is not taken for a
/// hang.
pub(crate) struct Handle {
    store: FaultyStore,
    calls_ended: Arc<AtomicU64>,
}

impl Handle {
    pub(super) fn abilities(&self) -> Abilities {
        self.store.abilities()
    }

    pub(super) async fn get(&self, reads: &[Read]) -> Result<Vec<Option<Vec<u8>>>> {
        self.ended("get", self.store.get(reads).await)
    }

    pub(super) async fn deliver(&self, delivery: Delivery) -> Result<()> {
        self.ended("deliver", self.store.deliver(delivery).await)
    }

    pub(super) async fn put(&self, writes: Vec<Write>) -> Result<()> {
        self.ended("put", self.store.put(writes).await)
    }

    /// Writes over an object as the connector does.
    pub(super) async fn replace(&self, write: Write) -> Result<()> {
        if !self.abilities().overwrites {
            self.delete(&[write.name]).await?;
        }
        self.put(vec![write]).await
    }

    pub(super) async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        self.ended("delete", self.store.delete(names).await)
    }

    pub(super) async fn list(&self, page: Option<&str>) -> Result<Listing> {
        self.ended("list", self.store.list(page).await)
    }

    fn ended<T>(&self, method: &str, result: Result<T>) -> Result<T> {
        self.calls_ended.fetch_add(1, Ordering::Relaxed);
        result.map_err(|error| {
            error.context(format_args!("`{method}` failed with no fault injected"))
        })
    }
}

/// Runs `check` on two handles of the store, until no call has returned for the kit's patience.
pub(crate) fn with_handles<Check: Future<Output = CheckResult> + 'static>(
    kit: &Kit,
    check: fn(Handle, Handle) -> Check,
) -> CheckResult {
    let Origin::Store(open) = kit.subject.origin.clone() else { return Ok(()) };
    let ((finished, outcome), calls_ended) = (mpsc::channel(), Arc::new(AtomicU64::new(0)));
    let counter = calls_ended.clone();
    let handle = move || {
        Result::<_>::Ok(Handle { store: open(Switch::default())?, calls_ended: counter.clone() })
    };
    let thread = std::thread::spawn(move || {
        finished.send(block_on(async { check(handle()?, handle()?).await }))
    });
    loop {
        let before = calls_ended.load(Ordering::Relaxed);
        match outcome.recv_timeout(kit.patience) {
            Ok(result) => {
                let _ = thread.join();
                return result;
            }
            Err(RecvTimeoutError::Timeout) => require!(
                calls_ended.load(Ordering::Relaxed) > before,
                Hang,
                "no call to the store has returned for {:?}",
                kit.patience
            ),
            Err(RecvTimeoutError::Disconnected) => {
                return Err(error!(Panicked, "the store panicked").into());
            }
        }
    }
}

/// Runs `check` on a runtime of one thread.
pub(super) fn block_on(check: impl Future<Output = CheckResult>) -> CheckResult {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime
        .map_err(|cause| error!(Unavailable, "cannot start a runtime").with_source(cause))?
        .block_on(check)
}
