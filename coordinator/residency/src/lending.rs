//! Lends the memory of a stage's expert slots to KV pages, recurrent states and a long prompt's workspace.
//!
//! A *loan* is a range of the stage's pool. The slots that it touches are emptied, and stay empty until every loan on
//! them has been returned.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use terrace_ids::{ExpertId, SlotId, WorkerId};

use crate::copies::{Copies, Purpose, Transfer};
use crate::fence::{Fence, Guard};
use crate::placement::{Placement, Slot};
use crate::plan::Tier;

#[derive(Default)]
pub(crate) struct Lending {
    /// The slots, by class, that a loan has asked for and that are not empty yet.
    wanted: BTreeSet<(usize, SlotId)>,
    /// Passes once no window can read an expert in a slot that has been emptied.
    fence: Fence,
}

/// Where an expert goes when its slot is lent.
enum Refuge {
    /// It has a copy in RAM, or there is no room for one and the file must do.
    None,
    Ram(Slot),
    /// A copy under way may leave room in RAM.
    NotYet,
}

impl Lending {
    pub fn lend(&mut self, placement: &mut Placement, stage: usize, range: &Range<u64>) {
        for (class, slot) in placement.slots_in(stage, range) {
            placement.stage_pool(class).loans[usize::from(slot)] += 1;
            self.wanted.insert((class, slot));
        }
    }

    /// Nothing uses the range any more.
    pub fn take_back(&mut self, placement: &mut Placement, stage: usize, range: &Range<u64>) {
        for (class, slot) in placement.slots_in(stage, range) {
            let (pool, index) = (placement.stage_pool(class), usize::from(slot));
            pool.loans[index] -= 1;
            if pool.loans[index] == 0 && std::mem::take(&mut pool.is_lent[index]) {
                pool.free.push(slot);
            }
        }
    }

    /// Whether the memory of every loan may be written.
    pub fn is_settled(&self, copies: &Copies) -> bool {
        copies.windows.unguarded == Some(Guard::Lend)
            || self.wanted.is_empty() && copies.windows.passed(self.fence)
    }

    /// Empties the wanted slots that no copy is using, and tells `evicted` of each expert that leaves.
    pub fn advance(&mut self, copies: &mut Copies, mut evicted: impl FnMut(ExpertId)) {
        let mut saves: BTreeMap<usize, Vec<Transfer>> = BTreeMap::new();
        self.wanted.retain(|&(class, slot)| {
            let (stage, index) = (copies.placement.classes[class].stage, usize::from(slot));
            let pool = copies.placement.pool(class, Tier::Stage);
            let is_wanted = pool.loans[index] > 0 && !pool.is_lent[index];
            let owner = pool.owners[index];
            match owner {
                None if !is_wanted => return false,
                None => {
                    // A slot with no owner that is not free is the target of a copy.
                    let Some(at) = pool.free.iter().position(|&free| free == slot) else { return true };
                    copies.placement.stage_pool(class).free.remove(at);
                }
                Some(expert) if copies.placement.expert(expert).busy => return true,
                Some(expert) if !is_wanted => {
                    // The loan was returned while the expert was being saved, so it stays.
                    copies.leave_ram(expert);
                    // No further event may come that would free its slot in RAM.
                    copies.reclaim();
                    return false;
                }
                Some(expert) => match refuge(copies, expert) {
                    Refuge::NotYet => return true,
                    Refuge::Ram(to) => {
                        saves.entry(stage).or_default().push(Transfer { expert, to, incoming: None });
                        return true;
                    }
                    Refuge::None => {
                        copies.placement.vacate(expert, Tier::Stage);
                        self.fence = copies.hold_refills(WorkerId::Stage(stage));
                        evicted(expert);
                    }
                },
            }
            copies.placement.stage_pool(class).is_lent[index] = true;
            false
        });
        for (stage, transfers) in saves {
            copies.queue(WorkerId::Stage(stage), Purpose::Save, Fence::default(), transfers);
        }
    }
}

/// The spare slots in RAM are left to swaps.
fn refuge(copies: &mut Copies, expert: ExpertId) -> Refuge {
    let state = *copies.placement.expert(expert);
    if state.ram.is_some() || !copies.resident_ram {
        Refuge::None
    } else if copies.placement.room(state.class, Tier::Ram) > 0 {
        copies.placement.claim(expert, Tier::Ram).map_or(Refuge::None, Refuge::Ram)
    } else if copies.may_free_ram() {
        Refuge::NotYet
    } else {
        Refuge::None
    }
}
