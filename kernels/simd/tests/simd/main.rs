//! Each level against the scalar reference, and against each other where no reference fixes the bits.

mod attention;
mod exact;
mod pool;
mod products;
mod rates;
mod recurrent;
mod rows;
mod streams;

use terrace_simd::{Kernels, Level, LevelError, Threads};

/// Panics, and so never passes, on a CPU without the level.
fn kernels(level: Level, threads: usize) -> Kernels {
    Kernels::new(level, &Threads { scarce: true, ..Threads::unpinned(threads) }).unwrap()
}

macro_rules! at_level {
    ($module:ident, $level:ident, $attribute:meta) => {
        at_level!($module, $level, $attribute:
            products::products_match_the_reference
            products::extreme_values_do_not_saturate
            products::experts_match_the_reference
            attention::attention_is_right_and_depends_on_the_tokens_alone
            rows::row_operations_match_the_scalar_level
            recurrent::delta_net_is_right_and_depends_on_the_tokens_alone
            recurrent::recall_is_right_and_depends_on_the_tokens_alone
            streams::streams_are_right_and_each_token_stands_alone
        );
    };
    ($module:ident, $level:ident, $attribute:meta: $($file:ident::$test:ident)*) => {
        mod $module {$(
            #[test]
            #[$attribute]
            fn $test() {
                crate::$file::$test(terrace_simd::Level::$level);
            }
        )*}
    };
}

at_level!(scalar, Scalar, cfg(test));
at_level!(avx2, Avx2, cfg(test));
at_level!(avx512, Avx512, ignore = "needs a CPU with AVX-512 VNNI");

#[test]
fn a_level_is_chosen_by_name() {
    assert_eq!(
        ["", "auto", "scalar"].map(Level::choose),
        [Level::best(), Level::best(), Level::Scalar].map(Ok)
    );
    assert_eq!(Level::choose("neon"), Err(LevelError::Unknown("neon".into())));
    assert_eq!(Level::choose("avx512").is_ok(), Level::best() == Level::Avx512);
}
