//! Writes entries as rows of CSV.

use std::borrow::Cow;
use std::fmt::{self, Write};

use sjoule_energy::{
    Counter, Coverage, Fault, FaultKind, Fraction, Moment, Part, Power, Reading, Sample, Value,
};

use super::learned::{FOLLOWS_GPUS, Fact};
use super::{Entry, FAULTS, Item, NODE_CHANNEL, PROCESSORS, StepEvent};
use crate::text::spreadsheet_text;

#[derive(Default)]
struct Row<'a> {
    kind: Cow<'a, str>,
    name: &'a str,
    value: String,
    meter: &'a str,
    details: Vec<String>,
}

/// Millionths, shown exactly. Six decimals cannot pass for a group of thousands, as three could.
struct Decimal(i64);

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, size) = (if self.0 < 0 { "-" } else { "" }, self.0.unsigned_abs());
        match (size / 1_000_000, size % 1_000_000) {
            (whole, 0) => write!(f, "{sign}{whole}"),
            (whole, millionths) => write!(f, "{sign}{whole}.{millionths:06}"),
        }
    }
}

/// The rows of `entries`, with their times in seconds since `origin`.
pub fn to_csv(entries: &[Entry], origin: Moment) -> String {
    let seconds = |moment: Moment| Decimal(moment.0.wrapping_sub(origin.0) as i64).to_string();
    let mut csv = String::new();
    for Entry { now, at, item } in entries {
        let (at, now) = (if at < now { seconds(*at) } else { String::new() }, seconds(*now));
        for Row { kind, name, value, meter, details } in rows(item) {
            let (name, meter, details) = (cell(name), cell(meter), details.join(" "));
            let _ = writeln!(csv, "{now},{kind},{name},{value},{at},{meter},{details}");
        }
    }
    csv
}

fn rows(item: &Item) -> Vec<Row<'_>> {
    vec![match item {
        Item::Start(release) => row("start", "sjoule", cell(release)),
        Item::Setting(key, value) => row("setting", key, cell(value)),
        Item::Learned(Fact { quantity, meter, value }) => {
            Row { meter, ..row("learned", quantity.name(), Decimal((value * 1e6).round() as i64)) }
        }
        Item::FollowsGpus(follows) => row("learned", FOLLOWS_GPUS, if *follows { "yes" } else { "no" }),
        Item::Dropped(count) => row("dropped", "", count),
        Item::Reading(meter, reading) => return reading_rows(meter, reading),
        Item::Recent(meter, reading, range) => return recent_rows(meter, reading, *range),
        Item::Failure(meter, fault) => failure(meter, fault),
        Item::Deactivate(meter) => row("deactivate", meter, ""),
        Item::Forget(meter) => row("forget", meter, ""),
        Item::ReleaseGpus => row("release_gpus", "", ""),
        Item::Cut => row("cut", "", ""),
        Item::Step(name, StepEvent::Begin) => row("begin", name, ""),
        Item::Step(name, StepEvent::Running(energy)) => row("running", name, Decimal(energy.0)),
        Item::Step(name, StepEvent::Suspend) => row("suspend", name, ""),
        Item::Step(name, StepEvent::Resume) => row("resume", name, ""),
        Item::Step(name, StepEvent::Ask) => row("ask", name, ""),
        Item::Step(name, StepEvent::End) => row("end", name, ""),
    }]
}

fn row<'a>(kind: impl Into<Cow<'a, str>>, name: &'a str, value: impl ToString) -> Row<'a> {
    Row { kind: kind.into(), name, value: value.to_string(), ..Row::default() }
}

fn failure<'a>(name: &'a str, fault: &Fault) -> Row<'a> {
    let kind = FAULTS.iter().find(|&&(_, kind)| kind == fault.kind && kind != FaultKind::default());
    let details = kind.map(|(word, _)| format!("fault={word}")).into_iter().collect();
    Row { details, ..row("failure", name, cell(&fault.to_string())) }
}

fn reading_rows<'a>(meter: &'a str, reading: &'a Reading) -> Vec<Row<'a>> {
    let mut rows: Vec<_> =
        reading.samples.iter().map(|sample| sample_row(meter, reading.coverage, sample)).collect();
    if let Some(Row { details, .. }) = rows.first_mut() {
        details.extend(reading.window.map(|window| format!("window={}", window.as_secs_f64())));
        if let Some(percent) = reading.busy.map(Fraction::percent) {
            details.push(format!("busy={}", if percent > 0 { "yes" } else { "no" }));
            details.extend((1..100).contains(&percent).then(|| format!("utilisation={percent}")));
        }
    }
    rows.extend(reading.warning.as_ref().map(|warning| row("warning", meter, cell(warning))));
    rows
}

fn recent_rows<'a>(meter: &'a str, reading: &'a Reading, range: Option<[Power; 2]>) -> Vec<Row<'a>> {
    let row = |sample| {
        let mut details = vec![format!("of={}", channel_kind(reading.coverage, sample))];
        details.extend(
            range.map(|[low, high]| format!("lowest={} highest={}", Decimal(low.0), Decimal(high.0))),
        );
        Row { kind: "recent".into(), details, ..sample_row(meter, reading.coverage, sample) }
    };
    reading.samples.iter().map(row).collect()
}

/// The first word of the kind of a sample's row.
fn channel_kind(coverage: Coverage, sample: &Sample) -> &'static str {
    match (coverage, &sample.part) {
        _ if !sample.counted => "part",
        (Coverage::WholeNode, _) => "node",
        (Coverage::Processors, Part::Memory) => "memory",
        (Coverage::Processors, _) => "cpu",
        (Coverage::Gpu(_), _) => "gpu",
    }
}

fn sample_row<'a>(meter: &'a str, coverage: Coverage, sample: &'a Sample) -> Row<'a> {
    let of = channel_kind(coverage, sample);
    let (name, meter) = match (of, sample.key.as_str()) {
        // A GPU's key is its UUID, which stays on the node.
        ("gpu", _) | ("node", NODE_CHANNEL) => (meter, ""),
        ("cpu" | "memory", key) if meter == PROCESSORS => (key, ""),
        (_, key) => (key, meter),
    };
    let detail = |key, millionths| format!("{key}={}", Decimal(millionths));
    let (mut row, details) = match &sample.value {
        Ok(Value::Counter(Counter { energy, wrap })) => (
            row(format!("{of}_joules"), name, Decimal(energy.0)),
            [
                wrap.map(|wrap| detail("wrap", wrap.range.0)),
                wrap.and_then(|wrap| wrap.ceiling).map(|ceiling| detail("ceiling", ceiling.0)),
            ],
        ),
        Ok(Value::Watts(power, odometer)) => (
            row(format!("{of}_watts"), name, Decimal(power.0)),
            [
                odometer.map(|odometer| detail("odometer", odometer.energy.0)),
                odometer.map(|odometer| detail("resolution", odometer.resolution.0)),
            ],
        ),
        Err(fault) => (failure(name, fault), [Some(format!("of={of}")), None]),
    };
    row.details.extend(details.into_iter().flatten());
    Row { meter, ..row }
}

/// Text as one cell on one line, in which no spreadsheet finds a formula.
fn cell(text: &str) -> Cow<'_, str> {
    // A device's text may have any length, and a reader takes lines of 16 KiB.
    const MOST_CHARACTERS: usize = 1000;
    let end = text.char_indices().nth(MOST_CHARACTERS).map_or(text.len(), |(end, _)| end);
    let inside = spreadsheet_text(&text[..end]);
    if inside.contains([',', ';', '"']) { format!("\"{inside}\"").into() } else { inside }
}
