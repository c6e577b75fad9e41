//! llguidance has limits of its own, but they do not cover these: it would work on them for minutes.

use serde_json::Value;

use super::refused;
use crate::Error;

const MAX_PROPERTIES: usize = 400;
/// Of a `multipleOf` with its decimal point taken out. The lexer has a state for each remainder.
const MAX_DIVISOR: u64 = 100_000;

pub fn check(schema: &Value) -> Result<(), Error> {
    if let Some(count) =
        schema["properties"].as_object().map(|map| map.len()).filter(|&count| count > MAX_PROPERTIES)
    {
        return Err(refused(format!("an object has {count} properties, but the limit is {MAX_PROPERTIES}")));
    }
    if let Some(step) = schema["multipleOf"].as_f64()
        && !step.to_string().replace(['.', '-'], "").parse().is_ok_and(|divisor: u64| divisor <= MAX_DIVISOR)
    {
        return Err(refused(format!("the digits of multipleOf {step} make a number above {MAX_DIVISOR}")));
    }
    match schema {
        Value::Array(items) => items.iter().try_for_each(check),
        Value::Object(map) => map.values().try_for_each(check),
        _ => Ok(()),
    }
}
