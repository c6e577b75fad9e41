//! What ends an answer, and what its end proves about the calls before it.

use serde_json::json;
use terrace_interface::Finish;
use terrace_text::{Chat, Ending, TokenKind};

use crate::answers::{Request, with_tools};
use crate::forms::Form;
use crate::models::{GEMMA_4, GLM_4_7, GPT_OSS, MINIMAX_M2, encode, with_typed_tokens};

#[test]
fn a_call_counts_if_the_model_asks_for_its_result() {
    let arguments = [json!({"text": "a"})];
    let (gemma, glm) = (Form::Gemma.answer("f", &arguments), Form::Glm.answer("f", &arguments));
    let bare = gemma.replace("<|tool_call>", "").replace("<tool_call|>", "");
    let thought = "<|channel>thought\nHm.";
    let unfinished = "`<tool_call>f<arg_key>text</arg_key><arg_value>` starts one.";
    for (form, answer, text, count) in [
        (Form::Gemma, format!("{thought}<channel|>{bare}"), "", 1),
        (Form::Gemma, format!("{thought}<channel|>So.\n{bare}{bare}"), "So.", 2),
        (Form::Gemma, format!("{thought}<channel|>The ` key.{gemma}"), "The ` key.", 1),
        (Form::Gemma, format!("{thought}{gemma}<channel|>"), "", 1),
        (Form::Glm, format!("Hm.</think>The ` key.{glm}{glm}"), "The ` key.", 2),
        (Form::Glm, format!("Hm.</think>```sh\nls\n{glm}"), "```sh\nls", 1),
        (Form::Glm, format!("Hm.{glm}</think>\n"), "", 1),
        (Form::Glm, format!("Hm.</think>{}", glm.replace("</tool_call>", "")), "", 1),
    ] {
        let request = Request::new(form.template(), &Chat { thinking: Some(true), ..with_tools() });
        let calls = vec![json!(["f", arguments[0]]); count];
        let asked = format!("{answer}{}", form.after_calls());
        assert_eq!(request.parts(&asked), json!(["Hm.", text, calls]), "{answer}");
        // Any other end leaves it open, and so does text after the call.
        for unproven in [answer.clone(), format!("{answer}` No.{}", form.after_calls())] {
            let read = request.read(&unproven);
            assert!(read.calls.is_empty() && (read.reasoning + &read.text).contains("text"), "{unproven}");
        }
    }
    let request = Request::new(GLM_4_7, &with_tools());
    assert_eq!(request.parts(&format!("{unfinished}{glm}")), json!(["", unfinished, [["f", arguments[0]]]]));
    assert_eq!(request.parts("<tool_call>now<|observation|>"), json!(["", "", [["now", {}]]]));
}

#[test]
fn functions_without_their_block_count_if_the_answer_stops_on_them() {
    let request = Request::new(MINIMAX_M2, &with_tools());
    let two = ["<invoke name=\"now\">\n</invoke>"; 2].join("\n");
    assert_eq!(request.parts(&format!("</think>So.\n{two}")), json!(["", "So.", [["now", {}], ["now", {}]]]));
    assert_eq!(
        request.parts(&format!("</think>{two}\nLike so.")),
        json!(["", format!("{two}\nLike so."), []])
    );
    let cut = request.run(&encode(&request.model, &format!("</think>{two}")), Finish::Length);
    assert_eq!((cut.text, cut.calls.len()), (two, 0));
}

#[test]
fn an_end_token_may_be_typed_as_a_normal_one() {
    let model = with_typed_tokens(GEMMA_4, &[("<eos>", TokenKind::Normal)], |_, kind| kind);
    assert!(model.tokenizer().end_tokens().contains(&(model.tokenizer().vocab() as u32 - 1)));
}

#[test]
fn harmony_ends_where_the_model_invents_anothers_message() {
    let request = Request::new(GPT_OSS, &with_tools());
    for (header, text, ending) in [
        ("user", "So.", Some(Ending::ForeignTurn)),
        ("functions.now to=assistant<|channel|>commentary", "So.", Some(Ending::ForeignTurn)),
        ("assistant", "So.\n\nA.\n\nB.", None),
        ("<|channel|>final", "So.\n\nA.\n\nB.", None),
    ] {
        let read = request.read(&format!(
            "<|channel|>final<|message|>So.<|end|><|start|>{header}<|message|>A.<|end|>\
             <|start|>assistant<|channel|>final<|message|>B."
        ));
        assert_eq!((read.text.as_str(), read.ending), (text, ending), "{header}");
    }
}
