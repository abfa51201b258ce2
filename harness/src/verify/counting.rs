//! The checks that run a loop of known length.

use vpmu_core::vendor::Target;
use vpmu_core::{CounterId, CounterInfo, CounterSet, NamedEvent};
use vpmu_sim::Ring;

use super::Work;
use super::bench::{Bench, Kind, Mismatch};
use super::layout::Program;
use super::measure::{self, Experiment, INSTRUCTIONS, LOOP_EVENTS, LoopEvent, ROUNDS, Reading};
use super::report::Check;
use crate::Problem;
use crate::describe::counter_name;

/// Nobody knows how many instructions a system call has.
const KERNELS: LoopEvent = LoopEvent { is_exact: false, ..INSTRUCTIONS };

pub fn check(bench: &mut Bench) -> Result<(), Problem> {
    bench.working = bench.counters;
    for event in LOOP_EVENTS {
        let failed = counts(bench, event, Ring::User)?;
        if event.named == NamedEvent::Instructions {
            bench.working -= failed;
        }
    }
    if bench.layout.model.event(NamedEvent::ConditionalBranches).is_none() {
        bench.report.leave_out("rr's ticks, since no event is known for them here".into());
    }
    counts(bench, KERNELS, Ring::Kernel)?;
    rings(bench)?;
    stopping(bench)?;
    let (layout, working) = (bench.layout, bench.working);
    layout.counters().filter(|&(id, _)| working.contains(id)).try_for_each(|it| wrap(bench, it))
}

/// All counters run at once, since a host that keeps one for itself is found out only then.
/// Returns those that count wrongly even alone.
fn counts(bench: &mut Bench, event: LoopEvent, ring: Ring) -> Result<CounterSet, Problem> {
    let check = match event.named {
        NamedEvent::Instructions | NamedEvent::Branches => Check::Counts,
        NamedEvent::ConditionalBranches => Check::Ticks,
        _ => Check::Clocks,
    };
    // The model counts nothing where the event is not meant to be put.
    let is_right = |it: &Reading| match event.is_exact {
        true => it.expected == 0 || it.net() == it.expected,
        false => it.expected == 0 || it.long > 0,
    };
    let measure = |bench: &mut Bench, counters| {
        let program = &bench.layout.program(counters, event.named, ring);
        measure::run(bench, Experiment { check, event, ring, program, enables: u64::MAX }, is_right)
    };
    let mut failed = CounterSet::EMPTY;
    for (together, trace) in measure(bench, bench.working)? {
        let name = event.named.name();
        let words = |it: &Reading| match event.is_exact {
            true => format!("it counted {} of the loop's {} {name}", it.net(), it.expected),
            false if ring == Ring::Kernel => format!("it counted no {name} of the kernel"),
            false => format!("it counted no {name}"),
        };
        let (words, trace) = match measure(bench, CounterSet::of(together.id))?.pop() {
            Some((alone, trace)) => {
                failed = failed.with(alone.id, true);
                (words(&alone), trace)
            }
            None => {
                let cause = "Alone it is right, so there are fewer counters than CPUID shows, as \
                             when a host's watchdog keeps one";
                (format!("with all counters running {}. {cause}", words(&together)), trace)
            }
        };
        bench.differs(check, together.count, words, trace);
    }
    Ok(failed)
}

/// A counter for one ring leaves the other's work out.
fn rings(bench: &mut Bench) -> Result<(), Problem> {
    let ways = [
        (Ring::Kernel, Ring::User, "it counts user mode when set for the kernel alone"),
        (Ring::User, Ring::Kernel, "it counts the kernel when set for user mode alone"),
    ];
    for (chosen, ring, words) in ways {
        let program = &bench.layout.program(bench.working, INSTRUCTIONS.named, chosen);
        let (check, event) = (Check::Rings, INSTRUCTIONS);
        misses(bench, Experiment { check, event, ring, program, enables: u64::MAX }, words)?;
    }
    Ok(())
}

/// Each of the two ways to stop a counter.
fn stopping(bench: &mut Bench) -> Result<(), Problem> {
    let layout = bench.layout;
    let program = &layout.program(bench.working, INSTRUCTIONS.named, Ring::User);
    let (check, event, ring) = (Check::Stopping, INSTRUCTIONS, Ring::User);
    let running = Experiment { check, event, ring, program, enables: u64::MAX };

    let disabled = program.controls.iter().map(|(&register, value)| {
        (register, value & !layout.switches(register).unwrap_or_default().running)
    });
    let program = &Program { controls: disabled.collect(), ..*program };
    misses(bench, Experiment { program, ..running }, "it counts while its enable is clear")?;
    if bench.find(Target::GlobalControl).is_some() {
        let words = "it counts while its bit of the global control is clear";
        misses(bench, Experiment { enables: 0, ..running }, words)?;
    }
    Ok(())
}

/// Reports `words` of each counter that sees the experiment's work.
fn misses(bench: &mut Bench, experiment: Experiment, words: &str) -> Result<(), Problem> {
    // The way to the counters and back is not the same each time in the kernel.
    let least_work = match experiment.ring {
        Ring::User => INSTRUCTIONS.per_round * u64::from(ROUNDS),
        Ring::Kernel => ROUNDS.into(),
    };
    for (reading, trace) in measure::run(bench, experiment, |it| it.net() < least_work / 2)? {
        bench.differs(experiment.check, reading.count, words.into(), trace);
    }
    Ok(())
}

/// A counter passes its highest value, which sets its flag until that is cleared.
fn wrap(bench: &mut Bench, (id, info): (CounterId, CounterInfo)) -> Result<(), Problem> {
    const SHORT_BY: u64 = 1000;
    let layout = bench.layout;
    let program = layout.program(CounterSet::of(id), INSTRUCTIONS.named, Ring::User);
    if program.counters.is_empty() {
        return Ok(());
    }
    let flag = bench.find(Target::Status).zip(bench.find(Target::StatusClear));
    if bench.loan.old_flags() & info.global_bit != 0 {
        let name = counter_name(&layout.model, id);
        bench.report.leave_out(format!("the overflow of {name}, whose flag was set already"));
        return Ok(());
    }
    let mut stage = "";
    let attempt = bench.attempt(Check::Overflow, |bench| {
        measure::start(bench, &program, (1 << info.width) - SHORT_BY, u64::MAX)?;
        bench.loan.perform(Work::Loop { rounds: ROUNDS })?;
        measure::feed_model(bench, INSTRUCTIONS, Ring::User);
        if bench.model().peek(info.count).is_some_and(|count| count >> 31 != 0) {
            return Ok(());
        }
        stage = "it does not wrap to zero at its width";
        bench.read_bits(info.count, u64::MAX << 31)?;
        bench.log().pop();
        let Some((status, clear)) = flag else { return Ok(()) };
        stage = "its overflow does not set its flag, and only that, in the status";
        bench.read(status)?;
        stage = "its overflow flag cannot be cleared";
        bench.write(clear, info.global_bit)?;
        bench.read(status)
    })?;
    match attempt {
        Some((Mismatch { kind: Kind::Reads { .. }, .. }, trace)) => {
            bench.differs(Check::Overflow, info.count, stage.into(), trace);
        }
        Some((Mismatch { register, kind }, trace)) => {
            bench.differs(Check::Overflow, register, kind.words(), trace);
        }
        None => {}
    }
    Ok(())
}
