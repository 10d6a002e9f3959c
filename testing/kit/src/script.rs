//! The builder with which a case lists its events.

use std::time::Duration;

use kvrelay::connector::Capabilities;
use kvrelay::{Result, Retention};
use kvrelay_testing_engine::{CacheShape, QueuePoint, RequestOptions, Side};

use super::subject::Origin;
use crate::faults::TransportFault;
use crate::sim::{
    Event, Fault, Milestone, RandomTraffic, RankFault, RequestNumber, RequestSpec, Route,
    Tampering, Text, Variant, load_timeout,
};

/// The largest budget that the kit overflows. Doing so writes twice the budget.
pub(super) const LARGEST_BUDGET: u64 = 64 << 20;
/// A longer request takes too long to run in every case.
pub(super) const LONGEST_REQUEST: u32 = 1 << 16;
/// The smallest [`Script::unit`], so that prompts span several blocks and windows.
const LEAST_UNIT: u32 = 64;

/// One way in which KV gets to the decoder. A case runs for each that the connector declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum KvPath {
    /// The decoder has computed and saved it before.
    Tier,
    /// The prefiller has saved it to a store that both engines share.
    Shared,
    /// The prefiller hands it off.
    Handoff,
}

impl KvPath {
    pub(super) fn is_promised(self, capabilities: &Capabilities) -> bool {
        match self {
            Self::Tier => capabilities.chunk().is_some(),
            Self::Shared => capabilities.shared_chunk().is_some(),
            Self::Handoff => capabilities.lease().is_some(),
        }
    }

    pub(super) fn promise(self) -> &'static str {
        match self {
            Self::Tier => "keeps_chunks_of",
            Self::Shared => "shares_chunks_of",
            Self::Handoff => "hands_off",
        }
    }
}

pub(super) fn serves_conversations(capabilities: &Capabilities) -> bool {
    capabilities.reply_chunk().is_some() || capabilities.decoder_lease().is_some()
}

/// The events of one case in one setup, and the sizes and times from which a case makes them.
pub(super) struct Script {
    pub(super) path: KvPath,
    /// The tokens by which cases measure prompts. A tier must hit at every multiple of it.
    pub(super) unit: u32,
    /// The connector's lease, or 30 seconds if it has none.
    pub(super) lease: Duration,
    pub(super) longest_lease: Duration,
    /// A time within which all of the drivers' own deadlines pass.
    pub(super) past_deadlines: Duration,
    pub(super) ranks: u32,
    /// How long a decoder keeps a request for the next turn, if it does.
    pub(super) decoder_lease: Duration,
    /// The connector keeps replies or hands them back.
    conversations: bool,
    seed: u64,
    backend_faults: Vec<Fault>,
    /// The tokens that fill the connector's budget twice, unless the budget is too large for that.
    overflow: Option<u64>,
    pub(super) events: Vec<Event>,
    requests: RequestNumber,
    texts: u64,
}

impl Script {
    pub(super) fn new(
        capabilities: &Capabilities,
        shape: &CacheShape,
        origin: &Origin,
        seed: u64,
    ) -> Result<Self> {
        let token_bytes = shape.block_bytes()?.div_ceil(shape.logical_block.into());
        let chunks = [capabilities.chunk(), capabilities.shared_chunk()].into_iter().flatten();
        let snapshots =
            shape.rules().contains(&Retention::Recurrent).then_some(shape.logical_block);
        let multiple =
            |step: u64, size: u32| num_integer::lcm(step, size.into()).min(LONGEST_REQUEST.into());
        let step = chunks.chain(snapshots).fold(1, multiple) as u32;
        let lease = capabilities.lease().unwrap_or(Duration::from_secs(30));
        let budget = capabilities.budget().filter(|budget| *budget <= LARGEST_BUDGET);
        Ok(Self {
            path: KvPath::Tier,
            unit: LEAST_UNIT.next_multiple_of(step),
            lease,
            longest_lease: capabilities.longest_lease().unwrap_or(lease),
            past_deadlines: load_timeout(capabilities) + Duration::from_secs(1),
            ranks: shape.ranks(),
            decoder_lease: capabilities.decoder_lease().unwrap_or_default(),
            conversations: serves_conversations(capabilities),
            seed,
            backend_faults: origin.transient_faults(),
            overflow: budget.map(|budget| 2 * budget / token_bytes),
            events: Vec::new(),
            requests: 0,
            texts: 0,
        })
    }

    pub(super) fn traffic(&self) -> RandomTraffic {
        RandomTraffic::new(self.seed, self.unit, self.lease, self.backend_faults.clone())
            .with_conversations(self.conversations)
    }

    /// The most tokens of any request in the script.
    pub(super) fn longest(&self) -> u32 {
        let tokens = |event: &Event| match event {
            Event::Submit(_, spec) => spec.text.len + spec.output_tokens,
            _ => 1,
        };
        self.events.iter().map(tokens).max().unwrap_or(1)
    }

    /// A text that no engine has seen.
    pub(super) fn text(&mut self, len: u32) -> Text {
        self.texts += 1;
        Text { number: self.texts, len, variant: Variant::Plain }
    }

    /// The engine that saves or leases.
    pub(super) fn source(&self) -> Side {
        if self.path == KvPath::Tier { Side::Decode } else { Side::Prefill }
    }

    /// A request that makes the source save or lease `text`.
    pub(super) fn saving(&self, text: Text) -> RequestSpec {
        RequestSpec::new(
            text,
            if self.path == KvPath::Handoff { Route::Both } else { Route::Direct(self.source()) },
        )
    }

    /// A request that makes the decoder load `text`, if a tier has it or else by a handoff.
    pub(super) fn loading(&self, text: Text) -> RequestSpec {
        RequestSpec::new(
            text,
            if self.path == KvPath::Handoff { Route::Both } else { Route::Direct(Side::Decode) },
        )
    }

    /// A request for a new text that the decoder will load. For a tier, this first serves a request
    /// that saves the text, which also heals every fault.
    pub(super) fn loadable(&mut self, len: u32) -> RequestSpec {
        let text = self.text(len);
        if self.path != KvPath::Handoff {
            self.serve(self.saving(text));
        }
        self.loading(text)
    }

    /// A [`loadable`](Self::loadable) request of two units and five tokens.
    pub(super) fn typical(&mut self) -> RequestSpec {
        self.loadable(2 * self.unit + 5)
    }

    /// Has the prefiller make a handle for a new text. Returns the prefiller's request, and a
    /// request for the decoder that uses the handle.
    pub(super) fn handle(&mut self, len: u32) -> (RequestNumber, RequestSpec) {
        let text = self.text(len);
        let prefill = self.submit(RequestSpec::new(text, Route::PrefillOnly));
        self.until(prefill, Milestone::Ended);
        (prefill, RequestSpec::new(text, Route::HandleOf(prefill, Tampering::None)))
    }

    /// Submits a new text straight to `side`, which takes whatever blocks are free there.
    pub(super) fn other_traffic(&mut self, side: Side, len: u32) -> RequestNumber {
        let text = self.text(len);
        self.submit(RequestSpec::new(text, Route::Direct(side)))
    }

    /// Sends the source new texts of twice the connector's budget, or three texts if the budget is
    /// too large. The engines do not settle in between.
    pub(super) fn flood(&mut self) {
        let len = 8 * self.unit + 1;
        for _ in 0..self.overflow.map_or(3, |tokens| tokens.div_ceil(len.into())) {
            let request = self.other_traffic(self.source(), len);
            self.until(request, Milestone::Ended);
            self.then(Event::UntilQuiet);
        }
    }

    pub(super) fn then(&mut self, event: Event) {
        self.events.push(event);
    }

    pub(super) fn submit(&mut self, spec: RequestSpec) -> RequestNumber {
        self.requests += 1;
        self.then(Event::Submit(self.requests, spec));
        self.requests
    }

    /// Submits a request, and waits until it has reached `milestone`.
    pub(super) fn bring(&mut self, spec: RequestSpec, milestone: Milestone) -> RequestNumber {
        let request = self.submit(spec);
        self.until(request, milestone);
        request
    }

    /// Submits a request, and waits until the engines have settled.
    pub(super) fn serve(&mut self, spec: RequestSpec) {
        self.submit(spec);
        self.settle();
    }

    pub(super) fn until(&mut self, request: RequestNumber, milestone: Milestone) {
        self.then(Event::Until(request, milestone));
    }

    pub(super) fn settle(&mut self) {
        self.then(Event::Settle);
    }

    /// Checks that the connector serves a new text, whatever has happened before.
    pub(super) fn serves_again(&mut self) {
        self.settle();
        let spec = self.loadable(self.unit + 2);
        self.serve(spec);
    }

    pub(super) fn inject(&mut self, fault: Fault) -> Fault {
        self.then(Event::Inject(fault));
        fault
    }

    /// Stalls the decoder's loads: in mid-read if the kit wraps the transport, and else before they
    /// start.
    pub(super) fn hold_up_loads(&mut self) {
        let in_flight = Fault::Transport(TransportFault::Hung);
        let before = Fault::Rank(Side::Decode, Some(self.ranks - 1), RankFault::StallLoads);
        self.inject(if self.backend_faults.contains(&in_flight) { in_flight } else { before });
    }

    pub(super) fn on_all_ranks(&mut self, side: Side, fault: RankFault) -> Fault {
        self.inject(Fault::Rank(side, None, fault))
    }

    pub(super) fn on_last_rank(&mut self, side: Side, fault: RankFault) -> Fault {
        self.inject(Fault::Rank(side, Some(self.ranks - 1), fault))
    }

    /// Starts `turns` loads, and calls `interrupt` after 0 turns of the first, 1 turn of the
    /// second, and so on.
    pub(super) fn at_every_turn(
        &mut self,
        turns: u32,
        interrupt: impl Fn(&mut Self, RequestNumber),
    ) {
        // The first load from a peer takes many more turns than later ones.
        self.serves_again();
        for turns in 0..turns {
            let spec = self.loadable(self.unit + 5);
            let request = self.bring(spec.generating(3), Milestone::Arrived);
            self.then(Event::Turns(turns));
            interrupt(self, request);
            self.settle();
        }
    }
}

impl RequestSpec {
    pub(super) fn generating(self, output_tokens: u32) -> Self {
        Self { output_tokens, ..self }
    }

    pub(super) fn named(self, name: &'static str) -> Self {
        Self { name: Some(name), ..self }
    }

    pub(super) fn of_len(self, len: u32) -> Self {
        Self { text: self.text.of_len(len), ..self }
    }

    pub(super) fn with(self, variant: Variant) -> Self {
        Self { text: self.text.with(variant), ..self }
    }

    pub(super) fn by(self, route: Route) -> Self {
        Self { route, ..self }
    }

    pub(super) fn queued(self, queue: QueuePoint) -> Self {
        Self { options: RequestOptions { queue: Some(queue), ..self.options }, ..self }
    }

    pub(super) fn taking_at_most(self, tokens: u32) -> Self {
        Self { options: RequestOptions { max_hit: Some(tokens), ..self.options }, ..self }
    }

    pub(super) fn with_options(self, options: RequestOptions) -> Self {
        Self { options, ..self }
    }
}
