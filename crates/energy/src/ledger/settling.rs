//! Cuts the node's time into intervals, and settles each into the accounts once no reading can change it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Ledger;
use super::corrections::Charged;
use crate::accounts::job::JobAccount;
use crate::accounts::shares;
use crate::accounts::span::Span;
use crate::accounts::split::JobInterval;
use crate::meters::channel::Channel;
use crate::meters::utilisation::Idleness;
use crate::model::Model;
use crate::{Attribution, Energy, Fraction, JobId, JobUse, Moment, POWER_WINDOW, Power, node};

/// A reading can be taken back by one that comes this much later.
const SETTLE_AFTER: Duration = Duration::from_secs(2);
/// In a long gap, the oldest intervals are settled on the estimate, so that no more than these stay open.
const MOST_OPEN: usize = 128;
/// The node's total takes up a correction at this part of its power, so that it does not jump.
const CATCH_UP: f64 = 0.1;
/// When a node's first meter is found, at most this much earlier time is estimated from it.
const BEFORE_FIRST_METER: Duration = Duration::from_secs(10);

/// The time from the previous cut to `to`. Its energy is in the meters' histories; this holds the other facts about it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interval {
    pub to: Moment,
    /// The model as it stood at `to`, if there was one.
    pub model: Option<Model>,
    /// The GPUs that were not at work all the time, by their meters' names.
    pub idle_gpus: Vec<(String, Idleness)>,
    /// The power limit of each GPU that shows one, by its meter's name.
    pub gpu_limits: Vec<(String, Power)>,
    /// Only with shares.
    pub job_intervals: BTreeMap<JobId, JobInterval>,
}

impl Ledger {
    pub fn is_shared(&self) -> bool {
        self.rules.attribution == Attribution::Share
    }

    /// Whether a step's figure depends on a cut at its moment: for the jobs' shares, or for a late meter's first model.
    pub fn needs_cut(&self) -> bool {
        let basis = &self.node.basis;
        self.is_shared() || (self.node.model.is_none() && !basis.fast.is_empty())
    }

    /// Ends an interval at `at`, when the meters have just been read. `uses` is a survey of the jobs, for shares.
    pub fn cut(&mut self, at: Moment, uses: Option<&[JobUse]>) {
        let (from, uses) = (self.last_cut(), uses.filter(|_| !std::mem::take(&mut self.unsurveyed)));
        if self.began.is_some() && at > from {
            let job_intervals = if self.is_shared() {
                shares::survey(&mut self.accounts.jobs, uses)
            } else {
                BTreeMap::new()
            };
            self.open.push(Interval { job_intervals, ..self.plain_interval(at) });
            self.learn(at);
            for interval in
                self.open.iter_mut().filter(|interval| interval.to == at || interval.model.is_none())
            {
                interval.model = self.node.model;
            }
            if self.is_shared() {
                self.note_recent_parts(from, at);
            }
            self.note_peaks(at);
        }
        let is_final = |channel: &&Channel| channel.released || channel.is_lost(at);
        let pending =
            node::channels(&self.meters, self.node.basis.all()).filter(|channel| !is_final(channel));
        let read = pending
            .filter_map(|channel| Some(channel.history.open_edge.map_or(channel.read_at()?, |edge| edge.at)))
            .min();
        // While there is no meter, the last seconds stay open, so that the first meter can estimate them.
        let until = read.map_or(at - BEFORE_FIRST_METER, |read| read.min(at) - SETTLE_AFTER);
        let ripe = self.open.partition_point(|interval| interval.to <= until);
        self.settle(ripe.max(self.open.len().saturating_sub(MOST_OPEN)));
        if self.is_shared() {
            let open: Energy =
                self.spans(self.settled, self.shown_until(at).min(at)).iter().map(Span::unallocated).sum();
            self.shown_unallocated = self.shown_unallocated.max(self.accounts.node.unallocated + open);
        }
    }

    pub(super) fn last_cut(&self) -> Moment {
        self.open.last().map_or(self.settled, |interval| interval.to)
    }

    fn plain_interval(&self, to: Moment) -> Interval {
        let gpus = self.meters.iter().filter(|meter| meter.is_gpu()).map(|gpu| (&gpu.name, gpu.idleness(to)));
        let idle = gpus.filter(|(_, idleness)| idleness.part > Fraction::default());
        let idle_gpus = idle.map(|(name, idleness)| (name.clone(), idleness)).collect();
        let gpu_limits = self
            .meters
            .iter()
            .filter_map(|gpu| gpu.current_limit().map(|limit| (gpu.name.clone(), limit)))
            .collect();
        Interval { to, model: self.node.model, idle_gpus, gpu_limits, job_intervals: BTreeMap::new() }
    }

    /// The time from the last cut to `to`, in which the jobs keep their recent parts.
    pub(super) fn unsurveyed_interval(&self, to: Moment) -> Interval {
        let job_intervals =
            if self.is_shared() { shares::assume(&self.accounts.jobs) } else { BTreeMap::new() };
        Interval { job_intervals, ..self.plain_interval(to) }
    }

    /// Updates each job's recent part of a shared node, from the interval that was just cut.
    fn note_recent_parts(&mut self, from: Moment, to: Moment) {
        let mut parts = Vec::new();
        for span in self.spans(from, to).iter().filter(|span| span.energy > Energy::ZERO) {
            parts.extend(span.jobs().map(|(id, energy)| (id, energy.of(span.energy), span.duration())));
        }
        if self.node.basis.modelled && self.estimator.is_some() {
            // A job whose part changed within the interval takes its smallest part of the correction.
            let mut least = BTreeMap::new();
            for &(id, part, _) in &parts {
                least.entry(id).and_modify(|least: &mut Fraction| *least = part.min(*least)).or_insert(part);
            }
            self.past_shares.push((to, least));
        }
        for (id, part, time) in parts {
            self.accounts.jobs.entry(id).and_modify(|job| {
                let weight = Fraction::of_time(time, POWER_WINDOW.min(to.since(job.running_since)));
                job.share.recent = Some(job.share.recent.unwrap_or(part).toward(part, weight));
            });
        }
    }

    fn note_peaks(&mut self, now: Moment) {
        let (Some(power), is_shared) = (self.power(now), self.is_shared()) else { return };
        // Recent power is a mean, and says nothing about a job that is younger than that.
        let is_old_enough = |job: &JobAccount| job.is_running() && now >= job.running_since + POWER_WINDOW;
        for job in self.accounts.jobs.values_mut().filter(|job| is_old_enough(job)) {
            let part = if is_shared { job.share.recent.unwrap_or_default() } else { Fraction::ONE };
            job.note_power(power * part);
        }
    }

    /// Settles the oldest `count` intervals.
    fn settle(&mut self, count: usize) {
        self.take_ends();
        let Some(until) = self.open[..count].last().map(|interval| interval.to) else { return };
        self.extend_load_history(until);
        let (from, mut charged) = (self.settled, Charged::default());
        for span in self.spans_to_book(until, |_| true) {
            self.accounts.book(&span);
            charged.energy += span.energy.times(1.0 / self.rules.calibration);
            charged.gpus += span.gpus.iter().map(|gpu| gpu.energy).sum();
            charged.estimated += span.estimated;
        }
        self.settled = until;
        self.open.drain(..count);
        self.book_channels(from, charged);
        let step = charged.energy.max(Energy::ZERO).times(CATCH_UP);
        self.withheld -= self.withheld.clamp(Energy::ZERO - step, step);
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
        let settled = self.settled;
        self.edges.retain(|&edge| edge >= settled);
        let keep = self.node.times_to_keep(&self.meters, settled);
        self.meters
            .iter_mut()
            .flat_map(|meter| &mut meter.channels)
            .for_each(|channel| channel.history.prune(settled, &keep));
        let mut done = Vec::new();
        for (&id, job) in &mut self.accounts.jobs {
            job.pauses.retain(|pause| pause.to.is_none_or(|to| to > settled));
            done.extend(job.ended.filter(|&ended| ended <= settled).map(|_| id));
        }
        done.into_iter().for_each(|id| self.accounts.remove_job(id));
    }
}
