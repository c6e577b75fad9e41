//! The vision tower of Qwen3.5, Qwen3.6, Flash-Next and Qwen4: a plain vision transformer with 2-D RoPE, and a merger
//! that makes one token of two by two patches.

use std::sync::Arc;

use terrace_format::{GROUP_VALUES, TensorType};
use terrace_program::tower::{Dense, Epilogue, FullAttention, TOKEN_PATCHES, Tower};
use terrace_program::{ValueId, Vector};

use super::loader::Loader;
use crate::projector::TowerSource;
use crate::{Gguf, Problem, Projector, Result, Spec, Tensor};

const PROJECTOR_TYPE: &str = "qwen3vl_merger";
const MODELS: [&str; 2] = ["qwen35moe", "qwen4exp"];
const ROPE_BASE: f32 = 10_000.0;
/// For a file that does not say: 256 by 256.
const LEAST_PIXELS: usize = 1 << 16;
/// A card indexes a product's operands with 32 bits.
const MOST_WIDTH: usize = 1 << 14;

/// Refuses a model whose rotary positions have no rows and columns.
pub(crate) fn check_model(gguf: &Gguf, spec: &Spec) -> Result<()> {
    if MODELS.contains(&&*spec.architecture) {
        return Ok(());
    }
    Err(gguf.error(Problem::NoVision { found: spec.architecture.clone(), supported: MODELS.join(" and ") }))
}

/// `hidden` is the language model's.
pub(crate) fn build(gguf: &Gguf, hidden: usize) -> Result<Projector> {
    let file = &open(gguf)?;
    let (width, heads) =
        (file.size_in("embedding_length", 1..=MOST_WIDTH / 4)?, file.size("attention.head_count")?);
    let (patch, head_size, most) =
        (file.size_in("patch_size", 1..=64)?, width / heads, FullAttention::MOST_HEAD_VALUES);
    let own_hidden = file.size("projection_dim")?;
    file.check(
        own_hidden == hidden,
        "the width of its rows",
        own_hidden,
        format!("the model's hidden size, {hidden}"),
    )?;
    file.check_width("the tower's width", width)?;
    file.check(patch.is_multiple_of(8), "the side of a patch", patch, "a multiple of 8")?;
    let is_fit = head_size * heads == width && head_size.is_multiple_of(8) && head_size <= most;
    file.check(
        is_fit,
        "the size of a head",
        width as f32 / heads as f32,
        format!("a multiple of 8, up to {most}"),
    )?;
    file.check_one_of("the patches along a token's side", file.size_or("spatial_merge_size", 2)?, &[2])?;

    // A file in F32 is for comparisons, and keeps its precision.
    let planes = 1 + usize::from(gguf.tensor("v.blk.0.attn_qkv.weight")?.shape.ty == TensorType::F32);
    let epsilon = file.factor_or("attention.layer_norm_epsilon", 1e-6)?;
    let mut parts = Parts { file, tower: Tower::new(patch, planes), sources: Vec::new(), width, epsilon };
    let residual = parts.embed(patch)?;
    for layer in 0..file.size("block_count")? {
        parts.add_layer(residual, &format!("v.blk.{layer}"), head_size)?;
    }
    parts.add_merger(residual, hidden)?;
    file.check_used(|_| true)?;
    let least_pixels = file.size_or("image_min_pixels", LEAST_PIXELS)?;
    Ok(Projector { tower: Arc::new(parts.tower), least_pixels, sources: parts.sources })
}

fn open(gguf: &Gguf) -> Result<Loader<'_>> {
    let (file, architecture) =
        (Loader::of_keys(gguf, "clip.vision"), gguf.require::<&str>("general.architecture")?);
    if architecture != "clip" {
        return Err(gguf.error(Problem::NoProjector(architecture.into())));
    }
    let kind: &str = file.get("projector_type")?.map_or_else(|| gguf.require("clip.projector_type"), Ok)?;
    file.check(kind == PROJECTOR_TYPE, "the projector's type", format!("{kind:?}"), PROJECTOR_TYPE)?;
    Ok(file)
}

struct Parts<'a> {
    file: &'a Loader<'a>,
    tower: Tower,
    sources: Vec<TowerSource>,
    width: usize,
    epsilon: f32,
}

impl Parts<'_> {
    fn vector(&mut self, name: &str, dims: &[usize]) -> Result<Vector> {
        self.sources.push(TowerSource::Floats(self.file.named_tensor(name, dims)?));
        Ok(self.tower.vector(dims.iter().product::<usize>().next_multiple_of(GROUP_VALUES)))
    }

    /// The sum of `terms`, and the bias `STEM.bias`.
    fn affine_of(
        &mut self,
        stem: &str,
        terms: Vec<Tensor>,
        [rows, cols]: [usize; 2],
    ) -> Result<(Dense, Vector)> {
        let padded =
            self.tower.matrix(rows.next_multiple_of(GROUP_VALUES), cols.next_multiple_of(GROUP_VALUES));
        self.sources.push(TowerSource::Matrix { terms, cols, padded });
        Ok((padded, self.vector(&format!("{stem}.bias"), &[rows])?))
    }

    fn affine(&mut self, stem: &str, dims: [usize; 2]) -> Result<(Dense, Vector)> {
        self.affine_of(stem, vec![self.file.tensor(stem, &dims)?], dims)
    }

    fn norm(&mut self, stem: &str, input: ValueId, joins: bool) -> Result<ValueId> {
        let weights = self.vector(&format!("{stem}.weight"), &[self.width])?;
        let bias = self.vector(&format!("{stem}.bias"), &[self.width])?;
        Ok(self.tower.layer_norm(input, [weights, bias], self.epsilon, joins))
    }

    /// Returns the residual.
    fn embed(&mut self, patch: usize) -> Result<ValueId> {
        let (file, width) = (self.file, self.width);
        let channels = |key| file.list::<f32>(key, 3).map(|list| [list[0], list[1], list[2]]);
        let patches = self.tower.patches(channels("image_mean")?, channels("image_std")?);
        let side = file.rows("v.position_embd")?.isqrt().max(1);
        let table = self.vector("v.position_embd.weight", &[side * side, width])?;
        let residual = self.tower.positions(table, side);
        // The kernels are for two frames of a video, and a picture passes through both.
        let kernels = ["v.patch_embd.weight", "v.patch_embd.weight.1"].into_iter();
        let kernels =
            kernels.map(|name| file.named_tensor(name, &[width, 3, patch, patch])).collect::<Result<_>>()?;
        let embedding = self.affine_of("v.patch_embd", kernels, [width, 3 * patch * patch])?;
        self.tower.add_linear(residual, patches, embedding);
        Ok(residual)
    }

    fn add_layer(&mut self, residual: ValueId, layer: &str, head_size: usize) -> Result<()> {
        let (width, inner) = (self.width, self.file.size_in("feed_forward_length", 1..=MOST_WIDTH)?);
        let input = self.norm(&format!("{layer}.ln1"), residual, false)?;
        let qkv = self.affine(&format!("{layer}.attn_qkv"), [3 * width, width])?;
        let qkv = self.tower.linear(input, qkv, Epilogue::None);
        let pairs = head_size / 4;
        let frequencies = (0..pairs).map(|pair| ROPE_BASE.powf(pair as f32 / pairs as f32).recip());
        self.sources.push(TowerSource::Constant(frequencies.collect()));
        let frequencies = self.tower.vector(pairs);
        let mixed = self.tower.attention(qkv, frequencies);
        let out = self.affine(&format!("{layer}.attn_out"), [width, width])?;
        self.tower.add_linear(residual, mixed, out);

        let input = self.norm(&format!("{layer}.ln2"), residual, false)?;
        let up = self.affine(&format!("{layer}.ffn_up"), [inner, width])?;
        let activated = self.tower.linear(input, up, Epilogue::GeluTanh);
        let down = self.affine(&format!("{layer}.ffn_down"), [width, inner])?;
        self.tower.add_linear(residual, activated, down);
        Ok(())
    }

    fn add_merger(&mut self, residual: ValueId, hidden: usize) -> Result<()> {
        let (input, joined) = (self.norm("v.post_ln", residual, true)?, TOKEN_PATCHES * self.width);
        let first = self.affine("mm.0", [joined, joined])?;
        let activated = self.tower.linear(input, first, Epilogue::GeluErf);
        let second = self.affine("mm.2", [hidden, joined])?;
        self.tower.linear(activated, second, Epilogue::None);
        Ok(())
    }
}
