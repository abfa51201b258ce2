//! The hooks around each VM entry and exit.

use core::ops::Deref;
use core::time::Duration;

use super::shell::News;
use super::{OnCpu, Storage, Vcpu};
use crate::apic::{Delivery, Interrupt, Undeliverable};
use crate::cpu::{Cpu, Doorbell, Gating};
use crate::domain::{Domain, FilledMap, Intercepts};
use crate::error::Misuse;
use crate::hardware::Hardware;
use crate::set::CounterSet;

/// The embedder's work before it enters the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub struct Entry {
    /// An overflow interrupt to deliver. Hold it for as long as the guest blocks it.
    pub interrupt: Option<Interrupt>,
    /// In its place, an overflow interrupt that the guest's LVTPC does not let through. A hypervisor
    /// that emulates neither the APIC's error status nor SMM can ignore it.
    pub undeliverable: Option<Undeliverable>,
    /// [`Vcpu::intercepts`] has changed, and must be applied.
    pub intercepts_changed: bool,
    /// The values that VM entry and exit must load, on a CPU with a
    /// [`vmx_setup`](Cpu::vmx_setup).
    pub global_control: Option<GlobalControlSlot>,
    /// The PMU's [bits](crate::Model::shared_bits) of the DEBUGCTL value that VM entry loads.
    pub debug_control: u64,
    /// The counters that were given a filtered event since the last entry. They count nothing.
    pub refused: CounterSet,
}

/// The global control on either side of a VM entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GlobalControlSlot {
    /// The value to load at entry.
    pub guest: u64,
    /// The value to load at exit.
    pub host: u64,
}

/// Why the guest must not run now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoEntry {
    /// It has exceeded its [`StormLimit`](crate::policy::StormLimit). Let others run for this long, then
    /// try again; its interrupt is kept for it.
    #[error("the vCPU causes too many overflow interrupts; deschedule it for {0:?}")]
    Deschedule(Duration),
    /// The embedder made the call at the wrong time or place.
    #[error(transparent)]
    Misuse(#[from] Misuse),
}

impl<D: Deref<Target = Domain>, S: Storage> Vcpu<D, S> {
    /// Call this last before each VM entry, and follow it with [`Self::after_exit`].
    ///
    /// `now_ns` reads a monotonic clock in nanoseconds. It is called only after an interrupt.
    /// [`Self::before_vmx_entry`] and [`Self::before_svm_entry`] also apply the result.
    #[inline]
    pub fn before_entry(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        now_ns: impl FnOnce() -> u64,
    ) -> Result<Entry, NoEntry> {
        self.require_no_facilities()?;
        self.begin_entry(cpu, hardware, now_ns)
    }

    /// [`Self::before_entry`] for the helpers, which can serve a guest with facilities too.
    #[inline(always)]
    pub(crate) fn begin_entry(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        now_ns: impl FnOnce() -> u64,
    ) -> Result<Entry, NoEntry> {
        self.on(cpu, hardware)?.answer_interrupts(now_ns)?;
        self.prepare_facilities(cpu, hardware);
        Ok(self.enter(cpu, hardware))
    }

    /// The rest of [`Self::before_entry`], for a vCPU on `cpu` whose interrupts have been answered.
    #[inline(always)]
    pub(crate) fn enter(&mut self, cpu: &Cpu, hardware: &mut impl Hardware) -> Entry {
        if self.shell.gates_in_software() {
            let OnCpu { counters, mut cx } = self.unchecked_on(cpu, hardware);
            counters.open_gates(&mut cx);
        }
        let Self { domain, shell, counters, .. } = self;
        shell.enter_guest();
        let news = core::mem::replace(&mut shell.news, News::empty());
        let interrupt = shell.line.hand_over(|| domain.model.masks_lvtpc());
        let global_control = cpu.vmx_setup().map(|_| {
            let host = cpu.global_control();
            GlobalControlSlot { guest: shell.global_control_for_entry(host), host }
        });
        Entry {
            interrupt: interrupt.and_then(Result::ok),
            undeliverable: interrupt.and_then(Result::err),
            intercepts_changed: news.contains(News::INTERCEPTS_CHANGED),
            global_control,
            debug_control: shell.debug_control_for_entry(),
            refused: counters.take_newly_refused(),
        }
    }

    /// Call this first after each VM exit, or if the entry is called off.
    ///
    /// `global_control` is the guest's value that the exit saved, if the [`Entry`] had a slot. An
    /// entry that is called off saves nothing: pass the slot's own `guest` value back.
    #[inline]
    pub fn after_exit(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        global_control: Option<u64>,
    ) -> Result<(), Misuse> {
        self.require_no_facilities()?;
        self.exit(cpu, hardware, |this| {
            if this.shell.gating() == Gating::VmxSwitched {
                let saved = global_control.ok_or(Misuse::NoGlobalControl)?;
                this.shell.take_saved_global_control(&this.domain, || saved);
            }
            Ok(())
        })
    }

    /// Takes the global control that a VM exit has `saved`, if the guest can have changed it.
    #[inline(always)]
    pub(crate) fn take_global_control(&mut self, saved: impl FnOnce() -> u64) {
        if self.shell.gating() == Gating::VmxSwitched {
            self.shell.take_saved_global_control(&self.domain, saved);
        }
    }

    /// What every hook after an exit does, around its own way to `take` what the exit has saved.
    #[inline(always)]
    pub(crate) fn exit(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        take: impl FnOnce(&mut Self) -> Result<(), Misuse>,
    ) -> Result<(), Misuse> {
        self.shell.require_in_guest(cpu)?;
        cpu.require_own(hardware)?;
        take(self)?;
        if self.shell.gates_in_software() {
            self.unchecked_on(cpu, hardware).close_gates();
        }
        self.shell.exit_guest();
        if self.counters.is_time_to_compare() {
            self.unchecked_on(cpu, hardware).compare_counts();
        }
        Ok(())
    }

    /// The interrupt that the next entry would hand over. The vCPU is saved, or loaded on `cpu`.
    ///
    /// Ask before letting a halted vCPU sleep, and after counting its HLT, which can itself overflow
    /// a counter. A vCPU that is owed none cannot earn one until it runs or is credited again,
    /// unless it counts the hypervisor or a takeover forwards it an overflow.
    pub fn owed_interrupt(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
    ) -> Result<Option<Delivery>, Misuse> {
        if self.is_loaded() && self.on(cpu, hardware)?.may_have_overflowed() {
            // A save finds every overflow, even one whose physical interrupt is still in flight.
            self.while_saved(cpu, hardware, |_| {})?;
        }
        let line = &self.shell.line;
        Ok(line.lvtpc().delivery().ok().filter(|_| line.is_due()))
    }

    /// A VMCS or VMCB that has lacked one of the library's controls may have been rebuilt, and its
    /// permission map with it.
    #[inline(always)]
    pub(crate) fn suspect_map_if(&mut self, has_lacked_control: bool) {
        if has_lacked_control {
            self.shell.forget_filled_map();
        }
    }

    /// Puts the intercepts in `map` with `fill`, unless it has them already.
    #[inline(always)]
    pub(crate) fn keep_filled<const BYTES: usize>(
        &mut self,
        map: &mut [u8; BYTES],
        fill: impl FnOnce(&Intercepts<'_>, &mut [u8; BYTES]) -> FilledMap,
    ) {
        let lent = self.lent();
        let Self { domain, shell, counters, .. } = self;
        shell.keep_filled(domain, map, |map| {
            fill(&Intercepts::new(domain, counters.direct(), lent), map)
        });
    }
}

impl<H: Hardware, S: Storage> OnCpu<'_, H, S> {
    /// Sees to every physical interrupt so far, which may leave one due for the guest.
    #[inline(always)]
    pub(super) fn answer_interrupts(
        &mut self,
        now_ns: impl FnOnce() -> u64,
    ) -> Result<(), NoEntry> {
        let signals = self.cx.cpu.signals();
        if !signals.doorbell().is_silent() {
            let doorbell = signals.take_doorbell();
            // Only a guest with branch records has a use for knowing.
            if S::HAS_FACILITIES && !doorbell.evidence().is_empty() {
                signals.strays().note_interrupt();
            }
            if self.counters.answer_doorbell_quickly(&mut self.cx, doorbell).is_none() {
                self.reborrow().answer_doorbell(doorbell);
            }
        }
        if self.cx.shell.line.delays_entry() {
            if self.cx.shell.line.holds_physical_mask() {
                self.follow_guests_mask();
            }
            let limit = &self.cx.domain.policy.storm_limit;
            self.cx.shell.line.charge(limit, now_ns).map_err(NoEntry::Deschedule)?;
        }
        Ok(())
    }

    #[inline]
    fn may_have_overflowed(&mut self) -> bool {
        let flags = self.counters.look_for_overflows(&mut self.cx);
        self.replan_if_needed();
        flags != 0
            || !self.cx.shell.line.is_settled()
            || !self.cx.cpu.signals().doorbell().is_silent()
    }

    #[inline(never)]
    fn answer_doorbell(mut self, doorbell: Doorbell) {
        self.counters.answer_doorbell(&mut self.cx, doorbell);
        self.replan_if_needed();
    }

    /// Keeps the physical LVTPC masked for as long as the guest has no use for an interrupt.
    #[inline(always)]
    fn follow_guests_mask(&mut self) {
        let (shell, domain, cpu) = (&*self.cx.shell, self.cx.domain, self.cx.cpu);
        if shell.can_keep_mask(domain, cpu)
            && !(S::HAS_FACILITIES && shell.needs_interrupt_to_freeze_branches(domain, cpu))
        {
            self.cx.shell.line.keep_physical_mask();
        } else {
            self.reborrow().unmask();
        }
    }

    #[inline(never)]
    fn unmask(mut self) {
        self.counters.remove_causes_and_unmask(&mut self.cx);
        self.replan_if_needed();
    }

    #[inline(never)]
    fn close_gates(mut self) {
        self.counters.close_gates(&mut self.cx);
        self.replan_if_needed();
    }

    #[cold]
    fn compare_counts(mut self) {
        self.counters.compare_counts(&mut self.cx);
        self.replan_if_needed();
    }
}
