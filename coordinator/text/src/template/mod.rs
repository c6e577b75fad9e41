//! Jinja, set up as transformers sets it up for chat templates.

mod date;
mod json;

use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, ErrorKind, Value};

use crate::Error;

const NAME: &str = "template";

pub struct Template(Environment<'static>);

impl Template {
    pub fn new(source: &str) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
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
        environment.add_template_owned(NAME, source.replace("\r\n", "\n"))?;
        Ok(Self(environment))
    }

    pub fn render<'a>(
        &self,
        variables: impl IntoIterator<Item = (&'a str, Value)>,
        now: SystemTime,
    ) -> Result<String, Error> {
        let strftime_now = Value::from_function(move |format: &str| date::strftime(format, now));
        let variables = Value::from_pairs(variables.into_iter().chain([("strftime_now", strftime_now)]));
        Ok(self.0.get_template(NAME)?.render(variables)?)
    }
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
    json::tojson(&value(json), no_options).expect("JSON has a JSON form")
}

fn invalid(message: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.into())
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_string);
        Self::Template(match error.line() {
            Some(line) => format!("{cause} (line {line})"),
            None => cause,
        })
    }
}
