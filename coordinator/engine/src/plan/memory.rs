//! Fits the experts into what the trunk leaves of each card and of RAM.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use terrace_ids::WorkerId;
use terrace_model::Spec;
use terrace_protocol::Loaded;
use terrace_residency::{Budget, Plan, Sizing, StageSizing};

use super::footprint::{StageNeeds, least_bytes, total_bytes, vision_ram_bytes};
use super::layout::{Assignment, Layout};
use super::parking::ParkingPlan;
use super::pool::{Pool, PoolSizing, chunk_tokens};
use crate::{Bytes, CacheSize, Machine, Settings, TokenLimit};

/// RAM that the plan leaves alone: for the processes themselves, for each CUDA context, and a fraction of the whole
/// for page tables and other programs.
const BASE_HEADROOM_BYTES: u64 = 128 << 20;
const CARD_HEADROOM_BYTES: u64 = 384 << 20;
const HEADROOM_DIVISOR: u64 = 32;

/// The part of the memory plan that is known before the workers load. `fill` completes it afterwards.
pub struct Room {
    /// Gives no slots to a cache that is `auto`.
    sizing: Sizing,
    /// What `sizing` comes to: the smallest caches, and so the largest store.
    least: Plan,
    /// By stage.
    needs: Vec<StageNeeds>,
    reserve_bytes: u64,
    /// `TestSettings::pool_spare`.
    spare_bytes: Option<u64>,
    pub(super) ram_bytes: u64,
    /// Of that, for the vision tower and the pictures' embeddings.
    pub(super) vision_ram_bytes: u64,
    /// The longest context that the model was trained for.
    pub(super) model_context_tokens: usize,
    pub(super) max_context: TokenLimit,
    /// Gets the RAM that the largest store leaves, up to `--park-ram`.
    pub parking: ParkingPlan,
}

pub struct MemoryPlan {
    pub experts: Plan,
    /// By stage.
    pub pools: Vec<Pool>,
    /// The sizes of window that the pools have a workspace for.
    pub chunk_tokens: Vec<usize>,
}

impl MemoryPlan {
    /// `None` unless the worker is a stage.
    pub fn pool(&self, worker: WorkerId) -> Option<&Pool> {
        if let WorkerId::Stage(stage) = worker { Some(&self.pools[stage]) } else { None }
    }

    /// What the worker allocates for its experts, and a stage for all that its requests borrow.
    pub fn pool_bytes(&self, worker: WorkerId) -> u64 {
        self.pool(worker).map_or_else(|| self.experts.size(worker).bytes, |pool| pool.bytes)
    }

    /// The worker's own scratch memory, and what its pool has beyond the experts and the caches.
    pub(super) fn scratch_bytes(&self, worker: WorkerId, loaded: &Loaded) -> u64 {
        let Some(Pool { bytes, layout, .. }) = self.pool(worker) else { return loaded.scratch_bytes };
        loaded.scratch_bytes + bytes.saturating_sub(self.experts.size(worker).bytes + layout.caches.bytes())
    }

    /// The largest chunk of a prompt.
    pub(super) fn prefill_tokens(&self, layout: &Layout) -> usize {
        self.chunk_tokens.last().copied().unwrap_or(layout.geometry.window_tokens)
    }
}

/// The RAM that is available, and how much of it the plan may use.
pub(super) fn ram_bytes(settings: &Settings, machine: &Machine, layout: &Layout) -> (u64, u64) {
    let available = machine.ram_bytes.min(settings.test.ram_limit.map_or(u64::MAX, |limit| limit.0));
    let contexts = layout.parts.values().filter(|part| part.device.card.is_some()).count() as u64;
    // A window's embeddings are looked up in one buffer, and reach the card through another.
    let input_bytes =
        2 * (size_of::<f32>() * layout.geometry.window_tokens * layout.geometry.residual_width) as u64;
    let headroom = BASE_HEADROOM_BYTES
        + contexts * (CARD_HEADROOM_BYTES + input_bytes)
        + machine.ram_bytes / HEADROOM_DIVISOR;
    (available, available.min(machine.ram_bytes.saturating_sub(headroom)))
}

/// The expert caches, with `automatic` as the budget of those that are `auto`, and a store without a limit.
pub(super) fn sizing(settings: &Settings, spec: &Spec, layout: &Layout, automatic: Budget) -> Sizing {
    let budget = |part: &Assignment| match part.cache {
        CacheSize::Auto => automatic,
        CacheSize::Percent(percent) => Budget::Share(percent / 100.0),
        CacheSize::Bytes(bytes) => Budget::Bytes(bytes.0),
        CacheSize::Slots(slots) => Budget::Slots(slots),
    };
    let stages = (0..layout.geometry.stages).map(|stage| &layout.parts[&WorkerId::Stage(stage)]);
    Sizing {
        blob_bytes: spec.program.tables.banks.iter().map(|bank| bank.layout.bytes as u64).collect(),
        experts_per_bank: spec.experts,
        stages: stages.map(|part| StageSizing { banks: part.banks.clone(), budget: budget(part) }).collect(),
        peer: layout.parts.get(&WorkerId::Peer).map(budget),
        ram_bytes: u64::MAX,
        resident_ram: settings.resident_ram,
    }
}

impl Room {
    /// Fails if the trunk, the KV cache and the caches of a fixed size do not fit.
    pub(super) fn new(settings: &Settings, spec: &Spec, machine: &Machine, layout: &Layout) -> Result<Self> {
        let mut sizing = sizing(settings, spec, layout, Budget::Slots(0));
        let least = Plan::new(&sizing);
        let needs = |card| (least_bytes(spec, settings.kv, layout, card), slot_bytes(layout, card, &least));
        let reserve_bytes = settings.vram_reserve_mib << 20;
        for card in layout.cards() {
            let (fixed, slots) = needs(Some(card));
            CardNeeds { fixed, slots, reserve: reserve_bytes }.fit(card, layout.free_bytes(card))?;
        }

        let (ram_bytes, usable_bytes) = self::ram_bytes(settings, machine, layout);
        let ((fixed, slots), bulk) = (needs(None), layout.geometry.bulk_bytes());
        let needed = fixed + slots + bulk;
        ensure!(
            needed <= ram_bytes,
            "too little RAM: {} is needed ({} of trunk and KV cache, {} of expert cache, {} of mailboxes), \
             but {} is available",
            Bytes(needed),
            Bytes(fixed),
            Bytes(slots),
            Bytes(bulk),
            Bytes(ram_bytes)
        );
        sizing.ram_bytes = usable_bytes.saturating_sub(needed);
        let least = Plan::new(&sizing);
        let left_bytes = sizing.ram_bytes.saturating_sub(least.size(WorkerId::Cpu).bytes);
        Ok(Self {
            least,
            sizing,
            needs: layout
                .parts
                .values()
                .filter_map(|part| StageNeeds::new(spec, settings.kv, layout, part))
                .collect(),
            reserve_bytes,
            spare_bytes: settings.test.pool_spare.map(|spare| spare.0),
            ram_bytes,
            vision_ram_bytes: vision_ram_bytes(spec),
            model_context_tokens: spec.context_tokens,
            max_context: settings.max_context,
            parking: ParkingPlan::new(spec, settings.kv, settings.park_ram.0.min(left_bytes)),
        })
    }

    /// The store's size, if it holds every expert and so does not depend on the caches.
    pub fn whole_store_bytes(&self) -> Option<u64> {
        (!self.least.resident_ram()).then(|| self.least.size(WorkerId::Cpu).bytes)
    }

    /// Gives what is left of each card to its automatic caches, and lays out the stages' pools.
    pub fn fill(&self, layout: &Layout, loaded: &BTreeMap<WorkerId, Loaded>) -> Result<MemoryPlan> {
        let (mut sizing, budgets) = (self.sizing.clone(), self.automatic_budgets(layout, loaded)?);
        for (&worker, &bytes) in &budgets {
            match worker {
                WorkerId::Stage(stage) => sizing.stages[stage].budget = Budget::Bytes(bytes),
                _ => sizing.peer = Some(Budget::Bytes(bytes)),
            }
        }
        let mut experts = Plan::new(&sizing);
        let mut chunk_tokens = chunk_tokens(layout, &self.needs, &experts);
        let pool = |(stage, needs)| {
            let automatic_bytes = budgets.get(&WorkerId::Stage(stage)).copied();
            PoolSizing { stage, needs, automatic_bytes, chunk_tokens: &chunk_tokens }
                .lay_out(layout, &mut experts)
        };
        let pools: Vec<_> = self.needs.iter().enumerate().map(pool).collect();
        let fitting = pools.iter().map(|pool| pool.layout.workspaces_beside(0)).min();
        chunk_tokens.truncate(fitting.unwrap_or(0));
        Ok(MemoryPlan { experts, pools, chunk_tokens })
    }

    /// What each automatic cache may take: all that its requests can borrow, and a share of what is then left of its
    /// card, in proportion to the banks that it serves.
    fn automatic_budgets(
        &self,
        layout: &Layout,
        loaded: &BTreeMap<WorkerId, Loaded>,
    ) -> Result<BTreeMap<WorkerId, u64>> {
        let least_pools: Vec<_> = self.needs.iter().map(StageNeeds::least_pool_bytes).collect();
        let least_pool_bytes =
            |worker| if let WorkerId::Stage(stage) = worker { least_pools[stage] } else { 0 };
        let mut budgets = BTreeMap::new();
        for card in layout.cards().into_iter().map(Some).chain([None]) {
            let sharers = || layout.on(card).map(|(worker, _)| worker);
            let mut left_bytes = self.spare_bytes.unwrap_or(u64::MAX);
            if let Some(number) = card {
                // The worker that finished loading last has seen all the others' allocations.
                let free_bytes = sharers().map(|worker| loaded[&worker].free_bytes).min().unwrap_or(0);
                let taken_bytes: u64 = sharers().map(|worker| total_bytes(&loaded[&worker])).sum();
                let needs = CardNeeds {
                    fixed: taken_bytes + sharers().map(least_pool_bytes).sum::<u64>(),
                    slots: slot_bytes(layout, card, &self.least),
                    reserve: self.reserve_bytes,
                };
                left_bytes = left_bytes.min(needs.fit(number, taken_bytes + free_bytes)?);
            }
            let automatic = || layout.on(card).filter(|(_, part)| part.cache == CacheSize::Auto);
            let banks = |(worker, part): (WorkerId, &Assignment)| {
                (if worker == WorkerId::Peer { layout.geometry.banks } else { part.banks.len() }) as u64
            };
            for sharer in automatic() {
                let share_bytes = left_bytes / automatic().map(banks).sum::<u64>().max(1) * banks(sharer);
                budgets.insert(sharer.0, least_pool_bytes(sharer.0).saturating_add(share_bytes));
            }
        }
        Ok(budgets)
    }
}

/// The expert caches on one card, or on `host`.
pub(super) fn slot_bytes(layout: &Layout, card: Option<u32>, plan: &Plan) -> u64 {
    layout.on(card).map(|(worker, _)| plan.size(worker).bytes).sum()
}

/// The bytes of a card that automatic caches cannot have.
struct CardNeeds {
    fixed: u64,
    slots: u64,
    reserve: u64,
}

impl CardNeeds {
    /// Returns the bytes that are left over.
    fn fit(self, card: u32, available: u64) -> Result<u64> {
        let needed = self.fixed + self.slots + self.reserve;
        ensure!(
            needed <= available,
            "too little VRAM on card {card}: {} is needed ({} of trunk and KV cache, {} for --expert-cache, \
             {} for --vram-reserve-mib), but {} is available",
            Bytes(needed),
            Bytes(self.fixed),
            Bytes(self.slots),
            Bytes(self.reserve),
            Bytes(available)
        );
        Ok(available - needed)
    }
}
