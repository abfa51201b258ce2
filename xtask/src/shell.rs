//! Running other programs.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::paths;

/// A shell at the root of the checkout.
pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(paths::root());
    Ok(sh)
}

/// Builds `package` for release, and returns the path of its `program`. Naming the package gives it
/// the features that `cargo install` does, so that the two share one build.
pub fn build_release(package: &str, program: &str) -> Result<PathBuf> {
    let (sh, target) = (shell()?, paths::root().join("target"));
    run_quietly(cmd!(sh, "cargo build --release --package {package} --target-dir {target}"))?;
    Ok(target.join("release").join(program))
}

/// Runs `command`, showing its output only if it fails: standard output belongs to the guest.
pub fn run_quietly(command: Cmd<'_>) -> Result<()> {
    let command = command.ignore_status();
    let output = command.output()?;
    let printed = [output.stdout, output.stderr].concat();
    let printed = String::from_utf8_lossy(&printed);
    ensure!(output.status.success(), "`{command}` failed:\n{}", printed.trim_end());
    Ok(())
}
