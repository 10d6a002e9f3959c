use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use kvrelay_core::connector::{Hub, SchedulerContext};
use kvrelay_core::events::{EventOptions, EventQueue};
use kvrelay_core::{CacheSpec, Result};

use super::{Holds, Ledger, Meters, Scheduler, Stats};
use crate::contained::Contained;
use crate::messages::{Hello, Step, StepId};
use crate::{FailurePolicy, Stack};

/// What the engine can do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Abilities {
    pub(super) short_loads: bool,
    pub(super) failure_policy: FailurePolicy,
}

/// Tells a [`Scheduler`] what its engine can do.
#[derive(Debug)]
#[must_use]
pub struct SchedulerBuilder<'a> {
    pub(crate) stack: &'a Stack,
    pub(crate) cache: &'a CacheSpec,
    abilities: Abilities,
    events: Option<EventOptions>,
}

impl Scheduler {
    /// Begins to build the scheduler of `stack`.
    pub fn builder<'a>(stack: &'a Stack, cache: &'a CacheSpec) -> SchedulerBuilder<'a> {
        SchedulerBuilder {
            stack,
            cache,
            abilities: Abilities { short_loads: false, failure_policy: FailurePolicy::Recompute },
            events: None,
        }
    }
}

impl SchedulerBuilder<'_> {
    /// The engine can keep the whole blocks that a failing load did deliver, and compute on from
    /// there. Only a cache of one full-attention group can. By default such a load fails.
    pub fn accept_short_loads(mut self) -> Self {
        self.abilities.short_loads = true;
        self
    }

    /// The policy for a stack whose config has no `kv_load_failure_policy`. The default is
    /// [`FailurePolicy::Recompute`].
    pub fn default_failure_policy(mut self, policy: FailurePolicy) -> Self {
        self.abilities.failure_policy = policy;
        self
    }

    /// The engine will [take cache events](Scheduler::take_events). By default none is made.
    pub fn events(mut self, options: EventOptions) -> Self {
        self.events = Some(options);
        self
    }

    /// Starts the scheduler halves, given the [hello](crate::Worker::hello) of every rank.
    ///
    /// It registers every metric with the `metrics` recorder that is in place now, be that global
    /// or local to this thread, and the scheduler keeps to that one.
    pub fn build(self, hellos: Vec<Hello>) -> Result<Scheduler> {
        let Self { stack, cache, abilities, events } = self;
        if abilities.short_loads {
            cache
                .single_group()
                .map_err(|error| error.context("an engine that accepts short loads"))?;
        }
        let events = events.map(|options| EventQueue::new(options, cache)).transpose()?;
        let hub = events.map(Hub::with_events).unwrap_or_default();
        let context = SchedulerContext::new(stack.context(cache, &hub));
        let mut scheduler = Scheduler {
            root: Contained::scheduler(&stack.root, &context)?,
            names: hub.sources().into_iter().map(|source| source.name).collect(),
            meters: Meters::register(&hub),
            hub,
            cache: cache.clone(),
            settings: stack.settings.clone(),
            abilities,
            hands_off: stack.root.connector.capabilities().lease().is_some(),
            clock: stack.clock.clone(),
            requests: HashMap::default(),
            dropped: Arc::default(),
            loads: BTreeMap::new(),
            ledger: Ledger::default(),
            holds: Holds::default(),
            deadlines: BTreeSet::new(),
            broken: BTreeSet::new(),
            draining: None,
            ids_given: 0,
            next_step: Step { id: StepId(1), ..Step::default() },
            verdicts: Vec::new(),
            aborted: Vec::new(),
            stats: Stats::default(),
            _context: context,
        };
        scheduler.attach(hellos)?;
        Ok(scheduler)
    }
}
