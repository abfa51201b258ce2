//! A twin's precise samples, and what the manual says that a hypervisor does to them.

use vpmu_core::Register;
use vpmu_sim::{Cpu, Event, Operation, Ring};

use super::Twin;
use super::memory::UNKNOWN;
use crate::family::Code;
use crate::registers::{
    DEBUGCTL, DS_AREA, FREEZE_ON_PMI, PEBS_ENABLE, amd, ibs, intel, pebs, select,
};

/// A PEBS counter below this may still await its record, as far as a hypervisor can tell.
const JUST_WRAPPED: u64 = 256;

#[derive(Clone, Copy, Default)]
pub(crate) struct Sampling {
    /// What the next samples find.
    pub operation: Operation,
    pub ibs_is_unmasked: bool,
    /// A record has met a page that the guest must not write.
    pub is_refused: bool,
    /// The flags that were set by an overflow that was to make a record.
    pub precise_flags: u64,
    /// The flags that a record has cleared, and that the vCPU may still hold in software.
    pub lingering_flags: u64,
    /// It has done something whose outcome the manual leaves open.
    pub is_unpredictable: bool,
}

/// The bits of those `counters` that are set for PEBS and hold zero.
fn at_zero(pmu: &mut Cpu, counters: &[u32]) -> u64 {
    let enabled = pmu.peek(PEBS_ENABLE).unwrap_or(0);
    let zeros = counters.iter().filter(|&&n| enabled != 0 && pmu.guest_rdpmc(n) == Ok(0));
    zeros.fold(0, |bits, &n| bits | intel::global_bit(n)) & enabled
}

impl Twin {
    /// `code`, by the name that IBS knows it by.
    pub fn simulated(&mut self, code: Code) -> Event {
        match code {
            amd::INSTRUCTIONS if self.has_ibs() => Event::Instructions,
            amd::CYCLES if self.has_ibs() => Event::Cycles,
            _ => code.into(),
        }
    }

    /// Lets up to `count` events happen, as far as the next interrupt or sample, and takes that
    /// sample. Returns how many have happened.
    pub(super) fn run_to_sample(&mut self, event: Event, ring: Ring, count: u64) -> u64 {
        let mut pmu = self.core.cpu(0);
        let flags = pmu.peek(intel::STATUS).unwrap_or(0);
        let was_zero = at_zero(&mut pmu, &self.counters);
        let events = pmu.run(event, ring, count);
        if !pmu.is_sample_due() {
            return events;
        }
        let wrapped = at_zero(&mut pmu, &self.counters);
        let operation = Operation { tsc: UNKNOWN, ..self.sampling.operation };
        let taken = pmu.take_sample(&operation, &mut self.memory);
        if let Err(violation) = taken {
            self.sampling.is_refused = !self.memory.map(violation.address);
        }
        if pmu.take_ibs_interrupt() && self.sampling.ibs_is_unmasked {
            self.due.earn_apart();
        }
        let left = pmu.peek(intel::STATUS).unwrap_or(0);
        self.sampling.precise_flags |= wrapped & left;
        self.sampling.lingering_flags |= flags & !left;
        // One that stood at zero already cannot be told from one that has wrapped.
        self.sampling.is_unpredictable |= wrapped & left & was_zero != 0;
        // A counter that interrupts may be moved off zero while its record is owed.
        self.sampling.is_unpredictable |= taken.is_err() && self.driver().has_interrupting_zero();
        if taken.is_err() && self.sampling.is_refused {
            // The refusal switches PEBS off at once, so the record that was owed is forgotten.
            self.without(vec![(PEBS_ENABLE, u64::MAX)], |_| ());
        }
        events
    }

    /// Lets IBS sample events that a filter or a takeover keeps from the counters.
    pub fn run_ibs_alone(&mut self, event: Code, ring: Ring, mut count: u64) {
        if self.has_ibs() {
            let event = self.simulated(event);
            self.without(vec![(amd::CONTROL, u64::MAX)], |twin| {
                while count > 0 {
                    count -= twin.run_to_sample(event, ring, count);
                }
            });
        }
    }

    /// At most `count`, and so few that they lead to few samples.
    pub fn limit_samples(&mut self, event: Code, ring: Ring, count: u64) -> u64 {
        let event = self.simulated(event);
        let first = self.pmu().until_sample(event, ring);
        let count = first.map_or(count, |first| count.min(first.saturating_add(count % 48)));
        // No register holds the low four bits of the fetch count, so they do not travel with a vCPU.
        let fetches =
            self.pmu().peek(ibs::FETCH_CONTROL).is_some_and(|it| it & ibs::FETCH_ENABLE != 0);
        if fetches { count & !0xf } else { count }
    }

    /// PEBS_ENABLE with all of its bits, while the guest gets no records.
    pub(super) fn refused_records(&mut self) -> Option<(Register, u64)> {
        let wants_data = self.pmu().peek(pebs::GROUPS).is_some_and(|it| it & pebs::MEMORY != 0);
        let is_refused = self.sampling.is_refused || wants_data && !self.has_data;
        (is_refused || self.misplaces_records()).then_some((PEBS_ENABLE, u64::MAX))
    }

    /// Whether a levelled guest samples instructions on counter 0, where some hosts cannot.
    fn misplaces_records(&mut self) -> bool {
        let pmu = self.core.cpu(0);
        let first = pmu.peek(intel::select(0)[1]).unwrap_or(0);
        self.exceptions.spans_generations
            && pmu.peek(PEBS_ENABLE).is_some_and(|it| it & 1 != 0)
            && first & (select::ENABLE | 0xff) == select::ENABLE | 0xc0
    }

    /// Follows a write that the vCPU has accepted too.
    pub fn note_write(&mut self, register: Register, value: u64) {
        if register == intel::STATUS_CLEAR {
            self.sampling.lingering_flags &= !value;
            self.sampling.precise_flags &= !value;
        }
        let decides = [PEBS_ENABLE, DS_AREA, pebs::GROUPS].contains(&register)
            || self.exceptions.spans_generations && intel::select(0).contains(&register);
        self.sampling.is_refused &= !decides;
        self.note_zeros();
    }

    /// The counters that make records, by RDPMC index.
    fn precise(&mut self) -> Vec<u32> {
        let is_on = self.has_pebs() && self.refused_records().is_none();
        let enabled = self.pmu().peek(PEBS_ENABLE).filter(|_| is_on).unwrap_or(0);
        self.counters.iter().copied().filter(|&n| enabled & intel::global_bit(n) != 0).collect()
    }

    fn count(&mut self, counter: u32) -> u64 {
        self.pmu().guest_rdpmc(counter).expect("the twin has it")
    }

    fn set_count(&mut self, counter: u32, count: u64) {
        let register = self.driver().whole_count(counter);
        self.set(register, count);
    }

    pub(super) fn note_unpredictable_samples(&mut self) {
        // The twin foresees a late freeze only where a counter itself interrupts.
        self.sampling.is_unpredictable |= self.freezes_late()
            && self.pmu().peek(DEBUGCTL).is_some_and(|it| it & FREEZE_ON_PMI != 0)
            && !self.precise().is_empty();
    }

    /// Whether a save would take one of its counters for one that awaits a record.
    pub fn may_await_record(&mut self) -> bool {
        self.precise().into_iter().any(|counter| self.seems_armed(counter))
    }

    fn seems_armed(&mut self, counter: u32) -> bool {
        self.count(counter) < JUST_WRAPPED
            && self.sampling.precise_flags & intel::global_bit(counter) != 0
    }

    /// A counter that may await its record goes back to just before its overflow. One that
    /// interrupts by itself, or has lost its flag, keeps its count and loses the record.
    fn disarm(&mut self, counter: u32) {
        let (mut count, flag) = (self.count(counter), intel::global_bit(counter));
        if self.seems_armed(counter) && !self.driver().interrupts(counter) {
            // The vCPU has a flag that a later record has cleared only if it was in software by then.
            self.sampling.is_unpredictable |= self.sampling.lingering_flags & flag != 0;
            self.set(intel::STATUS_CLEAR, flag);
            self.note_write(intel::STATUS_CLEAR, flag);
            count = (1 << self.width) - 1;
        }
        self.set_count(counter, count);
    }

    /// Follows a save of the vCPU. `counts` says whether hardware was surely counting for it.
    pub fn follow_save(&mut self, counts: bool) {
        let is_frozen = self.pmu().peek(intel::STATUS).is_some_and(|it| it & intel::FROZEN != 0);
        for counter in self.precise() {
            if counts && !is_frozen && self.driver().is_started(counter) {
                self.disarm(counter);
            } else if self.seems_armed(counter) {
                self.sampling.is_unpredictable = true;
            }
        }
    }

    /// Credits up to `count` events, as far as the next interrupt, and returns how many. IBS sees
    /// none, and a PEBS counter goes no further than the last event before its overflow.
    pub(super) fn credit_unsampled(&mut self, event: Event, ring: Ring, count: u64) -> u64 {
        let precise = self.precise();
        let counts = |twin: &mut Self, counter| {
            let mut later = twin.core.clone();
            later.cpu(0).run(event, ring, 1);
            later.cpu(0).guest_rdpmc(counter) != Ok(twin.count(counter))
        };
        let receivers: Vec<_> = precise.iter().copied().filter(|&it| counts(self, it)).collect();
        let mut blind: Vec<_> = precise.into_iter().map(|it| self.driver().rings(it)).collect();
        blind.extend(self.refused_records());
        if self.has_ibs() {
            blind =
                vec![(ibs::FETCH_CONTROL, ibs::FETCH_ENABLE), (ibs::OP_CONTROL, ibs::OP_ENABLE)];
        }
        let events = self.without(blind, |twin| twin.pmu().run(event, ring, count));
        for counter in receivers {
            self.disarm(counter);
            let count = self.count(counter).saturating_add(events);
            self.set_count(counter, count.min((1 << self.width) - 1));
        }
        events
    }
}
