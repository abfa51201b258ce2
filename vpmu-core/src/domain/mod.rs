//! What the vCPUs of one guest have in common.

mod inner;
mod intercepts;
mod listing;
mod map;
mod permission_map;
mod plain_events;
mod verdict;

use core::mem::MaybeUninit;

pub use inner::InnerIntercepts;
pub(crate) use inner::Kept;
pub use intercepts::{Access, Intercepts};
pub(crate) use intercepts::{Direct, Lent};
pub(crate) use map::{Lookup, Shortcut, ShortcutKind};
pub(crate) use permission_map::{AlwaysTrapping, FilledMap};

use plain_events::PlainEvents;

use crate::error::Fault;
use crate::event::{NamedEvent, NamedEvents};
use crate::facility::Facilities;
use crate::filter::Filter;
use crate::model::{Model, RegisterInfo, Wiring};
use crate::register::Register;
use crate::set::CounterSet;
use crate::storm::StormLimit;
use crate::vendor::{Address, Layout};

/// The limits that an operator puts on a domain. The default is safe for untrusted guests.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The events that the domain may count.
    pub filter: Filter,
    /// How many overflow interrupts each of its vCPUs may cause.
    pub storm_limit: StormLimit,
    /// A promise that no other domain ever runs on a sibling thread of this one's CPUs. It may then
    /// count the events that see or disturb a sibling, and use AnyThread.
    pub whole_core: bool,
    /// Those that the domain gets, if its model has them. The default is none.
    pub facilities: Facilities,
}

/// A guest's PMU model with its policy, and the tables that serve its accesses.
///
/// It never changes, so like guests can share one.
#[derive(Clone, Debug)]
pub struct Domain {
    pub(crate) model: Model,
    pub(crate) policy: Policy,
    pub(crate) layout: Layout,
    pub(crate) map: map::AddressMap,
    wiring: Wiring,
    pub(crate) always_trapping: AlwaysTrapping,
    pub(crate) plain_events: PlainEvents,
    /// The counters without a plain select that may count instructions.
    pub(crate) may_count_instructions: CounterSet,
}

impl Domain {
    /// Only a constant is sure to be written to its place with no copy on the stack.
    const BLANK: Self = Self {
        model: Model::UNKNOWN,
        policy: Policy {
            filter: Filter::NONE,
            storm_limit: StormLimit::USUAL,
            whole_core: false,
            facilities: Facilities::empty(),
        },
        layout: Layout::NONE,
        map: map::AddressMap::EMPTY,
        wiring: Wiring::NONE,
        always_trapping: AlwaysTrapping::NONE,
        plain_events: PlainEvents::NONE,
        may_count_instructions: CounterSet::EMPTY,
    };

    /// A domain that is shown `model`. On a kernel's stack, use [`Self::new_in`].
    pub fn new(model: Model, policy: Policy) -> Self {
        let mut domain = Self::BLANK;
        domain.model = model;
        domain.policy = policy;
        domain.model.show(domain.policy.facilities);
        domain.build_tables();
        domain
    }

    /// [`Self::new`] in the memory where the domain will stay, for want of room on the stack.
    pub fn new_in(place: &mut MaybeUninit<Self>, model: Model, policy: Policy) -> &mut Self {
        let domain = place.write(Self::BLANK);
        domain.model = model;
        domain.policy = policy;
        domain.model.show(domain.policy.facilities);
        domain.build_tables();
        domain
    }

    #[inline(never)]
    fn build_tables(&mut self) {
        self.wiring = Wiring::of(&self.model, |_| {});
        self.layout.rebuild(&self.model.spec, |address| self.map.insert(address));
        self.always_trapping = AlwaysTrapping::of(self.layout.ranges);
        self.plain_events = PlainEvents::of(self);
        let (spec, instructions) = (&self.model.spec, self.model.event(NamedEvent::Instructions));
        let counts =
            |id| instructions.is_some_and(|it| spec.family.counts(spec.tied_event(id), it));
        let tied = spec.fixed.iter().filter(|&id| counts(id)).collect();
        self.may_count_instructions = (spec.general - self.layout.plainly_selected) | tied;
        self.map.finish(&self.layout, self.lists_events());
    }

    /// Whether a filter or levelling has a say in what it counts.
    fn lists_events(&self) -> bool {
        !self.policy.filter.is_empty() || self.model.is_levelled()
    }

    /// The PMU that the guest sees, with the facilities that it is granted.
    #[inline]
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The limits that it was given.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Whether the library answers for this address, if only with a fault or for some of its bits.
    #[inline]
    pub fn is_arch_pmu_msr(&self, register: impl Into<Register>) -> bool {
        let register = register.into();
        self.map.may_claim(register) && self.model.is_arch_pmu_msr(register)
    }

    /// Describes the register at an address.
    pub fn register(&self, register: impl Into<Register>) -> Option<RegisterInfo> {
        let register = register.into();
        let record = || self.layout.place_of(register).map(|(_, place)| place.address());
        let address = self.map.find(register).copied().or_else(record)?;
        Some(self.wiring.describe(&self.model, &address))
    }

    /// The fault for a write to `address` that starts an event outside `allowed`.
    #[inline(never)]
    pub(crate) fn check_events(
        &self,
        allowed: NamedEvents,
        address: &Address,
        value: u64,
    ) -> Result<(), Fault> {
        self.model.check_events(allowed, &self.wiring.describe(&self.model, address), value)
    }
}
