//! Pictures in base64, as clients write them.

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{DecodeError, Engine, alphabet};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
/// Enough for the longest signature, which is WebP's.
const SIGNATURE_CHARACTERS: usize = 16;

/// Tools wrap base64 in lines, or use the alphabet for URLs.
fn decode(text: &str) -> Result<Vec<u8>, DecodeError> {
    let plain = || text.replace(char::is_whitespace, "").replace('-', "+").replace('_', "/");
    BASE64.decode(text).or_else(|_| BASE64.decode(plain()))
}

/// Whether this starts as a picture's file does in base64. JSON may have escaped its slashes.
pub fn starts_a_picture(base64: &[u8]) -> bool {
    let start = base64.iter().filter(|&&byte| byte != b'\\').take(SIGNATURE_CHARACTERS);
    decode(&String::from_iter(start.copied().map(char::from)))
        .is_ok_and(|bytes| terrace_picture::has_signature(&bytes))
}

/// The file in a `data:` URL, or in bare base64. The error completes "the picture ...".
pub fn bytes(url: &str) -> Result<Vec<u8>, String> {
    let is_inline = |(head, _): &(&str, &str)| {
        let head = head.trim().to_ascii_lowercase();
        head.starts_with("data:") && head.ends_with("base64")
    };
    let text = match url.split_once(',').filter(is_inline) {
        Some((_, text)) => text,
        None if starts_a_picture(url.as_bytes()) => url,
        None => {
            return Err(
                "is not in the request: the service fetches no URL and reads no file, so send a PNG, JPEG, \
                        WebP or GIF file as a data: URL in base64"
                    .into(),
            );
        }
    };
    decode(text).map_err(|error| format!("is not valid base64: {error}"))
}
