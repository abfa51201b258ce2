//! The rows of the matrix: which checks run on which machines.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::checks::{self, Check, Expected};
use super::hypervisor::Hypervisor;
use super::levelled::{TRANSLATED, WITH_METRICS};
use super::linux::{Linux, OLDER_SERIES, SERIES};
use super::nested::NESTED;
use super::records::{self, Records};
use super::scenarios::{
    LATE, PROFILE, RECORDING, RR, SELF_NMI, SMALL_GUESTS_ON_VMX, Scenario, WHOLE_CORE,
};
use super::survey::{self, Case};
use super::verify::{VERIFY, VERIFY_KVM, VERIFY_XEN};
use crate::machine::Machine;

/// A machine that is checked in depth: its name, its driver, its general and fixed counters, and
/// the select of rr's ticks.
pub struct Reference(&'static str, &'static str, [usize; 2], Option<u64>);

const CORE2: Reference = Reference("core2", "Core2 events", [2, 3], None);
const NEHALEM: Reference = Reference("nehalem", "Nehalem events", [4, 3], None);
const HASWELL: Reference = Reference("haswell", "Haswell events", [4, 3], Some(0x51_01c4));
const SKYLAKE: Reference = Reference("skylake", "Skylake events", [4, 3], Some(0x51_01c4));
const ICELAKE: Reference = Reference("icelake", "Icelake events", [8, 4], Some(0x51_11c4));
const LUNARLAKE: Reference = Reference("lunarlake-p", "Lunarlake", [10, 4], Some(0x100_0051_11c4));
const K10: Reference = Reference("k10", "AMD PMU driver", [4, 0], Some(0x51_00d1));
const ZEN3: Reference = Reference("zen3", "Fam17h+ core perfctr", [6, 0], Some(0x51_00d1));
const ZEN4: Reference = Reference("zen4", "Fam17h+ core perfctr", [6, 0], Some(0x51_00d1));

/// With the machines that [`quick`] checks in depth, these take every kind of driver in Linux.
const OTHER_DRIVERS: [&str; 8] =
    ["pentium", "pentium3", "pentium4-ht", "yonah", "alderlake", "zhaoxin", "k7", "hygon"];

const WITHOUT_PMU: [&str; 2] = ["i486", "tsc-only"];

/// The kernel's log comes last, so that it covers all the others.
const CHECKS: [Check; 7] = [
    checks::STAT,
    checks::MULTIPLEXED,
    checks::RECORD,
    checks::RDPMC,
    checks::TICKS,
    checks::WATCHDOG,
    checks::LOG,
];

/// Those that Bochs can take.
const VMX_CHECKS: [Check; 4] =
    [checks::STAT_OF_INSTRUCTIONS, checks::RECORD, checks::RDPMC, checks::LOG];

impl Reference {
    fn machine(&self) -> Machine {
        named(self.0)
    }

    fn expected(&self) -> Expected {
        let Self(_, driver, [general_counters, fixed], ticks) = *self;
        Expected { driver, general_counters, fixed_counters: vec![None; fixed], ticks }
    }
}

/// A row of one of the tables.
pub enum Row {
    /// All of [`CHECKS`] in one boot, and then the native guest.
    Linux {
        machine: &'static Reference,
        series: &'static str,
        churn: bool,
    },
    /// All of [`VMX_CHECKS`] in one boot of the VMX hypervisor, with churn.
    Vmx(&'static Reference),
    /// Branch records and precise sampling in one boot, with churn.
    Records(&'static Records),
    Scenario(&'static Scenario, &'static Reference),
    /// The native guest alone.
    Native(Machine),
    Survey(Case),
}

/// A row's result in one column: the figure to show, or `None` for a failure.
pub type Cell = Option<String>;

/// What CI checks.
pub fn quick() -> Vec<Row> {
    let churning = |machine, series| Row::Linux { machine, series, churn: true };
    let mut rows = vec![
        churning(&CORE2, SERIES),
        churning(&ICELAKE, SERIES),
        churning(&ZEN4, SERIES),
        churning(&ZEN3, OLDER_SERIES),
        Row::Records(&records::ICELAKE),
        Row::Records(&records::SAPPHIRE_RAPIDS),
        Row::Records(&records::ZEN4),
        Row::Vmx(&HASWELL),
        Row::Scenario(&SMALL_GUESTS_ON_VMX, &NEHALEM),
        Row::Scenario(&SELF_NMI, &ZEN4),
        Row::Scenario(&PROFILE, &ZEN4),
        Row::Scenario(&NESTED, &ZEN4),
        Row::Scenario(&TRANSLATED, &SKYLAKE),
        Row::Scenario(&WITH_METRICS, &ICELAKE),
        Row::Scenario(&RECORDING, &ICELAKE),
        Row::Scenario(&RR, &SKYLAKE),
        Row::Scenario(&VERIFY, &CORE2),
    ];
    rows.extend(["pentium", "pentium3", "pentium4-ht", "nehalem"].map(named).map(Row::Native));
    rows.extend(surveys(&OTHER_DRIVERS.map(named)));
    rows
}

/// Every check on a few machines, and the native guest on the others.
pub fn deep() -> Vec<Row> {
    let machines = [&CORE2, &HASWELL, &SKYLAKE, &ICELAKE, &LUNARLAKE, &K10, &ZEN3, &ZEN4];
    let kernels: [(_, &[_]); _] = [(SERIES, &machines), (OLDER_SERIES, &[&SKYLAKE, &ZEN3])];
    let scenarios: [(_, &[_]); _] = [
        (&SMALL_GUESTS_ON_VMX, &[&NEHALEM, &HASWELL, &ICELAKE]),
        (&SELF_NMI, &[&ICELAKE, &ZEN4]),
        (&PROFILE, &[&ICELAKE, &ZEN4]),
        (&records::BESIDE_PROFILE, &[&HASWELL, &ICELAKE, &ZEN4]),
        (&LATE, &[&CORE2, &ICELAKE, &ZEN3, &ZEN4]),
        (&WHOLE_CORE, &[&SKYLAKE]),
        (&NESTED, &[&ZEN3, &ZEN4]),
        (&TRANSLATED, &[&SKYLAKE]),
        (&WITH_METRICS, &[&ICELAKE]),
        (&RECORDING, &[&ICELAKE, &ZEN3]),
        (&RR, &[&SKYLAKE, &ICELAKE, &ZEN3]),
        (&VERIFY, &[&CORE2, &HASWELL, &ICELAKE, &LUNARLAKE, &K10, &ZEN4]),
        (&VERIFY_KVM, &[&ZEN3, &ZEN4]),
        (&VERIFY_XEN, &[&ZEN3]),
    ];

    let mut rows = Vec::new();
    for (series, machines) in kernels {
        for &machine in machines {
            rows.extend([false, true].map(|churn| Row::Linux { machine, series, churn }));
        }
    }
    rows.extend(records::MACHINES.map(Row::Records));
    rows.extend([&NEHALEM, &HASWELL, &ICELAKE].map(Row::Vmx));
    for (scenario, machines) in scenarios {
        rows.extend(machines.iter().map(|machine| Row::Scenario(scenario, machine)));
    }
    let is_left = |machine: &Machine| {
        let name = machine.name();
        !WITHOUT_PMU.contains(&name.as_str()) && machines.iter().all(|it| it.0 != name)
    };
    rows.extend(Machine::all().filter(is_left).map(Row::Native));
    rows
}

/// The short boots of `machines`.
pub fn surveys(machines: &[Machine]) -> Vec<Row> {
    machines.iter().flat_map(Case::all_of).map(Row::Survey).collect()
}

fn named(name: &str) -> Machine {
    Machine::parse(name).expect("the simulator has the machine")
}

impl Row {
    /// Whether it checks branch records or precise sampling.
    pub fn has_records(&self) -> bool {
        match self {
            Self::Scenario(scenario, _) => scenario.title == records::BESIDE_PROFILE.title,
            _ => matches!(self, Self::Records(_)),
        }
    }

    pub fn machine(&self) -> Machine {
        match self {
            Self::Linux { machine, .. } | Self::Vmx(machine) | Self::Scenario(_, machine) => {
                machine.machine()
            }
            Self::Records(records) => named(records.machine),
            Self::Native(machine) | Self::Survey(Case { machine, .. }) => machine.clone(),
        }
    }

    /// The titles of its table's columns.
    pub fn titles(&self) -> Vec<&'static str> {
        match self {
            Self::Linux { .. } => {
                let checks = CHECKS.map(|check| check.title);
                [&["Machine", "Kernel", "Churn"], &checks[..], &["Native guest"]].concat()
            }
            Self::Vmx(_) => {
                [&["On VMX, with churn"], &VMX_CHECKS.map(|check| check.title)[..]].concat()
            }
            Self::Records(_) => {
                [&["Records, with churn"], &records::CHECKS.map(|check| check.title)[..]].concat()
            }
            Self::Scenario(..) => vec!["With churn", "Machine", "Result"],
            Self::Native(_) => vec!["Machine", "Native guest"],
            Self::Survey(_) => {
                let checks = survey::CHECKS.map(|check| check.title);
                [&["Machine", "Cores", "Linux"], &checks[..]].concat()
            }
        }
    }

    /// Its first columns.
    pub fn labels(&self) -> Vec<String> {
        let name = self.machine().name();
        match self {
            Self::Linux { series, churn, .. } => {
                vec![name, (*series).into(), if *churn { "on" } else { "off" }.into()]
            }
            Self::Scenario(scenario, _) => vec![scenario.title.into(), name],
            Self::Vmx(_) | Self::Records(_) | Self::Native(_) => vec![name],
            Self::Survey(case) => {
                let listed = case.shortcoming().map(|it| format!(": {}", it.title));
                let linux = format!(
                    "{} {}{}",
                    case.series,
                    case.machine.architecture(),
                    listed.unwrap_or_default()
                );
                vec![name, case.cores(), linux]
            }
        }
    }

    /// Its other columns. The progress and the causes of failures go to standard error.
    pub fn run(&self) -> Vec<Cell> {
        let (label, start) = (self.labels().join(", "), Instant::now());
        let cell = |verdict: Result<String>| {
            verdict.inspect_err(|error| eprintln!("FAILED: {label}: {error:#}")).ok()
        };
        let cells_of_boot = |boot: Result<Vec<Result<String>>>, checks: usize| match boot {
            Ok(verdicts) => verdicts.into_iter().map(cell).collect(),
            Err(error) => vec![cell(Err(error)); checks],
        };
        let cells = match *self {
            Self::Linux { machine, series, churn } => {
                let mut linux = Linux::new(Hypervisor::new(self.machine(), churn));
                linux.series = Some(series.into());
                let boot = checks::run(&mut linux, &machine.expected(), &CHECKS);
                let mut cells = cells_of_boot(boot, CHECKS.len());
                cells.push(cell(native_guest(self.machine(), churn)));
                cells
            }
            Self::Vmx(machine) => {
                let mut linux =
                    Linux::new(Hypervisor { vmx: true, ..Hypervisor::new(self.machine(), true) });
                cells_of_boot(
                    checks::run(&mut linux, &machine.expected(), &VMX_CHECKS),
                    VMX_CHECKS.len(),
                )
            }
            Self::Records(records) => {
                cells_of_boot(records.run(self.machine()), records::CHECKS.len())
            }
            Self::Scenario(scenario, machine) => {
                vec![cell((scenario.run)(&machine.machine(), &machine.expected()))]
            }
            Self::Native(_) => vec![cell(native_guest(self.machine(), false))],
            Self::Survey(ref case) => cells_of_boot(case.run(), survey::CHECKS.len()),
        };
        eprintln!("{label}: {:.0?}", start.elapsed());
        cells
    }
}

fn native_guest(machine: Machine, churn: bool) -> Result<String> {
    let printed = Hypervisor::new(machine, churn).check("native")?;
    ensure!(printed.contains("branches: 5"), "the native guest counted no branches");
    Ok("exact".into())
}
