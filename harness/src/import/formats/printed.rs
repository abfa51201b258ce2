//! The value that msr-tools' `rdmsr` prints.

use crate::lines::table::{Table, row};

/// How one call prints it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::import) struct Printed {
    radix: u32,
    /// The bits of the register that are printed, shifted down.
    pub bits: u64,
}

impl Printed {
    /// For a call with the short options `letters` and the bit field `HIGH:LOW`; `None` if what it
    /// prints is not text.
    pub(super) fn new(letters: &str, field: &str) -> Option<Self> {
        let radix = match letters.chars().rfind(|letter| "xXduor".contains(*letter)) {
            Some('r') => return None,
            Some('d' | 'u') => 10,
            Some('o') => 8,
            _ => 16,
        };
        let (high, low) = field.split_once(':')?;
        let (high, low): (u32, u32) = (high.parse().ok()?, low.parse().ok()?);
        (low <= high && high < 64)
            .then(|| Self { radix, bits: u64::MAX >> (63 - high) & u64::MAX << low })
    }

    /// The short option for a long one that chooses the radix.
    pub(super) fn letter(name: &str) -> Option<char> {
        match name {
            "hexadecimal" | "capital-hex" => Some('x'),
            "decimal" | "signed-decimal" | "unsigned" | "unsigned-decimal" => Some('u'),
            "octal" => Some('o'),
            "raw" => Some('r'),
            _ => None,
        }
    }

    /// The register's value, if `line` is such output, with or without a remark after it.
    pub fn read(self, line: &str, is_prompted: bool) -> Option<u64> {
        // `-c` writes a number as C does.
        static OUTPUT: Table<()> = Table::new(
            &[],
            &[row(
                r"^(?<minus>-)?(?<hex>0[xX])?(?<digits>[[:xdigit:]]+)U?(?:$|\s+(?:[<#/(-]|(?u:←)))",
                "",
                (),
            )],
        );
        let found = OUTPUT.find(line)?;
        let (digits, is_negative) = (found.field("digits")?, found.field("minus").is_some());
        // With no prompt to tell them apart, `cd` and `dd` are the next command.
        let is_command = !is_prompted
            && line.starts_with(digits)
            && matches!(digits, "cd" | "dd" | "bc" | "dc" | "df" | "cc" | "ed");
        if is_command
            || is_negative && self.radix != 10
            || found.field("hex").is_some() && self.radix != 16
        {
            return None;
        }
        let value = u64::from_str_radix(digits, self.radix).ok()?;
        let value = if is_negative { value.wrapping_neg() } else { value };
        Some(value << self.bits.trailing_zeros() & self.bits)
    }
}
