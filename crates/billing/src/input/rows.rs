//! The rows of a file that a person or a spreadsheet has saved as CSV.

use anyhow::ensure;
use csv::StringRecord;
use sjoule_node::text::counted;

use super::lines::Lines;
use super::{DELIMITERS, decode, trimmed};

#[derive(Clone)]
pub struct Row {
    /// That of its start, from 1.
    pub line: u64,
    pub cells: StringRecord,
}

impl Row {
    /// Empty if the row is too short.
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", trimmed)
    }

    pub fn filled(&self) -> impl Iterator<Item = (usize, &str)> {
        (0..self.cells.len()).map(|column| (column, self.cell(column))).filter(|(_, cell)| !cell.is_empty())
    }

    /// The number of cells up to the last that is filled.
    pub(super) fn width(&self) -> usize {
        self.filled().last().map_or(0, |(column, _)| column + 1)
    }

    /// Fails if the row has more cells than its header's `width`.
    pub fn check_width(&self, width: usize) -> anyhow::Result<()> {
        ensure!(
            self.width() <= width,
            "{} where the header has {width}; a number or a list with a comma needs quotation marks",
            counted(self.width(), "field")
        );
        Ok(())
    }

    pub(super) fn is_comment(&self) -> bool {
        self.cell(0).starts_with('#')
    }

    /// Whether it is a sentence, and not a row that was typed with another delimiter.
    pub(super) fn is_prose(&self) -> bool {
        let text = self.cell(0);
        let has_cells = DELIMITERS.iter().any(|&delimiter| text.matches(char::from(delimiter)).count() >= 2);
        let is_figure = |word: &str| word.starts_with(char::is_numeric);
        let words = || text.split_whitespace().skip(1);
        // As in `bio: ~500 2025-01-01`.
        let bare = || {
            words()
                .map(|word| word.trim_start_matches(|sign: char| !sign.is_alphanumeric()))
                .filter(|word| !word.is_empty())
        };
        let has_figures =
            bare().next().is_some_and(is_figure) && bare().filter(|word| is_figure(word)).count() >= 2;
        self.width() == 1 && !has_cells && !has_figures && words().next().is_some_and(|word| !is_figure(word))
    }

    /// Joins the cells of a list such as `n[1,5]`, which was typed without quotation marks.
    pub(super) fn with_whole_lists(self) -> Self {
        let (mut cells, mut is_open) = (Vec::<String>::new(), false);
        for cell in &self.cells {
            match cells.last_mut().filter(|_| is_open) {
                Some(last) => last.extend([",", cell]),
                None => cells.push(cell.into()),
            }
            is_open = cell.rfind(['[', ']']).map_or(is_open, |at| cell[at..].starts_with('['));
        }
        if is_open { self } else { Self { cells: cells.into(), ..self } }
    }
}

/// All of a file that should be `content`, with a plain line break after each line.
pub fn text_of(bytes: &[u8], content: &'static str) -> anyhow::Result<String> {
    let (mut lines, _) = Lines::of(bytes, content)?;
    let mut all = Vec::new();
    lines.replace(&mut all)?;
    while lines.extend(&mut all)? {}
    Ok(decode(&all).replace('\r', "\n"))
}

/// A spreadsheet that expects semicolons keeps each line of a comma file as one quoted cell. This undoes that.
pub fn unquoted(text: &str) -> String {
    let (mut lines, mut last_line) = (String::new(), 1);
    for row in rows(text, b';') {
        // Each row keeps its line's number.
        lines.extend(std::iter::repeat_n('\n', row.line.saturating_sub(last_line) as usize));
        lines.push_str(row.cell(0));
        last_line = row.line;
    }
    lines + "\n"
}

/// The rows that are not empty. `text` ends with a line break.
pub fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    let mut builder = csv::ReaderBuilder::new();
    let mut reader =
        builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let all = std::iter::from_fn(move || {
        let mut cells = StringRecord::new();
        // Rows of any length, from text in memory, cannot fail to be read.
        let has_row = reader.read_record(&mut cells).ok()?;
        let breaks = cells.as_slice().trim_end().matches('\n').count() as u64;
        has_row.then(|| Row { line: (reader.position().line() - 1).saturating_sub(breaks), cells })
    });
    all.filter(|row| row.filled().next().is_some())
}
