//! One physical CPU: who owns each counter, and what each register holds now.

mod bank;
mod branches;
mod config;
mod controls;
mod counting;
mod counts;
mod globals;
mod host;
mod kind;
mod level_interrupt;
mod mask;
mod occupancy;
mod offers;
mod overflow;
mod placement;
mod power;
mod request;
mod sampling;
mod selftest;
mod shared;
mod signals;
mod start;
mod strays;
mod stuck_at_zero;
mod vmx;

pub use config::{Extension, HostConfig, StartError};
pub use counting::{Clocks, Counts, Permission, Reading, UserAccess};
pub use host::ClaimedCounters;
pub use overflow::Claim;
pub use request::{HostError, Owner};
pub use sampling::HostOverflow;
pub use vmx::{VmxCapabilities, VmxSetup};

pub(crate) use bank::Bank;
pub(crate) use config::Gating;
pub(crate) use kind::Kind;
pub(crate) use occupancy::Location;
pub(crate) use signals::Doorbell;
pub(crate) use strays::Departure;

use controls::PhysicalControls;
use counts::PhysicalCounts;
use occupancy::Occupancy;
use shared::Shared;
use signals::Signals;

use crate::error::{Misuse, Unfit};
use crate::hardware::Hardware;
use crate::model::Model;
use crate::set::CounterSet;
use crate::vendor::{Layout, Offers, Spec, Traits};

/// The PMU of one physical CPU (one thread, where cores have several).
///
/// Make every call on that CPU, with its [`Hardware`] and without being preempted.
/// [`Cpu::overflow`] may interrupt any other call; nothing else may.
#[derive(Debug)]
pub struct Cpu {
    // What start-up has found or was told. It never changes.
    spec: Spec,
    layout: Layout,
    config: HostConfig,
    /// The facilities that guests can have. The layout may have more.
    offers: Offers,
    gating: Gating,
    vmx: Option<VmxSetup>,
    /// There is no PMU behind this CPU, and it takes any model.
    is_software: bool,
    hardware_identity: Option<u64>,
    /// The counters that guests may use. Every counter is in one of these three sets.
    pool: CounterSet,
    reserved: CounterSet,
    firmware: CounterSet,

    occupancy: Occupancy,
    kind: Shared<Kind>,
    /// The pool's general counters are lent to the profiler.
    taken_over: Shared<bool>,
    counts: PhysicalCounts,
    controls: PhysicalControls,
    branches: branches::PhysicalBranches,
    globals: globals::Globals,
    signals: Signals,
    host: host::HostCounters,
}

impl Cpu {
    /// The PMU that guests get by default: every counter that is not reserved and, on a hybrid
    /// processor, only what all core types share.
    pub fn guest_model(&self) -> Model {
        self.spec_for_guests().on_any_core().within(self.pool).into()
    }

    /// The PMU for a guest that is pinned to this type of core.
    pub fn pinned_guest_model(&self) -> Model {
        self.spec_for_guests().within(self.pool).into()
    }

    fn spec_for_guests(&self) -> Spec {
        Spec { offers: self.offers, ..self.spec }
    }

    /// Whether a guest that is shown `guest` can run here.
    pub(crate) fn admits(&self, guest: &Spec) -> Result<(), Unfit> {
        Unfit::unless([(guest.offers.fits(&self.offers), Unfit::Facilities)])?;
        if self.is_software { Ok(()) } else { guest.fits(&self.spec, self.pool) }
    }

    /// What each VMCS needs; `None` if VMX has no part in switching this PMU.
    #[inline]
    pub fn vmx_setup(&self) -> Option<VmxSetup> {
        self.vmx
    }

    pub(crate) fn spec(&self) -> &Spec {
        &self.spec
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// How its guests are gated, unless their mode asks for another way.
    pub(crate) fn gating(&self) -> Gating {
        self.gating
    }

    pub(crate) fn pool(&self) -> CounterSet {
        self.pool
    }

    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        self.kind.get()
    }

    pub(crate) fn occupancy(&self) -> &Occupancy {
        &self.occupancy
    }

    pub(crate) fn counts(&self) -> &PhysicalCounts {
        &self.counts
    }

    pub(crate) fn controls(&self) -> &PhysicalControls {
        &self.controls
    }

    pub(crate) fn signals(&self) -> &Signals {
        &self.signals
    }

    pub(crate) fn is_software(&self) -> bool {
        self.is_software
    }

    #[inline]
    pub(crate) fn is_taken_over(&self) -> bool {
        self.taken_over.get()
    }

    /// Whether the loaded vCPU may use the hardware.
    #[inline]
    pub(crate) fn lends_counters(&self) -> bool {
        !self.is_software && !self.is_taken_over()
    }

    /// Whether RDPMC could show a guest a counter that several cores share, and that is in use.
    pub(crate) fn rdpmc_reaches_others(&self) -> bool {
        self.layout.has(Traits::SHARED_COUNTERS) && !self.config.shared_counters_unused
    }

    /// Refuses another CPU's hardware, where it can be told.
    #[inline(always)]
    pub(crate) fn require_own(&self, hardware: &impl Hardware) -> Result<(), Misuse> {
        match hardware.identity().zip(self.hardware_identity) {
            Some((lent, own)) if lent != own => Err(Misuse::WrongHardware),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub(crate) fn require_idle(&self, hardware: &impl Hardware) -> Result<(), Misuse> {
        self.require_own(hardware)?;
        self.occupancy.require_idle()
    }
}
