//! A whole model's program, and one stage's share of it.

use std::ops::Range;

use crate::{Operand, Step, Tables, ValueId};

#[derive(Clone, Debug)]
pub struct Program {
    pub tables: Tables,
    /// The one value that goes from layer to layer, and so from stage to stage.
    pub residual: ValueId,
    /// The layers and then the head. They start with the tokens' embeddings in the residual.
    pub main: Vec<Step>,
    /// Where each layer starts in `main`, and last where the head does.
    pub(crate) starts: Vec<usize>,
    /// The draft layer and its head, which go on from the residual that `main` leaves. Empty if there is none.
    pub draft: Vec<Step>,
}

impl Program {
    /// All but the draft layer.
    pub fn main_layers(&self) -> usize {
        self.starts.len() - 1
    }

    /// With the draft layer, which comes last.
    pub fn layers(&self) -> usize {
        self.main_layers() + usize::from(self.has_draft())
    }

    pub fn has_draft(&self) -> bool {
        !self.draft.is_empty()
    }

    /// The steps of one of the main layers.
    pub fn layer(&self, layer: usize) -> &[Step] {
        &self.main[self.starts[layer]..self.starts[layer + 1]]
    }

    /// The steps from the last main layer's residual to the logits.
    pub fn head(&self) -> &[Step] {
        &self.main[self.starts[self.main_layers()]..]
    }

    /// All banks but the draft layer's.
    pub fn main_banks(&self) -> Range<usize> {
        self.banks_in(0..self.main_layers())
    }

    /// The banks of these layers.
    pub fn banks_in(&self, layers: Range<usize>) -> Range<usize> {
        let first_from = |layer| self.tables.banks.partition_point(|bank| bank.layer < layer);
        first_from(layers.start)..first_from(layers.end)
    }
}

/// The lists of steps that a stage chooses among for a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PassKind {
    Main,
    /// The main pass, in which each layer also tells the cpu-worker which misses to expect in the next.
    Forecasting,
    /// The main pass as far as its last cache, for a large window that has no outputs.
    KvOnly,
    /// Follows the window's main pass, on the same batch. It stores the draft layer's keys and values, and hands over
    /// the outputs' hidden states.
    DraftKvOnly,
    /// Proposes one token for each sequence, from a hidden state that was handed over, and hands over the next.
    Draft,
    /// The same, but among the vocabulary's `common_tokens` alone.
    DraftCommon,
}

impl PassKind {
    /// The most tokens in a forecasting pass. The misses of more would not fit the CPU's caches.
    pub const FORECAST_TOKENS: usize = 4;

    pub fn is_main(self) -> bool {
        matches!(self, Self::Main | Self::Forecasting | Self::KvOnly)
    }
}

/// What one stage runs. Its tables are the whole model's, and its steps name only a part of them.
#[derive(Clone, Debug)]
pub struct StageProgram {
    pub tables: Tables,
    pub passes: Vec<(PassKind, Vec<Step>)>,
    /// The value that `DraftKvOnly` takes over from the main pass.
    pub carried: Option<ValueId>,
}

impl StageProgram {
    pub fn steps(&self, kind: PassKind) -> Option<&[Step]> {
        self.passes.iter().find(|(each, _)| *each == kind).map(|(_, steps)| &steps[..])
    }

    /// The steps of all passes.
    pub fn all_steps(&self) -> impl Iterator<Item = &Step> {
        self.passes.iter().flat_map(|(_, steps)| steps)
    }

    pub(crate) fn operands(&self) -> impl Iterator<Item = Operand> {
        self.all_steps().flat_map(Step::operands)
    }
}
