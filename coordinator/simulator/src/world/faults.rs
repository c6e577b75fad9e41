//! What goes wrong, and the supervisor that mends it.

use terrace_ids::{Helper, WorkerId};
use terrace_scheduler::Event;

use super::World;
use crate::process::{Phase, Process};
use crate::violation::Checked;

/// Fewer than the faults that rightly fail a request.
const MOST_CRASHES: usize = 2;
/// A killed process lingers, while its card is torn down.
const STEPS_TO_DIE: usize = 24;

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// Killed, or stopped for good. What it has sent still arrives.
    Dies,
    /// It works on, but nothing that it sends arrives.
    GoesMute,
    /// It is healthy, and only seemed to hang. It works on until it is reaped.
    Suspected,
    LosesLanded,
    LosesSignals,
    /// `restart-worker`: at a window's edge.
    Restarted,
}

impl World<'_> {
    pub fn inject_fault(&mut self) -> Checked {
        use Fault::*;
        let worker = self.random.pick(&self.workers);
        let fault = self.random.pick(&[
            Dies,
            Dies,
            GoesMute,
            Suspected,
            Suspected,
            LosesLanded,
            LosesSignals,
            Restarted,
        ]);
        if self.processes[worker.index()].phase != Phase::Serving {
            return Ok(());
        }
        self.note(format_args!("{worker}: {fault:?}"));
        self.faults.injected += 1;
        self.board.memory.file_is_forbidden &= !self.plan.resident_ram();
        let process = &mut self.processes[worker.index()];
        match fault {
            Dies => (process.runs, process.is_doomed) = (false, true),
            GoesMute => (process.is_mute, process.is_doomed) = (true, true),
            Suspected => process.is_doomed = true,
            LosesLanded => process.is_doomed |= process.landed.pop().is_some(),
            LosesSignals => process.copier.loses_signals = true,
            Restarted if self.faults.restart.is_some() => {}
            Restarted => {
                self.faults.restart = Some(worker);
                return self.handle(Event::Pause);
            }
        }
        Ok(())
    }

    pub fn needs_supervision(&self, worker: WorkerId) -> bool {
        let process = &self.processes[worker.index()];
        match process.phase {
            Phase::Serving => {
                process.is_doomed || self.faults.restart == Some(worker) && self.scheduler.is_at_edge()
            }
            Phase::Starting | Phase::Lost => true,
            Phase::LeftOut => false,
        }
    }

    pub fn supervise(&mut self, worker: WorkerId) -> Checked {
        match self.processes[worker.index()].phase {
            Phase::Serving => self.lose(worker),
            Phase::Lost if self.random.one_in(STEPS_TO_DIE) => self.reap(worker),
            Phase::Lost => Ok(()),
            Phase::Starting | Phase::LeftOut => self.start(worker),
        }
    }

    fn lose(&mut self, worker: WorkerId) -> Checked {
        self.processes[worker.index()].phase = Phase::Lost;
        self.handle(Event::Lost(worker))?;
        if self.faults.restart.take_if(|restarted| *restarted == worker).is_some() {
            self.handle(Event::Resume)?;
        }
        Ok(())
    }

    fn reap(&mut self, worker: WorkerId) -> Checked {
        let left_out = worker == WorkerId::Peer && self.random.one_in(8);
        let process = &mut self.processes[worker.index()];
        process.copier.cut_off(&mut self.board.memory);
        *process =
            Process::new(worker, if left_out { Phase::LeftOut } else { Phase::Starting }, self.scenario);
        if let Some(helper) = Helper::ALL.into_iter().find(|helper| helper.worker() == worker) {
            self.board.drop_work(helper);
            self.releases.retain(|release| release.helper != helper);
        }
        if worker != WorkerId::Cpu {
            self.board.memory.wipe(worker);
        }
        let by_itself = self.faults.crashes < MOST_CRASHES && self.random.one_in(3);
        self.faults.crashes += usize::from(by_itself);
        self.handle(Event::Reaped { worker, by_itself })
    }

    fn start(&mut self, worker: WorkerId) -> Checked {
        self.processes[worker.index()] = Process::new(worker, Phase::Serving, self.scenario);
        self.handle(Event::Ready { worker })
    }
}
