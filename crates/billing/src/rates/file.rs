//! Turns the rows of a rate file into intervals of time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};
use sjoule_node::text::shortened;

use super::Kind;
use super::columns::{Columns, Publisher};
use super::series::Interval;
use super::sheet::{Sheet, is_time, start_and_end};
use crate::input::numbers;
use crate::input::rows::Row;
use crate::input::written::{TimeReader, WrittenTime, shown};

/// What a rate file holds.
pub struct Contents {
    /// The title of the column of values.
    pub column: String,
    /// In order, with no overlap. There is at least one.
    pub intervals: Vec<Interval>,
}

/// A row's values. Its times may still lack a zone.
struct ParsedRow {
    line: u64,
    start: WrittenTime,
    end: Option<WrittenTime>,
    value: Option<f64>,
}

/// A row whose start is a known instant.
struct TimedRow {
    start: Timestamp,
    /// Whether it starts in the hour that comes twice when clocks go back.
    is_repeated: bool,
    row: ParsedRow,
}

/// `column` is the COLUMN of `FILE:COLUMN`, and `local` the zone of times that have no other.
pub fn read(bytes: &[u8], kind: Kind, column: Option<&str>, local: &TimeZone) -> anyhow::Result<Contents> {
    let sheet = Sheet::read(bytes)?;
    let columns = Columns::of(&sheet, kind, column)?;
    let zone = columns.zone.as_ref().unwrap_or(local);
    let mut rows = parse_rows(&sheet, &columns, kind)?;
    // RTE's final figures have a row for each quarter of an hour, and a value for each half.
    let on_half_hour = |row: &ParsedRow| row.start.civil.minute() % 30 == 0;
    if columns.publisher == Publisher::Rte && rows.iter().all(|row| on_half_hour(row) || row.value.is_none())
    {
        rows.retain(on_half_hour);
    }
    let intervals = intervals(&in_order(rows, columns.publisher, zone)?, zone)?;
    let column = sheet.header.cell(columns.value).to_owned();
    ensure!(!intervals.is_empty(), "the column \"{column}\" has no values");
    Ok(Contents { column, intervals })
}

fn parse_rows(sheet: &Sheet, columns: &Columns, kind: Kind) -> anyhow::Result<Vec<ParsedRow>> {
    let is_data = |row: &Row| {
        let start = row.cell(columns.start);
        let sequence = columns.sequence.map_or("", |column| row.cell(column));
        let number = sequence.trim_start_matches(|c: char| !c.is_ascii_digit());
        // Other rows are a closing sentence, a total, or the header of a second download.
        (start.starts_with(|c: char| c.is_ascii_digit()) || is_time(start)) && ["", "1"].contains(&number)
    };
    // A first pass learns how the file writes dates and numbers.
    let has_day_first = matches!(columns.publisher, Publisher::EntsoE | Publisher::Octopus);
    let mut times = TimeReader { day_first: has_day_first.then_some(true) };
    let mut marks = numbers::Marks::default();
    for row in sheet.rows().filter(is_data) {
        let _ = times.read(start_and_end(row.cell(columns.start)).0);
        marks.learn(row.cell(columns.value));
    }
    let mark = marks.decimal_mark(sheet.delimiter == b',');
    let read = |row: Row| {
        parse_row(&row, sheet, columns, kind, &mut times, mark).with_context(|| format!("line {}", row.line))
    };
    sheet.rows().filter(is_data).map(read).collect()
}

fn parse_row(
    row: &Row,
    sheet: &Sheet,
    columns: &Columns,
    kind: Kind,
    times: &mut TimeReader,
    mark: Option<char>,
) -> anyhow::Result<ParsedRow> {
    row.check_width(sheet.header.cells.len())?;
    let mut time = |text: &str| {
        // The exchanges call the hour that comes twice 2A and 2B. The order of the rows tells the same.
        let plain = text.contains(['A', 'B']).then(|| text.replace("2A:", "2:").replace("2B:", "2:"));
        times
            .read(plain.as_deref().unwrap_or(text))
            .map_err(|why| anyhow!("the time is \"{}\"; {why}", shortened(text, 40)))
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
    Ok(ParsedRow { line: row.line, start, end, value })
}

/// Finds each row's instant, and puts the rows in order. Duplicate rows are dropped.
fn in_order(
    mut rows: Vec<ParsedRow>,
    publisher: Publisher,
    zone: &TimeZone,
) -> anyhow::Result<Vec<TimedRow>> {
    if rows.first().map(|row| row.start.civil) > rows.last().map(|row| row.start.civil) {
        rows.reverse();
    }
    let mut timed = Vec::with_capacity(rows.len());
    // The times in the repeated hour that have come once so far, each with its row's place.
    let mut once = BTreeMap::new();
    for row in rows {
        if row.start.is_skipped(zone) {
            // The known publishers keep rows for the hour that clocks skip. In any other file, such a row
            // means that the zone is wrong.
            ensure!(
                !matches!(publisher, Publisher::Octopus | Publisher::Other) || row.value.is_none(),
                "line {}: the clocks skipped {}, so the file is not in this time zone; give its times a zone, \
                 or put (UTC) in their title",
                row.line,
                row.start.civil
            );
            continue;
        }
        let [earlier, later] = row.start.instants(zone);
        let is_repeated = earlier != later;
        let is_second = is_repeated && once.remove(&later).is_some();
        if is_repeated && !is_second {
            once.insert(later, timed.len());
        }
        timed.push(TimedRow { start: if is_second { later } else { earlier }, is_repeated, row });
    }
    // RTE gives every day 24 hours, so its rows for the repeated hour are used twice.
    for (start, index) in once.into_iter().filter(|_| publisher == Publisher::Rte) {
        timed.push(TimedRow { start, is_repeated: true, row: ParsedRow { ..timed[index].row } });
    }
    timed.sort_by_key(|timed| (timed.start.as_second(), timed.row.value.is_none()));
    for pair in timed.windows(2).filter(|pair| pair[0].start.as_second() == pair[1].start.as_second()) {
        ensure!(
            pair[1].row.value.is_none() || pair[0].row.value == pair[1].row.value,
            "lines {} and {} give different values for {}; keep one area and one row for each time",
            pair[0].row.line,
            pair[1].row.line,
            shown(pair[0].start, zone)
        );
    }
    timed.dedup_by_key(|timed| timed.start.as_second());
    Ok(timed)
}

fn intervals(rows: &[TimedRow], zone: &TimeZone) -> anyhow::Result<Vec<Interval>> {
    let length = RowLength::usual(rows);
    let mut intervals = Vec::with_capacity(rows.len());
    for (index, TimedRow { start, is_repeated, row }) in rows.iter().enumerate() {
        let Some(value) = row.value else { continue };
        let next = rows.get(index + 1);
        let end = match (row.end, length) {
            (Some(end), _) => {
                let is_at_clock_change = *is_repeated || clocks_change_soon(*start, zone);
                let end = end.instants(zone).into_iter().find(|end| end.as_second() > start.as_second());
                // Publishers often get the end wrong there. SMARD's is a day early each spring.
                let usual =
                    length.filter(|_| is_at_clock_change).map(|length| length.after(*start, row.start, zone));
                let end = end
                    .or(usual)
                    .with_context(|| format!("line {}: the row does not end after its start", row.line))?;
                if let Some(next) = next.filter(|next| next.start < end && !is_at_clock_change) {
                    bail!("lines {} and {} overlap; keep rows of one resolution", row.line, next.row.line);
                }
                end
            }
            (None, Some(length)) => length.after(*start, row.start, zone),
            (None, None) => bail!(
                "line {}: one row does not show how long it lasts; add the next, or give a number and no file",
                row.line
            ),
        };
        intervals.push(Interval { span: *start..next.map_or(end, |next| end.min(next.start)), value });
    }
    Ok(intervals)
}

/// Whether the clocks change within an hour of `start`.
fn clocks_change_soon(start: Timestamp, zone: &TimeZone) -> bool {
    zone.to_offset(start) != zone.to_offset(start + SignedDuration::from_hours(1))
}

/// How long a row lasts. Days and months are the calendar's, so their length varies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RowLength {
    Seconds(i64),
    Days(i64),
    Months(i64),
}

impl RowLength {
    /// The most common distance between `rows`. In a tie, the shortest wins.
    fn usual(rows: &[TimedRow]) -> Option<Self> {
        let mut counts = BTreeMap::new();
        for pair in rows.windows(2) {
            *counts.entry(Self::between(&pair[0], &pair[1])).or_insert(0) += 1;
        }
        counts.into_iter().min_by_key(|&(length, count)| (Reverse(count), length)).map(|(length, _)| length)
    }

    fn between(one: &TimedRow, next: &TimedRow) -> Self {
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
