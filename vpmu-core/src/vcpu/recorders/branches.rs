//! A guest's branch records: its accesses, and when it records.

use super::Recorders;
use crate::cpu::Cpu;
use crate::domain::{Domain, Lent};
use crate::error::Fault;
use crate::hardware::Hardware;
use crate::vcpu::shell::{Context, Shell};
use crate::vendor::{BranchSwitch, Place, Slot};

/// What a VM entry must load for the branch records.
#[derive(Clone, Copy, Debug)]
pub struct BranchEntry {
    /// Their bits of DEBUGCTL.
    pub debug_control: u64,
    /// The register in [`Slot::CONTROL`].
    pub control: u64,
    /// XSAVES and XRSTORS must exit, because the physical stack is not the guest's.
    pub traps_xsave: bool,
}

/// Whether hardware's control holds just what the guest has written, and takes no other bits. A
/// freeze in software hides the enable bit, so the control traps wherever one is likely.
pub(super) fn control_is_own<H>(cx: &Context<'_, H>) -> bool {
    let (guest, host) = (&cx.domain.layout, cx.cpu.layout());
    let rules = [guest, host].map(|it| it.branch_block.control().map(|run| run.rule));
    matches!(rules, [Some(guests), Some(hosts)] if guests == hosts)
        && !cx.shell.branches_are_frozen(cx.domain)
        && (!cx.shell.wants_branch_freeze(cx.domain)
            || !cx.shell.uses_hardware()
            || cx.shell.allows_hardware_freeze())
}

/// The bit of the register in [`Slot::CONTROL`] that starts recording, or zero.
#[inline]
fn control_enable(domain: &Domain) -> u64 {
    domain.layout.branch_block.control().map_or(0, |run| run.active)
}

impl Recorders {
    /// Whether the guest has switched recording on. It may be frozen.
    #[inline]
    pub(super) fn wants_recording(&self, shell: &Shell, domain: &Domain) -> bool {
        shell.globals().debug_control() & domain.layout.branches.debug_enable() != 0
            || self.branches.get(Slot::CONTROL) & control_enable(domain) != 0
    }

    /// Call it after [`Self::prepare`]. Nothing is recorded unless the stack is lent.
    #[inline]
    pub(crate) fn for_entry(&self, shell: &Shell, domain: &Domain, cpu: &Cpu) -> BranchEntry {
        let guest = &domain.layout.branches;
        let freeze =
            if shell.hardware_freezes_branches(domain, cpu) { guest.freeze_switch } else { 0 };
        let enable = if self.may_record(shell, domain) { guest.debug_enable() } else { 0 };
        BranchEntry {
            debug_control: shell.globals().debug_control() & (enable | freeze),
            control: self.control_for_hardware(shell, domain),
            traps_xsave: !self.holds_stack,
        }
    }

    #[inline]
    fn may_record(&self, shell: &Shell, domain: &Domain) -> bool {
        self.lent.contains(Lent::BRANCHES) && !shell.branches_are_frozen(domain)
    }

    #[inline]
    pub(super) fn control_for_hardware(&self, shell: &Shell, domain: &Domain) -> u64 {
        let enable = control_enable(domain);
        self.branches.get(Slot::CONTROL) & if self.may_record(shell, domain) { !0 } else { !enable }
    }

    /// After a VM exit: follows what the guest, a freeze or a debug exception has done to the
    /// register that starts recording. `saved` reads it from the VMCS.
    #[inline]
    pub(crate) fn follow_exit(
        &mut self,
        shell: &mut Shell,
        domain: &Domain,
        saved: impl FnOnce() -> u64,
    ) {
        match (domain.layout.branches.switch, domain.layout.branch_block.control()) {
            (Some(BranchSwitch::DebugControl(enable)), _) if self.may_record(shell, domain) => {
                let is_stopped = saved() & enable == 0;
                if is_stopped {
                    shell.clear_branch_enable(domain);
                }
            }
            (_, Some(run)) if self.holds_stack => {
                let saved = saved();
                if saved != self.control_for_hardware(shell, domain) {
                    self.branches.set(Slot::CONTROL, run.rule.readable(saved));
                }
            }
            _ => {}
        }
    }

    #[inline]
    pub(crate) fn holds_stack(&self) -> bool {
        self.holds_stack
    }

    /// The guest has tried XSAVES or XRSTORS, and will again after the next entry.
    pub(crate) fn note_xsave(&mut self) {
        self.branches.note_active();
    }

    /// What Intel's processors do as they deliver a debug exception.
    pub(crate) fn stop_recording(&mut self, shell: &mut Shell, domain: &Domain) {
        shell.clear_branch_enable(domain);
        if domain.layout.branches.switch == Some(BranchSwitch::Vmcs) {
            self.branches
                .set(Slot::CONTROL, self.branches.get(Slot::CONTROL) & !control_enable(domain));
        }
    }

    pub(super) fn read_branch<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        place: Place<'_>,
    ) -> Result<u64, Fault> {
        self.require_within_depth(place)?;
        self.branches.note_access();
        if self.holds_stack && place.slot() >= Slot::FROM {
            self.refresh(cx, place);
        }
        Ok(self.branches.get(place.slot()))
    }

    pub(super) fn write_branch<H: Hardware>(
        &mut self,
        cx: &mut Context<'_, H>,
        place: Place<'_>,
        written: u64,
    ) -> Result<(), Fault> {
        self.require_within_depth(place)?;
        let value = place.accept(written)?;
        if place.slot() == Slot::DEPTH {
            check_depth(cx.domain, value)?;
            (Slot::FROM.0..Slot::TOP.0).for_each(|slot| self.branches.set(Slot(slot), 0));
        }
        self.branches.note_access();
        self.branches.set(place.slot(), value);
        // The control reaches hardware only through a VM entry.
        if self.holds_stack
            && place.slot() != Slot::CONTROL
            && let Some(physical) = cx.cpu.layout().branch_block.find(place.register())
        {
            cx.cpu.write_branch(cx.hardware, physical, value);
        }
        Ok(())
    }

    /// Reads all that hardware or the guest can have changed.
    pub(super) fn read_stack<H: Hardware>(&mut self, cx: &mut Context<'_, H>) {
        let (block, depth) = (&cx.domain.layout.branch_block, self.branches.get(Slot::DEPTH));
        for run in block.runs().iter().filter(|run| run.slot >= Slot::FROM) {
            for place in run.places().filter(|&place| is_within(depth, place)) {
                self.refresh(cx, place);
            }
        }
    }

    #[inline]
    fn refresh<H: Hardware>(&mut self, cx: &mut Context<'_, H>, place: Place<'_>) {
        let value = cx.cpu.read_branch(cx.hardware, place);
        self.branches.set(place.slot(), place.run.rule.readable(value));
    }

    fn require_within_depth(&self, place: Place<'_>) -> Result<(), Fault> {
        is_within(self.branches.get(Slot::DEPTH), place).then_some(()).ok_or(beyond_depth(place))
    }
}

/// A `depth` of zero is that of a stack whose depth cannot be chosen.
#[inline]
pub(super) fn is_within(depth: u64, place: Place<'_>) -> bool {
    depth == 0 || u64::from(place.index) < depth
}

pub(super) fn beyond_depth(place: Place<'_>) -> Fault {
    Fault::Absent { register: place.register(), why: "the entry is beyond the chosen depth" }
}

pub(super) fn check_depth(domain: &Domain, depth: u64) -> Result<(), Fault> {
    let Some(run) = domain.layout.branch_block.at(Slot::DEPTH) else { return Ok(()) };
    if domain.layout.branches.allowed_depths().any(|allowed| allowed == depth) {
        return Ok(());
    }
    let register = Place { run, index: 0 }.address().name();
    Err(Fault::Conflict { register, why: "CPUID leaf 0x1c does not list that depth" })
}
