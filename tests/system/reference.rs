//! The tiny F32 models of `tests/data` against what transformers computes for them.

use serde::Deserialize;

use crate::common::{Completion, Device, Process, Server, Token, models};

pub const TOLERANCE: f32 = 0.001;
/// The references have proposals up to this depth.
const DRAFT_DEPTH: usize = 3;

#[derive(Deserialize)]
pub struct Reference {
    pub prompt: Vec<u32>,
    pub tokens: Vec<u32>,
    pub text: String,
    top: Vec<Top>,
    /// The draft layer's proposals at the token after each of `tokens`.
    #[serde(default)]
    mtp_top: Vec<Top>,
    /// The proposals after each of those, as far as none hangs on a near tie.
    #[serde(default)]
    mtp_deeper: Vec<Vec<Top>>,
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
    pub fn largest_error(&self, tokens: &[Token]) -> f32 {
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

    fn proposed(&self, position: usize, depth: usize) -> Option<&Top> {
        let step = (position + 1).checked_sub(self.prompt.len())?;
        if depth == 1 { self.mtp_top.get(step) } else { self.mtp_deeper.get(step)?.get(depth - 2) }
    }

    /// The same for the proposals that the reference has, each of which must also be as likely as its best. It is
    /// infinite unless there are `least` of them at each depth.
    fn largest_draft_error(&self, proposals: &[Proposal], least: &[usize]) -> f32 {
        let (mut counts, mut largest) = ([0; DRAFT_DEPTH], 0.0f32);
        for proposal in proposals {
            let Some(top) = self.proposed(proposal.position, proposal.depth) else { continue };
            let index = top.ids.iter().position(|&id| id == proposal.token);
            let expected = index.filter(|_| proposal.probability > 0.0).map(|index| top.logprobs[index]);
            largest = largest.max(expected.map_or(f32::INFINITY, |expected| {
                (proposal.probability.ln() - expected).abs().max(top.logprobs[0] - expected)
            }));
            counts[proposal.depth - 1] += 1;
        }
        if counts.iter().zip(least).all(|(count, least)| count >= least) { largest } else { f32::INFINITY }
    }
}

/// A proposal of the draft layer, as the log has it.
#[derive(Clone, Copy, Debug)]
struct Proposal {
    position: usize,
    depth: usize,
    token: u32,
    probability: f32,
}

fn logged_proposals(log: &str) -> Vec<Proposal> {
    let proposal = |line: &str| {
        let field = |name| line.split(' ').find_map(|word| word.strip_prefix(name));
        Some(Proposal {
            position: field("position=")?.parse().ok()?,
            depth: field("depth=")?.parse().ok()?,
            token: field("proposal=")?.parse().ok()?,
            probability: field("probability=")?.parse().ok()?,
        })
    };
    log.lines().filter_map(proposal).collect()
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

/// A wrong drafter still gives the right text, so its proposals are checked by themselves: after a prompt in
/// one window; after one in many, through two stages and among rejected drafts; and after windows without proposals.
fn check_answer_and_drafts(name: &str, device: Device) {
    let reference = Reference::read(name);
    let stages = format!("--device {0},{0} --prefill 37 --spec 4 --spec-min-p 0", device.name());
    let most = [30, 20, 16];
    for (flags, least) in [("--spec-min-p 0", most), (&stages, most), ("--spec-min-p 1", [2, 0, 0])] {
        let log = check_answer(name, device, &format!("--log-level trace {flags}")).log();
        let error = reference.largest_draft_error(&logged_proposals(&log), &least);
        println!("{name} on {device:?}: drafts are within {error:.1e} of transformers'");
        assert!(error <= TOLERANCE, "a draft's logprob is off by {error}");
    }
}

fn check(name: &str, device: Device) {
    if Reference::read(name).mtp_top.is_empty() {
        check_answer(name, device, "");
    } else {
        check_answer_and_drafts(name, device);
    }
}

macro_rules! references {
    ($($test:ident: $($name:literal),+;)+) => {
        $(fn $test(device: Device) {
            $(check($name, device);)+
        })+
        crate::on_each_device!($($test),+);
    };
}

references! {
    deepseek2: "deepseek2", "deepseek2-reshaped";
    flint: "flint", "flint-reshaped";
    gemma4: "gemma4", "gemma4-reshaped";
    glm4moe: "glm4moe", "glm4moe-reshaped";
    gpt_oss: "gpt-oss", "gpt-oss-reshaped";
    granitemoe: "granitemoe";
    minimax_m2: "minimax-m2", "minimax-m2-reshaped";
    qwen3moe: "qwen3moe";
    qwen3next: "qwen3next", "qwen3next-reshaped";
    qwen35moe: "qwen35moe", "qwen35moe-reshaped";
    qwen4exp: "qwen4exp", "qwen4exp-reshaped";
    qwen4_35b: "qwen4exp-35b";
}

fn without_the_draft_layer(device: Device) {
    for name in ["glm4moe", "qwen35moe", "qwen4exp"] {
        check_answer(name, device, "--mtp off");
    }
}

crate::on_each_device!(without_the_draft_layer);

#[test]
fn the_comparison_sees_a_wrong_draft() {
    let reference = Reference::read("qwen4exp");
    let proposal = |(position, depth)| {
        let top = reference.proposed(position, depth)?;
        Some(Proposal { position, depth, token: top.ids[0], probability: top.logprobs[0].exp() })
    };
    for depth in 1..=DRAFT_DEPTH {
        let mut proposals: Vec<_> = (0..400).map(|position| (position, depth)).filter_map(proposal).collect();
        let mut least = [0; DRAFT_DEPTH];
        least[depth - 1] = proposals.len();
        assert!(reference.largest_draft_error(&proposals, &least) < 1e-6);
        let right = proposals[7];
        let top = reference.proposed(right.position, depth).unwrap();
        for wrong in [
            Proposal { probability: right.probability * (1.0 + 2.0 * TOLERANCE), ..right },
            Proposal { probability: f32::NAN, ..right },
            Proposal { token: top.ids[1], ..right },
            Proposal { token: top.ids[1], probability: top.logprobs[1].exp(), ..right },
            Proposal { position: 0, ..right },
        ] {
            proposals[7] = wrong;
            assert!(reference.largest_draft_error(&proposals, &least) > TOLERANCE, "{wrong:?}");
        }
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
