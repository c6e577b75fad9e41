use std::ops::Range;

use terrace_scalar::Formats;
use terrace_scalar::cases::{assert_same_bits, random_values};
use terrace_simd::{Join, Kernels, Level, Norm, Prepared, Residual};

use crate::exact::{EPSILON, assert_close, norm, sigmoid, silu, wide};
use crate::kernels;

const TOKENS: usize = 24;
const STREAMS: usize = 3;
const HIDDEN: usize = 1056;
const WIDTH: usize = STREAMS * HIDDEN;
const RANK: usize = 32;
const SCALE: f32 = 0.7;
const FLOATS: Formats = Formats { blocks: false, floats: true };

/// Random rows stand in for the products.
struct Case {
    residual: Vec<f32>,
    down: Vec<f32>,
    up: Vec<f32>,
    embeddings: Vec<f32>,
    weights: [Vec<f32>; 3],
}

fn rows(all: &[f32], tokens: &Range<usize>) -> Vec<f32> {
    all[all.len() / TOKENS * tokens.start..all.len() / TOKENS * tokens.end].to_vec()
}

impl Case {
    /// What squeeze and blend give, the residual with the blend put onto it, and what join makes of that.
    fn run(&self, kernels: &mut Kernels, tokens: Range<usize>) -> [Vec<f32>; 4] {
        let [reader, hidden_norm, embedding_norm] =
            self.weights.each_ref().map(|weights| Norm { weights, epsilon: EPSILON });
        let [mut normalized, mut low, mut blended, mut joined] = [(); 4].map(|()| Prepared::default());
        let (mut residual, mut injection) =
            (rows(&self.residual, &tokens), vec![f32::NAN; tokens.len() * STREAMS]);
        kernels.prepare((&residual, HIDDEN), Some(reader), FLOATS, &mut normalized);
        kernels.squeeze(
            (&rows(&self.down, &tokens), RANK + STREAMS),
            (RANK, STREAMS),
            &mut injection,
            (FLOATS, &mut low),
        );
        kernels.blend(
            (&rows(&self.up, &tokens), normalized.floats()),
            (HIDDEN, STREAMS),
            (FLOATS, &mut blended),
        );
        let onto =
            Residual { values: &mut residual, hidden: HIDDEN, streams: STREAMS, injection: &injection };
        kernels.add_scaled(onto, SCALE, blended.floats());
        let join = Join { embedding_norm, output_norm: Some(reader), hidden_norm };
        kernels.join(join, (&rows(&self.embeddings, &tokens), &residual), (FLOATS, &mut joined));
        [low.floats(), blended.floats(), &residual, joined.floats()].map(<[f32]>::to_vec)
    }

    fn exact(&self, token: usize) -> [Vec<f64>; 4] {
        let [mut residual, down, up, embedding] = [&self.residual, &self.down, &self.up, &self.embeddings]
            .map(|all| wide(&rows(all, &(token..token + 1))));
        let ([reader, hidden_norm, embedding_norm], streams) = (&self.weights, STREAMS as f64);
        let (mut blended, mut joined) = (vec![0.0; HIDDEN], Vec::new());
        for at in (0..WIDTH).step_by(HIDDEN) {
            for (index, value) in norm(&residual[at..][..HIDDEN], &reader[at..]).iter().enumerate() {
                blended[index] += sigmoid(up[at + index]) * value / streams;
            }
        }
        for (stream, values) in residual.chunks_mut(HIDDEN).enumerate() {
            let factor = f64::from(SCALE) * 2.0 * sigmoid(down[RANK + stream] / streams);
            values.iter_mut().zip(&blended).for_each(|(value, result)| *value += factor * result);
            joined.extend(norm(&embedding, embedding_norm));
            joined.extend(norm(&norm(values, &reader[stream * HIDDEN..]), &hidden_norm[stream * HIDDEN..]));
        }
        [down[..RANK].iter().map(|x| silu(x / streams)).collect(), blended, residual, joined]
    }
}

pub fn streams_are_right_and_each_token_stands_alone(level: Level) {
    let [residual, down, up, embeddings] = [(WIDTH, 1), (RANK + STREAMS, 2), (WIDTH, 3), (HIDDEN, 4)]
        .map(|(width, seed)| random_values(TOKENS * width, seed));
    let weights = [(WIDTH, 5), (WIDTH, 6), (HIDDEN, 7)].map(|(width, seed)| random_values(width, seed));
    let case = Case { residual, down, up, embeddings, weights };
    let (together, mut scalar) = (case.run(&mut kernels(level, 3), 0..TOKENS), kernels(Level::Scalar, 1));
    for token in 0..TOKENS {
        let alone = case.run(&mut scalar, token..token + 1);
        for ((together, alone), exact) in together.iter().zip(alone).zip(case.exact(token)) {
            assert_close(&alone, &exact, 2e-5);
            assert_same_bits(&rows(together, &(token..token + 1)), &alone, format!("token {token}"));
        }
    }
}
