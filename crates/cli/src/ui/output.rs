//! Results on stdout and messages on stderr: colour, tables, JSON, and text that cannot be trusted.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Context;
use comfy_table::{Attribute, Cell, CellAlignment, Color, ContentArrangement, presets};
use serde::Serialize;

pub use crate::text::printable;

/// Prints a whole result, in colour if stdout is a terminal and `NO_COLOR` is not set.
///
/// A closed pipe is no error, so that a check keeps its own exit status.
pub fn print(text: impl Display) -> anyhow::Result<()> {
    let mut stdout = anstream::stdout().lock();
    match stdout.write_all(format!("{text}\n").as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to stdout"),
    }
}

/// Prints a result for programs.
pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)?)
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

/// `text`, cut to at most `most` characters.
pub fn shortened(text: &str, most: usize) -> Cow<'_, str> {
    match text.char_indices().nth(most.saturating_sub(1)) {
        Some((end, _)) if text[end..].chars().nth(1).is_some() => Cow::Owned(format!("{}…", &text[..end])),
        _ => Cow::Borrowed(text),
    }
}

/// "1 job", "2 jobs".
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// "a, b, c, d, e, …".
pub fn first_few(items: impl IntoIterator<Item: Display>) -> String {
    let mut items = items.into_iter().map(|item| item.to_string());
    let mut few: Vec<_> = items.by_ref().take(5).collect();
    few.extend(items.next().map(|_| "…".into()));
    few.join(", ")
}

/// A table without rules, which wraps its cells to fit a terminal. A title that starts with `>` is
/// that of a column of figures, which is aligned to the right.
pub fn table<Row: Into<comfy_table::Row>>(titles: &[&str], rows: impl IntoIterator<Item = Row>) -> String {
    lay_out(titles, rows, true)
}

/// The same, for cells that must not be wrapped, such as graphs.
pub fn unwrapped_table<Row: Into<comfy_table::Row>>(
    titles: &[&str],
    rows: impl IntoIterator<Item = Row>,
) -> String {
    lay_out(titles, rows, false)
}

fn lay_out<Row: Into<comfy_table::Row>>(
    titles: &[&str],
    rows: impl IntoIterator<Item = Row>,
    wraps: bool,
) -> String {
    let mut table = comfy_table::Table::new();
    // `print` removes the colours if they are not wanted.
    table.load_preset(presets::NOTHING).enforce_styling().style_text_only();
    // A terminal that does not know its size says 0.
    if wraps && table.width().is_some_and(|width| width >= 40) {
        table.set_content_arrangement(ContentArrangement::Dynamic);
    }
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
    table.trim_fmt()
}

/// A cell that shows `value` as plain text, whatever it holds.
pub fn cell(value: impl Display) -> Cell {
    Cell::new(printable(&value.to_string()))
}

/// A cell for a value that may be unknown, which is never shown as 0.
pub fn known(value: Option<impl Display>) -> Cell {
    value.map_or_else(|| cell("-"), cell)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_obeys_nothing_in_printable_text() {
        assert_eq!(printable("a\x1b[2Jb\r\n\u{9b}\u{202e}"), r"a\u{1b}[2Jb\r\n\u{9b}\u{202e}");
        assert_eq!(printable("Zoë 計算"), "Zoë 計算");
    }

    #[test]
    fn only_text_that_is_too_long_is_shortened() {
        assert_eq!(shortened("äöüß", 4), "äöüß");
        assert_eq!(shortened("äöüßé", 4), "äöü…");
    }
}
