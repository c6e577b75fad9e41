//! A client's messages become turns: plain, escaped text, with calls whose arguments are objects.

use std::collections::{HashMap, HashSet, VecDeque};

use serde_json::{Map, Value, json};

use super::picture;
use crate::conversation::{Chat, Message, Part, Role, Tool, ToolCall};
use crate::literal::Literal;
use crate::protocol::{Markers, PastCall};
use crate::schema::{entries, items};
use crate::template::dumps;
use crate::tokenizer::{ESCAPE, Tokenizer};

/// The most keys and values that are parsed from all the arguments in a history. Each takes a hundred bytes.
const MAX_ARGUMENT_TOKENS: usize = 1 << 18;

#[derive(Clone, Default)]
pub struct Turn {
    pub role: Role,
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<PastCall>,
    pub call_id: String,
    /// A user wrote it, or a part of it. Other messages may be shown in the user's role too.
    pub is_from_user: bool,
}

impl Turn {
    pub fn new(role: Role, text: &str) -> Self {
        Self { role, text: text.into(), ..Self::default() }
    }
}

struct History<'a> {
    tools: &'a [Tool],
    tokenizer: &'a Tokenizer,
    /// The deferred tools that have been described already.
    described: HashSet<&'a str>,
    argument_tokens: usize,
}

pub fn turns(chat: &Chat, tokenizer: &Tokenizer, reasoning: Markers) -> Vec<Turn> {
    let mut history =
        History { tools: &chat.tools, tokenizer, described: HashSet::new(), argument_tokens: 0 };
    let mut turns: Vec<Turn> = chat.messages.iter().map(|message| history.turn(message)).collect();
    let finished = turns.len().saturating_sub(chat.continue_final_message.into());
    for turn in turns[..finished].iter_mut().filter(|turn| turn.role == Role::Assistant) {
        protect_text(&mut turn.text, reasoning);
    }
    sort_results(&mut turns[..finished]);
    turns
}

/// Most templates show no ids, so a model takes the first result for that of its first call. This puts each run of
/// results in the order of the calls before it. Those whose ids match no call come last, in their own order.
fn sort_results(turns: &mut [Turn]) {
    let mut places: HashMap<String, VecDeque<usize>> = HashMap::new();
    for run in turns.chunk_by_mut(|a, b| (a.role == Role::Tool) == (b.role == Role::Tool)) {
        if run[0].role == Role::Tool {
            run.sort_by_cached_key(|result| {
                places.get_mut(&result.call_id).and_then(VecDeque::pop_front).unwrap_or(usize::MAX)
            });
        } else {
            places = HashMap::new();
            for (place, call) in run.iter().flat_map(|turn| &turn.calls).enumerate() {
                places.entry(call.id.clone()).or_default().push_back(place);
            }
        }
    }
}

/// Templates take all before the last closing marker in an assistant's text for reasoning, and drop it. This
/// hides the markers from them, but for one that closes reasoning at the start.
fn protect_text(text: &mut String, Markers { open, close, .. }: Markers) {
    let Some(first) = text.find(close) else { return };
    let kept_bytes = if text.trim_start().starts_with(open) { first + close.len() } else { 0 };
    let (head, last_character) = close.split_at(close.floor_char_boundary(close.len() - 1));
    let protected = text[kept_bytes..].replace(close, &format!("{head}{ESCAPE}{last_character}"));
    text.replace_range(kept_bytes.., &protected);
}

impl History<'_> {
    fn turn(&mut self, message: &Message) -> Turn {
        // Parts have lines of their own, but pictures run on with the text, as templates print them.
        let mut text = String::new();
        for run in message.content.chunk_by(|a, b| (*a == Part::Picture) == (*b == Part::Picture)) {
            let parts =
                Vec::from_iter(run.iter().map(|part| self.part(part)).filter(|text| !text.is_empty()));
            text += &parts.join(if run[0] == Part::Picture { "" } else { "\n" });
        }
        Turn {
            role: message.role,
            text,
            reasoning: self.tokenizer.escape(&message.reasoning),
            calls: message.calls.iter().map(|call| self.call(call)).collect(),
            call_id: self.tokenizer.escape(&message.call_id),
            is_from_user: message.role == Role::User,
        }
    }

    fn part(&mut self, part: &Part) -> String {
        let text = match part {
            Part::Text(text) => return self.tokenizer.escape(text),
            Part::Document { title, text } if title.is_empty() => return self.tokenizer.escape(text),
            Part::Document { title, text } => format!("{title}\n{text}"),
            Part::ToolReference(name) => {
                let tool = self.tools.iter().find(|tool| tool.deferred && tool.name == *name);
                match tool.filter(|tool| self.described.insert(&tool.name)) {
                    Some(tool) => format!("[The tool {name} is available: {}]", dumps(&tool_json(tool))),
                    None => format!("[The tool {name} is available.]"),
                }
            }
            Part::Picture => return picture::MARKERS.concat(),
            Part::Unreadable(kind) => format!("[{kind} omitted: this model cannot read it]"),
        };
        self.tokenizer.escape(&text)
    }

    /// Arguments that are no object are shown as the text of an argument called `arguments`.
    fn call(&mut self, call: &ToolCall) -> PastCall {
        let arguments = match self.parse(&call.arguments) {
            Some(Value::String(encoded_twice)) => self.parse(&encoded_twice),
            value => value,
        };
        let arguments = match arguments {
            Some(object @ Value::Object(_)) => object,
            Some(Value::Null) => json!({}),
            _ if call.arguments.trim().is_empty() => json!({}),
            _ => json!({"arguments": call.arguments}),
        };
        PastCall {
            id: self.tokenizer.escape(&call.id),
            name: self.tokenizer.escape(&call.name),
            arguments: escape_json(self.tokenizer, arguments),
        }
    }

    fn parse(&mut self, text: &str) -> Option<Value> {
        let literal = Literal::parse(text)?;
        self.argument_tokens += literal.tokens();
        (self.argument_tokens <= MAX_ARGUMENT_TOKENS).then(|| serde_json::from_str(literal.json()).ok())?
    }
}

/// A tool as templates expect it.
pub fn tool_json(tool: &Tool) -> Value {
    let mut function = json!({"name": tool.name});
    if let Some(description) = &tool.description {
        function["description"] = description.as_str().into();
    }
    if let Some(parameters) = &tool.parameters {
        function["parameters"] = parameters.clone();
    }
    json!({"type": "function", "function": function})
}

/// With an empty description and no properties in place of absent ones.
pub fn whole_tool_json(tool: &Tool) -> Value {
    let mut parameters = tool.parameters.as_ref().and_then(Value::as_object).cloned().unwrap_or_default();
    parameters.entry("type").or_insert("object".into());
    parameters.entry("properties").or_insert(json!({}));
    let description = Some(tool.description.clone().unwrap_or_default());
    tool_json(&Tool {
        name: tool.name.clone(),
        description,
        parameters: Some(parameters.into()),
        ..Tool::default()
    })
}

/// With only the names of its arguments in the schema, and the whole schema in the description.
pub fn plain_tool_json(tool: &Tool) -> Value {
    let schema = tool.parameters.as_ref().unwrap_or(&Value::Null);
    let properties: Map<_, _> =
        entries(&schema["properties"]).map(|(key, _)| (key.clone(), json!({}))).collect();
    let required: Vec<_> = items(&schema["required"]).iter().filter(|key| key.is_string()).collect();
    let about = tool.description.as_deref().unwrap_or_default();
    tool_json(&Tool {
        name: tool.name.clone(),
        description: Some(format!("{about} Its arguments follow this JSON schema: {}", dumps(schema))),
        parameters: Some(json!({"type": "object", "properties": properties, "required": required})),
        ..Tool::default()
    })
}

pub fn escape_json(tokenizer: &Tokenizer, json: Value) -> Value {
    match json {
        Value::String(text) => tokenizer.escape(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| escape_json(tokenizer, item)).collect(),
        Value::Object(map) => map
            .into_iter()
            .map(|(key, item)| (tokenizer.escape(&key), escape_json(tokenizer, item)))
            .collect(),
        Value::Null | Value::Bool(_) | Value::Number(_) => json,
    }
}
