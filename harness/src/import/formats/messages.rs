//! The table of the lines that tracers and logs print: one row for each wording of each program.

use super::meaning::{Says, Who};
use super::tracepoint;
use crate::import::processors::Figure;
use crate::import::record::{Msr, NoDriver, Outcome};
use crate::lines::table::{Field, Row, Table, row};

use Outcome::{Disputed, Done, Dropped, Faulted, Sampled, Unhandled, Unjudged};
use Says::{Access, Fixed, Remark, Tracepoint};
use Who::{Cpu, Kvm, TracedCpu, TracedThread, Vcpu, Xen, XenTrace};

pub(super) static MESSAGES: Table<Says> = Table::new(FIELDS, ROWS);

/// A number takes a whole word, so that damage is reported and not cut off.
#[rustfmt::skip]
const FIELDS: &[Field] = &[
    // `decode_msr.py` writes `NAME(38f)`, also for a value's first digits if they are the MSR's.
    ("msr", r"[A-Z]\w*\b(?:\(\w+\))?|[0-9a-z]\w*\b", "the MSR"),
    ("value", r"MSR_\w+\(\w+\)\w*|[[:xdigit:]]\w*\b", "the value"),
    ("high", r"\w+", "the value's high half"),
    ("fault", r"\(?#GP", ""),
    ("counter", r"\w+\b", "the counter's index"),
    ("hex", r"[[:xdigit:]]\w*\b", "a number"),
    ("family", r"\w+\b", "the family"),
    ("model", r"\w+\b", "the model"),
    ("eax", r"\w+\b", "rax"),
    ("ebx", r"\w+\b", "rbx"),
    ("ecx", r"\w+\b", "rcx"),
    ("edx", r"\w+\b", "rdx"),
    // These are decimal.
    ("cpu", r"\d+\b", "the CPU"),
    ("domain", r"\d+", "the domain"),
    ("number", r"\d+\b", "a number"),
    ("signed", r"-?\w+\b", "the value"),
];

const fn write(who: Who, outcome: Outcome) -> Says {
    Access { who, is_write: true, outcome }
}

const fn read(who: Who, outcome: Outcome) -> Says {
    Access { who, is_write: false, outcome }
}

/// A line of Linux's register dump, which gives a value but no address.
const fn dumped(register: fn(u8) -> Msr) -> Says {
    Fixed { who: Cpu, is_write: false, outcome: Sampled, register }
}

const KVM_MSR: &str = r"\b(?:kvm:)?kvm_msr:";
const LINUX: &str = "(?:unchecked )?MSR access error:";
const VMWARE: &str = r"(?:vcpu-{cpu}.*)?unknown MSR\[";
const LIKWID_READ: &str = r"READ S\[\S*\] C\[{cpu}\] DEV\[0\]";

/// [`row`] explains the patterns. `=?` allows for a line that was wrapped just after the sign, which
/// is then lost as a soft line break.
#[rustfmt::skip]
const ROWS: &[Row<Says>] = &[
    // Linux's tracepoints, from ftrace, trace-cmd and `perf script`.
    row(r"\b(?:msr:)?write_msr:", "{msr} , value {value} {fault}?", write(TracedCpu, Done)),
    row(r"\b(?:msr:)?read_msr:", "{msr} , value {value} {fault}?", read(TracedCpu, Done)),
    row(r"\b(?:msr:)?rdpmc:", "{counter} , value {value} {fault}?", Tracepoint(tracepoint::rdpmc)),
    row(KVM_MSR, "msr_read {msr} =? {value} {fault}?", read(TracedThread, Done)),
    row(KVM_MSR, "msr_write {msr} =? {value} {fault}?", write(TracedThread, Done)),
    row(r"\b(?:kvm:)?kvm_(?:entry|exit):", "(?:vcpu~{cpu})?", Tracepoint(tracepoint::transition)),
    row(r"\b(?:kvm:)?kvm_apic: apic_write APIC_LVTPC\b", "=? {value}", Tracepoint(tracepoint::lvtpc)),
    // These leaves tell which PMU a guest was shown. Older kernels print no `idx`.
    row(r"\b(?:kvm:)?kvm_cpuid: func (?:0x)?(?<leaf>[017a]|23|8000000[01]|80000022)\b",
        "(?:idx)? {hex}? rax {eax} rbx {ebx} rcx {ecx} rdx {edx}", Tracepoint(tracepoint::cpuid)),
    // One of those two, wrapped before it shows whether it matters.
    row(r"\bkvm_(?:apic|cpuid): (?:apic_write|func)?$", "{hex}", Tracepoint(tracepoint::cpuid)),
    row(r"\b(?:sched:)?sched_switch:.*?==> (?:next_comm=)?(?<name>.*?)(?:\snext_pid=|:){number}(?:\snext_prio|\s\[|$)",
        "", Tracepoint(tracepoint::switch)),

    // `perf trace` leaves out a field that is zero.
    row(r"\bmsr:(?<event>write_msr|read_msr)\(",
        r"(?:msr:~(?:{number}|{msr})?,?)? (?:val:~{signed}?,?)? (?:failed:~(?<failed>-?\d+)?)? \)", Tracepoint(tracepoint::perf_trace)),
    row(r"\bmsr:(?<event>rdpmc)\(",
        r"(?:msr:~{counter}?,?)? (?:val:~{signed}?,?)? (?:failed:~(?<failed>-?\d+)?)? \)", Tracepoint(tracepoint::perf_trace)),
    row(r"\bkvm:kvm_msr\(", "", Says::Refused("`perf trace` is read only for the msr tracepoints; use `perf script`")),

    // Xen's trace, from `xenalyze --dump-all` and from `xentrace_format`.
    row(r"(?:\bd{domain}v{cpu} )?msr_write addr", "{msr} val {value}", write(XenTrace, Unjudged)),
    row(r"(?:\bd{domain}v{cpu} )?msr_read addr", "{msr} val {value}", read(XenTrace, Unjudged)),
    row(r"MSR_WRITE \[", "MSR# =? {msr} .*?value =? {value}", write(XenTrace, Unjudged)),
    row(r"MSR_READ \[", "MSR# =? {msr} .*?value =? {value}", read(XenTrace, Unjudged)),
    row("inj_exc trap GP|INJ_EXC.*vector = 0x0d", "", Says::XenFault),
    row(r"sched_switch prev \S+ next d{domain}v{cpu}", "", Says::XenSwitch),
    // Where tracing begins, `continue_running` names the vCPU that is already there.
    row(r"(?:next<|_running \[ )dom:vcpu>? = {hex}", "", Says::XenSwitch),

    // `perf script -F` can print `kvm_msr` without its name.
    row(r"^msr_read\s", "{msr} =? {value} {fault}?", read(TracedThread, Done)),
    row(r"^msr_write\s", "{msr} =? {value} {fault}?", write(TracedThread, Done)),
    row(r"\bmsr_read\s{msr} (?:=|0x)", "{value} {fault}?", read(TracedThread, Done)),
    row(r"\bmsr_write\s{msr} (?:=|0x)", "{value} {fault}?", write(TracedThread, Done)),

    // Linux, as a guest.
    row(LINUX, r"WRMSR to {msr} \(tried to write {value} \)", write(Cpu, Faulted)),
    row(LINUX, "RDMSR from {msr}", read(Cpu, Faulted)),
    row("corrupted hw-PMU resources", r"\(MSR {msr} is {value} \)", read(Cpu, Disputed)),
    row("Failed to access perfctr msr", r"\(MSR {msr}", Says::FailedProbe),
    row("unsupported Netburst CPU model", "", Says::NoDriver(NoDriver::NoNetburst)),
    row("unsupported (?:(?:p6 CPU|CPU family 6) model {number}?|CPU family)", "", Says::NoDriver(NoDriver::NoLeaf)),
    row("no PMU driver, software", "", Says::NoDriver(NoDriver::Unrecognized)),
    row("PMU not available due to virt|Broken PMU hardware", "", Says::NoDriver(NoDriver::DeadCounters)),
    row(r"CPU0: (?<name>.*)\(fam(?:ily)?: {family}, model: {model}", "", Says::Signature),
    row(r"PMU driver\.", "", Says::Driver),
    row(r"\.\.\. version: {number}", "", Says::Figure(Figure::Version)),
    row(r"\.\.\. generic (?:registers|counters): {number}", "", Says::Figure(Figure::General)),
    row(r"\.\.\. fixed-purpose (?:events|counters): {number}", "", Says::Figure(Figure::Fixed)),
    row(r"perf_event_print_debug\+", "", Says::DumpRoutine),
    row("irq loop stuck", "", Remark(
        "Linux's handler found overflow flags set on 100 passes in a row: clearing them had no \
         effect, or a counter overflowed again at once")),
    row("CPU#{cpu}: ctrl:", "{value}", dumped(|_| Msr::Address(0x38f))),
    row("CPU#{cpu}: status:", "{value}", dumped(|_| Msr::Address(0x38e))),
    row("CPU#{cpu}: fixed:", "{value}", dumped(|_| Msr::Address(0x38d))),
    row("CPU#{cpu}: pebs:", "{value}", dumped(|_| Msr::Address(0x3f1))),
    row("CPU#{cpu}: debugctl:", "{value}", dumped(|_| Msr::Address(0x1d9))),
    row("CPU#{cpu}: gen-PMC{number} ctrl:", "{value}", dumped(Msr::Select)),
    row("CPU#{cpu}: gen-PMC{number} count:", "{value}", dumped(Msr::GeneralCount)),
    row("CPU#{cpu}: fixed-PMC{number} count:", "{value}", dumped(Msr::FixedCount)),

    // KVM, on Linux and illumos.
    row("(?:perfctr|ignored|unimplemented) wrmsr:?", "{msr} data {value}", write(Kvm, Dropped)),
    row("ignored rdmsr:?", "{msr}", read(Kvm, Dropped)),
    row("Unhandled WRMSR", r"\( {msr} \) =? {value}", write(Kvm, Dropped)),
    row("Unhandled RDMSR", r"\( {msr} \)", read(Kvm, Dropped)),
    row("unhandled wrmsr:?", "{msr} data {value}", write(Kvm, Faulted)),
    row("unhandled rdmsr:?", "{msr}", read(Kvm, Faulted)),
    row(r"IA32_DEBUGCTL(?:MSR)?\s(?<value>0x\w+),", "nop",
        Fixed { who: Kvm, is_write: true, outcome: Dropped, register: |_| Msr::Address(0x1d9) }),

    // Xen's console.
    row(r"CPU Vendor: (?<name>.*), Family \d+ \({family}\), Model \d+ \({model}\)", "", Says::Signature),
    row(r"(?:\bd{domain}(?:v{cpu})?:? )?Domain attempted WRMSR", "{msr} from .*?to (?:{high}:)?{value}", write(Xen, Dropped)),
    row(r"(?:\bd{domain}(?:v{cpu})?:? )?faking RDMSR", "{msr}", read(Xen, Dropped)),
    row(r"\bd{domain}(?:v{cpu})?:? WRMSR", "{msr} val {value} unimplemented", write(Xen, Faulted)),
    row(r"\bd{domain}(?:v{cpu})?:? RDMSR", "{msr} unimplemented", read(Xen, Faulted)),
    row("WRMSR {msr} val {value} unimplemented", "", write(Xen, Faulted)),
    row("RDMSR {msr} unimplemented", "", read(Xen, Faulted)),

    // Other hypervisors: QEMU, VMware, FreeBSD with bhyve, and VirtualBox.
    row("failed to set MSR", "{msr} to {value}", write(Vcpu, Outcome::NotRestored)),
    row("failed to get MSR", "{msr}", read(Vcpu, Outcome::NotRestored)),
    row(VMWARE, r"{msr} \] := {value} \(sinking", write(Vcpu, Dropped)),
    row(VMWARE, r"{msr} \] \(read as", read(Vcpu, Dropped)),
    row("Origin = (?<name>.*)Family = {family} Model = {model}", "", Says::Signature),
    row("wrmsr to register", r"{msr} \( {value} \) (?:on~vcpu~{cpu})?", write(Vcpu, Unhandled)),
    row("rdmsr to register", "{msr} (?:on~vcpu~{cpu})?", read(Vcpu, Unhandled)),
    row(r"IEM: wrmsr\(", r"{msr} , (?:{high}`)?{value} \) -> #GP", write(Vcpu, Faulted)),
    row(r"IEM: rdmsr\(", r"{msr} \) -> #GP", read(Vcpu, Faulted)),

    // Programs that use Linux's msr device: msr-tools, pqos and LIKWID.
    row("(?:CPU {cpu} )?cannot set MSR", "{msr} to {value}", write(Cpu, Faulted)),
    row("(?:CPU {cpu} )?cannot read MSR", "{msr}", read(Cpu, Faulted)),
    row("(?:wr|rd)msr: (?:open|pwrite|pread): (?:Operation not permitted|Permission denied|No such file)", "", Says::Unreached),
    row("WRMSR failed for reg", r"\[ {msr} \] <- value\[ {value} \] on lcore {cpu}", write(Cpu, Faulted)),
    row("RDMSR failed for reg", r"\[ {msr} \] on lcore {cpu}", read(Cpu, Faulted)),
    row("Write MSR counter", "{msr} .*?CPU {cpu} data {value}", write(Cpu, Done)),
    row("Read MSR counter", "{msr} .*?CPU {cpu}", read(Cpu, Done)),
    // Device 0 is the MSRs.
    row(LIKWID_READ, r"R {msr} =? {value} ERR\[0\]", read(Cpu, Done)),
    row(LIKWID_READ, r"R {msr} .*?ERR\[", read(Cpu, Done)),
    // The label tells a read from a write. These two give a count beside its select's address.
    row(r"(?:DEBUG.*)?\] (?:READ_CTR|OVERFLOW[A-Z_]*) \[{cpu}\] Register", "{msr}", read(Cpu, Done)),
    row(r"(?:DEBUG.*)?\] (?:READ|SAFE)_\w* \[{cpu}\] Register", "{msr} , Flags: {value}", read(Cpu, Sampled)),
    row(r"DEBUG\s.*\s\[{cpu}\] Register", "{msr} , Flags: {value}", write(Cpu, Done)),
    row(r"(?i)DEBUG\s.*\s\[\d+\] Register\s{msr}", "", Says::Refused("this is LIKWID's line, but not in its own capitals")),

    // How ftrace, trace-cmd, perf and Xen's tools say that their buffer overflowed.
    row(r"^LOST\s|\[LOST\s|EVENTS DROPPED\]|PERF_RECORD_LOST|lost_records", "", Says::Gap),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_compiles_and_has_the_fields_that_it_needs() {
        for (row, (says, fields)) in MESSAGES.compile_all().into_iter().enumerate() {
            let needs: &[_] = match says {
                Access { is_write: true, .. } => &["msr", "value"],
                Access { .. } | Says::FailedProbe => &["msr"],
                Fixed { .. } => &["value"],
                _ => &[],
            };
            assert!(needs.iter().all(|field| fields.contains(field)), "row {row}: {fields:?}");
        }
    }
}
