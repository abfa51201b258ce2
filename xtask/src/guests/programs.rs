//! Building what the guests need: the workspace in `examples/hypervisors`, and the `vpmu` command.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Result, bail};
use xshell::{Shell, cmd};

use crate::debian::{self, Architecture};
use crate::paths;
use crate::shell::{build_release, run_quietly, shell};

const I386_TARGET: &str = "i686-unknown-linux-gnu";

/// The path of one of its programs. The first call builds them all.
pub fn built(program: &str) -> Result<PathBuf> {
    static BUILD: OnceLock<Result<()>> = OnceLock::new();
    match BUILD.get_or_init(|| cargo(&["build", "--quiet", "--release"])) {
        Ok(()) => Ok(target().join("release").join(program)),
        Err(error) => bail!("cannot build examples/hypervisors: {error}"),
    }
}

/// The path of the `vpmu` command.
pub fn vpmu() -> Result<PathBuf> {
    build_release("vpmu-harness", "vpmu")
}

/// The path of `workload` for a guest of `architecture`.
pub fn workload(architecture: Architecture) -> Result<PathBuf> {
    static I386: OnceLock<Result<PathBuf>> = OnceLock::new();
    match architecture {
        Architecture::Amd64 => built("workload"),
        Architecture::I386 => match I386.get_or_init(build_i386_workload) {
            Ok(program) => Ok(program.clone()),
            Err(error) => bail!("cannot build the 32-bit workload: {error:#}"),
        },
    }
}

fn build_i386_workload() -> Result<PathBuf> {
    i386_cargo(&workspace()?, &["build", "--release", "--package=workload"])?;
    Ok(target().join("i386").join(I386_TARGET).join("release/workload"))
}

/// The user's toolchain may have no 32-bit target. So this uses Debian's 32-bit standard library,
/// and therefore Debian's compiler, which is the only one that can read it.
fn i386_cargo(sh: &Shell, arguments: &[&str]) -> Result<()> {
    const LIBRARY: &str = "libstd-rust-web-dev";
    let compiler =
        debian::with_dependencies(Architecture::Amd64, "rustc", &["rustc-web", LIBRARY])?;
    let library = debian::unpacked(Architecture::I386, "rust-i386", LIBRARY)?;
    let system = debian::i386_root()?;
    let flags = [
        format!("--sysroot={}/usr", library.display()),
        format!("-Clink-arg=--sysroot={}", system.display()),
        format!("-Clink-arg=-B{}/usr/lib/gcc/i686-linux-gnu/12", system.display()),
        "-Cforce-frame-pointers=yes".into(),
    ];

    let folder = target().join("i386");
    sh.set_var("RUSTC", compiler.join("usr/bin/rustc"));
    sh.set_var("LD_LIBRARY_PATH", compiler.join("usr/lib/x86_64-linux-gnu"));
    sh.set_var("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    run_quietly(cmd!(sh, "cargo {arguments...} --target={I386_TARGET} --target-dir={folder}"))
}

/// Checks its format, lints and unit tests, and that its lock file is up to date. Also checks the
/// native back end for 32-bit x86, which none of its programs is built for.
pub fn lint() -> Result<()> {
    cargo(&["fmt", "--check"])?;
    cargo(&["clippy", "--locked", "--all-targets", "--", "--deny=warnings"])?;
    cargo(&["test", "--package=plugin"])?;
    i386_cargo(&shell()?, &["check", "--locked", "--package=vpmu-core", "--features=native"])
}

fn target() -> PathBuf {
    paths::root().join("target/svm")
}

fn workspace() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(paths::root().join("examples/hypervisors"));
    Ok(sh)
}

fn cargo(arguments: &[&str]) -> Result<()> {
    let sh = workspace()?;
    // Either variable would replace the flags in that workspace's configuration.
    let cargo = cmd!(sh, "cargo {arguments...}")
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS");
    Ok(cargo.env("CARGO_TARGET_DIR", target()).quiet().run()?)
}
