//! Performance counters for the guests of any hypervisor: isolated, migratable and cheap.
//!
//! There are three kinds of state, and no globals. A [`Model`] says what a PMU is; `vpmu-intel`,
//! `vpmu-amd` and `vpmu-ia64` supply them. A [`Cpu`] knows who owns each physical counter and what
//! each register holds. A [`Vcpu`] holds what one guest CPU may observe. The embedder lends its
//! [`Hardware`] for one call and gets work back. Nothing allocates, and no guest can cause a panic.
//!
//! # A complete embedding
//!
//! The hardware here is a simulated Zen 4 from `vpmu-sim`. A real hypervisor enables the `native`
//! feature, and has VMRUN where this one calls `enter`, `run` and `exit`.
//!
//! ```
//! use vpmu_core::embedding::Refusal;
//! use vpmu_core::{Cpu, Domain, Extension, HostConfig, Lvtpc, Model, Policy, Vcpu};
//! use vpmu_sim::{self as sim, Event, Machine, Ring};
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let machine = Machine::named("zen4").unwrap();
//! let mut core = machine.core(0, sim::Options::default());
//! let (mut hardware, mut judge) = (core.cpu(0), sim::Guest::new(0));
//!
//! // Once for each physical CPU, then for each guest, then for each of its vCPUs.
//! let cpuid = |leaf, subleaf| machine.processor(0).cpuid(leaf, subleaf).into();
//! let model = Model::detect(&[vpmu_intel::VENDOR, vpmu_amd::VENDOR], cpuid, &mut hardware);
//! let cpu = Cpu::start(0, &model, &HostConfig::new(Extension::Svm), &mut hardware)?;
//! let domain = Domain::new(cpu.guest_model(), Policy::default());
//! let mut vcpu = Vcpu::new(&domain)?;
//! let mut msr_permissions = [0; 8192];
//!
//! // The scheduler picks the vCPU. Its CPUID, APIC and MSR accesses exit.
//! vcpu.load(&cpu, &mut hardware)?;
//! let mut leaf = cpuid(0x8000_0022, 0);
//! domain.model().edit_cpuid(0x8000_0022, 0, &mut leaf);
//! vcpu.set_lvtpc(Lvtpc::NMI);
//! vcpu.write_msr(&cpu, &mut hardware, 0xc001_0201, -1000_i64 as u64)?;
//! vcpu.write_msr(&cpu, &mut hardware, 0xc001_0200, 0x53_00c0)?; // interrupt on instruction 1,000
//! assert_eq!(vcpu.read_msr(&cpu, &mut hardware, 0x10), Err(Refusal::NotPmu));
//!
//! let mut interrupts = 0;
//! for instructions in [1000, 25] {
//!     let entry = vcpu.before_entry(&cpu, &mut hardware, || 0 /* nanoseconds */)?;
//!     if entry.intercepts_changed {
//!         vcpu.intercepts().fill_svm_map(&mut msr_permissions); // and the RDPMC intercept
//!     }
//!     interrupts += entry.interrupt.iter().count(); // inject it as its `delivery` says
//!     hardware.enter(&judge, sim::Entry::Svm, |_| false);
//!     hardware.run(Event::Instructions, Ring::User, instructions);
//!     hardware.exit(&mut judge);
//!     vcpu.after_exit(&cpu, &mut hardware, None)?;
//!     if hardware.take_interrupt() {
//!         let _ours = cpu.overflow(&mut hardware, |_| {}); // in the NMI handler
//!     }
//! }
//! assert_eq!((interrupts, vcpu.rdpmc(&cpu, &mut hardware, 0)?), (1, 25));
//! vcpu.save(&cpu, &mut hardware)?; // it can now load on any CPU
//! # Ok(()) }
//! ```
//!
//! # Beyond that
//!
//! | To | See |
//! |---|---|
//! | have the VMCS or VMCB filled in | [`Vcpu::before_vmx_entry`], [`Vcpu::before_svm_entry`] |
//! | start on a kernel's stack | [`Cpu::start_in`], [`Domain::new_in`] |
//! | handle a whole exit in one call | [`Vcpu::emulate_vmx_exit`], [`Vcpu::emulate_wrmsr`] and its like |
//! | migrate | [`Vcpu::snapshot`], [`Vcpu::restore`], [`Model::level`] |
//! | let a guest run guests | [`Vcpu::set_svm_enabled`], [`Vcpu::enter_inner_guest`] |
//! | offer branch records, PEBS or IBS | [`Facilities`] |
//! | limit a guest | [`policy`], [`Model::switched_off`] |
//! | work without a PMU | [`Cpu::software`], [`Vcpu::credit`] |
//! | count or profile in the host | [`HostConfig::reserve`], [`host`], [`profiler`] |
//! | serve Xen's paravirtual guests | [`paravirt`] |

#![no_std]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unreachable,
    clippy::unwrap_used
)]

// The modules, from the lowest layer to the highest. `tests/layers.rs` holds them to their order.

// Words and values.
mod apic;
mod bits;
mod cpuid;
mod encoding;
mod error;
mod event;
mod facility;
mod format;
mod hardware;
mod list;
mod register;
mod set;
mod snapshot;
mod storm;
mod table;

// What a PMU is, and what a guest may do with it.
mod domain;
mod filter;
mod model;
pub mod vendor;

// A physical CPU, and then a virtual one. `vcpu/counters/residency.rs` says why guests are isolated.
mod cpu;
mod vcpu;

// What only some hypervisors need.
#[cfg(all(feature = "native", any(target_arch = "x86", target_arch = "x86_64")))]
pub mod native;
#[cfg(feature = "paravirt")]
pub mod paravirt;
#[cfg(feature = "profiler")]
pub mod profiler;
pub mod svm;
pub mod vmx;
#[cfg(any(feature = "paravirt", feature = "profiler"))]
mod xen;

pub use apic::{Delivery, Interrupt, Lvtpc};
pub use cpu::{Claim, Cpu, Extension, HostConfig, StartError};
pub use domain::{Domain, Policy};
pub use error::{Exception, Fault, Misuse};
pub use event::Ring;
pub use facility::Facilities;
pub use hardware::Hardware;
pub use model::{Model, StoredModelError};
pub use register::Register;
pub use snapshot::{RestoreError, Snapshot};
pub use vcpu::{Entry, NoEntry, Vcpu, WideVcpu};

/// The rest of what an embedder meets in arguments and results.
pub mod embedding {
    pub use crate::apic::{Undeliverable, Vector};
    pub use crate::cpuid::CpuidLeaf;
    pub use crate::domain::{Access, InnerIntercepts, Intercepts};
    pub use crate::error::{Refusal, Unfit, check_rdpmc_privilege};
    pub use crate::hardware::{AccessFault, NoHardware};
    pub use crate::model::ModelBytes;
    pub use crate::register::RegisterFile;
    pub use crate::snapshot::{SavedRegister, SavedRegisters, Section, SnapshotBytes};
    pub use crate::vcpu::{GlobalControlSlot, Narrow, Nesting, Storage, Wide};
}

/// For an operator: events, and the parts of a [`Policy`].
pub mod policy {
    pub use crate::event::{Event, EventPattern, NamedEvent, NamedEvents};
    pub use crate::filter::{Filter, FilterFull};
    pub use crate::storm::StormLimit;
}

/// For a hypervisor that counts on its own behalf: see [`Cpu::claim`] and [`Cpu::select`].
pub mod host {
    pub use crate::cpu::{
        ClaimedCounters, Clocks, Counts, HostError, HostOverflow, Owner, Permission, Reading,
        UserAccess,
    };
    pub use crate::event::Request;
}

/// For tools that list, decode and explain what a [`Model`] has and what a [`Vcpu`] counts.
pub mod describe {
    pub use crate::cpuid::Signature;
    pub use crate::error::NoPmu;
    pub use crate::facility::NotOffered;
    pub use crate::format::Name;
    pub use crate::model::{CounterInfo, Fate, RawEvent, RegisterInfo};
    pub use crate::set::{CounterId, CounterSet};
    pub use crate::vcpu::Counting;
}

// Each type is documented once, in its audience's module, and can be imported from the root as well.
#[doc(hidden)]
#[cfg(any(feature = "paravirt", feature = "profiler"))]
pub use xen::SharedWord;
#[doc(hidden)]
pub use {describe::*, embedding::*, host::*, policy::*, svm::*, vmx::*};
