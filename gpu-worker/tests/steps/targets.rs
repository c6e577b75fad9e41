//! The devices that a case can run on.

use std::sync::{Arc, OnceLock};

use terrace_cuda::{Card, Kernels, LoweredStage};
use terrace_cuda_device::Cuda;
use terrace_device::Device;
use terrace_host_device::Host;
use terrace_program::WindowLimits;
use terrace_scalar::cases::Case;
use terrace_simd::Level;

#[derive(Clone, Copy, Debug)]
pub enum Target {
    Host {
        level: Level,
        threads: usize,
    },
    /// If it `is_crowded`, the stream waits for helpers, and grids are for one multiprocessor.
    Card {
        is_crowded: bool,
    },
}

impl Target {
    pub const SCALAR: Self = Self::Host { level: Level::Scalar, threads: 1 };
    pub const AVX2: Self = Self::Host { level: Level::Avx2, threads: 3 };
    pub const AVX512: Self = Self::Host { level: Level::Avx512, threads: 4 };
    pub const CARDS: [Self; 2] = [Self::Card { is_crowded: false }, Self::Card { is_crowded: true }];

    pub fn device(self) -> &'static dyn Device {
        static HOST: OnceLock<Host> = OnceLock::new();
        static CARDS: [OnceLock<Cuda>; 2] = [const { OnceLock::new() }; 2];
        let open = || Cuda::open(0, &cache_dir()).unwrap();
        match self {
            Self::Host { .. } => HOST.get_or_init(Host::default),
            Self::Card { is_crowded: false } => CARDS[0].get_or_init(open),
            Self::Card { is_crowded: true } => CARDS[1].get_or_init(|| open().with_multiprocessors(1)),
        }
    }
}

fn cache_dir() -> std::path::PathBuf {
    std::env::temp_dir().join("terrace-test-kernels")
}

/// Compiles the cases' kernels on all cores, which would otherwise happen a few at a time.
pub fn compile_for_the_card(cases: &[Case]) {
    let limits =
        WindowLimits { tokens: 32, outputs: 32, context_tokens: 32, resident_pages: 1, ram_pages: 1 };
    let units = cases
        .iter()
        .flat_map(|case| LoweredStage::new(&Arc::new(case.program.clone()), limits, case.kv).units);
    Kernels::load(Card::open(0).unwrap(), &units.collect(), &cache_dir().join("kernels")).unwrap();
}

/// Makes a test for `host` and one for a card of each function, which takes a `Target`.
#[macro_export]
macro_rules! on_each_device {
    ($($test:ident),*) => {
        mod host {$(
            #[test]
            fn $test() {
                super::$test($crate::targets::Target::AVX2);
            }
        )*}

        mod gpu {$(
            #[test]
            #[ignore = "needs an NVIDIA card"]
            fn $test() {
                $crate::targets::Target::CARDS.into_iter().for_each(super::$test);
            }
        )*}
    };
}
