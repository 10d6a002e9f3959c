//! The decoder's side. Its scheduler checks peers and claims leases, and each of its ranks reads
//! the leased blocks.

mod device_staging;
mod lease_claim;
mod peer_checker;
mod peer_table;
mod prefill_search;
mod pull;
mod staging;

pub(crate) use device_staging::DeviceStagingBuffer;
pub(crate) use lease_claim::{ClaimState, Claimer, LeaseClaim, SpareLeases, wrong_prompt_error};
pub(crate) use peer_checker::PeerChecker;
pub(crate) use prefill_search::PrefillSearch;
pub(crate) use pull::{PullPayload, Puller};
