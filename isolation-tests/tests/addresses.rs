//! At every address near a PMU's registers, a guest finds what its twin does.

use std::ops::Range;

use isolation_tests::{Offer, Op, Setup, Trial};
use vpmu_sim::Machine;

const ADDRESSES: [Range<u32>; 5] = [
    0..0x2000,
    0x1_07c0..0x1_07e0,
    0xc000_0000..0xc000_0400,
    0xc001_0000..0xc001_0400,
    0xc001_1000..0xc001_1040,
];
/// No register that holds an address takes it, and few others do.
const VALUE: u64 = 0x5454_5454_5454_5454;

fn try_each_address(offer: Offer) {
    let setup = Setup { offers: [offer; 3], ..Setup::default() };
    for machine in Machine::all() {
        for range in ADDRESSES {
            let ops: Vec<_> = range.map(|address| Op::Stray(address, VALUE)).collect();
            Trial::run(&machine, &setup, &ops).unwrap();
        }
    }
}

#[test]
fn with_counters_alone() {
    try_each_address(Offer::default());
}

#[test]
fn with_every_facility() {
    try_each_address(Offer::ALL);
}
