//! A conversation as a client sends it, apart from any API's spelling and any model's template.

use std::str::FromStr;

use serde_json::{Map, Value};

use crate::error::Error;

#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// In the client's order. Rendering fits any order of roles to the template.
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// The answer ends with its first call.
    pub single_call: bool,
    /// Whether the model reasons before it answers. Unset, it follows `effort`, and then the template.
    pub thinking: Option<bool>,
    pub effort: Option<Effort>,
    /// The most tokens of reasoning.
    pub thinking_budget: Option<usize>,
    /// Further variables for the template. They win over `thinking` and `effort`.
    pub variables: Map<String, Value>,
    /// The answer goes on from the end of the last message, and starts no new one.
    pub continue_final_message: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    pub content: Vec<Part>,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    /// The call that a tool's message answers.
    pub call_id: String,
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, content: vec![Part::Text(text.into())], ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

/// A part of a message's content.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    /// A plain-text document or a search result.
    Document {
        title: String,
        text: String,
    },
    /// The name of a tool that a search for tools has found.
    ToolReference(String),
    /// The place of a picture, for a model that has [`Text::picture_token`](crate::Text::picture_token).
    Picture,
    /// Content that the model sees as a placeholder. The string says what it was, such as "image".
    Unreadable(String),
}

/// A call in the history.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// As the client sent them: a JSON object, unless they are broken.
    pub arguments: String,
}

#[derive(Clone, Debug, Default)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema for the arguments.
    pub parameters: Option<Value>,
    /// Calls of this tool are held to its schema even where the model is free not to call.
    pub strict: bool,
    /// The tool can be called, but is described only where a [`Part::ToolReference`] names it. So a client
    /// that adds it in the middle of a conversation does not change the start of the prompt.
    pub deferred: bool,
}

impl Tool {
    /// A name has to survive inside a tag, inside a JSON string, and as a bare word.
    pub fn is_name_character(character: char) -> bool {
        character.is_alphanumeric() || "_-.:/".contains(character)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// Text or calls.
    #[default]
    Auto,
    /// Calls, held to the tools' schemas.
    Required,
    /// One call of this tool, held to its schema.
    Named(String),
    /// Text. The model is not shown the tools.
    None,
}

/// How hard the model should reason, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

impl Effort {
    pub const ALL: [Self; 7] =
        [Self::None, Self::Minimal, Self::Low, Self::Medium, Self::High, Self::XHigh, Self::Max];

    /// The level's name in the APIs and in templates.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Minimal => "minimal",
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
            Self::XHigh => "xhigh",
            Self::Max => "max",
        }
    }
}

impl FromStr for Effort {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|level| level.name() == name).ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::Invalid(format!("the reasoning effort {name:.40} is unknown: the levels are {known}"))
        })
    }
}
