//! The split of misses between the link and the CPU, on machines that are only rates.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use terrace_format::random::random_values;
use terrace_format::{ExpertLayout, Shape, TensorType};
use terrace_ids::SMALL_WINDOW_TOKENS;

use super::*;
use crate::{Buffer, Dispatch, Owner};

/// A bank of which a card holds the most popular experts.
struct Layer {
    bank: Bank,
    geometry: Geometry,
    /// By expert, in falling order.
    popularity: Vec<f32>,
    on_card: usize,
}

impl Layer {
    fn new(ty: TensorType, [hidden, width]: [usize; 2], [experts, used]: [usize; 2], on_card: usize) -> Self {
        let (inward, down) =
            (Shape { ty, rows: width, cols: hidden }, Shape { ty, rows: hidden, cols: width });
        let geometry = Geometry {
            banks: 1,
            experts,
            experts_used: used,
            window_tokens: 8192,
            own_tokens: 192,
            ..bytemuck::Zeroable::zeroed()
        };
        Self {
            bank: Bank { index: 0, layer: 0, experts, layout: ExpertLayout::new(inward, inward, down) },
            geometry,
            popularity: (0..experts).map(|expert| 1.0 / (expert + experts / 16) as f32).collect(),
            on_card,
        }
    }

    /// The shapes of Qwen3-30B-A3B, Qwen3.6 and Flash-Next, about as a 12 GB card holds them.
    fn all() -> [Self; 3] {
        [
            Self::new(TensorType::Q4K, [2048, 768], [128, 8], 32),
            Self::new(TensorType::Q4K, [2048, 512], [256, 8], 112),
            Self::new(TensorType::Q2_0, [2560, 640], [512, 10], 84),
        ]
    }

    fn with_cores(mut self, cores: usize) -> Self {
        self.geometry.cpu_pairs = cpu_pairs(&self.geometry, &[self.bank], cores);
        self
    }

    fn place(&self, expert: usize) -> Place {
        let offset = (expert * self.bank.layout.bytes) as u64;
        if expert < self.on_card { Place::Slot(offset) } else { Place::Ram(offset) }
    }

    /// The tokens for each expert. Each seed has a topic of its own, which tilts the popularity.
    fn route(&self, tokens: usize, seed: u64) -> Vec<u32> {
        let tilts = random_values(self.bank.experts, seed);
        let weights = Vec::from_iter(
            self.popularity.iter().zip(&tilts).map(|(weight, tilt)| weight * (0.7 * tilt).exp()),
        );
        let per_weight = (tokens * self.geometry.experts_used) as f32 / weights.iter().sum::<f32>();
        let mut carry = tilts[0].abs().fract();
        let round = |weight: &f32| {
            let exact = carry + weight * per_weight;
            carry = exact.fract();
            (exact as u32).min(tokens as u32)
        };
        weights.iter().map(round).collect()
    }

    /// In nanoseconds, with the link's and the CPU's rates in bytes a nanosecond, and its arithmetic in weights.
    fn costs(&self, link: f32, [ram, arithmetic]: [f32; 2]) -> Costs {
        let (bytes, gate) = (self.bank.layout.bytes as f32, self.bank.layout.gate);
        Costs {
            link: bytes / link,
            cpu: bytes / ram,
            cpu_token: (3 * gate.rows * gate.cols) as f32 / arithmetic,
            ..Costs::default()
        }
    }

    /// The soonest that any split ends. Of those that leave the CPU so many misses, the best leaves it the lightest.
    fn best_ns(&self, uses: &[u32], costs: Costs) -> f32 {
        let mut misses = Vec::from_iter(uses[self.on_card..].iter().copied().filter(|&tokens| tokens > 0));
        misses.sort_unstable();
        let time = |count| cpu_ns(&misses[..count], costs).max((misses.len() - count) as f32 * costs.link);
        (0..=misses.len()).map(time).fold(f32::INFINITY, f32::min)
    }
}

fn cpu_ns(experts: &[u32], costs: Costs) -> f32 {
    experts.iter().map(|&tokens| costs.cpu + tokens as f32 * costs.cpu_token).sum()
}

/// Notes the copies: for each offset among the staging buffers, the one in the store that it was last filled from.
#[derive(Default)]
struct Copies(RefCell<HashMap<u64, u64>>);

impl ExpertSource for Copies {
    fn add_from_store(&self, _: &mut Fetch, offset: u64, target: Buffer) -> Result<()> {
        self.0.borrow_mut().insert(target.address(), offset);
        Ok(())
    }

    fn add_from_file(&self, _: &mut Fetch, _: &Bank, expert: usize, _: Buffer) -> Result<()> {
        panic!("expert {expert} is in RAM")
    }
}

/// Runs a large pass through banks with these routings, of which each has its link idle for `idle_steps`. Checks that
/// every load finds its experts, and returns for each bank the experts that were staged and the CPU's time. Without
/// the `truth` about the CPU, the pass is aborted.
fn large_pass(
    layer: &Layer,
    rates: &mut Rates,
    truth: Option<Costs>,
    routings: &[Vec<u32>],
    idle_steps: usize,
) -> Vec<(Vec<usize>, f32)> {
    let (area, copies, busy_ns) =
        (StagingArea::new(&[layer.bank], &layer.geometry, 8 << 20), Copies::default(), Cell::new(0));
    // SAFETY: nothing reads or writes it.
    let staging = Staging { area, memory: unsafe { Buffer::from_raw(0, area.bytes()) }, source: &copies };
    let cpu = CpuHelp {
        most_pairs: layer.geometry.cpu_pairs,
        fixed_share: None,
        busy_ns: &|| busy_ns.get(),
        is_aborted: &|| truth.is_none(),
    };
    let (place, pairs) = (|expert| layer.place(expert), routings[0].iter().sum::<u32>() as usize);
    let mut pass = StagedExperts::new(staging, cpu, rates, &place, pairs);
    let run_bank = |uses: &Vec<u32>| {
        assert!(pass.begin(layer.bank));
        (0..idle_steps).for_each(|_| pass.fetch_likely(|_| Ok(())).unwrap());
        let (staged, mut computed) = (pass.share_out(uses), Vec::new());
        while let Some(load) = pass.fetch_routed(|_| Ok(())).ok().and_then(|()| pass.next_load()) {
            for (expert, staged) in staged.iter().enumerate().filter(|(_, staged)| staged.load == load.number)
            {
                let Place::Slot(offset) = Place::from_word(staged.place) else { panic!("{staged:?}") };
                assert_eq!(offset as usize / (area.bytes() / STAGING_BUFFERS), load.buffer);
                assert_eq!(Place::Ram(copies.0.borrow()[&offset]), layer.place(expert));
                computed.push(expert);
            }
        }
        let left =
            (layer.on_card..uses.len()).filter(|expert| uses[*expert] > 0 && !computed.contains(expert));
        let on_cpu = Vec::from_iter(left.map(|expert| uses[expert]));
        assert!(on_cpu.iter().sum::<u32>() as usize <= layer.geometry.cpu_pairs);
        let order_ns = truth.map_or(0.0, |truth| cpu_ns(&on_cpu, truth));
        busy_ns.set(busy_ns.get() + order_ns as u64);
        (computed, order_ns)
    };
    routings.iter().map(run_bank).collect()
}

fn small_window_ns(layer: &Layer, uses: &[u32], costs: Costs) -> f32 {
    let picks = (0..).zip(uses).flat_map(|(expert, &tokens)| std::iter::repeat_n(expert, tokens as usize));
    let mut dispatch = Dispatch::default();
    dispatch
        .locate(picks, &mut vec![0; uses.len()], |expert| (layer.place(expert).word(), Staged::default()));
    dispatch.choose_pulls(costs, |_| true);
    let misses = (layer.on_card..uses.len()).filter(|&expert| uses[expert] > 0);
    let (pulled, left): (Vec<_>, Vec<_>) =
        misses.partition(|&expert| dispatch.owners[expert] == Owner::Pulled);
    cpu_ns(&Vec::from_iter(left.iter().map(|&expert| uses[expert])), costs)
        .max(pulled.len() as f32 * costs.link)
}

/// Large windows are not even told the CPU's rates: they have one window of 48 layers to learn them.
#[test]
fn the_split_is_within_a_tenth_of_the_best_for_any_link_and_any_window() {
    // Four slow cores, six of a desktop, and sixteen of a workstation.
    const CPUS: [(usize, [f32; 2]); 3] = [(4, [20.0, 60.0]), (6, [45.0, 240.0]), (16, [120.0, 700.0])];
    let machines =
        CPUS.into_iter().flat_map(|(cores, cpu)| Layer::all().map(|layer| (layer.with_cores(cores), cpu)));
    for (ref layer, cpu) in machines {
        for tokens in [1, 2, 4, 8, 16, 17, 32, 64, 128, 192, 193, 300, 512, 1024, 2048, 4096, 8192] {
            let routings = Vec::from_iter((0..48).map(|seed| layer.route(tokens, seed)));
            for link in [3.0, 6.0, 12.0, 25.0, 50.0] {
                let costs = layer.costs(link, cpu);
                let chosen_ns: f32 = if tokens <= SMALL_WINDOW_TOKENS {
                    routings.iter().map(|uses| small_window_ns(layer, uses, costs)).sum()
                } else {
                    let rates = &mut Rates::new(&[layer.bank], &layer.geometry, f64::from(link) * 1e9);
                    let [_, learned] = [(); 2].map(|()| large_pass(layer, rates, Some(costs), &routings, 0));
                    learned.iter().map(|(staged, cpu_ns)| cpu_ns.max(staged.len() as f32 * costs.link)).sum()
                };
                let best_ns: f32 = routings.iter().map(|uses| layer.best_ns(uses, costs)).sum();
                let experts = layer.bank.experts;
                assert!(
                    best_ns > 0.0 && (0.999 * best_ns..=1.1 * best_ns).contains(&chosen_ns),
                    "{} of the best for {tokens} tokens, {experts} experts, {link} GB/s and a CPU of {cpu:?}",
                    chosen_ns / best_ns
                );
            }
        }
    }
}

#[test]
fn only_routed_experts_move_unless_the_link_is_idle_and_they_are_likely() {
    let [layer, ..] = Layer::all().map(|layer| layer.with_cores(6));
    let costs = layer.costs(25.0, [45.0, 180.0]);
    let staged_for = |tokens, idle_steps| {
        let rates = &mut Rates::new(&[layer.bank], &layer.geometry, 25e9);
        // The topic changes from one bank to the next.
        let mut routings = vec![layer.route(tokens, 1); 7];
        routings[6][layer.on_card..layer.on_card + 48].fill(0);
        let (staged, _) = large_pass(&layer, rates, Some(costs), &routings, idle_steps).remove(6);
        (staged.iter().filter(|&&expert| routings[6][expert] == 0).count(), staged.len())
    };
    assert!(matches!(staged_for(2048, 0), (0, 1..)) && matches!(staged_for(20, 100), (0, 1..)));
    // The ring holds twelve.
    assert!(matches!(staged_for(2048, 100), (1..=12, 13..)));
}

#[test]
fn a_bank_is_fetched_once_its_last_loads_fit_the_ring() {
    let [layer, ..] = Layer::all().map(|layer| layer.with_cores(6));
    let (area, copies) = (StagingArea::new(&[layer.bank], &layer.geometry, 8 << 20), Copies::default());
    // SAFETY: nothing reads or writes it.
    let staging = Staging { area, memory: unsafe { Buffer::from_raw(0, area.bytes()) }, source: &copies };
    let cpu = CpuHelp { most_pairs: 0, fixed_share: None, busy_ns: &|| 0, is_aborted: &|| false };
    let (rates, place) =
        (&mut Rates::new(&[layer.bank], &layer.geometry, 25e9), |expert| layer.place(expert));
    let mut pass = StagedExperts::new(staging, cpu, rates, &place, 0);
    assert!(pass.is_fetched() && pass.begin(layer.bank));
    pass.share_out(&layer.route(2048, 1));
    let before_each_load = std::iter::from_fn(|| {
        pass.fetch_routed(|_| Ok(())).unwrap();
        Some(pass.is_fetched()).filter(|_| pass.next_load().is_some())
    });
    // Its 96 misses make 32 loads.
    assert_eq!(
        Vec::from_iter(before_each_load),
        Vec::from_iter((0..32).map(|load| load >= 32 - STAGING_BUFFERS))
    );
}

#[test]
fn an_aborted_pass_leaves_the_split_as_it_was() {
    let [layer, ..] = Layer::all().map(|layer| layer.with_cores(6));
    let (costs, routings) = (Some(layer.costs(25.0, [45.0, 180.0])), vec![layer.route(1024, 1); 48]);
    let rates = &mut Rates::new(&[layer.bank], &layer.geometry, 25e9);
    let before = large_pass(&layer, rates, costs, &routings, 0).remove(47);
    large_pass(&layer, rates, None, &routings, 0);
    assert_eq!(large_pass(&layer, rates, costs, &routings, 0)[0], before);
}
