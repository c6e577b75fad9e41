//! Snapshots of recurrent state, or of sliding pages: where a sequence takes them, and which are worth keeping.
//!
//! A KV cache can be cut back to any page, but a recurrent state cannot. So a prompt resumes only where an earlier
//! one left a snapshot, and the skill is to leave one wherever a later prompt is likely to diverge.

use std::collections::HashSet;
use std::ops::Range;

use terrace_ids::PAGE_TOKENS;

use crate::pages::Prefix;

/// A chat template ends a prompt with a few tokens that the next turn does not repeat.
const UNREPEATED_TOKENS: usize = 8;
/// The most that an agent's request computes again.
const NEAR_TOKENS: usize = 2 * PAGE_TOKENS;

/// Why a snapshot was taken. A later reason outlasts an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    /// A request has ended here, inside a page. See [`crate::tails`].
    Tail,
    /// A running request has got this far.
    Progress,
    /// A prompt ends here, so the conversation's next prompt goes on from here.
    PromptEnd,
    /// A user's turn starts or ends here. Templates rewrite all that follows it once the user speaks again.
    Turn,
    /// Several conversations share the tokens up to here, as they do a system prompt.
    Fork,
}

/// The positions at which a sequence wants a snapshot. Each is at the end of a page.
#[derive(Default)]
pub(crate) struct Checkpoints(Vec<(usize, Reason)>);

impl Checkpoints {
    /// For a prompt that resumes at `resumed_tokens`, although earlier ones shared its first `matched_tokens`.
    /// Each checkpoint takes a state slot and a copy to RAM, so a long history gets only its first turn boundary and its last two.
    pub fn new(
        prompt_tokens: usize,
        turn_boundaries: &[usize],
        resumed_tokens: usize,
        matched_tokens: usize,
    ) -> Self {
        let mut wanted = vec![(prompt_tokens.saturating_sub(UNREPEATED_TOKENS), Reason::PromptEnd)];
        wanted.extend(turn_boundaries.first().map(|&first| (first, Reason::Fork)));
        if let &[first, ..] = turn_boundaries
            && let &[.., start, end] = turn_boundaries
        {
            // What precedes a new conversation's request is a preamble, which the next conversation repeats.
            let is_new = resumed_tokens <= first;
            wanted.extend([(start, if is_new { Reason::Fork } else { Reason::Turn }), (end, Reason::Turn)]);
        }
        if resumed_tokens == 0 || matched_tokens > resumed_tokens + PAGE_TOKENS {
            wanted.push((matched_tokens, Reason::Fork));
        }
        wanted.retain(|&(position, _)| (PAGE_TOKENS..=prompt_tokens).contains(&position));
        wanted.iter_mut().for_each(|(position, _)| *position -= *position % PAGE_TOKENS);
        Self(wanted)
    }

    /// For a prompt that goes on from a tail, with its last snapshot at `snapshot_tokens`. If its answer will park
    /// snapshots, that one serves for the prompt's end too while it is near, so that a short turn needs none.
    pub fn behind_tail(
        prompt_tokens: usize,
        turn_boundaries: &[usize],
        snapshot_tokens: usize,
        parks: bool,
    ) -> Self {
        let mut wanted = Self::new(prompt_tokens, turn_boundaries, snapshot_tokens, snapshot_tokens);
        if parks && snapshot_tokens > 0 && prompt_tokens <= snapshot_tokens + NEAR_TOKENS {
            wanted.0.retain(|&(_, reason)| reason != Reason::PromptEnd);
            wanted.0.push((snapshot_tokens, Reason::PromptEnd));
        }
        wanted
    }

    pub fn next_after(&self, position: usize) -> Option<usize> {
        self.0.iter().map(|&(at, _)| at).filter(|&at| at > position).min()
    }

    /// Those that lie between two of these positions, in order.
    pub fn within(&self, Range { start, end }: Range<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(self.next_after(start), |&at| self.next_after(at))
            .take_while(move |&at| at < end)
    }

    pub fn reason_at(&self, position: usize) -> Option<Reason> {
        self.0.iter().filter(|&&(at, _)| at == position).map(|&(_, reason)| reason).max()
    }
}

/// Snapshots of a lower rank are evicted first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// Its conversation has a later snapshot that serves the same purpose.
    Superseded,
    /// At an earlier turn of a conversation that has moved on. It serves a user who edits that turn.
    EarlierTurn,
    Current,
}

struct Snapshot<T> {
    prefix: Prefix,
    pages: usize,
    reason: Reason,
    rank: Rank,
    holder: T,
}

/// The snapshots of one tier, each in a `T`: state slots on the stages, or a block of the parking memory.
pub(crate) struct Snapshots<T> {
    /// By rank, and within a rank least recently used first.
    entries: Vec<Snapshot<T>>,
    /// This many of the last, not counting tails', are *protected*: they are evicted only after all others.
    protected: usize,
}

impl<T> Snapshots<T> {
    pub fn new(protected: usize) -> Self {
        Self { entries: Vec::new(), protected }
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// For each entry, whether it is protected.
    fn protection(&self) -> Vec<bool> {
        let mut are_protected = vec![false; self.entries.len()];
        let best = (0..self.entries.len()).rev().filter(|&index| self.entries[index].reason != Reason::Tail);
        best.take(self.protected).for_each(|index| are_protected[index] = true);
        are_protected
    }

    pub fn holders(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().map(|entry| &entry.holder)
    }

    pub fn unprotected_holders(&self) -> impl Iterator<Item = &T> {
        self.holders()
            .zip(self.protection())
            .filter_map(|(holder, is_protected)| (!is_protected).then_some(holder))
    }

    pub fn get(&self, prefix: Prefix) -> Option<&T> {
        self.entries.iter().find(|entry| entry.prefix == prefix).map(|entry| &entry.holder)
    }

    /// Adds the snapshot at the end of `path`, a sequence's prefixes. There must be none yet.
    pub fn insert(&mut self, path: &[Prefix], reason: Reason, holder: T) {
        let (prefix, pages) = (path[path.len() - 1], path.len());
        self.entries.push(Snapshot { prefix, pages, reason, rank: Rank::Current, holder });
    }

    /// Adds the state of the tail that ends `prefix`. No sequence's path leads through it. It may outlast a current
    /// snapshot only if those `are_parked`, since losing one costs far more.
    pub fn insert_tail(&mut self, prefix: Prefix, holder: T, are_parked: bool) {
        let rank = if are_parked { Rank::Current } else { Rank::EarlierTurn };
        self.place(Snapshot { prefix, pages: usize::MAX, reason: Reason::Tail, rank, holder });
    }

    pub fn remove(&mut self, prefix: Prefix) -> Option<T> {
        self.entries.extract_if(.., |entry| entry.prefix == prefix).next().map(|entry| entry.holder)
    }

    /// Removes the first snapshot whose holder `may_go`, and an unprotected one if it can.
    pub fn evict(&mut self, may_go: impl Fn(&T) -> bool) -> Option<T> {
        let are_protected = self.protection();
        let candidates = (0..self.entries.len()).filter(|&index| may_go(&self.entries[index].holder));
        candidates.min_by_key(|&index| are_protected[index]).map(|index| self.entries.remove(index).holder)
    }

    /// Removes the snapshots whose holders `may_go`, but no tail's.
    pub fn evict_parked(&mut self, may_go: impl Fn(&T) -> bool) {
        self.entries.retain(|entry| entry.reason == Reason::Tail || !may_go(&entry.holder));
    }

    /// Of the snapshots whose holders `may_go`, keeps only the protected ones and the tails' that end a `cached` prefix.
    pub fn trim(&mut self, cached: &HashSet<Prefix>, may_go: impl Fn(&T) -> bool) {
        let mut are_protected = self.protection().into_iter();
        self.entries.retain(|entry| {
            let is_valued = are_protected.next() == Some(true) || entry.reason == Reason::Tail;
            is_valued && cached.contains(&entry.prefix) || !may_go(&entry.holder)
        });
    }

    /// Ranks anew the snapshots along `path`, for a sequence that resumes at its end or takes a snapshot there.
    pub fn rank_along(&mut self, path: &[Prefix], checkpoints: &Checkpoints) {
        let mut along: Vec<_> =
            self.entries.extract_if(.., |entry| path.get(entry.pages - 1) == Some(&entry.prefix)).collect();
        along.sort_by_key(|entry| entry.pages);
        for mut entry in along {
            let wanted = checkpoints.reason_at(entry.pages * PAGE_TOKENS);
            entry.reason = wanted.map_or(entry.reason, |reason| reason.max(entry.reason));
            entry.rank = match entry.reason {
                _ if wanted.is_some() || entry.pages == path.len() => Rank::Current,
                Reason::Fork => Rank::Current,
                Reason::Turn => Rank::EarlierTurn,
                Reason::PromptEnd | Reason::Progress | Reason::Tail => Rank::Superseded,
            };
            self.place(entry);
        }
    }

    /// As the most recently used of its rank.
    fn place(&mut self, entry: Snapshot<T>) {
        self.entries.insert(self.entries.partition_point(|other| other.rank <= entry.rank), entry);
    }
}
