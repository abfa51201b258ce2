//! Recognizes lines by a table of patterns, and says where a damaged line leaves its pattern.
//!
//! A pattern is a regular expression over ASCII, with two additions. A space or `~` stands for any
//! number of blanks, and `{name}` for one of the table's [`Field`]s.

use std::ops::Range;
use std::sync::OnceLock;

use regex_automata::meta::Regex;
use regex_automata::util::{captures::Captures, syntax};
use regex_automata::{Anchored, Input};

/// Its name, its regular expression, and what an error calls it.
pub(crate) type Field = (&'static str, &'static str, &'static str);

/// One format of line.
pub(crate) struct Row<Says> {
    mark: &'static str,
    steps: &'static str,
    says: Says,
}

/// `mark` is the pattern that makes a line this row's, whole or not. `steps` is what must follow:
/// patterns between spaces, of which an error names the first that is missing.
///
/// The mark that starts first in a line is taken, or of several the one that is first in the
/// table. Neighbouring rows with the same mark are tried in turn.
pub(crate) const fn row<Says>(mark: &'static str, steps: &'static str, says: Says) -> Row<Says> {
    Row { mark, steps, says }
}

pub(crate) struct Table<Says: 'static> {
    fields: &'static [Field],
    rows: &'static [Row<Says>],
    compiled: OnceLock<Compiled>,
}

struct Compiled {
    marks: Regex,
    /// For each row, its mark with no step, with one, and so on. Few are ever needed.
    beginnings: Vec<Vec<OnceLock<Beginning>>>,
}

struct Beginning {
    regex: Regex,
    /// The name of each group. Searching these few is quicker than the library's hashing.
    names: Vec<String>,
}

/// A line that has a row's mark.
pub(crate) struct Found<'a, Says> {
    pub says: Says,
    /// If there is one, only the fields before it are known.
    pub mismatch: Option<Mismatch>,
    line: &'a str,
    mark: Range<usize>,
    captures: Captures,
    names: &'a [String],
}

pub(crate) struct Mismatch {
    pub cause: String,
    /// The line ends early, as one that a mail program wrapped does.
    pub is_cut: bool,
}

impl<Says: Copy> Table<Says> {
    pub const fn new(fields: &'static [Field], rows: &'static [Row<Says>]) -> Self {
        Self { fields, rows, compiled: OnceLock::new() }
    }

    /// Whether `line` has any row's mark.
    pub fn is_in(&self, line: &str) -> bool {
        self.compiled().marks.is_match(line)
    }

    /// The first mark in `line`, and the fields that go with it.
    pub fn find<'a>(&'a self, line: &'a str) -> Option<Found<'a, Says>> {
        let Compiled { marks, beginnings } = self.compiled();
        let mark = marks.find(line)?;
        let first = mark.pattern().as_usize();
        let rows =
            (first..self.rows.len()).take_while(|&it| self.rows[it].mark == self.rows[first].mark);
        let mut whole = rows.clone().map(|row| (row, beginnings[row].len() - 1));
        whole
            .find_map(|(row, steps)| self.read(line, mark.range(), row, steps))
            .or_else(|| self.read_damaged(line, mark.range(), rows))
    }

    /// Reads the mark and the first `steps` of a row.
    fn read<'a>(
        &'a self,
        line: &'a str,
        mark: Range<usize>,
        row: usize,
        steps: usize,
    ) -> Option<Found<'a, Says>> {
        let Beginning { regex, names } = self.beginning(row, steps);
        let mut captures = regex.create_captures();
        let input = Input::new(line).range(mark.start..).anchored(Anchored::Yes);
        regex.search_captures(&input, &mut captures);
        let says = self.rows[row].says;
        captures.is_match().then_some(Found { says, mismatch: None, line, mark, captures, names })
    }

    /// Reads as far as any of `rows` goes, and says what those that go so far expect next.
    fn read_damaged<'a>(
        &'a self,
        line: &'a str,
        mark: Range<usize>,
        rows: impl Iterator<Item = usize>,
    ) -> Option<Found<'a, Says>> {
        let stop = |row| {
            let mut steps = self.steps(row).enumerate().collect::<Vec<_>>().into_iter().rev();
            steps.find_map(|(done, next)| Some((self.read(line, mark.clone(), row, done)?, next)))
        };
        let mut stops: Vec<_> = rows.filter_map(stop).collect();
        let shortest_rest = stops.iter().map(|(found, _)| found.rest().len()).min()?;
        stops.retain(|(found, _)| found.rest().len() == shortest_rest);
        let mut expected: Vec<_> = stops.iter().map(|(_, step)| self.describe(step)).collect();
        expected.dedup();
        let (expected, (found, step)) = (expected.join(" or "), stops.swap_remove(0));
        let rest = found.rest().trim();
        let ends_inside_step = expected.contains(&format!("`{rest}"));
        let is_cut = rest.is_empty() || ends_inside_step || step.starts_with(SKIP);
        let cause = match rest.split_whitespace().next() {
            Some(word) if !is_cut => format!("expected {expected}, found `{word:.40}`"),
            _ => format!("the line ends before {expected}"),
        };
        Some(Found { mismatch: Some(Mismatch { cause, is_cut }), ..found })
    }

    fn steps(&self, row: usize) -> impl Iterator<Item = &'static str> + use<Says> {
        self.rows[row].steps.split_ascii_whitespace()
    }

    fn describe(&self, step: &str) -> String {
        match self.fields.iter().find(|(name, ..)| step.contains(&format!("{{{name}}}"))) {
            Some(&(.., what)) => what.to_owned(),
            None => format!("`{}`", step.trim_start_matches(SKIP).replace('\\', "")),
        }
    }

    fn compiled(&self) -> &Compiled {
        let unset = |row| (0..=self.steps(row).count()).map(|_| OnceLock::new()).collect();
        self.compiled.get_or_init(|| Compiled {
            marks: self.compile(self.rows.iter().map(|row| row.mark)),
            beginnings: (0..self.rows.len()).map(unset).collect(),
        })
    }

    fn beginning(&self, row: usize, steps: usize) -> &Beginning {
        // Two words need a blank between them, and saying so lets the quickest engine be used.
        let join = |all: String, step: &str| {
            let are_words = all.ends_with('}') && step.starts_with(char::is_alphabetic);
            all + if are_words { r"\x20 " } else { " " } + step
        };
        self.compiled().beginnings[row][steps].get_or_init(|| {
            let mark = format!("(?:{})", self.rows[row].mark);
            let regex = self.compile([&*self.steps(row).take(steps).fold(mark, join)]);
            let names = regex.group_info().all_names();
            let names = names.map(|(.., name)| name.unwrap_or_default().to_owned()).collect();
            Beginning { regex, names }
        })
    }

    fn compile<'a>(&self, patterns: impl IntoIterator<Item = &'a str>) -> Regex {
        let expand = |pattern: &str| {
            self.fields.iter().fold(pattern.replace([' ', '~'], " *"), |all, (name, field, _)| {
                all.replace(&format!("{{{name}}}"), &format!("(?<{name}>{field})"))
            })
        };
        Regex::builder()
            .syntax(syntax::Config::new().unicode(false).utf8(false))
            // Among so many marks, a search for their words is slower than the automaton alone.
            .configure(Regex::config().auto_prefilter(false))
            .build_many(&patterns.into_iter().map(expand).collect::<Vec<_>>())
            .expect("a test compiles every row")
    }

    /// Compiles every pattern, and gives what each row says with the names of its fields.
    #[cfg(test)]
    pub fn compile_all(&self) -> Vec<(Says, Vec<&str>)> {
        let fields = |row| {
            let all = (0..=self.steps(row).count()).map(|steps| self.beginning(row, steps));
            all.reduce(|_, longer| longer).unwrap().names.iter().map(String::as_str).collect()
        };
        (0..self.rows.len()).map(|row| (self.rows[row].says, fields(row))).collect()
    }
}

/// Starts a step that may come anywhere later in the line.
const SKIP: &str = ".*?";

impl<'a, Says> Found<'a, Says> {
    pub fn field(&self, name: &str) -> Option<&'a str> {
        self.line.get(self.range(name)?)
    }

    /// A field of decimal digits.
    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.field(name)?.parse().ok()
    }

    pub fn line(&self) -> &'a str {
        self.line
    }

    pub fn before_mark(&self) -> &'a str {
        &self.line[..self.line.floor_char_boundary(self.mark.start)]
    }

    pub fn after_mark(&self) -> &'a str {
        self.after(self.mark.end)
    }

    pub fn after_field(&self, name: &str) -> &'a str {
        self.range(name).map_or("", |field| self.after(field.end))
    }

    /// What follows the last step that matched.
    pub fn rest(&self) -> &'a str {
        self.after(self.captures.get_match().map_or(0, |whole| whole.end()))
    }

    fn range(&self, name: &str) -> Option<Range<usize>> {
        Some(self.captures.get_group(self.names.iter().position(|it| it == name)?)?.range())
    }

    fn after(&self, offset: usize) -> &'a str {
        &self.line[self.line.ceil_char_boundary(offset)..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static TABLE: Table<u8> = Table::new(
        &[("n", r"\d+", "the number")],
        &[row("dial", "up {n} .*?now", 0), row("dial", r"down \( {n}", 1), row("bell", "", 2)],
    );

    #[test]
    fn the_first_mark_in_the_line_is_read_by_the_row_that_fits() {
        let found = TABLE.find("é dial   down(12é bell").unwrap();
        assert_eq!((found.says, found.number("n")), (1, Some(12)));
        assert_eq!((found.before_mark(), found.rest()), ("é ", "é bell"));
        assert_eq!(TABLE.find("bell dial up 1 now").unwrap().says, 2);
    }

    #[test]
    fn a_mismatch_names_the_step_that_the_furthest_rows_stop_at() {
        for (line, cause, is_cut) in [
            ("dial left 1", "expected `up` or `down`, found `left`", false),
            ("dial down 1", "expected `(`, found `1`", false),
            ("dial do", "the line ends before `up` or `down`", true),
            ("dial up", "the line ends before the number", true),
            ("dial up 1 or so", "the line ends before `now`", true),
        ] {
            let mismatch = TABLE.find(line).unwrap().mismatch.unwrap();
            assert_eq!((&*mismatch.cause, mismatch.is_cut), (cause, is_cut));
        }
    }
}
