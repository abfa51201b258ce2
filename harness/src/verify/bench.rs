//! Makes each access on the device and on the model, and notes where they part.

use std::collections::BTreeSet;

use vpmu_core::vendor::Target;
use vpmu_core::{AccessFault, CounterSet, Register};
use vpmu_sim::{self as sim, Core};

use super::Device;
use super::layout::Layout;
use super::loan::{DEBUGCTL, Loan};
use super::report::{Check, Report};
use crate::Problem;
use crate::describe::{counter_name, register_name};
use crate::trace::{Expect, Statement};

/// Why a trial ended early.
pub enum Halt {
    Differs(Mismatch),
    Cannot(Problem),
}

impl From<Problem> for Halt {
    fn from(problem: Problem) -> Self {
        Self::Cannot(problem)
    }
}

/// One access that the device and the model answered differently.
#[derive(Clone, Copy)]
pub struct Mismatch {
    pub register: Register,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Missing,
    Extra,
    Refuses(u64),
    Accepts(u64),
    Reads { actual: u64, expected: u64 },
}

impl Kind {
    /// To follow the register's name.
    pub fn words(self) -> String {
        match self {
            Self::Missing => "a read faults, though the model has the register".into(),
            Self::Extra => "a read succeeds, though the model has no such register".into(),
            Self::Refuses(value) => format!("a write of {value:#x} faults; the model accepts it"),
            Self::Accepts(value) => format!("a write of {value:#x} succeeds; the model faults"),
            Self::Reads { actual, expected } => {
                format!("it reads {actual:#x}; the model reads {expected:#x}")
            }
        }
    }
}

/// Between trials, both PMUs are as after a reset.
pub struct Bench<'a> {
    pub layout: &'a Layout,
    pub loan: Loan<'a>,
    pub report: Report,
    /// The counters that may be written, and that keep a value.
    pub counters: CounterSet,
    /// Those of them that have not miscounted instructions.
    pub working: CounterSet,
    model: Core,
    /// The registers that the next trial needs reset.
    written: BTreeSet<Register>,
    /// What the device did in this trial.
    log: Vec<Statement>,
}

impl<'a> Bench<'a> {
    pub fn new(device: &'a mut dyn Device, layout: &'a Layout) -> Result<Self, Problem> {
        let mut bench = Self {
            layout,
            loan: Loan::take(device, layout)?,
            report: Report::new(layout),
            counters: CounterSet::EMPTY,
            working: CounterSet::EMPTY,
            model: Core::bare(layout.processor),
            written: BTreeSet::new(),
            log: Vec::new(),
        };
        for (id, info) in layout.counters() {
            if bench.loan.found(info.count).and(bench.loan.found(info.control)).is_none() {
                // The first check reports it.
            } else if bench.loan.can_restore(id, info.width) {
                bench.counters = bench.counters.with(id, true);
            } else {
                let name = counter_name(&layout.model, id);
                bench.report.leave_out(format!("{name}, since no write could put its count back"));
            }
        }
        // A stopped counter may still have its old event and its interrupt bit.
        for info in &layout.registers {
            let is_own = match info.target.state() {
                Target::Count(id) => bench.counters.contains(id),
                Target::Control(_) => layout.switches(info.register).is_some(),
                target => target == Target::GlobalControl,
            };
            if is_own && bench.has(info.register) {
                bench.written.insert(info.register);
            }
        }
        bench.reset()?;
        Ok(bench)
    }

    pub fn finish(mut self) -> Result<Report, Problem> {
        self.report.unrestored(self.layout, self.loan.give_back()?);
        Ok(self.report)
    }

    pub fn model(&mut self) -> sim::Cpu<'_> {
        self.model.cpu(0)
    }

    /// Whether the device has `register`.
    pub fn has(&self, register: Register) -> bool {
        self.loan.found(register).is_some()
    }

    /// The first address that leads to `target`, if the device has it.
    pub fn find(&self, target: Target) -> Option<Register> {
        self.layout.find(target).filter(|&register| self.has(register))
    }

    /// Runs `steps` and reports their first mismatch. Returns whether there was none.
    pub fn trial(
        &mut self,
        check: Check,
        steps: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> Result<bool, Problem> {
        let Some((Mismatch { register, kind }, trace)) = self.attempt(check, steps)? else {
            return Ok(true);
        };
        let last_write = trace.iter().rev().find_map(Statement::written);
        let words = match (kind, last_write) {
            (Kind::Reads { .. }, Some(value)) if trace.len() == 2 => {
                format!("after a write of {value:#x} {}", kind.words())
            }
            _ => kind.words(),
        };
        self.differs(check, register, words, trace);
        Ok(false)
    }

    /// The same, but leaves the report to the caller, who gets the mismatch and its trace.
    pub fn attempt(
        &mut self,
        check: Check,
        steps: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> Result<Option<(Mismatch, Vec<Statement>)>, Problem> {
        self.report.tried(check);
        let mismatch = match steps(self) {
            Ok(()) => None,
            Err(Halt::Differs(mismatch)) => Some(mismatch),
            Err(Halt::Cannot(problem)) => return Err(problem),
        };
        if mismatch.is_some() {
            self.loan.check_alone()?;
        }
        let trace = std::mem::take(&mut self.log);
        self.reset()?;
        Ok(mismatch.map(|mismatch| (mismatch, trace)))
    }

    pub fn differs(&mut self, check: Check, at: Register, words: String, trace: Vec<Statement>) {
        self.report.differs(check, register_name(&self.layout.model, at), words, trace);
    }

    /// The trial so far.
    pub fn log(&mut self) -> &mut Vec<Statement> {
        &mut self.log
    }

    pub fn write(&mut self, register: Register, value: u64) -> Result<(), Halt> {
        self.written.insert(register);
        let actual = self.write_device(register, value)?;
        let expect = if actual.is_ok() { Expect::Success } else { Expect::Gp };
        self.log.push(Statement::Wrmsr { msr: register.0, value, expect });
        let kind = match (actual, self.model().guest_write(register, value)) {
            (Err(_), Ok(())) => Kind::Refuses(value),
            (Ok(()), Err(_)) => Kind::Accepts(value),
            _ => return Ok(()),
        };
        Err(Halt::Differs(Mismatch { register, kind }))
    }

    pub fn read(&mut self, register: Register) -> Result<(), Halt> {
        let compared = match self.layout.info(register).map(|info| info.target.state()) {
            Some(Target::Status) => Loan::FLAGS & !self.loan.old_flags(),
            _ => !self.foreign_bits(register),
        };
        self.read_bits(register, compared)
    }

    /// Compares only `bits`. With none, it asks whether the register exists.
    pub fn read_bits(&mut self, register: Register, bits: u64) -> Result<(), Halt> {
        let actual = self.loan.read(register)?.map(|value| value & bits);
        let expect = match actual {
            Ok(_) if bits == 0 => Expect::Success,
            Ok(value) => Expect::Value(value),
            Err(AccessFault) => Expect::Gp,
        };
        self.log.push(Statement::Rdmsr { msr: register.0, expect });
        let kind = match (actual, self.model().guest_read(register).map(|value| value & bits)) {
            (Err(_), Ok(_)) => Kind::Missing,
            (Ok(_), Err(_)) => Kind::Extra,
            (Ok(actual), Ok(expected)) if actual != expected => Kind::Reads { actual, expected },
            _ => return Ok(()),
        };
        Err(Halt::Differs(Mismatch { register, kind }))
    }

    /// Debuggers and the kernel have their own bits in DEBUGCTL, which stay as they are.
    fn foreign_bits(&self, register: Register) -> u64 {
        self.loan.found(register).filter(|_| register == DEBUGCTL).unwrap_or(0)
    }

    fn write_device(&mut self, register: Register, value: u64) -> super::Answer<()> {
        self.loan.write(register, value | self.foreign_bits(register))
    }

    /// Stops the counters before it clears what they might change. A fault has been reported, or
    /// will be, by the check of that register.
    fn reset(&mut self) -> Result<(), Problem> {
        let layout = self.layout;
        let mut written = Vec::from_iter(std::mem::take(&mut self.written));
        written.sort_by_key(|&register| layout.switches(register).is_none());
        for register in written {
            let value = match layout.info(register).map(|info| info.target.state()) {
                Some(Target::GlobalControl) => layout.global_bits(layout.model.general_counters()),
                Some(Target::Status | Target::StatusClear | Target::StatusSet) => continue,
                _ => 0,
            };
            let _ = self.write_device(register, value)?;
        }
        if let (Some(status), Some(clear)) =
            (self.find(Target::Status), self.find(Target::StatusClear))
        {
            let flags = self.loan.read(status)?.unwrap_or(0) & Loan::FLAGS & !self.loan.old_flags();
            if flags != 0 {
                let _ = self.loan.write(clear, flags)?;
            }
        }
        self.model = Core::bare(layout.processor);
        Ok(())
    }
}
