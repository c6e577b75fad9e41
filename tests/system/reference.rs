//! The tiny F32 models of `tests/data` against what transformers computes for them.

use serde::Deserialize;

use crate::common::{Completion, Device, Process, Server, Token, models};

const TOLERANCE: f32 = 0.001;

#[derive(Deserialize)]
struct Reference {
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    text: String,
    top: Vec<Top>,
    /// The draft layer's guesses at the token after each of `tokens`.
    #[serde(default)]
    mtp_top: Vec<Top>,
}

#[derive(Deserialize)]
struct Top {
    ids: Vec<u32>,
    logprobs: Vec<f32>,
}

impl Reference {
    fn read(name: &str) -> Self {
        serde_json::from_slice(&std::fs::read(models::data(&format!("{name}.json"))).unwrap()).unwrap()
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

    /// The same for guesses, each of which must also be as likely as the reference's best.
    fn largest_draft_error(&self, guesses: &[Guess], every_tokens: usize) -> f32 {
        assert_eq!(self.mtp_top.len(), self.tokens.len());
        let error = |(top, position): (&Top, usize)| {
            let guess = guesses.iter().find(|guess| guess.position == position && guess.probability > 0.0)?;
            let expected = top.logprobs[top.ids.iter().position(|&id| id == guess.token)?];
            Some((guess.probability.ln() - expected).abs().max(top.logprobs[0] - expected))
        };
        let errors = self.mtp_top.iter().zip(self.prompt.len() - 1..).step_by(every_tokens).map(error);
        errors.map(|error| error.unwrap_or(f32::INFINITY)).fold(0.0, f32::max)
    }
}

/// A guess of the draft layer, as the log has it.
#[derive(Clone, Copy, Debug)]
struct Guess {
    position: usize,
    token: u32,
    probability: f32,
}

fn logged_guesses(log: &str) -> Vec<Guess> {
    let guess = |line: &str| {
        let field = |name| line.split(' ').find_map(|word| word.strip_prefix(name));
        Some(Guess {
            position: field("position=")?.parse().ok()?,
            token: field("guess=")?.parse().ok()?,
            probability: field("probability=")?.parse().ok()?,
        })
    };
    log.lines().filter_map(guess).collect()
}

fn check_answer(name: &str, device: Device, flags: &str) -> Process {
    let reference = Reference::read(name);
    let model = models::data(&format!("{name}.gguf"));
    let server = Server::start(&model, device, &format!("--kv f32 --expert-cache 50% {flags}"));
    // Near ties may change places, so the reference's five are looked for among our eight.
    let answer =
        server.complete(&Completion::new(&reference.prompt, reference.tokens.len()).with("logprobs", 8));
    assert_eq!(answer.ids(), reference.tokens);
    assert_eq!(answer.text, reference.text);
    let error = reference.largest_error(&answer.tokens);
    println!("{name} on {device:?}: logprobs are within {error:.1e} of transformers'");
    assert!(error <= TOLERANCE, "a logprob is off by {error}");
    server.stop()
}

/// A wrong drafter still gives the right text, so its guesses are checked by themselves: after a prompt in
/// one window; after one in many, through two stages and among rejected drafts; and after windows without guesses.
fn check_answer_and_drafts(name: &str, device: Device) {
    let reference = Reference::read(name);
    let stages = format!("--device {0},{0} --prefill-chunk 37 --spec 4 --spec-min-p 0", device.name());
    for (flags, every_tokens) in [("--spec-min-p 0", 1), (&stages, 1), ("--spec-min-p 1", 16)] {
        let log = check_answer(name, device, &format!("--log-level trace {flags}")).log();
        let error = reference.largest_draft_error(&logged_guesses(&log), every_tokens);
        println!("{name} on {device:?}: drafts are within {error:.1e} of transformers'");
        assert!(error <= TOLERANCE, "a draft's logprob is off by {error}");
    }
}

fn granitemoe(device: Device) {
    check_answer("granitemoe", device, "");
}

fn qwen3moe(device: Device) {
    check_answer("qwen3moe", device, "");
}

fn qwen35moe(device: Device) {
    check_answer("qwen35moe", device, "--mtp off");
    check_answer_and_drafts("qwen35moe", device);
}

fn qwen35moe_reshaped(device: Device) {
    check_answer_and_drafts("qwen35moe-reshaped", device);
}

fn qwen4exp(device: Device) {
    check_answer("qwen4exp", device, "--mtp off");
    check_answer_and_drafts("qwen4exp", device);
}

fn qwen4exp_reshaped(device: Device) {
    check_answer_and_drafts("qwen4exp-reshaped", device);
}

crate::on_each_device!(granitemoe, qwen3moe, qwen35moe, qwen35moe_reshaped, qwen4exp, qwen4exp_reshaped);

#[test]
fn the_comparison_sees_a_wrong_draft() {
    let reference = Reference::read("qwen4exp");
    let guess = |(top, position): (&Top, usize)| Guess {
        position,
        token: top.ids[0],
        probability: top.logprobs[0].exp(),
    };
    let mut guesses: Vec<_> = reference.mtp_top.iter().zip(reference.prompt.len() - 1..).map(guess).collect();
    assert!(reference.largest_draft_error(&guesses, 1) < 1e-6);
    let (right, top) = (guesses[7], &reference.mtp_top[7]);
    for wrong in [
        Guess { probability: right.probability * (1.0 + 2.0 * TOLERANCE), ..right },
        Guess { probability: f32::NAN, ..right },
        Guess { token: top.ids[1], ..right },
        Guess { token: top.ids[1], probability: top.logprobs[1].exp(), ..right },
        Guess { position: 0, ..right },
    ] {
        guesses[7] = wrong;
        assert!(reference.largest_draft_error(&guesses, 1) > TOLERANCE, "{wrong:?}");
    }
}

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
