//! One case: what it needs of a connector, where it runs, and what it does.

use kvrelay::Result;
use kvrelay::connector::Capabilities;
use kvrelay_testing_engine::Side;
use serde_json::Value;

use super::script::{KvPath, LARGEST_BUDGET, LONGEST_REQUEST, Script, serves_conversations};
use super::subject::Origin;
use super::{CaseOutcome, Failure, Kit, Rule, caches};
use crate::sim::{
    CheckResult, Event, Setup, StackPlacement, Symptom, Totals, Trial, Violation, require,
};

/// What a case needs of the plugin, beyond one of its [`KvPath`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    Store,
    Listing,
    Transport,
    Config,
    SmallBudget,
    SingleGroup,
    KeepsReplies,
    HandsBack,
    /// Either of those two.
    Conversations,
    PushMode,
}

enum Body {
    Events(fn(&mut Script)),
    Direct(fn(&Kit, &Capabilities) -> CheckResult),
}

pub(super) struct Case {
    pub(super) about: &'static str,
    paths: &'static [KvPath],
    need: Option<Need>,
    setups: Vec<Setup>,
    placements: &'static [StackPlacement],
    /// Whether `setups` is the standard matrix. A quick run takes half of the matrix, but every
    /// setup that a case has chosen itself.
    on_matrix: bool,
    body: Body,
}

impl Case {
    /// A case that runs for every KV path, on every kind of cache, in every placement.
    pub(super) fn new(about: &'static str, events: fn(&mut Script)) -> Self {
        Self {
            about,
            paths: &[KvPath::Tier, KvPath::Shared, KvPath::Handoff],
            need: None,
            setups: caches::matrix(),
            placements: &StackPlacement::ALL,
            on_matrix: true,
            body: Body::Events(events),
        }
    }

    /// A case that checks the plugin directly, with no engine.
    pub(super) fn direct(
        about: &'static str,
        check: fn(&Kit, &Capabilities) -> CheckResult,
    ) -> Self {
        Self { body: Body::Direct(check), ..Self::new(about, |_| {}) }
    }

    pub(super) fn for_handoffs(self) -> Self {
        Self { paths: &[KvPath::Handoff], ..self }
    }

    pub(super) fn for_tiers(self) -> Self {
        Self { paths: &[KvPath::Tier], ..self }
    }

    pub(super) fn for_shared_stores(self) -> Self {
        Self { paths: &[KvPath::Shared], ..self }
    }

    pub(super) fn for_tiers_and_shared_stores(self) -> Self {
        Self { paths: &[KvPath::Tier, KvPath::Shared], ..self }
    }

    pub(super) fn between_engines(self) -> Self {
        Self { paths: &[KvPath::Shared, KvPath::Handoff], ..self }
    }

    pub(super) fn needing(self, need: Need) -> Self {
        Self { need: Some(need), ..self }
    }

    pub(super) fn on(self, setups: impl IntoIterator<Item = Setup>) -> Self {
        Self { setups: Vec::from_iter(setups), on_matrix: false, ..self }
    }

    pub(super) fn placed(self, placements: &'static [StackPlacement]) -> Self {
        Self { placements, ..self }
    }

    /// Sets keys of the engines in all of its setups.
    pub(super) fn with(self, keys: Value) -> Self {
        self.changed(|setup| *setup = setup.clone().with(keys.clone()))
    }

    pub(super) fn changed(mut self, change: impl Fn(&mut Setup)) -> Self {
        for setup in &mut self.setups {
            change(setup);
        }
        self
    }

    pub(super) fn run(&self, name: &str, kit: &Kit) -> CaseOutcome {
        let rule = Rule::of_case(name);
        let failed = |violation| CaseOutcome::Failed(Failure::new(violation, rule, kit.seed));
        let capabilities = match kit.subject.capabilities() {
            Ok(capabilities) => capabilities,
            Err(error) => return failed(error.into()),
        };
        if let Some(reason) = self.unmet_need(kit, &capabilities) {
            return CaseOutcome::Skipped { reason };
        }
        match self.body {
            Body::Direct(check) => check(kit, &capabilities)
                .map_or_else(failed, |()| CaseOutcome::Passed { setups: 1, bytes_verified: 0 }),
            Body::Events(events) => {
                self.simulate(name, kit, capabilities, events).unwrap_or_else(failed)
            }
        }
    }

    fn unmet_need(&self, kit: &Kit, capabilities: &Capabilities) -> Option<String> {
        let origin = &kit.subject.origin;
        let reason = match self.need {
            Some(Need::Store | Need::Listing) if !matches!(origin, Origin::Store(_)) => {
                "it needs a BlockStore to wrap: see Kit::store"
            }
            Some(Need::Listing) if origin.is_store_without_listing() => {
                "the store's abilities lack listing"
            }
            Some(Need::Transport) if !matches!(origin, Origin::Transport) => {
                "it needs a Transport to wrap: see Kit::transport"
            }
            Some(Need::Config) if !matches!(origin, Origin::Config(..)) => {
                "it needs a configuration to change: see Kit::config"
            }
            Some(Need::PushMode) if !origin.has_push_mode() => {
                "it needs a Transport, or a config whose one handoff has the transfer_mode push"
            }
            Some(Need::SingleGroup) if capabilities.serves_hybrid_models() => {
                "the connector serves hybrid models"
            }
            Some(Need::KeepsReplies) if capabilities.reply_chunk().is_none() => {
                "the connector's capabilities lack keeps_replies"
            }
            Some(Need::HandsBack) if capabilities.decoder_lease().is_none() => {
                "the connector's capabilities lack hands_back"
            }
            Some(Need::Conversations) if !serves_conversations(capabilities) => {
                "the connector's capabilities lack keeps_replies or hands_back"
            }
            _ if matches!(self.body, Body::Direct(_)) => return None,
            _ if !self.paths.iter().any(|path| path.is_promised(capabilities)) => {
                let promises: Vec<_> = self.paths.iter().map(|path| path.promise()).collect();
                return Some(format!(
                    "the connector's capabilities lack {}",
                    promises.join(" or ")
                ));
            }
            Some(Need::SmallBudget) => match capabilities.budget() {
                None => "the connector's capabilities lack within_bytes",
                Some(budget) if budget <= LARGEST_BUDGET => return None,
                Some(budget) => {
                    return Some(format!(
                        "its budget is {budget} bytes, and the kit overflows at most {LARGEST_BUDGET}"
                    ));
                }
            },
            _ => return None,
        };
        Some(reason.to_owned())
    }

    fn simulate(
        &self,
        name: &str,
        kit: &Kit,
        capabilities: Capabilities,
        events: fn(&mut Script),
    ) -> CheckResult<CaseOutcome> {
        let rule = Rule::of_case(name);
        let (mut runs, mut needs_a_trigger) = (Vec::new(), false);
        let mut reason = String::new();
        for setup in self.placed_setups(name, kit) {
            let script = match self.script(&setup, kit, &capabilities, events)? {
                Ok(script) => script,
                Err(why_not) => {
                    reason = why_not;
                    continue;
                }
            };
            let trial = kit.trial(capabilities, setup, script.longest());
            match trial.run(&script.events) {
                Ok(totals) => runs.push(totals),
                Err(found)
                    if found.violation.symptom == Symptom::Refused && trial.setup.may_refuse =>
                {
                    reason = format!("the connector refuses this cache: {}", found.violation.seen);
                }
                Err(found) => {
                    let shrunk = trial.shrink(&script.events, found);
                    let rule = self.more_basic_rule(kit, &trial, &shrunk.1, rule).or(rule);
                    return Ok(CaseOutcome::Failed(Failure::of_run(&trial, shrunk, rule)));
                }
            }
            needs_a_trigger |= script
                .events
                .iter()
                .any(|event| matches!(event, Event::Inject(fault) if fault.needs_a_trigger()));
        }

        let sum = |count: fn(&Totals) -> u64| runs.iter().map(count).sum::<u64>();
        let (bytes_verified, is_first) =
            (sum(|run| run.bytes_verified), name == super::cases::BASIC_CASE);
        let nothing_required = sum(|run| run.hits_checked) == 0 && sum(|run| run.hits_waived) > 0;
        let overflows_on_purpose = self.need == Some(Need::SmallBudget);
        if nothing_required && !overflows_on_purpose && (is_first || bytes_verified == 0) {
            reason = "its budget is too small for the hits of this case to be required".to_owned();
        } else if !runs.is_empty()
            && rule.is_some()
            && needs_a_trigger
            && sum(|run| run.strikes) == 0
        {
            reason = "the connector ran no job, copy or call that the case's fault could strike"
                .to_owned();
        } else if !runs.is_empty() {
            return Ok(CaseOutcome::Passed { setups: runs.len(), bytes_verified });
        }
        // Otherwise a small budget or a huge chunk would let a connector that always misses pass.
        require!(!is_first, MissedHit, "{reason}");
        Ok(CaseOutcome::Skipped { reason })
    }

    /// The rule to blame in place of the case's `own`, if a plain save and load has the same symptom. A
    /// connector that flips a bit in every load fails a case about aborts too, and aborts are not its fault.
    fn more_basic_rule(
        &self,
        kit: &Kit,
        failed: &Trial,
        found: &Violation,
        own: Option<Rule>,
    ) -> Option<Rule> {
        let (symptom, own) = (found.symptom, own.map(Rule::number));
        let may_be_a_bad_save = match symptom {
            // A write to a free block is the fault of no save.
            Symptom::WrongByte => !found.seen.contains("free block"),
            // K6 is about offers, and an offer of too much spoils a plain load too.
            Symptom::MissedHit => own != Some(6),
            _ => false,
        };
        if !may_be_a_bad_save {
            return None;
        }
        let fails_plainly = |setup: &Setup| {
            let plain = Self::new("", Script::serves_again);
            let Ok(Ok(script)) =
                plain.script(setup, kit, &failed.capabilities, Script::serves_again)
            else {
                return false;
            };
            let trial = kit.trial(failed.capabilities, setup.clone(), script.longest());
            trial.run(&script.events).is_err_and(|found| found.violation.symptom == symptom)
        };
        let bare = failed.setup.clone().changed(|setup| setup.placement = StackPlacement::Bare);
        if fails_plainly(&caches::dense()) {
            Some(Rule::FAITHFUL_SAVES)
        } else if fails_plainly(&bare) {
            // A case with a cache of its own is about that cache, and K11 is about hybrid models too.
            if !self.on_matrix || own == Some(Rule::COMPOSITION.number()) {
                return None;
            }
            let shape = bare.shape(Side::Decode, "any", 1).ok()?;
            match shape.rules().len() {
                1 => (shape.ranks() > 1).then_some(Rule::EXACT_GEOMETRY),
                _ => Some(Rule::HYBRID_BOUNDARY),
            }
        } else {
            fails_plainly(&failed.setup).then_some(Rule::COMPOSITION)
        }
    }

    /// Each setup in each placement. A quick run gives each setup one placement instead. Half of
    /// the setups accept short loads. Both choices rotate with the case's name and the seed, so
    /// that the cases together cover the combinations.
    fn placed_setups(&self, name: &str, kit: &Kit) -> Vec<Setup> {
        let turn = name.bytes().map(usize::from).sum::<usize>().wrapping_add(kit.seed as usize) % 8;
        let mut placed = Vec::new();
        for (place, setup) in self.setups.iter().enumerate() {
            // The matrix has each cache on one rank, and then each on several.
            let in_half = !self.on_matrix || (place + place / 4 + turn) % 2 == 0;
            for (number, placement) in self.placements.iter().enumerate() {
                if !kit.quick || (in_half && number == (place + turn / 2) % self.placements.len()) {
                    placed.push(setup.clone().changed(|setup| {
                        setup.placement = *placement;
                        setup.short_loads |= (number + place / 4 + turn / 4) % 2 == 1;
                    }));
                }
            }
        }
        placed
    }

    /// The events for every KV path that the connector declares, or else the reason to skip this
    /// setup.
    fn script(
        &self,
        setup: &Setup,
        kit: &Kit,
        capabilities: &Capabilities,
        events: fn(&mut Script),
    ) -> Result<Result<Script, String>> {
        if let Some(reason) = caches::why_not_served(setup, capabilities)? {
            return Ok(Err(reason));
        }
        let shape = setup.shape(Side::Decode, "any", 1)?;
        let mut script = Script::new(capabilities, &shape, &kit.subject.origin, kit.seed)?;
        for path in self.paths.iter().filter(|path| path.is_promised(capabilities)) {
            script.path = *path;
            events(&mut script);
            script.settle();
        }
        let too_long =
            || format!("its chunks would need requests of over {LONGEST_REQUEST} tokens");
        Ok((script.longest() <= LONGEST_REQUEST).then_some(script).ok_or_else(too_long))
    }
}
