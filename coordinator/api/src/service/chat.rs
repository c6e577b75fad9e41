//! Checks a conversation, and puts it in the terms of the chat template.

use terrace_text::{CancellationToken, Chat, Message, Part, Role};

use super::pictures::{self, Album, Vision};
use super::store::Conversation;
use super::{json, tools};
use crate::error::Error;
use crate::v1::part::Kind;
use crate::{limits, v1};

/// `earlier` is what the chat's `previous_response_id` stands for.
pub fn conversation<'a>(
    chat: v1::Chat,
    earlier: &Conversation,
    vision: Option<&'a Vision>,
    cancel: &'a CancellationToken,
) -> Result<(Chat, Album<'a>), Error> {
    if vision.is_some() {
        // The larger bodies that such a service takes are for pictures alone.
        let text_bytes = pictures::text_bytes(&chat.messages) + chat.instructions.len();
        limits::check("bytes of text", text_bytes, limits::BODY_BYTES)?;
    }
    let tool_choice = tools::choice(&chat);
    let instructions = Some(chat.instructions).filter(|text| !text.is_empty());
    let instructions = instructions.map(|text| v1::Message::new(v1::Role::System, text));
    let messages: Vec<_> = instructions.into_iter().chain(earlier.messages()).chain(chat.messages).collect();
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
    let (mut album, count) = (Album::new(vision, &messages, cancel)?, messages.len());
    let read = |(index, own)| message(own, index, index + 1 == count, &mut album);
    let chat = Chat {
        messages: messages.into_iter().enumerate().map(read).collect::<Result<_, _>>()?,
        tools: chat.tools.into_iter().map(tools::definition).collect::<Result<_, _>>()?,
        tool_choice,
        single_call: chat.single_tool_call,
        thinking: chat.thinking,
        effort,
        thinking_budget: chat.thinking_budget.map(|tokens| tokens as usize),
        variables,
        continue_final_message: chat.continue_final_message,
    };
    Ok((chat, album))
}

fn message(message: v1::Message, index: usize, is_last: bool, album: &mut Album) -> Result<Message, Error> {
    let role = match message.role() {
        v1::Role::System => Role::System,
        v1::Role::User => Role::User,
        v1::Role::Assistant => Role::Assistant,
        v1::Role::Tool => Role::Tool,
        v1::Role::Unspecified => return Err(Error::Invalid(format!("message {index} has no role"))),
    };
    let text = (!message.content.is_empty() || message.parts.is_empty()).then_some(message.content);
    let parts = message.parts.into_iter().filter_map(|part| part.kind).map(|kind| match kind {
        Kind::Text(text) => Ok(Part::Text(text)),
        Kind::Document(v1::Document { title, text }) => Ok(Part::Document { title, text }),
        Kind::ToolReference(name) => Ok(Part::ToolReference(name)),
        Kind::Unreadable(what) => Ok(Part::Unreadable(what)),
        Kind::Image(_) | Kind::ImageUrl(_) => album.add(kind, is_last),
    });
    Ok(Message {
        role,
        content: text.map(Part::Text).map(Ok).into_iter().chain(parts).collect::<Result<_, _>>()?,
        reasoning: message.reasoning,
        calls: message.tool_calls.into_iter().map(tools::earlier_call).collect(),
        call_id: message.tool_call_id,
    })
}
