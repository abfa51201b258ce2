//! The checks, on simulated PMUs: sound ones, the library's, and some with a fault on purpose.

mod devices;
mod neighbours;
mod rdpmc;

use std::panic::{AssertUnwindSafe, catch_unwind};

use vpmu_core::AccessFault;
use vpmu_sim::{self as sim, Core, Machine, Ring};

use self::devices::{Guest, Metal, get, put, run};
use super::report::Check;
use super::verify;
use crate::hypervisor::Host;
use crate::{Problem, replay_text};

const ENABLE: u64 = 1 << 22;

fn with_a_pmu() -> impl Iterator<Item = Machine> {
    let has_none = |it: &Machine| Host::of(it.clone()).model().no_pmu().is_some();
    Machine::all().filter(move |it| it.processor(0).itanium().is_none() && !has_none(it))
}

#[test]
fn every_simulated_processor_agrees_and_is_left_as_it_was() {
    for machine in with_a_pmu() {
        for &processor in machine.kinds() {
            let mut metal = Metal::new(processor);
            let before = metal.state();
            let report = verify(&mut metal).unwrap();
            assert!(report.agrees(), "{}: {report}", machine.name());
            assert!(report.to_string().contains("agrees   exact counts"), "{report}");
            let has_rdpmc = report.to_string().contains("agrees   RDPMC");
            assert_eq!(has_rdpmc, machine.name() != "pentium", "{report}");
            assert_eq!(metal.state(), before, "{}", machine.name());

            let mut core = Core::bare(processor);
            for (register, value) in metal.writes {
                let danger = core.cpu(0).rehearse(register, value).unwrap_or(None);
                let is_any_thread = matches!(value, 0x20_0000 | 0x4 | 0x40 | 0x400);
                assert!(danger.is_none() || is_any_thread, "{register:?} {value:#x}: {danger:?}");
            }
        }
    }
}

#[test]
fn the_library_agrees_on_every_machine() {
    for machine in with_a_pmu() {
        let host = Host::of(machine.clone());
        let mut guest = Guest::of(host.clone(), host.pinned_model(0).unwrap());
        let report = verify(&mut guest).unwrap();
        assert!(guest.0.take_breach().is_none(), "{}", machine.name());
        assert!(report.agrees(), "{}: {report}", machine.name());
    }
}

#[test]
fn a_guest_that_is_levelled_over_core_types_is_told_what_it_lost() {
    let host = Host::named("alderlake").unwrap();
    let report = verify(&mut Guest::of(host.clone(), host.guest_model().unwrap())).unwrap();
    let checks = Vec::from_iter(report.differences.iter().map(|it| it.check));
    assert_eq!(checks, [Check::Ticks, Check::Bits], "{report}");
    assert!(report.to_string().contains("GLOBAL_CTRL: a write of bit 48 succeeds"), "{report}");
}

/// `check` differs with `words`, and the trace fails once for each difference.
#[track_caller]
fn finds(mut metal: Metal, check: Check, words: &str) {
    let before = metal.state();
    let report = verify(&mut metal).unwrap();
    let mut found = report.differences.iter();
    assert!(found.any(|it| it.check == check && it.to_string().contains(words)), "{report}");
    assert!(metal.state() == before || report.to_string().contains("old value"), "{report}");
    let trace = report.trace().to_string();
    let replayed = replay_text(&trace).unwrap();
    assert_eq!(replayed.failures.len(), report.differences.len(), "{trace}\n{replayed:#?}");
}

fn skylake() -> Metal {
    Metal::named("skylake")
}

#[test]
fn a_missing_register_and_an_extra_one_are_found() {
    let missing =
        Metal { on_read: |_, msr| (msr == 0x189).then_some(Err(AccessFault)), ..skylake() };
    finds(missing, Check::Existence, "IA32_PERFEVTSEL3: a read faults");
    let extra = Metal { on_read: |_, msr| (msr == 0xc5).then_some(Ok(0)), ..skylake() };
    finds(extra, Check::Existence, "0xc5: a read succeeds");
}

#[test]
fn registers_with_nothing_behind_them_are_one_difference() {
    let inert = || Metal { on_write: |_, _, _| Some(Ok(())), ..Metal::named("k10") };
    finds(inert(), Check::Keeping, "CTR3: after a write of 0x12345678 it reads 0x0");
    assert_eq!(verify(&mut inert()).unwrap().differences.len(), 1);
}

#[test]
fn faults_of_the_counts_registers_are_found() {
    let unsigned = Metal {
        on_write: |cpu, msr, value| {
            put(cpu, Some(0x4c1).filter(|_| msr == 0xc1)?, value & 0xffff_ffff)
        },
        ..skylake()
    };
    finds(
        unsigned,
        Check::SignExtension,
        "IA32_PMC0: after a write of 0x80000001 it reads 0x80000001",
    );
    let narrow = Metal {
        on_read: |cpu, msr| (msr == 0x30a).then(|| Ok(get(cpu, msr) & 0xff_ffff_ffff)),
        ..skylake()
    };
    finds(narrow, Check::Width, "IA32_FIXED_CTR1: after a write of 0x800000000000 it reads 0x0");
    let crossed =
        Metal { on_read: |cpu, msr| (msr == 0x4c2).then(|| Ok(get(cpu, 0xc1))), ..skylake() };
    finds(crossed, Check::Aliases, "IA32_A_PMC1");
}

#[test]
fn wrong_reserved_bits_are_found_and_grouped() {
    let lenient = Metal {
        on_write: |cpu, msr, value| {
            put(cpu, Some(msr).filter(|it| (0x186..0x18a).contains(it))?, value & !(0xf << 60))
        },
        ..skylake()
    };
    finds(lenient, Check::Bits, "SEL2, IA32_PERFEVTSEL3: a write of any of bits 63:60 succeeds");
    let strict = Metal {
        on_write: |_, msr, value| (msr == 0x1d9 && value != 0).then_some(Err(AccessFault)),
        ..skylake()
    };
    finds(strict, Check::Bits, "IA32_DEBUGCTL: a write of bit 12 faults");
}

#[test]
fn faults_of_the_status_are_found() {
    let writable = Metal { on_write: |_, msr, _| (msr == 0x38e).then_some(Ok(())), ..skylake() };
    finds(writable, Check::Status, "IA32_PERF_GLOBAL_STATUS: a write of 0x0 succeeds");
    let core2 = || Metal::named("core2");
    let silent = Metal { on_read: |_, msr| (msr == 0x38e).then_some(Ok(0)), ..core2() };
    let report = verify(&mut { silent }).unwrap().to_string();
    assert!(report.contains("IA32_FIXED_CTR0: its overflow does not set its flag"), "{report}");
    let stuck = Metal {
        on_write: |_, msr, value| (msr == 0x390 && value == 1 << 32).then_some(Ok(())),
        ..core2()
    };
    finds(stuck, Check::Overflow, "IA32_FIXED_CTR0: its overflow flag cannot be cleared");
    let too_wide = Metal {
        on_read: |cpu, msr| {
            let has_wrapped = get(cpu, 0x38e) & 1 != 0 && get(cpu, 0x186) & ENABLE != 0;
            (msr == 0xc1 && has_wrapped).then(|| Ok(get(cpu, msr) | 1 << 40))
        },
        ..core2()
    };
    finds(too_wide, Check::Overflow, "IA32_PMC0: it does not wrap");
}

#[test]
fn wrong_counts_are_found() {
    let one_short = Metal {
        on_event: |cpu, event, count| run(cpu, event, count - count / 60_000),
        ..skylake()
    };
    finds(one_short, Check::Counts, "it counted 59999 of the loop's 60000 instructions");
    let no_ticks = Metal {
        on_event: |cpu, event, count| {
            run(cpu, event, count * u64::from(event != sim::Event::ConditionalBranches))
        },
        ..Metal::named("zen4")
    };
    finds(no_ticks, Check::Ticks, "it counted 0 of the loop's 20000 conditional-branches");
    let no_cycles = Metal {
        on_event: |cpu, event, count| {
            run(cpu, event, count * u64::from(event != sim::Event::Cycles))
        },
        ..skylake()
    };
    finds(no_cycles, Check::Clocks, "IA32_FIXED_CTR1: it counted no cycles");
    let no_kernel = Metal {
        on_read: |cpu, msr| (msr == 0x309 && get(cpu, 0x38d) == 1).then_some(Ok(0)),
        ..skylake()
    };
    finds(no_kernel, Check::Counts, "IA32_FIXED_CTR0: it counted no instructions of the kernel");
    let one_is_the_hosts = Metal {
        on_read: |cpu, msr| {
            (msr == 0xc4 && get(cpu, 0x186) & get(cpu, 0x189) & ENABLE != 0).then_some(Ok(0))
        },
        ..skylake()
    };
    finds(one_is_the_hosts, Check::Counts, "IA32_PMC3: with all counters running it counted 0");
}

#[test]
fn counters_that_see_the_other_ring_are_found() {
    let kernel_as_user = Metal {
        on_system_call: |cpu, count| run(cpu, sim::Event::Instructions, count),
        ..Metal::named("zen4")
    };
    finds(kernel_as_user, Check::Rings, "it counts the kernel when set for user mode");
    let one_ring = Metal {
        on_event: |cpu, event, count| {
            run(cpu, event, count);
            cpu.run(event, Ring::Kernel, count);
        },
        ..skylake()
    };
    finds(one_ring, Check::Rings, "it counts user mode when set for the kernel");
}

#[test]
fn counters_that_do_not_stop_are_found() {
    let ungated = Metal {
        on_event: |cpu, event, count| {
            let control = get(cpu, 0x38f);
            put(cpu, 0x38f, 0xf | control);
            run(cpu, event, count);
            put(cpu, 0x38f, control);
        },
        ..skylake()
    };
    finds(ungated, Check::Stopping, "IA32_PMC3: it counts while its bit of the global control");
    let always_on = Metal {
        on_event: |cpu, event, count| {
            let select = get(cpu, 0x186);
            put(cpu, 0x186, select | ENABLE);
            run(cpu, event, count);
            put(cpu, 0x186, select);
        },
        ..skylake()
    };
    finds(always_on, Check::Stopping, "IA32_PMC0: it counts while its enable is clear");
}

#[test]
fn other_tasks_on_the_cpu_are_no_difference() {
    let mut busy = Metal {
        on_access: |cpu, number| {
            run(cpu, sim::Event::Instructions, if number % 53 == 0 { 100_000 } else { 0 });
            Ok(())
        },
        ..skylake()
    };
    let report = verify(&mut busy).unwrap();
    assert!(report.agrees(), "{report}");
}

#[test]
fn a_pmu_in_use_is_refused_untouched() {
    let uses = [
        ("skylake", 0x188, 0x43_003c),
        ("skylake", 0x38d, 0xb0),
        ("skylake", 0x3f1, 1),
        ("zen4", 0xc001_020a, 0x53_0076),
        ("pentium", 0x11, 0x0096_0000),
        ("pentium4", 0x365, 0x3_1000),
    ];
    for (machine, msr, value) in uses {
        let mut metal = Metal::named(machine).holding(&[(msr, value)]);
        let problem = verify(&mut metal).unwrap_err();
        assert!(problem.cause().contains("in use"), "{problem}");
        assert!(problem.suggestion().unwrap().contains("nmi_watchdog=0"));
        assert_eq!(metal.writes, []);
    }
    assert!(verify(&mut Metal::named("i486")).unwrap_err().cause().contains("no PMU"));
}

fn used_before() -> Metal {
    skylake().holding(&[
        (0x186, 0x13_003c),
        (0x4c1, 0xffff_ffff_fff0),
        (0x4c3, 0x1234_5678_9abc),
        (0x309, 77),
        (0x1a6, 0x1_0001),
        (0x1d9, 0x4),
        (0x38f, 0x7_0000_0005),
        (0x391, 0x2),
    ])
}

#[test]
fn what_an_earlier_user_left_is_put_back() {
    let mut metal = used_before();
    let before = metal.state();
    let report = verify(&mut metal).unwrap();
    assert!(report.agrees() && report.to_string().contains("overflow of IA32_PMC1"), "{report}");
    assert_eq!(metal.state(), before);

    // No write can make this count.
    let mut metal = Metal::named("core2").holding(&[(0x186, 0x41_00c0)]);
    run(&mut metal.core.cpu(0), sim::Event::Instructions, 1 << 35);
    let mut metal = metal.holding(&[(0x186, 0)]);
    let before = metal.state();
    assert!(verify(&mut metal).unwrap().to_string().contains("not tested: IA32_PMC0"));
    assert_eq!(metal.state(), before);
}

#[test]
fn it_is_put_back_after_an_error_or_a_panic() {
    fn is_counting(cpu: &sim::Cpu) -> bool {
        get(cpu, 0xc2) > 1000 && get(cpu, 0x187) & ENABLE != 0 && get(cpu, 0x1a7) == 0
    }
    // The mark makes each fail only once.
    let hooks: [fn(&mut sim::Cpu, usize) -> _; _] = [
        |cpu, _| match is_counting(cpu) {
            true => put(cpu, 0x1a7, 1).map_or(Ok(()), |_| Err(Problem::new("failed"))),
            false => Ok(()),
        },
        |cpu, _| match is_counting(cpu) {
            true => put(cpu, 0x1a7, 1).map_or(Ok(()), |_| panic!("on purpose")),
            false => Ok(()),
        },
    ];
    for on_access in hooks {
        let mut metal = Metal { on_access, ..used_before() };
        let before = metal.state();
        assert!(!matches!(catch_unwind(AssertUnwindSafe(|| verify(&mut metal))), Ok(Ok(_))));
        assert_eq!(metal.state(), before);
    }
}

#[test]
fn a_counter_that_somebody_takes_meanwhile_is_left_to_them() {
    let mut metal = Metal {
        on_access: |cpu, number| {
            if number == 500 {
                put(cpu, 0x187, 0x53_003c);
            }
            Ok(())
        },
        ..skylake()
    };
    assert!(verify(&mut metal).unwrap_err().cause().contains("began to use IA32_PERFEVTSEL1"));
    assert_eq!(get(&metal.core.cpu(0), 0x187), 0x53_003c);
}
