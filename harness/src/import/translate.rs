//! From a recorded access to the statements that replay it.

use std::fmt;

use vpmu_core::vendor::Target;
use vpmu_core::{Fault, Refusal, Register, RegisterInfo};

use super::diagnosis;
use super::output::Output;
use super::record::Outcome;
use super::shadow::{Impossible, Shadows};
use crate::trace::{Expect, Statement};
use crate::{describe, refusal};

/// Translates the accesses of the vCPU whose shadow is chosen.
pub(super) struct Translator<'a> {
    pub shadows: &'a mut Shadows,
    pub out: &'a mut Output,
}

impl Translator<'_> {
    pub fn write(&mut self, msr: u32, value: u64, recorded: Outcome) {
        let ours = self.shadows.write(msr, value);
        let expect = self.compare(msr, Some(value), recorded, ours.err());
        self.out.push(Statement::Wrmsr { msr, value, expect });
        if matches!(recorded, Outcome::Dropped | Outcome::Unhandled)
            && ours.is_ok()
            && let Some(info) = self.shadows.domain().register(msr)
            && let Ok(kept) = self.shadows.read(msr)
            && !matches!(info.target.state(), Target::Count(_) | Target::Status)
            && value & !kept != 0
        {
            let dropped = describe::meaning(self.shadows.domain(), info.register, value & !kept);
            let text = format_args!("vpmu too ignores some bits of {}{dropped}", info.name);
            self.out.note("ignored bits", msr, text);
        }
        let took_effect_there = matches!(recorded, Outcome::Done | Outcome::Unjudged);
        if took_effect_there != ours.is_ok()
            && !matches!(recorded, Outcome::Dropped | Outcome::Unhandled)
        {
            // The two have parted ways. That is reported once, and not again by every later read.
            self.shadows.forget_all();
        }
    }

    /// Replays a read of which the capture has `known_bits` of the `value`.
    pub fn read(&mut self, msr: u32, value: Option<u64>, known_bits: u64, recorded: Outcome) {
        if recorded == Outcome::Sampled {
            self.shadows.forget_all();
        }
        let ours = self.shadows.read(msr);
        let statement = |expect| Statement::Rdmsr { msr, expect };
        let expect = self.compare(msr, None, recorded, ours.err());
        let info = self.shadows.domain().register(msr);
        let (Expect::Success, Some(value), Ok(ours)) = (expect, value, ours) else {
            return self.out.push(statement(expect));
        };
        let value = value | ours & !known_bits;
        if let Some(info) = info.filter(|_| recorded == Outcome::Sampled && value != 0) {
            self.out.note("held", msr, diagnosis::held(self.shadows.domain(), &info, value));
        }
        let own_bits = self.shadows.model().shared_bits(msr).unwrap_or(u64::MAX);
        // What describes the PMU cannot be assumed, and is no surprise on another host.
        let describes =
            |info: &RegisterInfo| matches!(info.target, Target::Derived | Target::Constant);
        match info.filter(|info| !describes(info) && recorded != Outcome::Disputed) {
            // The branches and samples that fill such a register leave no line in a capture.
            Some(info) if info.target == Target::Record => {
                let expect = if ours == value { Expect::Value(value) } else { Expect::Success };
                self.out.push(statement(expect));
            }
            Some(info) if value & !own_bits == 0 => {
                self.observe(&info, ours, value, statement(Expect::Value(value)));
                if known_bits != u64::MAX {
                    // The other bits were only supposed.
                    self.shadows.forget_all();
                }
            }
            _ => {
                if (ours ^ value) & own_bits != 0 {
                    let (name, why) = (self.name(msr), differing(info, (ours ^ value) & own_bits));
                    let text = format_args!(
                        "{name} read {value:#x} on the recording host and reads {ours:#x} here{why}"
                    );
                    self.out.note("differs", msr, text);
                }
                self.out.push(statement(Expect::Success));
            }
        }
    }

    pub fn rdpmc(&mut self, index: u32, value: u64, recorded: Outcome) {
        let statement = |expect| Statement::Rdpmc { index, expect };
        if recorded == Outcome::Faulted {
            return self.out.push(statement(Expect::Gp));
        }
        let counter = self.shadows.model().rdpmc_counter(index);
        let counter = counter.and_then(|id| self.shadows.counter(id));
        let info = counter.and_then(|counter| self.shadows.domain().register(counter.count));
        match (info, self.shadows.rdpmc(index)) {
            (Some(info), Ok(ours)) => {
                self.observe(&info, ours, value, statement(Expect::Value(value)))
            }
            // It gives a figure that hardware derives, such as PERF_METRICS.
            (None, Ok(_)) => self.out.push(statement(Expect::Success)),
            (_, Err(_)) => self.out.push(statement(Expect::Value(value))),
        }
    }

    /// Linux flips the low bits of a counter and expects to read them back.
    pub fn failed_probe(&mut self, msr: u32) {
        const FLIPPED: u64 = 0xffff;
        let name = self.name(msr);
        let text = format_args!(
            "Linux's probe of {name} failed on the recording host; it is repeated here"
        );
        self.out.note("probe", msr, text);
        self.write(msr, FLIPPED, Outcome::Done);
        let expect = Expect::Value(FLIPPED);
        self.out.push(Statement::Rdmsr { msr, expect });
    }

    /// The outcome to expect, with a note wherever the statement's result would not tell all.
    fn compare(
        &mut self,
        msr: u32,
        written: Option<u64>,
        recorded: Outcome,
        refusal: Option<Refusal>,
    ) -> Expect {
        let name = self.name(msr);
        let why = |refusal| refusal::explain(self.shadows.domain(), msr, written, refusal);
        if recorded == Outcome::NotRestored {
            let text = format_args!(
                "the recording host refused {name} as a vCPU was saved, restored or reset. After \
                 a migration, that means a smaller PMU than the source's; level the two hosts"
            );
            self.out.note("restore", msr, text);
        }
        match (recorded, refusal) {
            // A monitor may set what a guest may only read, so a guest's write proves nothing.
            (Outcome::NotRestored, Some(Refusal::Fault(Fault::ReadOnly(_)))) => Expect::Any,
            (Outcome::Faulted | Outcome::NotRestored, Some(refusal)) => {
                self.out
                    .note_once(format!("the recording host refused this too: {}", why(refusal)));
                if refusal == Refusal::NotPmu { Expect::Other } else { Expect::Gp }
            }
            (Outcome::Faulted | Outcome::NotRestored, None) => {
                if let Some(value @ 1..) = written {
                    let meaning = describe::meaning(self.shadows.domain(), Register(msr), value);
                    let text = format_args!("the refused value of {name} is {value:#x}{meaning}");
                    self.out.note("refused", msr, text);
                }
                Expect::Gp
            }
            (Outcome::Dropped, None) => {
                self.out.note("dropped", msr, format_args!(
                    "the recording host does not emulate {name} and ignored the access; here it works"
                ));
                Expect::Success
            }
            (Outcome::Unhandled, None) => {
                let text =
                    format_args!("the recording host does not emulate {name}; here it works");
                self.out.note("dropped", msr, text);
                Expect::Success
            }
            (Outcome::Dropped, Some(refusal @ Refusal::NotPmu))
            | (Outcome::Unhandled, Some(refusal)) => {
                let why = why(refusal);
                self.out.note_once(format!(
                    "the recording host does not emulate this access, nor does vpmu: {why}"
                ));
                Expect::Any
            }
            (Outcome::Unjudged, Some(refusal)) => {
                self.out.note_once(format!(
                    "this access faults here ({}); the capture does not show whether it did there",
                    why(refusal)
                ));
                Expect::Any
            }
            _ => Expect::Success,
        }
    }

    /// Replays `read`, which gave `value` where the statements so far would give `ours`.
    fn observe(&mut self, info: &RegisterInfo, ours: u64, value: u64, read: Statement) {
        let (msr, name) = (info.register.0, info.name);
        let verdict = self.shadows.check(info, ours, value);
        // While the global control is unknown, the shadow's is not the replay's.
        let is_news = ours != value
            || info.target == Target::GlobalControl && self.shadows.is_unknown(info.target);
        let assumed = is_news.then(|| self.shadows.assume(info.register, value));
        let assumption =
            matches!(assumed, Some(Ok(()))).then_some(Statement::Assume { msr, value });
        match (verdict, assumed) {
            (_, Some(Err(why))) => {
                let text = format_args!("{name} cannot hold {value:#x} here: {why}");
                self.out.note("cannot hold", msr, text);
                self.out.push(read);
                return self.shadows.forget_all();
            }
            (Ok(()), _) => self.out.statements.extend(assumption.into_iter().chain([read])),
            (Err(impossible), _) => {
                let why = impossible.describe();
                self.out.note(why, msr, format_args!("{name} {why}"));
                // The read fails, and the replay then goes on from what was recorded.
                self.out.statements.extend([read].into_iter().chain(assumption));
            }
        }
        self.shadows.settle(info.target);
    }

    fn name(&self, msr: u32) -> impl fmt::Display + use<> {
        let name = self.shadows.domain().register(msr).map(|info| info.name);
        fmt::from_fn(move |f| match name {
            Some(name) => write!(f, "{name}"),
            None => write!(f, "MSR {msr:#x}"),
        })
    }
}

impl Impossible {
    fn describe(&self) -> &'static str {
        match self {
            Self::NotRun => "changed on the recording host, although it is not running here",
            Self::Backwards => "went backwards on the recording host",
            Self::Flags => "changed on the recording host in a way that no overflow explains",
            Self::Written => "did not keep its last value on the recording host",
        }
    }
}

/// The end of a sentence that names the fields of a register in which two values differ.
fn differing(info: Option<RegisterInfo>, difference: u64) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        let fields = info.iter().flat_map(|info| info.fields);
        let mut lead = "; they differ in ";
        for field in fields.filter(|field| field.is_set(difference)) {
            write!(f, "{}{}", std::mem::replace(&mut lead, ", "), field.name)?;
        }
        Ok(())
    })
}
