//! The prefill requests that a decoder can find in push mode.

use std::collections::{HashMap, VecDeque};

use kvrelay_core::{Key, Result, ensure};

use crate::push::TransferId;
use crate::secret::Nonce;
use crate::wire::PrefillState;

/// How many ended requests are remembered, so that a late decoder does not wait for one.
const ENDED_REMEMBERED: usize = 4096;

struct Prefill {
    prompt: Key,
    lease: Nonce,
    /// `None` while the request is queued.
    handle: Option<String>,
    times_found: u32,
}

#[derive(Default)]
pub(super) struct TransferTable {
    /// An API call with several prompts or samples has several requests under one id.
    prefills: HashMap<TransferId, Vec<Prefill>>,
    ids: HashMap<Nonce, TransferId>,
    ended: VecDeque<(TransferId, Key)>,
}

impl TransferTable {
    pub(super) fn add(&mut self, id: TransferId, prompt: Key, lease: Nonce) {
        self.prefills.entry(id).or_default().push(Prefill {
            prompt,
            lease,
            handle: None,
            times_found: 0,
        });
        self.ids.insert(lease, id);
    }

    pub(super) fn set_handle(&mut self, lease: Nonce, handle: String) {
        let prefills = self.ids.get(&lease).and_then(|id| self.prefills.get_mut(id));
        if let Some(prefill) = prefills.into_iter().flatten().find(|it| it.lease == lease) {
            prefill.handle = Some(handle);
        }
    }

    pub(super) fn remove(&mut self, lease: Nonce) {
        let Some(id) = self.ids.remove(&lease) else { return };
        let mut prefills = self.prefills.remove(&id).unwrap_or_default();
        self.ended
            .extend(prefills.extract_if(.., |it| it.lease == lease).map(|it| (id, it.prompt)));
        self.ended.drain(..self.ended.len().saturating_sub(ENDED_REMEMBERED));
        self.prefills.extend((!prefills.is_empty()).then_some((id, prefills)));
    }

    pub(super) fn leases_of(&self, id: TransferId) -> Vec<Nonce> {
        self.prefills.get(&id).into_iter().flatten().map(|prefill| prefill.lease).collect()
    }

    /// Of several equal requests, gives the started one that the fewest decoders have been given.
    pub(super) fn find(
        &mut self,
        id: TransferId,
        prompt: Key,
        mut is_valid: impl FnMut(Nonce) -> bool,
    ) -> Result<PrefillState> {
        let prefills = self.prefills.get_mut(&id).map_or(&mut [][..], Vec::as_mut_slice);
        let usable = prefills.iter_mut().filter(|it| it.prompt == prompt && is_valid(it.lease));
        if let Some(prefill) = usable.min_by_key(|it| (it.handle.is_none(), it.times_found)) {
            prefill.times_found =
                prefill.times_found.saturating_add(prefill.handle.is_some().into());
            return Ok(prefill.handle.clone().map_or(PrefillState::Queued, PrefillState::Started));
        }
        let has_ended =
            prefills.iter().any(|it| it.prompt == prompt) || self.ended.contains(&(id, prompt));
        ensure!(!has_ended, Unavailable, "the prefill request was aborted, or its lease has ended");
        Ok(if prefills.is_empty() { PrefillState::Absent } else { PrefillState::OtherPrompt })
    }
}
