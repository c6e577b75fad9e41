//! Joins characters whose bytes lie in several tokens.

#[derive(Clone, Default)]
pub struct Utf8Joiner {
    unfinished: Vec<u8>,
}

impl Utf8Joiner {
    /// Only bytes that nothing can complete become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.unfinished.extend_from_slice(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let can_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready_bytes = self.unfinished.len() - if can_complete { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.unfinished[..ready_bytes]).into_owned();
        self.unfinished.drain(..ready_bytes);
        text
    }
}
