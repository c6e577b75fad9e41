//! What a missed expert costs over the link and on the CPU, and the split of a bank's misses that follows.

/// The time for one expert, in any one unit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Costs {
    /// The stage's, for an expert that it has. It is 0 where copies run beside the stage's kernels.
    pub hit: f32,
    pub link: f32,
    /// The cpu-worker's: for the expert, and for each of its tokens.
    pub cpu: f32,
    pub cpu_token: f32,
}

impl Costs {
    /// Made-up costs under which the link gets this share of the misses.
    pub fn of_share(share: f32) -> Self {
        Self { link: 1.0 - share, cpu: share, ..Self::default() }
    }

    /// How many misses should cross the link, so that the stage and the cpu-worker finish soonest. They are given by
    /// their tokens, the busiest first, since the link costs the same for any and the CPU does not.
    pub fn for_the_link(self, busiest_first: &[u32], hits: usize) -> usize {
        let (misses, mut tokens_left) = (busiest_first.len(), busiest_first.iter().sum::<u32>());
        let is_sooner = |&(rank, &tokens): &(usize, &u32)| {
            let on_cpu = (misses - rank) as f32 * self.cpu + tokens_left as f32 * self.cpu_token;
            tokens_left -= tokens;
            hits as f32 * self.hit + (rank + 1) as f32 * self.link < on_cpu
        };
        busiest_first.iter().enumerate().take_while(is_sooner).count()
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
            let taken = Costs::of_share(share).for_the_link(&vec![3; misses], 5);
            assert!((taken as f32 - share * misses as f32).abs() < 1.0, "{taken} of {misses} at {share}");
        }
    }

    #[test]
    fn a_cpu_that_is_left_out_after_a_stall_gets_work_again() {
        let mut time = CpuTime::new(1 << 20, 0.5);
        let takes_all = |time: CpuTime| {
            Costs { hit: 0.0, link: 50e3, cpu: time.expert_ns, cpu_token: time.token_ns }
                .for_the_link(&[1; 4], 0)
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
