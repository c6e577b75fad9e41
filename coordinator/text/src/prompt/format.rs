//! Renders a request's conversation, and tells what its answer will look like.

use std::sync::Arc;
use std::time::SystemTime;

use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::dialect::Dialect;
use super::fit::{Abilities, fit, transcript};
use super::history::{self, Turn, escape_json, plain_tool_json, tool_json, whole_tool_json};
use super::renderer::{Marked, Renderer};
use super::{effort, picture};
use crate::conversation::{Chat, Effort, Tool, ToolChoice};
use crate::error::Error;
use crate::protocol::{CallRule, Thinking, Tools};
use crate::structure::Structure;
use crate::template;
use crate::tokenizer::{Specials, Tokenizer, unescape};

const THINKING: &str = "enable_thinking";

/// A model's chat template and protocol.
pub struct ChatFormat {
    dialect: Dialect,
    tokenizer: Arc<Tokenizer>,
}

/// A rendered conversation, in which the client's text is escaped.
pub struct Prompt {
    escaped: String,
    /// For each turn of a user, how many special tokens come before its text, not counting pictures'. That text has
    /// none of its own, so the one before it starts the turn, and the next one ends it.
    user_turns: Vec<usize>,
    pub structure: Structure,
}

pub struct Encoded {
    pub tokens: Vec<u32>,
    /// The offsets in `tokens` at which a user's turn starts or ends, ascending.
    pub turn_boundaries: Vec<usize>,
}

impl Prompt {
    pub fn text(&self) -> String {
        unescape(&self.escaped).into()
    }

    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        limit_tokens: usize,
        cancel: &CancellationToken,
    ) -> Result<Encoded, Error> {
        let tokens = tokenizer.encode(&self.escaped, Specials::UnlessEscaped, limit_tokens, cancel)?;
        let markers = picture::MARKERS.map(|text| tokenizer.whole_token(text));
        let frames_turns = |token| tokenizer.is_special(token) && !markers.contains(&Some(token));
        let specials: Vec<usize> = (0..tokens.len()).filter(|&at| frames_turns(tokens[at])).collect();
        let around = self.user_turns.iter().flat_map(|&count| count.saturating_sub(1)..=count);
        let mut turn_boundaries: Vec<usize> =
            around.filter_map(|index| specials.get(index).copied()).collect();
        turn_boundaries.sort_unstable();
        turn_boundaries.dedup();
        Ok(Encoded { tokens, turn_boundaries })
    }
}

impl ChatFormat {
    pub(crate) fn new(dialect: Dialect, tokenizer: Arc<Tokenizer>) -> Self {
        Self { dialect, tokenizer }
    }

    pub fn source(&self) -> &str {
        &self.dialect.source
    }

    pub fn supports_tools(&self) -> bool {
        self.dialect.protocol.call_marker().is_some()
    }

    /// Why the template, although it compiles, cannot render a single question without further variables.
    pub fn fault(&self) -> Option<&Error> {
        self.dialect.fault.as_ref()
    }

    /// `now` is for templates that state the date.
    pub fn render(&self, chat: &Chat, now: SystemTime, cancel: &CancellationToken) -> Result<Prompt, Error> {
        let protocol = self.dialect.protocol;
        let tools = self.offered_tools(chat)?.map(Arc::new);
        let turns = history::turns(chat, &self.tokenizer, protocol.reasoning_markers());
        let render = |tool_json: &dyn Fn(&Tool) -> Value| {
            self.render_turns(&self.renderer(chat, tool_json, now, cancel), &turns)
        };
        let usual = if self.dialect.needs_whole_tools { whole_tool_json } else { tool_json };
        let (escaped, user_turns) = match render(&usual) {
            Err(Error::Template(_)) if tools.is_some() => render(&|tool| {
                Some(usual(tool))
                    .filter(|json| self.dialect.describes(json, cancel))
                    .unwrap_or_else(|| plain_tool_json(tool))
            }),
            outcome => outcome,
        }?;
        let thinking = self.thinking(&escaped, chat);
        let banned_marker = protocol.call_marker().filter(|_| chat.tool_choice == ToolChoice::None);
        let structure = Structure {
            schema: None,
            protocol,
            thinking,
            thinking_budget: chat.thinking_budget.filter(|_| thinking != Thinking::Off),
            tools,
            banned_tokens: banned_marker
                .and_then(|marker| self.tokenizer.whole_token(marker))
                .into_iter()
                .collect(),
        };
        Ok(Prompt { escaped, user_turns, structure })
    }

    /// None if the answer has no calls.
    fn offered_tools(&self, chat: &Chat) -> Result<Option<Tools>, Error> {
        let mut offered = chat.tools.clone();
        let rule = match &chat.tool_choice {
            ToolChoice::Named(name) => {
                offered.retain(|tool| tool.name == *name);
                if offered.is_empty() {
                    return Err(Error::Invalid(format!(
                        "the tool {name:?} is chosen, but is not among the tools"
                    )));
                }
                CallRule::Required
            }
            ToolChoice::Required if offered.is_empty() => {
                return Err(Error::Invalid("a tool call is required, but there are no tools".into()));
            }
            ToolChoice::Required => CallRule::Required,
            ToolChoice::Auto if offered.iter().any(|tool| tool.strict) => CallRule::Strict,
            ToolChoice::Auto if !offered.is_empty() => CallRule::Free,
            ToolChoice::Auto | ToolChoice::None => return Ok(None),
        };
        let single_call = chat.single_call || matches!(chat.tool_choice, ToolChoice::Named(_));
        if self.supports_tools() {
            Ok(Some(Tools { offered, rule, single_call }))
        } else {
            Err(Error::NoTools)
        }
    }

    fn renderer<'a>(
        &'a self,
        chat: &'a Chat,
        tool_json: &dyn Fn(&Tool) -> Value,
        now: SystemTime,
        cancel: &'a CancellationToken,
    ) -> Renderer<'a> {
        let Dialect { protocol, efforts, .. } = &self.dialect;
        let escaped = |json| template::value(&escape_json(&self.tokenizer, json));
        let mut renderer = self.dialect.renderer(now, cancel);
        renderer.continues = chat.continue_final_message;
        let variables = &mut renderer.variables;
        // A template explains how to call only beside a list of tools, so deferred ones are listed if all are.
        let lists_deferred = chat.tools.iter().all(|tool| tool.deferred);
        let listed = chat.tools.iter().filter(|tool| lists_deferred || !tool.deferred);
        let has_tools = !chat.tools.is_empty() && chat.tool_choice != ToolChoice::None;
        if has_tools {
            variables
                .extend(protocol.append_only_variables().iter().map(|&(name, flag)| (name, flag.into())));
        }
        let thinking = chat.thinking.or(chat.effort.map(|level| level != Effort::None));
        variables.extend(thinking.map(|is_on| (THINKING, is_on.into())));
        let effort =
            |wanted: Option<Effort>| Some((effort::VARIABLE, efforts.nearest(wanted?)?.name().into()));
        // A template that cannot turn thinking off gets its lowest effort instead.
        let is_off = chat.variables.get(THINKING).map_or(thinking, Value::as_bool) == Some(false);
        let lowest = (is_off && !self.dialect.source.contains(THINKING)).then_some(Effort::None);
        variables.extend(effort(chat.effort.or(lowest)));
        variables.extend(chat.variables.iter().map(|(name, value)| (name.as_str(), escaped(value.clone()))));
        let given_effort =
            chat.variables.get(effort::VARIABLE).and_then(|level| level.as_str()?.parse().ok());
        variables.extend(effort(given_effort.filter(|_| efforts.is_picky)));
        renderer.with("tools", escaped(if has_tools { listed.map(tool_json).collect() } else { ().into() }))
    }

    /// Tries ever plainer forms of the turns, until the template shows them all. If it never does, the first
    /// form decides. Returns the text, and `Prompt::user_turns`.
    fn render_turns(&self, renderer: &Renderer, turns: &[Turn]) -> Result<(String, Vec<usize>), Error> {
        let Dialect { protocol, abilities, .. } = self.dialect;
        let forms: [&dyn Fn() -> Vec<Turn>; 4] = [
            &|| fit(turns, abilities, protocol),
            &|| fit(turns, Abilities { calls: false, stray_results: false, ..abilities }, protocol),
            &|| fit(turns, Abilities::default(), protocol),
            &|| transcript(turns, renderer.continues, protocol),
        ];
        for form in forms {
            let fitted = form();
            let attempt = renderer.render_marked(&fitted).and_then(|marked| {
                let user_turns = marked.is_complete().then(|| self.user_turns(marked));
                user_turns.map(|user_turns| Ok((renderer.render(&fitted)?, user_turns))).transpose()
            });
            match attempt {
                Ok(Some(rendered)) => return Ok(rendered),
                Ok(None) | Err(Error::Template(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok((renderer.render(&forms[0]())?, Vec::new()))
    }

    fn user_turns(&self, marked: Marked) -> Vec<usize> {
        let specials: Vec<usize> = self
            .tokenizer
            .find_specials(&marked.text)
            .filter(|found| !picture::MARKERS.contains(&&marked.text[found.clone()]))
            .map(|found| found.start)
            .collect();
        marked.user_places.iter().map(|&place| specials.partition_point(|&start| start < place)).collect()
    }

    fn thinking(&self, prompt: &str, chat: &Chat) -> Thinking {
        let markers = self.dialect.protocol.reasoning_markers();
        match prompt.trim_end() {
            _ if !self.dialect.source.contains(markers.open) => Thinking::Off,
            end if end.ends_with(markers.open) => Thinking::Open,
            end if end.ends_with(markers.close) || chat.continue_final_message => Thinking::Off,
            _ => Thinking::Optional,
        }
    }
}
