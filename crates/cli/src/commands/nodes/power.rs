//! The cluster's power as a graph, and the times above a limit.

use std::ops::Range;

use clap::builder::styling::AnsiColor;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use sjoule_billing::input::written::shown;
use sjoule_billing::overview::{OverLimit, Overview, Power};
use sjoule_billing::time::TimeRange;
use sjoule_node::text::counted;

use crate::ui::graph::{self, TIME_COLUMNS};
use crate::ui::output::{self, cell};
use crate::ui::quantity::{self, percent};

/// How many times above the limit are listed, and how many jobs for each. The JSON has more.
const MOST_TIMES: usize = 10;
const MOST_JOBS: usize = 2;

/// Empty if no power is known.
pub fn render(overview: &Overview, zone: &TimeZone) -> String {
    let power = &overview.power;
    let (Some((peak, peak_at)), Some(last)) = (power.peak_watts.zip(power.peak_at), power.timeline.last())
    else {
        return String::new();
    };
    let span = power.timeline[0].time..last.span().end;
    // A column has the highest of its quarters, so that no peak is hidden in a mean.
    let highest = |column: Range<Timestamp>| {
        let later =
            &power.timeline[power.timeline.partition_point(|point| point.span().end <= column.start)..];
        later.iter().take_while(|point| point.time < column.end).map(|point| point.watts).reduce(f64::max)
    };
    let columns = Vec::from_iter(span.columns(TIME_COLUMNS).map(highest));
    let mut lines = vec!["Power, as the mean of each quarter of an hour".to_owned()];
    lines.extend(power.limit_watts.filter(|&limit| peak > limit).map(|limit| {
        let marks =
            String::from_iter(columns.iter().map(|watts| if *watts > Some(limit) { '▼' } else { ' ' }));
        let red = AnsiColor::Red.on_default();
        format!("{red}{:>10}  {}{red:#}", "too high", marks.trim_end())
    }));
    lines.extend(graph::over_time(&columns, peak, quantity::power, &span, zone));
    let peak = format!("Peak        {} at {}", quantity::power(peak), shown(peak_at, zone));
    let facts = [peak].into_iter().chain(
        power
            .limit_watts
            .map(|limit| format!("Limit       {}", output::paragraph(&limit_fact(power, limit), 12))),
    );
    output::sections([
        lines.join("\n"),
        Vec::from_iter(facts).join("\n"),
        times_above(&power.over_limit, zone),
    ])
}

fn limit_fact(power: &Power, limit: f64) -> String {
    let (limit, seconds) = (quantity::power(limit), power.seconds_over_limit.unwrap_or(0.0));
    if power.over_limit.is_empty() {
        return format!("{limit}, never exceeded");
    }
    let part = percent(seconds / power.timeline.iter().map(|point| point.seconds).sum::<f64>());
    format!(
        "{limit}, exceeded {}, for {} ({part} of the time)",
        counted(power.over_limit.len(), "time"),
        quantity::duration(seconds.round() as u64)
    )
}

/// The highest, in the order of time.
fn times_above(all: &[OverLimit], zone: &TimeZone) -> String {
    if all.is_empty() {
        return String::new();
    }
    let mut highest = Vec::from_iter(all);
    highest.sort_by(|one, other| other.peak_watts.total_cmp(&one.peak_watts));
    highest.truncate(MOST_TIMES);
    highest.sort_by_key(|over| over.start);
    let rows = highest.iter().map(|over| {
        let jobs = over
            .jobs
            .iter()
            .take(MOST_JOBS)
            .map(|job| format!("{} ({})", job.job, quantity::power(job.watts)));
        [
            cell(zone.to_datetime(over.start).strftime("%F %H:%M")),
            cell(quantity::duration((over.start..over.end).length().as_secs_f64().round() as u64)),
            cell(quantity::power(over.peak_watts)),
            cell(Vec::from_iter(jobs).join(", ")),
        ]
    });
    let table = output::table(&["ABOVE THE LIMIT", ">FOR", ">PEAK", "JOBS THAT DREW THE MOST"], rows);
    match all.len() - highest.len() {
        0 => table,
        more => format!("{table}\nand {} with a lower peak; --json lists them", counted(more, "time")),
    }
}
