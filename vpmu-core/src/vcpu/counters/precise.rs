//! PEBS: counters whose overflow makes the processor write a record, and reload them from memory.
//!
//! Its registers are ordinary controls of a monitor, the [buffer](DebugStore::BUFFER). So they reach
//! hardware only while the guest uses them, are wiped before another owner counts, and the buffer's
//! interrupt takes the path of any overflow. The plan runs that monitor only where VM entry and exit
//! switch the global control, which is why no record is made while the host runs.
//!
//! What is left is that only hardware can finish such an overflow, and that it knows of no offset.

use super::Counters;
use crate::domain::Domain;
use crate::hardware::Hardware;
use crate::set::{ControlSet, CounterId, CounterSet};
use crate::vcpu::Storage;
use crate::vcpu::shell::{Context, Shell};
use crate::vendor::{ControlId, DebugStore};

/// A record follows its overflow within a few events.
const EVENTS_UNTIL_RECORD: u64 = 256;

impl<S: Storage> Counters<S> {
    #[inline]
    fn running_debug_store(&self, domain: &Domain) -> Option<&'static DebugStore> {
        let is_on = S::HAS_FACILITIES && self.programs.enabled().contains(DebugStore::BUFFER);
        domain.layout.debug_store.filter(|_| is_on)
    }

    /// The counters that are set to write records.
    #[inline]
    pub fn precise(&self, domain: &Domain) -> CounterSet {
        let store = self.running_debug_store(domain);
        store.map_or(CounterSet::EMPTY, |store| self.asked_for_records(domain, store))
    }

    fn asked_for_records(&self, domain: &Domain, store: &DebugStore) -> CounterSet {
        domain.layout.counters_in(self.registers.control(store.enable))
    }

    /// Whether its records would copy the physical branch stack.
    #[inline]
    pub fn copies_branches(&self, domain: &Domain) -> bool {
        self.running_debug_store(domain).is_some_and(
            |DebugStore { copies_branches: bits, .. }| {
                self.registers.control(bits.control) & bits.mask != 0
            },
        )
    }

    /// Before a write of control `id`. If that can change which counters are precise, the overflows
    /// so far must be told from the later ones.
    #[inline]
    pub fn sort_overflows_before<H: Hardware>(&mut self, cx: &mut Context<'_, H>, id: ControlId) {
        let layout = &cx.domain.layout;
        if S::HAS_FACILITIES && layout.controls[id].counters.meets(layout.buffer) {
            self.collect_overflows(cx);
        }
    }

    /// After a change of the status.
    #[inline]
    pub fn follow_status(&mut self, shell: &Shell, domain: &Domain) {
        for flags in self.precise_flags.as_mut() {
            *flags &= domain.layout.counters_in(shell.status());
        }
    }

    /// As hardware's flags of the `flagged` counters move into software.
    #[inline]
    pub(super) fn note_precise_flags(&mut self, domain: &Domain, flagged: CounterSet) {
        let precise = self.precise(domain);
        self.precise_flags.as_mut().iter_mut().for_each(|flags| *flags |= flagged & precise);
    }

    /// Before an entry: a reload would put the guest's own value in hardware.
    #[inline]
    pub fn remove_precise_offsets<H: Hardware>(&mut self, cx: &mut Context<'_, H>) {
        let offset = self.precise(cx.domain) & self.residency.offset();
        if !offset.is_empty() {
            self.collect_overflows(cx);
            self.install_counts(cx, offset);
        }
    }

    /// Credits `counters`, which are precise, but only up to the last event before their overflow.
    /// Hardware then counts that one, and makes the record.
    pub(super) fn credit_short_of_overflow(
        &mut self,
        domain: &Domain,
        counters: CounterSet,
        events: u64,
    ) {
        for id in counters.iter() {
            let count = &mut self.registers.counts[id];
            *count = count.saturating_add(events).min(domain.layout.counters[id].mask);
        }
    }

    /// Ends a save, once counts and flags are in software. A counter that has just wrapped may be
    /// armed for a record, which must not be made for the next guest. It would then never be
    /// reloaded, so it goes back to just before its overflow.
    pub fn disarm_records<H: Hardware>(&mut self, cx: &mut Context<'_, H>) {
        let Some(store) = self.running_debug_store(cx.domain) else { return };
        let armed = self.may_be_armed(cx.domain, self.residency.prepared());
        if !armed.is_empty() {
            let physical = cx.cpu.controls();
            physical.set_live(cx.hardware, physical.live() - ControlSet::of(store.enable));
            self.rewind(cx.shell, cx.domain, armed);
        }
    }

    /// Those of `counters` that may be armed for a record, by their counts, which are up to date.
    #[inline]
    pub(super) fn may_be_armed(&self, domain: &Domain, counters: CounterSet) -> CounterSet {
        let has_just_wrapped = |&id: &CounterId| self.registers.counts[id] < EVENTS_UNTIL_RECORD;
        (self.precise(domain) & counters).iter().filter(has_just_wrapped).collect()
    }

    /// Undoes the overflow of counters that may be `armed`, and that hardware is about to forget.
    /// Their flags are in software.
    pub(super) fn rewind(&mut self, shell: &mut Shell, domain: &Domain, armed: CounterSet) {
        let flagged = self.precise_flags.as_ref().first().copied().unwrap_or_default();
        // A counter that interrupts by itself is left to the guest's handler.
        let unserved = (armed & flagged) - self.programs.interrupting();
        self.credit_short_of_overflow(domain, unserved, u64::MAX);
        shell.set_status(domain, shell.status() & !domain.layout.bits_of(unserved));
        self.follow_status(shell, domain);
    }

    /// Makes no more records until the guest next writes one of the buffer's controls.
    pub fn refuse_records(&mut self, shell: &mut Shell, domain: &Domain) {
        self.programs = self.programs.refusing(domain.layout.buffer);
        self.newly_refused |= domain.layout.buffer;
        shell.invalidate_plan();
    }

    /// Embedders know no monitor, so its refusal is told as that of the counters that it serves.
    #[inline]
    pub fn name_refused_records(&mut self, domain: &Domain) {
        if self.newly_refused.meets(domain.layout.buffer)
            && let Some(store) = domain.layout.debug_store
        {
            self.newly_refused -= domain.layout.buffer;
            self.newly_refused |= self.asked_for_records(domain, store);
        }
    }
}
