//! Estimates from a body's bytes, before anything is parsed, how much memory its request can take to parse,
//! render and tokenize. The size alone does not tell: the two bytes `1,` become a JSON value of 72.

use crate::{data_url, limits};

/// Copies of the text in the parsed request, the template's input and output, and the tokens.
const BYTES_PER_BYTE: usize = 12;
/// A picture is only parsed and decoded.
const BYTES_PER_PICTURE_BYTE: usize = 3;
/// A shorter run of base64's characters is not worth a look.
const LEAST_BASE64_BYTES: usize = 4096;
const BYTES_PER_JSON_VALUE: usize = 96;
/// The first allocation of an object or an array.
const BYTES_PER_JSON_CONTAINER: usize = 400;
/// The largest message of `terrace.v1` that can be repeated, with room for its vector's growth.
const BYTES_PER_PROTOBUF_FIELD: usize = 256;
/// No repeated message of `terrace.v1` lies deeper.
const PROTOBUF_DEPTH: u32 = 4;

/// Punctuation counts inside strings too, since schemas and tool arguments are JSON within a string.
pub fn of_json(body: &[u8], takes_pictures: bool) -> usize {
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/=-_\\".contains(byte);
    let runs = if takes_pictures { body } else { &[] }.split(|byte| !is_base64(byte));
    let pictures = runs.filter(|run| run.len() >= LEAST_BASE64_BYTES && data_url::starts_a_picture(run));
    // More text than the limit is refused as soon as it is parsed.
    let text_bytes = (body.len() - pictures.map(<[u8]>::len).sum::<usize>()).min(limits::BODY_BYTES);
    text_bytes * BYTES_PER_BYTE + (body.len() - text_bytes) * BYTES_PER_PICTURE_BYTE + of_json_values(body)
}

/// What parsed JSON takes beyond its text.
pub fn of_json_values(json: &[u8]) -> usize {
    let cost = |byte: &u8| match byte {
        b',' | b':' => BYTES_PER_JSON_VALUE,
        b'[' | b'{' => BYTES_PER_JSON_CONTAINER,
        _ => 0,
    };
    json.iter().map(cost).sum()
}

pub fn of_grpc(body: &[u8], takes_pictures: bool) -> usize {
    let message = body.get(limits::GRPC_PREFIX_BYTES..).unwrap_or_default();
    let (mut bytes, mut counted) = (0, 0);
    visit_delimited_fields(message, PROTOBUF_DEPTH, &mut |field| {
        let is_picture = takes_pictures && terrace_picture::has_signature(field);
        bytes += BYTES_PER_PROTOBUF_FIELD;
        if is_picture {
            let start = field.as_ptr().addr() - body.as_ptr().addr();
            bytes += of_json(&body[counted..start], true) + field.len() * BYTES_PER_PICTURE_BYTE;
            counted = start + field.len();
        }
        !is_picture
    });
    bytes + of_json(&body[counted..], takes_pictures)
}

/// Goes through the fields in order, and into those for which `visit` says so. Without the schema, a string that
/// happens to read as a message counts as one, which only raises the cost.
fn visit_delimited_fields(mut message: &[u8], depth: u32, visit: &mut dyn FnMut(&[u8]) -> bool) {
    use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
    while let Ok((tag, wire_type)) = decode_key(&mut message) {
        if wire_type == WireType::LengthDelimited {
            let length = decode_varint(&mut message).ok();
            let Some((field, rest)) = length.and_then(|length| message.split_at_checked(length as usize))
            else {
                break;
            };
            if visit(field) && depth > 0 {
                visit_delimited_fields(field, depth - 1, visit);
            }
            message = rest;
        } else if skip_field(wire_type, tag, &mut message, DecodeContext::default()).is_err() {
            break;
        }
    }
}
