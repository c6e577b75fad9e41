//! The conversations that `previous_response_id` continues. They are in RAM alone, and bounded in bytes.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use prost::Message as _;

use super::vision::Opened;
use crate::error::Error;
use crate::v1::{self, StoredResponse};

/// A generous count of what a turn takes beside its messages: its own structs, and its places in the maps.
const TURN_OVERHEAD_BYTES: usize = 1024;

/// One request's own messages, and its answer.
pub struct Turn {
    messages: Vec<v1::Message>,
    /// Those of the messages, whose parts for them are empty. Requests share the files, and copy none.
    pictures: Vec<Opened>,
    response: StoredResponse,
    /// All but the pictures' files.
    text_bytes: usize,
    bytes: usize,
    /// The store's count, which has this turn's bytes for as long as any conversation holds the turn.
    store_bytes: Arc<AtomicUsize>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.store_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// A conversation's turns, oldest first. It shares the earlier ones with the conversation that it continues.
#[derive(Clone, Default)]
pub struct Conversation(Vec<Arc<Turn>>);

impl Conversation {
    pub fn text_bytes(&self) -> usize {
        self.0.iter().map(|turn| turn.text_bytes).sum()
    }

    pub fn pictures(&self) -> Vec<Opened> {
        self.0.iter().flat_map(|turn| &turn.pictures).cloned().collect()
    }

    pub fn messages(&self) -> Vec<v1::Message> {
        let mut messages = Vec::new();
        for turn in &self.0 {
            let mut answer = v1::Message::new(v1::Role::Assistant, "");
            let items = turn.response.items.iter().filter_map(|item| item.content.clone());
            items.for_each(|content| answer.push_item(content));
            messages.extend(turn.messages.iter().cloned().chain([answer]));
        }
        messages
    }

    pub fn last_response(&self) -> Option<&StoredResponse> {
        self.0.last().map(|turn| &turn.response)
    }
}

/// A turn that waits for its answer.
#[derive(Clone)]
pub struct PendingTurn {
    pub id: String,
    pub created_at: u64,
    pub earlier: Conversation,
    pub messages: Vec<v1::Message>,
    pub pictures: Vec<Opened>,
}

pub struct Store {
    limit_bytes: usize,
    bytes: Arc<AtomicUsize>,
    entries: Mutex<Entries>,
}

/// Conversations by id, and ids by the time of their last use.
#[derive(Default)]
struct Entries {
    by_id: HashMap<String, (u64, Conversation)>,
    by_use: BTreeMap<u64, String>,
    clock: u64,
}

impl Entries {
    fn remove(&mut self, id: &str) -> Result<Conversation, Error> {
        let (used, conversation) = self.by_id.remove(id).ok_or_else(|| Error::NotStored(id.into()))?;
        self.by_use.remove(&used);
        Ok(conversation)
    }

    fn insert(&mut self, id: &str, conversation: Conversation) {
        self.clock += 1;
        self.by_use.insert(self.clock, id.into());
        if let Some((used, _)) = self.by_id.insert(id.into(), (self.clock, conversation)) {
            self.by_use.remove(&used);
        }
    }
}

impl Store {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, bytes: Arc::default(), entries: Mutex::default() }
    }

    pub fn get(&self, id: &str) -> Result<Conversation, Error> {
        let mut entries = self.entries();
        let conversation = entries.remove(id)?;
        entries.insert(id, conversation.clone());
        Ok(conversation)
    }

    pub fn delete(&self, id: &str) -> Result<(), Error> {
        self.entries().remove(id).map(drop)
    }

    /// Stores a finished turn, and drops the least recently used conversations until the store is within its limit.
    pub fn put(&self, turn: PendingTurn, items: Vec<v1::Item>, finish: v1::Finish) {
        let PendingTurn { id, created_at, earlier: Conversation(mut turns), messages, pictures } = turn;
        let response = StoredResponse { created_at, items, finish: Some(finish) };
        let text_bytes = TURN_OVERHEAD_BYTES
            + 2 * id.len()
            + size_of_val(turns.as_slice())
            + messages.iter().map(message_bytes).sum::<usize>()
            + size_of_val(response.items.as_slice())
            + size_of_val(pictures.as_slice())
            + pictures.iter().filter_map(|picture| picture.as_ref().err()).map(String::len).sum::<usize>()
            + response.encoded_len();
        let bytes = text_bytes + pictures.iter().flatten().map(|file| file.file_bytes()).sum::<usize>();
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        turns.reserve_exact(1);
        turns.push(Arc::new(Turn {
            messages,
            pictures,
            response,
            text_bytes,
            bytes,
            store_bytes: self.bytes.clone(),
        }));
        let mut entries = self.entries();
        entries.insert(&id, Conversation(turns));
        while self.bytes.load(Ordering::Relaxed) > self.limit_bytes
            && let Some((_, oldest)) = entries.by_use.pop_first()
        {
            entries.by_id.remove(&oldest);
        }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn message_bytes(message: &v1::Message) -> usize {
    size_of_val(message)
        + size_of_val(message.parts.as_slice())
        + size_of_val(message.tool_calls.as_slice())
        + message.encoded_len()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE_BYTES: usize = 100_000;

    fn put(store: &Store, id: &str, previous: Option<&str>) {
        let earlier = previous.map(|id| store.get(id).unwrap()).unwrap_or_default();
        let messages = vec![v1::Message::new(v1::Role::User, "a".repeat(MESSAGE_BYTES))];
        store.put(
            PendingTurn { id: id.into(), created_at: 0, earlier, messages, pictures: Vec::new() },
            Vec::new(),
            Default::default(),
        );
        assert!(store.bytes.load(Ordering::Relaxed) <= store.limit_bytes);
    }

    #[test]
    fn shared_turns_count_once_and_the_least_recently_used_conversation_goes() {
        let store = Store::new(MESSAGE_BYTES * 9 / 2);
        for (id, previous) in
            [("a1", None), ("b1", None), ("a2", Some("a1")), ("a3", Some("a2")), ("c1", None)]
        {
            put(&store, id, previous);
        }
        let messages = |id| store.get(id).map(|conversation| conversation.messages().len()).ok();
        assert_eq!(["a1", "a3", "b1", "c1"].map(messages), [Some(2), Some(6), None, Some(2)]);
        ["a1", "a2", "a3", "c1"].into_iter().for_each(|id| store.delete(id).unwrap());
        assert_eq!(store.bytes.load(Ordering::Relaxed), 0);
    }
}
