//! Bochs's VMX, whose preemption timer ticks once for each instruction.

mod rings;

use core::sync::atomic::{AtomicU64, Ordering};

use base::profile::Place;
use base::vmx::Guest;
use base::vmx::vmcs::{self, Field, MsrBitmap, exit, pin, processor, reason};
use base::{Answer, Exit, Instruction};
use metal::apic;
use spin::Once;
use vpmu_core::embedding::{Access, CpuidLeaf};
use vpmu_sim::{Entry, Ring, Switch};

use crate::board::{self, Board};
use crate::emulator::{Emulated, Emulator, Outcome, Run, tsc};
use crate::events::{ByRing, Counts};
use crate::vmx::Fields;

/// Bochs 2.7, with the model `corei7_haswell_4770`.
pub static BOCHS: Emulator = Emulator {
    start: |_| rings::start(),
    // Cycles, instructions, reference cycles and slots.
    countable: 0b1000_0111,
    has_history: false,
    ns_per_tick: 1_000_000_000 / layout::BOCHS_RATE,
    take_host_instructions: || {
        let now = tsc();
        now - HOST_WORK_SINCE.swap(now, Ordering::Relaxed)
    },
    edit_cpuid,
    let_nmis_in: || {},
    send_nmi: || apic::COMMAND.write(apic::NMI),
    vmx_capability: |msr| (0x480..=0x491).contains(&msr).then(|| metal::try_read_msr(msr))?,
};

const EVENT_VALID: u64 = 1 << 31;
const NMI: u64 = EVENT_VALID | 2 << 8 | 2;
const BLOCKED_BY_NMI: u64 = 1 << 3;
const ACTIVE: u64 = 0;
const HALTED: u64 = 1;

/// The bitmap that Bochs obeys. Every MSR that the simulator may have exits.
static WIRING: Once<&MsrBitmap> = Once::new();
/// The TSC at the end of the last run of a guest.
static HOST_WORK_SINCE: AtomicU64 = AtomicU64::new(0);

/// The EPT pointer for every guest. It maps all memory one to one.
pub fn memory() -> u64 {
    rings::pointer(Ring::Kernel)
}

/// VMLAUNCH or VMRESUME.
pub fn enter(guest: &mut Guest) {
    let due = (vmcs::PREEMPTION_TIMER.read() == 0).then_some(Outcome::Timer);
    let outcome = Board::with(|board| board.run(&mut OnBochs(guest), due));
    if outcome == Outcome::Real {
        return;
    }
    // This model lets software write the fields that describe an exit.
    let (reason, event) = match outcome {
        Outcome::Nmi => (reason::EXCEPTION_OR_NMI, NMI),
        _ => (reason::PREEMPTION_TIMER, 0),
    };
    vmcs::EXIT_REASON.write(reason);
    vmcs::EXIT_EVENT.write(event);
    // The guest may not have run since that was set. The exit then interrupts its delivery.
    let undelivered = vmcs::INJECTION.read();
    vmcs::INTERRUPTED_EVENT.write(undelivered);
    vmcs::INJECTION.write(0);
    if undelivered == NMI {
        vmcs::INTERRUPTIBILITY.write(vmcs::INTERRUPTIBILITY.read() | BLOCKED_BY_NMI);
    }
}

/// Waits until a device interrupts `guest`.
pub fn idle(guest: &mut Guest) {
    let controls = vmcs::PIN_CONTROLS.read() & !pin::PREEMPTION_TIMER | pin::INTERRUPT_EXITING;
    vmcs::ACTIVITY.write(HALTED);
    // The exit does not acknowledge the interrupt, so the guest takes it at its next entry.
    Board::with(|board| {
        board
            .guest()
            .with_clock(|offset| enter_with(guest, offset, [(vmcs::PIN_CONTROLS, controls)]));
    });
    assert_eq!(vmcs::EXIT_REASON.read(), reason::INTERRUPT, "a halted guest has exited");
    vmcs::ACTIVITY.write(ACTIVE);
}

/// One real entry, during which `fields` have the rig's values.
fn enter_with<const N: usize>(guest: &mut Guest, tsc_offset: u64, fields: [(Field, u64); N]) {
    let swap = |(field, value): (Field, u64)| {
        let old = field.read();
        field.write(value);
        (field, old)
    };
    let controls =
        vmcs::PROCESSOR_CONTROLS.read() | processor::TSC_OFFSETTING | processor::RDPMC_EXITING;
    vmcs::TSC_OFFSET.write(tsc_offset);
    let (controls, fields) = (swap((vmcs::PROCESSOR_CONTROLS, controls)), fields.map(swap));
    guest.enter();
    HOST_WORK_SINCE.store(tsc(), Ordering::Relaxed);
    fields.into_iter().chain([controls]).for_each(|(field, old)| field.write(old));
}

struct OnBochs<'a>(&'a mut Guest);

/// Bochs accepts the two controls for the global control, and ignores them. The simulator gets those
/// fields instead.
impl Fields for OnBochs<'_> {
    fn get(&self, field: Field) -> u64 {
        field.read()
    }

    fn set(&mut self, field: Field, value: u64) {
        field.write(value);
    }
}

impl Emulated for OnBochs<'_> {
    fn entry(&self, enter: impl FnOnce(Entry, Switch<'_>)) {
        let (entry, switch) = self.loads();
        enter(entry, Switch::Vmx(switch));
    }

    fn exit(&mut self, exit: impl FnOnce(&mut dyn FnMut(usize, u64)) -> vpmu_sim::Exit) {
        self.store(exit(&mut |_, _| unreachable!("there is no VMCB")));
    }

    fn interrupt_for_ibs(&mut self) {
        unreachable!("no processor with VMX has IBS");
    }

    fn place(&self) -> Place {
        self.0.place()
    }

    fn intercepts(&self, instruction: Instruction) -> bool {
        match instruction {
            Instruction::Rdpmc(_) => {
                vmcs::PROCESSOR_CONTROLS.read() & processor::RDPMC_EXITING != 0
            }
            Instruction::ReadMsr(msr) => self.0.intercepts(msr, Access::Read),
            Instruction::WriteMsr(msr, _) => self.0.intercepts(msr, Access::Write),
            _ => true,
        }
    }

    fn cpl(&self) -> u8 {
        self.0.cpl()
    }

    fn run(&mut self, run: &Run) -> (Option<Exit>, ByRing<Counts>) {
        let (ring, wiring) = (board::ring(self.cpl()), WIRING.call_once(|| MsrBitmap::allocate()));
        // The entry itself takes one tick.
        let ticks = run.limit.unwrap_or(u64::MAX).min(i32::MAX as u64) + 1;
        let own_timer = vmcs::PREEMPTION_TIMER.read();
        vmcs::PREEMPTION_TIMER.write(ticks);
        let fields = [
            (vmcs::MSR_BITMAP, wiring.0.as_ptr() as u64),
            (vmcs::EPT_POINTER, rings::pointer(ring)),
            (vmcs::EXIT_CONTROLS, vmcs::EXIT_CONTROLS.read() | exit::SAVE_PREEMPTION_TIMER),
        ];
        enter_with(self.0, run.tsc_offset, fields);
        let mut activity = ByRing::default();
        activity[ring] = Counts::plain((ticks - vmcs::PREEMPTION_TIMER.read()).saturating_sub(1));
        vmcs::PREEMPTION_TIMER.write(own_timer);

        let exit = match vmcs::EXIT_REASON.read() {
            reason::PREEMPTION_TIMER => None,
            reason::EPT_VIOLATION => {
                rings::assign(vmcs::GUEST_PHYSICAL_ADDRESS.read(), board::ring(self.cpl()));
                None
            }
            _ => Some(self.0.exit()),
        };
        (exit, activity)
    }

    fn complete(&mut self, _: Instruction, answer: Answer) {
        self.0.take(answer);
        if answer.exception().is_none() {
            self.0.skip();
        }
    }
}

fn edit_cpuid(leaf: u32, answer: &mut CpuidLeaf) {
    // VMX, safer mode, SpeedStep, thermal monitor 2 and the TSC-deadline timer.
    const ECX_HIDDEN: u32 = 1 << 5 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 24;
    const ECX_HYPERVISOR: u32 = 1 << 31;
    // Clock throttling and the thermal monitor.
    const EDX_HIDDEN: u32 = 1 << 22 | 1 << 29;
    const EAX_SHARING: u32 = !0 << 14;
    const EAX_APIC_TIMER_RUNS: u32 = 1 << 2;
    const EBX_TSC_ADJUST: u32 = 1 << 1;
    match leaf {
        1 => {
            (answer.ecx, answer.edx) =
                (answer.ecx & !ECX_HIDDEN | ECX_HYPERVISOR, answer.edx & !EDX_HIDDEN)
        }
        // The model's caches and topology are those of four cores.
        4 => answer.eax &= !EAX_SHARING,
        0xb => *answer = CpuidLeaf::default(),
        // That hides APERF and MPERF.
        6 => *answer = [EAX_APIC_TIMER_RUNS, 0, 0, 0].into(),
        7 => answer.ebx &= !EBX_TSC_ADJUST,
        _ => crate::cpuid::name_known_hypervisor(leaf, answer),
    }
}
