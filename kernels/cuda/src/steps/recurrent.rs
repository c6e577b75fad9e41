//! Gated DeltaNet and the n-gram mix.

use terrace_program::CacheId;
use terrace_program::steps::{Convolution, DeltaNetShape, GatedDeltaNet, NgramMix};

use crate::args::{Activations, NORM_THREADS, NormWeights, Sequence, Token, WindowDescriptor};
use crate::lowering::Lowering;
use crate::shared::shared;
use crate::unit::{Source, device_files};
use crate::{Ptr, Unit};

shared! {
    constants {
        DELTA_THREADS = 64;
    }

    struct ConvolutionArgs {
        inputs: Ptr<f32>,
        weights: Ptr<f32>,
        page_table: Ptr<u64>,
        /// Where in a state its last inputs start, in floats.
        history_at: u32,
        channels: u32,
        taps: u32,
        dilation: u32,
    }

    struct DeltaArgs {
        window: Ptr<WindowDescriptor>,
        tokens: Ptr<Token>,
        sequences: Ptr<Sequence>,
        convolution: ConvolutionArgs,
        gate: Ptr<f32>,
        beta: Ptr<f32>,
        alpha: Ptr<f32>,
        decay: Ptr<f32>,
        step_bias: Ptr<f32>,
        norm: NormWeights,
        sigmoid_gate: u32,
        /// Where in a state slot its drafts start, in floats.
        drafts_at: u32,
        /// For each token: q, k and v; each value head's decay and beta; and the heads' results.
        convolved: Ptr<f32>,
        rates: Ptr<f32>,
        results: Ptr<f32>,
        output: Activations,
    }

    struct NgramArgs {
        tokens: Ptr<Token>,
        convolution: ConvolutionArgs,
        residual: Ptr<f32>,
        keys: Ptr<f32>,
        values: Ptr<f32>,
        key_norm: NormWeights,
        query_norm: NormWeights,
        convolution_norm: NormWeights,
    }
}

impl Lowering<'_> {
    fn convolution(
        &self,
        convolution: Convolution,
        inputs: Ptr<f32>,
        cache: CacheId,
        history_at: usize,
    ) -> ConvolutionArgs {
        ConvolutionArgs {
            inputs,
            weights: self.vector(convolution.weights),
            page_table: self.page_table(cache),
            history_at: history_at as u32,
            channels: convolution.channels() as u32,
            taps: convolution.taps as u32,
            dilation: convolution.dilation as u32,
        }
    }

    pub fn gated_delta_net(&mut self, step: GatedDeltaNet) {
        static SOURCE: Source = Source {
            name: "delta_net",
            declarations,
            text: device_files!("convolution.cuh", "delta_net.cu"),
        };
        let DeltaNetShape { key_heads, value_heads, head_size, grouped } = step.shape;
        // The rows of a state that eight lanes have registers for.
        let prompt_rows = (512 / head_size).clamp(1, 4);
        let unit = Unit::new(
            &SOURCE,
            &["prepare_delta", "step_delta", "step_delta_prompt", "gate_delta"],
            vec![
                ("DELTA_KEY_HEADS", key_heads),
                ("DELTA_VALUE_HEADS", value_heads),
                ("DELTA_SIZE", head_size),
                ("DELTA_ROWS", prompt_rows),
                ("DELTA_GROUPED", grouped.into()),
                ("DRAFT_FLOATS", step.shape.draft_floats()),
            ],
        );
        let (tokens, channels, values) = (self.shape.tokens, step.shape.channels(), step.shape.values());
        let args = DeltaArgs {
            window: self.lists.window,
            tokens: self.lists.tokens,
            sequences: self.lists.sequences,
            convolution: self.convolution(
                step.convolution,
                self.floats(step.qkv),
                step.cache,
                values * head_size,
            ),
            gate: self.floats(step.gate),
            beta: self.floats(step.beta),
            alpha: self.floats(step.alpha),
            decay: self.vector(step.decay),
            step_bias: self.vector(step.step_bias),
            norm: self.norm(step.norm),
            sigmoid_gate: step.sigmoid_gate.into(),
            drafts_at: (values * head_size + step.convolution.state_floats()) as u32,
            convolved: self.workspace.take(tokens * channels),
            rates: self.workspace.take(2 * tokens * value_heads),
            results: self.workspace.take(tokens * values),
            output: self.activations(step.out),
        };
        let (kernel, rows) =
            if self.shape.is_small() { ("step_delta", 1) } else { ("step_delta_prompt", prompt_rows) };
        self.launch([
            unit.by_fours("prepare_delta", channels, tokens, args),
            unit.launch(
                kernel,
                [8 * values / rows / DELTA_THREADS, self.shape.sequences, 1],
                DELTA_THREADS,
                args,
            ),
            unit.by_fours("gate_delta", values, tokens, args),
        ]);
    }

    pub fn ngram_mix(&mut self, step: NgramMix) {
        static SOURCE: Source = Source {
            name: "ngram_mix",
            declarations,
            text: device_files!("hidden.cuh", "convolution.cuh", "ngram_mix.cu"),
        };
        let (tokens, hidden, channels) =
            (self.shape.tokens, self.width(step.value), step.convolution.channels());
        let unit = Unit::new(&SOURCE, &["gate_ngrams", "convolve_ngrams"], vec![("HIDDEN", hidden)]);
        let inputs = self.workspace.take(tokens * channels);
        let args = NgramArgs {
            tokens: self.lists.tokens,
            convolution: self.convolution(step.convolution, inputs, step.cache, 0),
            residual: self.floats(step.residual),
            keys: self.floats(step.keys),
            values: self.floats(step.value),
            key_norm: self.norm(step.key_norm),
            query_norm: self.norm(step.query_norm),
            convolution_norm: self.norm(step.convolution_norm),
        };
        self.launch([
            unit.launch("gate_ngrams", [tokens, channels / hidden, 1], NORM_THREADS, args),
            unit.by_fours("convolve_ngrams", channels, tokens, args),
        ]);
    }
}
