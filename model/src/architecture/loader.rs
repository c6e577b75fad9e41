//! Reads one file's keys and tensors for an architecture, and checks them against what the kernels can run.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Debug;
use std::ops::RangeInclusive;

use terrace_format::GROUP_VALUES;

use crate::gguf::FromValue;
use crate::{Error, Gguf, Problem, Result, Tensor};

/// The endings of tensors that serve only to round activations, or the KV cache, to FP4 or FP8.
const ACTIVATION_SCALES: [&str; 3] = [".input_scale", ".k_scale", ".v_scale"];
const MAX_EXPERTS: usize = 1024;

pub(super) struct Loader<'a> {
    pub gguf: &'a Gguf,
    pub architecture: &'a str,
    used: RefCell<HashSet<String>>,
    pub hidden: usize,
    pub heads: usize,
    pub experts: usize,
}

impl<'a> Loader<'a> {
    /// For a file that is no language model. It has no sizes of its own.
    pub(super) fn of_keys(gguf: &'a Gguf, prefix: &'a str) -> Self {
        Self { gguf, architecture: prefix, used: RefCell::default(), hidden: 0, heads: 0, experts: 0 }
    }

    pub(super) fn new(gguf: &'a Gguf, architecture: &'a str) -> Result<Self> {
        let keys = Self::of_keys(gguf, architecture);
        let (hidden, heads) = (keys.size("embedding_length")?, keys.size("attention.head_count")?);
        let experts = keys.get("expert_count")?.unwrap_or(0);

        keys.check_width("the hidden size", hidden)?;
        keys.check(
            experts > 0,
            "the number of experts",
            experts,
            "at least 1: dense models are not supported",
        )?;
        keys.check(
            experts <= MAX_EXPERTS,
            "the number of experts",
            experts,
            format!("at most {MAX_EXPERTS}"),
        )?;
        Ok(Self { hidden, heads, experts, ..keys })
    }

    /// A file gives one number for all layers, or one for each. A layer without attention has 0 there, and gets the
    /// number of the others.
    pub(super) fn kv_heads(&self, layer: usize) -> Result<usize> {
        let key = "attention.head_count_kv";
        if let Ok(Some(all)) = self.get::<Vec<usize>>(key) {
            let own = self.list(key, layer + 1)?[layer];
            Ok(if own == 0 { all.into_iter().max().unwrap_or(0) } else { own })
        } else {
            Ok(self.get(key)?.unwrap_or(self.heads))
        }
    }

    /// The size of a head, under a key such as `key_length`.
    pub(super) fn head_size(&self, key: &str) -> Result<usize> {
        Ok(self.get(&format!("attention.{key}"))?.unwrap_or(self.hidden / self.heads))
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
    pub(super) fn optional_factor(&self, key: &str) -> Result<Option<f32>> {
        let Some(factor) = self.get::<f32>(key)?.filter(|&factor| factor != 0.0) else { return Ok(None) };
        self.check(factor.is_finite() && factor > 0.0, &self.prefixed(key), factor, "a positive number")?;
        Ok(Some(factor))
    }

    pub(super) fn factor_or(&self, key: &str, default: f32) -> Result<f32> {
        Ok(self.optional_factor(key)?.unwrap_or(default))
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

    /// The index of the first draft layer. A file may count draft layers whose tensors it lacks.
    pub(super) fn draft_layer(&self) -> Result<usize> {
        let index = self.main_layers()?;
        let is_there = index < self.size("block_count")? && self.has(&format!("blk.{index}.nextn.eh_proj"));
        if is_there { Ok(index) } else { Err(self.error(Problem::NoDraft)) }
    }

    /// Refuses a tensor that the program left out, which would silently give wrong answers.
    /// `matters` is given each tensor's layer, if it has one.
    pub(super) fn check_used(&self, matters: impl Fn(Option<usize>) -> bool) -> Result<()> {
        let layer = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        match self
            .gguf
            .tensor_names()
            .filter(|name| !ACTIVATION_SCALES.iter().any(|suffix| name.ends_with(suffix)))
            .find(|&name| matters(layer(name)) && !self.used.borrow().contains(name))
        {
            Some(name) => Err(self.error(Problem::UnusedTensor(name.to_owned()))),
            None => Ok(()),
        }
    }

    /// Lets the tensors whose names start with `prefix` go unused.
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

    /// A tensor that must have these dimensions. Outer ones of 1 do not count, since some tools drop them.
    pub(super) fn named_tensor(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        let tensor = self.gguf.tensor(name)?;
        let is_one = |size: &&usize| **size == 1;
        if !tensor.dims.iter().skip_while(is_one).eq(dims.iter().skip_while(is_one)) {
            let Tensor { name: tensor, dims: found, .. } = tensor;
            return Err(self.error(Problem::WrongShape { tensor, found, expected: dims.to_vec() }));
        }
        self.used.borrow_mut().extend([name].into_iter().chain(tensor.scale_name()).map(str::to_owned));
        Ok(tensor)
    }

    /// Like `named_tensor`, for one that a file may lack.
    pub(super) fn optional_tensor(&self, name: &str, dims: &[usize]) -> Result<Option<Tensor>> {
        self.gguf.has_tensor(name).then(|| self.named_tensor(name, dims)).transpose()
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

    /// Refuses a draft layer whose file differs from the model's.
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
