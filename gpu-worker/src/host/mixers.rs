//! The steps that look at earlier tokens, through a layer's pages or state slots.

use terrace_scalar::{Formats, Pairing};
use terrace_simd::{self as simd, Convolution, Rotary, Run};

use super::slice_at_mut;
use super::stage::Stage;
use super::steps::{norm_of, trunk_floats};
use crate::device::{Address, Attention, DeltaNet, Pass, Recall};

pub(super) struct Mixers<'a> {
    runs: &'a [Run<'a>],
    /// The last layer's turns, and what they were made from.
    rotary: Option<(Rotary, Pairing, &'a [f32])>,
}

/// The pages or slots of one layer, through the last that the window names.
///
/// # Safety
/// The numbers are from a pass, which was checked, and only one step uses the result.
unsafe fn through<'a, 'b, T: bytemuck::Pod>(
    start: Address,
    numbers: impl Iterator<Item = &'b u32>,
    values_each: usize,
) -> &'a mut [T] {
    let count = numbers.max().map_or(0, |&last| last as usize + 1);
    if count * values_each == 0 {
        return &mut [];
    }
    // SAFETY: by the caller's promise.
    unsafe { slice_at_mut(start, count * values_each) }
}

impl<'a> Mixers<'a> {
    pub fn new(pass: &Pass<'a>) -> Self {
        Self { runs: pass.runs, rotary: None }
    }

    fn slots(&self) -> impl Iterator<Item = &u32> {
        self.runs.iter().flat_map(|run| run.state.iter().chain(run.keep))
    }

    /// The projected rows are `tokens` of `width`.
    pub fn attend(
        &mut self,
        stage: &mut Stage,
        (tokens, width): (usize, usize),
        attention: &Attention,
        formats: Formats,
    ) {
        let Stage { kernels, heads, indexer, choice, input, projected, mixed, .. } = stage;
        let (pairing, frequencies) =
            (attention.pairing, trunk_floats(attention.frequencies, attention.rotary / 2));
        let (runs, projected) = (self.runs, &mut projected[..tokens * width]);
        self.rotary.take_if(|last| (last.1, last.2) != (pairing, frequencies));
        let made = || (Rotary::new(pairing, frequencies, runs), pairing, frequencies);
        let rotary = &self.rotary.get_or_insert_with(made).0;
        let pages = || runs.iter().flat_map(|run| run.pages);

        let choice = attention.indexer.zip(*indexer).map(|(layer, shape)| {
            let indexer = simd::Indexer {
                heads: shape.heads,
                block_tokens: shape.block_tokens,
                blocks: shape.blocks,
                q_norm: norm_of(layer.q_norm, shape.head_size),
                k_norm: norm_of(layer.k_norm, shape.head_size),
                rotary,
                runs,
            };
            // SAFETY: they are the pass's pages, of this layer.
            let cache = unsafe { through(layer.cache, pages(), indexer.page_floats()) };
            kernels.index(&indexer, (projected, width), cache, choice);
            &*choice
        });
        let step = simd::Attention {
            heads: *heads,
            q_norm: attention.q_norm.map(|norm| norm_of(norm, heads.size)),
            k_norm: attention.k_norm.map(|norm| norm_of(norm, heads.size)),
            rotary,
            scale: attention.scale,
            runs,
            width,
            choice,
        };
        // SAFETY: as above.
        let cache = unsafe { through(attention.cache, pages(), heads.page_bytes()) };
        let mixed = &mut mixed[..tokens * heads.queries * heads.size];
        kernels.attend(&step, projected, cache, mixed);
        kernels.prepare((mixed, heads.queries * heads.size), None, formats, input);
    }

    pub fn recur(&self, stage: &mut Stage, tokens: usize, layer: &DeltaNet, formats: Formats) {
        let Stage { kernels, delta_net, input, projected, mixed, .. } = stage;
        let shape = delta_net.expect("a model with DeltaNet layers has their shape");
        let weights = trunk_floats(layer.convolution, shape.channels() * shape.taps);
        let net = simd::DeltaNet {
            key_heads: shape.key_heads,
            convolution: Convolution { weights, taps: shape.taps, dilation: 1 },
            decay: trunk_floats(layer.decay, shape.value_heads),
            step_bias: trunk_floats(layer.step_bias, shape.value_heads),
            norm: norm_of(layer.norm, shape.head_size),
            sigmoid_gate: shape.sigmoid_gate,
        };
        // SAFETY: they are the pass's slots, of this layer.
        let slots = unsafe { through(layer.states, self.slots(), shape.state_floats()) };
        let width = shape.value_heads * shape.head_size;
        let mixed = &mut mixed[..tokens * width];
        kernels.recur(&net, (self.runs, projected), slots, mixed);
        kernels.prepare((mixed, width), None, formats, input);
    }

    pub fn recall(&self, stage: &mut Stage, layer: &Recall) {
        let Stage { board, kernels, residual, projected, .. } = stage;
        let (hidden, channels) =
            (board.geometry().hidden, board.geometry().streams * board.geometry().hidden);
        let weights = trunk_floats(layer.convolution, channels * layer.taps);
        let recall = simd::Recall {
            hidden,
            key_norm: norm_of(layer.key_norm, channels),
            query_norm: norm_of(layer.query_norm, channels),
            convolution_norm: norm_of(layer.convolution_norm, channels),
            convolution: Convolution { weights, taps: layer.taps, dilation: layer.dilation },
        };
        // SAFETY: they are the pass's slots, of this layer.
        let slots = unsafe { through(layer.states, self.slots(), recall.convolution.state_floats()) };
        kernels.recall(&recall, (self.runs, projected), slots, residual);
    }
}
