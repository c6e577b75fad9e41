//! A window's way through a stage's layers, for every device and architecture.

use anyhow::Result;
use terrace_scalar::Formats;

use super::streaming::Stream;
use super::trunk::Trunk;
use crate::device::Ops;

impl Trunk {
    pub fn forward(&self, ops: &mut dyn Ops, mut stream: Option<&mut Stream<'_>>) -> Result<()> {
        if let Some(stream) = &mut stream {
            stream.fetch_ahead(ops)?;
        }
        for (place, layer) in self.layers.iter().enumerate() {
            ops.norm(layer.mixer_norm, Formats::of(layer.qkv.map(|matrix| matrix.shape.ty)))?;
            ops.project(&layer.qkv)?;
            ops.attend(&layer.attention, Formats::of([layer.output.shape.ty]))?;
            ops.project_onto_residual(layer.output, self.residual_scale)?;

            let experts = &layer.experts;
            ops.norm(layer.moe_norm, Formats::of([layer.router.shape.ty, experts.gate.ty, experts.up.ty]))?;
            match self
                .layers
                .get(place + 1)
                .filter(|next| ops.forecasts() && next.router.shape == layer.router.shape)
            {
                Some(next) => ops.project(&[layer.router, next.router])?,
                None => ops.project(&[layer.router])?,
            }
            ops.route(layer.index, experts)?;
            ops.experts(experts, None)?;
            if let Some(stream) = &mut stream {
                stream.compute(ops, layer.index, experts)?;
            }
            ops.combine(layer.index, self.residual_scale)?;
        }
        match &self.head {
            Some(head) => ops.head(head.norm, head.matrix, head.divisor),
            None => ops.hand_over(),
        }
    }
}
