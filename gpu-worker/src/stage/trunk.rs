//! A stage's share of the model's dense weights on the device, with its KV cache and recurrent states.

use std::ops::Range;

use anyhow::Result;
use terrace_model::{self as model, Model, Spec};
use terrace_scalar::ExpertLayout;

use super::parking::Arrays;
use super::placer::{Capacity, Placer};
use crate::device::{Attention, DeltaNet, Device, Indexer, Join, Matrix, Norm, Recall, SharedExpert};
use crate::setup::mixer_matrices;
use crate::uploader::Uploader;

pub struct Trunk {
    pub main: Part,
    /// On the last stage of a model with a draft layer.
    pub draft: Option<(Join, Part)>,
    /// Of the pages, and of the states.
    pub arrays: [Arrays; 2],
}

/// A trunk's contents, and their sizes from a dry run. The host looks embeddings up, so they do not count.
pub struct TrunkPlan {
    pub layers: Range<usize>,
    pub capacity: Capacity,
    pub weight_bytes: usize,
    /// Of the pages and states.
    pub cache_bytes: usize,
    pub largest_upload_bytes: usize,
}

/// What one pass runs.
pub struct Part {
    pub layers: Vec<Layer>,
    pub residual_scale: f32,
    /// On the last stage.
    pub head: Option<Head>,
}

pub struct Layer {
    pub index: usize,
    /// The key and value matrices, and what follows them.
    pub ngrams: Option<([Matrix; 2], Recall)>,
    pub mixer_reader: Reader,
    pub inputs: Vec<Matrix>,
    pub mixer: Mixer,
    pub output: Matrix,
    pub moe_reader: Reader,
    pub router: Matrix,
    pub experts: ExpertLayout,
    /// With the row that gives its logit.
    pub shared: Option<(SharedExpert, Matrix)>,
}

pub enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

pub struct Reader {
    pub norm: Norm,
    /// A hyper-connection's matrices, down and up.
    pub hyper: Option<(Vec<Matrix>, Matrix)>,
}

pub struct Head {
    pub reader: Reader,
    pub matrix: Matrix,
    pub divisor: f32,
}

impl TrunkPlan {
    pub fn new(spec: &Spec, layers: Range<usize>, capacity: Capacity) -> Self {
        let mut placer = Placer::new(spec, capacity, [0; 2]);
        placer.trunk(layers.clone());
        let [weight_bytes, cache_bytes] = placer.ends().map(|end| end as usize);
        Self {
            layers,
            capacity,
            weight_bytes,
            cache_bytes,
            largest_upload_bytes: placer.largest_upload_bytes(),
        }
    }
}

impl Trunk {
    /// The plan is of this model.
    pub fn load(device: &dyn Device, uploader: &Uploader, model: &Model, plan: &TrunkPlan) -> Result<Self> {
        let starts = [device.allocate(plan.weight_bytes)?, device.allocate(plan.cache_bytes)?];
        let mut placer = Placer::new(model.spec(), plan.capacity, starts);
        let trunk = placer.trunk(plan.layers.clone());
        // SAFETY: the allocation is new, and a dry run of the same placements sized it.
        unsafe { placer.upload(uploader, model)? };
        Ok(trunk)
    }
}

impl Part {
    pub fn layers(&self) -> Range<usize> {
        let first = self.layers.first().map_or(0, |layer| layer.index);
        first..first + self.layers.len()
    }
}

impl<'a> Placer<'a> {
    fn trunk(&mut self, layers: Range<usize>) -> Trunk {
        let (spec, main_end) = (self.spec, self.spec.main_layers());
        let output = (layers.end >= main_end).then(|| self.matrix(&spec.output));
        let main = self.part(layers.start..layers.end.min(main_end), &spec.output_reader, output);
        let draft = spec.draft.as_ref().zip(main.head.as_ref()).map(|(draft, head)| {
            let join = Join {
                embedding_norm: self.norm(&draft.embedding_norm),
                output_norm: (spec.streams == 1).then_some(head.reader.norm),
                hidden_norm: self.norm(&draft.hidden_norm),
                matrix: self.matrix(&draft.join),
            };
            (join, self.part(main_end..spec.layers.len(), &draft.output_reader, output))
        });
        Trunk { main, draft, arrays: self.arrays.clone() }
    }

    fn part(&mut self, layers: Range<usize>, reader: &'a model::Reader, output: Option<Matrix>) -> Part {
        Part {
            layers: layers.map(|index| self.layer(index)).collect(),
            residual_scale: self.spec.residual_scale,
            head: output.map(|matrix| Head {
                reader: self.reader(reader),
                matrix,
                divisor: self.spec.logit_divisor,
            }),
        }
    }

    fn layer(&mut self, index: usize) -> Layer {
        let layer = &self.spec.layers[index];
        let (inputs, output) = mixer_matrices(&layer.mixer);
        Layer {
            index,
            ngrams: layer.ngrams.as_ref().map(|ngrams| self.ngrams(ngrams)),
            mixer_reader: self.reader(&layer.mixer_reader),
            inputs: inputs.into_iter().map(|tensor| self.matrix(tensor)).collect(),
            mixer: match &layer.mixer {
                model::Mixer::Attention(attention) => Mixer::Attention(self.attention(attention)),
                model::Mixer::DeltaNet(delta_net) => Mixer::DeltaNet(self.delta_net(delta_net)),
            },
            output: self.matrix(output),
            moe_reader: self.reader(&layer.moe_reader),
            router: self.matrix(&layer.router),
            experts: layer.experts.layout,
            shared: layer.shared.as_ref().map(|shared| {
                let expert = SharedExpert { layout: shared.expert.layout, blob: self.blob(&shared.expert) };
                (expert, self.matrix(&shared.weight))
            }),
        }
    }

    fn reader(&mut self, reader: &'a model::Reader) -> Reader {
        Reader {
            norm: self.norm(&reader.norm),
            hyper: reader.hyper.as_ref().map(|hyper| {
                (hyper.down.iter().map(|tensor| self.matrix(tensor)).collect(), self.matrix(&hyper.up))
            }),
        }
    }

    fn attention(&mut self, attention: &'a model::Attention) -> Attention {
        Attention {
            q_norm: attention.q_norm.as_ref().map(|tensor| self.norm(tensor)),
            k_norm: attention.k_norm.as_ref().map(|tensor| self.norm(tensor)),
            rotary: attention.rope.rotary,
            pairing: attention.rope.pairing,
            frequencies: self.frequencies(attention.rope),
            scale: attention.scale,
            cache: self.pages(self.capacity.page_bytes),
            indexer: attention.indexer.as_ref().map(|indexer| Indexer {
                q_norm: self.norm(&indexer.q_norm),
                k_norm: self.norm(&indexer.k_norm),
                cache: self.pages(self.capacity.index_page_bytes),
            }),
        }
    }

    fn delta_net(&mut self, delta_net: &'a model::DeltaNet) -> DeltaNet {
        DeltaNet {
            convolution: self.floats(&delta_net.convolution),
            decay: self.floats(&delta_net.decay),
            step_bias: self.floats(&delta_net.step_bias),
            norm: self.norm(&delta_net.norm),
            states: self.states(self.spec.delta_net.map_or(0, |shape| shape.state_floats())),
        }
    }

    fn ngrams(&mut self, ngrams: &'a model::Ngrams) -> ([Matrix; 2], Recall) {
        let recall = Recall {
            key_norm: self.norm(&ngrams.key_norm),
            query_norm: self.norm(&ngrams.query_norm),
            convolution_norm: self.norm(&ngrams.convolution_norm),
            convolution: self.floats(&ngrams.convolution),
            taps: ngrams.taps,
            dilation: ngrams.dilation,
            states: self.states((ngrams.taps - 1) * ngrams.dilation * self.spec.streams * self.spec.hidden),
        };
        ([&ngrams.key, &ngrams.value].map(|tensor| self.matrix(tensor)), recall)
    }
}
