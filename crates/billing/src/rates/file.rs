//! Turns the rows of a rate file into intervals of time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, anyhow, bail, ensure};
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};

use super::Kind;
use super::columns::{Columns, Publisher};
use super::series::Interval;
use super::sheet::{Row, Sheet, is_time, start_and_end};
use crate::tool::numbers;
use crate::tool::output::{counted, shortened};
use crate::tool::written::{TimeReader, WrittenTime, shown};

/// What a rate file holds.
pub struct Contents {
    /// The title of the column of values.
    pub column: String,
    /// In order, with no overlap. There is at least one.
    pub intervals: Vec<Interval>,
}

/// A row as it is written.
struct Written {
    line: u64,
    start: WrittenTime,
    end: Option<WrittenTime>,
    value: Option<f64>,
}

/// A row whose start is a known instant.
struct Placed {
    start: Timestamp,
    /// Whether it starts in the hour that comes twice.
    repeats: bool,
    row: Written,
}

/// `column` is the COLUMN of `FILE:COLUMN`, and `local` the zone of times that have no other.
pub fn read(bytes: &[u8], kind: Kind, column: Option<&str>, local: &TimeZone) -> anyhow::Result<Contents> {
    let sheet = Sheet::read(bytes)?;
    let columns = Columns::of(&sheet, kind, column)?;
    let zone = columns.zone.as_ref().unwrap_or(local);
    let mut rows = written_rows(&sheet, &columns, kind)?;
    // RTE's final figures have a row for each quarter of an hour, and a value for each half.
    let on_half_hour = |row: &Written| row.start.civil.minute() % 30 == 0;
    if columns.publisher == Publisher::Rte && rows.iter().all(|row| on_half_hour(row) || row.value.is_none())
    {
        rows.retain(on_half_hour);
    }
    let intervals = intervals(&placed(rows, columns.publisher, zone)?, zone)?;
    let column = sheet.header.cell(columns.value).to_owned();
    ensure!(!intervals.is_empty(), "the column \"{column}\" has no values");
    Ok(Contents { column, intervals })
}

fn written_rows(sheet: &Sheet, columns: &Columns, kind: Kind) -> anyhow::Result<Vec<Written>> {
    let is_data = |row: &Row| {
        let start = row.cell(columns.start);
        let sequence = columns.sequence.map_or("", |column| row.cell(column));
        let number = sequence.trim_start_matches(|c: char| !c.is_ascii_digit());
        // Other rows are a closing sentence, a total, or the header of a second download.
        (start.starts_with(|c: char| c.is_ascii_digit()) || is_time(start)) && ["", "1"].contains(&number)
    };
    // A first pass learns how the file writes dates and numbers.
    let mut times = TimeReader { day_first: (columns.publisher == Publisher::EntsoE).then_some(true) };
    let mut marks = HashSet::new();
    for row in sheet.rows().filter(is_data) {
        let _ = times.read(start_and_end(row.cell(columns.start)).0);
        marks.extend(numbers::decimal_mark(row.cell(columns.value)));
    }
    let mark = match Vec::from_iter(marks)[..] {
        [mark] => Some(mark),
        [] if sheet.delimiter == b',' && !sheet.rows().any(|row| row.cell(columns.value).contains(',')) => {
            Some('.')
        }
        _ => None,
    };
    let read = |row: Row| {
        written_row(&row, sheet, columns, kind, &mut times, mark)
            .with_context(|| format!("line {}", row.line))
    };
    sheet.rows().filter(is_data).map(read).collect()
}

fn written_row(
    row: &Row,
    sheet: &Sheet,
    columns: &Columns,
    kind: Kind,
    times: &mut TimeReader,
    mark: Option<char>,
) -> anyhow::Result<Written> {
    let width = |row: &Row| row.filled().last().map_or(0, |(column, _)| column + 1);
    ensure!(
        width(row) <= sheet.header.cells.len(),
        "{} where the header has {}; a number with a decimal comma needs quotation marks",
        counted(width(row), "field"),
        sheet.header.cells.len()
    );
    let mut time = |text: &str| {
        times.read(text).map_err(|why| anyhow!("the time is \"{}\"; {why}", shortened(text, 40)))
    };
    let (start, end) = start_and_end(row.cell(columns.start));
    let start = match columns.clock {
        Some(clock) => time(&format!("{start} {}", row.cell(clock)))?,
        None => time(start)?,
    };
    let end = end.or(columns.end.map(|column| row.cell(column))).map(time).transpose()?;
    let cell = row.cell(columns.value);
    let refused = |why: &dyn std::fmt::Display| anyhow!("the {kind} is \"{}\"; {why}", shortened(cell, 40));
    let value = (!numbers::is_missing(cell)).then(|| numbers::read(cell, mark)).transpose();
    let value = value.map_err(|why| refused(&why))?.map(|value| value * columns.factor);
    if let Some(value) = value {
        kind.check(value).map_err(|why| refused(&why))?;
    }
    Ok(Written { line: row.line, start, end, value })
}

/// Finds each row's instant, and puts the rows in order. A row that comes again is dropped.
fn placed(mut rows: Vec<Written>, publisher: Publisher, zone: &TimeZone) -> anyhow::Result<Vec<Placed>> {
    if rows.first().map(|row| row.start.civil) > rows.last().map(|row| row.start.civil) {
        rows.reverse();
    }
    let mut placed = Vec::with_capacity(rows.len());
    // The times in the repeated hour that have come once so far, each with its row's place.
    let mut once = BTreeMap::new();
    for row in rows {
        if row.start.is_skipped(zone) {
            // Publishers keep rows for the hour that clocks skip. In another file it shows a wrong zone.
            ensure!(
                publisher != Publisher::Other || row.value.is_none(),
                "line {}: the clocks skipped {}, so the file is not in this time zone; give its times a zone, \
                 or put (UTC) in their title",
                row.line,
                row.start.civil
            );
            continue;
        }
        let [earlier, later] = row.start.instants(zone);
        let repeats = earlier != later;
        let is_second = repeats && once.remove(&later).is_some();
        if repeats && !is_second {
            once.insert(later, placed.len());
        }
        placed.push(Placed { start: if is_second { later } else { earlier }, repeats, row });
    }
    // Every day of RTE's has 24 hours, so its rows for the repeated hour stand for both.
    for (start, index) in once.into_iter().filter(|_| publisher == Publisher::Rte) {
        placed.push(Placed { start, repeats: true, row: Written { ..placed[index].row } });
    }
    placed.sort_by_key(|placed| (placed.start.as_second(), placed.row.value.is_none()));
    for pair in placed.windows(2).filter(|pair| pair[0].start.as_second() == pair[1].start.as_second()) {
        ensure!(
            pair[1].row.value.is_none() || pair[0].row.value == pair[1].row.value,
            "lines {} and {} give different values for {}; keep one area and one row for each time",
            pair[0].row.line,
            pair[1].row.line,
            shown(pair[0].start, zone)
        );
    }
    placed.dedup_by_key(|placed| placed.start.as_second());
    Ok(placed)
}

fn intervals(rows: &[Placed], zone: &TimeZone) -> anyhow::Result<Vec<Interval>> {
    let step = Step::usual(rows);
    let mut intervals = Vec::with_capacity(rows.len());
    for (index, Placed { start, repeats, row }) in rows.iter().enumerate() {
        let Some(value) = row.value else { continue };
        let next = rows.get(index + 1);
        let end = match (row.end, step) {
            (Some(end), _) => {
                let end = end.instants(zone).into_iter().find(|end| end.as_second() > start.as_second());
                let end =
                    end.with_context(|| format!("line {}: the row does not end after its start", row.line))?;
                if let Some(next) = next.filter(|next| next.start < end && !repeats) {
                    bail!("lines {} and {} overlap; keep rows of one resolution", row.line, next.row.line);
                }
                end
            }
            (None, Some(step)) => step.after(*start, row.start, zone),
            (None, None) => bail!(
                "line {}: one row does not show how long it lasts; add the next, or give a number and no file",
                row.line
            ),
        };
        intervals.push(Interval { span: *start..next.map_or(end, |next| end.min(next.start)), value });
    }
    Ok(intervals)
}

/// How long a row lasts. Days and months are the calendar's, so their length varies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Seconds(i64),
    Days(i64),
    Months(i64),
}

impl Step {
    /// The most common step between `rows`, and of several the shortest.
    fn usual(rows: &[Placed]) -> Option<Self> {
        let mut counts = BTreeMap::new();
        for pair in rows.windows(2) {
            *counts.entry(Self::between(&pair[0], &pair[1])).or_insert(0) += 1;
        }
        counts.into_iter().min_by_key(|&(step, count)| (Reverse(count), step)).map(|(step, _)| step)
    }

    fn between(one: &Placed, next: &Placed) -> Self {
        let (from, to) = (one.row.start.civil, next.row.start.civil);
        let month = |time: DateTime| i64::from(time.year()) * 12 + i64::from(time.month());
        if from >= to || from.time() != Time::midnight() || to.time() != Time::midnight() {
            Self::Seconds(next.start.as_second() - one.start.as_second())
        } else if from.day() == 1 && to.day() == 1 {
            Self::Months(month(to) - month(from))
        } else {
            Self::Days(to.duration_since(from).as_hours() / 24)
        }
    }

    fn after(self, start: Timestamp, written: WrittenTime, zone: &TimeZone) -> Timestamp {
        let span = match self {
            Self::Seconds(seconds) => return start + SignedDuration::from_secs(seconds),
            Self::Days(days) => days.days(),
            Self::Months(months) => months.months(),
        };
        WrittenTime { civil: written.civil.saturating_add(span), ..written }.instants(zone)[0]
    }
}
