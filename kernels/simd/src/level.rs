//! The choice of instruction set, made at run time.

use std::fmt;

use crate::lanes::{Avx2, Avx512, Lanes, Word};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Scalar,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 with BW, VL and VNNI.
    Avx512,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LevelError {
    #[error("unknown SIMD level {0:?}: use auto, scalar, avx2 or avx512")]
    Unknown(String),
    #[error("this CPU cannot run {wanted} kernels: the best that it has is {best}")]
    Unsupported { wanted: Level, best: Level },
}

/// Code that is compiled once for each level. It and all that it calls must be `#[inline(always)]`, or it
/// gets the baseline's instructions.
pub(crate) trait Kernel {
    fn run<L: Lanes>(self);
}

impl Level {
    pub const ALL: [Self; 3] = [Self::Scalar, Self::Avx2, Self::Avx512];

    pub fn best() -> Self {
        Self::ALL.into_iter().rfind(|level| level.is_supported()).unwrap_or(Self::Scalar)
    }

    /// The level of that name, if this CPU has it. An empty name or `auto` is the best one.
    pub fn choose(name: &str) -> Result<Self, LevelError> {
        match Self::ALL.into_iter().find(|level| level.name() == name) {
            Some(level) if level.is_supported() => Ok(level),
            Some(wanted) => Err(LevelError::Unsupported { wanted, best: Self::best() }),
            None if ["", "auto"].contains(&name) => Ok(Self::best()),
            None => Err(LevelError::Unknown(name.into())),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    #[inline]
    pub fn is_supported(self) -> bool {
        macro_rules! has {
            ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
        }
        match self {
            Self::Scalar => true,
            Self::Avx2 => has!("avx2", "fma", "f16c"),
            Self::Avx512 => has!("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vl", "avx512vnni"),
        }
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        assert!(self.is_supported());
        // SAFETY: the CPU has the features, as was just checked.
        unsafe {
            match self {
                Self::Scalar => scalar(kernel),
                Self::Avx2 => avx2(kernel),
                Self::Avx512 => avx512(kernel),
            }
        }
    }

    /// Runs a kernel that looks up a grid. With AVX-512 that takes VBMI's byte permutes, which Intel's Cascade Lake and Cooper
    /// Lake lack, so those use AVX2.
    pub(crate) fn run_with_grids(self, kernel: impl Kernel) {
        assert!(self.is_supported());
        // SAFETY: the CPU has the features of this level and of the lower ones, and VBMI is checked.
        unsafe {
            match self {
                Self::Scalar => scalar(kernel),
                Self::Avx512 if is_x86_feature_detected!("avx512vbmi") => avx512_with_vbmi(kernel),
                Self::Avx2 | Self::Avx512 => avx2(kernel),
            }
        }
    }

    /// Runs plain code that the compiler vectorizes for this level. Rust never reorders or fuses float
    /// operations, so the bits stay the same. The closure must be `#[inline(always)]`.
    pub(crate) fn vectorized(self, code: impl FnOnce()) {
        struct Plain<F>(F);
        impl<F: FnOnce()> Kernel for Plain<F> {
            #[inline(always)]
            fn run<L: Lanes>(self) {
                self.0();
            }
        }
        self.run(Plain(code));
    }
}

#[inline(never)]
fn scalar(kernel: impl Kernel) {
    kernel.run::<Word>();
}

#[target_feature(enable = "avx2,fma,f16c")]
fn avx2(kernel: impl Kernel) {
    kernel.run::<Avx2>();
}

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
fn avx512(kernel: impl Kernel) {
    kernel.run::<Avx512>();
}

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni,avx512vbmi")]
fn avx512_with_vbmi(kernel: impl Kernel) {
    kernel.run::<Avx512>();
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
