//! What was tried and what differed, in words and as a trace.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use vpmu_core::Register;

use super::layout::Layout;
use crate::describe::register_name;
use crate::trace::{MachineSetup, Statement};

/// The first line of the trace.
pub const TRACE_HEADING: &str = "# Differences that `vpmu verify` found.";

/// A kind of check. Those whose failure a user feels most come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Existence,
    Keeping,
    Counts,
    Ticks,
    Clocks,
    Rdpmc,
    Rings,
    Stopping,
    SharedRegisters,
    SiblingEvents,
    Overflow,
    Status,
    Aliases,
    SignExtension,
    Width,
    Bits,
}

impl Check {
    /// Its title, and what a difference means to a user.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Existence => ("registers exist", "A driver that misses one fails to use it."),
            Self::Keeping => (
                "counters keep a value",
                "No PMU stands behind these addresses, so perf shows zeros or `not supported`. A \
                 hypervisor must switch its guest's PMU on.",
            ),
            Self::Counts => ("exact counts", "perf shows wrong counts, or zeros."),
            Self::Ticks => ("rr's ticks", "rr refuses to record, or its replay diverges."),
            Self::Clocks => ("clocks advance", "perf shows zeros, and takes no samples of them."),
            Self::Rdpmc => {
                ("RDPMC", "Software that reads counts with it gets wrong ones, or faults.")
            }
            Self::Rings => ("user and kernel", "Counts with `:u` or `:k` include the other ring."),
            Self::SharedRegisters => {
                ("shared registers", "Where one is shared, CPUs can change each other's counts.")
            }
            Self::SiblingEvents => {
                ("sibling's events", "A guest could watch another on its sibling thread.")
            }
            Self::Stopping => ("counters stop", "Counts include work that was not asked for."),
            Self::Overflow => ("overflow", "Sampling loses samples, or stalls."),
            Self::Status => ("status bits", "A driver may fault as it acknowledges an overflow."),
            Self::Aliases => ("aliases", "A driver may read or set the wrong counter."),
            Self::SignExtension => ("sign extension", "Sampling periods come out wrong."),
            Self::Width => ("widths", "Long counts and long periods may come out wrong."),
            Self::Bits => ("reserved bits", "It matters only to software that sets those bits."),
        }
    }
}

/// Registers or events that differ from the model in the same way.
#[derive(Debug)]
pub struct Difference {
    pub check: Check,
    names: Vec<String>,
    words: String,
    /// For the first name. It starts from a reset, and its last statement is the difference. It is
    /// empty if the language cannot show that.
    trace: Vec<Statement>,
}

impl Display for Difference {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}.", self.names.join(", "), self.words)
    }
}

/// `Display` gives the words.
#[derive(Debug)]
pub struct Report {
    machine: MachineSetup,
    heading: String,
    trials: BTreeMap<Check, usize>,
    /// In the order of their checks.
    pub differences: Vec<Difference>,
    left_out: Vec<String>,
    unrestored: Vec<String>,
}

impl Report {
    pub(super) fn new(layout: &Layout) -> Self {
        const HYBRID: u32 = 1 << 15;
        let (model, processor) = (&layout.model, &layout.processor);
        let version = Some(model.version()).filter(|&version| version != 0);
        let heading = format!(
            "{}{}, with {} general and {} fixed counters, on family {:#x} model {:#x}{}",
            model.family(),
            version.map(|version| format!(" version {version}")).unwrap_or_default(),
            model.general_counters().len(),
            model.fixed_counters().len(),
            processor.family(),
            processor.model(),
            if layout.is_virtual() { ", under a hypervisor" } else { "" },
        );
        let is_hybrid = processor.cpuid(7, 0)[3] & HYBRID != 0;
        let other_cores = is_hybrid.then(|| "other types of core; choose one with --cpu".into());
        Self {
            machine: layout.setup.clone(),
            heading,
            trials: BTreeMap::new(),
            differences: Vec::new(),
            left_out: other_cores.into_iter().collect(),
            unrestored: Vec::new(),
        }
    }

    pub(super) fn tried(&mut self, check: Check) {
        *self.trials.entry(check).or_default() += 1;
    }

    pub(super) fn leave_out(&mut self, what: String) {
        self.left_out.push(what);
    }

    pub(super) fn unrestored(&mut self, layout: &Layout, registers: Vec<Register>) {
        self.unrestored = registers.iter().map(|&it| register_name(&layout.model, it)).collect();
    }

    pub(super) fn differs(
        &mut self,
        check: Check,
        name: String,
        words: String,
        trace: Vec<Statement>,
    ) {
        match self.differences.iter_mut().find(|it| it.check == check && it.words == words) {
            Some(same) if same.names.contains(&name) => {}
            Some(same) => same.names.push(name),
            None => {
                let place = self.differences.partition_point(|it| it.check <= check);
                self.differences
                    .insert(place, Difference { check, names: vec![name], words, trace });
            }
        }
    }

    pub fn agrees(&self) -> bool {
        self.differences.is_empty()
    }

    /// A trace that expects what the device did, and so fails once for each difference that it shows.
    pub fn trace(&self) -> impl Display {
        fmt::from_fn(|f| {
            writeln!(f, "{TRACE_HEADING}\n# {}", self.heading)?;
            writeln!(
                f,
                "# Each expectation is what that PMU did. `vpmu replay` shows the model's."
            )?;
            writeln!(f, "{}", self.machine)?;
            for difference in &self.differences {
                writeln!(f, "\n# {difference}\n{}", Statement::Reset)?;
                difference.trace.iter().try_for_each(|statement| writeln!(f, "{statement}"))?;
            }
            Ok(())
        })
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.heading)?;
        for (&check, trials) in &self.trials {
            let (title, consequence) = check.words();
            let mut own = self.differences.iter().filter(|it| it.check == check).peekable();
            if own.peek().is_none() {
                writeln!(f, "  agrees   {title} ({trials})")?;
                continue;
            }
            writeln!(f, "  DIFFERS  {title} ({trials})")?;
            own.try_for_each(|difference| writeln!(f, "           - {difference}"))?;
            writeln!(f, "           {consequence}")?;
        }
        self.left_out.iter().try_for_each(|what| writeln!(f, "  not tested: {what}"))?;
        if !self.unrestored.is_empty() {
            writeln!(f, "  would not take its old value back: {}", self.unrestored.join(", "))?;
        }
        Ok(())
    }
}
