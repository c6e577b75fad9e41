//! A message's content, in the spelling of any dialect. Nothing here fails: an agent cannot remove an item from its
//! history, so refusing one would end the conversation for good.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::data_url::starts_a_picture;
use crate::v1::part::Kind;
use crate::v1::{Document, Message, Part, Role};

/// Claude Code starts its system prompt with this and some `key=value;` pairs, which differ from request to
/// request. Left in, they would keep everything after them out of the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

/// Adds a string, a part, or an array of those to the message.
pub fn append(message: &mut Message, content: Value) {
    match content {
        Value::Null => {}
        Value::Array(parts) => parts.into_iter().for_each(|part| append(message, part)),
        // A document is text, so one with pictures becomes its title and then its blocks.
        mut content if has_picture_blocks(&content) => {
            let blocks = content["source"]["content"].take();
            [content, blocks].into_iter().for_each(|each| append(message, each));
        }
        content => match part(content) {
            Kind::Text(text) => append_text(message, &text),
            kind => message.parts.push(Part { kind: Some(kind) }),
        },
    }
}

/// Adds the `images` of Ollama's messages, which are in base64.
pub fn append_pictures(message: &mut Message, pictures: Value) {
    match pictures {
        Value::Array(pictures) => pictures.into_iter().for_each(|picture| append_pictures(message, picture)),
        Value::String(base64) => message.parts.push(Part { kind: Some(Kind::ImageUrl(base64)) }),
        part => append(message, part),
    }
}

fn has_picture_blocks(part: &Value) -> bool {
    let blocks = part["source"]["content"].as_array().filter(|_| part["type"] == "document");
    blocks.is_some_and(|blocks| blocks.iter().any(|block| block["type"] == "image"))
}

/// A string as it is, nothing for null, and any other value as JSON.
pub fn string(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}

/// The texts of a string, a part, or an array of those, with a blank line between them.
pub fn plain_text(content: Value) -> String {
    match content {
        Value::Array(parts) => parts.into_iter().map(plain_text).collect::<Vec<_>>().join("\n\n"),
        Value::Object(mut part) => string(part.remove("text").unwrap_or_default()),
        other => string(other),
    }
}

/// The text parts of a user or the assistant run on, as templates print them. Other roles' are separate texts.
fn append_text(message: &mut Message, text: &str) {
    let (text, separator) = match message.role() {
        Role::System => (without_billing_header(text), "\n\n"),
        Role::Tool => (text, "\n"),
        _ => (text, ""),
    };
    let last = match message.parts.last_mut() {
        None => &mut message.content,
        Some(Part { kind: Some(Kind::Text(last)) }) => last,
        Some(_) => return message.parts.push(Part { kind: Some(Kind::Text(text.into())) }),
    };
    if !last.is_empty() && !text.is_empty() {
        last.push_str(separator);
    }
    last.push_str(text);
}

/// A proxy may have joined the header to the text after it, so only the pairs go, and not the whole line.
fn without_billing_header(text: &str) -> &str {
    let Some(mut rest) = text.strip_prefix(BILLING_HEADER) else { return text };
    loop {
        rest = rest.trim_start();
        let end =
            rest.find(|character: char| character == ';' || character.is_whitespace()).unwrap_or(rest.len());
        if !rest[..end].contains('=') {
            return rest;
        }
        rest = rest[end..].trim_start_matches(';');
    }
}

fn part(mut part: Value) -> Kind {
    // A tool's JSON may have a field of this name too, but with a link in it.
    let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str());
    let untyped = url.is_some_and(|url| url.starts_with("data:")).then_some("image_url");
    let Some(kind) = part["type"].as_str().or(untyped).map(String::from) else {
        // A tool's result that is JSON itself, or a text part without its type.
        let is_bare_text =
            part.as_object().is_some_and(|fields| fields.len() == 1) && part["text"].is_string();
        return Kind::Text(string(if is_bare_text { part["text"].take() } else { part }));
    };
    let has_text = part.get("text").is_some();
    let mut take = |pointer: &str| part.pointer_mut(pointer).map(Value::take).unwrap_or_default();
    let document = |title, text| Kind::Document(Document { title, text });
    match kind.as_str() {
        "text" | "input_text" | "output_text" if has_text => Kind::Text(string(take("/text"))),
        "refusal" => Kind::Text(string(take("/refusal"))),
        "image" | "image_url" | "input_image" | "computer_screenshot" => {
            let mut first_of =
                |pointers: &[&'static str]| pointers.iter().map(|at| take(at)).find(Value::is_string);
            match first_of(&["/source/data", "/data"]) {
                Some(base64) => inline_image(&string(base64)),
                None => {
                    let url = first_of(&["/image_url/url", "/image_url", "/source/url", "/url", "/image"]);
                    Kind::ImageUrl(string(url.unwrap_or_default()))
                }
            }
        }
        "audio" | "audio_url" | "input_audio" | "output_audio" => Kind::Unreadable("audio".into()),
        "video" | "video_url" | "input_video" => Kind::Unreadable("video".into()),
        "document" => {
            let title = [take("/title"), take("/context")].map(string).join("\n").trim().into();
            match take("/source/type").as_str() {
                Some("text") => document(title, string(take("/source/data"))),
                Some("content") => document(title, plain_text(take("/source/content"))),
                _ => file(title, &string(take("/source/media_type")), &string(take("/source/data"))),
            }
        }
        "file" => data_url(string(take("/file/filename")), &string(take("/file/file_data"))),
        "input_file" => data_url(string(take("/filename")), &string(take("/file_data"))),
        "search_result" => {
            let title = format!("{} ({})", string(take("/title")), string(take("/source")));
            document(title, plain_text(take("/content")))
        }
        "tool_reference" => Kind::ToolReference(string(take("/tool_name")) + &string(take("/name"))),
        "tool_addition" if part["tool"]["type"] == "tool_reference" => self::part(part["tool"].take()),
        _ => Kind::Text(readable_json(part)),
    }
}

fn data_url(name: String, url: &str) -> Kind {
    let (media_type, data) = url.trim_start_matches("data:").split_once(";base64,").unwrap_or(("", url));
    file(name, media_type, data)
}

/// The service decodes it, and knows what to do if it cannot.
fn inline_image(base64: &str) -> Kind {
    Kind::ImageUrl(if base64.starts_with("data:") {
        base64.into()
    } else {
        ["data:;base64,", base64].concat()
    })
}

/// A file of text, such as SVG, is a document, and any other but a picture is a placeholder.
fn file(name: String, media_type: &str, base64: &str) -> Kind {
    let is_text = media_type.starts_with("text/")
        || ["json", "xml", "yaml"].iter().any(|end| media_type.ends_with(end));
    if !is_text && (media_type.starts_with("image/") || starts_a_picture(base64.as_bytes())) {
        return inline_image(base64);
    }
    match is_text.then(|| BASE64_STANDARD.decode(base64)) {
        Some(Ok(bytes)) => {
            Kind::Document(Document { title: name, text: String::from_utf8_lossy(&bytes).into() })
        }
        _ => Kind::Unreadable(format!("file {name}").trim_end().into()),
    }
}

/// A part or an item of an unknown kind, as JSON without its binary data and ciphertext.
pub fn readable_json(mut json: Value) -> String {
    /// No word of a text is this long.
    const BLOB_BYTES: usize = 1024;
    fn strip(json: &mut Value) {
        match json {
            Value::String(text) if text.len() >= BLOB_BYTES && !text.contains(char::is_whitespace) => {
                *text = "[data omitted]".into();
            }
            Value::Array(items) => items.iter_mut().for_each(strip),
            Value::Object(fields) => {
                // Clients move `cache_control` from one request to the next, which would change the prompt.
                fields.retain(|name, _| name != "cache_control" && !name.starts_with("encrypted_"));
                fields.values_mut().for_each(strip);
            }
            _ => {}
        }
    }
    strip(&mut json);
    json.to_string()
}
