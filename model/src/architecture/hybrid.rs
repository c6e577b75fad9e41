//! What Qwen3-Next and its successors share: Gated DeltaNet between gated attention layers, and a gated shared expert.

use terrace_program::steps::{Convolution, DeltaNetShape, GatedDeltaNet};
use terrace_program::{CacheKind, Rows, ValueId};

use super::attention::{AttentionKind, Norms};
use super::loader::Loader;
use super::moe::MoeKind;
use super::ollama;
use super::scope::Scope;
use crate::Result;

const HEAD_SIZES: [usize; 3] = [32, 64, 128];
pub(super) const TAPS: std::ops::RangeInclusive<usize> = 2..=8;

pub(super) struct Hybrid {
    pub attention: AttentionKind,
    /// Of DeltaNet's output. Otherwise its gate is SiLU.
    pub sigmoid_gate: bool,
    pub delta_net: DeltaNetShape,
    pub moe: MoeKind,
    taps: usize,
    /// Files without the list have attention in every `interval`th layer.
    recurrent_layers: Option<Vec<bool>>,
    interval: usize,
    main_layers: usize,
}

impl Hybrid {
    pub fn new(file: &Loader) -> Result<Self> {
        ollama::accept(file)?;
        let delta_net = DeltaNetShape {
            key_heads: file.size("ssm.group_count")?,
            value_heads: file.size("ssm.time_step_rank")?,
            head_size: file.size("ssm.state_size")?,
            grouped: false,
        };
        let DeltaNetShape { key_heads, value_heads, head_size, .. } = delta_net;
        file.check_one_of("the DeltaNet head size", head_size, &HEAD_SIZES)?;
        let divisor = format!("a divisor of the {value_heads} value heads");
        file.check(
            value_heads.is_multiple_of(key_heads),
            "the number of DeltaNet key heads",
            key_heads,
            divisor,
        )?;
        let (values, expected) = (file.size("ssm.inner_size")?, value_heads * head_size);
        let same_heads = format!("{expected}, for value heads as large as the key heads");
        file.check(values == expected, "the width of DeltaNet's values", values, same_heads)?;
        let mut attention = AttentionKind::plain(file, Norms::EachHead)?;
        attention.shape.gated = true;
        let shared_width = Some(file.size("expert_shared_feed_forward_length")?);
        Ok(Self {
            attention,
            moe: MoeKind {
                shared_width,
                gates_shared: true,
                ..MoeKind::plain(file, "expert_feed_forward_length")?
            },
            sigmoid_gate: false,
            delta_net,
            taps: file.size_in("ssm.conv_kernel", TAPS)?,
            recurrent_layers: file
                .for_each_layer("attention.recurrent_layers")?
                .or(ollama::recurrent_layers(file)?),
            interval: file.size_or("full_attention_interval", 4)?,
            main_layers: file.main_layers()?,
        })
    }

    /// Layer `index`, with each block behind a plain norm.
    pub fn add_plain_layer(&self, layer: &mut Scope, index: usize) -> Result<()> {
        layer.pre_norm_block("attn_norm", |layer, x| self.mixer(layer, index, x))?;
        layer.pre_norm_block("post_attention_norm", |layer, x| layer.moe(x, self.moe))
    }

    /// The block of layer `index` that looks at earlier tokens: DeltaNet or attention.
    pub fn mixer(&self, layer: &mut Scope, index: usize, input: ValueId) -> Result<ValueId> {
        let by_interval = !(index + 1).is_multiple_of(self.interval);
        let is_recurrent = index < self.main_layers
            && self.recurrent_layers.as_ref().map_or(by_interval, |list| list[index]);
        if is_recurrent { self.delta_net(layer, input) } else { layer.attention(input, &self.attention) }
    }

    fn delta_net(&self, layer: &mut Scope, input: ValueId) -> Result<ValueId> {
        let &Self { delta_net: shape, taps, sigmoid_gate, .. } = self;
        let (channels, heads) = (shape.channels(), shape.value_heads);
        let group = heads / shape.key_heads;
        let [qkv, gate] = if shape.grouped && layer.has("ssm_in") {
            // Early files keep the checkpoint's matrix: each key head has its query, its key, and its group's values
            // and gates.
            let (key, values) = (shape.head_size, group * shape.head_size);
            layer.project_interleaved("ssm_in", shape.key_heads, [&[key, key, values], &[values]], input)?
        } else {
            layer.project_parts(
                "attn_qkv_gate",
                [("attn_qkv", channels), ("attn_gate", shape.values())],
                input,
            )?
        };
        let [beta, alpha] = if shape.grouped {
            layer.project_interleaved("ssm_ba", shape.key_heads, [&[group], &[group]], input)?
        } else {
            layer.project_parts("ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)], input)?
        };
        let weights = layer.tensor("ssm_conv1d", &[channels, taps])?;
        let convolution = Convolution { weights: layer.model.vector(weights), taps, dilation: 1 };
        let bias_name =
            if layer.file.gguf.has_tensor(&layer.name("ssm_dt")) { "ssm_dt" } else { "ssm_dt.bias" };
        let mut by_head = |name| {
            layer.file.named_tensor(&layer.name(name), &[heads]).map(|tensor| layer.model.vector(tensor))
        };
        let (decay, step_bias) = (by_head("ssm_a")?, by_head(bias_name)?);
        let norm = layer.norm("ssm_norm", shape.head_size)?;

        let builder = &mut layer.model.builder;
        let cache = builder.cache(CacheKind::State, shape.state(convolution));
        let out = builder.activations(Rows::Tokens, shape.values());
        builder.push(GatedDeltaNet {
            qkv,
            gate,
            beta,
            alpha,
            shape,
            convolution,
            decay,
            step_bias,
            norm,
            sigmoid_gate,
            cache,
            out,
        });
        layer.project("ssm_out", out, layer.file.hidden)
    }
}
