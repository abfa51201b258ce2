//! `vpmu verify` in Linux: its verdict on the library, on KVM and on Xen, and its care for the machine.

use anyhow::{Context, Result, ensure};

use super::checks::{self, Check, Expected};
use super::hypervisor::Hypervisor;
use super::linux::Linux;
use super::scenarios::Scenario;
use super::{peers, programs};
use crate::machine::Machine;
use crate::paths;

pub const VERIFY: Scenario =
    Scenario { title: "`vpmu verify`: verdict; a signal; RDPMC; refusals; kernel log", run };

pub const VERIFY_KVM: Scenario =
    Scenario { title: "`vpmu verify` on KVM's PMU, without churn", run: on_kvm };

pub const VERIFY_XEN: Scenario =
    Scenario { title: "`vpmu verify` on Xen's PMU, without churn", run: on_xen };

/// `perf` leaves values in the registers, which must be there again afterwards.
const PREPARE: &str = r#"
    registers() {
        for msr in 0xc1 0x186 0x309 0x38d 0x38e 0x38f 0xc0010000 0xc0010004 0xc0000301; do
            dd if=/dev/cpu/0/msr bs=8 count=1 skip=$((msr)) iflag=skip_bytes 2>/dev/null | od -An -tx8
        done
    }
    perf stat -o /dev/null -e instructions,branches workload loop 1000
    before=$(registers)
    compare() { [ "$(registers)" = "$before" ] && echo "$before" | grep -q '[1-9a-f]' && echo put back; }
"#;

const VERDICT: Check = Check {
    title: "The verdict",
    command: |_| format!("{PREPARE} vpmu verify; echo status $?; compare"),
    judge: |_, output| {
        has(output, &["agrees   exact counts", "agrees   user and kernel"], "")?;
        has(output, &["not tested: RDPMC", "run `echo 2 >", "not tested: sibling threads"], "")?;
        has(output, &["status 0", "put back"], "agrees")
    },
};

/// A hybrid processor has a folder for each type of core.
const ALLOW_RDPMC: &str = "echo 2 | tee /sys/bus/event_source/devices/cpu*/rdpmc";

/// Linux clears the counts when it allows RDPMC, so this comes after the comparisons.
const RDPMC: Check = Check {
    title: "RDPMC",
    command: |_| format!("{ALLOW_RDPMC}; vpmu verify; echo status $?"),
    judge: |_, output| has(output, &["agrees   RDPMC", "status 0"], "agrees"),
};

const SIGNAL: Check = Check {
    title: "A signal",
    command: |_| {
        "vpmu verify & renice 19 $!
         while kill -0 $! && [ \"$(registers)\" = \"$before\" ]; do usleep 1000; done
         kill $!; wait $!; echo status $?; compare"
            .into()
    },
    judge: |_, output| has(output, &["status 143", "put back"], "put back"),
};

const REFUSALS: Check = Check {
    title: "Refusals",
    command: |_| {
        "echo 1 >/proc/sys/kernel/nmi_watchdog; vpmu verify; echo busy $?
         echo 0 >/proc/sys/kernel/nmi_watchdog
         echo nobody:x:9:9::/:/bin/sh >/etc/passwd; su nobody -c /usr/bin/vpmu\\ verify; echo user $?
         echo off >/sys/module/msr/parameters/allow_writes; vpmu verify; echo locked $?
         rmmod msr; vpmu verify; echo absent $?"
            .into()
    },
    judge: |_, output| {
        let remedies = ["nmi_watchdog=0", "as root", "allow_writes", "modprobe msr"];
        has(output, &remedies, "")?;
        has(output, &["busy 2", "user 2", "locked 2", "absent 2"], "4 of 4")
    },
};

fn has(output: &str, texts: &[&str], verdict: &str) -> Result<String> {
    for text in texts {
        ensure!(output.contains(text), "there is no `{text}`");
    }
    Ok(verdict.into())
}

fn run(machine: &Machine, expected: &Expected) -> Result<String> {
    let mut linux = Linux::new(Hypervisor::new(machine.clone(), true));
    linux.with.push(programs::vpmu()?);
    let verdicts =
        checks::run(&mut linux, expected, &[VERDICT, SIGNAL, RDPMC, REFUSALS, checks::LOG])?;
    Ok(verdicts.into_iter().collect::<Result<Vec<_>>>()?.join("; "))
}

fn on_kvm(machine: &Machine, _: &Expected) -> Result<String> {
    let mut inner = Linux::new(Hypervisor::new(machine.clone(), false));
    inner.with.push(programs::vpmu()?);
    let scratch = tempfile::tempdir_in(paths::cache()?)?;
    let (mut host, command) = peers::under_kvm(
        inner,
        &format!("sh /modules; echo 0 >/proc/sys/kernel/nmi_watchdog; {ALLOW_RDPMC}; vpmu verify"),
        scratch.path(),
    )?;
    host.hypervisor.timeout = Some(900);
    // `amd_pmu_refresh` in Linux's `arch/x86/kvm/svm/pmu.c` reserves GuestOnly and HostOnly.
    let report = host.capture(command)?.stdout;
    has(&report, &["agrees   RDPMC"], "").context(report.clone())?;
    differs_in(&report, &["a write of any of bits 41:40 is dropped"])
}

fn on_xen(machine: &Machine, _: &Expected) -> Result<String> {
    let mut dom0 = Linux::new(Hypervisor { xen: true, ..Hypervisor::new(machine.clone(), false) });
    dom0.with.push(programs::vpmu()?);
    let known = [
        // A paravirtual kernel runs in ring 3, where Xen does not allow the instruction.
        "RDPMC of it faults",
        "it counts the kernel when set for user mode alone",
        // Xen faults on the reserved bits of a select, which AMD's processors drop.
        "any of bits 21, 39:36, 63:42 faults",
    ];
    differs_in(&dom0.capture(&format!("{ALLOW_RDPMC}; vpmu verify"))?.stdout, &known)
}

/// The report has the `known` differences, and no others.
fn differs_in(report: &str, known: &[&str]) -> Result<String> {
    let found = Vec::from_iter(report.lines().filter(|line| line.trim().starts_with("- ")));
    let agree = found.len() == known.len() && found.iter().zip(known).all(|(a, b)| a.contains(b));
    ensure!(agree, "the known differences are {known:?}, and the guest printed\n{report}");
    Ok(format!("the {} known", known.len()))
}
