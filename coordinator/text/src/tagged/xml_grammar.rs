//! The grammar of a call whose arguments stand between tags. A string stands bare, and any other value is JSON.
//!
//! Where no line breaks frame a value, only what follows a closing tag tells that it is the value's own. So there
//! each part of a call ends with the `<` of the next tag, and the next part starts after it.

use serde_json::Value;

use super::bare_value::BareValue;
use super::tags::{KeyForm, Tags};
use crate::grammar::{ANY_TEXT, JsonRules, Properties, Property, Rules, either, except, literal};
use crate::literal::{Literal, quote};
use crate::schema::{Kind, Refusal};

/// A regular expression cannot count, so it matches the tags of quoted elements only to this depth.
const ELEMENT_DEPTH: usize = 3;

impl Tags {
    /// From the tool's name to the function's closing tag, or to the call's if there is none.
    pub fn call_grammar(&self, name: &str, json: &mut JsonRules) -> Result<String, Refusal> {
        let parameters = json.arguments(|json, _, properties| self.parameters(json, &properties))?;
        let name = self.after_head(&literal(name), false);
        let start = match self.frames_values {
            true => format!(r#"{} "\n"?"#, json.rules.terminal(&name)),
            false => json.rules.terminal(&format!(r#"{name} "\n"? "<""#)),
        };
        Ok(format!("{start} {parameters}"))
    }

    /// A name or a key, with the rest of its tag.
    fn after_head(&self, name: &str, is_key: bool) -> String {
        match self.key_form {
            KeyForm::Bare => format!(r#"{name} ">""#),
            KeyForm::Quoted => format!(r#""\"" {name} "\">""#),
            KeyForm::Element { close, value_open } if is_key => {
                format!(r#"{name} {} "\n"? {}"#, literal(close), literal(value_open))
            }
            KeyForm::Element { .. } => name.into(),
        }
    }

    /// A tag that starts a part of the call.
    fn start_of_part(&self, tag: &str) -> String {
        literal(&tag[usize::from(!self.frames_values)..])
    }

    fn function_close(&self) -> &'static str {
        self.function.unwrap_or(self.call).close
    }

    fn parameters<'a>(
        &self,
        json: &mut JsonRules<'_, '_, 'a>,
        properties: &Properties<'a>,
    ) -> Result<Option<String>, Refusal> {
        let not_in_key = if self.key_form == KeyForm::Quoted { "<>\n\"" } else { "<>\n" };
        let tag = |key: &str| {
            format!("({} {})", self.start_of_part(self.parameter.open), self.after_head(key, true))
        };
        let member = |json: &mut JsonRules<'_, '_, 'a>, property: &Property<'a>| {
            if property.key.is_empty() || property.key.contains(|character| not_in_key.contains(character)) {
                return Err(format!("the parameter {:?} cannot be named in a tag", property.key));
            }
            let value = self.value(json, property.key, &property.schemas)?;
            Ok(value.map(|value| format!("{} {value}", json.rules.terminal(&tag(&literal(property.key))))))
        };
        let Some(mut members) = json.members(properties, member)? else { return Ok(None) };
        let taken = except(properties.listed.iter().map(|property| property.key));
        let other_tag = tag(&format!("(/[^{}]+/{taken})", not_in_key.replace('\n', r"\n")));
        // The keys of other parameters are not held to their patterns, so one value rule serves them all.
        let mut values = Vec::new();
        for others in &properties.others {
            values.extend(self.value(json, "", &others.schemas)?);
        }
        members.other = either(values).map(|value| format!("{} {value}", json.rules.terminal(&other_tag)));
        Ok(Some(json.rules.members(&members, "", &self.start_of_part(self.function_close()))))
    }

    /// A parameter's value and its closing tag.
    fn value<'a>(
        &self,
        json: &mut JsonRules<'_, '_, 'a>,
        key: &str,
        schemas: &[&'a Value],
    ) -> Result<Option<String>, Refusal> {
        let bare = BareValue::new(&json.schema, key)?;
        let branches = json.schema.branches(schemas)?;
        let is_free_text =
            branches.iter().any(|branch| branch.kinds.contains(&Kind::String) && branch.listed.is_none());
        // The lexer follows free text wherever that is possible, so other spellings cannot stand beside it.
        if is_free_text || !key.is_empty() && !branches.is_empty() && bare.takes_any_text() {
            return Ok(Some(self.any_text(json.rules)));
        }
        let (mut choices, mut words) = (Vec::new(), Vec::new());
        for mut branch in branches {
            for (word, value) in
                [("True", Value::Bool(true)), ("False", Value::Bool(false)), ("None", Value::Null)]
            {
                words.extend(branch.admits(&value).then(|| word.to_string()));
            }
            if let Some(listed) = &mut branch.listed {
                for text in listed.iter().filter_map(|value| value.as_str()) {
                    // A string that is also a literal, such as "1", needs quotes if it would read as that.
                    let is_literal = Literal::parse(text).is_some();
                    json.schema.spend(if is_literal { listed.len() } else { 0 })?;
                    words.push(if is_literal && bare.read(text) != quote(text) {
                        quote(text)
                    } else {
                        text.into()
                    });
                }
                listed.retain(|value| !value.is_string());
                choices.extend(json.listed(listed));
            } else {
                choices.extend(json.branch(&branch)?);
            }
        }
        let (frame, next) = if self.frames_values { (r#""\n"?"#, "") } else { ("", r#""<""#) };
        let close =
            json.rules.terminal(&format!(r#"{frame} {} "\n"? {next}"#, literal(self.parameter.close)));
        // The lexer cannot go back, so a word and the tag after it are one terminal: one word may start another.
        let words = either(words.iter().map(|word| literal(word)).collect());
        if choices.is_empty() {
            return Ok(words.map(|words| json.rules.terminal(&format!("{frame} {words} {close}"))));
        }
        let words = words.map(|words| json.rules.terminal(&format!("{words} {close}")));
        let others = either(choices).map(|value| format!("{value} {close}"));
        Ok(either(words.into_iter().chain(others).collect()).map(|value| format!("{frame} {value}")))
    }

    /// Text up to the first closing tag that is its own.
    fn any_text(&self, rules: &mut Rules) -> String {
        let (close, inline) = (literal(self.parameter.close), self.text_with_quotes(rules, ""));
        if !self.frames_values {
            return rules.lazy(&format!(r"{inline} {close} /\s*</"));
        }
        // The closing tag is on a line of its own if the opening tag's line has ended.
        let block = self.text_with_quotes(rules, "\n");
        let block = format!(r#"(("\n" {ANY_TEXT}) & ({block} "\n" {close} "\n"))"#);
        let inline = format!(r"(/[^\n](?s:.*)/ & ({inline} {close}))");
        format!(r#"{} "\n"?"#, rules.lazy(&format!("{block} | {inline}")))
    }

    /// Text that does not stop inside a function or an element that it quotes, since the reader passes over those.
    /// `line_break` is what frames the values of the call.
    fn text_with_quotes(&self, rules: &mut Rules, line_break: &str) -> String {
        let mut without =
            |part: &str| rules.terminal(&format!("({ANY_TEXT} & ~({ANY_TEXT} ({part}) {ANY_TEXT}))"));
        let name_end = match (self.function, self.frames_values) {
            (Some(_), true) => r#"">\n""#,
            (Some(_), false) => r#"">" "\n"?"#,
            (None, _) => r#""\n"?"#,
        };
        let [head, parameter, close] =
            [self.function.unwrap_or(self.call).open, self.parameter.open, self.parameter.close].map(literal);
        let function_start = format!(r"({head} /[^<>\n]*/ {name_end} {parameter})");
        let function_end = literal(&format!("{line_break}{}", self.function_close()));
        let function = format!("{function_start} {} {function_end}", without(&function_end));

        let open = match self.key_form {
            KeyForm::Element { value_open, .. } => literal(value_open),
            KeyForm::Bare | KeyForm::Quoted => {
                format!(r#"("<parameter" /([ =][^<>\n]*[^<>\n\/])?/ {})"#, literal(&format!(">{line_break}")))
            }
        };
        let between = without(&format!("{open} | {close}"));
        let innermost = format!("({open} {} {close})", without(&close));
        let element = (1..ELEMENT_DEPTH)
            .fold(innermost, |inner, _| format!("({open} ({between} {inner})* {between} {close})"));

        let unquoted = without(&format!("{function_start} | {open}"));
        rules.terminal(&format!("({unquoted} ({function} | {element}))* {unquoted}"))
    }
}
