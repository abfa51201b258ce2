//! Intel's branch records: the legacy kind from Haswell and Goldmont on, and the architectural kind.

use vpmu_core::vendor::{
    BitRule, BranchRecords, BranchSwitch, Builder, CpuidFlag, CpuidQuery, Field, Format, Passes,
    Processor, Run, Shape, Slot, Spec,
};
use vpmu_core::{Facilities, NotOffered, Register};

use super::features::{LINEAR_BRANCH_ADDRESSES, TRANSACTIONS};
use super::{generations, registers as reg};
use crate::shared::LBR;

pub const LEAF: u32 = 0x1c;
const HAS_ARCHITECTURAL: CpuidFlag = CpuidFlag::edx(7, 19).in_subleaf(0);
const MAY_CLEAR_IN_C_STATE: CpuidFlag = CpuidFlag::eax(LEAF, 30);
const HAS_LINEAR_ADDRESSES: CpuidFlag = CpuidFlag::eax(LEAF, 31);

/// XRSTORS can start recording with no WRMSR. Embedders take the bits that a guest may set in
/// IA32_XSS from subleaf 1.
pub const STATE_LEAF: u32 = 0xd;
pub const STATE: u32 = 15;
const HAS_STATE: CpuidFlag = CpuidFlag::ecx(STATE_LEAF, STATE).in_subleaf(1);
const HAS_XSAVES: Field = Field::bit("XSAVES", 3);

// A shape's layout is the format in PERF_CAPABILITIES, which is one of these or of the next three.
const ARCHITECTURAL: u32 = 0x3f;
/// The flags of TSX and misprediction are in FROM, and there are 16 entries.
pub const FLAGS_IN_FROM: u32 = 4;
/// Misprediction is in FROM, and cycles are in TO.
pub const CYCLES_IN_TO: u32 = 6;
/// Both are in INFO.
pub const WITH_INFO: &[u32] = &[5, 7];

// A shape's options. PEBS has the first too.
pub const FIVE_LEVELS: Field = Field::bit("57-bit addresses", 0);
const DEPTHS: Field = Field::bits("leaf 0x1c EAX", 11, 8);
const FILTERS: Field = Field::bits("leaf 0x1c EBX", 18, 16);
const DETAILS: Field = Field::bits("leaf 0x1c ECX", 22, 20);
/// The greatest depth's bit, which decides the size of the state. Unlike hosts then share none.
const XSAVE_DEPTH: Field = Field::bits("depth of the XSAVES state", 27, 24);

const MISPREDICTED: Field = Field::bit("mispredicted", 63);
const IN_TRANSACTION: Field = Field::bit("in a transaction", 62);
const ABORTED: Field = Field::bit("aborted", 61);
const CYCLES_VALID: Field = Field::bit("cycles valid", 60);
const KIND: Field = Field::bits("kind", 59, 56);
const CYCLES: Field = Field::bits("cycles", 15, 0);
const TSX_FLAGS: u64 = IN_TRANSACTION.mask | ABORTED.mask;
const HIGH_CYCLES: Field = Field::bits("cycles", 63, 48);

const fn holding_address(name: &'static str, flags: &'static [Field]) -> Format {
    Format { other_bits: "the address is not sign-extended", ..Format::new(name, flags) }
}

static SELECT: Format = Format::new("MSR_LBR_SELECT", &BranchRecords::FILTER_FIELDS);
static TOP: Format = Format::new("MSR_LASTBRANCH_TOS", &[]);
static FROM: Format = holding_address("MSR_LASTBRANCH_FROM_IP_", &[]);
static FLAGGED_FROM: Format = holding_address(FROM.name, &[MISPREDICTED]);
static TSX_FROM: Format = holding_address(FROM.name, &[ABORTED, IN_TRANSACTION, MISPREDICTED]);
static TO: Format = holding_address("MSR_LASTBRANCH_TO_IP_", &[]);
static TIMED_TO: Format = holding_address(TO.name, &[HIGH_CYCLES]);
static INFO: Format =
    Format::new("MSR_LBR_INFO_", &[CYCLES, ABORTED, IN_TRANSACTION, MISPREDICTED]);
static LAST_FROM: Format = holding_address("IA32_LER_FROM_IP", &[]);
static LAST_TO: Format = holding_address("IA32_LER_TO_IP", &[]);

const ENABLE: Field = Field::bit("LBREn", 0);
const RINGS: [Field; 2] = [Field::bit("OS", 1), Field::bit("USR", 2)];
const CALL_STACK: Field = Field::bit("call stack", 3);
const KINDS: Field = Field::bits("kinds", 22, 16);
static CONTROL: Format = Format::new(
    "IA32_LBR_CTL",
    &[
        ENABLE,
        RINGS[0],
        RINGS[1],
        CALL_STACK,
        Field::bit("conditional", 16),
        Field::bit("direct jump", 17),
        Field::bit("indirect jump", 18),
        Field::bit("direct call", 19),
        Field::bit("indirect call", 20),
        Field::bit("return", 21),
        Field::bit("other", 22),
    ],
);
static DEPTH: Format = Format::new("IA32_LBR_DEPTH", &[]);
const INFO_FIELDS: &[Field] = &[CYCLES, KIND, CYCLES_VALID, ABORTED, IN_TRANSACTION, MISPREDICTED];
static NEW_FROM: Format = holding_address("IA32_LBR_FROM_IP_", &[]);
static NEW_TO: Format = holding_address("IA32_LBR_TO_IP_", &[]);
static NEW_INFO: Format = Format::new("IA32_LBR_INFO_", INFO_FIELDS);
static LAST_INFO: Format = Format::new("IA32_LER_INFO", INFO_FIELDS);

/// The option for the width of linear addresses.
pub fn address_option(processor: &Processor<'_>) -> u32 {
    const LINEAR_BITS: Field = Field::bits("linear address bits", 15, 8);
    FIVE_LEVELS.when(LINEAR_BITS.get(processor.leaf(0x8000_0008, 0).eax.into()) >= 57) as u32
}

pub fn address_width(shape: Shape) -> u8 {
    if FIVE_LEVELS.is_set(shape.options.into()) { 57 } else { 48 }
}

/// `capabilities` is PERF_CAPABILITIES.
pub fn detect(
    processor: &Processor<'_>,
    spec: &mut Spec,
    capabilities: u64,
) -> Result<Shape, NotOffered> {
    let options = address_option(processor);
    if processor.has(HAS_ARCHITECTURAL) {
        let leaf = processor.leaf(LEAF, 0);
        let greatest = (leaf.eax as u8).checked_ilog2().map_or(0, |bit| 1 << bit);
        let own = DEPTHS.put(leaf.eax.into())
            | FILTERS.put(leaf.ebx.into())
            | DETAILS.put(leaf.ecx.into())
            | XSAVE_DEPTH.put(if processor.has(HAS_STATE) { greatest } else { 0 });
        spec.host_features |= LINEAR_BRANCH_ADDRESSES.only_if(processor.has(HAS_LINEAR_ADDRESSES));
        return Ok(Shape { layout: ARCHITECTURAL, options: options | own as u32 });
    }
    // A guest finds the depth and the addresses by its model number, so the format must suit that.
    let layout = reg::CAPABILITY_LBR_FORMAT.get(capabilities) as u32;
    match generations::core(spec).record_formats {
        _ if spec.on_every_core.is_some() => Err(NotOffered::Unlike),
        formats if formats.contains(&layout) => Ok(Shape { layout, options }),
        _ if (1..FLAGS_IN_FROM).contains(&layout) => Err(NotOffered::OldRecords),
        [] => Err(NotOffered::Absent),
        _ => Err(NotOffered::UnknownFormat),
    }
}

/// Withdraws architectural records of which levelling has left no depth.
pub fn normalize(spec: &mut Spec) {
    let has_no_depth = |it: Shape| it.layout == ARCHITECTURAL && !DEPTHS.is_set(it.options.into());
    if spec.offers.shape(Facilities::LBR).is_ok_and(has_no_depth) || spec.version < 2 {
        spec.offers.withdraw(Facilities::LBR, NotOffered::Unlike);
    }
}

fn architectural(spec: &Spec) -> Option<Shape> {
    spec.offers.shown(Facilities::LBR).filter(|shape| shape.layout == ARCHITECTURAL)
}

pub fn is_architectural(spec: &Spec) -> bool {
    architectural(spec).is_some()
}

/// The bit of DEBUGCTL that starts recording, if that is how the guest's records start.
pub fn debug_enable(spec: &Spec) -> u64 {
    LBR.when(spec.offers.shown(Facilities::LBR).is_some() && !is_architectural(spec))
}

/// Their bits of PERF_CAPABILITIES.
pub fn capabilities(spec: &Spec) -> u64 {
    let format = spec.offers.shown(Facilities::LBR).map_or(0, |shape| shape.layout);
    reg::CAPABILITY_LBR_FORMAT.put(format.into())
}

/// The entries at the greatest of `depths`.
fn greatest(depths: u64) -> u8 {
    (u64::BITS.wrapping_sub(depths.leading_zeros()) << 3) as u8
}

pub fn edit_cpuid(spec: &Spec, query: &mut CpuidQuery<'_>) {
    let is_shown = is_architectural(spec);
    let options = architectural(spec).map_or(0, |shape| shape.options.into());
    let has_state = XSAVE_DEPTH.is_set(options);
    match (query.leaf, query.subleaf) {
        (LEAF, _) => {
            let [eax, ebx, ecx] = [DEPTHS, FILTERS, DETAILS].map(|it| it.get(options) as u32);
            *query.answer = [eax, ebx, ecx, 0].into();
        }
        (STATE_LEAF, STATE) => {
            // Five words, and three for each entry. It is a supervisor's state.
            let entries = u32::from(greatest(XSAVE_DEPTH.get(options)));
            let bytes = entries.wrapping_mul(24).wrapping_add(40);
            *query.answer = if has_state { [bytes, 0, 1, 0] } else { [0; 4] }.into();
        }
        _ => {}
    }
    query.set(HAS_ARCHITECTURAL, is_shown);
    query.set(MAY_CLEAR_IN_C_STATE, is_shown);
    query.set(HAS_LINEAR_ADDRESSES, is_shown && spec.host_has(LINEAR_BRANCH_ADDRESSES));
    query.set(HAS_STATE, has_state && HAS_XSAVES.is_set(query.answer.eax.into()));
}

#[inline(never)]
pub fn build(spec: &Spec, builder: &mut Builder<'_>) {
    let Some(shape) = spec.offers.shown(Facilities::LBR) else { return };
    let (options, is_architectural) = (shape.options.into(), shape.layout == ARCHITECTURAL);
    builder.branch_records(BranchRecords {
        switch: Some(match is_architectural {
            true => BranchSwitch::Vmcs,
            false => BranchSwitch::DebugControl(LBR.mask),
        }),
        freeze_switch: reg::FREEZE_LBR.mask,
        frozen_bit: reg::LBR_FROZEN.when(spec.version >= 4),
        depths: DEPTHS.get(options) as u8,
        has_xsave: XSAVE_DEPTH.is_set(options),
    });
    let declare = |run| builder.run(Facilities::LBR, run);
    match is_architectural {
        true => declare_architectural(shape, declare),
        false => declare_legacy(spec, shape, declare),
    }
}

fn entries(first: u32, count: u8, slot: Slot, format: &'static Format, rule: BitRule) -> Run {
    Run { count, passes: Passes::Both, ..Run::new(Register(first), slot, format, rule) }
}

fn declare_legacy(spec: &Spec, shape: Shape, mut declare: impl FnMut(Run)) {
    let width = address_width(shape).into();
    let address = |flags| BitRule::address(width, flags).strict();
    let tsx_flags = if spec.has(TRANSACTIONS) { TSX_FLAGS } else { 0 };
    // Without TSX, format 4 reads those flags as zero, and faults unless they are written as the
    // sign (erratum HSM182 and its kin).
    let unreadable = if shape.layout == FLAGS_IN_FROM { TSX_FLAGS & !tsx_flags } else { 0 };
    let (depth, from, to) = match shape.layout {
        FLAGS_IN_FROM => {
            let rule = BitRule { unreadable, ..address(MISPREDICTED.mask | tsx_flags) };
            (16, (&TSX_FROM, rule), (&TO, address(0)))
        }
        CYCLES_IN_TO => (
            32,
            (&FLAGGED_FROM, address(MISPREDICTED.mask)),
            (&TIMED_TO, address(HIGH_CYCLES.mask)),
        ),
        _ => (32, (&FROM, address(0)), (&TO, address(0))),
    };
    let info = BitRule {
        faulting: !TSX_FLAGS,
        ..BitRule::dropping(MISPREDICTED.mask | tsx_flags | CYCLES.mask)
    };
    let only = |bits| BitRule::dropping(bits).strict();
    declare(Run::new(Register(0x1c8), Slot::FILTER, &SELECT, only(Field::union(SELECT.fields))));
    declare(entries(0x1c9, 1, Slot::TOP, &TOP, only(u64::from(depth).wrapping_sub(1))));
    declare(entries(0x680, depth, Slot::FROM, from.0, from.1));
    declare(entries(0x6c0, depth, Slot::TO, to.0, to.1));
    if WITH_INFO.contains(&shape.layout) {
        declare(entries(0xdc0, depth, Slot::INFO, &INFO, info));
    }
    // These two trap, since errata make their high bits read wrong (BDF93 and its kin).
    let last_from = BitRule { unreadable, ..address(0) };
    declare(Run::new(Register(0x1dd), Slot::LAST_FROM, &LAST_FROM, last_from));
    declare(Run::new(Register(0x1de), Slot::LAST_TO, &LAST_TO, address(0)));
}

fn declare_architectural(shape: Shape, mut declare: impl FnMut(Run)) {
    const BY_RING: Field = Field::bit("filters by ring", 0);
    const BY_KIND: Field = Field::bit("filters by kind", 1);
    const HAS_CALL_STACK: Field = Field::bit("call-stack mode", 2);
    let (depth, filters) =
        (greatest(DEPTHS.get(shape.options.into())), FILTERS.get(shape.options.into()));
    let control_bits = ENABLE.mask
        | if BY_RING.is_set(filters) { Field::union(&RINGS) } else { 0 }
        | KINDS.when(BY_KIND.is_set(filters))
        | CALL_STACK.when(HAS_CALL_STACK.is_set(filters));
    let control =
        entries(0x14ce, 1, Slot::CONTROL, &CONTROL, BitRule::dropping(control_bits).strict());
    let address = BitRule::address(address_width(shape).into(), 0);
    let info = BitRule::dropping(Field::union(INFO_FIELDS));
    declare(Run { active: ENABLE.mask, ..control });
    declare(Run::new(Register(0x14cf), Slot::DEPTH, &DEPTH, BitRule::dropping(u64::MAX)));
    declare(entries(0x1500, depth, Slot::FROM, &NEW_FROM, address));
    declare(entries(0x1600, depth, Slot::TO, &NEW_TO, address));
    declare(entries(0x1200, depth, Slot::INFO, &NEW_INFO, info));
    declare(Run::new(Register(0x1dd), Slot::LAST_FROM, &LAST_FROM, address));
    declare(Run::new(Register(0x1de), Slot::LAST_TO, &LAST_TO, address));
    declare(Run::new(Register(0x1e0), Slot::LAST_INFO, &LAST_INFO, info));
}
