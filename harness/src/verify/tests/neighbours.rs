//! PMUs that share more, or less, with their neighbours than the model says.

use vpmu_sim as sim;

use super::{Check, Metal, finds, put, run, verify};
use crate::verify::{Neighbour, Work};

const SIBLING: Neighbour = Neighbour { cpu: 1, is_sibling: true };
const OTHER_CORE: Neighbour = Neighbour { cpu: 2, is_sibling: false };

fn beside(neighbours: &[Neighbour], mut metal: Metal) -> Metal {
    metal.neighbours.0 = neighbours.to_vec();
    metal
}

fn threaded(machine: &str) -> Metal {
    beside(&[SIBLING], Metal::named(machine))
}

fn is_offcore(_: Neighbour, msr: u32) -> bool {
    matches!(msr, 0x1a6 | 0x1a7)
}

/// This CPU's counters see `event` once for each round of the sibling's loop.
fn leak(cpu: &mut sim::Cpu, work: Work, event: sim::Event) {
    if let Work::LoopOn { rounds, .. } = work {
        run(cpu, event, rounds.into());
    }
}

#[track_caller]
fn agrees(mut metal: Metal, lines: &[&str]) {
    let before = metal.state();
    let report = verify(&mut metal).unwrap();
    assert!(report.agrees(), "{report}");
    assert!(lines.iter().all(|line| report.to_string().contains(line)), "{report}");
    assert_eq!(metal.state(), before);
}

#[track_caller]
fn differs_only_in(mut metal: Metal, words: &str) {
    let report = verify(&mut metal).unwrap();
    let found = Vec::from_iter(report.differences.iter().map(|it| (it.check, it.to_string())));
    assert_eq!(found, [(Check::SharedRegisters, words.into())]);
    assert!(report.trace().to_string().contains(&format!("# {words}")));
}

#[test]
fn what_the_model_shares_is_no_difference() {
    let lines = ["agrees   shared registers", "agrees   sibling's events"];
    agrees(Metal { is_shared: is_offcore, ..threaded("nehalem") }, &lines);
    agrees(Metal { is_shared: |_, _| true, ..threaded("pentium4-ht") }, &lines);
}

#[test]
fn a_register_that_threads_share_is_found() {
    let virtual_skylake = Metal::altered("skylake", |leaf| leaf[2] |= 1 << 31);
    differs_only_in(
        Metal {
            is_shared: |_, msr| matches!(msr, 0xc2 | 0x1a6),
            ..beside(&[SIBLING], virtual_skylake)
        },
        "IA32_PMC1, MSR_OFFCORE_RSP_0: the sibling thread sees a write to it; in the model each has \
         its own.",
    );
}

#[test]
fn the_assumption_about_knights_landing_is_tested() {
    let knights_landing =
        || beside(&[OTHER_CORE], Metal::altered("nehalem", |leaf| leaf[0] = 0x5_0671));
    let lines =
        ["agrees   shared registers", "not tested: sibling threads, since this CPU has none"];
    agrees(Metal { is_shared: is_offcore, ..knights_landing() }, &lines);
    differs_only_in(
        knights_landing(),
        "MSR_OFFCORE_RSP_0, MSR_OFFCORE_RSP_1: a core at its L2 cache has its own; in the model \
         they share it.",
    );
}

#[test]
fn a_count_of_the_siblings_instructions_is_found() {
    let any_thread = Metal {
        on_rest: |cpu, work| leak(cpu, work, sim::Event::Instructions),
        ..threaded("zen4")
    };
    finds(any_thread, Check::SiblingEvents, "CTR5: it counts the sibling thread's instructions");
}

#[test]
fn an_event_that_sees_the_sibling_is_found_unless_it_is_filtered() {
    let mut leaky = Metal {
        on_rest: |cpu, work| {
            for (code, umask) in [(0xb1, 0x02), (0xa1, 0x40)] {
                leak(cpu, work, sim::Event::Code { code, umask });
            }
            // This one counts whatever the sibling does.
            run(cpu, sim::Event::Code { code: 0x5c, umask: 0x01 }, 1_000_000);
        },
        ..threaded("skylake")
    };
    let report = verify(&mut leaky).unwrap();
    let found = Vec::from_iter(report.differences.iter().map(ToString::to_string));
    let words = "event 0xa1, unit mask 0x40: it sees the sibling thread, and the library lets \
                 guests count it.";
    assert_eq!(found, [words]);
    assert!(report.to_string().contains("not tested: whether 1 of"), "{report}");
    assert_eq!(crate::replay_text(&report.trace().to_string()).unwrap().failures.len(), 1);
}

#[test]
fn the_high_bits_of_amds_codes_are_tried() {
    let on_rest: fn(&mut sim::Cpu, Work) =
        |cpu, work| leak(cpu, work, sim::Event::Code { code: 0x1c1, umask: 0 });
    finds(Metal { on_rest, ..threaded("bulldozer") }, Check::SiblingEvents, "event 0x1c1");
}

#[test]
fn other_tasks_are_not_taken_for_the_sibling() {
    let busy = Metal {
        on_rest: |cpu, _| run(cpu, sim::Event::Instructions, 1_000_000),
        ..threaded("skylake")
    };
    agrees(busy, &["not tested: the sibling thread's events, since other tasks keep"]);
}

#[test]
fn a_counter_that_a_neighbour_uses_is_a_refusal() {
    let mut metal = threaded("nehalem");
    put(&mut metal.neighbours.1.cpu(0), 0x186, 0x53_01b7).unwrap().unwrap();
    assert!(verify(&mut metal).unwrap_err().cause().contains("in use on CPU 1: IA32_PERFEVTSEL0"));
    assert_eq!(metal.writes, []);
}

#[test]
fn only_a_pentium_4_must_be_tested_from_its_first_thread() {
    let on_second = |machine| crate::verify::verify(&mut Metal { apic_id: 1, ..threaded(machine) });
    let refusal = on_second("pentium4-ht").map(drop).unwrap_err();
    assert!(refusal.cause().contains("second thread"), "{refusal}");
    assert!(on_second("skylake").unwrap().agrees());
}
