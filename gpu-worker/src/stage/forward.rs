//! A window's way through a stage's layers, for every device and architecture.

use anyhow::Result;
use terrace_scalar::Formats;

use super::streaming::Stream;
use super::trunk::{Layer, Mixer, Part, Reader, Trunk};
use crate::device::{Kind, Matrix, Ops};

fn formats_for(matrices: &[Matrix]) -> Formats {
    Formats::of(matrices.iter().map(|matrix| matrix.shape.ty))
}

impl Trunk {
    /// Panics on a draft pass without a draft layer.
    pub fn part(&self, kind: Kind) -> &Part {
        match kind {
            Kind::Main => &self.main,
            Kind::Draft | Kind::Trail => &self.draft.as_ref().expect("the stage has a draft layer").1,
        }
    }

    pub fn forward(&self, kind: Kind, ops: &mut dyn Ops, mut stream: Option<&mut Stream<'_>>) -> Result<()> {
        let part = self.part(kind);
        if let Some(stream) = &mut stream {
            stream.fetch_ahead(ops)?;
        }
        if let (Kind::Draft | Kind::Trail, Some((join, _))) = (kind, &self.draft) {
            ops.join(join)?;
        }
        for (place, layer) in part.layers.iter().enumerate() {
            layer.mix(ops, part.residual_scale)?;
            if kind == Kind::Trail {
                return Ok(());
            }
            layer.start_experts(ops, part.layers.get(place + 1))?;
            if let Some(stream) = &mut stream {
                stream.compute(ops, layer.index, &layer.experts)?;
            }
            ops.combine(layer.index, part.residual_scale)?;
        }
        let Some(head) = &part.head else { return ops.hand_over() };
        if ops.select_outputs()? {
            head.reader.read(ops, formats_for(&[head.matrix]))?;
            ops.logits(head.matrix, head.divisor)?;
        }
        Ok(())
    }
}

impl Reader {
    fn read(&self, ops: &mut dyn Ops, formats: Formats) -> Result<()> {
        let Some((down, up)) = &self.hyper else { return ops.norm(self.norm, formats) };
        ops.norm(self.norm, formats_for(down))?;
        ops.project(down)?;
        ops.squeeze(up.shape.cols, formats_for(&[*up]))?;
        ops.project(&[*up])?;
        ops.blend(formats)
    }
}

impl Layer {
    fn mix(&self, ops: &mut dyn Ops, scale: f32) -> Result<()> {
        if let Some((matrices, recall)) = &self.ngrams {
            ops.take_side(matrices[0].shape.cols, formats_for(matrices))?;
            ops.project(matrices)?;
            ops.recall(recall)?;
        }
        self.mixer_reader.read(ops, formats_for(&self.inputs))?;
        ops.project(&self.inputs)?;
        match &self.mixer {
            Mixer::Attention(attention) => ops.attend(attention, formats_for(&[self.output]))?,
            Mixer::DeltaNet(delta_net) => ops.recur(delta_net, formats_for(&[self.output]))?,
        }
        ops.project_onto_residual(self.output, scale)
    }

    /// Routes, and computes what the stage has at hand while its helpers compute the rest.
    fn start_experts(&self, ops: &mut dyn Ops, next: Option<&Self>) -> Result<()> {
        let forecast =
            next.map(|next| next.router).filter(|next| ops.forecasts() && next.shape == self.router.shape);
        let routers: Vec<_> = [self.router]
            .into_iter()
            .chain(forecast)
            .chain(self.shared.iter().map(|&(_, weight)| weight))
            .collect();
        let experts = [&self.experts].into_iter().chain(self.shared.iter().map(|(shared, _)| &shared.layout));
        let types = experts.flat_map(|layout| [layout.gate.ty, layout.up.ty]);
        self.moe_reader.read(ops, Formats::of(types.chain(routers.iter().map(|matrix| matrix.shape.ty))))?;
        ops.project(&routers)?;
        ops.route(self.index, &self.experts)?;
        ops.experts(&self.experts, None, self.shared.as_ref().map(|(shared, _)| shared))
    }
}
