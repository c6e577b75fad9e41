//! A compilation unit, which is some kernels with a step's shapes compiled in, and a launch of one of them.

use std::any::Any;
use std::hash::{Hash, Hasher};

use terrace_format::{TensorType, codebooks};

use crate::args;
use crate::shared::BASICS;

/// The text of some files of `device/`, end to end.
macro_rules! device_files {
    ($($name:literal),*) => {
        concat!($("#line 1 \"", $name, "\"\n", include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/device/", $name))),*)
    };
}
pub(crate) use device_files;

/// The code of one kind of step. It follows `args` and `common.cuh`.
pub(crate) struct Source {
    /// No two sources have the same.
    pub name: &'static str,
    /// Of its kernels' arguments.
    pub declarations: fn() -> String,
    pub text: &'static str,
}

impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Source {}

impl Hash for Source {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Unit {
    pub(crate) source: &'static Source,
    pub(crate) kernels: &'static [&'static str],
    /// Each becomes a `#define`.
    pub(crate) constants: Vec<(&'static str, usize)>,
    /// The weight types that its products decode.
    pub(crate) types: Vec<TensorType>,
}

/// A kernel with its grid and arguments, for `Stream::launch`.
pub struct Launch {
    pub unit: Unit,
    pub(crate) kernel: &'static str,
    pub(crate) grid: [usize; 3],
    pub(crate) threads: usize,
    pub(crate) args: Box<dyn Any + Send>,
}

impl Unit {
    pub(crate) fn new(
        source: &'static Source,
        kernels: &'static [&'static str],
        constants: Vec<(&'static str, usize)>,
    ) -> Self {
        Self { source, kernels, constants, types: Vec::new() }
    }

    /// No choice of a grid changes a result's bits.
    pub(crate) fn launch(
        &self,
        kernel: &'static str,
        grid: [usize; 3],
        threads: usize,
        args: impl Copy + Send + 'static,
    ) -> Launch {
        Launch { unit: self.clone(), kernel, grid, threads, args: Box::new(args) }
    }

    /// A launch with a thread for each four of a row's `values`.
    pub(crate) fn by_fours(
        &self,
        kernel: &'static str,
        values: usize,
        rows: usize,
        args: impl Copy + Send + 'static,
    ) -> Launch {
        self.launch(kernel, [values.div_ceil(512), rows, 1], 128, args)
    }

    /// What NVRTC compiles.
    pub(crate) fn text(&self) -> String {
        let mut text: String =
            self.constants.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
        let types: Vec<_> = self.types.iter().map(|ty| format!("TYPE({}, {})", ty.id(), ty.name())).collect();
        text += &format!("#define TYPES {}\n#define TYPE_COUNT {}\n", types.join(" "), types.len());
        if self.types.iter().any(|&ty| codebooks::are_used_by(ty)) {
            let declare = |(name, words): (&str, &[u32])| {
                let words: Vec<_> = words.iter().map(|word| format!("{word}u")).collect();
                format!("__device__ __align__(16) const u32 {name}_CODEBOOK[] = {{{}}};", words.join(","))
            };
            text += &format!("#define CODEBOOKS {}\n", codebooks::ALL.map(declare).concat());
        }
        let Source { declarations, text: own, .. } = self.source;
        [&text, BASICS, &args::declarations(), &declarations(), device_files!("common.cuh"), own].concat()
    }
}
