//! `vpmu verify`

use std::io::Write;
use std::path::{Path, PathBuf};

use super::{BAD, GOOD, Status, Stop, despite_closed_pipe};
use crate::Problem;
use crate::output::{Kind, Outputs};
use crate::verify::{Report, TRACE_HEADING};

const NOTES: &str = "\
It needs root and Linux's msr driver, and refuses if a counter is in use. It enables no
interrupt and no write to memory, and puts every register back. As with any write to an MSR,
Linux logs a warning and marks itself as tainted until the next boot. RDPMC is tested only
while /sys/bus/event_source/devices/cpu*/rdpmc holds 2.

Examples:
  sudo vpmu verify
  sudo vpmu verify --cpu 8 -o differences.vpmu

Exit status: 0 if the PMU agrees with the model, 1 if it differs, 2 if it could not be tested.";

const DIFFERENCES: Kind = Kind {
    name: "a trace of differences",
    is_trace: true,
    recognizes: |opening| opening.starts_with(TRACE_HEADING),
};

/// Test this machine's PMU, physical or virtual, against the simulator
#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub struct Args {
    /// The CPU to test [default: the first that this process may run on]
    #[arg(long, value_name = "N")]
    cpu: Option<usize>,
    /// Write the differences' trace here, and not under the report
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Args {
    pub fn run(self, out: &mut dyn Write) -> Result<Status, Stop> {
        let create = |path: &Path| Outputs::default().create(path, DIFFERENCES);
        let output = self.output.as_deref().map(create).transpose()?;
        let (cpu, report) = verify_here(self.cpu)?;

        let mut words = format!("CPU {cpu}: {report}");
        if !report.agrees() && output.is_none() {
            words += &format!("\n{}\n", report.trace());
        }
        words += &match report.differences.len() {
            0 => format!("{GOOD}ok{GOOD:#}: the PMU agrees with the model\n"),
            1 => format!("{BAD}DIFFERS{BAD:#}: 1 difference from the model\n"),
            many => format!("{BAD}DIFFERS{BAD:#}: {many} differences from the model\n"),
        };
        despite_closed_pipe(match &output {
            Some(output) if output.is_stdout() => anstream::stderr().write_all(words.as_bytes()),
            _ => out.write_all(words.as_bytes()),
        })?;
        if let Some(mut output) = output {
            despite_closed_pipe(
                write!(output, "{}", report.trace()).and_then(|()| output.finish()),
            )?;
        }
        Ok(if report.agrees() { Status::Passed } else { Status::Failed })
    }
}

/// The process has one thread, so a signal waits until the registers are back.
#[cfg(all(target_os = "linux", any(target_arch = "x86", target_arch = "x86_64")))]
fn verify_here(cpu: Option<usize>) -> Result<(usize, Report), Problem> {
    use crate::verify::{linux::Msr, verify};
    let mut device = Msr::pin(cpu)?;
    let report = crate::signals::uninterrupted(|| verify(&mut device)).map_err(Problem::new)??;
    Ok((device.cpu, report))
}

#[cfg(not(all(target_os = "linux", any(target_arch = "x86", target_arch = "x86_64"))))]
fn verify_here(_: Option<usize>) -> Result<(usize, Report), Problem> {
    Err(Problem::new("this command needs Linux on an x86 processor"))
}
