//! What the HTML pages have in common. Their templates escape all text.

use sjoule_node::text::{printable, shortened};

const LONGEST_NAME: usize = 64;

/// `templates/table.html` shows it.
pub struct Table {
    pub heading: String,
    pub titles: TableRow,
    pub rows: Vec<TableRow>,
    /// Whether the last row is the total.
    pub has_total: bool,
    pub caption: Option<String>,
}

pub struct TableRow {
    pub names: Vec<String>,
    pub figures: Vec<String>,
}

impl TableRow {
    /// The names pass through `printable`, so they look as they do in a terminal.
    pub fn new(
        names: impl IntoIterator<Item: AsRef<str>>,
        figures: impl IntoIterator<Item = String>,
    ) -> Self {
        let names =
            names.into_iter().map(|name| printable(&shortened(name.as_ref(), LONGEST_NAME)).into_owned());
        Self { names: names.collect(), figures: figures.into_iter().collect() }
    }
}

/// 1, 2 or 5 times a power of ten, so that four steps reach `most`.
pub fn grid_step(most: f64) -> f64 {
    let power = 10_f64.powf((most / 4.0).log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|times| times * power * 4.0 >= most).unwrap_or(10.0) * power
}
