//! The replicas of a run: starts and pairs them, injects their faults, and waits for their
//! transfers.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use kvrelay::{Health, Result, error};
use kvrelay_testing_engine::{RequestOutcome, Side};
use serde_json::Value;
use tokio::net::TcpSocket;

use super::launcher::{Launcher, ReplicaHandle};
use super::metrics::MetricsForwarder;
use super::protocol::{Command, Event, ReplicaSetup};
use super::report::{HeldRead, ReplicaRun};

/// The place of one replica, which stays the same when the replica is restarted.
struct Slot {
    setup: ReplicaSetup,
    push_connector: Option<usize>,
    metrics: MetricsForwarder,
    running: Option<ReplicaHandle>,
    /// An index into the fleet's `runs`. A restart begins a new one.
    run: usize,
    health: Option<Health>,
    thaw_at: Option<Instant>,
    /// How many `Command::Settle` it has yet to answer.
    settles_owed: usize,
}

/// What the router must act on.
pub(super) enum FleetEvent {
    FirstToken { slot: usize, request: u64 },
    Ended { slot: usize, request: u64, outcome: RequestOutcome },
    Died { slot: usize },
    Trapped { fault: usize, read: HeldRead },
}

pub(super) struct Fleet<'a> {
    launcher: &'a Launcher,
    slots: Vec<Slot>,
    pub(super) runs: Vec<ReplicaRun>,
    events: Receiver<(usize, Option<Event>)>,
    sender: Sender<(usize, Option<Event>)>,
    pending: VecDeque<FleetEvent>,
}

impl<'a> Fleet<'a> {
    pub(super) fn new(launcher: &'a Launcher) -> Self {
        let (sender, events) = mpsc::channel();
        Self {
            launcher,
            slots: Vec::new(),
            runs: Vec::new(),
            events,
            sender,
            pending: VecDeque::new(),
        }
    }

    /// Starts one side's replicas. Decoders get the prefillers as their `peers`, so that they
    /// report healthy only once they have paired.
    pub(super) fn start(&mut self, mut setup: ReplicaSetup) -> Result<()> {
        setup.engine.forget_addresses()?;
        let kinds = setup.engine.connectors();
        setup.engine.set_extra("peers", |place| {
            let peers: Vec<_> =
                self.slots.iter().flat_map(|slot| slot.endpoints_of(&kinds[place].0)).collect();
            (!peers.is_empty() && kinds[place].1 != "kv_producer").then(|| peers.into())
        })?;
        let first = self.slots.len();
        for number in 0..setup.engine.replicas.get() as usize {
            self.slots.push(Slot {
                setup: ReplicaSetup { number, ..setup.clone() },
                push_connector: setup.engine.push_connector(),
                metrics: MetricsForwarder::default(),
                running: None,
                run: 0,
                health: None,
                thaw_at: None,
                settles_owed: 0,
            });
            self.launch(first + number)?;
        }
        for slot in first..self.slots.len() {
            self.await_ready(slot)?;
        }
        Ok(())
    }

    fn launch(&mut self, index: usize) -> Result<()> {
        let (slot, run, sender) = (&mut self.slots[index], self.runs.len(), self.sender.clone());
        let replica = self.launcher.launch(move |event| {
            let _ = sender.send((run, event));
        })?;
        replica.send(Command::Start(Box::new(slot.setup.clone())));
        (slot.running, slot.run, slot.health) = (Some(replica), run, None);
        self.runs.push(ReplicaRun::new(slot.setup.side, slot.setup.number));
        Ok(())
    }

    fn await_ready(&mut self, index: usize) -> Result<()> {
        while self.slots[index].health.is_none() {
            if self.slots[index].running.is_none() {
                let run = &self.runs[self.slots[index].run];
                return Err(run
                    .failure
                    .clone()
                    .unwrap_or_else(|| error!(Unavailable, "it ended"))
                    .context(run.side));
            }
            self.listen();
        }
        Ok(())
    }

    pub(super) fn side(&self, slot: usize) -> Side {
        self.slots[slot].setup.side
    }

    pub(super) fn find(&self, side: Side, number: usize) -> Option<usize> {
        self.slots.iter().position(|slot| slot.setup.side == side && slot.setup.number == number)
    }

    /// The living replica of `side` whose turn it is, round robin.
    pub(super) fn pick(&self, side: Side, turn: u64) -> Option<usize> {
        let living: Vec<_> = (0..self.slots.len())
            .filter(|slot| self.side(*slot) == side && self.slots[*slot].running.is_some())
            .collect();
        turn.checked_rem(living.len() as u64).map(|place| living[place as usize])
    }

    /// Where decoders reach the prefiller in `slot`, if it and they are in push mode.
    pub(super) fn push_endpoint(&self, slot: usize) -> Option<String> {
        self.slots.iter().find(|slot| slot.setup.side == Side::Decode)?.push_connector?;
        let Slot { push_connector, health, .. } = &self.slots[slot];
        health.as_ref()?.connectors.get((*push_connector)?)?.endpoint.clone()
    }

    pub(super) fn send(&self, slot: usize, command: Command) {
        if let Some(replica) = &self.slots[slot].running {
            replica.send(command);
        }
    }

    pub(super) fn kill(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        if slot.running.take().is_some() {
            (slot.thaw_at, slot.settles_owed) = (None, 0);
            slot.metrics.replica_died();
            self.pending.push_back(FleetEvent::Died { slot: index });
        }
    }

    /// Starts a killed replica again, on its old ports.
    pub(super) fn restart(&mut self, index: usize) -> Result<()> {
        let slot = &mut self.slots[index];
        let connectors = slot.health.take().unwrap_or_default().connectors;
        let port = |place: usize| {
            connectors.get(place)?.endpoint.as_ref()?.rsplit_once(':')?.1.parse::<u16>().ok()
        };
        let _reserved: Vec<_> = (0..connectors.len()).filter_map(port).map(reserve).collect();
        slot.setup.engine.set_extra("port", |place| port(place).map(Value::from))?;
        slot.setup.is_restart = true;
        // A dead peer would be a warning in the report. Only push mode needs the list.
        if slot.setup.engine.push_connector().is_none() {
            slot.setup.engine.set_extra("peers", |place| port(place).map(|_| Value::Null))?;
        }
        self.launch(index)?;
        self.await_ready(index)
    }

    pub(super) fn freeze(&mut self, index: usize, time: Duration) {
        let slot = &mut self.slots[index];
        if let Some(replica) = &slot.running {
            replica.freeze();
        }
        slot.thaw_at = Some(Instant::now() + time);
    }

    /// Has the decoders hold the next read from or by the replica in slot `index`.
    pub(super) fn set_trap(&self, index: usize, fault: usize) {
        if self.side(index) == Side::Decode {
            return self.send(index, Command::SetTrap { fault, endpoints: Vec::new() });
        }
        let connectors = self.slots[index].health.iter().flat_map(|health| &health.connectors);
        let endpoints: Vec<_> = connectors.filter_map(|each| each.endpoint.clone()).collect();
        if !endpoints.is_empty() {
            self.tell_decoders(|| Command::SetTrap { fault, endpoints: endpoints.clone() });
        }
    }

    pub(super) fn remove_traps(&self) {
        self.tell_decoders(|| Command::RemoveTrap);
    }

    fn tell_decoders(&self, command: impl Fn() -> Command) {
        let decoders = (0..self.slots.len()).filter(|slot| self.side(*slot) == Side::Decode);
        for slot in decoders {
            self.send(slot, command());
        }
    }

    /// Waits until every living replica's transfers have ended.
    pub(super) fn settle(&mut self) {
        for slot in &mut self.slots {
            if let Some(replica) = &slot.running {
                replica.send(Command::Settle);
                slot.settles_owed += 1;
            }
        }
        while self.slots.iter().any(|slot| slot.settles_owed > 0) {
            self.listen();
        }
    }

    pub(super) fn end_conversations(&self) {
        for replica in self.slots.iter().flat_map(|slot| &slot.running) {
            replica.send(Command::EndConversations);
        }
    }

    pub(super) fn take_event(&mut self) -> Option<FleetEvent> {
        self.pending.pop_front()
    }

    /// Waits for one event, or for a thaw.
    pub(super) fn listen(&mut self) {
        let next_thaw = self.slots.iter().filter_map(|slot| slot.thaw_at).min();
        if let Ok((run, event)) = self.events.recv_timeout(
            next_thaw.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now())),
        ) {
            self.handle(run, event);
        }
        for slot in &mut self.slots {
            if slot.thaw_at.take_if(|at| *at <= Instant::now()).is_some()
                && let Some(replica) = &slot.running
            {
                replica.thaw();
            }
        }
    }

    fn handle(&mut self, run: usize, event: Option<Event>) {
        // Events that a killed replica had queued are dropped.
        let Some(index) =
            self.slots.iter().position(|slot| slot.run == run && slot.running.is_some())
        else {
            return;
        };
        let (slot, run) = (&mut self.slots[index], &mut self.runs[run]);
        match event {
            Some(Event::Ready(health)) => slot.health = Some(health),
            Some(Event::Metrics(updates)) => {
                let ReplicaSetup { side, number, .. } = slot.setup;
                for update in updates {
                    slot.metrics.record(side, number, update);
                }
            }
            Some(Event::FirstToken(request)) => {
                self.pending.push_back(FleetEvent::FirstToken { slot: index, request })
            }
            Some(Event::Ended(request, outcome, counts)) => {
                (run.counts, run.settled) = (*counts, false);
                self.pending.push_back(FleetEvent::Ended { slot: index, request, outcome });
            }
            Some(Event::Settled(counts)) => {
                (run.counts, run.settled) = (*counts, true);
                slot.settles_owed -= 1;
            }
            Some(Event::Trapped { fault, read }) => {
                self.pending.push_back(FleetEvent::Trapped { fault, read })
            }
            Some(Event::Failed(error)) => run.failure = Some(error),
            None => {
                run.failure.get_or_insert(error!(Unavailable, "its process ended unasked"));
                self.kill(index);
            }
        }
    }
}

/// Binds `port` without listening. The system then does not give it away as a free port, and a
/// replica can still listen there.
fn reserve(port: u16) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    Ok(socket)
}

impl Slot {
    /// The addresses at which this replica's connectors of one kind serve handoffs.
    fn endpoints_of(&self, kind: &str) -> Vec<String> {
        let connectors = self
            .health
            .iter()
            .flat_map(|health| &health.connectors)
            .zip(self.setup.engine.connectors());
        connectors
            .filter(|(_, (each, role))| each == kind && role != "kv_consumer")
            .filter_map(|(connector, _)| connector.endpoint.clone())
            .collect()
    }
}
