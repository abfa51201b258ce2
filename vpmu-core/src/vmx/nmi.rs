//! Holding an NMI until a VMX guest can take it.

use super::Vmcs;
use super::fields::*;

const NMI_EXITING_AND_VIRTUAL_NMIS: u64 = 1 << 3 | 1 << 5;
const NMI_WINDOW_EXITING: u64 = 1 << 22;

const BLOCKED_BY_STI: u64 = 1 << 0;
const BLOCKED_BY_MOV_SS: u64 = 1 << 1;
const BLOCKED_BY_NMI: u64 = 1 << 3;
const WAITING_FOR_SIPI: u64 = 3;

const EVENT_TYPE_AND_VECTOR: u64 = 0x7ff;
const NMI: u64 = EVENT_VALID | 2 << 8 | 2;
const DOUBLE_FAULT: u64 = EVENT_VALID | HARDWARE_EXCEPTION | 8;
/// In an exception's information, and in the qualification of the exits that have it.
const UNBLOCKED_BY_IRET: u64 = 1 << 12;

// Basic exit reasons.
const EXCEPTION_OR_NMI: u16 = 0;
const NMI_WINDOW: u16 = 8;
const TASK_SWITCH: u16 = 9;
const EPT_VIOLATION: u16 = 48;
const MODIFICATION_LOG_FULL: u16 = 62;
const SUB_PAGE_PERMISSION: u16 = 66;
const INSTRUCTION_TIMEOUT: u16 = 75;

/// One vCPU's NMIs on VMX, from any source.
///
/// It holds one while the guest blocks them, as a processor does. It sets "NMI exiting" and "virtual
/// NMIs", and owns "NMI-window exiting". An NMI-window exit needs no other handling. The processor
/// must have virtual NMIs, which only the earliest with VMX lack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VmxNmi {
    held: bool,
}

impl VmxNmi {
    /// Has the guest take an NMI as soon as it can.
    pub fn raise(&mut self) {
        self.held = true;
    }

    /// Whether an NMI waits for the guest. If it has just executed HLT, do not let it sleep.
    ///
    /// This is all that a snapshot needs besides the VMCS. To restore it, raise the NMI again.
    pub const fn is_held(&self) -> bool {
        self.held
    }

    /// Injects the held NMI, or asks for an exit once the guest can take it. Call it after all else
    /// that injects an event.
    pub fn before_entry(&mut self, vmcs: &mut impl Vmcs) {
        const BLOCKED: u64 = BLOCKED_BY_STI | BLOCKED_BY_MOV_SS | BLOCKED_BY_NMI;
        if self.held
            && vmcs.read(INTERRUPTIBILITY) & BLOCKED == 0
            && vmcs.read(INJECTION) & EVENT_VALID == 0
            && vmcs.read(ACTIVITY) != WAITING_FOR_SIPI
        {
            vmcs.write(INJECTION, NMI);
            self.held = false;
        }
        set_bits(vmcs, PIN_CONTROLS, NMI_EXITING_AND_VIRTUAL_NMIS, true);
        set_bits(vmcs, PROCESSOR_CONTROLS, NMI_WINDOW_EXITING, self.held);
    }

    /// Call it after each exit, before anything injects an event.
    ///
    /// If the exit interrupted the delivery of an NMI, this injects it again. Other events are yours
    /// to inject again. If it interrupted an IRET, NMIs are blocked again until that has run.
    pub fn after_exit(&mut self, vmcs: &mut impl Vmcs) {
        let is = |event: u64, kind| event & (EVENT_VALID | EVENT_TYPE_AND_VECTOR) == kind;
        let interrupted = vmcs.read(INTERRUPTED_EVENT);
        if interrupted & EVENT_VALID != 0 {
            if is(interrupted, NMI) && vmcs.read(EXIT_REASON) as u16 == TASK_SWITCH {
                // The NMI has a task gate, and the embedder's emulation of the switch delivers it.
                set_bits(vmcs, INTERRUPTIBILITY, BLOCKED_BY_NMI, true);
            } else if is(interrupted, NMI) {
                // The attempt has blocked NMIs, with which an entry may not inject one.
                set_bits(vmcs, INTERRUPTIBILITY, BLOCKED_BY_NMI, false);
                vmcs.write(INJECTION, NMI);
            }
            // The bit for an IRET is undefined then, and also for a double fault.
            return;
        }
        let details = match vmcs.read(EXIT_REASON) as u16 {
            EXCEPTION_OR_NMI if !is(vmcs.read(EXIT_EVENT), DOUBLE_FAULT) => vmcs.read(EXIT_EVENT),
            EPT_VIOLATION | MODIFICATION_LOG_FULL | SUB_PAGE_PERMISSION | INSTRUCTION_TIMEOUT => {
                vmcs.read(QUALIFICATION)
            }
            // On some processors STI does not block NMIs, and then does not delay this exit either.
            // Waiting for the shadow to end would repeat the exit for ever.
            NMI_WINDOW => return set_bits(vmcs, INTERRUPTIBILITY, BLOCKED_BY_STI, false),
            _ => return,
        };
        if details & UNBLOCKED_BY_IRET != 0 {
            set_bits(vmcs, INTERRUPTIBILITY, BLOCKED_BY_NMI, true);
        }
    }
}

fn set_bits(vmcs: &mut impl Vmcs, field: u32, bits: u64, on: bool) {
    super::replace_bits(vmcs, field, bits, if on { bits } else { 0 });
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::collections::BTreeMap;

    use super::*;
    use crate::register::Register;
    use crate::vmx::MsrList;

    const PAGE_FAULT: u64 = 0x8000_0b0e;

    struct Fields(BTreeMap<u32, u64>);

    #[expect(clippy::panic, reason = "this is how the test fails")]
    impl Vmcs for Fields {
        fn read(&self, field: u32) -> u64 {
            self.0.get(&field).copied().unwrap_or(0)
        }

        fn write(&mut self, field: u32, value: u64) {
            self.0.insert(field, value);
        }

        fn msr_bitmap(&mut self) -> &mut [u8; 4096] {
            std::panic!("injecting an NMI must not touch the MSR bitmap")
        }

        fn listed(&mut self, _: MsrList, _: Register) -> &mut u64 {
            std::panic!("injecting an NMI must not touch the MSR lists")
        }
    }

    /// The VMCS at the entry after an exit that left `fields`, and whether the NMI is still held.
    fn next_entry(fields: &[(u32, u64)]) -> (Fields, bool) {
        let (mut nmi, mut vmcs) = (VmxNmi::default(), Fields(fields.iter().copied().collect()));
        nmi.raise();
        nmi.after_exit(&mut vmcs);
        nmi.before_entry(&mut vmcs);
        assert_eq!(vmcs.read(PROCESSOR_CONTROLS) & NMI_WINDOW_EXITING != 0, nmi.is_held());
        assert_eq!(vmcs.read(PIN_CONTROLS), NMI_EXITING_AND_VIRTUAL_NMIS);
        (vmcs, nmi.is_held())
    }

    #[test]
    fn an_open_window_takes_it_and_leaves_other_controls() {
        let (vmcs, held) = next_entry(&[(PROCESSOR_CONTROLS, NMI_WINDOW_EXITING | 4)]);
        assert_eq!((vmcs.read(INJECTION), vmcs.read(PROCESSOR_CONTROLS), held), (NMI, 4, false));
    }

    #[test]
    fn each_obstacle_delays_it() {
        for (field, obstacle) in [
            (INTERRUPTIBILITY, BLOCKED_BY_STI),
            (INTERRUPTIBILITY, BLOCKED_BY_MOV_SS),
            (INTERRUPTIBILITY, BLOCKED_BY_NMI),
            (INJECTION, PAGE_FAULT),
            (ACTIVITY, WAITING_FOR_SIPI),
        ] {
            let (vmcs, held) = next_entry(&[(field, obstacle)]);
            assert!(held && vmcs.read(field) == obstacle && vmcs.read(INJECTION) != NMI);
        }
    }

    #[test]
    fn a_window_that_opens_in_the_shadow_of_sti_is_used() {
        let (vmcs, _) = next_entry(&[(EXIT_REASON, 8), (INTERRUPTIBILITY, BLOCKED_BY_STI)]);
        assert_eq!((vmcs.read(INJECTION), vmcs.read(INTERRUPTIBILITY)), (NMI, 0));
    }

    #[test]
    fn an_nmi_through_a_task_gate_is_delivered_by_the_switch() {
        let (mut nmi, mut vmcs) = (VmxNmi::default(), Fields(BTreeMap::new()));
        vmcs.write(EXIT_REASON, TASK_SWITCH.into());
        vmcs.write(INTERRUPTED_EVENT, NMI);
        nmi.after_exit(&mut vmcs);
        assert_eq!((vmcs.read(INJECTION), vmcs.read(INTERRUPTIBILITY)), (0, BLOCKED_BY_NMI));
    }

    #[test]
    fn an_iret_that_faults_has_not_ended_the_handler() {
        let blocks = |fields: &[_]| next_entry(fields).0.read(INTERRUPTIBILITY) == BLOCKED_BY_NMI;
        let in_iret = (QUALIFICATION, UNBLOCKED_BY_IRET);
        assert!(blocks(&[(EXIT_EVENT, PAGE_FAULT | UNBLOCKED_BY_IRET)]));
        for reason in [48, 62, 66, 75] {
            assert!(blocks(&[(EXIT_REASON, reason), in_iret]));
            assert!(!blocks(&[(EXIT_REASON, reason)]));
        }
        // Here the bit is undefined, or is part of an address.
        assert!(!blocks(&[(EXIT_EVENT, 0x8000_0b08 | UNBLOCKED_BY_IRET)]));
        assert!(!blocks(&[(EXIT_REASON, 48), in_iret, (INTERRUPTED_EVENT, PAGE_FAULT)]));
        assert!(!blocks(&[(EXIT_EVENT, PAGE_FAULT), in_iret]));
    }

    #[test]
    fn an_interrupted_delivery_is_repeated_and_keeps_the_held_one() {
        let interrupted = (INTERRUPTED_EVENT, NMI | UNBLOCKED_BY_IRET);
        let (vmcs, held) =
            next_entry(&[(EXIT_REASON, 48), interrupted, (INTERRUPTIBILITY, BLOCKED_BY_NMI)]);
        assert_eq!((vmcs.read(INJECTION), vmcs.read(INTERRUPTIBILITY), held), (NMI, 0, true));
    }
}
