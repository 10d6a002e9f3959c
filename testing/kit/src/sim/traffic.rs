//! Random requests and faults, an episode at a time.

use std::time::Duration;

use fastrand::Rng;
use kvrelay_testing_engine::{QueuePoint, RequestOptions, Side};

use super::{
    Event, Fault, Milestone, Pairing, RankFault, RequestNumber, RequestSpec, Route, SIDES,
    Tampering, Text, Variant,
};

const REQUESTS_PER_EPISODE: u64 = 40;
const TEXTS_PER_EPISODE: u64 = 6;
const MOST_OUTPUT: u32 = 6;

pub(crate) struct RandomTraffic {
    rng: Rng,
    /// Prompts end on and around multiples of this.
    unit: u32,
    lease: Duration,
    /// The faults of the store or transport under test, if the kit wraps one.
    backend_faults: Vec<Fault>,
    requests: RequestNumber,
    texts: u64,
    weights: u32,
    /// Whether some requests continue an earlier one.
    conversations: bool,
    /// Whether some handoffs are in push mode.
    push: bool,
    /// The last request that another may continue.
    last_turn: Option<(RequestNumber, RequestSpec)>,
}

impl RandomTraffic {
    pub(crate) fn new(seed: u64, unit: u32, lease: Duration, backend_faults: Vec<Fault>) -> Self {
        let rng = Rng::with_seed(seed);
        Self {
            rng,
            unit,
            lease,
            backend_faults,
            requests: 0,
            texts: 0,
            weights: 0,
            conversations: false,
            push: false,
            last_turn: None,
        }
    }

    pub(crate) fn with_conversations(self, conversations: bool) -> Self {
        Self { conversations, ..self }
    }

    pub(crate) fn with_push(self, push: bool) -> Self {
        Self { push, ..self }
    }

    /// The most tokens of any request that it makes.
    pub(crate) fn longest(&self) -> u32 {
        3 * self.unit + 1 + MOST_OUTPUT
    }

    /// Some 40 requests mixed with faults, and then a few without faults that the connector must
    /// serve. With `deaths`, engines and ranks may be killed too.
    pub(crate) fn episode(&mut self, deaths: bool) -> Vec<Event> {
        let (first, mut events) = (self.requests, Vec::new());
        // In some episodes every fault is one that excuses no miss.
        let harmful = self.rng.u32(..3) > 0;
        while self.requests < first + REQUESTS_PER_EPISODE {
            let recent = self.requests.saturating_sub(self.rng.u64(..4));
            let event = match self.rng.u32(..100) {
                0..12 if self.push => self.pushed_requests(&mut events),
                0..36 => self.request(),
                36..66 => Event::Turns(1 << self.rng.u32(..5)),
                66..71 => Event::Admit(recent),
                71..76 => Event::Abort(recent),
                76..80 => Event::Preempt(recent),
                80..81 => Event::Settle,
                81..89 => Event::Inject(self.delay()),
                89..94 => Event::Heal(None),
                _ if harmful => self.harmful_event(deaths, &mut events),
                _ => Event::Turns(32),
            };
            events.push(event);
        }
        events.push(Event::Settle);
        self.texts += TEXTS_PER_EPISODE;
        self.serve_a_prompt_twice(&mut events);
        if self.push {
            self.serve_a_pushed_pair(&mut events);
        }
        if self.conversations {
            self.serve_two_turns(&mut events);
        }
        events
    }

    /// A text that no engine has seen.
    fn new_text(&mut self, len: u32) -> Text {
        self.texts += 1;
        Text { number: self.texts - 1, len, variant: Variant::Plain }
    }

    fn serve_a_prompt_twice(&mut self, events: &mut Vec<Event>) {
        let text = self.new_text(self.unit + 2);
        for route in [Route::Both, Route::Direct(Side::Prefill)] {
            events.extend([self.submit(RequestSpec::new(text, route)), Event::Settle]);
        }
    }

    fn serve_a_pushed_pair(&mut self, events: &mut Vec<Event>) {
        let text = self.new_text(3 * self.unit);
        let pair = self.pushed_pair(text, Pairing::Paired);
        events.extend(pair.map(|spec| self.submit(spec)));
        events.push(Event::Settle);
    }

    /// A next turn is owed its hit only if no other request comes between, which is rare in the mix.
    fn serve_two_turns(&mut self, events: &mut Vec<Event>) {
        let len = self.rng.u32(2..=2 * self.unit);
        let (text, output_tokens) = (self.new_text(len), self.rng.u32(1..=MOST_OUTPUT));
        let route = if self.rng.bool() { Route::Both } else { Route::Direct(self.side()) };
        events.push(self.submit(RequestSpec { output_tokens, ..RequestSpec::new(text, route) }));
        // Settling ends a tier's saves, but it would also end the decoder's lease.
        let (wait, route) = match route {
            Route::Direct(_) => (Event::Settle, route),
            _ => (
                Event::Until(self.requests, Milestone::Ended),
                Route::NextTurn(self.requests, Tampering::None),
            ),
        };
        let next = RequestSpec::new(text.next_turn(output_tokens, self.rng.u32(..3)), route);
        events.extend([wait, self.submit(next), Event::Settle]);
    }

    /// The prefill request and the decode request of one handoff in push mode, in either order.
    fn pushed_pair(&mut self, text: Text, pairing: Pairing) -> [RequestSpec; 2] {
        let transfer = self.requests;
        let mut routes =
            [Route::PushPrefill(transfer, pairing), Route::PushDecode(transfer, pairing)];
        self.rng.shuffle(&mut routes);
        routes.map(|route| RequestSpec::new(text, route))
    }

    /// Adds one request of a handoff in push mode to `events`, and returns the other. Later events
    /// may interrupt either request, so no hit is required.
    fn pushed_requests(&mut self, events: &mut Vec<Event>) -> Event {
        let text = self.text();
        let [first, second] = self.pushed_pair(text, Pairing::Uncertain);
        events.extend([self.submit(first), Event::Turns(self.rng.u32(..8))]);
        self.submit(second)
    }

    fn submit(&mut self, spec: RequestSpec) -> Event {
        self.requests += 1;
        Event::Submit(self.requests, spec)
    }

    fn request(&mut self) -> Event {
        let route = match self.rng.u32(..20) {
            0..11 => Route::Both,
            11..19 => Route::Direct(self.side()),
            _ => Route::PrefillOnly,
        };
        let (text, rng) = (self.text(), &mut self.rng);
        let mut rarely = || rng.u32(..12) == 0;
        let options = RequestOptions {
            queue: rarely()
                .then_some(QueuePoint::BeforeLookup)
                .or(rarely().then_some(QueuePoint::AfterLookup)),
            hits_refused: rarely().into(),
            max_hit: rarely().then_some(text.len / 2),
            rejected_drafts: 2 * u32::from(rarely()),
        };
        let name = (rng.u32(..4) == 0).then_some("reused");
        let output_tokens = rng.u32(1..=MOST_OUTPUT);
        let spec = RequestSpec { text, route, output_tokens, name, options };
        let spec =
            if self.conversations && self.rng.u32(..3) == 0 { self.next_turn(spec) } else { spec };
        if matches!(spec.text.variant, Variant::Plain | Variant::Answer(_)) {
            self.last_turn = Some((self.requests + 1, spec));
        }
        self.submit(spec)
    }

    /// `spec`, changed to continue an earlier request if there is one with room to grow.
    fn next_turn(&mut self, spec: RequestSpec) -> RequestSpec {
        let Some((number, earlier)) = self.last_turn else { return spec };
        let text = earlier.text.next_turn(earlier.output_tokens, self.rng.u32(..3));
        let route = match earlier.route {
            Route::Direct(_) => earlier.route,
            _ => Route::NextTurn(number, Tampering::None),
        };
        if text.len <= 3 * self.unit { RequestSpec { text, route, ..spec } } else { spec }
    }

    fn text(&mut self) -> Text {
        let (rng, unit) = (&mut self.rng, self.unit);
        let len = if rng.bool() {
            rng.u32(1..=3) * unit + rng.u32(..3) - 1
        } else {
            rng.u32(1..=3 * unit)
        };
        let variant = match rng.u32(..16) {
            0 => Variant::Salt("a"),
            1 => Variant::Adapter("a"),
            2 => Variant::Media { at: unit / 2, digest: rng.u64(..2) },
            3 => Variant::Typo(rng.u32(..len)),
            _ => Variant::Plain,
        };
        Text { number: self.texts + rng.u64(..TEXTS_PER_EPISODE), len, variant }
    }

    fn side(&mut self) -> Side {
        SIDES[self.rng.usize(..2)]
    }

    fn on_a_rank(&mut self, faults: &[RankFault]) -> Fault {
        let rank = self.rng.bool().then(|| self.rng.u32(..4));
        Fault::Rank(self.side(), rank, faults[self.rng.usize(..faults.len())])
    }

    fn delay(&mut self) -> Fault {
        use RankFault::{Frozen, LateDevice, LateReports, Repeats, Slow, StallLoads, StallSaves};
        match self.rng.u32(..8) {
            0 => Fault::FrozenEngine(self.side()),
            _ => self.on_a_rank(&[
                StallLoads,
                StallSaves,
                Slow,
                Frozen,
                LateDevice,
                LateReports,
                Repeats,
            ]),
        }
    }

    /// A fault that may cost a hit. It may first push other `events` that the fault needs.
    fn harmful_event(&mut self, deaths: bool, events: &mut Vec<Event>) -> Event {
        match self.rng.u32(..if deaths { 20 } else { 16 }) {
            0..3 if !self.backend_faults.is_empty() => {
                Event::Inject(self.backend_faults[self.rng.usize(..self.backend_faults.len())])
            }
            0..7 => {
                let failed_copy = RankFault::FailCopy(self.rng.u32(..3));
                Event::Inject(self.on_a_rank(&[
                    RankFault::FailLoad,
                    RankFault::FailSave,
                    failed_copy,
                ]))
            }
            7..11 => Event::Pass(self.lease.mul_f64(2.5 * self.rng.f64())),
            11..15 => self.misused_handle(events),
            15 => {
                self.weights += 1;
                events.extend([
                    Event::Reset(Side::Prefill, self.weights),
                    Event::Turns(self.rng.u32(..8)),
                ]);
                Event::Reset(Side::Decode, self.weights)
            }
            16 => Event::Kill(self.side()),
            17 => Event::ShutDown(self.side()),
            18 => Event::Inject(self.on_a_rank(&[RankFault::Panic, RankFault::Dead])),
            _ => Event::Inject(Fault::SchedulerPanic(self.side())),
        }
    }

    /// Uses an earlier request's handle again: as it is, forged, with another prompt, or to reject
    /// it.
    fn misused_handle(&mut self, events: &mut Vec<Event>) -> Event {
        let earlier = events.iter().rev().filter_map(|event| match event {
            Event::Submit(number, spec)
                if !matches!(spec.route, Route::Direct(_) | Route::PushDecode(..)) =>
            {
                Some((*number, *spec))
            }
            _ => None,
        });
        let Some((number, spec)) = earlier.take(self.rng.usize(1..6)).last() else {
            return Event::Turns(1);
        };
        // Taking a handle waits for its prefill, which a fault could hold up.
        events.push(Event::Heal(None));
        let with = |tampering| RequestSpec { route: Route::HandleOf(number, tampering), ..spec };
        match self.rng.u32(..5) {
            0 => Event::Reject(number),
            1 => self.submit(with(Tampering::Forged)),
            2 => self.submit(RequestSpec {
                text: spec.text.with(Variant::Typo(0)),
                ..with(Tampering::None)
            }),
            _ => self.submit(with(Tampering::None)),
        }
    }
}
