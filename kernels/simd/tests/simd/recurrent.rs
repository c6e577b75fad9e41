use terrace_scalar::cases::{assert_same_bits, random_values};
use terrace_simd::{Convolution, DeltaNet, Kernels, Level, Norm, Recall, Run};

use crate::exact::{EPSILON, assert_close, dot, norm, sigmoid, silu, wide};
use crate::kernels;

const TOKENS: usize = 40;

/// Each of two sequences has two banks, and a window keeps its states in the one that it does not read.
const BANK_SLOTS: usize = 4;

/// Takes the runs, their rows and the slots, and gives a result for each token.
type Step<'a> = dyn Fn(&mut Kernels, &[Run<'_>], Vec<f32>, &mut [f32]) -> Vec<f32> + 'a;

struct Layer<'a> {
    rows: &'a [f32],
    slot_floats: usize,
    step: &'a Step<'a>,
}

impl Layer<'_> {
    /// Runs the rows as the second of two sequences. Each window has some of them, and then some wrong drafts.
    fn run(&self, kernels: &mut Kernels, windows: &[(usize, usize)]) -> Vec<f32> {
        let (width, mut slots) = (self.rows.len() / TOKENS, vec![1e9; 4 * BANK_SLOTS * self.slot_floats]);
        let (mut position, mut states, mut results) = (0, [None; 2], Vec::new());
        for (number, &(right, wrong)) in windows.iter().cycle().enumerate() {
            let right = right.min(TOKENS - position);
            if right == 0 {
                break;
            }
            let tokens = right + wrong;
            let bank = |sequence: u32| (2 * sequence + number as u32 % 2) * BANK_SLOTS as u32;
            let keep = [0, 1].map(|sequence| Vec::from_iter((bank(sequence)..).take(wrong + 1)));
            let runs =
                [0, 1].map(|run| Run { position, tokens, pages: &[], state: states[run], keep: &keep[run] });
            let mut rows = random_values(2 * tokens * width, 100 + number as u64);
            rows[tokens * width..][..right * width]
                .copy_from_slice(&self.rows[position * width..][..right * width]);

            let before = slots.clone();
            let output = (self.step)(kernels, &runs, rows, &mut slots);
            let pairs = slots.chunks(self.slot_floats).zip(before.chunks(self.slot_floats));
            for (slot, (after, before)) in (0..).zip(pairs).filter(|(slot, _)| !keep.concat().contains(slot))
            {
                assert_same_bits(after, before, format!("slot {slot}, which is not kept"));
            }
            results.extend(&output[output.len() / 2..][..output.len() / 2 / tokens * right]);
            (position, states) = (position + right, [0, 1].map(|run| Some(keep[run][0])));
        }
        results
    }

    fn check(&self, level: Level, exact: &[f64]) {
        let expected = self.run(&mut kernels(Level::Scalar, 1), &[(TOKENS, 0)]);
        assert_close(&expected, exact, 1e-4);
        let ways: [(usize, &[_]); 3] = [(1, &[(1, 0)]), (3, &[(2, 1), (1, 3), (19, 2)]), (2, &[(TOKENS, 0)])];
        for (threads, windows) in ways {
            assert_same_bits(
                &self.run(&mut kernels(level, threads), windows),
                &expected,
                format!("{windows:?}"),
            );
        }
    }
}

fn convolve(
    Convolution { weights, taps, dilation }: Convolution<'_>,
    rows: &[Vec<f64>],
    token: usize,
) -> Vec<f64> {
    let channel = |(channel, weights): (usize, &[f32])| {
        let earlier = (0..=token).rev().step_by(dilation).map(|token| rows[token][channel]);
        silu(wide(weights).iter().rev().zip(earlier).map(|(weight, x)| weight * x).sum())
    };
    weights.chunks(taps).enumerate().map(channel).collect()
}

fn exact_delta_net(net: &DeltaNet<'_>, rows: &[Vec<f64>]) -> Vec<f64> {
    let (size, heads, mut results) = (net.norm.weights.len(), net.decay.len(), Vec::new());
    // By head, value and key.
    let mut states = vec![vec![vec![0.0; size]; size]; heads];
    for (token, row) in rows.iter().enumerate() {
        let convolved = convolve(net.convolution, rows, token);
        let (gates, scalars) = row[convolved.len()..].split_at(heads * size);
        let head_at = |index: usize| &convolved[index * size..][..size];
        let unit = |head: &[f64]| Vec::from_iter(head.iter().map(|x| x / (dot(head, head) + 1e-6).sqrt()));
        for (head, state) in states.iter_mut().enumerate() {
            let [q, k] = [0, net.key_heads].map(|first| unit(head_at(first + head % net.key_heads)));
            let softplus = (scalars[heads + head] + f64::from(net.step_bias[head])).exp().ln_1p();
            for (column, v) in state.iter_mut().zip(head_at(2 * net.key_heads + head)) {
                column.iter_mut().for_each(|s| *s *= (f64::from(net.decay[head]) * softplus).exp());
                let change = (v - dot(&k, column)) * sigmoid(scalars[head]);
                column.iter_mut().zip(&k).for_each(|(s, k)| *s += k * change);
            }
            let read = Vec::from_iter(state.iter().map(|column| dot(&q, column) / (size as f64).sqrt()));
            let gate = if net.sigmoid_gate { sigmoid } else { silu };
            results.extend(
                norm(&read, net.norm.weights).iter().zip(&gates[head * size..]).map(|(x, &g)| x * gate(g)),
            );
        }
    }
    results
}

pub fn delta_net_is_right_and_depends_on_the_tokens_alone(level: Level) {
    for (key_heads, heads, size, taps, sigmoid_gate) in [(2, 6, 32, 4, false), (1, 1, 128, 2, true)] {
        let weights = random_values((2 * key_heads + heads) * size * taps, 1);
        let decay: Vec<f32> = random_values(heads, 2).iter().map(|x| -0.1 * x.exp()).collect();
        let net = DeltaNet {
            key_heads,
            convolution: Convolution { weights: &weights, taps, dilation: 1 },
            decay: &decay,
            step_bias: &random_values(heads, 3),
            norm: Norm { weights: &random_values(size, 4), epsilon: EPSILON },
            sigmoid_gate,
        };
        let (width, rows) = (net.projected_width(), random_values(TOKENS * net.projected_width(), 5));
        let step: &Step<'_> = &|kernels, runs, rows, slots| {
            let mut output = vec![f32::NAN; rows.len() / width * heads * size];
            kernels.recur(&net, (runs, &rows), slots, &mut output);
            output
        };
        let exact = exact_delta_net(&net, &Vec::from_iter(rows.chunks(width).map(wide)));
        Layer { rows: &rows, slot_floats: net.state_floats(), step }.check(level, &exact);
    }
}

/// Each row is [a key for each stream | value | the residual].
fn exact_recall(recall: &Recall<'_>, rows: &[Vec<f64>]) -> Vec<f64> {
    let (hidden, channels) = (recall.hidden, recall.convolution.channels());
    let (mut inputs, mut results) = (Vec::new(), Vec::new());
    for (token, row) in rows.iter().enumerate() {
        let (value, residual) = row[channels..].split_at(hidden);
        let (mut gated, mut input) = (Vec::new(), Vec::new());
        for at in (0..channels).step_by(hidden) {
            let key = norm(&row[at..][..hidden], &recall.key_norm.weights[at..]);
            let query = norm(&residual[at..][..hidden], &recall.query_norm.weights[at..]);
            let g = dot(&key, &query) / (hidden as f64).sqrt();
            gated.extend(value.iter().map(|value| value * sigmoid(g.signum() * g.abs().max(1e-6).sqrt())));
            input.extend(norm(&gated[at..], &recall.convolution_norm.weights[at..]));
        }
        inputs.push(input);
        let convolved = convolve(recall.convolution, &inputs, token);
        results.extend((0..channels).map(|at| residual[at] + gated[at] + convolved[at]));
    }
    results
}

pub fn recall_is_right_and_depends_on_the_tokens_alone(level: Level) {
    let (hidden, channels, taps) = (96, 3 * 96, 4);
    let weights = [1, 2, 3].map(|seed| random_values(channels, seed));
    let [key_norm, query_norm, convolution_norm] =
        weights.each_ref().map(|weights| Norm { weights, epsilon: EPSILON });
    let convolution = Convolution { weights: &random_values(channels * taps, 4), taps, dilation: 3 };
    let recall = Recall { hidden, key_norm, query_norm, convolution_norm, convolution };
    let (width, projected_width) = (2 * channels + hidden, channels + hidden);
    let step: &Step<'_> = &|kernels, runs, rows, slots| {
        let (projected, residual): (Vec<_>, Vec<_>) =
            rows.chunks(width).map(|row| row.split_at(projected_width)).unzip();
        let mut residual = residual.concat();
        kernels.recall(&recall, (runs, &mut projected.concat()), slots, &mut residual);
        residual
    };
    let rows = random_values(TOKENS * width, 5);
    let exact = exact_recall(&recall, &Vec::from_iter(rows.chunks(width).map(wide)));
    Layer { rows: &rows, slot_floats: convolution.state_floats(), step }.check(level, &exact);
}
