//! For each kind of step: its kernels' arguments, the unit that they are compiled in, and their grids.

mod attention;
mod experts;
mod fetch_pages;
mod indexer;
mod product;
mod recurrent;
mod residual;
mod window;

use terrace_program::Step;

pub(crate) use self::attention::tilings;
pub use self::product::{ExpertBuffers, ExpertWork, Form};
pub use self::window::copy_ranges;
use crate::fuse::Op;
use crate::lowering::Lowering;

impl Lowering<'_> {
    pub fn op(&mut self, op: &Op) {
        match *op {
            Op::Projections(ref steps) => self.project(steps),
            Op::NormAndProjections(norm, ref steps) => self.norm_and_project(norm, steps),
            Op::ProjectOntoResidual(project, add) => self.project_onto_residual(project, add),
            Op::Residual(update) => self.update_residual(update),
            Op::Experts { route, ref experts, shared } => self.experts(route, **experts, shared),
            Op::StoreHeads(step) => _ = self.store_heads(step),
            Op::Alone(step) => self.step(step),
        }
    }

    fn step(&mut self, step: Step) {
        match step {
            Step::Input(step) => self.input(step),
            Step::Quantize(step) => self.quantize(step),
            Step::FeedForward(step) => self.feed_forward(step, false),
            Step::HyperDown(step) => self.hyper_down(step),
            Step::HyperMix(step) => self.hyper_mix(step),
            Step::MtpInput(step) => self.mtp_input(step),
            Step::Attention(step) => self.attention(step),
            Step::Indexer(step) => self.indexer(step),
            Step::GatedDeltaNet(step) => self.gated_delta_net(step),
            Step::NgramMix(step) => self.ngram_mix(step),
            Step::Route(step) => self.route(step),
            Step::Logits(step) => self.logits(step),
            Step::Project(_)
            | Step::Combine(_)
            | Step::AddResidual(_)
            | Step::Gather(_)
            | Step::Norm(_)
            | Step::HandOver(_)
            | Step::Experts(_) => unreachable!("a peephole takes {step:?} even when it stands alone"),
        }
    }
}
