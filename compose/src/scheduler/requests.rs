//! The requests that a scheduler knows, and the engine's handles to them.

use std::sync::Arc;

use foldhash::HashMap;
use kvrelay_core::driver::OwnedRequest;
use kvrelay_core::{MAX_TOKENS, Prompt, RequestId, Result, TransferParams, ensure, error};
use parking_lot::Mutex;

use super::request::RequestState;
use super::shared::Shared;

/// The ids of the requests whose handles were dropped without being finished.
type DroppedHandles = Arc<Mutex<Vec<RequestId>>>;

/// The engine's handle to a request that a [`Scheduler`](crate::Scheduler) knows.
/// [`request_finished`](crate::Scheduler::request_finished) consumes the handle, and dropping the
/// handle aborts the request.
#[derive(Debug)]
#[must_use = "dropping it aborts the request"]
pub struct Request {
    id: RequestId,
    stop_at: u32,
    resumes_at: Option<u32>,
    /// `None` once the request has finished.
    on_drop: Option<DroppedHandles>,
}

impl Request {
    /// The driver's id for the request, which is never reused.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// How many prompt tokens the engine is to compute. Usually that is all of them. A prefiller
    /// with recurrent state stops early, to take the state exactly where the decoder resumes.
    pub fn stop_at(&self) -> u32 {
        self.stop_at
    }

    /// After how many tokens the decoder will resume, if the request is to be handed off.
    pub fn resumes_at(&self) -> Option<u32> {
        self.resumes_at
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(dropped) = &self.on_drop {
            dropped.lock().push(self.id);
        }
    }
}

#[derive(Default)]
pub(super) struct Requests {
    states: HashMap<RequestId, Box<RequestState>>,
    dropped: DroppedHandles,
    last_id: u64,
}

impl Requests {
    pub(super) fn add(
        &mut self,
        name: String,
        prompt: Prompt,
        params: TransferParams,
        shared: &mut Shared,
    ) -> Result<Request> {
        let tokens = prompt.tokens().len();
        ensure!(
            (1..=MAX_TOKENS as usize).contains(&tokens),
            Misuse,
            "the prompt has {tokens} tokens, outside 1 to {MAX_TOKENS}"
        );
        let view = OwnedRequest::new(self.new_id(), name, shared.cache.identity(), prompt, params);
        let state = RequestState::add(view, || self.new_id(), shared);
        let id = state.view.id();
        let stop_at = state.handoff.map_or(state.view.prompt_len(), |point| point.stop);
        let resumes_at = state.handoff.map(|point| point.resume);
        self.states.insert(id, Box::new(state));
        Ok(Request { id, stop_at, resumes_at, on_drop: Some(self.dropped.clone()) })
    }

    /// Runs one of the engine's calls on a request, within the request's span. An error is
    /// counted, because the engine may swallow it.
    pub(super) fn call<'a, T>(
        &'a mut self,
        handle: &Request,
        shared: &mut Shared,
        call: impl FnOnce(&'a mut RequestState, &mut Shared) -> Result<T>,
    ) -> Result<T> {
        let result = self.find(handle).and_then(|request| {
            let _entered = request.span.clone().entered();
            call(request, shared)
        });
        result.inspect_err(|error| shared.metrics.count_refused_call(error))
    }

    /// Takes a request out for good.
    pub(super) fn remove(&mut self, mut handle: Request) -> Result<Box<RequestState>> {
        // Another scheduler's handle is dropped here, which aborts its request over there.
        self.find(&handle)?;
        handle.on_drop = None;
        self.states.remove(&handle.id).ok_or_else(|| foreign(&handle))
    }

    /// Takes out the requests whose handles were dropped.
    pub(super) fn remove_dropped(&mut self) -> Vec<RequestState> {
        let dropped = std::mem::take(&mut *self.dropped.lock());
        dropped.iter().filter_map(|id| self.states.remove(id).map(|state| *state)).collect()
    }

    pub(super) fn has_dropped(&self) -> bool {
        !self.dropped.lock().is_empty()
    }

    /// The request, unless it has finished.
    pub(super) fn get(&self, id: RequestId) -> Option<&RequestState> {
        self.states.get(&id).map(Box::as_ref)
    }

    pub(super) fn get_mut(&mut self, id: RequestId) -> Option<&mut RequestState> {
        self.states.get_mut(&id).map(Box::as_mut)
    }

    /// Oldest first, so that the order of what follows does not depend on a hash.
    pub(super) fn in_order(&mut self) -> Vec<&mut RequestState> {
        let mut states: Vec<_> = self.states.values_mut().map(Box::as_mut).collect();
        states.sort_unstable_by_key(|state| state.view.id());
        states
    }

    pub(super) fn len(&self) -> usize {
        self.states.len()
    }

    /// Another scheduler's handle may have the id of one of ours, so the id alone proves nothing.
    fn find(&mut self, handle: &Request) -> Result<&mut RequestState> {
        let is_ours = handle.on_drop.as_ref().is_some_and(|list| Arc::ptr_eq(list, &self.dropped));
        self.get_mut(handle.id).filter(|_| is_ours).ok_or_else(|| foreign(handle))
    }

    fn new_id(&mut self) -> RequestId {
        self.last_id += 1;
        RequestId::new(self.last_id)
    }
}

fn foreign(handle: &Request) -> kvrelay_core::Error {
    error!(Misuse, "request {} belongs to another scheduler", handle.id)
}
