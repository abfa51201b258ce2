//! Runs counters over work of a known size, on the device and on the model.

use vpmu_core::vendor::Target;
use vpmu_core::{CounterId, NamedEvent, Register};
use vpmu_sim::{self as sim, Ring};

use super::Work;
use super::bench::{Bench, Halt};
use super::layout::Program;
use super::report::Check;
use crate::Problem;
use crate::trace::{Event, Expect, Mode, Statement};

/// Some microseconds, so that most runs meet no interrupt and no other task.
pub const ROUNDS: u32 = 10_000;
pub const MOST_RUNS: usize = 25;

/// An event of [`Work::Loop`].
#[derive(Clone, Copy)]
pub struct LoopEvent {
    pub named: NamedEvent,
    pub simulated: sim::Event,
    pub per_round: u64,
    /// If not, the number is made up, and a counter only has to move.
    pub is_exact: bool,
}

const fn exact(named: NamedEvent, simulated: sim::Event, per_round: u64) -> LoopEvent {
    LoopEvent { named, simulated, per_round, is_exact: true }
}

const fn timed(named: NamedEvent, simulated: sim::Event) -> LoopEvent {
    LoopEvent { named, simulated, per_round: 1, is_exact: false }
}

pub const INSTRUCTIONS: LoopEvent = exact(NamedEvent::Instructions, sim::Event::Instructions, 6);

pub const LOOP_EVENTS: [LoopEvent; 6] = [
    INSTRUCTIONS,
    exact(NamedEvent::Branches, sim::Event::Branches, 3),
    exact(NamedEvent::ConditionalBranches, sim::Event::ConditionalBranches, 2),
    timed(NamedEvent::Cycles, sim::Event::Cycles),
    timed(NamedEvent::ReferenceCycles, sim::Event::RefCycles),
    timed(NamedEvent::Slots, sim::Event::Slots),
];

/// What to count, and where the work is done.
#[derive(Clone, Copy)]
pub struct Experiment<'a> {
    pub check: Check,
    pub event: LoopEvent,
    /// The loop in user mode, or a system call.
    pub ring: Ring,
    pub program: &'a Program,
    /// The bits of the global control that may be set.
    pub enables: u64,
}

/// What one counter made of the work.
pub struct Reading {
    pub id: CounterId,
    pub count: Register,
    /// The least that a run of one round added.
    short: u64,
    /// The least that a run of `ROUNDS` more added.
    pub long: u64,
    /// What the model adds for those rounds.
    pub expected: u64,
}

impl Reading {
    /// Without what it takes to read the counters.
    pub fn net(&self) -> u64 {
        self.long.saturating_sub(self.short)
    }
}

/// Counters whose readings were wrong, each with what a trace would show it to hold.
pub type Wrong = Vec<(Reading, Vec<Statement>)>;

/// Repeats the work until every reading `is_right`, or it is time to give up. Interrupts and other
/// tasks can only add to a count, so the least is the true one.
pub fn run(
    bench: &mut Bench,
    Experiment { check, event, ring, program, enables }: Experiment,
    is_right: impl Fn(&Reading) -> bool,
) -> Result<Wrong, Problem> {
    let mut wrong = Wrong::new();
    if program.counters.is_empty() {
        return Ok(wrong);
    }
    let work = |size| match ring {
        Ring::User => Work::Loop { rounds: size },
        Ring::Kernel => Work::SystemCall { steps: size },
    };
    bench.trial(check, |bench| {
        start(bench, program, 0, enables)?;
        feed_model(bench, event, ring);
        let counts = bench.layout.counts(program.counters);
        let expected = Vec::from_iter(counts.iter().map(|&it| bench.model().peek(it).unwrap_or(0)));
        let [mut short, mut long] = [(); 2].map(|()| vec![u64::MAX; counts.len()]);
        let mut faulty = Vec::new();
        for runs in 1..=MOST_RUNS {
            lower(bench, &counts, work(1), &mut short)?;
            lower(bench, &counts, work(1 + ROUNDS), &mut long)?;
            let readings = program.counters.iter().enumerate().map(|(n, id)| Reading {
                id,
                count: counts[n],
                short: short[n],
                long: long[n],
                expected: expected[n],
            });
            faulty = readings.filter(|it| !is_right(it)).collect();
            if runs > 1 && faulty.is_empty() {
                return Ok(());
            }
        }
        bench.loan.check_alone()?;
        for reading in faulty {
            let read =
                Statement::Rdmsr { msr: reading.count.0, expect: Expect::Value(reading.net()) };
            wrong.push((reading, [&bench.log()[..], &[read]].concat()));
        }
        Ok(())
    })?;
    Ok(wrong)
}

/// Does `work` once, and lowers each of `least` to what that added to its count. From the first
/// read to the last, its own path is always the same, so nothing there may allocate.
#[inline(never)]
pub fn lower(
    bench: &mut Bench,
    counts: &[Register],
    work: Work,
    least: &mut [u64],
) -> Result<(), Problem> {
    let mut added = vec![0; counts.len()];
    for (added, &count) in added.iter_mut().zip(counts) {
        *added = bench.loan.read(count)?.unwrap_or(0);
    }
    bench.loan.perform(work)?;
    for (added, &count) in added.iter_mut().zip(counts) {
        *added = bench.loan.read(count)?.unwrap_or(0).wrapping_sub(*added);
    }
    least.iter_mut().zip(added).for_each(|(least, added)| *least = added.min(*least));
    Ok(())
}

/// Starts `program` from `count`, with those of its bits in the global control that `enables` has.
pub fn start(bench: &mut Bench, program: &Program, count: u64, enables: u64) -> Result<(), Halt> {
    let layout = bench.layout;
    if let Some(control) = bench.find(Target::GlobalControl) {
        bench.write(control, layout.global_bits(program.counters) & enables)?;
    }
    for register in layout.counts(program.counters) {
        bench.write(register, count)?;
    }
    for (&register, &value) in &program.controls {
        if !bench.has(register) {
            return bench.read_bits(register, 0);
        }
        bench.write(register, value)?;
    }
    Ok(())
}

/// Gives the model and the trace `ROUNDS` rounds of `event`.
pub fn feed_model(bench: &mut Bench, event: LoopEvent, ring: Ring) {
    let count = event.per_round * u64::from(ROUNDS);
    bench.model().run(event.simulated, ring, count);
    bench.log().push(Statement::Event {
        event: Event::Named(event.named),
        umask: 0,
        mode: if ring == Ring::User { Mode::User } else { Mode::Kernel },
        count,
        ip: 0,
        callers: Box::default(),
        access: None,
    });
}
