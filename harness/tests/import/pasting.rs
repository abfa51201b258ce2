//! A capture as people paste or save it gives the same statements as a clean one.

use crate::{error, failed_lines, import, replay};

const CLEAN: &str = "\
CPU 1/KVM-70 [002] ..... 1.100000: kvm_msr: msr_write 186 = 0x4300c0
CPU 1/KVM-70 [002] ..... 1.200000: kvm_msr: msr_write 3f1 = 0x2 (#GP)
CPU 1/KVM-70 [002] ..... 1.300000: sched_switch: prev_pid=70 ==> next_comm=é next_pid=20 next_prio=120
CPU 1/KVM-70 [003] ..... 1.400000: kvm_msr: msr_read c1 = 0x77
";

#[test]
fn mail_terminals_and_editors_change_nothing() {
    let expected = "cpu 2; switch vm.1; wrmsr 0x186 0x4300c0; wrmsr 0x3f1 2 -> gp; switch idle; \
                    cpu 3; switch vm.1; assume 0xc1 0x77; rdmsr 0xc1 -> 0x77";
    let each_line = |change: fn(&str) -> String| CLEAN.lines().map(change).collect::<String>();
    for pasted in [
        CLEAN.to_owned(),
        format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
        format!("wrmsr fails in my guest\n=======\n\n{}", CLEAN.replace('\n', "\n\n")),
        format!("sr_write 6e0 = 0x1\n{CLEAN}"),
        format!("te_msr: 186, value 1\n{CLEAN}"),
        format!("Subject: rdpmc: no count\nTraced with kvm:kvm_msr:\n{CLEAN}"),
        CLEAN.replace('\n', " "),
        each_line(|line| format!("> >  {line}\n")),
        each_line(|line| format!("{line} // remark\n")),
        CLEAN.replace(' ', "\u{a0}"),
        CLEAN.replace(' ', "\t"),
        CLEAN.replace("msr", "\x1b[01;31m\x1b[Kmsr\x1b[m\x1b[K"),
        CLEAN.replace('=', "=3D").replace("0x43", "0x4=\n3"),
        CLEAN.replace("kvm_msr: ", "kvm_msr:\n> "),
        CLEAN.replace(" kvm_msr:", "\nkvm_msr:"),
        CLEAN.replace(" = ", " =\n"),
        CLEAN.replace(" = ", "\n= "),
        CLEAN.replace(" (#GP)", "\n(#GP)"),
    ] {
        assert_eq!(import("haswell", &pasted), expected, "{pasted}");
    }
}

#[test]
fn a_title_that_ends_like_a_wrapped_line_swallows_nothing() {
    for title in ["Linux 6.12:", "# 1 + 1 =", "# C:\\"] {
        for line in ["wrmsr 0x30c 1", "unchecked MSR access error: RDMSR from 0x38f"] {
            let report = replay(Some("haswell"), &format!("{title}\n{line}"));
            assert_eq!(failed_lines(&report), [2], "{title} {line}");
        }
    }
}

#[test]
fn a_message_may_be_wrapped_at_any_blank() {
    for (prefix, message, expected) in [
        ("kvm [7]: vcpu0 ", "Unhandled WRMSR(0xc2) = 0x5", "switch vm7.0; wrmsr 0xc2 5"),
        ("kvm [7]: vcpu0 ", "ignored rdmsr: 0xc2", "switch vm7.0; rdmsr 0xc2"),
        ("qemu: ", "failed to set MSR 0x38d to 0xb0", "switch vm.0; wrmsr 0x38d 0xb0 -> gp"),
        ("00:01.5 ", "IEM: rdmsr(0xc1) -> #GP(0)", "switch vm.0; rdmsr 0xc1 -> gp"),
        ("CPU 3/KVM 70 [002] 1.5: ", "msr_write 186 = 0x1", "cpu 2; switch vm.3; wrmsr 0x186 1"),
        ("(XEN) d2v0 ", "faking RDMSR 0x0000038f", "switch d2.0; rdmsr 0x38f"),
        (
            "",
            "unchecked MSR access error: WRMSR to 0x38f (tried to write 0x1f)",
            "switch guest.0; wrmsr 0x38f 0x1f -> gp",
        ),
    ] {
        for (blank, _) in message.match_indices(' ') {
            let pasted = format!("{prefix}{}\n{}", &message[..blank], &message[blank..]);
            assert_eq!(import("haswell", &pasted), expected, "{pasted}");
        }
    }
    assert_eq!(import("haswell", "This is ignored\nrdmsr 0xc1"), "switch guest.0; rdmsr 0xc1");
}

#[test]
fn an_events_name_among_the_fields_of_another_is_not_an_event() {
    let capture = "a-1 [000] 1.5: bprint: rdpmc: 12345\na-1 [000] 1.6: write_msr: 186, value 1";
    assert_eq!(import("haswell", capture), "switch guest.0; wrmsr 0x186 1");
}

#[test]
fn a_kvm_message_that_is_wrapped_after_its_prefix_keeps_its_vcpu() {
    for rest in ["\nignored wrmsr: 0xc2 data 0x5", " disabled\nperfctr wrmsr: 0xc2 data 0x5"] {
        let pasted = format!("[ 5.5] kvm [7]: vcpu1, guest rIP: 0xffffffff81000000{rest}");
        assert_eq!(import("haswell", &pasted), "cpu 1; switch vm7.1; wrmsr 0xc2 5", "{pasted}");
    }
}

#[test]
fn a_first_line_that_was_turned_into_a_heading_is_not_lost_in_silence() {
    for (heading, cause) in [
        ("A-1 [000] 1.5: WRITE_MSR: 186, VALUE 1", "expected `write_msr:`"),
        ("A 1 [000] 1.5: Msr:Write Msr: C1, value 1", "expected `write_msr:`"),
        ("DEBUG - [F:1] FREEZE [0] REGISTER 0X38F , FLAGS: 0X0", "LIKWID's line"),
    ] {
        let error = error("haswell", &format!("{heading}\n{CLEAN}"));
        assert!(error.line == Some(1) && error.problem.cause().contains(cause), "{error}");
    }
}
