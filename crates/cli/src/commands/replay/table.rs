//! Finds the table in a trace's file, also after a spreadsheet has saved it, and gives it row by row.

use std::borrow::Cow;
use std::io::Read;

use anyhow::{Context, anyhow, bail, ensure};
use sjoule_billing::input::delimiter::{Cells, Delimiter};
use sjoule_billing::input::lines::Lines;
use sjoule_billing::input::numbers::{self, BadNumber};
use sjoule_billing::input::{DELIMITERS, MOST_ROWS_ABOVE, decode, trimmed};
use sjoule_node::text::shortened;
use sjoule_node::trace::COLUMNS;

/// How many of the [`COLUMNS`] every trace has.
const NEEDED: usize = 4;
const LONGEST_LINE: usize = 16 << 10;

#[derive(Clone, Copy)]
pub enum Column {
    Seconds,
    Kind,
    Name,
    Value,
    At,
    Meter,
    Details,
}

pub struct Table<'a> {
    lines: Lines<'a>,
    line: Vec<u8>,
    header: Header,
    decimal_mark: Option<char>,
}

struct Header {
    delimiter: Delimiter,
    /// A spreadsheet that expects semicolons keeps each line of a comma file in its first cell.
    outer: Option<Delimiter>,
    titles: Vec<String>,
    places: [Option<usize>; COLUMNS.len()],
}

pub struct Row<'a> {
    /// From 1.
    pub line: u64,
    /// The file ends within this row: it has no line end, and fewer cells than the header.
    pub is_cut_short: bool,
    cells: Cells<'a>,
    header: &'a Header,
    decimal_mark: Option<char>,
}

impl<'a> Table<'a> {
    pub fn open(input: impl Read + 'a) -> anyhow::Result<Self> {
        let (mut lines, sample) = Lines::of(input, "a trace")?;
        let mut line = Vec::new();
        let header = loop {
            ensure!(
                lines.number <= MOST_ROWS_ABOVE as u64 && lines.replace(&mut line)?,
                "line 1: there is no header with all of the columns `{}`",
                COLUMNS[..NEEDED].join(",")
            );
            if let Some(header) = Header::of(&line) {
                break header;
            }
        };
        let decimal_mark = header.decimal_mark(&sample);
        Ok(Self { lines, line, header, decimal_mark })
    }

    pub fn unknown_columns(&self) -> impl Iterator<Item = &String> {
        self.header.titles.iter().filter(|title| !title.is_empty() && !COLUMNS.contains(&title.as_str()))
    }

    pub fn next_row(&mut self) -> anyhow::Result<Option<Row<'_>>> {
        if !self.lines.replace(&mut self.line)? {
            return Ok(None);
        }
        let (line, header) = (self.lines.number, &self.header);
        ensure!(self.line.len() <= LONGEST_LINE, "line {line}: it is longer than {LONGEST_LINE} bytes");
        let cells = header.cells(&self.line);
        let mut untitled = (0..cells.len()).filter(|&at| header.titles.get(at).is_none_or(String::is_empty));
        // The first column may have no title: pandas and R put their row numbers there.
        if let Some(at) = untitled.find(|&at| at > 0 && !cells[at].trim_ascii().is_empty()) {
            let cell = decode(&cells[at]);
            bail!("line {line}: \"{}\" is in column {}, which has no title", shortened(&cell, 40), at + 1);
        }
        let is_cut_short = !self.lines.had_end && cells.len() < header.titles.len();
        Ok(Some(Row { line, is_cut_short, cells, header, decimal_mark: self.decimal_mark }))
    }
}

impl Header {
    fn of(line: &[u8]) -> Option<Self> {
        let plain = DELIMITERS.map(|delimiter| (delimiter, None));
        plain.into_iter().chain([(b',', Some(b';'))]).find_map(|(delimiter, outer)| {
            let mut header = Self {
                delimiter: Delimiter::new(vec![delimiter]),
                outer: outer.map(|outer| Delimiter::new(vec![outer])),
                titles: Vec::new(),
                places: Default::default(),
            };
            let title = |cell: &Cow<[u8]>| trimmed(&decode(cell)).to_lowercase();
            header.titles = header.cells(line).iter().map(title).collect();
            header.places = COLUMNS.map(|column| header.titles.iter().position(|title| title == column));
            header.places[..NEEDED].iter().all(Option::is_some).then_some(header)
        })
    }

    fn cells<'a>(&self, line: &'a [u8]) -> Cells<'a> {
        let Some(outer) = &self.outer else { return self.delimiter.split(line) };
        let inner = outer.split(line).into_iter().next().unwrap_or_default();
        self.delimiter.split(&inner).into_iter().map(|cell| Cow::Owned(cell.into_owned())).collect()
    }

    /// The decimal mark of the first number in `sample` that clearly has one. Groups of thousands are no evidence,
    /// because a spreadsheet that expects a decimal comma makes `3.000.125` of `3000.125`.
    fn decimal_mark(&self, sample: &[u8]) -> Option<char> {
        let proven = sample.split(|byte| b"\r\n".contains(byte)).find_map(|line| {
            let row = Row {
                line: 0,
                is_cut_short: false,
                cells: self.cells(line),
                header: self,
                decimal_mark: None,
            };
            [Column::Seconds, Column::Value].into_iter().find_map(|column| {
                let cell = row.text(column);
                numbers::decimal_mark(&cell).filter(|&mark| cell.contains(mark))
            })
        });
        proven.or((self.delimiter.bytes == b",").then_some('.'))
    }
}

impl Row<'_> {
    pub fn is_blank(&self) -> bool {
        self.cells.iter().all(|cell| trimmed(&decode(cell)).is_empty())
    }

    /// Whether the row reaches as far as `column`.
    pub fn has(&self, column: Column) -> bool {
        self.header.places[column as usize].is_some_and(|place| place < self.cells.len())
    }

    /// Empty if the row is too short, or the trace has no such column.
    pub fn text(&self, column: Column) -> Cow<'_, str> {
        let cell = self.header.places[column as usize].and_then(|place| self.cells.get(place));
        match decode(cell.map_or(&[], |cell| cell)) {
            Cow::Borrowed(cell) => trimmed(cell).into(),
            Cow::Owned(cell) => trimmed(&cell).to_owned().into(),
        }
    }

    pub fn number(&self, column: Column) -> anyhow::Result<f64> {
        let (cell, title) = (self.text(column), COLUMNS[column as usize]);
        ensure!(!cell.is_empty(), "the column `{title}` is empty; it should be a number");
        // Most cells are as sjoule wrote them, and the standard parser is much faster.
        let plain = cell.parse().ok().filter(|number: &f64| number.is_finite());
        let number = match self.decimal_mark {
            // `3.000.125` may be what a spreadsheet made of `3000.125`.
            None | Some('.') if cell.matches('.').count() > 1 && numbers::is_number(&cell) => {
                Err(BadNumber::Ambiguous)
            }
            Some('.') => plain.map_or_else(|| numbers::read(&cell, Some('.')), Ok),
            mark => numbers::read(&cell, mark),
        };
        let number = number.map_err(|why| match why {
            BadNumber::Ambiguous => {
                anyhow!("its separator could mark decimals or thousands; use the file that sjoule wrote")
            }
            other => other.into(),
        });
        number.with_context(|| format!("the column `{title}` has \"{}\"", shortened(&cell, 40)))
    }
}
