//! A twin's branch records, and the bits of all three facilities that a guest is promised.

use vpmu_core::Register;
use vpmu_sim::{BranchState, Fault, Name};

use super::Twin;
use super::memory::UNKNOWN;
use crate::family::Family;
use crate::registers::{DEBUGCTL, DS_AREA, PEBS_ENABLE, amd, ibs, intel, lbr, pebs};

/// The words of an XSAVES area's branch records that come before the entries.
const HEADER_WORDS: usize = 5;

impl Twin {
    pub fn has_branches(&mut self) -> bool {
        self.driver().branch_control().is_some()
    }

    pub fn has_pebs(&mut self) -> bool {
        self.driver().has_pebs()
    }

    pub fn has_ibs(&mut self) -> bool {
        self.driver().has_ibs()
    }

    /// Whether an interrupt that is on its way will freeze the records, and `register` shows or
    /// decides that. With a skid, bare metal too freezes only as the interrupt lands.
    pub fn awaits_freeze_in(&mut self, register: Register) -> bool {
        let deciding = [
            DEBUGCTL,
            intel::STATUS,
            intel::STATUS_CLEAR,
            intel::STATUS_SET,
            amd::STATUS,
            amd::STATUS_CLEAR,
            amd::STATUS_SET,
        ];
        deciding.contains(&register) && self.has_branches()
    }

    /// The bits of DEBUGCTL that belong to its branch records.
    pub(super) fn branch_bits_in_debug_control(&mut self) -> u64 {
        match self.driver().branch_control() {
            None => 0,
            Some(_) if self.family == Family::Amd => lbr::FREEZE,
            Some(_) => lbr::FREEZE | lbr::IN_DEBUGCTL,
        }
    }

    /// What a write would do. The harm that the guest's offers are for does not count.
    pub fn rehearse(
        &mut self,
        register: Register,
        value: u64,
    ) -> Result<Option<&'static str>, Fault> {
        let is_select =
            self.counters.iter().any(|&n| n < intel::FIXED && intel::select(n).contains(&register));
        let has_pebs = self.has_pebs();
        let granted = match register {
            DEBUGCTL => self.branch_bits_in_debug_control(),
            ibs::FETCH_CONTROL | ibs::OP_CONTROL => u64::MAX,
            PEBS_ENABLE | DS_AREA if has_pebs => u64::MAX,
            pebs::GROUPS => pebs::OFFERED_GROUPS,
            intel::FIXED_CONTROL if has_pebs => pebs::ADAPTIVE_FIXED,
            _ if is_select && has_pebs => pebs::ADAPTIVE,
            _ => 0,
        };
        match self.pmu().rehearse(register, value)? {
            Some(_) if granted != 0 => self.pmu().rehearse(register, value & !granted),
            harm => Ok(harm),
        }
    }

    /// The bits of one of IBS's registers that the guest can have: those that the manual defines,
    /// less physical addresses, and less what tells of caches unless it is granted data.
    pub fn shown_bits(&self, name: Name) -> u64 {
        let row = ibs::BITS.iter().find(|row| Name::Register(row.0) == name);
        row.map_or(u64::MAX, |&(_, always, of_data)| {
            always | if self.has_data { of_data } else { 0 }
        })
    }

    /// The bits of `name` in which the vCPU may differ from its twin.
    pub fn doubtful_bits(&mut self, name: Name) -> u64 {
        match name.register() {
            Some(register) if self.has_flags_in(register) => 0b111 << 61,
            Some(intel::STATUS) => {
                self.sampling.lingering_flags & !self.pmu().peek(intel::STATUS).unwrap_or(0)
            }
            _ => 0,
        }
    }

    /// Whether its CPUID lets XSAVES save the records.
    pub fn has_xsaves(&self) -> bool {
        self.processor.cpuid(0xd, 1)[2] & lbr::IN_XSS != 0
    }

    /// Where software holds that freeze, XSAVES, XRSTORS and a debug exception meet a control
    /// without its enable bit.
    pub fn are_branches_frozen(&mut self) -> bool {
        self.pmu().peek(intel::STATUS).is_some_and(|it| it & lbr::FROZEN != 0)
    }

    /// Whether PerfMonV2's repeated interrupt could freeze records that bare metal leaves running.
    /// `written` is the register of a write that the twin has yet to follow.
    pub fn may_freeze_again(&mut self, written: Option<Register>) -> bool {
        let [status, debug_control] =
            [amd::STATUS, DEBUGCTL].map(|it| self.pmu().peek(it).unwrap_or(0));
        let awaits_freeze = debug_control & lbr::FREEZE != 0 && status & lbr::FROZEN == 0;
        let may_change = matches!(written, Some(amd::STATUS_CLEAR | DEBUGCTL));
        self.has_branches() && status & !lbr::FROZEN != 0 && (awaits_freeze || may_change)
    }

    /// The nearest value for a register of Intel's records without the flags that errata make
    /// doubtful, or that the guest is not shown.
    pub(super) fn without_doubtful_flags(&self, register: Register, value: u64) -> u64 {
        const HLE_OR_RTM: u32 = 1 << 4 | 1 << 11;
        let signs = (value << 16).cast_signed().wrapping_shr(16).cast_unsigned();
        match register.0 & !0x1f {
            _ if self.has_flags_in(register) => signs,
            lbr::FIRST_NEW_INFO => value & !lbr::LOGGED_COUNTS,
            _ if register == lbr::LAST_INFO => value & !lbr::LOGGED_COUNTS,
            _ if self.may_be_narrowed(register, value) => signs,
            _ if self.processor.cpuid(7, 0)[1] & HLE_OR_RTM != 0 => value,
            lbr::FIRST_FROM if self.has_format_4() => {
                value & !lbr::TSX_FLAGS | signs & lbr::TSX_FLAGS
            }
            lbr::FIRST_INFO => value & !lbr::TSX_FLAGS,
            _ => value,
        }
    }

    /// Whether `value` is an address for `register` that only five-level paging has. A levelled guest's
    /// CPUID shows the host's width, which is for the embedder to level.
    fn may_be_narrowed(&self, register: Register, value: u64) -> bool {
        self.exceptions.spans_generations
            && (lbr::holds_address(register) || register == DS_AREA)
            && matches!(value >> 56, 0 | 0xff)
    }

    /// [`Self::without_doubtful_flags`] for word `index` of an XSAVES area.
    /// The last exception's words are like an entry's.
    pub fn xsave_word(&self, index: u64, value: u64) -> u64 {
        match index.checked_sub(2).map(|it| it % 3) {
            Some(2) => self.without_doubtful_flags(lbr::LAST_INFO, value),
            Some(_) => self.without_doubtful_flags(lbr::LAST_FROM, value),
            None => value,
        }
    }

    /// Whether `register` is the last exception's source in format 4. The library keeps no flags above
    /// that address, since errata make those bits read wrong.
    fn has_flags_in(&self, register: Register) -> bool {
        register == lbr::LAST_FROM && self.has_format_4()
    }

    fn has_format_4(&self) -> bool {
        self.processor.perf_capabilities() & 0x3f == 4
    }

    pub fn xsaves(&mut self, address: u64) -> Result<(), Fault> {
        let state = self.pmu().guest_xsaves()?;
        let entries = state.entries.into_iter().take(state.depth as usize).flatten();
        let control = if self.are_branches_frozen() { UNKNOWN } else { state.control };
        let words = [control, state.depth].into_iter().chain(state.last_exception);
        for (place, value) in (address..).step_by(8).zip(words.chain(entries)) {
            self.memory.poke(place, value);
        }
        Ok(())
    }

    pub fn xrstors(&mut self, address: u64) -> Result<(), Fault> {
        self.sampling.is_unpredictable |= self.are_branches_frozen();
        let mut word = |n: usize| self.memory.depend_on(address + 8 * n as u64);
        let (control, depth) = (word(0), word(1));
        let mut record = |first: usize| [first, first + 1, first + 2].map(&mut word);
        let last_exception = record(2);
        let entries = std::array::from_fn(|n| record(HEADER_WORDS + 3 * n));
        self.pmu().guest_xrstors(&BranchState { control, depth, last_exception, entries })
    }
}
