//! The scheduler connector's granting side: it makes each request's lease, its parts and its handle.

use std::collections::HashMap;
use std::sync::Arc;

use kvrelay_core::connector::{FinishActions, FinishInfo, Link, Progress, RequestView, Save, Task};
use kvrelay_core::registry::Role;
use kvrelay_core::{Key, RequestId, Result, TransferParams, error};

use super::lease_server::LeaseServer;
use super::lease_table::{ClientCall, LeasePurpose};
use super::stream::{LeaseOrder, Stream};
use crate::config::HandoffSettings;
use crate::grant::{Direction, Grant};
use crate::handle::{Handle, LeaseRef};
use crate::push::{TransferId, prompt_key};
use crate::secret::Nonce;
use crate::wire::Address;

pub(crate) struct Grantor {
    pub(crate) settings: Arc<HandoffSettings>,
    /// The connector's name.
    pub(crate) name: String,
    pub(crate) engine_id: String,
    pub(crate) address: Address,
    pub(crate) link: Link,
    pub(crate) lease_server: Arc<LeaseServer>,
    /// The unfinished prefill requests, in push mode.
    pub(crate) streams: HashMap<RequestId, Stream>,
    pub(crate) newest_request: RequestId,
}

impl Grantor {
    /// In push mode, lets a decoder find the prefill request.
    pub(crate) fn queue(&mut self, request: &RequestView) -> Result<()> {
        if let Some(prompt) = self.settings.is_push.then(|| prompt_key(request)).flatten() {
            let (lease, transfer) = (Nonce::random()?, TransferId::of_prefill(request));
            self.lease_server.queue_stream(
                lease,
                transfer,
                prompt,
                self.handoff_of(request, prompt),
            );
            self.streams.insert(request.id(), Stream::new(lease));
        }
        Ok(())
    }

    /// Leases what a step of a streamed request computes. The handle is given out with the first part, so
    /// that a decoder holds no blocks while there is nothing to read.
    pub(crate) fn stream(
        &mut self,
        request: &RequestView,
        progress: &Progress<'_>,
        identity: Key,
    ) -> Result<Option<Save>> {
        let (Some(stream), Some(resume)) =
            (self.streams.get_mut(&request.id()), progress.handoff())
        else {
            return Ok(None);
        };
        let (lease, description) = (stream.lease, self.lease_server.description()?);
        let cache = description.layout.spec();
        let next = stream.next_part(request.attempt(), progress, cache);
        let Some((part, coverage)) = next.filter(|_| self.lease_server.stands(lease)) else {
            return Ok(None);
        };
        let prefix = match stream.prefix {
            Some(prefix) => prefix,
            None => {
                // The tokens before a window may be gone by the end, so this handle does not promise them.
                let grant =
                    Grant::new(Direction::ToDecoder, request, resume, &cache.needs(resume), cache)?;
                stream.prefix = Some(grant.prefix);
                let handle = self.sign(request, &grant, lease, identity)?;
                self.lease_server.start_stream(lease, grant.prefix, handle);
                grant.prefix
            }
        };
        let order =
            LeaseOrder { lease: Nonce::random()?, prefixes: vec![prefix], part: Some(part) };
        let task = Task::new(&order).with_memo(order.lease);
        let (save, pins) = self.link.lease(coverage, task, self.settings.max_lease_duration);
        self.lease_server.add_to_stream(lease, pins);
        Ok(Some(save))
    }

    /// Grants the lease of a finished request, if it is to get one. Otherwise its stream ends.
    pub(crate) fn finish(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
        identity: Option<Key>,
    ) -> Result<FinishActions> {
        let stream = self.streams.remove(&request.id());
        let grant = self.plan(request, finish);
        let continues = |stream: &Stream| {
            matches!(&grant, Ok(Some(grant)) if stream.prefix.is_none_or(|prefix| prefix == grant.prefix))
                && self.lease_server.stands(stream.lease)
        };
        let streamed =
            stream.as_ref().filter(|stream| continues(stream)).map(|stream| stream.lease);
        let actions = grant.and_then(|grant| {
            let Some(grant) = grant else { return Ok(FinishActions::default()) };
            let identity =
                identity.ok_or_else(|| error!(Unavailable, "the engine is still starting"))?;
            self.grant(request, grant, streamed, identity)
        });
        if let Some(stream) = stream.filter(|_| streamed.is_none() || actions.is_err()) {
            self.lease_server.forget(stream.lease);
        }
        actions
    }

    /// The lease that a finished request is to get, if any.
    fn plan(&self, request: &RequestView, finish: &FinishInfo<'_>) -> Result<Option<Grant>> {
        let HandoffSettings { role, bidirectional, .. } = *self.settings;
        let was_prefilled = || request.params().flag(TransferParams::DO_REMOTE_PREFILL) == Ok(true);
        let (direction, tokens) = match (finish.handoff(), finish.end()) {
            (Some(tokens), _) if role != Role::Consumer => (Direction::ToDecoder, tokens),
            (None, Some(end))
                if bidirectional && role != Role::Producer && end > 0 && was_prefilled() =>
            {
                (Direction::ToNextTurn, end)
            }
            _ => return Ok(None),
        };
        let description = self.lease_server.description()?;
        let (cache, available) = (description.layout.spec(), finish.available());
        let is_available = available.covers(&cache.needs(tokens));
        is_available.then(|| Grant::new(direction, request, tokens, available, cache)).transpose()
    }

    /// `streamed` is the lease's id, if a decoder may have been given it already.
    fn grant(
        &self,
        request: &RequestView,
        grant: Grant,
        streamed: Option<Nonce>,
        identity: Key,
    ) -> Result<FinishActions> {
        let lease = streamed.map_or_else(Nonce::random, Ok)?;
        let (handle, prefixes) = (self.sign(request, &grant, lease, identity)?, grant.prefixes());
        let to_decoder = grant.direction == Direction::ToDecoder;
        let params = TransferParams::default()
            .with_flag(TransferParams::DO_REMOTE_PREFILL, to_decoder)
            .with_flag(TransferParams::DO_REMOTE_DECODE, !to_decoder)
            .with_text("remote_engine_id", &self.engine_id)
            .with_text("remote_request_id", request.name())
            .with_text("remote_host", &self.address.host)
            .with_number("remote_port", self.address.port.into())
            .with_text(TransferParams::HANDLES, &handle);
        let task = Task::new(&LeaseOrder { lease, prefixes: prefixes.clone(), part: None })
            .with_memo(lease);
        let longest = self.settings.max_lease_duration;
        let (save, pins, purpose) = if to_decoder {
            let (save, pins) = self.link.lease(grant.coverage, task, longest);
            (save, pins, self.handoff_of(request, grant.prefix))
        } else {
            let ttl = self.settings.decoder_lease_duration;
            let (save, pins) = self.link.decoder_lease(grant.coverage, task, ttl + longest);
            (save, pins, LeasePurpose::NextTurn { ttl })
        };
        match streamed {
            Some(_) => {
                self.lease_server.start_stream(lease, grant.prefix, handle);
                self.lease_server.finish_stream(lease, pins, purpose);
            }
            None => self.lease_server.grant(lease, prefixes, purpose, pins),
        }
        Ok(FinishActions::default().with_save(save).with_params(params))
    }

    fn handoff_of(&self, request: &RequestView, prefix: Key) -> LeasePurpose {
        let call = match request.params().text(TransferParams::CALL) {
            Ok(Some(name)) => ClientCall::Named(name.to_owned()),
            _ => ClientCall::Unnamed { prefix, requests: request.id()..=self.newest_request },
        };
        LeasePurpose::Handoff { call, request: request.name().to_owned() }
    }

    fn sign(
        &self,
        request: &RequestView,
        grant: &Grant,
        lease: Nonce,
        identity: Key,
    ) -> Result<String> {
        let incarnation = self.lease_server.description()?.incarnation;
        let handle = Handle {
            transport: self.settings.transport.to_owned(),
            connector: self.name.clone(),
            lease: LeaseRef { address: self.address.clone(), incarnation, id: lease },
            tokens: grant.tokens,
            prefix: grant.prefix,
            identity,
            digests: request.digests().clone(),
            placeholders: Some(request.placeholders())
                .filter(|list| grant.direction == Direction::ToDecoder && !list.is_empty()),
            extent: grant.extent.clone(),
        };
        Ok(handle.sign(&self.settings))
    }
}
