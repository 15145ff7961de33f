//! The cells of a CSV file.

use sjoule_node::text::spreadsheet_text;

/// Untrusted text, which no spreadsheet takes for a formula.
pub fn text(text: &str) -> String {
    format!("\"{}\"", spreadsheet_text(text))
}

/// Empty if the figure is unknown.
pub fn known(figure: Option<impl ToString>) -> String {
    figure.map(|figure| figure.to_string()).unwrap_or_default()
}
