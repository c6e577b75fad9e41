//! Qwen3 MoE: attention with a norm on each head of Q and K.

use terrace_scalar::Pairing;

use super::Loader;
use crate::{Attention, Mixer, Result, Spec};

pub(super) fn describe(model: &Loader) -> Result<Spec> {
    let expert_width = model.size("expert_feed_forward_length")?;
    model.spec(|layer| {
        let attention = Attention {
            q_norm: Some(layer.tensor("attn_q_norm", &[model.head_size])?),
            k_norm: Some(layer.tensor("attn_k_norm", &[model.head_size])?),
            ..layer.attention(Pairing::Halves)?
        };
        layer.with_experts(Mixer::Attention(attention), expert_width)
    })
}
