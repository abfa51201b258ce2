//! Stopping branch records for an overflow interrupt, so that its handler finds them as they were.
//!
//! Hardware does it where it can. The library makes sure of it before each delivery, since hardware
//! misses an interrupt that lands after the exit, and a credited overflow has none.

use super::{Context, Shell};
use crate::cpu::Cpu;
use crate::domain::Domain;
use crate::hardware::Hardware;

impl Shell {
    #[inline]
    pub fn wants_branch_freeze(&self, domain: &Domain) -> bool {
        self.globals.debug_control() & domain.layout.branches.freeze_switch != 0
    }

    /// Whether a status bit that lives in software holds recording off.
    #[inline]
    pub fn branches_are_frozen(&self, domain: &Domain) -> bool {
        self.status() & domain.layout.branches.frozen_bit != 0
    }

    /// Any overflow interrupt freezes the stack of the guest that is running. One that is the
    /// host's, or an earlier vCPU's, would bring this guest no interrupt in which to thaw it.
    #[inline]
    pub fn hardware_freezes_branches(&self, domain: &Domain, cpu: &Cpu) -> bool {
        let (guest, host) = (&domain.layout.branches, &cpu.layout().branches);
        self.allows_hardware_freeze()
            && !cpu.signals().expects_late_interrupt()
            && !cpu.signals().strays().are_possible()
            && (guest.freeze_switch, guest.frozen_bit) == (host.freeze_switch, host.frozen_bit)
    }

    /// Whether the library must hear of the next overflow to freeze them, although the guest may
    /// have its interrupt masked.
    #[inline]
    pub fn needs_interrupt_to_freeze_branches(&self, domain: &Domain, cpu: &Cpu) -> bool {
        let enable = domain.layout.branches.debug_enable();
        let is_stopped = match domain.layout.branches.frozen_bit {
            0 => self.globals.debug_control() & enable == 0,
            _ => self.branches_are_frozen(domain),
        };
        // An interrupt that is due freezes them at this entry.
        self.wants_branch_freeze(domain)
            && !(is_stopped || self.line.is_due() || self.hardware_freezes_branches(domain, cpu))
    }

    /// Freezes them for an overflow that interrupts, if the guest has asked for that.
    #[inline]
    pub fn freeze_branches_if_wanted(&mut self, domain: &Domain) {
        match domain.layout.branches.frozen_bit {
            _ if !self.wants_branch_freeze(domain) => {}
            0 => self.clear_branch_enable(domain),
            bit => self.set_status(domain, self.status() | bit),
        }
    }

    /// Clears DEBUGCTL's bit for recording, from which no plan follows.
    pub fn clear_branch_enable(&mut self, domain: &Domain) {
        let rest = self.globals.debug_control() & !domain.layout.branches.debug_enable();
        self.globals.set_debug_control(domain, rest);
    }
}

impl<H: Hardware> Context<'_, H> {
    /// Before an entry that may hand an interrupt over.
    #[inline]
    pub fn freeze_branches_for_delivery(&mut self) {
        let (domain, bit) = (self.domain, self.domain.layout.branches.frozen_bit);
        if self.shell.line.is_due()
            && self.shell.wants_branch_freeze(domain)
            && !self.shell.branches_are_frozen(domain)
            && (bit == 0 || self.read_flags() & bit == 0)
        {
            self.shell.freeze_branches_if_wanted(domain);
        }
    }
}
