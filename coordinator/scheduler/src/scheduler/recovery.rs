//! Lost workers: which windows run again, when their shared memory is free, and who is to blame.

use std::collections::BTreeMap;
use std::ops::Range;

use terrace_ids::{Helper, WorkerId};
use terrace_protocol::{Park, Parked};

use super::Scheduler;
use super::workers::{Presence, Worker};
use crate::pipeline::{InFlightWindow, State};
use crate::{Action, RequestId};

impl Scheduler {
    pub(super) fn presence(&self, worker: WorkerId) -> Presence {
        self.workers[worker.index()].presence
    }

    pub(super) fn ready(&mut self, worker: WorkerId) {
        self.workers[worker.index()] = Worker { presence: Presence::Ready, ..Worker::default() };
        self.residency.worker_ready(worker);
    }

    pub(super) fn lost(&mut self, worker: WorkerId) {
        self.residency.worker_lost(worker);
        if self.presence(worker) != Presence::Ready {
            return;
        }
        self.workers[worker.index()].presence = Presence::Lost;
        self.workers[worker.index()].suspects = self.suspects(worker);
        self.pipeline.abort_from(0, &mut self.actions);
        match worker {
            WorkerId::Cpu => {}
            // No window uses the peer's mailboxes until a new one is ready, which is after this one is reaped.
            WorkerId::Peer => self.pipeline.release(Helper::Peer, |_| true),
            WorkerId::Stage(_) => {
                self.requests.ids().into_iter().for_each(|id| self.preempt(id));
                self.requests.pool.clear_cache();
                self.requests.states.snapshots.clear();
                for Park { id, .. } in std::mem::take(&mut self.requests.parking.unsent) {
                    for stage in 0..self.settings.geometry.stages {
                        self.requests.parked(stage, Parked { id, failed: true });
                    }
                }
            }
        }
    }

    pub(super) fn reaped(&mut self, worker: WorkerId, by_itself: bool) {
        self.lost(worker);
        self.residency.worker_reaped(worker);
        let Worker { suspects, .. } = std::mem::take(&mut self.workers[worker.index()]);
        if worker == WorkerId::Cpu {
            self.pipeline.release(Helper::Cpu, |_| true);
        }
        if let WorkerId::Stage(stage) = worker {
            for id in self.requests.parking.owed_by(stage) {
                self.requests.parked(stage, Parked { id, failed: true });
            }
        }
        for index in 0..self.pipeline.windows.len() {
            let in_flight = &self.pipeline.windows[index];
            if WorkerId::Stage(in_flight.stage) == worker && in_flight.state == State::Aborting {
                self.leave_stage(index, true);
            }
        }
        let was_alone = suspects.len() == 1;
        for (id, positions) in suspects.into_iter().filter(|_| by_itself) {
            if let Some(sequence) = self.requests.get_mut(id)
                && let Err(error) = sequence.faults.add(worker, positions, was_alone)
            {
                self.end(id, Err(error));
            }
        }
    }

    /// Notes that an aborted window has left its stage. If the stage cut it short, helpers may still hold it.
    pub(super) fn leave_stage(&mut self, index: usize, was_cut_short: bool) {
        let &InFlightWindow { id: window, stage, uses_peer, .. } = &self.pipeline.windows[index];
        let holds = |&helper: &Helper| match (helper, self.presence(helper.worker())) {
            (Helper::Cpu, presence) => was_cut_short && presence != Presence::Absent,
            (Helper::Peer, presence) => was_cut_short && uses_peer && presence == Presence::Ready,
        };
        let holders: Vec<_> = Helper::ALL.into_iter().filter(holds).collect();
        self.actions.extend(holders.iter().map(|&helper| Action::AwaitRelease { stage, window, helper }));
        self.pipeline.windows[index].state = State::Held(holders);
        self.meter.windows.aborted += 1;
    }

    /// The positions of each request that `worker` may be running. The peer blames nobody: the service can
    /// do without one that keeps failing.
    fn suspects(&self, worker: WorkerId) -> BTreeMap<RequestId, Range<usize>> {
        let is_there = |in_flight: &&InFlightWindow| {
            worker == WorkerId::Cpu || worker == WorkerId::Stage(in_flight.stage)
        };
        let mut suspects = BTreeMap::new();
        for scheduled in
            self.pipeline.windows.iter().filter(is_there).flat_map(InFlightWindow::live_sequences)
        {
            suspects.entry(scheduled.request).or_insert(scheduled.positions()).end =
                scheduled.positions().end;
        }
        if let Some(window) = self.pipeline.picture().filter(|_| worker == WorkerId::Stage(0))
            && let Some(sequence) = self.requests.running.get(&window.request)
        {
            let picture = sequence.pictures.iter().rfind(|picture| picture.hash == window.hash);
            suspects.extend(picture.map(|picture| (window.request, picture.positions())));
        }
        suspects
    }
}
