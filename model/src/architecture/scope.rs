//! Adds the steps of one layer, or of the head, and finds its tensors by the names that GGUF files give them.

use terrace_program::steps::{Logits, RmsNorm};
use terrace_program::{ValueId, Vector};

use super::assembly::Assembly;
use super::loader::Loader;
use crate::{Result, Tensor};

pub(super) struct Scope<'a> {
    pub file: &'a Loader<'a>,
    pub model: &'a mut Assembly,
    /// None in the head.
    layer: Option<usize>,
    /// What blocks read and add to. A draft layer has one of its own.
    pub residual: ValueId,
}

impl<'a> Scope<'a> {
    pub fn layer(file: &'a Loader<'a>, model: &'a mut Assembly, index: usize) -> Self {
        model.builder.begin_layer();
        Self { file, layer: Some(index), residual: model.builder.residual(), model }
    }

    pub fn head(file: &'a Loader<'a>, model: &'a mut Assembly) -> Self {
        model.builder.begin_head();
        Self { file, layer: None, residual: model.builder.residual(), model }
    }

    pub fn draft(file: &'a Loader<'a>, model: &'a mut Assembly, index: usize) -> Self {
        model.builder.begin_draft();
        Self { file, layer: Some(index), residual: model.builder.residual(), model }
    }

    pub fn name(&self, stem: &str) -> String {
        self.layer.map_or_else(|| stem.to_owned(), |index| format!("blk.{index}.{stem}"))
    }

    pub fn has(&self, stem: &str) -> bool {
        self.file.has(&self.name(stem))
    }

    pub fn tensor(&self, stem: &str, dims: &[usize]) -> Result<Tensor> {
        self.file.tensor(&self.name(stem), dims)
    }

    /// A vector of `len` values, if the file has a tensor of this name, which includes its ending.
    pub fn optional_vector(&mut self, name: &str, len: usize) -> Result<Option<Vector>> {
        Ok(self.file.optional_tensor(&self.name(name), &[len])?.map(|tensor| self.model.vector(tensor)))
    }

    /// A norm of `size` values at a time, with these weights.
    pub fn norm_of(&mut self, weights: Tensor, size: usize) -> RmsNorm {
        RmsNorm { weights: self.model.vector(weights), size, epsilon: self.model.norm_epsilon }
    }

    pub fn norm(&mut self, stem: &str, size: usize) -> Result<RmsNorm> {
        Ok(self.norm_of(self.tensor(stem, &[size])?, size))
    }

    /// A norm whose weights follow from the metadata, or from a tensor by arithmetic.
    pub fn constant_norm(&mut self, weights: Vec<f32>) -> RmsNorm {
        RmsNorm {
            size: weights.len(),
            weights: self.model.constant(weights),
            epsilon: self.model.norm_epsilon,
        }
    }

    /// Adds a norm of a value's whole row.
    pub fn normalize(&mut self, stem: &str, input: ValueId) -> Result<ValueId> {
        let norm = self.norm(stem, self.model.builder.width(input))?;
        Ok(self.model.builder.norm(input, norm))
    }

    pub fn project_by(&mut self, tensor: Tensor, input: ValueId) -> ValueId {
        let matrix = self.model.matrix(tensor);
        self.model.builder.project(input, matrix)
    }

    /// Adds a product that gives `rows` values, with the bias that the file may have for it.
    pub fn project(&mut self, stem: &str, input: ValueId, rows: usize) -> Result<ValueId> {
        let matrix = self.model.matrix(self.tensor(stem, &[rows, self.model.builder.width(input)])?);
        let bias = self.optional_vector(&format!("{stem}.bias"), rows)?;
        Ok(self.model.builder.project_with_bias(input, matrix, bias))
    }

    /// Adds a product for each of the consecutive parts of a matrix, which have these numbers of rows.
    pub fn project_rows<const N: usize>(
        &mut self,
        stem: &str,
        parts: [usize; N],
        input: ValueId,
    ) -> Result<[ValueId; N]> {
        let rows = parts.iter().sum();
        let whole = self.tensor(stem, &[rows, self.model.builder.width(input)])?;
        let bias = self.file.optional_tensor(&self.name(&format!("{stem}.bias")), &[rows])?;
        let (bias, mut end) = (bias.map(|bias| bias.floats()).transpose()?, 0);
        Ok(parts.map(|rows| {
            end += rows;
            let matrix = self.model.matrix(whole.rows(end - rows..end));
            let bias = bias.as_ref().map(|bias| self.model.constant(bias[end - rows..end].to_vec()));
            self.model.builder.project_with_bias(input, matrix, bias)
        }))
    }

    /// Adds two products for a matrix whose `heads` each have consecutive parts with these numbers of rows. A product
    /// has its first part of all heads, then its second part of all heads, and so on.
    pub fn project_interleaved(
        &mut self,
        stem: &str,
        heads: usize,
        parts: [&[usize]; 2],
        input: ValueId,
    ) -> Result<[ValueId; 2]> {
        let stride = parts.into_iter().flatten().sum();
        let whole = self.tensor(stem, &[heads.saturating_mul(stride), self.model.builder.width(input)])?;
        let mut end = 0;
        Ok(parts.map(|sizes| {
            let ranges = sizes.iter().map(|rows| {
                end += rows;
                end - rows..end
            });
            self.project_by(whole.rows_of_each(stride, ranges.collect()), input)
        }))
    }

    /// Adds products of one input, each named with its rows. A file may hold their matrices as one, called `merged`.
    pub fn project_parts<const N: usize>(
        &mut self,
        merged: &str,
        parts: [(&str, usize); N],
        input: ValueId,
    ) -> Result<[ValueId; N]> {
        if self.has(merged) {
            return self.project_rows(merged, parts.map(|(_, rows)| rows), input);
        }
        let mut results = [input; N];
        for (result, (stem, rows)) in results.iter_mut().zip(parts) {
            *result = self.project(stem, input, rows)?;
        }
        Ok(results)
    }

    /// Adds a block's result to the residual. Hyper-connections give an `injection`.
    pub fn add(&mut self, result: ValueId, injection: Option<ValueId>) {
        self.model.builder.add_residual(self.residual, result, injection, self.model.residual_scale);
    }

    /// Adds a block that reads the residual through the norm `stem`, and whose result is added to it.
    pub fn pre_norm_block(
        &mut self,
        stem: &str,
        block: impl FnOnce(&mut Self, ValueId) -> Result<ValueId>,
    ) -> Result<()> {
        let input = self.normalize(stem, self.residual)?;
        let result = block(self, input)?;
        self.add(result, None);
        Ok(())
    }

    /// The residual's rows for the window's outputs.
    pub fn outputs(&mut self) -> ValueId {
        self.model.builder.gather(self.residual)
    }

    /// Ends the pass with the output matrix.
    pub fn logits(&mut self, input: ValueId) {
        let input = self.model.builder.project(input, self.model.output);
        let Assembly { logit_divisor: divisor, logit_soft_cap: soft_cap, .. } = *self.model;
        self.model.builder.push(Logits { input, divisor, soft_cap });
    }

    /// The usual head: a norm, and then the logits.
    pub fn plain_head(&mut self) -> Result<()> {
        let outputs = self.outputs();
        let input = self.normalize("output_norm", outputs)?;
        self.logits(input);
        Ok(())
    }
}
