//! Checks a conversation, and renders it to tokens.

use std::time::SystemTime;

use serde_json::{Map, Value};
use terrace_text::{Chat, Message, Role, Structure, Text, Tool, ToolCall, Tools};

use super::prepare::Input;
use crate::{Error, limits, v1};

const MAX_NAME_BYTES: usize = 128;

pub fn read(text: &Text, chat: v1::Chat, limit_tokens: usize) -> Result<Input, Error> {
    limits::check("messages", chat.messages.len(), limits::MESSAGES)?;
    limits::check("tools", chat.tools.len(), limits::TOOLS)?;
    let format = text.chat()?;
    let hides_tools = chat.tool_choice() == v1::ToolChoice::None && chat.required_tool.is_empty();
    let conversation = Chat {
        messages: chat.messages.into_iter().enumerate().map(message).collect::<Result<_, _>>()?,
        tools: chat.tools.into_iter().filter(|_| !hides_tools).map(tool).collect::<Result<_, _>>()?,
        variables: json_object("the template's variables", &chat.template_variables)?.unwrap_or_default(),
        continue_final_message: chat.continue_final_message,
    };
    match conversation.messages.last() {
        None => return Err(Error::Invalid("the chat has no messages".into())),
        Some(last) if chat.continue_final_message && last.role != Role::Assistant => {
            return Err(Error::Invalid("only a message of the assistant can be continued".into()));
        }
        Some(_) => {}
    }
    let prompt = format.render(&conversation, SystemTime::now())?;
    let tools = match conversation.tools {
        tools if tools.is_empty() => None,
        tools => Some(Tools { form: format.call_form()?, tools, single_call: chat.single_tool_call }),
    };
    let structure = Structure { thinking: prompt.thinking, tools };
    Ok(Input { tokens: prompt.encode(text.tokenizer(), limit_tokens)?, structure })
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
    limits::check("bytes in a tool's schema", tool.parameters.len(), limits::SCHEMA_BYTES)?;
    let parameters = json_object(&format!("the parameters of the tool {name:?}"), &tool.parameters)?;
    Ok(Tool { name, description: tool.description, parameters: parameters.map(Value::Object) })
}

/// An empty string is an unset field.
pub fn json_object(what: &str, json: &str) -> Result<Option<Map<String, Value>>, Error> {
    if json.trim().is_empty() {
        return Ok(None);
    }
    serde_json::from_str(json)
        .map_err(|error| Error::Invalid(format!("{what} must be a JSON object: {error}")))
}
