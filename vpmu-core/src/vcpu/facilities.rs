//! What the helpers for VMX and SVM need of a vCPU that is shown branch records, PEBS or IBS.

use core::ops::Deref;

use super::recorders::{BranchEntry, Recorders};
use super::shell::{Context, Shell};
use super::{Storage, Vcpu};
use crate::cpu::Cpu;
use crate::domain::Domain;
use crate::error::{Fault, Misuse, Refusal};
use crate::facility::Facilities;
use crate::hardware::Hardware;
use crate::register::Register;
use crate::vendor::Place;

impl<D: Deref<Target = Domain>, S: Storage> Vcpu<D, S> {
    /// Tells the library that the embedder injects a debug exception.
    ///
    /// Intel's processors stop recording branches as they deliver one, so that a debugger finds the
    /// branches that led to it. An injected one does not do that by itself.
    pub fn debug_exception(&mut self) {
        if let Some((recorders, shell, domain)) = self.recorders() {
            recorders.stop_recording(shell, domain);
        }
    }

    /// Those that it is shown. For a narrow vCPU the compiler knows that there are none.
    #[inline(always)]
    pub(crate) fn facilities(&self) -> Facilities {
        if S::HAS_FACILITIES { self.domain.model.facilities() } else { Facilities::empty() }
    }

    /// Recording would go on in the host unless the helpers set the VMCS or VMCB up.
    #[inline(always)]
    pub(super) fn require_no_facilities(&self) -> Result<(), Misuse> {
        self.facilities().is_empty().then_some(()).ok_or(Misuse::NeedsHelpers)
    }

    /// The unit, if the guest is shown any facility.
    #[inline(always)]
    pub(crate) fn recorders(&mut self) -> Option<(&mut Recorders, &mut Shell, &Domain)> {
        let is_shown = !self.facilities().is_empty();
        let recorders = self.recorders.as_mut().first_mut().filter(|_| is_shown)?;
        Some((recorders, &mut self.shell, &self.domain))
    }

    /// The same with its context, for a vCPU that is known to be on `cpu`.
    #[inline(always)]
    pub(super) fn recorders_on<'a, H>(
        &'a mut self,
        cpu: &'a Cpu,
        hardware: &'a mut H,
    ) -> Option<(&'a mut Recorders, Context<'a, H>)> {
        let (recorders, shell, domain) = self.recorders()?;
        Some((recorders, Context { shell, domain, cpu, hardware }))
    }

    /// Serves a trapped access with `access`, if it is to a register of branch records or of IBS.
    #[inline(always)]
    pub(super) fn access_record<H: Hardware, T>(
        &mut self,
        cpu: &Cpu,
        hardware: &mut H,
        register: Register,
        access: impl FnOnce(
            &mut Recorders,
            &mut Context<'_, H>,
            (Facilities, Place<'_>),
        ) -> Result<T, Fault>,
    ) -> Option<Result<T, Refusal>> {
        let is_placed = self.on(cpu, hardware).map(drop);
        let (recorders, mut cx) = self.recorders_on(cpu, hardware)?;
        let place = cx.domain.layout.place_of(register)?;
        Some(is_placed.map_err(Refusal::from).and_then(|()| Ok(access(recorders, &mut cx, place)?)))
    }

    /// Comes between answering the interrupts and entering.
    #[inline(always)]
    pub(super) fn prepare_facilities(&mut self, cpu: &Cpu, hardware: &mut impl Hardware) {
        if self.facilities().is_empty() {
            return;
        }
        let mut this = self.unchecked_on(cpu, hardware);
        this.counters.remove_precise_offsets(&mut this.cx);
        this.cx.freeze_branches_for_delivery();
        this.replan_if_needed();
        this.counters.name_refused_records(this.cx.domain);
        let needs_stack = this.counters.copies_branches(this.cx.domain);
        if let Some((recorders, mut cx)) = self.recorders_on(cpu, hardware) {
            recorders.prepare(&mut cx, needs_stack);
        }
    }

    /// What the entry that has begun must load; `None` if no facility is shown.
    #[inline(always)]
    pub(crate) fn branch_entry(&mut self, cpu: &Cpu) -> Option<BranchEntry> {
        self.recorders().map(|(recorders, shell, domain)| recorders.for_entry(shell, domain, cpu))
    }

    /// Stops the guest's PEBS until it next writes one of that facility's registers.
    pub(crate) fn refuse_records(
        &mut self,
        cpu: &Cpu,
        hardware: &mut impl Hardware,
    ) -> Result<(), Misuse> {
        let mut this = self.on(cpu, hardware)?;
        this.counters.collect_overflows(&mut this.cx);
        this.counters.refuse_records(this.cx.shell, this.cx.domain);
        this.replan_if_needed();
        Ok(())
    }
}
