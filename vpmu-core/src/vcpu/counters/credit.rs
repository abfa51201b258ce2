//! Adding events that hardware did not see.

use super::Counters;
use crate::domain::Domain;
use crate::event::{Event, Ring};
use crate::hardware::Hardware;
use crate::set::{CounterId, CounterSet};
use crate::vcpu::shell::{Context, Shell};
use crate::vcpu::{SHORT_CUTS, Storage};
use crate::vendor::{ControlId, Program, ProgramFlags, Traits};

/// A counter that is counting, for embedders that supply the counts themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counting {
    /// The counter.
    pub counter: CounterId,
    /// Its event.
    pub event: Event,
    /// It counts in user mode.
    pub user: bool,
    /// It counts in kernel mode.
    pub kernel: bool,
    /// Its overflow interrupts.
    pub interrupts: bool,
    /// The events until its next overflow, as of the last time that its count was read.
    pub until_overflow: u64,
}

impl<S: Storage> Counters<S> {
    /// `false` if no counter counts `instructions`, which is so at most exits and quick to see.
    #[inline(always)]
    pub fn may_count_instructions(&self, domain: &Domain, instructions: Event) -> bool {
        let enabled = self.programs.enabled();
        !SHORT_CUTS
            || enabled.meets(domain.may_count_instructions)
            || (enabled & domain.layout.plainly_selected)
                .iter()
                .any(|id| self.may_select(id, instructions))
    }

    /// For a counter with a plain select: `false` if that cannot name `event`.
    #[inline(always)]
    fn may_select(&self, id: CounterId, event: Event) -> bool {
        self.registers.control(ControlId(id.0)) as u8 == event.code as u8
    }

    /// The counters that are switched on and count in some ring, whatever they count.
    pub fn running(&self, shell: &Shell, domain: &Domain) -> CounterSet {
        self.programs_of(domain, self.switched_on(shell, domain)).map(|(id, _)| id).collect()
    }

    pub fn counting(&self, shell: &Shell, domain: &Domain) -> impl Iterator<Item = Counting> {
        let programs = self.programs_of(domain, self.switched_on(shell, domain));
        let kernel = shell.mode().privilege_of(Ring::Kernel);
        programs.filter(|&(_, program)| counts_occurrences(program)).map(
            move |(counter, program)| Counting {
                counter,
                event: program.event,
                user: program.has(Program::USER),
                kernel: program.has(kernel),
                interrupts: program.has(Program::INTERRUPTS),
                until_overflow: self.until_overflow(shell, domain, counter),
            },
        )
    }

    /// Those of `among` that count `event`, and have the bit for `privilege`.
    #[inline]
    pub fn counting_event(
        &self,
        domain: &Domain,
        among: CounterSet,
        event: Event,
        privilege: ProgramFlags,
    ) -> CounterSet {
        let is_plain = |id| SHORT_CUTS && domain.layout.plainly_selected.contains(id);
        let counts = |&id: &CounterId| {
            (!is_plain(id) || self.may_select(id, event)) && {
                let program = self.registers.program(domain, id);
                counts_occurrences(program)
                    && program.has(privilege)
                    && domain.model.spec.family.counts(program.event, event)
            }
        };
        (among & domain.layout.counting).iter().filter(counts).collect()
    }

    /// Those of `among` that count in some ring, with their programs.
    fn programs_of(
        &self,
        domain: &Domain,
        among: CounterSet,
    ) -> impl Iterator<Item = (CounterId, Program)> {
        let counting = (among & domain.layout.counting).iter();
        let programs = counting.map(|id| (id, self.registers.program(domain, id)));
        programs.filter(|(_, program)| program.has(Program::RINGS))
    }

    /// The occurrences of `event` in `ring` up to the next interrupt, if they can lead to one.
    pub fn until_interrupt<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        event: Event,
        ring: Ring,
    ) -> Option<u64> {
        cx.refresh_global_control();
        let switched_on = self.switched_on(cx.shell, cx.domain);
        let privilege = cx.shell.mode().privilege_of(ring);
        let counting = self.counting_event(cx.domain, switched_on, event, privilege);
        let interrupting = self.programs.interrupting();
        // An overflow can start a cascaded counter that interrupts.
        let cascades = cx.domain.layout.has(Traits::CASCADES) && !interrupting.is_empty();
        let deciding = if cascades { counting } else { counting & interrupting };
        self.refresh_counts(cx, deciding);
        deciding.iter().map(|id| self.until_overflow(cx.shell, cx.domain, id)).min()
    }

    /// Adds `events` to the counters that `receivers` picks from a set of them.
    #[inline(always)]
    pub fn credit<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        events: u64,
        receivers: impl Fn(&Self, CounterSet) -> CounterSet,
    ) {
        let selected = receivers(self, self.programs.enabled());
        if events == 0 || selected.is_empty() {
            return;
        }
        cx.refresh_global_control();
        let first = selected & self.switched_on(cx.shell, cx.domain);
        if !first.is_empty() && self.credit_quickly(cx, first, events).is_none() {
            self.credit_generally(&mut cx.reborrow(), first, events, receivers);
        }
    }

    #[cold]
    fn credit_generally<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        first: CounterSet,
        events: u64,
        receivers: impl Fn(&Self, CounterSet) -> CounterSet,
    ) {
        self.refresh_counts(cx, first);
        self.collect_overflows(cx);
        let (shell, domain) = (&mut *cx.shell, cx.domain);
        // Hardware's own overflows keep waiting for their physical interrupt. These get none.
        let is_in_flight = shell.line.take_earned();

        // An overflow can freeze or start other counters, so go from one to the next. Only a
        // counter's first two matter (a flag, then its interrupt), which bounds the rounds.
        let precise = self.precise(domain);
        let [mut credited, mut once, mut twice] = [CounterSet::EMPTY; 3];
        let mut left = events;
        while left != 0 {
            let all = receivers(self, self.switched_on(shell, domain));
            let counters = all - precise;
            let distance = |id| self.until_overflow(shell, domain, id);
            let step = (counters - twice).iter().map(distance).fold(left, u64::min);
            let reached: CounterSet = counters.iter().filter(|&id| distance(id) <= step).collect();
            let overflowed =
                counters.iter().filter(|&id| self.advance(shell, domain, id, step)).collect();
            self.note_overflows(shell, domain, overflowed, false);
            if all.meets(precise) {
                // Writing a count makes hardware forget that it is armed.
                self.rewind(shell, domain, self.may_be_armed(domain, all));
                self.credit_short_of_overflow(domain, all & precise, step);
            }
            (credited, once, twice) = (credited | all, once | reached, twice | once & reached);
            left = left.wrapping_sub(step);
        }
        shell.line.raise_earned();
        if is_in_flight {
            shell.line.earn();
        }

        let changed = self.programs.pairs().with_upper_halves(credited);
        self.residency.note_nonzero(changed);
        self.install_counts(cx, changed);
    }
}

/// One that counts cycles by a threshold or an edge does not, nor one that only serves others.
fn counts_occurrences(program: Program) -> bool {
    !program.has(Program::QUALIFIED | Program::AUXILIARY)
}
