//! The engine under the checking connector, with aborts and a pool that holds two requests.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use kvrelay_testing::checking::CheckingConnector;
use pretty_assertions::assert_eq;
use serde_json::{Value, json};
use tiny_engine::{Ended, Engine, Event, Llama, Options, Request};

use crate::FOLDER;

const TEXTS: u64 = 3;
const REQUESTS: u64 = 18;
const ANSWER: usize = 7;

/// The three texts have 13, 16 and 19 tokens, and the same first block.
fn request(id: u64) -> Request {
    let text = (id % TEXTS) as u32;
    let token = |place: u32| 1000 + 37 * place + if place < 4 { 0 } else { 500 * text };
    let prompt = (0..13 + 3 * text).map(token).collect();
    Request { id, prompt, max_tokens: ANSWER, kv_transfer_params: Value::Null }
}

struct Run {
    engine: Engine,
    woken: mpsc::Receiver<()>,
    answers: BTreeMap<u64, Vec<(u32, f32)>>,
    ends: BTreeMap<u64, Ended>,
}

impl Run {
    fn new(model: &Arc<Llama>, num_blocks: u32, config: Option<Value>) -> Self {
        let kv_transfer_config = config.map(|config| config.to_string());
        let options = Options { block_size: 4, num_blocks, kv_transfer_config };
        let (wake, woken) = mpsc::channel();
        let waker = move || wake.send(()).unwrap_or_default();
        let engine = Engine::new(model.clone(), &options, waker).unwrap();
        Self { engine, woken, answers: BTreeMap::new(), ends: BTreeMap::new() }
    }

    fn step(&mut self) {
        for event in self.engine.step().unwrap() {
            match event {
                Event::Token { id, token, logprob } => {
                    self.answers.entry(id).or_default().push((token, logprob));
                }
                Event::End { id, ended } => assert!(self.ends.insert(id, ended).is_none()),
            }
        }
        if !self.engine.is_idle() {
            let _ = self.woken.recv_timeout(self.engine.max_sleep());
        }
    }

    fn step_until_idle(&mut self) {
        while !self.engine.is_idle() {
            self.step();
        }
    }

    fn counter(&self, name: &str) -> u64 {
        self.engine.kv_scheduler().health().total(name)
    }

    /// Adds a request, and aborts it at a moment that depends on its id.
    fn disturb(&mut self, id: u64) {
        let pins = self.engine.kv_scheduler().stats().pins;
        self.engine.add(request(id));
        let due = |run: &Self| match id % 5 {
            // The moments are: before its lookup, as its load or its first save begins, and as it
            // decodes.
            0 => true,
            1 => run.engine.kv_scheduler().stats().pins > pins,
            _ => run.answers.get(&id).is_some_and(|answer| answer.len() >= 2),
        };
        while !due(self) && !self.ends.contains_key(&id) {
            self.step();
        }
        self.engine.abort(id).unwrap();
    }

    /// Aborts a request whose load has begun, and at once offers its blocks to another.
    fn abort_a_load(&mut self, first_id: u64) {
        let fills_the_pool =
            Request { prompt: (5000..5043).collect(), max_tokens: 1, ..request(u64::MAX) };
        self.engine.add(fills_the_pool);
        self.step_until_idle();
        self.answers.remove(&u64::MAX);

        self.engine.add(request(first_id));
        self.step();
        assert!(self.engine.blocks_in_use() > 0 && !self.answers.contains_key(&first_id));
        self.engine.abort(first_id).unwrap();
        self.engine.add(request(first_id + 1));
        self.step_until_idle();
    }
}

#[test]
fn aborts_and_a_tight_pool_give_no_finding_and_change_no_answer() {
    let model = Arc::new(Llama::load(&FOLDER).unwrap());
    let mut roomy = Run::new(&model, 64, None);
    (0..TEXTS).for_each(|id| roomy.engine.add(request(id)));
    roomy.step_until_idle();

    let offload = json!({"kv_connector": "OffloadingConnector",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 8e6, "block_size": 8}});
    let connectors = [json!({"kv_connector": "CheckingConnector"}), offload];
    let config = json!({"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": connectors}});
    let mut run = Run::new(&model, 11, Some(config));
    for id in 0..REQUESTS {
        if id % 5 < 3 && id >= TEXTS {
            run.disturb(id);
        } else {
            run.engine.add(request(id));
        }
    }
    run.step_until_idle();
    run.abort_a_load(REQUESTS);

    CheckingConnector::verify(run.engine.kv_scheduler()).unwrap();
    assert_eq!((run.engine.blocks_in_use(), run.ends.len() as u64), (0, REQUESTS + 3));
    for (id, answer) in &run.answers {
        assert!(answer.len() == ANSWER || run.ends[id].error.is_some(), "request {id}");
        for (got, expected) in answer.iter().zip(&roomy.answers[&(id % TEXTS)]) {
            let same = got.0 == expected.0 && (got.1 - expected.1).abs() < 1e-3;
            assert!(same, "request {id} has {got:?} for {expected:?}");
        }
    }

    let usage = run.engine.kv_scheduler().stats().usage;
    let aborts = run.ends.values().filter(|ended| ended.error.is_some()).count();
    let exercised = BTreeMap::from([
        ("aborts", aborts as u64),
        ("preemptions", run.engine.preemptions()),
        ("tokens from the prefix cache", usage.local_cache_hit),
        ("tokens loaded", usage.external_kv_transfer),
        ("loads held open", run.counter("loads_held")),
        ("blocks compared", run.counter("blocks_compared")),
        ("blocks compared later", run.counter("blocks_compared_later")),
        ("loaded blocks compared", run.counter("loaded_blocks_compared")),
    ]);
    println!("{exercised:?}");
    assert!(exercised.values().all(|count| *count > 0), "{exercised:?}");
}
