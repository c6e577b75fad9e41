//! The memory plan for a stated machine, from the model's header alone. No worker starts and no card is opened.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use serde::Serialize;
use terrace_device::GRAPH_BYTES;
use terrace_ids::WorkerId;
use terrace_model::Model;
use terrace_protocol::{DeviceInfo, Loaded};

use super::context::lay_out;
use super::footprint::{footprint, total_bytes};
use super::layout::{Assignment, Opened, listing_order};
use crate::{Device, Machine, Settings};

pub struct Hardware {
    /// By CUDA ordinal.
    pub cards: BTreeMap<u32, Card>,
    pub machine: Machine,
}

#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    pub total_bytes: u64,
    /// What is free once the worker's CUDA context exists.
    pub free_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct Estimate {
    pub context_tokens: usize,
    /// The longest context that the model was trained for.
    pub model_context_tokens: usize,
    /// The largest chunk of a prompt.
    pub prefill_tokens: usize,
    /// The stages in order, then the peer, then the cpu-worker, whose experts are the store in RAM.
    pub workers: Vec<WorkerEstimate>,
    /// All of the model's routed experts.
    pub experts: u64,
    /// The experts that fit in no memory, and are read from the model file.
    pub file_experts: u64,
    pub file_bytes: u64,
    /// The most RAM that parked KV pages and recurrent states take, and the tokens that it holds.
    pub parking_bytes: u64,
    pub parking_tokens: usize,
    /// The RAM through which the workers exchange activations.
    pub mailbox_bytes: u64,
    /// The RAM for the vision tower's weights, and for pictures' embeddings.
    pub vision_bytes: u64,
    /// What `serve` would log at start-up.
    pub summary: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct WorkerEstimate {
    pub name: String,
    /// `None` is the CPU.
    pub card: Option<u32>,
    /// Empty unless the worker is a stage.
    pub layers: Range<usize>,
    pub trunk_bytes: u64,
    /// When it is full, with the recurrent states. `kv_ram_bytes` is the part that is not resident, and comes on top.
    pub kv_bytes: u64,
    pub kv_ram_bytes: u64,
    /// What is set aside for activations and staging on a card. The allowance for CUDA graphs is not included.
    pub scratch_bytes: u64,
    /// While nothing is lent.
    pub experts: u64,
    pub expert_bytes: u64,
    /// While one request decodes: at `CONVERSATION_TOKENS`, and with the whole context.
    pub experts_in_conversation: u64,
    pub experts_at_full_context: u64,
    /// All that it takes of its device. That is less than the sum above if the KV cache borrows from the experts.
    pub total_bytes: u64,
}

/// Fails as `serve` would on that hardware, with "too little VRAM" or "too little RAM".
pub fn estimate(settings: &Settings, model: &Model, hardware: &Hardware) -> Result<Estimate> {
    settings.check()?;
    let spec = model.spec();
    let (layout, room) = lay_out(settings, spec, &hardware.machine, &hardware.open(settings)?)?;
    let needs = |part: &Assignment| footprint(spec, settings.kv, &layout, part);
    let load = |(&worker, part): (&WorkerId, &Assignment)| {
        let free_bytes = part.device.card.map_or(0, |card| {
            let taken_bytes: u64 = layout.on(Some(card)).map(|(_, part)| total_bytes(&needs(part))).sum();
            layout.free_bytes(card).saturating_sub(taken_bytes + GRAPH_BYTES)
        });
        (worker, Loaded { free_bytes, ..needs(part) })
    };
    let loaded: BTreeMap<_, _> = layout.parts.iter().map(load).collect();
    let plan = room.fill(&layout, &loaded)?;
    let experts = &plan.experts;
    let mut workers: Vec<_> = layout.parts.iter().collect();
    workers.sort_by_key(|(worker, _)| listing_order(**worker));
    let describe = |(&worker, part): (&WorkerId, &Assignment)| {
        let pool = plan.pool(worker);
        let (caches, size) = (pool.map(|pool| pool.layout.caches).unwrap_or_default(), experts.size(worker));
        WorkerEstimate {
            name: worker.to_string(),
            card: part.device.card,
            layers: part.layers.clone(),
            trunk_bytes: loaded[&worker].trunk_bytes,
            kv_bytes: caches.bytes(),
            kv_ram_bytes: caches.ram_bytes(),
            scratch_bytes: plan.scratch_bytes(worker, &loaded[&worker]),
            experts: size.places,
            expert_bytes: size.bytes,
            experts_in_conversation: pool.map_or(size.places, |pool| pool.experts_in_conversation),
            experts_at_full_context: pool.map_or(size.places, |pool| pool.experts_at_full_context),
            total_bytes: total_bytes(&loaded[&worker]) + plan.pool_bytes(worker),
        }
    };
    Ok(Estimate {
        context_tokens: layout.context_tokens,
        model_context_tokens: spec.context_tokens,
        prefill_tokens: plan.prefill_tokens(&layout),
        workers: workers.into_iter().map(describe).collect(),
        experts: experts.experts(),
        file_experts: experts.in_file().places,
        file_bytes: experts.in_file().bytes,
        parking_bytes: room.parking.bytes,
        parking_tokens: room.parking.pages * terrace_ids::PAGE_TOKENS,
        mailbox_bytes: layout.geometry.bulk_bytes(),
        vision_bytes: room.vision_ram_bytes,
        summary: room.summary(&layout, &loaded, &plan),
        warnings: room.warnings(&layout, &plan),
    })
}

impl Hardware {
    /// Each worker's device. `auto` is the first card, or the CPU if there is none.
    pub(super) fn open(&self, settings: &Settings) -> Result<BTreeMap<WorkerId, Opened>> {
        let open = |(worker, device)| {
            let number = match device {
                Device::Auto => self.cards.keys().next().copied(),
                Device::Card(number) => Some(number),
                Device::Host => None,
            };
            let Some(number) = number else { return Ok((worker, Opened::default())) };
            let Card { name, total_bytes, free_bytes } =
                self.cards.get(&number).with_context(|| format!("there is no card {number}"))?.clone();
            let info = DeviceInfo { name, total_bytes, free_bytes, ..DeviceInfo::default() };
            Ok((worker, Opened { card: Some(number), info }))
        };
        settings.worker_devices().map(open).collect()
    }
}
