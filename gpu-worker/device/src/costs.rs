//! What a missed expert costs over the link and on the CPU, and the split of a bank's misses that follows.

/// The time for one expert, in any one unit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Costs {
    /// The stage's, to compute an expert. It runs beside the link's time. It is 0 where it does not matter.
    pub hit: f32,
    pub link: f32,
    /// What a prefetch that has landed adds to the link's time: nothing, unless the costs stand for a share.
    pub prefetched: f32,
    /// The cpu-worker's: for the expert, and for each of its tokens.
    pub cpu: f32,
    pub cpu_token: f32,
}

/// What the stage has to do in an exchange, whoever gets the other misses.
#[derive(Clone, Copy, Debug, Default)]
pub struct StageWork {
    /// Its hits and prefetches, and those of the prefetches that have landed.
    pub experts: usize,
    pub landed: usize,
    /// The experts that the link has yet to move.
    pub copies: usize,
}

impl Costs {
    /// Made-up costs under which the link gets this share of the misses.
    pub fn of_share(share: f32) -> Self {
        Self { link: 1.0 - share, prefetched: 1.0 - share, cpu: share, ..Self::default() }
    }

    /// How many misses should cross the link, so that the stage and the cpu-worker finish soonest. They are given by
    /// their tokens, the busiest first, since the link costs the same for any and the CPU does not.
    pub fn for_the_link(self, busiest_first: &[u32], stage: StageWork) -> usize {
        let (misses, mut tokens_left) = (busiest_first.len(), busiest_first.iter().sum::<u32>());
        let is_sooner = |&(rank, &tokens): &(usize, &u32)| {
            let on_cpu = (misses - rank) as f32 * self.cpu + tokens_left as f32 * self.cpu_token;
            tokens_left -= tokens;
            let on_link =
                stage.landed as f32 * self.prefetched + (stage.copies + rank + 1) as f32 * self.link;
            on_link.max((stage.experts + rank + 1) as f32 * self.hit) < on_cpu
        };
        busiest_first.iter().enumerate().take_while(is_sooner).count()
    }
}

/// What decides how many of a forecast's misses are prefetched. The default is none. Times count in copies of an expert.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Prefetching {
    pub most: usize,
    /// The stage's time for an expert, and from the end of an exchange to the start of the next.
    pub hit: f32,
    pub mixer: f32,
    /// The cpu-worker's time for an expert.
    pub cpu: f32,
    /// How long the stage waits for each copy that is under way, before it pulls the expert. If 0, it never waits.
    pub patience_ns: u32,
}

impl Prefetching {
    /// How many of the next bank's misses to copy, while the stage has this work and the cpu-worker this many experts.
    /// One is copied if it holds the next exchange up for less time than the cpu-worker would, with it and those after it.
    pub fn count(self, misses: usize, stage: StageWork, cpu_experts: usize) -> usize {
        let exchange =
            (stage.experts as f32 * self.hit).max(stage.copies as f32).max(cpu_experts as f32 * self.cpu);
        let bearable = if self.patience_ns > 0 { self.cpu } else { 0.0 };
        let pays = |&rank: &usize| {
            (stage.copies + rank + 1) as f32 - (exchange + self.mixer) < (misses - rank) as f32 * bearable
        };
        (0..misses.min(self.most)).take_while(pays).count()
    }
}

/// The cpu-worker's time in nanoseconds, as `Costs::cpu` and `Costs::cpu_token`, learned from its orders.
#[derive(Clone, Copy, Debug)]
pub struct CpuTime {
    pub expert_ns: f32,
    pub token_ns: f32,
    /// How far one observation moves it, from 0 to 1.
    gain: f32,
}

impl CpuTime {
    /// Starts at the speed of a six-core desktop.
    pub fn new(expert_bytes: usize, gain: f32) -> Self {
        Self { expert_ns: expert_bytes as f32 / 50.0, token_ns: expert_bytes as f32 / 100.0, gain }
    }

    /// Drops at once what a stall has added, given the time of orders that are large enough to trust.
    pub fn forget_stalls(&mut self, experts: u32, tokens: u32, busy_ns: u64) {
        const MOST_EXCESS: f32 = 1.5;
        let predicted = experts as f32 * self.expert_ns + tokens as f32 * self.token_ns;
        let factor = (MOST_EXCESS * busy_ns as f32 / predicted).min(1.0);
        (self.expert_ns, self.token_ns) = (self.expert_ns * factor, self.token_ns * factor);
    }

    /// Learns from an order's measured time. The error is shared between `expert_ns` and `token_ns` as the predicted time
    /// was. If the cpu-worker got none of the misses, both are lowered a little, or it would never be measured again.
    pub fn observe(&mut self, experts: u32, tokens: u32, busy_ns: u64) {
        let parts = [experts as f32 * self.expert_ns, tokens as f32 * self.token_ns];
        let predicted = parts[0] + parts[1];
        let factors = if experts == 0 {
            [0.9f32; 2]
        } else {
            // One order may have been held up by another process.
            parts.map(|part| (busy_ns as f32 / predicted).clamp(0.25, 4.0).powf(part / predicted))
        };
        self.expert_ns = (self.expert_ns * factors[0].powf(self.gain)).max(1.0);
        self.token_ns = (self.token_ns * factors[1].powf(self.gain)).max(1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fixed_share_is_kept_to_the_nearest_expert() {
        for (misses, share) in (0..40).flat_map(|misses| [0.0, 0.1, 0.55, 1.0].map(|share| (misses, share))) {
            let taken = Costs::of_share(share).for_the_link(&vec![3; misses], StageWork::default());
            assert!((taken as f32 - share * misses as f32).abs() < 1.0, "{taken} of {misses} at {share}");
        }
    }

    #[test]
    fn prefetches_count_towards_a_fixed_share_and_delay_pulls_while_they_last() {
        let measured = Costs { hit: 0.1, link: 1.0, cpu: 1.5, ..Costs::default() };
        let pulls = |costs: Costs, landed, copies| {
            costs.for_the_link(&[1; 4], StageWork { experts: 6, landed, copies })
        };
        assert_eq!(
            [(0, 0), (4, 0), (0, 4)].map(|(landed, copies)| pulls(measured, landed, copies)),
            [2, 2, 1]
        );
        assert_eq!(
            [(0, 0), (4, 0), (2, 2)].map(|(landed, copies)| pulls(Costs::of_share(0.5), landed, copies)),
            [2, 0, 0]
        );
    }

    #[test]
    fn a_prefetch_may_be_late_by_less_than_the_cpu_would_take() {
        let waiting = Prefetching { most: 8, hit: 0.1, mixer: 0.5, cpu: 2.0, patience_ns: 1 };
        let counts = |rule: Prefetching, copies, cpu_experts| {
            [1, 2, 3, 6]
                .map(|misses| rule.count(misses, StageWork { experts: 8, landed: 0, copies }, cpu_experts))
        };
        assert_eq!(counts(waiting, 0, 0), [1, 2, 3, 5]);
        // Behind other copies only the mixer's time is free, and a busy cpu-worker leaves the link time to spare.
        assert_eq!(counts(waiting, 3, 0), [1, 2, 2, 4]);
        assert_eq!(counts(waiting, 0, 3), [1, 2, 3, 6]);
        assert_eq!(counts(Prefetching { patience_ns: 0, ..waiting }, 0, 0), [1; 4]);
        assert_eq!(counts(Prefetching { most: 2, ..waiting }, 0, 0), [1, 2, 2, 2]);
    }

    #[test]
    fn a_cpu_that_is_left_out_after_a_stall_gets_work_again() {
        let mut time = CpuTime::new(1 << 20, 0.5);
        let takes_all = |time: CpuTime| {
            Costs { link: 50e3, cpu: time.expert_ns, cpu_token: time.token_ns, ..Costs::default() }
                .for_the_link(&[1; 4], StageWork::default())
                == 4
        };
        assert!(!takes_all(time));
        while !takes_all(time) {
            time.observe(1, 1, 1_000_000_000);
        }
        (0..30).for_each(|_| time.observe(0, 0, 0));
        assert!(!takes_all(time));
    }
}
