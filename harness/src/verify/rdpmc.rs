//! RDPMC must give what RDMSR gives.

use vpmu_core::{AccessFault, CounterId, CounterInfo, CounterSet};
use vpmu_sim::{self as sim, Ring};

use super::Work;
use super::bench::{Bench, Halt};
use super::measure::{self, INSTRUCTIONS, ROUNDS};
use super::report::Check;
use crate::Problem;
use crate::describe::counter_name;
use crate::trace::{Expect, Statement};

pub fn check(bench: &mut Bench) -> Result<(), Problem> {
    let layout = bench.layout;
    let indices = Vec::from_iter(bench.model().names().filter_map(|name| match name {
        sim::Name::Rdpmc(index) => Some((index, layout.model.rdpmc_counter(index)?)),
        sim::Name::Register(_) => None,
    }));
    let allowed = if indices.is_empty() {
        Err("this processor has no such instruction".into())
    } else if layout.suffers("unsafe-user-rdpmc") {
        Err("it is not safe in this processor's user mode".into())
    } else {
        bench.loan.device().allows_rdpmc()
    };
    if let Err(why) = allowed {
        bench.report.leave_out(format!("RDPMC, since {why}"));
        return Ok(());
    }
    let counters = bench.counters;
    for counter in layout.counters().filter(|&(id, _)| counters.contains(id)) {
        for &(index, _) in indices.iter().filter(|&&(_, id)| id == counter.0) {
            if standing(bench, index, counter)? {
                running(bench, index, counter)?;
            }
        }
    }
    beyond(bench)
}

/// Reports that RDPMC gave `actual` at the end of the trial so far.
fn differs(bench: &mut Bench, index: u32, actual: Result<u64, AccessFault>, words: String) {
    let name = match bench.layout.model.rdpmc_counter(index) {
        Some(id) => counter_name(&bench.layout.model, id),
        None => format!("index {index}"),
    };
    let read = Statement::Rdpmc { index, expect: actual.map_or(Expect::Gp, Expect::Value) };
    let trace = [&bench.log()[..], &[read]].concat();
    bench.report.differs(Check::Rdpmc, name, words, trace);
}

/// A count with bits in both halves, beside counters that hold zero. Returns whether it was right.
fn standing(
    bench: &mut Bench,
    index: u32,
    (_, info): (CounterId, CounterInfo),
) -> Result<bool, Problem> {
    let mut is_right = false;
    // If the register itself is at fault, the check of widths has said so.
    bench.attempt(Check::Rdpmc, |bench| {
        bench.write(info.count, (1 << info.width) - 0x1234_5678)?;
        bench.read(info.count)?;
        let expected = bench.model().guest_rdpmc(index).unwrap_or(0);
        match bench.loan.rdpmc(index)? {
            Ok(value) if value == expected => is_right = true,
            Ok(value) => {
                let words = format!("RDPMC gives {value:#x}, where it should give {expected:#x}");
                differs(bench, index, Ok(value), words);
            }
            fault => differs(bench, index, fault, "RDPMC of it faults".into()),
        }
        Ok(())
    })?;
    Ok(is_right)
}

/// A hypervisor may answer from a copy of the count that it brings up to date only for RDMSR.
fn running(
    bench: &mut Bench,
    index: u32,
    (id, info): (CounterId, CounterInfo),
) -> Result<(), Problem> {
    let program = bench.layout.program(CounterSet::of(id), INSTRUCTIONS.named, Ring::User);
    let steps = |bench: &mut Bench| -> Result<(), Halt> {
        measure::start(bench, &program, 0, u64::MAX)?;
        measure::feed_model(bench, INSTRUCTIONS, Ring::User);
        let expected = bench.model().peek(info.count).unwrap_or(0);
        let before = bench.loan.read(info.count)?.unwrap_or(0);
        bench.loan.perform(Work::Loop { rounds: ROUNDS })?;
        let actual = bench.loan.rdpmc(index)?;
        let after = bench.loan.read(info.count)?.unwrap_or(0);
        if !actual.is_ok_and(|value| (before + expected..=after).contains(&value)) {
            bench.loan.check_alone()?;
            let words = "while it runs, RDPMC does not keep up with RDMSR";
            differs(bench, index, actual.map(|it| it.saturating_sub(before)), words.into());
        }
        Ok(())
    };
    if bench.working.contains(id) && !program.counters.is_empty() {
        bench.trial(Check::Rdpmc, steps)?;
    }
    Ok(())
}

/// The index after the last general counter's, where a hypervisor may show one of its host's.
fn beyond(bench: &mut Bench) -> Result<(), Problem> {
    let general = bench.layout.model.general_counters();
    let index = general.iter().last().map_or(0, |id| u32::from(id.0) + 1);
    // On AMD it may be that of a counter which the cores share.
    if bench.model().guest_rdpmc(index).is_ok() {
        return Ok(());
    }
    let steps = |bench: &mut Bench| -> Result<(), Halt> {
        if let actual @ Ok(_) = bench.loan.rdpmc(index)? {
            let words = "RDPMC succeeds, though the model has no such counter";
            differs(bench, index, actual, words.into());
        }
        Ok(())
    };
    bench.trial(Check::Rdpmc, steps).map(drop)
}
