//! A minimal engine that drives a stack. It has no model, and loads one request at a time.

use std::thread;
use std::time::Duration;

use kvrelay::{
    BlockId, Coverage, FinishReason, FinishedRequest, LoadResult, Prompt, RankId, Request,
    Scheduler, Stack, TransferParams, Worker,
};
use serde_json::{Value, json};

use crate::Outcome;
use crate::measure::timed;
use crate::pool::{Pool, TOKENS};

const LONGEST_SLEEP: Duration = Duration::from_millis(100);

pub(crate) struct Engine<'a> {
    scheduler: Scheduler,
    workers: Vec<Worker>,
    pool: &'a Pool,
}

impl<'a> Engine<'a> {
    pub(crate) fn start(pool: &'a Pool, connector: &str, extra: Value) -> Outcome<Self> {
        let config = json!({"kv_connector": connector, "kv_connector_extra_config": extra});
        Self::of(pool, &Stack::from_json(&config.to_string(), &pool.cache)?)
    }

    pub(crate) fn of(pool: &'a Pool, stack: &Stack) -> Outcome<Self> {
        let waker = || {
            let engine = thread::current();
            move || engine.unpark()
        };
        let mut workers = Vec::new();
        for rank in 0..pool.shape.tp {
            let (id, memory) = (RankId::new(rank as u32), pool.memory(rank)?);
            workers.push(Worker::new(stack, &pool.cache, id, memory)?);
            workers[rank].set_waker(waker());
        }
        let hellos = workers.iter().map(Worker::hello).collect();
        let mut scheduler = Scheduler::builder(stack, &pool.cache).build(hellos)?;
        scheduler.set_waker(waker());
        Ok(Self { scheduler, workers, pool })
    }

    /// Declares the pool's KV as that of the prompt `text`, and sends its jobs off.
    pub(crate) fn compute(
        &mut self,
        text: u32,
        params: TransferParams,
    ) -> Outcome<FinishedRequest> {
        self.compute_in(self.pool.table.clone(), text, params)
    }

    /// The same for a request whose blocks are `table`.
    pub(crate) fn compute_in(
        &mut self,
        table: Vec<BlockId>,
        text: u32,
        params: TransferParams,
    ) -> Outcome<FinishedRequest> {
        let tables = vec![table];
        let (request, _) = self.admit(text, params, 0)?;
        let _pins = self.scheduler.computed(&request, TOKENS as u32, &tables, &[])?;
        let finished =
            self.scheduler.request_finished(request, FinishReason::Completed, &tables, &[]);
        self.step();
        Ok(finished)
    }

    /// The same in `chunks` steps, each of which takes `step_time`.
    pub(crate) fn prefill(
        &mut self,
        params: TransferParams,
        chunks: u32,
        step_time: Duration,
    ) -> Outcome<FinishedRequest> {
        let tables = vec![self.pool.table.clone()];
        let (request, _) = self.admit(0, params, 0)?;
        for chunk in 1..=chunks {
            let _pins =
                self.scheduler.computed(&request, TOKENS as u32 * chunk / chunks, &tables, &[])?;
            self.step_with(|| thread::sleep(step_time));
        }
        let finished =
            self.scheduler.request_finished(request, FinishReason::Completed, &tables, &[]);
        self.step();
        Ok(finished)
    }

    /// The time from a request's arrival to the verdict on its load, which must bring `tokens`.
    pub(crate) fn load(
        &mut self,
        text: u32,
        params: TransferParams,
        tokens: usize,
    ) -> Outcome<Duration> {
        self.load_routed(text, || Ok(params), tokens)
    }

    /// The same with the time of `route`, which does a router's work and returns the request's params.
    pub(crate) fn load_routed(
        &mut self,
        text: u32,
        route: impl FnOnce() -> Outcome<TransferParams>,
        tokens: usize,
    ) -> Outcome<Duration> {
        self.pool.spoil(tokens);
        let mut request = None;
        let time = timed(|| {
            let (admitted, loading) = self.admit(text, route()?, u32::MAX)?;
            request = Some(admitted);
            if !loading {
                return Err("the lookup has missed".into());
            }
            loop {
                match self.step() {
                    Some(LoadResult::Complete(loaded)) if loaded as usize == tokens => {
                        return Ok(());
                    }
                    Some(result) => return Err(format!("the load ended as {result:?}").into()),
                    None => thread::park_timeout(LONGEST_SLEEP),
                }
            }
        })?;
        self.pool.check(tokens)?;
        drop(request);
        self.settle();
        Ok(time)
    }

    pub(crate) fn settle(&mut self) {
        loop {
            self.step();
            if !self.scheduler.has_pending_work() {
                return;
            }
            thread::park_timeout(LONGEST_SLEEP);
        }
    }

    pub(crate) fn counted(&self, counter: &str) -> u64 {
        self.scheduler.health().total(counter)
    }

    fn admit(&mut self, text: u32, params: TransferParams, most: u32) -> Outcome<(Request, bool)> {
        let prompt = Prompt::new(Vec::from_iter((text..).take(TOKENS)));
        let request = self.scheduler.add_request("bench", prompt, params)?;
        let hit = loop {
            match self.scheduler.lookup(&request, &Coverage::new())? {
                Some(hit) => break hit.at_most(most),
                None => thread::park_timeout(LONGEST_SLEEP),
            }
        };
        let started = self.scheduler.start_load(&request, hit, &vec![self.pool.table.clone()])?;
        Ok((request, started.load.is_some()))
    }

    pub(crate) fn step(&mut self) -> Option<LoadResult> {
        self.step_with(|| ())
    }

    fn step_with(&mut self, forward_pass: impl Fn()) -> Option<LoadResult> {
        let step = self.scheduler.build_step();
        for worker in &mut self.workers {
            let fence = worker.begin_step(step.clone());
            forward_pass();
            worker.end_step(fence);
            if let Some(report) = worker.take_report() {
                self.scheduler.handle_report(report);
                // A report may have given the scheduler more to send.
                thread::current().unpark();
            }
        }
        self.scheduler.get_finished().loads.pop().map(|verdict| verdict.result)
    }
}
