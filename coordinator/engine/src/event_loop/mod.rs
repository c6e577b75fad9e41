//! The one task that owns the scheduler, the supervision policy and the workers.
//!
//! Each turn takes a message or a timer's tick, lets the policy act, advances the workers' start-up, sends what
//! the scheduler has planned, and reports. This file connects those parts; the logic is in the modules.

mod card_search;
mod health;
mod message;
mod profile;
mod restarts;
mod serving;
mod startup;
mod status;
mod workers;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use terrace_ids::WorkerId;
use terrace_interface::{Error, Health};
use terrace_model::Model;
use terrace_protocol::event;
use terrace_scheduler::{Event, WindowRecord};
use terrace_supervisor::WorkerEvent;
use terrace_supervisor::policy::{self, Action, Cause, Exit, Recovery, Watchdog};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{debug, error, info, warn};

pub use self::health::unavailable;
use self::health::{Condition, HealthReporter};
use self::message::Inbox;
pub use self::message::Message;
use self::profile::ProfileKeeper;
use self::restarts::Restarts;
use self::serving::{Delivery, Serving};
use self::startup::Startup;
use self::workers::{Phase, Workers};
use crate::{Settings, notify};

/// How often the board is checked for a helper that has let go of an aborted window.
const RELEASE_INTERVAL: Duration = Duration::from_millis(1);
/// When the service ends, it waits this long for killed workers, which can be stuck in a driver.
const REAP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct EventLoop {
    settings: Arc<Settings>,
    model: Arc<Model>,
    began: Instant,
    workers: Workers,
    recovery: Recovery,
    watchdog: Watchdog,
    startup: Startup,
    /// `None` until the memory has been planned.
    serving: Option<Serving>,
    /// Every worker has been ready, and the first placement of experts has landed.
    has_loaded: bool,
    /// The last time that a request or a restart needed the workers.
    needed_at: Duration,
    restarts: Restarts,
    subscribers: Vec<mpsc::UnboundedSender<WindowRecord>>,
    profile: ProfileKeeper,
    reporter: HealthReporter,
    /// When a drain ends at the latest.
    stop_at: Option<Duration>,
}

impl EventLoop {
    pub fn new(
        settings: Settings,
        model: Arc<Model>,
        inbox: Inbox,
        health: watch::Sender<Health>,
    ) -> Result<Self> {
        let settings = Arc::new(settings);
        let workers = Workers::new(&settings, inbox.clone());
        Ok(Self {
            startup: Startup::new(settings.clone(), model.clone(), inbox)?,
            recovery: Recovery::new(workers.ids()),
            watchdog: Watchdog::new(Duration::ZERO, Duration::from_millis(settings.hang_timeout_ms)),
            profile: ProfileKeeper::new(&settings, &model)?,
            reporter: HealthReporter::new(health),
            began: Instant::now(),
            serving: None,
            has_loaded: false,
            needed_at: Duration::ZERO,
            restarts: Restarts::default(),
            subscribers: Vec::new(),
            stop_at: None,
            settings,
            model,
            workers,
        })
    }

    /// The context's length, once the memory plan has settled it.
    pub fn context_tokens(&self) -> Arc<OnceLock<usize>> {
        self.startup.context_tokens.clone()
    }

    /// Returns when every worker has been reaped.
    pub async fn run(mut self, mut messages: mpsc::UnboundedReceiver<Message>) -> Result<(), String> {
        let outcome = self.serve(&mut messages).await.map_err(|error| format!("{error:#}"));
        let reason = match &outcome {
            Ok(()) => "the service stopped before the answer was complete".into(),
            Err(reason) => format!("the service has given up: {reason}"),
        };
        self.reporter.end(outcome.as_ref().err());
        self.workers.kill_all();
        if let Some(serving) = &mut self.serving {
            serving.give_up(Error::Unavailable(reason));
            self.profile.save_now(serving.residency());
        }
        let reap = async {
            while self.workers.has_processes() {
                if let Some(Message::Worker { id, event: WorkerEvent::Exited(_), .. }) = messages.recv().await
                {
                    self.workers.reaped(id);
                }
            }
        };
        if tokio::time::timeout(REAP_TIMEOUT, reap).await.is_err() {
            warn!("a worker is still there {REAP_TIMEOUT:?} after it was killed");
        }
        outcome
    }

    /// An error means that the service gives up.
    async fn serve(&mut self, messages: &mut mpsc::UnboundedReceiver<Message>) -> Result<()> {
        loop {
            self.check_workers();
            self.supervise()?;
            self.unload_or_wake();
            self.supervise()?;
            self.advance_startup()?;
            if self.serving.as_mut().is_some_and(|serving| serving.dispatch(&mut self.workers)) {
                // Yielding lets the window leave for its worker before any client is woken.
                tokio::task::yield_now().await;
            }
            self.deliver();
            self.report();
            if self.is_drained() {
                return Ok(());
            }
            let wake_at = self.began + self.next_timer();
            let message = tokio::time::timeout_at(wake_at.into(), messages.recv());
            if let Ok(Some(message)) = self.workers.busy_poll.watch(message).await {
                self.handle(message)?;
            }
        }
    }

    fn handle(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Submit(request, reply) => {
                let _ = reply.send(self.open_for_requests().and_then(|serving| serving.submit(*request)));
            }
            Message::Cancel(request) => self.serving.iter_mut().for_each(|serving| serving.cancel(request)),
            Message::Sampled(sampled) => self.schedule(Event::Sampled(sampled)),
            Message::Decoded(pixels) => self.schedule(Event::Decoded(pixels)),
            Message::Status(reply) => {
                let _ = reply.send(status::status(
                    self.health(),
                    &self.workers,
                    &self.recovery,
                    self.serving.as_ref(),
                ));
            }
            Message::ExpertMap(reply) => {
                let map =
                    self.serving.as_ref().map(|serving| status::expert_map(&self.model, serving.residency()));
                let _ = reply.send(map.unwrap_or_default());
            }
            Message::Restart(name, reply) => self.ask_restart(&name, reply),
            Message::Subscribe(subscriber) => self.subscribers.push(subscriber),
            Message::Stop(drain) => self.begin_drain(drain),
            Message::Worker { id, epoch, event } if self.workers.is_current(id, epoch, &event) => {
                self.handle_worker(id, event)?;
            }
            Message::Worker { .. } => {}
            Message::StoreAllocated(result) => self.startup.store_allocated(result)?,
        }
        Ok(())
    }

    fn handle_worker(&mut self, id: WorkerId, event: WorkerEvent) -> Result<()> {
        let (now, entry) = (self.now(), &mut self.workers[id]);
        let loss = match event {
            WorkerEvent::Opened(info) => self.startup.opened(entry, info).err(),
            WorkerEvent::Refused(message) => self.startup.refused(entry, message)?,
            WorkerEvent::Loaded(loaded) => {
                entry.answered(Phase::Loaded).loaded.get_or_insert(loaded);
                None
            }
            WorkerEvent::Reserved(reserved) => {
                entry.answered(Phase::Reserved).reserved.get_or_insert(reserved);
                None
            }
            WorkerEvent::Running => {
                entry.answered(Phase::Running);
                if self.recovery.has_served(id) {
                    info!("{id} is back");
                }
                self.recovery.handle(now, id, policy::Event::Ready);
                self.schedule(Event::Ready { worker: id });
                None
            }
            WorkerEvent::Event(event::Kind::Signal(signal)) => {
                entry.signal = Some(signal);
                None
            }
            WorkerEvent::Event(event) => match (&mut entry.process, &mut self.serving) {
                (Some(process), Some(serving)) => serving.handle_worker(id, process, event).err(),
                _ => None,
            },
            WorkerEvent::HungUp => Some(Cause::Gone),
            WorkerEvent::Exited(exit) => {
                self.workers.reaped(id);
                self.recovery.handle(now, id, policy::Event::Exited(exit));
                None
            }
        };
        loss.into_iter().for_each(|cause| self.recovery.lose(now, id, cause));
        Ok(())
    }

    /// Shows the watchdog the workers' signs of life, if a check is due.
    fn check_workers(&mut self) {
        let now = self.now();
        if now < self.watchdog.due(now, false) {
            return;
        }
        self.recovery.tick(now);
        let signs = self.workers.signs(self.serving.as_ref().map(Serving::board));
        for (id, cause) in self.watchdog.check(now, &signs, |id| self.workers[id].inspect()) {
            self.recovery.lose(now, id, cause);
        }
        if let Some(serving) = &self.serving {
            self.profile.save_if_due(now, serving.residency());
        }
    }

    /// `--idle-unload`. To the scheduler an unloaded stage is a lost one, so conversations come back from parking.
    fn unload_or_wake(&mut self) {
        let now = self.now();
        let serving = self.serving.as_ref().filter(|serving| self.has_loaded && serving.is_idle());
        let Some(serving) = serving.filter(|_| self.restarts.is_empty()) else {
            self.needed_at = now;
            return self.recovery.wake();
        };
        let is_due = self.settings.idle_unload.is_some_and(|idle| now - self.needed_at >= idle);
        if is_due && serving.is_at_edge() && !self.workers.has_work() {
            self.workers.on_devices().for_each(|id| self.recovery.unload(now, id));
        }
    }

    /// Carries out what the recovery policy has decided.
    fn supervise(&mut self) -> Result<()> {
        let now = self.now();
        if let Some(serving) = &mut self.serving {
            self.restarts.advance(now, &self.workers, &mut self.recovery, serving);
        }
        while let Some(action) = self.recovery.poll_action() {
            match action {
                Action::Start(id) => {
                    if let Err(error) = self.workers.spawn(id) {
                        self.recovery.lose(now, id, Cause::Refused(format!("{error:#}")));
                        let exit = Exit { text: "never ran".into(), by_itself: false };
                        self.recovery.handle(now, id, policy::Event::Exited(exit));
                    }
                }
                Action::Kill(worker) => {
                    debug!("{worker} is lost");
                    self.workers.kill(worker);
                    self.watchdog.forget(worker);
                    self.schedule(Event::Lost(worker));
                }
                Action::Reaped { worker, by_itself, report } => {
                    match report {
                        Some(report) => warn!("{report}"),
                        None => info!("{worker} is unloaded, and its device is free"),
                    }
                    // No new process could read the old weights either.
                    self.model.files().check_unchanged()?;
                    self.serving.iter_mut().for_each(|serving| serving.reaped(worker, by_itself));
                }
                Action::CannotWake(reason) => {
                    warn!("{reason}");
                    let error = Error::Unavailable(format!("the model cannot be loaded again: {reason}"));
                    self.restarts.fail_waiting(&error);
                    self.serving.iter_mut().for_each(|serving| serving.fail_all(&error));
                }
                Action::LeaveOut(reason) => error!("going on without the peer: {reason}"),
                Action::GiveUp(reason) => bail!(reason),
            }
        }
        Ok(())
    }

    fn advance_startup(&mut self) -> Result<()> {
        if self.workers.iter().all(|(id, _)| self.recovery.is_ready(id)) {
            return Ok(());
        }
        let now = self.now();
        if self.serving.is_none() {
            self.startup.lay_out(now, &mut self.workers, &mut self.recovery)?;
            self.serving = self.startup.plan_memory(&self.workers, || self.profile.load())?;
        }
        for id in self.workers.ids() {
            if let Err(error) =
                self.startup.call_next(id, &mut self.workers[id], self.recovery.has_served(id))
            {
                self.recovery.lose(now, id, Cause::Refused(format!("{error:#}")));
            }
        }
        self.supervise()
    }

    /// Hands outputs to the clients, and tells the policy of the progress that they show.
    fn deliver(&mut self) {
        let now = self.now();
        let Some(serving) = &mut self.serving else { return };
        while let Some(delivery) = serving.deliver_next(&mut self.workers) {
            match delivery {
                Delivery::Output { is_fault } => {
                    self.watchdog.progress();
                    let event = if is_fault { policy::Event::Excused } else { policy::Event::Progress };
                    // Tokens come with or without the peer, so only its own hits count as its progress.
                    for (id, _) in self.workers.iter().filter(|(id, _)| *id != WorkerId::Peer) {
                        self.recovery.handle(now, id, event.clone());
                    }
                }
                Delivery::Record(record) => {
                    if !record.aborted && record.report.peer_hits > 0 {
                        self.recovery.handle(now, WorkerId::Peer, policy::Event::Progress);
                    }
                    self.profile.mark_stale();
                    status::log_window(&record);
                    self.subscribers.retain(|subscriber| subscriber.send(record.clone()).is_ok());
                }
            }
        }
    }

    fn report(&mut self) {
        let mut loaded_percent = 0;
        if let Some(residency) = self.serving.as_ref().filter(|_| !self.has_loaded).map(Serving::residency) {
            let (done_bytes, total_bytes) = residency.load_progress();
            self.has_loaded =
                residency.is_loaded() && matches!(self.recovery.health(), Health::Ready | Health::Degraded);
            if self.has_loaded {
                status::log_loaded(&self.settings, &self.model, &self.workers, self.now());
            } else {
                loaded_percent = 100 * done_bytes / total_bytes.max(1);
            }
        }
        let is_unloaded = self.workers.on_devices().all(|id| self.recovery.is_unloaded(id));
        self.reporter.update(self.now(), Condition { health: self.health(), loaded_percent, is_unloaded });
    }

    fn ask_restart(&mut self, name: &str, reply: oneshot::Sender<Result<(), Error>>) {
        let (now, health) = (self.now(), self.health());
        match (self.workers.find(name), self.serving.as_mut().filter(|_| health.is_serving())) {
            (Err(unknown), _) => drop(reply.send(Err(unknown))),
            (_, None) => drop(reply.send(Err(unavailable(health)))),
            (Ok(worker), Some(serving)) => {
                let ready_epoch = self.recovery.is_ready(worker).then_some(self.workers[worker].epoch);
                self.restarts.add(worker, ready_epoch, reply, serving);
                self.recovery.revive(now, worker);
            }
        }
    }

    fn open_for_requests(&mut self) -> Result<&mut Serving, Error> {
        let health = self.health();
        self.serving.as_mut().filter(|_| health.is_serving()).ok_or_else(|| unavailable(health))
    }

    fn health(&self) -> Health {
        match (self.stop_at, self.has_loaded) {
            (Some(_), _) => Health::Draining,
            (None, false) => Health::Loading,
            (None, true) => self.recovery.health(),
        }
    }

    fn begin_drain(&mut self, drain: Duration) {
        if self.stop_at.is_none() {
            notify::stopping();
            self.schedule(Event::Drain);
        }
        let stop_at = self.now().saturating_add(drain);
        self.stop_at = Some(self.stop_at.map_or(stop_at, |earlier| earlier.min(stop_at)));
    }

    fn is_drained(&self) -> bool {
        let is_idle = || self.serving.as_ref().is_none_or(Serving::is_idle);
        self.stop_at.is_some_and(|stop_at| self.now() >= stop_at || is_idle())
    }

    /// When the loop must take its next turn if no message comes.
    fn next_timer(&mut self) -> Duration {
        let now = self.now();
        let is_settled =
            matches!(self.health(), Health::Ready | Health::Degraded) && self.restarts.is_empty();
        let check = self.watchdog.due(now, !is_settled || self.workers.has_work());
        let release =
            self.serving.as_ref().is_some_and(Serving::awaits_release).then(|| now + RELEASE_INTERVAL);
        [release, self.reporter.keep_alive_due()].into_iter().flatten().fold(check, Duration::min)
    }

    fn schedule(&mut self, event: Event<'_>) {
        if let Some(serving) = &mut self.serving {
            serving.handle(event);
        }
    }

    fn now(&self) -> Duration {
        self.began.elapsed()
    }
}
