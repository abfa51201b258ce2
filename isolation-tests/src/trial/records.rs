//! Branch records, precise samples and the memory that they go to, each held against the twin's.

use vpmu_harness::hypervisor::{GuestException, Page};
use vpmu_harness::internals::{Expect, Mode, RecordStatement, Statement};
use vpmu_sim::{Branch, BranchKind, Name};

use super::events::ring;
use super::{Checked, Trial};
use crate::registers::{ibs, lbr, pebs};
use crate::twin::Twin;
use crate::{Precise, RecordOp, Value};

/// The debug stores. Every guest has its own at the same addresses.
const AREAS: [u64; 2] = [0x1_0000, 0x2_0000];
const XSAVE_AREAS: [u64; 2] = [0x3_0000, 0x3_1000];

const KINDS: [BranchKind; 8] = {
    use BranchKind::*;
    [Call, Return, Conditional, Jump, IndirectCall, IndirectJump, Far, Call]
};
const EXCEPTIONS: [GuestException; 4] = {
    use GuestException::*;
    [Ordinary, Ordinary, Debug, InjectedDebug]
};
const PAGES: [Page; 8] = {
    use Page::*;
    [Present, Present, Absent, Absent, Protected, ReadOnly, Device, Unmapped]
};

fn pick<T: Copy, const N: usize>(choices: [T; N], choice: u8) -> T {
    choices[usize::from(choice) % N]
}

impl Trial {
    pub(super) fn step_records(&mut self, op: RecordOp) -> Checked {
        match op {
            _ if self.record_names.is_empty() => Ok(()),
            RecordOp::HostBranches(choice) => self.branches(choice, 2, Mode::Host),
            RecordOp::Sleep => {
                self.idle(false)?;
                self.require(Statement::Records(RecordStatement::Sleep))
            }
            _ if self.running().is_none() => Ok(()),
            RecordOp::Record(variant, freezes) => {
                self.drive(|it| it.start_recording(variant, freezes))
            }
            RecordOp::StopRecording => self.drive(|driver| driver.stop_recording()),
            RecordOp::Branches(choice, count) => {
                let mode = if choice < 192 { Mode::User } else { Mode::Kernel };
                self.branches(choice, 1 + count % if count < 224 { 4 } else { 40 }, mode)
            }
            RecordOp::Exception(choice) => self.take_exception(pick(EXCEPTIONS, choice)),
            RecordOp::Xsaves(area) => self.use_xsave_area(pick(XSAVE_AREAS, area), true),
            RecordOp::Xrstors(area) => self.use_xsave_area(pick(XSAVE_AREAS, area), false),
            RecordOp::Write(choice, value) => match self.record_name(choice).register() {
                Some(register) => self.write(register, value),
                None => Ok(()),
            },
            RecordOp::Read(choice) => self.read(self.record_name(choice)),
            RecordOp::ReadAll => self.compare_records(),
            RecordOp::Sample(wish) => self.start_sampling(wish),
            RecordOp::StopSampling(counter) => self.drive(|driver| driver.stop_sampling(counter)),
            RecordOp::Drain => self.drain(),
            RecordOp::Scribble(choice, value) => self.scribble(choice, value),
            RecordOp::Page(choice, state) => {
                let address = pick(AREAS, choice / 4) + 0x1000 * u64::from(choice % 3);
                let state = pick(PAGES, state);
                self.twin().into_iter().for_each(|twin| twin.memory.set_page(address, state));
                self.require(Statement::Records(RecordStatement::Page { address, state }))
            }
        }
    }

    /// Half of all choices give a register that is no entry of the stack, and the rest any.
    fn record_name(&self, choice: u8) -> Name {
        let is_entry = |name: &&Name| name.register().is_some_and(lbr::is_entry);
        let names = self.record_names.iter().filter(|name| choice >= 128 || !is_entry(name));
        *names
            .cycle()
            .nth(usize::from(choice % 128))
            .expect("every kind has some that are no entry")
    }

    /// An address that no other statement has.
    pub(super) fn fresh_address(&self, mode: Mode) -> u64 {
        let base = if mode == Mode::User { 0x7f00_0040_0000 } else { 0xffff_ffff_8100_0000 };
        base + 0x100 * self.trace.len() as u64
    }

    fn branches(&mut self, choice: u8, count: u8, mode: Mode) -> Checked {
        if mode != Mode::Host {
            self.settle()?;
        }
        (0..count).try_for_each(|n| {
            let (from, kind) =
                (self.fresh_address(mode), pick(KINDS, choice.wrapping_add(n * (choice / 8 % 2))));
            let (to, mispredicted) = (from + 0x40, choice & 16 != 0);
            if let Some(twin) = self.twin().filter(|_| mode != Mode::Host) {
                twin.pmu()
                    .branch(Branch { mispredicted, ..Branch::new(from, to, kind, ring(mode)) });
            }
            self.require(Statement::Records(RecordStatement::Branch {
                from,
                to,
                kind,
                mode,
                mispredicted,
            }))
        })
    }

    fn take_exception(&mut self, mut exception: GuestException) -> Checked {
        self.settle()?;
        if exception == GuestException::Debug && self.twin().is_some_and(Twin::are_branches_frozen)
        {
            exception = GuestException::InjectedDebug;
        }
        match (self.twin(), exception) {
            (Some(twin), GuestException::Ordinary) => twin.pmu().exception(),
            (Some(twin), _) => twin.pmu().debug_exception(),
            (None, _) => {}
        }
        self.require(Statement::Records(RecordStatement::Exception(exception)))
    }

    fn use_xsave_area(&mut self, address: u64, saves: bool) -> Checked {
        let twin = self.twin().filter(|twin| twin.has_xsaves());
        let bare =
            twin.map(|twin| if saves { twin.xsaves(address) } else { twin.xrstors(address) });
        let expect = if bare == Some(Ok(())) { Expect::Success } else { Expect::Gp };
        self.require(Statement::Records(match saves {
            true => RecordStatement::Xsaves { address, expect },
            false => RecordStatement::Xrstors { address, expect },
        }))
    }

    fn start_sampling(&mut self, wish: Precise) -> Checked {
        let Some(twin) = self.twin() else { return Ok(()) };
        if twin.has_ibs() {
            twin.sampling.ibs_is_unmasked = wish.variant < 224;
            let value = if wish.variant < 224 { ibs::NMI } else { ibs::MASKED };
            self.require(Statement::Wrmsr {
                msr: ibs::EXTENDED_LVT.start,
                value,
                expect: Expect::Success,
            })?;
            // The APIC is the embedder's, and this one does not count that access.
            self.unretired = None;
            self.drive(|driver| driver.start_ibs(wish))
        } else if twin.has_pebs() {
            let area = pick(AREAS, wish.room / 128);
            let words = twin.driver().debug_store(wish, area);
            words.into_iter().try_for_each(|(address, value)| self.poke(address, value))?;
            self.drive(|driver| driver.start_pebs(wish, area))
        } else {
            Ok(())
        }
    }

    /// Takes the samples, as a handler would.
    fn drain(&mut self) -> Checked {
        self.compare_memory()?;
        if self.twin().is_some_and(Twin::has_pebs) {
            AREAS
                .into_iter()
                .try_for_each(|area| self.poke(area + pebs::INDEX, area + pebs::BUFFER))?;
        }
        let names = self.record_names.iter().copied();
        let samples = names.filter(|it| it.register().is_some_and(|it| ibs::ALL.contains(&it.0)));
        Vec::from_iter(samples).into_iter().try_for_each(|name| self.read(name))?;
        self.drive(|driver| driver.release_ibs())
    }

    /// Changes a pointer, a threshold or a reload value, or else a word of an XSAVES area.
    fn scribble(&mut self, choice: u8, value: Value) -> Checked {
        let (area, word) = (pick(AREAS, choice / 8), u64::from(choice % 8));
        let address = match choice {
            ..192 => area + pebs::INDEX + 8 * word,
            _ => pick(XSAVE_AREAS, choice / 8) + 8 * word,
        };
        let old = self.twin().map_or(0, |twin| twin.memory.peek(address));
        let value = match value {
            Value::Zero => 0,
            Value::BeforeWrap(events) => !u64::from(events % 32),
            Value::BeforeSign(words) => area + 8 * u64::from(words),
            Value::Flip(bit) => old ^ 1 << (bit % 64),
            Value::Bits(bits) => bits,
        };
        let xsaving = self.twin().filter(|_| choice >= 192);
        let value = xsaving.map_or(value, |twin| twin.xsave_word(word, value));
        self.poke(address, value)
    }

    fn poke(&mut self, address: u64, value: u64) -> Checked {
        self.twin().into_iter().for_each(|twin| twin.memory.poke(address, value));
        self.require(Statement::Records(RecordStatement::Poke { address, value }))
    }

    pub(super) fn compare_records(&mut self) -> Checked {
        self.record_names.clone().into_iter().try_for_each(|name| self.read(name))?;
        self.compare_memory()
    }

    /// A record that only the vCPU has made shows in the index.
    fn compare_memory(&mut self) -> Checked {
        let is_compared = self.is_compared();
        let Some(twin) = self.twin().filter(|_| is_compared) else { return Ok(()) };
        let indices =
            AREAS.map(|area| (area + pebs::INDEX, twin.memory.depend_on(area + pebs::INDEX)));
        indices.into_iter().chain(twin.memory.take_changes()).try_for_each(|(address, value)| {
            self.require(Statement::Records(RecordStatement::Peek {
                address,
                expect: Expect::Value(value),
            }))
        })
    }

    /// The running vCPU is about to be saved.
    pub(super) fn before_save(&mut self) {
        let is_filtered = self.is_odd_one_running();
        let counts = !is_filtered && !self.is_taken_over();
        self.twin().into_iter().for_each(|twin| twin.follow_save(counts));
    }

    /// The profiler is about to start or stop, for which it may save any vCPU.
    pub(super) fn before_profiler_changes(&mut self) {
        for twin in self.vcpus.iter_mut().filter_map(|vcpu| vcpu.twin.as_mut()) {
            twin.sampling.is_unpredictable |= twin.may_await_record();
        }
    }
}
