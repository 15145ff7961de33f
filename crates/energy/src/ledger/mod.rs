//! All that is known of a node's energy. This file takes in the meters' readings and failures.

mod corrections;
mod figures;
mod learning;
pub mod marks;
pub mod periods;
pub mod settling;
mod spans;
mod steps;

use std::collections::BTreeMap;
use std::time::Duration;

use self::periods::{Recorded, WaitingEntry};
use self::settling::Interval;
use super::accounts::Accounts;
use super::estimator::Estimator;
use super::meters::channel::{Channel, Context};
use super::meters::{self, MeterState};
use super::node::Node;
use super::node::basis::{self, Basis};
use super::node::verdicts::Verdicts;
use super::{Coverage, Energy, Event, Fault, Fraction, Health, JobId, Moment, Period, Reading, Rules};

/// New settings wait at most this long for fresh readings. It is the period of the slowest meter on a busy node.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    pub rules: Rules,
    /// New settings and when they came. They wait for a fresh reading.
    pub next_rules: Option<(Rules, Moment)>,
    pub meters: Vec<MeterState>,
    pub node: Node,
    /// When the node's total began. `None` until there has been a reading or a step.
    pub began: Option<Moment>,
    /// The accounts hold all up to `settled`. The intervals that follow are still open.
    pub accounts: Accounts,
    pub settled: Moment,
    pub open: Vec<Interval>,
    /// The starts, ends and pauses of steps since `settled`.
    pub edges: Vec<Moment>,
    /// Whether the jobs' use since the last interval is unknown, because no sampler ran.
    pub unsurveyed: bool,
    /// The part of a correction that the node's total does not show yet, to avoid a jump.
    pub withheld: Energy,
    /// The node's total, and the energy charged to no job, as last shown. Neither ever falls.
    pub shown: Energy,
    pub shown_unallocated: Energy,
    /// Set while records are kept.
    pub recorded: Option<Recorded>,
    /// The last entries of ended jobs, in order, until their period closes.
    pub waiting: Vec<WaitingEntry>,
    /// The periods that wait to be recorded.
    pub periods: Vec<Period>,
    /// Not stored. They begin anew from what the node has learned.
    pub estimator: Option<Box<Estimator>>,
    pub verdicts: Verdicts,
    /// Not stored. The ledger only collects these, since its lock is never held while logging.
    pub events: Vec<Event>,
    /// Not stored. With shares, each job's part of the intervals that the estimator has yet to revise, by their ends.
    pub past_shares: Vec<(Moment, BTreeMap<JobId, Fraction>)>,
}

impl Ledger {
    pub fn new(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }

    /// Carries on from a ledger that an earlier slurmd of this boot left, under today's `rules`.
    pub fn resume(mut self, rules: Rules, now: Moment) -> Self {
        self.meters.iter_mut().for_each(|meter| meter.after_restart(now));
        self.unsurveyed = true;
        self.next_rules = (rules != self.rules).then_some((rules, now));
        self.apply_next_rules(now);
        self
    }

    /// Completes a ledger that was put together from another format, in which `active` gave the total.
    pub fn with_active(mut self, active: Option<String>) -> Self {
        self.node.basis.active = active;
        self.node.basis = Basis::choose(&self.rules, &self.meters, &self.node, self.settled);
        self.reconcile();
        self
    }

    /// Starts afresh after a reboot, keeping what was learned of the hardware and what waits to be recorded.
    pub fn after_reboot(self, rules: Rules) -> Self {
        let mut ledger = Self { periods: self.periods, ..Self::new(rules) };
        (ledger.accounts.idle, ledger.node.learned) = (self.accounts.idle, self.node.learned);
        ledger
    }

    /// Takes in what `meter` answered to a request made at `asked`. False if nothing in it could be used.
    pub fn record(&mut self, meter: &str, reading: &Reading, asked: Moment, now: Moment) -> bool {
        self.begin(asked);
        self.shown = self.total(now);
        let index = self.index_of(meter);
        self.follow_moved_gpu(index, reading);
        self.settle_gap_of_gpu(index, asked);
        let (state, basis) = (&self.meters[index], &self.node.basis);
        let is_shaped = basis.meter.as_deref() == Some(meter) && self.node.usable_model().is_some();
        let counter = state.counted().next().filter(|_| is_shaped && state.is_counter());
        let expected = counter.map(|counter| {
            self.node.own_total(&self.meters, counter, asked) - counter.history.total_at(asked)
        });
        // The processors' meter shows where in a gap the load changed, and does so better than a step's edge.
        let has_cpu_shape = is_shaped && basis::processors(&self.rules, &self.meters).is_some();
        let context = Context {
            limit: self.rules.limit,
            edges: if has_cpu_shape { &[] } else { &self.edges },
            needed_since: self.accounts.steps.values().map(|step| step.since.max(self.settled)).min(),
            expected,
            is_checked: is_shaped,
        };
        let recorded = self.meters[index].record(reading, asked, context, &mut self.events);
        match &recorded {
            Ok(()) => self.review(now),
            Err(fault) => self.fail(meter, fault.clone(), now),
        }
        recorded.is_ok()
    }

    /// Notes that `meter` gave no reading.
    pub fn fail(&mut self, meter: &str, fault: Fault, now: Moment) {
        self.shown = self.total(now);
        let index = self.index_of(meter);
        let estimate = match self.node.basis.meter.as_deref() == Some(meter) {
            true => self.node.power(&self.meters, now),
            false => self.meters[index]
                .power(now)
                .filter(|_| self.node.basis.added.iter().any(|name| name == meter)),
        };
        let event = self.meters[index].fail(fault, now, estimate);
        self.events.push(event);
        self.review(now);
    }

    /// Notes that the GPUs are left unread, because the node is empty.
    pub fn release_gpus(&mut self) {
        self.meters
            .iter_mut()
            .filter(|meter| meter.is_gpu())
            .flat_map(|gpu| &mut gpu.channels)
            .for_each(Channel::release);
    }

    /// Notes that `meter` is not needed for now. Its readings are forgotten, so that none is later taken for a recent
    /// one.
    pub fn deactivate(&mut self, meter: &str, now: Moment) {
        if self.node.basis.all().any(|name| name == meter) {
            self.settle_all(now);
        }
        self.meters.iter_mut().filter(|state| state.name == meter).for_each(MeterState::deactivate);
        self.review(now);
    }

    /// Drops a meter that this node no longer has.
    pub fn forget(&mut self, meter: &str, now: Moment) {
        self.deactivate(meter, now);
        self.meters.retain(|state| state.name != meter);
        self.review(now);
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub fn meter(&self, name: &str) -> Option<&MeterState> {
        meters::find(&self.meters, name)
    }

    pub fn health(&self, meter: &str) -> &Health {
        self.meter(meter).map_or(&Health::UNPROBED, |meter| &meter.health)
    }

    /// When any meter last gave a good reading. Of two ledgers, this tells which is further on.
    pub fn last_reading(&self) -> Option<Moment> {
        self.meters.iter().filter_map(|meter| meter.health.last_good).max()
    }

    pub fn active(&self) -> Option<&str> {
        self.node.basis.active.as_deref()
    }

    /// What gives the node's total: the active meter, or else the GPUs alone.
    pub fn source(&self) -> Option<&str> {
        self.node.basis.source()
    }

    /// Whether a step's figure depends on a reading of `meter` at the step's edges. It does not for a late meter
    /// while the model gives the total.
    pub fn needs_at_edges(&self, meter: &str) -> bool {
        let basis = &self.node.basis;
        basis.immediate().chain(&basis.fast).any(|name| name == meter)
            || self.meter(meter).is_some_and(MeterState::is_gpu)
    }

    /// Whether a step's figure for `at` would lack energy, because `meter` is a new counter that has yet to move.
    pub fn awaits_tick(&self, meter: &str, at: Moment) -> bool {
        let name = self.node.basis.immediate().filter(|&name| name == meter);
        super::node::channels(&self.meters, name).any(|channel| channel.awaits_tick(at))
    }

    fn begin(&mut self, at: Moment) {
        if self.began.is_none() {
            (self.began, self.settled) = (Some(at), at);
        }
    }

    fn index_of(&mut self, meter: &str) -> usize {
        self.meters.iter().position(|state| state.name == meter).unwrap_or_else(|| {
            self.meters.push(MeterState { name: meter.into(), ..MeterState::default() });
            self.meters.len() - 1
        })
    }

    /// A GPU is known by its UUID: if the driver has renumbered it, its totals move with it.
    fn follow_moved_gpu(&mut self, to: usize, reading: &Reading) {
        let (Coverage::Gpu(_), Some(sample)) = (reading.coverage, reading.samples.first()) else { return };
        let place = |meter: &MeterState| meter.channels.iter().position(|channel| channel.key == sample.key);
        let mut others =
            self.meters.iter().enumerate().filter(|&(index, meter)| index != to && meter.is_gpu());
        if let Some((from, place)) = others.find_map(|(index, meter)| Some((index, place(meter)?))) {
            let channel = self.meters[from].channels.remove(place);
            self.meters[to].channels.push(channel);
            self.meters[to].coverage = Some(reading.coverage);
            // The same channels count as before, under other names.
            self.node.basis = Basis::choose(&self.rules, &self.meters, &self.node, self.settled);
        }
    }

    /// A GPU's counter gives only its mean power over a gap. If the gap's first part was already charged by the
    /// node's meter, this charges the remainder in the same way, before the GPU's new reading is taken in.
    fn settle_gap_of_gpu(&mut self, index: usize, at: Moment) {
        let (meter, basis) = (&self.meters[index], &self.node.basis);
        let is_behind = |channel: &Channel| !channel.released && channel.read_at() < Some(self.settled);
        if meter.is_gpu() && basis.modelled && !basis.gpus_added && meter.counted().any(is_behind) {
            self.settle_all(at);
        }
    }

    /// Updates all that depends on the meters, after a reading or a failure.
    fn review(&mut self, now: Moment) {
        self.reconcile();
        self.apply_next_rules(now);
        let mut basis = Basis::choose(&self.rules, &self.meters, &self.node, now);
        if basis.meter.as_ref().is_some_and(|meter| self.node.learned.note_meter(meter, self.rules.fusion)) {
            basis = Basis::choose(&self.rules, &self.meters, &self.node, now);
        }
        if basis != self.node.basis {
            self.change_basis(basis, now);
        }
        self.show_reading_to_estimator();
        self.shown = self.total(now);
    }

    /// The time up to a change of settings is settled under the old ones, once each meter has been read anew.
    fn apply_next_rules(&mut self, now: Moment) {
        let Some((_, since)) = self.next_rules else { return };
        let used: Vec<_> = self.node.basis.all().filter_map(|name| self.meter(name)).collect();
        let is_read =
            used.iter().all(|meter| meter.health.last_good >= Some(since) || meter.health.fault.is_some());
        if is_read || now > since + LONGEST_WAIT {
            self.settle_all(now);
            self.rules = self.next_rules.take().map_or_else(Rules::default, |(rules, _)| rules);
            self.accounts.jobs.values_mut().for_each(|job| job.share.recent = None);
        }
    }
}

#[cfg(test)]
mod tests;
