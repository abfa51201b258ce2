//! The line formats of the tools that record MSR accesses.
//!
//! Every line is recognized on its own, so a file may mix formats and start anywhere. All that a
//! program prints is in the table of [`messages`]. What a person types is read by [`script`].

mod fields;
mod linux_names;
mod meaning;
mod messages;
mod prefix;
mod printed;
mod script;
mod tracepoint;

pub(super) use fields::Unreadable;
pub(super) use prefix::is_bare_prefix;
pub(super) use printed::Printed;
pub(super) use script::is_prompted;

use super::record::{Access, Actor, Record};
use crate::lines::table::{Table, row};
use meaning::Says;
use messages::MESSAGES;

/// Adds what `line` reports to `records`.
pub(super) fn parse(line: &str, records: &mut Vec<Record>) -> Result<(), Unreadable> {
    if line.starts_with('#') && line.ends_with("buffer started ####") {
        // ftrace's way to say that this CPU's earlier events were overwritten.
        records.push(Record::Gap);
        return Ok(());
    } else if line.starts_with("# ") {
        return Ok(());
    }
    // A task's name may start with `#`. Any other such line is a comment.
    let is_comment = line.starts_with('#');
    let mut rest = line;
    while let Some(message) = MESSAGES.find(rest).filter(|it| !it.is_spoken_of()) {
        if !message.is_tracepoint() {
            if !is_comment && records.is_empty() {
                records.extend(message.record()?);
            }
            return Ok(());
        } else if !prefix::is_inside_event(message.before_mark()) {
            records.extend(message.record()?);
        }
        // Mail programs run lines together.
        rest = message.rest();
    }
    let may_be_call = || line.contains("msr") || line.contains("MSR");
    if rest.len() == line.len() && !is_comment && may_be_call() && !prefix::has_event(line) {
        script::parse(line, records)?;
    }
    Ok(())
}

/// Whether `line` is a comment or in a known format, and so is not the rest of a wrapped line.
pub(super) fn stands_alone(line: &str) -> bool {
    let mut records = Vec::new();
    line.starts_with('#') && !line.starts_with("#GP")
        || prefix::has_event(line)
        || parse(line, &mut records).is_err()
        || !records.is_empty()
}

/// Whether the words that mark a message begin in `first` and end in `second`.
pub(super) fn is_split_between(first: &str, second: &str) -> bool {
    MESSAGES.is_in(&[first, second].join(" ")) && !MESSAGES.is_in(first) && !stands_alone(second)
}

/// The error for a line with the fields of an `msr` tracepoint, but nothing that says of which.
pub(super) fn stray_body(line: &str, is_first: bool) -> Option<Unreadable> {
    // Drivers log registers of their own in the same words, but with more in front.
    static STRAY: Table<()> =
        Table::new(&[], &[row(r"(?i)(?:^(?:\S*\s)?|msr.*\s)(?<msr>[\w()]+), value\b", "", ())]);
    if !line.contains(',') || line.starts_with('#') {
        return None;
    }
    // A paste may start in the middle of an event's name.
    let found = STRAY.find(line).filter(|it| !is_first || !it.before_mark().is_empty())?;
    let msr = fields::msr(found.field("msr")?).ok()?;
    let cause = "expected `write_msr:`, `read_msr:` or `rdpmc:` before the register".to_owned();
    (!prefix::has_event(line)).then(|| Unreadable { msr: Some(msr), ..cause.into() })
}

/// Whether `line` calls `wrmsr` or `rdmsr`.
pub(super) fn is_call(line: &str) -> bool {
    let mut records = Vec::new();
    !line.starts_with('#') && script::parse(line, &mut records).is_ok() && !records.is_empty()
}

/// Whether `line` is a comment that would otherwise be, or try to be, an access.
pub(super) fn is_commented_out(line: &str) -> bool {
    let mut records = Vec::new();
    line.starts_with('#')
        && (parse(line.trim_start_matches(['#', ' ']), &mut records)
            .is_err_and(|it| it.msr.is_some())
            || records.iter().any(|it| matches!(it, Record::Access(..))))
}

/// Whether `line` says that the access on the line before it faulted.
pub(super) fn reports_fault(line: &str, actor: Actor, access: &Access) -> bool {
    match actor {
        _ if matches!(line, "#GP" | "(#GP)") => true,
        Actor::Xen { cpu, .. } => MESSAGES.find(line).is_some_and(|it| {
            matches!(it.says, Says::XenFault) && prefix::xen_cpu(it.before_mark()) == cpu
        }),
        Actor::Own { .. } => {
            line.contains("msr: CPU ")
                && matches!(
                    MESSAGES.find(line).map(|it| it.record()),
                    Some(Ok(Some(Record::Access(_, refused)))) if refused.operation == access.operation
                )
        }
        Actor::Thread(_) => false,
    }
}

/// Whether `line` looks like more digits of the value that `previous` ends in.
pub(super) fn continues_value(previous: &str, line: &str) -> bool {
    line.bytes().all(|byte| byte.is_ascii_hexdigit())
        && matches!(previous.rsplit(' ').nth(1), Some("value" | "val" | "data" | "="))
}
