//! A stage's share of the model's dense weights, and its KV cache, on the device.

use std::ops::Range;

use anyhow::Result;
use terrace_model::{Mixer, Model, Spec, Tensor};
use terrace_scalar::ExpertLayout;

use crate::device::{Address, Attention, Device, Matrix, Norm};
use crate::uploader::{Upload, Uploader};

const ALIGN_BYTES: usize = 256;
const UPLOAD_BYTES: usize = 2 << 20;

pub struct Trunk {
    pub layers: Vec<Layer>,
    pub residual_scale: f32,
    /// On the last stage.
    pub head: Option<Head>,
}

pub struct Layer {
    pub index: usize,
    pub mixer_norm: Norm,
    pub qkv: [Matrix; 3],
    pub attention: Attention,
    pub output: Matrix,
    pub moe_norm: Norm,
    pub router: Matrix,
    pub experts: ExpertLayout,
}

pub struct Head {
    pub norm: Norm,
    pub matrix: Matrix,
    pub divisor: f32,
}

enum Source<'a> {
    Floats(&'a Tensor),
    Frequencies(terrace_model::Rope),
    Tiles(&'a Tensor, Range<usize>),
}

/// Hands out addresses in one allocation, and notes what belongs at each.
struct Placer<'a> {
    next: Address,
    epsilon: f32,
    uploads: Vec<Upload<Source<'a>>>,
}

impl<'a> Placer<'a> {
    fn take(&mut self, bytes: usize) -> Address {
        let at = self.next;
        self.next += bytes.next_multiple_of(ALIGN_BYTES) as u64;
        at
    }

    fn place(&mut self, floats: usize, what: Source<'a>) -> Address {
        let to = self.take(4 * floats);
        self.uploads.push(Upload { to, bytes: 4 * floats, what });
        to
    }

    fn norm(&mut self, tensor: &'a Tensor) -> Norm {
        Norm { weights: self.place(tensor.shape.cols, Source::Floats(tensor)), epsilon: self.epsilon }
    }

    fn matrix(&mut self, tensor: &'a Tensor) -> Matrix {
        let shape = tensor.shape;
        let (at, step) = (self.take(shape.tiled_bytes()), (UPLOAD_BYTES / shape.tile_bytes()).max(1));
        self.uploads.extend((0..shape.tiles()).step_by(step).map(|first| {
            let tiles = first..shape.tiles().min(first + step);
            let (to, bytes) = (at + (first * shape.tile_bytes()) as u64, tiles.len() * shape.tile_bytes());
            Upload { to, bytes, what: Source::Tiles(tensor, tiles) }
        }));
        Matrix { shape, at }
    }

    fn trunk(
        &mut self,
        spec: &'a Spec,
        layers: Range<usize>,
        caches: impl Iterator<Item = Address>,
    ) -> Trunk {
        let is_last = layers.end == spec.layers.len();
        let layers = layers.zip(caches).map(|(index, cache)| {
            let layer = &spec.layers[index];
            let Mixer::Attention(mixer) = &layer.mixer;
            Layer {
                index,
                mixer_norm: self.norm(&layer.mixer_norm),
                qkv: [&mixer.q, &mixer.k, &mixer.v].map(|tensor| self.matrix(tensor)),
                attention: Attention {
                    q_norm: mixer.q_norm.as_ref().map(|tensor| self.norm(tensor)),
                    k_norm: mixer.k_norm.as_ref().map(|tensor| self.norm(tensor)),
                    rotary: mixer.rope.rotary,
                    pairing: mixer.rope.pairing,
                    frequencies: self.place(mixer.rope.rotary / 2, Source::Frequencies(mixer.rope)),
                    scale: mixer.scale,
                    cache,
                },
                output: self.matrix(&mixer.output),
                moe_norm: self.norm(&layer.moe_norm),
                router: self.matrix(&layer.router),
                experts: layer.experts.layout,
            }
        });
        Trunk {
            layers: layers.collect(),
            residual_scale: spec.residual_scale,
            head: is_last.then(|| Head {
                norm: self.norm(&spec.output_norm),
                matrix: self.matrix(&spec.output),
                divisor: spec.logit_divisor,
            }),
        }
    }
}

impl Trunk {
    /// Without the KV cache. Embeddings are not among them: the host looks those up.
    pub fn bytes(spec: &Spec, layers: Range<usize>) -> usize {
        let mut placer = Placer { next: 0, epsilon: spec.norm_epsilon, uploads: Vec::new() };
        placer.trunk(spec, layers, std::iter::repeat(0));
        placer.next as usize
    }

    /// With `cache_bytes` of KV cache for each layer.
    pub fn load(
        device: &dyn Device,
        model: &Model,
        layers: Range<usize>,
        cache_bytes: usize,
    ) -> Result<Self> {
        let spec = model.spec();
        let caches = (device.allocate(layers.len() * cache_bytes)?..).step_by(cache_bytes);
        let next = device.allocate(Self::bytes(spec, layers.clone()))?;
        let mut placer = Placer { next, epsilon: spec.norm_epsilon, uploads: Vec::new() };
        let trunk = placer.trunk(spec, layers, caches);

        let largest_bytes = placer.uploads.iter().map(|upload| upload.bytes).fold(0, usize::max);
        let fill = |source: &Source<'_>, bytes: &mut [u8]| {
            match source {
                Source::Floats(tensor) => bytes.copy_from_slice(bytemuck::cast_slice(&model.floats(tensor))),
                Source::Frequencies(rope) => bytes.copy_from_slice(bytemuck::cast_slice(&rope.frequencies())),
                Source::Tiles(tensor, tiles) => model.read_tiled(tensor, tiles.clone(), bytes)?,
            }
            Ok(())
        };
        // SAFETY: the placer gave out disjoint parts of a new allocation, which its dry run sized.
        unsafe { Uploader::new(device, largest_bytes)?.upload(&placer.uploads, fill)? };
        Ok(trunk)
    }

    pub fn layers(&self) -> Range<usize> {
        let first = self.layers.first().map_or(0, |layer| layer.index);
        first..first + self.layers.len()
    }
}
