//! A checkpoint's `config.json`, and the GGUF metadata that says the same.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use terrace_format::GROUP_VALUES;
use terrace_model::gguf::Header;

use crate::error::{Error, Result};
use crate::files;

/// The keys of `config.json` that only one architecture has.
#[derive(Clone, Copy, Deserialize)]
#[serde(tag = "model_type")]
pub(super) enum Family {
    #[serde(rename = "granitemoe")]
    GraniteMoe {
        intermediate_size: u32,
        attention_multiplier: f32,
        embedding_multiplier: f32,
        residual_multiplier: f32,
        logits_scaling: f32,
    },
    #[serde(rename = "qwen3_moe")]
    Qwen3Moe {
        moe_intermediate_size: u32,
        intermediate_size: u32,
        #[serde(default)]
        norm_topk_prob: bool,
    },
}

const MODEL_TYPES: [&str; 2] = ["granitemoe", "qwen3_moe"];
/// The families that run only from GGUF files: how their `model_type` starts, and a repository of such files
/// if one is known.
const GGUF_ONLY: [(&str, Option<&str>); 10] = [
    ("flint", Some("ggml-org/Flint-GGUF")),
    ("gemma4", Some("ggml-org/gemma-4-26B-A4B-it-GGUF")),
    ("glm4_moe_lite", Some("ggml-org/GLM-4.7-Flash-GGUF")),
    ("glm4_moe", Some("unsloth/GLM-4.5-Air-GGUF")),
    ("gpt_oss", Some("ggml-org/gpt-oss-20b-GGUF")),
    ("minimax_m2", Some("unsloth/MiniMax-M2-GGUF")),
    ("qwen3_5_moe", Some("ggml-org/Qwen3.6-35B-A3B-GGUF")),
    ("qwen3_next", Some("ggml-org/Qwen3-Coder-Next-GGUF")),
    ("qwen4_exp", Some("ggml-org/Qwen3.8-Flash-Next-GGUF")),
    ("qwen4_moe", None),
];

#[derive(Deserialize)]
pub(super) struct Config {
    #[serde(flatten)]
    pub family: Family,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub num_hidden_layers: u32,
    pub num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    num_experts: Option<u32>,
    num_local_experts: Option<u32>,
    num_experts_per_tok: u32,
    max_position_embeddings: u32,
    rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    rope_theta: Option<f32>,
    /// transformers 5 moved `rope_theta` and `rope_scaling` in here.
    #[serde(default)]
    rope_parameters: Value,
}

impl Config {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let json: Value = files::read_json(path)?;
        let parse = || {
            check_variant(&json)?;
            let config = Self::deserialize(&json).map_err(|error| error.to_string())?;
            config.check().map(|()| config)
        };
        parse().map_err(|problem: String| Error::checkpoint(path, problem))
    }

    pub(super) fn kv_heads(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(super) fn head_size(&self) -> u32 {
        self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)).unwrap_or(0)
    }

    pub(super) fn experts(&self) -> u32 {
        self.num_experts.or(self.num_local_experts).unwrap_or(0)
    }

    pub(super) fn expert_width(&self) -> u32 {
        match self.family {
            Family::GraniteMoe { intermediate_size, .. } => intermediate_size,
            Family::Qwen3Moe { moe_intermediate_size, .. } => moe_intermediate_size,
        }
    }

    fn check(&self) -> Result<(), String> {
        if let Family::Qwen3Moe { norm_topk_prob: false, .. } = self.family {
            return Err("norm_topk_prob is false, but must be true".into());
        }
        let widths = [
            ("hidden size", self.hidden_size),
            ("expert width", self.expert_width()),
            ("head size", self.head_size()),
        ];
        match widths
            .into_iter()
            .find(|&(_, width)| width == 0 || !(width as usize).is_multiple_of(GROUP_VALUES))
        {
            Some((what, width)) => {
                Err(format!("the {what} is {width}, but must be a multiple of {GROUP_VALUES}"))
            }
            None => Ok(()),
        }
    }

    pub(super) fn add_to(&self, header: &mut Header) {
        let rope_base =
            self.rope_parameters["rope_theta"].as_f64().map(|base| base as f32).or(self.rope_theta);
        let mut floats = vec![
            ("rope.freq_base", rope_base.unwrap_or(10_000.0)),
            ("attention.layer_norm_rms_epsilon", self.rms_norm_eps),
        ];
        let mut sizes = vec![
            ("block_count", self.num_hidden_layers),
            ("context_length", self.max_position_embeddings),
            ("embedding_length", self.hidden_size),
            ("vocab_size", self.vocab_size),
            ("attention.head_count", self.num_attention_heads),
            ("attention.head_count_kv", self.kv_heads()),
            ("attention.key_length", self.head_size()),
            ("attention.value_length", self.head_size()),
            ("rope.dimension_count", self.head_size()),
            ("expert_count", self.experts()),
            ("expert_used_count", self.num_experts_per_tok),
        ];
        let architecture = match self.family {
            Family::GraniteMoe {
                intermediate_size,
                attention_multiplier,
                embedding_multiplier,
                residual_multiplier,
                logits_scaling,
            } => {
                sizes.push(("feed_forward_length", intermediate_size));
                floats.extend([
                    ("attention.scale", attention_multiplier),
                    ("embedding_scale", embedding_multiplier),
                    ("residual_scale", residual_multiplier),
                    ("logit_scale", logits_scaling),
                ]);
                "granitemoe"
            }
            Family::Qwen3Moe { moe_intermediate_size, intermediate_size, .. } => {
                sizes.extend([
                    ("feed_forward_length", intermediate_size),
                    ("expert_feed_forward_length", moe_intermediate_size),
                ]);
                "qwen3moe"
            }
        };
        header.set_architecture(architecture, &sizes, &floats);
    }
}

/// Refuses settings that change the mathematics and that a GGUF file would silently lose.
fn check_variant(json: &Value) -> Result<(), String> {
    let model_type = &json["model_type"];
    let name = model_type.as_str().unwrap_or_default();
    if let Some((_, repository)) = GGUF_ONLY.iter().find(|(start, _)| name.starts_with(start)) {
        let example = repository.map_or(" of this model".into(), |name| format!(", such as --model {name}"));
        return Err(format!(
            "a checkpoint of architecture {model_type} cannot be converted: use a GGUF file{example}"
        ));
    }
    if !MODEL_TYPES.iter().any(|known| model_type == known) {
        return Err(format!("architecture {model_type} is not supported, only {}", MODEL_TYPES.join(", ")));
    }
    let only: [(&str, Value); 8] = [
        ("/hidden_act", "silu".into()),
        ("/attention_bias", false.into()),
        ("/use_sliding_window", false.into()),
        ("/decoder_sparse_step", 1.into()),
        ("/rope_scaling/type", "default".into()),
        ("/rope_scaling/rope_type", "default".into()),
        ("/rope_parameters/rope_type", "default".into()),
        ("/quantization_config/quant_method", Value::Null),
    ];
    for (pointer, allowed) in only {
        if let Some(found) = json.pointer(pointer).filter(|&found| !found.is_null() && *found != allowed) {
            return Err(format!("{} is {found}, but must be {allowed}", pointer[1..].replace('/', ".")));
        }
    }
    Ok(())
}
