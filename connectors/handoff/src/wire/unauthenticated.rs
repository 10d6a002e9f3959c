//! Limits the connections that have not yet proved that they know the shared secret, so that anyone
//! who can reach a port cannot use up the process's file descriptors.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::sync::oneshot;

use super::limits::MAX_CONNECTIONS;

/// The connections that are still in their greeting. When there are too many, the oldest is closed.
#[derive(Debug)]
pub(crate) struct UnauthenticatedConnections {
    limit: usize,
    /// A sender for each connection. Dropping the sender closes the connection, and the connection
    /// drops the receiver when its greeting is over.
    oldest_first: Mutex<VecDeque<oneshot::Sender<Infallible>>>,
}

impl UnauthenticatedConnections {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, oldest_first: Mutex::default() }
    }

    /// All ports of a process share one limit, because they share its file descriptors.
    pub(crate) fn of_this_process() -> Arc<Self> {
        static SHARED: LazyLock<Arc<UnauthenticatedConnections>> = LazyLock::new(|| {
            let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            let limit = (descriptors / 4).min(MAX_CONNECTIONS as u64);
            Arc::new(UnauthenticatedConnections::new(limit as usize))
        });
        SHARED.clone()
    }

    /// Adds a new connection. The receiver resolves if that connection must be closed.
    pub(super) fn add(&self) -> oneshot::Receiver<Infallible> {
        let mut queue = self.oldest_first.lock();
        forget_authenticated(&mut queue);
        if queue.len() >= self.limit {
            queue.retain(|connection| !connection.is_closed());
        }
        if queue.len() >= self.limit {
            queue.pop_front();
        }
        let (stay, evicted) = oneshot::channel();
        queue.push_back(stay);
        evicted
    }

    /// Closes the oldest connection, and returns whether there was one.
    pub(super) fn evict_oldest(&self) -> bool {
        let mut queue = self.oldest_first.lock();
        forget_authenticated(&mut queue);
        queue.pop_front().is_some()
    }

    pub(super) fn evict_older_half(&self) {
        let mut queue = self.oldest_first.lock();
        queue.retain(|connection| !connection.is_closed());
        let half = queue.len() / 2;
        queue.drain(..half);
    }
}

fn forget_authenticated(queue: &mut VecDeque<oneshot::Sender<Infallible>>) {
    while queue.front().is_some_and(oneshot::Sender::is_closed) {
        queue.pop_front();
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    #[test]
    fn the_oldest_makes_way_and_one_that_has_greeted_takes_no_room() {
        let unauthenticated = UnauthenticatedConnections::new(2);
        let is_evicted = |connection: &mut oneshot::Receiver<_>| {
            connection.try_recv() == Err(TryRecvError::Closed)
        };
        let mut oldest = unauthenticated.add();
        drop(unauthenticated.add());
        let mut second = unauthenticated.add();
        assert!(!is_evicted(&mut oldest));
        let mut third = unauthenticated.add();
        assert_eq!([&mut oldest, &mut second, &mut third].map(is_evicted), [true, false, false]);
    }
}
