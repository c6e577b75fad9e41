//! Who computes which of a bank's picked experts, and which misses to announce for the next bank.
//!
//! This is the policy of every device. `host` runs this code. A card runs it as the kernel `dispatch`, which the tests
//! hold to the same orders and forecasts.

use std::cmp::Reverse;

use terrace_board::{FORECAST_EXPERTS, Job};
use terrace_ids::{Helper, Place, TableEntry};

use crate::{Costs, Counters, Prefetching, StageWork, Staged};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Owner {
    /// The stage, from its slots.
    #[default]
    Hit,
    /// The stage, from the store.
    Pulled,
    /// The stage, from a staging buffer, once the load of this number is there. A prefetch is there already, as load 0.
    Staged(u32),
    Helper(Helper),
}

impl Owner {
    /// The index of its `WorkList`. The helpers' come first.
    pub fn list(self) -> usize {
        match self {
            Self::Helper(helper) => helper as usize,
            _ => Helper::ALL.len(),
        }
    }
}

/// As in `terrace_board::Order`.
#[derive(Default)]
pub struct WorkList {
    pub jobs: Vec<Job>,
    pub pairs: Vec<u32>,
}

/// What becomes of the misses that a forecast names.
pub struct ExpectedMisses {
    /// The places that the cpu-worker hears of.
    pub announced: Vec<u32>,
    /// The experts that the stage copies, with their offsets in the store.
    pub prefetched: Vec<(usize, u64)>,
}

impl ExpectedMisses {
    /// Given a bank's table, and which of its experts the forecast names. The highest are copied, as many as the link has
    /// time for beside the current bank's work.
    pub fn new(
        table: &[TableEntry],
        is_named: impl Fn(usize) -> bool,
        prefetching: Prefetching,
        current: &Dispatch,
    ) -> Self {
        let miss = |(expert, entry): (usize, &TableEntry)| match Place::from_word(entry.now) {
            Place::Ram(offset) if is_named(expert) && entry.round == 0 => Some((expert, offset)),
            _ => None,
        };
        let mut misses = Vec::from_iter(table.iter().enumerate().filter_map(miss));
        let copied = prefetching.count(
            misses.len(),
            current.stage_work(),
            current.owned_by(Owner::Helper(Helper::Cpu)),
        );
        let prefetched = misses.drain(misses.len() - copied..).rev().collect();
        let announced = misses.iter().take(FORECAST_EXPERTS).map(|&(expert, _)| table[expert].now).collect();
        Self { announced, prefetched }
    }
}

/// One bank's division of work. Its buffers serve the next bank too.
#[derive(Default)]
pub struct Dispatch {
    /// By `Owner::list`.
    pub lists: [WorkList; Helper::ALL.len() + 1],
    /// By expert. Meaningful for those that were picked.
    pub owners: Vec<Owner>,
    /// The picked experts, in ascending order.
    picked: Vec<Job>,
    /// By expert: where its next pair goes in its list.
    cursors: Vec<u32>,
}

impl Dispatch {
    /// Counts each expert's tokens into `uses`, and gives it to whoever has it. `picks` has the expert of each pair.
    /// `locate` is called once for each picked expert, and gives its place, and where it is staged if it is.
    pub fn locate(
        &mut self,
        picks: impl Iterator<Item = u32>,
        uses: &mut [u32],
        mut locate: impl FnMut(usize) -> (u32, Staged),
    ) {
        uses.fill(0);
        picks.for_each(|expert| uses[expert as usize] += 1);
        self.owners.resize(uses.len(), Owner::default());
        self.picked.clear();
        for (expert, &count) in uses.iter().enumerate().filter(|(_, count)| **count > 0) {
            let (place, staged) = locate(expert);
            let (owner, place) = match Place::from_word(place) {
                Place::Slot(_) => (Owner::Hit, place),
                Place::Peer(_) => (Owner::Helper(Helper::Peer), place),
                _ if staged.place != 0 => (Owner::Staged(staged.load), staged.place),
                Place::Ram(_) | Place::File => (Owner::Helper(Helper::Cpu), place),
            };
            self.picked.push(Job { expert: expert as u32, place, first: 0, count });
            self.owners[expert] = owner;
        }
    }

    /// In a small window, the stage takes some misses back from the cpu-worker and *pulls* them, or reads them in place:
    /// the busiest of those at an offset in the store that `can_pull`. The cpu-worker warms a forecast from its lowest
    /// expert up, so among equals the highest go first.
    pub fn choose_pulls(&mut self, costs: Costs, can_pull: impl Fn(u64) -> bool) {
        let is_pullable =
            |job: &&Job| matches!(Place::from_word(job.place), Place::Ram(offset) if can_pull(offset));
        let mut misses = Vec::from_iter(self.picked.iter().rev().filter(is_pullable));
        misses.sort_by_key(|job| Reverse(job.count));
        let pulls =
            costs.for_the_link(&Vec::from_iter(misses.iter().map(|job| job.count)), self.stage_work());
        for job in &misses[..pulls] {
            self.owners[job.expert as usize] = Owner::Pulled;
        }
    }

    fn owned_by(&self, owner: Owner) -> usize {
        self.picked.iter().filter(|job| self.owners[job.expert as usize] == owner).count()
    }

    /// In a small window. Unlike a card's, the prefetches of `host` have always landed.
    fn stage_work(&self) -> StageWork {
        let [hits, landed, copies] =
            [Owner::Hit, Owner::Staged(0), Owner::Pulled].map(|owner| self.owned_by(owner));
        StageWork { experts: hits + landed + copies, landed, copies }
    }

    /// What this exchange adds to `Counters::timed_hits`.
    pub fn hits_to_time(&self) -> u32 {
        let StageWork { experts, copies, .. } = self.stage_work();
        if self.owned_by(Owner::Helper(Helper::Cpu)) > 0 && copies == 0 { experts as u32 } else { 0 }
    }

    /// Makes each owner's list.
    pub fn list(&mut self, picks: impl Iterator<Item = u32>) {
        self.cursors.resize(self.owners.len(), 0);
        for list in &mut self.lists {
            list.jobs.clear();
            list.pairs.clear();
        }
        for job in &self.picked {
            let list = &mut self.lists[self.owners[job.expert as usize].list()];
            let first = list.pairs.len() as u32;
            self.cursors[job.expert as usize] = first;
            list.jobs.push(Job { first, ..*job });
            list.pairs.resize((first + job.count) as usize, 0);
        }
        for (pair, expert) in (0..).zip(picks) {
            let cursor = &mut self.cursors[expert as usize];
            self.lists[self.owners[expert as usize].list()].pairs[*cursor as usize] = pair;
            *cursor += 1;
        }
    }

    pub fn count_into(&self, counters: &mut Counters) {
        for job in &self.picked {
            let owner = self.owners[job.expert as usize];
            match owner {
                Owner::Hit => counters.hits += job.count,
                Owner::Helper(Helper::Peer) => counters.peer_hits += job.count,
                _ => counters.misses += job.count,
            }
            counters.pulled_experts += u32::from(owner == Owner::Pulled);
            counters.prefetched_experts += u32::from(owner == Owner::Staged(0));
            if owner == Owner::Helper(Helper::Cpu) {
                counters.cpu_experts += 1;
                counters.cpu_pairs += job.count;
            }
            counters.file_reads += u32::from(Place::from_word(job.place) == Place::File);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pair_goes_to_the_one_owner_of_its_expert() {
        let places =
            [Place::Slot(0), Place::Ram(0), Place::Ram(1024), Place::Peer(0), Place::File, Place::Ram(2048)];
        let picks = [5, 0, 2, 1, 3, 0, 4, 2, 6, 1].into_iter();
        let (mut dispatch, mut uses, mut counters) = (Dispatch::default(), [9; 8], Counters::default());
        dispatch.locate(picks.clone(), &mut uses, |expert| match places.get(expert) {
            Some(place) => (place.word(), Staged::default()),
            None => (Place::File.word(), Staged { place: Place::Slot(0).word(), load: 3 }),
        });
        dispatch.choose_pulls(Costs::of_share(0.5), |offset| offset <= 1024);
        dispatch.list(picks);
        dispatch.count_into(&mut counters);

        assert_eq!(uses, [2, 2, 2, 1, 1, 1, 1, 0]);
        assert_eq!(
            [0, 2, 6].map(|expert| dispatch.owners[expert]),
            [Owner::Hit, Owner::Pulled, Owner::Staged(3)]
        );
        let pairs = dispatch.lists.each_ref().map(|list| &list.pairs[..]);
        assert_eq!(pairs, [&[3, 9, 6, 0][..], &[4], &[1, 5, 2, 7, 8]]);
        assert_eq!(
            dispatch.lists[0].jobs[1],
            Job { expert: 4, place: Place::File.word(), first: 2, count: 1 }
        );
        assert_eq!((counters.hits, counters.peer_hits, counters.misses), (2, 1, 7));
        assert_eq!((counters.cpu_experts, counters.pulled_experts, counters.file_reads), (3, 1, 1));
    }
}
