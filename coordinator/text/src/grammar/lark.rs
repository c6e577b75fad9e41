//! The grammar of an answer after its reasoning, in llguidance's dialect of Lark.

use serde_json::{Value, json};

use crate::tools::{CALL_CLOSE, FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN, schema};
use crate::{CallForm, Structure, Thinking, Tokenizer, Tool, Tools};

const ANY_TEXT: &str = "/(?s:.*)/";

pub fn grammar(structure: &Structure, tokenizer: &Tokenizer) -> String {
    let mut rules = Rules::default();
    let mut answers = Vec::new();
    if let Some(tools) = &structure.tools {
        let is_free = structure.schema.is_none() && !structure.requires_call();
        let calls = rules.calls(tools);
        for opening in tools.form.openings() {
            let opening = match tokenizer.whole_token(opening).filter(|&id| tokenizer.is_special(id)) {
                Some(id) if is_free => format!("{ANY_TEXT} <[{id}]>"),
                Some(id) => format!("<[{id}]>"),
                None if is_free => rules.text_through(&literal(opening)),
                None => literal(opening),
            };
            answers.push(format!("{opening} {calls}"));
        }
        answers.extend(is_free.then(|| ANY_TEXT.into()));
    }
    if let Some(schema) = structure.schema.as_ref().filter(|_| !structure.requires_call()) {
        answers.push(rules.json(schema.clone()));
    }
    let gap = if structure.thinking == Thinking::Off { "" } else { r"/\n\n?/?" };
    rules.start(&format!("{gap} ({})", answers.join(" | ")))
}

/// Each method returns an expression, and adds the rules that it needs.
#[derive(Default)]
struct Rules(Vec<String>);

impl Rules {
    fn start(self, expression: &str) -> String {
        format!("start: {expression}\n{}\n", self.0.join("\n"))
    }

    fn add(&mut self, attributes: &str, body: &str) -> String {
        let name = format!("rule_{}", self.0.len());
        self.0.push(format!("{name}{attributes}: {body}"));
        name
    }

    /// Any text, up to and with the first `end`.
    fn text_through(&mut self, end: &str) -> String {
        self.add("[lazy]", &format!("{ANY_TEXT} {end}"))
    }

    /// On one line: where white space is free, a model can go on with it for ever.
    fn json(&mut self, mut schema: Value) -> String {
        if schema.is_object() {
            schema["x-guidance"] =
                json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
        }
        self.add("", &format!("%json {schema}"))
    }

    /// All that follows the first opening.
    fn calls(&mut self, tools: &Tools) -> String {
        let calls: Vec<String> = match tools.form {
            CallForm::Json | CallForm::List => tools.tools.iter().map(|tool| self.json_call(tool)).collect(),
            CallForm::Xml => tools.tools.iter().map(|tool| self.xml_call(tool)).collect(),
        };
        let call = self.add("", &calls.join(" | "));
        let more = |separated_call: String| {
            if tools.single_call { String::new() } else { format!("({separated_call})*") }
        };
        match tools.form {
            CallForm::List => format!(r#""[" {call} {} "]""#, more(format!(r#"", " {call}"#))),
            CallForm::Json | CallForm::Xml => {
                let opening = literal(tools.form.opening());
                let framed = format!(r#""\n" {call} "\n" {}"#, literal(CALL_CLOSE));
                format!("{framed} {}", more(format!(r#""\n" {opening} {framed}"#)))
            }
        }
    }

    fn json_call(&mut self, tool: &Tool) -> String {
        let mut parameters = tool.parameters.clone().unwrap_or(json!({"additionalProperties": false}));
        parameters["type"] = "object".into();
        // A function takes the arguments that it lists, unless it says that it takes others.
        if parameters.get("properties").is_some() && parameters.get("additionalProperties").is_none() {
            parameters["additionalProperties"] = false.into();
        }
        let head = format!(r#"{{"name": {}, "arguments": "#, literal(&tool.name));
        format!(r#"{} {} "}}""#, literal(&head), self.json(parameters))
    }

    /// The parameters come in the schema's order.
    fn xml_call(&mut self, tool: &Tool) -> String {
        let root = tool.parameters.as_ref().unwrap_or(&Value::Null);
        let mut call = literal(&format!("{FUNCTION_OPEN}{}>\n", tool.name));
        for (key, schema) in root["properties"].as_object().into_iter().flatten() {
            let is_required =
                root["required"].as_array().is_some_and(|keys| keys.iter().any(|other| other == key));
            let open = literal(&format!("{PARAMETER_OPEN}{key}>\n"));
            call +=
                &format!(" ({open} {}){}", self.xml_value(root, schema), if is_required { "" } else { "?" });
        }
        format!("{call} {}", literal(FUNCTION_CLOSE))
    }

    /// With its closing tag. A string stands bare; all else is JSON.
    fn xml_value(&mut self, root: &Value, schema: &Value) -> String {
        let close = literal(&format!("\n{PARAMETER_CLOSE}\n"));
        let types = schema::types(root, schema);
        if !types.is_empty() && !types.contains(&"string") {
            let mut schema = schema.clone();
            for key in ["$defs", "definitions"].into_iter().filter(|key| root.get(key).is_some()) {
                schema[key] = root[key].clone();
            }
            return format!("{} {close}", self.json(schema));
        }
        let is_any_string =
            |schema: &Value| schema["type"] == "string" && schema::constants(schema).next().is_none();
        let bare = |value: &Value| literal(&value.as_str().map_or_else(|| value.to_string(), String::from));
        let listed: Vec<_> =
            schema::alternatives(root, schema).flat_map(schema::constants).map(bare).collect();
        if listed.is_empty() || schema::alternatives(root, schema).any(is_any_string) {
            return self.text_through(&close);
        }
        format!("({}) {close}", listed.join(" | "))
    }
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}
