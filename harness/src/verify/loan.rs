//! Borrows a PMU that nobody uses, and gives it back as it was.
//!
//! Every write to the device passes through here.

use std::collections::BTreeMap;

use vpmu_core::vendor::Target;
use vpmu_core::{CounterId, CounterSet, Register};

use super::layout::Layout;
use super::{Answer, Device, Neighbour, Work};
use crate::Problem;
use crate::describe::register_name;

pub const DEBUGCTL: Register = Register(0x1d9);
const PEBS_ENABLE: Register = Register(0x3f1);

const FREE_THE_COUNTERS: &str = "stop perf and other profilers, and switch the watchdog off for \
    now with `sysctl kernel.nmi_watchdog=0`; a counter that still runs is the firmware's";

pub struct Loan<'a> {
    device: &'a mut dyn Device,
    layout: &'a Layout,
    /// What each register that can be read held at the start. No other is ever written.
    found: BTreeMap<Register, u64>,
    /// Whether there is anything to put back.
    is_changed: bool,
}

impl<'a> Loan<'a> {
    /// Only reads.
    pub fn take(device: &'a mut dyn Device, layout: &'a Layout) -> Result<Self, Problem> {
        let found = idle_registers(layout, "", |register| device.read(register))?;
        // A write here might reach a neighbour's counters.
        for Neighbour { cpu, .. } in device.neighbours().unwrap_or_default() {
            let place = format!(" on CPU {cpu}");
            idle_registers(layout, &place, |register| device.read_on(cpu, register))?;
        }
        Ok(Self { device, layout, found, is_changed: false })
    }

    pub fn found(&self, register: Register) -> Option<u64> {
        self.found.get(&register).copied()
    }

    /// The status bits that were set already. Few PMUs could set them again, so they stay.
    pub fn old_flags(&self) -> u64 {
        self.layout.find(Target::Status).and_then(|status| self.found(status)).unwrap_or(0)
    }

    /// Whether a write can give `counter` its count back. Some take only 32 bits and a sign.
    pub fn can_restore(&self, counter: CounterId, width: u32) -> bool {
        self.layout.registers.iter().any(|info| match (info.target, self.found(info.register)) {
            (Target::Count(id), Some(_)) => id == counter,
            (Target::SignExtendedCount(id), Some(count)) => {
                id == counter && (count as i32 as u64 ^ count) << (64 - width) == 0
            }
            _ => false,
        })
    }

    pub fn read(&mut self, register: Register) -> Answer<u64> {
        self.device.read(register)
    }

    pub fn perform(&mut self, work: Work) -> Result<(), Problem> {
        self.device.perform(work)
    }

    pub fn rdpmc(&mut self, index: u32) -> Answer<u64> {
        self.device.rdpmc(index)
    }

    pub fn read_on(&mut self, cpu: usize, register: Register) -> Answer<u64> {
        self.device.read_on(cpu, register)
    }

    /// For questions only, so that no write gets round the loan.
    pub fn device(&self) -> &dyn Device {
        self.device
    }

    /// # Panics
    ///
    /// If the write could do harm or could not be undone.
    pub fn write(&mut self, register: Register, value: u64) -> Answer<()> {
        let forbidden = self.layout.switches(register).unwrap_or_default().forbidden();
        assert!(value & forbidden == 0 && self.found.contains_key(&register));
        self.check_alone_on(register)?;
        let written = self.device.write(register, value)?;
        self.is_changed = true;
        Ok(written)
    }

    /// Fails if somebody else has set a counter up since the start.
    pub fn check_alone(&mut self) -> Result<(), Problem> {
        self.layout.registers.iter().try_for_each(|info| self.check_alone_on(info.register))
    }

    fn check_alone_on(&mut self, register: Register) -> Result<(), Problem> {
        if !self.is_taken(register)? {
            return Ok(());
        }
        let name = register_name(&self.layout.model, register);
        let cause = format!("something began to use {name} during the test");
        Err(Problem::new(cause).suggest(FREE_THE_COUNTERS))
    }

    /// Linux asks every counter for interrupts, and the checks never do.
    fn is_taken(&mut self, register: Register) -> Result<bool, Problem> {
        let (Some(switches), Some(found)) = (self.layout.switches(register), self.found(register))
        else {
            return Ok(false);
        };
        let value = self.device.read(register)?;
        Ok(value.is_ok_and(|value| value & switches.interrupting != 0 && value != found))
    }

    /// Puts everything back, apart from counters that somebody has taken meanwhile. Returns the
    /// registers that did not take their old value.
    pub fn give_back(&mut self) -> Result<Vec<Register>, Problem> {
        if !std::mem::take(&mut self.is_changed) {
            return Ok(Vec::new());
        }
        let layout = self.layout;
        let mut taken = CounterSet::EMPTY;
        for info in &layout.registers {
            if self.is_taken(info.register)? {
                taken |= info.counters;
            }
        }
        let mut own = Vec::new();
        for info in layout.registers.iter().filter(|info| (info.counters & taken).is_empty()) {
            let is_switch = layout.switches(info.register).is_some();
            // Slots come before the metrics that depend on them, and whole counts before narrow.
            let turn = match info.target {
                Target::Count(_) => 0,
                Target::SignExtendedCount(_) => 1,
                Target::Control(_) | Target::GlobalControl if !is_switch => 2,
                Target::Control(_) => 3,
                _ => continue,
            };
            if let Some(found) = self.found(info.register) {
                own.push((turn, info.register, found));
                if is_switch {
                    self.put(info.register, 0)?;
                }
            }
        }
        own.extend(self.found(DEBUGCTL).map(|found| (2, DEBUGCTL, found)));
        own.sort_unstable();

        let mut failed = Vec::from_iter(self.clear_new_flags(taken)?);
        for (_, register, found) in own {
            if !self.put(register, found)? {
                failed.push(register);
            }
        }
        Ok(failed)
    }

    /// Returns the status register if some flag stays.
    fn clear_new_flags(&mut self, taken: CounterSet) -> Result<Option<Register>, Problem> {
        let registers = [Target::Status, Target::StatusClear, Target::GlobalControl];
        let [Some(status), Some(clear), Some(control)] = registers.map(|it| self.layout.find(it))
        else {
            return Ok(None);
        };
        let new = !self.old_flags() & !self.layout.global_bits(taken) & Self::FLAGS;
        let flags = self.device.read(status)?.unwrap_or(0) & new;
        if flags == 0 {
            return Ok(None);
        }
        // Zhaoxin's ZXC clears nothing while its global control is zero.
        if self.device.read(control)? == Ok(0) {
            self.put(control, 1)?;
        }
        let _ = self.device.write(clear, flags)?;
        Ok((self.device.read(status)?.unwrap_or(0) & new != 0).then_some(status))
    }

    /// The status bits that can be a counter's. The others belong to freezing and to buffers.
    pub const FLAGS: u64 = (1 << 48) - 1;

    /// Makes `register` hold `value`, and says whether it does.
    fn put(&mut self, register: Register, value: u64) -> Result<bool, Problem> {
        if self.device.read(register)? != Ok(value) {
            let _ = self.device.write(register, value)?;
        }
        Ok(self.device.read(register)? == Ok(value))
    }
}

/// What each register that can be read holds, unless a counter is in use.
fn idle_registers(
    layout: &Layout,
    place: &str,
    mut read: impl FnMut(Register) -> Answer<u64>,
) -> Result<BTreeMap<Register, u64>, Problem> {
    let others = [DEBUGCTL, PEBS_ENABLE].into_iter();
    let others = others.filter(|&register| layout.model.is_arch_pmu_msr(register));
    let mut found = BTreeMap::new();
    for register in layout.registers.iter().map(|info| info.register).chain(others) {
        let Ok(value) = read(register)? else { continue };
        // With PEBS on, the overflow of any counter might write to memory.
        let running = match register {
            PEBS_ENABLE => u64::MAX,
            _ => layout.switches(register).map_or(0, |it| it.running),
        };
        if value & running != 0 {
            let name = register_name(&layout.model, register);
            let cause = format!("a counter is in use{place}: {name} holds {value:#x}");
            return Err(Problem::new(cause).suggest(FREE_THE_COUNTERS));
        }
        found.insert(register, value);
    }
    Ok(found)
}

impl Drop for Loan<'_> {
    /// For a panic, after which nobody is left to hear of a failure.
    fn drop(&mut self) {
        let _ = self.give_back();
    }
}
