//! A guest's reads and writes, each compared with its twin's.

use vpmu_core::{Register, RegisterFile};
use vpmu_harness::internals::{Expect, Outcome, Statement};
use vpmu_sim::{Fault, Name};

use super::{Checked, ODD_ONE, Trial, Vcpu};
use crate::Value;
use crate::driver::{Driver, Write};
use crate::family::Family;
use crate::registers::{DEBUGCTL, FREEZE_ON_PMI, MISC_ENABLE, TSC, amd, ibs, intel, itanium, lbr};
use crate::twin::Withheld;

impl Trial {
    /// Makes the writes that the guest's driver asks for.
    pub(super) fn drive(&mut self, writes: impl FnOnce(&Driver) -> Vec<Write>) -> Checked {
        let writes = self.twin().map(|twin| writes(&twin.driver())).unwrap_or_default();
        writes.into_iter().try_for_each(|(register, value)| self.write(register, value))
    }

    pub(super) fn write_any(&mut self, choice: u8, value: Value) -> Checked {
        let registers: Vec<_> = self.names.iter().copied().filter_map(Name::register).collect();
        pick(&registers, choice).map_or(Ok(()), |register| self.write(register, value))
    }

    pub(super) fn stray(&mut self, address: u32, value: u64) -> Checked {
        let register = match self.family {
            Family::Itanium if address & 0x100 == 0 => itanium::pmc(address),
            Family::Itanium => itanium::pmd(address),
            _ if Register(address).as_indexed().is_some() => return Ok(()),
            // The APIC is the embedder's, and the twin has none.
            Family::Amd if ibs::EXTENDED_LVT.contains(&address) => return Ok(()),
            _ => {
                self.read(Name::Rdpmc(address))?;
                Register(address)
            }
        };
        self.write(register, Value::Bits(value))?;
        self.read(Name::Register(register))
    }

    pub(super) fn read_any(&mut self, choice: u8) -> Checked {
        pick(&self.names, choice).map_or(Ok(()), |name| self.read(name))
    }

    pub(super) fn read_all(&mut self) -> Checked {
        self.names.clone().into_iter().try_for_each(|name| self.read(name))
    }

    pub(super) fn read(&mut self, name: Name) -> Checked {
        self.compare_read(name)?;
        self.retire()
    }

    fn compare_read(&mut self, name: Name) -> Checked {
        let statement = |expect| read_statement(name, expect);
        if self.is_intercepted(name) {
            return self.require(statement(Expect::Gp));
        }
        // An edit reads back as it was made, until the flush has checked it and drawn its effects.
        if self.may_have_edited_page {
            self.flush_page()?;
        }
        if let Some(register) = name.register() {
            self.await_freeze(register)?;
        }
        match name.register() {
            // The trace language cannot read it.
            Some(itanium::PSR) => return Ok(()),
            // These are the embedder's.
            Some(TSC | MISC_ENABLE) => return self.execute(statement(Expect::Any)).map(drop),
            Some(DEBUGCTL) => return self.read_debug_control(),
            _ => {}
        }
        let (shows_through, is_ungranted) =
            (self.shows_through(name), self.is_ungranted_record(name));
        let bare =
            self.twin().filter(|_| !is_ungranted).map(|twin| match (twin.withheld(name), name) {
                (Some(Withheld::Absent), _) => Err(Fault::NoSuchRegister),
                (Some(Withheld::Empty | Withheld::OnlyZero | Withheld::Unstartable(_)), _) => Ok(0),
                (None, Name::Register(register)) => twin.pmu().guest_read(register),
                (None, Name::Rdpmc(index)) => twin.pmu().guest_rdpmc(index),
            });
        let is_inexact = self.twin().is_some_and(|twin| twin.may_divide_more_slots(name));
        let doubtful = self.twin().map_or(0, |twin| twin.doubtful_bits(name));
        match bare {
            Some(Ok(value)) if doubtful != 0 => {
                let outcome = self.execute(statement(Expect::Any))?;
                let agrees = matches!(outcome, Outcome::Value(it) if (it ^ value) & !doubtful == 0);
                self.verify(agrees, &outcome)
            }
            Some(Ok(_)) if is_inexact => {
                let outcome = self.execute(statement(Expect::Any))?;
                self.verify(matches!(outcome, Outcome::Value(_)), &outcome)
            }
            Some(Ok(value)) => {
                let shown = self.twin().map_or(0, |twin| twin.shown_bits(name));
                self.require(statement(Expect::Value(value & shown)))
            }
            Some(Err(fault)) if !shows_through => self.require_fault(name, fault, statement),
            _ => {
                let outcome = self.execute(statement(Expect::Any))?;
                self.verify(!matches!(outcome, Outcome::Value(1..)), &outcome)
            }
        }
    }

    /// Ends the interrupt handler of a paravirtual guest, if it is in one.
    pub(super) fn flush_page(&mut self) -> Checked {
        let Vcpu { twin, has_strayed, .. } = &self.vcpus[ODD_ONE];
        // One without a PMU has no page, and one that has strayed flushes when it likes.
        if !self.is_paravirtual() || twin.is_none() || *has_strayed {
            return Ok(());
        }
        self.may_have_edited_page = false;
        let outcome = self.command("xenpmu flush")?;
        self.verify(outcome == Outcome::Done, &outcome)
    }

    /// Whether `name` is one of AMD's shared counters, which may read as 0 once declared unused.
    fn shows_through(&self, name: Name) -> bool {
        self.family == Family::Amd
            && self.setup.uncore_unused
            && matches!(name, Name::Rdpmc(amd::CORE_COUNTERS..))
            && self.names.contains(&name)
    }

    /// Whether `name` is a register of branch records that the guest is not granted. Those of its
    /// model read as zero and drop writes, and the others fault.
    fn is_ungranted_record(&mut self, name: Name) -> bool {
        let (family, is_hosts) = (self.family, self.record_names.contains(&name));
        let (Some(twin), Some(register)) = (self.twin(), name.register()) else { return false };
        let is_single = lbr::SINGLE.contains(&register.0);
        match family {
            Family::P5 | Family::Itanium => false,
            Family::Amd => is_single,
            _ if twin.has_branches() => is_single && twin.pmu().peek(register).is_none(),
            Family::Intel | Family::NetBurst => is_single || is_hosts || lbr::is_legacy(register),
        }
    }

    fn await_freeze(&mut self, register: Register) -> Checked {
        let awaits = self.twin().is_some_and(|twin| twin.awaits_freeze_in(register));
        if awaits { self.settle() } else { Ok(()) }
    }

    /// The rest of DEBUGCTL is the embedder's.
    fn read_debug_control(&mut self) -> Checked {
        let bare = self.twin().and_then(|twin| twin.pmu().peek(DEBUGCTL)).unwrap_or(0);
        let outcome = self.execute(read_statement(Name::Register(DEBUGCTL), Expect::Any))?;
        let seen = if let Outcome::Value(value) = outcome { value } else { 0 };
        let own = self.twin().map_or(FREEZE_ON_PMI, |twin| twin.own_bits(DEBUGCTL));
        self.verify(seen & own == bare, &outcome)
    }

    pub(super) fn write(&mut self, register: Register, value: Value) -> Checked {
        self.compare_write(register, value)?;
        self.retire()
    }

    fn compare_write(&mut self, register: Register, value: Value) -> Checked {
        if self.is_intercepted(Name::Register(register)) {
            return self.require(write_statement(register, 0, Expect::Gp));
        }
        // A guest that has had interrupts before loses one whose flag it clears too early.
        if self.family.clears_flags(register) && self.interrupts_delivered() > 0 {
            self.settle()?;
        }
        self.await_freeze(register)?;
        // This traps, so it would overtake an acknowledgement that waits in the page.
        if register == intel::STATUS_SET {
            self.flush_page()?;
        }
        self.may_have_edited_page |= self.is_paravirtual();
        // The offset of IBS's interrupt is fixed.
        let is_dropped =
            self.is_ungranted_record(Name::Register(register)) || register == ibs::LVT_OFFSET;
        let Some(twin) = self.twin().filter(|_| !is_dropped) else {
            let bits = if let Value::Bits(bits) = value { bits } else { 0 };
            return self.execute(write_statement(register, bits, Expect::Any)).map(drop);
        };
        let (name, value) = (Name::Register(register), twin.resolve(register, value));
        let statement = |expect| write_statement(register, value, expect);
        let bare = match twin.withheld(name) {
            None => {
                let kept = value & twin.kept_bits(register);
                twin.rehearse(register, kept)
            }
            Some(Withheld::Empty) => return self.require(statement(Expect::Success)),
            Some(Withheld::OnlyZero) if value == 0 => {
                return self.require(statement(Expect::Success));
            }
            Some(Withheld::Unstartable(starts))
                if value & starts == 0 && twin.pmu().rehearse(register, value).is_ok() =>
            {
                return self.require(statement(Expect::Success));
            }
            Some(_) => Err(Fault::NoSuchRegister),
        };
        let is_embedders = matches!(register, TSC | MISC_ENABLE)
            || register == DEBUGCTL && (value & !twin.own_bits(DEBUGCTL) != 0 || bare.is_err());
        let is_accepted = match bare {
            Ok(None) if !is_embedders => self.require(statement(Expect::Success)).map(|()| true)?,
            Err(fault) if !is_embedders => {
                self.require_fault(name, fault, statement).map(|()| false)?
            }
            // The library may refuse a harmful value, or accept it and keep it from the hardware.
            _ => self.execute(statement(Expect::Any))? == Outcome::Done,
        };
        if let Some(twin) = self.twin().filter(|_| is_accepted && bare.is_ok()) {
            let own = value & twin.own_bits(register) & twin.kept_bits(register);
            twin.pmu().guest_write(register, own).expect("it has been rehearsed");
            twin.note_write(register, own);
        }
        // A guest whose event is filtered for its sibling's sake gives up.
        if value != 0
            && let Some(twin) = self.twin()
            && twin.may_be_filtered_for_sibling()
        {
            // The filtered counter has not counted the write that chose its event.
            let stopped = twin.resolve(register, Value::Zero);
            twin.pmu().guest_write(register, stopped).expect("the twin has it");
            self.retire()?;
            return self.write(register, Value::Zero);
        }
        Ok(())
    }

    /// The access must fault. Where the host has nothing either, it may be left to the embedder.
    fn require_fault(
        &mut self,
        name: Name,
        fault: Fault,
        statement: impl Fn(Expect) -> Statement,
    ) -> Checked {
        let expect = if fault == Fault::InvalidOpcode { Expect::Ud } else { Expect::Gp };
        let outcome = self.execute(statement(expect))?;
        let is_left = outcome.as_expectation() == Expect::Other && !self.names.contains(&name);
        self.verify(is_left || outcome.as_expectation() == expect, &outcome)
    }
}

fn read_statement(name: Name, expect: Expect) -> Statement {
    match name {
        Name::Rdpmc(index) => Statement::Rdpmc { index, expect },
        Name::Register(register) => match register.as_indexed() {
            Some((file, index)) => Statement::Get { file, index, expect },
            None => Statement::Rdmsr { msr: register.0, expect },
        },
    }
}

fn write_statement(register: Register, value: u64, expect: Expect) -> Statement {
    let is_set = |bit| Some(value & bit != 0);
    match register.as_indexed() {
        Some((RegisterFile::Psr, _)) => {
            Statement::Psr { up: is_set(itanium::PSR_UP), pp: is_set(itanium::PSR_PP) }
        }
        Some((file, index)) => Statement::Set { file, index, value, expect },
        None => Statement::Wrmsr { msr: register.0, value, expect },
    }
}

fn pick<T: Copy>(choices: &[T], choice: u8) -> Option<T> {
    choices.get(usize::from(choice).checked_rem(choices.len())?).copied()
}
