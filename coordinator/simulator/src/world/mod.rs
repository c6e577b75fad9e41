//! The loop. At each step, one of the actors that can move does.

mod faults;

use std::fmt;

use terrace_ids::{ExpertId, Helper, Place, WindowId, WorkerId};
use terrace_interface::Status;
use terrace_protocol::Landed;
use terrace_residency::{Plan, Residency};
use terrace_scheduler::{Action, Event, PoolLayout, SamplingJob, Scheduler};

use crate::board::{Board, parity};
use crate::clients::Clients;
use crate::memory::Memory;
use crate::paces::Paces;
use crate::pool;
use crate::process::{Phase, Process};
use crate::random::Random;
use crate::scenario::Scenario;
use crate::toy::{KvCache, LAYERS};
use crate::violation::{Checked, Violation, round_rule, window_rule};

/// Each mishap, a fault or a cancellation, happens once in about this many steps.
const STEPS_A_MISHAP: [usize; 3] = [20, 100, 300];
/// One in this many steps of a save finds no RAM.
const STEPS_A_SHORTAGE: usize = 30;
const MOST_STEPS: usize = 200_000;

#[derive(Clone, Copy, Debug)]
enum Actor {
    Stage(usize),
    Helper(Helper),
    Copier(WorkerId),
    Parker(usize),
    ParkedMessage(usize),
    FinishedMessage(usize),
    LandedMessage(WorkerId),
    Supervisor(WorkerId),
    ReleasePoller,
    /// The threads that sample under grammars.
    Sampler,
    Client,
}

#[derive(Clone, Copy)]
pub struct Release {
    stage: usize,
    window: WindowId,
    pub helper: Helper,
}

#[derive(Default)]
pub struct Faults {
    pub injected: usize,
    crashes: usize,
    /// Windows are paused, so that this worker can be restarted.
    pub restart: Option<WorkerId>,
}

pub struct World<'a> {
    pub scenario: &'a Scenario,
    pub random: Random,
    pub scheduler: Scheduler,
    pub board: Board,
    pub workers: Vec<WorkerId>,
    /// By `WorkerId::index`.
    pub processes: Vec<Process>,
    pub releases: Vec<Release>,
    pub faults: Faults,
    pub clients: Clients,
    /// Print every event and action.
    pub is_verbose: bool,
    pub plan: Plan,
    /// How many pages, and how many states, were asked back from parking.
    pub restored: [u64; 2],
    /// Windows that started while a grammar was at work.
    pub windows_beside_masks: u64,
    /// Output rows whose masks reached their stage in time.
    pub masked_rows: u64,
    /// Windows that a stage got while some of its slots were lent.
    pub windows_on_loan: u64,
    jobs: Vec<SamplingJob>,
    /// The parking memory, by layer.
    parked: Vec<KvCache>,
    now_ns: u64,
}

impl<'a> World<'a> {
    /// The seed decides the order of steps, and the faults.
    pub fn new(scenario: &'a Scenario, seed: u64) -> Self {
        let (sizing, (plan, settings)) = (&scenario.sizing, pool::lay_out(scenario));
        let mut residency = Residency::new(&plan, scenario.policy, None);
        scenario.removed_fence.into_iter().for_each(|guard| residency.remove_fence(guard));
        let all = (0..WorkerId::Stage(sizing.stages.len()).index()).map(WorkerId::from_index);
        Self {
            scenario,
            random: Random::new(seed),
            board: Board::new(sizing.stages.len(), Memory::new(sizing, &plan, settings.pools.clone())),
            scheduler: Scheduler::new(settings, residency),
            workers: all
                .clone()
                .filter(|&worker| worker != WorkerId::Peer || sizing.peer.is_some())
                .collect(),
            processes: all.map(|worker| Process::new(worker, Phase::Serving, scenario)).collect(),
            releases: Vec::new(),
            faults: Faults::default(),
            clients: Clients::new(scenario),
            is_verbose: false,
            plan,
            restored: [0; 2],
            windows_beside_masks: 0,
            masked_rows: 0,
            windows_on_loan: 0,
            jobs: Vec::new(),
            parked: (0..LAYERS)
                .map(|_| KvCache::new(scenario.settings.parked_pages, scenario.settings.parked_states))
                .collect(),
            now_ns: 1,
        }
    }

    /// Runs until nothing can move, and then checks that nothing is left to do.
    pub fn run(&mut self) -> Checked {
        for &worker in &self.workers {
            self.scheduler.handle(self.now_ns, Event::Ready { worker });
        }
        self.carry_out_actions()?;
        let actors = self.actors();
        let mut paces = Paces::new(actors.len(), &mut self.random);
        let mishap_odds = self.random.pick(&STEPS_A_MISHAP);
        for _ in 0..MOST_STEPS {
            if self.faults.injected < self.scenario.faults && self.random.one_in(mishap_odds) {
                self.inject_fault()?;
            }
            if self.clients.may_cancel() && self.random.one_in(mishap_odds) {
                let request = self.clients.cancel(&mut self.random);
                self.handle(Event::Cancel(request))?;
            }
            let Some(chosen) = paces.choose(|index| self.can_step(actors[index])) else {
                return self.check_rest();
            };
            self.now_ns += self.random.below(50_000) as u64;
            self.step(actors[chosen])?;
        }
        Err(Violation::NoProgress(format!("work went on for {MOST_STEPS} steps")))
    }

    pub fn status(&self) -> Status {
        let mut status = Status::default();
        self.scheduler.fill_status(&mut status);
        status
    }

    pub fn note(&self, what: fmt::Arguments<'_>) {
        if self.is_verbose {
            println!("{:>9} us  {what}", self.now_ns / 1000);
        }
    }

    pub fn handle(&mut self, event: Event<'_>) -> Checked {
        self.note(format_args!("in   {event:?}"));
        self.scheduler.handle(self.now_ns, event);
        self.carry_out_actions()
    }

    fn actors(&self) -> Vec<Actor> {
        let geometry = self.scenario.settings.geometry;
        let mut actors = vec![Actor::ReleasePoller, Actor::Sampler, Actor::Client];
        actors.extend(geometry.helpers().iter().copied().map(Actor::Helper));
        actors.extend((0..geometry.stages).flat_map(|stage| {
            [Actor::Stage, Actor::FinishedMessage, Actor::Parker, Actor::ParkedMessage]
                .map(|actor| actor(stage))
        }));
        for &worker in &self.workers {
            actors.extend([Actor::Copier(worker), Actor::LandedMessage(worker), Actor::Supervisor(worker)]);
        }
        actors
    }

    fn can_step(&self, actor: Actor) -> bool {
        let of = |worker: WorkerId| &self.processes[worker.index()];
        match actor {
            Actor::Stage(index) => {
                let process = of(WorkerId::Stage(index));
                process.runs && process.stage.as_ref().is_some_and(|stage| stage.can_step(&self.board))
            }
            Actor::Helper(helper) => of(helper.worker()).runs && self.board.has_order(helper),
            Actor::Copier(worker) => of(worker).runs && of(worker).copier.has_work(),
            Actor::FinishedMessage(index) => {
                let process = of(WorkerId::Stage(index));
                !process.is_mute && !process.finished.is_empty()
            }
            Actor::Parker(index) => {
                let process = of(WorkerId::Stage(index));
                process.runs && !process.parker.queue.is_empty()
            }
            Actor::ParkedMessage(index) => {
                let process = of(WorkerId::Stage(index));
                !process.is_mute && !process.parker.parked.is_empty()
            }
            Actor::LandedMessage(worker) => !of(worker).is_mute && !of(worker).landed.is_empty(),
            Actor::Supervisor(worker) => self.needs_supervision(worker),
            Actor::ReleasePoller => self.released().is_some(),
            Actor::Sampler => !self.jobs.is_empty(),
            Actor::Client => self.clients.can_submit() && self.scheduler.residency().is_loaded(),
        }
    }

    fn step(&mut self, actor: Actor) -> Checked {
        match actor {
            Actor::Stage(index) => self.step_stage(index),
            Actor::Helper(helper) => self.board.help(helper),
            Actor::Copier(worker) => {
                let process = &mut self.processes[worker.index()];
                let experts_per_bank = self.scenario.sizing.experts_per_bank;
                process.landed.extend(process.copier.step(worker, experts_per_bank, &mut self.board)?);
                Ok(())
            }
            Actor::FinishedMessage(stage) => {
                let process = &mut self.processes[WorkerId::Stage(stage).index()];
                let finished = process.finished.pop_front().expect("a message is waiting");
                self.masked_rows += u64::from(finished.masked_rows.iter().sum::<u32>());
                let logits = self.board.logits[parity(finished.window)].clone();
                self.handle(Event::Finished { stage, finished, logits: &logits })
            }
            Actor::Parker(index) => {
                let Process { stage, parker, .. } = &mut self.processes[WorkerId::Stage(index).index()];
                let device = stage.as_mut().expect("the process is a stage").borrower(&mut self.board);
                let ram = &mut self.parked[self.scenario.sizing.stages[index].banks.clone()];
                parker.step(device, ram, !self.random.one_in(STEPS_A_SHORTAGE))
            }
            Actor::ParkedMessage(stage) => {
                let parked = self.processes[WorkerId::Stage(stage).index()].parker.parked.pop_front();
                self.handle(Event::Parked { stage, parked: parked.expect("a message is waiting") })
            }
            Actor::LandedMessage(worker) => {
                let waiting = &mut self.processes[worker.index()].landed;
                let round = waiting.swap_remove(self.random.below(waiting.len()));
                self.handle(Event::Landed { worker, landed: Landed { round } })
            }
            Actor::Supervisor(worker) => self.supervise(worker),
            Actor::ReleasePoller => {
                let Release { stage, window, helper } =
                    self.releases.remove(self.released().expect("one is released"));
                self.handle(Event::Released { stage, window, helper })
            }
            Actor::Sampler if !self.random.one_in(self.scenario.job_steps) => Ok(()),
            Actor::Sampler => {
                let job = self.jobs.swap_remove(self.random.below(self.jobs.len()));
                self.handle(Event::Sampled(job.run()))
            }
            Actor::Client => {
                let may_lack_ram =
                    self.scenario.spare_grains.is_some() && self.scenario.sizing.ram_bytes < u64::MAX;
                let all_fit = self.faults.injected == 0 && self.plan.in_file().places == 0 && !may_lack_ram;
                self.board.memory.file_is_forbidden = all_fit || !self.plan.resident_ram();
                self.clients.submit(&mut self.scheduler);
                self.carry_out_actions()
            }
        }
    }

    fn step_stage(&mut self, index: usize) -> Checked {
        let process = &mut self.processes[WorkerId::Stage(index).index()];
        let stage = process.stage.as_mut().expect("the process is a stage");
        process.finished.extend(stage.step(&mut self.board)?);
        // On a card, a kernel that waits for a copy which is not yet queued can keep it from starting.
        let stage = self.processes[WorkerId::Stage(index).index()].stage.iter();
        stage.flat_map(|stage| stage.awaited(&self.board)).try_for_each(|(tier, round)| {
            let was_sent = self.processes[tier.index()].copier.last_round() >= round;
            round_rule(was_sent, tier, "a window waits for it before it is sent")
        })
    }

    fn released(&self) -> Option<usize> {
        self.releases.iter().position(|at| self.board.is_released(at.stage, at.window.0, at.helper))
    }

    fn carry_out_actions(&mut self) -> Checked {
        while let Some(action) = self.scheduler.poll_action() {
            self.note(format_args!("out  {action:?}"));
            match action {
                Action::Window { stage, window } => {
                    self.windows_beside_masks += u64::from(stage == 0 && !self.jobs.is_empty());
                    self.windows_on_loan += u64::from(self.lent_slots(WorkerId::Stage(stage)) > 0);
                    let process = &mut self.processes[WorkerId::Stage(stage).index()];
                    let serving = process.stage.as_mut().filter(|_| process.phase == Phase::Serving);
                    window_rule(serving.is_some(), window.id, "its stage is away")?;
                    serving.map_or(Ok(()), |stage| stage.accept(window, &mut self.board))?;
                }
                Action::Round { worker, round } => {
                    let process = &mut self.processes[worker.index()];
                    round_rule(process.phase == Phase::Serving, worker, "it is away")?;
                    process.copier.accept(worker, round, &self.board.memory)?;
                }
                Action::Decode(_) => unreachable!("no scenario has pictures"),
                Action::Park { stage, park } => {
                    let process = &mut self.processes[WorkerId::Stage(stage).index()];
                    round_rule(
                        process.phase == Phase::Serving,
                        WorkerId::Stage(stage),
                        "it parks while away",
                    )?;
                    if park.restores && stage == 0 {
                        self.restored[0] += park.pages.len() as u64;
                        self.restored[1] += park.states.len() as u64;
                    }
                    process.parker.queue.push_back(park);
                }
                Action::Abort { stage, window: WindowId(window) } => {
                    let shared = self.board.mailboxes_mut(stage, window);
                    window_rule(shared.newest_window == window, window, "only the newest may be aborted")?;
                    shared.aborted_window = window;
                }
                Action::AwaitRelease { stage, window, helper } => {
                    self.releases.push(Release { stage, window, helper })
                }
                Action::Output { request, output } => self.clients.receive(request, output),
                Action::Sample(job) => self.jobs.push(job),
                Action::Masks { stage, masks } => {
                    let process = &mut self.processes[WorkerId::Stage(stage).index()];
                    window_rule(process.phase == Phase::Serving, masks.window, "its masks' stage is away")?;
                    process.stage.as_mut().expect("the process is a stage").masks.push(masks);
                }
                Action::Record(_) => {}
            }
        }
        Ok(())
    }

    fn lent_slots(&self, worker: WorkerId) -> u64 {
        self.plan.size(worker).places - self.scheduler.residency().occupancy(worker).places
    }

    /// The most slots that can be lent while nothing runs.
    fn slots_under_the_prefix_cache(&self, worker: WorkerId) -> u64 {
        let WorkerId::Stage(stage) = worker else { return 0 };
        let PoolLayout { caches, caches_end, .. } = self.board.memory.pools[stage];
        let lent =
            [caches.pages_at(caches_end, 0..caches.pages), caches.states_at(caches_end, 0..caches.states)];
        let is_empty = self.status().kv.cached_tokens == 0 && caches.states == 0;
        if is_empty { 0 } else { self.plan.size(worker).places - self.plan.slots_beside(stage, &lent) }
    }

    fn check_rest(&mut self) -> Checked {
        let demand = |holds, what: &str| if holds { Ok(()) } else { Err(Violation::NoProgress(what.into())) };
        demand(self.clients.are_served(), "a request never ended")?;
        demand(self.scheduler.is_idle() && self.scheduler.is_at_edge(), "the scheduler is not idle")?;
        let residency = self.scheduler.residency();
        let mut in_file = 0;
        for expert in 0..self.plan.experts() as u32 {
            in_file += u64::from(residency.place(ExpertId(expert)) == Place::File);
            self.board.memory.read(expert, residency.place(ExpertId(expert)))?;
        }
        let mut may_be_in_file = self.plan.in_file().places;
        for &worker in &self.workers {
            demand(residency.oldest_round(worker).is_none(), "a round never landed")?;
            let (occupancy, lent) = (residency.occupancy(worker), self.lent_slots(worker));
            demand(lent <= self.slots_under_the_prefix_cache(worker), "a loan was never returned")?;
            may_be_in_file += if self.scenario.sizing.ram_bytes < u64::MAX { lent } else { 0 };
            match self.processes[worker.index()].phase {
                Phase::LeftOut => may_be_in_file += occupancy.places,
                _ => demand(
                    worker == WorkerId::Cpu || occupancy.resident == occupancy.places,
                    "a card has empty slots",
                )?,
            }
        }
        demand(in_file <= may_be_in_file, "experts that have room stayed in the file")
    }
}
