//! The memory plan in words, for the log.

use std::collections::BTreeMap;

use terrace_ids::{PAGE_TOKENS, WorkerId};
use terrace_protocol::Loaded;

use super::layout::{Layout, listing_order};
use super::memory::{MemoryPlan, Room};
use super::pool::CONVERSATION_TOKENS;
use crate::{Bytes, TokenLimit};

impl Room {
    /// A line for each worker, and one for the context.
    pub fn summary(
        &self,
        layout: &Layout,
        loaded: &BTreeMap<WorkerId, Loaded>,
        plan: &MemoryPlan,
    ) -> Vec<String> {
        let mut workers: Vec<_> = layout.parts.keys().copied().collect();
        workers.sort_by_key(|&worker| listing_order(worker));
        let describe = |worker| self.describe(worker, layout, &loaded[&worker], plan);
        workers.into_iter().map(describe).chain([self.describe_context(layout.context_tokens)]).collect()
    }

    pub fn warnings(&self, layout: &Layout, plan: &MemoryPlan) -> Vec<String> {
        let (in_file, mut warnings) = (plan.experts.in_file(), Vec::new());
        if in_file.places > 0 {
            warnings.push(format!(
                "{} experts ({}) fit in no memory and will be read from the model file, which is slow",
                in_file.places,
                Bytes(in_file.bytes)
            ));
        }
        if layout.context_tokens > self.model_context_tokens {
            let tokens = self.model_context_tokens;
            warnings
                .push(format!("--max-context is beyond the {tokens} tokens that the model was trained for"));
        }
        warnings
    }

    fn describe_context(&self, tokens: usize) -> String {
        let own = self.model_context_tokens;
        match self.max_context {
            TokenLimit::Tokens(_) => format!("context: {tokens} tokens (--max-context)"),
            TokenLimit::Auto if tokens == own => format!("context: {tokens} tokens, the model's own"),
            TokenLimit::Auto => format!(
                "context: {tokens} tokens of the model's {own}, to leave memory for the experts \
                 (--max-context sets it, and --kv int8 halves its cost)"
            ),
        }
    }

    fn describe(&self, worker: WorkerId, layout: &Layout, loaded: &Loaded, plan: &MemoryPlan) -> String {
        let (part, size, all) = (&layout.parts[&worker], plan.experts.size(worker), plan.experts.experts());
        let percent = 100.0 * size.places as f64 / all as f64;
        let experts = format!("{} of {all} experts ({percent:.0}%) in {}", size.places, Bytes(size.bytes));
        let device = match part.device.card {
            Some(card) => format!(
                "card {card} ({}, {} free)",
                part.device.info.name,
                Bytes(part.device.info.free_bytes)
            ),
            None if part.cores.threads == 1 => "host (1 thread)".into(),
            None => format!("host ({} threads)", part.cores.threads),
        };
        let contents = match worker {
            WorkerId::Cpu => {
                let resident = if plan.experts.resident_ram() { ", resident RAM" } else { "" };
                format!(
                    "store for {experts} of {} available{resident}, {}",
                    Bytes(self.ram_bytes),
                    self.parking.describe()
                )
            }
            WorkerId::Peer => format!("scratch {}, cache for {experts}", Bytes(loaded.scratch_bytes)),
            WorkerId::Stage(stage) => {
                let pool = &plan.pools[stage];
                let mut contents = format!(
                    "layers {} to {}, trunk {}, {} {}, scratch {}, cache for {experts}",
                    part.layers.start,
                    part.layers.end - 1,
                    Bytes(loaded.trunk_bytes),
                    if layout.state_slots > 0 { "KV and states" } else { "KV" },
                    Bytes(pool.layout.caches.bytes()),
                    Bytes(plan.scratch_bytes(worker, loaded))
                );
                if pool.experts_at_full_context < size.places {
                    contents += &format!(
                        ", which lends to the KV cache: it holds {} experts in a conversation of {} tokens, and {} at \
                         the full context",
                        pool.experts_in_conversation,
                        CONVERSATION_TOKENS.min(layout.context_tokens),
                        pool.experts_at_full_context
                    );
                }
                if let bytes @ 1.. = pool.layout.caches.ram_bytes() {
                    let tokens = layout.resident_pages * PAGE_TOKENS;
                    contents +=
                        &format!("; keys and values beyond {tokens} tokens in {} of RAM", Bytes(bytes));
                }
                if let Some(largest) = pool.layout.picture_workspaces.last() {
                    contents += &format!(
                        "; pictures of up to {} tokens, in {} while one is encoded and {} of RAM",
                        largest.tokens,
                        Bytes(largest.bytes),
                        Bytes(self.vision_ram_bytes)
                    );
                }
                contents + &format!("; prompts in chunks of up to {} tokens", plan.prefill_tokens(layout))
            }
        };
        format!("memory plan: {worker} on {device}: {contents}")
    }
}
