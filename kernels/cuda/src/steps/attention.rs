//! Attention. A small window spreads its KV splits over the card; in a large one a block walks all splits of a tile.

use terrace_format::KvType;
use terrace_ids::PAGE_TOKENS;
use terrace_program::steps::{Attention, AttentionShape, Values};
use terrace_program::{Step, Tables};

use crate::args::{Activations, NormWeights, QueryTile, RopeArgs, Token};
use crate::lists::{FEWEST_BLOCKS, Tiling, WindowShape};
use crate::lowering::Lowering;
use crate::shared::shared;
use crate::unit::{Source, device_files};
use crate::{Ptr, Unit};

shared! {
    constants {
        /// The most warps in a block of `merge_splits`.
        MERGE_WARPS = 8;
    }

    struct AttentionArgs {
        tokens: Ptr<Token>,
        tiles: Ptr<QueryTile>,
        pages: Ptr<u32>,
        page_table: Ptr<u64>,
        q: Ptr<f32>,
        k: Ptr<f32>,
        /// Latent attention has the decoupled parts of Q and K in place of V.
        v: Ptr<f32>,
        q_rope: Ptr<f32>,
        k_rope: Ptr<f32>,
        q_norm: NormWeights,
        k_norm: NormWeights,
        v_norm: NormWeights,
        rope: RopeArgs,
        /// The query heads that a warp of `store_heads` takes.
        warp_heads: u32,
        /// Includes log2(e).
        scale: f32,
        /// A logit for each head, if the unit has SINKS.
        sinks: Ptr<f32>,
        /// The indexer's lists, if the unit has CHOSEN_BLOCKS.
        chosen: Ptr<u32>,
        /// Normalized, rotated and scaled, in the type that the products take.
        queries: Ptr<u8>,
        /// Room for `parts` partial results for each query.
        partials: Ptr<f32>,
        parts: u32,
        output: Activations,
    }
}

/// A warp of `store_heads` takes up to so many query heads, if each multiprocessor still gets this many warps.
const MOST_WARP_HEADS: usize = 8;
const FEWEST_HEAD_WARPS: usize = 48;

/// With fewer tokens than this, sparse attention reads its blocks from RAM in place, and needs no room for copies.
const SPARSE_FETCH_TOKENS: usize = 256;

/// Whether a large window takes the form of `device/staged_attention.cu`.
fn stages_pages(shape: AttentionShape, kv: KvType) -> bool {
    kv != KvType::F32 && !shape.is_latent() && shape.head_size <= 256
}

/// The queries in a tile of a small window. Latent attention has many for each of its large pages.
fn split_queries(shape: AttentionShape, kv: KvType) -> usize {
    // 32 queries of this size and their weights fill the 48 KiB of static shared memory to the byte.
    const MOST_KEY_SIZE: usize = 576;
    if shape.is_latent() && kv != KvType::F32 && shape.key_size() <= MOST_KEY_SIZE { 32 } else { 16 }
}

/// The queries in a tile of a large window: as many as the registers hold.
fn whole_queries(shape: AttentionShape, kv: KvType) -> usize {
    match kv {
        _ if stages_pages(shape, kv) => 128,
        KvType::F32 => 16,
        _ => (8192 / shape.key_size().next_power_of_two()).clamp(split_queries(shape, kv), 64),
    }
}

fn tiling(
    &Attention { shape, sliding_window, .. }: &Attention,
    tables: &Tables,
    kv: KvType,
    window: &WindowShape,
) -> Tiling {
    let most = whole_queries(shape, kv);
    let tile_queries = match window.is_small() {
        true => split_queries(shape, kv),
        false if stages_pages(shape, kv) => {
            (window.tokens * shape.heads / FEWEST_BLOCKS / 32 * 32).clamp(32, most)
        }
        false => most,
    };
    Tiling {
        group: shape.group(),
        tile_queries,
        sliding_pages: sliding_window.map_or(0, |_| tables.sliding_pages()),
    }
}

/// The distinct tilings that these steps need lists of.
pub fn tilings(steps: &[Step], tables: &Tables, kv: KvType, window: &WindowShape) -> Vec<Tiling> {
    let mut tilings = Vec::new();
    for step in steps {
        if let Step::Attention(step) = step
            && step.mask.is_none()
            && !tilings.contains(&tiling(step, tables, kv, window))
        {
            tilings.push(tiling(step, tables, kv, window));
        }
    }
    tilings
}

/// A query's partial result: its values, the softmax's maximum and sum, and padding.
fn partial_floats(shape: AttentionShape) -> usize {
    shape.head_size + 4
}

macro_rules! attention_files {
    () => {
        device_files!(
            "mma.cuh",
            "async_copy.cuh",
            "rope.cuh",
            "kv_cache.cuh",
            "kv_columns.cuh",
            "store_heads.cu",
            "attention.cu"
        )
    };
}

fn unit(Attention { shape, sinks, sliding_window, mask, .. }: Attention, kv: KvType) -> Unit {
    static SOURCE: Source = Source {
        name: "attention",
        declarations,
        text: concat!(attention_files!(), device_files!("staged_attention.cu")),
    };
    static SPARSE_SOURCE: Source = Source {
        name: "sparse_attention",
        declarations,
        text: concat!(attention_files!(), device_files!("sparse_attention.cu")),
    };
    let kv_bits = match kv {
        KvType::F32 => 32,
        KvType::F16 => 16,
        KvType::Int8 => 8,
    };
    let constants = vec![
        ("HEADS", shape.heads),
        ("KV_HEADS", shape.kv_heads),
        ("HEAD_SIZE", shape.head_size),
        ("DECOUPLED_SIZE", shape.decoupled_size),
        ("KEY_SIZE", shape.key_size()),
        ("SLIDING_WINDOW", sliding_window.unwrap_or(0)),
        ("GATED", shape.gated.into()),
        ("SINKS", sinks.is_some().into()),
        ("KV_BITS", kv_bits),
        ("PAGE_BYTES", shape.page().bytes(kv)),
        ("CHOSEN_BLOCKS", mask.map_or(0, |mask| mask.blocks)),
        ("BLOCK_TOKENS", mask.map_or(1, |mask| mask.block_tokens)),
        ("STAGES_PAGES", stages_pages(shape, kv).into()),
        ("SPLIT_QUERIES", split_queries(shape, kv)),
        ("WHOLE_QUERIES", whole_queries(shape, kv)),
        ("PARTIAL_FLOATS", partial_floats(shape)),
    ];
    if mask.is_some() {
        return Unit::new(
            &SPARSE_SOURCE,
            &["store_heads", "attend_chosen", "merge_splits", "merge_whole"],
            constants,
        );
    }
    Unit::new(
        &SOURCE,
        &["store_heads", "attend_splits", "attend_whole", "merge_splits", "merge_whole"],
        constants,
    )
}

impl Lowering<'_> {
    /// The first kernel. Returns its arguments, to which `attention` adds.
    pub(super) fn store_heads(&mut self, step: Attention) -> AttentionArgs {
        let (AttentionShape { heads, kv_heads, .. }, tokens) = (step.shape, self.shape.tokens);
        let (v, v_norm, q_rope, k_rope) = match step.values {
            Values::Own { v, norm } => (Some(v), norm, None, None),
            Values::Latent { q_rope, k_rope } => (None, None, Some(q_rope), Some(k_rope)),
        };
        let query_bytes = step.shape.key_size() * if self.kv == KvType::F32 { 4 } else { 2 };
        let warp_heads =
            (tokens * heads / (FEWEST_HEAD_WARPS * self.multiprocessors)).clamp(1, MOST_WARP_HEADS);
        let args = AttentionArgs {
            tokens: self.lists.tokens,
            page_table: self.page_table(step.cache),
            q: self.floats(step.q),
            k: self.floats(step.k),
            v: self.floats(v),
            q_rope: self.floats(q_rope),
            k_rope: self.floats(k_rope),
            q_norm: self.norm(step.q_norm),
            k_norm: self.norm(step.k_norm),
            v_norm: self.norm(v_norm),
            rope: self.rope(step.rope),
            warp_heads: warp_heads as u32,
            scale: step.scale * std::f32::consts::LOG2_E,
            queries: self.workspace.take(tokens * heads * query_bytes),
            ..AttentionArgs::default()
        };
        let warps = heads.div_ceil(warp_heads) + 2 * kv_heads;
        self.launch([unit(step, self.kv).launch("store_heads", [warps.div_ceil(4), tokens, 1], 128, args)]);
        args
    }

    pub fn attention(&mut self, step: Attention) {
        let stored = self.store_heads(step);
        let (unit, AttentionShape { heads, kv_heads, head_size, .. }) = (unit(step, self.kv), step.shape);
        let (tokens, values, tiling) =
            (self.shape.tokens, heads * head_size, tiling(&step, self.tables, self.kv, self.shape));
        let chosen_splits =
            step.mask.map(|mask| ((mask.blocks + 1) * mask.block_tokens).div_ceil(PAGE_TOKENS));
        let splits = self.limits.pages().min(chosen_splits.unwrap_or(usize::MAX));
        let is_staged = !self.shape.is_small() && step.mask.is_none() && stages_pages(step.shape, self.kv);
        let (tiles, parts) =
            (tiling.tiles(self.shape), if self.shape.is_small() { splits } else { (!is_staged).into() });
        let args = AttentionArgs {
            tiles: if step.mask.is_some() { Ptr::NULL } else { self.lists.tiles(tiling) },
            pages: if step.sliding_window.is_some() { self.lists.sliding_pages } else { self.lists.pages },
            sinks: self.vector(step.sinks),
            chosen: step.mask.map_or(Ptr::NULL, |mask| self.value(mask.value)),
            partials: self.workspace.take(tokens * heads * parts * partial_floats(step.shape)),
            parts: parts as u32,
            output: self.activations(step.out),
            ..stored
        };
        let seen = step.sliding_window.map_or(parts, |window| parts.min(window.div_ceil(PAGE_TOKENS) + 1));
        let fetches = !self.shape.is_small()
            && step.sliding_window.is_none()
            && (step.mask.is_none() || tokens >= SPARSE_FETCH_TOKENS);
        let args =
            if fetches { AttentionArgs { page_table: self.fetch_pages(step.cache), ..args } } else { args };
        let attend = if step.mask.is_some() {
            unit.launch("attend_chosen", [parts, kv_heads * tiling.group.div_ceil(16), tokens], 128, args)
        } else if self.shape.is_small() {
            let side_by_side = (2 * self.multiprocessors / (kv_heads * tiles)).max(8).min(seen);
            unit.launch("attend_splits", [kv_heads, side_by_side, tiles], 128, args)
        } else {
            let threads = if is_staged { 2 * whole_queries(step.shape, self.kv) } else { 128 };
            unit.launch("attend_whole", [kv_heads * tiles, 1, 1], threads, args)
        };
        self.launch([attend]);
        if self.shape.is_small() {
            let threads = seen.next_multiple_of(32).min(32 * MERGE_WARPS);
            self.launch([unit.launch("merge_splits", [values / 32, tokens, 1], threads, args)]);
        } else if !is_staged {
            self.launch([unit.by_fours("merge_whole", values, tokens, args)]);
        }
    }
}
