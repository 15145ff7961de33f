//! The lines of a file, however they end.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use sjoule_node::text::foreign_format;

/// Slurm allows a submit line of 1 MiB. A much longer line is damage, and must not fill the memory.
const LONGEST_RECORD: usize = 2 << 20;
/// This many bytes from the start show how the file writes line ends, numbers and dates.
const SAMPLE: u64 = 256 << 10;

/// Lines that end in LF, CRLF or CR.
pub struct Lines<'a> {
    input: BufReader<Box<dyn Read + 'a>>,
    end: u8,
    /// What the file should be, such as "a trace".
    content: &'static str,
    /// The number of the last line that was read, from 1.
    pub number: u64,
    /// Whether that line had a line end.
    pub had_end: bool,
}

impl<'a> Lines<'a> {
    /// Also returns a copy of the first lines. UTF-16 with a byte order mark is turned into UTF-8. All other
    /// bytes stay as they are, for [`decode`](super::decode).
    pub fn of(input: impl Read + 'a, content: &'static str) -> anyhow::Result<(Self, Vec<u8>)> {
        let mut input = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
        let mut sample = Vec::new();
        input.by_ref().take(SAMPLE).read_to_end(&mut sample)?;
        if let Some(why) = foreign_format(&sample) {
            bail!(why);
        }
        let only_returns = !sample.contains(&b'\n') && sample.trim_ascii_end().contains(&b'\r');
        let whole: Box<dyn Read> = Box::new(io::Cursor::new(sample.clone()).chain(input));
        if sample.len() as u64 == SAMPLE {
            sample.truncate(sample.iter().rposition(|byte| b"\r\n".contains(byte)).unwrap_or(0));
        }
        let end = if only_returns { b'\r' } else { b'\n' };
        Ok((
            Self { end, content, input: BufReader::with_capacity(1 << 16, whole), number: 0, had_end: true },
            sample,
        ))
    }

    /// Puts the next line in `line`. Returns false at the end of the input.
    pub fn replace(&mut self, line: &mut Vec<u8>) -> anyhow::Result<bool> {
        line.clear();
        self.append(line)
    }

    /// Adds a line break and the next line to `line`. Returns false at the end of the input.
    pub fn extend(&mut self, line: &mut Vec<u8>) -> anyhow::Result<bool> {
        line.push(b'\n');
        self.append(line)
    }

    fn append(&mut self, line: &mut Vec<u8>) -> anyhow::Result<bool> {
        let before = line.len();
        let length = self.input.by_ref().take(LONGEST_RECORD as u64).read_until(self.end, line)?;
        self.number += 1;
        ensure!(length < LONGEST_RECORD, "line {} has no end; is this {}?", self.number, self.content);
        while line.len() > before && line.last().is_some_and(|byte| b"\r\n".contains(byte)) {
            line.pop();
        }
        self.had_end = line.len() < before + length;
        // Files that were joined with `cat` each keep their byte order mark.
        if let Some(rest) = line[before..].strip_prefix("\u{feff}".as_bytes()) {
            line.drain(before..line.len() - rest.len());
        }
        Ok(length > 0)
    }
}
