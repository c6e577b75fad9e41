//! Tails: where the latest requests ended. The prefix cache shares only full pages, and a conversation's next prompt
//! would compute the rest again. So it takes over the *tail*, the last page that is partly filled, and goes on in it.
//!
//! A tail serves one request, and is not parked. Windows of the request that left it may still be in flight, but those
//! write only beyond it, and each stage runs them before any later window.

use std::collections::VecDeque;

use terrace_ids::{PAGE_TOKENS, PageId};

use crate::Settings;
use crate::pages::{Key, PagePool, Prefix};
use crate::segments::Segments;
use crate::sequence::Sequence;
use crate::states::{State, StatePool};

/// Tails are kept for this many times `Settings::parallel` conversations.
const TAILS_PER_PLACE: usize = 4;

/// A tail that a prompt goes on from.
pub(crate) struct Tail {
    key: Key,
    pub page: PageId,
    /// The position up to which it serves the prompt.
    pub end: usize,
}

pub(crate) struct Tails {
    /// Oldest first, each with the prefix that it ends. The page pool may have evicted any of them.
    keys: VecDeque<(Key, Prefix)>,
    most: usize,
    /// Snapshots have copies in the parking memory.
    pub has_parking: bool,
}

impl Tails {
    pub fn new(&Settings { parallel, parked_pages, parked_states, .. }: &Settings) -> Self {
        Self {
            keys: VecDeque::new(),
            most: TAILS_PER_PLACE * parallel,
            has_parking: parked_pages > 0 && parked_states > 0,
        }
    }

    /// Keeps the tail of a running sequence that is about to end. A sequence of less than a page is cheap to
    /// compute again, and leaves none.
    pub fn keep(&mut self, sequence: &mut Sequence, pool: &mut PagePool<PageId>, states: &mut StatePool) {
        let end = sequence.committed_tokens;
        let is_whole = sequence.host.restoring.is_none() && sequence.state.len() == states.state_slots(end);
        if !is_whole || end < PAGE_TOKENS || end.is_multiple_of(PAGE_TOKENS) {
            return;
        }
        let committed = Segments { tokens: &sequence.tokens, pictures: &sequence.pictures }.before(end);
        pool.publish(&mut sequence.table, committed);
        let key = (sequence.table.prefix(), committed.page(end / PAGE_TOKENS));
        self.remove(&key, pool, states);
        if self.keys.len() == self.most {
            self.remove(&self.keys[0].0.clone(), pool, states);
        }
        let prefix = pool.insert(key.clone(), sequence.table.pages[end / PAGE_TOKENS]);
        if states.has_states() {
            states.snapshots.insert_tail(prefix, sequence.state.clone(), self.has_parking);
        }
        self.keys.push_back((key, prefix));
    }

    /// The tail that takes `segments` furthest beyond its `cached` full pages. Keys and values serve as far as the tokens
    /// agree, but a recurrent state only if all do.
    pub fn find(
        &self,
        segments: Segments<'_>,
        cached: &[Prefix],
        pool: &PagePool<PageId>,
        states: &StatePool,
    ) -> Option<Tail> {
        let (&before, wanted) = (cached.last()?, segments.page(cached.len()));
        let tail = |key: &Key| {
            let ((page, prefix), shared) = (pool.get(key)?, key.1.shared_tokens(&wanted));
            let is_enough = if states.is_recurrent() { shared == key.1.len() } else { shared > 0 };
            let lacks_state = states.has_states() && states.snapshots.get(prefix).is_none();
            let end = cached.len() * PAGE_TOKENS + shared;
            (is_enough && !lacks_state).then(|| Tail { key: key.clone(), page, end })
        };
        self.keys
            .iter()
            .map(|(key, _)| key)
            .filter(|key| key.0 == before)
            .filter_map(tail)
            .max_by_key(|tail| tail.end)
    }

    /// Takes a tail out of the cache, once a sequence has a reference to its page. Returns its state.
    pub fn take(&mut self, tail: Tail, pool: &mut PagePool<PageId>, states: &mut StatePool) -> State {
        self.remove(&tail.key, pool, states).unwrap_or_default()
    }

    fn remove(&mut self, key: &Key, pool: &mut PagePool<PageId>, states: &mut StatePool) -> Option<State> {
        let (_, prefix) = self.keys.remove(self.keys.iter().position(|(other, _)| other == key)?)?;
        pool.remove(key);
        states.snapshots.remove(prefix)
    }
}
