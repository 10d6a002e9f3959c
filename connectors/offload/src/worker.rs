//! The worker half: one thread that owns this rank's buffers and does its copies in order.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::mpsc::{self, SendError, Sender};

use kvrelay_core::connector::WorkerConnector;
use kvrelay_core::job::{Job, LoadJob, SaveJob};
use kvrelay_core::memory::{CopyBuffer, Machine, Pools};
use kvrelay_core::tier::{BufferId, EntryCopy, Packings};
use kvrelay_core::{Payload, Result, SourceId, ensure, error};

use crate::spares::Spares;

enum Order {
    Use(Packings),
    Load(LoadJob),
    Save(SaveJob),
    Free(BufferId),
}

pub(crate) struct Copier {
    packings: Packings,
    orders: Sender<Order>,
}

impl Copier {
    pub(crate) fn start(chunk: u32) -> Result<Self> {
        let (orders, queue) = mpsc::channel();
        let mut slots = Slots {
            packings: Packings::new(chunk),
            buffers: HashMap::new(),
            spares: Spares::default(),
        };
        let thread = std::thread::Builder::new().name("kvrelay-offload".to_owned());
        thread
            .spawn(move || queue.into_iter().for_each(|order| slots.run(order)))
            .map_err(|cause| error!(Unavailable, "cannot start the copy thread: {cause}"))?;
        Ok(Self { packings: Packings::new(chunk), orders })
    }

    fn send(&self, order: Order) {
        let lost = || Err(error!(Panicked, "the copy thread has ended"));
        match self.orders.send(order) {
            Err(SendError(Order::Load(job))) => job.finish(lost()),
            Err(SendError(Order::Save(job))) => job.finish(lost()),
            _ => {}
        }
    }
}

impl WorkerConnector for Copier {
    fn attach(&mut self, pools: &Pools) -> Result<Payload> {
        self.packings.attach(pools.layout())?;
        self.send(Order::Use(self.packings.clone()));
        Ok(Payload::encode(&Machine::current()))
    }

    fn load(&mut self, job: LoadJob) {
        self.send(Order::Load(job));
    }

    fn save(&mut self, job: SaveJob) {
        self.send(Order::Save(job));
    }

    fn message(&mut self, _: SourceId, message: &Payload) {
        match message.decode() {
            Ok(slot) => self.send(Order::Free(slot)),
            Err(error) => kvrelay_core::error_limited!(%error, "a slot could not be freed"),
        }
    }
}

struct Slots {
    packings: Packings,
    buffers: HashMap<BufferId, (Range<u32>, CopyBuffer)>,
    spares: Spares,
}

impl Slots {
    fn run(&mut self, order: Order) {
        match order {
            Order::Use(packings) => self.packings = packings,
            Order::Free(slot) => {
                self.buffers.remove(&slot).into_iter().for_each(|(_, it)| self.spares.keep(it))
            }
            Order::Load(mut job) => {
                let result = job.span().clone().in_scope(|| self.load(&mut job));
                job.finish(result);
            }
            Order::Save(job) => {
                let result = job.span().in_scope(|| self.save(&job));
                job.finish(result);
            }
        }
    }

    fn load(&self, job: &mut LoadJob) -> Result<()> {
        for EntryCopy { buffer: slot, group, tokens, .. } in job.payload().decode::<Vec<_>>()? {
            check_wanted(job)?;
            let (stored, buffer) = self
                .buffers
                .get(&slot)
                .ok_or_else(|| error!(Unavailable, "this rank has no copy of tokens {tokens:?}"))?;
            job.write(self.packings.get(group)?, tokens, buffer, stored.clone())?;
        }
        Ok(())
    }

    fn save(&mut self, job: &SaveJob) -> Result<()> {
        for EntryCopy { buffer: slot, group, tokens, .. } in job.payload().decode::<Vec<_>>()? {
            check_wanted(job)?;
            let bytes = self.packings.get(group)?.buffer_bytes(&tokens);
            let spare = self.spares.take(bytes as usize);
            let mut buffer = spare.map_or_else(|| job.pools().copy_buffer(bytes), Ok)?;
            job.read(self.packings.get(group)?, tokens.clone(), &mut buffer)?;
            self.buffers.insert(slot, (tokens, buffer));
        }
        Ok(())
    }
}

fn check_wanted(job: &Job) -> Result<()> {
    ensure!(!job.stop_requested(), Stopped, "the job was called off");
    Ok(())
}
