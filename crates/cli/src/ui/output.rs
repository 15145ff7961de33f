//! Results on stdout and messages on stderr: colour, tables, JSON, and text that cannot be trusted.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use comfy_table::{
    Attribute, Cell, CellAlignment, Color, ColumnConstraint, ContentArrangement, Row, Table, Width, presets,
};
use serde::Serialize;
use sjoule_node::text::printable;

pub const WRITE_FAILED: &str = "cannot write to stdout";

/// Prints a whole result, in colour if stdout is a terminal and `NO_COLOR` is not set.
///
/// A closed pipe is no error, so that a check keeps its own exit status.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    let mut stdout = anstream::stdout().lock();
    match stdout.write_all(format!("{text}\n").as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context(WRITE_FAILED),
    }
}

/// Prints a result for programs.
pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// Where a result goes while a user's command has stdout: into `file`, or to stderr. Call this first, so that a wrong
/// name is reported before hours of work.
pub fn beside_command(file: Option<&Path>) -> anyhow::Result<Box<dyn Write>> {
    Ok(match file {
        Some(path) => {
            Box::new(File::create(path).with_context(|| format!("cannot write {}", path.display()))?)
        }
        None => Box::new(anstream::stderr()),
    })
}

/// Tells the user something that is not part of the result.
pub fn note(message: impl Display) {
    // If stderr is closed, there is nowhere left to say so.
    let _ = writeln!(io::stderr(), "sjoule: {}", printable(&message.to_string()));
}

/// Tells the user why the request failed.
pub fn error(message: impl Display) {
    note(format_args!("error: {message}"));
}

/// A table without borders, which wraps its cells to fit a terminal. A column whose title starts with `>` is
/// aligned to the right.
pub fn table(titles: &[&str], rows: impl IntoIterator<Item: Into<Row>>) -> String {
    let mut table = lay_out(titles, rows);
    let wide = table.trim_fmt();
    if fits(&wide) {
        return wide;
    }
    table.set_content_arrangement(ContentArrangement::Dynamic);
    // A figure is never broken, and its title only between words.
    for (index, title) in
        titles.iter().enumerate().filter_map(|(index, title)| Some((index, title.strip_prefix('>')?)))
    {
        let cells = table.column_cells_iter(index).flatten().map(|cell| cell.content().chars().count());
        let least = cells.chain(title.split(' ').map(str::len)).max().unwrap_or(0) + 2;
        if let Some(column) = table.column_mut(index) {
            column.set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(least as u16)));
        }
    }
    table.trim_fmt()
}

/// The columns of the terminal, if stdout is one.
pub fn width() -> Option<usize> {
    // A terminal that does not know its size says 0.
    Table::new().width().map(usize::from).filter(|&width| width >= 40)
}

/// A [`table`] whose first rows end with `bars`, unless the terminal has no room for them.
pub fn table_with_bars(
    titles: &[&str],
    rows: Vec<Vec<Cell>>,
    mut bars: impl Iterator<Item = Cell>,
) -> String {
    let with_bars = rows.iter().map(|row| Vec::from_iter(row.iter().cloned().chain(bars.next())));
    let wide = unwrapped_table(&[titles, &[""]].concat(), with_bars);
    if fits(&wide) { wide } else { table(titles, rows) }
}

/// Whether no line of `text` is wider than the terminal.
fn fits(text: &str) -> bool {
    let plain = anstream::adapter::strip_str(text).to_string();
    width().is_none_or(|width| plain.lines().all(|line| line.chars().count() <= width))
}

/// The words of untrusted `text`, as lines of at most `width` characters. A longer word stays whole.
pub fn word_lines(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in printable(text).split(' ') {
        match lines.last_mut().filter(|line| line.chars().count() + word.chars().count() < width) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(word.into()),
        }
    }
    lines
}

/// Untrusted `text`, broken between words to fit a terminal. Its further lines are moved right by `indent`.
pub fn paragraph(text: &str, indent: usize) -> String {
    word_lines(text, width().unwrap_or(usize::MAX) - indent).join(&format!("\n{:indent$}", ""))
}

/// Joins the parts of a result that are not empty, with an empty line between them.
pub fn sections(parts: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n\n")
}

/// The same, for cells that must not be wrapped, such as graphs.
pub fn unwrapped_table(titles: &[&str], rows: impl IntoIterator<Item: Into<Row>>) -> String {
    lay_out(titles, rows).trim_fmt()
}

fn lay_out(titles: &[&str], rows: impl IntoIterator<Item: Into<Row>>) -> Table {
    let mut table = Table::new();
    // `print` removes the colours if they are not wanted.
    table.load_preset(presets::NOTHING).enforce_styling().style_text_only();
    if titles.iter().any(|title| !title.trim_start_matches('>').is_empty()) {
        let bold = |title: &&str| match title.trim_start_matches('>') {
            "" => Cell::new(""),
            title => Cell::new(title).add_attribute(Attribute::Bold),
        };
        table.set_header(titles.iter().map(bold));
    }
    table.add_rows(rows);
    for (index, (column, title)) in table.column_iter_mut().zip(titles).enumerate() {
        column.set_padding((if index == 0 { 0 } else { 2 }, 0));
        if title.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table
}

/// A cell that shows `value` as plain text, whatever it holds.
pub fn cell(value: impl Display) -> Cell {
    Cell::new(printable(&value.to_string()))
}

/// A cell for a value that may be unknown, which is never shown as 0.
pub fn known(value: Option<impl Display>) -> Cell {
    value.map_or_else(|| cell("-"), cell)
}

pub fn bold(row: Vec<Cell>) -> Vec<Cell> {
    row.into_iter().map(|cell| cell.add_attribute(Attribute::Bold)).collect()
}

/// A cell that says that all is well.
pub fn good(word: &str) -> Cell {
    cell(word).fg(Color::Green)
}

/// A cell that says that something may be wrong.
pub fn doubtful(word: &str) -> Cell {
    cell(word).fg(Color::Yellow)
}

/// A cell that says that something is broken.
pub fn bad(word: &str) -> Cell {
    cell(word).fg(Color::Red).add_attribute(Attribute::Bold)
}
