//! Each flaw fails the case that is named for it, and the failure names the rule.

use std::collections::BTreeSet;
use std::time::Duration;

use kvrelay_testing::Kit;
use kvrelay_testing::kit::{CaseOutcome, Failure, Rule};

use crate::host_tier::Flaw::*;
use crate::map_store::Flaw::*;
use crate::shared_memory::Flaw::*;
use crate::wrapper::Flaw::*;
use crate::{dense_tier_by_name, handoff, store, tier, tier_for_all_caches, transport};

/// Short, because a leak or a hang shows only when the kit's patience ends, and shrinking the
/// events takes as long again.
const SHORT_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) fn failure(kit: &Kit, case: &str) -> Failure {
    match kit.run_case(case).unwrap().outcome {
        CaseOutcome::Failed(failure) => failure,
        outcome => panic!("{case} was to fail, and is {outcome:?}"),
    }
}

macro_rules! broken {
    ($($test:ident: $kit:expr => $case:ident, $rule:literal, $seen:literal;)+) => {
        $(
            #[test]
            fn $test() {
                let failure = failure(&$kit.seed(0), stringify!($case));
                assert!(failure.rule.number() == $rule && failure.seen.contains($seen), "{failure}");
            }
        )+

        #[test]
        fn every_rule_is_broken_by_some_flaw() {
            assert_eq!(BTreeSet::from([$($rule),+]), Rule::all().map(Rule::number).collect());
        }
    };
}

broken! {
    slots_named_after_requests: tier(NamesSlotsAfterRequests) => k01_reused_request_ids, 1, "bytes are wrong";
    a_save_that_never_ends: tier(NeverEndsASave).patience(SHORT_PATIENCE) => k12_vllm_43433, 2, "pins are still on";
    a_stopped_load_that_never_ends: tier(NeverEndsAStoppedLoad).patience(SHORT_PATIENCE) => k03_blocks_are_wanted_under_a_stalled_load, 2, "pins are still on";
    no_release_after_a_local_hit: handoff(NeverReleasesAnUnusedClaim).patience(SHORT_PATIENCE) => k02_vllm_18632, 2, "still on in the prefiller";
    a_lease_longer_than_promised: handoff(EndsLeasesLaterThanPromised).patience(SHORT_PATIENCE) => k13_the_decoder_dies, 2, "12.5s after";
    a_lease_past_its_longest_life: handoff(RenewsLongerThanPromised).patience(SHORT_PATIENCE) => k04_no_lease_outlives_its_longest_life, 2, "longest life";
    an_offer_before_its_save: tier(OffersBeforeTheSaveHasEnded) => k03_blocks_are_wanted_under_a_stalled_save, 3, "bytes are wrong";
    an_offer_before_its_save_whose_load_fails: tier(OffersEarlyAndFailsTheLoad) => k06_nothing_is_offered_before_its_save, 6, "a load failed with no fault injected";
    a_write_outside_its_job: tier(WritesOutsideItsJob) => random_traffic_under_faults, 3, "bytes are wrong";
    no_claim_while_queued: handoff(ClaimsOnlyAtTheLookup) => k04_a_queued_request_keeps_its_lease, 4, "its prefiller has";
    a_lease_shorter_than_promised: handoff(EndsLeasesSoonerThanPromised) => k04_vllm_50326, 4, "its prefiller has";
    a_failed_copy_that_is_ignored: tier(IgnoresAFailedCopy) => k05_the_device_fails_each_copy, 5, "bytes are wrong";
    a_lookup_that_consumes: tier(ForgetsWhatItHasOffered) => k06_asking_again_changes_nothing, 6, "resumed after 0";
    an_offer_of_too_much: tier(OffersAChunkTooMany) => k06_only_what_is_there_is_offered, 6, "resumed after 0";
    an_eviction_under_an_offer: tier(EvictsWhatItHasOffered).patience(SHORT_PATIENCE) => k06_lmcache_4133, 6, "bytes are wrong";
    no_promise: tier(PromisesNothing) => k07_something_is_promised, 7, "may always miss";
    always_a_miss: tier(AlwaysMisses) => k07_a_prompt_hits_again, 7, "resumed after 0";
    a_load_of_nothing: tier(LoadsNothing) => k07_a_prompt_hits_again, 7, "resumed after 0";
    a_flipped_bit: tier(FlipsABit) => k07_a_prompt_hits_again, 7, "bytes are wrong";
    a_flipped_bit_in_a_case_about_ids: tier(FlipsABit) => k01_reused_request_ids, 7, "(group 0, tokens 63..64)";
    a_hole_between_steps: tier(SkipsChunksThatSpanSteps) => k07_a_chunked_prefill_leaves_no_hole, 7, "resumed after 0";
    a_failed_save_for_good: tier(NeverRepeatsAFailedSave) => k07_a_failed_save_is_made_again, 7, "resumed after 0";
    a_network_that_moves_nothing: transport(MovesNothing) => k07_a_prompt_hits_again, 7, "bytes are wrong";
    a_network_that_drops_a_run: transport(LeavesOutTheLastRun) => k07_a_prompt_hits_again, 7, "bytes are wrong";
    only_the_first_group: tier(KeepsOnlyTheFirstGroup) => k08_every_boundary, 8, "of group 1, Window(40)";
    only_the_first_group_in_a_case_about_aborts: tier(KeepsOnlyTheFirstGroup) => k02_an_abort_at_every_turn, 8, "The offer lacks tokens";
    a_state_from_another_position: tier(OffersTheLastStateEverywhere) => k08_the_engine_takes_less, 8, "bytes are wrong";
    no_sinks: tier_for_all_caches(KeepsNoSinks) => k08_chunks_sinks_and_rings, 8, "resumed after 0";
    a_network_that_drops_a_run_of_a_chunk: transport(LeavesOutTheLastRun) => k08_chunks_sinks_and_rings, 7, "bytes are wrong";
    one_rank_that_loads_for_all: tier_for_all_caches(TakesContextRanksForCopies) => k09_context_parallel, 9, "earlier requests have left";
    a_network_that_drops_a_rank_s_run: transport(LeavesOutTheLastRun) => k09_context_parallel, 7, "bytes are wrong";
    a_flipped_bit_in_an_opaque_page: tier(FlipsABit) => k09_one_opaque_layer, 7, "bytes are wrong";
    buffers_lost_when_the_pools_move: tier(DropsItsBuffersWhenAttached) => k09_the_pools_move, 9, "bytes are wrong";
    a_false_promise_to_reshard: handoff(PairsOnlyWithEqualBlocks) => k09_unequal_engines, 9, "its prefiller has";
    keys_without_their_prefix: tier(HashesEachChunkAlone) => k10_a_changed_token, 10, "bytes are wrong";
    keys_without_the_lookahead: tier(HashesOnlyTokens) => k10_a_drafter_looks_ahead, 10, "bytes are wrong";
    keys_without_the_salt: tier(HashesOnlyTokens) => k10_vllm_53495, 10, "bytes are wrong";
    keys_without_the_image: tier(HashesOnlyTokens) => k10_lmcache_3301, 10, "bytes are wrong";
    a_reset_that_fences_no_save: tier(PublishesSavesAfterAReset) => k10_vllm_42695, 10, "bytes are wrong";
    a_save_across_a_reset_to_the_same_identity: tier(FencesSavesOnlyByTheirKeys) => k10_a_reset_to_the_same_identity, 10, "bytes are wrong";
    the_silent_no_op_of_vllm_36547: handoff(DropsTheFinishOfHybridModels) => k11_vllm_36547, 11, "its prefiller has 1999";
    right_only_at_the_root: tier(TakesItselfForTheRoot) => k11_vllm_33292, 11, "resumed after 0";
    a_lookup_without_an_answer: tier(NeverAnswers).patience(SHORT_PATIENCE) => k12_vllm_43433, 12, "stuck at";
    a_read_without_an_end: transport(NeverReturns).patience(SHORT_PATIENCE) => k12_a_tight_pool, 12, "stuck at";
    no_second_peer: handoff(KnowsOnlyItsFirstPeer) => k13_vllm_49238, 13, "its prefiller has";
    a_store_without_ranges: store(IgnoresRanges) => k14_a_store_reads_what_was_written, 14, "ranges";
    a_store_that_skips_answers: store(LeavesOutMissingObjects) => k14_a_store_reads_what_was_written, 14, "4 reads got 3";
    a_store_that_delivers_nothing: store(DeliversNothing) => k14_a_store_reads_what_was_written, 14, "in a delivery";
    a_store_that_keeps_damage: store(NeverReplacesAnObject) => k14_a_store_reads_what_was_written, 14, "replaced";
    a_store_that_writes_in_place: store(WritesInPlace) => k14_a_store_publishes_atomically, 14, "half written";
    a_store_that_skips_a_repair: store(SkipsAPutOfTheSameSize) => k14_a_store_reads_what_was_written, 14, "of the same size";
    a_store_with_one_temporary_name: store(SharesATemporaryName) => k14_a_store_has_several_writers, 14, "with several writers";
    a_store_with_a_short_listing: store(ListsOnlyOnePage) => k14_a_store_lists_its_objects, 14, "199 of 1199 objects are on no page";
    a_store_that_loses_a_page_s_edge: store(LosesAnObjectBetweenPages) => k14_a_store_lists_its_objects, 14, "1 of 1199 objects are on no page";
    a_store_that_pages_by_offset: store(NamesPagesByOffset) => k14_a_store_lists_its_objects, 14, "on no page";
    a_store_with_an_endless_listing: store(ListsTheFirstPageForEver) => k14_a_store_lists_its_objects, 14, "never ends";
    room_lost_to_failed_saves: tier(KeepsTheRoomOfAFailedSave) => k15_failed_saves_give_their_room_back, 15, "resumed after 0";
    no_eviction: tier(IgnoresItsBudget).patience(SHORT_PATIENCE) => k15_twice_the_budget, 15, "its budget is";
    evicted_entries_that_keep_their_memory: tier(NeverDropsACopyBuffer) => k15_twice_the_budget, 15, "bytes of copy buffers";
    an_account_that_never_falls: tier(KeepsItsAccountAfterAReset).patience(SHORT_PATIENCE) => k15_lmcache_4546, 15, "resumed after 0";
    bytes_counted_twice: tier(CountsItsBytesAgain) => k16_vllm_28585, 16, "bytes_loaded";
    a_hidden_miss: tier(PosesAsTheRemotePrefill) => k16_a_missed_prefill_is_counted, 16, "remote_prefills_missed is 0";
    any_key_is_accepted: dense_tier_by_name() => k17_an_unknown_key, 17, "DenseTier does not refuse";
    a_panic_on_parameters: tier(UnwrapsParameters) => k17_malformed_parameters, 17, "panicked in add_request";
    a_lookup_that_sleeps: tier(SleepsInLookup) => k18_vllm_45659, 18, "calls of `lookup`";
    a_lookup_that_never_returns: tier(WaitsInLookup).patience(SHORT_PATIENCE) => k18_a_frozen_backend, 18, "`lookup` has kept its thread";
    a_store_that_blocks: store(SleepsInGet) => k18_a_store_never_blocks, 18, "`get` has blocked the runtime's thread";
    a_task_that_blocks: store(SleepsInGet) => k18_no_job_blocks_a_thread, 18, "a task on the runtime has blocked";
    a_load_that_blocks: tier(SleepsInLoad) => k18_no_job_blocks_a_thread, 18, "`load` has blocked";
    a_copy_for_each_token: tier(CopiesTokenByToken) => k18_dynamo_12750, 18, "device was called";
    a_handshake_for_each_block: tier(DescribesEveryBlock) => k18_vllm_48209, 18, "about a pool of";
}
