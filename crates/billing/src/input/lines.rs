//! The lines of a file, however they end.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::text::foreign_format;

/// Slurm allows a submit line of 1 MiB. Anything much longer is damage, and is not to fill the memory.
const LONGEST_RECORD: usize = 2 << 20;
/// This much of the start shows how the file writes line ends, numbers and dates.
const SAMPLE: u64 = 256 << 10;

/// Lines that end in LF, CRLF or CR.
pub struct Lines<'a> {
    input: BufReader<Box<dyn Read + 'a>>,
    end: u8,
    /// What the file should be, such as "a trace".
    content: &'static str,
    /// Of the line last read, from 1.
    pub number: u64,
    /// Whether that line had a line end.
    pub had_end: bool,
}

impl<'a> Lines<'a> {
    /// Also gives a copy of the start of `input`. A byte order mark may say that it is in UTF-16.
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

    /// Puts the next line in `line`, or says that there is none.
    pub fn replace(&mut self, line: &mut Vec<u8>) -> anyhow::Result<bool> {
        line.clear();
        self.append(line)
    }

    /// Continues `line` with the next one, or says that there is none.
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
        Ok(length > 0)
    }
}
