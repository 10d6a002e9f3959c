use std::collections::VecDeque;
use std::convert::Infallible;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// The connections that have yet to prove the secret, on all the ports of a process, since those
/// share its descriptors.
#[derive(Debug)]
pub(crate) struct Strangers {
    most: usize,
    /// Each is closed when its sender is dropped, and drops its receiver when its greeting is over.
    oldest_first: Mutex<VecDeque<oneshot::Sender<Infallible>>>,
}

impl Strangers {
    pub(crate) fn with_room_for(most: usize) -> Self {
        Self { most, oldest_first: Mutex::default() }
    }

    /// The receiver resolves when the connection is to be closed.
    pub(super) fn add(&self) -> oneshot::Receiver<Infallible> {
        let mut strangers = self.oldest_first.lock();
        forget_greeted(&mut strangers);
        if strangers.len() >= self.most {
            strangers.retain(|stranger| !stranger.is_closed());
        }
        if strangers.len() >= self.most {
            strangers.pop_front();
        }
        let (stay, evicted) = oneshot::channel();
        strangers.push_back(stay);
        evicted
    }

    /// Says whether there was one.
    pub(super) fn evict_oldest(&self) -> bool {
        let mut strangers = self.oldest_first.lock();
        forget_greeted(&mut strangers);
        strangers.pop_front().is_some()
    }

    pub(super) fn evict_older_half(&self) {
        let mut strangers = self.oldest_first.lock();
        strangers.retain(|stranger| !stranger.is_closed());
        let half = strangers.len() / 2;
        strangers.drain(..half);
    }
}

impl Default for Strangers {
    fn default() -> Self {
        Self::with_room_for(usize::MAX)
    }
}

fn forget_greeted(strangers: &mut VecDeque<oneshot::Sender<Infallible>>) {
    while strangers.front().is_some_and(oneshot::Sender::is_closed) {
        strangers.pop_front();
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    #[test]
    fn the_oldest_makes_way_and_one_that_has_greeted_takes_no_room() {
        let strangers = Strangers::with_room_for(2);
        let is_evicted =
            |stranger: &mut oneshot::Receiver<_>| stranger.try_recv() == Err(TryRecvError::Closed);
        let mut oldest = strangers.add();
        drop(strangers.add());
        let mut second = strangers.add();
        assert!(!is_evicted(&mut oldest));
        let mut third = strangers.add();
        assert_eq!([&mut oldest, &mut second, &mut third].map(is_evicted), [true, false, false]);
    }
}
