use super::bind::Bound;
use crate::{RegionId, Result, ensure};

/// A longer list could take gigabytes. A caller sees from its [`Cost`](super::Cost) when to cut a
/// range of tokens into shorter ones.
const MAX_RUNS: u64 = 1 << 22;

/// Contiguous bytes to read from a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Run {
    /// The peer's region.
    pub region: RegionId,
    /// Where in that region the bytes start.
    pub offset: u64,
    /// The number of bytes.
    pub len: u64,
    /// Where the bytes go: an address in the cache, or an offset into a staging buffer.
    pub local: u64,
}

/// Collects the runs of bound copies, each with its local region: two allocations may touch and
/// still need a descriptor each.
#[derive(Default)]
pub(crate) struct RunList {
    runs: Vec<(RegionId, Run)>,
    asked: u64,
}

impl RunList {
    /// Adds the runs of `copy`, whose first lands at `local`.
    pub(crate) fn add(&mut self, copy: &Bound<'_>, local: u64) {
        self.asked = self.asked.saturating_add(copy.nest.runs());
        if self.asked <= MAX_RUNS {
            copy.nest.for_each_run(copy.src, local, &mut |offset, local| {
                self.runs.push((
                    copy.dst_region,
                    Run { region: copy.src_region, offset, len: copy.nest.run, local },
                ));
            });
        }
    }

    /// Orders the runs by their local place, and joins those that touch on both sides.
    pub(crate) fn merge(mut self) -> Result<Vec<Run>> {
        ensure!(
            self.asked <= MAX_RUNS,
            Incompatible,
            "one read would take {} runs, and the most is {MAX_RUNS}",
            self.asked
        );
        self.runs.sort_unstable_by_key(|(_, run)| run.local);
        self.runs.dedup_by(|(next_region, next), (region, run)| {
            let touches = (*region, run.region, run.offset + run.len, run.local + run.len)
                == (*next_region, next.region, next.offset, next.local);
            if touches {
                run.len += next.len;
            }
            touches
        });
        Ok(self.runs.into_iter().map(|(_, run)| run).collect())
    }
}
