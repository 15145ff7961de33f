//! The statement's chart, which has a bar for each day.

use std::collections::BTreeMap;

use askama::Template;
use jiff::SignedDuration;
use jiff::civil::Date;
use sjoule_billing::bill::BillTerms;
use sjoule_billing::pricing::PricedEnergy;
use sjoule_billing::rates::JOULES_PER_KWH;

use crate::ui::bill::figures::{decimals, grouped};
use crate::ui::html::grid_step;

/// The area of the bars, in the units of the picture.
const LEFT: f64 = 56.0;
const WIDTH: f64 = 644.0;
const BOTTOM: f64 = 160.0;
const HEIGHT: f64 = 150.0;
const WIDEST_BAR: f64 = 48.0;
const MOST_LABELS: usize = 8;

#[derive(Template)]
#[template(path = "chart.svg")]
pub struct Chart {
    /// The y and the kWh of each line.
    grid: Vec<(f64, String)>,
    bars: Vec<Bar>,
    bar_width: f64,
    /// The x and the text of each day that is named.
    labels: Vec<(f64, String)>,
}

struct Bar {
    x: f64,
    y: f64,
    day: Date,
    kwh: String,
}

impl Chart {
    /// `None` if no day has energy.
    pub fn of(days: &BTreeMap<Date, PricedEnergy>, terms: &BillTerms) -> Option<Self> {
        let day = |time| terms.zone.to_datetime(time).date();
        let first = terms.period.since.map_or(*days.keys().next()?, day);
        let last = terms
            .period
            .until
            .map_or(*days.keys().next_back()?, |until| day(until - SignedDuration::from_secs(1)));
        let number = |day: Date| (day.duration_since(first).as_hours() / 24).max(0) as usize;
        let count = number(last) + 1;
        let pitch = WIDTH / count as f64;
        let middle = |number: usize| LEFT + pitch * (number as f64 + 0.5);
        let bar_width = (pitch * 0.8).clamp(0.5, WIDEST_BAR);

        let kwh = || days.iter().map(|(&day, amounts)| (day, amounts.joules as f64 / JOULES_PER_KWH));
        let most = kwh().map(|(_, kwh)| kwh).fold(1e-6, f64::max);
        let step = grid_step(most);
        let lines = (most / step).ceil();
        let y = |kwh: f64| BOTTOM - HEIGHT * kwh / (lines * step);
        let grid_decimals = (-step.log10().floor()).max(0.0) as usize;
        let grid = (0..=lines as u32)
            .map(|line| f64::from(line) * step)
            .map(|kwh| (y(kwh), grouped(kwh, grid_decimals)));
        let bars = kwh().map(|(day, kwh)| Bar {
            x: middle(number(day)) - bar_width / 2.0,
            y: y(kwh),
            day,
            kwh: grouped(kwh, decimals(most)),
        });
        let form = if first.year() == last.year() { "%-d %b" } else { "%F" };
        let labels = (0..count).step_by(count.div_ceil(MOST_LABELS)).map(|number| {
            let day = first.saturating_add(SignedDuration::from_hours(24 * number as i64));
            (middle(number), day.strftime(form).to_string())
        });
        Some(Self { grid: grid.collect(), bars: bars.collect(), bar_width, labels: labels.collect() })
    }
}
