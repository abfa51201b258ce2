//! Short cuts for what guests do all the time.
//!
//! Each one either finishes the job or answers `None` with nothing changed, and then the general
//! path takes over. None needs a new plan. They call nothing, so they save no registers.
//!
//! They know two registers of x86 by name, the event select and Intel's fixed counters' control,
//! because asking the family would cost more than all the rest.

use super::{Counters, level_interrupt};
use crate::cpu::Bank;
use crate::domain::Shortcut;
use crate::hardware::Hardware;
use crate::set::{CounterId, CounterSet};
use crate::vcpu::shell::Context;
use crate::vcpu::{SHORT_CUTS, Storage};
use crate::vendor::{ControlId, EventSelect, FixedControl};

impl<S: Storage> Counters<S> {
    /// `counter` is the set of `id` alone. An `id` that no counter can have gives `None`.
    #[inline(always)]
    pub fn read_count_quickly<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        id: CounterId,
        counter: CounterSet,
    ) -> Option<u64> {
        if !SHORT_CUTS || self.plan.in_software.meets(counter) {
            return None;
        }
        let count = *self.registers.counts.0.get(usize::from(id.0))?;
        if self.residency.unread().meets(counter) { self.copy_count(cx, id) } else { Some(count) }
    }

    /// Takes a count from hardware as it is, unless it has wrapped unflagged or may be nudged.
    #[inline(always)]
    pub(super) fn copy_count<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        id: CounterId,
    ) -> Option<u64> {
        let counter = &cx.cpu.layout().counters[id];
        let now = counter.read(cx.hardware) & counter.mask;
        let count = &mut self.registers.counts[id];
        let has_wrapped = now < *count && self.plan.compared.contains(id);
        if has_wrapped || !cx.cpu.nudged().is_empty() {
            core::hint::cold_path();
            return None;
        }
        *count = now;
        cx.cpu.counts().record(id, now);
        Some(now)
    }

    #[inline(always)]
    pub fn write_count_quickly<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        shortcut: &Shortcut,
        count: u64,
    ) -> Option<()> {
        let id = CounterId(shortcut.index);
        let stored = self.registers.counts.0.get_mut(usize::from(id.0))?;
        let counter = &cx.cpu.layout().counters[id];
        // An overflow that only the old count shows must not be lost with it.
        if self.plan.compared.meets(shortcut.counter)
            && (self.plan.in_software.meets(shortcut.counter)
                || counter.read(cx.hardware) & counter.mask < *stored)
        {
            return None;
        }
        *stored = count;
        self.residency.note_nonzero(shortcut.counter);
        if self.residency.resident().meets(shortcut.counter) {
            cx.cpu.counts().write(cx.hardware, id, count);
        }
        Some(())
    }

    /// Changes the event of a prepared counter, or starts or stops it.
    #[inline(always)]
    pub fn write_select_quickly<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        shortcut: &Shortcut,
        select: u64,
    ) -> Option<()> {
        let (id, counter) = (ControlId(shortcut.index), shortcut.counter);
        if !self.plan.quick_selects().meets(counter)
            || !cx.domain.plain_events.has(EventSelect(select))
            || EventSelect::INTERRUPT.is_set(select) != self.programs.interrupting().meets(counter)
        {
            return None;
        }
        // No counter is refused or excluded under this plan, so its select says whether it is enabled.
        let old = core::mem::replace(self.registers.control_mut(id)?, select);
        if EventSelect::ENABLE.is_set(old ^ select) {
            self.set_enabled(self.programs.enabled() ^ counter);
        }
        let physical = cx.cpu.controls();
        physical.update(cx.hardware, id, physical[id].masked(select));
        Some(())
    }

    /// Starts and stops fixed counters that are prepared. It needs so many registers that it would
    /// slow down the other short cuts, so it is tried on the way to the general path.
    #[inline(always)]
    pub fn write_fixed_control_quickly<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        id: ControlId,
        value: u64,
    ) -> Option<()> {
        let (layout, control) = (&cx.domain.layout, FixedControl(value));
        // Only a counter that has run is among these, so its event has passed the filter.
        let ready = self.plan.quick_selects() & layout.fixed;
        if layout.fixed_control != Some(id) || ready.is_empty() || control.has_any_thread() {
            return None;
        }
        let unchanged = ready - (control.interrupting() ^ self.programs.interrupting());
        let enabled = (self.programs.enabled() - layout.fixed) | control.enabled();
        let fits = (control.enabled() - unchanged).is_empty();
        fits.then(|| self.write_under_same_plan(cx, id, value, enabled))
    }

    /// Adds `events` to `counters`, which are counting, if none of them overflows.
    #[inline(always)]
    pub(super) fn credit_quickly<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        counters: CounterSet,
        events: u64,
    ) -> Option<()> {
        let guest = &cx.domain.layout;
        // An overflow that only hardware knows of could have frozen them.
        if cx.shell.freezes()
            || level_interrupt::any_event_can_interrupt(guest)
            || counters.meets(cx.cpu.layout().narrow)
        {
            return None;
        }
        for id in counters.iter() {
            let count = self.read_count_quickly(cx, id, CounterSet::of(id))?;
            count.checked_add(events).filter(|&sum| sum <= guest.counters[id].mask)?;
        }
        if !self.may_be_armed(cx.domain, counters).is_empty() {
            return None;
        }
        for id in counters.iter() {
            let count = &mut self.registers.counts[id];
            *count = count.wrapping_add(events);
            if self.residency.resident().contains(id) {
                cx.cpu.counts().write(cx.hardware, id, *count);
            }
        }
        self.residency.note_nonzero(counters);
        Some(())
    }
}
