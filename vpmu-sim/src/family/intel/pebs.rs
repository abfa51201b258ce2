//! Adaptive PEBS: when a counter asks for a record, and how that reaches the debug store.

use arrayvec::ArrayVec;

use super::generation::Generation;
use super::layout::{
    DATA_CONFIG, DS_AREA, Extension, FIXED, FIXED_CONTROL, FixedControl, PEBS_ENABLE, global,
    global_bits,
};
use super::select;
use crate::branch::DEEPEST;
use crate::event::Occurrence;
use crate::family::msr::debugctl;
use crate::pmu::Pmu;
use crate::processor::{Vendor, feature};
use crate::registers::{Registers, Slot};
use crate::set::{Counters, low_bits, members, set_of};
use crate::{EptViolation, LOAD_LATENCY, Memory, MemoryFault, Operation, Processor};

/// The bits of MSR_PEBS_DATA_CFG.
pub(crate) mod group {
    pub const MEMORY: u64 = 1 << 0;
    pub const REGISTERS: u64 = 1 << 1;
    pub const XMM: u64 = 1 << 2;
    pub const BRANCHES: u64 = 1 << 3;
    /// How many branch records, less one.
    pub const BRANCH_COUNT: u64 = 0xff << 24;
    /// From format 6: copies of the counters, of the metrics, and the choice of counters.
    pub const COUNTERS: u64 = 0b11 << 4 | 0xff_ffff << 32;
}

/// Offsets into the management area.
mod area {
    pub const INDEX: u64 = 0x28;
    pub const END: u64 = 0x30;
    pub const THRESHOLD: u64 = 0x38;
    pub const RELOAD_VALUES: u64 = 0x40;
}

/// A record with all four groups.
const MOST_WORDS: usize = 4 + 4 + 18 + 32 + 3 * DEEPEST;
/// The data source of a load that hits in the L3 and snoops nobody.
const L3_HIT: u64 = 4;
/// The data source of a store that hits in the L1.
const L1_HIT: u64 = 1;
/// The event that Golden Cove needs beside a load-latency event, to tell the data source.
const AUXILIARY_LOADS: u64 = 0x8203;

// In IA32_PERF_CAPABILITIES.
const FORMAT_SHIFT: u32 = 8;
const BASELINE: u64 = 1 << 14;

/// The PEBS bits that a model has in IA32_PERF_CAPABILITIES, from Ice Lake and Tremont on.
pub(crate) fn usual_capabilities(processor: &Processor) -> u64 {
    use Generation::*;
    const FOLLOWS_AND_HAS_REGISTERS: u64 = 0b11 << 6;
    let format = match (Generation::of(processor), processor.model()) {
        (IceLake | Tremont | Gracemont, _) | (GoldenCove, 0x8f | 0xcf) => 4,
        (HybridCove, 0x97 | 0x9a | 0xb7 | 0xba | 0xbf | 0xd7) => 4,
        (LionCove, _) | (Crestmont, 0xbd | 0xc5 | 0xc6) | (Darkmont, 0xdd) => 6,
        (GoldenCove | HybridCove | Crestmont, _) => 5,
        _ => return 0,
    };
    FOLLOWS_AND_HAS_REGISTERS | format << FORMAT_SHIFT | BASELINE
}

/// Why a record was not made.
enum Failure {
    Lost,
    Exit(EptViolation),
}

/// What PEBS holds that no register shows.
#[derive(Clone, Debug)]
pub(crate) struct Pebs {
    pub format: u64,
    /// Whether a record survives an EPT violation. Without that no guest may have PEBS.
    pub is_ept_friendly: bool,
    /// From Golden Cove the latency has two fields.
    splits_latency: bool,
    needs_auxiliary_loads: bool,
    /// The counters that have overflowed, and have had no record for it.
    pub armed: Counters,
    /// Those of them that counted the latest event.
    pub due: Counters,
}

impl Pebs {
    pub const ENABLE: Slot = PEBS_ENABLE;
    pub const DS_AREA: Slot = DS_AREA;
    pub const DATA_CONFIG: Slot = DATA_CONFIG;

    pub fn of(processor: &Processor) -> Option<Self> {
        let capabilities = processor.perf_capabilities();
        let (format, generation) = (capabilities >> FORMAT_SHIFT & 0xf, Generation::of(processor));
        let is_there = processor.vendor() == Vendor::Intel
            && processor.has(feature::DEBUG_STORE)
            && capabilities & BASELINE != 0
            && (4..=6).contains(&format);
        let is_early = matches!(generation, Generation::IceLake | Generation::Tremont);
        let is_later = format >= 5 || !is_early && generation != Generation::Other;
        is_there.then_some(Self {
            format,
            is_ept_friendly: is_later || matches!(processor.model(), 0x6a | 0x6c),
            splits_latency: !is_early,
            needs_auxiliary_loads: matches!(
                generation,
                Generation::GoldenCove | Generation::HybridCove
            ),
            armed: 0,
            due: 0,
        })
    }

    /// The counters that have their bit in IA32_PEBS_ENABLE.
    pub fn enabled(registers: &Registers) -> Counters {
        (registers[PEBS_ENABLE] & 0xffff | registers[PEBS_ENABLE] >> 32 << FIXED) as Counters
    }

    /// Those of them that are set to count.
    pub fn set_up(registers: &Registers) -> Counters {
        let is_set_up = |counter| match counter {
            ..FIXED => select(registers, counter).enable(),
            _ => registers[FIXED_CONTROL] & FixedControl::BOTH_RINGS.placed(counter) != 0,
        };
        set_of(members(Self::enabled(registers)).filter(|&n| is_set_up(n)))
    }

    /// Those of these that the global control lets count.
    pub fn running(registers: &Registers) -> Counters {
        let is_let =
            |counter: usize| registers[Slot::GLOBAL_CONTROL] & global_bits(1 << counter) != 0;
        set_of(members(Self::set_up(registers)).filter(|&n| is_let(n)))
    }

    /// The groups in a record for `counters`, with the count of branch records.
    pub fn groups(registers: &Registers, counters: Counters) -> u64 {
        let is_adaptive = |counter| match counter {
            ..FIXED => Extension::from_bits(registers[Slot::control(counter)]).adaptive_pebs(),
            _ => registers[FIXED_CONTROL] >> (32 + FixedControl::shift(counter)) & 1 != 0,
        };
        if members(counters).any(is_adaptive) { registers[DATA_CONFIG] } else { 0 }
    }

    /// The events until the next record, and the counters that it is for.
    pub fn next(&self, pmu: &Pmu, occurrence: &Occurrence) -> Option<(u64, Counters)> {
        let counters = pmu.counting(occurrence) & Self::enabled(&pmu.registers);
        let until = |counter: usize| match self.armed >> counter & 1 {
            0 => pmu.rules().room(&pmu.registers, counter).saturating_add(1),
            _ => 1,
        };
        let events = members(counters).map(until).min()?;
        Some((events, set_of(members(counters).filter(|&counter| until(counter) == events))))
    }

    /// A counter forgets its overflow when it is rewritten, or loses its enable bit.
    pub fn written(&mut self, registers: &Registers, slot: Slot) {
        self.armed &= Self::enabled(registers) & !slot.as_count().map_or(0, |counter| 1 << counter);
    }

    /// Makes the record that is due, and says whether that reached the threshold. `branch` gives
    /// the branch record of each age.
    pub fn take_sample(
        &mut self,
        pmu: &mut Pmu,
        operation: &Operation,
        branch: impl FnMut(usize) -> [u64; 3],
        memory: &mut dyn Memory,
    ) -> Result<bool, EptViolation> {
        let counters = core::mem::take(&mut self.due);
        let record = self.record(pmu, counters, operation, branch);
        let interrupts = match self.append(pmu, counters, &record, memory) {
            Ok(interrupts) => interrupts,
            Err(Failure::Lost) => false,
            Err(Failure::Exit(violation)) => return Err(violation),
        };
        self.armed &= !counters;
        if interrupts {
            let freezes = pmu.registers[Slot::DEBUGCTL] & debugctl::FREEZE_ON_PMI != 0;
            let frozen = if freezes { global::COUNTERS_FROZEN } else { 0 };
            pmu.registers.set_bits(Slot::STATUS, global::DS_BUFFER | frozen);
        }
        Ok(interrupts)
    }

    fn record(
        &self,
        pmu: &Pmu,
        counters: Counters,
        operation: &Operation,
        branch: impl FnMut(usize) -> [u64; 3],
    ) -> ArrayVec<u64, MOST_WORDS> {
        let mut groups = Self::groups(&pmu.registers, counters) & !group::COUNTERS;
        let mut record = ArrayVec::new();
        record.extend([0, operation.ip, global_bits(counters), operation.tsc]);
        if groups & group::MEMORY != 0 {
            record.extend(self.memory_group(pmu, operation));
        }
        if groups & group::REGISTERS != 0 {
            record.extend([operation.flags, operation.next_ip]);
            record.extend(operation.registers);
        }
        if groups & group::XMM != 0 {
            record.extend([0; 32]);
        }
        if groups & group::BRANCHES != 0 {
            // The field's top three bits would ask for more records than there are.
            groups &= !(0xe0 << 24);
            record.extend((0..=(groups >> 24) as usize).flat_map(branch));
        }
        record[0] = (8 * record.len() as u64) << 48 | groups;
        record
    }

    /// The data's address, its source, the latency, and a word about transactions.
    fn memory_group(&self, pmu: &Pmu, operation: &Operation) -> [u64; 4] {
        let Some(access) = operation.access else { return [0; 4] };
        if access.is_store {
            return [access.address, L1_HIT, 0, 0];
        }
        let is_auxiliary = |n| pmu.registers[Slot::control(n)] & 0xffff == AUXILIARY_LOADS;
        let knows_source = !self.needs_auxiliary_loads
            || members(pmu.rules().general_counters()).any(is_auxiliary);
        let latency = u64::from(LOAD_LATENCY);
        let in_cache = if self.splits_latency { latency << 32 } else { 0 };
        [access.address, if knows_source { L3_HIT } else { 0 }, in_cache | latency, 0]
    }

    /// Nothing that counts has changed until the index is written, so a fault can come anywhere.
    fn append(
        &self,
        pmu: &mut Pmu,
        counters: Counters,
        record: &[u64],
        memory: &mut dyn Memory,
    ) -> Result<bool, Failure> {
        let failure = |address, is_write| {
            move |fault| match fault {
                MemoryFault::Page => Failure::Lost,
                MemoryFault::Ept => Failure::Exit(EptViolation { address, is_write }),
            }
        };
        let field = |offset| pmu.registers[DS_AREA].wrapping_add(offset);
        let mut read = |offset| memory.read(field(offset)).map_err(failure(field(offset), false));
        let (index, end, threshold) =
            (read(area::INDEX)?, read(area::END)?, read(area::THRESHOLD)?);
        // A full buffer takes no record, and the counter is not reloaded.
        let next = index.checked_add(8 * record.len() as u64).filter(|&next| next <= end);
        let next = next.ok_or(Failure::Lost)?;
        let mut reloads = ArrayVec::<_, 32>::new();
        for counter in members(counters) {
            reloads.push((counter, read(self.reload_offset(counter))?));
        }
        let words = (index..next).step_by(8).zip(record.iter().copied());
        for (address, value) in words.chain([(field(area::INDEX), next)]) {
            memory.write(address, value).map_err(failure(address, true))?;
        }
        for (counter, value) in reloads {
            pmu.registers.set(Slot::count(counter), value & low_bits(pmu.rules().width(counter)));
            pmu.registers.moved(counter, false);
            // A counter that interrupts for itself keeps its flag for the handler.
            if !pmu.rules().interrupts(&pmu.registers, counter) {
                let status = pmu.registers[Slot::STATUS] & !global_bits(1 << counter);
                pmu.registers.set(Slot::STATUS, status);
            }
        }
        Ok(next >= threshold)
    }

    fn reload_offset(&self, counter: usize) -> u64 {
        let general = if self.format >= 5 { 32 } else { 8 };
        let position = if counter < FIXED { counter } else { general + counter - FIXED };
        area::RELOAD_VALUES + 8 * position as u64
    }
}
