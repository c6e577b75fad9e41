//! How a prompt shows a picture.

use crate::tokenizer::Tokenizer;

/// The tokens that Qwen's templates write. The second is repeated later, for each of the picture's tokens.
pub const MARKERS: [&str; 3] = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"];

/// `None` unless all are special tokens, which a client's text cannot spell.
pub fn marker_tokens(tokenizer: &Tokenizer) -> Option<[u32; 3]> {
    let [start, pad, end] =
        MARKERS.map(|text| tokenizer.whole_token(text).filter(|&id| tokenizer.is_special(id)));
    Some([start?, pad?, end?])
}
