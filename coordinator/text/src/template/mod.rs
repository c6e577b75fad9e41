//! Jinja, set up as transformers sets it up for chat templates.

mod json;
mod output;

use std::time::SystemTime;

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, ErrorKind, Value};
use output::{MAX_BYTES, Output, invalid};
use tokio_util::sync::CancellationToken;

use crate::error::Error;

const NAME: &str = "template";
/// The most instructions in one rendering. Qwen's templates take a few hundred for a message. Those of
/// gpt-oss and Gemma look at all later messages for each, and so spend it on about a thousand rounds of calls.
const FUEL: u64 = 20_000_000;

pub struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", json::tojson);
        environment.add_filter("string", json::string);
        environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        // In Python, `none` is not iterable, and strings and maps are sequences.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
        });
        // Jinja reads every line ending in its source as a line feed.
        environment.add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))?;
        Ok(Self(environment))
    }

    /// `now` is for templates that state the date.
    pub fn render<'a>(
        &self,
        variables: impl IntoIterator<Item = (&'a str, Value)>,
        now: SystemTime,
        cancel: &CancellationToken,
    ) -> Result<String, Error> {
        let strftime_now = Value::from_function(move |format: &str| strftime(format, now));
        let variables = Value::from_pairs(variables.into_iter().chain([("strftime_now", strftime_now)]));
        let mut output = Output { bytes: Vec::new(), cancel };
        let outcome = self.0.get_template(NAME)?.render_captured_to(variables, &mut output).map(drop);
        Error::if_cancelled(cancel)?;
        outcome?;
        Ok(String::from_utf8(output.bytes).expect("a template writes text"))
    }
}

/// transformers' `{% generation %}` marks the assistant's text for training. It prints its body in a scope of
/// its own, which is what `{% with %}` does.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, rest)| {
        let inside = rest.split_once("%}").filter(|_| index > 0).map(|(inside, _)| inside);
        match inside.map(|inside| inside.trim_matches(['-', '+']).trim()) {
            Some("generation" | "endgeneration") => rest.replacen("generation", "with", 1),
            _ => rest.into(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

/// In UTC and the POSIX locale. An unknown code stays as it is, as in C.
fn strftime(format: &str, time: SystemTime) -> Result<String, minijinja::Error> {
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    jiff::Timestamp::try_from(time)
        .map(|time| time.to_zoned_datetime(jiff::tz::TimeZone::UTC))
        .and_then(|time| BrokenDownTime::from(&time).to_string_with_config(&config, format))
        .map_err(|error| invalid(error.to_string()))
}

pub fn value(json: &serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match json {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(number) => number.as_i128().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => Value::from(text),
        Json::Array(items) => items.iter().map(value).collect(),
        Json::Object(map) => Value::from_pairs(map.iter().map(|(key, item)| (key, value(item)))),
    }
}

/// JSON as a template would write it.
pub fn dumps(json: &serde_json::Value) -> String {
    let no_options = std::iter::empty::<(&str, Value)>().collect();
    json::tojson(&value(json), no_options).unwrap_or_else(|_too_long| json.to_string())
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        match error.kind() {
            ErrorKind::WriteFailure => {
                return Self::TooLongToRender(format!("it has more than {MAX_BYTES} bytes"));
            }
            ErrorKind::OutOfFuel => {
                return Self::TooLongToRender("the conversation takes too long to render".into());
            }
            _ => {}
        }
        let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_string);
        Self::Template(match error.line() {
            Some(line) => format!("{cause:.300} (line {line})"),
            None => format!("{cause:.300}"),
        })
    }
}
