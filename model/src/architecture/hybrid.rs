//! What Qwen3.5 and its successors share: Gated DeltaNet between gated attention layers, a shared expert,
//! and a draft layer behind the last.

use super::{LayerLoader, Loader};
use crate::{DeltaNet, DeltaNetShape, Draft, Layer, Mixer, Reader, Result, Spec, Tensor};

pub(super) const SMALL_HEAD_SIZES: [usize; 3] = [32, 64, 128];
pub(super) const TAPS: std::ops::RangeInclusive<usize> = 2..=8;

pub(super) struct Hybrid<'a> {
    model: &'a Loader<'a>,
    delta_net: DeltaNetShape,
    /// Files without the list have attention in every `interval`th layer.
    recurrent_layers: Option<Vec<bool>>,
    interval: usize,
    main_layers: usize,
}

impl<'a> Hybrid<'a> {
    pub(super) fn new(model: &'a Loader<'a>, sigmoid_gate: bool) -> Result<Self> {
        let delta_net = DeltaNetShape {
            key_heads: model.size("ssm.group_count")?,
            value_heads: model.size("ssm.time_step_rank")?,
            head_size: model.size("ssm.state_size")?,
            taps: model.size_in("ssm.conv_kernel", TAPS)?,
            sigmoid_gate,
        };
        let DeltaNetShape { key_heads, value_heads, head_size, .. } = delta_net;
        model.check_one_of("the DeltaNet head size", head_size, &SMALL_HEAD_SIZES)?;
        let divisor = format!("a divisor of the {value_heads} value heads");
        model.check(
            value_heads.is_multiple_of(key_heads),
            "the number of DeltaNet key heads",
            key_heads,
            divisor,
        )?;
        let (values, expected) = (model.size("ssm.inner_size")?, value_heads * head_size);
        let same_heads = format!("{expected}, for value heads as large as the key heads");
        model.check(values == expected, "the width of DeltaNet's values", values, same_heads)?;
        Ok(Self {
            model,
            delta_net,
            recurrent_layers: model.for_each_layer("attention.recurrent_layers")?,
            interval: model.size_or("full_attention_interval", 4)?,
            main_layers: model.main_layers()?,
        })
    }

    pub(super) fn spec(&self, head: Reader, layer: impl Fn(&LayerLoader) -> Result<Layer>) -> Result<Spec> {
        let spec = self.model.spec(head, layer)?;
        let recurs = spec.layers.iter().any(|layer| matches!(layer.mixer, Mixer::DeltaNet(_)));
        Ok(Spec { gated_attention: true, delta_net: recurs.then_some(self.delta_net), ..spec })
    }

    pub(super) fn layer(&self, layer: &LayerLoader, readers: [Reader; 2]) -> Result<Layer> {
        let mixer = if self.is_recurrent(layer.index) {
            Mixer::DeltaNet(self.delta_net(layer)?)
        } else {
            Mixer::Attention(layer.normed_attention(true)?)
        };
        let shared = layer.shared_expert(self.model.size("expert_shared_feed_forward_length")?)?;
        let width = self.model.size("expert_feed_forward_length")?;
        Ok(Layer { shared: Some(shared), ..layer.with_experts(readers, mixer, width)? })
    }

    fn is_recurrent(&self, index: usize) -> bool {
        let by_interval = !(index + 1).is_multiple_of(self.interval);
        index < self.main_layers && self.recurrent_layers.as_ref().map_or(by_interval, |list| list[index])
    }

    fn delta_net(&self, layer: &LayerLoader) -> Result<DeltaNet> {
        let DeltaNetShape { value_heads, head_size, taps, .. } = self.delta_net;
        let (hidden, channels, values) =
            (self.model.hidden, self.delta_net.channels(), value_heads * head_size);
        let wide = [("attn_qkv", channels), ("attn_gate", values)];
        let narrow = [("ssm_beta", value_heads), ("ssm_alpha", value_heads)];
        let mut inputs = layer.merged_or_apart("attn_qkv_gate", &wide, hidden)?;
        inputs.extend(layer.merged_or_apart("ssm_beta_alpha", &narrow, hidden)?);
        Ok(DeltaNet {
            inputs,
            convolution: layer.tensor("ssm_conv1d", &[channels, taps])?,
            decay: self.model.named_tensor(&layer.name("ssm_a"), &[value_heads])?,
            step_bias: self.model.named_tensor(&layer.name("ssm_dt.bias"), &[value_heads])?,
            norm: layer.tensor("ssm_norm", &[head_size])?,
            output: layer.tensor("ssm_out", &[hidden, values])?,
        })
    }
}

pub(super) fn draft(layer: &LayerLoader, hidden_norm: Tensor, output_reader: Reader) -> Result<Draft> {
    let hidden = layer.model.hidden;
    // Copies of the model's own, which some files repeat here.
    layer.model.ignore(&layer.name("nextn.embed_tokens."));
    layer.model.ignore(&layer.name("nextn.shared_head_head."));
    Ok(Draft {
        embedding_norm: layer.tensor("nextn.enorm", &[hidden])?,
        hidden_norm,
        join: layer.tensor("nextn.eh_proj", &[hidden, 2 * hidden])?,
        output_reader,
    })
}
