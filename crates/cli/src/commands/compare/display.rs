//! The comparison for a terminal: a graph of each meter, a table, and the verdict in words.

use super::analysis::{Analysis, Recording, sum_of_gpus};
use super::curve::Curve;
use super::verdict::{Row, Verdict};
use crate::ui::graph::{self, CHART_WIDTH, Graph};
use crate::ui::output::{self, cell, known};
use crate::ui::quantity;

pub fn text(recording: &Recording, analysis: &Analysis, verdict: &Verdict) -> String {
    let remarks = verdict.meters.iter().flat_map(|row| &row.flaws).map(|remark| &remark.message);
    let parts = [chart(recording, analysis), table(verdict), list(remarks), list(verdict.advice.iter())];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn list<'a>(sentences: impl Iterator<Item = &'a String>) -> String {
    output::table(&["", ""], sentences.map(|sentence| [cell("-"), cell(sentence)]))
}

fn chart(recording: &Recording, analysis: &Analysis) -> String {
    let step = (recording.end - recording.idle_from) / CHART_WIDTH as f64;
    let starts = || (0..CHART_WIDTH).map(|column| recording.idle_from + column as f64 * step);
    let values = |curve: &Curve| -> Vec<_> {
        let value = |start: f64| curve.mean(start..start + step).or_else(|| curve.shown_at(start + step));
        starts()
            .map(|start| value(start).filter(|_| start <= curve.last_reading + curve.read_every))
            .collect()
    };
    let gpus = sum_of_gpus(&analysis.meters);
    let others = analysis.meters.iter().filter(|meter| !meter.is_gpu());
    let curves = others.map(|meter| (meter.name, meter.curve)).chain([("GPUs", &gpus)]);
    let mut graphs: Vec<_> =
        curves.map(|(name, curve)| Graph { name, colour: None, watts: values(curve) }).collect();
    graphs.retain(|graph| graph.watts.iter().any(Option::is_some));
    let loaded = starts().map(|start| recording.load.contains(&(start + step / 2.0)));
    graph::chart("load", loaded, &graphs, [0.0, recording.end - recording.idle_from])
}

fn table(verdict: &Verdict) -> String {
    let watts = |watts: Option<u64>| known(watts.map(|watts| quantity::watts(watts as f64)));
    let line = |row: &Row| {
        let refresh = row.refresh_seconds.map(|seconds| {
            format!("{}{seconds:.1} s", if seconds < 1.2 * row.read_every_seconds { "≤ " } else { "" })
        });
        let status = match row.flaws.iter().map(|remark| remark.flaw).collect::<Vec<_>>().join(", ") {
            flaws if flaws.is_empty() => output::good("none"),
            flaws if row.usable => output::doubtful(&flaws),
            flaws => output::bad(&flaws),
        };
        let delay = row.delay_seconds.map(|seconds| format!("{seconds:.1} s"));
        let (idle, loaded) = (watts(row.idle_watts), watts(row.loaded_watts));
        [
            cell(row.name),
            known(row.covers),
            known(row.gives),
            idle,
            loaded,
            known(delay),
            known(refresh),
            status,
        ]
    };
    let titles = ["METER", "COVERS", "GIVES", ">IDLE", ">LOADED", ">DELAY", ">REFRESH", "FLAWS"];
    if verdict.meters.is_empty() {
        String::new()
    } else {
        output::table(&titles, verdict.meters.iter().map(line))
    }
}
