//! A replay's result, for a terminal and as JSON.

use comfy_table::Color;
use log::Level;
use serde::Serialize;
use sjoule_node::text::{printable, shortened};

use super::player::{LogLine, Player};
use super::rows::seconds;
use super::steps::Step;
use super::timeline::{Subject, Timeline};
use crate::ui::graph::{self, CHART_WIDTH, Graph};
use crate::ui::learned::LearnedFacts;
use crate::ui::output::{self, cell, known};
use crate::ui::quantity;

#[derive(Serialize)]
pub struct Json<'a> {
    joules: u64,
    steps: Vec<JsonStep<'a>>,
    events: Vec<JsonEvent<'a>>,
    learned: Option<LearnedFacts>,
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
        learned: LearnedFacts::of(&player.ledger.summary(player.now)),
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
    let chart = player.timeline.as_ref().map(|timeline| chart(timeline, span)).unwrap_or_default();
    let learned = LearnedFacts::of(&summary)
        .map_or("Nothing was learned of the node.".into(), |learned| learned.table());
    let parts = [chart, total, steps(&player.steps.all), learned, log(&player.log)];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn chart(timeline: &Timeline, span: [f64; 2]) -> String {
    let (mut steps, mut graphs) = (Vec::new(), Vec::new());
    for (subject, watts) in timeline.columns(CHART_WIDTH) {
        match subject {
            Subject::Steps => steps = watts,
            Subject::Result => graphs.push(Graph { name: "result", colour: Some(Color::Green), watts }),
            Subject::Meter(name) => graphs.push(Graph { name, colour: None, watts }),
            Subject::Gpus => graphs.push(Graph { name: "GPUs", colour: Some(Color::Magenta), watts }),
        }
    }
    graph::chart("steps", steps.into_iter().map(|part| part > Some(0.0)), &graphs, span)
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
