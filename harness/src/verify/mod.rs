//! Tests a real PMU against the simulator.
//!
//! Each access goes to a [`Device`] and to a simulated processor with the same CPUID. The checks
//! say only what to do, and the simulator says what should come of it.

mod bench;
mod counting;
mod device;
mod layout;
#[cfg(all(target_os = "linux", any(target_arch = "x86", target_arch = "x86_64")))]
pub mod linux;
mod loan;
mod measure;
mod neighbours;
mod rdpmc;
mod registers;
mod report;
#[cfg(test)]
mod tests;

use self::bench::Bench;
pub use self::device::{Answer, Device, Neighbour, Work};
use self::layout::Layout;
pub use self::report::{Report, TRACE_HEADING};
use crate::Problem;

/// Runs every check, and leaves the PMU as it was found. An error means that it cannot be tested.
pub fn verify(device: &mut dyn Device) -> Result<Report, Problem> {
    let layout = Layout::of(device)?;
    let mut bench = Bench::new(device, &layout)?;
    let checks = [registers::check, counting::check, rdpmc::check, neighbours::check];
    let checked = checks.iter().try_for_each(|check| check(&mut bench));
    let report = bench.finish();
    checked.and(report)
}
