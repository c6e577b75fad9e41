//! Many clients at once, some of which leave early or send nonsense.

use std::io::Write;
use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::common::{Answer, Client, Completion, Device, Server, assert_same_bits, models, wait_for};
use crate::faults::{entries, restarts, status_field, varied_requests};
use crate::speculation::Workload;

const CLIENTS: usize = 32;
const CONTEXT_TOKENS: usize = 512;
/// What the allocators may keep, in all processes together.
const GROWTH_KIB: u64 = 16 << 10;

fn bad_input(number: usize) -> Value {
    let good = || Completion::new([1, 2, 3], 4);
    match number % 6 {
        0 => Completion::new([1, u32::MAX], 4).0,
        1 => Completion::new(models::prompt(2 * CONTEXT_TOKENS, 1), 4).0,
        2 => good().with("temperature", -1).0,
        3 => good().with("max_tokens", "many").0,
        4 => {
            good()
                .with(
                    "response_format",
                    json!({"type": "json_schema", "json_schema": {"schema": {"type": 7}}}),
                )
                .0
        }
        _ => json!([null]),
    }
}

fn visit(server: &Client, workload: &Workload<'_>, number: usize) {
    let which = number % workload.requests.len();
    let (request, expected) = (&workload.requests[which], &workload.answers[which]);
    let fresh =
        |max_tokens| Completion::new(models::prompt(1 + number * 37 % 200, number as u64), max_tokens);
    match number % 10 {
        0 => {
            let (code, body) = server.post("/v1/completions", &bad_input(number / 10));
            assert_eq!(code, 400, "{body}");
        }
        // It leaves in the queue or in prefill, in decode, or in the middle of its request.
        1 => drop(server.stream(&fresh(300))),
        2 => assert_eq!(server.stream(&fresh(300)).take(3).count(), 3),
        3 => {
            let start = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{";
            TcpStream::connect(&server.http).unwrap().write_all(start.as_bytes()).unwrap();
        }
        4 => {
            let chat =
                json!({"messages": [{"role": "user", "content": format!("No. {number}")}], "max_tokens": 6});
            let (code, body) = server.post(["/v1/chat/completions", "/v1/messages"][number / 10 % 2], &chat);
            assert_eq!(code, 200, "{body}");
        }
        5 => assert_eq!(server.complete(&fresh(4)).tokens.len(), 4),
        kind => {
            let answer: Answer =
                if kind == 6 { server.complete(request) } else { server.stream(request).collect() };
            assert_eq!(answer.text, expected.text, "{}", request.0);
            if !expected.tokens.is_empty() {
                assert_same_bits(&answer.tokens, &expected.tokens, &request.0);
            }
        }
    }
}

/// The service's open files, and its private memory.
fn holdings(server: &Server) -> (usize, u64) {
    let workers = server.status().workers.into_iter().map(|worker| worker.pid);
    workers.chain([server.process.pid()]).fold((0, 0), |(files, kib), pid| {
        let process = PathBuf::from(format!("/proc/{pid}"));
        (files + entries(process.join("fd")).len(), kib + status_field(&process, "RssAnon:").unwrap())
    })
}

fn soak(requests: usize) {
    let model = models::tiny();
    let workload = Workload::new(&model, Device::Host, varied_requests());
    let server = workload.server(&format!("--max-context {CONTEXT_TOKENS} --park-ram 4MiB"));
    let run = |numbers: std::ops::Range<usize>| {
        let (next, client): (_, &Client) = (AtomicUsize::new(numbers.start), &server);
        let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| numbers.contains(number));
        std::thread::scope(|scope| {
            for _ in 0..CLIENTS {
                scope.spawn(|| std::iter::from_fn(take).for_each(|number| visit(client, &workload, number)));
            }
        });
        wait_for("the service to come to rest", || {
            let counts = server.status().requests;
            (counts.running + counts.queued == 0).then_some(())
        });
        holdings(&server)
    };
    let (files, kib) = run(0..requests / 2);
    let (_, later_kib) = run(requests / 2..requests);
    assert!(later_kib < kib + GROWTH_KIB, "private memory grew from {kib} to {later_kib} KiB");
    wait_for("every connection to be closed", || (holdings(&server).0 <= files).then_some(()));
    // This waits for ever if the pool has lost the pages for a whole context.
    server.complete(&Completion::new(models::prompt(CONTEXT_TOKENS - 1, 0), 1));
    let counts = server.status().requests;
    println!("{counts:?}; private memory went from {kib} to {later_kib} KiB in the second half");
    assert!(counts.cancelled > 0 && counts.cached_tokens > 0, "{counts:?}");
    assert_eq!((counts.failed, restarts(&server)), (0, 0));
    server.stop();
}

#[test]
fn a_hundred_mixed_requests_leave_nothing_behind() {
    soak(100);
}

#[test]
#[ignore = "takes a minute"]
fn two_thousand_mixed_requests_leave_nothing_behind() {
    soak(2000);
}
