//! Interrupts that may be on their way for a vCPU that has left, with nothing to show it.
//!
//! A guest can clear its overflow flag directly before the interrupt arrives. Its save then finds no
//! overflow, and the interrupt *strays* into the next guest's time. That guest is given none, but
//! hardware would freeze its branch records all the same.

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
    are_possible: Shared<bool>,
    departures: Shared<u64>,
}

impl Strays {
    pub(super) const fn new() -> Self {
        Self { are_possible: Shared::zero(), departures: Shared::zero() }
    }

    #[inline]
    pub fn are_possible(&self) -> bool {
        self.are_possible.get()
    }

    /// Notes that a vCPU leaves which may have cleared a flag unseen.
    #[inline]
    pub fn expect(&self) -> Option<Departure> {
        let is_alone = !self.are_possible();
        self.are_possible.set(true);
        self.departures.set(self.departures.get().wrapping_add(1));
        is_alone.then(|| self.last_departure())
    }

    /// Notes that a vCPU is back. If nobody else has left since, any interrupt is its own.
    #[inline]
    pub fn note_return(&self, after: Departure) {
        if after == self.last_departure() {
            self.rule_out();
        }
    }

    /// Interrupts arrive in order, so the loaded vCPU's own shows that all earlier ones have.
    #[inline]
    pub fn rule_out(&self) {
        self.are_possible.set(false);
    }

    #[inline]
    fn last_departure(&self) -> Departure {
        Departure { cpu: ptr::from_ref(self).addr(), number: self.departures.get() }
    }
}
