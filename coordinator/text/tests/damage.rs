//! A damaged call never yields arguments other than those meant.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use serde_json::{Value, json};
use terrace_interface::Finish;

use crate::answers::{Request, question, seeded, tool};
use crate::forms::Form;

fn request(form: Form) -> Request {
    let text = json!({"type": "string"});
    let properties =
        json!({"file": text, "body": text, "line": {"type": "integer"}, "options": {"type": "object"}});
    Request::new(form.template(), &question(vec![tool("save", json!({"properties": properties}))]))
}

static REQUESTS: LazyLock<[Request; Form::ALL.len()]> = LazyLock::new(|| Form::ALL.map(request));

fn text() -> impl Strategy<Value = Value> {
    let long = "A long line. ".repeat(25);
    let words = "a|b c|\n| |<|>|é🦀|\"|\\|{|}|,|30|```|<b>x</b>|<tool_call>|a </function> b|<parameter name=\"n\">1</parameter>.\
                 |a </arg_value> b|:|[";
    let words: Vec<String> = words.split('|').map(String::from).chain([long]).collect();
    prop::collection::vec(select(words), 0..4).prop_map(|words| words.concat().into())
}

fn arguments() -> impl Strategy<Value = Value> {
    let options = select(vec![
        json!({}),
        json!({"a": 1, "b": [1, {"c": null}]}),
        json!({"a": {"b": 1}, "c": {"d": "x"}}),
    ]);
    (text(), text(), any::<i32>(), options)
        .prop_flat_map(|(file, body, line, options)| {
            subsequence(
                vec![("file", file), ("body", body), ("line", line.into()), ("options", options)],
                0..=4,
            )
        })
        .prop_shuffle()
        .prop_map(Value::from_iter)
}

#[derive(Clone, Copy, Debug)]
enum Damage {
    None,
    Drop,
    Double,
    DropBracket,
    /// The answer ends at any token, by itself or at its limit.
    Cut(Finish),
}

proptest! {
    #![proptest_config(seeded(14_000))]

    #[test]
    fn a_damaged_call_never_yields_other_arguments(
        meant in prop::collection::vec(arguments(), 1..3),
        form in select(&Form::ALL),
        damage in select(vec![
            Damage::None, Damage::Drop, Damage::Drop, Damage::Double, Damage::Double, Damage::DropBracket,
            Damage::Cut(Finish::Length), Damage::Cut(Finish::Stop),
        ]),
        place in any::<Index>(),
        asks_for_results in any::<bool>(),
    ) {
        let mut pieces = form.pieces("save", &meant);
        let structure: Vec<usize> = (0..pieces.len()).filter(|&at| pieces[at].1).collect();
        let at = *place.get(&structure);
        // Two slips write what is another answer just as well: a value's own `>` takes the place of its tag's, and
        // MiniMax's call without arguments loses its first tag, which leaves a doubled closing tag.
        let later: String = pieces[at + 1..].iter().map(|(piece, _)| piece.as_str()).collect();
        prop_assume!(!match damage {
            Damage::DropBracket => pieces[at].0.ends_with('>') && later.starts_with('>'),
            Damage::Drop => pieces[at].0.starts_with("<invoke") && later.starts_with("</invoke>"),
            _ => false,
        });
        let piece = &mut pieces[at].0;
        match damage {
            Damage::Drop => piece.clear(),
            Damage::Double => *piece = piece.repeat(2),
            Damage::DropBracket => *piece = piece.replace('>', ""),
            Damage::None | Damage::Cut(_) => {}
        }
        let answer: String = pieces.into_iter().map(|(piece, _)| piece).collect();
        let request = &REQUESTS[form as usize];
        let mut ids = request.bytewise(&format!("{}{answer}", form.opening()));
        let finish = if let Damage::Cut(finish) = damage {
            ids.truncate(place.index(ids.len()));
            finish
        } else {
            ids.extend(request.bytewise(if asks_for_results { form.after_calls() } else { "" }));
            Finish::Stop
        };
        let read = request.run(&ids, finish);
        let meant: Vec<String> = meant.iter().map(Value::to_string).collect();
        let mut unmatched = meant.iter();
        for (name, arguments) in &read.calls {
            prop_assert!(name == "save" && unmatched.any(|meant| meant == arguments), "{arguments} from\n{answer}");
        }
        if let Some(streamed) = &read.open_call {
            let is_start = unmatched.any(|meant| meant.starts_with(streamed));
            // Where JSON loses a quote or a bracket, or a value that no line breaks frame a tag, that shows only
            // further on. The call is then not closed.
            let shows_at_once = form == Form::Xml || matches!(damage, Damage::Cut(_));
            prop_assert!(is_start || !shows_at_once, "{streamed} from\n{answer}");
        }
        if matches!(damage, Damage::None) {
            prop_assert_eq!((read.calls.len(), read.text.as_str()), (meant.len(), ""), "{}", answer);
        } else if read.calls.len() < meant.len() && !matches!(damage, Damage::Cut(_)) {
            prop_assert!(!read.text.is_empty(), "a call is lost from\n{answer}");
        }
    }
}
