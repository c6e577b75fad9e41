//! What a seed picks: a deployment, its requests, and how much goes wrong.

use terrace_board::Geometry;
use terrace_ids::PAGE_TOKENS;
use terrace_interface::{Constraint, Error, Request, Sampling, TokenSet};
use terrace_residency::{Budget, Guard, Mode, Policy, Sizing, StageSizing};
use terrace_scheduler::Settings;

use crate::memory::UNIT_BYTES;
use crate::random::Random;
use crate::toy::{LAYERS, VOCAB, greedy_answer};

/// All seeds pick from this many requests, so that each is run undisturbed only once. Each has a second turn, whose
/// number is higher by as much.
pub const REQUESTS: usize = 96;
const CONTEXT_PAGES: usize = 3;
/// Every miss evicts, so that eviction never stops.
const ANY_GAIN: f32 = f32::NEG_INFINITY;

#[derive(Clone, Debug)]
pub struct Scenario {
    pub sizing: Sizing,
    pub policy: Policy,
    pub settings: Settings,
    /// If the slots are lent: how much larger each pool is than it must be.
    pub spare_grains: Option<u64>,
    /// Numbers for `request`.
    pub requests: Vec<usize>,
    /// A grammar's job takes about this many of its thread's steps.
    pub job_steps: usize,
    pub cancellations: usize,
    pub faults: usize,
    pub removed_fence: Option<Guard>,
}

impl Scenario {
    pub fn from_seed(seed: u64) -> Self {
        let random = &mut Random::new(!seed);
        match random.below(11) {
            0 | 1 => Self::resident_swaps(random),
            2 => Self::parking(random),
            3 => Self::crowded(random),
            4 => Self::sliding(random),
            5 => Self::slow_grammars(random),
            6 => Self::conversations(random),
            _ => Self::any(random_sizing(random), random),
        }
    }

    /// Long prompts of a recurrent model under many faults, so that states are restored often.
    fn parking(random: &mut Random) -> Self {
        let any = Self::any(random_sizing(random), random);
        let numbers = std::iter::repeat_with(|| random.below(REQUESTS));
        Self {
            requests: numbers.filter(|&number| request(number).prompt.len() > PAGE_TOKENS).take(4).collect(),
            settings: Settings { state_slots: 2 * any.settings.parallel, parked_pages: 4, ..any.settings },
            faults: 8,
            ..any
        }
    }

    /// Sliding pages in as few state slots as may be, with the long prompts and the faults of `parking`.
    fn sliding(random: &mut Random) -> Self {
        let parking = Self::parking(random);
        let Settings { parallel, geometry, .. } = parking.settings;
        let state_slots = Settings::sliding_slots_for(parallel, 1, geometry.window_tokens);
        Self { settings: Settings { state_slots, sliding_pages: 1, ..parking.settings }, ..parking }
    }

    /// Second turns, which go on from the tails of the first if those have ended.
    fn conversations(random: &mut Random) -> Self {
        let any =
            if random.one_in(3) { Self::sliding(random) } else { Self::any(random_sizing(random), random) };
        let numbers = std::iter::repeat_with(|| random.below(REQUESTS));
        let is_foreseen =
            |request: Request| request.prompt.len() > PAGE_TOKENS / 2 && is_plainly_greedy(&request);
        let firsts = numbers.filter(|&number| is_foreseen(request(number))).take(2);
        Self {
            requests: firsts.flat_map(|number| [number, number + REQUESTS]).collect(),
            settings: Settings { parallel: 1, ..any.settings },
            faults: any.faults / 4,
            ..any
        }
    }

    /// More requests than the pages hold, so that small ones pass large ones, and are preempted for them.
    fn crowded(random: &mut Random) -> Self {
        let any = Self::any(random_sizing(random), random);
        let state_slots = random.pick(&[0, Settings::state_slots_for(3)]);
        Self {
            requests: (0..6).map(|_| random.below(REQUESTS)).collect(),
            settings: Settings { kv_pages: CONTEXT_PAGES, parallel: 3, state_slots, ..any.settings },
            ..any
        }
    }

    /// Grammars whose masks are often late, on one stage, where windows go on from its picks.
    fn slow_grammars(random: &mut Random) -> Self {
        let stages = vec![StageSizing { banks: 0..LAYERS, budget: Budget::Share(0.5) }];
        let any = Self::any(Sizing { stages, ..random_sizing(random) }, random);
        let numbers = std::iter::repeat_with(|| random.below(REQUESTS));
        let requests = numbers.filter(|&number| request(number).constraint.is_some()).take(3).collect();
        Self { requests, job_steps: random.pick(&[10, 40]), ..any }
    }

    /// Only with two windows in flight on different stages can a verdict start a swap with resident RAM while a window
    /// still reads RAM, so that the second fence matters. Few scenarios would get there by chance.
    fn resident_swaps(random: &mut Random) -> Self {
        let stage = |layers| StageSizing { banks: layers, budget: Budget::Share(0.5) };
        let stages = vec![stage(0..LAYERS - 1), stage(LAYERS - 1..LAYERS)];
        let sizing = Sizing { stages, ram_bytes: u64::MAX, resident_ram: true, ..random_sizing(random) };
        let any = Self::any(sizing, random);
        Self {
            policy: Policy { swaps: 8, min_gain: ANY_GAIN, ..Policy::default() },
            settings: Settings {
                parallel: 4,
                state_slots: random.pick(&[0, Settings::state_slots_for(4)]),
                pipeline_windows: 2,
                pipeline_theta: 0.0,
                ..any.settings
            },
            requests: (0..4).map(|_| random.below(REQUESTS)).collect(),
            ..any
        }
    }

    fn any(sizing: Sizing, random: &mut Random) -> Self {
        let policy = Policy {
            mode: random.pick(&[Mode::Overlap, Mode::Overlap, Mode::Overlap, Mode::Blocking, Mode::Off]),
            every: random.pick(&[1, 1, 2, 3]),
            swaps: random.pick(&[1, 2, 8]),
            min_gain: random.pick(&[ANY_GAIN, ANY_GAIN, 0.0, 1.0]),
            wait: random.one_in(5),
            ..Policy::default()
        };
        Self {
            settings: random_settings(&sizing, random),
            sizing,
            policy,
            spare_grains: random.pick(&[None, None, Some(0), Some(3), Some(12)]),
            requests: (0..random.within(1..=4)).map(|_| random.below(REQUESTS)).collect(),
            job_steps: 1,
            cancellations: random.pick(&[0, 0, 1, 2]),
            faults: random.pick(&[0, 1, 2, 4, 8]),
            removed_fence: None,
        }
    }

    /// One request, a token at a time, on one stage that has every expert.
    pub fn plain(request: usize) -> Self {
        let sizing = Sizing {
            blob_bytes: vec![UNIT_BYTES; LAYERS],
            experts_per_bank: 1,
            stages: vec![StageSizing { banks: 0..LAYERS, budget: Budget::Share(1.0) }],
            peer: None,
            ram_bytes: u64::MAX,
            resident_ram: false,
        };
        Self {
            settings: Settings { spec_tokens: 1, ..settings(&sizing, 64, CONTEXT_PAGES) },
            sizing,
            policy: Policy::default(),
            spare_grains: None,
            requests: vec![request],
            job_steps: 1,
            cancellations: 0,
            faults: 0,
            removed_fence: None,
        }
    }
}

/// Prompts end near a page's edge, and often share their first pages, which the prefix cache reuses.
pub fn request(number: usize) -> Request {
    if let Some(first) = number.checked_sub(REQUESTS).map(request) {
        let answer = greedy_answer(&first.prompt, first.max_tokens);
        return Request { prompt: [&first.prompt, &answer, &[3, 1, 4][..]].concat(), ..first };
    }
    let random = &mut Random::new(number as u64);
    let prompt_tokens = match random.below(4) {
        0 | 1 => random.within(1..=20),
        pages => (pages - 1) * PAGE_TOKENS + random.below(24) - 16,
    };
    let first = random.below(2);
    let mut prompt: Vec<_> = (first..first + prompt_tokens).map(|token| (token % VOCAB) as u32).collect();
    prompt[prompt_tokens - 1] = random.below(VOCAB) as u32;
    Request {
        prompt,
        pictures: Vec::new(),
        max_tokens: random.within(1..=48),
        sampling: Sampling {
            temperature: random.pick(&[0.0, 0.0, 0.8]),
            presence_penalty: if number.is_multiple_of(5) { 0.1 } else { 0.0 },
            repetition_penalty: if number % 10 == 5 { 1.2 } else { 1.0 },
            seed: number as u64,
            ..Sampling::default()
        },
        stop_tokens: if random.one_in(6) { vec![0] } else { Vec::new() },
        logprobs: random.one_in(3).then_some(1),
        prompt_logprobs: prompt_tokens < 20 && random.one_in(3),
        turn_boundaries: vec![prompt_tokens / 2 + 4, prompt_tokens],
        constraint: (number % 4 == 1).then(|| {
            let (free, fails_at) = (random.pick(&[0, 0, 7]), random.pick(&[0, 5, usize::MAX, usize::MAX]));
            Box::new(Grammar { accepted: 0, free, fails_at }) as _
        }),
    }
}

/// Whether the request's answer is `greedy_answer`.
pub fn is_plainly_greedy(request: &Request) -> bool {
    request.sampling.temperature == 0.0
        && request.stop_tokens.is_empty()
        && request.sampling.repetition_penalty == 1.0
        && request.constraint.is_none()
}

/// After its `free` tokens it bans one that depends on how many it has accepted, so it shows if it sees one twice.
#[derive(Clone)]
struct Grammar {
    accepted: usize,
    free: usize,
    fails_at: usize,
}

impl Constraint for Grammar {
    fn mask(&mut self, allowed: &mut TokenSet) -> Result<(), Error> {
        if self.free_tokens() == 0 {
            allowed.remove((3 * self.accepted % VOCAB) as u32);
        }
        Ok(())
    }

    fn accept(&mut self, _token: u32) -> Result<(), Error> {
        if self.accepted == self.fails_at {
            return Err(Error::Invalid("the grammar is stuck".into()));
        }
        self.accepted += 1;
        Ok(())
    }

    fn fork(&self) -> Option<Box<dyn Constraint>> {
        (self.accepted % 5 != 4).then(|| Box::new(self.clone()) as _)
    }

    fn free_tokens(&self) -> usize {
        self.free.saturating_sub(self.accepted)
    }
}

fn random_sizing(random: &mut Random) -> Sizing {
    let edges: &[usize] =
        random.pick(&[&[0, LAYERS][..], &[0, LAYERS], &[0, 1, LAYERS], &[0, 2, LAYERS], &[0, 1, 2, LAYERS]]);
    let stage = |edges: &[usize]| {
        let budget = Budget::Share(random.pick(&[0.0, 0.3, 0.3, 0.5, 0.5, 0.7, 1.0]));
        StageSizing { banks: edges[0]..edges[1], budget }
    };
    let stages = edges.windows(2).map(stage).collect();
    Sizing {
        blob_bytes: (0..LAYERS).map(|_| UNIT_BYTES * random.pick(&[1, 1, 1, 2, 3])).collect(),
        experts_per_bank: random.within(3..=5),
        stages,
        peer: random.one_in(2).then(|| Budget::Slots(random.within(1..=4) as u64)),
        ram_bytes: if random.one_in(6) { UNIT_BYTES * random.below(12) as u64 } else { u64::MAX },
        resident_ram: random.one_in(2),
    }
}

fn random_settings(sizing: &Sizing, random: &mut Random) -> Settings {
    let base = settings(sizing, random.pick(&[24, 64, 160]), CONTEXT_PAGES + random.pick(&[0, 1, 5]));
    let parallel = random.within(1..=4);
    Settings {
        parallel,
        state_slots: random.pick(&[0, 0, 2 * parallel, Settings::state_slots_for(parallel)]),
        resident_pages: random.pick(&[0, 2, usize::MAX]),
        parked_pages: random.pick(&[0, 1, 2, 3, 8]),
        parked_states: random.pick(&[1, 2, 6]),
        has_draft_layer: random.one_in(3),
        spec_tokens: random.pick(&[1, 2, 4, 8]),
        spec_min_p: random.pick(&[0.0, 0.0, 0.3]),
        pipeline_windows: random.pick(&[1, 2, 2, 2]),
        pipeline_theta: random.pick(&[0.0, 0.0, 0.2]),
        wrong_guess_every: random.pick(&[0, 2, 3]),
        pull_shares: sizing
            .stages
            .iter()
            .map(|_| random.pick(&[None, Some(0.0), Some(0.5), Some(1.0)]))
            .collect(),
        ..base
    }
}

fn settings(sizing: &Sizing, window_tokens: usize, kv_pages: usize) -> Settings {
    let geometry = Geometry {
        stages: sizing.stages.len(),
        peers: usize::from(sizing.peer.is_some()),
        banks: LAYERS,
        exchanges: LAYERS,
        hidden: 1,
        residual_width: 1,
        vocab: VOCAB,
        experts: sizing.experts_per_bank,
        experts_used: 1,
        window_tokens,
        own_tokens: 16,
        small_tokens: 16,
        cpu_pairs: 256,
        float_inputs: 1,
        output_rows: 12,
    };
    Settings::new(geometry, CONTEXT_PAGES * PAGE_TOKENS, kv_pages)
}
