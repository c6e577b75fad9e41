//! XML arguments are bare text, so only the tool's schema can tell `30` from `"30"`.

use serde_json::Value;

/// References can form a cycle, and alternatives can branch at every step.
const MAX_VISITS: usize = 256;

/// The value of the parameter `key`, from its text.
pub fn argument(parameters: &Value, key: &str, text: &str) -> Value {
    // Templates print earlier calls with Python's names for these, and models copy them.
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let types = types(parameters, &parameters["properties"][key]);
    match serde_json::from_str::<Value>(json) {
        Ok(value) if !value.is_string() && (types.is_empty() || types.contains(&type_of(&value))) => value,
        _ => text.into(),
    }
}

/// The JSON types that `schema` names. None means any.
pub fn types<'a>(root: &'a Value, schema: &'a Value) -> Vec<&'a str> {
    alternatives(root, schema)
        .flat_map(|schema| {
            let named = one_or_many(&schema["type"]).iter().filter_map(Value::as_str);
            named
                .map(|name| if name == "integer" { "number" } else { name })
                .chain(constants(schema).map(type_of))
        })
        .collect()
}

/// The values that `schema` lists.
pub fn constants(schema: &Value) -> impl Iterator<Item = &Value> {
    one_or_many(&schema["enum"]).iter().chain(schema.get("const"))
}

/// `schema`, and those that it refers to or combines.
pub fn alternatives<'a>(root: &'a Value, schema: &'a Value) -> impl Iterator<Item = &'a Value> {
    let mut pending = vec![schema];
    let visit = move || {
        let schema = pending.pop()?;
        pending.extend(schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
        pending.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|key| one_or_many(&schema[key])));
        Some(schema)
    };
    std::iter::from_fn(visit).take(MAX_VISITS)
}

fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        one => std::slice::from_ref(one),
    }
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
