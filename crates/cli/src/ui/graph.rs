//! Bars and graphs made of block characters. In a graph, unknown power is a blank and 0 W is the lowest block.

use std::ops::Range;

use clap::builder::styling::{AnsiColor, Style};
use comfy_table::Color;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use sjoule_billing::time::TimeRange;
use sjoule_node::text::{printable, shortened};

use super::output::{self, cell};
use super::quantity;

/// With its labels, a [`chart`] fits a terminal of 80 columns.
pub const CHART_WIDTH: usize = 60;
const CHART_HEIGHT: usize = 3;
const LABEL_WIDTH: usize = 8;
/// With its axis, a graph [`over_time`] fits a terminal of 80 columns.
pub const TIME_COLUMNS: usize = 68;
const TIME_HEIGHT: usize = 6;

const EIGHTHS_WIDE: [char; 8] = ['▏', '▎', '▍', '▌', '▋', '▊', '▉', '█'];
const EIGHTHS_HIGH: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// A bar that fills `part` of `width` columns, and is padded to that width. Anything above zero shows.
pub fn bar(part: f64, width: usize) -> String {
    let eighths = eighths(part, width).max(usize::from(part > 0.0));
    (0..width).map(|place| block(EIGHTHS_WIDE, eighths, place)).collect()
}

/// The same with dots in its empty columns, which show how far it can go.
pub fn gauge(part: f64, width: usize) -> String {
    bar(part, width).replace(' ', "·")
}

/// The lines of a graph of `columns` from 0 to `top`, the highest first.
pub fn lines(columns: &[Option<f64>], top: f64, height: usize) -> Vec<String> {
    let filled = |watts: &Option<f64>| watts.map_or(0, |watts| eighths(watts / top, height).max(1));
    let line = |place| columns.iter().map(|watts| block(EIGHTHS_HIGH, filled(watts), place)).collect();
    (0..height).rev().map(line).collect()
}

/// The lines of a graph of [`TIME_COLUMNS`] `columns` of watts, with its axes. `label` writes a power.
pub fn over_time(
    columns: &[Option<f64>],
    top: f64,
    label: fn(f64) -> String,
    span: &Range<Timestamp>,
    zone: &TimeZone,
) -> Vec<String> {
    let (dim, colour) = (Style::new().dimmed(), AnsiColor::Cyan.on_default());
    let lines = lines(columns, top, TIME_HEIGHT).into_iter().enumerate().map(|(index, line)| {
        let axis = match index {
            0 => format!("{:>10} ┤", label(top)),
            _ if index == TIME_HEIGHT - 1 => format!("{:>10} ┤", label(0.0)),
            _ => format!("{:>10} │", ""),
        };
        format!("{dim}{axis}{dim:#}{colour}{}{colour:#}", line.trim_end())
    });
    let [first, middle, last] = axis_times(span, zone);
    let room = TIME_COLUMNS - first.len() - last.len();
    lines.chain([format!("{dim}{:12}{first}{middle:^room$}{last}{dim:#}", "")]).collect()
}

/// The start, the middle and the end of `span`, for the axis of a graph.
pub fn axis_times(span: &Range<Timestamp>, zone: &TimeZone) -> [String; 3] {
    let form = match span.length().as_secs() {
        0..600 => "%T",
        600..86_400 => "%H:%M",
        _ => "%F %H:%M",
    };
    [span.start, span.start + span.length() / 2, span.end]
        .map(|time| zone.to_datetime(time).strftime(form).to_string())
}

/// A graph of one line, for a list. It has no full block, so that it does not touch the line above.
pub fn sparkline(columns: &[Option<u64>], top: u64) -> String {
    let block = |watts: u64| EIGHTHS_HIGH[(watts.min(top) as f64 / top.max(1) as f64 * 6.0).round() as usize];
    columns.iter().map(|watts| watts.map_or(' ', block)).collect()
}

/// How many eighths of a character `part` of `length` characters is.
fn eighths(part: f64, length: usize) -> usize {
    (part.clamp(0.0, 1.0) * 8.0 * length as f64).round() as usize
}

/// The character at `place` in a bar that is `eighths` long.
fn block(blocks: [char; 8], eighths: usize, place: usize) -> char {
    eighths.saturating_sub(8 * place).min(8).checked_sub(1).map_or(' ', |index| blocks[index])
}

/// One graph of a [`chart`].
pub struct Graph<'a> {
    pub name: &'a str,
    /// If `None`, two colours take turns.
    pub colour: Option<Color>,
    /// [`CHART_WIDTH`] of them.
    pub watts: Vec<Option<f64>>,
}

/// Stacked graphs of power with the same axes, from second `from` to second `to`. The top line has the label
/// `work`, and marks the columns that are `busy`. The chart is empty if no power is known.
pub fn chart(work: &str, busy: impl Iterator<Item = bool>, graphs: &[Graph], [from, to]: [f64; 2]) -> String {
    let Some(top) = graphs.iter().flat_map(|graph| &graph.watts).flatten().copied().reduce(f64::max) else {
        return String::new();
    };
    let label = |text: &str| cell(shortened(&printable(text), LABEL_WIDTH));
    let marks: String = busy.map(|is_busy| if is_busy { '━' } else { '·' }).collect();
    let mut rows = vec![[cell(work), cell(""), cell(marks)]];
    for (index, graph) in graphs.iter().enumerate() {
        let colour = graph.colour.unwrap_or([Color::Cyan, Color::Blue][index % 2]);
        let mut labels = [""; CHART_HEIGHT].map(|_| [cell(""), cell("")]);
        labels[0] = [label(graph.name), label(&quantity::watts(top))];
        labels[CHART_HEIGHT - 1][1] = cell("0");
        let lines = labels.into_iter().zip(lines(&graph.watts, top, CHART_HEIGHT));
        rows.extend(lines.map(|([name, scale], line)| [name, scale, cell(line).fg(colour)]));
    }
    let [from, to] = [from, to].map(|seconds| format!("{seconds:.0} s"));
    rows.push([cell(""), cell(""), cell(format!("{from}{to:>width$}", width = CHART_WIDTH - from.len()))]);
    output::unwrapped_table(&["", ">", ""], rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_has_its_width_and_shows_the_smallest_part() {
        assert_eq!(
            [0.0, 1e-9, 0.625, 7.0, f64::NAN].map(|part| bar(part, 4)),
            ["    ", "▏   ", "██▌ ", "████", "    "]
        );
    }

    #[test]
    fn unknown_power_is_a_gap_in_a_graph_and_no_power_is_not() {
        assert_eq!(
            lines(&[Some(100.0), None, Some(25.0), Some(75.0), Some(0.0)], 100.0, 2),
            ["█  ▄ ", "█ ▄█▁"]
        );
        assert_eq!(sparkline(&[Some(100), None, Some(0)], 100), "▇ ▁");
    }
}
