//! The cases. A name starts with the number of its rule, as in `k03_`. A case that replays a bug
//! report from another project is named for it: `k03_vllm_52360` is vLLM's issue 52360.

mod blocks;
mod completion;
mod composition;
mod conversations;
mod costs;
mod failures;
mod geometry;
mod handles;
mod hits;
mod keys;
mod peers;
mod progress;
mod push;
mod refusals;
mod stores;
mod telemetry;

use super::case::Case;

pub(super) type Entry = (&'static str, fn() -> Case);

/// The case that nearly all others build on. It fails where another case would be skipped.
pub(super) const BASIC_CASE: &str = "k07_a_prompt_hits_again";

/// The imports that every file of cases needs.
mod prelude {
    pub(super) use serde_json::json;

    pub(super) use crate::caches;
    pub(super) use crate::case::{Case, Need};
    pub(super) use crate::script::{KvPath, Script};
    pub(super) use crate::sim::Event::*;
    pub(super) use crate::sim::Milestone::*;
    pub(super) use crate::sim::RankFault::*;
    pub(super) use crate::sim::{
        Fault, RequestSpec, Route, Setup, StackPlacement, Tampering, Variant,
    };
    pub(super) use kvrelay_testing_engine::QueuePoint::{AfterLookup, BeforeLookup};
    pub(super) use kvrelay_testing_engine::Side::{Decode, Prefill};
}

/// Calls a macro with the one list of the cases, by file.
#[doc(hidden)]
#[macro_export]
macro_rules! __with_cases {
    ($($callback:tt)+) => {
        $($callback)+! {
            completion {
                k01_late_and_repeated_reports
                k01_reused_request_ids
                k01_vllm_46240
                k01_vllm_57570
                k02_an_abort_at_every_turn
                k02_a_preemption_at_every_turn
                k02_an_abort_during_a_prefill
                k02_vllm_49118
                k02_vllm_18632
                k02_vllm_41269
                k02_vllm_43509
            }
            blocks {
                k03_blocks_are_wanted_under_a_stalled_save
                k03_blocks_are_wanted_under_a_stalled_load
                k03_a_read_lands_after_its_abort
                k03_a_load_lands_after_its_deadline
                k03_vllm_52360
                k03_sglang_35049
                k03_vllm_45096
                k03_vllm_47373
            }
            handles {
                k04_a_lease_expires_before_the_read
                k04_a_lease_expires_during_the_read
                k04_a_read_outlasts_its_lease
                k04_a_queued_request_keeps_its_lease
                k04_no_lease_outlives_its_longest_life
                k04_a_replayed_handle
                k04_aws_do_eks_84
                k04_vllm_50326
                k04_vllm_52234
            }
            failures {
                k05_a_load_fails_on_each_rank
                k05_the_device_fails_each_copy
                k05_a_half_panics
                k05_a_rank_dies
                k05_the_transport_fails
                k05_vllm_50687
                k05_sglang_38352
            }
            hits {
                k06_asking_again_changes_nothing
                k06_only_what_is_there_is_offered
                k06_nothing_is_offered_before_its_save
                k06_lmcache_4133
                k06_lmcache_1467
                k07_something_is_promised
                k07_a_prompt_hits_again
                k07_a_chunked_prefill_leaves_no_hole
                k07_a_failed_save_is_made_again
                k07_a_reply_with_drafts
                k07_vllm_54193
                k07_vllm_46972
                k07_vllm_53951
                k08_every_boundary
                k08_chunks_sinks_and_rings
                k08_the_engine_takes_less
                k08_vllm_46453
                k08_vllm_42959
                k08_lmcache_4984
            }
            conversations {
                k04_a_decoder_s_handle_is_of_no_use
                k04_a_decoder_lease_ends_during_the_read
                k07_each_turn_hits_at_the_reply_s_end
                k07_each_turn_hits_with_a_drafter
                k07_an_edited_reply_hits_at_the_prompt_s_end
                k07_a_next_turn_overtakes_an_edited_one
                k07_the_next_turn_reads_the_decoder
                k07_the_next_turn_reads_a_decoder_with_a_drafter
                k08_a_load_leaves_whole_blocks
                k12_idle_conversations_starve_no_decoder
            }
            geometry {
                k09_every_layout
                k09_unequal_engines
                k09_opaque_pages
                k09_one_opaque_layer
                k09_context_parallel
                k09_the_pools_move
                k09_vllm_50558
            }
            keys {
                k10_a_changed_token
                k10_a_drafter_looks_ahead
                k10_other_weights_or_another_dtype
                k10_another_process_hits
                k10_a_reset_to_the_same_identity
                k10_vllm_53495
                k10_lmcache_3301
                k10_vllm_44701
                k10_vllm_42695
            }
            composition {
                k11_a_twin_takes_over
                k11_vllm_36547
                k11_lmcache_4355
                k11_vllm_33292
                k11_vllm_46777
            }
            progress {
                k12_a_tight_pool
                k12_a_silent_rank
                k12_vllm_57104
                k12_vllm_43433
                k12_vllm_46283
                random_traffic_under_faults
                random_traffic_with_a_prefix_cache
                random_traffic_with_context_parallel
                random_traffic_with_chunks_sinks_and_rings
            }
            peers {
                k13_the_prefiller_dies_at_every_turn
                k13_the_decoder_dies
                k13_the_prefiller_freezes
                k13_vllm_49238
                k13_dynamo_9344
            }
            push {
                k13_push_either_request_comes_first
                k13_push_the_partner_never_comes
                k13_push_unclaimed_leases_fill_the_pool
                k13_push_a_request_is_interrupted_at_every_turn
                k13_push_an_engine_dies
            }
            stores {
                k14_a_store_reads_what_was_written
                k14_a_store_lists_its_objects
                k14_a_store_publishes_atomically
                k14_a_store_has_several_writers
                k14_a_store_loses_data
                k14_vllm_49176
                k14_vllm_54363
                k14_mooncake_849
                k14_lmcache_1491
                k15_twice_the_budget
                k15_failed_saves_give_their_room_back
                k15_lmcache_4546
            }
            telemetry {
                k16_a_missed_prefill_is_counted
                k16_lmcache_2912
                k16_vllm_28585
            }
            refusals {
                k17_an_unknown_key
                k17_a_hybrid_model_is_refused_by_name
                k17_malformed_parameters
                k17_vllm_51137
            }
            costs {
                k18_a_frozen_backend
                k18_a_hung_store
                k18_a_store_never_blocks
                k18_no_job_blocks_a_thread
                k18_dynamo_12750
                k18_vllm_48209
                k18_vllm_45659
            }
        }
    };
}

macro_rules! table {
    ($($file:ident { $($case:ident)+ })+) => {
        pub(super) const ALL: &[Entry] = &[$($((stringify!($case), $file::$case),)+)+];
    };
}

__with_cases!(table);
