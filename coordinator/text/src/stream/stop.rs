//! Passes text on up to a stop string, and no part of that string.

use super::start_of_doubt;

pub struct StopFilter {
    stops: Vec<String>,
    held: String,
}

impl StopFilter {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, held: String::new() }
    }

    /// Returns the stop string that was reached: the first to be complete, and of those the longest.
    pub fn push(&mut self, text: &str, out: &mut String) -> Option<String> {
        self.held += text;
        let found = self
            .stops
            .iter()
            .filter_map(|stop| self.held.find(stop).map(|start| (start + stop.len(), start, stop)));
        if let Some((_, start, stop)) = found.min() {
            out.push_str(&std::mem::take(&mut self.held)[..start]);
            return Some(stop.clone());
        }
        let sure_bytes = start_of_doubt(&self.held, &self.stops);
        out.extend(self.held.drain(..sure_bytes));
        None
    }

    pub fn release(&mut self, out: &mut String) {
        out.extend(self.held.drain(..));
    }
}
