//! What VMX's entries and exits do to the PMU, which neither emulator knows.

use core::slice;

use base::vmx::vmcs::{self, Field, entry, exit, processor, secondary};
use vpmu_sim::{Entry, Exit, GlobalControl, VmxSwitch};

const GLOBAL_CONTROL: u64 = 0x38f;

/// The fields of a VMCS, and the global control's place in its MSR lists.
pub trait Fields {
    fn get(&self, field: Field) -> u64;
    fn set(&mut self, field: Field, value: u64);

    /// The value in the list that the two fields describe, if it has the global control.
    fn listed(&self, address: Field, count: Field) -> Option<&'static mut u64> {
        let count = self.get(count) as usize;
        // SAFETY: the processor would read that memory, and the hypervisor is not running.
        let list = (count > 0).then(|| unsafe {
            slice::from_raw_parts_mut(self.get(address) as *mut [u64; 2], count)
        })?;
        list.iter_mut().find(|[msr, _]| *msr == GLOBAL_CONTROL).map(|[_, value]| value)
    }

    fn has(&self, controls: Field, control: u64) -> bool {
        self.get(controls) & control != 0
    }

    /// What the next entry loads, and what its exit will. The simulator objects to a reserved bit.
    fn loads(&self) -> (Entry, VmxSwitch) {
        let field = |controls, control, field| self.has(controls, control).then(|| self.get(field));
        let at_entry = |control, loaded| field(vmcs::ENTRY_CONTROLS, control, loaded);
        // A list is loaded after the fields.
        let guest = (self.listed(vmcs::ENTRY_LOAD_LIST, vmcs::ENTRY_LOAD_COUNT).copied())
            .or(at_entry(entry::LOAD_GLOBAL_CONTROL, vmcs::GUEST_GLOBAL_CONTROL));
        let host = (self.listed(vmcs::EXIT_LOAD_LIST, vmcs::EXIT_LOAD_COUNT).copied()).or(field(
            vmcs::EXIT_CONTROLS,
            exit::LOAD_GLOBAL_CONTROL,
            vmcs::HOST_GLOBAL_CONTROL,
        ));
        assert_eq!(guest.is_some(), host.is_some(), "the global control is switched one way only");
        let entry = Entry::Vmx {
            global_control: guest.zip(host).map(|(guest, host)| GlobalControl { guest, host }),
            debugctl: at_entry(entry::LOAD_DEBUG_CONTROLS, vmcs::GUEST_DEBUGCTL).unwrap_or(0),
        };
        let switch = VmxSwitch {
            load_branch_control: at_entry(entry::LOAD_LBR_CTL, vmcs::GUEST_LBR_CTL),
            clear_branch_control: self.has(vmcs::EXIT_CONTROLS, exit::CLEAR_LBR_CTL),
            // Neither emulator has the instruction.
            xsaves: false,
            ept: self.has(vmcs::PROCESSOR_CONTROLS, processor::SECONDARY)
                && self.has(vmcs::SECONDARY_CONTROLS, secondary::EPT),
        };
        (entry, switch)
    }

    /// Stores what the controls have an exit store.
    fn store(&mut self, saved: Exit) {
        if self.has(vmcs::EXIT_CONTROLS, exit::SAVE_DEBUG_CONTROLS) {
            self.set(vmcs::GUEST_DEBUGCTL, saved.debugctl);
        }
        if self.has(vmcs::ENTRY_CONTROLS, entry::LOAD_LBR_CTL) {
            self.set(vmcs::GUEST_LBR_CTL, saved.branch_control);
        }
        let Some(global_control) = saved.global_control else { return };
        if self.has(vmcs::EXIT_CONTROLS, exit::SAVE_GLOBAL_CONTROL) {
            self.set(vmcs::GUEST_GLOBAL_CONTROL, global_control);
        }
        if let Some(slot) = self.listed(vmcs::EXIT_STORE_LIST, vmcs::EXIT_STORE_COUNT) {
            *slot = global_control;
        }
    }
}
