//! Models with random weights, for tests.
//!
//! Embeddings and the outputs of attention and experts are all of size near 1. So every tensor moves the
//! logits, while routing still varies from token to token.

mod vocabulary;

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;

use terrace_scalar::TensorType::{self, F32, Q4K, Q5K, Q6K, Q8_0};
use terrace_scalar::cases::{random_values, random_weights};
use terrace_scalar::{Shape, quantize_q8_0};

pub use self::vocabulary::VOCAB;
use crate::gguf::Header;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    GraniteMoe,
    Qwen3Moe,
}

/// The types of the matrices. Where a row is not a whole number of blocks, Q8_0 stands in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mix {
    All(TensorType),
    /// Q4_K, with V and the down matrices in Q6_K, Q4_K and Q5_K by turns, so blobs differ in size.
    Q4KM,
    /// Each matrix takes the next of all supported types.
    EveryType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Synthetic {
    pub architecture: Architecture,
    pub mix: Mix,
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub experts: usize,
    pub experts_used: usize,
    pub expert_width: usize,
    pub context_tokens: usize,
    pub seed: u64,
}

#[derive(Clone, Copy)]
enum Weights {
    /// Keeps the size of its input.
    Matrix(TensorType),
    /// Values of size 1, in Q8_0.
    Embedding,
    /// Scattered around a mean.
    Norm(f32),
    /// A norm with either sign, without which a tied embedding would make each token predict itself.
    OutputNorm,
}

struct Planned {
    name: String,
    dims: Vec<usize>,
    weights: Weights,
}

impl Synthetic {
    /// A model of 8 MB. Change its fields for another.
    pub fn new(architecture: Architecture) -> Self {
        Self {
            architecture,
            mix: Mix::Q4KM,
            layers: 4,
            hidden: 256,
            heads: 4,
            kv_heads: 2,
            head_size: 64,
            experts: 16,
            experts_used: 4,
            expert_width: 256,
            context_tokens: 4096,
            seed: 1,
        }
    }

    /// The same settings always give the same bytes.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        self.write_with(path, |_| ())
    }

    /// Lets `edit` change the metadata first.
    pub fn write_with(&self, path: &Path, edit: impl FnOnce(&mut Header)) -> io::Result<()> {
        let (mut header, tensors) = (self.metadata(), self.tensors());
        for tensor in &tensors {
            header.add_tensor(&format!("{}.weight", tensor.name), tensor.shape().ty, &tensor.dims);
        }
        edit(&mut header);
        let mut writer = header.write_to(BufWriter::new(File::create(path)?))?;
        for (tensor, index) in tensors.iter().zip(0..) {
            writer.append(&tensor.bytes(self.seed << 32 | index))?;
        }
        writer.finish().map(drop)
    }

    fn metadata(&self) -> Header {
        let (architecture, width_key) = match self.architecture {
            Architecture::GraniteMoe => ("granitemoe", "feed_forward_length"),
            Architecture::Qwen3Moe => ("qwen3moe", "expert_feed_forward_length"),
        };
        let sizes = [
            ("block_count", self.layers),
            ("context_length", self.context_tokens),
            ("embedding_length", self.hidden),
            (width_key, self.expert_width),
            ("expert_count", self.experts),
            ("expert_used_count", self.experts_used),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_size),
            ("attention.value_length", self.head_size),
        ];
        let mut floats = vec![("rope.freq_base", 50_000.0), ("attention.layer_norm_rms_epsilon", 1e-6)];
        if self.architecture == Architecture::GraniteMoe {
            floats.extend([
                ("embedding_scale", (self.hidden as f32).sqrt()),
                ("attention.scale", 2.0 / (self.head_size as f32).sqrt()),
                ("residual_scale", 0.7),
                ("logit_scale", 1.5),
            ]);
        }
        let mut header = Header::default();
        header.set_architecture(architecture, &sizes.map(|(key, size)| (key, size as u32)), &floats);
        header.set("general.name", format!("synthetic-{architecture}"));
        vocabulary::add_to(&mut header);
        header
    }

    fn tensors(&self) -> Vec<Planned> {
        let &Self { hidden, head_size, experts, expert_width, .. } = self;
        let (q_rows, kv_rows) = (self.heads * head_size, self.kv_heads * head_size);
        let mut tensors = Vec::new();
        let mut add = |name: String, dims: &[usize], weights| {
            tensors.push(Planned { name, dims: dims.to_vec(), weights })
        };
        let mut every_type = TensorType::ALL.into_iter().cycle();
        let mut matrix = |in_q4_k_m| match self.mix {
            Mix::All(ty) => Weights::Matrix(ty),
            Mix::Q4KM => Weights::Matrix(in_q4_k_m),
            Mix::EveryType => Weights::Matrix(every_type.next().expect("a cycle has no end")),
        };

        let is_qwen = self.architecture == Architecture::Qwen3Moe;
        add("token_embd".into(), &[VOCAB, hidden], if is_qwen { Weights::Embedding } else { matrix(Q6K) });
        for layer in 0..self.layers {
            let name = |stem| format!("blk.{layer}.{stem}");
            let finer = [Q6K, Q4K, Q5K][layer % 3];
            add(name("attn_norm"), &[hidden], Weights::Norm(1.0));
            add(name("attn_q"), &[q_rows, hidden], matrix(Q4K));
            add(name("attn_k"), &[kv_rows, hidden], matrix(Q4K));
            add(name("attn_v"), &[kv_rows, hidden], matrix(finer));
            add(name("attn_output"), &[hidden, q_rows], matrix(Q4K));
            if is_qwen {
                add(name("attn_q_norm"), &[head_size], Weights::Norm(2.0));
                add(name("attn_k_norm"), &[head_size], Weights::Norm(1.0));
            }
            add(name("ffn_norm"), &[hidden], Weights::Norm(1.25));
            add(name("ffn_gate_inp"), &[experts, hidden], Weights::Matrix(F32));
            add(name("ffn_gate_exps"), &[experts, expert_width, hidden], matrix(Q4K));
            add(name("ffn_up_exps"), &[experts, expert_width, hidden], matrix(Q4K));
            add(name("ffn_down_exps"), &[experts, hidden, expert_width], matrix(finer));
        }
        add("output_norm".into(), &[hidden], Weights::OutputNorm);
        if is_qwen {
            add("output".into(), &[VOCAB, hidden], matrix(Q6K));
        }
        tensors
    }
}

impl Planned {
    fn shape(&self) -> Shape {
        let (&cols, outer) = self.dims.split_last().expect("a tensor has a dimension");
        let ty = match self.weights {
            Weights::Matrix(ty) if cols.is_multiple_of(ty.block_values()) => ty,
            Weights::Matrix(_) | Weights::Embedding => Q8_0,
            Weights::Norm(_) | Weights::OutputNorm => F32,
        };
        Shape { ty, rows: outer.iter().product(), cols }
    }

    fn bytes(&self, seed: u64) -> Vec<u8> {
        let shape = self.shape();
        let values = || random_values(shape.rows * shape.cols, seed);
        let floats = |map: &dyn Fn(f32) -> f32| {
            values().into_iter().flat_map(|value| map(value).to_le_bytes()).collect()
        };
        match self.weights {
            Weights::Matrix(_) => random_weights(shape, seed),
            Weights::Norm(mean) => floats(&|value| mean + 0.2 * value),
            Weights::OutputNorm => floats(&|value| 3.0 * value),
            Weights::Embedding => {
                let mut bytes = vec![0; shape.bytes()];
                quantize_q8_0(&values(), &mut bytes);
                bytes
            }
        }
    }
}
