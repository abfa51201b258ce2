//! A CPU of this machine, through Linux's `msr` device.

mod rdpmc;
mod topology;

use std::arch::asm;
#[cfg(target_arch = "x86")]
use std::arch::x86::__cpuid_count;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::__cpuid_count;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use core_affinity::CoreId;
use nix::errno::Errno;
use vpmu_core::{AccessFault, Register};

use super::{Answer, Device, Neighbour, Work};
use crate::Problem;

const RANDOM: &str = "/dev/urandom";
/// Longer than any processor takes for the loop on a neighbour.
const SLEEP: Duration = Duration::from_millis(5);

pub struct Msr {
    pub cpu: usize,
    /// A failure to open it waits for the first access, since CPUID may tell of a worse one.
    file: Result<File, Problem>,
    neighbours: Result<Vec<(Neighbour, File)>, String>,
    /// The kernel computes each byte that is read from it.
    random: File,
    random_bytes: Vec<u8>,
}

impl Msr {
    /// Pins this thread to `cpu`, or else to the first that it may run on.
    pub fn pin(cpu: Option<usize>) -> Result<Self, Problem> {
        let allowed = core_affinity::get_core_ids().unwrap_or_default();
        let chosen = allowed.iter().find(|it| cpu.is_none_or(|cpu| cpu == it.id));
        let Some(&CoreId { id: cpu }) = chosen.filter(|core| move_to(core.id).is_ok()) else {
            return Err(Problem::new("this process cannot be pinned to that CPU")
                .suggest("give --cpu one of those that `taskset -cp $$` lists"));
        };
        Ok(Self {
            cpu,
            file: open(cpu),
            neighbours: open_neighbours(cpu, &allowed),
            random: File::open(RANDOM).map_err(random_failed)?,
            random_bytes: vec![0; usize::from(u16::MAX)],
        })
    }

    fn file(&self) -> Result<&File, Problem> {
        self.file.as_ref().map_err(Problem::clone)
    }
}

/// Moving the one thread leaves its `own` CPU at rest, and no second one has to hold signals back.
fn visit(own: usize, other: usize, action: impl FnOnce()) -> Result<(), Problem> {
    move_to(other)?;
    action();
    move_to(own)
}

fn move_to(cpu: usize) -> Result<(), Problem> {
    match core_affinity::set_for_current(CoreId { id: cpu }) {
        true => Ok(()),
        false => Err(Problem::new(format_args!("this process can no longer run on CPU {cpu}"))),
    }
}

fn random_failed(error: io::Error) -> Problem {
    Problem::new(format_args!("cannot read {RANDOM}: {error}"))
}

fn open_neighbours(own: usize, allowed: &[CoreId]) -> Result<Vec<(Neighbour, File)>, String> {
    let with_file = |neighbour @ Neighbour { cpu, is_sibling }| {
        if is_sibling && !allowed.contains(&CoreId { id: cpu }) {
            return Err(format!("this process may not run on CPU {cpu}; allow it with `taskset`"));
        }
        Ok((neighbour, open(cpu).map_err(|problem| format!("it {}", problem.cause()))?))
    };
    let neighbours = topology::neighbours(Path::new("/sys/devices/system/cpu"), own)?;
    neighbours.into_iter().map(with_file).collect()
}

fn open(cpu: usize) -> Result<File, Problem> {
    let path = format!("/dev/cpu/{cpu}/msr");
    let file = File::options().read(true).write(true).open(&path).map_err(|error| {
        Problem::new(format_args!("cannot open {path}: {error}")).suggest(match error.kind() {
            ErrorKind::PermissionDenied => "run it as root; a container also needs CAP_SYS_RAWIO",
            _ => "load the driver with `modprobe msr`; a container must be given the device too",
        })
    })?;
    file.try_lock().map_err(|error| {
        Problem::new(format_args!("cannot lock {path}: {error}"))
            .suggest("wait for the other `vpmu verify` to end")
    })?;
    Ok(file)
}

fn read(file: &File, register: Register) -> Answer<u64> {
    let mut bytes = [0; 8];
    let read = file.read_exact_at(&mut bytes, register.0.into());
    answer(read.map(|()| u64::from_le_bytes(bytes)))
}

/// The driver reports a fault as an I/O error.
fn answer<T>(result: io::Result<T>) -> Answer<T> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(error) if error.raw_os_error() == Some(Errno::EIO as i32) => Ok(Err(AccessFault)),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            Err(Problem::new("the kernel does not allow writes to MSRs").suggest(
                "run `echo on > /sys/module/msr/parameters/allow_writes`; a kernel in lockdown, as \
                 under Secure Boot, must be booted without it",
            ))
        }
        Err(error) => Err(Problem::new(format_args!("the msr device failed: {error}"))),
    }
}

impl Device for Msr {
    fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let answer = __cpuid_count(leaf, subleaf);
        [answer.eax, answer.ebx, answer.ecx, answer.edx]
    }

    fn read(&mut self, register: Register) -> Answer<u64> {
        read(self.file()?, register)
    }

    fn write(&mut self, register: Register, value: u64) -> Answer<()> {
        answer(self.file()?.write_all_at(&value.to_le_bytes(), register.0.into()))
    }

    fn perform(&mut self, work: Work) -> Result<(), Problem> {
        match work {
            Work::Loop { rounds } => spin(rounds),
            Work::SystemCall { steps } => {
                let bytes = &mut self.random_bytes[..steps as usize];
                self.random.read_exact(bytes).map_err(random_failed)?;
            }
            Work::LoopOn { cpu, rounds } => visit(self.cpu, cpu, || spin(rounds))?,
            Work::SleepOn { cpu } => visit(self.cpu, cpu, || thread::sleep(SLEEP))?,
        }
        Ok(())
    }

    fn allows_rdpmc(&self) -> Result<(), String> {
        rdpmc::is_allowed(Path::new("/sys/bus/event_source/devices"))
    }

    fn rdpmc(&mut self, index: u32) -> Answer<u64> {
        let failed = |error| Problem::new(format_args!("cannot start a process: {error}"));
        rdpmc::read(index).map_err(failed)
    }

    fn neighbours(&self) -> Result<Vec<Neighbour>, String> {
        Ok(self.neighbours.as_ref()?.iter().map(|&(neighbour, _)| neighbour).collect())
    }

    fn read_on(&mut self, cpu: usize, register: Register) -> Answer<u64> {
        let neighbour = self.neighbours.iter().flatten().find(|it| it.0.cpu == cpu);
        read(&neighbour.expect("only neighbours are read").1, register)
    }
}

#[allow(unsafe_code)]
fn spin(rounds: u32) {
    // SAFETY: it changes only the flags and its own register.
    unsafe {
        asm!(
            "2: test {0:e}, {0:e}",
            "jz 4f",
            "jmp 3f",
            "3: nop",
            "dec {0:e}",
            "jnz 2b",
            "4:",
            inout(reg) rounds => _,
            options(nomem, nostack),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_visit_ends_at_home() {
        let allowed =
            || Vec::from_iter(core_affinity::get_core_ids().unwrap().iter().map(|it| it.id));
        let (own, other) = (allowed()[0], allowed().pop().unwrap());
        let mut during = Vec::new();
        visit(own, other, || during = allowed()).unwrap();
        assert_eq!((during, allowed()), (vec![other], vec![own]));
    }
}
