//! What architectures share: GGUF's common keys and tensor names, checked against what the kernels can run.

use std::cell::RefCell;
use std::collections::HashSet;

use terrace_scalar::{ExpertLayout, GROUP_VALUES, Pairing, Shape};

use crate::gguf::FromValue;
use crate::{Attention, Error, Experts, Gguf, Layer, Mixer, Problem, Result, Rope, Spec, Tensor};

const MAX_EXPERTS: usize = 1024;
const MAX_EXPERTS_USED: usize = 16;
const HEAD_SIZES: [usize; 4] = [32, 64, 128, 256];

pub(super) struct Loader<'a> {
    gguf: &'a Gguf,
    architecture: &'a str,
    used: RefCell<HashSet<String>>,
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    pub head_size: usize,
    experts: usize,
}

impl<'a> Loader<'a> {
    pub(super) fn new(gguf: &'a Gguf, architecture: &'a str) -> Result<Self> {
        let used = RefCell::default();
        let keys =
            Self { gguf, architecture, used, hidden: 0, heads: 0, kv_heads: 0, head_size: 0, experts: 0 };
        let (hidden, heads) = (keys.size("embedding_length")?, keys.size("attention.head_count")?);
        let kv_heads = keys.get("attention.head_count_kv")?.unwrap_or(heads);
        let head_size = keys.get("attention.key_length")?.unwrap_or(hidden / heads);
        let value_size = keys.get("attention.value_length")?.unwrap_or(hidden / heads);
        let experts = keys.size("expert_count")?;

        keys.check_width("the hidden size", hidden)?;
        let divides = heads.is_multiple_of(kv_heads);
        keys.check(divides, "the number of KV heads", kv_heads, format!("a divisor of the {heads} heads"))?;
        keys.check(
            HEAD_SIZES.contains(&head_size),
            "the head size",
            head_size,
            format!("one of {HEAD_SIZES:?}"),
        )?;
        keys.check(
            value_size == head_size,
            "the head size of V",
            value_size,
            format!("that of K, {head_size}"),
        )?;
        keys.check(
            experts <= MAX_EXPERTS,
            "the number of experts",
            experts,
            format!("at most {MAX_EXPERTS}"),
        )?;
        Ok(Self { hidden, heads, kv_heads, head_size, experts, ..keys })
    }

    /// A value under the architecture's prefix.
    pub(super) fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.gguf.get(&self.prefixed(key))
    }

    pub(super) fn size(&self, key: &str) -> Result<usize> {
        let key = self.prefixed(key);
        let size: u32 = self.gguf.require(&key)?;
        self.check(size > 0, &key, size, "at least 1")?;
        Ok(size as usize)
    }

    /// A positive constant. Files write 0 for one that the model does not have.
    pub(super) fn factor_or(&self, key: &str, default: f32) -> Result<f32> {
        let factor = self.get(key)?.filter(|&factor| factor != 0.0).unwrap_or(default);
        self.check(factor.is_finite() && factor > 0.0, &self.prefixed(key), factor, "a positive number")?;
        Ok(factor)
    }

    /// The model with the layers that `layer` describes, and with every multiplier at 1.
    pub(super) fn spec(&self, layer: impl Fn(&LayerLoader) -> Result<Layer>) -> Result<Spec> {
        let (experts_used, most) = (self.size("expert_used_count")?, self.experts.min(MAX_EXPERTS_USED));
        self.check(
            experts_used <= most,
            "the number of experts used",
            experts_used,
            format!("at most {most}"),
        )?;

        let vocab = self.gguf.tensor("token_embd.weight")?.shape.rows;
        self.check(vocab > 0, "the vocabulary's size", vocab, "at least 1")?;
        let embedding = self.tensor("token_embd", &[vocab, self.hidden])?;
        let output = if self.gguf.has_tensor("output.weight") { "output" } else { "token_embd" };
        let layers = (0..self.size("block_count")?).map(|index| layer(&LayerLoader { model: self, index }));
        let file_stem = self.gguf.path().file_stem().unwrap_or_default().to_string_lossy();
        Ok(Spec {
            architecture: self.architecture.to_owned(),
            name: self.gguf.get("general.name")?.unwrap_or_else(|| file_stem.into_owned()),
            hidden: self.hidden,
            vocab,
            context_tokens: self.size("context_length")?,
            norm_epsilon: self.factor_or("attention.layer_norm_rms_epsilon", 1e-6)?,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_divisor: 1.0,
            experts: self.experts,
            experts_used,
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            embedding,
            output_norm: self.tensor("output_norm", &[self.hidden])?,
            output: self.tensor(output, &[vocab, self.hidden])?,
            layers: layers.collect::<Result<_>>()?,
        })
    }

    /// A tensor that the description left out, a bias for instance, would silently give wrong answers.
    pub(super) fn check_all_used(&self) -> Result<()> {
        match self.gguf.tensor_names().find(|&name| !self.used.borrow().contains(name)) {
            Some(name) => Err(self.error(Problem::UnusedTensor(name.to_owned()))),
            None => Ok(()),
        }
    }

    pub(super) fn error(&self, problem: Problem) -> Error {
        self.gguf.error(problem)
    }

    fn tensor(&self, stem: &str, dims: &[usize]) -> Result<Tensor> {
        let tensor = self.gguf.tensor(&format!("{stem}.weight"))?;
        if tensor.dims != dims {
            let Tensor { name: tensor, dims: found, .. } = tensor;
            return Err(self.error(Problem::WrongShape { tensor, found, expected: dims.to_vec() }));
        }
        self.used.borrow_mut().insert(tensor.name.clone());
        Ok(tensor)
    }

    fn rope(&self, pairing: Pairing) -> Result<Rope> {
        // A factor without a kind means linear scaling.
        let kind = self.get("rope.scaling.type")?.unwrap_or("linear");
        let factor = self.factor_or("rope.scaling.factor", self.factor_or("rope.scale_linear", 1.0)?)?;
        let unscaled = kind == "none" || (kind == "linear" && factor == 1.0);
        self.check(unscaled, "RoPE scaling", format!("{kind:?} by {factor}"), "off")?;

        let rotary: usize = self.get("rope.dimension_count")?.unwrap_or(self.head_size);
        let fits = rotary.is_multiple_of(2) && (2..=self.head_size).contains(&rotary);
        self.check(fits, "the rotary size", rotary, format!("even, and from 2 to {}", self.head_size))?;
        Ok(Rope { rotary, pairing, base: self.factor_or("rope.freq_base", 10_000.0)? })
    }

    fn prefixed(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn check(&self, holds: bool, what: &str, found: impl ToString, allowed: impl ToString) -> Result<()> {
        if holds { Ok(()) } else { Err(self.error(Problem::unsupported(what, found, allowed))) }
    }

    fn check_width(&self, what: &str, width: usize) -> Result<()> {
        self.check(width.is_multiple_of(GROUP_VALUES), what, width, format!("a multiple of {GROUP_VALUES}"))
    }
}

/// The tensors under `blk.INDEX`.
pub(super) struct LayerLoader<'a> {
    model: &'a Loader<'a>,
    index: usize,
}

impl LayerLoader<'_> {
    pub(super) fn tensor(&self, stem: &str, dims: &[usize]) -> Result<Tensor> {
        self.model.tensor(&format!("blk.{}.{stem}", self.index), dims)
    }

    /// Grouped-query attention with the usual scale, and no norms.
    pub(super) fn attention(&self, pairing: Pairing) -> Result<Attention> {
        let &Loader { hidden, heads, kv_heads, head_size, .. } = self.model;
        Ok(Attention {
            q: self.tensor("attn_q", &[heads * head_size, hidden])?,
            k: self.tensor("attn_k", &[kv_heads * head_size, hidden])?,
            v: self.tensor("attn_v", &[kv_heads * head_size, hidden])?,
            output: self.tensor("attn_output", &[hidden, heads * head_size])?,
            q_norm: None,
            k_norm: None,
            scale: (head_size as f64).powf(-0.5) as f32,
            rope: self.model.rope(pairing)?,
        })
    }

    /// The whole layer: `mixer`, then routed experts of the given width.
    pub(super) fn with_experts(&self, mixer: Mixer, width: usize) -> Result<Layer> {
        let &Loader { hidden, experts, .. } = self.model;
        self.model.check_width("the expert width", width)?;
        let gate = self.tensor("ffn_gate_exps", &[experts, width, hidden])?;
        let up = self.tensor("ffn_up_exps", &[experts, width, hidden])?;
        let down = self.tensor("ffn_down_exps", &[experts, hidden, width])?;
        let one = |stack: &Tensor| Shape { rows: stack.shape.rows / experts, ..stack.shape };
        Ok(Layer {
            mixer_norm: self.tensor("attn_norm", &[hidden])?,
            mixer,
            moe_norm: self.tensor("ffn_norm", &[hidden])?,
            router: self.tensor("ffn_gate_inp", &[experts, hidden])?,
            experts: Experts { layout: ExpertLayout::new(one(&gate), one(&up), one(&down)), gate, up, down },
        })
    }
}
