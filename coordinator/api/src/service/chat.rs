//! Checks a conversation, and renders it to tokens.

use std::time::SystemTime;

use serde_json::{Map, Value};
use terrace_text::{CallRule, Chat, Message, Role, Structure, Text, Tool, ToolCall, Tools};

use super::prepare::Input;
use crate::{Error, limits, v1};

const MAX_NAME_BYTES: usize = 128;

pub fn read(text: &Text, mut chat: v1::Chat, limit_tokens: usize) -> Result<Input, Error> {
    limits::check("messages", chat.messages.len(), limits::MESSAGES)?;
    limits::check("tools", chat.tools.len(), limits::TOOLS)?;
    let format = text.chat()?;
    let rule = call_rule(&chat)?;
    let banned_form =
        format.call_form().ok().filter(|_| chat.tool_choice() == v1::ToolChoice::None && rule.is_none());
    let form = rule.map(|_| format.call_form()).transpose()?;
    let conversation = conversation(&mut chat, rule.is_some())?;
    let prompt = format.render(&conversation, SystemTime::now())?;
    let is_named = !chat.required_tool.is_empty();
    let tools = form.zip(rule).map(|(form, rule)| Tools {
        form,
        tools: conversation
            .tools
            .into_iter()
            .filter(|tool| !is_named || tool.name == chat.required_tool)
            .collect(),
        rule,
        single_call: chat.single_tool_call || is_named,
    });
    Ok(Input {
        tokens: prompt.encode(text.tokenizer(), limit_tokens)?,
        structure: Structure { thinking: prompt.thinking, tools, schema: None },
        banned_token: banned_form.and_then(|form| text.tokenizer().whole_token(form.opening())),
    })
}

/// None if the answer has no calls.
fn call_rule(chat: &v1::Chat) -> Result<Option<CallRule>, Error> {
    let named = &chat.required_tool;
    if !named.is_empty() && !chat.tools.iter().any(|tool| tool.name == *named) {
        return Err(Error::Invalid(format!("the tool {named:?} is chosen, but is not among the tools")));
    }
    Ok(match chat.tool_choice() {
        _ if !named.is_empty() => Some(CallRule::Required),
        v1::ToolChoice::Required if chat.tools.is_empty() => {
            return Err(Error::Invalid("a tool call is required, but there are no tools".into()));
        }
        v1::ToolChoice::Required => Some(CallRule::Required),
        v1::ToolChoice::None => None,
        v1::ToolChoice::Auto if chat.tools.iter().any(|tool| tool.strict) => Some(CallRule::Strict),
        v1::ToolChoice::Auto => (!chat.tools.is_empty()).then_some(CallRule::Free),
    })
}

fn conversation(chat: &mut v1::Chat, with_tools: bool) -> Result<Chat, Error> {
    let last = chat.messages.last().ok_or_else(|| Error::Invalid("there are no messages".into()))?;
    if chat.continue_final_message && (last.role() != v1::Role::Assistant || !last.tool_calls.is_empty()) {
        return Err(Error::Invalid(
            "only a message of the assistant, without tool calls, can be continued".into(),
        ));
    }
    Ok(Chat {
        messages: chat.messages.drain(..).enumerate().map(message).collect::<Result<_, _>>()?,
        tools: chat.tools.drain(..).filter(|_| with_tools).map(tool).collect::<Result<_, _>>()?,
        variables: json_object("the template's variables", &chat.template_variables)?.unwrap_or_default(),
        continue_final_message: chat.continue_final_message,
    })
}

fn message((index, message): (usize, v1::Message)) -> Result<Message, Error> {
    let role = match message.role() {
        v1::Role::System => Role::System,
        v1::Role::User => Role::User,
        v1::Role::Assistant => Role::Assistant,
        v1::Role::Tool => Role::Tool,
        v1::Role::Unspecified => return Err(Error::Invalid(format!("message {index} has no role"))),
    };
    let call = |call: v1::ToolCall| {
        let what = format!("the arguments of the call of {:?} in message {index}", call.name);
        let arguments = json_object(&what, &call.arguments)?.unwrap_or_default();
        Ok((call.id, ToolCall { name: call.name, arguments }))
    };
    Ok(Message {
        role,
        content: message.content,
        reasoning: message.reasoning,
        calls: message.tool_calls.into_iter().map(call).collect::<Result<_, Error>>()?,
        call_id: message.tool_call_id,
    })
}

/// A name has to survive inside an XML tag and inside a JSON string.
fn tool(tool: v1::Tool) -> Result<Tool, Error> {
    let name = tool.name;
    let is_allowed = |character: char| character.is_alphanumeric() || "_-.:/".contains(character);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_allowed) {
        return Err(Error::Invalid(format!(
            "the tool name {name:.MAX_NAME_BYTES$} must be 1 to {MAX_NAME_BYTES} letters, digits or any of _-.:/"
        )));
    }
    let parameters = schema(&format!("the schema of the tool {name:?}"), &tool.parameters)?;
    Ok(Tool { name, description: tool.description, parameters })
}

pub fn schema(what: &str, json: &str) -> Result<Option<Value>, Error> {
    limits::check("bytes in a schema", json.len(), limits::SCHEMA_BYTES)?;
    Ok(json_object(what, json)?.map(Value::Object))
}

/// An empty string is an unset field.
fn json_object(what: &str, json: &str) -> Result<Option<Map<String, Value>>, Error> {
    if json.trim().is_empty() {
        return Ok(None);
    }
    serde_json::from_str(json)
        .map_err(|error| Error::Invalid(format!("{what} must be a JSON object: {error}")))
}
