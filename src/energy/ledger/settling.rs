//! Cuts the node's time into intervals, and settles each into the accounts once no reading can change it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Ledger;
use crate::energy::accounts::shares::{self, Tenancy};
use crate::energy::accounts::span::{GpuSpan, Span};
use crate::energy::accounts::split::Amounts;
use crate::energy::meters::MeterState;
use crate::energy::meters::channel::Channel;
use crate::energy::node::{self, basis::Basis};
use crate::energy::{
    Attribution, Coverage, Energy, Fraction, JobId, JobUse, Moment, POWER_WINDOW, Part, Power, Status,
};

/// A reading can be taken back by one that comes this much later.
const SETTLE_AFTER: Duration = Duration::from_secs(2);
/// In a long gap, the oldest intervals are settled on the estimate, so that no more than these stay open.
const MOST_OPEN: usize = 128;

/// The time from the end of the interval before up to `to`, with what the meters' histories do not tell of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interval {
    pub to: Moment,
    /// The model's level.
    pub level: Power,
    pub busy_gpus: Vec<String>,
    /// Only with shares.
    pub tenancies: BTreeMap<JobId, Tenancy>,
}

/// A counter that has failed, and for which another meter stands in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outage {
    pub meter: String,
    /// Its last reading.
    pub since: Moment,
    /// Where its total would stand at `Ledger::settled`, by what the accounts were charged.
    pub total: Energy,
    /// Whether the GPUs were added to it.
    pub gpus_added: bool,
}

impl Ledger {
    pub fn is_shared(&self) -> bool {
        self.rules.attribution == Attribution::Share
    }

    /// Ends an interval at `at`, when the meters have just been read. `uses` is a survey of the jobs, for shares.
    pub fn cut(&mut self, at: Moment, uses: Option<&[JobUse]>) {
        let (from, uses) = (self.last_cut(), uses.filter(|_| !std::mem::take(&mut self.unsurveyed)));
        if self.began.is_some() && at > from {
            let tenancies = if self.is_shared() {
                shares::survey(&mut self.accounts.jobs, uses)
            } else {
                BTreeMap::new()
            };
            self.open.push(Interval { tenancies, ..self.plain_interval(at) });
            self.note_recent_parts(from, at);
        }
        let is_final = |channel: &&Channel| channel.released || channel.is_lost(at);
        let pending =
            node::channels(&self.meters, self.node.basis.all()).filter(|channel| !is_final(channel));
        let read = pending
            .filter_map(|channel| Some(channel.history.open_edge.map_or(channel.read_at()?, |edge| edge.at)))
            .min();
        // While there is no meter, the first one may yet account for the time before it.
        let until = read.map_or(at - 5 * SETTLE_AFTER, |read| read.min(at) - SETTLE_AFTER);
        let ripe = self.open.partition_point(|interval| interval.to <= until);
        self.settle(ripe.max(self.open.len().saturating_sub(MOST_OPEN)));
        if self.is_shared() {
            let open: Energy =
                self.spans(self.shown_until(at).min(at), []).iter().map(Span::unallocated).sum();
            self.shown_unallocated = self.shown_unallocated.max(self.accounts.node.unallocated + open);
        }
    }

    pub(super) fn last_cut(&self) -> Moment {
        self.open.last().map_or(self.settled, |interval| interval.to)
    }

    fn plain_interval(&self, to: Moment) -> Interval {
        let busy = self.meters.iter().filter(|meter| meter.is_gpu() && meter.is_busy());
        let busy_gpus = busy.map(|gpu| gpu.name.clone()).collect();
        Interval {
            to,
            level: self.node.model.level.unwrap_or_default(),
            busy_gpus,
            tenancies: BTreeMap::new(),
        }
    }

    /// The time from the last cut to `to`, in which the jobs keep their recent parts.
    fn unsurveyed_interval(&self, to: Moment) -> Interval {
        let tenancies = if self.is_shared() { shares::assume(&self.accounts.jobs) } else { BTreeMap::new() };
        Interval { tenancies, ..self.plain_interval(to) }
    }

    /// Updates each job's recent part of the node and its peak power, from the interval that was just cut.
    fn note_recent_parts(&mut self, from: Moment, to: Moment) {
        let mut parts = Vec::new();
        if let Some(interval) = self.open.last().filter(|_| self.is_shared()) {
            for span in
                self.spans_of(from, interval, to, &self.job_edges()).filter(|span| span.energy > Energy::ZERO)
            {
                parts.extend(
                    span.jobs.iter().map(|&id| (id, span.charge(Some(id)).of(span.energy), span.duration())),
                );
            }
        }
        for (id, part, time) in parts {
            self.accounts.jobs.entry(id).and_modify(|job| {
                let weight = Fraction::of_time(time, POWER_WINDOW.min(to.since(job.running_since)));
                job.share.recent = Some(job.share.recent.unwrap_or(part).toward(part, weight));
            });
        }
        let (power, is_shared) = (self.power(to), self.is_shared());
        // Recent power is a mean, and says nothing about a job that is younger than that.
        for job in self
            .accounts
            .jobs
            .values_mut()
            .filter(|job| job.is_running() && to >= job.running_since + POWER_WINDOW)
        {
            let part = if is_shared { job.share.recent.unwrap_or_default() } else { Fraction::ONE };
            power.into_iter().for_each(|power| job.note_power(power * part));
        }
    }

    fn job_edges(&self) -> Vec<Moment> {
        self.accounts.jobs.values().flat_map(|job| job.edges()).filter(|&edge| edge > self.settled).collect()
    }

    /// The time from `settled` to `until`, divided at each cut, at each job's edges, and at the further `edges`.
    pub(super) fn spans(&self, until: Moment, edges: impl IntoIterator<Item = Moment>) -> Vec<Span<'_>> {
        let mut all = self.job_edges();
        all.extend(edges.into_iter().filter(|&edge| edge > self.settled));
        let tail = (self.began.is_some() && until > self.last_cut()).then(|| self.unsurveyed_interval(until));
        let (mut spans, mut from) = (Vec::new(), self.settled);
        for interval in self.open.iter().chain(&tail).take_while(|_| self.settled < until) {
            spans.extend(self.spans_of(from, interval, until, &all));
            from = interval.to;
        }
        spans
    }

    fn spans_of<'a, 'i>(
        &'a self,
        from: Moment,
        interval: &'i Interval,
        until: Moment,
        edges: &[Moment],
    ) -> impl Iterator<Item = Span<'a>> + use<'a, 'i> {
        let to = interval.to.min(until);
        let mut ends: Vec<_> =
            edges.iter().copied().chain([to]).filter(|&end| from < end && end <= to).collect();
        ends.sort_unstable();
        ends.dedup();
        ends.into_iter()
            .scan(from, move |start, end| Some(self.span(std::mem::replace(start, end), end, from, interval)))
    }

    fn span(&self, from: Moment, to: Moment, interval_start: Moment, interval: &Interval) -> Span<'_> {
        let gain = |channel: &Channel| channel.total_at(to) - channel.total_at(from);
        let energy = self.node.energy(&self.meters, from, to, interval.level * to.since(from));
        let gpus = self.meters.iter().flat_map(|meter| {
            meter.counted().filter_map(move |channel| {
                let Coverage::Gpu(device) = meter.coverage? else { return None };
                let is_idle = !interval.busy_gpus.contains(&meter.name);
                Some(GpuSpan { key: &channel.key, name: &meter.name, device, energy: gain(channel), is_idle })
            })
        });
        let running = self.accounts.jobs.iter().filter(|(_, job)| job.runs_at(from));
        let mut span = Span {
            from,
            to,
            energy: energy.times(self.rules.calibration),
            estimated: self.node.estimated(&self.meters, from, to, energy).times(self.rules.calibration),
            cpu: self.channels_of(&Part::Cpu).map(gain).reduce(|sum, energy| sum + energy),
            memory: self.channels_of(&Part::Memory).map(gain).reduce(|sum, energy| sum + energy),
            gpus: gpus.collect(),
            jobs: running.clone().map(|(&id, _)| id).collect(),
            shares: None,
        };
        if self.is_shared() {
            let idle = self.rules.idle.or(self.accounts.idle.power).unwrap_or_default() * span.duration();
            let amounts = Amounts {
                node: span.energy,
                idle,
                gpus: span.gpus.iter().map(|gpu| (gpu.device, gpu.energy)).collect(),
            };
            let running: Vec<_> = running.map(|(id, job)| (interval.tenancies.get(id), job)).collect();
            span.shares = Some(shares::divide(&amounts, (from, to), (interval_start, interval.to), &running));
        }
        span
    }

    /// The channels of one component, all from the same meter: a counter if there is one.
    pub(super) fn channels_of<'a>(&'a self, part: &'a Part) -> impl Iterator<Item = &'a Channel> {
        let of = move |meter: &'a MeterState| {
            meter.channels.iter().filter(move |channel| channel.part == *part && channel.read_at().is_some())
        };
        let rank = |meter: &&'a MeterState| {
            (meter.health.status() != Status::Present, of(meter).any(|channel| channel.counter.is_none()))
        };
        self.meters
            .iter()
            .filter(|meter| of(meter).next().is_some())
            .min_by_key(rank)
            .into_iter()
            .flat_map(of)
    }

    /// Settles the oldest `count` intervals.
    fn settle(&mut self, count: usize) {
        let Some(until) = self.open[..count].last().map(|interval| interval.to) else { return };
        let mut accounts = self.accounts.clone();
        let (mut energy, mut estimated, mut gpus) = (Energy::ZERO, Energy::ZERO, Energy::ZERO);
        for span in self.spans(until, self.accounts.steps.values().map(|step| step.since)) {
            accounts.book(&span);
            (energy, estimated) = (energy + span.energy, estimated + span.estimated);
            gpus += span.gpus.iter().map(|gpu| gpu.energy).sum();
        }
        (self.accounts, self.settled) = (accounts, until);
        self.open.drain(..count);
        self.rebase();

        let step = energy.max(Energy::ZERO).scaled(1, 10);
        self.withheld -= self.withheld.clamp(Energy::ZERO - step, step);
        if let Some(outage) = &mut self.outage {
            outage.total += energy.times(1.0 / self.rules.calibration)
                - if outage.gpus_added { gpus } else { Energy::ZERO };
        }
        if self.outage.is_some() || self.counter().is_some_and(|counter| counter.read_at() < Some(until)) {
            self.revocable += estimated;
        }
        self.drop_what_is_settled();
    }

    /// Settles all up to `now`, on estimates where need be.
    pub(super) fn settle_all(&mut self, now: Moment) {
        if self.began.is_some() && now > self.last_cut() {
            self.open.push(self.unsurveyed_interval(now));
        }
        self.settle(self.open.len());
        // A meter that has only just begun must not add to that time later.
        self.meters
            .iter_mut()
            .flat_map(|meter| &mut meter.channels)
            .for_each(|channel| channel.history.close_start());
    }

    fn drop_what_is_settled(&mut self) {
        let (settled, is_recorded) = (self.settled, self.recorded.is_some());
        self.edges.retain(|&edge| edge >= settled);
        let keep = self.node.times_to_keep(&self.meters, settled);
        self.meters
            .iter_mut()
            .flat_map(|meter| &mut meter.channels)
            .for_each(|channel| channel.history.prune(settled, &keep));
        let mut done = Vec::new();
        for (&id, job) in &mut self.accounts.jobs {
            job.pauses.retain(|pause| pause.to.is_none_or(|to| to > settled));
            done.extend(
                job.ended
                    .filter(|&ended| ended <= settled && (!is_recorded || ended <= job.recorded_to))
                    .map(|_| id),
            );
        }
        done.into_iter().for_each(|id| self.accounts.remove_job(id));
    }

    /// The channel of the node's own counter, where that gives the total.
    fn counter(&self) -> Option<&Channel> {
        let own = node::channels(&self.meters, &self.node.basis.meter).next();
        own.filter(|channel| channel.counter.is_some() && !self.node.basis.modelled)
    }

    /// Corrects the accounts if a reading has changed what is known of the settled time.
    pub(super) fn correct(&mut self) {
        let total = self.node.measured_total(&self.meters, self.settled);
        let change = total - std::mem::replace(&mut self.booked, total);
        let ended_gap = self.counter().and_then(|counter| counter.history.around(self.settled).1);
        let revoked =
            ended_gap.map(|end| (std::mem::take(&mut self.revocable), end)).filter(|(_, end)| !end.estimated);
        let revoked = revoked.map_or(Energy::ZERO, |(estimate, _)| estimate);
        if change == Energy::ZERO && revoked == Energy::ZERO {
            return;
        }
        let gaps = node::channels(&self.meters, self.node.basis.immediate()).filter_map(|channel| {
            let (start, end) = channel.history.around(self.settled);
            Some(end.and(start)?.at)
        });
        let (since, change) = (gaps.min().unwrap_or(self.settled), change.times(self.rules.calibration));
        self.accounts.correct(change, revoked, since, self.is_shared());
        self.withheld += change;
    }

    /// Takes the meters' totals at `settled` as they now stand, with no correction.
    pub(super) fn rebase(&mut self) {
        self.booked = self.node.measured_total(&self.meters, self.settled);
    }

    pub(super) fn change_basis(&mut self, new: Basis, now: Moment) {
        let old = self.node.basis.clone();
        // The new basis takes over the open time if it only has more meters, or if the old one knew no power.
        // So does the model when it first has a level: it knows that time better than late watts do.
        let is_model_ready =
            new.modelled && Basis { modelled: false, ..new.clone() } == old && self.counter().is_none();
        if is_model_ready {
            let level = self.node.model.level.unwrap_or_default();
            self.open.iter_mut().for_each(|interval| interval.level = level);
        } else if !new.extends(&old) && self.node.power(&self.meters, now).is_some() {
            self.settle_all(now);
        }
        let failed = self
            .node
            .meter(&self.meters)
            .filter(|meter| meter.health.fault.is_some() && self.counter().is_some());
        if let Some(meter) = failed.filter(|_| new.meter != old.meter && self.outage.is_none()) {
            let since = self.counter().and_then(Channel::read_at).unwrap_or(now);
            let total = self.node.meter_total(&self.meters, meter, self.settled);
            self.outage =
                Some(Outage { meter: meter.name.clone(), since, total, gpus_added: old.gpus_added });
        }
        if (&new.meter, &new.fast, &new.covered) != (&old.meter, &old.fast, &old.covered) {
            self.node.model.restart();
        }
        self.node.basis = new;
        self.rebase();
        if let Some(outage) =
            self.outage.take_if(|outage| self.node.basis.meter.as_ref() == Some(&outage.meter))
        {
            self.fail_back(&outage);
        }
    }

    /// If the counter kept running, its figure replaces what the stand-in gave.
    fn fail_back(&mut self, outage: &Outage) {
        let revoked = std::mem::take(&mut self.revocable);
        let Some(counter) = self.counter() else { return };
        if counter.estimated_time(outage.since, self.settled).is_zero() {
            let change = (counter.total_at(self.settled) - outage.total).times(self.rules.calibration);
            self.accounts.correct(change, revoked, outage.since, self.is_shared());
            self.withheld += change;
        }
    }
}
