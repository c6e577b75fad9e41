//! A stage's residency table, and which of its entries the device's copy lacks.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use terrace_ids::{Place, TableEntry};
use terrace_program::Bank;

pub struct Table {
    banks: Vec<Bank>,
    entries: Vec<TableEntry>,
    /// The experts whose entries have changed since the device was last told.
    stale: Vec<u32>,
    in_file: usize,
    in_ram: usize,
    slot_bytes: usize,
    store_bytes: usize,
}

impl Table {
    /// For consecutive banks. All their experts start in the file.
    pub fn new(banks: &[Bank]) -> Self {
        let entries = vec![TableEntry::default(); banks.iter().map(|bank| bank.experts).sum()];
        Self {
            banks: banks.to_vec(),
            in_file: entries.len(),
            in_ram: 0,
            entries,
            stale: Vec::new(),
            slot_bytes: 0,
            store_bytes: 0,
        }
    }

    /// Sets the sizes of the memory that places must lie in.
    pub fn set_bounds(&mut self, slot_bytes: usize, store_bytes: usize) {
        (self.slot_bytes, self.store_bytes) = (slot_bytes, store_bytes);
    }

    /// An expert's index among the entries, if it is this stage's.
    fn index(&self, expert: usize) -> Option<usize> {
        expert
            .checked_sub(self.banks.first()?.expert_numbers().start)
            .filter(|&index| index < self.entries.len())
    }

    /// Panics if the expert is another stage's.
    pub fn entry(&self, expert: usize) -> TableEntry {
        self.entries[self.index(expert).expect("the expert is this stage's")]
    }

    /// Whether a blob of `bytes` at this place lies inside its memory. The peer checks its own slots.
    fn holds(&self, place: u32, bytes: usize) -> bool {
        match Place::from_word(place) {
            Place::Slot(offset) => offset as usize + bytes <= self.slot_bytes,
            Place::Ram(offset) => offset as usize + bytes <= self.store_bytes,
            Place::File | Place::Peer(_) => true,
        }
    }

    /// How many experts are in the file, and how many in RAM.
    pub fn off_card(&self) -> (usize, usize) {
        (self.in_file, self.in_ram)
    }

    pub fn apply(&mut self, changes: &[terrace_protocol::TableEntry]) -> Result<()> {
        for &terrace_protocol::TableEntry { expert, now, next, round } in changes {
            let index = self
                .index(expert as usize)
                .with_context(|| format!("expert {expert} belongs to another stage"))?;
            let bytes = self.banks[index / self.banks[0].experts].layout.bytes;
            ensure!(
                self.holds(now, bytes) && self.holds(next, bytes),
                "expert {expert} lies outside its memory"
            );
            let old = std::mem::replace(&mut self.entries[index], TableEntry { now, next, round });
            for (word, step) in [(old.now, -1), (now, 1)] {
                match Place::from_word(word) {
                    Place::File => self.in_file = self.in_file.strict_add_signed(step),
                    Place::Ram(_) => self.in_ram = self.in_ram.strict_add_signed(step),
                    Place::Slot(_) | Place::Peer(_) => {}
                }
            }
            self.stale.push(expert);
        }
        Ok(())
    }

    /// What the device must change before the next pass.
    pub fn take_changes(&mut self) -> Vec<(u32, TableEntry)> {
        let stale = BTreeSet::from_iter(self.stale.drain(..));
        stale.into_iter().map(|expert| (expert, self.entry(expert as usize))).collect()
    }
}

#[cfg(test)]
mod tests {
    use terrace_format::{ExpertLayout, Shape, TensorType};

    use super::*;

    /// Of one bank, whose experts take 2,048 bytes each.
    fn table_of(index: usize, experts: usize) -> Table {
        let shape = Shape { ty: TensorType::Q8_0, rows: 16, cols: 32 };
        let mut table = Table::new(&[Bank {
            index,
            layer: index,
            experts,
            layout: ExpertLayout::new(shape, shape, shape),
        }]);
        table.set_bounds(2048, 4096);
        table
    }

    fn change(expert: u32, place: Place) -> terrace_protocol::TableEntry {
        terrace_protocol::TableEntry { expert, now: place.word(), next: 0, round: 0 }
    }

    #[test]
    fn the_last_change_wins_and_is_sent_once() {
        let mut table = table_of(1, 4);
        table
            .apply(&[change(5, Place::Ram(0)), change(6, Place::Ram(1024)), change(5, Place::Slot(0))])
            .unwrap();
        let sent: Vec<_> = table
            .take_changes()
            .iter()
            .map(|(expert, entry)| (*expert, Place::from_word(entry.now)))
            .collect();
        assert_eq!(sent, [(5, Place::Slot(0)), (6, Place::Ram(1024))]);
        assert_eq!(table.off_card(), (2, 1));
        assert_eq!(table.take_changes(), []);
        for wrong in [
            change(8, Place::File),
            change(3, Place::File),
            change(5, Place::Slot(1024)),
            change(5, Place::Ram(3072)),
        ] {
            assert!(table.apply(&[wrong]).is_err());
        }
    }
}
