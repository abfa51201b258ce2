//! The physical branch stack, where no VM entry switches it.
//!
//! Recording is on only while a guest runs whose stack is in hardware, and that vCPU reads it back as
//! it leaves. So between vCPUs each register holds what its record says, or else zero, since a deep
//! C-state may clear the stack unseen. A guest gets no path to the stack until all of it is its own.

use super::Cpu;
use super::shared::Shared;
use crate::hardware::{AccessFault, Hardware};
use crate::vendor::{BranchSwitch, Layout, Place, Slot};

/// A value for each slot of branch records.
pub(crate) type BranchValues = [u64; Slot::BRANCHES];

#[derive(Debug)]
pub(super) struct PhysicalBranches {
    held: [Shared<u64>; Slot::BRANCHES],
    /// Until a whole stack has been loaded, the registers may hold anything.
    is_known: Shared<bool>,
}

impl PhysicalBranches {
    pub const fn new() -> Self {
        Self { held: [const { Shared::zero() }; _], is_known: Shared::zero() }
    }

    #[inline]
    fn held(&self, slot: Slot) -> u64 {
        self.held.get(slot.index()).map_or(0, Shared::get)
    }

    #[inline]
    fn record(&self, slot: Slot, value: u64) {
        if let Some(held) = self.held.get(slot.index()) {
            held.set(value);
        }
    }
}

impl Cpu {
    /// Stops whatever recording firmware has left on, and forgets what the stack holds.
    pub(super) fn reset_branches(&self, hardware: &mut impl Hardware) {
        self.branches.is_known.set(false);
        let layout = &self.layout;
        match (layout.branches.switch, layout.branch_block.control()) {
            (Some(BranchSwitch::DebugControl(enable)), _) => {
                let others = hardware.read(layout.debug_control.register) & !enable;
                hardware.write(layout.debug_control.register, others);
            }
            (Some(BranchSwitch::Vmcs), Some(control)) => hardware.write(control.first, 0),
            _ => {}
        }
    }

    /// Makes every register of the stack hold its one of `values`, writing only what must change.
    /// A depth of zero stands for the greatest.
    pub(crate) fn load_branches(&self, hardware: &mut impl Hardware, values: &BranchValues) {
        let (bank, block) = (&self.branches, &self.layout.branch_block);
        let wanted = |slot: Slot| values.get(slot.index()).copied().unwrap_or(0);
        let is_known = bank.is_known.get();
        let slots = |first: Slot, end: usize| (first.0..end as u8).map(Slot);
        let matches = |&slot: &Slot| wanted(slot) != 0 && bank.held(slot) == wanted(slot);

        let (mut depth, mut is_cleared) = (u64::MAX, false);
        if let Some((run, greatest)) =
            block.at(Slot::DEPTH).zip(self.layout.branches.allowed_depths().last())
        {
            depth = Some(wanted(Slot::DEPTH)).filter(|&it| it != 0).unwrap_or(greatest);
            let entries = slots(Slot::FROM, Slot::TOP.index());
            let stale = entries.clone().filter(|&it| wanted(it) == 0 && bank.held(it) != 0);
            is_cleared = !is_known
                || bank.held(Slot::DEPTH) != depth
                || stale.count() > entries.filter(matches).count().saturating_add(1);
            if is_cleared {
                self.write_branch(hardware, Place { run, index: 0 }, depth);
            }
        }

        // One read shows whether a C-state has cleared the stack. It pays if it spares two writes.
        let mut matching = slots(Slot::FROM, Slot::BRANCHES).filter(|it| is_known && matches(it));
        let witness = matching.next().filter(|_| matching.next().is_some());
        let witness = witness.and_then(|slot| block.places().find(|it| it.slot() == slot));
        let is_intact = witness.is_some_and(|it| hardware.read(it.register()) == wanted(it.slot()));

        for run in block.runs().iter().filter(|it| ![Slot::CONTROL, Slot::DEPTH].contains(&it.slot))
        {
            let is_recorded = is_known || (is_cleared && run.slot.is_entry());
            let is_kept = is_intact || run.slot < Slot::FROM;
            for place in run.places().take(depth as usize) {
                let value = wanted(place.slot());
                if !(is_recorded && bank.held(place.slot()) == value && (is_kept || value == 0)) {
                    self.write_branch(hardware, place, value);
                }
            }
        }
        bank.is_known.set(true);
    }

    /// `place` is one of this CPU's own, whose rule keeps any value from faulting.
    #[inline]
    pub(crate) fn write_branch(&self, hardware: &mut impl Hardware, place: Place<'_>, value: u64) {
        hardware.write(place.register(), place.run.rule.writable(value));
        self.branches.record(place.slot(), value);
        if place.slot() == Slot::DEPTH {
            (Slot::FROM.0..Slot::TOP.0).for_each(|slot| self.branches.record(Slot(slot), 0));
        }
    }

    #[inline]
    pub(crate) fn read_branch(&self, hardware: &mut impl Hardware, place: Place<'_>) -> u64 {
        let value = hardware.read(place.register());
        self.branches.record(place.slot(), value);
        value
    }
}

/// Tries the values furthest apart that a load may write. A rule that is too wide for this part
/// would let a guest or a snapshot fault the host.
pub(super) fn test(layout: &Layout, hardware: &mut impl Hardware) -> Result<(), AccessFault> {
    if layout.branches.switch == Some(BranchSwitch::Vmcb) {
        return Ok(());
    }
    let block = &layout.branch_block;
    if let Some(run) = block.at(Slot::DEPTH) {
        // The greatest comes last, and lets every entry be reached.
        layout.branches.allowed_depths().try_for_each(|it| hardware.try_write(run.first, it))?;
    }
    for place in block.places().filter(|place| place.slot() != Slot::DEPTH) {
        let (register, rule) = (place.register(), place.run.rule);
        let sign = (rule.extended >> 1) & !rule.extended;
        hardware.try_read(register)?;
        let extremes = [!place.run.active, !place.run.active & !sign, sign];
        for value in extremes.into_iter().filter(|_| place.index == 0).chain([0]) {
            hardware.try_write(register, rule.writable(value))?;
        }
    }
    Ok(())
}
