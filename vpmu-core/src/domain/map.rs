//! From a guest's address to a register, in constant time.

use arrayvec::ArrayVec;

use crate::register::Register;
use crate::set::{CounterId, CounterSet};
use crate::vendor::{Address, Layout, MAX_ADDRESSES, Target};

/// One for each address up to 0x3fff, where the last of Intel's uncore registers is.
const BUCKETS: usize = 1 << 14;

/// No address of the PMU falls in the bucket.
const FOREIGN: u8 = u8::MAX;
/// Only addresses without a register do.
const HIDDEN: u8 = u8::MAX - 1;

bitflags::bitflags! {
    /// Which short cut serves an address, if any does. Testing bits is cheaper than a jump table.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct ShortcutKind: u8 {
        const COUNT = 1 << 0;
        const SELECT = 1 << 1;
        const GLOBAL_CONTROL = 1 << 2;
    }
}

/// All that the short cuts need to know of an address, in one place.
#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
pub(crate) struct Shortcut {
    pub register: Register,
    pub kind: ShortcutKind,
    /// The number of its counter, and of that counter's select.
    pub index: u8,
    pub counter: CounterSet,
    /// The counter whose count it reads. Any other address has a number that no counter can.
    pub reads: CounterId,
    /// A write with any of these bits takes the general path.
    pub general_bits: u64,
    /// The bits of a write that are stored.
    pub stored_bits: u64,
}

impl Shortcut {
    fn new(address: &Address, layout: &Layout, lists_events: bool) -> Self {
        use ShortcutKind as Kind;
        let (kind, index, general_bits, stored_bits) = match address.target {
            Target::Count(id) => (Kind::COUNT, id.0, 0, layout.counters[id].mask),
            Target::SignExtendedCount(id) => (Kind::COUNT, id.0, 1 << 31, u32::MAX.into()),
            Target::Control(id) if layout.controls[id].plain_select != 0 => {
                // A list of events may go by any bit of the upper half.
                let judged = if lists_events { u64::MAX << 32 } else { 0 };
                let control = &layout.controls[id];
                (
                    Kind::SELECT,
                    id.0,
                    control.writable & (!control.plain_select | judged),
                    control.writable,
                )
            }
            Target::GlobalControl => (Kind::GLOBAL_CONTROL, 0, 0, layout.global.control_bits),
            _ => (Kind::empty(), 0, 0, 0),
        };
        Self {
            register: address.register,
            kind,
            index,
            counter: CounterSet::of(CounterId(index)),
            reads: CounterId(if kind == Kind::COUNT { index } else { u8::MAX }),
            general_bits: general_bits | address.faulting,
            stored_bits,
        }
    }
}

/// What the first look at an address shows.
pub(crate) enum Lookup<'a> {
    Foreign,
    Shortcut(&'a Shortcut),
    Unknown,
}

#[derive(Clone, Debug)]
pub(crate) struct AddressMap {
    /// For each bucket, the position in `addresses` of the first address that fell in it.
    buckets: [u8; BUCKETS],
    addresses: ArrayVec<Address, MAX_ADDRESSES>,
    /// One for each of `addresses`.
    shortcuts: ArrayVec<Shortcut, MAX_ADDRESSES>,
}

impl AddressMap {
    pub const EMPTY: Self = Self {
        buckets: [FOREIGN; _],
        addresses: ArrayVec::new_const(),
        shortcuts: ArrayVec::new_const(),
    };

    /// The low 14 bits, plus an offset that the higher ones choose. That keeps the MSRs that guests
    /// use most (x2APIC, TSC deadline, segment bases) out of the buckets of every PMU.
    #[inline(always)]
    fn bucket(Register(address): Register) -> usize {
        (address.wrapping_mul(1 << 18 | 3) >> 18) as usize % BUCKETS
    }

    #[inline(always)]
    fn position(&self, register: Register) -> u8 {
        self.buckets.get(Self::bucket(register)).copied().unwrap_or(FOREIGN)
    }

    fn mark(&mut self, register: Register, position: u8) {
        if let Some(bucket) = self.buckets.get_mut(Self::bucket(register)) {
            *bucket = position.min(*bucket);
        }
    }

    /// The builder passes on no more addresses than there is room for.
    pub fn insert(&mut self, address: Address) {
        let position = self.addresses.len() as u8;
        if self.addresses.try_push(address).is_ok() {
            self.mark(address.register, position);
        }
    }

    /// Completes the map, once all addresses are in.
    pub fn finish(&mut self, layout: &Layout, lists_events: bool) {
        for range in layout.ranges {
            (range.first.0..=range.last.0).for_each(|address| self.mark(Register(address), HIDDEN));
        }
        for address in &self.addresses {
            let _ = self.shortcuts.try_push(Shortcut::new(address, layout, lists_events));
        }
    }

    /// Every address that has a register, in the order of their declaration.
    #[inline(always)]
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    #[inline(always)]
    pub fn look_up(&self, register: Register) -> Lookup<'_> {
        let position = self.position(register);
        match self.shortcuts.get(usize::from(position)) {
            Some(shortcut) if shortcut.register == register => Lookup::Shortcut(shortcut),
            None if position == FOREIGN => Lookup::Foreign,
            _ => Lookup::Unknown,
        }
    }

    /// `false` for nearly every address that is not the PMU's, and never for one that is.
    #[inline(always)]
    pub fn may_claim(&self, register: Register) -> bool {
        self.position(register) != FOREIGN
    }

    #[inline(always)]
    pub fn find(&self, register: Register) -> Option<&Address> {
        let first = self.addresses.get(usize::from(self.position(register)))?;
        if first.register == register { Some(first) } else { self.search(register) }
    }

    #[cold]
    fn search(&self, register: Register) -> Option<&Address> {
        self.addresses.iter().find(|address| address.register == register)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::vendor::Format;

    #[test]
    fn registers_that_share_a_bucket_are_both_found() {
        static FORMAT: Format = Format::counter("");
        let [first, second, stranger] = [0xc1, 0x40c1, 0x80c1].map(Register);
        assert_eq!([second, stranger].map(AddressMap::bucket), [AddressMap::bucket(first); 2]);
        let mut map = AddressMap::EMPTY;
        for (register, id) in [(first, 0), (second, 1)] {
            map.insert(Address::new(register, &FORMAT, Target::Count(CounterId(id))));
        }
        map.finish(&Layout::NONE, false);

        let target = |register| map.find(register).map(|address| address.target);
        assert_eq!(target(second), Some(Target::Count(CounterId(1))));
        assert_eq!([target(stranger), target(Register(0xc2))], [None; 2]);
        assert!(matches!(map.look_up(first), Lookup::Shortcut(it) if it.index == 0));
        assert!(matches!(map.look_up(second), Lookup::Unknown));
        assert!(matches!(map.look_up(Register(0xc3)), Lookup::Foreign));
    }
}
