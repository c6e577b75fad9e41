//! `POST /v1/chat/completions`.

use axum::response::sse::Event;
use serde_json::{Map, Value, json};

use super::body::Fields;
use super::openai::{self, Envelope, logprob, token_name};
use super::reply::Dialect;
use crate::Error;
use crate::v1::generate_request::Input;
use crate::v1::{self, GenerateRequest, GenerateResponse, Role, ToolChoice};

const CHUNK: &str = "chat.completion.chunk";

pub struct ChatCompletions {
    envelope: Envelope,
    with_logprobs: bool,
    calls_sent: usize,
}

impl Dialect for ChatCompletions {
    fn read(body: &mut Fields, model: &str) -> Result<(GenerateRequest, Self), Error> {
        let with_logprobs: bool = body.take_or_default("logprobs")?;
        let top_logprobs = body.take_or_default("top_logprobs")?;
        if top_logprobs > 0 && !with_logprobs {
            return Err(body.invalid("top_logprobs", "needs logprobs to be true"));
        }
        let request = GenerateRequest {
            input: Some(Input::Chat(chat(body)?)),
            max_tokens: body.take("max_completion_tokens")?.or(body.take("max_tokens")?),
            logprobs: with_logprobs.then_some(top_logprobs),
            ..openai::request(body)?
        };
        Ok((
            request,
            Self { envelope: Envelope::new("chatcmpl-", body, model)?, with_logprobs, calls_sent: 0 },
        ))
    }

    fn whole(self, answer: GenerateResponse) -> Value {
        let content = (!answer.text.is_empty() || answer.tool_calls.is_empty()).then_some(&answer.text);
        let mut message = json!({"role": "assistant", "content": content});
        if !answer.reasoning.is_empty() {
            message["reasoning_content"] = answer.reasoning.as_str().into();
        }
        if !answer.tool_calls.is_empty() {
            message["tool_calls"] = answer.tool_calls.iter().map(call_json).collect();
        }
        let choice = json!({"message": message, "logprobs": self.logprobs(&answer)});
        self.envelope.whole("chat.completion", choice, answer.finish.as_ref())
    }

    fn first_events(&mut self, _: u32) -> Vec<Event> {
        self.envelope.chunks(
            CHUNK,
            json!({"delta": {"role": "assistant", "content": ""}, "logprobs": null}),
            None,
        )
    }

    fn events(&mut self, part: GenerateResponse) -> Vec<Event> {
        let texts = [("reasoning_content", part.reasoning.as_str()), ("content", &part.text)];
        let mut delta: Value = texts.into_iter().filter(|(_, text)| !text.is_empty()).collect();
        if !part.tool_calls.is_empty() {
            let numbered = |(call, index): (_, usize)| {
                let mut json = call_json(call);
                json["index"] = index.into();
                json
            };
            delta["tool_calls"] = part.tool_calls.iter().zip(self.calls_sent..).map(numbered).collect();
            self.calls_sent += part.tool_calls.len();
        }
        if delta == json!({}) && !self.with_logprobs && part.finish.is_none() {
            return Vec::new();
        }
        self.envelope.chunks(
            CHUNK,
            json!({"delta": delta, "logprobs": self.logprobs(&part)}),
            part.finish.as_ref(),
        )
    }
}

impl ChatCompletions {
    fn logprobs(&self, part: &GenerateResponse) -> Option<Value> {
        let entry = |token: &v1::Token| json!({"id": token.id, "token": token_name(token), "logprob": logprob(token), "bytes": token.bytes});
        let with_top = |token| {
            let mut json = entry(token);
            json["top_logprobs"] = token.top.iter().map(entry).collect();
            json
        };
        self.with_logprobs.then(|| json!({"content": part.tokens.iter().map(with_top).collect::<Value>()}))
    }
}

fn call_json(call: &v1::ToolCall) -> Value {
    json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
}

fn chat(body: &mut Fields) -> Result<v1::Chat, Error> {
    let continue_final_message: bool = body.take_or_default("continue_final_message")?;
    if !continue_final_message {
        body.refuse(&[("add_generation_prompt", "true")])?;
    }
    body.refuse(&[("echo", "false"), ("documents", "[]")])?;
    let mut variables: Map<String, Value> = body.take_or_default("chat_template_kwargs")?;
    if let Some(effort) = body.take::<String>("reasoning_effort")? {
        variables.entry("enable_thinking").or_insert((effort != "none").into());
        variables.entry("reasoning_effort").or_insert(effort.into());
    }
    let (tool_choice, required_tool) = tool_choice(body)?;
    Ok(v1::Chat {
        messages: body.list("messages", message)?,
        tools: body.list("tools", tool)?,
        tool_choice: tool_choice.into(),
        required_tool,
        single_tool_call: body.take("parallel_tool_calls")? == Some(false),
        template_variables: Value::Object(variables).to_string(),
        continue_final_message,
    })
}

fn message(message: &mut Fields) -> Result<v1::Message, Error> {
    let roles = [
        ("system", Role::System),
        ("developer", Role::System),
        ("user", Role::User),
        ("assistant", Role::Assistant),
        ("tool", Role::Tool),
    ];
    message.refuse(&[("function_call", "null")])?;
    Ok(v1::Message {
        role: message.choose("role", &roles)?.into(),
        content: message.content()?,
        reasoning: message.take("reasoning_content")?.or(message.take("reasoning")?).unwrap_or_default(),
        tool_calls: message.list("tool_calls", earlier_call)?,
        tool_call_id: message.take_or_default("tool_call_id")?,
    })
}

fn earlier_call(call: &mut Fields) -> Result<v1::ToolCall, Error> {
    let mut function = call.object("function")?;
    let arguments = match function.take_or_default("arguments")? {
        Value::String(json) => json,
        object => object.to_string(),
    };
    Ok(v1::ToolCall { id: call.take_or_default("id")?, name: function.require("name")?, arguments })
}

fn tool(tool: &mut Fields) -> Result<v1::Tool, Error> {
    tool.refuse(&[("type", "\"function\"")])?;
    tool_definition(&mut tool.object("function")?, "parameters")
}

/// Anthropic's is the same, but for the name of its schema.
pub fn tool_definition(tool: &mut Fields, schema_name: &str) -> Result<v1::Tool, Error> {
    Ok(v1::Tool {
        name: tool.require("name")?,
        description: tool.take("description")?,
        parameters: tool.json(schema_name)?,
        strict: tool.take_or_default("strict")?,
    })
}

fn tool_choice(body: &mut Fields) -> Result<(ToolChoice, String), Error> {
    let modes = [("auto", ToolChoice::Auto), ("none", ToolChoice::None), ("required", ToolChoice::Required)];
    Ok(match body.peek("tool_choice") {
        Value::Null => Default::default(),
        Value::Object(_) => {
            (ToolChoice::Required, body.object("tool_choice")?.object("function")?.require("name")?)
        }
        _ => (body.choose("tool_choice", &modes)?, String::new()),
    })
}
