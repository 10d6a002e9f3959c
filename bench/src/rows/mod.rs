mod nixl;
mod offload;
mod reshape;
mod s3;
mod server;
mod store;
pub(crate) mod streamed;
mod tcp;

use std::time::Duration;

use kvrelay::TransferParams;

use crate::Outcome;
use crate::engine::Engine;
use crate::measure::Times;
use crate::pool::{TOKEN_BYTES, TOKENS};

type Row = fn() -> Outcome<Times>;

pub(crate) const ALL: [(&str, Row); 15] = [
    ("offload_save", offload::save),
    ("offload_load", offload::load),
    ("offload_load_busy", offload::load_while_saving),
    ("reshape", reshape::across_ranks),
    ("transpose", reshape::transposed),
    ("nixl_equal", nixl::equal),
    ("nixl_resharded", nixl::resharded),
    ("tcp_equal", tcp::equal),
    ("streamed_ttft", streamed::limited),
    ("streamed_ttft_unlimited", streamed::unlimited),
    ("shm_load", store::shared_memory),
    ("directory_load", store::directory),
    ("directory_load_cold", store::cold_directory),
    ("valkey_load", store::valkey),
    ("s3_load", s3::load),
];

/// The prompt's whole chunks, which are what a tier keeps.
const KEPT_TOKENS: usize = TOKENS / 256 * 256;
const KEPT_BYTES: u64 = (KEPT_TOKENS * TOKEN_BYTES) as u64;
const PROMPT_BYTES: u64 = (TOKENS * TOKEN_BYTES) as u64;

/// The decoder's time for a whole handoff, with its claim, lease and confirmation.
fn hand_off(prefiller: &mut Engine<'_>, decoder: &mut Engine<'_>) -> Outcome<Duration> {
    let params = prefiller.compute(0, TransferParams::for_prefill())?.kv_transfer_params;
    let time = decoder.load(0, params.ok_or("the prefiller gave no handle")?, TOKENS - 1)?;
    prefiller.settle();
    Ok(time)
}
