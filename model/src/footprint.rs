//! What the parts of a model take on a device.

use std::ops::Range;

use crate::{Layer, Mixer, Reader, Spec, Tensor};

impl Spec {
    /// All but the draft layer.
    pub fn main_layers(&self) -> usize {
        self.layers.len() - usize::from(self.draft.is_some())
    }

    /// Whether a sequence has state beside its KV cache.
    pub fn is_recurrent(&self) -> bool {
        self.state_bytes(0..self.layers.len()) > 0
    }

    /// How many tokens before its own a token's n-grams reach.
    pub fn history_tokens(&self) -> usize {
        self.ngrams().map_or(0, |ngrams| ngrams.table.multipliers.len() - 1)
    }

    /// The values that `Model::ngram_rows` gives for a token.
    pub fn ngram_width(&self) -> usize {
        self.ngrams().map_or(0, |ngrams| ngrams.key.shape.cols)
    }

    /// One sequence's recurrent state at one position, in these layers.
    pub fn state_bytes(&self, layers: Range<usize>) -> usize {
        let floats = self.layers[layers].iter().map(|layer| {
            let delta_net = self.delta_net.filter(|_| matches!(layer.mixer, Mixer::DeltaNet(_)));
            let past_tokens = layer.ngrams.as_ref().map_or(0, |ngrams| (ngrams.taps - 1) * ngrams.dilation);
            delta_net.map_or(0, |shape| shape.state_floats()) + past_tokens * self.streams * self.hidden
        });
        floats.sum::<usize>() * size_of::<f32>()
    }

    /// What the last stage holds beside its layers: the output matrix, its reader and the `Draft`.
    pub fn head_bytes(&self) -> usize {
        let mut parts = Parts { floats: Vec::new(), matrices: vec![&self.output] };
        parts.add_reader(&self.output_reader);
        if let Some(draft) = &self.draft {
            parts.floats.extend([&draft.embedding_norm, &draft.hidden_norm]);
            parts.matrices.push(&draft.join);
            parts.add_reader(&draft.output_reader);
        }
        parts.bytes()
    }

    pub(crate) fn ngrams(&self) -> Option<&crate::Ngrams> {
        self.layers.iter().find_map(|layer| layer.ngrams.as_ref())
    }
}

impl Layer {
    /// The layer's small tensors, such as norms, which devices hold as f32.
    pub fn trunk_floats(&self) -> Vec<&Tensor> {
        self.parts().floats
    }

    /// The layer's matrices other than its experts, which devices hold tiled.
    pub fn trunk_matrices(&self) -> Vec<&Tensor> {
        self.parts().matrices
    }

    /// What the layer takes on a device, without its routed experts, KV cache and recurrent state.
    pub fn trunk_bytes(&self) -> usize {
        self.parts().bytes() + self.shared.as_ref().map_or(0, |shared| shared.expert.layout.bytes)
    }

    fn parts(&self) -> Parts<'_> {
        let mut parts = Parts { floats: Vec::new(), matrices: vec![&self.router] };
        parts.matrices.extend(self.shared.as_ref().map(|shared| &shared.weight));
        parts.add_reader(&self.mixer_reader);
        parts.add_reader(&self.moe_reader);
        parts.add_mixer(&self.mixer);
        if let Some(ngrams) = &self.ngrams {
            parts.floats.extend([
                &ngrams.key_norm,
                &ngrams.query_norm,
                &ngrams.convolution_norm,
                &ngrams.convolution,
            ]);
            parts.matrices.extend([&ngrams.key, &ngrams.value]);
        }
        parts
    }
}

struct Parts<'a> {
    floats: Vec<&'a Tensor>,
    matrices: Vec<&'a Tensor>,
}

impl<'a> Parts<'a> {
    fn add_reader(&mut self, reader: &'a Reader) {
        self.floats.push(&reader.norm);
        self.matrices.extend(reader.hyper.iter().flat_map(|hyper| hyper.down.iter().chain([&hyper.up])));
    }

    fn add_mixer(&mut self, mixer: &'a Mixer) {
        match mixer {
            Mixer::Attention(attention) => {
                self.floats.extend(attention.q_norm.iter().chain(&attention.k_norm));
                self.matrices.extend([&attention.q, &attention.k, &attention.v, &attention.output]);
                if let Some(indexer) = &attention.indexer {
                    self.floats.extend([&indexer.q_norm, &indexer.k_norm]);
                    self.matrices.extend([&indexer.q, &indexer.k]);
                }
            }
            Mixer::DeltaNet(net) => {
                self.floats.extend([&net.convolution, &net.decay, &net.step_bias, &net.norm]);
                self.matrices.extend(net.inputs.iter().chain([&net.output]));
            }
        }
    }

    fn bytes(&self) -> usize {
        let floats =
            self.floats.iter().map(|tensor| tensor.shape.rows * tensor.shape.cols * size_of::<f32>());
        floats.chain(self.matrices.iter().map(|matrix| matrix.shape.tiled_bytes())).sum()
    }
}
