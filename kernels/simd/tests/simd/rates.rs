//! Benchmarks, which print tables: `cargo test --release -p terrace-simd -- --ignored --nocapture rates::`.

use terrace_scalar::TensorType;
use terrace_simd::measure::{Load, expert_rate_under, ram_read_rate};
use terrace_simd::{Level, Threads};

/// On a large machine, two cores are left to the other processes, as in the service.
fn threads() -> usize {
    let cores = std::thread::available_parallelism().unwrap().get();
    if cores > 4 { cores - 2 } else { cores }
}

/// Gigabytes of weights, and billions of multiplications, a second.
fn rates(load: Load, level: Level, threads: usize) -> (f64, f64) {
    let rate = expert_rate_under(load, level, &Threads::unpinned(threads)).unwrap() / 1e9;
    assert!(rate.is_normal());
    (rate, rate * (load.tokens * load.ty.block_values()) as f64 / load.ty.block_bytes() as f64)
}

#[test]
#[ignore = "a benchmark"]
fn misses_against_the_rate_of_ram() {
    for threads in [1, threads()] {
        println!("{threads} threads read RAM at {:.1} GB/s", ram_read_rate(threads).unwrap() / 1e9);
        for level in [Level::Avx2, Level::Avx512].into_iter().filter(|level| level.is_supported()) {
            for (experts, tokens) in [(1, 1), (2, 1), (8, 1), (4, 3), (8, 32), (2, 128)] {
                let (bytes, products) = rates(Load { experts, tokens, ..Load::ONE_MISS }, level, threads);
                println!(
                    "{level:>7} {experts} x Q4_K, {tokens:>3} tokens: {bytes:5.1} GB/s {products:7.1} GMAC/s"
                );
            }
        }
    }
}

#[test]
#[ignore = "a benchmark"]
fn every_type() {
    for ty in TensorType::ALL {
        let [one, many] =
            [1, 32].map(|tokens| rates(Load { ty, experts: 2, tokens }, Level::best(), threads()));
        println!("{ty:>8}: 1 token {:5.1} GB/s {:6.1} GMAC/s; 32 tokens {:7.1} GMAC/s", one.0, one.1, many.1);
    }
}
