//! The checks for which no counter needs to run.

use std::collections::BTreeMap;

use vpmu_core::vendor::Target;
use vpmu_core::{CounterSet, Register, RegisterInfo};

use super::bench::{Bench, Kind, Mismatch};
use super::layout::METRICS;
use super::loan::{DEBUGCTL, Loan};
use super::report::Check;
use crate::Problem;

const FREEZE_ON_PMI: u64 = 1 << 12;

pub fn check(bench: &mut Bench) -> Result<(), Problem> {
    existence(bench)?;
    keeping(bench)?;
    aliases(bench)?;
    widths(bench)?;
    controls(bench)
}

fn existence(bench: &mut Bench) -> Result<(), Problem> {
    let layout = bench.layout;
    for info in &layout.registers {
        if layout.is_virtual() && layout.is_optional(info) {
            if !bench.has(info.register) {
                let why = "which this hypervisor does not offer, and CPUID does not promise";
                bench.report.leave_out(format!("{}, {why}", info.name));
            }
            continue;
        }
        bench.trial(Check::Existence, |bench| bench.read_bits(info.register, 0))?;
    }
    // Where one more counter would be.
    let mut banks = BTreeMap::<_, Vec<u32>>::new();
    for info in layout.registers.iter().filter(|info| is_count(info)) {
        let name = info.name.to_string().trim_end_matches(char::is_numeric).to_owned();
        banks.entry(name).or_default().push(info.register.0);
    }
    for bank in banks.values() {
        let &[first, second, ..] = &bank[..] else { continue };
        let next = Register(bank[bank.len() - 1] + (second - first));
        if layout.model.is_arch_pmu_msr(next) && layout.model.register(next).is_none() {
            bench.trial(Check::Existence, |bench| bench.read_bits(next, 0))?;
        }
    }
    Ok(())
}

fn is_count(info: &RegisterInfo) -> bool {
    matches!(info.target.state(), Target::Count(_))
}

/// Every address of the counts that are under test.
fn counts(bench: &Bench) -> Vec<RegisterInfo> {
    let is_tested = |info: &&RegisterInfo| {
        is_count(info) && bench.has(info.register) && !(info.counters & bench.counters).is_empty()
    };
    bench.layout.registers.iter().filter(is_tested).copied().collect()
}

/// A counter that fails here would fail everything else for the same reason, so it is left out.
fn keeping(bench: &mut Bench) -> Result<(), Problem> {
    let counters = bench.counters;
    for (id, info) in bench.layout.counters().filter(|&(id, _)| counters.contains(id)) {
        let keeps = bench.trial(Check::Keeping, |bench| {
            bench.write(info.count, 0x1234_5678)?;
            bench.read(info.count)
        })?;
        bench.counters = bench.counters.with(id, keeps);
    }
    Ok(())
}

/// A write shows at every address of its counter, and at no other's.
fn aliases(bench: &mut Bench) -> Result<(), Problem> {
    let layout = bench.layout;
    let is_select = |info: &&RegisterInfo| {
        layout.model.selected_event(info.register, 0).is_some()
            && layout.switches(info.register).is_some_and(|it| it.interrupting != 0)
            && is_tested(bench, info)
    };
    let selects: Vec<_> = layout.registers.iter().filter(is_select).copied().collect();
    for (group, value) in [(counts(bench), 0x1234_5678), (selects, 0xc0)] {
        for written in &group {
            bench.trial(Check::Aliases, |bench| {
                bench.write(written.register, value)?;
                group.iter().try_for_each(|info| {
                    bench.read(info.register)?;
                    bench.log().pop();
                    Ok(())
                })
            })?;
        }
    }
    Ok(())
}

pub fn is_tested(bench: &Bench, info: &RegisterInfo) -> bool {
    let is_left_out =
        info.counters != CounterSet::EMPTY && (info.counters & bench.counters).is_empty();
    bench.has(info.register) && !is_left_out
}

fn widths(bench: &mut Bench) -> Result<(), Problem> {
    for info in counts(bench) {
        let Some((_, counter)) = bench.layout.counters().find(|it| info.counters.contains(it.0))
        else {
            continue;
        };
        let beyond = 1 << counter.width;
        let values: [(_, &[u64]); _] = [
            (Check::SignExtension, &[0x8000_0001, 0xffff_ffff]),
            (Check::Width, &[1 << 32 | 5, beyond >> 1, beyond - 1, beyond, u64::MAX]),
        ];
        for (check, values) in values {
            for &value in values {
                let agrees = bench.trial(check, |bench| {
                    bench.write(info.register, value)?;
                    bench.read(info.register)
                })?;
                if !agrees {
                    break;
                }
            }
        }
    }
    Ok(())
}

/// One bit at a time, so that a bit of unknown meaning never meets an enable.
fn controls(bench: &mut Bench) -> Result<(), Problem> {
    let layout = bench.layout;
    let status = bench.find(Target::Status);
    for info in &layout.registers {
        let register = info.register;
        if !is_tested(bench, info) || bench.model().peek(register).is_none() {
            continue;
        }
        let old_flags = bench.loan.old_flags();
        match (info.target.state(), status) {
            // It reads as shares that the processor works out.
            _ if register == METRICS => {}
            (Target::Control(_) | Target::GlobalControl, _) => {
                let bits = harmless_bits(bench, register);
                each_bit(bench, Check::Bits, register, bits, register)?;
            }
            (Target::StatusClear, Some(status)) => {
                each_bit(bench, Check::Status, register, !old_flags, status)?;
            }
            (Target::StatusSet, Some(status)) if bench.find(Target::StatusClear).is_some() => {
                each_bit(bench, Check::Status, register, Loan::FLAGS & !old_flags, status)?;
            }
            (Target::Status, _) => {
                bench.trial(Check::Status, |bench| bench.write(register, old_flags))?;
            }
            _ => {}
        }
    }
    // Branch tracing is among the bits that would have to be written back.
    let is_quiet = bench.loan.found(DEBUGCTL).is_some_and(|found| found & 0x1fc1 == 0);
    if layout.model.version() >= 2
        && layout.find(Target::Status) == Some(Register(0x38e))
        && is_quiet
    {
        each_bit(bench, Check::Bits, DEBUGCTL, FREEZE_ON_PMI, DEBUGCTL)?;
    }
    Ok(())
}

/// The bits of a control that neither its family nor the simulator holds to be dangerous.
pub fn harmless_bits(bench: &mut Bench, register: Register) -> u64 {
    let switches = bench.layout.switches(register).unwrap_or_default();
    // AnyThread sees nothing while the counter stands still. Version 5 leaves its fate open.
    let any_thread = if bench.layout.model.version() < 5 { switches.any_thread } else { 0 };
    let model = bench.model();
    let is_harmless = |&bit: &u64| !matches!(model.rehearse(register, bit), Ok(Some(_)));
    let harmless = (0..u64::BITS).map(|bit| 1 << bit).filter(is_harmless).sum::<u64>();
    (harmless & !switches.any_thread | any_thread) & !switches.forbidden()
}

/// Writes each of `bits` alone and then reads `result`. Bits that fare alike are one difference.
fn each_bit(
    bench: &mut Bench,
    check: Check,
    register: Register,
    bits: u64,
    result: Register,
) -> Result<(), Problem> {
    let mut fates = BTreeMap::new();
    for number in (0..u64::BITS).filter(|number| bits >> number & 1 != 0) {
        let bit = 1 << number;
        let attempt = bench.attempt(check, |bench| {
            bench.write(register, bit)?;
            bench.read(result)
        })?;
        let Some((Mismatch { kind, .. }, trace)) = attempt else { continue };
        let fate = match kind {
            Kind::Refuses(_) => "faults; the model accepts that",
            Kind::Accepts(_) => "succeeds; the model faults",
            Kind::Reads { actual: 0, .. } => "is dropped; the model keeps it",
            Kind::Reads { actual, expected: 0 } if actual == bit => "is kept; the model drops it",
            _ => "reads back with other bits than in the model",
        };
        fates.entry(fate).or_insert((0, trace)).0 |= bit;
    }
    for (fate, (bits, trace)) in fates {
        bench.differs(check, register, format!("a write of {} {fate}", runs(bits)), trace);
    }
    Ok(())
}

/// `bit 3`, or `any of bits 3, 63:36`.
fn runs(mut bits: u64) -> String {
    let start = if bits.is_power_of_two() { "bit" } else { "any of bits" };
    let mut runs = Vec::new();
    while bits != 0 {
        let low = bits.trailing_zeros();
        let high = low + (bits >> low).trailing_ones() - 1;
        runs.push(if low == high { low.to_string() } else { format!("{high}:{low}") });
        bits &= u64::MAX.unbounded_shl(high + 1);
    }
    format!("{start} {}", runs.join(", "))
}
