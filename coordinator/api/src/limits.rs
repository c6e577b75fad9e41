//! The bounds on a request. docs/api.md states each.

use std::time::Duration;

use crate::Error;

pub const BODY_BYTES: usize = 8 << 20;
pub const MESSAGES: usize = 4096;
pub const TOOLS: usize = 512;
pub const SCHEMA_BYTES: usize = 256 << 10;
pub const STOP_STRINGS: usize = 64;
pub const STOP_STRING_BYTES: usize = 1024;
pub const BIASED_TOKENS: usize = 4096;
/// For Tokenize, which also counts prompts that are too long for the context.
pub const TOKENIZED_TOKENS: usize = 1 << 20;

/// The longest silence on a stream.
pub const KEEP_ALIVE: Duration = Duration::from_secs(5);

pub fn check(what: &'static str, count: usize, limit: usize) -> Result<(), Error> {
    if count > limit { Err(Error::PastLimit { what, count, limit }) } else { Ok(()) }
}
