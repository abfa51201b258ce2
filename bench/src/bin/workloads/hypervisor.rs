//! Replays a recording on the simulator, through the calls that the embedding guide prescribes.
//!
//! Which accesses exit is up to the library of today, and not to the one that made the recording.

use anyhow::{Context, Result, bail, ensure};
use vpmu_core::embedding::{Access, Storage};
use vpmu_core::vmx::VmxCapabilities;
use vpmu_core::{
    Claim, Cpu, Domain, Extension, Facilities, HostConfig, Lvtpc, Model, Policy, Register, Ring,
    Vcpu,
};
use vpmu_sim::{self as sim, Machine, Name};

use crate::controls::{Controls, Svm, Vmx};
use crate::cost::Cost;
use crate::pmu::Pmu;
use crate::recording::{Instruction, Recording, Step};

/// The functions inside which Valgrind counts.
pub const COUNTED: &str = "workloads::hypervisor::Hypervisor<*>::call_*";
/// Valgrind ends a count at each call of this.
pub const BOUNDARY: &str = "workloads::hypervisor::boundary";

/// What the host has promised the library.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Host {
    /// Nothing.
    Shared,
    /// The guest has whole cores, and nobody uses the counters that AMD's cores share.
    Dedicated,
}

/// The cost of each workload in `recording`, apart from its instructions.
pub fn replay(recording: &Recording, host: Host) -> Result<Vec<Cost>> {
    let is_dedicated = host == Host::Dedicated;
    let facilities = if recording.offers_branches { Facilities::LBR } else { Facilities::empty() };
    let machine = Machine::named(&recording.machine).context("no such machine")?;
    let options = sim::Options { shared_counters_unused: is_dedicated, ..Default::default() };
    let mut pmu = Pmu::new(machine.core(0, options));
    let sim = &mut pmu.sim();
    sim.set_whole_core(is_dedicated);
    sim.set_offer(sim::Offer { branches: recording.offers_branches, ..Default::default() });

    let cpuid = |leaf, subleaf| machine.processor(0).cpuid(leaf, subleaf).into();
    let model = Model::detect(&[vpmu_intel::VENDOR, vpmu_amd::VENDOR], cpuid, sim);
    let extension = VmxCapabilities::read(sim, true).map_or(Extension::Svm, Extension::Vmx);
    let config = HostConfig {
        facilities,
        shared_counters_unused: is_dedicated,
        ..HostConfig::new(extension)
    };
    let cpu = Cpu::start(0, &model, &config, sim)?;
    let policy = Policy { facilities, whole_core: is_dedicated, ..Policy::default() };
    let domain = &*Box::leak(Box::new(Domain::new(cpu.guest_model(), policy)));
    match Vcpu::new(domain) {
        Ok(guest) => run(cpu, pmu, guest, &recording.steps),
        Err(_) => run(cpu, pmu, Vcpu::wide(domain), &recording.steps),
    }
}

fn run<S: Storage>(
    cpu: Cpu,
    pmu: Pmu,
    guest: Vcpu<&'static Domain, S>,
    steps: &[Step],
) -> Result<Vec<Cost>> {
    match cpu.vmx_setup() {
        Some(_) => Hypervisor::<Vmx, S>::new(cpu, pmu, guest).run(steps),
        None => Hypervisor::<Svm, S>::new(cpu, pmu, guest).run(steps),
    }
}

#[inline(never)]
fn boundary() {
    std::hint::black_box(BOUNDARY);
}

struct Hypervisor<C, S: Storage> {
    cpu: Cpu,
    pmu: Pmu,
    guest: Vcpu<&'static Domain, S>,
    controls: Box<C>,
    judged: sim::Guest,
    shut_off: sim::ShutOff,
    /// A cycle lasts a nanosecond.
    now_ns: u64,
    exits: u64,
    /// Those that the guest has been given, and that the recording has yet to mention.
    interrupts: u64,
}

impl<C: Controls, S: Storage> Hypervisor<C, S> {
    fn new(cpu: Cpu, pmu: Pmu, guest: Vcpu<&'static Domain, S>) -> Self {
        let (controls, judged, shut_off) = (C::new(), sim::Guest::new(1), Default::default());
        Self { cpu, pmu, guest, controls, judged, shut_off, now_ns: 0, exits: 0, interrupts: 0 }
    }

    fn run(mut self, steps: &[Step]) -> Result<Vec<Cost>> {
        let mut costs = Vec::new();
        for (number, step) in steps.iter().enumerate() {
            self.step(step).with_context(|| format!("at step {number}, {step:x?}"))?;
            if let Step::Begin(_) | Step::End = step {
                boundary();
                let (exits, vmcs) =
                    (std::mem::take(&mut self.exits), self.controls.take_accesses());
                let cost = Cost { exits, vmcs, ..self.pmu.take_cost() };
                costs.extend(matches!(step, Step::End).then_some(cost));
            }
        }
        Ok(costs)
    }

    fn step(&mut self, step: &Step) -> Result<()> {
        match *step {
            Step::Access(instruction) if self.is_direct(instruction) => {
                let mut sim = self.pmu.sim();
                match instruction {
                    Instruction::Rdmsr(msr) => sim.guest_read(Register(msr)).map(drop),
                    Instruction::Wrmsr(msr, value) => sim.guest_write(Register(msr), value),
                    Instruction::Rdpmc(index) => sim.guest_rdpmc(index).map(drop),
                }?;
            }
            Step::Access(instruction) => {
                self.exits += 1;
                self.emulate(instruction)?;
            }
            Step::OtherAccess(instruction) => self.emulate(instruction)?,
            Step::WriteLvtpc(value) => {
                self.exits += 1;
                self.exit()?;
                ensure!(self.call_write_lvtpc(Lvtpc(value)), "the write was not credited");
                self.judged.credited();
                self.enter()?;
            }
            Step::Events(event, ring, mut count) => {
                while count > 0 {
                    let happened = self.pmu.sim().run(event, ring, count);
                    self.now_ns += if event == sim::Event::Cycles { happened } else { 0 };
                    count -= happened;
                    self.take_interrupts()?;
                }
            }
            Step::Interrupt => {
                self.interrupts = self.interrupts.checked_sub(1).context("no interrupt came")?;
            }
            Step::Halt => {
                self.exit()?;
                ensure!(self.call_halt(), "the guest cannot sleep");
                self.judged.credited();
            }
            Step::Wake => {
                ensure!(self.call_load(), "the vCPU cannot be loaded");
                self.enter()?;
            }
            Step::Begin(_) | Step::End => {
                ensure!(self.interrupts == 0, "an interrupt came that the recording lacks");
            }
        }
        self.take_interrupts()?;
        match self.pmu.sim().take_violation() {
            Some(violation) => bail!("the simulator objects: {violation}"),
            None => Ok(()),
        }
    }

    fn is_direct(&self, instruction: Instruction) -> bool {
        let (name, access) = match instruction {
            Instruction::Rdmsr(msr) => (Name::Register(Register(msr)), Access::Read),
            Instruction::Wrmsr(msr, _) => (Name::Register(Register(msr)), Access::Write),
            Instruction::Rdpmc(index) => (Name::Rdpmc(index), Access::Read),
        };
        !self.controls.exits(name, access)
    }

    fn emulate(&mut self, instruction: Instruction) -> Result<()> {
        self.exit()?;
        match instruction {
            Instruction::Rdmsr(msr) => {
                let value = self.call_rdmsr(msr).context("the library refused")?;
                self.pmu.sim().emulated_read(&self.judged, Register(msr), value);
            }
            Instruction::Wrmsr(msr, value) => {
                ensure!(self.call_wrmsr(msr, value), "the library refused");
                self.pmu.sim().emulated_write(&mut self.judged, Register(msr), value);
            }
            Instruction::Rdpmc(index) => ensure!(self.call_rdpmc(index), "the library refused"),
        }
        self.judged.credited();
        self.enter()
    }

    fn take_interrupts(&mut self) -> Result<()> {
        while self.pmu.sim().take_interrupt() {
            self.exits += 1;
            self.exit()?;
            ensure!(self.call_overflow(), "the library disowned an interrupt");
            self.enter()?;
        }
        Ok(())
    }

    fn exit(&mut self) -> Result<()> {
        self.controls.exit(self.pmu.sim(), &mut self.judged);
        ensure!(self.call_after_exit(), "the library refused an exit");
        Ok(())
    }

    fn enter(&mut self) -> Result<()> {
        let is_interrupted = self.call_before_entry().context("the library refused an entry")?;
        self.interrupts += u64::from(is_interrupted);
        let Self { pmu, controls, judged, shut_off, .. } = self;
        controls.enter(|entry, switch| {
            let is_direct = |name| !controls.exits(name, Access::Read);
            pmu.sim().enter_switching(judged, entry, switch, shut_off, is_direct);
        });
        Ok(())
    }

    /// Whether the guest gets an interrupt.
    #[inline(never)]
    fn call_before_entry(&mut self) -> Option<bool> {
        let on = (&mut self.guest, &self.cpu, &mut self.pmu);
        let entry = self.controls.before_entry(on, self.now_ns).ok()?;
        if entry.intercepts_changed {
            self.shut_off = sim::ShutOff::default();
        }
        Some(entry.interrupt.is_some())
    }

    #[inline(never)]
    fn call_after_exit(&mut self) -> bool {
        self.controls.after_exit((&mut self.guest, &self.cpu, &mut self.pmu)).is_ok()
    }

    #[inline(never)]
    fn call_rdmsr(&mut self, msr: u32) -> Option<u64> {
        self.guest.emulate_rdmsr(&self.cpu, &mut self.pmu, msr, || Some(0)).ok()?.ok()
    }

    #[inline(never)]
    fn call_wrmsr(&mut self, msr: u32, value: u64) -> bool {
        let outcome = self.guest.emulate_wrmsr(&self.cpu, &mut self.pmu, msr, value, |_| true);
        matches!(outcome, Ok(Ok(())))
    }

    #[inline(never)]
    fn call_rdpmc(&mut self, index: u32) -> bool {
        let (privilege_level, cr4) = std::hint::black_box((0, 0));
        let outcome =
            self.guest.emulate_rdpmc(&self.cpu, &mut self.pmu, index, privilege_level, cr4);
        matches!(outcome, Ok(Ok(_)))
    }

    #[inline(never)]
    fn call_write_lvtpc(&mut self, value: Lvtpc) -> bool {
        self.guest.set_lvtpc(value);
        self.guest.credit_instruction(&self.cpu, &mut self.pmu, Ring::Kernel).is_ok()
    }

    #[inline(never)]
    fn call_overflow(&mut self) -> bool {
        self.cpu.overflow(&mut self.pmu, |_| {}) != Claim::NotOurs
    }

    #[inline(never)]
    fn call_halt(&mut self) -> bool {
        let Self { guest, cpu, pmu, .. } = self;
        guest.credit_instruction(cpu, pmu, Ring::Kernel).is_ok()
            && guest.save(cpu, pmu).is_ok()
            && matches!(guest.owed_interrupt(cpu, pmu), Ok(None))
    }

    #[inline(never)]
    fn call_load(&mut self) -> bool {
        self.guest.load(&self.cpu, &mut self.pmu).is_ok()
    }
}
