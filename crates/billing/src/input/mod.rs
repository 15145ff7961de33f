//! Text as people and spreadsheets save it: its lines, cells, numbers and times.

pub mod delimiter;
mod encoding;
pub mod lines;
pub mod numbers;
pub mod written;

pub use self::encoding::decode;

/// The delimiters with which spreadsheets save a table.
pub const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How many rows of titles and notes may stand above a table's header.
pub const MOST_ROWS_ABOVE: usize = 100;

/// `cell` without the blanks around it. Some programs also quote a byte order mark into the first title.
pub fn trimmed(cell: &str) -> &str {
    cell.trim_start_matches('\u{feff}').trim()
}
