//! Shell scripts and transcripts that call msr-tools' `wrmsr` and `rdmsr`.
//!
//! A call is no line pattern: its options come in any order, and a line may hold several. Nor is a
//! transcript valid shell, with its prompts and its prose, so quotes are dropped and not paired.

use super::fields::{Parsed, Unreadable, c_number};
use super::linux_names;
use super::printed::Printed;
use crate::import::record::{Access, Actor, Msr, Operation, Outcome, Record};

/// Words that can stand before a command without changing what it does.
const LEAD_INS: [&str; 9] = ["sudo", "doas", "exec", "time", "do", "then", "else", "if", "{"];

/// Reads every call on `line`.
pub(super) fn parse(line: &str, records: &mut Vec<Record>) -> Parsed<()> {
    let (code, first) = (code(line), records.len());
    for command in code.split([';', '&', '|', '(', ')', '`']) {
        let words: Vec<_> = command
            .split_ascii_whitespace()
            .map(|word| word.trim_matches(['"', '\'']))
            .skip_while(|word| LEAD_INS.contains(word) || is_prompt(word))
            .collect();
        let mut tools = words.iter().enumerate().filter_map(|(at, word)| Some((at, tool(word)?)));
        if let Some((at, tool)) = tools.next() {
            let arguments = Arguments::sort(words[at + 1..].iter().copied());
            if !is_prose(&words[..at], tool, &arguments.operands) {
                call(tool, &arguments, records)?;
            }
        }
    }
    // The output is not the calls' own, or cannot be shared out among them.
    let calls = &mut records[first..];
    let is_read =
        |it: &&Record| matches!(it, Record::Access(_, access) if access.printed.is_some());
    let has_many = calls.iter().filter(is_read).count() > 1;
    let is_on_all = |it: &Record| matches!(it, Record::Access(_, access) if access.everywhere && access.printed.is_some());
    if has_many && calls.iter().any(is_on_all) || is_diverted(code) {
        for record in calls {
            if let Record::Access(_, access) = record {
                access.printed = None;
            }
        }
    }
    Ok(())
}

/// Whether a command line sends output to a pipe, a file or a variable.
fn is_diverted(code: &str) -> bool {
    let command = code.find("rdmsr").map_or(code, |start| &code[start..]);
    code.contains("$(")
        || code.contains('`')
        || command.replace("2>", "").replace("||", "").contains(['|', '>'])
}

/// Whether a call on `line` follows a prompt, and so was typed and not listed.
pub(in crate::import) fn is_prompted(line: &str) -> bool {
    line.split_ascii_whitespace().take_while(|word| tool(word).is_none()).any(is_prompt)
}

/// `line` less its comment, or less a root prompt such as `/ #` or `host:~ #`.
fn code(mut line: &str) -> &str {
    if let Some((head, command)) = line.split_once(" # ")
        && !head.contains(' ')
        && (head == "/" || head.contains('~') || head.contains(":/"))
    {
        line = command;
    }
    line.split_once(" #").map_or(line, |(code, _)| code)
}

/// A shell's prompt, or the `+` of its `-x` output.
fn is_prompt(word: &str) -> bool {
    word.ends_with(['$', '#', '%', '+']) || word.starts_with('[') && word.contains('@')
}

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Wrmsr,
    Rdmsr,
}

fn tool(word: &str) -> Option<Tool> {
    match word.rsplit('/').next()? {
        "wrmsr" | "$WRMSR" | "${WRMSR}" => Some(Tool::Wrmsr),
        "rdmsr" | "$RDMSR" | "${RDMSR}" => Some(Tool::Rdmsr),
        _ => None,
    }
}

/// Whether the tool's name stands in a sentence or a message. Other words before it are taken for
/// a command that runs it, such as `taskset -c 1`.
fn is_prose(before: &[&str], tool: Tool, operands: &[&str]) -> bool {
    let is_plain_word = |word: &&str| {
        let is_number = word.len() > 1 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        word.starts_with(char::is_alphabetic) && !is_number && !word.contains('_')
    };
    let Some(&first) = before.first() else {
        return operands.first().is_some_and(is_plain_word);
    };
    matches!(first, "echo" | "printf")
        || first.starts_with(char::is_uppercase) && !first.contains('=')
        || before.iter().any(|word| word.ends_with(':'))
        || operands.iter().any(is_plain_word)
        || tool == Tool::Wrmsr && operands.len() == 1 && !operands[0].contains('$')
}

fn call(tool: Tool, arguments: &Arguments, records: &mut Vec<Record>) -> Parsed<()> {
    let Some((&register, values)) = arguments.operands.split_first() else {
        // After `-p $(...)` the operands seem to be another command's.
        return not_from_shell(arguments.cpu, "the CPU");
    };
    let msr = if register.starts_with(char::is_uppercase) && register.contains('_') {
        linux_names::resolve(register)
    } else {
        Msr::Address(literal(register, "the MSR")?)
    };
    accesses(tool, arguments, &msr, values, records)
        .map_err(|error| Unreadable { msr: Some(msr), ..error })
}

fn accesses(
    tool: Tool,
    arguments: &Arguments,
    msr: &Msr,
    values: &[&str],
    records: &mut Vec<Record>,
) -> Parsed<()> {
    if values.contains(&"->") {
        let cause = "`->` belongs in a .vpmu trace, which starts with a `machine` statement";
        return Err(cause.to_owned().into());
    }
    let cpu = Some(literal(arguments.cpu, "the CPU")?);
    let mut push = |operation| {
        let printed =
            Printed::new(&arguments.format, arguments.field).filter(|_| tool == Tool::Rdmsr);
        let access = Access {
            everywhere: arguments.everywhere,
            printed,
            ..Access::new(operation, Outcome::Done)
        };
        records.push(Record::Access(Actor::Own { cpu }, access));
    };
    match (tool, values) {
        (Tool::Wrmsr, []) => {
            let cause = "the line ends before the value".to_owned();
            return Err(Unreadable { cut_off: true, ..cause.into() });
        }
        (Tool::Wrmsr, _) => {
            for value in values {
                let value = literal(value, "the value")?;
                push(Operation::Write(msr.clone(), value));
            }
        }
        (Tool::Rdmsr, []) => push(Operation::Read(msr.clone(), None)),
        (Tool::Rdmsr, [extra, ..]) => {
            return Err(format!("rdmsr takes one MSR, but `{extra:.40}` follows").into());
        }
    }
    Ok(())
}

struct Arguments<'a> {
    cpu: &'a str,
    everywhere: bool,
    /// The letters of the options that shape the output.
    format: String,
    /// `HIGH:LOW`
    field: &'a str,
    operands: Vec<&'a str>,
}

impl<'a> Arguments<'a> {
    /// Sorts words as `getopt_long` does.
    fn sort(words: impl Iterator<Item = &'a str>) -> Self {
        let mut arguments = Self {
            cpu: "0",
            everywhere: false,
            format: String::new(),
            field: "63:0",
            operands: Vec::new(),
        };
        let is_redirection = |word: &str| word != "->" && word.contains(['<', '>']);
        let mut words = words.take_while(|word| !is_redirection(word));
        while let Some(word) = words.next() {
            let (option, attached) = if let Some(long) = word.strip_prefix("--") {
                let (name, attached) = long.split_once('=').unwrap_or((long, ""));
                arguments.everywhere |= name == "all";
                match name {
                    "processor" | "cpu" => ("p", attached),
                    "bitfield" => ("f", attached),
                    _ => {
                        arguments.format.extend(Printed::letter(name));
                        continue;
                    }
                }
            } else if let Some(short) = word.strip_prefix('-').filter(|&short| short != ">") {
                let (flags, rest) = short.split_at(short.find(['p', 'f']).unwrap_or(short.len()));
                arguments.everywhere |= flags.contains('a');
                arguments.format.push_str(flags);
                match rest.split_at_checked(1) {
                    Some(option) => option,
                    None => continue,
                }
            } else {
                arguments.operands.push(word);
                continue;
            };
            let value = match attached {
                "" => words.next().unwrap_or_default(),
                _ => attached,
            };
            match option {
                "p" => arguments.cpu = value,
                _ => arguments.field = value,
            }
        }
        arguments
    }
}

fn literal<T: TryFrom<u64>>(word: &str, what: &str) -> Parsed<T> {
    not_from_shell(word, what)?;
    c_number(word, what)
}

fn not_from_shell(word: &str, what: &str) -> Parsed<()> {
    if word.contains('$') {
        let advice = "import the output of `sh -x SCRIPT`";
        return Err(format!("{what} comes from the shell (`{word:.40}`); {advice}").into());
    }
    Ok(())
}
