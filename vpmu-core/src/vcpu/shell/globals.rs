//! The guest's registers that span counters: the global control, the status and DEBUGCTL.

use super::plan::Flags;
use super::{Context, Shell};
use crate::cpu::{Cpu, Gating};
use crate::domain::Domain;
use crate::hardware::Hardware;
use crate::vendor::FreezeStyle;

#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(2))]
pub struct GlobalValues {
    /// For a guest without the register, what reset leaves in it.
    pub control: u64,
    /// The status bits that live in software. Hardware may hold more.
    pub status: u64,
    debug_control: u16,
}

impl GlobalValues {
    pub fn at_reset(domain: &Domain) -> Self {
        // General counters are on, so that software that predates the global control works.
        Self { control: domain.layout.bits_of(domain.layout.general), status: 0, debug_control: 0 }
    }

    /// The PMU's bits of DEBUGCTL.
    pub fn debug_control(&self) -> u64 {
        self.debug_control.into()
    }

    pub fn set_debug_control(&mut self, domain: &Domain, written: u64) {
        self.debug_control = (written & domain.layout.debug_control.writable) as u16;
    }
}

impl Shell {
    /// The global control may be behind hardware's: see [`Context::refresh_global_control`].
    pub fn globals(&self) -> &GlobalValues {
        &self.globals
    }

    pub fn status(&self) -> u64 {
        self.globals.status
    }

    #[inline]
    pub fn set_status(&mut self, domain: &Domain, status: u64) {
        let (changed, follows_all) =
            (self.status() ^ status, self.plan_flags().contains(Flags::FOLLOWS_WHOLE_STATUS));
        self.globals.status = status;
        if changed != 0 && (follows_all || changed & domain.layout.frozen_bit() != 0) {
            self.invalidate_plan();
        }
    }

    /// Collect overflows first, since the old value decides whether they freeze the counters.
    pub fn set_debug_control(&mut self, domain: &Domain, written: u64) {
        self.globals.set_debug_control(domain, written);
        self.invalidate_plan();
    }

    /// Whether all counters stand still, whatever their controls say.
    #[inline]
    pub fn is_stopped(&self, domain: &Domain) -> bool {
        self.mode.paused
            || self.plan_flags().contains(Flags::TAKEN_OVER)
            || self.status() & domain.layout.frozen_bit() != 0
    }

    #[inline]
    pub(super) fn wants_freeze(&self, domain: &Domain) -> bool {
        let is_on = |switch| switch == 0 || self.globals.debug_control() & switch != 0;
        domain.layout.freeze.is_some_and(|freeze| is_on(freeze.switch))
    }

    /// Stops the counters for an overflow that interrupts, if the guest has asked for that.
    #[inline]
    pub fn freeze_if_wanted(&mut self, domain: &Domain) {
        match domain.layout.freeze.filter(|_| self.wants_freeze(domain)).map(|it| it.style) {
            Some(FreezeStyle::ClearsGlobalControl) => self.globals.control = 0,
            Some(FreezeStyle::StatusBit(bit)) => self.globals.status |= bit,
            None => return,
        }
        self.invalidate_plan();
    }

    /// Whether the global control is known to stop every counter, as while Linux reprograms any.
    #[inline(always)]
    pub fn has_all_switched_off(&self) -> bool {
        self.globals.control == 0 && !self.plan_flags().contains(Flags::GLOBAL_NEEDS_READING)
    }

    /// The short cut for a write of the global control: the next VM entry will load it.
    #[inline(always)]
    pub fn set_global_control_quickly(&mut self, value: u64) -> Option<()> {
        (self.gating() == Gating::VmxSwitched && !self.freezes())
            .then(|| self.globals.control = value)
    }

    /// The global control for a VM entry to load, beside the `host`'s bits.
    #[inline(always)]
    pub fn global_control_for_entry(&self, host: u64) -> u64 {
        let is_switched = self.plan_flags().contains(Flags::GLOBAL_IN_VMCS);
        if is_switched { host | self.globals.control } else { host }
    }

    /// Takes the global control that a VM exit has saved, if the guest or its freeze can change it.
    #[inline(always)]
    pub fn take_saved_global_control(&mut self, domain: &Domain, saved: impl FnOnce() -> u64) {
        if self.plan_flags().intersects(Flags::DIRECT_GLOBAL_CONTROL | Flags::HARDWARE_FREEZES) {
            self.globals.control = saved() & domain.layout.global.control_bits;
        }
    }

    /// Whether this vCPU has put the global control in another state than `cpu` rests in.
    fn opens_global_control_on(&self, cpu: &Cpu) -> bool {
        self.uses_hardware() && self.gating() != cpu.gating()
    }
}

impl<H: Hardware> Context<'_, H> {
    /// Brings the global control up to date, where the guest writes hardware's and no exit saves it.
    #[inline(always)]
    pub fn refresh_global_control(&mut self) {
        if self.shell.plan_flags().contains(Flags::GLOBAL_NEEDS_READING)
            && let Some(value) = self.cpu.read_global_control(self.hardware)
        {
            self.shell.globals.control = value & self.cpu.layout().global.control_bits;
        }
    }

    /// The status bits that hardware holds for this guest.
    #[inline]
    pub fn read_flags(&mut self) -> u64 {
        let may_have_any = self.shell.unless_still(Flags::USES_HARDWARE);
        if may_have_any { self.cpu.read_guest_flags(self.hardware) } else { 0 }
    }

    /// A guest's write of the global control.
    pub fn set_global_control(&mut self, written: u64) {
        // The CPU's record must be right, or the write might be left out.
        self.refresh_global_control();
        self.shell.globals.control = written & self.domain.layout.global.control_bits;
        self.load_global_control();
        if !self.shell.gating().keeps_global_control_in_hardware() {
            // The gates stand in for it.
            self.shell.invalidate_plan();
        }
    }

    /// Gives hardware the guest's global control, where no VM entry does.
    #[inline(always)]
    pub fn load_global_control(&mut self) {
        if self.shell.unless_still(Flags::GLOBAL_IN_REGISTER) {
            self.cpu.load_global_control(self.hardware, self.shell.globals.control);
        }
    }

    /// For a guest whose entry loads nothing: keeps firmware out of its counts, and opens hardware's
    /// global control if its gates stand in for its own.
    pub fn open_global_control(&mut self) {
        let gating = self.shell.gating();
        if !self.shell.uses_hardware() || matches!(gating, Gating::VmxSwitched | Gating::BySelects)
        {
            return;
        }
        self.cpu.keep_smm_out(self.hardware);
        if !gating.keeps_global_control_in_hardware() {
            self.cpu.open_global_control(self.hardware, self.shell.globals.control);
        }
    }

    /// Undoes that, as the vCPU leaves.
    pub fn close_global_control(&mut self) {
        if self.shell.opens_global_control_on(self.cpu) {
            self.cpu.rest_global_control(self.hardware);
        }
    }
}
