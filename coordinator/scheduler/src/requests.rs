//! The requests that run and those that wait: admission, preemption, and the KV pages and state slots that they hold.
//!
//! An earlier request always has the better claim. A later one runs before it only with what it cannot use yet, and is
//! preempted as soon as it can. So a small request need not wait behind a large one, and neither starves.

use std::collections::BTreeMap;

use terrace_ids::{PAGE_TOKENS, PageId};
use terrace_interface::RequestCounts;
use terrace_protocol::Parked;

use crate::embeddings::Embeddings;
use crate::pages::{BlockTable, PagePool};
use crate::parking::Parking;
use crate::pipeline::Scheduled;
use crate::segments::Segments;
use crate::sequence::Sequence;
use crate::snapshots::Checkpoints;
use crate::states::StatePool;
use crate::tails::{Tail, Tails};
use crate::{RequestId, Settings};

pub(crate) struct Requests {
    pub running: BTreeMap<RequestId, Sequence>,
    waiting: BTreeMap<RequestId, Sequence>,
    pub pool: PagePool<PageId>,
    pub states: StatePool,
    pub parking: Parking,
    tails: Tails,
    pub embeddings: Embeddings,
    pub counts: RequestCounts,
    parallel: usize,
    /// Something has changed that may let a waiting request start. Finding out hashes every waiting prompt.
    may_admit: bool,
}

/// Whether the next window can be planned.
pub(crate) enum Room {
    Enough,
    /// Not until a window in flight retires, or parking lets go of some pages.
    Soon,
    /// Not until this request, the latest that runs, is preempted.
    Without(RequestId),
}

/// Where a waiting sequence can resume, by the two tiers of the prefix cache.
struct Resumption {
    /// The cached pages on the stages that it can use as they are.
    shared: BlockTable<PageId>,
    /// If the parking memory takes it further, up to how many pages.
    parked_pages: Option<usize>,
    /// Or else the tail that does, whose page is the last of `shared`.
    tail: Option<Tail>,
    /// The tokens that it need not compute.
    cached_tokens: usize,
    checkpoints: Checkpoints,
}

impl Requests {
    pub fn new(settings: &Settings) -> Self {
        Self {
            running: BTreeMap::new(),
            waiting: BTreeMap::new(),
            pool: PagePool::on_stages(settings),
            states: StatePool::new(settings),
            parking: Parking::new(settings),
            tails: Tails::new(settings),
            embeddings: Embeddings::new(settings),
            counts: RequestCounts::default(),
            parallel: settings.parallel,
            may_admit: false,
        }
    }

    pub fn count(&self) -> usize {
        self.running.len() + self.waiting.len()
    }

    pub fn ids(&self) -> Vec<RequestId> {
        self.running.keys().chain(self.waiting.keys()).copied().collect()
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut Sequence> {
        self.may_admit |= self.waiting.contains_key(&id);
        self.running.get_mut(&id).or_else(|| self.waiting.get_mut(&id))
    }

    pub fn enqueue(&mut self, sequence: Sequence) {
        self.waiting.insert(sequence.id, sequence);
        self.may_admit = true;
    }

    /// Gives each running request, oldest first, the pages for the tokens that it has, and then starts waiting ones.
    pub fn make_room(&mut self) -> Room {
        let has_room = |sequence: &mut Sequence| {
            let end = sequence.known_end();
            self.pool.grow(&mut sequence.table, end) == end
        };
        let must_preempt = if self.running.values_mut().all(has_room) {
            self.admit()
        } else if self.pool.is_retiring() || self.parking.is_busy() {
            return Room::Soon;
        } else {
            true
        };
        self.running.keys().next_back().filter(|_| must_preempt).map_or(Room::Enough, |&id| Room::Without(id))
    }

    /// Starts each waiting request, oldest first, that has a place and pages for all its tokens. True if one lacks
    /// them only because later requests run.
    fn admit(&mut self) -> bool {
        if !self.may_admit {
            return false;
        }
        for id in self.waiting.keys().copied().collect::<Vec<_>>() {
            let (sequence, earlier) = (&self.waiting[&id], self.running.range(..id));
            if earlier.clone().count() == self.parallel {
                break;
            }
            let resumption = self.resumption(sequence);
            let (tokens, shared) = (sequence.tokens.len(), &resumption.shared);
            if sequence.checks.has_job()
                || !self.pool.would_fit(tokens, shared, earlier.map(|(_, other)| &other.table))
            {
                continue;
            }
            let all = self.running.values().map(|other| &other.table);
            if self.running.len() == self.parallel || !self.pool.would_fit(tokens, shared, all) {
                return true;
            }
            if self.start(id, resumption).is_none() {
                // A window in flight or a copy still holds what it needs, and no later request may take that.
                return false;
            }
        }
        self.may_admit = false;
        false
    }

    fn resumption(&self, sequence: &Sequence) -> Resumption {
        let skippable = sequence.segments().before(sequence.next_row());
        let (mut shared, parked) = (self.pool.cached(skippable), self.parking.find(skippable));
        let on_stages = self.states.reusable_pages(&shared.prefixes);
        let pages = on_stages.max(parked.reusable_pages);
        let (prompt_tokens, turns) = (sequence.prompt_tokens(), &sequence.turn_boundaries);
        let (cached_tokens, has_states) = (pages * PAGE_TOKENS, self.states.has_states());
        if let Some(tail) = self.tails.find(skippable, &shared.prefixes, &self.pool, &self.states) {
            let wanted =
                || Checkpoints::behind_tail(prompt_tokens, turns, cached_tokens, self.tails.has_parking);
            let checkpoints = has_states.then(wanted).unwrap_or_default();
            // It must not skip a snapshot that later prompts will need.
            if (cached_tokens..checkpoints.next_after(cached_tokens).unwrap_or(usize::MAX))
                .contains(&tail.end)
            {
                shared.pages.push(tail.page);
                let cached_tokens = tail.end;
                return Resumption {
                    shared,
                    parked_pages: None,
                    tail: Some(tail),
                    cached_tokens,
                    checkpoints,
                };
            }
        }
        let matched_tokens = shared.pages.len().max(parked.matched_pages) * PAGE_TOKENS;
        let wanted = || Checkpoints::new(prompt_tokens, turns, cached_tokens, matched_tokens);
        let checkpoints = has_states.then(wanted).unwrap_or_default();
        shared.pages.truncate(pages);
        shared.prefixes.truncate(pages);
        let parked_pages = (pages > on_stages).then_some(pages);
        Resumption { shared, parked_pages, tail: None, cached_tokens, checkpoints }
    }

    /// Moves a request from waiting to running. `None` if its pages or its state slots are not free yet.
    fn start(&mut self, id: RequestId, resumption: Resumption) -> Option<()> {
        let Resumption { shared, parked_pages, tail, cached_tokens, checkpoints } = resumption;
        let restored_slots = parked_pages.map_or(0, |pages| self.states.state_slots(pages * PAGE_TOKENS));
        if !self.states.can_take(restored_slots) {
            return None;
        }
        let table = self.pool.allocate(self.waiting[&id].tokens.len(), shared)?;
        let mut sequence = self.waiting.remove(&id)?;
        (sequence.committed_tokens, sequence.table) = (table.prefixes.len() * PAGE_TOKENS, table);
        if sequence.unreported_cached_tokens.is_none() {
            sequence.unreported_cached_tokens = Some(cached_tokens);
            self.counts.prompt_tokens += sequence.tokens.len() as u64;
            self.counts.cached_tokens += cached_tokens as u64;
            sequence.checkpoints = checkpoints;
        }
        self.states.snapshots.rank_along(&sequence.table.prefixes, &sequence.checkpoints);
        if let Some(pages) = parked_pages {
            sequence.state = (0..restored_slots).filter_map(|_| self.states.take()).collect();
            self.parking.restore(&mut sequence, pages, &mut self.pool);
        } else if let Some(tail) = tail {
            sequence.committed_tokens = tail.end;
            sequence.state = self.tails.take(tail, &mut self.pool, &mut self.states);
        } else {
            sequence.state = self.states.snapshots.get(sequence.table.prefix()).cloned().unwrap_or_default();
        }
        self.running.insert(id, sequence);
        Some(())
    }

    /// Commits the tokens of `scheduled` before `end`, offers them to later requests, and writes them through to the
    /// parking memory. It stops at each checkpoint on the way, since a chunk may pass several.
    pub fn commit(&mut self, scheduled: &Scheduled, end: usize) {
        while let Some(sequence) = self.running.get_mut(&scheduled.request) {
            let stop =
                sequence.checkpoints.next_after(sequence.committed_tokens).map_or(end, |next| next.min(end));
            sequence.commit(scheduled, stop, &self.states);
            self.publish(scheduled.request);
            self.park(scheduled);
            if stop == end {
                break;
            }
        }
    }

    /// Adds what a running request has committed to the prefix cache. For a model with a state that happens only at a
    /// checkpoint, since pages are of no use without the state after them.
    fn publish(&mut self, id: RequestId) {
        let Some(sequence) = self.running.get_mut(&id) else { return };
        let checkpoint = sequence.checkpoints.reason_at(sequence.committed_tokens);
        if self.states.has_states() && checkpoint.is_none() {
            return;
        }
        let segments = Segments { tokens: &sequence.tokens, pictures: &sequence.pictures };
        self.pool.publish(&mut sequence.table, segments.before(sequence.committed_tokens));
        if let Some(reason) = checkpoint.filter(|_| !sequence.state.is_empty()) {
            self.states.snapshot(&sequence.table.prefixes, &sequence.checkpoints, reason, &sequence.state);
        }
        // A waiting request with the same prompt needs fewer pages now.
        self.may_admit |= sequence.committed_tokens <= sequence.prompt_tokens();
    }

    fn park(&mut self, scheduled: &Scheduled) {
        let Some(sequence) = self.running.get_mut(&scheduled.request) else { return };
        let state = scheduled.kept_state(sequence.committed_tokens / PAGE_TOKENS * PAGE_TOKENS, &self.states);
        self.parking.save(sequence, state, &mut self.pool);
    }

    /// Takes a stage's answer to a `Park`. A request whose restore has landed everywhere can run. Once a state has been
    /// copied everywhere, this returns its last slot.
    pub fn parked(&mut self, stage: usize, Parked { id, failed }: Parked) -> Option<u32> {
        let slot = self.parking.state_of(id);
        if !self.parking.settle(stage, id, failed, &mut self.pool) {
            return None;
        }
        if let Some((&request, sequence)) =
            self.running.iter_mut().find(|(_, sequence)| sequence.host.restoring == Some(id))
        {
            sequence.host.restoring = None;
            self.may_admit = true;
            self.publish(request);
        }
        slot
    }

    /// Takes a running request's pages out of both tiers of the prefix cache.
    pub fn unpublish(&mut self, id: RequestId) {
        if let Some(sequence) = self.running.get(&id) {
            self.pool.unpublish(&sequence.table);
            self.parking.unpublish(&sequence.host.table);
        }
    }

    /// Frees the state slots that requests hold while their grammars are at work, if the others need them. Those
    /// requests will run the same few tokens again.
    pub fn reclaim_state_slots(&mut self) {
        let checking = self.running.values().filter(|sequence| sequence.checks.are_pending()).count();
        if checking > 0 && self.states.available() < self.running.len() - checking {
            let at_work = self.running.values_mut().filter(|sequence| sequence.checks.has_job());
            at_work.for_each(|sequence| sequence.checks.drop_windows());
        }
    }

    /// For a request that is about to end, and not by a fault: its conversation's next prompt may go on from there.
    pub fn keep_tail(&mut self, id: RequestId) {
        if let Some(sequence) = self.running.get_mut(&id) {
            self.tails.keep(sequence, &mut self.pool, &mut self.states);
        }
    }

    /// Takes a request out, whether it runs or waits. Its pages come free when its last window has retired.
    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        self.may_admit = true;
        let Some(mut sequence) = self.running.remove(&id) else { return self.waiting.remove(&id) };
        self.pool.release_after(std::mem::take(&mut sequence.table), sequence.last_window);
        self.parking.release(std::mem::take(&mut sequence.host).table);
        (sequence.committed_tokens, sequence.state) = (0, Vec::new());
        sequence.checks.drop_windows();
        Some(sequence)
    }

    /// Takes a request's pages away. It waits again, and then replays what no cache has.
    pub fn preempt(&mut self, id: RequestId) {
        self.remove(id).into_iter().for_each(|sequence| self.enqueue(sequence));
    }
}
