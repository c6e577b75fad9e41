//! A conversation, and how the model's template turns it into a prompt.

use std::sync::Arc;
use std::time::SystemTime;

use minijinja::Value;
use serde_json::{Map, Value as Json, json};

use crate::template::{self, Template};
use crate::tokenizer::{ESCAPE, unescape};
use crate::{CallForm, Error, Specials, Thinking, Tokenizer, Tool, ToolCall, Vocabulary};

pub(crate) const THINK_OPEN: &str = "<think>";
pub(crate) const THINK_CLOSE: &str = "</think>";

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Json>,
    /// The answer goes on from the end of the last message, and starts no new one.
    pub continue_final_message: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: String,
    /// Each call with its id.
    pub calls: Vec<(String, ToolCall)>,
    /// The call that a tool's message answers.
    pub call_id: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

/// A rendered conversation, in which the client's text is escaped.
pub struct Prompt {
    escaped: String,
    pub thinking: Thinking,
}

impl Prompt {
    pub fn text(&self) -> String {
        unescape(&self.escaped).into()
    }

    pub fn encode(&self, tokenizer: &Tokenizer, limit_tokens: usize) -> Result<Vec<u32>, Error> {
        tokenizer.encode(&self.escaped, Specials::UnlessEscaped, limit_tokens)
    }
}

/// A model's template, and what its source reveals about the model's answers.
pub struct ChatFormat {
    template: Template,
    tokenizer: Arc<Tokenizer>,
    named_tokens: Vec<(&'static str, Value)>,
    thinks: bool,
    call_form: Option<CallForm>,
    renders_calls: bool,
}

impl ChatFormat {
    pub(crate) fn new(vocabulary: &Vocabulary, tokenizer: Arc<Tokenizer>) -> Result<Self, Error> {
        let source = vocabulary.chat_template.ok_or(Error::NoTemplate)?;
        let named_tokens = [("bos_token", vocabulary.bos), ("eos_token", vocabulary.eos)]
            .into_iter()
            .filter_map(|(name, id)| Some((name, vocabulary.text_of(id)?.into())));
        Ok(Self {
            template: Template::new(source)?,
            tokenizer,
            named_tokens: named_tokens.collect(),
            thinks: source.contains(THINK_OPEN),
            call_form: CallForm::of_template(source),
            renders_calls: source.contains("tool_calls"),
        })
    }

    pub fn call_form(&self) -> Result<CallForm, Error> {
        self.call_form.ok_or(Error::NoTools)
    }

    /// `now` is for templates that state the date.
    pub fn render(&self, chat: &Chat, now: SystemTime) -> Result<Prompt, Error> {
        // Some templates take one system message only, and only at the start.
        let escaped = self.render_messages(chat, &chat.messages, now).or_else(|error| {
            let gathered = gather_system_messages(&chat.messages).ok_or(error)?;
            self.render_messages(chat, &gathered, now)
        })?;
        let thinking = match escaped.trim_end() {
            _ if !self.thinks => Thinking::Off,
            end if end.ends_with(THINK_OPEN) => Thinking::Open,
            end if end.ends_with(THINK_CLOSE) || chat.continue_final_message => Thinking::Off,
            _ => Thinking::Optional,
        };
        Ok(Prompt { escaped, thinking })
    }

    fn render_messages(&self, chat: &Chat, messages: &[Message], now: SystemTime) -> Result<String, Error> {
        let escaped = |json: Json| template::value(&self.escape(json));
        let mut messages: Vec<Json> = messages.iter().map(|message| self.escaped_json(message)).collect();
        // Marks the end of the last message. Escaping never writes this, and no template trims it.
        let cut = format!("{ESCAPE}\u{FDD1}");
        if chat.continue_final_message
            && let Some(Json::String(content)) = messages.last_mut().map(|last| &mut last["content"])
        {
            content.push_str(&cut);
        }
        let tools = (!chat.tools.is_empty()).then(|| chat.tools.iter().map(Tool::json).collect::<Json>());
        let defaults = self.named_tokens.iter().cloned().chain([("documents", Value::from(()))]);
        let extras = chat.variables.iter().map(|(name, value)| (name.as_str(), escaped(value.clone())));
        let variables = defaults.chain(extras).chain([
            ("messages", template::value(&messages.into())),
            ("tools", escaped(tools.into())),
            ("add_generation_prompt", Value::from(!chat.continue_final_message)),
        ]);
        let mut text = self.template.render(variables, now)?;
        if chat.continue_final_message {
            let lost = || Error::Template("it leaves out the message that is to be continued".into());
            text.truncate(text.rfind(&cut).ok_or_else(lost)?);
        }
        Ok(text)
    }

    fn escaped_json(&self, message: &Message) -> Json {
        let role = match message.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut json = json!({"role": role, "content": message.content});
        for (key, text) in [("reasoning_content", &message.reasoning), ("tool_call_id", &message.call_id)] {
            if !text.is_empty() {
                json[key] = text.as_str().into();
            }
        }
        if !message.calls.is_empty() {
            let call = |(id, call): &(String, ToolCall)| json!({"id": id, "type": "function", "function": call.json()});
            json["tool_calls"] = message.calls.iter().map(call).collect();
        }
        json = self.escape(json);
        // Granite's template shows content alone, so the calls go there, as the model wrote them.
        if !message.calls.is_empty() && !self.renders_calls && self.call_form == Some(CallForm::List) {
            let list = template::dumps(&message.calls.iter().map(|(_, call)| call.json()).collect());
            let [content, list] = [&message.content, &list].map(|text| self.tokenizer.escape(text));
            json["content"] = [&content, CallForm::List.opening(), &list].concat().into();
        }
        json
    }

    fn escape(&self, json: Json) -> Json {
        match json {
            Json::String(text) => self.tokenizer.escape(&text).into(),
            Json::Array(items) => items.into_iter().map(|item| self.escape(item)).collect(),
            Json::Object(map) => {
                map.into_iter().map(|(key, item)| (self.tokenizer.escape(&key), self.escape(item))).collect()
            }
            Json::Null | Json::Bool(_) | Json::Number(_) => json,
        }
    }
}

/// Joins all system messages into one at the start, if any stands later.
fn gather_system_messages(messages: &[Message]) -> Option<Vec<Message>> {
    let is_system = |message: &&Message| message.role == Role::System;
    messages.iter().skip(1).find(is_system)?;
    let (system, others): (Vec<_>, Vec<_>) = messages.iter().partition(is_system);
    let content = system.iter().map(|message| message.content.as_str()).collect::<Vec<_>>().join("\n\n");
    let first = Message { role: Role::System, content, ..Message::default() };
    Some(std::iter::once(first).chain(others.into_iter().cloned()).collect())
}
