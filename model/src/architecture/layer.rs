//! The tensors under `blk.INDEX`, by the names that all architectures share.

use terrace_scalar::{ExpertLayout, Pairing, Shape};

use super::Loader;
use crate::{Attention, Experts, Layer, Mixer, Reader, Result, SharedExpert, Tensor};

pub(super) struct LayerLoader<'a> {
    pub model: &'a Loader<'a>,
    pub index: usize,
}

impl LayerLoader<'_> {
    pub(super) fn name(&self, stem: &str) -> String {
        format!("blk.{}.{stem}", self.index)
    }

    pub(super) fn has(&self, stem: &str) -> bool {
        self.model.has(&self.name(stem))
    }

    pub(super) fn tensor(&self, stem: &str, dims: &[usize]) -> Result<Tensor> {
        self.model.tensor(&self.name(stem), dims)
    }

    /// Matrices with one input, each with its rows. A file may hold them as one, called `merged`.
    pub(super) fn merged_or_apart(
        &self,
        merged: &str,
        parts: &[(&str, usize)],
        cols: usize,
    ) -> Result<Vec<Tensor>> {
        if self.has(merged) {
            return Ok(vec![self.tensor(merged, &[parts.iter().map(|(_, rows)| rows).sum(), cols])?]);
        }
        parts.iter().map(|&(stem, rows)| self.tensor(stem, &[rows, cols])).collect()
    }

    pub(super) fn norm_reader(&self, stem: &str) -> Result<Reader> {
        self.model.norm_reader(&self.name(stem))
    }

    /// Grouped-query attention with the usual scale, and no norms.
    pub(super) fn attention(&self, pairing: Pairing, gated: bool) -> Result<Attention> {
        let &Loader { hidden, heads, kv_heads, head_size, .. } = self.model;
        let (q_rows, kv_rows) = ((1 + usize::from(gated)) * heads * head_size, kv_heads * head_size);
        let parts = [("attn_q", q_rows), ("attn_k", kv_rows), ("attn_v", kv_rows)];
        let [q, k, v] = self.merged_or_apart("attn_qkv", &parts, hidden)?.try_into().unwrap_or_else(
            |merged: Vec<Tensor>| {
                let v_start = q_rows + kv_rows;
                [0..q_rows, q_rows..v_start, v_start..v_start + kv_rows].map(|rows| merged[0].rows(rows))
            },
        );
        Ok(Attention {
            q,
            k,
            v,
            output: self.tensor("attn_output", &[hidden, heads * head_size])?,
            q_norm: None,
            k_norm: None,
            scale: (head_size as f64).powf(-0.5) as f32,
            rope: self.model.rope(pairing)?,
            indexer: None,
        })
    }

    /// Qwen's attention, with a norm on each head of Q and K.
    pub(super) fn normed_attention(&self, gated: bool) -> Result<Attention> {
        Ok(Attention {
            q_norm: Some(self.tensor("attn_q_norm", &[self.model.head_size])?),
            k_norm: Some(self.tensor("attn_k_norm", &[self.model.head_size])?),
            ..self.attention(Pairing::Halves, gated)?
        })
    }

    /// A layer of attention and routed experts alone, each behind a norm.
    pub(super) fn plain(&self, attention: Attention, expert_width: usize) -> Result<Layer> {
        let readers = [self.norm_reader("attn_norm")?, self.norm_reader("ffn_norm")?];
        self.with_experts(readers, Mixer::Attention(attention), expert_width)
    }

    /// The whole layer: `mixer`, then routed experts of the given width.
    pub(super) fn with_experts(&self, readers: [Reader; 2], mixer: Mixer, width: usize) -> Result<Layer> {
        let [mixer_reader, moe_reader] = readers;
        self.model.check_width("the expert width", width)?;
        Ok(Layer {
            ngrams: None,
            mixer_reader,
            mixer,
            moe_reader,
            experts: self.experts("exps", self.model.experts, width)?,
            router: self.tensor("ffn_gate_inp", &[self.model.experts, self.model.hidden])?,
            shared: None,
        })
    }

    pub(super) fn shared_expert(&self, width: usize) -> Result<SharedExpert> {
        self.model.check_width("the shared expert's width", width)?;
        let weight = self.tensor("ffn_gate_inp_shexp", &[1, self.model.hidden])?;
        Ok(SharedExpert { expert: self.experts("shexp", 1, width)?, weight })
    }

    fn experts(&self, suffix: &str, count: usize, width: usize) -> Result<Experts> {
        let hidden = self.model.hidden;
        let stack =
            |part: &str, rows, cols| self.tensor(&format!("ffn_{part}_{suffix}"), &[count, rows, cols]);
        let (gate, up) = if self.has(&format!("ffn_gate_up_{suffix}")) {
            let both = stack("gate_up", 2 * width, hidden)?;
            (both.clone(), both)
        } else {
            (stack("gate", width, hidden)?, stack("up", width, hidden)?)
        };
        let down = stack("down", hidden, width)?;
        let one = |stack: &Tensor, rows| Shape { rows, ..stack.shape };
        let layout = ExpertLayout::new(one(&gate, width), one(&up, width), one(&down, hidden));
        Ok(Experts { layout, gate, up, down })
    }
}
