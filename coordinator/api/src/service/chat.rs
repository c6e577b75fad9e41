//! Checks a conversation, and puts it in the terms of the chat template.

use terrace_text::{Chat, Message, Part, Role};

use super::pictures::Album;
use super::{json, tools};
use crate::error::Error;
use crate::v1::part::Kind;
use crate::{limits, v1};

pub fn conversation(chat: v1::Chat, album: &Album) -> Result<Chat, Error> {
    let tool_choice = tools::choice(&chat);
    let instructions = Some(chat.instructions).filter(|text| !text.is_empty());
    let instructions = instructions.map(|text| v1::Message::new(v1::Role::System, text));
    let messages: Vec<_> =
        instructions.into_iter().chain(album.earlier.messages()).chain(chat.messages).collect();
    limits::check("messages", messages.len(), limits::MESSAGES)?;
    limits::check("tools", chat.tools.len(), limits::TOOLS)?;
    let last = messages.last().ok_or_else(|| Error::Invalid("there are no messages".into()))?;
    if chat.continue_final_message && (last.role() != v1::Role::Assistant || !last.tool_calls.is_empty()) {
        return Err(Error::Invalid(
            "only a message of the assistant, without tool calls, can be continued".into(),
        ));
    }
    let mut variables =
        json::object("the template's variables", &chat.template_variables)?.unwrap_or_default();
    let effort = chat.reasoning_effort.parse().ok();
    // A word that is none of the usual levels may be the template's own.
    if effort.is_none() && !chat.reasoning_effort.is_empty() {
        variables.entry("reasoning_effort").or_insert(chat.reasoning_effort.into());
    }
    let mut pictures = album.parts();
    let read = |(index, own)| message(own, index, &mut pictures);
    Ok(Chat {
        messages: messages.into_iter().enumerate().map(read).collect::<Result<_, _>>()?,
        tools: chat.tools.into_iter().map(tools::definition).collect::<Result<_, _>>()?,
        tool_choice,
        single_call: chat.single_tool_call,
        thinking: chat.thinking,
        effort,
        thinking_budget: chat.thinking_budget.map(|tokens| tokens as usize),
        variables,
        continue_final_message: chat.continue_final_message,
    })
}

fn message(
    message: v1::Message,
    index: usize,
    pictures: &mut impl Iterator<Item = Part>,
) -> Result<Message, Error> {
    let role = match message.role() {
        v1::Role::System => Role::System,
        v1::Role::User => Role::User,
        v1::Role::Assistant => Role::Assistant,
        v1::Role::Tool => Role::Tool,
        v1::Role::Unspecified => return Err(Error::Invalid(format!("message {index} has no role"))),
    };
    let text = (!message.content.is_empty() || message.parts.is_empty()).then_some(message.content);
    let parts = message.parts.into_iter().filter_map(|part| part.kind).map(|kind| match kind {
        Kind::Text(text) => Part::Text(text),
        Kind::Document(v1::Document { title, text }) => Part::Document { title, text },
        Kind::ToolReference(name) => Part::ToolReference(name),
        Kind::Unreadable(what) => Part::Unreadable(what),
        Kind::Image(_) | Kind::ImageUrl(_) => {
            pictures.next().unwrap_or_else(|| Part::Unreadable("image".into()))
        }
    });
    Ok(Message {
        role,
        content: text.map(Part::Text).into_iter().chain(parts).collect(),
        reasoning: message.reasoning,
        calls: message.tool_calls.into_iter().map(tools::earlier_call).collect(),
        call_id: message.tool_call_id,
    })
}
