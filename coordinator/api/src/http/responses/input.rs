//! The `input` of a Responses request: a flat list of items, which become a conversation's messages.

use serde_json::Value;

use super::item;
use crate::error::Error;
use crate::http::content::{self, plain_text, readable_json};
use crate::http::fields::Fields;
use crate::http::{history, options, tools};
use crate::limits;
use crate::service::Service;
use crate::v1::item::Content;
use crate::v1::part::Kind;
use crate::v1::{self, Chat, Message, Part, Role, ToolCall};

pub fn chat(body: &mut Fields, service: &Service) -> Result<Chat, Error> {
    body.refuse(&[("background", "false"), ("conversation", "null"), ("prompt", "null")])?;
    let mut chat = Chat {
        instructions: body.take_or_default("instructions")?,
        previous_response_id: body.take_or_default("previous_response_id")?,
        ..options::reasoning(body)?
    };
    if body.peek("input").is_array() {
        let mut references = References { service, bytes: 0 };
        body.list("input", |item| read_item(item, &mut chat, &mut references))?;
    } else if !body.peek("input").is_null() || chat.previous_response_id.is_empty() {
        chat.messages.push(Message::new(Role::User, body.require::<String>("input")?));
    }
    tools::read_openai(body, &mut chat)?;
    Ok(chat)
}

fn read_item(item: &mut Fields, chat: &mut Chat, references: &mut References) -> Result<(), Error> {
    let untyped = if item.has("id") && !item.has("role") { "item_reference" } else { "message" };
    let kind = item.peek("type").as_str().unwrap_or(untyped).to_owned();
    match kind.as_str() {
        "message" => {
            for message in history::turn(item)? {
                let is_plain_answer = message == Message::new(Role::Assistant, message.content.as_str());
                if is_plain_answer {
                    add_to_answer(chat, Content::Text(message.content));
                } else {
                    chat.messages.push(message);
                }
            }
        }
        "input_image" => {
            let mut message = Message::new(Role::User, "");
            content::append(&mut message, item.rest());
            chat.messages.push(message);
        }
        "reasoning" => add_to_answer(chat, Content::Reasoning(reasoning(item))),
        "item_reference" => add_to_answer(chat, references.resolve(item.peek("id"))?),
        "function_call" => {
            add_to_answer(chat, Content::Call(history::call(item.any("call_id"), item.rest(), "arguments")));
        }
        "custom_tool_call" => {
            let call = history::call(item.any("call_id"), item.rest(), "input");
            add_to_answer(chat, Content::Call(ToolCall { freeform: true, ..call }));
        }
        "tool_search_call" => {
            let call = history::call(item.any("call_id"), item.rest(), "arguments");
            add_to_answer(chat, Content::Call(ToolCall { name: tools::TOOL_SEARCH.into(), ..call }));
        }
        "tool_search_output" => {
            let mut result = history::tool_result(item.any("call_id"), Value::Null);
            for tool in tools::openai_list(item)? {
                let name = v1::qualified_name(&tool.namespace, &tool.name);
                result.parts.push(Part { kind: Some(Kind::ToolReference(name)) });
                chat.tools.push(v1::Tool { deferred: true, ..tool });
            }
            chat.messages.push(result);
        }
        "additional_tools" => chat.tools.extend(tools::openai_list(item)?),
        "configuration_update" => {
            if let Some(effort) = item.peek("reasoning")["effort"].as_str() {
                chat.reasoning_effort = effort.into();
            }
        }
        _ if kind.ends_with("_call_output") => {
            chat.messages.push(history::tool_result(item.any("call_id"), item.any("output")));
        }
        // The call of a built-in tool that the client ran, such as `local_shell_call`. Its output follows.
        _ if kind.ends_with("_call") && item.has("call_id") => {
            let field =
                ["action", "operation"].into_iter().find(|name| item.has(name)).unwrap_or("arguments");
            let call = history::call(item.any("call_id"), item.rest(), field);
            add_to_answer(
                chat,
                Content::Call(ToolCall { name: kind.trim_end_matches("_call").into(), ..call }),
            );
        }
        _ if kind.ends_with("_call") => add_to_answer(chat, Content::Text(readable_json(item.rest()))),
        _ => chat.messages.push(Message::new(Role::User, readable_json(item.rest()))),
    }
    Ok(())
}

/// The assistant's items in a row are one message, as the model wrote them in one turn.
fn add_to_answer(chat: &mut Chat, content: Content) {
    if let Some(answer) = chat.messages.last_mut().filter(|last| last.role() == Role::Assistant) {
        return answer.push_item(content);
    }
    let mut answer = Message::new(Role::Assistant, "");
    answer.push_item(content);
    chat.messages.push(answer);
}

/// The reasoning itself if the item has it, and else its summary.
fn reasoning(item: &mut Fields) -> String {
    let decoded = item.peek("encrypted_content").as_str().and_then(item::decode_reasoning);
    let texts =
        [plain_text(item.any("content")), decoded.unwrap_or_default(), plain_text(item.any("summary"))];
    texts.into_iter().find(|text| !text.is_empty()).unwrap_or_default()
}

/// Looks up a request's `item_reference`s, which together may stand for no more than a body could hold.
struct References<'a> {
    service: &'a Service,
    bytes: usize,
}

impl References<'_> {
    fn resolve(&mut self, id: &Value) -> Result<Content, Error> {
        let place = id.as_str().and_then(item::locate);
        let stored = place.and_then(|(response, index)| self.service.stored_item(&response, index));
        let content =
            stored.unwrap_or_else(|| Content::Text("[An earlier part of this answer is lost.]".into()));
        self.bytes += content.as_str().len();
        limits::check("bytes in referenced items", self.bytes, limits::BODY_BYTES)?;
        Ok(content)
    }
}
