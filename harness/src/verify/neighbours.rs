//! What this CPU's PMU shares with its sibling thread, and with another core at its L2 cache.

use vpmu_core::vendor::Target;
use vpmu_core::{CounterSet, Event, NamedEvent, Register};
use vpmu_sim::Ring;

use super::bench::{Bench, Halt};
use super::layout::{METRICS, Program};
use super::measure::{self, MOST_RUNS};
use super::registers::{harmless_bits, is_tested};
use super::report::Check;
use super::{Neighbour, Work};
use crate::Problem;
use crate::describe::{self, register_name};
use crate::trace::{Expect, Statement};

const OFFCORE_RSP: [Register; 2] = [Register(0x1a6), Register(0x1a7)];

/// So many that no event of the way to the sibling and back comes near them.
const ROUNDS: u32 = 100_000;
const SIGNIFICANT: u64 = ROUNDS as u64 / 2;

/// AMD's codes have twelve bits, but nearly all that it publishes are below this.
const EVENT_CODES: u16 = 0x300;

pub fn check(bench: &mut Bench) -> Result<(), Problem> {
    let neighbours = match bench.loan.device().neighbours() {
        Ok(neighbours) => neighbours,
        Err(why) => {
            bench.report.leave_out(format!("sibling threads, since {why}"));
            return Ok(());
        }
    };
    let first = |is_sibling| neighbours.iter().find(|it| it.is_sibling == is_sibling);
    for &neighbour in [first(true), first(false)].into_iter().flatten() {
        registers(bench, neighbour)?;
    }
    match first(true) {
        Some(sibling) => events(bench, sibling.cpu)?,
        None => bench.report.leave_out("sibling threads, since this CPU has none".into()),
    }
    Ok(())
}

/// A write here shows there exactly if the library knows the register to be shared.
fn registers(bench: &mut Bench, neighbour: Neighbour) -> Result<(), Problem> {
    let layout = bench.layout;
    let whom = if neighbour.is_sibling { "the sibling thread" } else { "a core at its L2 cache" };
    for info in &layout.registers {
        let (register, target) = (info.register, info.target.state());
        let holds_state =
            matches!(target, Target::Count(_) | Target::Control(_) | Target::GlobalControl);
        let is_first_address = layout.find(target) == Some(register);
        if !holds_state || !is_first_address || register == METRICS || !is_tested(bench, info) {
            continue;
        }
        let Some(is_shared) = is_shared(bench, neighbour, register)? else { continue };
        let is_known = OFFCORE_RSP.contains(&register) && layout.suffers("shared-offcore-response")
            || neighbour.is_sibling && layout.processor.threads() > 1;
        let words = match (is_shared, is_known) {
            (true, false) => format!("{whom} sees a write to it; in the model each has its own"),
            // A hypervisor does well to give each vCPU its own.
            (false, true) if !layout.is_virtual() => {
                format!("{whom} has its own; in the model they share it")
            }
            _ => continue,
        };
        bench.loan.check_alone()?;
        // A trace has no way to say it.
        bench.differs(Check::SharedRegisters, register, words, Vec::new());
    }
    Ok(())
}

/// `None` if the register does not keep what is written, which other checks report.
fn is_shared(
    bench: &mut Bench,
    neighbour: Neighbour,
    register: Register,
) -> Result<Option<bool>, Problem> {
    // Where OFFCORE_RSP is shared no bit is harmless, but the loan has found every neighbour idle.
    let bits = if OFFCORE_RSP.contains(&register) { 1 } else { harmless_bits(bench, register) };
    let mut bits = (0..u64::BITS).map(|number| 1 << number).filter(|bit| bits & bit != 0);
    let mut scratch = vpmu_sim::Core::bare(bench.layout.processor);
    let mut scratch = scratch.cpu(0);
    let is_kept = |&bit: &u64| {
        scratch.guest_write(register, bit).is_ok() && scratch.peek(register) == Some(bit)
    };
    let Some(bit) = bits.find(is_kept) else { return Ok(None) };

    let mut seen = Vec::new();
    let mismatch = bench.attempt(Check::SharedRegisters, |bench| {
        for value in [0, bit] {
            bench.write(register, value)?;
            bench.read(register)?;
            seen.push(bench.loan.read_on(neighbour.cpu, register)?);
        }
        Ok(())
    })?;
    Ok(mismatch.is_none().then(|| seen[0] != seen[1]))
}

/// No event that guests may count sees the sibling's loop.
fn events(bench: &mut Bench, sibling: usize) -> Result<(), Problem> {
    let layout = bench.layout;
    let program = layout.program(bench.working, NamedEvent::Instructions, Ring::User);
    match observe(bench, sibling, &program)? {
        Seen::Nothing => {}
        Seen::Sibling(counts, trace) => {
            for count in counts {
                let words = "it counts the sibling thread's instructions";
                bench.differs(Check::SiblingEvents, count, words.into(), trace.clone());
            }
            // Every other event would do the same.
            return Ok(());
        }
        Seen::Unclear => {
            let why = "since other tasks keep this CPU busy; choose an idle one with --cpu";
            bench.report.leave_out(format!("the sibling thread's events, {why}"));
            return Ok(());
        }
    }
    if layout.is_virtual() {
        let why = "since a hypervisor's siblings need not be the processor's";
        bench.report.leave_out(format!("which other events see the sibling thread, {why}"));
        return Ok(());
    }
    sweep(bench, sibling)
}

/// Each event code, with no unit mask and with each bit of one. Any user of `perf` may select those.
fn sweep(bench: &mut Bench, sibling: usize) -> Result<(), Problem> {
    let layout = bench.layout;
    let counters = bench.counters & layout.model.general_counters();
    let unit_masks = || [0].into_iter().chain((0..8).map(|bit| 1 << bit));
    let events = (0..EVENT_CODES).flat_map(|code| unit_masks().map(move |it| Event::new(code, it)));
    let (mut tried, mut unclear) = (0, 0);
    for event in events.filter(|&event| layout.model.withheld(event).is_none()) {
        // On all counters, since some events count only on some.
        let Some(program) = layout.raw_program(counters, event) else { continue };
        tried += 1;
        match observe(bench, sibling, &program)? {
            Seen::Nothing => {}
            Seen::Sibling(_, trace) => {
                let name = describe::event(&layout.model, event);
                let words = "it sees the sibling thread, and the library lets guests count it";
                bench.report.differs(Check::SiblingEvents, name, words.into(), trace);
            }
            Seen::Unclear => unclear += 1,
        }
    }
    let what = "see the sibling thread";
    if tried == 0 {
        let why = "since one select does not name an event here";
        bench.report.leave_out(format!("which other events {what}, {why}"));
    } else if unclear > 0 {
        let why = "since they count while both threads rest";
        bench.report.leave_out(format!("whether {unclear} of {tried} events {what}, {why}"));
    }
    Ok(())
}

enum Seen {
    Nothing,
    /// These counts rise while the sibling works, and not while it rests. The trace is the first's.
    Sibling(Vec<Register>, Vec<Statement>),
    /// Some count rises either way.
    Unclear,
}

/// This CPU rests meanwhile. If it ran too, its own counts would change as the two compete.
fn observe(bench: &mut Bench, cpu: usize, program: &Program) -> Result<Seen, Problem> {
    let mut seen = Seen::Nothing;
    let steps = |bench: &mut Bench| -> Result<(), Halt> {
        measure::start(bench, program, 0, u64::MAX)?;
        let counts = bench.layout.counts(program.counters);
        let suspects = rising(bench, &counts, Work::LoopOn { cpu, rounds: ROUNDS })?;
        if suspects.is_empty() {
            return Ok(());
        }
        let counts = Vec::from_iter(suspects.iter().map(|&(count, _)| count));
        let restless = rising(bench, &counts, Work::SleepOn { cpu })?;
        bench.loan.check_alone()?;
        seen = if restless.is_empty() {
            let (first, added) = suspects[0];
            let name = register_name(&bench.layout.model, first);
            let end = [
                Statement::Note(format!("the sibling thread runs a loop, and {name} rises")),
                Statement::Rdmsr { msr: first.0, expect: Expect::Value(added) },
            ];
            Seen::Sibling(counts, [&bench.log()[..], &end].concat())
        } else {
            Seen::Unclear
        };
        Ok(())
    };
    if program.counters != CounterSet::EMPTY {
        bench.trial(Check::SiblingEvents, steps)?;
    }
    Ok(seen)
}

/// Those of `counts` to which `work` adds much every time, each with the least that it added.
fn rising(
    bench: &mut Bench,
    counts: &[Register],
    work: Work,
) -> Result<Vec<(Register, u64)>, Problem> {
    let mut least = vec![u64::MAX; counts.len()];
    for _ in 0..MOST_RUNS {
        measure::lower(bench, counts, work, &mut least)?;
        if least.iter().all(|&added| added < SIGNIFICANT) {
            break;
        }
    }
    Ok(counts.iter().copied().zip(least).filter(|&(_, added)| added >= SIGNIFICANT).collect())
}
