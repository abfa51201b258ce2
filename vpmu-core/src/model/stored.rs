//! A model as bytes, to store with a guest or to send to another host.

use arrayvec::ArrayVec;

use super::{Model, unknown};
use crate::cpuid::Signature;
use crate::encoding::{Damaged, Reader, Writer, require_sealed};
use crate::error::NoPmu;
use crate::event::NamedEvents;
use crate::list::bounded_list;
use crate::set::{CounterId, CounterSet, MAX_COUNTERS};
use crate::vendor::{Errata, EventLists, Features, Generation, HostFeatures, Offers, Spec, Vendor};

const MAGIC: [u8; 4] = *b"VPMM";
const FORMAT: u16 = 1;
const MAX_BYTES: usize = 128;

bitflags::bitflags! {
    struct Flags: u8 {
        const LEVELLED = 1 << 0;
        const HYBRID = 1 << 1;
        const HAS_TSC = 1 << 2;
        const SWITCHED_OFF = 1 << 3;
        /// There is no PMU for another reason than the embedder's wish.
        const ABSENT = 1 << 4;
    }
}

bounded_list! {
    /// A [`Model`] as bytes.
    ModelBytes[u8; MAX_BYTES]
}

/// Why bytes were refused as a [`Model`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum StoredModelError {
    /// They are not a model, or not a whole one.
    #[error("the stored model is damaged: {0}")]
    Damaged(&'static str),
    /// A later release wrote them.
    #[error("the stored model has format {0}; this release reads format {FORMAT}")]
    UnknownFormat(u16),
    /// None of the vendors has the family with this tag.
    #[error("the stored model is of family {}, which none of the vendors has", .0.escape_ascii())]
    UnknownFamily([u8; 4]),
    /// They describe a PMU that its family cannot have.
    #[error("the stored model is impossible: {0}")]
    Impossible(&'static str),
}

impl From<Damaged> for StoredModelError {
    fn from(Damaged(how): Damaged) -> Self {
        Self::Damaged(how)
    }
}

impl Model {
    /// The encoding, which has a version and a checksum. Every later release can read it.
    pub fn to_bytes(&self) -> ModelBytes {
        let Spec {
            family,
            signature,
            generation,
            lists,
            version,
            general,
            fixed,
            general_width,
            fixed_width,
            events,
            features,
            errata,
            host_features,
            offers,
            on_every_core,
            variant,
            has_tsc,
            no_pmu,
        } = self.spec;
        let mut flags = match no_pmu {
            None => Flags::empty(),
            Some(NoPmu::SwitchedOff) => Flags::SWITCHED_OFF,
            Some(_) => Flags::ABSENT,
        };
        flags.set(Flags::LEVELLED, generation == Generation::Mixed && no_pmu.is_none());
        flags.set(Flags::HYBRID, on_every_core.is_some());
        flags.set(Flags::HAS_TSC, has_tsc);

        let mut bytes = ArrayVec::new();
        let mut writer = Writer(&mut bytes);
        writer.put(&MAGIC);
        writer.put(&FORMAT.to_le_bytes());
        writer.put(&events.bits().to_le_bytes());
        writer.put(&family.tag());
        writer.put(&[version, general_width, fixed_width, flags.bits()]);
        for word in [
            signature.0,
            variant,
            general.0,
            fixed.0,
            on_every_core.unwrap_or_default().0,
            features.0,
            errata.0,
            host_features.0,
            no_pmu.map_or(lists, |_| EventLists::of(None)).to_bits(),
        ] {
            writer.put(&word.to_le_bytes());
        }
        offers.to_words().into_iter().for_each(|word| writer.put(&word.to_le_bytes()));
        writer.seal();
        ModelBytes(bytes)
    }

    /// Decodes exactly one model, which must be one that a family of `vendors` can have.
    ///
    /// The bytes need not be trusted. Whether a host can present the model is for [`Self::fits`]
    /// to say, which also refuses one that lacks the host's errata.
    pub fn from_bytes(vendors: &[Vendor], bytes: &[u8]) -> Result<Self, StoredModelError> {
        let mut reader = Reader(bytes);
        if reader.take()? != MAGIC {
            return Err(StoredModelError::Damaged("it does not start with VPMM"));
        }
        let format = reader.u16()?;
        if format != FORMAT {
            return Err(StoredModelError::UnknownFormat(format));
        }
        require_sealed(bytes)?;

        let spec = read_spec(&mut reader, vendors)?;
        check_shape(&spec).map_err(StoredModelError::Impossible)?;
        // Only what detection and levelling can give comes through this unchanged.
        let model = Self::from(match spec.no_pmu {
            Some(reason) => spec.without_pmu(reason),
            None => spec.within(spec.counters()),
        });
        match model.no_pmu() {
            Some(NoPmu::Malformed(flaw)) => Err(StoredModelError::Impossible(flaw)),
            _ if *model.to_bytes() == *bytes => Ok(model),
            _ => Err(StoredModelError::Impossible("its parts contradict each other")),
        }
    }
}

fn check_shape(spec: &Spec) -> Result<(), &'static str> {
    let below_fixed = CounterSet::first(CounterId::FIRST_FIXED.0.into());
    let apart = (spec.general - below_fixed).is_empty() && !spec.fixed.meets(below_fixed);
    let in_range = (spec.counters() - CounterSet::first(MAX_COUNTERS as u32)).is_empty();
    let plausible = |counters: CounterSet, width| counters.is_empty() || (32..64).contains(&width);
    if !in_range || !(apart || spec.fixed.is_empty()) {
        Err("no PMU has such counters")
    } else if !plausible(spec.general, spec.general_width)
        || !plausible(spec.fixed, spec.fixed_width)
    {
        Err("no counter has such a width")
    } else {
        Ok(())
    }
}

fn read_offers(reader: &mut Reader<'_>) -> Result<Offers, StoredModelError> {
    let mut words = [0; _];
    words.iter_mut().try_for_each(|word| reader.u32().map(|read| *word = read))?;
    Ok(Offers::from_words(words))
}

fn read_spec(reader: &mut Reader<'_>, vendors: &[Vendor]) -> Result<Spec, StoredModelError> {
    let events = NamedEvents::from_bits(reader.u16()?);
    let tag = reader.take()?;
    let known = vendors.iter().flat_map(|vendor| vendor.families).copied();
    let family = known
        .chain([unknown::spec(Signature(0)).family])
        .find(|family| family.tag() == tag)
        .ok_or(StoredModelError::UnknownFamily(tag))?;
    let [version, general_width, fixed_width, flags] = reader.take()?;
    let flags = Flags::from_bits_truncate(flags);
    let absent = NoPmu::Absent("the model was stored without a PMU");
    let mut spec = Spec {
        family,
        events,
        version,
        general_width,
        fixed_width,
        generation: Generation::Mixed,
        has_tsc: flags.contains(Flags::HAS_TSC),
        no_pmu: (flags.contains(Flags::SWITCHED_OFF).then_some(NoPmu::SwitchedOff))
            .or(flags.contains(Flags::ABSENT).then_some(absent)),
        // These are read in the order in which they stand.
        signature: Signature(reader.u32()?),
        variant: reader.u32()?,
        general: CounterSet(reader.u32()?),
        fixed: CounterSet(reader.u32()?),
        on_every_core: flags.contains(Flags::HYBRID).then_some(CounterSet(reader.u32()?)),
        features: Features(reader.u32()?),
        errata: Errata(reader.u32()?),
        host_features: HostFeatures(reader.u32()?),
        lists: EventLists::from_bits(reader.u32()?, family.event_table())
            .ok_or(StoredModelError::Impossible("it names event lists that this release lacks"))?,
        offers: read_offers(reader)?,
    };
    // A family may number its generations anew in each release, so the number is not stored.
    if !flags.contains(Flags::LEVELLED) {
        spec.generation = family.generation(&spec);
    }
    Ok(spec)
}
