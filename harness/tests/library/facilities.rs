//! Branch records, PEBS and IBS: who gets them, what the embedder must do, and snapshot format 2.

use vpmu_core::describe::NotOffered;
use vpmu_core::{
    Cpu, CpuidLeaf, Domain, Extension, Facilities, HostConfig, Misuse, NoEntry, NoHardware, Policy,
    RestoreError, Snapshot, SvmNmi, Unfit, Vcpu, Vmcb, Vmcs, VmxCapabilities, WideVcpu,
};

use crate::rebuilding::Memory;
use crate::snapshots::golden;
use crate::stored_models::forged;
use crate::{Bench, cpuid};

const ALL: Facilities = Facilities::all();
const NONE: Facilities = Facilities::empty();

/// A CPU whose embedder declares everything and then applies `edit`, and a domain with `grant`.
fn host(
    machine: &str,
    grant: Facilities,
    edit: impl FnOnce(&mut HostConfig),
) -> (Bench, Cpu, Domain) {
    let mut bench = Bench::new(machine);
    bench.core.cpu(0).set_offer(vpmu_sim::Offer::ALL);
    bench.config.facilities = ALL;
    edit(&mut bench.config);
    let cpu = bench.try_start(0).unwrap();
    let domain = Domain::new(cpu.guest_model(), Policy { facilities: grant, ..Policy::default() });
    (bench, cpu, domain)
}

fn granted(machine: &str, grant: Facilities) -> Domain {
    host(machine, grant, |_| {}).2
}

fn leaf(machine: &str, domain: &Domain, leaf: u32, subleaf: u32) -> CpuidLeaf {
    let mut answer = cpuid(machine, |_, _| {})(leaf, subleaf);
    domain.model().edit_cpuid(leaf, subleaf, &mut answer);
    answer
}

#[test]
fn a_guest_needs_both_the_declaration_and_the_grant() {
    for (machine, precise) in [("sapphire-rapids", Facilities::PEBS), ("zen4", Facilities::IBS)] {
        let plain = host(machine, NONE, |config| config.facilities = NONE).2;
        let undeclared = host(machine, ALL, |config| config.facilities = NONE).2;
        for (domain, why) in [
            (undeclared, NotOffered::NotDeclared),
            (granted(machine, NONE), NotOffered::NotGranted),
        ] {
            assert_eq!(
                [Facilities::LBR, precise].map(|it| domain.model().why_not(it)),
                [Some(why); 2]
            );
            for (number, subleaf) in [
                (1, 0),
                (7, 0),
                (0xd, 1),
                (0xd, 15),
                (0x1c, 0),
                (0x8000_0001, 0),
                (0x8000_001b, 0),
                (0x8000_0022, 0),
            ] {
                let answers = [&domain, &plain].map(|it| leaf(machine, it, number, subleaf));
                assert_eq!(answers[0], answers[1], "{machine} {number:#x}");
            }
            assert_eq!(Vcpu::new(&domain).unwrap().snapshot().unwrap().format, 1);
        }
        let shown = |grant| granted(machine, grant).model().facilities();
        assert_eq!(shown(ALL), Facilities::LBR | precise | Facilities::DATA);
        assert_eq!([shown(precise), shown(Facilities::DATA)], [precise, NONE]);
    }
}

#[test]
fn a_host_that_cannot_offer_one_says_why() {
    let why = |machine, facility, edit: fn(&mut HostConfig)| {
        host(machine, ALL, edit).2.model().why_not(facility)
    };
    fn lacking(entry_control: u32, config: &mut HostConfig) {
        let entry_controls = !(1 << 32 << entry_control);
        config.extension =
            Extension::Vmx(VmxCapabilities { entry_controls, exit_controls: !0, msr_lists: true });
    }
    let (lbr, pebs, ibs) = (Facilities::LBR, Facilities::PEBS, Facilities::IBS);
    assert_eq!(why("nehalem", lbr, |_| {}), Some(NotOffered::OldRecords));
    assert_eq!(why("skylake", pebs, |_| {}), Some(NotOffered::NotEptFriendly));
    assert_eq!(why("alderlake", pebs, |_| {}), Some(NotOffered::Unlike));
    assert_eq!(why("zen3", lbr, |_| {}), Some(NotOffered::Absent));
    let not_switched = Some(NotOffered::NotSwitched);
    assert_eq!(why("zen4", ibs, |config| config.extension = Extension::Other), not_switched);
    assert_eq!(why("sapphire-rapids", lbr, |config| lacking(21, config)), not_switched);
    assert_eq!(why("sapphire-rapids", pebs, |config| lacking(21, config)), None);
    assert_eq!(why("icelake", pebs, |config| lacking(13, config)), not_switched);
    let paravirtual = granted("icelake", ALL).model().for_paravirt().offering(ALL);
    assert_eq!(paravirtual.why_not(lbr), Some(NotOffered::Paravirtual));
}

#[test]
fn cpuid_describes_them() {
    let intel = granted("sapphire-rapids", ALL);
    let answer = |number, subleaf| leaf("sapphire-rapids", &intel, number, subleaf);
    assert_eq!(answer(0x1c, 0), [0x4000_000b, 7, 7, 0].into());
    assert_eq!(answer(0xd, 15), [808, 0, 1, 0].into());
    let flags = [answer(7, 0).edx >> 19, answer(0xd, 1).ecx >> 15, answer(1, 0).edx >> 21];
    assert_eq!(flags.map(|it| it & 1), [1; 3]);
    // An embedder that hides XSAVES is not made to show its state.
    let mut without_xsaves = CpuidLeaf::from([0, 0, 1 << 15, 0]);
    intel.model().edit_cpuid(0xd, 1, &mut without_xsaves);
    assert_eq!(without_xsaves.ecx, 0);

    let amd = granted("zen5", ALL);
    assert_eq!(leaf("zen5", &amd, 0x8000_0022, 0), [7, 16 << 4 | 6, 0, 0].into());
    assert_eq!(leaf("zen5", &amd, 0x8000_001b, 0).eax, 0xbff);
}

#[test]
fn an_embedder_that_does_not_do_its_part_gets_an_error() {
    for (machine, lacking) in [("icelake", Misuse::NoEpt), ("zen4", Misuse::NoVirtualNmi)] {
        let (mut bench, cpu, domain) = host(machine, ALL, |_| {});
        let (hardware, memory) = (&mut bench.core.cpu(0), &mut *Memory::new(0xff));
        assert_eq!(Vcpu::new(&domain).err(), Some(Misuse::VcpuTooSmall));
        let mut vcpu = Vcpu::wide(&domain);
        let unfit = Err(Misuse::Unfit(Unfit::Facilities));
        assert_eq!(vcpu.load(&Cpu::software(1), &mut NoHardware), unfit);
        let (mut other, undeclared, _) = host(machine, ALL, |it| it.facilities = Facilities::LBR);
        assert_eq!(vcpu.load(&undeclared, &mut other.core.cpu(0)), unfit);

        vcpu.load(&cpu, hardware).unwrap();
        assert_eq!(vcpu.before_entry(&cpu, hardware, || 0), Err(Misuse::NeedsHelpers.into()));
        let mut enter = |memory: &mut Memory| match machine {
            "zen4" => vcpu.before_svm_entry(&cpu, hardware, memory, || 0).err(),
            _ => vcpu.before_vmx_entry(&cpu, hardware, memory, || 0).err(),
        };
        assert_eq!(enter(memory), Some(NoEntry::Misuse(lacking)));
        Vmcs::write(memory, 0x4002, 1 << 31);
        Vmcs::write(memory, 0x401e, 1 << 1);
        Vmcb::write(memory, 0x60, 1 << 26);
        assert_eq!(enter(memory), None);
        assert_eq!(vcpu.after_exit(&cpu, hardware, Some(0)), Err(Misuse::NeedsHelpers));
    }
}

#[test]
fn virtual_nmis_are_left_to_the_processor() {
    const ENABLED: u64 = 1 << 26;
    let (vmcb, mut nmi) = (&mut *Memory::new(0), SvmNmi::default());
    Vmcb::write(vmcb, 0x60, ENABLED);
    nmi.raise();
    assert!(!nmi.before_entry(vmcb));
    assert_eq!([0x60, 0xa8, 0x08].map(|it| Vmcb::read(vmcb, it)), [ENABLED | 1 << 11, 0, 0]);
    // The guest has taken it, and is in its handler.
    Vmcb::write(vmcb, 0x60, ENABLED | 1 << 12);
    nmi.after_exit(vmcb);
    assert_eq!(nmi, SvmNmi::restored(false, true));
}

/// A machine of each kind, and what its snapshot of format 2 holds.
const GOLDEN: [(&str, &[(u32, u64)]); 3] = [
    (
        "icelake",
        &[
            (0x1d9, 0x801),
            (0x1c8, 0x3c5),
            (0x1c9, 31),
            (0x69f, 0xffff_ffff_8100_0000),
            (0x6c0, 0x40_1000),
            (0xdc7, 0x8000_0000_0000_0042),
            (0x1de, 0x40_2000),
            (0x600, 0xffff_fe00_0000_1000),
            (0x3f2, 0x1f00_000b),
            (0x3f1, 0x1_0000_0001),
            (0x186, 0x4_0043_00c0),
        ],
    ),
    (
        "sapphire-rapids",
        &[
            (0x14cf, 16),
            (0x14ce, 0x7f_0005),
            (0x150f, 0x40_1000),
            (0x1600, 0x40_2000),
            (0x1203, 0x1400_0000_0000_0007),
            (0x1e0, 9),
        ],
    ),
    (
        "zen4",
        &[
            (0x1d9, 0x800),
            (0xc000_010f, 0x40),
            (0xc000_010e, 1),
            (0xc001_031e, 0x8000_0000_0040_1000),
            (0xc001_031f, 0xc000_0000_0040_2000),
            (0xc001_1033, 0x6_1000),
            (0xc001_1034, 0x40_3000),
            (0xc001_1038, 0x7fff_0000),
        ],
    ),
];

fn format_2(machine: &str) -> Vec<u8> {
    golden(&format!("{machine}-format-2"))
}

#[test]
fn format_2_restores_whole() {
    for (machine, values) in GOLDEN {
        let (mut bench, cpu, domain) = host(machine, ALL, |_| {});
        let (hardware, mut vcpu) = (&mut bench.core.cpu(0), WideVcpu::wide(&domain));
        let stored = Snapshot::from_bytes(&format_2(machine)).unwrap();
        let json = serde_json::to_string(&stored).unwrap();
        assert_eq!(serde_json::from_str::<Snapshot>(&json).unwrap(), stored);
        vcpu.restore(&stored).unwrap();
        assert_eq!(vcpu.snapshot().unwrap().to_bytes()[..], format_2(machine), "{machine}");
        vcpu.load(&cpu, hardware).unwrap();
        for &(register, value) in values {
            assert_eq!(vcpu.read_msr(&cpu, hardware, register), Ok(value), "{register:#x}");
        }
    }
}

#[test]
fn format_1_opens_in_a_guest_that_has_gained_facilities() {
    let domain = granted("icelake", ALL);
    let (mut vcpu, stored) =
        (WideVcpu::wide(&domain), Snapshot::from_bytes(&golden("icelake")).unwrap());
    vcpu.restore(&stored).unwrap();
    let again = vcpu.snapshot().unwrap();
    assert!(stored.registers.iter().all(|saved| again.registers.contains(saved)));
    assert_eq!((again.format, again.status), (2, stored.status));
}

#[test]
fn sections_that_the_guest_could_not_have_made_are_refused() {
    let (domain, bytes) = (granted("sapphire-rapids", ALL), format_2("sapphire-rapids"));
    let refusal = |domain: &Domain, bytes: &[u8]| {
        let mut vcpu = WideVcpu::wide(domain);
        let before = vcpu.snapshot();
        let refusal = Snapshot::from_bytes(bytes).and_then(|it| vcpu.restore(&it)).unwrap_err();
        assert_eq!(vcpu.snapshot(), before);
        refusal
    };
    let unfit = RestoreError::Unfit(Unfit::Facilities);
    assert_eq!(refusal(&granted("sapphire-rapids", Facilities::LBR), &bytes), unfit);
    assert_eq!(refusal(&granted("sapphire-rapids", NONE), &bytes), unfit);

    let section = bytes.windows(4).position(|it| it == b"LBR ").unwrap();
    let with =
        |at: usize, byte| refusal(&domain, &forged(&bytes, |body| body[section + at] = byte));
    let value = |slot: usize, byte: usize| 16 + 8 * slot + byte;
    assert_eq!(with(0, b'X'), RestoreError::Damaged("a section is unknown or repeated"));
    assert_eq!(with(5, 1), RestoreError::Damaged("a section is cut short"));
    assert_eq!([with(8, 5), with(12, 0xff)], [unfit; 2]);
    let no_register = RestoreError::Damaged("a section has a value for which there is no register");
    assert_eq!(with(value(1, 0), 1), no_register);
    for (at, byte, cause) in [
        (value(0, 1), 1, "bit 8 of IA32_LBR_CTL"),
        (value(2, 0), 24, "does not list that depth"),
        (value(3, 7), 0x80, "not sign-extended"),
        (value(3 + 16, 0), 1, "beyond the chosen depth"),
    ] {
        let refusal = with(at, byte).to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_guest_that_comes_back_to_an_idle_cpu_keeps_the_freeze_in_hardware() {
    const SAMPLE: &str = "wrmsr 0x4c1 0xfffffffffff6\nevent instructions 10\npmis -> 1\n\
        rdmsr 0x38e -> 0x0400000000000001\nwrmsr 0x4c1 1\nwrmsr 0x390 0x0400000000000001\nlvtpc 0x400";
    let trace = format!(
        "machine icelake\ndomain a offer=lbr\nswitch a.0\nlvtpc 0x400\nwrmsr 0x1d9 0x801\n\
         wrmsr 0x186 0x5300c0\n{SAMPLE}\nmeasure\nrepeat 10\nswitch idle\nswitch a.0\n{SAMPLE}\nend"
    );
    let report = vpmu_harness::replay_text(&trace).unwrap();
    assert!(report.passed(), "{:?}", report.failures);
    // The interrupt and LVTPC. A freeze in software would make the status trap too.
    assert_eq!(report.cost.exits, 2 * 10);
}
