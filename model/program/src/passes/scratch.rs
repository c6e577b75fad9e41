//! Lays a pass's values out in one scratch area. Two share bytes if their lifetimes do not meet.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use crate::{HasOperands, Step, ValueId};

const ALIGN_BYTES: usize = 256;

/// Steps that a device runs as one. All their operands are alive throughout.
pub struct Group<'a, S = Step> {
    pub steps: &'a [S],
    /// What the device needs for them beside their operands.
    pub workspace_bytes: usize,
}

#[derive(Debug, Default)]
pub struct ScratchPlan {
    /// By `ValueId`.
    values: Vec<Option<Range<usize>>>,
    /// By group.
    pub workspaces: Vec<Range<usize>>,
    pub bytes: usize,
}

/// Bytes that are needed from one group through another.
struct Need {
    bytes: usize,
    groups: RangeInclusive<usize>,
}

impl ScratchPlan {
    /// The `carried` value outlives the pass, and lies at the start in every plan. A value that one group both
    /// makes and uses up gets no memory: fusing has done away with it.
    pub fn new(
        groups: &[Group<'_, impl HasOperands>],
        carried: Option<ValueId>,
        value_bytes: impl Fn(ValueId) -> usize,
    ) -> Self {
        let mut lifetimes = lifetimes(groups);
        lifetimes.retain(|&value, _| Some(value) != carried);
        let values = lifetimes
            .iter()
            .map(|(&value, groups)| Need { bytes: value_bytes(value), groups: groups.clone() });
        let workspaces = groups
            .iter()
            .enumerate()
            .map(|(at, group)| Need { bytes: group.workspace_bytes, groups: at..=at });
        let carried_bytes = carried.map_or(0, &value_bytes);
        let mut ranges = place(&values.chain(workspaces).collect::<Vec<_>>(), carried_bytes);

        let bytes = ranges.iter().map(|range| range.end).fold(carried_bytes, usize::max);
        let mut plan = Self { values: Vec::new(), workspaces: ranges.split_off(lifetimes.len()), bytes };
        for (value, range) in
            lifetimes.into_keys().zip(ranges).chain(carried.map(|value| (value, 0..carried_bytes)))
        {
            plan.values.resize(plan.values.len().max(value.0 + 1), None);
            plan.values[value.0] = Some(range);
        }
        plan
    }

    /// `None` if the value has no memory in this pass.
    pub fn range(&self, value: ValueId) -> Option<Range<usize>> {
        self.values.get(value.0)?.clone()
    }
}

/// The first and the last group that touch each value which needs memory.
fn lifetimes(groups: &[Group<'_, impl HasOperands>]) -> BTreeMap<ValueId, RangeInclusive<usize>> {
    let mut uses: BTreeMap<ValueId, (RangeInclusive<usize>, bool)> = BTreeMap::new();
    for (at, group) in groups.iter().enumerate() {
        for operand in group.steps.iter().flat_map(HasOperands::operands) {
            let Some(value) = operand.value_read().or(operand.value_written()) else { continue };
            let (groups, is_read) = uses.entry(value).or_insert((at..=at, false));
            *groups = *groups.start()..=at;
            *is_read |= operand.value_read().is_some();
        }
    }
    uses.retain(|_, (groups, is_read)| groups.start() != groups.end() || !*is_read);
    uses.into_iter().map(|(value, (groups, _))| (value, groups)).collect()
}

/// Gives each need, the largest first, the lowest range from `start` on that is free for its whole lifetime.
fn place(needs: &[Need], start: usize) -> Vec<Range<usize>> {
    let mut order: Vec<usize> = (0..needs.len()).filter(|&index| needs[index].bytes > 0).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(needs[index].bytes));
    let mut ranges = vec![0..0; needs.len()];
    for (done, &index) in order.iter().enumerate() {
        let Need { bytes, groups } = &needs[index];
        let meets = |other: &&usize| {
            needs[**other].groups.start() <= groups.end() && groups.start() <= needs[**other].groups.end()
        };
        let mut taken: Vec<_> =
            order[..done].iter().filter(meets).map(|&other| ranges[other].clone()).collect();
        taken.sort_by_key(|range| range.start);
        let mut at = start.next_multiple_of(ALIGN_BYTES);
        for range in taken {
            if at + bytes > range.start {
                at = at.max(range.end.next_multiple_of(ALIGN_BYTES));
            }
        }
        ranges[index] = at..at + bytes;
    }
    ranges
}
