//! The workloads on real Xen and real KVM, which run as the example's guest on the simulated PMU.
//!
//! All that such a guest does to its PMU is in the recording, and is the peer's physical access.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::hypervisor::Hypervisor;
use super::linux::Linux;
use super::workloads::{self, COUNTING, Workload};
use crate::debian::Architecture::Amd64;
use crate::machine::Machine;
use crate::{kvm, paths};

/// Only AMD's KVM can be nested here, and Xen 4.17's dom0 finds no PMU on Ice Lake.
const MACHINES: [&str; 2] = ["zen3", "zen4"];

/// What makes the recording of a peer that runs some workloads.
type Record = fn(Machine, &[Workload]) -> Result<String>;
const PEERS: [(&str, Record); 2] = [("xen", in_dom0), ("kvm", in_kvms_guest)];

/// All but rr, which never reaches its workload in dom0, and dies of an illegal instruction in
/// KVM's guest.
const WORKLOADS: &[Workload] = COUNTING.split_last().unwrap().1;

/// The monitor's guest has one serial port, so this takes the place of the usual init.
const INNER_INIT: &str = "#!/bin/busybox sh
export PATH=/usr/bin:/bin HOME=/tmp
/bin/busybox --install -s /bin
mkdir -p /dev /proc /sys /tmp
mount -t devtmpfs dev /dev; mount -t proc proc /proc; mount -t sysfs sys /sys
mkdir /dev/shm; cd /tmp
sh /workloads </dev/null >log 2>&1 || cat log
stty sane; reboot -f
";

/// Prints what each run whose name starts with `prefix` costs, beside the library's recorded figures.
pub fn measure(prefix: &str) -> Result<()> {
    let runs = PEERS.iter().flat_map(|peer| MACHINES.map(|machine| (peer, machine)));
    let chosen =
        Vec::from_iter(runs.filter(|((peer, _), it)| format!("{peer}/{it}").starts_with(prefix)));
    ensure!(!chosen.is_empty(), "no run starts with {prefix:?}; one is `kvm/zen4`");
    let ours = fs::read_to_string(paths::root().join("bench/workloads.txt"))?;
    print_row("", "", ["exits", "rdpmc", "rdmsr", "wrmsr", "lvtpc"]);
    for (&(peer, record), machine) in chosen {
        let costs = costs(&record(Machine::parse(machine)?, WORKLOADS)?);
        ensure!(costs.len() == WORKLOADS.len(), "{peer} finished {} workloads", costs.len());
        for ((workload, _), Cost { exits, rdpmc, rdmsr, wrmsr, lvtpc }) in
            WORKLOADS.iter().zip(costs)
        {
            let name = format!("{workload}/{machine}");
            // The rig does not see a paravirtual guest's traps.
            let exits = if peer == "xen" { "-".into() } else { exits.to_string() };
            let accesses = [rdpmc, rdmsr, wrmsr, lvtpc].map(|count| count.to_string());
            print_row(&name, peer, [&exits].into_iter().chain(&accesses));
            let mut rows = ours.lines().filter_map(|line| line.strip_prefix(&format!("{name} ")));
            print_row("", "vpmu", rows.next().unwrap_or_default().split_whitespace().take(5));
        }
    }
    Ok(())
}

fn print_row(name: &str, who: &str, cells: impl IntoIterator<Item: std::fmt::Display>) {
    let cells = String::from_iter(cells.into_iter().map(|cell| format!(" {cell:>6}")));
    println!("{name:<18} {who:<4}{cells}");
}

fn in_dom0(machine: Machine, workloads: &[Workload]) -> Result<String> {
    let script = workloads::script(&machine, workloads);
    let linux = Linux::new(Hypervisor { xen: true, ..Hypervisor::new(machine, false) });
    workloads::recording(linux, &script)
}

fn in_kvms_guest(machine: Machine, workloads: &[Workload]) -> Result<String> {
    let scratch = tempfile::tempdir_in(paths::cache()?)?;
    let script = workloads::script(&machine, workloads);
    let mut inner = Linux::new(Hypervisor::new(machine, false));
    inner.rr = true;
    let (host, command) = under_kvm(inner, &script, scratch.path())?;
    workloads::recording(host, command)
}

/// A guest with KVM, and its command that boots `inner` on KVM's PMU to run `script`. Only a script
/// that fails has its output shown.
pub fn under_kvm(inner: Linux, script: &str, scratch: &Path) -> Result<(Linux, &'static str)> {
    let [kernel, initramfs] = ["inner-kernel", "inner-system"].map(|it| scratch.join(it));
    fs::copy(inner.kernel()?.0, &kernel)?;
    let mut system = inner.initramfs(Amd64)?;
    system.add("/init", INNER_INIT.into());
    system.add("/workloads", script.into());
    system.write(&initramfs)?;

    let mut host = Linux::new(Hypervisor { nested: true, ..inner.hypervisor });
    host.with = vec![kvm::build_monitor()?, kernel, initramfs];
    // The monitor has no real-time clock, which Linux would poll for a second.
    let command = "kvm-monitor linux-on-kernel-pmu --kernel=/usr/bin/inner-kernel \
         --initramfs=/usr/bin/inner-system --append='console=ttyS0 quiet reboot=t panic=-1 \
         mitigations=off tsc=reliable init_on_alloc=0 cryptomgr.notests initcall_blacklist=cmos_init'";
    Ok((host, command))
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Cost {
    /// Overflow interrupts, and an inner guest's exits for its PMU and its LVTPC.
    exits: u64,
    rdpmc: u64,
    rdmsr: u64,
    wrmsr: u64,
    lvtpc: u64,
}

/// What lies between each pair of marks.
fn costs(recording: &str) -> Vec<Cost> {
    let is_pmus = |msr: &str| {
        let msr = u32::from_str_radix(msr.trim_start_matches("0x"), 16);
        matches!(
            msr,
            Ok(
                0x834
                | 0xc000_0300..=0xc000_0303
                | 0xc001_0000..=0xc001_0007
                | 0xc001_0200..=0xc001_020b,
            )
        )
    };
    let cost = |stretch: &str| {
        let mut cost = Cost::default();
        for line in stretch.lines() {
            match Vec::from_iter(line.split(' '))[..] {
                ["pmis", ..] | ["#", "exit", "for", "RDPMC"] => cost.exits += 1,
                ["#", "exit", "for", "MSR", msr] if is_pmus(msr) => cost.exits += 1,
                ["rdpmc", ..] => cost.rdpmc += 1,
                ["rdmsr", msr, ..] if is_pmus(msr) => cost.rdmsr += 1,
                ["wrmsr", msr, ..] if is_pmus(msr) => cost.wrmsr += 1,
                ["lvtpc", _] => cost.lvtpc += 1,
                _ => {}
            }
        }
        cost
    };
    let stretches = Vec::from_iter(recording.split("note mark\n").skip(1));
    stretches.chunks_exact(2).map(|pair| cost(pair[0])).collect()
}

#[cfg(test)]
mod tests {
    use super::{Cost, costs};

    #[test]
    fn only_what_the_pmu_causes_between_marks_counts() {
        let recording = "rdpmc 0x0\nnote mark\n# exit for MSR 0x6e0\n# exit for MSR 0xc0010200\n\
                         wrmsr 0xc0010200 0x0\nrdmsr 0xc0000080 -> other\npmis -> 1\nnote mark\n\
                         lvtpc 0x400\nnote mark\nrdpmc 0x0\n";
        assert_eq!(costs(recording), [Cost { exits: 2, wrmsr: 1, ..Cost::default() }]);
    }
}
