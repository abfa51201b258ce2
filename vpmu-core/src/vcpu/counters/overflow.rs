//! Finding the overflows that a vCPU has earned, so that each interrupts it once.
//!
//! While the guest's status accesses trap, hardware's flags are *collected*: copied into software
//! and cleared, so a set flag is always news. While they go direct, a flag must stay where the guest
//! reads it, and is noted as *reported*. The guest clears it unseen, so a reported flag that is still
//! set may be the old overflow, or a new one whose interrupt is in flight. Only the interrupt itself
//! can tell, so in that case the library waits for it.

use super::Counters;
use crate::cpu::Doorbell;
use crate::hardware::Hardware;
use crate::set::CounterSet;
use crate::vcpu::shell::{Context, Shell};
use crate::vcpu::{SHORT_CUTS, Storage};

#[derive(Debug, Default)]
pub struct OverflowRecord {
    /// The counters whose flag was left in hardware when their interrupt was delivered. A saved vCPU
    /// has none.
    reported: CounterSet,
    /// Exits while any counter was compared, which time the looks at those.
    exits: u16,
    has_sampled: bool,
}

impl OverflowRecord {
    /// Whether an overflow has ever interrupted. Only then is it worth letting flags be cleared unseen.
    #[inline]
    pub fn has_sampled(&self) -> bool {
        self.has_sampled
    }

    #[inline]
    pub fn reported(&self) -> CounterSet {
        self.reported
    }

    /// Notes that only the flags of `flagged` are still set.
    #[inline]
    pub fn keep_reported(&mut self, flagged: CounterSet) {
        self.reported &= flagged;
    }

    #[inline]
    pub fn forget_reported(&mut self) {
        self.reported = CounterSet::EMPTY;
    }

    /// Leaves the flags of `evidence` in hardware, and earns the guest their interrupt.
    #[inline(always)]
    fn report(&mut self, shell: &mut Shell, evidence: CounterSet) {
        self.reported |= evidence;
        if evidence.is_empty() {
            // The guest cleared the flag before its interrupt arrived, and so gets none.
            shell.line.note_host_interrupted();
        } else {
            shell.line.earn();
        }
    }
}

impl<S: Storage> Counters<S> {
    /// Whether the guest may have cleared a flag of which the library has never known.
    #[inline]
    pub fn may_hide_overflows(&self) -> bool {
        self.overflows.has_sampled()
    }

    /// Learns of every overflow so far, and moves the flags into software.
    #[inline]
    pub fn collect_overflows<H: Hardware>(&mut self, cx: &mut Context<'_, H>) {
        let flags = self.look_for_overflows(cx);
        self.collect_flags(cx, flags, CounterSet::EMPTY);
    }

    /// Finds the overflows that counts show, and returns hardware's flags for the rest.
    #[inline(always)]
    pub fn look_for_overflows<H: Hardware>(&mut self, cx: &mut Context<'_, H>) -> u64 {
        if !self.plan.compared.is_empty() {
            self.refresh_counts(cx, self.plan.compared);
        }
        cx.read_flags()
    }

    /// Moves `flags`, which have just been read, into software. `answered` is the evidence of a
    /// doorbell that the caller has taken.
    #[inline(always)]
    pub(super) fn collect_flags<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        flags: u64,
        answered: CounterSet,
    ) {
        if flags != 0 {
            self.collect_set_flags(&mut cx.reborrow(), flags, answered);
        }
        self.overflows.forget_reported();
    }

    #[inline(never)]
    fn collect_set_flags<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        flags: u64,
        answered: CounterSet,
    ) {
        let (host, signals) = (cx.cpu.layout(), cx.cpu.signals());
        let (flagged, reported) = (host.flagged_in(flags), self.overflows.reported);
        let interrupting = flagged & self.programs.interrupting();
        let handled = || answered | signals.doorbell().evidence();

        let doubtful = interrupting & reported;
        let mut unhandled = CounterSet::EMPTY;
        if !doubtful.is_empty() && !signals.holds_mask() && !handled().meets(doubtful) {
            cx.hardware.wait_for_interrupt();
            unhandled = doubtful.only_if(cx.cpu.has_unhandled_interrupt(cx.hardware));
        }
        let handled = handled();
        if !(((interrupting - reported) | unhandled) - handled).is_empty() {
            signals.set_expects_late_interrupt(true);
        }
        cx.cpu.clear_guest_flags(cx.hardware, flags);

        // Where software keeps the count, the flag tells of hardware's wrap, which need not be the guest's.
        let in_software = self.plan.in_software;
        let kept = flags & !host.bits_of(in_software) & cx.domain.layout.global.status_bits;
        cx.shell.set_status(cx.domain, cx.shell.status() | kept);
        self.note_precise_flags(cx.domain, flagged);
        let news = ((flagged - reported) | (doubtful & handled) | unhandled) - in_software;
        self.note_overflows(cx.shell, cx.domain, news, cx.shell.hardware_freezes());
    }

    /// The short cut for [`Self::answer_doorbell`]: the guest will see and clear the flag itself.
    #[inline(always)]
    pub fn answer_doorbell_quickly<H>(
        &mut self,
        cx: &mut Context<'_, H>,
        doorbell: Doorbell,
    ) -> Option<()> {
        let is_ready = SHORT_CUTS && self.plan.direct.acknowledge && cx.shell.line.is_ready();
        if !is_ready || !doorbell.is_explained() || cx.cpu.signals().expects_late_interrupt() {
            return None;
        }
        self.overflows.reported |= doorbell.evidence();
        cx.shell.line.raise_at_once(doorbell.left_masked());
        Some(())
    }

    /// Acts on what the interrupt's handler has left for this vCPU.
    #[inline(always)]
    pub fn answer_doorbell<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        mut doorbell: Doorbell,
    ) {
        let signals = cx.cpu.signals();
        if !doorbell.evidence().is_empty() && signals.expects_late_interrupt() {
            // This may be an earlier overflow's interrupt. This overflow's own would then come
            // later, and be taken for a third's.
            signals.set_expects_late_interrupt(false);
            cx.hardware.wait_for_interrupt();
            doorbell = doorbell.and(signals.take_doorbell());
        }
        let evidence = doorbell.evidence();
        let (offset, is_masked) = (self.residency.offset(), cx.shell.line.lvtpc().is_masked());
        // A count at an offset wraps in hardware on its way, unknown to the guest.
        let samples = !is_masked && !(evidence - offset).is_empty();
        if samples && !core::mem::replace(&mut self.overflows.has_sampled, true) {
            cx.shell.invalidate_plan();
        }
        if doorbell.is_unexplained() && cx.cpu.nudged().is_empty() && self.may_see_overflow(cx) {
            cx.shell.line.claim_if_in_flight();
        }

        let has_lost_flags = signals.has_cleared_flags();
        let is_guests = !evidence.is_empty() || doorbell.left_masked() || has_lost_flags;
        // A masked overflow's flag must not stay behind, where it would pass for a new one's.
        if self.plan.direct.status && !is_masked && !has_lost_flags {
            self.overflows.report(cx.shell, evidence);
        } else if is_guests || !offset.is_empty() {
            // A count that goes in steps needs its next one even with no evidence, since a read may
            // have seen its wrap before the handler did.
            if is_guests {
                cx.shell.line.note_host_interrupted();
            }
            let flags = self.look_for_overflows(cx);
            self.collect_flags(cx, flags, evidence);
            if !self.plan.in_software.is_empty() {
                self.install_counts(cx, self.plan.in_software);
            }
            doorbell = doorbell.and(signals.take_doorbell());
        }
        self.adopt_nudges(cx);
        self.take_forwarded(cx, doorbell.forwarded());
        cx.shell.line.answer_physical(doorbell.left_masked());
    }

    /// Whether the guest's handler could find a cause, although hardware shows none. If not, the
    /// interrupt is for an overflow that it has served: the last vCPU's came first, and passed for it.
    fn may_see_overflow<H>(&self, cx: &Context<'_, H>) -> bool {
        let guest = &cx.domain.layout;
        guest.global.status.is_none()
            || guest.flagged_in(cx.shell.status()).meets(self.programs.interrupting())
    }

    /// Ends a save's search for overflows, given the `flags` that it has read. Nothing stays behind
    /// for the next vCPU.
    pub fn settle_overflows<H: Hardware>(&mut self, cx: &mut Context<'_, H>, flags: u64) {
        self.collect_flags(cx, flags, CounterSet::EMPTY);
        cx.cpu.signals().arm(CounterSet::EMPTY);
        let doorbell = cx.cpu.signals().take_doorbell();
        // An overflow behind the mask shows no new flag. Its interrupt must not freeze the next
        // guest's branch records.
        if cx.cpu.signals().holds_mask() && cx.cpu.layout().branches.freeze_switch != 0 {
            cx.cpu.signals().set_expects_late_interrupt(true);
        }
        self.release_mask(cx);
        self.take_forwarded(cx, doorbell.forwarded());
        cx.shell.line.settle();
    }

    /// Counts an exit, and says whether it is time to [compare the counts](Self::compare_counts).
    ///
    /// Comparing cannot show a whole lap, so a vCPU that keeps its CPU needs a look now and then.
    /// The shortest lap, 2^40 events, takes minutes.
    #[inline(always)]
    pub fn is_time_to_compare(&mut self) -> bool {
        const EXITS_BETWEEN_LOOKS: u16 = 1024;
        !self.plan.compared.is_empty() && {
            self.overflows.exits = self.overflows.exits.wrapping_add(1);
            self.overflows.exits.is_multiple_of(EXITS_BETWEEN_LOOKS)
        }
    }

    pub fn compare_counts<H: Hardware>(&mut self, cx: &mut Context<'_, H>) {
        self.refresh_counts(cx, self.plan.compared);
    }
}
