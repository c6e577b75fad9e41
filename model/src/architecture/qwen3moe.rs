//! Qwen3 MoE: attention with a norm on each head of Q and K.

use super::Loader;
use crate::{Result, Spec};

pub(super) fn describe(model: &Loader) -> Result<Spec> {
    let expert_width = model.size("expert_feed_forward_length")?;
    model.spec(model.norm_reader("output_norm")?, |layer| {
        layer.plain(layer.normed_attention(false)?, expert_width)
    })
}
