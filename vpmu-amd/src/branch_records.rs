//! LbrExtV2, which SVM's LBR virtualization switches.

use vpmu_core::vendor::{
    BitRule, BranchRecords, BranchSwitch, Builder, CpuidFlag, CpuidQuery, Field, Format, Passes,
    Processor, Run, Shape, Slot, Spec,
};
use vpmu_core::{Facilities, NotOffered, Register};

use crate::cpuid::{PERFMON_LEAF, SVM_LEAF};
use crate::registers::{FREEZE_LBR, LBR_FROZEN};

const HAS_STACK: CpuidFlag = CpuidFlag::eax(PERFMON_LEAF, 1);
const HAS_FREEZE: CpuidFlag = CpuidFlag::eax(PERFMON_LEAF, 2);
const EBX_DEPTH: Field = Field::bits("LbrV2StackSz", 9, 4);
const IS_VIRTUALIZED: CpuidFlag = CpuidFlag::edx(SVM_LEAF, 1);
/// The VMCB has room for no more.
const GREATEST_DEPTH: u32 = 16;

/// A shape's only option. Its layout is the depth.
const FREEZES: u32 = 1;

const ENABLE: Field = Field::bit("LbrV2En", 6);
static CONTROL: Format = Format::new("DBG_EXTN_CTL", &[ENABLE]);
static FILTER: Format = Format::new("LBR_SELECT", BranchRecords::FILTER_FIELDS.split_at(9).0);
static FROM: Format = Format::new("LBR_STACK_FROM_IP_", &[Field::bit("mispredicted", 63)]);
static TO: Format = Format::new(
    "LBR_STACK_TO_IP_",
    &[Field::bit("spurious", 61), Field::bit("speculative", 62), Field::bit("valid", 63)],
);
const ADDRESS_WIDTH: u32 = 58;

pub fn detect(processor: &Processor<'_>) -> Result<Shape, NotOffered> {
    let depth = EBX_DEPTH.get(processor.leaf(PERFMON_LEAF, 0).ebx.into()) as u32;
    if !processor.has(HAS_STACK) || depth == 0 {
        Err(NotOffered::Absent)
    } else if !processor.has(IS_VIRTUALIZED) || depth > GREATEST_DEPTH {
        Err(NotOffered::NotVirtualized)
    } else {
        Ok(Shape { layout: depth, options: if processor.has(HAS_FREEZE) { FREEZES } else { 0 } })
    }
}

/// Whether the guest is shown records that an overflow interrupt can freeze.
pub fn freezes(spec: &Spec) -> bool {
    spec.offers.shown(Facilities::LBR).is_some_and(|shape| shape.options & FREEZES != 0)
}

/// Adds to an answer that has the counters already.
pub fn edit_cpuid(spec: &Spec, query: &mut CpuidQuery<'_>) {
    if let Some(shape) = spec.offers.shown(Facilities::LBR).filter(|_| query.leaf == PERFMON_LEAF) {
        query.answer.ebx |= EBX_DEPTH.put(shape.layout.into()) as u32;
        query.set(HAS_STACK, true);
        query.set(HAS_FREEZE, freezes(spec));
    }
}

#[inline(never)]
pub fn build(spec: &Spec, builder: &mut Builder<'_>) {
    let Some(shape) = spec.offers.shown(Facilities::LBR) else { return };
    builder.branch_records(BranchRecords {
        switch: Some(BranchSwitch::Vmcb),
        freeze_switch: FREEZE_LBR.when(freezes(spec)),
        frozen_bit: LBR_FROZEN.when(freezes(spec)),
        ..BranchRecords::NONE
    });
    let register = |address, slot, format: &'static Format, in_vmcb| {
        let rule = BitRule::dropping(Field::union(format.fields));
        Run { in_vmcb, passes: Passes::Both, ..Run::new(Register(address), slot, format, rule) }
    };
    let entries = |address, slot, format: &'static Format, in_vmcb| Run {
        count: shape.layout as u8,
        stride: 2,
        rule: BitRule::address(ADDRESS_WIDTH, Field::union(format.fields)),
        ..register(address, slot, format, in_vmcb)
    };
    let control = register(0xc000_010f, Slot::CONTROL, &CONTROL, 0x698);
    let mut declare = |run| builder.run(Facilities::LBR, run);
    // Its other bits start features that are not offered, so writes trap.
    declare(Run {
        passes: Passes::Reads,
        active: ENABLE.mask,
        rule: control.rule.strict(),
        ..control
    });
    declare(register(0xc000_010e, Slot::FILTER, &FILTER, 0xb70));
    declare(entries(0xc001_0300, Slot::FROM, &FROM, 0xa70));
    declare(entries(0xc001_0301, Slot::TO, &TO, 0xa78));
}
