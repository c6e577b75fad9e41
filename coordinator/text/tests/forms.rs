//! Each family's form of calls, written as its models write it.

use serde_json::{Value, json};

use crate::answers::{JSON, XML};
use crate::models::{GEMMA_4, GLM_4_5, GLM_4_7, GPT_OSS, MINIMAX_M2};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Xml,
    Json,
    Glm,
    /// With each key and each value on a line of its own.
    GlmLines,
    MiniMax,
    Gemma,
    Harmony,
}

/// An answer's pieces, and for each whether it is structure, which can be damaged.
#[derive(Default)]
struct Pieces(Vec<(String, bool)>);

impl Form {
    pub const ALL: [Self; 7] =
        [Self::Xml, Self::Json, Self::Glm, Self::GlmLines, Self::MiniMax, Self::Gemma, Self::Harmony];

    pub fn template(self) -> &'static str {
        [XML, JSON, GLM_4_7, GLM_4_5, MINIMAX_M2, GEMMA_4, GPT_OSS][self as usize]
    }

    /// Whether a string has no quotes.
    pub fn has_bare_values(self) -> bool {
        matches!(self, Self::Xml | Self::Glm | Self::GlmLines | Self::MiniMax)
    }

    /// What an answer starts with if thinking is off. MiniMax's template opens the reasoning all the same.
    pub fn opening(self) -> &'static str {
        if self == Self::MiniMax { "</think>\n\n" } else { "" }
    }

    /// The token with which the model asks for its calls' results, in the forms whose calls can do without it.
    pub fn after_calls(self) -> &'static str {
        match self {
            Self::Glm | Self::GlmLines => "<|observation|>",
            Self::Gemma => "<|tool_response>",
            _ => "",
        }
    }

    /// An answer that calls the tool `name` with each of these objects.
    pub fn answer(self, name: &str, calls: &[Value]) -> String {
        let text: String = self.pieces(name, calls).into_iter().map(|(piece, _)| piece).collect();
        format!("{}{}", self.opening(), text.trim_end().trim_end_matches("<|call|>"))
    }

    pub fn pieces(self, name: &str, calls: &[Value]) -> Vec<(String, bool)> {
        let mut out = Pieces::default();
        for (index, arguments) in calls.iter().enumerate() {
            self.write_call(&mut out, name, arguments, index == 0, index + 1 == calls.len());
        }
        out.0
    }

    fn write_call(self, out: &mut Pieces, name: &str, arguments: &Value, is_first: bool, is_last: bool) {
        let bare = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let bare = arguments.as_object().unwrap().iter().map(|(key, value)| (key, bare(value)));
        match self {
            Self::Xml => {
                out.mark("<tool_call>\n").mark(format!("<function={name}>\n"));
                for (key, value) in bare {
                    out.mark(format!("<parameter={key}>\n")).text(value + "\n").mark("</parameter>\n");
                }
                out.mark("</function>\n").mark("</tool_call>\n");
            }
            Self::Json => {
                let call = json!({"name": name, "arguments": arguments});
                out.mark("<tool_call>\n").json(&format!("{call:#}")).mark("\n</tool_call>\n");
            }
            Self::Glm | Self::GlmLines => {
                let end = if self == Self::GlmLines { "\n" } else { "" };
                out.mark("<tool_call>").text(name).text(end);
                for (key, value) in bare {
                    out.mark("<arg_key>").text(key).mark("</arg_key>").text(end);
                    out.mark("<arg_value>").text(value).mark("</arg_value>").text(end);
                }
                out.mark("</tool_call>").text(end);
            }
            Self::MiniMax => {
                if is_first {
                    out.mark("<minimax:tool_call>\n");
                }
                out.mark(format!("<invoke name=\"{name}\">\n"));
                for (key, value) in bare {
                    out.mark(format!("<parameter name=\"{key}\">"))
                        .text(value)
                        .mark("</parameter>")
                        .text("\n");
                }
                out.mark("</invoke>\n");
                if is_last {
                    out.mark("</minimax:tool_call>");
                }
            }
            Self::Gemma => {
                out.mark("<|tool_call>").mark("call:").text(name).gemma(arguments).mark("<tool_call|>");
            }
            Self::Harmony => {
                if !is_first {
                    out.mark("<|start|>").text("assistant");
                }
                out.mark("<|channel|>").text(format!("commentary to=functions.{name} "));
                out.mark("<|constrain|>").text("json").mark("<|message|>").json(&arguments.to_string());
                out.mark(if is_last { "<|call|>" } else { "<|end|>" });
            }
        }
    }
}

impl Pieces {
    fn mark(&mut self, structure: impl Into<String>) -> &mut Self {
        self.0.push((structure.into(), true));
        self
    }

    fn text(&mut self, text: impl Into<String>) -> &mut Self {
        self.0.push((text.into(), false));
        self
    }

    fn json(&mut self, json: &str) -> &mut Self {
        let (mut is_in_string, mut is_escaped) = (false, false);
        for character in json.chars() {
            let is_quote = character == '"' && !is_escaped;
            is_escaped = character == '\\' && !is_escaped;
            is_in_string ^= is_quote;
            self.0.push((character.into(), is_quote || !is_in_string && "{}[]:,".contains(character)));
        }
        self
    }

    fn gemma(&mut self, value: &Value) -> &mut Self {
        let (brackets, items): (_, Vec<_>) = match value {
            Value::String(text) => return self.mark(r#"<|"|>"#).text(text).mark(r#"<|"|>"#),
            Value::Array(items) => (["[", "]"], items.iter().map(|item| (None, item)).collect()),
            Value::Object(map) => (["{", "}"], map.iter().map(|(key, item)| (Some(key), item)).collect()),
            _ => return self.text(value.to_string()),
        };
        self.mark(brackets[0]);
        for (index, (key, item)) in items.into_iter().enumerate() {
            if index > 0 {
                self.mark(",");
            }
            if let Some(key) = key {
                self.text(key).mark(":");
            }
            self.gemma(item);
        }
        self.mark(brackets[1])
    }
}
