//! The machine and the domains that a trial starts with.

use std::path::Path;

use vpmu_harness::internals::{
    DomainSetup, Engine, Event, EventPattern, GuestPmu, MachineSetup, Offered, Statement,
};
use vpmu_sim::{Core, Machine, Name};

use super::{CPUS, Checked, DOMAINS, Mismatch, ODD_ONE, Trial};
use crate::family::Family;
use crate::{Kind, Offer, Setup};

/// The counters that firmware may leave running: general counters 1 and 3, and fixed counter 2.
const FIRMWARE_COUNTERS: [u64; 3] = [1 << 1, 1 << 3, 1 << 34];

impl Trial {
    /// Boots `machine`, with the first vCPU running on CPU 0.
    pub fn new(machine: &Machine, setup: &Setup) -> Checked<Self> {
        let mut names = Vec::new();
        for &kind in machine.kinds() {
            names.extend(Core::bare(kind).cpu(0).names());
        }
        names.sort();
        names.dedup();
        let family = Family::of(&Core::bare(machine.processor(0)).cpu(0));
        let mut setup = *setup;
        let is_granted = setup.offers.iter().any(|offer| offer.branches || offer.samples);
        let mut bare = Core::bare(machine.processor(0));
        let record_names = bare.cpu(0).record_names().filter(|_| is_granted).collect();
        // The twins cannot follow a hole among the counters, and two counters are too few to share.
        let leaves_hole = family == Family::Itanium || machine.processor(0).threads() == 2;
        if leaves_hole || setup.reserve && !names.contains(&Name::Rdpmc(2)) {
            setup.firmware = None;
        }
        // One `psr` statement makes two accesses, which a twin cannot follow.
        setup.counts_accesses &= family != Family::Itanium;
        let firmware = |choice| FIRMWARE_COUNTERS[usize::from(choice) % FIRMWARE_COUNTERS.len()];
        let host = MachineSetup {
            cpus: Some(CPUS),
            reserve: u8::from(setup.reserve && !names.is_empty()),
            skid: setup.skid.into(),
            errata: setup.errata,
            uncore_unused: setup.uncore_unused,
            on_vector: setup.on_vector,
            no_extension: setup.no_extension,
            credits_exits: setup.counts_accesses,
            firmware: setup.firmware.map_or(0, firmware),
            ..MachineSetup::named(machine.name())
        };
        let booted = Engine::new(&host, Path::new(""));
        let trace = vec![Statement::Machine(Box::new(host))];
        let mut trial = Self {
            engine: booted
                .map_err(|problem| Mismatch { trace: trace.clone(), cause: problem.to_string() })?,
            setup,
            family,
            names,
            record_names,
            trace,
            cpu: 0,
            scheduled: Default::default(),
            vcpus: Default::default(),
            snapshot: None,
            profile: None,
            is_profiler_unknown: false,
            may_have_edited_page: false,
            nmi_cpu: None,
            unretired: None,
        };
        trial.engine.hypervisor().check_invariants(true);
        trial.create_domains()?;
        trial.switch(0)?;
        // A guest without a PMU has no twin, and so little is asked of it.
        let is_all_the_guests = !setup.reserve && setup.firmware.is_none();
        if is_all_the_guests && !trial.names.is_empty() && trial.twin().is_none() {
            return Err(trial.mismatch("the guest has no counters"));
        }
        // Nor is much asked of one that is not shown its records.
        let must_record =
            setup.offers[0].branches && !setup.no_extension && !trial.record_names.is_empty();
        if must_record && trial.twin().is_some_and(|twin| !twin.has_branches()) {
            return Err(trial.mismatch("the guest has no branch records"));
        }
        Ok(trial)
    }

    fn create_domains(&mut self) -> Checked {
        let domain = |setup| Statement::Domain(Box::new(setup));
        let [first, second, ordinary] =
            std::array::from_fn(|n| granted(DOMAINS[n], self.setup.offers[n]));
        self.execute(domain(DomainSetup { privileged: true, ..first }))?;
        self.execute(domain(second))?;
        let odd = domain(self.make_odd(ordinary.clone()));
        if !matches!(self.setup.odd_one, Kind::Levelled(_) | Kind::Paravirtual) {
            return self.execute(odd).map(drop);
        }
        if self.engine.execute(&odd).is_ok() {
            self.trace.push(odd);
            return Ok(());
        }
        // This host cannot present that machine, or has no paravirtual interface.
        self.engine.execute(&Statement::Destroy(DOMAINS[ODD_ONE].into())).ok();
        self.setup.odd_one = Kind::Ordinary;
        self.execute(domain(ordinary)).map(drop)
    }

    fn make_odd(&self, mut domain: DomainSetup) -> DomainSetup {
        match self.setup.odd_one {
            Kind::Ordinary => {}
            Kind::Paravirtual => domain.pv = true,
            Kind::Off => domain.pmu = GuestPmu::Off,
            Kind::Filtered => {
                let denied = Event::Code(self.family.commonest_event().code);
                domain.deny.push(EventPattern::Event(denied));
            }
            Kind::Levelled(choice) => domain.pmu = GuestPmu::Like(self.older(choice).into()),
        }
        domain
    }

    /// The name of a machine to level with.
    pub(super) fn older(&self, choice: u8) -> &'static str {
        let older: &[_] = match self.family {
            Family::Amd => &["k10", "zen3", "zen4"],
            _ => &["yonah", "core2", "nehalem", "haswell", "skylake", "icelake"],
        };
        older[usize::from(choice) % older.len()]
    }
}

fn granted(name: &str, Offer { branches, samples, data }: Offer) -> DomainSetup {
    let items = [(Offered::Lbr, branches), (Offered::Pebs, samples), (Offered::Ibs, samples)];
    let offer = items.into_iter().filter(|&(_, is_granted)| is_granted).map(|(item, _)| item);
    DomainSetup { offer: offer.collect(), no_data: samples && !data, ..DomainSetup::named(name) }
}
