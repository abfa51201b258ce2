//! Interrupts that may be on their way for a vCPU that has left, with nothing to show it.
//!
//! A guest can clear its overflow flag directly before the interrupt arrives. Its save then finds no
//! overflow, and the interrupt *strays* into the next guest's time. That guest has no flag, and so is
//! given no interrupt, but hardware would freeze its branch records all the same.

use core::ptr;

use super::shared::Shared;

/// Names a vCPU's departure from a CPU on which no other vCPU's interrupt could stray.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Departure {
    cpu: usize,
    number: u64,
}

#[derive(Debug)]
pub(crate) struct Strays {
    /// How many more interrupts may be strays, or be overtaken by one.
    doubtful: Shared<u64>,
    departures: Shared<u64>,
}

impl Strays {
    /// A stray may pass for the interrupt of the next guest's first overflow, whose own then comes
    /// with no flag. Interrupts arrive in order, so that has too by the time of the second.
    const DOUBTFUL: u64 = 2;

    pub(super) const fn new() -> Self {
        Self { doubtful: Shared::zero(), departures: Shared::zero() }
    }

    #[inline]
    pub fn are_possible(&self) -> bool {
        self.doubtful.get() != 0
    }

    /// Notes that a vCPU leaves which may have cleared a flag unseen.
    #[inline]
    pub fn expect(&self) -> Option<Departure> {
        let is_alone = !self.are_possible();
        self.doubtful.set(Self::DOUBTFUL);
        self.departures.set(self.departures.get().wrapping_add(1));
        is_alone.then(|| self.last_departure())
    }

    /// Notes that a vCPU is back. If nobody else has left since, any interrupt is its own.
    #[inline]
    pub fn note_return(&self, after: Departure) {
        if after == self.last_departure() {
            self.doubtful.set(0);
        }
    }

    /// Notes an interrupt for which the loaded vCPU has an overflow to show.
    #[inline]
    pub fn note_interrupt(&self) {
        self.doubtful.set(self.doubtful.get().saturating_sub(1));
    }

    #[inline]
    fn last_departure(&self) -> Departure {
        Departure { cpu: ptr::from_ref(self).addr(), number: self.departures.get() }
    }
}
