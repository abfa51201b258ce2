//! A guest's trapped RDMSR, WRMSR and RDPMC.

use core::ops::Deref;

use super::recorders::Recorders;
use super::shell::Context;
use super::{OnCpu, SHORT_CUTS, Storage, Vcpu};
use crate::cpu::Cpu;
use crate::domain::{Domain, Lookup, Shortcut, ShortcutKind};
use crate::error::{Fault, Refusal};
use crate::hardware::Hardware;
use crate::register::Register;
use crate::set::CounterSet;
use crate::vendor::{Address, ControlId, Rdpmc, Target, Traits};

/// What has come of a first look at an access.
pub(super) enum Quickly<T> {
    Done(T),
    /// The address is not the PMU's.
    Foreign,
    /// Nothing has changed, and the general path must serve it.
    No,
}

impl<D: Deref<Target = Domain>, S: Storage> Vcpu<D, S> {
    /// The guest's RDMSR, or its read of an indexed register.
    #[inline(always)]
    pub fn read_msr(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        register: impl Into<Register>,
    ) -> Result<u64, Refusal> {
        let register = register.into();
        match self.try_read_quickly(cpu, hardware, register) {
            Quickly::Done(value) => Ok(value),
            Quickly::Foreign => Err(Refusal::NotPmu),
            Quickly::No => self.read_generally(cpu, hardware, register),
        }
    }

    /// The guest's WRMSR, or its write to an indexed register.
    #[inline(always)]
    pub fn write_msr(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        register: impl Into<Register>,
        value: u64,
    ) -> Result<(), Refusal> {
        let register = register.into();
        match self.try_write_quickly(cpu, hardware, register, value) {
            Quickly::Done(()) => Ok(()),
            Quickly::Foreign => Err(Refusal::NotPmu),
            Quickly::No => self.write_generally(cpu, hardware, register, value),
        }
    }

    #[inline(always)]
    pub(super) fn try_read_quickly(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        register: Register,
    ) -> Quickly<u64> {
        self.unchecked_on(cpu, hardware).try_short_cut(register, OnCpu::read_quickly)
    }

    #[inline(always)]
    pub(super) fn try_write_quickly(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        register: Register,
        value: u64,
    ) -> Quickly<()> {
        let this = self.unchecked_on(cpu, hardware);
        this.try_short_cut(
            register,
            #[inline(always)]
            |this, shortcut| this.write_quickly(shortcut, value),
        )
    }

    /// The guest's RDPMC with `index` in ECX, once its privilege has been
    /// [checked](crate::embedding::check_rdpmc_privilege).
    pub fn rdpmc(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        index: u32,
    ) -> Result<u64, Refusal> {
        let mut this = self.on(cpu, hardware)?;
        let (spec, layout) = (&this.cx.domain.model.spec, &this.cx.domain.layout);
        let exists = |id| layout.counting.contains(id);
        match spec.family.rdpmc(spec, index) {
            Rdpmc::Counter(id) if exists(id) => {
                let quickly =
                    this.counters.read_count_quickly(&mut this.cx, id, CounterSet::of(id));
                Ok(quickly.unwrap_or_else(|| this.read_out_of_line(Target::Count(id))))
            }
            Rdpmc::LowHalf(id) if exists(id) => {
                Ok(this.read_out_of_line(Target::Count(id)) & u64::from(u32::MAX))
            }
            Rdpmc::Control(id) if layout.declared.contains(id) => {
                Ok(this.read_out_of_line(Target::Control(id)))
            }
            Rdpmc::Undefined => Err(Fault::NoRdpmc.into()),
            _ => Err(Fault::NoSuchCounter(index).into()),
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn read_generally(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        register: Register,
    ) -> Result<u64, Refusal> {
        let Some(&Address { target, .. }) = self.domain.map.find(register) else {
            let read = self.access_record(cpu, hardware, register, Recorders::read);
            return read.unwrap_or_else(|| without_register(&self.domain, register).map(|()| 0));
        };
        let this = self.on(cpu, hardware)?;
        let spec = &this.cx.domain.model.spec;
        Ok(match target {
            Target::Derived | Target::Constant => {
                spec.family.derive(spec, this.counters.registers().controls(), register)
            }
            _ => this.read(target),
        })
    }

    #[cold]
    #[inline(never)]
    pub(super) fn write_generally(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        register: Register,
        value: u64,
    ) -> Result<(), Refusal> {
        let mut this = self.unchecked_on(cpu, hardware);
        let Some(address) = this.cx.domain.map.find(register) else {
            let written = self.access_record(cpu, hardware, register, |recorders, cx, place| {
                recorders.write(cx, place, value)
            });
            return written.unwrap_or_else(|| without_register(&self.domain, register));
        };
        this.cx.shell.require_on(cpu)?;
        cpu.require_own(this.cx.hardware)?;
        this.check_write(address, value)?;
        match address.target {
            Target::Control(id) => this.write_control(address, id, value)?,
            _ => this.reborrow().write_other(address, value),
        }
        this.replan_if_needed();
        Ok(())
    }
}

/// The answer for an address that has no register.
#[cold]
pub(super) fn without_register(domain: &Domain, register: Register) -> Result<(), Refusal> {
    let layout = &domain.layout;
    let is_inert = || layout.inert.iter().any(|range| range.contains(&register.0));
    match layout.range_of(register) {
        None => Err(Refusal::NotPmu),
        Some(_) if layout.has(Traits::LENIENT) || is_inert() => Ok(()),
        Some(range) => Err(Fault::Absent { register, why: range.why }.into()),
    }
}

impl<H: Hardware, S: Storage> OnCpu<'_, H, S> {
    #[inline(always)]
    fn try_short_cut<T>(
        self,
        register: Register,
        take: impl FnOnce(Self, &Shortcut) -> Option<T>,
    ) -> Quickly<T> {
        match self.cx.domain.map.look_up(register) {
            Lookup::Foreign => Quickly::Foreign,
            Lookup::Shortcut(shortcut) if self.may_take_short_cut() => {
                take(self, shortcut).map_or(Quickly::No, Quickly::Done)
            }
            _ => Quickly::No,
        }
    }

    /// If the call is a misuse, the general path says which.
    #[inline(always)]
    fn may_take_short_cut(&self) -> bool {
        let cx = &self.cx;
        SHORT_CUTS && cx.shell.is_on(cx.cpu) && cx.cpu.require_own(cx.hardware).is_ok()
    }

    #[inline]
    fn read_quickly(mut self, shortcut: &Shortcut) -> Option<u64> {
        let count =
            self.counters.read_count_quickly(&mut self.cx, shortcut.reads, shortcut.counter);
        // Hardware never changes a plain select.
        let select = || self.counters.registers().control(ControlId(shortcut.index));
        count.or_else(|| shortcut.kind.intersects(ShortcutKind::SELECT).then(select))
    }

    #[inline(always)]
    fn write_quickly(self, shortcut: &Shortcut, written: u64) -> Option<()> {
        if written & shortcut.general_bits != 0 {
            return None;
        }
        let (Self { counters, mut cx }, value) = (self, written & shortcut.stored_bits);
        if shortcut.kind.intersects(ShortcutKind::SELECT) {
            counters.write_select_quickly(&mut cx, shortcut, value)
        } else if shortcut.kind.intersects(ShortcutKind::COUNT) {
            counters.write_count_quickly(&mut cx, shortcut, value)
        } else if shortcut.kind.intersects(ShortcutKind::GLOBAL_CONTROL) {
            cx.shell.set_global_control_quickly(value)
        } else {
            None
        }
    }

    /// What the guest reads of some state.
    #[inline(always)]
    fn read(mut self, target: Target) -> u64 {
        let value = match target.state() {
            Target::Count(id) => self.counters.read_count(&mut self.cx, id),
            Target::Control(id) => self.counters.read_control(&mut self.cx, id),
            Target::DebugControl => self.cx.shell.globals().debug_control(),
            Target::GlobalControl => {
                self.apply_pending_freeze();
                self.cx.refresh_global_control();
                self.cx.shell.globals().control
            }
            Target::Status => {
                self.counters.collect_overflows(&mut self.cx);
                self.cx.shell.status()
            }
            _ => 0,
        };
        self.replan_if_needed();
        value
    }

    #[inline(never)]
    fn read_out_of_line(self, target: Target) -> u64 {
        self.read(target)
    }

    /// A freeze that software applies takes effect only once its overflow has been found.
    fn apply_pending_freeze(&mut self) {
        if self.cx.shell.freezes() {
            self.counters.collect_overflows(&mut self.cx);
            self.replan_if_needed();
        }
    }

    /// Every reason to refuse a write, except for a family's rules that span controls.
    #[inline(always)]
    pub(super) fn check_write(&self, address: &Address, written: u64) -> Result<(), Fault> {
        let Context { shell, domain, .. } = &self.cx;
        address.accept(written)?;
        match address.target {
            Target::Status | Target::Derived => Err(Fault::ReadOnly(address.name())),
            Target::Control(id) if let Some(allowed) = shell.mode().allowed_events() => {
                domain.check_events(allowed, address, domain.layout.controls[id].stored(written))
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn write_control(
        &mut self,
        address: &Address,
        id: ControlId,
        written: u64,
    ) -> Result<(), Fault> {
        let Self { counters, cx } = self;
        let value = cx.domain.layout.controls[id].stored(written);
        if counters.write_fixed_control_quickly(cx, id, value).is_some() {
            return Ok(());
        }
        let conflict = |why| Fault::Conflict { register: address.name(), why };
        counters.sort_overflows_before(cx, id);
        counters.write_control(cx, id, value).map_err(conflict)
    }

    #[inline(never)]
    fn write_other(mut self, address: &Address, value: u64) {
        let (domain, layout) = (self.cx.domain, &self.cx.domain.layout);
        let status_bits = value & layout.global.status_bits;
        match address.target {
            Target::Count(id) => {
                self.counters.write_count(&mut self.cx, id, value & layout.counters[id].mask);
            }
            Target::SignExtendedCount(id) => {
                self.counters.write_count(&mut self.cx, id, layout.counters[id].sign_extend(value));
            }
            Target::DebugControl => {
                if layout.freeze_switch() | layout.branches.freeze_switch != 0 {
                    self.counters.collect_overflows(&mut self.cx);
                }
                self.cx.shell.set_debug_control(domain, value);
            }
            Target::GlobalControl => {
                // An earlier overflow must not freeze what this write starts.
                if self.cx.shell.freezes() {
                    self.counters.collect_overflows(&mut self.cx);
                }
                self.cx.set_global_control(value);
            }
            Target::StatusClear => {
                self.clear_stray_flags(value);
                self.change_status(|status| status & !status_bits);
            }
            Target::StatusSet => self.change_status(|status| status | status_bits),
            Target::WritableStatus => self.change_status(|_| status_bits),
            _ => {}
        }
    }

    #[inline(always)]
    fn change_status(&mut self, change: impl FnOnce(u64) -> u64) {
        self.counters.collect_overflows(&mut self.cx);
        self.cx.shell.set_status(self.cx.domain, change(self.cx.shell.status()));
        self.counters.follow_status(self.cx.shell, self.cx.domain);
    }

    /// A guest that reads the status directly also sees bits that are nobody's, such as CondChgd.
    /// Its handler loops until they are gone.
    fn clear_stray_flags(&mut self, written: u64) {
        let stray = written & self.cx.cpu.layout().global.stray_status_bits;
        if stray != 0 && self.counters.direct().status {
            self.cx.cpu.clear_flags(self.cx.hardware, stray);
        }
    }
}
