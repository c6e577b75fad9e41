//! Toy workers around a real scheduler. A seed picks the order in which things happen.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use terrace_board::Geometry;
use terrace_ids::{Helper, PAGE_TOKENS, WindowId, WorkerId};
use terrace_interface::{Output, Picture, Request, Status};
use terrace_protocol::{
    Finished, Landed, Park, Parked, Report, ScheduledSequence, SequenceMasks, Window, sample_window,
    with_rows,
};
use terrace_residency::{Budget, Plan, Policy, Residency, Sizing, StageSizing};
use terrace_sampler::Row;

use super::toy::{self, Cache, NAN_TOKEN, POISON_TOKEN, VOCAB};
use crate::{Action, Event, RequestId, SamplingJob, Scheduler, Settings, WindowRecord};

const EXPERTS: usize = 4;
const BLOB_BYTES: u64 = 1024;
const CPU_EXPERT_NS: u64 = 1000;

pub fn settings(stages: usize) -> Settings {
    let geometry = Geometry {
        stages,
        peers: 1,
        banks: stages,
        exchanges: stages,
        hidden: 32,
        residual_width: 1,
        vocab: VOCAB,
        experts: EXPERTS,
        experts_used: 1,
        window_tokens: 48,
        own_tokens: 16,
        small_tokens: 16,
        cpu_pairs: 256,
        float_inputs: 1,
        output_rows: 12,
    };
    Settings::new(geometry, 512, 16)
}

struct Stage {
    cache: Cache,
    queue: VecDeque<Window>,
    parks: VecDeque<Park>,
    masks: Vec<SequenceMasks>,
    /// Run, and not yet seen by the scheduler.
    reports: VecDeque<(Finished, Vec<f32>)>,
    /// The window before, and its result.
    last: (Window, Finished),
    aborts: [u64; 2],
    /// For each parity, the window that the stage has not reported.
    open: [Option<u64>; 2],
}

impl Stage {
    fn new(settings: &Settings) -> Self {
        let (queue, parks, masks, reports, last) = Default::default();
        Self {
            cache: Cache::new(settings),
            queue,
            parks,
            masks,
            reports,
            last,
            aborts: [0; 2],
            open: [None; 2],
        }
    }
}

#[derive(Clone, Copy)]
enum Step {
    Run(usize),
    Report(usize),
    Park(usize),
    Land,
    Release,
    Sample,
    Decode,
    Restart(WorkerId),
}

/// How long sampling under a grammar takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Masks {
    /// The result is back before the next action.
    Quick,
    /// Other things happen first.
    Slow,
    /// As quick, but no mask reaches its stage in time.
    Late,
    Stuck,
}

pub struct Rig {
    pub scheduler: Scheduler,
    pub outputs: BTreeMap<RequestId, Vec<Output>>,
    /// As the first stage got them.
    pub windows: Vec<Window>,
    pub records: Vec<WindowRecord>,
    /// Who crashes on `POISON_TOKEN`, and how often it has.
    pub poisoned: WorkerId,
    pub crashes: u32,
    /// What a further token adds to a window's millisecond.
    pub token_ns: u64,
    /// How long a stage stands idle before a window that was not queued ahead.
    pub gap_ns: u64,
    /// What each of the draft layer's proposals adds.
    pub draft_layer_ns: u64,
    /// How many of ten proposals are right.
    pub right_in_ten: u64,
    /// One window in this many takes three times as long.
    pub stall_odds: usize,
    /// The rows that stages had masks for.
    pub masked_rows: u32,
    pub cpu_is_awake: bool,
    /// Without it, nothing can be parked.
    pub has_ram: bool,
    pub masks: Masks,
    /// A window ends only when the report on the one before has been handled, as where windows outlast a round trip.
    pub runs_after_reports: bool,
    jobs: VecDeque<SamplingJob>,
    decoding: Option<Picture>,
    pub settings: Settings,
    stages: Vec<Stage>,
    /// Each stage's parking area.
    areas: Vec<Cache>,
    /// Scheduled sequences, by window and number, that read a stale cell on some stage. They end in NaN.
    spoiled: BTreeSet<(u64, usize)>,
    rounds: VecDeque<(WorkerId, u32)>,
    held: VecDeque<(usize, WindowId, Helper)>,
    /// Workers that are lost (with whether by their own fault), or reaped (`None`).
    away: BTreeMap<WorkerId, Option<bool>>,
    random: u64,
    now_ns: u64,
}

impl Rig {
    pub fn new(settings: Settings, seed: u64) -> Self {
        Self::with_policy(settings, Policy::default(), seed)
    }

    pub fn with_policy(settings: Settings, policy: Policy, seed: u64) -> Self {
        let stages = settings.geometry.stages;
        let plan = Plan::new(&Sizing {
            blob_bytes: vec![BLOB_BYTES; stages],
            experts_per_bank: EXPERTS,
            stages: (0..stages)
                .map(|at| StageSizing { banks: at..at + 1, budget: Budget::Slots(1) })
                .collect(),
            peer: Some(Budget::Slots(1)),
            ram_bytes: u64::MAX,
            resident_ram: false,
        });
        let area = Settings {
            kv_pages: settings.parked_pages,
            state_slots: settings.parked_states,
            ..settings.clone()
        };
        let mut rig = Self {
            scheduler: Scheduler::new(settings.clone(), Residency::new(&plan, policy, None)),
            outputs: BTreeMap::new(),
            windows: Vec::new(),
            records: Vec::new(),
            poisoned: WorkerId::Stage(0),
            crashes: 0,
            token_ns: 100_000,
            gap_ns: 0,
            draft_layer_ns: 0,
            right_in_ten: 7,
            stall_odds: 0,
            masked_rows: 0,
            cpu_is_awake: false,
            stages: (0..stages).map(|_| Stage::new(&settings)).collect(),
            has_ram: true,
            masks: Masks::Quick,
            runs_after_reports: false,
            jobs: VecDeque::new(),
            decoding: None,
            areas: (0..stages).map(|_| Cache::new(&area)).collect(),
            spoiled: BTreeSet::new(),
            rounds: VecDeque::new(),
            held: VecDeque::new(),
            away: (0..stages + 2).map(|index| (WorkerId::from_index(index), None)).collect(),
            random: seed,
            now_ns: 0,
            settings,
        };
        rig.run();
        rig
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.random = toy::mix(self.random, self.now_ns);
        self.random as usize % limit
    }

    pub fn submit(&mut self, request: Request) -> RequestId {
        let id = self.scheduler.submit(request).unwrap();
        self.outputs.insert(id, Vec::new());
        self.act();
        id
    }

    pub fn handle(&mut self, event: Event<'_>) {
        self.scheduler.handle(self.now_ns, event);
        self.act();
    }

    pub fn kill(&mut self, worker: WorkerId, by_itself: bool) {
        if self.away.contains_key(&worker) {
            return;
        }
        self.away.insert(worker, Some(by_itself));
        self.rounds.retain(|&(owner, _)| owner != worker);
        if worker == WorkerId::Peer {
            self.held.retain(|&(.., helper)| helper != Helper::Peer);
        }
        self.handle(Event::Lost(worker));
    }

    pub fn status(&self) -> Status {
        let mut status = Status::default();
        self.scheduler.fill_status(&mut status);
        status
    }

    pub fn run(&mut self) {
        while self.step() {}
    }

    pub fn run_until(&mut self, is_reached: impl Fn(&Self) -> bool) {
        while !is_reached(self) {
            assert!(self.step(), "nothing is left to happen");
        }
    }

    /// Lets one thing happen. False if nothing can.
    pub fn step(&mut self) -> bool {
        let mut steps: Vec<_> = self.away.keys().map(|&worker| Step::Restart(worker)).collect();
        for (index, stage) in self.stages.iter().enumerate() {
            let is_there = !self.away.contains_key(&WorkerId::Stage(index));
            let may_run = is_there && (!self.runs_after_reports || stage.reports.is_empty());
            steps.extend((may_run && !stage.queue.is_empty()).then_some(Step::Run(index)));
            steps.extend((is_there && !stage.parks.is_empty()).then_some(Step::Park(index)));
            steps.extend(stage.reports.front().map(|_| Step::Report(index)));
        }
        steps.extend(self.rounds.front().map(|_| Step::Land));
        let can_answer =
            |(.., helper): &&(usize, WindowId, Helper)| !self.away.contains_key(&helper.worker());
        steps.extend(self.held.front().filter(can_answer).map(|_| Step::Release));
        steps.extend(self.jobs.front().filter(|_| self.masks != Masks::Stuck).map(|_| Step::Sample));
        steps.extend(self.decoding.as_ref().map(|_| Step::Decode));
        if steps.is_empty() {
            return false;
        }
        self.now_ns += 1;
        match steps[self.below(steps.len())] {
            Step::Run(stage) => self.run_window(stage),
            Step::Report(stage) => {
                let (finished, logits) = self.stages[stage].reports.pop_front().unwrap();
                self.stages[stage].open[finished.window as usize % 2] = None;
                self.handle(Event::Finished { stage, finished, logits: &logits });
            }
            Step::Park(stage) => {
                let park = self.stages[stage].parks.pop_front().unwrap();
                let failed = !park.restores && !self.has_ram;
                if !failed {
                    self.stages[stage].cache.park(&mut self.areas[stage], &park);
                }
                self.handle(Event::Parked { stage, parked: Parked { id: park.id, failed } });
            }
            Step::Land => {
                let (worker, round) = self.rounds.pop_front().unwrap();
                self.handle(Event::Landed { worker, landed: Landed { round } });
            }
            Step::Release => {
                let (stage, window, helper) = self.held.pop_front().unwrap();
                self.handle(Event::Released { stage, window, helper });
            }
            Step::Sample => {
                let sampled = self.jobs.pop_front().unwrap().run();
                self.handle(Event::Sampled(sampled));
            }
            Step::Decode => {
                let pixels = self.decoding.take().unwrap().source.pixels();
                self.handle(Event::Decoded(pixels));
            }
            Step::Restart(worker) => self.restart(worker),
        }
        true
    }

    fn restart(&mut self, worker: WorkerId) {
        let Some(by_itself) = self.away.remove(&worker).unwrap() else {
            return self.handle(Event::Ready { worker });
        };
        self.away.insert(worker, None);
        self.held.retain(|(.., helper)| helper.worker() != worker);
        if let WorkerId::Stage(stage) = worker {
            self.stages[stage] = Stage::new(&self.settings);
        }
        self.handle(Event::Reaped { worker, by_itself });
    }

    fn act(&mut self) {
        while let Some(action) = self.scheduler.poll_action() {
            match action {
                Action::Window { stage, window } => {
                    self.check(stage, &window);
                    self.windows.extend((stage == 0).then(|| window.clone()));
                    self.stages[stage].open[window.id as usize % 2] = Some(window.id);
                    self.stages[stage].queue.push_back(window);
                }
                Action::Park { stage, park } => self.stages[stage].parks.push_back(park),
                Action::Round { worker, round } => self.rounds.push_back((worker, round.id)),
                Action::Abort { stage, window } => {
                    self.stages[stage].aborts[window.0 as usize % 2] = window.0
                }
                Action::AwaitRelease { stage, window, helper } => {
                    self.held.push_back((stage, window, helper))
                }
                Action::Output { request, output } => self.outputs.get_mut(&request).unwrap().push(output),
                Action::Sample(job) if matches!(self.masks, Masks::Quick | Masks::Late) => {
                    self.scheduler.handle(self.now_ns, Event::Sampled(job.run()));
                }
                Action::Sample(job) => self.jobs.push_back(job),
                Action::Masks { stage, masks } => {
                    self.stages[stage].masks.extend((self.masks != Masks::Late).then_some(masks))
                }
                Action::Decode(picture) => assert!(self.decoding.replace(picture).is_none()),
                Action::Record(record) => self.records.push(record),
            }
        }
    }

    /// The rules of `worker.proto`.
    fn check(&self, stage: usize, window: &Window) {
        let geometry = &self.settings.geometry;
        assert!(
            window.sequences.iter().map(|scheduled| scheduled.tokens.len()).sum::<usize>()
                <= geometry.window_tokens
        );
        assert!(
            window.sequences.iter().map(|scheduled| scheduled.outputs as usize).sum::<usize>()
                <= geometry.output_rows
        );
        for scheduled in &window.sequences {
            let further = scheduled.drafting.as_ref().map_or(0, |drafting| drafting.depth as usize - 1);
            let end = scheduled.position as usize + scheduled.tokens.len() + further;
            assert!(end <= self.settings.context_tokens.min(scheduled.pages.len() * PAGE_TOKENS));
            assert!(scheduled.follows.is_none() || geometry.stages == 1);
            assert_eq!(scheduled.next_token.is_some(), scheduled.outputs == 0);
        }
        let is_open = |other: &Window| self.stages.iter().any(|stage| stage.open.contains(&Some(other.id)));
        let shares_a_workspace =
            |other: &Window| is_open(other) && (other.picture.is_some() || window.picture.is_some());
        assert!(!self.windows.iter().rev().take(3).any(shares_a_workspace), "a picture is not alone");
        assert!(stage > 0 || self.windows.last().is_none_or(|last| last.id < window.id));
        assert!(self.stages.iter().all(|stage| stage.open[window.id as usize % 2].is_none()));
        assert!(self.held.iter().all(|(_, held, _)| held.0 % 2 != window.id % 2), "a helper has the mailbox");
        assert!(self.away.keys().all(|&worker| worker == WorkerId::Peer && !window.use_peer) || stage > 0);
    }

    fn run_window(&mut self, index: usize) {
        let finishes_anyway = self.below(4) == 0;
        let slowdown = if self.stall_odds > 0 && self.below(self.stall_odds) == 0 { 3 } else { 1 };
        let stage = &mut self.stages[index];
        let mut window = stage.queue.pop_front().unwrap();
        let is_given_up = stage.aborts[window.id as usize % 2] >= window.id;
        let mut aborted = is_given_up && !finishes_anyway;
        if let Some(picture) = &window.picture {
            let embeddings = picture.pixels.clone();
            let finished = Finished { window: window.id, aborted, embeddings, ..Finished::default() };
            return stage.reports.push_back((finished, Vec::new()));
        }
        window.sequences.iter_mut().for_each(toy::show_pictures);
        let is_queued_ahead = window.sequences[0].follows.is_some();
        for scheduled in &mut window.sequences {
            aborted |= scheduled
                .follow(&stage.last.0.sequences, &stage.last.1, self.settings.history_tokens)
                .is_none();
        }
        let tokens: Vec<u32> =
            window.sequences.iter().flat_map(|scheduled| scheduled.tokens.clone()).collect();
        if tokens.contains(&POISON_TOKEN) && !is_given_up {
            stage.queue.push_front(window);
            self.crashes += 1;
            return self.kill(self.poisoned, true);
        }
        let (mut chosen, mut logits, mut contexts) = (Vec::new(), Vec::new(), Vec::new());
        for (number, scheduled) in window.sequences.iter().enumerate() {
            let is_sound = !aborted && !self.spoiled.contains(&(window.id, number));
            let sequence = stage.cache.run(scheduled).filter(|_| is_sound);
            if sequence.is_none() {
                stage.cache.spoil(scheduled);
                self.spoiled.insert((window.id, number));
            }
            for back in (0..scheduled.outputs as usize).rev().filter(|_| !aborted) {
                let seen = sequence.as_ref().map_or(&[NAN_TOKEN][..], |all| &all[..all.len() - back]);
                let row = toy::logits(seen);
                contexts.push(seen.to_vec());
                chosen.push(toy::argmax(&row));
                logits.extend(if scheduled.logits { row } else { vec![f32::NAN; VOCAB] });
            }
        }
        let mut sampled = Finished { tokens: chosen, ..Finished::default() };
        if !aborted {
            sample_window(&window, &mut stage.masks, &mut sampled, |row| {
                Row::new(&logits[row * VOCAB..][..VOCAB])
            });
        }
        let Finished { tokens: chosen, masked_rows, .. } = sampled;
        self.masked_rows += masked_rows.iter().sum::<u32>();
        let propose = |(scheduled, rows): (&ScheduledSequence, Range<usize>)| {
            let (answered, _) = scheduled.accepted(chosen.get(rows.clone())?)?;
            let row = rows.start + answered.len() - 1;
            Some(toy::proposals(&contexts[row], chosen[row], scheduled.drafting.as_ref()?, self.right_in_ten))
        };
        let proposals =
            Vec::from_iter(with_rows(&window.sequences).map(|each| propose(each).unwrap_or_default()));
        let proposing_passes = proposals.iter().map(|made| made.list.len() as u32).fold(0, u32::max);
        let draft_layer_ns = slowdown * self.draft_layer_ns * u64::from(proposing_passes);
        self.now_ns += if is_queued_ahead { 0 } else { self.gap_ns };
        let started_ns = self.now_ns;
        self.now_ns += draft_layer_ns + slowdown * (1_000_000 + self.token_ns * (tokens.len() as u64 - 1));
        let report = Report {
            hits: tokens.len() as u32,
            cpu_experts: 2,
            cpu_busy_ns: 2 * CPU_EXPERT_NS,
            draft_ns: draft_layer_ns,
            proposing_ns: draft_layer_ns,
            proposing_passes,
            cpu_was_awake: self.cpu_is_awake,
            started_ns,
            finished_ns: self.now_ns,
            ..Report::default()
        };
        let used_experts = vec![(index * EXPERTS + window.id as usize / 8 % EXPERTS) as u32];
        let finished = Finished {
            window: window.id,
            aborted,
            tokens: chosen,
            used_experts,
            use_counts: vec![1],
            report: Some(report),
            proposals,
            masked_rows,
            ..Finished::default()
        };
        stage.last = (window, finished.clone());
        stage.reports.push_back((finished, logits));
    }
}
