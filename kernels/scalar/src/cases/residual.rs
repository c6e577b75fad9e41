//! Norms, the residual and its hyper-connections, and the steps that end a pass.

use terrace_format::TensorType;
use terrace_program::steps::{
    AddResidual, HandOver, HyperDown, HyperMix, Injection, InputSource, Logits, MtpInput,
};

use super::Case;
use super::maker::{Maker, REQUANTIZED, ROUNDING};

const TOKENS: usize = 52;

fn norm(hidden: usize, branches: usize, then: Option<TensorType>) -> Case {
    let mut maker = Maker::new(TOKENS, branches * hidden);
    let (residual, norm) = (maker.residual(), maker.random_norm(hidden, branches));
    let normalized = maker.norm(residual, norm);
    let result = then.map_or(normalized, |ty| maker.times_random(normalized, ty, 24));
    let tolerance = if then.is_some() { REQUANTIZED } else { ROUNDING };
    maker.expect(format!("a norm of {branches} x {hidden}, then {then:?}"), result, tolerance)
}

/// For one token a card fuses the norm into a float product, which must leave the normed row for a later one.
fn norm_before_router(hidden: usize, ty: TensorType) -> Case {
    let mut maker = Maker::new(TOKENS, hidden);
    let (residual, norm) = (maker.residual(), maker.random_norm(hidden, 1));
    let normalized = maker.norm(residual, norm);
    let logits = maker.times_random(normalized, ty, 96);
    let result = maker.times_random(logits, TensorType::F32, 96);
    let later = maker.times_random(normalized, TensorType::Q8_0, 96);
    maker.add_residual(result, later, None, 1.0);
    maker.expect(format!("a norm of {hidden} before a router in {ty}"), result, REQUANTIZED)
}

/// A card fuses the addition into the product that gives the result, if one does.
fn add_residual(branches: usize, of_product: bool) -> Case {
    let mut maker = Maker::new(TOKENS, branches * 96);
    let (residual, injection) = (maker.residual(), (branches > 1).then(|| maker.random_rows(branches)));
    let input = maker.random_input(InputSource::NgramRows, 96);
    let result = if of_product { maker.times_random(input, TensorType::Q8_0, 96) } else { input };
    maker.add_residual(residual, result, injection, 0.7);
    let name = format!("an addition to {branches} branches, of a product: {of_product}");
    maker.end_with(name, HandOver { input: residual }, ROUNDING)
}

/// The gain keeps a card from fusing the addition into the product.
fn scaled_residual() -> Case {
    let mut maker = Maker::new(TOKENS, 96);
    let (residual, input) = (maker.residual(), maker.random_input(InputSource::NgramRows, 96));
    let result = maker.times_random(input, TensorType::Q8_0, 96);
    maker.push(AddResidual { residual, result, branches: 1, injection: None, scale: 0.7, gain: 0.3 });
    maker.expect("an addition with a gain", residual, ROUNDING)
}

fn hyper_down(rank: usize, shows_injection: bool) -> Case {
    let (mut maker, branches) = (Maker::new(TOKENS, 64), 3);
    let (input, logits) = (maker.random_rows(rank), maker.random_rows(branches));
    let (out, factors) = (maker.activations_like(input, rank), maker.activations_like(input, branches));
    let injection = shows_injection.then_some(Injection { logits, out: factors });
    maker.push(HyperDown { input, branches, injection, out });
    let name = format!("a hyper-connection of rank {rank}, its injection: {shows_injection}");
    maker.expect(name, if shows_injection { factors } else { out }, ROUNDING)
}

fn hyper_mix(hidden: usize, branches: usize) -> Case {
    let mut maker = Maker::new(TOKENS, 64);
    let (input, gates) = (maker.random_rows(branches * hidden), maker.random_rows(branches * hidden));
    let out = maker.activations_like(input, hidden);
    maker.push(HyperMix { input, gates, branches, out });
    maker.expect(format!("a mix of {branches} x {hidden}"), out, ROUNDING)
}

fn mtp_input(size: usize, branches: usize) -> Case {
    let mut maker = Maker::new(TOKENS, branches * size);
    let (embedding, hidden) = (maker.random_input(InputSource::NextEmbedding, size), maker.residual());
    let (embedding_norm, hidden_norm) = (maker.random_norm(size, 1), maker.random_norm(size, branches));
    let out = maker.activations_like(hidden, 2 * branches * size);
    maker.push(MtpInput { embedding, hidden, embedding_norm, hidden_norm, out });
    maker.expect(format!("the MTP input of {branches} x {size}"), out, ROUNDING)
}

/// With an odd vocabulary. A card fuses the gathering into a norm that follows it.
fn head(has_norm: bool, soft_cap: Option<f32>) -> Case {
    let mut maker = Maker::new(TOKENS, 96);
    let (residual, norm) = (maker.residual(), maker.random_norm(96, 1));
    let rows = maker.gather(residual);
    let rows = if has_norm { maker.norm(rows, norm) } else { rows };
    let input = maker.times_random(rows, TensorType::F32, 1301);
    let name = format!("a head, with a norm: {has_norm}, and a cap of {soft_cap:?}");
    maker.end_with(name, Logits { input, divisor: 1.5, soft_cap }, ROUNDING)
}

pub fn cases() -> Vec<Case> {
    vec![
        norm(96, 1, None),
        norm(2592, 1, None),
        norm(160, 4, None),
        norm(288, 1, Some(TensorType::Q8_0)),
        add_residual(1, false),
        add_residual(1, true),
        add_residual(3, false),
        add_residual(3, true),
        hyper_down(32, true),
        hyper_down(544, false),
        hyper_mix(96, 2),
        hyper_mix(544, 3),
        mtp_input(96, 1),
        mtp_input(160, 4),
        head(false, None),
        head(true, None),
        head(true, Some(0.8)),
        head(true, Some(30.0)),
        scaled_residual(),
        norm(6144, 1, None),
        norm_before_router(96, TensorType::F32),
        norm_before_router(2592, TensorType::BF16),
        norm_before_router(7168, TensorType::F32),
    ]
}
