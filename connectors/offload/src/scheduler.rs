//! The scheduler connector: the shared tier scheduler, with this connector's eviction policy, its
//! metrics, a check of each machine's memory, and each rank's share of the budget.

use kvrelay_core::connector::{
    FinishActions, FinishInfo, Intent, Link, Load, Lookup, Outcome, Progress, RequestView, Save,
    SchedulerConnector, SchedulerContext, Task,
};
use kvrelay_core::events::Medium;
use kvrelay_core::geometry::{CacheLayout, RankLayout};
use kvrelay_core::memory::Machine;
use kvrelay_core::tier::TierScheduler;
use kvrelay_core::{CacheIdentity, Payload, Result, ensure};

use crate::eviction::PolicyOrder;
use crate::worker::{Message, RankInfo};
use crate::{OffloadingConnector, metrics};

pub(crate) struct OffloadScheduler {
    tier: TierScheduler,
    budget: u64,
    chunk: u32,
    link: Link,
}

impl OffloadScheduler {
    pub(crate) fn new(connector: &OffloadingConnector, context: &SchedulerContext) -> Self {
        let OffloadingConnector { budget, chunk, policy, replies } = *connector;
        let tier = TierScheduler::new(context, Medium::Cpu, chunk, budget)
            .with_replies(replies)
            .with_budget_key("cpu_bytes_to_use")
            .with_usage_gauge(metrics::export(&context.link(), budget))
            .with_eviction(PolicyOrder::new(policy, budget));
        context.link().set_summary(format!("{budget} bytes, chunks of {chunk} tokens"));
        Self { tier, budget, chunk, link: context.link() }
    }

    /// Divides the budget among the ranks, by their bytes of one chunk. Pipeline stages may differ.
    fn shares(&self, layout: &CacheLayout) -> Vec<u64> {
        let chunk_bytes = |rank: &RankLayout| -> u128 {
            let groups = layout.spec().groups();
            groups.map(|(group, _)| u128::from(rank.bytes(group, &(0..self.chunk)))).sum()
        };
        let sizes = Vec::from_iter(layout.ranks().iter().map(chunk_bytes));
        let total = sizes.iter().sum::<u128>().max(1);
        sizes.iter().map(|size| (u128::from(self.budget) * size / total) as u64).collect()
    }
}

#[deny(clippy::missing_trait_methods)]
impl SchedulerConnector for OffloadScheduler {
    fn attach(&mut self, layout: &CacheLayout, ranks: &[Payload]) -> Result<()> {
        self.tier.attach(layout, ranks)?;
        let budget = self.budget;
        let ranks: Vec<RankInfo> = ranks.iter().map(Payload::decode).collect::<Result<_>>()?;
        let machines = Vec::from_iter(ranks.iter().map(|rank| rank.machine.clone()));
        for machine @ Machine { name, memory, .. } in &machines {
            let ranks_there = machines.iter().filter(|other| *other == machine).count() as u64;
            let share = budget * ranks_there / machines.len() as u64;
            ensure!(
                share <= *memory,
                Config,
                "cpu_bytes_to_use is {budget}, of which the ranks on `{name}` need {share}, and that machine has {memory} bytes. Lower cpu_bytes_to_use"
            );
        }
        if ranks.iter().any(|rank| rank.pins) {
            self.link.tell_workers(Payload::encode(&Message::Reserve(self.shares(layout))));
        }
        Ok(())
    }

    fn add_request(&mut self, request: &RequestView) -> Intent {
        self.tier.add_request(request)
    }

    fn lookup(&mut self, request: &RequestView) -> Lookup {
        self.tier.lookup(request)
    }

    fn start_load(&mut self, request: &RequestView, load: &Load<'_>) -> Result<Task> {
        self.tier.start_load(request, load)
    }

    fn computed(&mut self, request: &RequestView, progress: &Progress<'_>) -> Vec<Save> {
        self.tier.computed(request, progress)
    }

    fn request_finished(
        &mut self,
        request: &RequestView,
        finish: &FinishInfo<'_>,
    ) -> FinishActions {
        self.tier.request_finished(request, finish)
    }

    fn job_ended(&mut self, outcome: Outcome) {
        self.tier.job_ended(outcome);
    }

    fn reset(&mut self, identity: &CacheIdentity) {
        self.tier.reset(identity);
    }
}
