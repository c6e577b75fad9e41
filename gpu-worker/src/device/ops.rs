//! The steps that every architecture's forward pass is written in.

use anyhow::Result;
use terrace_scalar::{ExpertLayout, Formats, Pairing, Shape};

use super::{Address, Transfer};

/// Tiled.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub shape: Shape,
    pub at: Address,
}

/// RMS normalization, then a product with f32 weights. A token's streams are normalized one by one,
/// each with its own weights.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weights: Address,
    pub epsilon: f32,
}

/// Heads, gating and KV type are in `Setup`.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// Of each head, before it is rotated.
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    /// The first `rotary` values of a head turn, pair `i` by `f32(position) * frequencies[i]`.
    pub rotary: usize,
    pub pairing: Pairing,
    pub frequencies: Address,
    pub scale: f32,
    /// This layer's pages of `Setup::page_bytes`, each arranged as the device likes.
    pub cache: Address,
    pub indexer: Option<Indexer>,
}

/// Chooses the keys that a query sees: its unfinished block, and the `IndexerShape::blocks` complete ones
/// that score highest, ties going to the earlier. A block's key is the mean of its positions' keys,
/// normalized, and rotated as the attention's heads are to its first position. Its score is the sum over
/// the indexer's heads, normalized and rotated, of max(head . key, 0).
#[derive(Clone, Copy, Debug)]
pub struct Indexer {
    pub q_norm: Norm,
    pub k_norm: Norm,
    /// Pages of `Setup::index_page_bytes`, numbered as the attention's.
    pub cache: Address,
}

/// A Gated DeltaNet layer; its shape is in `Setup`, and its formula with `terrace_model::DeltaNet`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNet {
    /// f32: `taps` for each channel, the oldest token's first.
    pub convolution: Address,
    /// f32, for each value head.
    pub decay: Address,
    pub step_bias: Address,
    /// Of each value head's result; all share the weights.
    pub norm: Norm,
    /// This layer's slots of `DeltaNetShape::state_floats`, each arranged as the device likes.
    pub states: Address,
}

/// Mixes n-gram embeddings into the residual; the formula is with `terrace_model::Ngrams`.
#[derive(Clone, Copy, Debug)]
pub struct Recall {
    pub key_norm: Norm,
    pub query_norm: Norm,
    pub convolution_norm: Norm,
    /// f32: `taps` for each of the residual's values, the oldest token's first, `dilation` tokens apart.
    pub convolution: Address,
    pub taps: usize,
    pub dilation: usize,
    /// This layer's slots of `(taps - 1) * dilation * streams * hidden` floats.
    pub states: Address,
}

/// The start of a draft pass.
#[derive(Clone, Copy, Debug)]
pub struct Join {
    pub embedding_norm: Norm,
    /// The main head's, applied to the residual first, where the model has one.
    pub output_norm: Option<Norm>,
    pub hidden_norm: Norm,
    pub matrix: Matrix,
}

/// The expert that every token goes to.
#[derive(Clone, Copy, Debug)]
pub struct SharedExpert {
    pub layout: ExpertLayout,
    pub blob: Address,
}

/// Banks in the staging area, which a long prompt's missing experts stream through.
pub const BANKS: usize = 4;

/// The most batches in a layer.
pub const MAX_BATCHES: usize = terrace_cuda::args::MAX_BATCHES;

/// A batch of streamed experts: its number in the layer, from 1, and the bank that it was fetched to.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub number: u32,
    pub bank: usize,
}

/// The steps of a window, in stream order. They work on the runner's own buffers, a row for each token:
/// the *residual*, the *input* of the next product, what was last *projected*, and the experts' rows.
/// Addresses in their arguments come from `Device::allocate` and are as large as their use needs.
///
/// A block's result goes onto each stream of the residual as fma(scale * injection, result, residual).
/// With one stream the injection is 1; with more it is what the last `squeeze` left.
///
/// Once the window is aborted, steps post nothing more, and may compute garbage or nothing.
pub trait Ops {
    /// input = norm(residual), in the formats that the next product needs.
    fn norm(&mut self, norm: Norm, formats: Formats) -> Result<()>;

    /// projected = the products of up to five matrices with the input, end to end in each row.
    fn project(&mut self, matrices: &[Matrix]) -> Result<()>;

    /// Takes projected as `rank` values x, and then either nothing or a value y for each stream.
    /// input = silu(x / streams), and injection = 2 * sigmoid(y / streams).
    fn squeeze(&mut self, rank: usize, formats: Formats) -> Result<()>;

    /// input = the mean over the streams of sigmoid(projected) * what the last `norm` gave.
    fn blend(&mut self, formats: Formats) -> Result<()>;

    /// Takes projected as [Q | K | V], and then the indexer's [Q | K] if there is one. Stores the keys and
    /// values, and makes causal attention's result, times the sigmoid of any gate, the input.
    fn attend(&mut self, attention: &Attention, formats: Formats) -> Result<()>;

    /// Takes projected as [Q | K | V | gate | beta | alpha], steps each run's state token by token, and
    /// makes the gated result the input.
    fn recur(&mut self, delta_net: &DeltaNet, formats: Formats) -> Result<()>;

    /// input = `Pass::side`, whose rows have `width` values.
    fn take_side(&mut self, width: usize, formats: Formats) -> Result<()>;

    /// Takes projected as [a key for each stream | value], and adds to the residual.
    fn recall(&mut self, recall: &Recall) -> Result<()>;

    /// Each stream of the residual = matrix * [embedding_norm(side) | hidden_norm(output_norm(stream))].
    fn join(&mut self, join: &Join) -> Result<()>;

    /// Puts matrix * input onto the residual.
    fn project_onto_residual(&mut self, matrix: Matrix, scale: f32) -> Result<()>;

    /// Whether `route` wants the next layer's router applied to this input too, with its logits behind
    /// this layer's, to tell the cpu-worker which misses to expect.
    fn forecasts(&self) -> bool {
        false
    }

    /// Takes projected as the router's logits, and last in the row the shared expert's logit if the layers
    /// have one. Picks each token's experts, with the softmax over the picks as their weights; reads each
    /// picked expert's `Entry` once; posts the helpers' orders; and moves `Vitals::progress`.
    fn route(&mut self, layer: usize, layout: &ExpertLayout) -> Result<()>;

    /// Starts copies into a staging bank, once the last `experts` that read the bank is through. Sources
    /// that are not registered have been read when it returns.
    fn fetch(&mut self, bank: usize, transfers: &[Transfer]) -> Result<()>;

    /// Computes the rows of the hits and the pulled misses, or else of one fetched batch. With `shared`, also that
    /// expert's row for every token, whose weight is the sigmoid of its logit.
    fn experts(
        &mut self,
        layout: &ExpertLayout,
        batch: Option<Batch>,
        shared: Option<&SharedExpert>,
    ) -> Result<()>;

    /// Waits for the helpers, and puts the weighted sum of the rows onto the residual: in rank order, and
    /// the shared expert's last.
    fn combine(&mut self, layer: usize, scale: f32) -> Result<()>;

    /// From here on, steps have a row for each of `Pass::outputs` alone, and the residual stays as it is.
    /// False if there are none; then the pass is complete.
    fn select_outputs(&mut self) -> Result<bool>;

    /// The last stage's last step: logits = matrix * input / divisor.
    fn logits(&mut self, matrix: Matrix, divisor: f32) -> Result<()>;

    /// Any other stage's last step: writes the residual to `Board::residual`.
    fn hand_over(&mut self) -> Result<()>;
}
