//! A sweep as people read it.

use indicatif::{HumanBytes, HumanCount};

use super::{Served, Sweep};

pub(super) fn text(sweep: &Sweep) -> String {
    let percent = |served: &Served| format!("{:.2}%", 100.0 * served.hit_rate);
    let row = |cells: Vec<String>| cells.iter().map(|cell| format!(" {cell:>12}")).collect();
    let mut lines = vec![format!(
        "Prompt tokens served, of {} in {} requests. A chunk has {} tokens.\n",
        HumanCount(sweep.prompt_tokens),
        HumanCount(sweep.requests as u64),
        sweep.chunk_tokens
    )];
    lines.extend(sweep.capacities.first().map(|first| {
        let sizes =
            ["chunks", "tokens"].into_iter().chain(first.cpu_bytes_to_use.map(|_| "memory"));
        row(sizes.chain(first.policies.keys().copied()).map(str::to_owned).collect())
    }));
    for capacity in &sweep.capacities {
        let counts = [capacity.chunks, capacity.chunks * sweep.chunk_tokens];
        let mut cells = counts.map(|count| HumanCount(count).to_string()).to_vec();
        cells.extend(capacity.cpu_bytes_to_use.map(|bytes| HumanBytes(bytes).to_string()));
        cells.extend(capacity.policies.values().map(percent));
        lines.push(row(cells));
    }
    lines.push(format!(
        "\nWith room for all {} chunks: {}",
        HumanCount(sweep.distinct_chunks),
        percent(&sweep.unlimited)
    ));
    lines.join("\n")
}
