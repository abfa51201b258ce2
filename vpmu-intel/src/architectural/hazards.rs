//! The events that reach beyond the thread that counts them.

use vpmu_core::Event;
use vpmu_core::vendor::{Errata, Spec};

use super::features::{
    CROSS_CORE_EVENTS, SHARED_OFFCORE, SHARED_PORT_EVENTS, SIBLING_CORRUPTION, SIBLING_EVENTS,
};

/// Event codes, the unit-mask bits with which they see the sibling thread, and where they do.
const SEES_SIBLING: [(u16, u16, Errata); 4] = [
    // Operations executed by the whole core, or on its shared ports.
    (0xb1, 0x02, SIBLING_EVENTS),
    (0xb1, 0x1c, SHARED_PORT_EVENTS),
    // Cycles while only one thread is active, and cycles shared out among the active threads.
    (0x3c, 0x0a, SIBLING_EVENTS),
    (0xec, 0x02, SIBLING_EVENTS),
];

pub fn withheld(spec: &Spec, Event { code, unit_mask }: Event) -> Option<&'static str> {
    const ALL_CORES: u16 = 0xc0;
    const ALL_AGENTS: u16 = 0x20;
    let (cache, bus) = ((0x20..=0x3f).contains(&code), (0x60..=0x7f).contains(&code));
    let all_cores = (cache || bus) && unit_mask & ALL_CORES == ALL_CORES;
    if spec.suffers(CROSS_CORE_EVENTS) && (all_cores || (bus && unit_mask & ALL_AGENTS != 0)) {
        Some("it counts other cores or bus agents")
    } else {
        let shared = spec.suffers(SHARED_OFFCORE) && matches!(code, 0xb7 | 0xbb);
        shared.then_some("its filter register is shared with another thread or core")
    }
}

pub fn to_sibling(spec: &Spec, Event { code, unit_mask }: Event) -> Option<&'static str> {
    let sees_sibling = |&(own, bits, errata): &(u16, u16, Errata)| {
        own == code && unit_mask & bits != 0 && spec.suffers(errata)
    };
    if spec.suffers(SIBLING_CORRUPTION) && (0xd0..=0xd3).contains(&code) {
        Some("it corrupts the sibling thread's counts")
    } else {
        SEES_SIBLING.iter().any(sees_sibling).then_some("it sees the sibling thread")
    }
}
