//! The numbers and registers in a line's fields, and what is wrong with them.

use super::linux_names;
use super::meaning::Says;
use crate::import::record::{Msr, sounds_like_pmu};
use crate::lines::table::Found;

/// A line of a known kind whose fields cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::import) struct Unreadable {
    pub cause: String,
    /// The line ends early, as one that a mail program wrapped does.
    pub cut_off: bool,
    /// The register, if the line got that far. Damage to a line about another device is harmless.
    pub msr: Option<Msr>,
}

impl From<String> for Unreadable {
    fn from(cause: String) -> Self {
        Self { cause, cut_off: false, msr: None }
    }
}

pub(super) type Parsed<T> = Result<T, Unreadable>;

/// A line that has the mark of one of the messages.
pub(super) type Message<'a> = Found<'a, Says>;

impl Message<'_> {
    /// A hexadecimal field, which is zero if the line leaves it out.
    pub(super) fn hex<T: TryFrom<u64>>(&self, field: &str, what: &str) -> Parsed<T> {
        hex(self.field(field).unwrap_or("0"), what)
    }

    pub(super) fn msr(&self) -> Parsed<Msr> {
        msr(self.field("msr").unwrap_or_default())
    }

    pub(super) fn value(&self) -> Parsed<Option<u64>> {
        let Some(low) = self.field("value") else { return Ok(None) };
        let value = match self.field("high") {
            None => hex(low, "the value")?,
            Some(high) => {
                let high: u32 = hex(high, "the value's high half")?;
                u64::from(high) << 32 | u64::from(hex::<u32>(low, "the value's low half")?)
            }
        };
        // A value must not be followed by more of itself, as in `1,000` or `12 34`. The instruction
        // pointer that `perf script` may append is longer than such a group of digits.
        let rest = self.after_field("value").trim_ascii_start();
        let next = rest.trim_start_matches([',', '.']).trim_ascii_start();
        let length = next.bytes().take_while(u8::is_ascii_alphanumeric).count();
        if length <= 8 && next.starts_with(|first: char| first.is_ascii_digit()) {
            let found = rest.split(' ').next().unwrap_or_default();
            return Err(
                format!("expected nothing more after the value, found `{found:.40}`").into()
            );
        }
        Ok(Some(value))
    }
}

/// An MSR as a hexadecimal number, as `NAME(number)` or as a name.
pub(super) fn msr(word: &str) -> Parsed<Msr> {
    let is_name = word.starts_with(|first: char| first.is_ascii_uppercase())
        && !word.ends_with(')')
        && (word.contains('_') || sounds_like_pmu(word));
    if is_name { Ok(linux_names::resolve(word)) } else { hex(word, "the MSR").map(Msr::Address) }
}

/// A hexadecimal number, with or without `0x`. `NAME(c1)23` stands for `c123`.
pub(super) fn hex<T: TryFrom<u64>>(word: &str, what: &str) -> Parsed<T> {
    if let Some((_, digits)) = word.split_once('(') {
        return hex(&digits.replace(')', ""), what);
    }
    let number = u64::from_str_radix(strip_hex_prefix(word).unwrap_or(word), 16);
    number.ok().and_then(|number| T::try_from(number).ok()).ok_or_else(|| {
        let bits = size_of::<T>() * 8;
        format!("expected {what}, a hexadecimal number of at most {bits} bits, found `{word:.40}`")
            .into()
    })
}

/// A number as C's `strtoul` reads it: `186` is decimal and `010` octal.
pub(super) fn c_number<T: TryFrom<u64>>(word: &str, what: &str) -> Parsed<T> {
    let (digits, radix) = match strip_hex_prefix(word) {
        Some(digits) => (digits, 16),
        None if word.starts_with('0') => (word, 8),
        None => (word, 10),
    };
    let number = u64::from_str_radix(digits, radix).ok();
    number.and_then(|number| T::try_from(number).ok()).ok_or_else(|| {
        let bits = size_of::<T>() * 8;
        format!("expected {what}, a number of at most {bits} bits in C syntax, found `{word:.40}`")
            .into()
    })
}

fn strip_hex_prefix(word: &str) -> Option<&str> {
    word.strip_prefix("0x").or_else(|| word.strip_prefix("0X"))
}
