//! Random traffic and faults for as long as is asked, through one pair of engines at a time.

use std::sync::Arc;

use kvrelay::Result;
use kvrelay_testing_engine::Side;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use super::script::Script;
use super::{Failure, Kit, caches};
use crate::sim::{Setup, Simulator, StackPlacement, Totals, supervise};

/// What a [`Kit::soak`] has done.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Soak {
    /// The requests that ended, in whatever way.
    pub requests: u64,
    /// The faults, deaths and resets among them.
    pub faults: u64,
    /// The prompt tokens that engines did not have to compute.
    pub tokens_skipped: u64,
    /// The requests that were owed a hit, and got it.
    pub hits_checked: u64,
    /// Of those requests, the decode requests in push mode.
    pub push_hits_checked: u64,
    /// The loads that failed midway, after which an engine resumed from the blocks that had
    /// arrived.
    pub short_loads: u64,
    /// The bytes that were loaded and found right.
    pub bytes_verified: u64,
    /// For each setup, this process's resident bytes after three quarters of the requests and at
    /// the end. No engine restarts in the second half. It is empty where the system does not say.
    pub resident_bytes: Vec<[u64; 2]>,
    /// The broken rule that stopped the soak, if any.
    pub failure: Option<Failure>,
}

impl Kit {
    /// Serves about `requests` random requests under random faults, in equal shares on each kind
    /// of cache, and checks all that the cases check. `progress` is told how many have ended.
    pub fn soak(
        &self,
        requests: u64,
        progress: impl Fn(u64) + Send + Sync + 'static,
    ) -> Result<Soak> {
        self.check_seed()?;
        let (capabilities, progress) = (self.subject.capabilities()?, Arc::new(progress));
        let mut setups = Vec::new();
        let matrix =
            caches::matrix().into_iter().enumerate().map(|(place, setup)| reshard(setup, place));
        let declared =
            caches::context_parallel().into_iter().chain(caches::chunks_sinks_and_rings());
        for (place, setup) in matrix.chain(declared).enumerate() {
            let setup = vary(setup, place).changed(|setup| {
                // A twin's lease would find no reader, since only one connector streams.
                setup.is_push =
                    self.subject.origin.has_push_mode() && setup.placement != StackPlacement::Twin;
            });
            if caches::why_not_served(&setup, &capabilities)?.is_none() {
                setups.push(setup);
            }
        }
        let (share, mut soak) = (requests.div_ceil(setups.len() as u64), Soak::default());
        for (place, setup) in (0..).zip(setups) {
            let (shape, seed) = (
                setup.shape(Side::Decode, "any", 1)?,
                self.seed.wrapping_mul(16).wrapping_add(place),
            );
            let mut traffic = Script::new(&capabilities, &shape, &self.subject.origin, seed)?
                .traffic()
                .with_push(setup.is_push);
            let trial = self.trial(capabilities, setup, traffic.longest());
            let episode = Arc::new(Mutex::new(Vec::new()));
            let (playing, progress, before) = (episode.clone(), progress.clone(), soak.requests);
            let serve = move |simulator: &mut Simulator| {
                let (mut totals, mut resident) = (Totals::default(), Vec::new());
                for (deaths, until) in
                    [(true, share / 2), (false, share - share / 4), (false, share)]
                {
                    while totals.requests < until {
                        let events = traffic.episode(deaths);
                        playing.lock().clone_from(&events);
                        totals = simulator.play(&events)?;
                        progress(before + totals.requests);
                    }
                    resident.extend(resident_bytes().filter(|_| !deaths));
                }
                Ok((totals, resident))
            };
            match supervise(trial.clone(), serve) {
                Ok((totals, resident)) => soak.add(totals, &resident),
                Err(found) => {
                    soak.failure =
                        Some(Failure::of_run(&trial, trial.shrink(&episode.lock(), found), None));
                    break;
                }
            }
        }
        Ok(soak)
    }
}

/// Spreads the placements, short steps, short loads, a prefix cache and a drafter over the setups.
fn vary(setup: Setup, place: usize) -> Setup {
    let setup = setup.changed(|setup| {
        setup.placement = StackPlacement::ALL[(place + place / 4) % 4];
        // The matrix has caches of one group at places 0, 3, 4 and 7, so one dense and one MLA
        // accept short loads.
        setup.short_loads = (2..6).contains(&(place % 8));
        setup.drafter = place % 5 == 1;
    });
    setup.with(json!({"max_step_tokens": 100, "prefix_caching": place % 2 == 1}))
}

/// Makes the engines unequal in a third of the matrix.
fn reshard(setup: Setup, place: usize) -> Setup {
    if place.is_multiple_of(3) {
        setup.on(Side::Decode, json!({"tp": 1, "block_size": 32, "layout": "LBNHC"}))
    } else {
        setup
    }
}

impl Soak {
    fn add(&mut self, totals: Totals, resident: &[u64]) {
        self.requests += totals.requests;
        self.faults += totals.faults;
        self.tokens_skipped += totals.tokens_skipped;
        self.short_loads += totals.short_loads;
        self.hits_checked += totals.hits_checked;
        self.push_hits_checked += totals.push_hits_checked;
        self.bytes_verified += totals.bytes_verified;
        self.resident_bytes.extend(<[u64; 2]>::try_from(resident));
    }
}

fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.trim().strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10)
}
