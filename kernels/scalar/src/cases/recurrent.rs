//! Gated DeltaNet and the n-gram mix.

use terrace_program::steps::{Convolution, DeltaNetShape, GatedDeltaNet, NgramMix};
use terrace_program::{CacheElement, CacheKind, Rows};

use super::Case;
use super::maker::{Maker, ROUNDING};

/// More than a page, at whose end a snapshot can be taken.
const TOKENS: usize = 140;

fn gated_delta_net(shape: DeltaNetShape, taps: usize, sigmoid_gate: bool) -> Case {
    let (mut maker, heads) = (Maker::new(TOKENS, 64), shape.value_heads);
    let [qkv, gate, beta, alpha] =
        [shape.channels(), shape.values(), heads, heads].map(|width| maker.random_rows(width));
    let convolution =
        Convolution { weights: maker.random_vector(shape.channels() * taps), taps, dilation: 1 };
    let decay = maker.vector_of((0..heads).map(|head| -0.02 * (1 + 5 * head) as f32).collect());
    let (step_bias, norm) = (maker.random_vector(heads), maker.random_norm(shape.head_size, 1));
    let cache = maker.cache(CacheKind::State, shape.state(convolution));
    let out = maker.activations(Rows::Tokens, shape.values());
    maker.push(GatedDeltaNet {
        qkv,
        gate,
        beta,
        alpha,
        shape,
        convolution,
        decay,
        step_bias,
        norm,
        sigmoid_gate,
        cache,
        out,
    });
    maker.expect(format!("{shape:?} with {taps} taps"), out, 5.0 * ROUNDING)
}

fn ngram_mix(hidden: usize, branches: usize, taps: usize, dilation: usize) -> Case {
    let mut maker = Maker::new(TOKENS, branches * hidden);
    let (residual, keys, value) =
        (maker.residual(), maker.random_rows(branches * hidden), maker.random_rows(hidden));
    let [key_norm, query_norm, convolution_norm] = [(); 3].map(|()| maker.random_norm(hidden, branches));
    let convolution = Convolution { weights: maker.random_vector(branches * hidden * taps), taps, dilation };
    let cache = maker.cache(CacheKind::State, CacheElement::Words(convolution.state_floats()));
    maker.push(NgramMix {
        residual,
        keys,
        value,
        key_norm,
        query_norm,
        convolution_norm,
        convolution,
        cache,
    });
    maker.expect(format!("an n-gram mix into {branches} x {hidden}"), residual, 5.0 * ROUNDING)
}

pub fn cases() -> Vec<Case> {
    let shape = |key_heads, value_heads, head_size| DeltaNetShape {
        key_heads,
        value_heads,
        head_size,
        grouped: false,
    };
    vec![
        gated_delta_net(shape(2, 6, 32), 4, false),
        gated_delta_net(shape(1, 1, 64), 2, true),
        gated_delta_net(shape(1, 2, 128), 8, true),
        gated_delta_net(DeltaNetShape { grouped: true, ..shape(2, 6, 32) }, 4, false),
        ngram_mix(96, 4, 4, 3),
        ngram_mix(160, 1, 2, 2),
    ]
}
