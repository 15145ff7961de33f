//! The pieces that receipts are laid out with. `output::print` takes the colours out where they are not wanted.

use std::fmt::Display;

use clap::builder::styling::{AnsiColor, Style};
use sjoule_node::text::{counted, printable};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::ui::output;
use crate::ui::quantity::{self, significant};

pub const WIDTH: usize = 80;
/// Without `--all`, a list has at most this many rows.
pub const SHORT_LIST: usize = 8;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const POWER: Style = AnsiColor::Cyan.on_default();
/// The title and the colour of each component, in the order of `Components::named`.
pub const COMPONENTS: [(&str, AnsiColor); 4] = [
    ("CPU", AnsiColor::Blue),
    ("Memory", AnsiColor::Magenta),
    ("GPU", AnsiColor::Green),
    ("Other", AnsiColor::Cyan),
];

pub fn styled(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Untrusted text, in at most `width` columns.
pub fn fitted(text: &str, width: usize) -> String {
    let text = printable(text);
    if text.width() <= width {
        return text.into();
    }
    let mut used = 0;
    let fits = |letter: &char| {
        used += letter.width().unwrap_or(0);
        used < width
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

/// The same, with blanks up to `width`.
pub fn padded(text: &str, width: usize) -> String {
    let text = fitted(text, width);
    format!("{text}{:1$}", "", width.saturating_sub(text.width()))
}

/// `text` as lines that fit the page, each after two spaces.
pub fn wrapped(text: &str, style: Style) -> Vec<String> {
    output::word_lines(text, WIDTH - 2).iter().map(|line| format!("  {}", styled(style, line))).collect()
}

pub fn notes(notes: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    section("Notes", notes.into_iter().flat_map(|note| wrapped(note.as_ref(), WARNING)).collect())
}

pub fn section(title: &str, lines: Vec<String>) -> Vec<String> {
    if lines.is_empty() { lines } else { [vec![String::new(), styled(BOLD, title)], lines].concat() }
}

/// The rows of `items` in their order. If they are more than `most`, those that `rank` puts first.
pub fn listed<T, Rank: Ord>(
    items: &[T],
    most: usize,
    noun: &str,
    rank: impl Fn(&T) -> Rank,
    row: impl Fn(&T) -> String,
) -> Vec<String> {
    let mut shown = Vec::from_iter(0..items.len());
    shown.sort_by_cached_key(|&index| rank(&items[index]));
    shown.truncate(most);
    shown.sort_unstable();
    let more = left_out(items.len() - shown.len(), noun);
    shown.into_iter().map(|index| row(&items[index])).chain(more).collect()
}

/// The row that stands for `count` of what a list leaves out, if it leaves out any.
pub fn left_out(count: usize, noun: &str) -> Option<String> {
    (count > 0).then(|| styled(DIM, format!("  and {}; --all lists them", counted(count, noun))))
}

pub fn kwh(kwh: f64) -> String {
    format!("{} kWh", significant(kwh))
}

/// "12.4 g", "3.10 kg".
pub fn mass(kg: f64) -> String {
    if kg < 0.9995 { format!("{} g", significant(kg * 1000.0)) } else { format!("{} kg", significant(kg)) }
}

/// With two decimals, or as many as a small amount needs.
pub fn money(amount: f64) -> String {
    if amount != 0.0 && amount.abs() < 0.01 {
        significant(amount).trim_end_matches('0').to_owned()
    } else {
        format!("{amount:.2}")
    }
}

/// A dash if they are unknown.
pub fn joules(joules: Option<u64>) -> String {
    joules.map_or_else(|| "-".into(), |joules| quantity::joules(joules as f64))
}

/// "0.4 s", "5 min 3 s".
pub fn time(seconds: f64) -> String {
    if seconds < 9.95 { format!("{seconds:.1} s") } else { quantity::duration(seconds.round() as u64) }
}
