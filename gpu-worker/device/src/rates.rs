//! What a stage has measured of itself, its link and the cpu-worker.

use std::fmt;

use terrace_board::Geometry;
use terrace_program::{Bank, StageProgram};

use crate::{Costs, Counters, CpuTime, Prefetching};

/// The share of the link that prefetches count on, since swaps use it too.
const LINK_WORTH: f32 = 0.8;
/// Assumed, in bytes a nanosecond, of copies from memory that could not be pinned, and of reading the model file.
const UNPINNED_RATE: f32 = 6.0;
const FILE_RATE: f32 = 1.5;
/// From a forecast to the start of its first copy.
const PREFETCH_DELAY_NS: f32 = 15e3;
/// A prefetch that takes this many times its usual time is given up.
const PREFETCH_PATIENCE: f32 = 4.0;
/// However wrong the forecasts, this share of the prefetches is taken to be used.
const LEAST_USEFUL_SHARE: f32 = 0.25;
/// How far a small pass moves an estimate, and how far one exchange of a large pass does.
const SMALL_GAIN: f32 = 0.05;
const LARGE_GAIN: f32 = 0.5;
/// The same for a small pass that could not measure it.
const FADING_GAIN: f32 = 0.005;
/// Hits can be timed only in an exchange in which the CPU works and the stage does not wait for the link. If this many
/// small passes had none, the next leaves the CPU every miss that is not prefetched.
const MOST_UNTIMED_PASSES: u32 = 128;
/// The first passes are slow for reasons that do not last.
const WARM_UP_PASSES: u32 = 8;
/// Earlier prompts weigh as this many pairs in an expert's expected share.
const REMEMBERED_PAIRS: f32 = 4096.0;

pub struct Rates {
    /// In bytes a nanosecond; 0 if the stage cannot read the store in place.
    link: f32,
    mean_expert_bytes: f32,
    /// Of recent prefetches, those that were used. The others only keep the link busy.
    useful_share: f32,
    hit_ns: f32,
    untimed_passes: u32,
    /// From the end of one exchange of a small pass to the start of the next, on a card.
    mixer_ns: f32,
    /// A small order is mostly waiting for RAM, and has been forecast, so the two are learned apart.
    small_orders: CpuTime,
    pub(crate) large_orders: CpuTime,
    /// For each expert of the model: its share of its bank's pairs in recent prompts.
    pub(crate) shares: Vec<f32>,
}

impl Rates {
    pub fn of_stage(program: &StageProgram, geometry: &Geometry, link_bytes_per_second: f64) -> Self {
        Self::new(&program.tables.banks[program.banks()], geometry, link_bytes_per_second)
    }

    pub(crate) fn new(banks: &[Bank], geometry: &Geometry, link_bytes_per_second: f64) -> Self {
        let bytes = banks.iter().map(|bank| bank.layout.bytes).sum::<usize>() / banks.len().max(1);
        Self {
            link: (link_bytes_per_second / 1e9) as f32,
            mean_expert_bytes: bytes as f32,
            useful_share: 1.0,
            hit_ns: 0.0,
            untimed_passes: MOST_UNTIMED_PASSES - WARM_UP_PASSES,
            mixer_ns: 0.0,
            small_orders: CpuTime::new(bytes, SMALL_GAIN),
            large_orders: CpuTime::new(bytes, LARGE_GAIN),
            shares: vec![1.0 / geometry.experts as f32; geometry.banks * geometry.experts],
        }
    }

    fn pull_ns(&self) -> f32 {
        self.mean_expert_bytes / self.link
    }

    /// The link's time for each expert that it moves to some use in a small window.
    fn useful_pull_ns(&self) -> f32 {
        self.pull_ns() / self.useful_share
    }

    pub fn small_costs(&self) -> Costs {
        if self.untimed_passes == MOST_UNTIMED_PASSES {
            return Costs::of_share(0.0);
        }
        let CpuTime { expert_ns, token_ns, .. } = self.small_orders;
        Costs {
            hit: self.hit_ns,
            link: self.useful_pull_ns(),
            prefetched: 0.0,
            cpu: expert_ns,
            cpu_token: token_ns,
        }
    }

    /// For a bank of whose misses this share is in the model file.
    pub(crate) fn large_costs(&self, bank: &Bank, in_file: f32) -> Costs {
        let CpuTime { expert_ns, token_ns, .. } = self.large_orders;
        let rate = if self.link > 0.0 { self.link } else { UNPINNED_RATE };
        let [link, file] =
            [1.0 / rate, in_file / FILE_RATE].map(|byte_ns| bank.layout.bytes as f32 * byte_ns);
        Costs { link: link + file, cpu: expert_ns + file, cpu_token: token_ns, ..Costs::default() }
    }

    /// For up to `most` of each forecast's misses. Nothing is prefetched if the CPU helps and is the quicker: it is then
    /// bound by the RAM that the copies would read too, and it uses the forecast itself.
    pub fn prefetching(&self, most: usize, cpu_helps: bool, may_wait: bool) -> Prefetching {
        let copy_ns = self.useful_pull_ns() / LINK_WORTH;
        let cpu_ns = self.small_orders.expert_ns + self.small_orders.token_ns;
        if self.mixer_ns == 0.0 || self.link == 0.0 || cpu_helps && cpu_ns <= self.pull_ns() {
            return Prefetching::default();
        }
        Prefetching {
            most,
            hit: self.hit_ns / copy_ns,
            mixer: (self.mixer_ns - PREFETCH_DELAY_NS) / copy_ns,
            // A miss that is left to a CPU at rest is pulled, after all the copies.
            cpu: if cpu_helps { cpu_ns / copy_ns } else { most as f32 },
            patience_ns: if may_wait {
                (PREFETCH_PATIENCE * (copy_ns + PREFETCH_DELAY_NS)) as u32
            } else {
                0
            },
        }
    }

    /// Learns from a small main pass through this many banks, for which the cpu-worker worked this long, if it was awake.
    pub fn observe_small(&mut self, counters: &Counters, banks: usize, cpu_busy_ns: Option<u64>) {
        let follow = |mean: &mut f32, ns: u64, count: usize, gain: f32| {
            let new = ns as f32 / count as f32;
            match count {
                0 => {}
                _ if *mean == 0.0 => *mean = new,
                _ => *mean += gain * (new.min(4.0 * *mean) - *mean),
            }
        };
        let was_due = self.untimed_passes == MOST_UNTIMED_PASSES;
        let gain = if was_due { LARGE_GAIN } else { SMALL_GAIN };
        follow(&mut self.hit_ns, counters.timed_hits_ns, counters.timed_hits as usize, gain);
        follow(&mut self.mixer_ns, counters.card_ns.saturating_sub(counters.exchanges_ns), banks, SMALL_GAIN);
        self.observe_prefetches(counters);
        let is_untimed = counters.timed_hits == 0 && !was_due;
        self.untimed_passes = if is_untimed { self.untimed_passes + 1 } else { 0 };
        // Neither a read from the file, nor a CPU that prefetches have left idle, says anything about its speed.
        let was_passed_over = counters.pulled_experts > 0 && counters.prefetched_experts == 0;
        let is_telling = counters.file_reads == 0 && (counters.cpu_experts > 0 || was_passed_over);
        if let Some(busy_ns) = cpu_busy_ns.filter(|_| is_telling) {
            if was_due {
                self.small_orders.forget_stalls(counters.cpu_experts, counters.cpu_pairs, busy_ns);
            }
            self.small_orders.observe(counters.cpu_experts, counters.cpu_pairs, busy_ns);
        }
    }

    /// A pass without prefetches wastes none, but says little about the next ones.
    fn observe_prefetches(&mut self, counters: &Counters) {
        let (share, gain) = match counters.prefetches {
            0 => (1.0, FADING_GAIN),
            made => (counters.prefetched_experts as f32 / made as f32, SMALL_GAIN),
        };
        self.useful_share += gain * (share.max(LEAST_USEFUL_SHARE) - self.useful_share);
    }

    /// Learns from a large pass's tokens for each of a bank's experts.
    pub(crate) fn observe_uses(&mut self, bank: &Bank, uses: &[u32]) {
        let pairs = uses.iter().sum::<u32>() as f32;
        for (share, &tokens) in self.shares[bank.expert_numbers()].iter_mut().zip(uses) {
            *share = (*share * REMEMBERED_PAIRS + tokens as f32) / (REMEMBERED_PAIRS + pairs);
        }
    }
}

impl fmt::Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let micros = |ns: f32| format!("{:.1} µs", ns / 1e3);
        let cpu = |time: CpuTime| format!("{} and {} a token", micros(time.expert_ns), micros(time.token_ns));
        write!(f, "the link moves {:.1} GB/s; a mixer takes {}, ", self.link, micros(self.mixer_ns))?;
        write!(f, "a hit {}, a pull {}, ", micros(self.hit_ns), micros(self.pull_ns()))?;
        write!(
            f,
            "a miss on the CPU {}, and in a prompt {}; ",
            cpu(self.small_orders),
            cpu(self.large_orders)
        )?;
        write!(f, "{:.0}% of prefetches are used", 100.0 * self.useful_share)
    }
}

#[cfg(test)]
mod tests {
    use terrace_format::{ExpertLayout, Shape, TensorType};

    use super::*;
    use crate::StageWork;

    /// An expert takes the link 100 µs.
    fn rates() -> Rates {
        let shape = Shape { ty: TensorType::F32, rows: 256, cols: 1024 };
        let bank = Bank { index: 0, layer: 0, experts: 1, layout: ExpertLayout::new(shape, shape, shape) };
        let geometry = Geometry { experts: 1, ..bytemuck::Zeroable::zeroed() };
        Rates::new(&[bank], &geometry, bank.layout.bytes as f64 * 1e4)
    }

    #[test]
    fn forecasts_are_prefetched_unless_the_cpu_helps_and_is_quicker() {
        // How many of six misses are copied, behind an exchange that takes no time.
        let prefetches = |mixer_us: u64, cpu_us: u64, cpu_helps, may_wait| {
            let (mut rates, card_ns) = (rates(), 1000 * (mixer_us + 700));
            let counters = Counters {
                cpu_experts: 1,
                cpu_pairs: 1,
                card_ns,
                exchanges_ns: 700_000,
                ..Counters::default()
            };
            (0..200).for_each(|_| rates.observe_small(&counters, 1, Some(1000 * cpu_us)));
            rates.prefetching(8, cpu_helps, may_wait).count(6, StageWork::default(), 0)
        };
        let cases = [(450, 150), (90, 150), (450, 60)];
        assert_eq!(cases.map(|(mixer, cpu)| prefetches(mixer, cpu, true, true)), [5, 4, 0]);
        assert_eq!(cases.map(|(mixer, cpu)| prefetches(mixer, cpu, true, false)), [3, 0, 0]);
        assert_eq!(prefetches(450, 60, false, true), 6);
    }

    #[test]
    fn wrong_prefetches_leave_the_cpu_more_misses_until_they_have_stopped() {
        // Of six misses, those that are prefetched; and whether one that nothing foretold is pulled.
        let choices = |rates: &Rates| {
            let idle = StageWork::default();
            (rates.prefetching(8, true, true).count(6, idle, 0), rates.small_costs().for_the_link(&[1], idle))
        };
        let mut rates = rates();
        let mut after = |passes, prefetches, prefetched_experts| {
            let on_cpu = Counters { cpu_experts: 1, cpu_pairs: 1, card_ns: 90_000, ..Counters::default() };
            let counters = Counters { prefetches, prefetched_experts, timed_hits: 1, ..on_cpu };
            (0..passes).for_each(|_| rates.observe_small(&counters, 1, Some(150_000)));
            choices(&rates)
        };
        assert_eq!([after(200, 10, 10), after(200, 10, 5), after(1000, 0, 0)], [(4, 1), (2, 0), (4, 1)]);
    }

    #[test]
    fn a_cpu_that_prefetches_have_left_idle_since_a_stall_gets_work_again() {
        let mut rates = rates();
        let on_cpu = Counters { cpu_experts: 1, cpu_pairs: 1, card_ns: 100_000, ..Counters::default() };
        (0..200).for_each(|_| rates.observe_small(&on_cpu, 1, Some(5_000_000)));
        let prefetched = Counters { cpu_experts: 0, cpu_pairs: 0, prefetched_experts: 1, ..on_cpu };
        let mut passes = 0;
        while rates.prefetching(8, true, true).most > 0 {
            let pulls = rates.small_costs().for_the_link(&[1], StageWork::default());
            rates.observe_small(if pulls == 0 { &on_cpu } else { &prefetched }, 1, Some(50_000));
            passes += 1;
        }
        assert!((1..=MOST_UNTIMED_PASSES + 1).contains(&passes), "{passes}");
    }

    #[test]
    fn hits_are_timed_although_the_link_is_quicker_than_the_cpu() {
        // The CPU takes 150 µs for the one miss, beside six hits.
        let passes_that_pull = |hit_ns: u64| {
            let mut rates = rates();
            let pulls = |_: &u32| {
                let pulled_experts =
                    rates.small_costs().for_the_link(&[1], StageWork { experts: 6, ..StageWork::default() })
                        as u32;
                let (on_cpu, timed_hits) = (1 - pulled_experts, 6 * (1 - pulled_experts));
                let timed_hits_ns = hit_ns * u64::from(timed_hits);
                let counters = Counters { pulled_experts, timed_hits, timed_hits_ns, ..Counters::default() };
                let counters = Counters { cpu_experts: on_cpu, cpu_pairs: on_cpu, ..counters };
                rates.small_orders = CpuTime::new(5_000_000, 0.0);
                rates.observe_small(&counters, 1, Some(150_000));
                pulled_experts == 1
            };
            (0..1000).filter(pulls).count()
        };
        let [quick_hits, slow_hits] = [1_000, 30_000].map(passes_that_pull);
        assert!(quick_hits > 985 && slow_hits < 10, "{quick_hits} {slow_hits}");
    }
}
