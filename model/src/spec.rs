//! A model in the terms that every device runs. Architectures differ only in how they fill these in.
//!
//! ```text
//! x = embedding[token] * embedding_scale
//! for each layer:
//!     x += residual_scale * mixer(rms_norm(x) * mixer_norm)
//!     x += residual_scale * moe(rms_norm(x) * moe_norm)
//! logits = output * (rms_norm(x) * output_norm) / logit_divisor
//! ```
//!
//! `moe` takes the `experts_used` largest of the router's outputs, and weights those experts by the
//! softmax over the chosen outputs.

use terrace_scalar::{ExpertLayout, Pairing};

use crate::Tensor;

#[derive(Clone, Debug)]
pub struct Spec {
    pub architecture: String,
    pub name: String,
    pub hidden: usize,
    pub vocab: usize,
    /// The longest context that the model was trained for.
    pub context_tokens: usize,
    pub norm_epsilon: f32,
    pub embedding_scale: f32,
    pub residual_scale: f32,
    pub logit_divisor: f32,
    /// In each layer.
    pub experts: usize,
    pub experts_used: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub embedding: Tensor,
    pub output_norm: Tensor,
    /// The embedding itself, where the two are tied.
    pub output: Tensor,
    pub layers: Vec<Layer>,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub mixer_norm: Tensor,
    pub mixer: Mixer,
    pub moe_norm: Tensor,
    pub router: Tensor,
    pub experts: Experts,
}

/// The part of a layer that looks at earlier tokens.
#[derive(Clone, Debug)]
pub enum Mixer {
    Attention(Attention),
}

#[derive(Clone, Debug)]
pub struct Attention {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub output: Tensor,
    /// An RMS norm of each head, before it is rotated.
    pub q_norm: Option<Tensor>,
    pub k_norm: Option<Tensor>,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    pub rope: Rope,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// How many of a head's leading values are rotated.
    pub rotary: usize,
    pub pairing: Pairing,
    pub base: f32,
}

/// A layer's routed experts. Each tensor stacks the matrices of all experts.
#[derive(Clone, Debug)]
pub struct Experts {
    pub layout: ExpertLayout,
    pub gate: Tensor,
    pub up: Tensor,
    pub down: Tensor,
}

impl Layer {
    /// The layer's norm weights, which devices hold as f32.
    pub fn trunk_norms(&self) -> Vec<&Tensor> {
        let Mixer::Attention(attention) = &self.mixer;
        [&self.mixer_norm, &self.moe_norm]
            .into_iter()
            .chain(&attention.q_norm)
            .chain(&attention.k_norm)
            .collect()
    }

    /// The layer's matrices other than its experts, which devices hold tiled.
    pub fn trunk_matrices(&self) -> Vec<&Tensor> {
        let Mixer::Attention(attention) = &self.mixer;
        vec![&attention.q, &attention.k, &attention.v, &attention.output, &self.router]
    }

    /// What the layer takes on a device, without its experts and its KV cache.
    pub fn trunk_bytes(&self) -> usize {
        let norms = self.trunk_norms().into_iter().map(|norm| norm.shape.cols * size_of::<f32>());
        norms.chain(self.trunk_matrices().into_iter().map(|matrix| matrix.shape.tiled_bytes())).sum()
    }
}

impl Rope {
    /// Radians per position for each of the `rotary / 2` pairs. Every step rounds to f32 as in
    /// transformers, since a last bit here is multiplied by the position.
    pub fn frequencies(&self) -> Vec<f32> {
        let power = |pair: usize| f64::from(self.base).powf(((2 * pair) as f32 / self.rotary as f32).into());
        (0..self.rotary / 2).map(|pair| 1.0 / power(pair) as f32).collect()
    }
}
