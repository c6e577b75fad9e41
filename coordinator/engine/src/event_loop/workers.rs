//! The table of workers: each one's process, what it has been sent, and what it has answered.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::sync::atomic::Ordering;

use anyhow::Result;
use terrace_board::Board;
use terrace_ids::{Helper, WorkerId};
use terrace_interface::Error;
use terrace_protocol::{BusyPoll, Command, Loaded, Reserved, command, event};
use terrace_supervisor::policy::{Duty, ProcessInfo, Signs};
use terrace_supervisor::{Call, Worker, WorkerEvent};
use tokio::sync::mpsc;

use super::message::{Inbox, Message};
use crate::plan::{Opened, listing_order};
use crate::{Device, Settings};

/// The last start-up call that a worker's process has answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Spawned,
    Opened,
    Loaded,
    Reserved,
    Running,
}

/// A worker's process, from its start until it is killed.
pub struct Process {
    pub worker: Worker,
    pub phase: Phase,
    /// A start-up call is unanswered.
    pub is_called: bool,
    commands: mpsc::UnboundedSender<Command>,
    /// The other end of `commands`, until the Run call takes it. The rounds of the first placement wait in it,
    /// so each worker starts on them as soon as it runs.
    pub queued_commands: Option<mpsc::UnboundedReceiver<Command>>,
    /// The windows and rounds that it was sent and has not reported, oldest first.
    windows: VecDeque<u64>,
    rounds: VecDeque<u32>,
    /// Answered calls and finished windows, which the watchdog takes as progress.
    answers: u64,
    landed_rounds: u64,
}

impl Process {
    pub fn call(&mut self, call: Call) {
        self.is_called = true;
        self.worker.call(call);
    }

    pub fn finished(&mut self, window: u64) {
        self.answers += 1;
        self.windows.retain(|&sent| sent != window);
    }

    /// Rounds land in order, so this settles the earlier ones too.
    pub fn landed(&mut self, round: u32) {
        self.landed_rounds += 1;
        let settled = self.rounds.iter().position(|&sent| sent == round);
        self.rounds.drain(..settled.map_or(0, |index| index + 1));
    }

    fn signs(&self, worker: WorkerId, board: Option<&Board>) -> Signs {
        let Some(board) = board.filter(|_| self.phase == Phase::Running) else {
            let duty = if self.is_called { Duty::Loading } else { Duty::Waiting };
            return Signs { worker, duty, heartbeat: 0, progress: self.answers, landings: 0 };
        };
        let holds_order =
            Helper::ALL.into_iter().find(|helper| helper.worker() == worker).is_some_and(|helper| {
                (0..board.geometry().stages)
                    .any(|stage| (0..2).any(|parity| !board.released(stage, parity, helper)))
            });
        let vitals = board.vitals(worker);
        let landed: u64 =
            board.landed(worker).iter().map(|round| u64::from(round.load(Ordering::Relaxed))).sum();
        Signs {
            worker,
            duty: Duty::Serving {
                window: self.windows.front().copied(),
                holds_order,
                owes_round: !self.rounds.is_empty(),
            },
            heartbeat: vitals.heartbeat_ns.load(Ordering::Relaxed),
            progress: vitals.progress.load(Ordering::Relaxed).wrapping_add(self.answers),
            landings: landed + self.landed_rounds,
        }
    }
}

/// What is kept of a worker across its restarts.
#[derive(Default)]
pub struct Entry {
    /// `Auto` until the search for a card has ended.
    pub device: Device,
    /// Counts the worker's processes.
    pub epoch: u32,
    pub process: Option<Process>,
    is_unreaped: bool,
    /// The first process's answers, on which the plans rest.
    pub opened: Option<Opened>,
    pub loaded: Option<Loaded>,
    pub reserved: Option<Reserved>,
    /// The kind of landing signal that the worker changed to after it lost one. Its successors keep it.
    pub signal: Option<i32>,
}

impl Entry {
    pub fn answered(&mut self, phase: Phase) -> &mut Self {
        if let Some(process) = &mut self.process {
            (process.phase, process.is_called) = (phase, false);
            process.answers += 1;
        }
        self
    }

    pub fn inspect(&self) -> ProcessInfo {
        self.process.as_ref().map(|process| process.worker.inspect()).unwrap_or_default()
    }
}

pub struct Workers {
    entries: BTreeMap<WorkerId, Entry>,
    inbox: Inbox,
    /// Whether to poll for the answer to the last window, instead of sleeping.
    pub busy_poll: BusyPoll,
}

impl Workers {
    pub fn new(settings: &Settings, inbox: Inbox) -> Self {
        let entries =
            settings.worker_devices().map(|(id, device)| (id, Entry { device, ..Entry::default() }));
        Self { entries: entries.collect(), inbox, busy_poll: BusyPoll::default() }
    }

    /// In the order in which people are shown them.
    pub fn ids(&self) -> Vec<WorkerId> {
        let mut ids: Vec<_> = self.entries.keys().copied().collect();
        ids.sort_by_key(|&id| listing_order(id));
        ids
    }

    /// The stages and the peer.
    pub fn on_devices(&self) -> impl Iterator<Item = WorkerId> {
        self.entries.keys().copied().filter(|&id| id != WorkerId::Cpu)
    }

    pub fn iter(&self) -> impl Iterator<Item = (WorkerId, &Entry)> {
        self.entries.iter().map(|(&id, entry)| (id, entry))
    }

    pub fn find(&self, name: &str) -> Result<WorkerId, Error> {
        let ids = self.ids();
        ids.iter().copied().find(|id| id.to_string() == name).ok_or_else(|| {
            let known = ids.iter().map(WorkerId::to_string).collect::<Vec<_>>().join(", ");
            Error::NoSuchWorker { name: name.into(), known }
        })
    }

    /// One value from each worker, or `None` while any lacks it.
    pub fn collect<T>(&self, value: impl Fn(&Entry) -> Option<T>) -> Option<BTreeMap<WorkerId, T>> {
        self.iter().map(|(id, entry)| Some((id, value(entry)?))).collect()
    }

    /// The signs of life of every worker that has a process.
    pub fn signs(&self, board: Option<&Board>) -> Vec<Signs> {
        self.iter().filter_map(|(id, entry)| Some(entry.process.as_ref()?.signs(id, board))).collect()
    }

    pub fn spawn(&mut self, id: WorkerId) -> Result<()> {
        self[id].epoch += 1;
        let (epoch, inbox) = (self[id].epoch, self.inbox.clone());
        let worker = Worker::spawn(id, move |event| drop(inbox.send(Message::Worker { id, epoch, event })))?;
        let (commands, queued_commands) = mpsc::unbounded_channel();
        self[id].is_unreaped = true;
        self[id].process = Some(Process {
            worker,
            phase: Phase::Spawned,
            is_called: false,
            commands,
            queued_commands: Some(queued_commands),
            windows: VecDeque::new(),
            rounds: VecDeque::new(),
            answers: 0,
            landed_rounds: 0,
        });
        Ok(())
    }

    pub fn kill(&mut self, id: WorkerId) {
        self[id].process = None;
    }

    pub fn kill_all(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.process = None);
    }

    pub fn reaped(&mut self, id: WorkerId) {
        self[id].is_unreaped = false;
    }

    pub fn has_processes(&self) -> bool {
        self.entries.values().any(|entry| entry.is_unreaped)
    }

    /// Whether an event still counts. From a process that was killed, only its exit does.
    pub fn is_current(&self, id: WorkerId, epoch: u32, event: &WorkerEvent) -> bool {
        self[id].epoch == epoch && (self[id].process.is_some() || matches!(event, WorkerEvent::Exited(_)))
    }

    /// Whether any worker owes a window or a round of copies.
    pub fn has_work(&self) -> bool {
        let mut processes = self.entries.values().filter_map(|entry| entry.process.as_ref());
        processes.any(|process| !process.windows.is_empty() || !process.rounds.is_empty())
    }

    /// A command for a lost worker is dropped, since the scheduler is told of the loss.
    pub fn send(&mut self, id: WorkerId, kind: command::Kind) {
        if let command::Kind::Window(window) = &kind {
            self.busy_poll = BusyPoll::after(window);
        }
        let Some(Process { commands, windows, rounds, .. }) = &mut self[id].process else { return };
        match &kind {
            command::Kind::Window(window) => windows.push_back(window.id),
            command::Kind::Round(round) => rounds.push_back(round.id),
            // The watchdog does not follow parking, because a stage puts its own time limit on those copies.
            command::Kind::Park(_) | command::Kind::Masks(_) => {}
        }
        let _ = commands.send(Command { kind: Some(kind) });
    }

    /// Queues an event for the loop as if the worker's process had sent it.
    pub fn answer_for(&self, id: WorkerId, event: event::Kind) {
        let _ =
            self.inbox.send(Message::Worker { id, epoch: self[id].epoch, event: WorkerEvent::Event(event) });
    }
}

impl Index<WorkerId> for Workers {
    type Output = Entry;

    fn index(&self, id: WorkerId) -> &Entry {
        &self.entries[&id]
    }
}

impl IndexMut<WorkerId> for Workers {
    fn index_mut(&mut self, id: WorkerId) -> &mut Entry {
        self.entries.get_mut(&id).expect("only the workers' own ids are in use")
    }
}
