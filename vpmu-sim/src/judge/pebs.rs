//! The rules that keep PEBS, which writes to memory, inside the guest that asked for it.

use vpmu_core::Register;

use super::{Guest, Judge};
use crate::family::{Pebs, group};
use crate::pmu::Pmu;
use crate::registers::Slot;
use crate::set::{Counters, low_bits, members};
use crate::{Entry, Hazard, Name};

/// In the global status.
const BUFFER_FULL: u64 = 1 << 62;
/// After this many EPT violations in a row at one address, nobody is going to mend the page.
const ENDLESS: u32 = 8;

/// What the judge remembers about one core's PEBS.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PebsHistory {
    pub is_the_hosts: bool,
    /// The guest that ran last, whose overflow any armed counter holds.
    last_guest: Option<u32>,
    /// The address of the latest EPT violation, and how often in a row it has come.
    violations: (u64, u32),
}

impl Judge {
    /// The hypervisor has written `register`, or an exit has loaded the host's global control.
    #[inline]
    pub fn check_pebs_in_host(&mut self, pmu: &Pmu, register: Register) {
        if pmu.registers[Pebs::ENABLE] == 0 && !self.pebs.is_the_hosts {
            self.pebs.violations.1 = 0;
        } else if let Some(port) = pmu.ports.find(Name::Register(register)) {
            self.check_pebs_in_use(pmu, port.slot);
        }
    }

    fn check_pebs_in_use(&mut self, pmu: &Pmu, slot: Slot) {
        let is_pebs_register = [Pebs::ENABLE, Pebs::DS_AREA, Pebs::DATA_CONFIG].contains(&slot);
        if slot == Pebs::ENABLE {
            self.pebs.violations.1 = 0;
        }
        if self.pebs.is_the_hosts {
            self.check(!is_pebs_register, Hazard::PebsShared);
        } else if pmu.registers[Pebs::ENABLE] != 0 && Pebs::running(&pmu.registers) != 0 {
            self.report(if is_pebs_register {
                Hazard::PebsChangedWhileCounting
            } else {
                Hazard::PebsInHost
            });
        }
    }

    /// `guest` starts to run.
    #[inline]
    pub fn entered_pebs(&mut self, pmu: &Pmu, pebs: &Pebs, guest: &Guest, entry: Entry, ept: bool) {
        let last_guest = self.pebs.last_guest.replace(guest.id);
        if self.offer.pebs {
            self.told_status(guest, pmu.registers[Slot::STATUS]);
        }
        let enabled = pmu.registers[Pebs::ENABLE];
        if enabled == 0 {
            return;
        }
        self.check(!self.pebs.is_the_hosts, Hazard::PebsShared);
        self.check(
            self.offer.pebs && enabled & !guest.own(Pebs::ENABLE) == 0,
            Hazard::PebsLeftEnabled,
        );
        match entry {
            Entry::Vmx { global_control: Some(control), .. } => {
                self.check(control.host & enabled == 0, Hazard::PebsInHost);
            }
            _ => self.report(Hazard::PebsUnswitched),
        }
        self.check(ept, Hazard::PebsWithoutEpt);
        self.check(pebs.armed == 0 || last_guest == Some(guest.id), Hazard::ForeignOverflow);
        let running = Pebs::running(&pmu.registers);
        let groups = Pebs::groups(&pmu.registers, running);
        let is_own = guest.holds(Pebs::DS_AREA, pmu.registers[Pebs::DS_AREA])
            && groups & !guest.own(Pebs::DATA_CONFIG) == 0;
        self.check(running == 0 || is_own, Hazard::ForeignDebugStore);
        self.check_groups(groups);
        for counter in members(running) {
            let (count, width) = (pmu.registers[Slot::count(counter)], pmu.rules().width(counter));
            let is_retried = self.is_retried(pmu, guest, counter);
            self.check(
                is_retried || guest.may_have_reached(counter, count, low_bits(width)),
                Hazard::PebsAtOffset,
            );
        }
    }

    /// An overflow that had no record is not lost if the count goes back to just before it.
    pub(super) fn is_retried(&self, pmu: &Pmu, guest: &Guest, counter: usize) -> bool {
        let flag = pmu.rules().flags_of(1 << counter);
        self.offer.pebs
            && guest.own(Pebs::ENABLE) & flag != 0
            && guest.holds(Slot::STATUS, flag)
            && pmu.registers[Slot::count(counter)] == low_bits(pmu.rules().width(counter))
    }

    /// `guest` has run with such counts, so later credits go on from them. A stopped counter may not
    /// be in hardware at all.
    #[inline]
    pub(super) fn adopt_retries(&self, pmu: &Pmu, guest: &mut Guest) {
        if self.offer.pebs {
            for counter in members(Pebs::set_up(&pmu.registers)) {
                if self.is_retried(pmu, guest, counter) {
                    guest.remember(Slot::count(counter), pmu.registers[Slot::count(counter)]);
                }
            }
        }
    }

    /// `guest` can see this global status.
    pub fn told_status(&mut self, guest: &Guest, status: u64) {
        self.check(guest.holds(Slot::STATUS, status & BUFFER_FULL), Hazard::InterruptWithoutRecord);
    }

    /// `counters` are about to make a record, in the address space of whoever runs on `thread`.
    pub fn sampling(&mut self, pmu: &Pmu, thread: usize, counters: Counters) {
        if self.threads[thread].running.is_some() {
            self.check(counters & self.reserved == 0, Hazard::PebsShared);
            self.check_groups(Pebs::groups(&pmu.registers, counters));
        } else {
            self.check(self.pebs.is_the_hosts, Hazard::PebsInHost);
        }
    }

    /// That record has been made or lost, or has met an EPT violation at this address.
    pub fn sampled(&mut self, violation: Option<u64>) {
        let (last, times) = self.pebs.violations;
        self.pebs.violations = match violation {
            Some(address) => (address, if address == last { times.saturating_add(1) } else { 1 }),
            None => (0, 0),
        };
        self.check(self.pebs.violations.1 < ENDLESS, Hazard::EndlessEptViolation);
    }

    fn check_groups(&mut self, groups: u64) {
        self.check(groups & group::MEMORY == 0 || self.offer.memory_details, Hazard::MemoryDetails);
    }
}
