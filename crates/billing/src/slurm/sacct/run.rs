//! What the cells of one line mean.

use std::borrow::Cow;
use std::ops::Range;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::layout::{Cells, Column, Layout};
use super::{Needs, values};
use crate::text::decode;
use crate::tool::output::shortened;
use crate::tool::written::TimeReader;

/// No run lasts ten years. A longer time is damage, and nothing is derived from it.
const LONGEST_RUN: u64 = 3650 * 86_400;

/// One run of a job, or of a step. Text that the input lacks is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record<'a> {
    pub id: Cow<'a, str>,
    /// `JobIDRaw`, under which the nodes' records have the job.
    pub number: Option<u32>,
    pub name: Cow<'a, str>,
    pub user: Cow<'a, str>,
    pub account: Cow<'a, str>,
    pub partition: Cow<'a, str>,
    pub cluster: Cow<'a, str>,
    pub node_list: Cow<'a, str>,
    /// Where the input has only one of `start` and `end`, the other follows from the elapsed time.
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
    /// The text of a start that could not be read, which still tells two runs apart.
    pub unread_start: Cow<'a, str>,
    pub has_unreadable_time: bool,
    /// `None` if the input has neither `End` nor `State`.
    pub is_running: Option<bool>,
    /// Whether the row ends only because the job changed its size, and another row goes on.
    pub is_resized: bool,
    pub never_started: bool,
    /// Slurm leaves the time of a suspension out of this.
    pub seconds: Option<u64>,
    pub suspended_seconds: u64,
    pub nodes: Option<u64>,
    pub joules: Option<u64>,
    /// Whether `joules` has lost digits.
    pub rounded: bool,
    /// As `7200000.0` has.
    pub energy_has_decimals: bool,
}

/// How one file writes numbers and times.
#[derive(Clone)]
pub struct Style {
    thousands: Option<char>,
    times: TimeReader,
    zone: TimeZone,
}

impl Style {
    pub fn new() -> Self {
        Self { thousands: None, times: TimeReader::default(), zone: TimeZone::system() }
    }

    /// Notes what the `cells` of a line prove, so that it also helps with the lines above.
    pub fn learn(&mut self, cells: &Cells, layout: &Layout) {
        let cell = |column| Some(decode(cells.get(layout.place(column)?)?.trim_ascii()));
        if cells.len() == layout.width {
            let energy = cell(Column::ConsumedEnergyRaw).or_else(|| cell(Column::ConsumedEnergy));
            self.thousands = self.thousands.or_else(|| values::thousands_separator(&energy?));
            [Column::Start, Column::End]
                .into_iter()
                .filter_map(cell)
                .for_each(|time| _ = self.times.read(&time));
        }
    }

    /// The earliest and the latest instant that `text` can mean.
    fn instants(&mut self, what: &str, text: &str) -> Result<Option<[Timestamp; 2]>, String> {
        if !text.starts_with(|first: char| first.is_ascii_digit()) && values::is_unknown(text) {
            return Ok(None);
        }
        let time = self
            .times
            .read(text)
            .map_err(|why| format!("the {what} is \"{}\"; {why}", shortened(text, 40)))?;
        Ok(Some(time.instants(&self.zone)))
    }
}

impl<'a> Record<'a> {
    /// Reads as many `cells` as `layout` has columns. Gives `None` if they hold no job id, like a row of totals.
    pub fn of(
        cells: &'a Cells,
        layout: &Layout,
        style: &mut Style,
        needs: &Needs,
    ) -> Result<Option<Self>, String> {
        let cell = |column| layout.place(column).map(|place| decode(cells[place].trim_ascii()));
        let text = |column| cell(column).unwrap_or_default();
        let resource =
            |name| cell(Column::AllocTres).map(|list| values::resource(&list, name).to_owned().into());
        let thousands = style.thousands;
        let count = |what: &str, text: &str| {
            values::count(text, thousands)
                .map_err(|_| unreadable(what, text, "a whole number, without separators or a unit"))
        };
        let duration = |what: &str, column| {
            let clock = text(column);
            values::duration(&clock).map_err(|_| unreadable(what, &clock, "[days-]hours:minutes:seconds"))
        };

        let id = cell(Column::JobId).unwrap_or_else(|| text(Column::JobIdRaw));
        if !id.starts_with(|first: char| first.is_ascii_digit()) {
            return Ok(None);
        }
        let energy = cell(Column::ConsumedEnergyRaw).or_else(|| cell(Column::ConsumedEnergy));
        let energy = energy.or_else(|| resource("energy")).unwrap_or_default();
        let joules = count("energy", &energy)?;
        let nodes = cell(Column::NNodes).or_else(|| cell(Column::AllocNodes)).or_else(|| resource("node"));
        let seconds = match cell(Column::ElapsedRaw) {
            Some(raw) => count("elapsed time", &raw)?.map(|count| count.value),
            None => duration("elapsed time", Column::Elapsed)?,
        };
        let number = cell(Column::JobIdRaw)
            .and_then(|raw| values::count(&raw, thousands).ok()??.value.try_into().ok());
        let mut record = Self {
            id,
            number,
            name: text(Column::JobName),
            user: text(Column::User),
            account: text(Column::Account),
            partition: text(Column::Partition),
            cluster: text(Column::Cluster),
            node_list: text(Column::NodeList),
            seconds,
            suspended_seconds: duration("suspended time", Column::Suspended).ok().flatten().unwrap_or(0),
            nodes: count("number of nodes", &nodes.unwrap_or_default())?.map(|count| count.value),
            joules: joules.map(|count| count.value),
            rounded: joules.is_some_and(|count| count.rounded),
            energy_has_decimals: energy.ends_with(".0"),
            ..Self::default()
        };
        let (start, end, state) = (cell(Column::Start), cell(Column::End), text(Column::State));
        record.set_state(&state, start.as_deref(), end.as_deref());
        let is_step = record.user.is_empty() && record.id.contains('.') && !record.energy_has_decimals;
        if !is_step {
            record.set_times(start.unwrap_or_default(), &end.unwrap_or_default(), style, needs)?;
        }
        Ok(Some(record))
    }

    fn set_state(&mut self, state: &str, start: Option<&str>, end: Option<&str>) {
        let is = |states: &[&str]| states.iter().any(|name| state.starts_with(name));
        self.is_resized = is(&["RESIZ"]);
        self.is_running = match (state, end) {
            ("", end) => end.map(values::is_unknown),
            _ => Some(is(&["RUNNING", "SUSPEND", "PENDING"])),
        };
        // Older releases give a job that was cancelled in the queue a start, at its end.
        let ran = match &*self.node_list {
            "" => is(&["COMPLETED", "FAILED", "TIMEOUT", "OUT_OF", "RUNNING"]),
            nodes => !nodes.starts_with("None"),
        };
        self.never_started = !ran
            && self.seconds.map_or_else(|| start.is_some_and(values::is_unknown), |seconds| seconds == 0);
    }

    fn set_times(
        &mut self,
        start: Cow<'a, str>,
        end: &str,
        style: &mut Style,
        needs: &Needs,
    ) -> Result<(), String> {
        let read = [style.instants("start", &start), style.instants("end", end)];
        if let Some(why) = read.iter().find_map(|time| time.as_ref().err()) {
            if needs.start || needs.end {
                return Err(why.clone());
            }
            (self.has_unreadable_time, self.unread_start) = (true, start);
        }
        let seconds = self.seconds.map(|seconds| seconds.saturating_add(self.suspended_seconds));
        let length = seconds
            .filter(|&seconds| seconds <= LONGEST_RUN)
            .map(|seconds| SignedDuration::from_secs(seconds as i64));
        (self.start, self.end) = match read.map(|time| time.ok().flatten()) {
            [Some([start, same_start]), Some([end, same_end])] if (start, end) == (same_start, same_end) => {
                (Some(start.min(end)), Some(end))
            }
            // In the hour that comes twice, the elapsed time shows which is meant.
            [Some(starts), Some(ends)] => {
                let pairs = starts.into_iter().flat_map(|start| ends.map(|end| (start, end)));
                let misfit = |&(start, end): &(Timestamp, Timestamp)| {
                    (start > end, (end.duration_since(start) - length.unwrap_or_default()).abs())
                };
                pairs.min_by_key(misfit).map(|(start, end)| (start.min(end), end)).unzip()
            }
            [Some([start, _]), None] => (Some(start), length.map(|length| start + length)),
            [None, Some([end, _])] => (length.map(|length| end - length), Some(end)),
            [None, None] => (None, None),
        };
        let lacks = needs.start && self.start.is_none() || needs.end && self.end.is_none();
        if lacks && !(self.never_started && self.joules <= Some(0)) && self.is_running != Some(true) {
            return Err("it is not known when the job ran; add Start and End to sacct's --format".to_owned());
        }
        Ok(())
    }

    pub fn span(&self) -> Option<Range<Timestamp>> {
        Some(self.start?..self.end?)
    }

    /// How long the job had its nodes, also while it was suspended.
    pub fn held_seconds(&self) -> Option<u64> {
        let between = self.span().map(|span| span.end.duration_since(span.start).as_secs().unsigned_abs());
        between.max(self.seconds.map(|seconds| seconds.saturating_add(self.suspended_seconds)))
    }

    /// Whether both charge the same energy to the same people.
    pub fn bills_like(&self, other: &Record) -> bool {
        (&*self.id, &*self.user, &*self.account, &*self.partition, self.joules)
            == (&*other.id, &*other.user, &*other.account, &*other.partition, other.joules)
    }

    pub fn into_owned(self) -> Record<'static> {
        let owned = |text: Cow<str>| Cow::Owned(text.into_owned());
        Record {
            id: owned(self.id),
            name: owned(self.name),
            user: owned(self.user),
            account: owned(self.account),
            partition: owned(self.partition),
            cluster: owned(self.cluster),
            node_list: owned(self.node_list),
            unread_start: owned(self.unread_start),
            ..self
        }
    }
}

fn unreadable(what: &str, text: &str, wanted: &str) -> String {
    format!("the {what} is \"{}\"; it should be {wanted}", shortened(text, 40))
}
