//! A job's power over time as a picture, with its phases behind it.

use std::fmt::Write;

use askama::Template;
use jiff::tz::TimeZone;
use sjoule_billing::receipt::Receipt;
use sjoule_node::text::printable;

use super::labels;
use crate::ui::html::grid_step;
use crate::ui::{graph, quantity};

/// The area of the graph, in the units of the picture. The phases' names stand above it.
const LEFT: f64 = 64.0;
const WIDTH: f64 = 644.0;
const BOTTOM: f64 = 210.0;
const HEIGHT: f64 = 160.0;
const COLUMNS: usize = 322;
/// So many letters fit the width.
const LETTERS: usize = 92;
/// The style sheet has so many colours for phases.
const COLOURS: usize = 6;

#[derive(Template)]
#[template(path = "timeline.svg")]
pub struct Picture {
    /// The y and the power of each line.
    grid: Vec<(f64, String)>,
    bands: Vec<Band>,
    /// The x, the y and the text of each name.
    names: Vec<(f64, usize, String)>,
    outline: String,
    times: [String; 3],
}

struct Band {
    x: f64,
    width: f64,
    colour: usize,
    name: String,
}

impl Picture {
    /// `None` if no power is known.
    pub fn of(receipt: &Receipt, zone: &TimeZone) -> Option<Self> {
        let columns = receipt.columns(COLUMNS);
        let most = columns.iter().flatten().copied().reduce(f64::max).filter(|&most| most > 0.0)?;
        let step = grid_step(most).max(1.0);
        let lines = (most / step).ceil();
        let x = |column: usize| LEFT + WIDTH * column as f64 / COLUMNS as f64;
        let y = |watts: f64| BOTTOM - HEIGHT * watts / (lines * step);
        let grid = (0..=lines as u32).map(|line| f64::from(line) * step);
        let mut outline = format!("M{LEFT} {BOTTOM}");
        for (column, watts) in columns.iter().enumerate() {
            let _ = write!(outline, "V{:.1}H{}", y(watts.unwrap_or(0.0)), x(column + 1));
        }
        let stretches = receipt.phase_columns(COLUMNS);
        let bands = stretches.iter().map(|(stretch, name)| Band {
            x: x(stretch.start),
            width: x(stretch.end) - x(stretch.start),
            colour: receipt.phases.iter().position(|phase| phase.name == *name).unwrap_or(0) % COLOURS,
            name: printable(name).into(),
        });
        let letter = WIDTH / LETTERS as f64;
        let starts =
            stretches.iter().map(|(stretch, name)| ((stretch.start * LETTERS).div_ceil(COLUMNS), *name));
        let names = labels::place(starts, LETTERS).into_iter();
        Some(Self {
            grid: grid.map(|watts| (y(watts), quantity::power(watts))).collect(),
            bands: bands.collect(),
            names: names
                .map(|label| (LEFT + 1.0 + letter * label.column as f64, 14 * (label.row + 1), label.text))
                .collect(),
            outline: format!("{outline}V{BOTTOM}Z"),
            times: graph::axis_times(&receipt.drawn_time(), zone),
        })
    }
}
