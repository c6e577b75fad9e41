//! A model in the terms that every device runs. Architectures differ only in how they fill these in.
//!
//! ```text
//! x = embedding[token] * embedding_scale, in each stream
//! for each main layer:
//!     x += ngrams(x), if it has them
//!     x += residual_scale * injection * mixer(mixer_reader(x))
//!     x += residual_scale * injection * moe(moe_reader(x))
//! logits = output * output_reader(x) / logit_divisor
//! ```
//!
//! `moe` takes the `experts_used` largest of the router's outputs, and weights those experts by the
//! softmax over the chosen outputs. It adds the shared expert, if there is one.

use terrace_scalar::{ExpertLayout, Pairing};

use crate::{NgramTable, Tensor};

#[derive(Clone, Debug)]
pub struct Spec {
    pub architecture: String,
    pub name: String,
    pub hidden: usize,
    pub vocab: usize,
    /// The longest context that the model was trained for.
    pub context_tokens: usize,
    pub norm_epsilon: f32,
    pub embedding_scale: f32,
    pub residual_scale: f32,
    pub logit_divisor: f32,
    /// In each layer.
    pub experts: usize,
    pub experts_used: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Each query head is followed by as many values, whose sigmoids multiply its result.
    pub gated_attention: bool,
    /// Rows of `hidden` in a token's residual.
    pub streams: usize,
    pub delta_net: Option<DeltaNetShape>,
    pub indexer: Option<IndexerShape>,
    pub embedding: Tensor,
    pub output_reader: Reader,
    /// The embedding itself, where the two are tied.
    pub output: Tensor,
    /// With a `draft`, the last is its layer and no part of the main pass.
    pub layers: Vec<Layer>,
    pub draft: Option<Draft>,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub ngrams: Option<Ngrams>,
    pub mixer_reader: Reader,
    pub mixer: Mixer,
    pub moe_reader: Reader,
    pub router: Tensor,
    pub experts: Experts,
    pub shared: Option<SharedExpert>,
}

/// How a block reads the residual. With one stream it is n = rms_norm(x) * norm, and the injection is 1.
#[derive(Clone, Debug)]
pub struct Reader {
    /// `streams * hidden` values: each stream is normalized by itself.
    pub norm: Tensor,
    pub hyper: Option<HyperConnection>,
}

/// With [low | y] = down * n, the block's input is the mean over the streams of
/// sigmoid(up * silu(low / streams)) * n, and the injection is 2 * sigmoid(y / streams).
#[derive(Clone, Debug)]
pub struct HyperConnection {
    /// Their rows, end to end, give [low | y]. A head has no y.
    pub down: Vec<Tensor>,
    pub up: Tensor,
}

/// The part of a layer that looks at earlier tokens.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)]
pub enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
}

#[derive(Clone, Debug)]
pub struct Attention {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub output: Tensor,
    /// An RMS norm of each head, before it is rotated.
    pub q_norm: Option<Tensor>,
    pub k_norm: Option<Tensor>,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    pub rope: Rope,
    pub indexer: Option<Indexer>,
}

/// Limits each query to the blocks of earlier tokens that score highest.
#[derive(Clone, Debug)]
pub struct Indexer {
    pub q: Tensor,
    pub k: Tensor,
    pub q_norm: Tensor,
    pub k_norm: Tensor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexerShape {
    pub heads: usize,
    /// 32, 64 or 128.
    pub head_size: usize,
    /// Divides a KV page.
    pub block_tokens: usize,
    /// How many complete blocks a query sees.
    pub blocks: usize,
}

/// ```text
/// [q | k | v] = silu(causal convolution of each channel)
/// q = q / sqrt(sum(q^2) + 1e-6) / sqrt(head_size), k = k / sqrt(sum(k^2) + 1e-6), for each key head
/// for value head h, with key head h % key_heads and the state S[key][value]:
///     S *= exp(decay[h] * softplus(alpha[h] + step_bias[h]))
///     S += outer(k, (v - k S) * sigmoid(beta[h]))
///     result = rms_norm(q S) * norm * (silu or sigmoid)(gate)
/// ```
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// Their rows, end to end, give [q | k | v | gate | beta | alpha]. Files merge them in several ways.
    pub inputs: Vec<Tensor>,
    /// `taps` for each channel, the oldest token's first.
    pub convolution: Tensor,
    pub decay: Tensor,
    pub step_bias: Tensor,
    pub norm: Tensor,
    pub output: Tensor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNetShape {
    pub key_heads: usize,
    pub value_heads: usize,
    /// Of keys and values alike: 32, 64 or 128.
    pub head_size: usize,
    pub taps: usize,
    /// Otherwise the gate is SiLU.
    pub sigmoid_gate: bool,
}

impl DeltaNetShape {
    /// Those that are convolved.
    pub fn channels(self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.head_size
    }

    /// One layer's state: the matrices, and the convolution's last inputs.
    pub fn state_floats(self) -> usize {
        self.value_heads * self.head_size * self.head_size + (self.taps - 1) * self.channels()
    }
}

/// With e the rows of the n-gram table that `Model::ngram_rows` finds for a token, and for each stream:
///
/// ```text
/// g = (key_norm(key * e) . query_norm(x)) / sqrt(hidden)
/// u = sigmoid(sign(g) * sqrt(max(|g|, 1e-6))) * (value * e)
/// ngrams(x) = u + silu(dilated causal convolution of convolution_norm(u))
/// ```
#[derive(Clone, Debug)]
pub struct Ngrams {
    pub table: NgramTable,
    pub key: Tensor,
    pub value: Tensor,
    pub key_norm: Tensor,
    pub query_norm: Tensor,
    pub convolution_norm: Tensor,
    /// `taps` for each of the residual's values, the oldest token's first.
    pub convolution: Tensor,
    pub taps: usize,
    pub dilation: usize,
}

/// An expert that every token uses, weighted by sigmoid(weight * input).
#[derive(Clone, Debug)]
pub struct SharedExpert {
    /// Stacks of one.
    pub expert: Experts,
    /// One row.
    pub weight: Tensor,
}

/// Multi-token prediction: from a token's final residual and the token after it, the last of the layers
/// guesses the token after that. Each of its streams starts as
/// join * [embedding_norm(embedding) | hidden_norm(x)], where a model of one stream takes x after its
/// `output_reader`.
#[derive(Clone, Debug)]
pub struct Draft {
    pub embedding_norm: Tensor,
    pub hidden_norm: Tensor,
    pub join: Tensor,
    pub output_reader: Reader,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    /// How many of a head's leading values are rotated.
    pub rotary: usize,
    pub pairing: Pairing,
    pub base: f32,
}

/// A layer's routed experts. Each tensor stacks the matrices of all experts. Where a file merges `gate`
/// and `up`, they are the same tensor, in which each expert's up follows its gate.
#[derive(Clone, Debug)]
pub struct Experts {
    pub layout: ExpertLayout,
    pub gate: Tensor,
    pub up: Tensor,
    pub down: Tensor,
}

impl Rope {
    /// Radians per position for each of the `rotary / 2` pairs. Every step rounds to f32 as in
    /// transformers, since a last bit here is multiplied by the position.
    pub fn frequencies(&self) -> Vec<f32> {
        let power = |pair: usize| f64::from(self.base).powf(((2 * pair) as f32 / self.rotary as f32).into());
        (0..self.rotary / 2).map(|pair| 1.0 / power(pair) as f32).collect()
    }
}
