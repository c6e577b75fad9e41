//! Qwen3.5 and Qwen3.6 MoE: the hybrid layers, each block behind a plain norm.

use super::hybrid::{self, Hybrid};
use super::{LayerLoader, Loader};
use crate::{Layer, Result, Spec};

const SIGMOID_GATE: bool = false;

pub(super) fn describe(model: &Loader) -> Result<Spec> {
    let hybrid = Hybrid::new(model, SIGMOID_GATE)?;
    hybrid.spec(model.norm_reader("output_norm")?, |layer| describe_layer(&hybrid, layer))
}

pub(super) fn add_draft(layer: &LayerLoader, spec: &mut Spec) -> Result<()> {
    let head = "nextn.shared_head_norm";
    let head = if layer.has(head) { layer.norm_reader(head)? } else { spec.output_reader.clone() };
    spec.draft = Some(hybrid::draft(layer, layer.tensor("nextn.hnorm", &[spec.hidden])?, head)?);
    spec.layers.push(describe_layer(&Hybrid::new(layer.model, SIGMOID_GATE)?, layer)?);
    Ok(())
}

fn describe_layer(hybrid: &Hybrid, layer: &LayerLoader) -> Result<Layer> {
    hybrid.layer(layer, [layer.norm_reader("attn_norm")?, layer.norm_reader("post_attention_norm")?])
}
