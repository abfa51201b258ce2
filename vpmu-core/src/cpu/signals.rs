//! What passes between the overflow interrupt's handler and the loaded vCPU.

use super::shared::{Shared, words};
use super::strays::Strays;
use crate::set::CounterSet;

/// What the handler has to tell the loaded vCPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Doorbell(u64);

impl Doorbell {
    const RANG: u64 = 1 << 31;
    const LEFT_MASKED: u64 = 1 << 30;
    const UNEXPLAINED: u64 = 1 << 29;

    /// An interrupt for which `evidence` showed an overflow, if any counter did.
    #[inline]
    pub(super) fn interrupt(evidence: CounterSet) -> Self {
        Self(u64::from(evidence.0) | Self::RANG)
    }

    #[inline]
    pub(super) fn with_mask_left(self) -> Self {
        Self(self.0 | Self::LEFT_MASKED)
    }

    /// An interrupt that was surely an overflow's, but whose evidence is gone.
    pub(super) fn unexplained() -> Self {
        Self(Self::RANG | Self::UNEXPLAINED)
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[cfg(feature = "profiler")]
    pub(super) fn forwarding(counters: CounterSet) -> Self {
        Self(u64::from(counters.0) << 32)
    }

    #[inline]
    pub fn is_silent(self) -> bool {
        self.0 == 0
    }

    /// The guest's counters that showed an overflow.
    #[inline]
    pub fn evidence(self) -> CounterSet {
        CounterSet((self.0 & !(Self::RANG | Self::LEFT_MASKED | Self::UNEXPLAINED)) as u32)
    }

    /// The profiler's counters whose overflow is passed on to the guest.
    pub fn forwarded(self) -> CounterSet {
        CounterSet((self.0 >> 32) as u32)
    }

    /// LVTPC stays masked until the vCPU has removed the interrupt's cause.
    #[inline]
    pub fn left_masked(self) -> bool {
        self.0 & Self::LEFT_MASKED != 0
    }

    /// Whether there is evidence, and no interrupt besides that had none.
    #[inline(always)]
    pub fn is_explained(self) -> bool {
        let rest = self.0 as u32 & !(Self::RANG | Self::LEFT_MASKED) as u32;
        (1..Self::UNEXPLAINED as u32).contains(&rest)
    }

    #[inline]
    pub fn is_unexplained(self) -> bool {
        self.0 & Self::UNEXPLAINED != 0
    }
}

words! {
    Doorbell: |doorbell| doorbell.0, |word| Doorbell(word);
}

/// While no vCPU is loaded, none is armed and the mask is not held.
#[derive(Debug)]
pub(crate) struct Signals {
    pub(super) doorbell: Shared<Doorbell>,
    /// The loaded vCPU's counters that can interrupt.
    pub(super) armed: Shared<CounterSet>,
    /// An overflow was accounted for before its interrupt arrived, so that may still be in flight.
    late: Shared<bool>,
    strays: Strays,
    /// An interrupt has been seen to mask LVTPC.
    pub(super) has_masked: Shared<bool>,
    /// The handler has left LVTPC masked, and nothing has unmasked it since.
    pub(super) holds_mask: Shared<bool>,
    /// The counters whose overflow it was last left masked for.
    pub(super) held_for: Shared<CounterSet>,
    /// The loaded vCPU's overflow flags that the handler had to clear in hardware.
    pub(super) cleared_flags: Shared<u64>,
    /// The last NMI was claimed. It may have been another device's, with the overflow's own latched
    /// behind it.
    pub(super) may_be_latched: Shared<bool>,
    /// How many more unexplained NMIs may be late ones of counters that have since stopped.
    stragglers: Shared<u64>,
}

impl Signals {
    pub(super) const fn new() -> Self {
        Self {
            doorbell: Shared::zero(),
            armed: Shared::zero(),
            late: Shared::zero(),
            strays: Strays::new(),
            has_masked: Shared::zero(),
            holds_mask: Shared::zero(),
            held_for: Shared::zero(),
            cleared_flags: Shared::zero(),
            may_be_latched: Shared::zero(),
            stragglers: Shared::zero(),
        }
    }

    /// Only where LVTPC does not mask itself, as on AMD. A guest that rewrites a counter directly can
    /// have several of its interrupts in flight, so this is well above the number of counters.
    const STRAGGLERS: u64 = 64;

    #[inline]
    pub fn doorbell(&self) -> Doorbell {
        self.doorbell.get()
    }

    #[inline]
    pub fn take_doorbell(&self) -> Doorbell {
        self.doorbell.take()
    }

    #[inline]
    pub fn expects_late_interrupt(&self) -> bool {
        self.late.get()
    }

    #[inline]
    pub fn set_expects_late_interrupt(&self, is_late: bool) {
        self.late.set(is_late);
    }

    #[inline]
    pub fn strays(&self) -> &Strays {
        &self.strays
    }

    #[inline]
    pub fn holds_mask(&self) -> bool {
        self.holds_mask.get()
    }

    #[inline]
    pub fn held_for(&self) -> CounterSet {
        self.held_for.get()
    }

    #[inline]
    pub fn has_cleared_flags(&self) -> bool {
        self.cleared_flags.get() != 0
    }

    /// Drops all that concerns the loaded vCPU, which will never be saved.
    pub(super) fn forget_vcpu(&self) {
        if !self.armed.get().is_empty() {
            self.strays.expect();
        }
        self.arm(CounterSet::EMPTY);
        self.doorbell.take();
        self.cleared_flags.set(0);
    }

    /// Tells the handler which of the loaded vCPU's counters can interrupt.
    #[inline(always)]
    pub fn arm(&self, counters: CounterSet) {
        if !counters.is_empty() {
            self.expect_stragglers();
        }
        self.armed.set(counters);
    }

    #[inline]
    pub(super) fn expect_stragglers(&self) {
        self.stragglers.set(Self::STRAGGLERS);
    }

    /// Puts an unexplained NMI down to a counter that has stopped, if that is still plausible.
    pub(super) fn excuse_straggler(&self) -> bool {
        let fewer = self.stragglers.get().checked_sub(1);
        fewer.inspect(|&fewer| self.stragglers.set(fewer)).is_some()
    }
}
