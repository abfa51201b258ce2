//! Reads text a line at a time, in constant memory. Every reader gets its lines from here.

mod clean;
pub(crate) mod table;

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use encoding_rs::{Decoder, UTF_8};

pub(crate) use self::clean::{clean, uncolour};
use crate::{Error, Problem, limits};

const CHUNK_BYTES: usize = 32 * 1024;

/// One line of a file, cleaned and without its line end.
#[derive(Clone, Copy, Debug)]
pub struct Line<'a> {
    /// The file's name, for messages.
    pub file: &'a str,
    /// Counted from 1.
    pub number: u64,
    /// The text.
    pub text: &'a str,
}

impl Line<'_> {
    /// Blames this line for `problem`.
    pub fn error(&self, problem: Problem) -> Error {
        problem.at(self.file, self.number, self.text)
    }
}

/// A place between two lines, to which [`Lines::seek`] can return.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    offset: u64,
    lines_before: u64,
}

impl Position {
    /// The start of a source whose first line has the number `line`.
    pub(crate) fn start(line: u64) -> Self {
        Self { offset: 0, lines_before: line - 1 }
    }
}

/// The lines of a text file, whatever its line ends, less byte-order marks, colour codes,
/// indentation and mail quoting.
///
/// Bytes that are not UTF-8 become U+FFFD. A line over [`limits::LINE_BYTES`] is an error, and so
/// is a change between UTF-8 and UTF-16.
pub struct Lines<R> {
    file: String,
    source: R,
    decoder: Decoder,
    chunk: Box<[u8]>,
    exhausted: bool,
    /// Decoded text, and how much came before it.
    window: String,
    window_offset: u64,
    /// Whether the window's lines need only their margins taken off, as most do.
    is_plain: bool,
    /// The current line, unless it is in `cleaned`.
    current: Range<usize>,
    cleaned: Option<String>,
    next: usize,
    number: u64,
}

impl Lines<Box<dyn Read>> {
    /// Reads the file at `path`, or standard input if that is `-`.
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path == Path::new("-") {
            return Ok(Self::new("<stdin>", Box::new(io::stdin())));
        }
        let file = File::open(path).map_err(|error| Problem::new(error).in_file(path.display()))?;
        Ok(Self::new(path.to_string_lossy(), Box::new(file)))
    }
}

impl<R: Read> Lines<R> {
    /// Reads `source`, which messages call `file`.
    pub fn new(file: impl Into<String>, source: R) -> Self {
        Self {
            file: file.into(),
            source,
            decoder: UTF_8.new_decoder(),
            chunk: vec![0; CHUNK_BYTES].into(),
            exhausted: false,
            window: String::new(),
            window_offset: 0,
            is_plain: true,
            current: 0..0,
            cleaned: None,
            next: 0,
            number: 0,
        }
    }

    /// The file's name, for messages.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// The lines that come next, to recognize a format by: some thousands of bytes, or all that
    /// is left. They are not consumed, and the last may be cut short.
    pub fn opening(&mut self) -> Result<impl Iterator<Item = Cow<'_, str>>, Error> {
        while !self.exhausted && self.window.len() - self.next < CHUNK_BYTES / 2 {
            self.refill()?;
        }
        Ok(self.window[self.next..].split(['\n', '\r']).map(clean))
    }

    /// The next line, or `None` at the end.
    pub fn next_line(&mut self) -> Result<Option<Line<'_>>, Error> {
        Ok(self.advance()?.then(|| self.current()))
    }

    /// The line that was read last.
    #[inline]
    pub fn current(&self) -> Line<'_> {
        let text = self.cleaned.as_deref().unwrap_or_else(|| &self.window[self.current.clone()]);
        Line { file: &self.file, number: self.number, text }
    }

    /// Moves to the next line, if there is one.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<bool, Error> {
        loop {
            let rest = &self.window.as_bytes()[self.next..];
            let length = memchr::memchr2(b'\n', b'\r', rest).unwrap_or(rest.len());
            if length > limits::LINE_BYTES {
                return Err(self.too_long());
            }
            let line_end = match rest[length..] {
                [b'\r', b'\n', ..] => 2,
                // A carriage return at the window's end may be half of a line end.
                [] | [b'\r'] if !self.exhausted => {
                    self.refill()?;
                    continue;
                }
                [] if length == 0 => return Ok(false),
                [] => 0,
                _ => 1,
            };
            self.current = self.next..self.next + length;
            self.next += length + line_end;
            self.number += 1;
            if self.is_plain {
                self.current.start += clean::margin(&self.window[self.current.clone()]);
            } else {
                self.clean_current()?;
            }
            return Ok(true);
        }
    }

    fn clean_current(&mut self) -> Result<(), Error> {
        let text = &self.window[self.current.clone()];
        self.cleaned = match clean(text) {
            Cow::Borrowed(rest) => {
                self.current.start += text.len() - rest.len();
                None
            }
            Cow::Owned(cleaned) => {
                self.check_encoding(text, self.number)?;
                Some(cleaned)
            }
        };
        Ok(())
    }

    /// What `>>` has added to a file may be in another encoding, and would pass for noise.
    fn check_encoding(&self, text: &str, number: u64) -> Result<(), Error> {
        let cause = match self.decoder.encoding() == UTF_8 {
            true if clean::is_misread_utf16(text) => "this line is UTF-16, in a file read as UTF-8",
            false if clean::is_misread_utf8(text) => "this line is UTF-8, in a file read as UTF-16",
            _ => return Ok(()),
        };
        let problem = Problem::new(cause).suggest("save each part of the file as UTF-8");
        Err(problem.at(&self.file, number, &clean(text)))
    }

    /// The place after the current line.
    pub(crate) fn position(&self) -> Position {
        Position { offset: self.window_offset + self.next as u64, lines_before: self.number }
    }

    #[cold]
    fn too_long(&self) -> Error {
        if let Err(error) = self.check_encoding(&self.window[self.next..], self.number + 1) {
            return error;
        }
        let limit = limits::LINE_BYTES;
        Problem::new(format_args!("the line is longer than the limit of {limit} bytes"))
            .suggest("is this a text file?")
            .at(&self.file, self.number + 1, &self.window[self.next..])
    }

    #[cold]
    fn refill(&mut self) -> Result<(), Error> {
        self.window.drain(..self.next);
        self.window_offset += self.next as u64;
        (self.current, self.next) = (0..0, 0);
        let length = loop {
            match self.source.read(&mut self.chunk) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result.map_err(|error| Problem::new(error).in_file(&self.file))?,
            }
        };
        self.exhausted = length == 0;
        let room = self.decoder.max_utf8_buffer_length(length);
        self.window.reserve(room.expect("a chunk is far smaller than the address space"));
        // With that much room the decoder takes the whole chunk.
        let _ =
            self.decoder.decode_to_string(&self.chunk[..length], &mut self.window, self.exhausted);
        (self.is_plain, self.cleaned) = (clean::is_plain(&self.window), None);
        Ok(())
    }
}

impl<R: Read + Seek> Lines<R> {
    /// Returns to `position`. The source must be valid UTF-8 with no byte-order mark, so that
    /// offsets in the text are offsets in the source.
    #[inline]
    pub(crate) fn seek(&mut self, position: Position) -> io::Result<()> {
        match position.offset.checked_sub(self.window_offset) {
            Some(next) => {
                (self.next, self.number) = (next as usize, position.lines_before);
                Ok(())
            }
            None => self.restart(position),
        }
    }

    /// Forgets what was read, and goes on from `position`.
    pub(crate) fn restart(&mut self, position: Position) -> io::Result<()> {
        self.source.seek(SeekFrom::Start(position.offset))?;
        self.decoder = UTF_8.new_decoder_without_bom_handling();
        self.window.clear();
        self.exhausted = false;
        (self.window_offset, self.number) = (position.offset, position.lines_before);
        (self.current, self.next) = (0..0, 0);
        Ok(())
    }

    /// The source. Call [`Lines::restart`] after changing it.
    pub(crate) fn source_mut(&mut self) -> &mut R {
        &mut self.source
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives one byte at a time, so that every character and line end straddles a refill.
    struct Trickle<'a>(&'a [u8]);

    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(&mut buffer[..1])
        }
    }

    fn all_lines(source: impl Read) -> Result<Vec<String>, Error> {
        let mut lines = Lines::new("test", source);
        let mut found = Vec::new();
        while let Some(line) = lines.next_line()? {
            found.push(line.text.to_owned());
        }
        Ok(found)
    }

    #[test]
    fn line_ends_and_byte_order_marks_make_no_difference() {
        let utf16: Vec<u8> =
            "\u{feff}é\r\n\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let utf8 = ["é\n\nb\n", "é\r\n\r\nb\r\n", "é\r\rb\r", "\u{feff}é\n\nb"].map(str::as_bytes);
        for bytes in utf8.into_iter().chain([&utf16[..]]) {
            assert_eq!(all_lines(bytes).unwrap(), ["é", "", "b"]);
            assert_eq!(all_lines(Trickle(bytes)).unwrap(), ["é", "", "b"]);
        }
    }

    #[test]
    fn colour_quoting_and_invisible_characters_are_taken_off() {
        let text =
            "> | a b\n\x1b[32m> \x1b[ma\u{a0}\x1b[01;31m\x1b[Kb\n\u{feff}\t\0\0a \u{200b}b\n a b";
        assert_eq!(all_lines(text.as_bytes()).unwrap(), ["a b"; 4]);
        assert_eq!(all_lines(Trickle(text.as_bytes())).unwrap(), ["a b"; 4]);
    }

    #[test]
    fn a_change_of_encoding_is_refused_at_its_line() {
        let narrow = "rdmsr 0x186 -> 0x4300c0\n";
        for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
            let wide = |text: &str| text.encode_utf16().flat_map(to_bytes).collect::<Vec<_>>();
            let marked = wide("\u{feff}# 性能计数器不工作\n");
            for bytes in [
                [narrow.as_bytes(), &wide(&format!("\u{feff}{narrow}"))].concat(),
                [narrow.as_bytes(), &wide(narrow)].concat(),
                [&marked, narrow.as_bytes()].concat(),
                [&marked, narrow.repeat(5000).as_bytes()].concat(),
            ] {
                let error = all_lines(&bytes[..]).unwrap_err();
                assert!(
                    error.line == Some(2) && error.problem.cause().contains("UTF-16"),
                    "{error}"
                );
            }
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let error = all_lines(b"first\n".chain(io::repeat(b'x'))).unwrap_err();
        assert_eq!(error.line, Some(2));
        assert!(error.problem.cause().contains("longer than the limit"));
    }
}
