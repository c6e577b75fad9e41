//! A model while its architecture's file builds it: the program so far, and where its weights come from.

use std::collections::HashMap;

use terrace_program::{Builder, Matrix, Mlp, Vector};

use super::loader::Loader;
use super::rope;
use super::scope::Scope;
use crate::{ExpertStack, Result, Source, Sources, Spec, Tensor};

const MAX_EXPERTS_USED: usize = 16;

pub(super) struct Assembly {
    pub builder: Builder,
    pub sources: Sources,
    pub vocab: usize,
    pub experts_used: usize,
    pub norm_epsilon: f32,
    /// Multiplies each block's result before it is added to the residual.
    pub residual_scale: f32,
    /// As in `Logits`.
    pub logit_divisor: f32,
    pub logit_soft_cap: Option<f32>,
    /// The head's matrix, which a draft layer uses too. It is the embedding, where the two are tied.
    pub output: Matrix,
    /// By the name of their tensor, so that one which two steps name is held once.
    vectors: HashMap<String, Vector>,
    constants: Vec<(Vec<f32>, Vector)>,
}

impl Assembly {
    /// For a residual of this many branches, with every multiplier at 1.
    pub fn new(file: &Loader, branches: usize) -> Result<Self> {
        let (experts_used, most) = (file.size("expert_used_count")?, file.experts.min(MAX_EXPERTS_USED));
        file.check(
            experts_used <= most,
            "the number of experts used",
            experts_used,
            format!("at most {most}"),
        )?;
        let vocab = file.rows("token_embd")?;
        file.check(vocab > 0, "the vocabulary's size", vocab, "at least 1")?;
        let embedding = file.tensor("token_embd", &[vocab, file.hidden])?;
        let output =
            file.tensor(if file.has("output") { "output" } else { "token_embd" }, &[vocab, file.hidden])?;
        let mut builder = Builder::new(branches * file.hidden);
        Ok(Self {
            output: builder.matrix(output.shape),
            builder,
            sources: Sources {
                weights: vec![Source::Matrix(output)],
                banks: Vec::new(),
                embedding,
                ngrams: None,
                embedding_scale: 1.0,
            },
            vocab,
            experts_used,
            norm_epsilon: file.factor_or("attention.layer_norm_rms_epsilon", 1e-6)?,
            residual_scale: 1.0,
            logit_divisor: 1.0,
            logit_soft_cap: None,
            vectors: HashMap::new(),
            constants: Vec::new(),
        })
    }

    /// Adds the main layers, each by `add_layer` with its index, and then the usual head.
    pub fn with_layers(
        mut self,
        file: &Loader,
        mut add_layer: impl FnMut(&mut Scope, usize) -> Result<()>,
    ) -> Result<Self> {
        for index in 0..file.main_layers()? {
            add_layer(&mut Scope::layer(file, &mut self, index), index)?;
        }
        Scope::head(file, &mut self).plain_head()?;
        Ok(self)
    }

    pub fn vector(&mut self, tensor: Tensor) -> Vector {
        *self.vectors.entry(tensor.name.clone()).or_insert_with(|| {
            let vector = self.builder.vector(tensor.shape.rows * tensor.shape.cols);
            self.sources.weights.push(Source::Floats(tensor));
            vector
        })
    }

    pub fn constant(&mut self, values: Vec<f32>) -> Vector {
        if let Some(&(_, vector)) = self.constants.iter().find(|(known, _)| *known == values) {
            return vector;
        }
        let vector = self.builder.vector(values.len());
        self.constants.push((values.clone(), vector));
        self.sources.weights.push(Source::Constant(values));
        vector
    }

    pub fn matrix(&mut self, tensor: Tensor) -> Matrix {
        let matrix = self.builder.matrix(tensor.shape);
        self.sources.weights.push(Source::Matrix(tensor));
        matrix
    }

    pub fn mlp(&mut self, stack: ExpertStack) -> Mlp {
        let mlp = self.builder.mlp(stack.layout);
        self.sources.weights.push(Source::Mlp(Box::new(stack)));
        mlp
    }

    pub fn finish(self, file: &Loader) -> Result<(Spec, Sources)> {
        let file_stem = file.gguf.path().file_stem().unwrap_or_default().to_string_lossy();
        let spec = Spec {
            architecture: file.architecture.to_owned(),
            name: file.gguf.get("general.name")?.unwrap_or_else(|| file_stem.into_owned()),
            hidden: file.hidden,
            vocab: self.vocab,
            context_tokens: rope::context_tokens(file)?,
            experts: file.experts,
            experts_used: self.experts_used,
            history_tokens: self.sources.ngrams.as_ref().map_or(0, |table| table.multipliers.len() - 1),
            program: self.builder.finish(),
            tower: None,
        };
        Ok((spec, self.sources))
    }
}
