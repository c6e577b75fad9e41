//! The bounds on a request, which docs/api.md states, and on all clients together, which docs/operations.md does.

use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};

use crate::Error;

pub const BODY_BYTES: usize = 8 << 20;
/// With `--vision`. The largest picture fits in base64.
pub const BODY_BYTES_WITH_PICTURES: usize = 48 << 20;
/// The most that a model sees of one conversation.
pub const PICTURES: usize = 256;
pub const MESSAGES: usize = 4096;
pub const TOOLS: usize = 512;
/// With the namespace.
pub const TOOL_NAME_BYTES: usize = 256;
pub const SCHEMA_BYTES: usize = 256 << 10;
pub const STOP_STRINGS: usize = 64;
pub const STOP_STRING_BYTES: usize = 1024;
pub const BIASED_TOKENS: usize = 4096;
/// The answers to one HTTP request: its prompts times `n`.
pub const CHOICES: usize = 256;
/// The prompt tokens that several choices echo together, each counted once more for each of its top logprobs.
pub const ECHOED_IN_A_BATCH: usize = 400_000;
/// The conversations that are kept for `previous_response_id`.
pub const STORE_BYTES: usize = 64 << 20;
/// With `--vision`. A context of 262,144 tokens holds 64 photos, and this holds them at 4 MiB each.
pub const STORE_BYTES_WITH_PICTURES: usize = STORE_BYTES + (256 << 20);
/// For Tokenize, which also counts prompts that are too long for the context.
pub const TOKENIZED_TOKENS: usize = 1 << 20;
/// For `/tokenize` with `with_pieces`, which makes a JSON object of each token.
pub const TOKEN_PIECES: usize = 1 << 17;

/// The longest silence on a stream.
pub const KEEP_ALIVE: Duration = Duration::from_secs(5);

pub fn check(what: &'static str, count: usize, limit: usize) -> Result<(), Error> {
    if count > limit { Err(Error::PastLimit { what, count, limit }) } else { Ok(()) }
}

/// An HTTP request's first line and headers.
pub const HEAD_BYTES: usize = 64 << 10;
/// The flag and the length before a gRPC message.
pub const GRPC_PREFIX_BYTES: usize = 5;
/// Requests at once on one connection of HTTP/2, which gRPC uses.
pub const HTTP2_STREAMS: u32 = 256;
/// A body that takes longer than `Bounds::receive_timeout` must arrive at least this fast.
pub const SLOWEST_BYTES_PER_SECOND: usize = 16 << 10;

const MOST_CONNECTIONS: u64 = 1024;
/// A quarter of the process's descriptors, and no fewer than this, are kept for the model's files and workers.
const KEPT_DESCRIPTORS: u64 = 48;

/// What all clients together may hold, and for how long.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// HTTP and gRPC together.
    pub connections: usize,
    /// A body, or a gRPC message.
    pub body_bytes: usize,
    /// For bodies, and for output that has not been read.
    pub memory_bytes: usize,
    /// A connection without a complete request head is closed after this long.
    pub idle_timeout: Duration,
    /// The longest pause within a body.
    pub receive_timeout: Duration,
    /// The longest that a client may leave a piece of its response unread.
    pub send_timeout: Duration,
    /// A client that keeps the server waiting for this long can lose its connection or its memory to another.
    pub grace: Duration,
}

impl Bounds {
    /// For a service with a vision tower.
    pub fn with_pictures(self) -> Self {
        Self { body_bytes: BODY_BYTES_WITH_PICTURES, memory_bytes: 2 * self.memory_bytes, ..self }
    }
}

impl Default for Bounds {
    fn default() -> Self {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(MOST_CONNECTIONS, |(soft, _)| soft);
        let spare = descriptors.saturating_sub((descriptors / 4).max(KEPT_DESCRIPTORS));
        Self {
            connections: spare.clamp(2, MOST_CONNECTIONS) as usize,
            body_bytes: BODY_BYTES,
            memory_bytes: 160 << 20,
            // Longer than the minute for which nginx and most cloud balancers reuse a connection.
            idle_timeout: Duration::from_secs(75),
            receive_timeout: Duration::from_secs(30),
            send_timeout: Duration::from_secs(60),
            grace: Duration::from_secs(1),
        }
    }
}
