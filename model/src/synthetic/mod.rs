//! Models with random weights, for tests and for `terrace doctor`.
//!
//! Embeddings and the outputs of attention and experts all have a magnitude near 1. So every tensor affects the logits,
//! while routing still varies from token to token.

mod copy;
mod hybrid;
mod plan;
mod vocabulary;
mod weights;

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;

use terrace_format::TensorType;

pub use self::copy::{write_edited, write_quantized};
use self::plan::Plan;
pub use self::vocabulary::VOCAB;
use self::weights::Planned;
use crate::gguf::Header;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    GraniteMoe,
    Qwen3Moe,
    /// DeltaNet in the even layers.
    Qwen35Moe,
    /// DeltaNet in the even layers, n-grams in layer 2, and an indexer that keeps 32 tokens.
    Qwen4Exp,
}

/// The kind of draft (MTP) layer, for the two architectures that may have one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftHead {
    None,
    /// Almost never right.
    Random,
    /// Right about 70% of the time: the model's embeddings outweigh its layers, and the head passes the
    /// next token's embedding on.
    Accurate,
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
    /// The head size of DeltaNet and of the indexer.
    pub small_head_size: usize,
    pub experts: usize,
    pub experts_used: usize,
    pub expert_width: usize,
    pub context_tokens: usize,
    pub draft: DraftHead,
    /// Whether matrices with the same input and type are merged into one tensor. The weights stay the same.
    pub merged: bool,
    pub seed: u64,
}

impl Architecture {
    fn name(self) -> &'static str {
        match self {
            Self::GraniteMoe => "granitemoe",
            Self::Qwen3Moe => "qwen3moe",
            Self::Qwen35Moe => "qwen35moe",
            Self::Qwen4Exp => "qwen4exp",
        }
    }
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
            small_head_size: 64,
            experts: 16,
            experts_used: 4,
            expert_width: 256,
            context_tokens: 4096,
            draft: DraftHead::None,
            merged: false,
            seed: 1,
        }
    }

    /// A model whose layers all attend, for callers that need no particular architecture.
    pub fn transformer() -> Self {
        Self::new(Architecture::Qwen3Moe)
    }

    /// A model with recurrent layers between those that attend.
    pub fn hybrid() -> Self {
        Self::new(Architecture::Qwen35Moe)
    }

    /// Writes the model as a GGUF file. The same settings always give the same bytes.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        self.write_with(path, |_| ())
    }

    /// Like `write`, but lets `edit` change the metadata first.
    pub fn write_with(&self, path: &Path, edit: impl FnOnce(&mut Header)) -> io::Result<()> {
        let mut plan = Plan::main(self);
        if self.draft != DraftHead::None {
            plan.draft();
        }
        self.write_tensors(path, &plan.tensors, self.draft != DraftHead::None, edit)
    }

    /// Like `write`, but without the draft layer.
    pub fn write_main(&self, path: &Path) -> io::Result<()> {
        self.write_tensors(path, &Plan::main(self).tensors, false, |_| ())
    }

    /// Writes a separate draft file as converters do: the draft layer, the embedding and the head, and no other layer.
    pub fn write_draft(&self, path: &Path) -> io::Result<()> {
        let mut plan = Plan::main(self);
        plan.draft();
        let kept = [&plan.prefix, "token_embd.", "output.", "output_norm."];
        plan.tensors.retain(|tensor| kept.iter().any(|prefix| tensor.name.starts_with(prefix)));
        self.write_tensors(path, &plan.tensors, true, |_| ())
    }

    fn write_tensors(
        &self,
        path: &Path,
        tensors: &[Planned],
        drafts: bool,
        edit: impl FnOnce(&mut Header),
    ) -> io::Result<()> {
        let mut header = self.metadata(drafts.into());
        let tensors: Vec<_> =
            tensors.iter().cloned().chain(tensors.iter().flat_map(Planned::scales)).collect();
        for tensor in &tensors {
            header.add_tensor(&tensor.name, tensor.shape().ty, &tensor.merged_dims());
        }
        edit(&mut header);
        let mut writer = header.write_to(BufWriter::new(File::create(path)?))?;
        tensors.iter().try_for_each(|tensor| writer.append(&tensor.merged_bytes()))?;
        writer.finish().map(drop)
    }

    fn metadata(&self, draft_layers: usize) -> Header {
        let architecture = self.architecture.name();
        let width_key = match self.architecture {
            Architecture::GraniteMoe => "feed_forward_length",
            _ => "expert_feed_forward_length",
        };
        let sizes = [
            ("block_count", self.layers + draft_layers),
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
        if self.is_hybrid() {
            self.add_hybrid_keys(&mut header, draft_layers);
        }
        vocabulary::add_to(&mut header);
        header
    }
}
