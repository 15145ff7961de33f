//! The comparison for a terminal: a graph of each meter, a table, and the verdict in words.

use comfy_table::Color;

use super::analysis::{Analysis, Recording};
use super::trace::Trace;
use super::verdict::{Row, Verdict};
use crate::tool::output::{self, cell, known};
use crate::tool::quantity;

/// With its labels, a graph fits a terminal of 80 columns.
const COLUMNS: usize = 60;
const ROWS: usize = 3;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn text(recording: &Recording, analysis: &Analysis, verdict: &Verdict) -> String {
    let remarks = verdict.meters.iter().flat_map(|row| &row.flaws).map(|remark| &remark.message);
    let parts = [graphs(recording, analysis), table(verdict), list(remarks), list(verdict.advice.iter())];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn list<'a>(sentences: impl Iterator<Item = &'a String>) -> String {
    output::table(&["", ""], sentences.map(|sentence| [cell("-"), cell(sentence)]))
}

/// All graphs have the same axes, so a late meter's rise lies further to the right.
fn graphs(recording: &Recording, analysis: &Analysis) -> String {
    let step = (recording.end - recording.idle_from) / COLUMNS as f64;
    let starts = || (0..COLUMNS).map(|column| recording.idle_from + column as f64 * step);
    let values = |trace: &Trace| -> Vec<_> {
        let value = |start: f64| trace.mean(start..start + step).or_else(|| trace.shown_at(start + step));
        starts()
            .map(|start| value(start).filter(|_| start <= trace.last_attempt + trace.read_every))
            .collect()
    };
    let (gpus, others): (Vec<_>, Vec<_>) = analysis.meters.iter().partition(|meter| meter.is_gpu());
    let gpus = Trace::sum(gpus.into_iter().filter(|gpu| gpu.is_usable()).map(|gpu| gpu.trace));
    let traces = others.into_iter().map(|meter| (meter.name, meter.trace)).chain([("GPUs", &gpus)]);
    let mut series: Vec<_> = traces.map(|(name, trace)| (name, values(trace))).collect();
    series.retain(|(_, values)| values.iter().any(Option::is_some));
    let Some(top) = series.iter().flat_map(|(_, values)| values).flatten().copied().reduce(f64::max) else {
        return String::new();
    };

    let load: String = starts()
        .map(|start| if recording.load.contains(&(start + step / 2.0)) { '━' } else { '·' })
        .collect();
    let mut rows = vec![[cell("load"), cell(""), cell(load)]];
    for (index, (name, values)) in series.iter().enumerate() {
        for row in (0..ROWS).rev() {
            let (name, scale) = match row {
                0 => ("", "0".into()),
                _ if row == ROWS - 1 => (*name, quantity::watts(top)),
                _ => ("", String::new()),
            };
            let bars: String = values.iter().map(|value| bar(*value, top, row)).collect();
            rows.push([cell(name), cell(scale), cell(bars).fg([Color::Cyan, Color::Blue][index % 2])]);
        }
    }
    let length = format!("{:.0} s", recording.end - recording.idle_from);
    rows.push([cell(""), cell(""), cell(format!("0 s{length:>width$}", width = COLUMNS - 3))]);
    output::unwrapped_table(&["", ">", ""], rows)
}

/// One character of a bar, where row 0 is the lowest. A known value always shows.
fn bar(watts: Option<f64>, top: f64, row: usize) -> char {
    let eighths = watts.map_or(0, |watts| ((watts / top * (8 * ROWS) as f64).round() as usize).max(1));
    BARS[eighths.saturating_sub(8 * row).min(8)]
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
