//! The words in which a case lists its events.

use std::time::Duration;

use kvrelay::connector::Capabilities;
use kvrelay::{Result, Retention};
use kvrelay_testing_engine::{Handling, Queue, Shape, Side};

use super::subject::Origin;
use crate::faults::TransportFault;
use crate::sim::{
    Ask, Event, Fault, Milestone, RankFault, RequestNumber, Route, Tampering, Text, Traffic,
    Variant, load_timeout,
};

/// The most that the kit writes in order to overflow a budget is twice this.
pub(super) const LARGEST_BUDGET: u64 = 64 << 20;
/// A longer request takes too long to run in every case.
pub(super) const LONGEST_REQUEST: u32 = 1 << 16;
/// Prompts are a few of these or of a chunk, so that they span blocks and windows.
const LEAST_UNIT: u32 = 64;

/// One way in which KV gets to the decoder. A case runs for each that a connector promises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// The decoder has computed it before.
    Tier,
    /// The prefiller has, and they share a store.
    Shared,
    Handoff,
}

impl Way {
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

pub(super) struct Script {
    pub(super) way: Way,
    /// A tier hits at every multiple of this.
    pub(super) unit: u32,
    /// The connector's, or else a time of that order.
    pub(super) lease: Duration,
    pub(super) longest_lease: Duration,
    /// The drivers' own deadlines have passed by then.
    pub(super) past_deadlines: Duration,
    pub(super) ranks: u32,
    seed: u64,
    backend_faults: Vec<Fault>,
    /// The tokens that overflow its budget twice, if the kit can write as many.
    overflow: Option<u64>,
    pub(super) events: Vec<Event>,
    requests: RequestNumber,
    texts: u64,
}

impl Script {
    pub(super) fn new(
        capabilities: &Capabilities,
        shape: &Shape,
        origin: &Origin,
        seed: u64,
    ) -> Result<Self> {
        let token_bytes = shape.block_bytes()?.div_ceil(shape.logical_block.into());
        let chunks = [capabilities.chunk(), capabilities.shared_chunk()].into_iter().flatten();
        let snapshots = shape.rules.contains(&Retention::Recurrent).then_some(shape.logical_block);
        let multiple =
            |step: u64, size: u32| num_integer::lcm(step, size.into()).min(LONGEST_REQUEST.into());
        let step = chunks.chain(snapshots).fold(1, multiple) as u32;
        let lease = capabilities.lease().unwrap_or(Duration::from_secs(30));
        let budget = capabilities.budget().filter(|budget| *budget <= LARGEST_BUDGET);
        Ok(Self {
            way: Way::Tier,
            unit: LEAST_UNIT.next_multiple_of(step),
            lease,
            longest_lease: capabilities.longest_lease().unwrap_or(lease),
            past_deadlines: load_timeout(capabilities) + Duration::from_secs(1),
            ranks: shape.ranks(),
            seed,
            backend_faults: origin.passing_faults(),
            overflow: budget.map(|budget| 2 * budget / token_bytes),
            events: Vec::new(),
            requests: 0,
            texts: 0,
        })
    }

    pub(super) fn traffic(&self) -> Traffic {
        Traffic::new(self.seed, self.unit, self.lease, self.backend_faults.clone())
    }

    /// The most tokens of any of its requests.
    pub(super) fn longest(&self) -> u32 {
        let tokens = |event: &Event| match event {
            Event::Submit(_, ask) => ask.text.len + ask.output_tokens,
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
        if self.way == Way::Tier { Side::Decode } else { Side::Prefill }
    }

    /// A request that makes the source save or lease `text`.
    pub(super) fn saving(&self, text: Text) -> Ask {
        Ask::new(
            text,
            if self.way == Way::Handoff { Route::Both } else { Route::Direct(self.source()) },
        )
    }

    /// A request that makes the decoder load `text`, if a tier has it or else by a handoff.
    pub(super) fn loading(&self, text: Text) -> Ask {
        Ask::new(
            text,
            if self.way == Way::Handoff { Route::Both } else { Route::Direct(Side::Decode) },
        )
    }

    /// A request for a new text that the decoder will load. Readying it heals every fault.
    pub(super) fn loadable(&mut self, len: u32) -> Ask {
        let text = self.text(len);
        if self.way != Way::Handoff {
            self.serve(self.saving(text));
        }
        self.loading(text)
    }

    /// The same for a text of two chunks and a bit.
    pub(super) fn usual(&mut self) -> Ask {
        self.loadable(2 * self.unit + 5)
    }

    /// Has the prefiller make a handle for a new text. Returns its request, and one that uses it.
    pub(super) fn handle(&mut self, len: u32) -> (RequestNumber, Ask) {
        let text = self.text(len);
        let prefill = self.submit(Ask::new(text, Route::PrefillOnly));
        self.until(prefill, Milestone::Ended);
        (prefill, Ask::new(text, Route::HandleOf(prefill, Tampering::None)))
    }

    /// Submits a new text straight to `side`, which takes whatever blocks are free there.
    pub(super) fn other_traffic(&mut self, side: Side, len: u32) -> RequestNumber {
        let text = self.text(len);
        self.submit(Ask::new(text, Route::Direct(side)))
    }

    /// Sends the source twice its budget of new texts, or else a few, without bringing it to rest.
    pub(super) fn flood(&mut self) {
        let len = 8 * self.unit + 1;
        for _ in 0..self.overflow.map_or(3, |tokens| tokens.div_ceil(len.into())) {
            let request = self.other_traffic(self.source(), len);
            self.until(request, Milestone::Ended);
            self.then(Event::Lull);
        }
    }

    pub(super) fn then(&mut self, event: Event) {
        self.events.push(event);
    }

    pub(super) fn submit(&mut self, ask: Ask) -> RequestNumber {
        self.requests += 1;
        self.then(Event::Submit(self.requests, ask));
        self.requests
    }

    /// Submits it, and waits until it has come so far.
    pub(super) fn bring(&mut self, ask: Ask, milestone: Milestone) -> RequestNumber {
        let request = self.submit(ask);
        self.until(request, milestone);
        request
    }

    pub(super) fn serve(&mut self, ask: Ask) {
        self.submit(ask);
        self.settle();
    }

    pub(super) fn until(&mut self, request: RequestNumber, milestone: Milestone) {
        self.then(Event::Until(request, milestone));
    }

    pub(super) fn settle(&mut self) {
        self.then(Event::Settle);
    }

    /// Whatever has happened, the connector must serve a new text.
    pub(super) fn serves_again(&mut self) {
        self.settle();
        let ask = self.loadable(self.unit + 2);
        self.serve(ask);
    }

    pub(super) fn inject(&mut self, fault: Fault) -> Fault {
        self.then(Event::Inject(fault));
        fault
    }

    /// Holds up the decoder's loads: in flight if there is a transport to wrap, else before that.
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

    /// Runs `interrupt` on a load after each number of turns that one can take.
    pub(super) fn at_every_turn(
        &mut self,
        turns: u32,
        interrupt: impl Fn(&mut Self, RequestNumber),
    ) {
        // The first load from a peer takes many more turns than later ones.
        self.serves_again();
        for turns in 0..turns {
            let ask = self.loadable(self.unit + 5);
            let request = self.bring(ask.generating(3), Milestone::Arrived);
            self.then(Event::Turns(turns));
            interrupt(self, request);
            self.settle();
        }
    }
}

impl Ask {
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

    pub(super) fn queued(self, queue: Queue) -> Self {
        Self { handling: Handling { queue: Some(queue), ..self.handling }, ..self }
    }

    pub(super) fn taking_at_most(self, tokens: u32) -> Self {
        Self { handling: Handling { max_hit: Some(tokens), ..self.handling }, ..self }
    }

    pub(super) fn handled(self, handling: Handling) -> Self {
        Self { handling, ..self }
    }
}
