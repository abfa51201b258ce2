//! From the lines of a file, as mail and terminals leave them, to records.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io::Read;
use std::mem;

use super::formats::{self, Unreadable};
use super::record::{Outcome, Record};
use super::transcript::Transcript;
use crate::{Error, Lines, limits};

/// Over how many further lines one may be wrapped.
const MOST_WRAPS: u64 = 16;

/// A record and the line that it came from.
#[derive(Clone)]
pub(super) struct Entry {
    pub number: u64,
    pub text: String,
    pub record: Result<Record, Unreadable>,
}

/// The start of a line whose rest may be on the next.
struct Fragment {
    number: u64,
    text: String,
    reason: Break,
}

enum Break {
    /// It ends in a mark that says so.
    Marked,
    /// It is a prefix and no more.
    Prefix,
    /// It lacks fields, and is wrong unless the next line has them.
    CutOff(Unreadable),
}

impl Fragment {
    fn joined(&self, line: &str) -> String {
        let gap = if matches!(self.reason, Break::Marked) { "" } else { " " };
        [&self.text, gap, line].concat()
    }

    /// Whether `line`, which has this `number`, is the rest.
    fn goes_on_in(&self, number: u64, line: &str) -> bool {
        if number - self.number > MOST_WRAPS || self.text.len() + line.len() > limits::LINE_BYTES {
            return false;
        }
        if let Break::CutOff(_) = self.reason {
            // The fields of `kvm_msr` can also be read without its name.
            return !formats::stands_alone(line)
                || self.text.ends_with(':') && line.starts_with("msr_");
        }
        // A title, comment or assignment may end in the same way, and must not swallow a record.
        let records = |text: &str| {
            let mut records = Vec::new();
            formats::parse(text, &mut records).map(|()| records)
        };
        let (nothing, alone) = (Ok(Vec::new()), records(line));
        let is_whole = || records(&self.text).is_ok_and(|records| !records.is_empty());
        alone == nothing || !is_whole() && ![nothing, alone].contains(&records(&self.joined(line)))
    }
}

pub(super) struct Scanner<R> {
    lines: Lines<R>,
    joiner: Joiner,
}

#[derive(Default)]
struct Joiner {
    fragment: Option<Fragment>,
    records: Vec<Record>,
    entries: VecDeque<Entry>,
    /// How many of the last entries the next line could still add a fault or a value to.
    open: usize,
    transcript: Transcript,
    skipped: u64,
    /// The last of those and its number, for it may end in the first words of a message.
    last_skipped: (String, Option<u64>),
    first_commented_out: Option<u64>,
}

impl<R: Read> Scanner<R> {
    pub fn new(mut lines: Lines<R>) -> Result<Self, Error> {
        let transcript = Transcript::new(lines.opening()?);
        Ok(Self { lines, joiner: Joiner { transcript, ..Joiner::default() } })
    }

    pub fn file(&self) -> &str {
        self.lines.file()
    }

    /// How many lines so far were neither blank, comments nor records.
    pub fn skipped(&self) -> u64 {
        self.joiner.skipped
    }

    /// The first line that would be an access if it were not a comment. Those count as skipped.
    pub fn first_commented_out(&self) -> Option<u64> {
        self.joiner.first_commented_out
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>, Error> {
        while self.joiner.entries.len() <= self.joiner.open {
            let Some(line) = self.lines.next_line()? else {
                self.joiner.finish();
                break;
            };
            self.joiner.add(line.number, &decode(line.text.trim_end()));
        }
        Ok(self.joiner.entries.pop_front())
    }
}

impl Joiner {
    fn add(&mut self, number: u64, line: &str) {
        if line.is_empty() {
            return;
        }
        let open = mem::take(&mut self.open);
        if open > 0 && self.transcript.answer(line, &mut self.entries, open) {
            self.open = open;
            return;
        } else if open > 0 && self.amend(number, line, open) {
            return;
        }
        let by_root = self.transcript.typed_by_root(line);
        let line = by_root.as_deref().unwrap_or(line);
        match self.fragment.take() {
            Some(fragment) if fragment.goes_on_in(number, line) => {
                self.read(fragment.number, &fragment.joined(line));
            }
            Some(fragment) => {
                self.abandon(fragment);
                self.read(number, line);
            }
            None if self.last_skipped.1 == Some(number - 1)
                && formats::is_split_between(&self.last_skipped.0, line) =>
            {
                self.skipped -= 1;
                self.read(number - 1, &[&self.last_skipped.0, line].join(" "));
            }
            None => self.read(number, line),
        }
        // A message quotes the line with the prompt that it had.
        for entry in self.entries.iter_mut().rev().take(self.open).filter(|_| by_root.is_some()) {
            entry.text = entry.text.replacen('$', "#", 1);
        }
    }

    /// Applies `line` to one of the last `open` accesses, and says whether that is what it is about.
    fn amend(&mut self, number: u64, line: &str, open: usize) -> bool {
        for (later, entry) in self.entries.iter_mut().rev().take(open).enumerate() {
            if let Ok(Record::Access(actor, access)) = &mut entry.record
                && formats::reports_fault(line, *actor, access)
            {
                (access.outcome, self.open) = (Outcome::Faulted, later);
                return true;
            }
        }
        let Some(last) = self.entries.back_mut() else { return false };
        let Ok(Record::Access(_, access)) = &last.record else { return false };
        let goes_on = number == last.number + 1 && formats::continues_value(&last.text, line);
        if goes_on {
            let cause = "the value seems to go on in the next line; join the two".to_owned();
            let msr = access.operation.msr().cloned();
            last.record = Err(Unreadable { cause, cut_off: false, msr });
        }
        goes_on
    }

    fn read(&mut self, number: u64, line: &str) {
        let (text, reason) = match continued(line) {
            Some(text) => (text, Break::Marked),
            None if formats::is_bare_prefix(line) => (line, Break::Prefix),
            None => match self.parse(number, line) {
                Some(cut_off) => (line, Break::CutOff(cut_off)),
                None => return,
            },
        };
        let text = text.to_owned();
        self.fragment = Some(Fragment { number, text, reason });
    }

    /// Queues what `line` says, unless it is cut off.
    fn parse(&mut self, number: u64, line: &str) -> Option<Unreadable> {
        match formats::parse(line, &mut self.records) {
            Ok(())
                if self.records.is_empty()
                    && let Some(stray) = formats::stray_body(line, number == 1) =>
            {
                self.reject(number, line, stray);
            }
            Ok(()) if self.records.is_empty() && formats::is_commented_out(line) => {
                self.first_commented_out.get_or_insert(number);
                self.skipped += 1;
            }
            Ok(()) if self.records.is_empty() => {
                if !line.starts_with('#') {
                    self.skipped += 1;
                    line.clone_into(&mut self.last_skipped.0);
                    self.last_skipped.1 = Some(number);
                }
            }
            Ok(()) => {
                self.open = self.records.len();
                self.entries.extend(self.records.drain(..).map(|record| Entry {
                    number,
                    text: kept(line),
                    record: Ok(record),
                }));
            }
            Err(unreadable) => {
                self.records.clear();
                if unreadable.cut_off {
                    return Some(unreadable);
                }
                self.reject(number, line, unreadable);
            }
        }
        None
    }

    /// Deals with a fragment that nothing continues.
    fn abandon(&mut self, fragment: Fragment) {
        let cut_off = match fragment.reason {
            Break::CutOff(cut_off) => Some(cut_off),
            Break::Marked | Break::Prefix => self.parse(fragment.number, &fragment.text),
        };
        if let Some(cut_off) = cut_off {
            self.reject(fragment.number, &fragment.text, cut_off);
        }
    }

    fn reject(&mut self, number: u64, line: &str, unreadable: Unreadable) {
        self.open = 0;
        self.entries.push_back(Entry { number, text: kept(line), record: Err(unreadable) });
    }

    fn finish(&mut self) {
        if let Some(fragment) = self.fragment.take() {
            self.abandon(fragment);
        }
        self.open = 0;
    }
}

/// As much of `line` as a message shows. Thousands of entries may be waiting, each with its text.
fn kept(line: &str) -> String {
    const KEPT_BYTES: usize = 512;
    line[..line.floor_char_boundary(KEPT_BYTES)].to_owned()
}

/// `line` less the mark with which quoted-printable mail or a shell script continues it.
fn continued(line: &str) -> Option<&str> {
    let is_rule = line.ends_with("==");
    line.strip_suffix(['=', '\\']).filter(|_| !is_rule)
}

/// Undoes what quoted-printable mail and editors do to the characters that captures use.
fn decode(line: &str) -> Cow<'_, str> {
    let line = match line.strip_suffix("=20") {
        Some(head) if !head.ends_with("_pid") => head.trim_end(),
        _ => line,
    };
    let mut line = Cow::Borrowed(line);
    for (encoded, plain) in [("=3D", "="), ("\t", " ")] {
        if line.contains(encoded) {
            line = line.replace(encoded, plain).into();
        }
    }
    line
}
