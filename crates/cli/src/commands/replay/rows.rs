//! What each row of a trace means.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use sjoule_energy::{
    Counter, Coverage, Energy, Fault, FaultKind, Fraction, Moment, Odometer, Part, Power, Reading, Sample,
    Value, Wrap,
};
use sjoule_node::config::Settings;
use sjoule_node::text::shortened;
use sjoule_node::trace::{Entry, FAULTS, Item, NODE_CHANNEL, PROCESSORS, SETTINGS, StepEvent};

use super::learned;
use super::table::{Column, Row};

/// The largest time in a trace, positive or negative. It is large enough for seconds since 1970.
const MOST_SECONDS: f64 = 1e10;
/// Second 0 of a trace, on the replay's clock.
pub const ORIGIN: Moment = Moment(2 * MOST_SECONDS as u64 * 1_000_000);
/// The most time between two rows, and between a row's `at` and its `seconds`.
pub const YEAR: Duration = Duration::from_secs(365 * 86_400);
/// This is over 30 kW for a year, and far below the most that a sum of energy can hold.
const MOST_STEP_JOULES: f64 = 1e12;
const LONGEST_NAME: usize = 256;
/// A warning lists only a few of the things that were skipped.
const MOST_UNKNOWN: usize = 6;

/// What a trace has that this release does not know, such as "the kind `fan_rpm`".
#[derive(Default)]
pub struct Unknown {
    /// The line that is being read.
    pub line: u64,
    /// Each unknown thing, and the first line that has it.
    found: BTreeMap<String, u64>,
}

impl Unknown {
    pub fn note(&mut self, what: &str, name: &str) {
        if self.found.len() < MOST_UNKNOWN {
            self.found.entry(format!("the {what} `{}`", shortened(name, 40))).or_insert(self.line.max(1));
        }
    }

    pub fn list(&self) -> Vec<String> {
        self.found.iter().map(|(what, line)| format!("{what} (line {line})")).collect()
    }
}

/// The column `details`.
#[derive(Default)]
struct Details {
    wrap: Option<Energy>,
    ceiling: Option<Power>,
    odometer: Option<Energy>,
    resolution: Energy,
    window: Option<Duration>,
    busy: Option<Fraction>,
    lowest: Option<Power>,
    highest: Option<Power>,
    fault: FaultKind,
    /// What the channel measures: the `cpu` of the kind `cpu_joules`.
    of: Option<String>,
}

/// The seconds of the trace at `moment`.
pub fn seconds(moment: Moment) -> f64 {
    (i128::from(moment.0) - i128::from(ORIGIN.0)) as f64 / 1e6
}

/// `None` for a row of a later release. A row of a reading gives a `Reading` of that one channel.
pub fn entry(row: &Row, unknown: &mut Unknown) -> anyhow::Result<Option<Entry>> {
    let now = moment(row, Column::Seconds)?;
    let at = if row.text(Column::At).is_empty() { now } else { moment(row, Column::At)? };
    ensure!(
        now.since(at).max(at.since(now)) <= YEAR,
        "the column `at` has {:.3} s, which is more than a year from the row's {:.3} s",
        seconds(at),
        seconds(now)
    );
    Ok(item(row, unknown)?.map(|item| Entry { now, at: at.min(now), item }))
}

fn item(row: &Row, unknown: &mut Unknown) -> anyhow::Result<Option<Item>> {
    let step = |event| anyhow::Ok(Item::Step(name(row)?, event));
    let kind = row.text(Column::Kind).to_ascii_lowercase();
    Ok(Some(match kind.as_str() {
        "begin" => step(StepEvent::Begin)?,
        "running" => step(StepEvent::Running(step_joules(row.number(Column::Value)?)?))?,
        "suspend" => step(StepEvent::Suspend)?,
        "resume" => step(StepEvent::Resume)?,
        "ask" => step(StepEvent::Ask)?,
        "end" => step(StepEvent::End)?,
        "start" => Item::Start(row.text(Column::Value).into()),
        "setting" => return setting(row, unknown),
        "learned" => return learned::item(row, unknown),
        "dropped" => Item::Dropped(row.number(Column::Value)? as u64),
        "cut" => Item::Cut,
        "release_gpus" => Item::ReleaseGpus,
        "deactivate" => Item::Deactivate(name(row)?),
        "forget" => Item::Forget(name(row)?),
        "recent" | "failure" => {
            let details = details(row, unknown)?;
            if let Some(of) = details.of.as_deref().filter(|of| !is_channel(of)) {
                unknown.note("detail", &format!("of={of}"));
                return Ok(None);
            }
            if kind == "recent" { recent(row, &details)? } else { failure(row, &details)? }
        }
        "warning" => {
            let warning = Some(row.text(Column::Value).into());
            Item::Reading(name(row)?, Reading { warning, ..Reading::new(Coverage::default(), Vec::new()) })
        }
        other => match other.split_once('_') {
            Some((of, unit @ ("joules" | "watts"))) if is_channel(of) => sample(row, of, unit, unknown)?,
            _ => {
                let is_word = other.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
                ensure!(row.has(Column::Name), "the row is cut short");
                ensure!(
                    is_word && other.starts_with(|first: char| first.is_ascii_alphabetic()),
                    "the column `kind` has \"{}\"; it should be a word such as `node_watts`",
                    shortened(other, 40)
                );
                unknown.note("kind", other);
                return Ok(None);
            }
        },
    }))
}

fn moment(row: &Row, column: Column) -> anyhow::Result<Moment> {
    let seconds = row.number(column)?;
    ensure!(
        seconds.abs() <= MOST_SECONDS,
        "the time {seconds:e} s is beyond the limit of {MOST_SECONDS:e} s"
    );
    Ok(Moment(ORIGIN.0.saturating_add_signed((seconds * 1e6).round() as i64)))
}

fn name(row: &Row) -> anyhow::Result<String> {
    let name = short_text(row, Column::Name)?;
    ensure!(!name.is_empty(), "the column `name` is empty; it should name a meter or a step");
    Ok(name)
}

pub fn short_text(row: &Row, column: Column) -> anyhow::Result<String> {
    let text = row.text(column);
    ensure!(text.len() <= LONGEST_NAME, "a name is longer than {LONGEST_NAME} bytes");
    Ok(text.into())
}

fn joules(number: f64) -> anyhow::Result<Energy> {
    ensure!(number >= 0.0, "it has {number} J; joules are never negative");
    Ok(Energy::from_micro((number * 1e6).round() as u64))
}

fn step_joules(number: f64) -> anyhow::Result<Energy> {
    ensure!(
        number <= MOST_STEP_JOULES,
        "the step's {number:e} J are beyond the limit of {MOST_STEP_JOULES:e} J"
    );
    joules(number)
}

fn watts(number: f64) -> anyhow::Result<Power> {
    ensure!(number >= 0.0, "it has {number} W; watts are never negative");
    Ok(Power::from_watts(number))
}

fn setting(row: &Row, unknown: &mut Unknown) -> anyhow::Result<Option<Item>> {
    let name = name(row)?;
    let Some(key) = SETTINGS.into_iter().find(|key| key.eq_ignore_ascii_case(&name)) else {
        unknown.note("setting", &name);
        return Ok(None);
    };
    // A spreadsheet may have given a number a decimal comma.
    let value = row.number(Column::Value).map_or_else(|_| row.text(Column::Value).into(), |n| n.to_string());
    // Skip a list of meters that this release does not know. The replay then takes a meter of any name.
    if key == "EnergySource" && !Settings::parse(|name| (name == key).then(|| value.clone())).1.is_empty() {
        unknown.note("setting", &format!("{key}={value}"));
        return Ok(None);
    }
    Ok(Some(Item::Setting(key.into(), value)))
}

fn is_channel(of: &str) -> bool {
    ["node", "cpu", "memory", "gpu", "part"].contains(&of)
}

fn sample(row: &Row, of: &str, unit: &str, unknown: &mut Unknown) -> anyhow::Result<Item> {
    let (number, details) = (row.number(Column::Value)?, details(row, unknown)?);
    let value = if unit == "joules" {
        let wrap = details.wrap.map(|range| Wrap { range, ceiling: details.ceiling });
        Value::Counter(Counter { energy: joules(number)?, wrap })
    } else {
        let odometer = details.odometer.map(|energy| Odometer { energy, resolution: details.resolution });
        Value::Watts(watts(number)?, odometer)
    };
    channel(row, of, Ok(value), &details).map(|(meter, reading)| Item::Reading(meter, reading))
}

fn recent(row: &Row, details: &Details) -> anyhow::Result<Item> {
    let power = watts(row.number(Column::Value)?)?;
    let of = details.of.as_deref().context("the detail `of` is missing")?;
    let (meter, reading) = channel(row, of, Ok(Value::watts(power)), details)?;
    Ok(Item::Recent(meter, reading, details.lowest.zip(details.highest).map(Into::into)))
}

fn failure(row: &Row, details: &Details) -> anyhow::Result<Item> {
    let (name, cause) = (name(row)?, row.text(Column::Value));
    let fault = Fault::new(details.fault, if cause.is_empty() { "it gave no reading" } else { &cause });
    // A trace without details may name one of RAPL's zones.
    let zone = name.starts_with("package-").then(|| if name.ends_with("dram") { "memory" } else { "cpu" });
    match details.of.as_deref().or(zone) {
        Some(of) => {
            channel(row, of, Err(fault), details).map(|(meter, reading)| Item::Reading(meter, reading))
        }
        None => Ok(Item::Failure(name, fault)),
    }
}

/// The row's meter, and a reading of its one channel.
fn channel(
    row: &Row,
    of: &str,
    value: Result<Value, Fault>,
    details: &Details,
) -> anyhow::Result<(String, Reading)> {
    let name = name(row)?;
    let named = Some(short_text(row, Column::Meter)?).filter(|meter| !meter.is_empty());
    let (meter, key) = match (named, of) {
        (Some(meter), _) => (meter, name),
        (None, "node") => (name, NODE_CHANNEL.into()),
        (None, "gpu") => (name.clone(), name),
        (None, "part") => bail!("the column `meter` is empty; it should name the meter that has this part"),
        // A package and its memory may have the same name.
        (None, "memory") if !name.ends_with("dram") => (PROCESSORS.into(), format!("{name}/dram")),
        (None, _) => (PROCESSORS.into(), name),
    };
    let (coverage, part) = match of {
        "node" => (Coverage::WholeNode, Part::Whole),
        "cpu" => (Coverage::Processors, Part::Cpu),
        "memory" => (Coverage::Processors, Part::Memory),
        "gpu" => (Coverage::Gpu(None), Part::Gpu(key.clone())),
        _ => (Coverage::default(), Part::Label(key.clone())),
    };
    let samples = vec![Sample { key, part, counted: of != "part", value }];
    let reading = Reading { window: details.window, busy: details.busy, ..Reading::new(coverage, samples) };
    Ok((meter, reading))
}

fn details(row: &Row, unknown: &mut Unknown) -> anyhow::Result<Details> {
    let mut details = Details::default();
    for word in row.text(Column::Details).to_ascii_lowercase().split_whitespace() {
        let (key, text) = word.split_once('=').unwrap_or((word, ""));
        let bad = || format!("the detail \"{}\" has a value that is not allowed", shortened(word, 40));
        let number = || text.parse().ok().filter(|number| (0.0..1e13).contains(number)).with_context(bad);
        match key {
            "wrap" => details.wrap = Some(joules(number()?)?),
            "ceiling" => details.ceiling = Some(Power::from_watts(number()?)),
            "lowest" => details.lowest = Some(Power::from_watts(number()?)),
            "highest" => details.highest = Some(Power::from_watts(number()?)),
            "odometer" => details.odometer = Some(joules(number()?)?),
            "resolution" => details.resolution = joules(number()?)?,
            "window" => details.window = Some(Duration::from_secs_f64(number()?)),
            "busy" => {
                let is_busy = ["no", "yes"].iter().position(|&word| word == text).with_context(bad)?;
                details.busy.get_or_insert(Fraction::new(is_busy as u64, 1));
            }
            "utilisation" => details.busy = Some(Fraction::new(number()?.round() as u64, 100)),
            "fault" => match FAULTS.iter().find(|(word, _)| *word == text) {
                Some(&(_, kind)) => details.fault = kind,
                None => unknown.note("detail", word),
            },
            "of" => details.of = Some(text.into()),
            _ => unknown.note("detail", key),
        }
    }
    Ok(details)
}
