//! The tables of one AMD model.

use vpmu_core::vendor::{
    Address, Bits, Builder, Control, ControlId, Counter, DebugControl, EventSelect, Global,
    SharedRegister, Spec, Target, Traits,
};
use vpmu_core::{CounterId, CounterSet};

use crate::family::{
    BUS_LOCK_TRAP, EXTENDED_SELECTS, PERFMON_V2, SHARED_COUNTERS, SIX_COUNTERS, UNLISTED_COUNTERS,
};
use crate::registers::{self as reg, LEGACY_COUNTERS};
use crate::{branch_records, ibs};

pub fn build(spec: &Spec, builder: &mut Builder<'_>) {
    builder.ranges(&reg::RANGES);
    builder.inert(&[reg::LAST_BRANCH_AND_EXCEPTION]);
    #[cfg(feature = "paravirt")]
    builder.attach(&crate::paravirt::CONTEXT);
    builder.shared(SharedRegister {
        embedders_bits: reg::BTF.mask | reg::BUS_LOCK_TRAP.when(spec.host_has(BUS_LOCK_TRAP)),
        ..SharedRegister::new(reg::DEBUG_CONTROL, !reg::EMBEDDERS_DEBUG_BITS)
    });
    let freezes = branch_records::freezes(spec);
    let (register, writable) = (reg::DEBUG_CONTROL, reg::FREEZE_LBR.when(freezes));
    builder.debug_control(DebugControl { register, writable, freeze_in_smm: 0 });
    let target = if freezes { Target::DebugControl } else { Target::Constant };
    builder.address(Address::new(register, &reg::DEBUG, target));
    branch_records::build(spec, builder);
    ibs::build(spec, builder);
    builder.traits(Traits::SHARED_COUNTERS, spec.suffers(SHARED_COUNTERS));
    builder.traits(Traits::UNLISTED_COUNTERS, spec.suffers(UNLISTED_COUNTERS));
    builder.traits(Traits::GATES_BY_PRIVILEGE, true);
    builder.guest_only(reg::GUEST_ONLY.when(spec.has(EXTENDED_SELECTS)));
    builder.host_only(reg::HOST_ONLY.when(spec.has(EXTENDED_SELECTS)));

    for id in spec.general.iter() {
        counter(spec, id, builder);
    }
    // No CPUID bit denies the first four counters to a guest from before PerfMonV2.
    for number in (0..LEGACY_COUNTERS).filter(|&number| !spec.general.contains(CounterId(number))) {
        let select =
            Address::new(reg::legacy_select(number), &reg::LEGACY_SELECT, Target::Constant);
        let count =
            Address::new(reg::legacy_counter(number), &reg::LEGACY_COUNTER, Target::Constant);
        builder.address(select.numbered(number));
        builder.address(count.numbered(number));
    }

    if spec.has(PERFMON_V2) {
        let bits = builder.counter_bits();
        builder.global(Global {
            control: Some(reg::GLOBAL_CONTROL),
            control_bits: bits,
            status: Some(reg::GLOBAL_STATUS),
            status_bits: bits | reg::LBR_FROZEN.when(freezes),
            clear: Some(reg::GLOBAL_STATUS_CLEAR),
            ..Global::default()
        });
        builder.address(Address::new(reg::GLOBAL_STATUS, &reg::STATUS, Target::LenientStatus));
        builder.address(Address::new(reg::GLOBAL_CONTROL, &reg::CONTROL, Target::GlobalControl));
        builder.address(Address::new(
            reg::GLOBAL_STATUS_CLEAR,
            &reg::STATUS_CLEAR,
            Target::StatusClear,
        ));
        builder.address(Address::new(reg::GLOBAL_STATUS_SET, &reg::STATUS_SET, Target::StatusSet));
    }
}

/// No write faults: reserved bits are dropped.
fn counter(spec: &Spec, id: CounterId, builder: &mut Builder<'_>) {
    let (number, control) = (id.0, ControlId(id.0));
    let legacy = [
        (reg::legacy_select(number), &reg::LEGACY_SELECT),
        (reg::legacy_counter(number), &reg::LEGACY_COUNTER),
    ];
    let core = [
        (reg::core_select(number), &reg::CORE_SELECT),
        (reg::core_counter(number), &reg::CORE_COUNTER),
    ];
    let six = spec.has(SIX_COUNTERS);
    for (present, addresses) in [(number < LEGACY_COUNTERS, legacy), (six, core)] {
        let targets = [Target::Control(control), Target::Count(id)];
        for ((register, format), target) in addresses.into_iter().zip(targets).filter(|_| present) {
            builder.address(Address::new(register, format, target).numbered(number));
        }
    }

    // The guest reads back its own idea of host and guest, or its pin control; hardware gets neither.
    let extended = spec.has(EXTENDED_SELECTS);
    let to_hardware = EventSelect::SAFE | reg::EVENT_HIGH.when(extended);
    let kept = if extended {
        reg::GUEST_ONLY.mask | reg::HOST_ONLY.mask
    } else {
        EventSelect::PIN_CONTROL.mask
    };
    let [(select, _), (register, _)] = if six { core } else { legacy };
    let physical = Control::new(select, CounterSet::of(id), to_hardware | kept);
    let plain_select = !reg::EVENT_HIGH.mask;
    builder.control(control, Control { to_hardware, plain_select, ..physical });
    builder.counter(
        id,
        Counter {
            register,
            rdpmc: Some(number.into()),
            mask: Counter::mask_of(spec.general_width),
            narrow: false,
            gate: Bits { control, mask: EventSelect::ENABLE.mask },
        },
    );
}
