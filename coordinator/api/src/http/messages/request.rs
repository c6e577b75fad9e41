//! Reads Anthropic's request.

use serde_json::{Map, Value};

use crate::Error;
use crate::http::body::Fields;
use crate::http::chat::tool_definition;
use crate::http::openai;
use crate::v1::generate_request::Input;
use crate::v1::{self, Role, ToolChoice};

pub fn read(body: &mut Fields) -> Result<v1::GenerateRequest, Error> {
    body.refuse(&[("mcp_servers", "[]"), ("container", "null"), ("output_format", "null")])?;
    Ok(v1::GenerateRequest {
        input: Some(Input::Chat(chat(body)?)),
        max_tokens: body.take("max_tokens")?,
        sampling: Some(openai::sampling(body)?),
        stop: body.take_or_default("stop_sequences")?,
        json_schema: body.object("output_config")?.object("format")?.json("schema")?,
        ..Default::default()
    })
}

pub fn chat(body: &mut Fields) -> Result<v1::Chat, Error> {
    let system = Some(body.texts("system")?.join("\n\n")).filter(|text| !text.is_empty());
    let turns = body.list("messages", messages)?.into_iter().flatten();
    let messages: Vec<_> =
        system.map(|text| v1::Message::new(Role::System, text)).into_iter().chain(turns).collect();
    let thinks = body.object("thinking")?.take::<String>("type")?.is_some_and(|mode| mode != "disabled");
    let mut variables: Map<String, Value> = body.take_or_default("chat_template_kwargs")?;
    variables.entry("enable_thinking").or_insert(thinks.into());
    let mut choice = body.object("tool_choice")?;
    let required_tool = if *choice.peek("type") == "tool" { choice.require("name")? } else { String::new() };
    let modes = [
        ("auto", ToolChoice::Auto),
        ("none", ToolChoice::None),
        ("any", ToolChoice::Required),
        ("tool", ToolChoice::Required),
    ];
    Ok(v1::Chat {
        continue_final_message: messages.last().is_some_and(|last| last.role() == Role::Assistant),
        messages,
        tools: body.list("tools", tool)?,
        tool_choice: if choice.peek("type").is_null() {
            ToolChoice::Auto
        } else {
            choice.choose("type", &modes)?
        }
        .into(),
        required_tool,
        single_tool_call: choice.take_or_default("disable_parallel_tool_use")?,
        template_variables: Value::Object(variables).to_string(),
    })
}

fn tool(tool: &mut Fields) -> Result<v1::Tool, Error> {
    tool.refuse(&[("type", "\"custom\"")])?;
    tool_definition(tool, "input_schema")
}

/// Each tool result in a turn is a message of its own, ahead of the turn's text.
fn messages(turn: &mut Fields) -> Result<Vec<v1::Message>, Error> {
    let role = turn
        .choose("role", &[("user", Role::User), ("assistant", Role::Assistant), ("system", Role::System)])?;
    if !turn.peek("content").is_array() {
        return Ok(vec![v1::Message::new(role, turn.content()?)]);
    }
    let (mut messages, mut own) = (Vec::new(), v1::Message::new(role, ""));
    turn.list("content", |block| {
        match block.require::<String>("type")?.as_str() {
            "text" => own.content += &block.require::<String>("text")?,
            "thinking" => own.reasoning += &block.require::<String>("thinking")?,
            "redacted_thinking" => {}
            "tool_use" => own.tool_calls.push(v1::ToolCall {
                id: block.take_or_default("id")?,
                name: block.require("name")?,
                arguments: block.json("input")?,
            }),
            "tool_result" => messages.push(v1::Message {
                tool_call_id: block.take_or_default("tool_use_id")?,
                ..v1::Message::new(Role::Tool, block.texts("content")?.concat())
            }),
            other => return Err(block.not_text(other)),
        }
        Ok(())
    })?;
    if messages.is_empty() || own != v1::Message::new(role, "") {
        messages.push(own);
    }
    Ok(messages)
}
