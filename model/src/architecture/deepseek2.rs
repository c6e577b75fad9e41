//! DeepSeek's layers, as GLM-4.7-Flash has them: multi-head latent attention, dense layers first, and a draft layer.
//!
//! A position keeps one *latent*, of which each head's key and value are linear functions. So that the cache can hold
//! the latent alone, the keys' matrices are applied to the queries instead, and the values' to attention's results.

use terrace_format::Pairing;
use terrace_program::steps::{Attention, AttentionShape, RmsNorm, Values};
use terrace_program::{CacheKind, Rows, ValueId};

use super::assembly::Assembly;
use super::attention::HEAD_SIZES;
use super::draft;
use super::loader::Loader;
use super::moe::MoeKind;
use super::rope::Rotation;
use super::scope::Scope;
use crate::Result;

/// A card's shared memory holds a tile of queries of the largest latent with this much more.
const MOST_ROTATED: usize = 64;
/// The model's code leaves the latents' norms at this, whatever its other norms have.
const LATENT_EPSILON: f32 = 1e-6;

pub(super) fn build(file: &Loader) -> Result<Assembly> {
    Assembly::new(file, 1)?.with_layers(file, |layer, _| add_layer(layer))
}

pub(super) fn add_draft(main: &Loader, layer: &mut Scope, _index: usize) -> Result<()> {
    draft::add_plain(main, layer, add_layer)
}

fn add_layer(layer: &mut Scope) -> Result<()> {
    // GLM's files do not say how the router scores, but only a sigmoid router has this bias.
    let has_bias = layer.file.gguf.tensor_names().any(|name| name.ends_with("exp_probs_b.bias"));
    let (latent, moe) = (Latent::new(layer.file)?, MoeKind::from_keys(layer.file, has_bias)?);
    layer.pre_norm_block("attn_norm", |layer, x| latent.attention(layer, x))?;
    layer.pre_norm_block("ffn_norm", |layer, x| layer.moe_or_dense(x, moe))
}

struct Latent {
    /// Its head size is the latent's.
    shape: AttentionShape,
    /// Of a head in the model's own terms: the part of a query that RoPE leaves alone, and a value.
    unrotated_size: usize,
    value_size: usize,
    /// The size of the queries' own latent, or 0 if they have none.
    query_rank: usize,
    rotation: Rotation,
}

impl Latent {
    fn new(file: &Loader) -> Result<Self> {
        let (rank, rotated) =
            (file.size("attention.kv_lora_rank")?, file.size_in("rope.dimension_count", 2..=MOST_ROTATED)?);
        file.check_one_of("the latent's size", rank, &HEAD_SIZES)?;
        let (query_size, value_size) =
            (file.size("attention.key_length_mla")?, file.size("attention.value_length_mla")?);
        file.check(
            query_size > rotated,
            "the head size",
            query_size,
            format!("above the rotary size, {rotated}"),
        )?;
        let query_rank = file.get("attention.q_lora_rank")?.unwrap_or(0);
        file.check_width("the unrotated part of a head", query_size - rotated)?;
        file.check_width("the head size of V", value_size)?;
        file.check_width("the size of the queries' latent", query_rank)?;
        let mut rotation = Rotation::new(file, rotated)?;
        rotation.pairing = Pairing::Adjacent;
        let shape = AttentionShape { decoupled_size: rotated, ..AttentionShape::new(file.heads, 1, rank) };
        Ok(Self { shape, unrotated_size: query_size - rotated, value_size, query_rank, rotation })
    }

    fn attention(&self, layer: &mut Scope, input: ValueId) -> Result<ValueId> {
        let &Self { shape, unrotated_size, value_size, query_rank, .. } = self;
        let AttentionShape { heads, head_size: rank, decoupled_size, .. } = shape;
        let [k, k_rope] = layer.project_rows("attn_kv_a_mqa", [rank, decoupled_size], input)?;
        let (stem, input) = if query_rank == 0 {
            ("attn_q", input)
        } else {
            let latent = layer.project("attn_q_a", input, query_rank)?;
            let norm = latent_norm(layer, "attn_q_a_norm", query_rank)?;
            ("attn_q_b", layer.model.builder.norm(latent, norm))
        };
        let [unrotated, q_rope] =
            layer.project_interleaved(stem, heads, [&[unrotated_size], &[decoupled_size]], input)?;
        let keys = layer.model.matrix(layer.tensor("attn_k_b", &[heads, rank, unrotated_size])?);
        let values = layer.model.matrix(layer.tensor("attn_v_b", &[heads, value_size, rank])?);

        let (k_norm, rope) = (latent_norm(layer, "attn_kv_a_norm", rank)?, self.rotation.add_to(layer.model));
        let builder = &mut layer.model.builder;
        let step = Attention {
            q: builder.project_heads(unrotated, keys),
            k,
            values: Values::Latent { q_rope, k_rope },
            shape,
            q_norm: None,
            k_norm: Some(k_norm),
            rope,
            scale: ((unrotated_size + decoupled_size) as f32).sqrt().recip() * self.rotation.score_gain,
            sinks: None,
            sliding_window: None,
            mask: None,
            cache: builder.cache(CacheKind::Paged, shape.page()),
            out: builder.activations(Rows::Tokens, heads * rank),
        };
        builder.push(step);
        let results = builder.project_heads(step.out, values);
        layer.project("attn_output", results, layer.file.hidden)
    }
}

fn latent_norm(layer: &mut Scope, stem: &str, size: usize) -> Result<RmsNorm> {
    Ok(RmsNorm { epsilon: LATENT_EPSILON, ..layer.norm(stem, size)? })
}
