//! Snapshots of recurrent state, or of sliding pages: where a sequence takes them, and which are worth keeping.
//!
//! A KV cache can be cut back to any page, but a recurrent state cannot. So a prompt resumes only where an earlier
//! one left a snapshot, and the skill is to leave one wherever a later prompt is likely to diverge.

use terrace_ids::PAGE_TOKENS;

use crate::pages::Prefix;

/// A chat template ends a prompt with a few tokens that the next turn does not repeat.
const UNREPEATED_TOKENS: usize = 8;
/// The most that an agent's request computes again.
const NEAR_TOKENS: usize = 2 * PAGE_TOKENS;

/// Why a snapshot was taken. A later reason outlasts an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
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
    /// Each checkpoint ends a prefill chunk, so a long history gets only its first turn boundary and its last two.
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

    /// For a prompt that goes on from a tail, with its last snapshot at `snapshot_tokens`. The next prompt will probably
    /// take a tail too. So that snapshot serves for this one's end if it is near, and a short turn is one chunk.
    pub fn behind_tail(prompt_tokens: usize, turn_boundaries: &[usize], snapshot_tokens: usize) -> Self {
        let mut wanted = Self::new(prompt_tokens, turn_boundaries, snapshot_tokens, snapshot_tokens);
        if snapshot_tokens > 0 && prompt_tokens <= snapshot_tokens + NEAR_TOKENS {
            wanted.0.retain(|&(_, reason)| reason != Reason::PromptEnd);
            wanted.0.push((snapshot_tokens, Reason::PromptEnd));
        }
        wanted
    }

    /// The first checkpoint beyond `position`. A recurrent model's chunk ends there, since it keeps only its last state.
    pub fn next_after(&self, position: usize) -> Option<usize> {
        self.0.iter().map(|&(at, _)| at).filter(|&at| at > position).min()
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
    /// The state of a [tail](crate::tails), which saves only the tokens after an earlier snapshot.
    Tail,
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
    /// In the order of eviction: by rank, and within a rank least recently used first.
    entries: Vec<Snapshot<T>>,
}

impl<T> Snapshots<T> {
    pub fn new() -> Self {
        Self { entries: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// How many snapshots come before the `protected` best in the order of eviction. No tail's is among the best.
    pub fn unprotected(&self, protected: usize) -> usize {
        let to_last_tail =
            self.entries.iter().rposition(|entry| entry.rank == Rank::Tail).map_or(0, |at| at + 1);
        self.entries.len().saturating_sub(protected).max(to_last_tail)
    }

    /// In the order of eviction.
    pub fn holders(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().map(|entry| &entry.holder)
    }

    pub fn get(&self, prefix: Prefix) -> Option<&T> {
        self.entries.iter().find(|entry| entry.prefix == prefix).map(|entry| &entry.holder)
    }

    /// Adds the snapshot at the end of `path`, a sequence's prefixes. There must be none yet.
    pub fn insert(&mut self, path: &[Prefix], reason: Reason, holder: T) {
        let (prefix, pages) = (path[path.len() - 1], path.len());
        self.entries.push(Snapshot { prefix, pages, reason, rank: Rank::Current, holder });
    }

    /// Adds the state of the tail that ends `prefix`. No sequence's path leads through it.
    pub fn insert_tail(&mut self, prefix: Prefix, holder: T) {
        self.place(Snapshot {
            prefix,
            pages: usize::MAX,
            reason: Reason::Progress,
            rank: Rank::Tail,
            holder,
        });
    }

    pub fn remove(&mut self, prefix: Prefix) -> Option<T> {
        self.entries.extract_if(.., |entry| entry.prefix == prefix).next().map(|entry| entry.holder)
    }

    /// Removes the first snapshot, in the order of eviction, whose holder `may_go`.
    pub fn evict(&mut self, may_go: impl Fn(&T) -> bool) -> Option<T> {
        let index = self.entries.iter().position(|entry| may_go(&entry.holder))?;
        Some(self.entries.remove(index).holder)
    }

    /// Keeps the snapshots that `stays` accepts. It gets each one's place in the order of eviction too.
    pub fn retain(&mut self, mut stays: impl FnMut(usize, Prefix, &T) -> bool) {
        let mut places = 0..;
        self.entries.retain(|entry| places.next().is_some_and(|at| stays(at, entry.prefix, &entry.holder)));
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
                Reason::PromptEnd | Reason::Progress => Rank::Superseded,
            };
            self.place(entry);
        }
    }

    /// As the most recently used of its rank.
    fn place(&mut self, entry: Snapshot<T>) {
        self.entries.insert(self.entries.partition_point(|other| other.rank <= entry.rank), entry);
    }
}
