//! Runs a list of steps on one whole sequence.

mod attention;
mod experts;
mod math;
mod recurrent;
mod residual;
mod tower;

use std::collections::HashMap;

use terrace_format::KvType;
use terrace_program::steps::{FeedForward, Gather, HandOver, Input, Logits, Norm, Project, Quantize};
use terrace_program::{RotaryPosition, Step, ValueId};

use self::math::{Row, narrow, rms_norm, widen};
pub use self::tower::encode;
use crate::{Weights, product};

/// A sequence from its start.
#[derive(Clone, Default)]
pub struct Prompt {
    /// One for each token.
    pub rotary: Vec<RotaryPosition>,
    /// By `InputSource`: a row for each token, end to end.
    pub inputs: [Vec<f32>; 3],
}

pub struct Reference<'a> {
    weights: &'a Weights,
    prompt: &'a Prompt,
    kv: KvType,
    /// A row for each token. Every token counts as an output.
    values: HashMap<ValueId, Vec<Row>>,
}

impl<'a> Reference<'a> {
    pub fn new(weights: &'a Weights, prompt: &'a Prompt, kv: KvType) -> Self {
        Self { weights, prompt, kv, values: HashMap::new() }
    }

    /// Returns each token's row of the `Logits` or `HandOver` step. Values stay for the next call, as for a draft pass.
    pub fn run(&mut self, steps: &[Step]) -> Vec<Vec<f32>> {
        let mut result = Vec::new();
        for &step in steps {
            match step {
                Step::Logits(step) => result = self.logits(step),
                Step::HandOver(HandOver { input }) => {
                    result = self.values[&input].iter().map(|row| narrow(row)).collect()
                }
                Step::Input(step) => self.input(step),
                Step::Gather(Gather { input, out }) | Step::Quantize(Quantize { input, out }) => {
                    self.set(out, |this, token| this.row(input, token).to_vec())
                }
                Step::Norm(step) => self.norm(step),
                Step::Project(step) => self.project(step),
                Step::FeedForward(step) => self.feed_forward(step),
                Step::AddResidual(step) => self.add_residual(step),
                Step::HyperDown(step) => self.hyper_down(step),
                Step::HyperMix(step) => self.hyper_mix(step),
                Step::MtpInput(step) => self.mtp_input(step),
                Step::Attention(step) => self.attention(step),
                Step::Indexer(step) => self.indexer(step),
                Step::GatedDeltaNet(step) => self.gated_delta_net(step),
                Step::NgramMix(step) => self.ngram_mix(step),
                Step::Route(step) => self.route(step),
                Step::Experts(step) => self.experts(step),
                Step::Combine(step) => self.combine(step),
            }
        }
        result
    }

    /// A token's row of a value that a step has made. Picks are pairs of an expert and its weight, and a block mask
    /// lists the positions that the token attends to.
    pub fn row(&self, value: ValueId, token: usize) -> &[f64] {
        &self.values[&value][token]
    }

    fn tokens(&self) -> usize {
        self.prompt.rotary.len()
    }

    /// Makes a value from each token's row, in order.
    fn set(&mut self, value: ValueId, mut row_of: impl FnMut(&Self, usize) -> Row) {
        let rows = (0..self.tokens()).map(|token| row_of(self, token)).collect();
        self.values.insert(value, rows);
    }

    fn input(&mut self, Input { source, out }: Input) {
        let all = &self.prompt.inputs[source as usize];
        let width = all.len() / self.tokens();
        self.set(out, |_, token| widen(&all[token * width..][..width]));
    }

    fn norm(&mut self, Norm { input, norm, out }: Norm) {
        self.set(out, |this, token| rms_norm(this.row(input, token), norm, this.weights));
    }

    fn project(&mut self, Project { input, matrix, bias, heads, out }: Project) {
        let (shape, weights) = (matrix.shape, self.weights.matrix(matrix));
        let (bias, head_rows) = (bias.map(|bias| narrow(&self.weights.vector(bias))), shape.rows / heads);
        self.set(out, |this, token| {
            let mut results = Vec::new();
            for (part, x) in this.row(input, token).chunks(shape.cols).enumerate() {
                let mut rows = product(shape, &weights, &narrow(x));
                rows.iter_mut().zip(bias.iter().flatten()).for_each(|(row, bias)| *row += bias);
                results.extend(widen(&rows[part % heads * head_rows..][..head_rows]));
            }
            results
        });
    }

    fn feed_forward(&mut self, FeedForward { input, mlp, out }: FeedForward) {
        let data = &self.weights.trunk[mlp.id.0];
        self.set(out, |this, token| widen(&data.mlp_row(mlp.layout, &narrow(this.row(input, token)))));
    }

    fn logits(&self, Logits { input, divisor, soft_cap }: Logits) -> Vec<Vec<f32>> {
        let finish = |&logit: &f64| {
            let logit = logit as f32 / divisor;
            soft_cap.map(f64::from).map_or(logit, |cap| (cap * (f64::from(logit) / cap).tanh()) as f32)
        };
        self.values[&input].iter().map(|row| row.iter().map(finish).collect()).collect()
    }
}
