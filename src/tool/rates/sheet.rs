//! Finds the table in a rate file: its encoding, its delimiter and its header.

use std::borrow::Cow;

use anyhow::{Context, bail};
use csv::StringRecord;
use encoding_rs::{UTF_8, WINDOWS_1252};

use super::numbers;
use crate::text::foreign_format;
use crate::tool::written::{BadTime, TimeReader};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How many rows of titles and notes may stand above the header.
const MOST_ROWS_ABOVE: usize = 100;

pub struct Sheet {
    text: String,
    pub delimiter: u8,
    pub header: Row,
    pub first_row: Row,
}

#[derive(Clone)]
pub struct Row {
    /// From 1.
    pub line: u64,
    pub cells: StringRecord,
}

impl Row {
    /// Empty if the row is too short.
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", |cell| cell.trim_start_matches('\u{feff}').trim())
    }

    pub fn filled(&self) -> impl Iterator<Item = (usize, &str)> {
        (0..self.cells.len()).map(|column| (column, self.cell(column))).filter(|(_, cell)| !cell.is_empty())
    }
}

impl Sheet {
    pub fn read(bytes: &[u8]) -> anyhow::Result<Self> {
        let text = decode(bytes)?.replace("\r\n", "\n").replace('\r', "\n") + "\n";
        let sheet = Self::find(text).or_else(|text| {
            // A spreadsheet that expects semicolons keeps each line of a comma file as one quoted cell.
            Self::find(rows(&text, b';').map(|row| format!("{}\n", row.cell(0))).collect())
        });
        sheet.ok().context("there is no header with a row of a time and a value below it; begin with lines like `time,price` and `2025-05-31T23:00Z,0.30`")
    }

    /// Takes the delimiter that gives the header the most columns, or hands `text` back.
    fn find(text: String) -> Result<Self, String> {
        let found = DELIMITERS.into_iter().filter_map(|delimiter| {
            let top: Vec<Row> = rows(&text, delimiter).take(MOST_ROWS_ABOVE).collect();
            let pair = top.windows(2).find(|pair| is_header(&pair[0]) && is_data(&pair[1]))?;
            Some((delimiter, pair[0].clone(), pair[1].clone()))
        });
        match found.max_by_key(|(_, header, _)| header.filled().count()) {
            Some((delimiter, header, first_row)) => Ok(Self { text, delimiter, header, first_row }),
            None => Err(text),
        }
    }

    /// The rows below the header.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        rows(&self.text, self.delimiter).skip_while(|row| row.line <= self.header.line)
    }
}

/// What the byte order mark says, else UTF-8, else the Latin-1 of Windows.
fn decode(bytes: &[u8]) -> anyhow::Result<Cow<'_, str>> {
    let (text, encoding, damaged) = UTF_8.decode(bytes);
    match foreign_format(bytes) {
        Some(why) if encoding == UTF_8 => bail!(why),
        _ if damaged => Ok(WINDOWS_1252.decode(bytes).0),
        _ => Ok(text),
    }
}

/// The rows that are not empty. `text` ends with a line break.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let mut builder = csv::ReaderBuilder::new();
    let mut reader =
        builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let all = std::iter::from_fn(move || {
        let mut cells = StringRecord::new();
        // Rows of any length, from text in memory, cannot fail to be read.
        reader.read_record(&mut cells).ok()?.then(|| Row { line: reader.position().line() - 1, cells })
    });
    all.filter(|row| row.filled().next().is_some())
}

/// The start and the end of a cell such as `27.10.2024 02:00 - 27.10.2024 03:00`.
pub fn start_and_end(cell: &str) -> (&str, Option<&str>) {
    cell.split_once(" - ").map_or((cell, None), |(start, end)| (start.trim(), Some(end.trim())))
}

pub fn is_time(cell: &str) -> bool {
    TimeReader::default().read(start_and_end(cell).0) != Err(BadTime::Unreadable)
}

fn is_header(row: &Row) -> bool {
    row.filled().count() > 1 && row.filled().all(|(_, cell)| !is_time(cell) && !numbers::is_number(cell))
}

fn is_data(row: &Row) -> bool {
    let mut cells = (0..row.cells.len()).map(|column| row.cell(column));
    row.filled().any(|(_, cell)| is_time(cell))
        && cells.any(|cell| {
            numbers::is_missing(cell) || cell.contains(|c: char| c.is_ascii_digit()) && !is_time(cell)
        })
}
