//! Tables that people type or save from a spreadsheet, with their columns found by title.

use std::io::Read;

use anyhow::{Context, anyhow, bail, ensure};
use sjoule_node::text::shortened;

use super::numbers::{self, BadNumber, Marks};
use super::rows::{Row, rows, text_of, unquoted};
use super::{DELIMITERS, MOST_ROWS_ABOVE, is_total};

/// The limits of a [`Table`]. They are far more than a row for each account or node of the largest site.
const LARGEST_FILE: u64 = 16 << 20;
const MOST_ROWS: usize = 200_000;

/// A column that a [`Table`] must have.
pub struct Column {
    /// The usual title comes first. Titles are compared by their letters and digits, in lower case.
    pub titles: &'static [&'static str],
    /// For a column of numbers, the unit that may follow each.
    pub unit: Option<&'static str>,
}

impl Column {
    fn place_in(&self, header: &Row) -> Option<usize> {
        Some(self.titles.iter().find_map(|title| header.filled().find(|(_, cell)| is_title(cell, title)))?.0)
    }
}

/// A table of four columns. The first holds names, and the second numbers.
pub struct Table {
    columns: &'static [Column; 4],
    rows: Vec<Row>,
    layout: Layout,
    marks: Marks,
    delimiter: u8,
    /// Whether its columns are lined up with blanks, so that an empty cell cannot be seen.
    is_lined_up: bool,
}

/// A row of a [`Table`].
pub struct Entry<'a> {
    table: &'a Table,
    row: &'a Row,
}

impl Table {
    /// The columns may be in any order, and among others. Without a header, they are in the order of `columns`.
    pub fn read(
        input: impl Read,
        content: &'static str,
        columns: &'static [Column; 4],
    ) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        input.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= LARGEST_FILE,
            "it is over {} MiB; is this {content}?",
            LARGEST_FILE >> 20
        );
        let text = text_of(&bytes, content)?;
        let readings: [fn(&str) -> String; 3] = [str::to_owned, unquoted, with_tabs];
        let find = |layout: fn(&str, u8, &[Column; 4]) -> Option<Layout>| {
            readings.iter().map(|reading| reading(&text)).find_map(|text| {
                let found = DELIMITERS
                    .into_iter()
                    .find_map(|delimiter| Some((delimiter, layout(&text, delimiter, columns)?)));
                Some((text, found?))
            })
        };
        let Some((read, (delimiter, layout))) = find(Layout::by_header).or_else(|| find(Layout::by_order))
        else {
            let header = Vec::from_iter(columns.iter().map(|column| column.titles[0])).join(",");
            ensure!(!text.trim().is_empty(), "it is empty; it should have rows of {header}");
            if let Some((line, title)) = lacking_title(&text, columns) {
                bail!("line {line}: the header has no column {title}; it should have {header}");
            }
            bail!("there is no header; begin with the line {header}");
        };
        let is_lined_up = delimiter == b'\t' && read != text;
        let mut table =
            Self { columns, rows: Vec::new(), layout, marks: Marks::default(), delimiter, is_lined_up };
        for (count, row) in rows(&read, delimiter).map(Row::with_whole_lists).enumerate() {
            ensure!(count < MOST_ROWS, "it has over {MOST_ROWS} rows; is this {content}?");
            if table.is_entry(&row).with_context(|| format!("line {}", row.line))? {
                table.rows.push(row);
            }
        }
        let mut marks = Marks::default();
        for entry in table.entries() {
            (0..4)
                .filter(|&column| columns[column].unit.is_some())
                .for_each(|column| marks.learn(entry.without_unit(column)));
        }
        Ok(Self { marks, ..table })
    }

    /// False for a title, a header, a comment, a note or a row of totals. It fails where that is not certain.
    fn is_entry(&self, row: &Row) -> anyhow::Result<bool> {
        let (entry, places) = (Entry { table: self, row }, self.layout.places);
        let mut further_lines = row.cells.iter().flat_map(|cell| cell.lines().skip(1));
        ensure!(
            !further_lines.any(|line| line.matches(char::from(self.delimiter)).count() >= 2),
            "a quotation mark is not closed, and takes in the rows below it"
        );
        let has_figures = !entry.text(0).is_empty()
            && numbers::is_number(entry.without_unit(1))
            && !entry.text(2).is_empty();
        if let Some(header) = Layout::of_titles(row, self.columns).filter(|_| !has_figures) {
            ensure!(header.places == places, "this header has its columns in another order than the first");
            return header.check_titles(row, self.columns).map(|()| false);
        }
        if row.is_comment() {
            ensure!(
                places[0] == 0 || !has_figures,
                "it begins with #, and may be a comment or a row; remove the # or the line"
            );
            return Ok(false);
        }
        if row.line < self.layout.first_line {
            ensure!(!has_figures, "this row stands above the header; move it below");
            return Ok(false);
        }
        let lacks = |column: usize| {
            entry.text(column).is_empty() && (column < 3 || self.columns[column].unit.is_some())
        };
        Ok(!(row.is_prose() || is_total(row.cell(0)) && (0..4).any(lacks)))
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.rows.iter().map(|row| Entry { table: self, row })
    }

    /// Reads each entry with `read`, and puts its line before any error.
    pub fn parse<T>(&self, mut read: impl FnMut(&Entry) -> anyhow::Result<T>) -> anyhow::Result<Vec<T>> {
        let parse = |entry: Entry| {
            let parsed = entry.check_cells().and_then(|()| read(&entry));
            parsed.with_context(|| format!("line {}", entry.line()))
        };
        self.entries().map(parse).collect()
    }
}

/// For a table whose columns were lined up with blanks.
fn with_tabs(text: &str) -> String {
    text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join("\t") + "\n").collect()
}

/// The line of a header that has most of `columns`, and the first title that it lacks.
fn lacking_title(text: &str, columns: &[Column; 4]) -> Option<(u64, &'static str)> {
    DELIMITERS.into_iter().flat_map(|delimiter| rows(text, delimiter).take(MOST_ROWS_ABOVE)).find_map(|row| {
        let lacking = Vec::from_iter(columns.iter().filter(|column| column.place_in(&row).is_none()));
        lacking.first().filter(|_| lacking.len() <= 2).map(|column| (row.line, column.titles[0]))
    })
}

fn is_title(cell: &str, title: &str) -> bool {
    fn letters(text: &str) -> impl Iterator<Item = char> {
        text.chars()
            .map(|letter| if letter == '₂' { '2' } else { letter.to_ascii_lowercase() })
            .filter(char::is_ascii_alphanumeric)
    }
    letters(cell).eq(letters(title))
}

struct Layout {
    first_line: u64,
    /// The place of each column.
    places: [usize; 4],
    width: usize,
}

impl Layout {
    fn by_header(text: &str, delimiter: u8, columns: &[Column; 4]) -> Option<Self> {
        rows(text, delimiter).take(MOST_ROWS_ABOVE).find_map(|row| Self::of_titles(&row, columns))
    }

    fn of_titles(row: &Row, columns: &[Column; 4]) -> Option<Self> {
        let mut places = [0; 4];
        for (place, column) in places.iter_mut().zip(columns) {
            *place = column.place_in(row)?;
        }
        Some(Self { first_line: row.line + 1, places, width: row.width() })
    }

    /// Fails if a column of the `header` could be taken for another. An account may well stand beside a project.
    fn check_titles(&self, header: &Row, columns: &[Column; 4]) -> anyhow::Result<()> {
        for (column, place) in columns.iter().zip(self.places) {
            let own = [header.cell(place)];
            let titles = if column.unit.is_some() { column.titles } else { &own[..] };
            let mut others = header.filled().filter(|&(other, _)| other != place);
            if let Some((_, other)) =
                others.find(|(_, cell)| titles.iter().any(|title| is_title(cell, title)))
            {
                bail!(
                    "both \"{}\" and \"{other}\" could be the column {}; rename one",
                    own[0],
                    column.titles[0]
                );
            }
        }
        Ok(())
    }

    fn by_order(text: &str, delimiter: u8, _: &[Column; 4]) -> Option<Self> {
        let first =
            rows(text, delimiter).take(MOST_ROWS_ABOVE).find(|row| !row.is_comment())?.with_whole_lists();
        let has_number = first.cell(1).starts_with(|first: char| first.is_ascii_digit());
        has_number.then_some(Self { first_line: first.line, places: [0, 1, 2, 3], width: 4 })
    }
}

impl Entry<'_> {
    pub fn line(&self) -> u64 {
        self.row.line
    }

    pub fn text(&self, column: usize) -> &str {
        self.row.cell(self.table.layout.places[column])
    }

    /// Fails if the cells may not be under their titles.
    fn check_cells(&self) -> anyhow::Result<()> {
        let (Table { layout, columns, delimiter, is_lined_up, .. }, row) = (self.table, self.row);
        row.check_width(layout.width)?;
        ensure!(
            !is_lined_up || row.width() == layout.width,
            "a cell is missing; write - for an empty one, or put commas between them"
        );
        // The second half of `50,000` may have moved on into a column of notes.
        let is_cut = |&column: &usize| {
            let (next, is_unused) =
                (row.cell(layout.places[column] + 1), !layout.places.contains(&(layout.places[column] + 1)));
            let is_group =
                next.len() == 3 && numbers::ungrouped(&format!("{},{next}", self.text(column))).is_some();
            *delimiter == b','
                && columns[column].unit.is_some()
                && is_group
                && (is_unused || next.starts_with('0'))
        };
        (0..4).find(is_cut).map_or(Ok(()), |column| {
            Err(self
                .refusal(column, "three digits follow it; write a number without a separator of thousands"))
        })
    }

    fn without_unit(&self, column: usize) -> &str {
        let (text, unit) = (self.text(column), self.table.columns[column].unit.unwrap_or_default());
        let split = text.len().checked_sub(unit.len()).and_then(|at| text.split_at_checked(at));
        split.filter(|(_, end)| end.eq_ignore_ascii_case(unit)).map_or(text, |(number, _)| number.trim_end())
    }

    /// The number in `column`, which must be from `least` to `most`.
    pub fn number(&self, column: usize, least: f64, most: f64) -> anyhow::Result<f64> {
        let (text, Table { marks, delimiter, .. }) = (self.without_unit(column), self.table);
        // Commas between cells suggest a decimal point. But people also type `50.000` there, and mean thousands.
        match numbers::read(text, marks.decimal_mark(*delimiter == b',' && !text.ends_with('0'))) {
            Ok(number) if (least..=most).contains(&number) => Ok(number),
            Err(BadNumber::Ambiguous) => Err(self.refusal(
                column,
                "its separator could mark decimals or thousands; write it without a separator of thousands",
            )),
            _ => Err(self.refusal(column, format_args!("it should be a number from {least} to {most}"))),
        }
    }

    /// An error that shows the cell in `column`, and says `why` it cannot be used.
    pub fn refusal(&self, column: usize, why: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("{} is \"{}\"; {why}", self.table.columns[column].titles[0], shortened(self.text(column), 40))
    }
}
