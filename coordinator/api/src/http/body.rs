//! A request's JSON, taken apart field by field so that each error names its place.

use axum::body::{Body, HttpBody};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, limits};

/// An error may quote the value that it is about.
const MAX_CAUSE_CHARACTERS: usize = 200;

/// Stops reading as soon as the limit is known to be passed.
pub async fn read(body: Body) -> Result<Vec<u8>, Error> {
    let check = |bytes: u64| match bytes > limits::BODY_BYTES as u64 {
        true => Err(Error::BodyTooLarge { limit_bytes: limits::BODY_BYTES }),
        false => Ok(()),
    };
    check(body.size_hint().lower())?;
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        bytes.extend(chunk.map_err(|error| Error::Invalid(format!("cannot read the body: {error}")))?);
        check(bytes.len() as u64)?;
    }
    Ok(bytes)
}

/// A JSON object. A field that is null counts as absent.
pub struct Fields {
    /// Such as `messages[2].`; empty at the top.
    path: String,
    map: Map<String, Value>,
}

impl Fields {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let bytes = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
        match serde_json::from_slice(bytes) {
            Ok(Value::Object(map)) => Ok(Self { path: String::new(), map }),
            Ok(_) => Err(Error::Invalid("the body must be a JSON object".into())),
            Err(error) => Err(Error::Invalid(format!("the body is not valid JSON in UTF-8: {error}"))),
        }
    }

    pub fn peek(&self, name: &str) -> &Value {
        self.map.get(name).unwrap_or(&Value::Null)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Error> {
        let Some(mut value) = self.map.swap_remove(name) else { return Ok(None) };
        // Languages with one number type write 16 as 16.0.
        if let Some(number) =
            value.as_f64().filter(|number| value.is_f64() && *number == f64::from(*number as i32))
        {
            value = (number as i32).into();
        }
        serde_json::from_value(value).map_err(|error| self.invalid(name, &format!("is wrong: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Error> {
        self.take(name)?.ok_or_else(|| self.invalid(name, "is missing"))
    }

    pub fn take_or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T, Error> {
        Ok(self.take(name)?.unwrap_or_default())
    }

    /// An object that is absent has no fields.
    pub fn object(&mut self, name: &str) -> Result<Self, Error> {
        Ok(Self { map: self.take_or_default(name)?, path: format!("{}{name}.", self.path) })
    }

    /// Refuses each parameter that is set to anything but the JSON value that turns it off.
    pub fn refuse(&self, unsupported: &[(&str, &str)]) -> Result<(), Error> {
        for &(name, off) in unsupported {
            let (value, off): (_, Value) = (self.peek(name), off.parse().expect("the table holds JSON"));
            if !value.is_null() && *value != off && (!off.is_number() || value.as_f64() != off.as_f64()) {
                return Err(self.invalid(name, &format!("is not supported: leave it out, or send {off}")));
            }
        }
        Ok(())
    }

    pub fn invalid(&self, name: &str, cause: &str) -> Error {
        Error::Invalid(format!("{}{name} {cause:.MAX_CAUSE_CHARACTERS$}", self.path))
    }
}
