//! Whatever a client or a model writes, the work on it is bounded, and stops when the client leaves.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::UNIX_EPOCH;

use serde_json::json;
use terrace_interface::Finish;
use terrace_text::{CancellationToken, Chat, Error, Specials, Text};

use crate::answers::{Request, XML, question, render, tool, with_tools};
use crate::models::{GEMMA_4, GLM_4_7, GPT_OSS, GRANITE, MINIMAX_M2, model};
use crate::tokenizer::vocabulary;

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let (held, peak) = HELD.get();
    HELD.set((held + bytes, peak.max(held + bytes)));
}

// SAFETY: it passes each call on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller keeps the contract of `alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller keeps the contract of `dealloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn peak_bytes(work: impl FnOnce()) -> usize {
    HELD.set((0, 0));
    work();
    HELD.get().1 as usize
}

#[test]
fn tokenizing_takes_little_memory_beside_the_ids() {
    let model = Text::new(&vocabulary("qwen35")).unwrap();
    for unit in [" ", "a", "\n ", "!", "e\u{301}", "7"] {
        let text = unit.repeat((1 << 18) / unit.len());
        let encode = || {
            drop(model.tokenizer().encode(&text, Specials::Tokens, usize::MAX, &Default::default()).unwrap())
        };
        // A vector that doubles holds its four-byte ids three times over while it moves.
        let peak = peak_bytes(encode);
        assert!(peak < 10 * text.len(), "{unit:?}: {peak} bytes");
    }
}

#[test]
fn a_template_is_stopped_before_it_takes_too_much() {
    let error = |template, chat: &Chat| render(&model(template), chat).err().unwrap().to_string();
    let wide = (0..120).fold(json!(vec![0; 100_000]), |inner, _| json!([inner]));
    assert!(error(GRANITE, &question(vec![tool("f", wide)])).starts_with("prompt is too long"));
    let chat = Chat { variables: [("n".into(), 100_000.into())].into_iter().collect(), ..Chat::default() };
    assert!(
        error("{% for a in range(n or 0) %}{{ 'a' * 1000 }}{% endfor %}", &chat)
            .starts_with("prompt is too long")
    );
    let spinning = "{% for a in range(n or 0) %}{% for b in range(n) %}{% endfor %}{% endfor %}";
    assert!(
        error(spinning, &chat).starts_with("prompt is too long: the conversation takes too long to render")
    );
}

#[test]
fn work_ends_when_the_client_has_left() {
    let cancel = CancellationToken::new();
    cancel.cancel();
    let Request { model, mut structure, .. } = Request::new(XML, &with_tools());
    structure.schema = Some(json!({}));
    assert_eq!(model.tokenizer().encode("text", Specials::Tokens, 9, &cancel), Err(Error::Cancelled));
    assert_eq!(
        model.chat().unwrap().render(&with_tools(), UNIX_EPOCH, &cancel).err(),
        Some(Error::Cancelled)
    );
    assert_eq!(model.constraint(&structure, &cancel).err(), Some(Error::Cancelled));
}

/// A parser that went back to the start of a call for each token would look at 10^10 bytes of each.
#[test]
fn answers_that_never_settle_are_read_to_their_end() {
    let value = "<tool_call>\n<function=f>\n<parameter=point>\n";
    let cases = [
        ("", value),
        (value, ">}]"),
        (value, " "),
        ("<tool_call>{\"name\": \"", "<}"),
        ("", "<tool_call>"),
        ("", "\n"),
    ];
    let request = Request::new(XML, &with_tools());
    for (start, unit) in cases {
        let answer = start.to_string() + &unit.repeat(150_000 / unit.len());
        let read = request.run(&answer.bytes().map(u32::from).collect::<Vec<_>>(), Finish::Length);
        assert!(read.calls.is_empty() && read.text == answer, "{start:?} {unit:?}");
    }
}

#[test]
fn the_other_families_answers_that_never_settle_are_read_to_their_end() {
    let (glm, minimax) =
        ("<tool_call>f<arg_key>point</arg_key><arg_value>", "<invoke name=\"f\"><parameter name=\"point\">");
    let cases: [(&str, &str, &[&str]); 11] = [
        (GLM_4_7, "", &[glm, "<tool_call>", "<tool_call>f"]),
        (GLM_4_7, glm, &["<arg_key>", "</arg_value>a", " "]),
        (GLM_4_7, "<tool_call>", &["f"]),
        (GLM_4_7, "```\n", &[glm, "<tool_call>"]),
        (GEMMA_4, "", &["call:", "call:f{", "`<|tool_call>call:f{a:<|\"|>"]),
        (MINIMAX_M2, "</think>", &[minimax, "<invoke name="]),
        (GEMMA_4, "", &["<|tool_call>", "<|tool_call>call:f{", "<|channel>"]),
        (GEMMA_4, "<|tool_call>call:f{", &["a", " ", "a:[", "<|\"|>"]),
        (GEMMA_4, "<|tool_call>call:f{a:", &["b", "1"]),
        (GPT_OSS, "", &["to=", "<|channel|>", "<|start|>a"]),
        (GPT_OSS, " to=functions.f<|message|>{", &[" ", "a", "\"a\":["]),
    ];
    for (template, start, units) in cases {
        let request = Request::new(template, &with_tools());
        for unit in units {
            let answer = start.to_string() + &unit.repeat(100_000 / unit.len());
            assert!(
                request.run(&request.bytewise(&answer), Finish::Length).calls.is_empty(),
                "{start:?} {unit:?}"
            );
        }
    }
}
