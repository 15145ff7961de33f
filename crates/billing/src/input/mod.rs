//! Text as people and spreadsheets save it: its lines, cells, numbers and times.

pub mod delimiter;
mod encoding;
pub mod lines;
pub mod numbers;
pub mod rows;
pub mod table;
pub mod written;

pub use self::encoding::decode;

/// The delimiters with which spreadsheets save a table.
pub const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How many rows of titles and notes may stand above a table's header.
pub const MOST_ROWS_ABOVE: usize = 100;

/// Whether a row that begins with `cell` holds a spreadsheet's sums.
pub fn is_total(cell: &str) -> bool {
    ["total", "totals", "sum", "summe", "gesamt"]
        .iter()
        .any(|word| trimmed(cell).trim_end_matches(':').eq_ignore_ascii_case(word))
}

/// `cell` without the blanks around it. Some programs also quote a byte order mark into the first title.
pub fn trimmed(cell: &str) -> &str {
    cell.trim_start_matches('\u{feff}').trim()
}
