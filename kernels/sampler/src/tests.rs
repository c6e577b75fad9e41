use std::time::Instant;

use super::*;

const PLAIN: SamplingParams = SamplingParams {
    temperature: 1.0,
    top_k: 0,
    top_p: 1.0,
    min_p: 0.0,
    seed: 0,
    biases: Vec::new(),
    penalties: None,
};

/// Made-up logits, skewed and unsorted, that span about `spread` nats.
fn row(vocab: usize, spread: f32) -> Vec<f32> {
    (0..vocab as u64).map(|id| math::uniform([id, 0, 0]).powi(4) as f32 * spread - 3.0).collect()
}

fn ranked(logits: &[f32]) -> Vec<usize> {
    let mut ids: Vec<_> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    ids
}

/// The distribution that `sampling` describes, by sorting, in f64.
fn expected(logits: &[f32], sampling: &SamplingParams) -> Vec<f64> {
    let mut ids = ranked(logits);
    ids.truncate(if sampling.top_k == 0 { logits.len() } else { sampling.top_k as usize });
    let weight = |id: usize| f64::from((logits[id] - logits[ids[0]]) / sampling.temperature).exp();
    let total: f64 = ids.iter().map(|&id| weight(id)).sum();
    let (mut kept, mut mass) = (vec![0.0; logits.len()], 0.0);
    for &id in &ids {
        if mass > 0.0 && (mass >= total * f64::from(sampling.top_p) || weight(id) < sampling.min_p.into()) {
            break;
        }
        kept[id] = weight(id);
        mass += kept[id];
    }
    kept.iter().map(|weight| weight / mass).collect()
}

fn samples(logits: &[f32], sampling: &SamplingParams, count: usize) -> Vec<u32> {
    (0..count).map(|position| sample(sampling, Row::new(logits), None, position).unwrap()).collect()
}

#[test]
fn samples_follow_the_distribution_that_sorting_gives() {
    const DRAWS: usize = 40_000;
    let cases = [(1.0, 0, 1.0, 0.0), (0.5, 0, 0.9, 0.0), (3.0, 0, 0.05, 0.0), (1.0, 7, 1.0, 0.0)];
    let more = [
        (2.0, 200, 0.5, 0.0),
        (1.0, 0, 1.0, 0.3),
        (1.0, 900, 0.8, 0.2),
        (1.0, 0, 0.0, 0.0),
        (1e-44, 0, 1.0, 0.0),
    ];
    for logits in [row(300, 7.0), row(300, 7.0).iter().map(|logit| logit.round()).collect()] {
        for (temperature, top_k, top_p, min_p) in cases.into_iter().chain(more) {
            let sampling = SamplingParams { temperature, top_k, top_p, min_p, ..PLAIN };
            let mut counts = vec![0.0; logits.len()];
            samples(&logits, &sampling, DRAWS).iter().for_each(|&id| counts[id as usize] += 1.0);
            for (id, probability) in expected(&logits, &sampling).into_iter().enumerate() {
                let mean = probability * DRAWS as f64;
                let allowed = if mean == 0.0 { 0.0 } else { 5.0 * mean.sqrt() + 2.0 };
                assert!(
                    (counts[id] - mean).abs() <= allowed,
                    "{sampling:?}: {id} came {} times, not {mean}",
                    counts[id]
                );
            }
        }
    }
}

/// Samples a row whose tail is light enough to be bounded, and returns the samples that fall in the tail. Each sample's
/// first attempt is aimed at the last `share` of the total weight.
fn tail_draws(top_p: f32, share: f64) -> Vec<usize> {
    // The best token, then a block that is half full, and one that is full.
    let weight = |id: usize| {
        if id == 0 {
            1.0
        } else if (128..192).contains(&id) || id >= 256 {
            5e-7_f32
        } else {
            0.0
        }
    };
    let scores: Vec<_> = (0..384).map(|id| weight(id).ln()).collect();
    let row = Row::new(&scores);
    let sampled_id = |key| {
        let mut attempts = 0;
        Weights::new(&row, 0.0, 1.0).sample(0.0, top_p, || {
            attempts += 1;
            if attempts == 1 { 1.0 - share * math::uniform([key, 0, 0]) } else { 0.0 }
        })
    };
    (0..40_000).map(sampled_id).filter(|&id| id > 0).collect()
}

#[test]
fn a_light_block_is_drawn_by_its_weight_and_not_by_its_bound() {
    let ids = tail_draws(1.0, 400.0 * 5e-7);
    let [half, empty, full] =
        [128..192, 192..256, 256..384].map(|range| ids.iter().filter(|&id| range.contains(id)).count());
    assert!(half.abs_diff(6400) < 400 && empty == 0 && full.abs_diff(12_800) < 500, "{half} {empty} {full}");
}

#[test]
fn a_nucleus_can_end_among_light_blocks() {
    // With this top-p, the nucleus ends at the 101st token of the tail.
    let top_p = (1.0 + 100.5 * 5e-7) / (1.0 + 192.0 * 5e-7);
    assert_eq!(tail_draws(top_p as f32, 400.0 * 5e-7).into_iter().max(), Some(256 + 100 - 64));
}

#[test]
fn a_draw_depends_on_the_seed_and_the_position_alone() {
    let logits = row(1000, 2.0);
    let sampling = |seed| SamplingParams { top_p: 0.5, seed, ..PLAIN };
    let tokens = samples(&logits, &sampling(1), 20);
    assert_eq!(sample(&sampling(1), Row::new(&logits), None, 13), Some(tokens[13]));
    assert_ne!(tokens, samples(&logits, &sampling(2), 20));
}

#[test]
fn logprobs_agree_with_f64_and_ties_go_to_the_lower_id() {
    for vocab in [3, 129, 152_003] {
        let logits: Vec<f32> = row(vocab, 120.0).iter().map(|logit| logit.round() / 4.0).collect();
        let ln_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let (chosen, top) = logprobs(&logits, 1, 20);
        let ids: Vec<_> = top.iter().map(|&(id, _)| id as usize).collect();
        assert_eq!(ids, ranked(&logits)[..vocab.min(20)]);
        for (id, logprob) in top.into_iter().chain([(1, chosen)]) {
            assert!((f64::from(logprob - logits[id as usize]) + ln_total).abs() < 1e-5, "{id}: {logprob}");
        }
    }
}

#[test]
fn exp_is_accurate_and_vectors_give_the_scalar_bits() {
    let scores: Vec<f32> = (0..4000).map(|step| step as f32 * -0.0199).collect();
    let scalar: Vec<f32> = scores.iter().map(|&score| math::exp(std::hint::black_box(score))).collect();
    for (&score, &weight) in scores.iter().zip(&scalar) {
        assert!(
            (f64::from(weight) / f64::from(score).exp() - 1.0).abs() < 5e-7,
            "exp({score}) is not {weight}"
        );
    }
    let total: f64 = scalar.chunks(row::LOGIT_BLOCK).map(|block| f64::from(math::sum(block))).sum();
    assert_eq!(Weights::new(&Row::new(&scores), 0.0, 1.0).total(), total);
    assert_eq!([0.0, -1e30, f32::NEG_INFINITY].map(math::exp), [1.0, 0.0, 0.0]);
}

#[test]
fn biases_act_as_if_they_were_in_the_row() {
    let logits = row(1000, 20.0);
    let best = ranked(&logits)[0] as u32;
    let mut biases = [(best, -100.0), (999, 9.0), (5, 30.0), (999, 9.0), (5, -12.0)];
    biases.sort_by_key(|&(token, _)| token);
    let mut changed = logits.clone();
    biases.iter().for_each(|&(token, amount)| changed[token as usize] += amount);
    for (temperature, top_k, top_p) in [(0.0, 0, 1.0), (1.0, 0, 1.0), (1.0, 0, 0.7), (1.0, 3, 1.0)] {
        let plain = SamplingParams { temperature, top_k, top_p, ..PLAIN };
        let biased = SamplingParams {
            biases: biases.map(|(token, amount)| Bias { token, amount }).into(),
            ..plain.clone()
        };
        assert_eq!(samples(&logits, &biased, 500), samples(&changed, &plain, 500));
        assert_ne!(samples(&logits, &biased, 500), samples(&logits, &plain, 500));
    }
}

/// Penalizes a prompt that has every third token, and an answer that has every seventh up to three times.
fn penalties(vocab: u32, repetition: f32, presence: f32, frequency: f32) -> Penalties {
    let seen = (0..vocab).step_by(7).map(|token| Seen { token, uses: 1 + token % 3 }).collect();
    Penalties { repetition, presence, frequency, prompt: (0..vocab).step_by(3).collect(), seen }
}

#[test]
fn masks_and_penalties_act_as_if_they_were_in_the_row() {
    const VOCAB: u32 = 5003;
    let masks: [&dyn Fn(u32) -> bool; 3] =
        [&|_| true, &|id| id % 5 != 0 && id / 300 != 2, &|id| id % 997 == 11];
    // In a flat row no block is light, so equal scores give equal samples whatever the bounds are.
    for (logits, is_flat) in [(row(VOCAB as usize, 5.0), true), (row(VOCAB as usize, 90.0), false)] {
        for (repetition, presence, frequency) in
            [(1.3, 0.0, 0.0), (0.7, 0.5, 0.2), (1.0, 0.5, -0.9), (2.0, -2.0, 0.1)]
        {
            for allows in masks {
                let edited = |(id, &logit): (u32, &f32)| {
                    let repeated = if logit > 0.0 { logit / repetition } else { logit * repetition };
                    match id {
                        _ if !allows(id) => f32::NEG_INFINITY,
                        _ if id % 7 == 0 => repeated - (presence + frequency * (1 + id % 3) as f32),
                        _ if id % 3 == 0 => repeated,
                        _ => logit,
                    }
                };
                let changed: Vec<f32> = (0..).zip(&logits).map(edited).collect();
                let mask: TokenSet = (0..VOCAB).filter(|&id| allows(id)).collect();
                let cases = [(0.0, 0, 1.0), (9.0, 9, 0.9), (9.0, 300, 1.0), (2.0, 0, 0.8)];
                for &(temperature, top_k, top_p) in &cases[..3 + usize::from(is_flat)] {
                    let plain = SamplingParams { temperature, top_k, top_p, ..PLAIN };
                    let penalties = Some(penalties(VOCAB, repetition, presence, frequency));
                    let sampling = SamplingParams { penalties, ..plain.clone() };
                    let found =
                        (0..20).map(|at| sample(&sampling, Row::new(&logits), Some(&mask), at).unwrap());
                    assert_eq!(
                        Vec::from_iter(found),
                        samples(&changed, &plain, 20),
                        "{plain:?} {repetition}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_mask_with_every_token_changes_no_sample_and_an_empty_one_gives_none() {
    let logits = row(5003, 40.0);
    for penalties in [None, Some(penalties(5003, 1.3, 0.5, 0.1))] {
        let sampling = SamplingParams { penalties, top_p: 0.99, ..PLAIN };
        let masked = |mask: &TokenSet, at| sample(&sampling, Row::new(&logits), Some(mask), at);
        let found = (0..300).map(|at| masked(&TokenSet::all(5003), at).unwrap());
        assert_eq!(Vec::from_iter(found), samples(&logits, &sampling, 300));
        assert_eq!(masked(&TokenSet::default(), 0), None);
    }
}

#[test]
fn a_prompt_with_the_whole_vocabulary_has_no_further_block_read() {
    // Each block's logits are one lower than those before. Past the best 16 of 1,000, a block that is read would win.
    const VOCAB: usize = 1000 * LOGIT_BLOCK;
    let maxima: Vec<_> = (0..1000).map(|block| 10.0 - block as f32).collect();
    let logits: Vec<_> = (0..VOCAB)
        .map(|id| id / LOGIT_BLOCK)
        .map(|block| if block < 16 { maxima[block] } else { 1e6 })
        .collect();
    let penalties = Penalties { prompt: TokenSet::all(VOCAB), ..penalties(0, 1.1, 0.0, 0.0) };
    let mask: TokenSet = (0..VOCAB as u32).step_by(2).collect();
    for (temperature, top_k) in [(0.0, 0), (0.5, 0), (1.0, 4)] {
        let sampling = SamplingParams { temperature, top_k, penalties: Some(penalties.clone()), ..PLAIN };
        for position in 0..20 {
            let token = sample(&sampling, Row::with_maxima(&logits, &maxima), Some(&mask), position).unwrap();
            assert!((token as usize) < 16 * LOGIT_BLOCK && mask.contains(token), "{token}");
        }
    }
}

#[test]
#[ignore = "a benchmark: prints the time for a row"]
fn time_a_row() {
    // Like a real model's logits: a few likely tokens, far above the rest.
    let mut logits = row(151_936, 8.0);
    (0..50).for_each(|rank| logits[rank * 3001] = 20.0 - rank as f32 / 4.0);
    let time = |name: &str, work: &mut dyn FnMut(usize) -> u32| {
        let mut times: Vec<_> = (0..501)
            .map(|position| {
                let began = Instant::now();
                assert!((work(position) as usize) < logits.len());
                began.elapsed()
            })
            .collect();
        println!("{name}: {:?}", times.select_nth_unstable(250).1);
    };
    let maxima = Row::new(&logits).maxima;
    for (top_k, top_p) in [(40, 0.95), (0, 1.0), (0, 0.95)] {
        let sampling = SamplingParams { temperature: 0.7, top_k, top_p, ..PLAIN };
        time(&format!("top-k {top_k}, top-p {top_p}"), &mut |at| {
            sample(&sampling, Row::with_maxima(&logits, &maxima), None, at).unwrap()
        });
    }
    let penalties =
        Some(Penalties { prompt: (0..151_936).step_by(3).collect(), ..penalties(3000, 1.1, 0.0, 0.0) });
    let mask = (0..151_936).filter(|id| id % 50 != 1).collect();
    for (name, temperature) in [("greedy", 0.0), ("top-p 0.95", 0.7)] {
        let sampling = SamplingParams { temperature, top_p: 0.95, penalties: penalties.clone(), ..PLAIN };
        time(&format!("{name}, a mask and a prompt of 50,000 tokens"), &mut |at| {
            sample(&sampling, Row::with_maxima(&logits, &maxima), Some(&mask), at).unwrap()
        });
    }
    time("5 logprobs", &mut |_| logprobs(&logits, 0, 5).1[0].0);
}
