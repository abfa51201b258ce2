//! The traces of branch records, PEBS and IBS again, on more awkward hosts; and the guests' memory.

use std::fs;

use vpmu_harness::{limits, replay_text};

/// Each trace with its name.
fn traces() -> impl Iterator<Item = (String, String)> {
    ["branches", "pebs", "ibs"].into_iter().flat_map(|folder| {
        let folder = format!("{}/tests/traces/{folder}", env!("CARGO_MANIFEST_DIR"));
        fs::read_dir(folder).unwrap().map(|entry| {
            let path = entry.unwrap().path();
            (path.display().to_string(), fs::read_to_string(path).unwrap())
        })
    })
}

/// Replays each trace with every line put through `edit`, which also gets the whole text.
fn assert_all_hold(what: &str, edit: impl Fn(&str, &str) -> String) {
    let failures = traces().filter_map(|(name, text)| {
        let edited = String::from_iter(text.lines().map(|line| edit(&text, line) + "\n"));
        let report = replay_text(&edited).unwrap_or_else(|error| panic!("{name}, {what}: {error}"));
        report.failures.first().map(|failure| format!("{name}, {what}: {failure:?}\n"))
    });
    let failures = String::from_iter(failures);
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn the_traces_hold_with_errata_a_vector_or_a_reserved_counter() {
    for option in ["errata", "interrupt=vector", "reserve=1"] {
        // Another machine's PMU needs every counter.
        let suits = |text: &str| option != "reserve=1" || !text.contains("pmu=");
        assert_all_hold(option, |text, line| match line.starts_with("machine") && suits(text) {
            true => format!("{line} {option}"),
            false => line.to_owned(),
        });
    }
}

#[test]
fn the_traces_hold_with_an_nmi_in_each_switch() {
    // `nmi` lands an interrupt that is on its way, which would undo a trace that is about a later landing.
    let suits = |line: &str| line.starts_with("switch") && !line.contains("outlasts this switch");
    for nmi in ["0", "1", "2", "3", "5", "40", "1 after", "4 after"] {
        assert_all_hold(nmi, |_, line| match suits(line) {
            // One that came later could repeat an interrupt under PerfMonV2, so it is put off.
            true => format!("nmi {nmi}\n{line}\nnmi 1000000"),
            false => line.to_owned(),
        });
    }
}

#[test]
fn the_traces_hold_with_a_snapshot_and_restore_before_each_read() {
    assert_all_hold("snapshots", |_, line| {
        match line.starts_with("rdmsr") || line.starts_with("peek") {
            true => format!("snapshot now\nrestore now\n{line}"),
            false => line.to_owned(),
        }
    });
}

#[test]
fn a_domains_vcpus_share_memory_at_any_alignment() {
    let trace = "machine k10\ndomain a vcpus=2\ndomain b
                 switch a.0\npoke 0xffffffffffffffff 0x0807060504030201
                 switch b.0\npeek 0 -> 0
                 switch a.1\nreset\npeek 0 -> 0x08070605040302\npeek 0xfffffffffffffffe -> 0x0706050403020100";
    assert!(replay_text(trace).unwrap().passed());
}

#[test]
fn a_buffer_without_end_stops_at_the_limit() {
    let trace = "machine icelake\ndomain a offer=pebs\nswitch a.0
                 poke 0x28 0x1000\npoke 0x30 0xffffffffffffffff\npoke 0x38 0xffffffffffffffff
                 poke 0x40 0xffffffffffff\nwrmsr 0xc1 0xffffffff\nwrmsr 0x186 0x4300c0\nwrmsr 0x3f1 1
                 event instructions 1_000_000_000_000 ip=1";
    let error = replay_text(trace).unwrap_err().to_string();
    assert!(error.contains(&format!("limit of {} words", limits::MEMORY_WORDS)), "{error}");
}
