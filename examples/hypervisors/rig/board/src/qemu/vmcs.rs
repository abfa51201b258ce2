//! A VMCS in memory, for Intel's PMUs.
//!
//! QEMU has no VMX, but is fast and reports branches. So the library is told that it runs on VMX, and
//! the board does at SVM's entries and exits what this VMCS says of the PMU.

use core::ptr;

use arrayvec::ArrayVec;
use base::vmx::vmcs::{self, Field, MsrBitmap, processor, secondary};
use spin::{Mutex, MutexGuard, Once};
use vpmu_core::vmx::{MsrList, MsrLists, Vmcs, VmxCapabilities};
use vpmu_core::{Extension, Register};

use crate::board::{Board, Role};
use crate::vmx::Fields;

static OF_GUESTS: [Once<Mutex<StandIn>>; 2] = [const { Once::new() }; _];

/// One guest's.
pub struct StandIn {
    fields: Values,
    lists: &'static mut MsrLists,
    pub(super) msr_bitmap: &'static mut MsrBitmap,
}

/// The fields that have been written, by encoding.
#[derive(Default)]
struct Values(ArrayVec<(u32, u64), 24>);

impl Values {
    fn read(&self, field: u32) -> u64 {
        self.0.iter().find(|it| it.0 == field).map_or(0, |it| it.1)
    }

    fn write(&mut self, field: u32, value: u64) {
        match self.0.iter_mut().find(|it| it.0 == field) {
            Some(it) => it.1 = value,
            None => self.0.push((field, value)),
        }
    }
}

/// What the simulated processor has: SVM for AMD's, and otherwise VMX.
pub fn extension() -> Extension {
    /// A capability MSR that lets each control be set or clear.
    const EVERY_CONTROL: u64 = 0xffff_ffff_0000_0000;
    match Board::with(|board| board.has_svm) {
        true => Extension::Svm,
        false => Extension::Vmx(VmxCapabilities {
            entry_controls: EVERY_CONTROL,
            exit_controls: EVERY_CONTROL,
            // An erratum keeps the library from using the fields on Nehalem and Westmere.
            msr_lists: true,
        }),
    }
}

/// The current guest's VMCS, if [`extension`] is VMX.
pub fn vmcs() -> Option<MutexGuard<'static, StandIn>> {
    Board::with(|board| of_current_guest(board))
}

pub(super) fn of_current_guest(board: &Board) -> Option<MutexGuard<'static, StandIn>> {
    let of = |role: Role| OF_GUESTS[role as usize].call_once(|| Mutex::new(StandIn::new()));
    (!board.has_svm).then(|| of(board.current_guest).try_lock().expect("the VMCS is free"))
}

impl StandIn {
    /// Its guest has EPT, which maps all memory one to one.
    fn new() -> Self {
        // SAFETY: it is only bytes.
        let msr_bitmap: &mut MsrBitmap = unsafe { metal::zeroed_pages() };
        // It is asked only about accesses that QEMU has not passed through.
        msr_bitmap.0.fill(0xff);
        let lists = metal::allocate().write(MsrLists::default());
        let mut new = Self { fields: Values::default(), lists, msr_bitmap };
        new.set(vmcs::PROCESSOR_CONTROLS, processor::MSR_BITMAP | processor::SECONDARY);
        new.set(vmcs::SECONDARY_CONTROLS, secondary::EPT);
        new
    }
}

impl Vmcs for StandIn {
    fn read(&self, field: u32) -> u64 {
        self.fields.read(field)
    }

    fn write(&mut self, field: u32, value: u64) {
        self.fields.write(field, value);
    }

    fn msr_bitmap(&mut self) -> &mut [u8; 4096] {
        &mut self.msr_bitmap.0
    }

    fn listed(&mut self, list: MsrList, msr: Register) -> &mut u64 {
        let address = ptr::from_mut(self.lists).expose_provenance() as u64;
        self.lists.listed(list, msr, address, |field, value| self.fields.write(field, value))
    }
}

impl Fields for StandIn {
    fn get(&self, field: Field) -> u64 {
        self.read(field.0)
    }

    fn set(&mut self, field: Field, value: u64) {
        self.write(field.0, value);
    }
}
