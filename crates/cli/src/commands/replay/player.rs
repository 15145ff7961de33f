//! Feeds a trace's entries to a ledger, as the sampler does.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{bail, ensure};
use log::Level;

use super::learned;
use super::pending::Pending;
use super::rows::{YEAR, seconds};
use super::steps::Steps;
use super::timeline::Timeline;
use crate::config::Settings;
use crate::energy::{Attribution, Coverage, FRESH, Ledger, Moment, Power, RECENT, Reading, Rules};
use crate::meter;
use crate::sampler::{EventLog, SelectionLog};
use crate::trace::{Entry, Item, PROCESSORS, StepEvent};

const MOST_METERS: usize = 128;
/// Rows within this time of each other are one round of readings.
const ROUND: Duration = Duration::from_millis(10);
/// A trace that another program wrote may be out of order by less than this.
const DISORDER: Duration = Duration::from_secs(1);
/// The choice of meter is logged when each has had this long to give its first reading.
const PROBING: Duration = Duration::from_secs(2);
/// In a trace without cuts, the GPUs of an empty node count as released when they are unread for this long.
const GPUS_UNREAD: Duration = Duration::from_secs(2);

pub struct LogLine {
    pub at: Moment,
    pub level: Level,
    pub message: String,
}

pub struct Player {
    pub ledger: Ledger,
    pub steps: Steps,
    pub log: Vec<LogLine>,
    /// Only if it is to be drawn.
    pub timeline: Option<Timeline>,
    /// The times of the first entry and of the latest.
    pub first: Option<Moment>,
    pub now: Moment,
    pub has_readings: bool,
    /// Whether any meter has given the node's total.
    pub had_total: bool,
    pub had_shares: bool,
    /// How often the trace went on after a gap, and how many rows it says were dropped.
    pub gaps: u64,
    pub dropped: u64,
    /// The first meter in use that had no row for long while a step ran, and since when.
    pub silent: Option<(String, Moment)>,
    settings: Settings,
    /// The time of the last `start`. Only a trace that sjoule wrote has one.
    started: Option<Moment>,
    /// While the rows that open a trace are read: the time of the entry before them.
    opening: Option<Moment>,
    /// The readings of this round, to which later rows may add channels.
    round: Vec<Pending>,
    /// Whether the trace says when to cut. If not, each round is followed by a cut.
    has_cuts: bool,
    uncut: Option<Moment>,
    last_cut: Moment,
    gpus_read: Option<Moment>,
    /// The meters of which only the power before the trace is known.
    unread: BTreeSet<String>,
    event_log: EventLog,
    selection_log: SelectionLog,
}

impl Player {
    pub fn new(timeline: Option<Timeline>) -> Self {
        let settings = Settings::default();
        Self {
            ledger: Ledger::new(rules(&settings)),
            steps: Steps::default(),
            log: Vec::new(),
            timeline,
            first: None,
            now: Moment::BOOT,
            has_readings: false,
            had_total: false,
            had_shares: false,
            gaps: 0,
            dropped: 0,
            silent: None,
            settings,
            started: None,
            opening: None,
            round: Vec::new(),
            has_cuts: false,
            uncut: None,
            last_cut: Moment::BOOT,
            gpus_read: None,
            unread: BTreeSet::new(),
            event_log: EventLog::default(),
            selection_log: SelectionLog::default(),
        }
    }

    pub fn take(&mut self, Entry { now, at, item }: Entry) -> anyhow::Result<()> {
        ensure!(
            self.now.since(now) < DISORDER,
            "the time goes back from {:.3} s to {:.3} s; the rows must be in order of time",
            seconds(self.now),
            seconds(now)
        );
        ensure!(
            self.first.is_none() || now.since(self.now) <= YEAR,
            "the time jumps from {:.3} s to {:.3} s; a row may be at most a year after the one before",
            seconds(self.now),
            seconds(now)
        );
        let is_later = |then: Moment| now.since(then) > ROUND;
        if !matches!(item, Item::Reading(..) | Item::Recent(..))
            || self.round.first().is_some_and(|first| is_later(first.now))
        {
            self.record_round();
        }
        if self.round.is_empty() && self.uncut.is_some_and(is_later) {
            self.cut_after_round();
        }
        if now > self.now && self.silent.is_none() && !matches!(item, Item::Start(_) | Item::Dropped(_)) {
            self.silent = self.silent_meter(now);
        }
        let before = self.now;
        self.now = self.now.max(now);
        self.first.get_or_insert(now);
        if !matches!(
            item,
            Item::Start(_)
                | Item::Setting(..)
                | Item::Learned(_)
                | Item::FollowsGpus(_)
                | Item::Step(_, StepEvent::Running(_) | StepEvent::Suspend)
        ) {
            self.end_opening();
        }
        self.apply(item, at, before)
    }

    /// `before` is the time of the entry before this one.
    fn apply(&mut self, item: Item, at: Moment, before: Moment) -> anyhow::Result<()> {
        let now = self.now;
        match item {
            Item::Start(_) => {
                self.gaps += u64::from(before != Moment::BOOT);
                self.opening.get_or_insert(before);
                (self.settings, self.started) = (Settings::default(), Some(now));
                self.steps.doubt_all();
            }
            Item::Setting(key, value) => {
                self.opening.get_or_insert(before);
                let lookup = |name: &str| (name == key).then(|| value.clone());
                if let Some(problem) = self.settings.apply(lookup).first() {
                    bail!("{key}={value} is not valid: it must be {}", problem.allowed);
                }
            }
            // An estimator that runs would overwrite these. The next one starts from them.
            Item::Learned(fact) => {
                let node = &mut self.ledger.node;
                learned::apply(fact, &mut node.learned)?;
                self.ledger.estimator = None;
                ensure!(
                    node.learned.responses.len() <= MOST_METERS,
                    "there are more than {MOST_METERS} meters"
                );
            }
            Item::FollowsGpus(follows) => {
                (self.ledger.node.learned.follows_gpus, self.ledger.estimator) = (Some(follows), None);
            }
            Item::Dropped(rows) => self.dropped = self.dropped.saturating_add(rows),
            Item::Reading(meter, reading) => {
                self.has_readings = true;
                self.unread.remove(&meter);
                self.add_to_round(meter, reading, None, at)?;
            }
            // After a gap, the replay has its own readings of most meters.
            Item::Recent(meter, ..) if self.ledger.meter(&meter).is_some() => {}
            Item::Recent(meter, reading, range) => {
                self.unread.insert(meter.clone());
                self.add_to_round(meter, reading, range, at)?;
            }
            Item::Failure(meter, fault) => {
                self.check_room_for(&meter)?;
                self.ledger.fail(&meter, fault, now);
                self.want_cut(now);
            }
            Item::Deactivate(meter) => self.ledger.deactivate(&meter, now),
            Item::Forget(meter) => {
                self.unread.remove(&meter);
                self.ledger.forget(&meter, now);
            }
            Item::ReleaseGpus => self.ledger.release_gpus(),
            Item::Cut => {
                (self.has_cuts, self.uncut) = (self.started.is_some(), None);
                self.cut(at);
            }
            Item::Step(name, event) => {
                self.draw();
                self.steps.take(&mut self.ledger, name, event, at, now)?;
                self.want_cut(at);
            }
        }
        self.write_log();
        Ok(())
    }

    /// Does what the last rows have left to do. Steps that still run get their figure of the trace's end.
    pub fn finish(&mut self) {
        self.record_round();
        self.end_opening();
        self.cut_after_round();
        self.draw();
        self.steps.doubt_all();
        self.steps.close_doubted(&mut self.ledger, self.now);
        self.write_log();
        self.log_selection();
    }

    fn end_opening(&mut self) {
        let Some(last_seen) = self.opening.take() else { return };
        self.had_shares |= self.settings.attribution == Attribution::Share;
        self.steps.close_doubted(&mut self.ledger, last_seen);
        let mut rules = rules(&self.settings);
        for meter in &self.ledger.meters {
            meter
                .coverage
                .into_iter()
                .for_each(|covers| admit(&mut rules, &self.settings, &meter.name, covers));
        }
        self.ledger = std::mem::take(&mut self.ledger).resume(rules, self.now);
    }

    fn check_room_for(&self, meter: &str) -> anyhow::Result<()> {
        let is_new = |name: &str| self.ledger.meter(name).is_none();
        let new = || self.round.iter().filter(|pending| is_new(&pending.meter)).count();
        ensure!(
            !is_new(meter) || self.ledger.meters.len() + new() < MOST_METERS,
            "there are more than {MOST_METERS} meters"
        );
        Ok(())
    }

    fn silent_meter(&self, now: Moment) -> Option<(String, Moment)> {
        let is_long_ago = |then: Moment| now.since(then) > RECENT;
        self.ledger.node.basis.all().find_map(|meter| {
            let health = self.ledger.health(meter);
            let since = health
                .last_good
                .max(self.started)
                .filter(|&since| health.fault.is_none() && is_long_ago(since))?;
            self.ledger
                .accounts
                .steps
                .values()
                .any(|step| is_long_ago(step.since))
                .then(|| (meter.clone(), since))
        })
    }

    /// A real meter can come to cover something else, but in another program's trace that is a clash of names.
    fn check_coverage(&self, meter: &str, part: &Reading) -> anyhow::Result<()> {
        let of = |reading: &Reading| {
            reading.samples.iter().any(|sample| sample.counted).then_some(reading.coverage)
        };
        let pending = self.round.iter().find(|pending| pending.meter == meter);
        let before =
            pending.and_then(|pending| of(&pending.reading)).or_else(|| self.ledger.meter(meter)?.coverage);
        ensure!(
            self.started.is_some() || before.zip(of(part)).is_none_or(|(before, now)| before == now),
            "two kinds of meter are called {meter}; rename the node's meter or the GPU"
        );
        Ok(())
    }

    /// `part` has one channel, or only a warning.
    fn add_to_round(
        &mut self,
        meter: String,
        part: Reading,
        range: Option<[Power; 2]>,
        asked: Moment,
    ) -> anyhow::Result<()> {
        self.check_coverage(&meter, &part)?;
        let range = part.samples.first().zip(range).map(|(sample, range)| (sample.key.clone(), range));
        if let Some(pending) = self.round.iter_mut().find(|pending| pending.meter == meter) {
            if !pending.has_channel_of(&part)? {
                pending.ranges.extend(range);
                return pending.add(part);
            }
            self.record_round();
        }
        if !part.samples.is_empty() {
            self.check_room_for(&meter)?;
            self.round.push(Pending {
                meter,
                reading: part,
                asked,
                now: self.now,
                ranges: Vec::from_iter(range),
            });
        }
        Ok(())
    }

    fn record_round(&mut self) {
        for pending in std::mem::take(&mut self.round) {
            if matches!(pending.reading.coverage, Coverage::Gpu(_)) {
                self.gpus_read = Some(pending.now);
            }
            admit(&mut self.ledger.rules, &self.settings, &pending.meter, pending.reading.coverage);
            self.want_cut(pending.asked);
            pending.record(&mut self.ledger);
            self.had_total |= self.ledger.source().is_some();
        }
        self.write_log();
    }

    fn want_cut(&mut self, at: Moment) {
        self.uncut = self.uncut.max(Some(at)).filter(|_| !self.has_cuts);
    }

    /// A trace without cuts of its own gets at most one in [`FRESH`].
    fn cut_after_round(&mut self) {
        let Some(at) = self.uncut.take_if(|at| at.since(self.last_cut) >= FRESH) else { return };
        if !self.steps.any_runs() && self.gpus_read.take_if(|read| at.since(*read) > GPUS_UNREAD).is_some() {
            self.ledger.release_gpus();
        }
        self.cut(at);
    }

    fn cut(&mut self, at: Moment) {
        self.ledger.cut(at, Some(&[]));
        self.last_cut = at;
        self.had_total |= self.ledger.source().is_some();
        self.draw();
        if self.first.is_some_and(|first| self.now.since(first) >= PROBING) {
            self.log_selection();
        }
    }

    fn draw(&mut self) {
        if let Some(timeline) = &mut self.timeline {
            timeline.extend(&self.ledger, self.steps.any_runs(), self.now);
        }
    }

    fn write_log(&mut self) {
        for event in self.ledger.take_events() {
            let line = self.event_log.line(event, self.now);
            self.keep(line);
        }
    }

    fn log_selection(&mut self) {
        // A trace holds no probes, so that no meter has been read yet does not mean that there is none.
        let is_read = self.ledger.source().is_some_and(|source| !self.unread.contains(source));
        if is_read && self.selection_log.is_behind(&self.ledger) {
            let line = self.selection_log.next_line(&self.ledger, &self.settings);
            self.keep(line);
        }
    }

    fn keep(&mut self, (level, message): (Level, String)) {
        if level <= Level::Info {
            self.log.push(LogLine { at: self.now, level, message });
        }
    }
}

/// A trace does not say what each job used, so every step is charged the whole node.
fn rules(settings: &Settings) -> Rules {
    Rules { attribution: Attribution::Node, ..settings.rules() }
}

/// Gives a meter that `auto` does not try its place in the order: a node's after those of the BMC, and a
/// processor's before RAPL. Redfish is such a meter, since a trace has no URL.
fn admit(Rules { order, .. }: &mut Rules, settings: &Settings, meter: &str, coverage: Coverage) {
    if !settings.names_meters() && order.iter().all(|name| name != meter) {
        let place = match coverage {
            Coverage::WholeNode => order.iter().rposition(|name| meter::is_on_bmc(name)).map(|last| last + 1),
            Coverage::Processors => order.iter().position(|name| name == PROCESSORS),
            Coverage::Gpu(_) => return,
        };
        order.insert(place.unwrap_or(0), meter.into());
    }
}
