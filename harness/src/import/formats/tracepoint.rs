//! The records of Linux's tracepoints that say more than an MSR and a value.

use super::fields::{Message, Parsed, c_number};
use super::meaning::Who;
use super::{linux_names, prefix};
use crate::import::record::{Actor, Msr, Operation, Outcome, Record, Thread};
use crate::trace::Leaf;

pub(super) fn rdpmc(line: &Message) -> Parsed<Option<Record>> {
    let index = line.hex("counter", "the counter's index")?;
    let operation = Operation::Rdpmc(index, line.value()?.unwrap_or(0));
    let outcome = Outcome::faulted_if(line.field("fault").is_some());
    Ok(Some(Record::access(line.actor(Who::TracedCpu)?, operation, outcome)))
}

/// `write_msr(msr: NAME, val: -6, failed: 1)`
pub(super) fn perf_trace(line: &Message) -> Parsed<Option<Record>> {
    let signed = line.field("signed").unwrap_or("0");
    let size: u64 = c_number(signed.trim_start_matches('-'), "the value")?;
    let value = if signed.starts_with('-') { size.wrapping_neg() } else { size };
    let msr = || match line.field("msr").or(line.field("number")).unwrap_or("0") {
        name if name.starts_with(char::is_alphabetic) => Ok(linux_names::resolve(name)),
        number => c_number(number, "the MSR").map(Msr::Address),
    };
    let operation = match (line.field("event"), line.field("counter").unwrap_or("0")) {
        (Some("write_msr"), _) => Operation::Write(msr()?, value),
        (Some("read_msr"), _) => Operation::Read(msr()?, Some(value)),
        // The tool names indices as if they were MSRs, and these two are the only ones in range.
        (_, "IA32_P5_MC_ADDR") => Operation::Rdpmc(0, value),
        (_, "IA32_P5_MC_TYPE") => Operation::Rdpmc(1, value),
        (_, index) => Operation::Rdpmc(c_number(index, "the counter's index")?, value),
    };
    let outcome = Outcome::faulted_if(line.field("failed").is_some_and(|error| error != "0"));
    Ok(Some(Record::access(line.actor(Who::TracedCpu)?, operation, outcome)))
}

pub(super) fn lvtpc(line: &Message) -> Parsed<Option<Record>> {
    Ok(Some(Record::Lvtpc(line.actor(Who::TracedThread)?, line.hex("value", "the value")?)))
}

pub(super) fn cpuid(line: &Message) -> Parsed<Option<Record>> {
    let (leaf, subleaf) = (line.hex("leaf", "the leaf")?, line.hex("hex", "the subleaf")?);
    let [eax, ebx, ecx, edx] = ["eax", "ebx", "ecx", "edx"].map(|name| line.hex(name, name));
    let registers = [eax?, ebx?, ecx?, edx?];
    // Past its highest leaf, an Intel guest is shown another leaf's registers.
    let is_anothers = line.rest().starts_with(", cpuid entry not found, used max basic");
    Ok((!is_anothers).then_some(Record::Cpuid(Leaf { leaf, subleaf, registers })))
}

/// `kvm_entry` or `kvm_exit`. An older kernel's exit names no vCPU.
pub(super) fn transition(line: &Message) -> Parsed<Option<Record>> {
    let thread = prefix::thread(line.before_mark());
    let vcpu = line.number("cpu").or(thread.vcpu);
    Ok(Some(Record::Runs(Actor::Thread(Thread { vcpu, ..thread }))))
}

pub(super) fn switch(line: &Message) -> Parsed<Option<Record>> {
    let (cpu, id) = (prefix::cpu(line.before_mark()), line.number("number"));
    let vcpu = line.field("name").and_then(prefix::vcpu_index);
    let next = Actor::Thread(Thread { cpu, id, process: None, vcpu });
    Ok(id.and(cpu).map(|cpu| Record::Schedule { cpu, next }))
}
