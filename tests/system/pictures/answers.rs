//! Answers about pictures are transformers', and have the same bits however they come about.

use nix::sys::signal::Signal;

use super::*;
use crate::common::{assert_same_bits, wait_for};
use crate::faults::hit;
use crate::pool::LENDING;
use crate::reference::TOLERANCE;

/// For the F16 file, whose weights are the reference's after rounding. That alone moves a logprob by 0.0008.
const HALVES_TOLERANCE: f32 = 0.002;

fn logprobs_are_transformers(device: Device) {
    let halves = "pictures/mmproj-F16.gguf";
    for (name, tower, tolerance) in
        [(MODELS[0], TOWER, TOLERANCE), (MODELS[1], TOWER, TOLERANCE), (MODELS[0], halves, HALVES_TOLERANCE)]
    {
        let flags = format!("--kv f32 --expert-cache 50% --mmproj {}", models::data(tower).display());
        let server = start(name, device, &flags);
        for Question { parts, reference } in Question::all(name) {
            let request = chat(&parts, reference.tokens.len());
            assert_eq!(server.post("/tokenize", &request).1["tokens"], json!(reference.prompt));
            let error = reference.largest_error(&ask(&server, &request).0);
            println!(
                "{name} with {tower} on {device:?}, {} tokens: logprobs are within {error:.1e} of {tolerance}",
                reference.prompt.len()
            );
            assert!(error <= tolerance, "a logprob is off by {error}");
        }
    }
}

fn the_bits_are_the_same_cold_warm_in_a_crowd_with_drafts_and_across_a_kill(device: Device) {
    let split =
        format!("--device {0},{0} --prefill 50 --park-ram 0 {LENDING} --stream-above 16", device.name());
    for name in MODELS {
        let [one, three] = Question::all(name).map(|question| question.parts);
        let requests = [chat(&three, 300), chat(&one, 20), chat(&["No picture"], 200)];
        let plain = start(name, device, "--spec 1 --expert-cache 100%");
        let expected = requests.each_ref().map(|request| ask(&plain, request).0);
        let (warm, cached_tokens) = ask(&plain, &requests[0]);
        assert_same_bits(&warm, &expected[0], "warm");
        assert!(cached_tokens >= 256 && encoded(&plain) == 3, "{cached_tokens} tokens are cached");

        for flags in [&split, &format!("{LENDING} --prefill 200 --stream-above 40")] {
            let server = start(name, device, &format!("--spec 4 --spec-min-p 0 --max-context 1024 {flags}"));
            let client: &Client = &server;
            std::thread::scope(|scope| {
                let answers = requests.each_ref().map(|request| scope.spawn(move || ask(client, request).0));
                wait_for("the pictures", || (encoded(client) == 3).then_some(()));
                hit(&server, "primary", Signal::SIGKILL);
                for (answer, expected) in answers.into_iter().zip(&expected) {
                    assert_same_bits(&answer.join().unwrap(), expected, format!("{name} with {flags}"));
                }
            });
            assert_same_bits(&ask(client, &requests[0]).0, &expected[0], "after the kill");
            assert!(encoded(client) == 3 && client.status().windows.drafted > 0);
        }
    }
}

fn pictures_of_equal_size_share_no_cache_even_after_an_unload(device: Device) {
    let text = "What is in it? ".repeat(20);
    let [first, second] = ["square.png", "square-other.png"].map(|picture| chat(&[picture, &text], 8));
    let expected = ask(&start(MODELS[1], device, ""), &second).0;

    let server = start(MODELS[1], device, "--idle-unload 1");
    let answer = ask(&server, &first).0;
    wait_for("the unload", || (server.worker("primary").state == "unloaded").then_some(()));
    let ((other, other_cached), (again, cached)) = (ask(&server, &second), ask(&server, &first));
    assert_same_bits(&other, &expected, "the other picture");
    assert_same_bits(&again, &answer, "the first picture");
    assert_ne!(other, answer);
    assert!(
        other_cached == 0 && cached >= 128 && encoded(&server) == 2,
        "{other_cached} and {cached} are cached"
    );
}

crate::on_each_device!(
    logprobs_are_transformers,
    the_bits_are_the_same_cold_warm_in_a_crowd_with_drafts_and_across_a_kill,
    pictures_of_equal_size_share_no_cache_even_after_an_unload,
);
