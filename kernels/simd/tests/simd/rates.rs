//! Benchmarks, which print tables:
//! `cargo test --release -p terrace-simd -- --ignored --nocapture --test-threads 1 rates::`.

use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
use std::hint::black_box;
use std::time::{Duration, Instant};

use terrace_scalar::TensorType;
use terrace_simd::measure::{Load, expert_rate_under, ram_read_rate};
use terrace_simd::{Level, Pool, Threads};

/// Pinned. On a large machine, two cores are left to the other processes, as in the service.
fn threads() -> Threads {
    let cores = std::thread::available_parallelism().unwrap().get();
    let count = if cores > 4 { cores - 2 } else { cores };
    Threads { count, cores: (0..count).collect(), scarce: false }
}

/// Gigabytes of weights, and billions of multiplications, a second.
fn rates(load: Load, level: Level) -> (f64, f64) {
    let threads = threads();
    // On a thread of its own, since the measurement pins it.
    let rate =
        std::thread::spawn(move || expert_rate_under(load, level, &threads)).join().unwrap().unwrap() / 1e9;
    assert!(rate.is_normal());
    (rate, rate * (load.tokens * load.ty.block_values()) as f64 / load.ty.block_bytes() as f64)
}

#[test]
#[ignore = "a benchmark"]
fn misses_with_and_without_notice() {
    println!(
        "\n{} threads read RAM at {:.1} GB/s",
        threads().count,
        ram_read_rate(threads().count).unwrap() / 1e9
    );
    println!("µs an order: with 0, 20, 35 and 300 µs of notice; the same order again");
    for experts in [1, 2, 4] {
        let micros = |load: Load| (experts * load.layout().bytes) as f64 / rates(load, Level::best()).0 / 1e3;
        let load = Load { experts, ..Load::ONE_MISS };
        let noticed =
            [0, 20, 35, 300].map(|notice| micros(Load { notice: Duration::from_micros(notice), ..load }));
        println!("{experts} x Q4_K: {noticed:5.1?} {:5.1}", micros(Load { repeats: true, ..load }));
    }
}

#[test]
#[ignore = "a benchmark"]
fn batches_at_each_level() {
    for level in [Level::Avx2, Level::Avx512].into_iter().filter(|level| level.is_supported()) {
        for (experts, tokens) in [(4, 3), (8, 32)] {
            let (bytes, products) = rates(Load { experts, tokens, ..Load::ONE_MISS }, level);
            println!(
                "{level:>7} {experts} x Q4_K, {tokens:>3} tokens: {bytes:5.1} GB/s {products:7.1} GMAC/s"
            );
        }
    }
}

#[test]
#[ignore = "a benchmark"]
fn every_type() {
    for ty in TensorType::ALL {
        let [one, many] =
            [1, 32].map(|tokens| rates(Load { ty, experts: 2, tokens, ..Load::ONE_MISS }, Level::best()));
        println!("{ty:>8}: 1 token {:5.1} GB/s {:6.1} GMAC/s; 32 tokens {:7.1} GMAC/s", one.0, one.1, many.1);
    }
}

/// Loads from each line, in `streams` interleaved runs.
fn touch<const HINT: i32>(bytes: &[u8], streams: usize, ahead_bytes: usize) {
    let (run_bytes, mut sum) = (bytes.len() / streams, 0);
    for at in (0..run_bytes).step_by(64) {
        for stream in 0..streams {
            let byte = &bytes[stream * run_bytes + at];
            if at + ahead_bytes < run_bytes && ahead_bytes > 0 {
                // SAFETY: a prefetch never faults.
                unsafe { _mm_prefetch::<HINT>(std::ptr::from_ref(byte).wrapping_add(ahead_bytes).cast()) };
            }
            sum ^= byte;
        }
    }
    black_box(sum);
}

#[test]
#[ignore = "a benchmark"]
fn ways_to_read_an_experts_bytes() {
    const SHARE_BYTES: usize = 192 << 10;
    let mut pool = Pool::new(&threads()).unwrap();
    let mut region = memmap2::MmapMut::map_anon(1 << 30).unwrap();
    region.advise(memmap2::Advice::HugePage).unwrap();
    region.fill(1);
    pool.pin_caller();
    let mut rate = |touch: fn(&[u8], usize, usize), streams, ahead_bytes| {
        let (began, threads) = (Instant::now(), pool.threads());
        for round in region.chunks_exact(threads * SHARE_BYTES) {
            pool.for_each(threads, |share| {
                touch(&round[share * SHARE_BYTES..][..SHARE_BYTES], streams, ahead_bytes)
            });
        }
        region.len() as f64 / began.elapsed().as_secs_f64() / 1e9
    };
    println!("\nGB/s with no prefetch; T0, then T1, 1, 2, 4 and 8 KiB ahead");
    for streams in [1, 2, 4, 8] {
        let none = rate(touch::<_MM_HINT_T0>, streams, 0);
        let [t0, t1] = [touch::<_MM_HINT_T0>, touch::<_MM_HINT_T1>]
            .map(|touch| [1, 2, 4, 8].map(|kib| rate(touch, streams, kib << 10)));
        assert!(none.is_normal());
        println!("{streams} streams: {none:5.1} {t0:5.1?} {t1:5.1?}");
    }
}
