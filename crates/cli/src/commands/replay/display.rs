//! A replay's result, for a terminal and as JSON.

use comfy_table::Color;
use log::Level;
use serde::Serialize;

use super::player::{LogLine, Player};
use super::rows::seconds;
use super::steps::Step;
use super::timeline::{Subject, Timeline};
use crate::tool::learned::Learned;
use crate::tool::output::{self, cell, known, printable, shortened};
use crate::tool::{graph, quantity};

/// With its labels, a graph fits a terminal of 80 columns.
const COLUMNS: usize = 60;
const ROWS: usize = 3;

#[derive(Serialize)]
pub struct Json<'a> {
    joules: u64,
    steps: Vec<JsonStep<'a>>,
    events: Vec<JsonEvent<'a>>,
    learned: Option<Learned>,
}

#[derive(Serialize)]
struct JsonStep<'a> {
    name: &'a str,
    joules: u64,
    began: Option<f64>,
    ended: Option<f64>,
}

#[derive(Serialize)]
struct JsonEvent<'a> {
    seconds: f64,
    level: &'static str,
    message: &'a str,
}

pub fn json(player: &Player) -> Json<'_> {
    let steps = player.steps.all.iter().map(|step| JsonStep {
        name: &step.name,
        joules: step.energy.whole(),
        began: step.began.map(seconds),
        ended: step.ended.map(seconds),
    });
    let events = player.log.iter().map(|line| JsonEvent {
        seconds: seconds(line.at),
        level: level_name(line.level),
        message: &line.message,
    });
    Json {
        joules: player.ledger.total_until(player.now).whole(),
        steps: steps.collect(),
        events: events.collect(),
        learned: Learned::of(&player.ledger.summary(player.now)),
    }
}

fn level_name(level: Level) -> &'static str {
    match level {
        Level::Error => "error",
        Level::Warn => "warning",
        _ => "info",
    }
}

pub fn text(player: &Player) -> String {
    let (first, summary) = (player.first.unwrap_or(player.now), player.ledger.summary(player.now));
    let energy = player.ledger.total_until(player.now).as_f64();
    let mut total = format!(
        "The node used {} in {}.",
        quantity::joules(energy),
        quantity::duration(player.now.since(first).as_secs_f64().round() as u64),
    );
    if summary.estimated.whole() > 0 {
        let part = quantity::percent(summary.estimated.as_f64() / energy);
        total += &format!(" Of that, {part} is estimated.");
    }
    if summary.partial {
        total += "\nThat is only the part of the node that its meters cover.";
    }
    let span = [first, player.now].map(seconds);
    let graphs = player.timeline.as_ref().map(|timeline| graphs(timeline, span)).unwrap_or_default();
    let learned =
        Learned::of(&summary).map_or("Nothing was learned of the node.".into(), |learned| learned.table());
    let parts = [graphs, total, steps(&player.steps.all), learned, log(&player.log)];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// All graphs have the same axes, so a late meter's rise lies further to the right than the result's.
fn graphs(timeline: &Timeline, [from, to]: [f64; 2]) -> String {
    let series: Vec<_> = timeline.columns(COLUMNS).collect();
    let powers = series.iter().filter(|(subject, _)| **subject != Subject::Steps);
    let Some(top) = powers.flat_map(|(_, columns)| columns).flatten().copied().reduce(f64::max) else {
        return String::new();
    };
    let mut rows = Vec::new();
    for (index, (subject, columns)) in series.iter().enumerate() {
        let (name, colour) = match subject {
            Subject::Steps => {
                let mark = |part: &Option<f64>| if *part > Some(0.0) { '━' } else { '·' };
                rows.push([cell("steps"), cell(""), cell(columns.iter().map(mark).collect::<String>())]);
                continue;
            }
            Subject::Result => ("result", Color::Green),
            Subject::Meter(name) => (name.as_str(), [Color::Cyan, Color::Blue][index % 2]),
            Subject::Gpus => ("GPUs", Color::Magenta),
        };
        let mut labels = [""; ROWS].map(|_| [cell(""), cell("")]);
        labels[0] = [cell(shortened(&printable(name), 8)), cell(shortened(&quantity::watts(top), 8))];
        labels[ROWS - 1][1] = cell("0");
        let lines = labels.into_iter().zip(graph::lines(columns, top, ROWS));
        rows.extend(lines.map(|([name, scale], line)| [name, scale, cell(line).fg(colour)]));
    }
    let [from, to] = [from, to].map(|seconds| format!("{seconds:.0} s"));
    rows.push([cell(""), cell(""), cell(format!("{from}{to:>width$}", width = COLUMNS - from.len()))]);
    output::unwrapped_table(&["", ">", ""], rows)
}

fn steps(steps: &[Step]) -> String {
    let row = |step: &Step| {
        let length = step.began.zip(step.ended).map(|(began, ended)| ended.since(began));
        let power = length.filter(|length| !length.is_zero()).map(|length| step.energy.per(length));
        let time = |moment: Option<_>, unknown| {
            moment.map_or_else(|| output::doubtful(unknown), |at| cell(format!("{:.1} s", seconds(at))))
        };
        [
            cell(shortened(&printable(&step.name), 24)),
            time(step.began, "earlier"),
            time(step.ended, "no end"),
            cell(step.energy),
            known(power),
        ]
    };
    match steps {
        [] => "No step ran.".into(),
        _ => output::table(&["STEP", ">BEGAN", ">ENDED", ">ENERGY", ">POWER"], steps.iter().map(row)),
    }
}

fn log(lines: &[LogLine]) -> String {
    let row = |line: &LogLine| {
        let level = match line.level {
            Level::Error => output::bad,
            Level::Warn => output::doubtful,
            _ => output::good,
        };
        [cell(format!("{:.1} s", seconds(line.at))), level(level_name(line.level)), cell(&line.message)]
    };
    if lines.is_empty() { String::new() } else { output::table(&[">LOG", "", ""], lines.iter().map(row)) }
}
