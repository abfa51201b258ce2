//! What the checks need of a machine.

use vpmu_core::{AccessFault, Register};

use crate::Problem;

/// What a register answered, unless the device itself failed.
pub type Answer<T> = Result<Result<T, AccessFault>, Problem>;

/// Something for counters to count. Apart from the loop, each kind takes the same path through this
/// CPU's user mode whatever its size.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// A loop in user mode. Each round has six instructions, of which three are branches and two
    /// of those are conditional.
    Loop { rounds: u32 },
    /// A system call in which the kernel runs at least one instruction for each of `steps`.
    SystemCall { steps: u32 },
    /// The loop on another CPU, while this one rests.
    LoopOn { cpu: usize, rounds: u32 },
    /// A sleep on another CPU that outlasts any such loop, so that both rest.
    SleepOn { cpu: usize },
}

/// Another CPU, which might share a part of the PMU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neighbour {
    pub cpu: usize,
    /// It is a thread of the same core. If not, its core has the same L2 cache.
    pub is_sibling: bool,
}

/// One CPU, which the caller runs on.
///
/// Where a method fails with a `String`, that says why something cannot be tested, and the remedy.
pub trait Device {
    /// EAX, EBX, ECX and EDX.
    fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4];

    fn read(&mut self, register: Register) -> Answer<u64>;

    fn write(&mut self, register: Register, value: u64) -> Answer<()>;

    fn perform(&mut self, work: Work) -> Result<(), Problem>;

    fn allows_rdpmc(&self) -> Result<(), String>;

    fn rdpmc(&mut self, index: u32) -> Answer<u64>;

    fn neighbours(&self) -> Result<Vec<Neighbour>, String>;

    /// Reads a neighbour's register. There is no way to write one.
    fn read_on(&mut self, cpu: usize, register: Register) -> Answer<u64>;
}
