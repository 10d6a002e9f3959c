//! State that lasts for one attempt of a request.

use foldhash::HashMap;

use crate::RequestId;
use crate::connector::RequestView;

/// A tier's state `T` for the current [attempt](RequestView::attempt) of each request.
///
/// A request starts over after a preemption or a failed load. It then has other blocks, and what
/// the tier found or saved for it before may be gone.
#[derive(Debug, Default)]
pub struct Attempts<T>(HashMap<RequestId, (u32, T)>);

impl<T: Default> Attempts<T> {
    /// The state of the request's current attempt. A new request gets the default. If the request
    /// has started over since the last call, `restart` turns the old state into the new one.
    pub fn current(&mut self, request: &RequestView, restart: impl FnOnce(T) -> T) -> &mut T {
        let (attempt, state) =
            self.0.entry(request.id()).or_insert_with(|| (request.attempt(), T::default()));
        if *attempt != request.attempt() {
            *attempt = request.attempt();
            *state = restart(std::mem::take(state));
        }
        state
    }

    /// The state that [`current`](Self::current) last returned for `request`, unless it was removed.
    pub fn get_mut(&mut self, request: RequestId) -> Option<&mut T> {
        self.0.get_mut(&request).map(|(_, state)| state)
    }

    /// Forgets a request that has finished, and returns its state.
    pub fn remove(&mut self, request: RequestId) -> Option<T> {
        self.0.remove(&request).map(|(_, state)| state)
    }
}
