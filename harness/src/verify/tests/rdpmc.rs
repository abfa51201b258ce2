//! PMUs whose RDPMC is at fault.

use vpmu_core::AccessFault;

use super::{Check, ENABLE, Metal, finds, get, skylake, verify};

#[test]
fn a_wrong_value_is_found() {
    let low_half = Metal {
        on_rdpmc: |cpu, index| (index == 1 << 30).then(|| Ok(get(cpu, 0x309) & 0xffff_ffff)),
        ..skylake()
    };
    finds(low_half, Check::Rdpmc, "IA32_FIXED_CTR0: RDPMC gives 0xedcba988, where it should give");
    let crossed =
        Metal { on_rdpmc: |cpu, index| (index == 2).then(|| Ok(get(cpu, 0xc1))), ..skylake() };
    finds(crossed, Check::Rdpmc, "IA32_PMC2: RDPMC gives 0x0");
    let stale = Metal {
        on_rdpmc: |cpu, index| (index == 0 && get(cpu, 0x186) & ENABLE != 0).then_some(Ok(0)),
        ..skylake()
    };
    finds(stale, Check::Rdpmc, "IA32_PMC0: while it runs, RDPMC does not keep up");
}

#[test]
fn a_missing_index_and_an_extra_one_are_found() {
    let missing = Metal { on_rdpmc: |_, _| Some(Err(AccessFault)), ..Metal::named("zen4") };
    finds(missing, Check::Rdpmc, "CTR5: RDPMC of it faults");
    let extra = Metal { on_rdpmc: |_, index| (index == 4).then_some(Ok(77)), ..skylake() };
    finds(extra, Check::Rdpmc, "index 4: RDPMC succeeds");
}

#[test]
fn it_is_not_run_where_it_is_forbidden_or_unsafe() {
    let report = verify(&mut Metal { allows_rdpmc: false, ..skylake() }).unwrap();
    assert!(report.agrees(), "{report}");
    assert!(report.to_string().contains("not tested: RDPMC, since it is forbidden"), "{report}");

    let early_pentium_pro = Metal::altered("pentium-pro", |leaf| leaf[0] = 0x617);
    let report = verify(&mut Metal { on_rdpmc: |_, _| panic!(), ..early_pentium_pro }).unwrap();
    assert!(report.to_string().contains("not tested: RDPMC, since it is not safe"), "{report}");
}
