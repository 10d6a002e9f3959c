//! A connector that checks the engine around it. See [`CheckingConnector`].
//!
//! This crate is a part of `kvrelay-testing`. Depend on that crate, whose paths are the stable ones.

mod block_uses;
mod finding;
mod finding_log;
mod layout;
mod messages;
mod outbox;
mod outstanding;
mod prefix_index;
mod records;
mod scheduler;
mod spans;
mod step_counter;
mod worker;

use std::sync::Arc;

pub use finding::{Breach, Finding};
use finding_log::FindingLog;
use kvrelay::config::Bounded;
use kvrelay::connector::{
    Capabilities, Connector, SchedulerConnector, SchedulerContext, Status, WorkerConnector,
    WorkerContext,
};
use kvrelay::registry::{FromConfig, Registration, Role};
use kvrelay::{Result, Scheduler, ensure};
pub use layout::{Slot, check_layout};
use outstanding::Outstanding;
use parking_lot::Mutex;
use serde::Deserialize;

const NAME: &str = "CheckingConnector";

kvrelay::register!(CheckingConnector::REGISTRATION);

/// The `kv_connector_extra_config` of a [`CheckingConnector`].
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[cfg_attr(
    feature = "schemars",
    schemars(description = "Finds an engine's mistakes. It is for tests.")
)]
#[serde(default, deny_unknown_fields)]
pub struct CheckingConfig {
    /// How many round trips to the ranks a block stays pinned.
    hold_steps: Bounded<2, 64>,
    /// The memory for prompts that it keeps and loads back, on all ranks together. With 0 it never
    /// loads.
    keep_bytes: u64,
}

impl Default for CheckingConfig {
    fn default() -> Self {
        Self { hold_steps: Bounded::of::<4>(), keep_bytes: 256 << 20 }
    }
}

/// A connector for testing an engine. It reports where the engine breaks the duties that
/// [`RankMemory::new`](kvrelay::memory::RankMemory::new) and [`Scheduler`] list. [`Breach`] names
/// the mistakes that it can find.
///
/// It pins what the engine declares final for a few steps and compares checksums, and it keeps
/// some prompts and loads them back slowly. It reads on the engine's worker thread, so it belongs
/// in tests and not in production.
///
/// Clones share their findings: put one in the stack and keep another. Make a new checker for
/// each engine. A finding is also logged, counted, and turns the connector's status unhealthy.
#[derive(Clone, Debug, Default)]
pub struct CheckingConnector {
    config: CheckingConfig,
    finding_log: Arc<Mutex<FindingLog>>,
    /// Shared with the scheduler connector that was built last.
    outstanding: Arc<Mutex<Arc<Mutex<Outstanding>>>>,
}

impl CheckingConnector {
    /// For [`Registry::register`](kvrelay::registry::Registry::register).
    pub const REGISTRATION: Registration = Registration::new::<Self>(NAME);

    /// A checker that holds blocks for 4 steps and keeps 256 MiB of prompts.
    pub fn new() -> Self {
        Self::default()
    }

    /// Holds blocks for `steps` round trips to the ranks, from 2 to 64.
    pub fn with_hold_steps(mut self, steps: u32) -> Result<Self> {
        self.config.hold_steps =
            Bounded::new(steps.into()).map_err(|error| error.context("hold_steps"))?;
        Ok(self)
    }

    /// Keeps at most `bytes` of prompts, for all ranks together. With 0 it never loads.
    #[must_use]
    pub fn with_keep_bytes(mut self, bytes: u64) -> Self {
        self.config.keep_bytes = bytes;
        self
    }

    /// The breaches so far, oldest first, and at most 16 of each rule.
    pub fn findings(&self) -> Vec<Finding> {
        self.finding_log.lock().findings().to_vec()
    }

    /// The [`findings`](Self::findings), and the breaches that show only at the end, such as a
    /// request that was never finished. Call it when the engine has nothing left to do.
    pub fn findings_at_rest(&self, scheduler: &Scheduler) -> Vec<Finding> {
        let mut finding_log = self.finding_log.lock().clone();
        let stats = scheduler.stats();
        let refused = stats.last_refusal.map(|error| {
            let detail =
                format!("{} calls were refused, the last so: {error}", stats.calls_refused);
            Finding::new(Breach::CallRefused, detail)
        });
        let pending = scheduler.has_pending_work().then(|| {
            let detail = format!(
                "the scheduler has pending work and {} pins: the engine has stopped stepping, or \
                 has lost a fence, a step or a report",
                stats.pins
            );
            Finding::new(Breach::WorkLeftPending, detail)
        });
        let left = self.outstanding.lock().lock().at_rest(self.config.hold_steps.get());
        for finding in refused.into_iter().chain(left).chain(pending) {
            finding_log.add(&finding);
        }
        finding_log.findings().to_vec()
    }

    /// Passes or fails an engine whose checker was built from a config, so that the test has no
    /// clone of it. Call it when the engine has nothing left to do. It also fails if no checker
    /// compared anything.
    pub fn verify(scheduler: &Scheduler) -> Result<()> {
        let (health, stats) = (scheduler.health(), scheduler.stats());
        for connector in &health.connectors {
            if let (Some(findings), Status::Unhealthy(first)) =
                (connector.counters.get("findings"), &connector.status)
            {
                return Err(first
                    .clone()
                    .context(format_args!("the first of {findings} findings")));
            }
        }
        if let Some(last) = stats.last_refusal {
            return Err(
                last.context(format_args!("the last of {} refused calls", stats.calls_refused))
            );
        }
        let (added, finished) = (health.total("requests_added"), health.total("requests_finished"));
        ensure!(added == finished, Misuse, "{added} requests were added, and {finished} finished");
        ensure!(
            !scheduler.has_pending_work(),
            Misuse,
            "the engine has stopped stepping with work pending and {} pins on",
            stats.pins
        );
        ensure!(
            health.total("blocks_compared") > 0,
            Config,
            "no block was compared: the stack has no {NAME}, or the engine declared nothing final"
        );
        Ok(())
    }
}

impl FromConfig for CheckingConnector {
    type Config = CheckingConfig;

    #[cfg(feature = "schemars")]
    fn schema() -> Option<kvrelay::config::Json> {
        Some(kvrelay::config::Json::schema_of::<Self::Config>())
    }

    fn from_config(config: CheckingConfig, _: Role) -> Result<Self> {
        Ok(Self { config, ..Self::default() })
    }
}

impl Connector for CheckingConnector {
    fn name(&self) -> &str {
        NAME
    }

    /// It promises no hit, because it keeps only a sample of the prompts.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default().context_parallel().chunks_sinks_and_rings()
    }

    fn scheduler(&self, context: &SchedulerContext) -> Result<Box<dyn SchedulerConnector>> {
        let outstanding = Arc::default();
        *self.outstanding.lock() = Arc::clone(&outstanding);
        let finding_log = self.finding_log.clone();
        Ok(Box::new(scheduler::CheckingScheduler::new(
            &self.config,
            context,
            finding_log,
            outstanding,
        )))
    }

    fn worker(&self, context: &WorkerContext) -> Result<Box<dyn WorkerConnector>> {
        Ok(Box::new(worker::CheckingWorker::new(context, self.finding_log.clone())))
    }
}
