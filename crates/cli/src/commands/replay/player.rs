//! Feeds a trace's entries to a ledger, as the sampler does.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{bail, ensure};
use log::Level;
use sjoule_energy::{Attribution, Coverage, FRESH, Ledger, Moment, Power, RECENT, Reading, Rules};
use sjoule_node::config::Settings;
use sjoule_node::meter;
use sjoule_node::sampler::{EventLog, SelectionLog};
use sjoule_node::trace::{Entry, Item, PROCESSORS, StepEvent};

use super::learned;
use super::pending::PendingReading;
use super::rows::{YEAR, seconds};
use super::steps::Steps;
use super::timeline::Timeline;

const MOST_METERS: usize = 128;
/// Rows within this time of each other are one round of readings.
const ROUND: Duration = Duration::from_millis(10);
/// A trace that another program wrote may be out of order by less than this.
const DISORDER: Duration = Duration::from_secs(1);
/// The choice of meter is logged after this time, so that each meter can give its first reading.
const PROBING: Duration = Duration::from_secs(2);
/// In a trace without cuts, the GPUs of an empty node count as released when they are unread for this long.
const GPUS_UNREAD: Duration = Duration::from_secs(2);

pub struct LogLine {
    pub at: Moment,
    pub level: Level,
    pub message: String,
}

#[derive(Default)]
pub struct Player {
    pub ledger: Ledger,
    pub steps: Steps,
    pub log: Vec<LogLine>,
    /// `None` if no graph is wanted.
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
    /// Set while the rows at a trace's start are read. It is the time of the last entry before them.
    opening: Option<Moment>,
    /// The readings of this round, to which later rows may add channels.
    round: Vec<PendingReading>,
    /// Whether the trace says when to cut. If not, each round is followed by a cut.
    has_cuts: bool,
    /// In a trace without cuts, the time of the next cut.
    next_cut: Option<Moment>,
    last_cut: Moment,
    /// When a GPU was last read.
    gpus_read: Option<Moment>,
    /// The meters of which only the power before the trace is known.
    unread: BTreeSet<String>,
    event_log: EventLog,
    selection_log: SelectionLog,
}

impl Player {
    pub fn new(timeline: Option<Timeline>) -> Self {
        Self { ledger: Ledger::new(rules(&Settings::default())), timeline, ..Self::default() }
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
        if self.round.is_empty() && self.next_cut.is_some_and(is_later) {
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
                self.steps.mark_all_unseen();
            }
            Item::Setting(key, value) => {
                self.opening.get_or_insert(before);
                let lookup = |name: &str| (name == key).then(|| value.clone());
                if let Some(problem) = self.settings.apply(lookup).first() {
                    bail!("{key}={value} is not valid: it must be {}", problem.allowed);
                }
            }
            // A running estimator would overwrite these values, so it is replaced by one that starts from them.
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
                (self.has_cuts, self.next_cut) = (self.started.is_some(), None);
                self.cut(at);
            }
            Item::Step(name, event) => {
                self.extend_timeline();
                self.steps.take(&mut self.ledger, name, event, at, now)?;
                self.want_cut(at);
            }
        }
        self.write_log();
        Ok(())
    }

    /// Call this after the last entry. Steps that still run are charged up to the trace's end.
    pub fn finish(&mut self) {
        self.record_round();
        self.end_opening();
        self.cut_after_round();
        self.extend_timeline();
        self.steps.mark_all_unseen();
        self.steps.close_unseen(&mut self.ledger, self.now);
        self.write_log();
        self.log_selection();
    }

    fn end_opening(&mut self) {
        let Some(last_seen) = self.opening.take() else { return };
        self.had_shares |= self.settings.attribution == Attribution::Share;
        self.steps.close_unseen(&mut self.ledger, last_seen);
        let mut rules = rules(&self.settings);
        for meter in &self.ledger.meters {
            if let Some(coverage) = meter.coverage {
                add_to_order(&mut rules, &self.settings, &meter.name, coverage);
            }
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

    /// In a trace that sjoule wrote, a meter's coverage may change. In any other, that means that two meters have
    /// the same name.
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
            self.round.push(PendingReading {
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
            add_to_order(&mut self.ledger.rules, &self.settings, &pending.meter, pending.reading.coverage);
            self.want_cut(pending.asked);
            pending.record(&mut self.ledger);
            self.had_total |= self.ledger.source().is_some();
        }
        self.write_log();
    }

    fn want_cut(&mut self, at: Moment) {
        self.next_cut = self.next_cut.max(Some(at)).filter(|_| !self.has_cuts);
    }

    /// Cuts a trace that has no cuts of its own, at most once in [`FRESH`].
    fn cut_after_round(&mut self) {
        let Some(at) = self.next_cut.take_if(|at| at.since(self.last_cut) >= FRESH) else { return };
        if !self.steps.any_runs() && self.gpus_read.take_if(|read| at.since(*read) > GPUS_UNREAD).is_some() {
            self.ledger.release_gpus();
        }
        self.cut(at);
    }

    fn cut(&mut self, at: Moment) {
        self.ledger.cut(at, Some(&[]));
        self.last_cut = at;
        self.had_total |= self.ledger.source().is_some();
        self.extend_timeline();
        if self.first.is_some_and(|first| self.now.since(first) >= PROBING) {
            self.log_selection();
        }
    }

    fn extend_timeline(&mut self) {
        if let Some(timeline) = &mut self.timeline {
            timeline.extend(&self.ledger, self.steps.any_runs(), self.now);
        }
    }

    fn write_log(&mut self) {
        for event in self.ledger.take_events() {
            let line = self.event_log.line(event, self.now);
            self.add_to_log(line);
        }
    }

    fn log_selection(&mut self) {
        // Do not log that there is no meter. The trace may only not have reached its first reading yet.
        let is_read = self.ledger.source().is_some_and(|source| !self.unread.contains(source));
        if is_read && self.selection_log.is_behind(&self.ledger) {
            let line = self.selection_log.next_line(&self.ledger, &self.settings);
            self.add_to_log(line);
        }
    }

    fn add_to_log(&mut self, (level, message): (Level, String)) {
        if level <= Level::Info {
            self.log.push(LogLine { at: self.now, level, message });
        }
    }
}

/// A trace does not say what each job used, so every step is charged the whole node.
fn rules(settings: &Settings) -> Rules {
    Rules { attribution: Attribution::Node, ..settings.rules() }
}

/// Adds a meter that `auto` does not know to the order of meters. A node's meter goes after those of the BMC, and
/// a processor's before RAPL. Redfish needs this too, because a trace has no URL.
fn add_to_order(Rules { order, .. }: &mut Rules, settings: &Settings, meter: &str, coverage: Coverage) {
    if !settings.names_meters() && order.iter().all(|name| name != meter) {
        let place = match coverage {
            Coverage::WholeNode => order.iter().rposition(|name| meter::is_on_bmc(name)).map(|last| last + 1),
            Coverage::Processors => order.iter().position(|name| name == PROCESSORS),
            Coverage::Gpu(_) => return,
        };
        order.insert(place.unwrap_or(0), meter.into());
    }
}
