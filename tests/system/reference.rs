//! The tiny F32 models of `tests/data` against what transformers computes for them.

use serde::Deserialize;

use crate::common::{Completion, Device, Server, Token, models};

const TOLERANCE: f32 = 0.001;

#[derive(Deserialize)]
struct Reference {
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    text: String,
    top: Vec<Top>,
}

#[derive(Deserialize)]
struct Top {
    ids: Vec<u32>,
    logprobs: Vec<f32>,
}

impl Reference {
    fn read(architecture: &str) -> Self {
        serde_json::from_slice(&std::fs::read(models::data(&format!("{architecture}.json"))).unwrap())
            .unwrap()
    }

    /// The largest distance of a reference logprob from ours for the same id. It is infinite for an id
    /// that we lack, and for a NaN.
    fn largest_error(&self, tokens: &[Token]) -> f32 {
        assert_eq!(tokens.len(), self.top.len());
        let errors = tokens.iter().zip(&self.top).flat_map(|(token, top)| {
            top.ids.iter().zip(&top.logprobs).map(|(id, expected)| {
                let ours = token.top.iter().find(|(other, _)| other == id).map(|(_, logprob)| logprob);
                ours.filter(|logprob| !logprob.is_nan())
                    .map_or(f32::INFINITY, |logprob| (logprob - expected).abs())
            })
        });
        errors.fold(0.0, f32::max)
    }
}

fn agrees_with_transformers(architecture: &str, device: Device) {
    let reference = Reference::read(architecture);
    let model = models::data(&format!("{architecture}.gguf"));
    let server = Server::start(&model, device, "--kv f32 --expert-cache 50%");
    // Near ties may change places, so the reference's five are looked for among our eight.
    let answer =
        server.complete(&Completion::new(&reference.prompt, reference.tokens.len()).with("logprobs", 8));
    assert_eq!(answer.ids(), reference.tokens);
    assert_eq!(answer.text, reference.text);
    let error = reference.largest_error(&answer.tokens);
    println!("{architecture} on {device:?}: logprobs are within {error:.1e} of transformers'");
    assert!(error <= TOLERANCE, "a logprob is off by {error}");
    server.stop();
}

fn granitemoe(device: Device) {
    agrees_with_transformers("granitemoe", device);
}

fn qwen3moe(device: Device) {
    agrees_with_transformers("qwen3moe", device);
}

crate::on_each_device!(granitemoe, qwen3moe);

#[test]
fn the_comparison_sees_a_wrong_answer() {
    let reference = Reference::read("qwen3moe");
    let token = |top: &Top| Token {
        id: 0,
        logprob: 0.0,
        top: top.ids.iter().copied().zip(top.logprobs.clone()).collect(),
    };
    let mut tokens: Vec<_> = reference.top.iter().map(token).collect();
    assert_eq!(reference.largest_error(&tokens), 0.0);
    let (id, logprob) = tokens[7].top[4];
    for wrong in [(id, logprob + 2.0 * TOLERANCE), (id, f32::NAN), (u32::MAX, logprob)] {
        tokens[7].top[4] = wrong;
        assert!(reference.largest_error(&tokens) > TOLERANCE, "{wrong:?}");
    }
}
