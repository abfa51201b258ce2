//! A guest that runs guests of its own. Both levels share its one PMU, as they would on bare metal.

use core::ops::Deref;

use super::shell::{Nesting, Options};
use super::{Storage, Vcpu};
use crate::cpu::Cpu;
use crate::domain::{Domain, InnerIntercepts, Kept};
use crate::error::{Fault, Misuse};
use crate::hardware::Hardware;

impl<D: Deref<Target = Domain>, S: Storage> Vcpu<D, S> {
    /// Tells the library of the guest's own EFER.SVME, whenever a write or an INIT changes it.
    ///
    /// While it is set, GuestOnly and HostOnly tell the guest from its inner guests. An inner guest's
    /// EFER is not the guest's.
    pub fn set_svm_enabled(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        is_enabled: bool,
    ) -> Result<(), Misuse> {
        self.change_nesting(cpu, hardware, self.nesting().with_svm(is_enabled))
    }

    /// The guest enters a guest of its own, with VMRUN, VMLAUNCH or VMRESUME.
    ///
    /// From now on, [`Self::intercepts`] and the hooks before an entry trap whatever either the
    /// library or the guest's `intercepts` want. If those change while the inner guest runs, call
    /// this again. On VMX, call [`Self::load_inner_guest_state`] first.
    ///
    /// It is refused for a guest that is shown one of the [`Facilities`](crate::Facilities).
    pub fn enter_inner_guest(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        intercepts: &InnerIntercepts<'_>,
    ) -> Result<(), Misuse> {
        self.require_can_nest()?;
        let kept = Kept::by(intercepts, &self.domain);
        self.change_level(cpu, hardware, self.nesting().inner(kept))
    }

    /// The inner guest exits to the guest. An exit that the embedder handles itself is not one.
    ///
    /// On VMX, follow it with [`Self::load_inner_host_state`].
    pub fn leave_inner_guest(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
    ) -> Result<(), Misuse> {
        self.change_level(cpu, hardware, self.nesting().outer())
    }

    /// What the calls above have told the library. A reset clears it, and a restore leaves it alone.
    pub fn nesting(&self) -> Nesting {
        self.shell.nesting()
    }

    /// Gives a saved vCPU what [`Self::nesting`] was when its snapshot was taken.
    pub fn set_nesting(&mut self, nesting: Nesting) -> Result<(), Misuse> {
        self.shell.require_saved()?;
        if nesting.is_inner() {
            self.require_can_nest()?;
        }
        self.adopt_nesting(nesting);
        self.shell.invalidate_plan();
        Ok(())
    }

    /// Stores an MSR for an entry of the guest's VM-exit store list.
    ///
    /// It is [`Self::emulate_rdmsr`], but counts no instruction. A fault is a VMX abort.
    pub fn store_listed_msr(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        msr: u32,
        own: impl FnOnce() -> Option<u64>,
    ) -> Result<Result<u64, Fault>, Misuse> {
        self.uncounted(|vcpu| vcpu.emulate_rdmsr(cpu, hardware, msr, own))
    }

    /// Loads an MSR for an entry of the guest's VM-entry or VM-exit load list.
    ///
    /// It is [`Self::emulate_wrmsr`], but counts no instruction. A fault fails the entry, and at an
    /// exit is a VMX abort.
    pub fn load_listed_msr(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        msr: u32,
        value: u64,
        own: impl FnOnce(u64) -> bool,
    ) -> Result<Result<(), Fault>, Misuse> {
        self.uncounted(|vcpu| vcpu.emulate_wrmsr(cpu, hardware, msr, value, own))
    }

    /// The facilities depend on controls and page tables that the guest would choose for its inner guest.
    pub(crate) fn require_can_nest(&self) -> Result<(), Misuse> {
        if self.facilities().is_empty() { Ok(()) } else { Err(Misuse::CannotNest) }
    }

    /// For a call that may turn out to have nothing to do.
    pub(crate) fn require_on(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
    ) -> Result<(), Misuse> {
        self.on(cpu, hardware).map(drop)
    }

    fn uncounted<T>(&mut self, access: impl FnOnce(&mut Self) -> T) -> T {
        let was_uncounted = self.shell.has_option(Options::EMULATED_UNCOUNTED);
        self.shell.set_option(Options::EMULATED_UNCOUNTED, true);
        let result = access(self);
        self.shell.set_option(Options::EMULATED_UNCOUNTED, was_uncounted);
        result
    }

    fn change_level(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        nesting: Nesting,
    ) -> Result<(), Misuse> {
        self.change_nesting(cpu, hardware, nesting)?;
        // The other level's map is out of date, or has just been merged with the guest's.
        self.shell.note_intercepts_changed();
        Ok(())
    }

    fn change_nesting(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
        nesting: Nesting,
    ) -> Result<(), Misuse> {
        let mut this = self.on(cpu, hardware)?;
        if nesting == this.cx.shell.nesting() {
            return Ok(());
        }
        // With nothing in hardware, the plan is the same at both levels until a counter starts.
        if this.cx.shell.uses_hardware() {
            this.counters.settle_level(&mut this.cx);
            this.cx.shell.invalidate_plan();
        }
        self.adopt_nesting(nesting);
        self.unchecked_on(cpu, hardware).replan_if_needed();
        Ok(())
    }

    fn adopt_nesting(&mut self, nesting: Nesting) {
        let Self { domain, shell, counters, .. } = self;
        let before = shell.nesting();
        if counters.change_level(domain, before, nesting)
            || before.is_svm_enabled() != nesting.is_svm_enabled()
        {
            shell.invalidate_plan();
        }
        shell.set_nesting(nesting);
    }
}
