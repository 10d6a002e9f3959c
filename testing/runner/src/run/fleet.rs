//! The replicas of a run: starting, pairing, striking and settling them.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use kvrelay::{Health, Result, error};
use kvrelay_testing_engine::{Fate, Side};
use serde_json::Value;
use tokio::net::TcpSocket;

use super::launcher::{Launched, Launcher};
use super::metrics::MetricsForwarder;
use super::protocol::{Command, Event, Setup};
use super::report::{HeldRead, Life};

struct Slot {
    setup: Setup,
    metrics: MetricsForwarder,
    running: Option<Launched>,
    /// Its place in the fleet's `lives`. A restart begins a new one.
    life: usize,
    health: Option<Health>,
    thaw_at: Option<Instant>,
    settles_owed: usize,
}

/// What the router must act on.
pub(super) enum News {
    FirstToken { slot: usize, request: u64 },
    Ended { slot: usize, request: u64, fate: Fate },
    Died { slot: usize },
    Trapped { fault: usize, read: HeldRead },
}

pub(super) struct Fleet<'a> {
    launcher: &'a Launcher,
    slots: Vec<Slot>,
    pub(super) lives: Vec<Life>,
    events: Receiver<(usize, Option<Event>)>,
    sender: Sender<(usize, Option<Event>)>,
    news: VecDeque<News>,
}

impl<'a> Fleet<'a> {
    pub(super) fn new(launcher: &'a Launcher) -> Self {
        let (sender, events) = mpsc::channel();
        Self {
            launcher,
            slots: Vec::new(),
            lives: Vec::new(),
            events,
            sender,
            news: VecDeque::new(),
        }
    }

    /// Starts one side's replicas. Decoders get the prefillers as their `peers`, so that they
    /// report healthy only once they have paired.
    pub(super) fn start(&mut self, mut setup: Setup) -> Result<()> {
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
                setup: Setup { number, ..setup.clone() },
                metrics: MetricsForwarder::default(),
                running: None,
                life: 0,
                health: None,
                thaw_at: None,
                settles_owed: 0,
            });
            self.launch(first + number)?;
        }
        (first..self.slots.len()).try_for_each(|slot| self.await_ready(slot))
    }

    fn launch(&mut self, index: usize) -> Result<()> {
        let (slot, life, sender) = (&mut self.slots[index], self.lives.len(), self.sender.clone());
        let replica = self.launcher.launch(move |event| drop(sender.send((life, event))))?;
        replica.send(Command::Start(Box::new(slot.setup.clone())));
        (slot.running, slot.life, slot.health) = (Some(replica), life, None);
        self.lives.push(Life::new(slot.setup.side, slot.setup.number));
        Ok(())
    }

    fn await_ready(&mut self, index: usize) -> Result<()> {
        while self.slots[index].health.is_none() {
            if self.slots[index].running.is_none() {
                let life = &self.lives[self.slots[index].life];
                return Err(life
                    .failure
                    .clone()
                    .unwrap_or_else(|| error!(Unavailable, "it ended"))
                    .context(life.side));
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

    /// The living replica of `side` whose turn it is.
    pub(super) fn pick(&self, side: Side, turn: u64) -> Option<usize> {
        let living: Vec<_> = (0..self.slots.len())
            .filter(|slot| self.side(*slot) == side && self.slots[*slot].running.is_some())
            .collect();
        turn.checked_rem(living.len() as u64).map(|place| living[place as usize])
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
            self.news.push_back(News::Died { slot: index });
        }
    }

    /// Starts a killed replica again, on its old ports.
    pub(super) fn revive(&mut self, index: usize) -> Result<()> {
        let slot = &mut self.slots[index];
        let connectors = slot.health.take().unwrap_or_default().connectors;
        let port = |place: usize| {
            connectors.get(place)?.endpoint.as_ref()?.rsplit_once(':')?.1.parse::<u16>().ok()
        };
        let _reserved: Vec<_> = (0..connectors.len()).filter_map(port).map(reserve).collect();
        slot.setup.engine.set_extra("port", |place| port(place).map(Value::from))?;
        // Its peers may be dead by now, and it has paired with them before.
        slot.setup.engine.set_extra("peers", |place| port(place).map(|_| Value::Null))?;
        self.launch(index)?;
        self.await_ready(index)
    }

    pub(super) fn freeze(&mut self, index: usize, time: Duration) {
        let slot = &mut self.slots[index];
        slot.running.iter().for_each(Launched::freeze);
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
        decoders.for_each(|slot| self.send(slot, command()));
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

    pub(super) fn take_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    /// Waits for one event, or for a thaw.
    pub(super) fn listen(&mut self) {
        let next_thaw = self.slots.iter().filter_map(|slot| slot.thaw_at).min();
        if let Ok((life, event)) = self.events.recv_timeout(
            next_thaw.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now())),
        ) {
            self.handle(life, event);
        }
        for slot in &mut self.slots {
            if slot.thaw_at.take_if(|at| *at <= Instant::now()).is_some() {
                slot.running.iter().for_each(Launched::thaw);
            }
        }
    }

    fn handle(&mut self, life: usize, event: Option<Event>) {
        // What a killed replica had still to say is lost with it.
        let Some(index) =
            self.slots.iter().position(|slot| slot.life == life && slot.running.is_some())
        else {
            return;
        };
        let (slot, life) = (&mut self.slots[index], &mut self.lives[life]);
        match event {
            Some(Event::Ready(health)) => slot.health = Some(health),
            Some(Event::Metrics(updates)) => {
                let Setup { side, number, .. } = slot.setup;
                updates.into_iter().for_each(|update| slot.metrics.record(side, number, update));
            }
            Some(Event::FirstToken(request)) => {
                self.news.push_back(News::FirstToken { slot: index, request })
            }
            Some(Event::Ended(request, fate, tally)) => {
                (life.tally, life.settled) = (*tally, false);
                self.news.push_back(News::Ended { slot: index, request, fate });
            }
            Some(Event::Settled(tally)) => {
                (life.tally, life.settled) = (*tally, true);
                slot.settles_owed -= 1;
            }
            Some(Event::Trapped { fault, read }) => {
                self.news.push_back(News::Trapped { fault, read })
            }
            Some(Event::Failed(error)) => life.failure = Some(error),
            None => {
                life.failure.get_or_insert(error!(Unavailable, "its process ended unasked"));
                self.kill(index);
            }
        }
    }
}

/// Bound but not listening, it keeps the system from giving `port` away as a free one, and still
/// lets a replica listen there.
fn reserve(port: u16) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    Ok(socket)
}

impl Slot {
    /// Where its connectors of one kind hand off.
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
