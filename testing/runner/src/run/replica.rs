//! One replica: an engine's step loop, its ranks, and its connection to the router.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use kvrelay::connector::Status;
use kvrelay::registry::Registry;
use kvrelay::{Hello, Result, error};
use kvrelay_metrics::BufferedRecorder;
use kvrelay_testing_engine::{
    CacheShape, Engine, EngineCounts, RequestEvent, Verification, build_stack,
};

use super::events::Events;
use super::protocol::{Command, Event, ReplicaSetup, receive, send};
use super::ranks::{FromRank, RankThreads, decode};
use super::report::HeldRead;
use crate::ReadTrap;

/// How often an engine that waits looks at its deadlines and pending lookups.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

enum Input {
    Command(Command),
    Rank(Vec<u8>),
    /// For the router, from another thread.
    Event(Event),
    Wake,
    RouterGone,
}

/// Serves as one replica of a [`run`](crate::run), in a process that a
/// [`Launcher::processes`](crate::Launcher::processes) has started. Returns when the run ends.
pub fn serve_replica(registry: &Registry) -> Result<()> {
    // Even a frozen replica must not outlive its run.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let stream = std::io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    let stream = stream.and_then(|stream| stream.peer_addr().map(|_| stream));
    serve(
        &stream.map_err(|cause| {
            error!(Misuse, "a replica is started by a run, on a socket").with_source(cause)
        })?,
        registry,
    );
    Ok(())
}

pub(super) fn serve(router: &UnixStream, registry: &Registry) {
    let served = catch_unwind(AssertUnwindSafe(|| Replica::start(router, registry)?.serve()));
    if let Err(error) = served.unwrap_or_else(|_| Err(error!(Panicked, "the engine panicked"))) {
        send(router, &Event::Failed(error));
    }
    let _ = router.shutdown(Shutdown::Both);
}

/// The one queue that an engine waits on.
struct Inbox {
    inputs: Receiver<Input>,
    /// Commands that came while a batch was running.
    commands: VecDeque<Command>,
    events: Vec<Event>,
    router_gone: bool,
}

impl Inbox {
    fn open(router: &UnixStream) -> Result<(Self, Sender<Input>)> {
        let (sender, inputs) = mpsc::channel();
        let relay = sender.clone();
        let listen = |stream| {
            let commands = receive(stream).map(Input::Command).chain([Input::RouterGone]);
            std::thread::Builder::new().spawn(move || {
                for input in commands {
                    let _ = relay.send(input);
                }
            })
        };
        router.try_clone().and_then(listen).map_err(|cause| {
            error!(Unavailable, "cannot listen to the router").with_source(cause)
        })?;
        Ok((
            Self { inputs, commands: VecDeque::new(), events: Vec::new(), router_gone: false },
            sender,
        ))
    }

    /// Waits for one input. Returns whether one came, and the message if it came from a rank.
    fn next(&mut self, wait: Duration) -> Result<(bool, Option<FromRank>)> {
        match self.inputs.recv_timeout(wait) {
            Err(_) => return Ok((false, None)),
            Ok(Input::Rank(bytes)) => {
                return match decode(&bytes)? {
                    FromRank::Failed(error) => Err(error),
                    message => Ok((true, Some(message))),
                };
            }
            Ok(Input::Command(command)) => self.commands.push_back(command),
            Ok(Input::Event(event)) => self.events.push(event),
            Ok(Input::RouterGone) => self.router_gone = true,
            Ok(Input::Wake) => {}
        }
        Ok((true, None))
    }

    fn setup(&mut self) -> Result<ReplicaSetup> {
        self.next(Duration::MAX)?;
        match self.commands.pop_front() {
            Some(Command::Start(setup)) => Ok(*setup),
            _ => Err(error!(Protocol, "the router sent no setup")),
        }
    }

    fn hellos(&mut self, ranks: usize) -> Result<Vec<Hello>> {
        let mut hellos = Vec::new();
        while hellos.len() < ranks {
            if let (_, Some(FromRank::Hello(hello))) = self.next(Duration::MAX)? {
                hellos.push(*hello);
            }
        }
        Ok(hellos)
    }
}

struct Replica<'a> {
    router: &'a UnixStream,
    inbox: Inbox,
    to_inbox: Sender<Input>,
    engine: Engine,
    ranks: RankThreads,
    events: Option<Events>,
    metrics: Option<BufferedRecorder>,
    stall: Duration,
    /// How long the replica has waited since anything moved. Time spent frozen does not count.
    waited: Duration,
    settles_owed: usize,
    trap: ReadTrap,
}

impl<'a> Replica<'a> {
    fn start(router: &'a UnixStream, registry: &Registry) -> Result<Self> {
        let (mut inbox, sender) = Inbox::open(router)?;
        let setup = inbox.setup()?;
        let shape = CacheShape::new(&setup.model, &setup.engine, setup.demand)?;
        let trap = ReadTrap::default();
        let stack = trap.install(|| build_stack(&shape, setup.side, registry))?;
        let events = (!setup.engine.kv_events_config.is_null())
            .then(|| Events::start(&setup))
            .transpose()?;
        let from_ranks = sender.clone();
        let ranks = RankThreads::start(&shape, &stack, move |bytes| {
            let _ = from_ranks.send(Input::Rank(bytes));
        })?;
        let (hellos, metrics) =
            (inbox.hellos(ranks.len())?, setup.metrics.then(BufferedRecorder::default));
        let mut engine = match &metrics {
            Some(recorder) => {
                metrics::with_local_recorder(recorder, || Engine::new(&shape, &stack, hellos))
            }
            None => Engine::new(&shape, &stack, hellos),
        }?;
        let to_inbox = sender.clone();
        engine.scheduler.set_waker(move || {
            let _ = sender.send(Input::Wake);
        });
        let mut replica = Self {
            router,
            inbox,
            to_inbox,
            engine,
            ranks,
            events,
            metrics,
            stall: setup.stall,
            waited: Duration::ZERO,
            settles_owed: 0,
            trap,
        };
        replica.become_healthy(setup.is_restart)?;
        Ok(replica)
    }

    fn become_healthy(&mut self, is_restart: bool) -> Result<()> {
        let started = Instant::now();
        while !self.inbox.router_gone {
            let health = self.engine.scheduler.health();
            let mut is_waiting = false;
            for connector in &health.connectors {
                match &connector.status {
                    Status::Healthy => {}
                    // A store that is down costs only hits.
                    Status::Unhealthy(error) if error.is_retryable() => {}
                    Status::NotReady(_) if started.elapsed() < self.stall => is_waiting = true,
                    Status::NotReady(error) | Status::Unhealthy(error) => {
                        return Err(error.clone().in_connector(&connector.name));
                    }
                    other => return Err(error!(Unavailable, "{} is {other:?}", connector.name)),
                }
            }
            if !is_waiting || is_restart {
                self.send_metrics();
                send(self.router, &Event::Ready(health));
                break;
            }
            self.inbox.next(POLL_INTERVAL)?;
        }
        Ok(())
    }

    fn serve(mut self) -> Result<()> {
        while !self.inbox.router_gone {
            self.handle_commands()?;
            let busy = self.step()?;
            self.send_events();
            if busy {
                self.waited = Duration::ZERO;
            } else {
                self.wait_idle()?;
            }
            while self.listen(Duration::ZERO)?.0 {}
        }
        Ok(())
    }

    fn handle_commands(&mut self) -> Result<()> {
        while let Some(command) = self.inbox.commands.pop_front() {
            match command {
                Command::Submit(submission) => {
                    self.waited = Duration::ZERO;
                    self.engine.add(submission.into_request(self.engine.shape()))?;
                }
                Command::Reject(params) => self.engine.scheduler.reject(params),
                Command::EndConversations => {
                    self.engine.scheduler.give_up_decoder_leases(usize::MAX)
                }
                Command::Settle => self.settles_owed += 1,
                Command::SetTrap { fault, endpoints } => self.set_trap(fault, endpoints),
                Command::RemoveTrap => self.trap.release(),
                Command::Start(_) => {
                    return Err(error!(Protocol, "the router sent a second setup"));
                }
            }
        }
        Ok(())
    }

    fn set_trap(&mut self, fault: usize, endpoints: Vec<String>) {
        let inbox = self.to_inbox.clone();
        self.trap.arm(endpoints, move |bytes_landed, bytes| {
            let read = HeldRead { bytes_landed, bytes };
            let _ = inbox.send(Input::Event(Event::Trapped { fault, read }));
        });
    }

    /// Runs one batch on every rank, if there is one.
    fn step(&mut self) -> Result<bool> {
        let Some(batch) = self.engine.schedule()? else { return Ok(false) };
        self.ranks.broadcast(&batch);
        let (mut verification, mut executed) = (Verification::default(), 0);
        while executed < self.ranks.len() {
            if let (_, Some(found)) = self.listen(Duration::MAX)? {
                verification.add(found);
                executed += 1;
            }
        }
        self.engine.complete(verification).map(|()| true)
    }

    fn listen(&mut self, wait: Duration) -> Result<(bool, Option<Verification>)> {
        Ok(match self.inbox.next(wait)? {
            (_, Some(FromRank::Executed(verification))) => (true, Some(verification)),
            (_, Some(FromRank::Report(report))) => {
                self.engine.scheduler.handle_report(report);
                self.waited = Duration::ZERO;
                (true, None)
            }
            (heard, _) => (heard, None),
        })
    }

    fn send_metrics(&self) {
        if let Some(metrics) = &self.metrics {
            send(self.router, &Event::Metrics(metrics.take_updates()));
        }
    }

    fn counts(&self) -> Box<EngineCounts> {
        self.send_metrics();
        Box::new(self.engine.counts())
    }

    fn send_events(&mut self) {
        if let Some(events) = &self.events {
            events.publish(&mut self.engine.scheduler);
        }
        for event in self.inbox.events.drain(..) {
            send(self.router, &event);
        }
        for (id, progress) in self.engine.take_request_events() {
            let event = match progress {
                RequestEvent::Resumed(_) => continue,
                RequestEvent::FirstToken => Event::FirstToken(id),
                RequestEvent::Ended(outcome) => Event::Ended(id, outcome, self.counts()),
            };
            send(self.router, &event);
        }
    }

    /// With no batch to run: gives up on what is stuck, answers `Command::Settle`, or sleeps.
    fn wait_idle(&mut self) -> Result<()> {
        let stalled = self.waited >= self.stall;
        if stalled && self.engine.has_requests() {
            self.engine.give_up_waiting();
            return Ok(());
        }
        let expecting =
            !stalled && (self.engine.has_requests() || self.engine.scheduler.has_pending_work());
        if expecting {
            let started = Instant::now();
            self.listen(POLL_INTERVAL)?;
            // A lease or a load that has a deadline will end by itself, however long it is.
            if self.engine.scheduler.next_deadline().is_none() {
                self.waited += started.elapsed().min(2 * POLL_INTERVAL);
            }
            return Ok(());
        }
        if self.settles_owed > 0 && self.engine.audit_free_blocks() {
            return Ok(());
        }
        for _ in 0..std::mem::take(&mut self.settles_owed) {
            if let Some(events) = &self.events {
                events.flush();
            }
            send(self.router, &Event::Settled(self.counts()));
        }
        self.listen(Duration::MAX).map(drop)
    }
}
