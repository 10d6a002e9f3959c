//! Reports and plans as people read them.

use std::ops::Range;

use indicatif::{DecimalBytes, HumanBytes, HumanCount};
use kvrelay::Usage;
use kvrelay_testing::kit::{CaseOutcome, Conformance, Soak};
use kvrelay_testing::{EngineSummary, PlanSummary, RankRead, RunReport};

pub(crate) fn report(report: &RunReport) -> String {
    let engines = &report.engines;
    let engines: Vec<_> = engines
        .prefill
        .iter()
        .map(|usage| ("prefill", usage))
        .chain([("decode", &engines.decode)])
        .collect();
    let mut connectors: Vec<_> =
        engines.iter().flat_map(|(_, usage)| usage.by_connector.keys()).collect();
    connectors.sort();
    connectors.dedup();

    let width = connectors.iter().map(|name| name.chars().count() + 4).max().unwrap_or(0).max(24);
    let row = |label: &str, cells: Vec<String>| {
        cells.iter().fold(format!("{label:width$}"), |line, cell| format!("{line}{cell:>14}"))
    };
    let tokens = |label: &str, count: &dyn Fn(&Usage) -> u64| {
        row(label, engines.iter().map(|(_, usage)| HumanCount(count(usage)).to_string()).collect())
    };
    let mut lines = vec![
        row("", engines.iter().map(|(name, _)| (*name).to_owned()).collect()),
        tokens("prompt tokens", &|usage| usage.prompt_tokens),
        tokens("  local compute", &|usage| usage.local_compute),
        tokens("  local cache hit", &|usage| usage.local_cache_hit),
        tokens("  external KV transfer", &|usage| usage.external_kv_transfer),
    ];
    lines.extend(connectors.iter().map(|name| {
        tokens(&format!("    {name}"), &|usage| usage.by_connector.get(*name).copied().unwrap_or(0))
    }));
    lines.push(String::new());

    let counts = |counts: &[(u64, &str)]| {
        counts
            .iter()
            .map(|(count, what)| format!("{} {what}", HumanCount(*count)))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let requests = report.requests;
    let facts = [
        (
            "requests",
            Some(counts(&[
                (requests.completed, "completed"),
                (requests.aborted, "aborted"),
                (requests.failed, "failed"),
                (report.preemptions, "preemptions"),
            ])),
        ),
        (
            "drafts",
            Some(counts(&[
                (report.drafts_accepted, "accepted"),
                (report.drafts_rejected, "rejected"),
            ]))
            .filter(|_| report.drafts_accepted + report.drafts_rejected > 0),
        ),
        (
            "bytes",
            Some(counts(&[(report.bytes_verified, "verified"), (report.bytes_wrong, "wrong")])),
        ),
        (
            "holds",
            Some(counts(&[
                (report.blocks_leaked, "blocks leaked"),
                (report.leases_expired, "leases expired"),
                (report.saves_dropped, "saves dropped"),
            ])),
        ),
        (
            "loads",
            Some(counts(&[
                (report.failed_loads, "failed"),
                (report.loads_taken_over, "taken over"),
                (report.lookups_timed_out, "lookups timed out"),
            ])),
        ),
        (
            "handoffs missed",
            Some(counts(&[
                (report.handoffs_missed, "by prefill"),
                (report.remote_prefills_missed, "by decode"),
            ]))
            .filter(|_| engines.len() > 1),
        ),
        (
            "bandwidth of a load",
            report
                .load_gb_per_second
                .map(|speed| format!("{}/s", DecimalBytes((speed * 1e9) as u64))),
        ),
        (
            "time to first token",
            report.ttft_ms.map(|ttft| format!("{:.1} ms median, {:.1} ms p99", ttft.p50, ttft.p99)),
        ),
        ("time", Some(format!("{:.2} s", report.seconds))),
    ];
    lines.extend(
        facts.into_iter().filter_map(|(label, fact)| Some(format!("{label:width$}{}", fact?))),
    );
    lines.join("\n")
}

pub(crate) fn plan(plan: &PlanSummary) -> String {
    let mut lines = vec![format!("model    {}: {}", plan.model, plan.decode.groups.join(", "))];
    lines.push(format!("dtype    {}", plan.decode.kv_cache_dtype));
    if plan.speculative_tokens > 0 {
        let PlanSummary { draft_layers, speculative_tokens, .. } = plan;
        lines.push(format!(
            "drafter  layers with a cache: {draft_layers}; tokens a step: {speculative_tokens}"
        ));
    }
    lines.extend(plan.notes.iter().map(|note| format!("note     {note}")));
    lines.extend(plan.prefill.iter().map(|prefill| format!("prefill  {}", engine(prefill))));
    lines.push(format!("decode   {}\n", engine(&plan.decode)));
    if plan.prefill.is_none() {
        lines.push(
            "The scenario is valid. It has no prefill engine, so there is nothing to pair."
                .to_owned(),
        );
        return lines.join("\n");
    }
    lines.push(format!(
        "The engines pair. A prompt of {} tokens moves {}.",
        HumanCount(plan.prompt_tokens.into()),
        cost(plan.bytes, plan.wire_bytes, plan.runs, plan.reshape)
    ));
    for rank in &plan.ranks {
        lines.push(format!("\ndecode rank {}", rank.decode_rank));
        lines.extend(rank.reads.iter().flat_map(read));
    }
    lines.join("\n")
}

fn engine(engine: &EngineSummary) -> String {
    let EngineSummary { tp, pp, dcp, cp_interleave, block_size, logical_block_size, .. } = engine;
    let mut text = format!("tp {tp}, pp {pp}");
    if *dcp > 1 {
        text += &format!(", dcp {dcp} with an interleave of {cp_interleave}");
    }
    text += &format!(", blocks of {block_size} tokens");
    if logical_block_size > block_size {
        let blocks = logical_block_size / block_size;
        text += &format!(", {blocks} to a logical block of {logical_block_size}");
    }
    text
}

fn read(read: &RankRead) -> impl Iterator<Item = String> {
    let shards = read.shards.iter().map(|shard| {
        let layers: Vec<_> = shard.layers.iter().map(span).collect();
        format!(
            "    heads {} of {} in layers {}",
            span(&shard.heads),
            shard.parts.join(", "),
            layers.join(", ")
        )
    });
    [format!(
        "  from prefill rank {}: {}",
        read.prefill_rank,
        cost(read.bytes, read.wire_bytes, read.runs, read.reshape)
    )]
    .into_iter()
    .chain(shards)
}

fn cost(bytes: u64, wire_bytes: u64, runs: u64, reshape: bool) -> String {
    let reshaping = match reshape {
        true => format!("read as {} and reshaped on the decoder", HumanBytes(wire_bytes)),
        false => "with no reshaping".to_owned(),
    };
    format!("{} in at most {} runs, {reshaping}", HumanBytes(bytes), HumanCount(runs))
}

fn span(range: &Range<u32>) -> String {
    if range.len() == 1 {
        range.start.to_string()
    } else {
        format!("{}-{}", range.start, range.end - 1)
    }
}

pub(crate) fn conformance(report: &Conformance) -> String {
    let width = report.cases.iter().map(|case| case.name.len()).max().unwrap_or(0);
    let mut lines = Vec::new();
    for case in &report.cases {
        let outcome = match &case.outcome {
            CaseOutcome::Passed { .. } => "passed".to_owned(),
            CaseOutcome::Skipped { reason, .. } => format!("skipped: {reason}"),
            CaseOutcome::Failed(failure) => format!("FAILED: {}\n{failure}", case.about),
            other => format!("{other:?}"),
        };
        lines.push(format!("{:width$}  {outcome}", case.name));
    }
    let Conformance { passed, failed, skipped, .. } = report;
    format!("{}\n\n{passed} passed, {failed} failed, {skipped} skipped", lines.join("\n"))
}

pub(crate) fn soak(soak: &Soak) -> String {
    let counts = [
        ("requests", soak.requests),
        ("faults", soak.faults),
        ("short loads", soak.short_loads),
        ("tokens not computed", soak.tokens_skipped),
        ("promised hits checked", soak.hits_checked),
        ("  in push mode", soak.push_hits_checked),
        ("bytes verified", soak.bytes_verified),
    ];
    let mut lines =
        Vec::from(counts.map(|(label, count)| format!("{label:24}{}", HumanCount(count))));
    let memory = soak
        .resident_bytes
        .iter()
        .map(|[start, end]| format!("{} to {}", HumanBytes(*start), HumanBytes(*end)));
    lines.push(format!("{:24}{}", "memory in each setup", memory.collect::<Vec<_>>().join(", ")));
    lines.push(
        soak.failure
            .as_ref()
            .map_or("\npassed".to_owned(), |failure| format!("\nFAILED\n{failure}")),
    );
    lines.join("\n")
}
