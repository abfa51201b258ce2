//! Replacing a running vCPU's state: reset, snapshots, and what a capture implies.

use vpmu_core::embedding::Nesting;
use vpmu_core::vendor::Target;
use vpmu_core::{Domain, Register, RestoreError, Snapshot};
use vpmu_sim::Name;

use super::guest::Platform;
use super::{Guest, Physical, Running};

const INTEL_STATUS: Register = Register(0x38e);
const PEBS_BUFFER_FULL: u64 = 1 << 62;

/// A vCPU as it travels in a migration stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Saved {
    /// The library's encoding of its PMU.
    pub bytes: Vec<u8>,
    platform: Platform,
    nesting: u8,
}

impl Running<'_> {
    /// Resets the vCPU, with its LVTPC.
    pub fn reset(&mut self) {
        self.while_saved(|cpu, guest| {
            cpu.common.handler.breach(guest.pmu.reset().err());
            guest.replace_platform(Platform::at_reset());
            guest.judged = cpu.common.new_life();
        });
    }

    /// Saves the vCPU's state.
    pub fn snapshot(&mut self) -> Saved {
        self.while_saved(|cpu, guest| {
            let snapshot = cpu.insist(|_, _| guest.pmu.snapshot());
            let bytes = snapshot.map(|snapshot| snapshot.to_bytes().to_vec()).unwrap_or_default();
            Saved {
                bytes,
                platform: guest.platform.clone(),
                nesting: guest.pmu.nesting().to_byte(),
            }
        })
    }

    /// Replaces the vCPU's state, unless the library refuses.
    pub fn restore(&mut self, saved: &Saved) -> Result<(), RestoreError> {
        let snapshot = Snapshot::from_bytes(&saved.bytes)?;
        self.in_host(|cpu, guest| {
            guest.while_saved(cpu, |cpu, guest| guest.replace_state(cpu, saved, &snapshot))?;
            guest.tell_judge_of_records(cpu);
            Ok(())
        })
    }

    /// Makes a register hold `value`, as if by causes that were not seen. It costs nothing and
    /// raises no interrupt.
    pub(crate) fn assume(&mut self, register: Register, value: u64) -> Result<(), RestoreError> {
        self.unmetered(|running| {
            running.while_saved(|cpu, guest| {
                let mut snapshot = guest.pmu.snapshot()?;
                let place = place_in(&mut snapshot, guest.domain(), register);
                let own_bits = guest.model().shared_bits(register);
                match (place, own_bits) {
                    (Some(place), bits) => *place = value & bits.unwrap_or(u64::MAX),
                    (None, Some(_)) => {}
                    (None, None) => return Err(RestoreError::NoSuchRegister(register)),
                }
                guest.pmu.restore(&snapshot)?;
                if own_bits.is_some() {
                    guest.platform.write(register, value);
                }
                guest.tell_judge(cpu, &snapshot);
                Ok(())
            })
        })
    }

    /// The vCPU's state, to look at. It costs nothing.
    pub fn inspect(&mut self) -> Option<Snapshot> {
        self.unmetered(|running| running.while_saved(|_, guest| guest.pmu.snapshot().ok()))
    }

    /// Runs `action` in the hypervisor, with the vCPU off its CPU.
    pub(crate) fn while_saved<T>(
        &mut self,
        action: impl FnOnce(&mut Physical, &mut Guest) -> T,
    ) -> T {
        self.in_host(|cpu, guest| guest.while_saved(cpu, action))
    }
}

impl Guest {
    fn while_saved<T>(
        &mut self,
        cpu: &mut Physical,
        action: impl FnOnce(&mut Physical, &mut Self) -> T,
    ) -> T {
        self.save(cpu);
        let result = action(cpu, self);
        let loaded = self.load(cpu);
        cpu.common.handler.breach(loaded.err());
        result
    }

    fn replace_state(
        &mut self,
        cpu: &mut Physical,
        saved: &Saved,
        snapshot: &Snapshot,
    ) -> Result<(), RestoreError> {
        // A paravirtual guest runs no guests.
        let nesting = Nesting::from_byte(if self.pv.is_some() { 0 } else { saved.nesting });
        let before = self.pmu.nesting();
        self.pmu.set_nesting(nesting)?;
        if let Err(error) = self.restore(&cpu.common.paravirt.xenpmu, snapshot) {
            self.pmu.set_nesting(before)?;
            return Err(error);
        }
        self.replace_platform(saved.platform.clone());
        self.platform.inner.take_if(|_| !nesting.is_inner());
        self.tell_judge(cpu, snapshot);
        Ok(())
    }

    /// Tells the judge of the branch records and IBS samples that a snapshot has just brought.
    fn tell_judge_of_records(&mut self, cpu: &mut Physical) {
        if self.model().facilities().is_empty() {
            return;
        }
        for register in Vec::from_iter(cpu.sim.record_names().filter_map(Name::register)) {
            if let Ok(value) = cpu.call(|pmu, hardware| self.pmu.read_msr(pmu, hardware, register))
            {
                cpu.sim.restored_register(&mut self.judged, register, value);
            }
        }
    }

    /// Tells the simulator's judge that the values in `snapshot` are now this guest's own.
    fn tell_judge(&mut self, cpu: &Physical, snapshot: &Snapshot) {
        let global_control = self.model().registers().find(|it| it.target == Target::GlobalControl);
        let global_control = global_control.map(|it| it.register).zip(snapshot.global_control);
        let registers = snapshot.registers.iter().map(|saved| (saved.register, saved.value));
        // A guest without PEBS can have set that bit by hand.
        let pebs_status =
            (snapshot.status & PEBS_BUFFER_FULL != 0).then_some((INTEL_STATUS, PEBS_BUFFER_FULL));
        for (register, value) in registers.chain(global_control).chain(pebs_status) {
            cpu.sim.restored_register(&mut self.judged, register, value);
        }
    }
}

/// Where `snapshot` keeps the state that `register`, or an alias of it, leads to.
pub(crate) fn place_in<'a>(
    snapshot: &'a mut Snapshot,
    domain: &Domain,
    register: Register,
) -> Option<&'a mut u64> {
    let state = |register| domain.register(register).map(|info| info.target.state());
    match state(register)? {
        Target::GlobalControl => snapshot.global_control.as_mut(),
        Target::Status => Some(&mut snapshot.status),
        target => {
            let mut registers = snapshot.registers.iter_mut();
            registers
                .find(|saved| state(saved.register) == Some(target))
                .map(|saved| &mut saved.value)
        }
    }
}
