//! What tracers and logs print in front of a message, to say whom it is about.
//!
//! Columns come and go with options and versions, and a task's name may hold any character, so a
//! tracer's prefix is read from its end.

use crate::import::record::{Actor, Thread, XenVcpu};
use crate::lines::table::{Field, Row, Table, row};

/// No layout has steps, so no error names these.
const FIELDS: &[Field] = &[
    ("cpu", r"\d+", ""),
    ("vcpu", r"\d+", ""),
    ("id", r"\d+", ""),
    ("process", r"\d+", ""),
    ("time", r"(?:^|\s)\d+\.\d+:|\][\d.]+:|\dus.:", ""),
];

const fn layout(pattern: &'static str) -> Row<()> {
    row(pattern, "", ())
}

/// From the CPU to the event's name. `trace-cmd report --ts-diff` adds `(+3000)` to the time.
#[rustfmt::skip]
static COLUMNS: Table<()> = Table::new(FIELDS, &[
    layout(r"\[{cpu}\][^\[]*$"),
    // The function-graph tracer puts the task after the CPU, and the event in a comment.
    layout(r"{cpu}\)(?<task>[^|]*).*/\* $"),
    // The latency layout joins the CPU to four or five flags.
    layout(r"(?:^|\s){cpu}[^\s\d/-][^\s/-]{3,4}\s+\d\S* : (?:\(\+\d+\) )?$"),
    layout(r"(?:^|\s)\d\S* : (?:\(\+\d+\) )?$"),
]);

/// The numbers after a task's name. ftrace's `(tgid)` holds dashes if the process is unknown.
#[rustfmt::skip]
static IDS: Table<()> = Table::new(FIELDS, &[
    layout(r"(?:^|\s){process}/{id} $"),
    layout(r"(?:^|[-/\s]){id} (?:\( (?:{process}|-+)\) )?$"),
]);

/// What QEMU, and what Firecracker, Cloud Hypervisor and crosvm, call a vCPU's thread.
static VCPU_NAMES: Table<()> =
    Table::new(FIELDS, &[layout(r"CPU {vcpu}/\S* $"), layout("vcpu {vcpu} $")]);

#[rustfmt::skip]
static KVM_LOG: Table<()> = Table::new(FIELDS, &[
    layout(r"kvm[\s:\[]+{process}[\]:\s]*(?:v?cpu{vcpu})?"),
    // What syslog puts in front may hold anything, such as a host called `cpu12`.
    layout(r"(?:kvm: |\bv)cpu{vcpu}"),
]);

#[rustfmt::skip]
static XEN_CPUS: Table<()> = Table::new(FIELDS, &[
    layout("CPU{cpu}"),
    // xenalyze follows the time with one character per CPU, a blank among them, and `x` for this
    // one. The trace's very first record has blanks for a time, and so no CPU can be told from it.
    layout(r"\.\d+\s(?<others>[^x]*)x"),
]);

/// A time, and the name of any tracepoint.
static EVENTS: Table<()> = Table::new(FIELDS, &[layout(r"{time} (?:\(\+\d+\) )?[a-z][^\s:]*:")]);
/// A time with no name after it.
static LAST_TIME: Table<()> = Table::new(FIELDS, &[layout("{time}[^:]*$")]);
/// How a tracer's prefix and KVM's end.
static ENDS: Table<()> =
    Table::new(FIELDS, &[layout("{time}$"), layout(r"guest rIP: 0x\w+(?: disabled)?$")]);

/// The CPU in a tracer's prefix.
pub(super) fn cpu(prefix: &str) -> Option<u32> {
    COLUMNS.find(prefix)?.number("cpu")
}

/// All that a tracer's prefix tells about the thread.
pub(super) fn thread(prefix: &str) -> Thread {
    let columns = COLUMNS.find(prefix);
    let task = columns.as_ref().map_or(prefix, |it| it.field("task").unwrap_or(it.before_mark()));
    let ids = IDS.find(task);
    let [id, process] = ["id", "process"].map(|name| ids.as_ref()?.number(name));
    let vcpu = vcpu_index(ids.map_or(task, |ids| ids.before_mark()));
    Thread { cpu: columns.and_then(|it| it.number("cpu")), id, process, vcpu }
}

/// The index in the name of a vCPU's thread.
pub(super) fn vcpu_index(name: &str) -> Option<u32> {
    VCPU_NAMES.find(name)?.number("vcpu")
}

/// The monitor and the vCPU in `kvm: 1009: cpu0` or `kvm [1021]: vcpu0`.
pub(super) fn kvm_thread(prefix: &str) -> Thread {
    let found = KVM_LOG.find(prefix);
    let [process, vcpu] = ["process", "vcpu"].map(|name| found.as_ref()?.number(name));
    Thread { process, vcpu, ..Thread::default() }
}

/// The CPU in the prefix of xenalyze or `xentrace_format`.
pub(super) fn xen_cpu(prefix: &str) -> Option<u32> {
    let found = XEN_CPUS.find(prefix)?;
    found.number("cpu").or_else(|| found.field("others")?.len().try_into().ok())
}

/// Whom a line of Xen's trace with this prefix is about, if it names `vcpu`.
pub(super) fn xen_actor(prefix: &str, vcpu: Option<XenVcpu>) -> Actor {
    /// Until the scheduler says who runs on a CPU, xenalyze gives it a vCPU of this domain.
    const UNKNOWN_DOMAIN: u32 = 32768;
    match vcpu {
        Some(XenVcpu { domain: UNKNOWN_DOMAIN, index }) => {
            Actor::Xen { vcpu: None, cpu: Some(index) }
        }
        vcpu => Actor::Xen { vcpu, cpu: xen_cpu(prefix) },
    }
}

/// Whether `text` has a time and the name of any tracepoint.
pub(super) fn has_event(text: &str) -> bool {
    EVENTS.is_in(text)
}

/// Whether what follows `prefix` is among the fields of some tracepoint, and is not one itself.
pub(super) fn is_inside_event(prefix: &str) -> bool {
    !LAST_TIME.is_in(prefix) && has_event(prefix)
}

/// Whether `line` is a prefix and no more, because it was wrapped before the message.
pub(in crate::import) fn is_bare_prefix(line: &str) -> bool {
    ENDS.is_in(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gives_cpu_thread_process_and_vcpu() {
        let n = None;
        for (prefix, expected) in [
            ("", [n; 4]),
            ("  vmm-70 [002] ..... 9.5: ", [Some(2), Some(70), n, n]),
            ("<...>-70 [002] 9.5: ", [Some(2), Some(70), n, n]),
            ("CPU 3/KVM-70 [002]95000: ", [Some(2), Some(70), n, Some(3)]),
            ("CPU 3/KVM 70 [002] 9.5: ", [Some(2), Some(70), n, Some(3)]),
            ("CPU 3/KVM 70 9.5: ", [n, Some(70), n, Some(3)]),
            ("CPU 3/KVM [002] ", [Some(2), n, n, Some(3)]),
            ("CPU 3/KVM 61/70 [2] 9.5: ", [2, 70, 61, 3].map(Some)),
            ("CPU 3/KVM-70 (  61) [002] d.. 9.5: ", [2, 70, 61, 3].map(Some)),
            ("a-70 (-------) [002] 9.5: ", [Some(2), Some(70), n, n]),
            ("CPU 3/KV-70  12d..2.  9.5: ", [Some(12), Some(70), n, Some(3)]),
            ("fc_vcpu 1-70 [002] 9.5: ", [Some(2), Some(70), n, Some(1)]),
            ("kworker/5:1H-70 [005] 9.5: ", [Some(5), Some(70), n, n]),
            ("é [9] x-1-70 [005] 9.5: ", [Some(5), Some(70), n, n]),
            ("[001] 9.5: ", [Some(1), n, n, n]),
            (" 9.5: ", [n; 4]),
            ("perf-70   3d..2. 950us : ", [Some(3), Some(70), n, n]),
            ("perf-70   3d..2. 950us!: ", [Some(3), Some(70), n, n]),
            ("CPU 3/KV-70  2d..2.  9.5: (+3000)  ", [Some(2), Some(70), n, Some(3)]),
            ("12)               |  /* ", [Some(12), n, n, n]),
            ("9.5 |  2)  CPU 3/K-70  |    |  /* ", [Some(2), Some(70), n, Some(3)]),
            ("0.013 a timer/70 ", [n, Some(70), n, n]),
        ] {
            let Thread { cpu, id, process, vcpu } = thread(prefix);
            assert_eq!([cpu, id, process, vcpu], expected, "{prefix}");
        }
    }
}
