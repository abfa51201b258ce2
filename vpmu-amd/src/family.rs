//! AMD's rules.

use vpmu_core::vendor::{
    Builder, ControlId, Controls, CpuidQuery, Errata, EventSelect, EventTable, Family, Features,
    Generation, HostFeatures, Program, Rdpmc, Setting, Settings, Spec,
};
use vpmu_core::{
    CounterId, CounterSet, Event, Facilities, NamedEvent, NotOffered, Register, Request,
};

use crate::registers::{CORE_COUNTERS, EVENT_HIGH, LEGACY_COUNTERS};
use crate::{build, cpuid, generations, ibs, raw_events};

/// Twelve-bit events, GuestOnly and HostOnly.
pub const EXTENDED_SELECTS: Features = Features(1 << 0);
pub const SIX_COUNTERS: Features = Features(1 << 1);
pub const PERFMON_V2: Features = Features(1 << 2);
/// Two counters can be joined for an event that exceeds 15 a cycle.
pub const PAIRS: Features = Features(1 << 3);

pub const NORTHBRIDGE_EVENTS: Errata = Errata(1 << 0);
pub const SHARED_COUNTERS: Errata = Errata(1 << 1);
pub const BULLDOZER_LIMITS: Errata = Errata(1 << 2);
pub const UNLISTED_COUNTERS: Errata = Errata(1 << 3);
pub const SIBLING_EVENTS: Errata = Errata(1 << 4);

/// DEBUGCTL has the bit that traps on a bus lock.
pub const BUS_LOCK_TRAP: HostFeatures = HostFeatures(1 << 0);

/// Zen's event codes, and the unit-mask bits with which they see the sibling thread.
const SEES_SIBLING: [(u16, u16); 3] = [
    // Cycles that both threads spend waiting for the L2 cache's fills.
    (0x062, 0x01),
    // Cycles in which retirement chose the other thread, and dispatch slots that it was granted.
    (0x0d6, 0x10),
    (0x1a0, 0x60),
];

/// The bits that all of the northbridge's event codes have.
const NORTHBRIDGE: u16 = 0xe0;
/// The event that joins an odd counter to the one before it.
const MERGE: u16 = 0xfff;
/// Floating-point operations, which need such a pair.
const LARGE_INCREMENT: u16 = 0x003;

pub struct Amd;

/// Family 15h ties many events to one half of the counters.
fn is_misplaced(spec: &Spec, counter: CounterId, code: u16) -> bool {
    spec.suffers(BULLDOZER_LIMITS)
        && match code as u8 {
            0x03 => counter.0 != 3,
            0x00..=0x1f => counter.0 < 3,
            0x60..=0x9f | 0xd0..=0xda => counter.0 >= 3,
            _ => false,
        }
}

impl Family for Amd {
    fn name(&self) -> &'static str {
        "AMD"
    }

    fn tag(&self) -> [u8; 4] {
        *b"AMDK"
    }

    fn feature_names(&self) -> &'static [(Features, &'static str)] {
        &[
            (EXTENDED_SELECTS, "guest-only"),
            (SIX_COUNTERS, "core-counters"),
            (PERFMON_V2, "perfmon-v2"),
            (PAIRS, "counter-pairs"),
        ]
    }

    fn errata_names(&self) -> &'static [(Errata, &'static str)] {
        &[
            (NORTHBRIDGE_EVENTS, "northbridge-events"),
            (SHARED_COUNTERS, "shared-counters"),
            (SIBLING_EVENTS, "sibling-events"),
            (BULLDOZER_LIMITS, "event-placement"),
            (UNLISTED_COUNTERS, "unlisted-counters"),
        ]
    }

    fn generation(&self, spec: &Spec) -> Generation {
        generations::identify(spec.signature, false).0
    }

    fn normalize(&self, spec: &mut Spec) {
        // Without PerfMonV2, CPUID can say six or four and nothing else.
        let mut count = spec.general.0.trailing_ones();
        if !spec.has(PERFMON_V2) && count < CORE_COUNTERS.into() {
            spec.features -= SIX_COUNTERS;
            count = if count < LEGACY_COUNTERS.into() { 0 } else { LEGACY_COUNTERS.into() };
        }
        spec.general = CounterSet::first(count);
        // The leaf and the status bit of branch records are PerfMonV2's.
        if !spec.has(PERFMON_V2) {
            spec.offers.withdraw(Facilities::LBR, NotOffered::Absent);
        }

        // Family 15h counts cycles on only some counters, which only its own guests know.
        let guest_knows =
            spec.signature.family() == generations::BULLDOZER && spec.has(SIX_COUNTERS);
        if spec.generation == Generation::Mixed && spec.suffers(BULLDOZER_LIMITS) && !guest_knows {
            spec.events = spec.events.without(NamedEvent::Cycles);
        }
    }

    fn build(&self, spec: &Spec, builder: &mut Builder<'_>) {
        build::build(spec, builder);
    }

    fn program(&self, spec: &Spec, controls: Controls<'_>, counter: CounterId) -> Program {
        let select = controls.get(ControlId(counter.0));
        let program = EventSelect(select).program(Event::new(EVENT_HIGH.get(select) as u16, 0));
        if program.event.code == MERGE && spec.has(PAIRS) {
            let joined = counter.0 & 1 == 1 && program.has(Program::ENABLED);
            return program.with(Program::AUXILIARY, true).with(Program::EXTENDS_PREVIOUS, joined);
        }
        let misplaced = is_misplaced(spec, counter, program.event.code);
        if misplaced { program.with(Program::RINGS, false) } else { program }
    }

    fn encode(&self, spec: &Spec, counter: CounterId, request: &Request) -> Option<Settings> {
        let high_code = spec.has(EXTENDED_SELECTS).then_some(EVENT_HIGH);
        let EventSelect(select) = EventSelect::encode(request, high_code, None)?;
        let code = request.event.code;
        let needs_pair = spec.has(PAIRS) && matches!(code, MERGE | LARGE_INCREMENT);
        // From family 15h on, the northbridge's events have counters of their own.
        let elsewhere = spec.suffers(BULLDOZER_LIMITS) && code & NORTHBRIDGE == NORTHBRIDGE;
        let misplaced = elsewhere || is_misplaced(spec, counter, code);
        (!needs_pair && !misplaced).then(|| Setting::whole(ControlId(counter.0), select).alone())
    }

    fn event(&self, _: &Spec, named: NamedEvent) -> Option<Event> {
        let code = match named {
            NamedEvent::Cycles => 0x76,
            NamedEvent::Instructions => 0xc0,
            NamedEvent::Branches => 0xc2,
            NamedEvent::BranchMisses => 0xc3,
            NamedEvent::ConditionalBranches => 0xd1,
            _ => return None,
        };
        Some(Event::new(code, 0))
    }

    fn event_table(&self) -> Option<&'static EventTable> {
        Some(&raw_events::TABLE)
    }

    fn withheld(&self, spec: &Spec, event: Event) -> Option<&'static str> {
        let node_wide = spec.suffers(NORTHBRIDGE_EVENTS) && event.code & NORTHBRIDGE == NORTHBRIDGE;
        node_wide.then_some("it counts the whole node's northbridge")
    }

    fn sibling_hazard(&self, spec: &Spec, event: Event) -> Option<&'static str> {
        let sees = |&(code, bits): &(u16, u16)| code == event.code && event.unit_mask & bits != 0;
        (spec.suffers(SIBLING_EVENTS) && SEES_SIBLING.iter().any(sees))
            .then_some("it sees the sibling thread")
    }

    fn rdpmc(&self, _: &Spec, index: u32) -> Rdpmc {
        Rdpmc::counter_below(index, CORE_COUNTERS)
    }

    fn derive(&self, _: &Spec, _: Controls<'_>, register: Register) -> u64 {
        if register == ibs::IBSCTL { ibs::FIRST_EXTENDED_LVT } else { 0 }
    }

    fn cpuid_leaves(&self, spec: &Spec) -> &'static [(u32, u32)] {
        cpuid::leaves(spec)
    }

    fn edit_cpuid(&self, spec: &Spec, query: &mut CpuidQuery<'_>) {
        cpuid::edit(spec, query);
    }
}
