//! Checks that each need a boot of their own. All run with churn.

use std::fs;

use anyhow::{Result, bail, ensure};
use xshell::cmd;

use super::checks::{self, Expected};
use super::hypervisor::Hypervisor;
use super::linux::Linux;
use super::programs;
use crate::debian::Architecture;
use crate::machine::Machine;
use crate::shell::{run_quietly, shell};

pub struct Scenario {
    pub title: &'static str,
    /// Returns the figure to show.
    pub run: fn(&Machine, &Expected) -> Result<String>,
}

pub const PROFILE: Scenario =
    Scenario { title: "Profile from the hypervisor: share; `perf stat` inside", run: profile };

pub const LATE: Scenario = Scenario {
    title: "Late interrupts: samples; share; rr's ticks; kernel log",
    run: late_interrupts,
};

pub const RECORDING: Scenario = Scenario { title: "A recording replays", run: recording };

pub const RR: Scenario = Scenario { title: "`rr record` and `rr replay`", run: rr };

pub const WHOLE_CORE: Scenario =
    Scenario { title: "AnyThread: by default; with `--whole-core`", run: whole_core };

pub const SELF_NMI: Scenario = Scenario {
    title: "A guest's NMIs to itself",
    run: |machine, _| Ok(Hypervisor::new(machine.clone(), true).check("self-nmi")?.trim().into()),
};

pub const SMALL_GUESTS_ON_VMX: Scenario = Scenario {
    title: "On VMX: the native guest; a guest's NMIs to itself",
    run: |machine, _| {
        let hypervisor = Hypervisor { vmx: true, ..Hypervisor::new(machine.clone(), true) };
        hypervisor.check("native")?;
        Ok(format!("exact; {}", hypervisor.check("self-nmi")?.trim()))
    },
};

fn linux(machine: &Machine) -> Linux {
    Linux::new(Hypervisor::new(machine.clone(), true))
}

fn profile(machine: &Machine, expected: &Expected) -> Result<String> {
    let scratch = tempfile::tempdir()?;
    let (log, stacks) = (scratch.path().join("log"), scratch.path().join("stacks"));
    let mut linux = linux(machine);
    linux.profile = Some(log.clone());
    let inside = checks::run(&mut linux, expected, &[checks::STAT_OF_SPLIT])?.remove(0)?;

    let (sh, workload) = (shell()?, programs::workload(Architecture::Amd64)?);
    let vpmu = programs::vpmu()?;
    let profile = cmd!(sh, "{vpmu} profile --log {log} --folded {stacks}");
    run_quietly(profile.arg(format!("--symbols=linux={}", workload.display())))?;
    let stacks = fs::read_to_string(stacks)?;
    let samples = |function: &str| -> f64 {
        let rows = stacks.lines().filter_map(|row| row.rsplit_once(' '));
        let rows = rows.filter(|(stack, _)| stack.ends_with(function));
        rows.filter_map(|(_, count)| count.parse::<f64>().ok()).sum()
    };
    let share = checks::split(samples("three_quarters"), samples("one_quarter"))?;
    Ok(format!("{share}; {inside}"))
}

/// The skid outlasts the second guest's turn, so interrupts are in flight at its switches.
fn late_interrupts(machine: &Machine, expected: &Expected) -> Result<String> {
    let mut linux = linux(machine);
    linux.hypervisor.skid = 50_000;
    let verdicts =
        checks::run(&mut linux, expected, &[checks::RECORD, checks::TICKS, checks::LOG])?;
    Ok(verdicts.into_iter().collect::<Result<Vec<_>>>()?.join("; "))
}

fn whole_core(machine: &Machine, _: &Expected) -> Result<String> {
    const ANY_THREADS_INSTRUCTIONS: &str = "r2000c0:u";
    let count = |whole_core| -> Result<u64> {
        let mut linux = linux(machine);
        linux.hypervisor.whole_core = whole_core;
        let line =
            linux.capture(&checks::stat(&[ANY_THREADS_INSTRUCTIONS], "loop", 100_000))?.stderr;
        Ok(line.split(',').next().unwrap_or_default().parse()?)
    };
    let (shared, whole) = (count(false)?, count(true)?);
    ensure!(shared == 0 && whole >= 1_000_000, "it counted {shared} and {whole}");
    Ok("nothing; counts".into())
}

fn recording(machine: &Machine, _: &Expected) -> Result<String> {
    let scratch = tempfile::tempdir()?;
    let trace = scratch.path().join("run.vpmu");
    let command = "perf record -q -B -N -e instructions:u -c 200003 workload loop 1000000";
    let mut linux = linux(machine);
    linux.hypervisor.record = Some(trace.clone());
    let finished = linux.capture(command)?;
    ensure!(finished.status == 0, "perf failed: {}", finished.stderr);

    let (sh, vpmu) = (shell()?, programs::vpmu()?);
    run_quietly(cmd!(sh, "{vpmu} replay {trace}"))?;
    let trace = fs::read_to_string(trace)?;
    for expected in ["rdpmc ", "pmis -> 1", "restore "] {
        ensure!(trace.contains(expected), "the recording has no `{expected}`");
    }
    Ok(format!("{} statements", trace.lines().count()))
}

/// Two threads are preempted by rr's counter, so the replay must find the same branches again. Both
/// must be ready to run, or rr sets no limit on the one that is.
fn rr(machine: &Machine, _: &Expected) -> Result<String> {
    let command = "set -e
        rr record -c 1000000 sh -c 'workload race 1000000; od -An -N8 -tx8 /dev/urandom'
        rr replay -a
        rr dump | grep -c SCHED";
    let mut linux = linux(machine);
    linux.rr = true;
    // On Zen, rr stops at a breakpoint for each of the last 10,000 branches before a preemption.
    linux.hypervisor.timeout = Some(900);
    let run = linux.capture(command)?;
    match Vec::from_iter(run.stdout.lines())[..] {
        [.., recorded, replayed, preemptions] if run.status == 0 && recorded == replayed => {
            Ok(format!("same output; {preemptions} preemptions"))
        }
        _ => bail!("rr printed:\n{}{}", run.stdout, run.stderr),
    }
}
