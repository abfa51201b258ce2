//! Events that hardware did not see: emulated instructions, or everything, without a PMU.

use core::ops::Deref;

use super::shell::News;
use super::{Counting, SHORT_CUTS, Storage, Vcpu};
use crate::cpu::Cpu;
use crate::domain::Domain;
use crate::error::Misuse;
use crate::event::{Event, NamedEvent, Ring};
use crate::hardware::Hardware;
use crate::set::{CounterId, CounterSet};

impl<D: Deref<Target = Domain>, S: Storage> Vcpu<D, S> {
    /// Counts `count` occurrences of `event` in `ring`, with overflows as hardware would have them.
    ///
    /// Overflows within one call make one interrupt; [`Self::until_interrupt`] says where to split.
    /// A counter that counts cycles by a threshold or an edge is never credited.
    #[inline(never)]
    pub fn credit(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        event: Event,
        ring: Ring,
        count: u64,
    ) -> Result<(), Misuse> {
        let mut this = self.on(cpu, hardware)?;
        let (domain, privilege) = (this.cx.domain, this.cx.shell.mode().privilege_of(ring));
        this.counters.credit(&mut this.cx, count, |counters, among| {
            counters.counting_event(domain, among, event, privilege)
        });
        this.replan_if_needed();
        Ok(())
    }

    /// Counts an instruction that the hypervisor has finished for the guest, which hardware does not.
    ///
    /// Call it once the instruction has taken effect, and not if it faulted. The place where the
    /// hypervisor moves a guest past an instruction will do: the first call after an `emulate_*` in
    /// the same exit is taken to mean that one's instruction, which has been counted. That does not
    /// apply on a [software](Cpu::software) CPU, which may run many instructions with no entry.
    #[inline]
    pub fn credit_instruction(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        ring: Ring,
    ) -> Result<(), Misuse> {
        self.on(cpu, hardware)?;
        let is_counted = self.shell.news.contains(News::INSTRUCTION_COUNTED) && !cpu.is_software();
        self.shell.news.remove(News::INSTRUCTION_COUNTED);
        if is_counted { Ok(()) } else { self.count_instruction(cpu, hardware, ring) }
    }

    #[inline(always)]
    pub(super) fn count_instruction(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        ring: Ring,
    ) -> Result<(), Misuse> {
        if self.counters.are_all_off() || SHORT_CUTS && self.shell.has_all_switched_off() {
            return Ok(());
        }
        match self.domain.model.event(NamedEvent::Instructions) {
            Some(event) if self.counters.may_count_instructions(&self.domain, event) => {
                self.credit(cpu, hardware, event, ring, 1)
            }
            _ => Ok(()),
        }
    }

    /// Counts `count` of its own event on one counter, if that is counting.
    pub fn credit_counter(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        counter: CounterId,
        count: u64,
    ) -> Result<(), Misuse> {
        let mut this = self.on(cpu, hardware)?;
        let chosen = CounterSet::of(counter) & this.cx.domain.layout.counting;
        this.counters.credit(&mut this.cx, count, |_, among| among & chosen);
        this.replan_if_needed();
        Ok(())
    }

    /// How many occurrences of `event` in `ring` can be credited at once without passing an
    /// interrupt; `None` if no counter that interrupts is counting them.
    pub fn until_interrupt(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        event: Event,
        ring: Ring,
    ) -> Result<Option<u64>, Misuse> {
        let mut this = self.on(cpu, hardware)?;
        let events = this.counters.until_interrupt(&mut this.cx, event, ring);
        this.replan_if_needed();
        Ok(events)
    }

    /// The counters that are switched on in every way there is, whatever they count.
    pub fn running(&self) -> CounterSet {
        self.counters.running(&self.shell, &self.domain)
    }

    /// The counters that count occurrences now: enabled, not frozen and not filtered.
    pub fn counting(&self) -> impl Iterator<Item = Counting> {
        self.counters.counting(&self.shell, &self.domain)
    }
}
