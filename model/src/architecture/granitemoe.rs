//! IBM Granite MoE: plain attention, and four multipliers in place of the usual constants.

use terrace_scalar::Pairing;

use super::Loader;
use crate::{Attention, Problem, Result, Spec};

pub(super) fn describe(model: &Loader) -> Result<Spec> {
    // In this family the key is a switch that turns the rotary embedding off.
    if model.get("rope.scaling.finetuned")? == Some(false) {
        return Err(model.error(Problem::unsupported("rope.scaling.finetuned", false, true)));
    }
    let expert_width = model.size("feed_forward_length")?;
    let spec = model.spec(model.norm_reader("output_norm")?, |layer| {
        // Converters reorder the rows of Q and K so that a rotated pair is adjacent.
        let attention = layer.attention(Pairing::Adjacent, false)?;
        let scale = model.factor_or("attention.scale", attention.scale)?;
        layer.plain(Attention { scale, ..attention }, expert_width)
    })?;
    Ok(Spec {
        embedding_scale: model.factor_or("embedding_scale", 1.0)?,
        residual_scale: model.factor_or("residual_scale", 1.0)?,
        logit_divisor: model.factor_or("logit_scale", 1.0)?,
        ..spec
    })
}
