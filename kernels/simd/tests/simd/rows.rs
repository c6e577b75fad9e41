use terrace_scalar::Formats;
use terrace_scalar::cases::{assert_same_bits, random_values};
use terrace_simd::{Kernels, Level, Norm, Pick, Prepared, Residual};

use crate::exact::{assert_close, wide};
use crate::kernels;

const WIDTH: usize = 1056;
const TOKENS: usize = 40;
const EXPERTS: usize = 24;
const USED: usize = 3;

fn one_stream(values: &mut [f32]) -> Residual<'_> {
    Residual { values, hidden: WIDTH, streams: 1, injection: &[1.0; TOKENS] }
}

/// Normalizes, routes on each row's first values, and combines the picked rows onto the residual.
fn layer(kernels: &mut Kernels) -> Vec<f32> {
    let (mut residual, weights) = (random_values(TOKENS * WIDTH, 1), random_values(WIDTH, 2));
    let (norm, mut input) = (Norm { weights: &weights, epsilon: 1e-5 }, Prepared::default());
    kernels.prepare((&residual, WIDTH), Some(norm), Formats { blocks: false, floats: true }, &mut input);
    let normal = input.input().floats;
    let mut picks = [Pick::default(); TOKENS * USED];
    kernels.route((normal, WIDTH), EXPERTS, &mut picks);
    let term_of = |token: usize, rank: usize| {
        let Pick { expert, weight } = picks[token * USED + rank];
        (weight, &normal[expert as usize * WIDTH..][..WIDTH])
    };
    kernels.combine(one_stream(&mut residual), 0.3, USED, &term_of);
    kernels.add_scaled(one_stream(&mut residual), 0.7, normal);
    residual
}

pub fn row_operations_match_the_scalar_level(level: Level) {
    assert_same_bits(&layer(&mut kernels(level, 3)), &layer(&mut kernels(Level::Scalar, 1)), level);

    let logits = random_values(1001, 3);
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let [probability, scalar] =
        [level, Level::Scalar].map(|level| [kernels(level, 1).probability(&logits, largest)]);
    assert_close(
        &scalar,
        &[f64::from(largest).exp() / wide(&logits).iter().map(|x| x.exp()).sum::<f64>()],
        1e-7,
    );
    assert_same_bits(&probability, &scalar, level);

    let kernels = kernels(level, 1);
    let best = |changes: &[(usize, f32)]| {
        let mut logits = vec![-3.0; 1001];
        changes.iter().for_each(|&(index, logit)| logits[index] = logit);
        kernels.finish_logits(&mut logits, 2.0).map(|index| (index, logits[index as usize]))
    };
    assert_eq!(best(&[]), Some((0, -1.5)));
    assert_eq!(best(&[(1000, -2.0)]), Some((1000, -1.0)));
    assert_eq!(best(&[(900, 5.0), (77, 5.0), (3, -9.0)]), Some((77, 2.5)));
    assert_eq!(best(&[(40, -0.0), (41, 0.0)]), Some((40, 0.0)));
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert_eq!(best(&[(5, 1.0), (1000, bad)]), None);
    }
}

#[test]
fn row_operations_follow_their_formulas() {
    let (residual, weights) = (random_values(TOKENS * WIDTH, 1), random_values(WIDTH, 2));
    let normalize = |row: &[f32]| {
        let rms = (row.iter().map(|x| x * x).sum::<f32>() / WIDTH as f32 + 1e-5).sqrt();
        row.iter().zip(&weights).map(|(x, weight)| x / rms * weight).collect::<Vec<_>>()
    };
    let normal: Vec<_> = residual.chunks(WIDTH).map(normalize).collect();
    for (token, row) in layer(&mut kernels(Level::best(), 2)).chunks(WIDTH).enumerate() {
        let mut picks: Vec<usize> = (0..EXPERTS).collect();
        picks.sort_by(|&a, &b| normal[token][b].total_cmp(&normal[token][a]));
        let weighted = picks[..USED].iter().map(|&expert| (normal[token][expert].exp(), &normal[expert]));
        let total: f32 = weighted.clone().map(|(weight, _)| weight).sum();
        for (index, actual) in row.iter().enumerate() {
            let sum: f32 = weighted.clone().map(|(weight, row)| weight / total * row[index]).sum();
            let expected = residual[token * WIDTH + index] + 0.3 * sum + 0.7 * normal[token][index];
            assert!((actual - expected).abs() < 1e-4, "token {token}: {actual}, not {expected}");
        }
    }
}

fn picked(logits: &[f32]) -> [u32; USED] {
    let mut picks = [Pick::default(); USED];
    kernels(Level::best(), 1).route((logits, logits.len()), logits.len(), &mut picks);
    picks.map(|pick| pick.expert)
}

#[test]
fn router_ties_go_to_the_lower_index() {
    assert_eq!(picked(&[1.0, 2.0, 1.0, 2.0, 1.0]), [1, 3, 0]);
    assert_eq!(picked(&[-0.0, 0.0, -0.0, 0.0]), [0, 1, 2]);
}

#[test]
fn router_picks_are_valid_and_distinct_whatever_the_logits() {
    let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1.0];
    for number in 0..1024 {
        let [a, b, c] = picked(&[0, 2, 4, 6, 8].map(|shift| odd[number >> shift & 3]));
        assert!(a != b && b != c && a != c && a.max(b).max(c) < 5, "case {number}: {a}, {b}, {c}");
    }
}
