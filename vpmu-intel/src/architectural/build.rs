//! The tables of one architectural model.

use vpmu_core::vendor::{
    Address, Bits, Builder, Control, ControlId, Counter, DebugControl, DebugStore, EventSelect,
    FixedControl, Format, Freeze, FreezeStyle, Global, SharedRegister, Spec, Target, Traits,
};
use vpmu_core::{CounterId, CounterSet, Register};

use super::cores::Qualifier;
use super::registers as reg;
use super::{
    FIXED_CONTROL, METRICS, SLOTS, branch_records, features, generations, levelling, pebs, ranges,
};
use crate::p6::{self, FIRST_COUNTER, FIRST_SELECT};
use crate::shared::{self, BTF, DEBUGCTL, LBR, bank};

// Controls 0 to 11 are the selects.
/// The core's qualifiers follow. TSX_FORCE_ABORT comes last, since a vCPU needs no room for it.
const FIRST_QUALIFIER: ControlId = ControlId(14);
const FORCE_ABORT: ControlId = ControlId(21);

/// `whole_writes` says that the counters' first addresses take all bits, as Zhaoxin's do.
pub fn build(spec: &Spec, whole_writes: bool, builder: &mut Builder<'_>) {
    builder.ranges(ranges::of(spec));
    builder.inert(generations::core(spec).branch_records);
    #[cfg(feature = "paravirt")]
    builder.attach(&super::paravirt::CONTEXT);
    shared::declare_misc_enable(builder);
    pebs::build(spec, builder);
    branch_records::build(spec, builder);
    builder.silence(ranges::to_silence(spec));
    debug_control(spec, builder);
    if spec.no_pmu.is_some() {
        return p6::declare_inert_counters(builder);
    }

    let needs_global_control_on = spec.suffers(features::ACKNOWLEDGE_WHILE_ENABLED);
    builder.traits(Traits::MASKS_LVTPC, true);
    builder.traits(Traits::VMX_GLOBAL_CONTROL, !needs_global_control_on);
    builder.traits(Traits::GATES_BY_PRIVILEGE, !needs_global_control_on);
    builder.traits(Traits::VMX_NEEDS_LISTS, spec.suffers(features::BROKEN_VMCS_LOAD));
    // Xen met the first on ever more models, and now guards against it on all of Intel's family 6.
    let is_intels = !whole_writes;
    builder.traits(Traits::STUCK_AT_ZERO, is_intels);
    builder.traits(
        Traits::REPEATS_WHILE_FLAGGED,
        is_intels && !spec.host_has(features::UNMASKS_EARLY),
    );
    builder.traits(Traits::UNLISTED_COUNTERS, spec.suffers(features::UNLISTED_COUNTERS));
    builder.traits(Traits::COUNTS_ANY_THREAD, counts_any_thread(spec));

    for id in spec.general.iter() {
        general_counter(spec, id, whole_writes, builder);
    }
    if spec.version >= 2 {
        fixed_counters(spec, builder);
        global_registers(spec, builder);
    }
    if spec.has(features::CAPABILITIES) {
        builder.address(Address::new(reg::PERF_CAPABILITIES, &reg::CAPABILITIES, Target::Derived));
    }
    qualifiers(spec, builder);
    metrics(spec, builder);
    force_abort(spec, builder);
}

/// Whether guests are shown AnyThread, which version 5 deprecates.
fn accepts_any_thread(spec: &Spec) -> bool {
    matches!(spec.version, 3 | 4)
}

fn counts_any_thread(spec: &Spec) -> bool {
    accepts_any_thread(spec) && spec.host_has(features::ANY_THREAD)
}

/// Whether guests may use a PERF_METRICS that they were not offered.
fn fakes_metrics(spec: &Spec) -> bool {
    generations::implies_metrics(spec) && !spec.has(features::METRICS)
}

fn general_counter(spec: &Spec, id: CounterId, whole_writes: bool, builder: &mut Builder<'_>) {
    let (number, control) = (id.0, ControlId(id.0));
    let has_v6 = spec.version >= 6;
    let full_width = spec.has(features::FULL_WIDTH_WRITES);
    let mask = Counter::mask_of(spec.general_width);

    let transactions = spec.has(features::TRANSACTIONS);
    let safe = EventSelect::SAFE
        | reg::IN_TX.when(transactions)
        | reg::IN_TX_CHECKPOINTED.when(transactions && number == 2)
        | reg::ADAPTIVE.when(pebs::is_shown(spec))
        | reg::EQUAL.when(spec.has(features::EQUAL))
        | reg::UNIT_MASK_2.when(spec.has(features::UNIT_MASK_2))
        | EventSelect::ANY_THREAD.when(counts_any_thread(spec));
    let any_thread = EventSelect::ANY_THREAD.when(accepts_any_thread(spec));
    let accepted = safe | any_thread | EventSelect::PIN_CONTROL.mask;

    // The last address declared is the one that the library itself uses.
    let mut declare = |present: bool, register: Register, format, target, accepted| {
        let address = Address::new(register, format, target).numbered(number).accepting(accepted);
        present.then(|| builder.address(address)).map(|()| register)
    };
    let (count, select) = (Target::Count(id), Target::Control(control));
    let first_count = if whole_writes { count } else { Target::SignExtendedCount(id) };
    let counts = [
        declare(true, bank(FIRST_COUNTER, 1, number), &reg::PMC, first_count, u64::MAX),
        declare(
            full_width,
            bank(reg::FIRST_FULL_WIDTH, 1, number),
            &reg::FULL_WIDTH_PMC,
            count,
            mask,
        ),
        declare(
            has_v6,
            bank(reg::V6_FIRST_GENERAL, reg::V6_STRIDE, number),
            &reg::V6_PMC,
            count,
            mask,
        ),
    ];
    let selects = [
        declare(true, bank(FIRST_SELECT, 1, number), &reg::SELECT, select, accepted),
        declare(
            has_v6,
            bank(reg::V6_FIRST_SELECT, reg::V6_STRIDE, number),
            &reg::V6_SELECT,
            select,
            accepted,
        ),
    ];
    let newest = |registers: &[Option<Register>]| {
        registers.iter().flatten().last().copied().unwrap_or_default()
    };

    let physical = Control::new(newest(&selects), CounterSet::of(id), accepted);
    let plain_select = !(reg::UNIT_MASK_2.mask | any_thread);
    let (plain_select, counters) = match levelling::restricts_records(spec, control) {
        true => (0, physical.counters.with(DebugStore::BUFFER, true)),
        false => (plain_select, physical.counters),
    };
    builder.control(control, Control { to_hardware: safe, plain_select, counters, ..physical });
    builder.counter(
        id,
        Counter {
            register: newest(&counts),
            rdpmc: Some(number.into()),
            mask,
            narrow: !(whole_writes || full_width || has_v6),
            gate: Bits { control, mask: EventSelect::ENABLE.mask | any_thread },
        },
    );
}

fn fixed_counters(spec: &Spec, builder: &mut Builder<'_>) {
    let rings = FixedControl::KERNEL.mask | FixedControl::USER.mask;
    let mask = Counter::mask_of(spec.fixed_width);
    let any_thread = FixedControl::ANY_THREAD.when(accepts_any_thread(spec));
    let unsupported = FixedControl::ANY_THREAD.when(!counts_any_thread(spec));
    let fields = rings | any_thread | FixedControl::INTERRUPT.mask;
    let (mut accepted, mut to_hardware) = (0, 0);
    for id in spec.fixed.iter() {
        let (index, has_v6) = (id.fixed_index(), spec.version >= 6);
        let old = bank(reg::FIRST_FIXED, 1, index);
        let v6 = bank(reg::V6_FIRST_FIXED, reg::V6_STRIDE, index);
        let addresses = [(true, old, &reg::FIXED_CTR), (has_v6, v6, &reg::V6_FIXED_CTR)];
        for (_, register, format) in addresses.into_iter().filter(|(present, ..)| *present) {
            builder.address(
                Address::new(register, format, Target::Count(id)).numbered(index).accepting(mask),
            );
        }
        builder.counter(
            id,
            Counter {
                register: if has_v6 { v6 } else { old },
                rdpmc: Some(reg::RDPMC_FIXED | u32::from(index)),
                mask,
                narrow: false,
                gate: Bits {
                    control: FIXED_CONTROL,
                    mask: FixedControl::part(id).put(rings | any_thread),
                },
            },
        );
        let adaptive = if pebs::is_shown(spec) { reg::adaptive_bit(id) } else { 0 };
        accepted |= FixedControl::part(id).put(fields) | adaptive;
        to_hardware |= FixedControl::part(id).put(fields & !unsupported) | adaptive;
    }
    let control = Control::new(reg::FIXED_CTR_CTRL, spec.fixed, accepted);
    // The register may be missing where there are no fixed counters, but guests still clear it.
    let register = control.register.filter(|_| !spec.fixed.is_empty());
    builder.control(FIXED_CONTROL, Control { register, to_hardware, ..control });
    let address =
        Address::new(reg::FIXED_CTR_CTRL, &reg::FIXED_CONTROL, Target::Control(FIXED_CONTROL));
    builder.address(address.accepting(accepted));
}

fn global_registers(spec: &Spec, builder: &mut Builder<'_>) {
    let control_bits = builder.counter_bits() | reg::METRICS_BIT.when(spec.has(features::METRICS));
    let v4 = spec.version >= 4;
    // Guests clear these whether or not they use what they stand for.
    let others = reg::BUFFER_OVERFLOW.mask
        | reg::UNCORE_OVERFLOW.when(spec.version >= 3)
        | reg::TRACE_BUFFER.when(v4)
        | reg::LBR_FROZEN.when(v4)
        | reg::COUNTERS_FROZEN.when(v4)
        | reg::ENCLAVE_INTERFERENCE.when(v4);
    let settable = control_bits | others;
    let clearable = settable | reg::CONDITION_CHANGED.mask;
    let status_bits = if v4 { settable } else { control_bits };
    let ignored_control_bits = reg::METRICS_BIT.when(fakes_metrics(spec));
    builder.global(Global {
        control: Some(reg::GLOBAL_CTRL),
        control_bits,
        ignored_control_bits,
        status: Some(reg::GLOBAL_STATUS),
        status_bits,
        stray_status_bits: clearable & !status_bits,
        clear: Some(reg::GLOBAL_STATUS_RESET),
    });

    let mut declare = |register, format: &'static Format, target, accepted| {
        builder.address(Address::new(register, format, target).accepting(accepted));
    };
    declare(
        reg::GLOBAL_CTRL,
        &reg::GLOBAL_CONTROL,
        Target::GlobalControl,
        control_bits | ignored_control_bits,
    );
    declare(reg::GLOBAL_STATUS, &reg::STATUS, Target::Status, u64::MAX);
    declare(reg::GLOBAL_STATUS_RESET, &reg::STATUS_RESET, Target::StatusClear, clearable);
    if v4 {
        declare(reg::GLOBAL_STATUS_SET, &reg::STATUS_SET, Target::StatusSet, settable);
        declare(reg::GLOBAL_INUSE, &reg::IN_USE, Target::Derived, u64::MAX);
    }
    builder.freeze(Freeze {
        switch: reg::FREEZE_COUNTERS.mask,
        style: match v4 {
            true => FreezeStyle::StatusBit(reg::COUNTERS_FROZEN.mask),
            false => FreezeStyle::ClearsGlobalControl,
        },
    });
}

fn debug_control(spec: &Spec, builder: &mut Builder<'_>) {
    let v2 = spec.version >= 2;
    let writable = reg::FREEZE_LBR.when(v2)
        | reg::FREEZE_COUNTERS.when(v2)
        | reg::FREEZE_IN_SMM.mask
        | branch_records::debug_enable(spec);
    let freeze_in_smm = reg::FREEZE_IN_SMM.when(v2 && spec.host_has(features::FREEZES_IN_SMM));
    builder.debug_control(DebugControl { register: DEBUGCTL, writable, freeze_in_smm });
    builder.shared(SharedRegister {
        embedders_bits: BTF.mask
            | reg::BUS_LOCK_TRAP.when(spec.host_has(features::BUS_LOCK_TRAP))
            | reg::RTM_DEBUG.when(spec.host_has(features::RTM_DEBUG)),
        ..SharedRegister::new(DEBUGCTL, !reg::EMBEDDERS_DEBUG_BITS)
    });
    let address = Address::new(DEBUGCTL, &reg::DEBUG_CONTROL, Target::DebugControl);
    builder.address(address.accepting(writable | LBR.mask | reg::EMBEDDERS_DEBUG_BITS));
}

/// The registers that narrow down what some events count.
fn qualifiers(spec: &Spec, builder: &mut Builder<'_>) {
    let ids = (FIRST_QUALIFIER.0..=u8::MAX).map(ControlId);
    for (id, qualifier) in ids.zip(generations::core(spec).qualifiers) {
        let &Qualifier { feature, register, format, number, valid_bits } = qualifier;
        if spec.has(feature) {
            let control = Control { feature, ..Control::new(register, spec.general, valid_bits) };
            // A shared one stays in software, and its events are filtered.
            let physical = control.register.filter(|_| !spec.suffers(features::SHARED_OFFCORE));
            builder.control(id, Control { register: physical, ..control });
            let address = Address::new(register, format, Target::Control(id)).accepting(valid_bits);
            builder.address(number.map_or(address, |number| address.numbered(number)));
        }
    }
}

fn metrics(spec: &Spec, builder: &mut Builder<'_>) {
    let address = Address::new(reg::PERF_METRICS, &reg::METRICS, Target::Control(METRICS));
    if spec.has(features::METRICS) {
        let valid_bits = generations::core(spec).metrics_bits;
        let control = Control::new(reg::PERF_METRICS, CounterSet::of(SLOTS), valid_bits);
        let rdpmc = Some(reg::RDPMC_METRICS);
        builder.control(
            METRICS,
            Control { rdpmc, volatile: true, feature: features::METRICS, ..control },
        );
        // A snapshot of format 1 may have all 64 bits, whatever the core.
        builder.address(address.accepting(valid_bits).dropping_from_snapshots(!valid_bits));
    } else if fakes_metrics(spec) && spec.fixed.contains(SLOTS) {
        // Linux uses the register whenever it has the slots counter. It always reads as zero here.
        builder.control(METRICS, Control::default());
        builder.address(address);
        builder.traits(Traits::UNLISTED_COUNTERS, true);
    }
}

fn force_abort(spec: &Spec, builder: &mut Builder<'_>) {
    if spec.suffers(features::TSX_FORCE_ABORT) {
        // Counter 3 counts correctly only while transactions are made to abort.
        const RTM_FORCE_ABORT: u64 = 1;
        let control = Control::new(reg::TSX_FORCE_ABORT, CounterSet::of(CounterId(3)), 0);
        builder.control(
            FORCE_ABORT,
            Control { forced: RTM_FORCE_ABORT, foreign: u64::MAX, transient: true, ..control },
        );
    }
}
