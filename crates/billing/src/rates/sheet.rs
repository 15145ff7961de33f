//! Finds the table in a rate file: its delimiter and its header.

use anyhow::anyhow;
use sjoule_node::text::shortened;

use crate::input::rows::{Row, rows, text_of, unquoted};
use crate::input::written::{BadTime, TimeReader};
use crate::input::{DELIMITERS, MOST_ROWS_ABOVE, numbers};

pub struct Sheet {
    text: String,
    pub delimiter: u8,
    pub header: Row,
    pub first_row: Row,
}

impl Sheet {
    pub fn read(bytes: &[u8]) -> anyhow::Result<Self> {
        let sheet =
            Self::find(text_of(bytes, "a file of rates")?).or_else(|text| Self::find(unquoted(&text)));
        sheet.map_err(|text| why_no_table(&text))
    }

    /// Takes the delimiter that gives the header the most columns, or returns `text` if none gives a table.
    fn find(text: String) -> Result<Self, String> {
        let found = DELIMITERS.into_iter().filter_map(|delimiter| {
            let top: Vec<Row> = rows(&text, delimiter).take(MOST_ROWS_ABOVE).collect();
            let mut starts =
                (1..top.len()).filter_map(|at| Some((header_above(&top[..at], &top[at])?, &top[at])));
            // A note such as "Exported;2025-06-02" also has a time, but no value.
            let (header, first_row) =
                starts.clone().find(|(_, row)| has_value(row)).or_else(|| starts.next())?;
            Some((delimiter, header, first_row.clone()))
        });
        match found.max_by_key(|(_, header, _)| header.filled().count()) {
            Some((delimiter, header, first_row)) => Ok(Self { text, delimiter, header, first_row }),
            None => Err(text),
        }
    }

    /// The rows below the header.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        rows(&self.text, self.delimiter).skip_while(|row| row.line < self.first_row.line)
    }
}

/// The start and the end of a cell such as `27.10.2024 02:00 - 27.10.2024 03:00`.
pub fn start_and_end(cell: &str) -> (&str, Option<&str>) {
    let mut splits = cell.match_indices(['-', '–']).map(|(at, dash)| (&cell[..at], &cell[at + dash.len()..]));
    splits
        .find(|(start, end)| start.ends_with(' ') && end.starts_with(' '))
        .map_or((cell, None), |(start, end)| (start.trim(), Some(end.trim())))
}

pub fn is_time(cell: &str) -> bool {
    TimeReader::default().read(start_and_end(cell).0) != Err(BadTime::Unreadable)
}

/// The titles for `row`, if it has a time and the rows `above` it end with a header.
fn header_above(above: &[Row], row: &Row) -> Option<Row> {
    let (last, earlier) = above.split_last().filter(|(last, _)| is_titles(last))?;
    let (time, _) = row.filled().find(|(_, cell)| is_time(cell))?;
    // If the last row has nothing above the times, it holds units, and the titles are in the row before.
    match earlier.last().filter(|titles| is_titles(titles) && numbers::is_missing(last.cell(time))) {
        Some(titles) => {
            let columns = 0..titles.cells.len().max(last.cells.len());
            let joined = columns
                .map(|column| format!("{} {}", titles.cell(column), last.cell(column).trim_matches('-')));
            Some(Row { line: titles.line, cells: joined.collect() })
        }
        None => Some(last.clone()),
    }
}

fn is_titles(row: &Row) -> bool {
    row.cells.len() > 1 && row.filled().all(|(_, cell)| !is_time(cell) && !numbers::is_number(cell))
}

fn has_value(row: &Row) -> bool {
    let mut cells = (0..row.cells.len()).map(|column| row.cell(column));
    cells.any(|cell| numbers::is_missing(cell) || numbers::is_number(cell))
}

fn why_no_table(text: &str) -> anyhow::Error {
    let first_data = text
        .lines()
        .zip(1..)
        .find(|(line, _)| line.trim_start_matches('"').starts_with(|c: char| c.is_ascii_digit()));
    match first_data {
        None => anyhow!("there are no rows of a time and a value, such as `2025-05-31T23:00Z,0.30`"),
        Some((_, 1)) => anyhow!("there is no header; begin with a line such as `time,price`"),
        Some((line, number)) => anyhow!(
            "line {number} is \"{}\"; it should be a time and a value under their titles, such as `2025-05-31T23:00Z,0.30`",
            shortened(line, 60)
        ),
    }
}
