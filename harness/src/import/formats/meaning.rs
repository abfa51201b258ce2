//! What a row of the table of messages can say, and the record that a line then becomes.

use super::fields::{Message, Parsed, Unreadable, c_number};
use super::prefix;
use crate::import::processors::{self, Clue, Figure};
use crate::import::record::{Actor, Msr, NoDriver, Operation, Outcome, Record, Thread, XenVcpu};

/// What a message reports.
#[derive(Clone, Copy)]
pub(super) enum Says {
    /// An access to `{msr}`. With a `{fault}`, that is its outcome.
    Access {
        who: Who,
        is_write: bool,
        outcome: Outcome,
    },
    /// An access to a register that the wording implies, given any `{number}`.
    Fixed {
        who: Who,
        is_write: bool,
        outcome: Outcome,
        register: fn(u8) -> Msr,
    },
    /// A tracepoint with fields of its own, which this reads.
    Tracepoint(fn(&Message) -> Parsed<Option<Record>>),
    /// Xen gives the guest a general-protection fault.
    XenFault,
    /// Xen runs vCPU `{cpu}` of `{domain}`, or those in the halves of `{hex}`.
    XenSwitch,
    FailedProbe,
    /// With the `{number}` of a model of Intel's family 6, if it has one.
    NoDriver(NoDriver),
    /// One figure of the PMU, as a `{number}`.
    Figure(Figure),
    Unreached,
    /// The processor's `name`, `{family}` and `{model}`.
    Signature,
    /// The name of the PMU driver that Linux chose stands in front.
    Driver,
    /// A call trace goes through the routine that prints the PMU's registers.
    DumpRoutine,
    /// Something that needs only to be put in plain words.
    Remark(&'static str),
    /// A format that cannot be read, and what to do instead.
    Refused(&'static str),
    Gap,
}

/// Where a message says whom it is about.
#[derive(Clone, Copy)]
pub(super) enum Who {
    /// `{cpu}`, if it has one, of the system that made the log.
    Cpu,
    /// `{cpu}`, if it has one, of the hypervisor's only guest.
    Vcpu,
    /// In a tracer's prefix, as a CPU of the system that made the trace.
    TracedCpu,
    /// In a tracer's prefix, as a thread of the host.
    TracedThread,
    /// In front, as `kvm: 1009: cpu0` or `kvm [1021]: vcpu0`.
    Kvm,
    /// vCPU `{cpu}` of `{domain}`.
    Xen,
    /// The same, with the physical CPU in front.
    XenTrace,
}

impl Message<'_> {
    pub(super) fn is_tracepoint(&self) -> bool {
        use Who::{TracedCpu, TracedThread};
        matches!(
            self.says,
            Says::Tracepoint(_) | Says::Access { who: TracedCpu | TracedThread, .. }
        )
    }

    /// Whether the mark stands in a sentence, a title, or a command that searches for the message.
    pub(super) fn is_spoken_of(&self) -> bool {
        const QUOTES: [char; 3] = ['"', '\'', '`'];
        let has_digit = |text: &str| text.contains(|it: char| it.is_ascii_digit());
        let is_plain_word = |word: &str| word.bytes().all(|byte| byte.is_ascii_lowercase());
        if self.field("msr").is_some_and(is_plain_word) && self.field("value").is_none() {
            return true;
        }
        let Some(mismatch) = &self.mismatch else { return false };
        let (before, after) = (self.before_mark(), self.after_mark());
        let is_in_words = match self.is_tracepoint() {
            true => !before.is_empty() && !has_digit(before),
            false => !mismatch.is_cut && self.rest().trim_start().starts_with(char::is_alphabetic),
        };
        is_in_words && !has_digit(after) || before.ends_with(QUOTES) || after.starts_with(QUOTES)
    }

    /// What the line reports, if that is of use.
    pub(super) fn record(&self) -> Parsed<Option<Record>> {
        let read = match &self.mismatch {
            None => self.whole_record(),
            Some(it) => Err(Unreadable { cut_off: it.is_cut, ..it.cause.clone().into() }),
        };
        read.map_err(|error| Unreadable { msr: self.msr().ok(), ..error })
    }

    fn whole_record(&self) -> Parsed<Option<Record>> {
        Ok(match self.says {
            Says::Access { who, is_write, outcome } => {
                Some(self.access(who, is_write, outcome, self.msr()?)?)
            }
            Says::Fixed { who, is_write, outcome, register } => {
                let index = c_number(self.field("number").unwrap_or("0"), "the counter")?;
                Some(self.access(who, is_write, outcome, register(index))?)
            }
            Says::Tracepoint(read) => read(self)?,
            // It is of use only right after an access.
            Says::XenFault => None,
            Says::XenSwitch => {
                let halves = |both: u32| XenVcpu { domain: both >> 16, index: both & 0xffff };
                let vcpu = self.xen_vcpu().or(self.hex("hex", "the vCPU").ok().map(halves));
                let cpu = prefix::xen_cpu(self.before_mark());
                let next = Actor::Xen { vcpu, cpu };
                vcpu.and(cpu).map(|cpu| Record::Schedule { cpu, next })
            }
            Says::FailedProbe => Some(Record::FailedProbe(Actor::Own { cpu: None }, self.msr()?)),
            Says::NoDriver(why) => {
                let model = self.number("number");
                let clue = model.and_then(|it| processors::by_signature("Intel", (6, it)));
                Some(Record::NoDriver(why, clue))
            }
            Says::Figure(figure) => {
                self.number("number").map(|it| Record::Processor(Clue::Figure(figure, it)))
            }
            Says::Unreached => Some(Record::Unreached),
            Says::Signature => {
                let name = self.field("name").unwrap_or_default();
                let number = |field| self.hex(field, field).ok();
                let signature = number("family").zip(number("model"));
                signature.and_then(|it| processors::by_signature(name, it)).map(Record::Processor)
            }
            Says::Driver => processors::by_driver(self.line()).map(Record::Processor),
            Says::DumpRoutine => Some(Record::Processor(Clue::DumpRoutine)),
            Says::Remark(text) => Some(Record::Remark(text)),
            Says::Refused(cause) => return Err(cause.to_owned().into()),
            Says::Gap => Some(Record::Gap),
        })
    }

    fn access(&self, who: Who, is_write: bool, outcome: Outcome, msr: Msr) -> Parsed<Record> {
        let operation = match self.value()? {
            Some(value) if is_write => Operation::Write(msr, value),
            value => Operation::Read(msr, value),
        };
        let outcome = match (outcome, &operation) {
            _ if self.field("fault").is_some() => Outcome::Faulted,
            // Xen's common code traces a read that it refuses with every bit set. The vendors'
            // code, which has the PMU, leaves the value at zero.
            (Outcome::Unjudged, Operation::Read(_, Some(value @ 1..))) => {
                Outcome::faulted_if(*value == u64::MAX)
            }
            _ => outcome,
        };
        Ok(Record::access(self.actor(who)?, operation, outcome))
    }

    pub(super) fn actor(&self, who: Who) -> Parsed<Actor> {
        let cpu = || self.field("cpu").map(|it| c_number(it, "the CPU")).transpose();
        let prefix = self.before_mark();
        Ok(match who {
            Who::Cpu => Actor::Own { cpu: cpu()? },
            Who::Vcpu => Actor::Thread(Thread { vcpu: cpu()?, ..Thread::default() }),
            Who::TracedCpu => Actor::Own { cpu: prefix::cpu(prefix) },
            Who::TracedThread => Actor::Thread(prefix::thread(prefix)),
            Who::Kvm => Actor::Thread(prefix::kvm_thread(prefix)),
            Who::Xen => Actor::Xen { vcpu: self.xen_vcpu(), cpu: None },
            Who::XenTrace => prefix::xen_actor(prefix, self.xen_vcpu()),
        })
    }

    fn xen_vcpu(&self) -> Option<XenVcpu> {
        Some(XenVcpu { domain: self.number("domain")?, index: self.number("cpu").unwrap_or(0) })
    }
}
