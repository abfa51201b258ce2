//! `cargo xtask kvm`: the example monitor, on this host's KVM or on Debian's inside an emulator.

mod linux;

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::bochs::Bochs;
use crate::debian::Architecture::Amd64;
use crate::emulator::{Emulator, LINUX_PARAMETERS, Output, STDOUT};
use crate::initramfs::Initramfs;
use crate::kernel::{self, DebianKernel};
use crate::machine::Machine;
use crate::modules::{KVM_AMD, KVM_INTEL, Module};
use crate::qemu::Qemu;
use crate::shell::build_release;

const KERNEL_SERIES: &str = "6.12";
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// Enough for the inner guest's memory and two copies of its files.
const QEMU_MEMORY_MIB: u32 = 1024;
const BOCHS_MEMORY_MIB: u32 = 512;

/// Run the example KVM monitor's checks
#[derive(clap::Args)]
pub struct Kvm {
    /// The processor whose PMU guests see: a name, or cpuid=FILE for a CPUID dump
    #[arg(long, default_value = "skylake", value_name = "NAME", value_parser = Machine::parse)]
    machine: Machine,
    /// Use kvm_amd inside QEMU even if /dev/kvm can be opened
    #[arg(long)]
    qemu: bool,
    /// Use kvm_intel inside Bochs
    #[arg(long, conflicts_with_all = ["qemu", "instead"])]
    bochs: bool,
    /// Instead, check `perf stat` and `perf record` in Debian's kernel on the monitor, on KVM inside QEMU
    #[arg(long, group = "instead")]
    linux: bool,
    /// Instead, time the exits
    #[arg(long, group = "instead")]
    cost: bool,
    /// Instead, self-test the perf_event source on the PMU of `cargo xtask linux`
    #[arg(long, group = "instead", conflicts_with = "qemu")]
    perf_event: bool,
    /// Instead, check KVM's own PMU, on kvm_amd in the guest of `cargo xtask linux`
    #[arg(long, group = "instead", conflicts_with = "qemu")]
    kernel_pmu: bool,
}

impl Kvm {
    /// Fails if a check does.
    pub fn run(&self) -> Result<()> {
        let sh = Shell::new()?;
        let monitor = build_monitor()?;
        let machine = self.machine.to_string();
        if self.linux {
            return linux::check(self, &sh, &monitor);
        }
        if self.perf_event {
            return self.run_on_emulated_pmu(&sh, &monitor, None, "survey");
        }
        if self.kernel_pmu {
            return self.run_on_emulated_pmu(&sh, &monitor, Some("--nested"), "check-kernel-pmu");
        }
        let task = if self.cost { "cost" } else { "check" };
        if self.bochs {
            let host = self.kvm_host(&KVM_INTEL, &monitor, task)?;
            return run_in_bochs(&host);
        }
        if !self.qemu {
            match File::options().read(true).write(true).open("/dev/kvm") {
                Ok(_) => {
                    return Ok(cmd!(sh, "{monitor} --machine={machine} {task}").quiet().run()?);
                }
                Err(error) => eprintln!("/dev/kvm: {error}; using KVM inside QEMU"),
            }
        }
        run_in_qemu(self.kvm_host(&KVM_AMD, &monitor, task)?, Output::Show).map(drop)
    }

    /// A system that loads KVM and runs the monitor with `arguments`.
    fn kvm_host(&self, vendor: &Module, monitor: &Path, arguments: &str) -> Result<Initramfs> {
        let limit = TIME_LIMIT.as_secs();
        let mut host = Initramfs::new(
            Amd64,
            &format!("kvm-monitor --machine=\"$(cat /machine)\" --time-limit={limit} {arguments}"),
        )?;
        host.add("/machine", self.machine.to_string().into());
        if let Some(dump) = self.machine.dump() {
            host.add_file(dump, dump)?;
        }
        host.add_program(monitor)?;
        host.add_kvm(&DebianKernel::fetch(Amd64, KERNEL_SERIES)?, vendor)?;
        Ok(host)
    }

    /// Runs the monitor's `task` in the guest of `cargo xtask linux`, which has hardware events.
    fn run_on_emulated_pmu(
        &self,
        sh: &Shell,
        monitor: &Path,
        option: Option<&str>,
        task: &str,
    ) -> Result<()> {
        let (xtask, machine) = (env::current_exe()?, self.machine.to_string());
        let linux =
            cmd!(sh, "{xtask} linux --machine={machine} --architecture=amd64 --with={monitor}");
        let (linux, inside) = match self.machine.dump() {
            Some(dump) => {
                let name = dump.file_name().context("a dump is a file")?.to_string_lossy();
                (linux.arg("--with").arg(dump), format!("cpuid=/usr/bin/{name}"))
            }
            None => (linux, machine),
        };
        let command = ["--", "kvm-monitor", "--machine", &shlex::try_quote(&inside)?, task];
        Ok(linux.args(option).args(command).quiet().run()?)
    }
}

pub fn build_monitor() -> Result<PathBuf> {
    build_release("kvm-monitor", "kvm-monitor")
}

/// Returns what was captured of the command's output, which is shown even if it does not finish.
///
/// Do not add `-icount`: with it, QEMU 7.2 sometimes delivers an interrupt that KVM injects a second
/// time, inside the handler, and the guest deadlocks.
fn run_in_qemu(host: Initramfs, output: Output) -> Result<String> {
    let kernel = kernel::elf(&DebianKernel::fetch(Amd64, KERNEL_SERIES)?.image)?;
    let mut qemu = Qemu::new(QEMU_MEMORY_MIB, TIME_LIMIT)?;
    host.write(&qemu.file("initramfs"))?;
    qemu.args(["-initrd", "initramfs", "-append", LINUX_PARAMETERS])
        .args([Path::new("-kernel"), &kernel]);
    run_host(&mut qemu, output)
}

fn run_in_bochs(host: &Initramfs) -> Result<()> {
    let entry = format!("/vmlinuz initrd=/initramfs quiet cryptomgr.notests {LINUX_PARAMETERS}");
    let mut bochs = Bochs::new(BOCHS_MEMORY_MIB, TIME_LIMIT, entry)?;
    std::fs::copy(DebianKernel::fetch(Amd64, KERNEL_SERIES)?.image, bochs.file("vmlinuz"))?;
    host.write(&bochs.file("initramfs"))?;
    run_host(&mut bochs, Output::Capture).map(drop)
}

/// Shows and returns the output of the host's command, and fails if that does.
fn run_host(emulator: &mut impl Emulator, output: Output) -> Result<String> {
    let finished = emulator.run_linux(output);
    print!("{}", emulator.read(STDOUT));
    let finished = finished?;
    eprint!("{}", finished.stderr);
    ensure!(finished.status == 0, "the monitor failed");
    Ok(finished.stdout)
}
