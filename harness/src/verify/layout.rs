//! The PMU that a device's CPUID promises, and how its family starts and stops counters.

use std::collections::BTreeMap;
use std::path::Path;

use vpmu_core::vendor::{EventSelect, Field, FixedControl, Target};
use vpmu_core::{CounterId, CounterSet, Event, Model, NamedEvent, Register, Request};
use vpmu_core::{CounterInfo, RegisterInfo};
use vpmu_sim::{self as sim, Machine, Ring};

use super::Device;
use crate::Problem;
use crate::dump::Leaves;
use crate::hypervisor::Host;
use crate::trace::{Leaf, MachineSetup};

pub const METRICS: Register = Register(0x329);
const CESR: Register = Register(0x11);
const CAPABILITIES: Register = Register(0x345);
const FIXED_CONTROL: Register = Register(0x38d);
const FIRST_CCCR: u32 = 0x360;
const LAST_CCCR: u32 = 0x371;

const SHOW_A_PMU: &str = "the hypervisor must show its guest one: `-cpu host,pmu=on` in QEMU, \
    `vpmu=on` in Xen, `vpmc.enable` in VMware, or in a cloud an instance type that has a PMU";

/// The bits of a control that matter to the machine's safety.
#[derive(Clone, Copy, Debug, Default)]
pub struct Switches {
    /// With none of these set, it starts no counter.
    pub running: u64,
    pub interrupting: u64,
    /// They drive a pin, or start another counter. Pin control has crashed hypervisors.
    pub hazardous: u64,
    pub any_thread: u64,
}

impl Switches {
    const SELECT: Self = Self {
        running: EventSelect::ENABLE.mask,
        interrupting: EventSelect::INTERRUPT.mask,
        hazardous: EventSelect::PIN_CONTROL.mask,
        any_thread: EventSelect::ANY_THREAD.mask,
    };
    const FIXED: Self = Self {
        running: (FixedControl::KERNEL.mask | FixedControl::USER.mask) * 0x1111_1111,
        interrupting: FixedControl::INTERRUPT.mask * 0x1111_1111,
        hazardous: 0,
        any_thread: FixedControl::ANY_THREAD.mask * 0x1111_1111,
    };
    const CESR: Self =
        Self { running: 0x00c0_00c0, interrupting: 0, hazardous: 0x0200_0200, any_thread: 0 };
    const CCCR: Self = Self {
        running: 1 << 12,
        interrupting: 0b11 << 26,
        hazardous: 1 << 11 | 1 << 25 | 1 << 30,
        any_thread: 0,
    };

    /// The bits that no check may set.
    pub fn forbidden(self) -> u64 {
        self.interrupting | self.hazardous
    }
}

pub struct Layout {
    /// The `machine` statement of a trace about it.
    pub setup: MachineSetup,
    pub processor: sim::Processor,
    /// The library's description, which gives addresses, names and event codes.
    pub model: Model,
    /// The counters' registers. Those of branch records and precise samples are not among them.
    pub registers: Vec<RegisterInfo>,
    counters: Vec<(CounterId, CounterInfo)>,
}

impl Layout {
    pub fn of(device: &mut dyn Device) -> Result<Self, Problem> {
        const HAS_CAPABILITIES: u32 = 1 << 15;
        const APIC_ID: Field = Field::bits("initial APIC ID", 31, 24);
        let leaves = Leaves::collect(|leaf, subleaf| device.cpuid(leaf, subleaf));
        let plain = Self::new(&leaves, 0)?;
        if let Some(why) = plain.model.no_pmu() {
            let problem = Problem::new(format_args!("there is no PMU to test: {why}"));
            return Err(if plain.is_virtual() { problem.suggest(SHOW_A_PMU) } else { problem });
        }
        // NetBurst's registers have bits for each thread, and the checks set those of the first.
        let is_second_thread = APIC_ID.get(device.cpuid(1, 0)[1].into()) % 2 == 1;
        if plain.is_netburst() && plain.processor.threads() == 2 && is_second_thread {
            return Err(Problem::new("this CPU is the second thread of a Pentium 4")
                .suggest("give --cpu its sibling, which has the same registers"));
        }
        match leaves.cpuid(1, 0)[2] & HAS_CAPABILITIES {
            0 => Ok(plain),
            _ => Self::new(&leaves, device.read(CAPABILITIES)?.unwrap_or(0)),
        }
    }

    fn new(leaves: &Leaves, capabilities: u64) -> Result<Self, Problem> {
        let setup = setup(leaves, capabilities);
        let host = Host::new(&setup, Path::new(""))?;
        let model = host.model();
        let is_counters = |info: &RegisterInfo| {
            model.shared_bits(info.register).is_none()
                && !matches!(info.target, Target::Constant | Target::Record)
        };
        let ids = (model.general_counters() | model.fixed_counters()).iter();
        Ok(Self {
            setup,
            processor: host.machine.processor(0),
            registers: model.registers().filter(is_counters).collect(),
            counters: ids.filter_map(|id| Some((id, model.counter(id)?))).collect(),
            model,
        })
    }

    pub fn is_virtual(&self) -> bool {
        self.processor.cpuid(1, 0)[2] >> 31 != 0
    }

    pub fn counters(&self) -> impl Iterator<Item = (CounterId, CounterInfo)> {
        self.counters.iter().copied()
    }

    /// Whether the library lists the erratum or hazard of this name.
    pub fn suffers(&self, erratum: &str) -> bool {
        self.model.errata().any(|name| name == erratum)
    }

    /// The first address of each count of `counters`, in their order.
    pub fn counts(&self, counters: CounterSet) -> Vec<Register> {
        self.counters().filter(|&(id, _)| counters.contains(id)).map(|it| it.1.count).collect()
    }

    /// The bits of `counters` in the global registers.
    pub fn global_bits(&self, counters: CounterSet) -> u64 {
        let own = self.counters().filter(|&(id, _)| counters.contains(id));
        own.fold(0, |bits, (_, info)| bits | info.global_bit)
    }

    pub fn info(&self, register: Register) -> Option<&RegisterInfo> {
        self.registers.iter().find(|info| info.register == register)
    }

    /// The first address that leads to `target`.
    pub fn find(&self, target: Target) -> Option<Register> {
        self.registers.iter().find(|info| info.target.state() == target).map(|info| info.register)
    }

    /// The switches of a control that starts counters; `None` for any other register.
    pub fn switches(&self, register: Register) -> Option<Switches> {
        let first = self.find(self.info(register)?.target)?;
        match register {
            FIXED_CONTROL => Some(Switches::FIXED),
            _ if self.counters().all(|(_, info)| info.control != first) => None,
            CESR => Some(Switches::CESR),
            Register(FIRST_CCCR..=LAST_CCCR) => Some(Switches::CCCR),
            _ => Some(Switches::SELECT),
        }
    }

    fn is_netburst(&self) -> bool {
        self.switches(Register(FIRST_CCCR)).is_some()
    }

    /// Whether `info` is a register that narrows events down, which CPUID does not promise.
    pub fn is_optional(&self, info: &RegisterInfo) -> bool {
        matches!(info.target, Target::Control(_))
            && self.switches(info.register).is_none()
            && !self.is_netburst()
    }

    /// The controls with which all of `counters` that can count `event` do so in `ring`, and those
    /// counters. None of them interrupts.
    pub fn program(&self, counters: CounterSet, event: NamedEvent, ring: Ring) -> Program {
        let mut program = Program::default();
        for (id, info) in self.counters().filter(|&(id, _)| counters.contains(id)) {
            for (register, value) in self.settings(id, info.control, event, ring) {
                *program.controls.entry(register).or_default() |= value;
                program.counters = program.counters.with(id, true);
            }
        }
        program
    }

    /// The same for any event in user mode, if a select of its own chooses it on each counter.
    pub fn raw_program(&self, counters: CounterSet, event: Event) -> Option<Program> {
        let mut program = Program { counters, controls: BTreeMap::new() };
        for (_, info) in self.counters().filter(|&(id, _)| counters.contains(id)) {
            let select = select(event, Ring::User)?;
            let is_select = self.switches(info.control)?.running == EventSelect::ENABLE.mask;
            // Where selects have no high bits of the code, those mean something else.
            if !is_select || self.model.selected_event(info.control, select) != Some(event) {
                return None;
            }
            program.controls.insert(info.control, select);
        }
        Some(program).filter(|_| !counters.is_empty())
    }

    fn settings(
        &self,
        id: CounterId,
        control: Register,
        named: NamedEvent,
        ring: Ring,
    ) -> Vec<(Register, u64)> {
        let user = ring == Ring::User;
        let Some(event) = self.model.event(named) else { return Vec::new() };
        match control {
            FIXED_CONTROL if self.model.fixed_event(id) == Some(named) => {
                let ring = if user { FixedControl::USER } else { FixedControl::KERNEL };
                vec![(control, FixedControl::part(id).put(ring.mask))]
            }
            FIXED_CONTROL => Vec::new(),
            CESR => {
                let half = u64::from(event.code) | if user { 0x80 } else { 0x40 };
                vec![(control, half << (16 * id.0))]
            }
            // These three count what CRU_ESCR0 selects. Its mask asks for tagged instructions too,
            // of which there are none, so they count only if one shared bit is enough.
            Register(0x36c | 0x36d | 0x370) if named == NamedEvent::Instructions => {
                const CRU_ESCR0: Register = Register(0x3b8);
                let escr = 0x02 << 25 | 0b11 << 9 | if user { 0b0100 } else { 0b1000 };
                vec![(CRU_ESCR0, escr), (control, 0b11 << 16 | 4 << 13 | Switches::CCCR.running)]
            }
            Register(FIRST_CCCR..=LAST_CCCR) => Vec::new(),
            _ => {
                // On the P6, the first select enables both counters.
                let is_p6 = self.model.version() == 0 && control == Register(0x187);
                let enable = is_p6.then_some((Register(0x186), EventSelect::ENABLE.mask));
                select(event, ring)
                    .map_or(Vec::new(), |it| enable.into_iter().chain([(control, it)]).collect())
            }
        }
    }
}

fn select(event: Event, ring: Ring) -> Option<u64> {
    const HIGH_CODE: Field = Field::bits("", 35, 32);
    const HIGH_UNIT_MASK: Field = Field::bits("", 47, 40);
    let user = ring == Ring::User;
    let request = Request { event, user, kernel: !user, period: None };
    EventSelect::encode(&request, Some(HIGH_CODE), Some(HIGH_UNIT_MASK)).map(|select| select.0)
}

/// What makes some counters count.
#[derive(Default)]
pub struct Program {
    pub counters: CounterSet,
    pub controls: BTreeMap<Register, u64>,
}

/// The named machine that is nearest to `leaves`, with those in which it differs.
fn setup(leaves: &Leaves, capabilities: u64) -> MachineSetup {
    let own = sim::Processor::from_cpuid(|leaf, subleaf| leaves.cpuid(leaf, subleaf), capabilities);
    let distance = |machine: &Machine| {
        let other = machine.processor(0);
        let is_foreign = other.cpuid(0, 0)[1..] != own.cpuid(0, 0)[1..];
        (is_foreign, other.family().abs_diff(own.family()), other.model().abs_diff(own.model()))
    };
    let is_plain = |it: &Machine| it.kinds().len() == 1 && it.processor(0).itanium().is_none();
    let nearest = Machine::all().filter(is_plain).min_by_key(distance).expect("x86 machines exist");
    let theirs = nearest.processor(0);
    let differs = |&&Leaf { leaf, subleaf, .. }: &&Leaf| {
        own.cpuid(leaf, subleaf) != theirs.cpuid(leaf, subleaf)
    };
    MachineSetup {
        leaves: leaves.as_slice().iter().filter(differs).copied().collect(),
        capabilities: Some(capabilities),
        ..MachineSetup::named(nearest.name())
    }
}
