//! Simulated devices: a processor by itself, and a guest of the library.

use vpmu_core::{AccessFault, Model, Register};
use vpmu_sim::{self as sim, Core, Machine, Ring};

use crate::Problem;
use crate::hypervisor::{Host, Hypervisor, Site};
use crate::offers::granting;
use crate::verify::measure::LOOP_EVENTS;
use crate::verify::{Answer, Device, Neighbour, Work};

const INTERRUPT: u64 = 1 << 20;

/// A processor with no hypervisor. Each hook may make it misbehave.
pub struct Metal {
    pub processor: sim::Processor,
    pub apic_id: u8,
    pub core: Core,
    pub on_read: fn(&mut sim::Cpu, u32) -> Option<Result<u64, AccessFault>>,
    pub on_write: fn(&mut sim::Cpu, u32, u64) -> Option<Result<(), AccessFault>>,
    pub on_event: fn(&mut sim::Cpu, sim::Event, u64),
    /// It gets the instructions of each system call.
    pub on_system_call: fn(&mut sim::Cpu, u64),
    pub on_rdpmc: fn(&mut sim::Cpu, u32) -> Option<Result<u64, AccessFault>>,
    pub allows_rdpmc: bool,
    /// Each has this PMU, apart from the registers that `is_shared`.
    pub neighbours: (Vec<Neighbour>, Core),
    pub is_shared: fn(Neighbour, u32) -> bool,
    /// It is told of the work that a neighbour does while this CPU rests.
    pub on_rest: fn(&mut sim::Cpu, Work),
    /// It is told of each access, by its number.
    pub on_access: fn(&mut sim::Cpu, usize) -> Result<(), Problem>,
    pub accesses: usize,
    pub writes: Vec<(Register, u64)>,
}

impl Metal {
    pub fn new(processor: sim::Processor) -> Self {
        Self {
            processor,
            apic_id: 0,
            core: Core::bare(processor),
            on_read: |_, _| None,
            on_write: |_, _, _| None,
            on_event: run,
            on_system_call: |cpu, count| {
                cpu.run(sim::Event::Instructions, Ring::Kernel, count);
            },
            on_rdpmc: |_, _| None,
            allows_rdpmc: true,
            neighbours: (Vec::new(), Core::bare(processor)),
            is_shared: |_, _| false,
            on_rest: |_, _| {},
            on_access: |_, _| Ok(()),
            accesses: 0,
            writes: Vec::new(),
        }
    }

    pub fn named(name: &str) -> Self {
        Self::new(Machine::named(name).unwrap().processor(0))
    }

    /// `machine` with other values in CPUID's leaf 1.
    pub fn altered(machine: &str, alter: fn(&mut [u32; 4])) -> Self {
        let original = Machine::named(machine).unwrap().processor(0);
        let cpuid = |leaf, subleaf| {
            let mut answer = original.cpuid(leaf, subleaf);
            if leaf == 1 {
                alter(&mut answer);
            }
            answer
        };
        Self::new(sim::Processor::from_cpuid(cpuid, original.perf_capabilities()))
    }

    pub fn holding(mut self, values: &[(u32, u64)]) -> Self {
        for &(msr, value) in values {
            put(&mut self.core.cpu(0), msr, value).unwrap().unwrap();
        }
        self
    }

    pub fn state(&mut self) -> Vec<(Register, Option<u64>)> {
        let cpu = self.core.cpu(0);
        cpu.names().filter_map(sim::Name::register).map(|it| (it, cpu.peek(it))).collect()
    }

    fn access(&mut self) -> Result<sim::Cpu<'_>, Problem> {
        self.accesses += 1;
        let mut cpu = self.core.cpu(0);
        (self.on_access)(&mut cpu, self.accesses)?;
        // The way into the kernel and back.
        cpu.run(sim::Event::Instructions, Ring::User, 17);
        cpu.run(sim::Event::Instructions, Ring::Kernel, 200 + self.accesses as u64 % 7);
        Ok(cpu)
    }
}

pub fn run(cpu: &mut sim::Cpu, event: sim::Event, count: u64) {
    cpu.run(event, Ring::User, count);
}

pub fn get(cpu: &sim::Cpu, msr: u32) -> u64 {
    cpu.peek(Register(msr)).unwrap()
}

pub fn put(cpu: &mut sim::Cpu, msr: u32, value: u64) -> Option<Result<(), AccessFault>> {
    Some(cpu.guest_write(Register(msr), value).map_err(|_| AccessFault))
}

impl Device for Metal {
    fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let mut answer = self.processor.cpuid(leaf, subleaf);
        answer[1] |= if leaf == 1 { u32::from(self.apic_id) << 24 } else { 0 };
        answer
    }

    fn read(&mut self, register: Register) -> Answer<u64> {
        let hook = self.on_read;
        let mut cpu = self.access()?;
        Ok(hook(&mut cpu, register.0).unwrap_or_else(|| cpu.peek(register).ok_or(AccessFault)))
    }

    fn write(&mut self, register: Register, value: u64) -> Answer<()> {
        let hook = self.on_write;
        let mut cpu = self.access()?;
        let written =
            hook(&mut cpu, register.0, value).or_else(|| put(&mut cpu, register.0, value));
        // Only the intruder of one test may arm an interrupt.
        for event in LOOP_EVENTS {
            for ring in [Ring::User, Ring::Kernel] {
                let is_armed = cpu.until_interrupt(event.simulated, ring).is_some();
                assert!(!is_armed || get(&cpu, 0x187) & INTERRUPT != 0, "{register:?} {value:#x}");
            }
        }
        self.writes.push((register, value));
        Ok(written.unwrap())
    }

    fn perform(&mut self, work: Work) -> Result<(), Problem> {
        let cpu = &mut self.core.cpu(0);
        match work {
            Work::Loop { rounds } => LOOP_EVENTS.iter().for_each(|event| {
                (self.on_event)(cpu, event.simulated, event.per_round * u64::from(rounds));
            }),
            Work::SystemCall { steps } => (self.on_system_call)(cpu, steps.into()),
            Work::LoopOn { .. } | Work::SleepOn { .. } => (self.on_rest)(cpu, work),
        }
        Ok(())
    }

    fn allows_rdpmc(&self) -> Result<(), String> {
        self.allows_rdpmc.then_some(()).ok_or("it is forbidden".into())
    }

    fn rdpmc(&mut self, index: u32) -> Answer<u64> {
        assert!(self.allows_rdpmc);
        let hook = self.on_rdpmc;
        let mut cpu = self.access()?;
        Ok(hook(&mut cpu, index).unwrap_or_else(|| cpu.guest_rdpmc(index).map_err(|_| AccessFault)))
    }

    fn neighbours(&self) -> Result<Vec<Neighbour>, String> {
        Ok(self.neighbours.0.clone())
    }

    fn read_on(&mut self, cpu: usize, register: Register) -> Answer<u64> {
        let (neighbours, theirs) = &mut self.neighbours;
        let neighbour = *neighbours.iter().find(|it| it.cpu == cpu).unwrap();
        let core = if (self.is_shared)(neighbour, register.0) { &mut self.core } else { theirs };
        Ok(core.cpu(0).peek(register).ok_or(AccessFault))
    }
}

/// A guest of the library.
pub struct Guest(pub Hypervisor, Vec<(u32, u32, [u32; 4])>);

impl Guest {
    pub fn of(host: Host, model: Model) -> Self {
        let mut hypervisor = Hypervisor::new(host).unwrap();
        let vcpu = hypervisor.add_vcpu(granting(model, Default::default()).into());
        hypervisor.switch(0, Some(vcpu)).unwrap();
        let guest = hypervisor.running(0).unwrap();
        let leaves = (0..=0x23).chain(0x8000_0000..=0x8000_0022);
        let questions = leaves.flat_map(|leaf| (0..16).map(move |subleaf| (leaf, subleaf)));
        let answers =
            questions.map(|(leaf, sub)| (leaf, sub, guest.cpuid(leaf, sub).into())).collect();
        Self(hypervisor, answers)
    }
}

impl Device for Guest {
    fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let mut answer = self.1.iter().find(|it| (it.0, it.1) == (leaf, subleaf)).unwrap().2;
        answer[2] |= u32::from(leaf == 1) << 31;
        answer
    }

    fn read(&mut self, register: Register) -> Answer<u64> {
        self.0.run(0, sim::Event::Instructions, 200, &Site::KERNEL)?;
        Ok(self.0.running(0)?.read(register).map_err(|_| AccessFault))
    }

    fn write(&mut self, register: Register, value: u64) -> Answer<()> {
        Ok(self.0.running(0)?.write(register, value).map_err(|_| AccessFault))
    }

    fn perform(&mut self, work: Work) -> Result<(), Problem> {
        match work {
            Work::Loop { rounds } => LOOP_EVENTS.iter().try_for_each(|event| {
                self.0.run(0, event.simulated, event.per_round * u64::from(rounds), &Site::USER)
            })?,
            Work::SystemCall { steps } => {
                self.0.run(0, sim::Event::Instructions, steps.into(), &Site::KERNEL)?;
            }
            Work::LoopOn { .. } | Work::SleepOn { .. } => unreachable!("it has no neighbours"),
        }
        Ok(())
    }

    fn allows_rdpmc(&self) -> Result<(), String> {
        Ok(())
    }

    fn rdpmc(&mut self, index: u32) -> Answer<u64> {
        Ok(self.0.running(0)?.rdpmc(index).map_err(|_| AccessFault))
    }

    fn neighbours(&self) -> Result<Vec<Neighbour>, String> {
        Ok(Vec::new())
    }

    fn read_on(&mut self, _: usize, _: Register) -> Answer<u64> {
        unreachable!("it has no neighbours")
    }
}
