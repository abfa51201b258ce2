//! The interrupts that a vCPU gets, each held against its twin's.

use vpmu_core::{Lvtpc, Register};
use vpmu_harness::internals::{Expect, Mode, Outcome, Statement};

use super::{Checked, Trial};
use crate::family::Code;
use crate::registers::amd;

impl Trial {
    /// Half of all choices strike within four accesses, and half on either side of one.
    pub(super) fn inject_nmi(&mut self, choice: u8) -> Checked {
        let accesses = u32::from(choice / 2) % if choice < 128 { 4 } else { 64 };
        let statement = if choice.is_multiple_of(2) { Statement::Nmi } else { Statement::NmiAfter };
        self.execute(statement(accesses)).map(drop)
    }

    /// Whether the CPU that awaits an injected NMI has a flag in PerfMonV2's status register.
    pub(super) fn is_flagged_where_nmi_waits(&mut self) -> bool {
        let cpu = self.nmi_cpu.and_then(|cpu| self.engine.hypervisor().simulated(cpu).ok());
        cpu.and_then(|cpu| cpu.peek(amd::STATUS)).is_some_and(|flags| flags != 0)
    }

    /// With PerfMonV2 nothing tells another device's NMI from a new overflow of a counter whose
    /// last one the guest has yet to acknowledge. So an NMI that strikes while a flag is set may
    /// repeat one interrupt of the vCPU that is running there.
    pub(super) fn follow_nmi(&mut self, statement: &Statement, was_flagged: bool) {
        if matches!(statement, Statement::Nmi(_) | Statement::NmiAfter(_)) {
            self.nmi_cpu = Some(self.cpu);
        }
        let Some(cpu) = self.nmi_cpu else { return };
        if self.engine.hypervisor().simulated(cpu).is_ok_and(|cpu| cpu.awaits_nmi()) {
            return;
        }
        let is_flagged = was_flagged || self.is_flagged_where_nmi_waits();
        self.nmi_cpu = None;
        if is_flagged
            && !(self.setup.on_vector || self.setup.reserve)
            && let Some(vcpu) = self.scheduled[cpu as usize]
            && let Some(twin) = &mut self.vcpus[vcpu].twin
        {
            twin.due.allow_repeat();
            // If it does, it freezes the branch records as any interrupt would.
            let written = match *statement {
                Statement::Wrmsr { msr, .. } => Some(Register(msr)),
                _ => None,
            };
            twin.sampling.is_unpredictable |= twin.may_freeze_again(written);
        }
    }

    /// All that the running vCPU has ever had.
    pub(super) fn interrupts_delivered(&mut self) -> u64 {
        self.engine.hypervisor().running(self.cpu).map_or(0, |vcpu| vcpu.guest().interrupts())
    }

    /// Lets the running vCPU's interrupts land.
    pub(super) fn settle(&mut self) -> Checked {
        if self.running().is_some_and(|vcpu| self.vcpus[vcpu].is_unsettled) {
            self.run_events(Code::IDLING, self.setup.skid.into(), Mode::User)?;
            self.note_settled();
        }
        Ok(())
    }

    /// Notes that no interrupt is on its way to the running vCPU.
    pub(super) fn note_settled(&mut self) {
        if let Some(vcpu) = self.running() {
            self.vcpus[vcpu].is_unsettled = false;
        }
        if let Some(twin) = self.twin() {
            twin.due.land();
        }
    }

    /// On bare metal too, a guest that does not wait for its interrupts before it masks or unmasks
    /// gets a result that depends on the skid.
    pub(super) fn set_lvtpc(&mut self, value: Lvtpc) -> Checked {
        self.settle()?;
        self.execute(Statement::WriteLvtpc(value.0))?;
        if let Some(twin) = self.twin() {
            twin.set_lvtpc(value);
        }
        Ok(())
    }

    /// Waits for the running vCPU's interrupts, and compares their number and LVTPC.
    pub(super) fn count_interrupts(&mut self) -> Checked {
        self.settle()?;
        self.count_interrupts_so_far()?;
        self.flush_page()?;
        let lvtpc = self.twin().map(|twin| Expect::Value(twin.pmu().lvtpc().0.into()));
        lvtpc.map_or(Ok(()), |lvtpc| self.require(Statement::ReadLvtpc(lvtpc)))
    }

    /// Compares the number of interrupts, and gives up one that is on its way.
    pub(super) fn count_interrupts_so_far(&mut self) -> Checked {
        let due = self.twin().map_or(0..=0, |twin| twin.due.take());
        let outcome = self.execute(Statement::Pmis(Expect::Any))?;
        let Outcome::Value(had) = outcome else {
            return self.verify(false, &outcome);
        };
        let is_right = due.contains(&had);
        if !is_right && self.is_compared() {
            self.trace.pop();
            self.trace.push(Statement::Pmis(Expect::Value(had.clamp(*due.start(), *due.end()))));
        }
        self.verify(is_right, &outcome)
    }
}
