//! What architectures share: GGUF's common keys and tensor names, checked against what the kernels can run.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Debug;
use std::ops::RangeInclusive;

use terrace_scalar::{GROUP_VALUES, Pairing};

use super::LayerLoader;
use crate::gguf::FromValue;
use crate::{Error, Gguf, Layer, Problem, Reader, Result, Rope, Spec, Tensor};

const MAX_EXPERTS: usize = 1024;
const MAX_EXPERTS_USED: usize = 16;
const HEAD_SIZES: [usize; 4] = [32, 64, 128, 256];

pub(super) struct Loader<'a> {
    pub gguf: &'a Gguf,
    architecture: &'a str,
    used: RefCell<HashSet<String>>,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub experts: usize,
}

impl<'a> Loader<'a> {
    pub(super) fn new(gguf: &'a Gguf, architecture: &'a str) -> Result<Self> {
        let used = RefCell::default();
        let keys =
            Self { gguf, architecture, used, hidden: 0, heads: 0, kv_heads: 0, head_size: 0, experts: 0 };
        let (hidden, heads) = (keys.size("embedding_length")?, keys.size("attention.head_count")?);
        let kv_heads = keys.get("attention.head_count_kv")?.unwrap_or(heads);
        let head_size = keys.get("attention.key_length")?.unwrap_or(hidden / heads);
        let value_size = keys.get("attention.value_length")?.unwrap_or(hidden / heads);
        let experts = keys.size("expert_count")?;

        keys.check_width("the hidden size", hidden)?;
        let divides = heads.is_multiple_of(kv_heads);
        keys.check(divides, "the number of KV heads", kv_heads, format!("a divisor of the {heads} heads"))?;
        keys.check_one_of("the head size", head_size, &HEAD_SIZES)?;
        keys.check(
            value_size == head_size,
            "the head size of V",
            value_size,
            format!("that of K, {head_size}"),
        )?;
        keys.check(
            experts <= MAX_EXPERTS,
            "the number of experts",
            experts,
            format!("at most {MAX_EXPERTS}"),
        )?;
        Ok(Self { hidden, heads, kv_heads, head_size, experts, ..keys })
    }

    /// A value under the architecture's prefix.
    pub(super) fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.gguf.get(&self.prefixed(key))
    }

    pub(super) fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.gguf.require(&self.prefixed(key))
    }

    pub(super) fn size(&self, key: &str) -> Result<usize> {
        let size: u32 = self.require(key)?;
        self.check(size > 0, &self.prefixed(key), size, "at least 1")?;
        Ok(size as usize)
    }

    pub(super) fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        self.get::<u32>(key)?.map_or(Ok(default), |_| self.size(key))
    }

    pub(super) fn size_in(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize> {
        let (size, allowed) = (self.size(key)?, format!("from {} to {}", range.start(), range.end()));
        self.check(range.contains(&size), &self.prefixed(key), size, allowed)?;
        Ok(size)
    }

    /// The first `length` items of an array.
    pub(super) fn list<T: FromValue<'a>>(&self, key: &str, length: usize) -> Result<Vec<T>> {
        let (mut list, what) =
            (self.require::<Vec<T>>(key)?, format!("the length of {}", self.prefixed(key)));
        self.check(list.len() >= length, &what, list.len(), format!("at least {length}"))?;
        list.truncate(length);
        Ok(list)
    }

    /// An array with an item for each layer, if the key is there.
    pub(super) fn for_each_layer<T: FromValue<'a>>(&self, key: &str) -> Result<Option<Vec<T>>> {
        self.get::<Vec<T>>(key)?.map(|_| self.list(key, self.size("block_count")?)).transpose()
    }

    /// A positive constant. Files write 0 for one that the model does not have.
    pub(super) fn factor_or(&self, key: &str, default: f32) -> Result<f32> {
        let factor = self.get(key)?.filter(|&factor| factor != 0.0).unwrap_or(default);
        self.check(factor.is_finite() && factor > 0.0, &self.prefixed(key), factor, "a positive number")?;
        Ok(factor)
    }

    /// The model with the layers that `layer` describes, and with every multiplier at 1.
    pub(super) fn spec(
        &self,
        output_reader: Reader,
        layer: impl Fn(&LayerLoader) -> Result<Layer>,
    ) -> Result<Spec> {
        let (experts_used, most) = (self.size("expert_used_count")?, self.experts.min(MAX_EXPERTS_USED));
        self.check(
            experts_used <= most,
            "the number of experts used",
            experts_used,
            format!("at most {most}"),
        )?;

        let vocab = self.rows("token_embd")?;
        self.check(vocab > 0, "the vocabulary's size", vocab, "at least 1")?;
        let embedding = self.tensor("token_embd", &[vocab, self.hidden])?;
        let output = if self.has("output") { "output" } else { "token_embd" };
        let layers = (0..self.main_layers()?).map(|index| layer(&LayerLoader { model: self, index }));
        let file_stem = self.gguf.path().file_stem().unwrap_or_default().to_string_lossy();
        Ok(Spec {
            architecture: self.architecture.to_owned(),
            name: self.gguf.get("general.name")?.unwrap_or_else(|| file_stem.into_owned()),
            hidden: self.hidden,
            vocab,
            context_tokens: self.size("context_length")?,
            norm_epsilon: self.factor_or("attention.layer_norm_rms_epsilon", 1e-6)?,
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_divisor: 1.0,
            experts: self.experts,
            experts_used,
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            gated_attention: false,
            streams: 1,
            delta_net: None,
            indexer: None,
            embedding,
            output_reader,
            output: self.tensor(output, &[vocab, self.hidden])?,
            layers: layers.collect::<Result<_>>()?,
            draft: None,
        })
    }

    /// All but the draft layers, which come last.
    pub(super) fn main_layers(&self) -> Result<usize> {
        let (layers, drafts) = (self.size("block_count")?, self.get("nextn_predict_layers")?.unwrap_or(0));
        self.check(
            drafts < layers,
            "the number of draft layers",
            drafts,
            format!("below the {layers} layers"),
        )?;
        Ok(layers - drafts)
    }

    /// The first. A file may count draft layers whose tensors it lacks.
    pub(super) fn draft_layer(&self) -> Result<LayerLoader<'_>> {
        let layer = LayerLoader { model: self, index: self.main_layers()? };
        let is_there = layer.index < self.size("block_count")? && layer.has("nextn.eh_proj");
        if is_there { Ok(layer) } else { Err(self.error(Problem::NoDraft)) }
    }

    /// A tensor that the description left out, a bias for instance, would silently give wrong answers.
    /// `matters` is given each tensor's layer, if it has one.
    pub(super) fn check_used(&self, matters: impl Fn(Option<usize>) -> bool) -> Result<()> {
        let layer = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        match self
            .gguf
            .tensor_names()
            .find(|&name| matters(layer(name)) && !self.used.borrow().contains(name))
        {
            Some(name) => Err(self.error(Problem::UnusedTensor(name.to_owned()))),
            None => Ok(()),
        }
    }

    pub(super) fn ignore(&self, prefix: &str) {
        let names = self.gguf.tensor_names().filter(|name| name.starts_with(prefix));
        self.used.borrow_mut().extend(names.map(str::to_owned));
    }

    pub(super) fn error(&self, problem: Problem) -> Error {
        self.gguf.error(problem)
    }

    pub(super) fn has(&self, stem: &str) -> bool {
        self.gguf.has_tensor(&format!("{stem}.weight"))
    }

    pub(super) fn rows(&self, stem: &str) -> Result<usize> {
        Ok(self.gguf.tensor(&format!("{stem}.weight"))?.shape.rows)
    }

    pub(super) fn tensor(&self, stem: &str, dims: &[usize]) -> Result<Tensor> {
        self.named_tensor(&format!("{stem}.weight"), dims)
    }

    /// Outer dimensions of 1 do not count, since some tools drop them.
    pub(super) fn named_tensor(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        let tensor = self.gguf.tensor(name)?;
        let is_one = |size: &&usize| **size == 1;
        if !tensor.dims.iter().skip_while(is_one).eq(dims.iter().skip_while(is_one)) {
            let Tensor { name: tensor, dims: found, .. } = tensor;
            return Err(self.error(Problem::WrongShape { tensor, found, expected: dims.to_vec() }));
        }
        self.used.borrow_mut().insert(tensor.name.clone());
        Ok(tensor)
    }

    pub(super) fn norm_reader(&self, stem: &str) -> Result<Reader> {
        Ok(Reader { norm: self.tensor(stem, &[self.hidden])?, hyper: None })
    }

    pub(super) fn rope(&self, pairing: Pairing) -> Result<Rope> {
        // A factor without a kind means linear scaling.
        let kind = self.get("rope.scaling.type")?.unwrap_or("linear");
        let factor = self.factor_or("rope.scaling.factor", self.factor_or("rope.scale_linear", 1.0)?)?;
        let unscaled = kind == "none" || (kind == "linear" && factor == 1.0);
        self.check(unscaled, "RoPE scaling", format!("{kind:?} by {factor}"), "off")?;

        let rotary: usize = self.get("rope.dimension_count")?.unwrap_or(self.head_size);
        let fits = rotary.is_multiple_of(2) && (2..=self.head_size).contains(&rotary);
        self.check(fits, "the rotary size", rotary, format!("even, and from 2 to {}", self.head_size))?;
        Ok(Rope { rotary, pairing, base: self.factor_or("rope.freq_base", 10_000.0)? })
    }

    fn prefixed(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub(super) fn check(
        &self,
        holds: bool,
        what: &str,
        found: impl ToString,
        allowed: impl ToString,
    ) -> Result<()> {
        if holds { Ok(()) } else { Err(self.error(Problem::unsupported(what, found, allowed))) }
    }

    pub(super) fn check_one_of(&self, what: &str, size: usize, sizes: &[usize]) -> Result<()> {
        self.check(sizes.contains(&size), what, size, format!("one of {sizes:?}"))
    }

    /// For a file with a draft layer.
    pub(super) fn check_as_in_model<T: PartialEq + Debug>(
        &self,
        what: &str,
        found: T,
        expected: T,
    ) -> Result<()> {
        if found == expected {
            Ok(())
        } else {
            Err(self.error(Problem::draft_mismatch(what, found, expected)))
        }
    }

    pub(super) fn check_width(&self, what: &str, width: usize) -> Result<()> {
        self.check(width.is_multiple_of(GROUP_VALUES), what, width, format!("a multiple of {GROUP_VALUES}"))
    }
}
