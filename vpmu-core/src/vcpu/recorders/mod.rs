//! The unit that holds what hardware records for a guest: branch records and IBS samples.
//!
//! Their registers live here and every access traps, until the guest starts recording. The next
//! entry then puts them all in hardware, and only after that are they *lent*: accesses go direct. On
//! VMX the library moves the branch stack itself (`branches`). On SVM the VMCB carries them (`vmcb`).

mod branches;
mod migrate;
mod recorder;
mod vmcb;

pub use branches::BranchEntry;

use recorder::Recorder;

use super::shell::Context;
use crate::cpu::{Cpu, Departure};
use crate::domain::{Domain, Lent};
use crate::error::Fault;
use crate::facility::Facilities;
use crate::hardware::Hardware;
use crate::vendor::{BranchSwitch, Place, Slot};

#[derive(Clone, Copy, Debug)]
pub struct Recorders {
    branches: Recorder<{ Slot::BRANCHES }>,
    ibs: Recorder<{ Slot::IBS }>,
    /// The physical stack is this vCPU's, and may be ahead of `branches`. Never while it is saved.
    holds_stack: bool,
    /// What went direct at the last entry.
    lent: Lent,
    /// Its last, if it has left the only interrupt that can stray on that CPU.
    departure: Option<Departure>,
}

impl Recorders {
    pub(crate) const BLANK: Self = Self {
        branches: Recorder::BLANK,
        ibs: Recorder::BLANK,
        holds_stack: false,
        lent: Lent::empty(),
        departure: None,
    };

    pub(crate) fn reset(&mut self, domain: &Domain) {
        *self = Self::BLANK;
        let depth = domain.layout.branches.allowed_depths().last();
        self.branches.set(Slot::DEPTH, depth.unwrap_or(0));
    }

    pub(crate) fn lent(&self) -> Lent {
        self.lent
    }

    /// A guest's trapped read.
    pub(crate) fn read<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        (facility, place): (Facilities, Place<'_>),
    ) -> Result<u64, Fault> {
        if facility == Facilities::LBR {
            return self.read_branch(cx, place);
        }
        self.ibs.note_access();
        Ok(self.ibs.get(place.slot()))
    }

    /// A guest's trapped write.
    pub(crate) fn write<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        (facility, place): (Facilities, Place<'_>),
        value: u64,
    ) -> Result<(), Fault> {
        if facility == Facilities::LBR {
            return self.write_branch(cx, place, value);
        }
        self.ibs.note_access();
        place.accept(value).map(|value| self.ibs.set(place.slot(), value))
    }

    /// Before an entry: puts in hardware what the guest uses, and lends it. `needs_stack` says that
    /// PEBS will copy the branch stack.
    #[inline]
    pub(crate) fn prepare<H: Hardware>(&mut self, cx: &mut Context<'_, H>, needs_stack: bool) {
        let (layout, paused) = (&cx.domain.layout, cx.shell.mode().paused);
        if self.wants_recording(cx.shell, cx.domain) {
            self.branches.note_active();
        }
        if self.ibs.is_active(&layout.ibs_block) {
            self.ibs.note_active();
        }
        let is_in_vmcb = layout.branches.switch == Some(BranchSwitch::Vmcb);
        if !is_in_vmcb && !self.holds_stack && (self.branches.is_in_use() || needs_stack) {
            cx.cpu.load_branches(cx.hardware, self.branches.values());
            self.holds_stack = true;
        }

        let lends_branches = match layout.branches.switch {
            Some(BranchSwitch::Vmcb) => self.branches.is_in_use(),
            switch => switch.is_some() && self.holds_stack,
        };
        let mut lent = Lent::empty();
        lent.set(Lent::BRANCHES, lends_branches && !paused);
        lent.set(Lent::BRANCH_CONTROL, lends_branches && !paused && branches::control_is_own(cx));
        lent.set(Lent::IBS, self.ibs.is_in_use() && !paused);
        if core::mem::replace(&mut self.lent, lent) != lent {
            cx.shell.note_intercepts_changed();
        }
    }

    /// Once the vCPU has arrived on `cpu`.
    #[inline]
    pub(crate) fn load(&self, cpu: &Cpu) {
        if let Some(departure) = self.departure {
            cpu.signals().strays().note_return(departure);
        }
    }

    /// As the vCPU leaves its CPU.
    #[inline]
    pub(crate) fn save<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        departure: Option<Departure>,
    ) {
        self.departure = departure;
        if core::mem::take(&mut self.holds_stack) {
            self.read_stack(cx);
        }
        self.branches.note_save();
        self.ibs.note_save();
    }

    /// The invariants that are stated above.
    #[cfg(feature = "self-check")]
    pub(crate) fn check(
        &self,
        shell: &super::Shell,
        domain: &Domain,
        is_in_guest: bool,
    ) -> Result<(), &'static str> {
        let layout = &domain.layout;
        let is_valid =
            Recorder::<{ Slot::BRANCHES }>::check(&layout.branch_block, self.branches.values())
                .is_ok()
                && Recorder::<{ Slot::IBS }>::check(&layout.ibs_block, self.ibs.values()).is_ok();
        let is_own = self.holds_stack || layout.branches.switch == Some(BranchSwitch::Vmcb);
        super::counters::require([
            (is_valid, "records hold only what their registers can"),
            (shell.is_loaded() || !self.holds_stack, "a saved vCPU has left no branch record"),
            (
                is_own || !is_in_guest || !self.lent.contains(Lent::BRANCHES),
                "only a guest's own branch stack is lent to it",
            ),
        ])
    }
}
