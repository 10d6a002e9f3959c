//! How the two requests of one handoff find each other in push mode.

use kvrelay_core::connector::RequestView;
use kvrelay_core::{Key, Result, TransferParams, error};
use serde::{Deserialize, Serialize};

use crate::wire::Address;

/// The key that names the prefill request, for a router that gives no `transfer_id`.
const REMOTE_REQUEST_ID: &str = "remote_request_id";

/// The hash of the id that a router has given to both requests. A client can choose that id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct TransferId(#[serde(with = "serde_bytes")] [u8; 32]);

impl TransferId {
    pub(crate) fn of_prefill(request: &RequestView) -> Self {
        Self::of(given_id(request.params()).unwrap_or(request.name()))
    }

    /// The id that a decode request names, and the prefiller that it names.
    pub(crate) fn asked_in(params: &TransferParams) -> Result<(Self, Address)> {
        let missing = |key| {
            error!(Protocol, "kv_transfer_params has neither {} nor {key}", TransferParams::HANDLES)
        };
        let id = given_id(params).or(params.text(REMOTE_REQUEST_ID)?);
        let id = id.ok_or_else(|| missing("transfer_id nor remote_request_id"))?;
        let host = params.text("remote_host")?.ok_or_else(|| missing("remote_host"))?;
        let port = params.number("remote_port")?.ok_or_else(|| missing("remote_port"))?;
        let address = Address::try_from(format!("{host}:{port}"));
        Ok((
            Self::of(id),
            address.map_err(|cause| {
                error!(Protocol, "remote_host and remote_port").with_source(cause)
            })?,
        ))
    }

    fn of(id: &str) -> Self {
        Self(blake3::hash(id.as_bytes()).into())
    }
}

fn given_id(params: &TransferParams) -> Option<&str> {
    params.text(TransferParams::TRANSFER_ID).ok()?.filter(|id| !id.is_empty())
}

/// The key of all the prompt that can be handed off. A decoder finds a prefill only by its id *and* this key,
/// so guessing an id gives nothing to somebody who lacks the prompt and its salt.
pub(crate) fn prompt_key(request: &RequestView) -> Option<Key> {
    // With a drafter, the last positions have no key yet.
    (1..request.prompt_len()).rev().find_map(|position| request.key_without_digests(position))
}
