//! One line of a CPUID dump.

use crate::Problem;
use crate::error::excerpt;
use crate::lines::table::{Field, Found, Row, Table, row};
use crate::trace::Leaf;

/// How a line says which leaf it gives.
#[derive(Clone, Copy)]
enum Naming {
    /// `leaf` in eight digits, and perhaps `subleaf`.
    Padded,
    /// `leaf` in as many digits as it needs.
    Short,
    /// A decimal `index` from this leaf on.
    LeafFrom(u32),
    /// A decimal `index` among this leaf's subleaves.
    SubleafOf(u32),
    /// `leaf` and `subleaf` for the next line, whose values are the host's and not a guest's.
    ForNextLine,
    ByLastLine,
}

static FORMATS: Table<Naming> = Table::new(FIELDS, ROWS);

const FIELDS: &[Field] = &[
    ("eax", r"\w+\b", "eax"),
    ("ebx", r"\w+\b", "ebx"),
    ("ecx", r"\w+\b", "ecx"),
    ("edx", r"\w+\b", "edx"),
    ("subleaf", r"0[xX][[:xdigit:]]{1,7}\b", "the subleaf"),
    ("index", r"\d{1,4}", "the index"),
];

/// Each may have its name in front, and AIDA64's note of the subleaf may follow.
const REGISTERS: &str = r"[-:=,\s]*(?i:eax[=:\s]+)?{eax} [-,\s]*(?i:ebx[=:\s]+)?{ebx}
                          [-,\s]*(?i:ecx[=:\s]+)?{ecx} [-,\s]*(?i:edx[=:\s]+)?{edx}
                          (?i:[\s\[]+SL\b~(?<noted>\w*))?";

/// A leaf that was passed over would read as zeros, so the marks match damaged lines too.
#[rustfmt::skip]
const ROWS: &[Row<Naming>] = &[
    // AIDA64, EVEREST and InstLatx64. `CPUID Revision` and the like are notes.
    row(r"^(?i:CPUID)\s+(?<leaf>\d\w{4,}|[[:xdigit:]]{8})\b:?", REGISTERS, Naming::Padded),
    // x86info
    row(r"eax in: (?<leaf>\w*),?", REGISTERS, Naming::Short),
    // `cpuid -r`, whose old versions print no subleaf, behind anything.
    row(r"(?<leaf>\w*)(?:\s+{subleaf})?[:\s]*(?i:eax=0x)", REGISTERS, Naming::Padded),
    // CPU-Z
    row(r"^(?<leaf>0[xX][[:xdigit:]]{8})\s+{subleaf}:", REGISTERS, Naming::Padded),
    row(r"^(?<leaf>0[xX][[:xdigit:]]{8})\b", REGISTERS, Naming::Padded),
    // libcpuid
    row(r"basic_cpuid\[{index}\]", REGISTERS, Naming::LeafFrom(0)),
    row(r"ext_cpuid\[{index}\]", REGISTERS, Naming::LeafFrom(0x8000_0000)),
    row(r"intel_fn4\[{index}\]", REGISTERS, Naming::SubleafOf(4)),
    // VirtualBox's log
    row(r"Gst:\s+(?<leaf>[[:xdigit:]]{8})(?:/(?<subleaf>[[:xdigit:]]+))?\s", "", Naming::ForNextLine),
    row(r"Hst:\s", REGISTERS, Naming::ByLastLine),
];

/// Undoes the joining of lines that comes from concatenating files with no last line end.
pub(super) fn pieces(line: &str) -> impl Iterator<Item = &str> {
    let ends = line.match_indices("CPUID ").map(|(at, _)| at);
    let mut start = 0;
    ends.chain([line.len()]).map(move |end| &line[std::mem::replace(&mut start, end)..end])
}

/// Reads the lines of one dump in order.
#[derive(Default)]
pub(super) struct Reader {
    /// The last leaf and subleaf.
    previous: Option<(u32, u32)>,
    announced: Option<(u32, Option<u32>)>,
}

impl Reader {
    /// The leaf that `text` gives, or `None` for a heading or a note.
    pub fn parse(&mut self, text: &str) -> Result<Option<Leaf>, Problem> {
        let Some(found) = FORMATS.find(text) else { return Ok(None) };
        let Some((leaf, given)) = self.name(&found)? else { return Ok(None) };
        if let Some(mismatch) = found.mismatch {
            return Err(Problem::new(mismatch.cause));
        }
        let [eax, ebx, ecx, edx] = ["eax", "ebx", "ecx", "edx"].map(|it| hex(found.field(it), it));
        let registers = [eax?, ebx?, ecx?, edx?];
        let subleaf = match (found.field("noted"), given, self.previous) {
            (noted @ Some(_), ..) => short_hex(noted, "the subleaf")?,
            (_, Some(given), _) => given,
            // Some tools just repeat the leaf.
            (_, _, Some((previous, subleaf))) if previous == leaf => subleaf.saturating_add(1),
            _ => 0,
        };
        self.previous = Some((leaf, subleaf));
        Ok(Some(Leaf { leaf, subleaf, registers }))
    }

    /// The leaf, and the subleaf if the line gives one.
    fn name(&mut self, found: &Found<Naming>) -> Result<Option<(u32, Option<u32>)>, Problem> {
        let field = |name| found.field(name);
        let index = || found.number::<u32>("index").expect("four digits fit");
        let subleaf = field("subleaf").map(|it| short_hex(Some(it), "the subleaf")).transpose()?;
        Ok(match found.says {
            Naming::Padded => Some((hex(field("leaf"), "the leaf")?, subleaf)),
            Naming::Short => Some((short_hex(field("leaf"), "the leaf")?, None)),
            Naming::LeafFrom(first) => Some((first + index(), Some(0))),
            Naming::SubleafOf(leaf) => Some((leaf, Some(index()))),
            Naming::ForNextLine => {
                self.announced = Some((hex(field("leaf"), "the leaf")?, subleaf));
                None
            }
            Naming::ByLastLine => self.announced.take(),
        })
    }
}

fn digits(field: &str) -> &str {
    let digits = field.strip_prefix("0x").or(field.strip_prefix("0X"));
    digits.unwrap_or(field)
}

/// Every tool prints eight digits, so fewer mean that the line was cut short.
fn hex(field: Option<&str>, what: &str) -> Result<u32, Problem> {
    field
        .map(digits)
        .filter(|digits| digits.len() == 8)
        .and_then(|digits| u32::from_str_radix(digits, 16).ok())
        .ok_or_else(|| expected(&format!("{what} as eight hexadecimal digits"), field))
}

fn short_hex(field: Option<&str>, what: &str) -> Result<u32, Problem> {
    field
        .and_then(|field| u32::from_str_radix(digits(field), 16).ok())
        .ok_or_else(|| expected(&format!("{what} in hexadecimal"), field))
}

fn expected(what: &str, found: Option<&str>) -> Problem {
    match found.map(excerpt) {
        Some(found) => Problem::new(format_args!("expected {what}, found `{found}`")),
        None => Problem::new(format_args!("the line ends before {what}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_compiles_and_gives_registers_or_announces_them() {
        for (naming, fields) in FORMATS.compile_all() {
            assert_eq!(fields.contains(&"edx"), !matches!(naming, Naming::ForNextLine));
        }
    }
}
