//! The scheduler's driver as vLLM's scheduler calls it: requests by name, one pool of blocks, and
//! hooks that may be repeated or abandoned.

use std::collections::{BTreeMap, HashMap};

use kvrelay::connector::{Capabilities, Placeholder, Status};
use kvrelay::events::EventOptions;
use kvrelay::{
    BlockId, BlockTables, CacheSpec, Coverage, ErrorKind, FailurePolicy, FinishReason, GroupId,
    Hit, LoadId, LoadResult, Phase, Pins, Prompt, Report, Request, Result, Scheduler, Snapshot,
    Stack, Step, TransferParams, ensure, error,
};
use pyo3::FromPyObject;
use pyo3::pybacked::PyBackedBytes;

use crate::description;
use crate::weights::Weights;
use crate::wire::Handshake;

/// vLLM's stand-in for a block that a window or a state has left.
const NULL_BLOCK: u32 = 0;

#[derive(FromPyObject)]
#[pyo3(transparent)]
pub(crate) struct Tables(Vec<Vec<u32>>);

impl BlockTables for Tables {
    fn block(&self, group: GroupId, place: u32) -> Option<BlockId> {
        let block = *self.0.get(group.index())?.get(place as usize)?;
        (block != NULL_BLOCK).then(|| BlockId::new(block))
    }
}

/// How far a request has come.
#[derive(FromPyObject)]
pub(crate) struct Progress {
    name: String,
    /// The generated tokens that the driver has not seen.
    new_tokens: Vec<u32>,
    /// vLLM's hashes of the blocks that those complete, if cache events need them.
    new_hashes: Vec<PyBackedBytes>,
    /// The tokens that are final after the step.
    computed: u32,
    tables: Tables,
    /// The group, block and position of each recurrent state that is final.
    states: Vec<(u32, u32, u32)>,
}

impl Progress {
    fn snapshots(&self) -> Vec<Snapshot> {
        let states = self.states.iter().filter(|(_, _, position)| *position <= self.computed);
        states
            .map(|&(group, block, at)| Snapshot::new(GroupId::new(group), BlockId::new(block), at))
            .collect()
    }
}

/// Translates vLLM's scheduler hooks into calls of the [`Scheduler`].
pub(crate) struct Bridge {
    requests: HashMap<String, Request>,
    /// This step's lookups, each with vLLM's own hit.
    hits: HashMap<String, (u32, Hit)>,
    /// The request that vLLM has parked for each load.
    parked: HashMap<LoadId, String>,
    /// The requests for vLLM's `finished_recving`.
    pub(crate) received: Vec<String>,
    /// Why the last lookup's request must end with an error, if it must.
    pub(crate) refusal: Option<String>,
    pub(crate) pins: Vec<u32>,
    pub(crate) unpins: Vec<u32>,
    described: description::Cache,
    cache: CacheSpec,
    pub(crate) capabilities: Capabilities,
    pub(crate) driver: Scheduler,
}

impl Bridge {
    /// With `hash_block_size`, the scheduler makes cache events for vLLM's hashes of that many tokens.
    pub(crate) fn start(
        config: &str,
        handshakes: Vec<Handshake>,
        hash_block_size: Option<u32>,
    ) -> Result<Self> {
        let first = handshakes.first().ok_or_else(|| error!(Config, "no worker has a KV cache"))?;
        ensure!(
            handshakes.iter().all(|rank| rank.cache.is_opaque() == first.cache.is_opaque()),
            Config,
            "kvrelay does not support opaque attention pages on some pipeline stages only \
             (set `legacy_packings` to false in kv_connector_extra_config)"
        );
        let (described, cache) = (first.cache.clone(), first.cache.spec()?);
        let stack = Stack::from_json(config, &cache)?;
        let mut builder = Scheduler::builder(&stack, &cache)
            .default_failure_policy(FailurePolicy::Fail)
            .accept_hits_up_to_stop();
        // vLLM takes bad blocks only from a cache of one group.
        if cache.single_group().is_ok() {
            builder = builder.accept_short_loads();
        }
        if let Some(tokens) = hash_block_size {
            builder = builder.events(EventOptions::default().block_size(tokens));
        }
        Ok(Self {
            driver: builder.build(handshakes.into_iter().map(|rank| rank.hello).collect())?,
            requests: HashMap::new(),
            hits: HashMap::new(),
            parked: HashMap::new(),
            received: Vec::new(),
            refusal: None,
            pins: Vec::new(),
            unpins: Vec::new(),
            capabilities: stack.connector().capabilities(),
            described,
            cache,
        })
    }

    /// The listed peer that start-up still waits for. A peer that cannot pair is an error.
    pub(crate) fn awaited_peer(&self) -> Result<Option<String>> {
        let mut awaited = None;
        for connector in self.driver.health().connectors {
            match connector.status {
                Status::Unhealthy(error) if error.kind() == ErrorKind::Incompatible => {
                    return Err(error.in_connector(&connector.name));
                }
                Status::NotReady(error) => awaited = Some(format!("{}: {error}", connector.name)),
                _ => {}
            }
        }
        Ok(awaited)
    }

    /// Returns how many of the prompt's tokens vLLM is to compute, and where a decoder will resume
    /// if the request is to be handed off.
    pub(crate) fn add_request(
        &mut self,
        name: String,
        prompt: Prompt,
        params: TransferParams,
    ) -> Result<(u32, Option<u32>)> {
        let handle = self.driver.add_request(&name, prompt, params)?;
        let points = (handle.stop_at(), handle.resumes_at());
        self.requests.insert(name, handle);
        Ok(points)
    }

    /// The placeholders in the request's keys, which may be its prefiller's.
    pub(crate) fn placeholders(&mut self, name: &str) -> Result<Vec<Placeholder>> {
        self.driver.placeholders(find(&self.requests, name)?)
    }

    pub(crate) fn set_block_hashes(&mut self, name: &str, hashes: &[PyBackedBytes]) -> Result<()> {
        self.driver.append_block_hashes(find(&self.requests, name)?, hashes)
    }

    /// The tokens that connectors have beyond vLLM's own `local` ones, once they have answered.
    /// A request that must not run gets no answer, and leaves a [`refusal`](Self::refusal).
    ///
    /// With `may_reach_stop`, a prefill that stops early may get a hit of all its tokens.
    pub(crate) fn lookup(
        &mut self,
        name: &str,
        new_tokens: &[u32],
        local: u32,
        may_load: bool,
        may_reach_stop: bool,
    ) -> Result<Option<u32>> {
        // A forced reset preempts between steps, so this may be the first that we hear of it.
        self.preempt(name)?;
        let request = find(&self.requests, name)?;
        // vLLM has ended such a request itself, unless it was told to recompute every failed load.
        if let Phase::Failed(reason) = self.driver.phase(request)? {
            self.refusal = Some(reason.to_string());
            return Ok(None);
        }
        self.driver.append_tokens(request, new_tokens)?;
        let held = local_coverage(&self.cache, local);
        let hit = match may_load {
            true => self.driver.lookup(request, &held)?,
            false => Some(self.driver.local_hit(request, &held)?),
        };
        let Some(mut hit) = hit else { return Ok(None) };
        if !may_reach_stop && request.resumes_at() == Some(request.stop_at()) {
            hit = hit.at_most(self.cache.longest_hit(request.stop_at()));
        }
        if let Some(reason) = self.driver.refusal(request, &hit)? {
            self.refusal = Some(reason.to_string());
            return Ok(None);
        }
        let external = hit.tokens().saturating_sub(local);
        self.hits.insert(name.to_owned(), (local, hit));
        Ok(Some(external))
    }

    /// For each window that a load of `external` tokens of the last lookup could fill from further
    /// back: its group, and the place of the first block that would be whole.
    pub(crate) fn first_whole_blocks(&mut self, name: &str, external: u32) -> BTreeMap<u32, u32> {
        let Some((name, (local, hit))) = self.hits.remove_entry(name) else {
            return BTreeMap::new();
        };
        let hit = hit.at_most(local + external);
        let earlier = hit.for_prefix_cache();
        let places = earlier.iter().filter_map(|(id, tokens)| {
            let group = self.cache.group(id)?;
            let is_next_to_window = tokens.end == group.needs(hit.tokens()).start;
            is_next_to_window.then(|| (id.get(), tokens.start / group.block_size()))
        });
        let places = places.collect();
        self.hits.insert(name, (local, hit));
        places
    }

    /// Starts to load `external` tokens of the last lookup, and returns them by connector. vLLM
    /// admits a request again after its load, with no lookup, and that starts nothing.
    pub(crate) fn admit(
        &mut self,
        name: &str,
        external: u32,
        tables: &Tables,
    ) -> Result<BTreeMap<String, u64>> {
        let Some((local, hit)) = self.hits.remove(name) else {
            ensure!(external == 0, Misuse, "request {name} is to load without a lookup");
            return Ok(BTreeMap::new());
        };
        let hit = hit.at_most(local + external);
        let resume = hit.tokens();
        ensure!(
            external == 0 || resume == local + external,
            Misuse,
            "vLLM resumes request {name} after {} tokens, and the hit serves {resume}",
            local + external
        );
        let request = find(&self.requests, name)?;
        let started = self.driver.start_load(request, hit, tables)?;
        self.pin(started.pins);
        let Some(load) = started.load else {
            // A window of one token needs no bytes, and vLLM parks the request all the same.
            self.received.extend((external > 0).then(|| name.to_owned()));
            return Ok(BTreeMap::new());
        };
        self.parked.insert(load, name.to_owned());
        Ok(self.driver.tokens_under_way(load))
    }

    /// The tokens by connector that [`admit`](Self::admit) would load of the last lookup.
    pub(crate) fn tokens_on_offer(&self, name: &str) -> BTreeMap<String, u64> {
        self.hits.get(name).map(|(_, hit)| self.driver.tokens_on_offer(hit)).unwrap_or_default()
    }

    /// Takes the place of [`admit`](Self::admit) beside siblings in vLLM's `MultiConnector`, one of
    /// which has loaded the request's tokens from `local` to `tokens`.
    pub(crate) fn resume(&mut self, name: &str, local: u32, tokens: u32) -> Result<()> {
        self.preempt(name)?;
        self.driver.resume_after_engine_load(find(&self.requests, name)?, local, tokens)
    }

    pub(crate) fn step(&mut self, preempted: &[String], progress: &[Progress]) -> Result<Step> {
        // A hit keeps entries from eviction, and vLLM looks up again before each admission.
        self.hits.clear();
        preempted.iter().try_for_each(|name| self.preempt(name))?;
        for progress in progress {
            // The driver must hear of a request's first step even if no more tokens are final after
            // it, as with a drafter's lookahead.
            if let Some(before) = self.append_tokens(progress)? {
                self.declare(progress, progress.computed.max(before), &progress.snapshots())?;
            }
        }
        let step = self.driver.build_step();
        self.collect();
        Ok(step)
    }

    pub(crate) fn handle_reports(&mut self, reports: Vec<Report>) {
        for report in reports {
            self.driver.handle_report(report);
        }
        self.collect();
    }

    pub(crate) fn finish(
        &mut self,
        progress: &Progress,
        reason: FinishReason,
    ) -> Result<Option<TransferParams>> {
        self.collect();
        if self.append_tokens(progress)?.is_some_and(|before| progress.computed > before) {
            self.declare(progress, progress.computed, &[])?;
        }
        self.hits.remove(&progress.name);
        let Some(request) = self.requests.remove(&progress.name) else { return Ok(None) };
        let ran = matches!(self.driver.phase(&request)?, Phase::Running(_));
        let states = if ran { progress.snapshots() } else { Vec::new() };
        let ended = self.driver.request_finished(request, reason, &progress.tables, &states);
        self.pin(ended.pins);
        Ok(ended.kv_transfer_params)
    }

    pub(crate) fn reset(&mut self, weights: Weights) {
        self.hits.clear();
        self.driver.reset(weights.identity(&self.described));
        self.collect();
    }

    pub(crate) fn has_pending_work(&self) -> bool {
        self.driver.has_pending_work() || !self.received.is_empty()
    }

    /// Whether the request is loading or running. It is not once its load has failed.
    pub(crate) fn has_blocks(&mut self, name: &str) -> Result<bool> {
        Ok(self.driver.phase(find(&self.requests, name)?)?.has_blocks())
    }

    pub(crate) fn preempt(&mut self, name: &str) -> Result<()> {
        if self.has_blocks(name)? {
            self.driver.preempt(find(&self.requests, name)?)?;
        }
        Ok(())
    }

    /// Adds the request's new tokens. Returns how many of its tokens are final, if it is running.
    fn append_tokens(&mut self, progress: &Progress) -> Result<Option<u32>> {
        let request = find(&self.requests, &progress.name)?;
        self.driver.append_tokens(request, &progress.new_tokens)?;
        self.driver.append_block_hashes(request, &progress.new_hashes)?;
        let Phase::Running(tokens) = self.driver.phase(request)? else { return Ok(None) };
        Ok(Some(tokens))
    }

    fn declare(&mut self, progress: &Progress, tokens: u32, states: &[Snapshot]) -> Result<()> {
        let request = find(&self.requests, &progress.name)?;
        let pins = self.driver.computed(request, tokens, &progress.tables, states)?;
        self.pin(pins);
        Ok(())
    }

    fn pin(&mut self, pins: Pins) {
        self.pins.extend(pins.iter().map(|pin| pin.block.get()));
    }

    /// Takes the driver's verdicts and unpins. vLLM must hear exactly once of each request that it
    /// has parked for a load.
    ///
    /// vLLM reads load failures before it gives us the workers' reports, so a failure that we added
    /// here would be ignored. The next step therefore carries an awaited failure to the workers,
    /// which report it. Every other verdict goes into `received`.
    fn collect(&mut self) {
        let finished = self.driver.get_finished();
        self.unpins.extend(finished.unpins.iter().map(|pin| pin.block.get()));
        for verdict in finished.loads {
            let Some(name) = self.parked.remove(&verdict.load) else { continue };
            if !verdict.awaited || matches!(verdict.result, LoadResult::Complete(_)) {
                self.received.push(name);
            }
        }
    }
}

fn find<'a>(requests: &'a HashMap<String, Request>, name: &str) -> Result<&'a Request> {
    requests.get(name).ok_or_else(|| error!(Misuse, "request {name} is not known"))
}

/// What vLLM's hit of `tokens` has: the whole blocks under each window, and the state at its end.
fn local_coverage(cache: &CacheSpec, tokens: u32) -> Coverage {
    let held = cache.groups().map(|(id, group)| {
        let needed = group.needs(tokens);
        if group.is_recurrent() {
            (id, needed)
        } else {
            (id, group.table_span(&needed).start * group.block_size()..tokens)
        }
    });
    held.collect()
}
