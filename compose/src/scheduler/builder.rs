use kvrelay_core::driver::{EventQueue, LinkReceiver};
use kvrelay_core::events::EventOptions;
use kvrelay_core::{CacheSpec, Result};

use super::connectors::Connectors;
use super::driver::Scheduler;
use super::holds::Holds;
use super::jobs::Jobs;
use super::loads::Loads;
use super::metrics::Metrics;
use super::shared::Shared;
use crate::contained::Contained;
use crate::messages::Hello;
use crate::{FailurePolicy, Stack};

/// Builds a [`Scheduler`], with options that say what the engine supports.
#[derive(Debug)]
#[must_use]
pub struct SchedulerBuilder<'a> {
    pub(crate) stack: &'a Stack,
    pub(crate) cache: &'a CacheSpec,
    short_loads: bool,
    hits_up_to_stop: bool,
    default_policy: FailurePolicy,
    events: Option<EventOptions>,
}

impl Scheduler {
    /// Begins to build the scheduler of `stack`.
    pub fn builder<'a>(stack: &'a Stack, cache: &'a CacheSpec) -> SchedulerBuilder<'a> {
        SchedulerBuilder {
            stack,
            cache,
            short_loads: false,
            hits_up_to_stop: false,
            default_policy: FailurePolicy::Recompute,
            events: None,
        }
    }
}

impl SchedulerBuilder<'_> {
    /// The engine can keep the whole blocks that a failing load did deliver, and compute on from
    /// there. The cache must be one full-attention group. By default such a load fails.
    pub fn accept_short_loads(mut self) -> Self {
        self.short_loads = true;
        self
    }

    /// The engine can hand off a request that has nothing left to compute. A prefiller with recurrent
    /// state [stops early](crate::Request::stop_at), and that is where a tier has the state when the
    /// same prompt comes again. By default a hit ends before the stop, and so misses that state.
    ///
    /// After such a hit, call `computed` with the hit's length as for any first step. Give the state
    /// as a snapshot there, or leave it untouched and give it to `request_finished`.
    pub fn accept_hits_up_to_stop(mut self) -> Self {
        self.hits_up_to_stop = true;
        self
    }

    /// The policy for a stack whose config has no `kv_load_failure_policy`. The default is
    /// [`FailurePolicy::Recompute`].
    pub fn default_failure_policy(mut self, policy: FailurePolicy) -> Self {
        self.default_policy = policy;
        self
    }

    /// The engine will [take cache events](Scheduler::take_events). By default none is made.
    pub fn events(mut self, options: EventOptions) -> Self {
        self.events = Some(options);
        self
    }

    /// Starts the scheduler connectors, given the [hello](crate::Worker::hello) of every rank.
    ///
    /// Every metric is registered with the `metrics` recorder that is in place now, whether global
    /// or local to this thread. The scheduler keeps using that recorder.
    pub fn build(self, hellos: Vec<Hello>) -> Result<Scheduler> {
        let Self { stack, cache, short_loads, hits_up_to_stop, default_policy, events } = self;
        if short_loads {
            cache
                .single_group()
                .map_err(|error| error.context("an engine that accepts short loads"))?;
        }
        let events = events.map(|options| EventQueue::new(options, cache)).transpose()?;
        let links = events.map(LinkReceiver::with_events).unwrap_or_default();
        let mut settings = stack.settings.clone();
        let policy = *settings.failure_policy.get_or_insert(default_policy);
        let mut context = stack.engine_context(cache).scheduler(&links, &stack.root.name);
        kvrelay_core::driver::set_failed_loads_end_requests(
            &mut context,
            policy == FailurePolicy::Fail,
        );
        let root = Contained::scheduler(&stack.root, &context)?;
        let shared = Shared {
            metrics: Metrics::register(&links, &hellos),
            connectors: Connectors::new(root, links),
            jobs: Jobs::new(),
            holds: Holds::default(),
            cache: cache.clone(),
            settings,
            clock: stack.clock.clone(),
            accepts_hits_up_to_stop: hits_up_to_stop,
            draining: false,
        };
        let hands_off = stack.root.connector.capabilities().lease().is_some();
        let (ranks, stack) = (hellos.len(), shared.connectors.describe());
        let mut scheduler = Scheduler::new(shared, Loads::new(short_loads), hands_off, context);
        scheduler.attach(hellos)?;
        let identity = scheduler.cache().identity();
        tracing::info!(
            version = env!("CARGO_PKG_VERSION"),
            stack,
            ranks,
            failure_policy = ?policy,
            model = identity.model_name(),
            identity = &identity.fingerprint().to_string()[..16],
            "kvrelay has started"
        );
        Ok(scheduler)
    }
}
