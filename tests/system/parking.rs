//! Prefixes that come back from the coordinator's RAM, after their eviction or the loss of their stage.

use std::path::Path;

use nix::sys::signal::Signal;

use crate::common::models::{self, Architecture, Synthetic};
use crate::common::{Answer, Completion, Device, Server, assert_same_bits};
use crate::faults::hit;

/// Attention alone; then recurrent states too; then an indexer's pages and n-gram states too, on two stages.
fn deployments(device: Device) -> [(Architecture, String); 3] {
    let split = format!("--device {0},{0}", device.name());
    [
        (Architecture::Qwen3Moe, String::new()),
        (Architecture::Qwen35Moe, "--kv int8".into()),
        (Architecture::Qwen4Exp, split),
    ]
}

pub fn check_caches(model: &Path, device: Device, flags: &str) {
    // The pool has twelve pages, and each of the four requests takes three.
    let start = |more: &str| Server::start(model, device, &format!("--max-context 1024 {flags} {more}"));
    let requests = [1, 2, 3, 4].map(|seed| Completion::new(models::prompt(270, seed), 12).sampled(0.8, seed));
    let server = start("--park-ram 0");
    let alone = requests.each_ref().map(|request| server.complete(request));
    assert!(server.stop().log().contains("no parking"));

    let server = start("");
    let check = |cache: &str, cached_tokens: u64, most_tails: u64| {
        let before = server.status().requests.cached_tokens;
        for (stream, expected) in
            requests.each_ref().map(|request| server.stream(request)).into_iter().zip(&alone)
        {
            let label = format!("{flags}, {cache}");
            assert_same_bits(&stream.collect::<Answer>().tokens, &expected.tokens, label);
        }
        // A request whose tail is still there resumes at its prompt's last token, 13 further on.
        let cached = server.status().requests.cached_tokens - before;
        assert!(
            (0..=most_tails).any(|tails| cached == 4 * cached_tokens + 13 * tails),
            "{flags}, {cache}: {cached}"
        );
    };
    check("cold", 0, 0);
    check("warm", 256, 4);
    server.complete(&Completion::new(models::prompt(1000, 5), 1));
    check("evicted", 256, 1);
    assert!(server.admin("restart-worker primary").wait().success());
    check("restarted", 256, 0);

    let prompt = models::prompt(300, 6);
    let answer = server.complete(&Completion::new(&prompt, 12)).ids();
    let next = Completion::new([prompt, answer, models::prompt(9, 7)].concat(), 12).sampled(0.8, 7);
    let (_, body) = server.post("/v1/completions", &next.0);
    assert_eq!(body["usage"]["prompt_tokens_details"]["cached_tokens"], 311, "{flags}");
    // An echo takes nothing from a cache.
    let cold = server.complete(&next.echoed());
    assert_same_bits(&Answer::parse(&body).tokens, &cold.tokens[320..], format!("{flags}, from a tail"));
    server.stop();
}

fn an_answer_is_the_same_alone_among_others_and_from_a_cold_warm_or_parked_cache(device: Device) {
    for (architecture, flags) in deployments(device) {
        check_caches(&models::synthetic(Synthetic::new(architecture)), device, &flags);
    }
}

fn recovery_from_a_killed_primary_replays_only_the_last_tokens(device: Device) {
    const PROMPT_TOKENS: usize = 1000;
    const ANSWER_TOKENS: usize = 200;
    const MOST_REPLAYED_TOKENS: usize = 384;
    for (architecture, flags) in deployments(device).into_iter().take(2) {
        let model = models::synthetic(Synthetic::new(architecture));
        // Tokens are counted by their routing, and only a prompt's last chunk is routed in the last layer.
        let server =
            Server::start(&model, device, &format!("--spec 1 --max-context 2048 --prefill 2048 {flags}"));
        let routed_pairs = || {
            let experts = server.status().experts;
            (experts.hits + experts.misses) as usize
        };
        server.complete(&Completion::new([1], 1));
        let pairs_a_token = routed_pairs();
        // The kill may come after the answer's end, or on a busy machine before the prompt is parked.
        let replays_little = |seed| {
            let request = Completion::new(models::prompt(PROMPT_TOKENS, seed), ANSWER_TOKENS);
            let before = routed_pairs();
            let mut stream = server.stream(&request);
            let start: Vec<_> = stream.by_ref().take(40).collect();
            hit(&server, "primary", Signal::SIGKILL);
            let answer: Answer = start.into_iter().chain(stream).collect();
            let replayed = (routed_pairs() - before) / pairs_a_token - (PROMPT_TOKENS + ANSWER_TOKENS - 1);
            println!("{architecture:?}: {replayed} tokens were replayed");
            // An echo takes nothing from a cache.
            let cold = server.complete(&request.echoed());
            assert_same_bits(&answer.tokens, &cold.tokens[PROMPT_TOKENS - 1..], format!("{architecture:?}"));
            (1..MOST_REPLAYED_TOKENS).contains(&replayed)
        };
        assert!((1..=5).any(replays_little), "{architecture:?}");
        server.stop();
    }
}

crate::on_each_device!(
    an_answer_is_the_same_alone_among_others_and_from_a_cold_warm_or_parked_cache,
    recovery_from_a_killed_primary_replays_only_the_last_tokens,
);
