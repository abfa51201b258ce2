//! RDPMC in user mode, where a fault is a signal.

use std::arch::asm;
use std::ffi::c_int;
use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use nix::libc::_exit;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};
use vpmu_core::AccessFault;

/// Whether Linux lets every program run it, by the settings under `devices`. The setting is left to
/// the user, since it opens the counters to all users of the machine.
pub fn is_allowed(devices: &Path) -> Result<(), String> {
    // The core types of a hybrid processor have a file each for the one setting.
    let paths = ["cpu", "cpu_core", "cpu_atom"].map(|name| devices.join(name).join("rdpmc"));
    let Some(path) = paths.iter().find(|path| path.exists()) else {
        return Err("Linux has no driver for this PMU, and so never allows it in user mode".into());
    };
    let name = path.display();
    match fs::read_to_string(path).map_err(|error| format!("{name}: {error}"))?.trim() {
        "2" => Ok(()),
        old => Err(format!(
            "Linux does not allow it here; run `echo 2 > {name}`, and write {old} back afterwards"
        )),
    }
}

pub fn read(index: u32) -> io::Result<Result<u64, AccessFault>> {
    in_child(|| {
        let (low, high): (u32, u32);
        // SAFETY: it changes only its two registers, or it faults, and then it does not return.
        #[allow(unsafe_code)]
        unsafe {
            asm!("rdpmc", in("ecx") index, out("eax") low, out("edx") high, options(nomem, nostack));
        }
        u64::from(high) << 32 | u64::from(low)
    })
}

/// Runs `instruction` in a process of its own, so that a fault cannot end this one while it has
/// the PMU. The child inherits this thread's CPU.
#[allow(unsafe_code)]
fn in_child(instruction: impl FnOnce() -> u64) -> io::Result<Result<u64, AccessFault>> {
    /// As a handler, it keeps a fault out of the kernel's log and leaves no core dump.
    extern "C" fn leave(_: c_int) {
        // SAFETY: it is safe in a signal handler, and after a fork.
        unsafe { _exit(0) }
    }
    let (mut reader, mut writer) = io::pipe()?;
    // SAFETY: the child neither allocates nor takes a lock.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        for fault in [Signal::SIGSEGV, Signal::SIGILL] {
            // SAFETY: the handler only ends the process.
            let _ = unsafe { signal(fault, SigHandler::Handler(leave)) };
            let _ = SigSet::from(fault).thread_unblock();
        }
        let _ = writer.write_all(&instruction().to_le_bytes());
        // SAFETY: as above. It runs no destructor, so the child does not give the PMU back.
        unsafe { _exit(0) }
    };
    drop(writer);
    let mut bytes = [0; 8];
    let read = reader.read_exact(&mut bytes);
    // It fails if SIGCHLD is ignored, and then there is nothing to collect.
    let _ = waitpid(child, None);
    match read {
        Ok(()) => Ok(Ok(u64::from_le_bytes(bytes))),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(Err(AccessFault)),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signals::uninterrupted;

    #[test]
    #[allow(unsafe_code)]
    fn a_fault_is_an_answer_even_while_signals_are_held() {
        // SAFETY: in user mode both fault, with #GP and with #UD, and have no other effect.
        let faulting: [fn() -> u64; _] = [
            || unsafe { asm!("hlt", "ud2", options(noreturn)) },
            || unsafe { asm!("ud2", options(noreturn)) },
        ];
        let answer = |instruction| uninterrupted(|| in_child(instruction)).unwrap().unwrap();
        assert_eq!(faulting.map(answer), [Err(AccessFault); 2]);
        assert_eq!(answer(|| 1 << 47 | 5), Ok(1 << 47 | 5));
    }

    #[test]
    fn only_the_setting_for_all_programs_allows_it() {
        let devices = tempfile::tempdir().unwrap();
        assert!(is_allowed(devices.path()).unwrap_err().contains("no driver"));
        fs::create_dir(devices.path().join("cpu_core")).unwrap();
        let setting = devices.path().join("cpu_core/rdpmc");
        fs::write(&setting, "1\n").unwrap();
        assert!(is_allowed(devices.path()).unwrap_err().contains("cpu_core/rdpmc`, and write 1"));
        fs::write(&setting, "2\n").unwrap();
        assert_eq!(is_allowed(devices.path()), Ok(()));
    }
}
