//! The messages of a conversation. Proxies and editors mix OpenAI's fields with Anthropic's blocks, so one reader
//! takes both.

use serde_json::Value;

use super::content::{self, plain_text, string};
use super::fields::Fields;
use crate::error::Error;
use crate::v1::{Message, Role, ToolCall};

pub fn messages(body: &mut Fields) -> Result<Vec<Message>, Error> {
    Ok(body.list("messages", turn)?.into_iter().flatten().collect())
}

/// One of the client's messages. Each tool result in it is a message of its own, next to the call that it answers.
pub fn turn(turn: &mut Fields) -> Result<Vec<Message>, Error> {
    let mut own = empty_message(&turn.require::<String>("role")?);
    // No client sends this back from an answer, so it is a misspelled name.
    if own.role() == Role::User && !turn.has("content") {
        return Err(turn.invalid("content", "is missing"));
    }
    let (is_assistant, mut results) = (own.role() == Role::Assistant, Vec::new());
    content::append_pictures(&mut own, turn.any("images"));
    let blocks = match turn.any("content") {
        Value::Array(blocks) => blocks,
        content => vec![content],
    };
    for mut block in blocks {
        match block["type"].as_str() {
            Some("thinking") => own.reasoning += &plain_text(block["thinking"].take()),
            Some("reasoning") => own.reasoning += &plain_text(block),
            Some("redacted_thinking") => {}
            Some("tool_use") if is_assistant => own.tool_calls.push(call(block["id"].take(), block, "input")),
            Some("tool_result") => {
                results.push(tool_result(block["tool_use_id"].take(), block["content"].take()));
            }
            _ => content::append(&mut own, block),
        }
    }
    content::append(&mut own, turn.any("refusal"));
    let reasoning = ["reasoning_content", "reasoning"].map(|name| plain_text(turn.any(name)));
    own.reasoning.extend(reasoning.into_iter().find(|text| !text.is_empty()));
    own.tool_call_id = string(turn.any("tool_call_id"));
    own.tool_calls.extend(turn.list("tool_calls", |call| Ok(openai_call(call)))?);
    if turn.peek("function_call").is_object() {
        own.tool_calls.push(call(Value::Null, turn.any("function_call"), "arguments"));
    }
    if is_assistant {
        results.insert(0, own);
    } else if results.is_empty() || !own.content.is_empty() || !own.parts.is_empty() {
        results.push(own);
    }
    Ok(results)
}

pub fn tool_result(call_id: Value, content: Value) -> Message {
    let mut message = Message { tool_call_id: string(call_id), ..Message::new(Role::Tool, "") };
    content::append(&mut message, content);
    message
}

/// A call whose name and arguments are fields of `function`. The arguments stay as they are, even if broken.
pub fn call(id: Value, mut function: Value, arguments_field: &str) -> ToolCall {
    let mut take = |name| string(function.get_mut(name).map(Value::take).unwrap_or_default());
    let (name, namespace, arguments) = (take("name"), take("namespace"), take(arguments_field));
    ToolCall { id: string(id), name, namespace, arguments, freeform: false }
}

fn openai_call(fields: &mut Fields) -> ToolCall {
    let id = fields.any("id");
    match (fields.any("function"), fields.any("custom")) {
        (Value::Null, Value::Null) => call(id, fields.rest(), "arguments"),
        (Value::Null, custom) => ToolCall { freeform: true, ..call(id, custom, "input") },
        (function, _) => call(id, function, "arguments"),
    }
}

/// A speaker that templates do not know becomes a user, whose message starts with the speaker's name.
fn empty_message(role: &str) -> Message {
    let known = match role.to_ascii_lowercase().as_str() {
        "system" | "developer" => Role::System,
        "user" | "human" => Role::User,
        "assistant" | "model" | "ai" => Role::Assistant,
        "tool" | "function" | "ipython" | "observation" => Role::Tool,
        _ => return Message::new(Role::User, format!("{role}: ")),
    };
    Message::new(known, "")
}
