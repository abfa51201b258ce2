//! The addresses and bits that a guest's driver knows. None comes from the library.

use vpmu_core::Register;

pub const TSC: Register = Register(0x10);
pub const MISC_ENABLE: Register = Register(0x1a0);
pub const DEBUGCTL: Register = Register(0x1d9);
pub const FREEZE_ON_PMI: u64 = 1 << 12;
pub const PEBS_ENABLE: Register = Register(0x3f1);
pub const DS_AREA: Register = Register(0x600);

/// The event select of P6, its successors and AMD.
pub mod select {
    pub const USER: u64 = 1 << 16;
    pub const KERNEL: u64 = 1 << 17;
    pub const EDGE: u64 = 1 << 18;
    pub const INTERRUPT: u64 = 1 << 20;
    pub const ANY_THREAD: u64 = 1 << 21;
    pub const ENABLE: u64 = 1 << 22;
    pub const THRESHOLD: u64 = 0xff << 24;

    pub fn event(code: u64, umask: u64) -> u64 {
        code & 0xff | umask << 8 | code >> 8 << 32
    }
}

pub mod p5 {
    use vpmu_core::Register;

    pub const CESR: Register = Register(0x11);
    /// Each counter has a field of CESR this wide, with the bits below.
    pub const FIELD_WIDTH: u32 = 16;
    pub const FIELD: u64 = 0x3ff;
    pub const KERNEL: u64 = 1 << 6;
    pub const USER: u64 = 1 << 7;

    pub const fn count(n: u32) -> Register {
        Register(0x12 + n)
    }
}

pub mod intel {
    use vpmu_core::Register;

    pub const OFFCORE_0: Register = Register(0x1a6);
    pub const OFFCORE_EVENT: u64 = 0xb7;
    /// The registers that qualify events. CPUID does not promise them, so drivers probe.
    pub const QUALIFIERS: [Register; 6] = [
        OFFCORE_0,
        Register(0x1a7),
        Register(0x3f6),
        Register(0x3f7),
        Register(0x1328),
        Register(0x1329),
    ];
    pub const METRICS: Register = Register(0x329);
    pub const CAPABILITIES: Register = Register(0x345);
    pub const STATUS: Register = Register(0x38e);
    pub const FROZEN: u64 = 1 << 59;
    pub const CONTROL: Register = Register(0x38f);
    pub const ENABLE_METRICS: u64 = 1 << 48;
    pub const STATUS_CLEAR: Register = Register(0x390);
    pub const STATUS_SET: Register = Register(0x391);
    pub const GLOBALS: [Register; 3] = [CONTROL, STATUS_CLEAR, STATUS_SET];

    /// The RDPMC index of fixed counter 0.
    pub const FIXED: u32 = 0x4000_0000;
    /// The RDPMC index of PERF_METRICS.
    pub const METRICS_INDEX: u32 = 0x2000_0000;
    /// The fixed counter that PERF_METRICS divides up.
    pub const SLOTS: u32 = 3;
    pub const FIXED_CONTROL: Register = Register(0x38d);
    /// Each fixed counter has a field of that register this wide, with the bits below.
    pub const FIELD_WIDTH: u32 = 4;
    pub const FIELD: u64 = 0xf;
    pub const KERNEL: u64 = 1 << 0;
    pub const USER: u64 = 1 << 1;
    pub const ANY_THREAD: u64 = 1 << 2;
    pub const INTERRUPT: u64 = 1 << 3;

    /// The bit in the global registers of the counter with this RDPMC index.
    pub const fn global_bit(index: u32) -> u64 {
        1 << if index < FIXED { index } else { index - FIXED + 32 }
    }

    pub const fn count(n: u32) -> Register {
        Register(0xc1 + n)
    }

    pub const fn full_width_count(n: u32) -> Register {
        Register(0x4c1 + n)
    }

    pub const fn v6_count(n: u32) -> Register {
        Register(0x1900 + 4 * n)
    }

    /// The newer address, and the older.
    pub const fn select(n: u32) -> [Register; 2] {
        [Register(0x1901 + 4 * n), Register(0x186 + n)]
    }

    /// The newer address, and the older.
    pub const fn fixed_count(n: u32) -> [Register; 2] {
        [Register(0x1980 + 4 * n), Register(0x309 + n)]
    }
}

pub mod netburst {
    use std::ops::Range;

    use vpmu_core::Register;

    pub const COUNTS: Range<u32> = 0x300..0x312;
    pub const CCCRS: Range<u32> = 0x360..0x372;
    pub const ESCRS: Range<u32> = 0x3a0..0x3e2;
    /// The tagging that goes with PEBS.
    pub const TAGGING: Range<u32> = 0x3f0..0x3f3;
    /// The bit of an RDPMC index that asks for the low half only.
    pub const FAST_READ: u32 = 1 << 31;

    // An ESCR's bits.
    pub const USER: u64 = 1 << 2;
    pub const KERNEL: u64 = 1 << 3;

    // A CCCR's bits.
    pub const EXTENDED_CASCADE: u64 = 1 << 11;
    pub const ENABLE: u64 = 1 << 12;
    pub const ANY_THREAD_ACTIVE: u64 = 3 << 16;
    pub const COMPARE: u64 = 1 << 18;
    pub const INTERRUPT: u64 = 1 << 26;
    pub const CASCADE: u64 = 1 << 30;
    pub const OVERFLOW: u64 = 1 << 31;

    pub const fn count(n: u32) -> Register {
        Register(COUNTS.start + n)
    }

    pub const fn cccr(n: u32) -> Register {
        Register(CCCRS.start + n)
    }

    pub const fn side(counter: u32) -> u32 {
        if counter < 16 { counter / 2 % 2 } else { counter % 2 }
    }
}

pub mod lbr {
    use vpmu_core::Register;

    // In DEBUGCTL.
    pub const IN_DEBUGCTL: u64 = 1 << 0;
    pub const FREEZE: u64 = 1 << 11;

    /// In the global status.
    pub const FROZEN: u64 = 1 << 58;

    pub const FIRST_FROM: u32 = 0x680;
    pub const FIRST_INFO: u32 = 0xdc0;
    pub const TSX_FLAGS: u64 = 0b11 << 61;
    pub const FILTER: Register = Register(0x1c8);
    pub const CALL_STACK_IN_FILTER: u64 = 1 << 9;
    pub const TOP: Register = Register(0x1c9);
    pub const LAST_FROM: Register = Register(0x1dd);

    pub const CONTROL: Register = Register(0x14ce);
    pub const IN_CONTROL: u64 = 1 << 0;
    pub const CALL_STACK: u64 = 1 << 3;
    /// Both rings, and every kind.
    pub const TAKES_ALL: u64 = 0x7f_0006;
    pub const FIRST_NEW_INFO: u32 = 0x1200;
    pub const LAST_INFO: Register = Register(0x1e0);
    pub const LOGGED_COUNTS: u64 = 0xff << 32;
    pub const DEPTH: Register = Register(0x14cf);
    /// In leaf 0xd's list of supervisor states.
    pub const IN_XSS: u32 = 1 << 15;

    pub const AMD_FILTER: Register = Register(0xc000_010e);
    pub const AMD_CONTROL: Register = Register(0xc000_010f);
    pub const IN_AMD_CONTROL: u64 = 1 << 6;
    /// The one record and the last exception that P6 and AMD had before there were stacks.
    pub const SINGLE: std::ops::RangeInclusive<u32> = 0x1db..=0x1de;

    /// Whether some Intel model has this register for its legacy records.
    pub fn is_legacy(Register(msr): Register) -> bool {
        let is_entry = [FIRST_FROM, 0x6c0, FIRST_INFO].contains(&(msr & !0x1f));
        let is_old_entry = matches!(msr, 0x40..=0x47 | 0x60..=0x63);
        let is_netbursts = matches!(msr, 0x1d7 | 0x1d8 | 0x1da);
        is_entry || is_old_entry || is_netbursts || [FILTER.0, TOP.0].contains(&msr)
    }

    pub fn holds_address(Register(msr): Register) -> bool {
        [FIRST_FROM, 0x6c0, 0x1500, 0x1600].contains(&(msr & !0x1f)) || matches!(msr, 0x1dd | 0x1de)
    }

    pub fn is_entry(Register(msr): Register) -> bool {
        [FIRST_FROM, 0x6c0, FIRST_INFO, FIRST_NEW_INFO, 0x1500, 0x1600, 0xc001_0300]
            .contains(&(msr & !0x1f))
    }
}

pub mod pebs {
    use vpmu_core::Register;

    pub const GROUPS: Register = Register(0x3f2);
    pub const MEMORY: u64 = 1 << 0;
    pub const OFFERED_GROUPS: u64 = 0xff00_000f;
    /// In a select, and in the fixed counters' control.
    pub const ADAPTIVE: u64 = 1 << 34;
    pub const ADAPTIVE_FIXED: u64 = 0x1111_1111 << 32;

    // Offsets into a debug store.
    pub const INDEX: u64 = 0x28;
    pub const END: u64 = 0x30;
    pub const THRESHOLD: u64 = 0x38;
    pub const RELOADS: u64 = 0x40;
    /// Where trials put its buffer: two basic records short of the end of the next page.
    pub const BUFFER: u64 = 0x1fc0;
}

pub mod ibs {
    use vpmu_core::Register;

    pub const ALL: std::ops::RangeInclusive<u32> = 0xc001_1030..=0xc001_103c;
    pub const FETCH_CONTROL: Register = Register(0xc001_1030);
    pub const FETCH_ENABLE: u64 = 1 << 48;
    pub const FETCH_VALID: u64 = 1 << 49;
    pub const OP_CONTROL: Register = Register(0xc001_1033);
    pub const OP_ENABLE: u64 = 1 << 17;
    pub const OP_VALID: u64 = 1 << 18;
    pub const COUNTS_OPS: u64 = 1 << 19;
    pub const LVT_OFFSET: Register = Register(0xc001_103a);

    /// In an x2APIC, with two of their values.
    pub const EXTENDED_LVT: std::ops::Range<u32> = 0x850..0x854;
    pub const NMI: u64 = 0x400;
    pub const MASKED: u64 = 0x1_0400;

    /// The registers of which a guest does not get every bit: those that it always gets, and those
    /// that tell of data.
    pub const BITS: [(Register, u64, u64); 9] = [
        (FETCH_CONTROL, 0x0207_0000_ffff_ffff, 0x3de8_ffff_0000_0000),
        (Register(0xc001_1032), 0, 0),
        (OP_CONTROL, 0x07ff_ffff_07fe_ffff, 1 << 16),
        (Register(0xc001_1035), 0x1fc_ffff_ffff, 0),
        (Register(0xc001_1036), 0, 0xff),
        (Register(0xc001_1037), 0, !(1 << 18)),
        (Register(0xc001_1038), 0, u64::MAX),
        (Register(0xc001_1039), 0, 0),
        (Register(0xc001_103c), 0, 0xffff),
    ];
}

pub mod amd {
    use vpmu_core::Register;

    use crate::family::Code;

    pub const INSTRUCTIONS: Code = Code { code: 0xc0, umask: 0 };
    pub const CYCLES: Code = Code { code: 0x76, umask: 0 };
    pub const STATUS: Register = Register(0xc000_0300);
    pub const CONTROL: Register = Register(0xc000_0301);
    pub const STATUS_CLEAR: Register = Register(0xc000_0302);
    pub const STATUS_SET: Register = Register(0xc000_0303);
    pub const GUEST_ONLY: u64 = 1 << 40;
    pub const HOST_ONLY: u64 = 1 << 41;
    /// The event that joins an odd counter to the one before it.
    pub const MERGE: u64 = 0xfff;
    pub const BULLDOZER: u32 = 0x15;
    pub const LEGACY_COUNTERS: u32 = 4;
    /// The RDPMC indices from this one on reach counters that the cores share.
    pub const CORE_COUNTERS: u32 = 6;

    pub const fn legacy_select(n: u32) -> Register {
        Register(0xc001_0000 + n)
    }

    pub const fn legacy_count(n: u32) -> Register {
        Register(0xc001_0004 + n)
    }

    pub const fn core_select(n: u32) -> Register {
        Register(0xc001_0200 + 2 * n)
    }

    pub const fn core_count(n: u32) -> Register {
        Register(0xc001_0201 + 2 * n)
    }
}

pub mod itanium {
    use vpmu_core::{Register, RegisterFile};

    pub const MCKINLEY: u8 = 0x1f;
    pub const MONTECITO: u8 = 0x20;
    pub const FIRST_COUNTER: u32 = 4;

    pub const PSR: Register = Register::indexed(RegisterFile::Psr, 0);
    pub const PSR_UP: u64 = 1 << 2;
    pub const PSR_PP: u64 = 1 << 21;

    /// PMC0: a flag at each counter's number, and this bit.
    pub const STATUS: Register = pmc(0);
    pub const FROZEN: u64 = 1;

    // A monitor's bits.
    pub const KERNEL: u64 = 1 << 0;
    pub const USER: u64 = 1 << 3;
    pub const LEVELS: u64 = 0xf;
    pub const INTERRUPT: u64 = 1 << 5;
    pub const PRIVILEGED: u64 = 1 << 6;
    pub const THRESHOLD: u64 = 7 << 20;
    /// Only in McKinley's first monitor. The bits from here up are not a counter's own.
    pub const POWERED: u64 = 1 << 23;

    pub const fn pmc(n: u32) -> Register {
        Register::indexed(RegisterFile::Pmc, n as u8)
    }

    pub const fn pmd(n: u32) -> Register {
        Register::indexed(RegisterFile::Pmd, n as u8)
    }
}
