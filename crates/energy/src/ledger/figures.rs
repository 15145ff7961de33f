//! Reads the node's figures out of the ledger.

use std::collections::BTreeMap;

use super::Ledger;
use crate::accounts::Accounts;
use crate::accounts::job::{JobAccount, JobTotal};
use crate::limits::NO_LIMIT;
use crate::meters::MeterState;
use crate::meters::channel::Channel;
use crate::{
    Component, Energy, Fit, Gain, JobId, JobSummary, MeterSummary, ModelSummary, Moment, POWER_WINDOW, Part,
    Power, RECENT, StepSummary, Summary, node,
};

impl Ledger {
    /// The accounts as they would be if all were settled up to `until`. Their phases are right only `with_phases`.
    pub(super) fn projected(&self, until: Moment, with_phases: bool) -> Accounts {
        let mut accounts = self.accounts.clone();
        self.spans_to_book(until, |_| with_phases).iter().for_each(|span| accounts.book(span));
        accounts
    }

    /// The same for some of the jobs.
    pub(super) fn projected_jobs(
        &self,
        ids: impl Iterator<Item = JobId>,
        until: Moment,
    ) -> BTreeMap<JobId, JobAccount> {
        let mut jobs =
            BTreeMap::from_iter(ids.filter_map(|id| Some((id, self.accounts.jobs.get(&id)?.clone()))));
        for span in self.spans_to_book(until, |id| jobs.contains_key(&id)) {
            for running in span.running() {
                jobs.entry(running.job).and_modify(|job| job.book(&span, span.job_charge(running)));
            }
        }
        jobs
    }

    /// The time up to which all meters that give the latest energy have been read.
    pub(super) fn reach(&self) -> Option<Moment> {
        self.immediate_channels()
            .filter(|channel| channel.lost_at.is_none())
            .filter_map(Channel::read_at)
            .min()
    }

    fn immediate_channels(&self) -> impl Iterator<Item = &Channel> {
        node::channels(&self.meters, self.node.basis.immediate()).filter(|channel| !channel.released)
    }

    /// Up to when the node's total is shown. One missed reading is no gap yet, since an estimate that was shown
    /// can never be taken back.
    pub(super) fn shown_until(&self, now: Moment) -> Moment {
        let in_gap = |channel: &&Channel| {
            channel.lost_at.is_some()
                || channel.missing_since.is_some_and(|since| now.since(since) >= POWER_WINDOW)
        };
        let read =
            self.immediate_channels().filter(|channel| !in_gap(channel)).filter_map(Channel::read_at).min();
        read.unwrap_or(now).max(self.settled)
    }

    /// The node's total. It never falls: after too high an estimate, it waits for the counter.
    pub fn total(&self, now: Moment) -> Energy {
        self.total_until(self.shown_until(now))
    }

    /// The same, carried forward from the last readings to `until`.
    pub fn total_until(&self, until: Moment) -> Energy {
        self.shown.max(self.energy_until(until.max(self.settled)) - self.withheld)
    }

    fn energy_until(&self, until: Moment) -> Energy {
        let open = if self.node.basis.modelled { &self.open[..] } else { &[] };
        let ends = open
            .iter()
            .take_while(|interval| interval.to < until)
            .map(|interval| (interval.to, interval.model));
        let last = open.iter().find(|interval| interval.to >= until).and_then(|interval| interval.model);
        let (mut energy, mut from) = (Energy::ZERO, self.settled);
        for (to, model) in ends.chain([(until, last)]) {
            energy += self.node.energy(&self.meters, std::mem::replace(&mut from, to), to, model);
        }
        self.accounts.node.energy + energy.times(self.rules.calibration)
    }

    /// The node's recent power. It is unknown if nothing has measured the node for a while.
    pub fn power(&self, now: Moment) -> Option<Power> {
        let is_current =
            self.active().is_none_or(|name| self.meter(name).is_some_and(|meter| meter.is_current(now)));
        let power =
            self.node.power(&self.meters, now).filter(|_| is_current || !self.node.basis.fast.is_empty());
        power.map(|power| power.times(self.rules.calibration))
    }

    /// The node's mean power since it was first read, weighted by time.
    pub fn mean_power(&self, now: Moment) -> Option<Power> {
        let until = self.reach()?.max(self.settled);
        let span = until.since(self.began?);
        if span < POWER_WINDOW { self.power(now) } else { Some(self.energy_until(until).per(span)) }
    }

    /// When the meter that gives the total last gave a good reading.
    pub fn read_at(&self) -> Option<Moment> {
        let basis = &self.node.basis;
        let names = basis.active.iter().chain(basis.added.iter().filter(|_| basis.active.is_none()));
        names.filter_map(|name| self.health(name).last_good).max()
    }

    /// The breakdown. Each component comes from one meter, and GPUs from their own where they have one.
    pub(super) fn components(&self, energy: impl Fn(&Channel) -> Energy, now: Moment) -> Vec<Component> {
        let gpus_have_meters = self.meters.iter().any(|meter| meter.is_gpu() && meter.is_in_use());
        let mut meters: Vec<_> = self.meters.iter().collect();
        // The shorter name comes first, so that gpu2 precedes gpu10.
        meters.sort_by_key(|meter| (meter.is_gpu(), meter.name.len(), &meter.name));
        let mut parts = vec![&Part::Cpu, &Part::Memory];
        for meter in meters {
            let is_doubled =
                |part: &Part| matches!(part, Part::Gpu(_)) && gpus_have_meters && !meter.is_gpu();
            let own = meter.channels.iter().map(|channel| &channel.part).filter(|part| !is_doubled(part));
            own.for_each(|part| parts.extend((!parts.contains(&part)).then_some(part)));
        }
        let component = |part: &Part| {
            let is_recent = |channel: &&Channel| {
                !channel.released && channel.missing_since.is_none_or(|since| now.since(since) < RECENT)
            };
            let powers = self.channels_of(part).filter(is_recent).filter_map(|channel| channel.power_at(now));
            let energy = self.channels_of(part).map(&energy).reduce(|sum, energy| sum + energy)?;
            Some(Component {
                name: part.name()?.into(),
                energy,
                power: powers.reduce(|sum, power| sum + power),
            })
        };
        parts.into_iter().filter_map(component).collect()
    }

    /// All its energies are counted up to the same moment as the node's total, so that the parts never exceed the
    /// whole. It has no phases: their names are only for their job, for root and for readers of the records.
    pub fn summary(&self, now: Moment) -> Summary {
        let (power, accounts) = (self.power(now), self.projected(self.shown_until(now).min(now), false));
        let likely_part = self.likely_parts();
        let power_of = |job| power.map(|power| power * likely_part(job));
        let steps = accounts.steps.into_iter().map(|(id, step)| StepSummary {
            name: step.name,
            job: step.job,
            began: id.began,
            energy: step.energy.max(Energy::ZERO),
            power: power_of(step.job),
        });
        let running = accounts.jobs.into_iter().filter(|(_, job)| job.ended.is_none());
        let jobs = running.map(|(id, job)| {
            let mut job = job.summary(id, power_of(Some(id)));
            job.usage.phases = Default::default();
            job
        });
        let (basis, learned) = (&self.node.basis, &self.node.learned);
        Summary {
            at: now,
            active: self.source().map(String::from),
            read_at: self.read_at(),
            gpus_added: basis.gpus_added,
            energy: self.total(now),
            counted_to: Some(self.shown_until(now)),
            estimated: accounts.node.estimated,
            power,
            mean_power: self.mean_power(now),
            components: self.components(|channel| channel.shown, now),
            meters: self.meters.iter().map(MeterState::summary).collect(),
            attribution: self.rules.attribution,
            steps: steps.collect(),
            jobs: jobs.collect(),
            unattributed: self.is_shared().then_some(self.shown_unallocated),
            idle_power: self.rules.idle.or(accounts.idle.power).filter(|_| self.is_shared()),
            began: self.began,
            partial: basis.is_partial(),
            follows_gpus: learned.follows_gpus,
            model: self.model_summary(),
        }
    }

    fn model_summary(&self) -> Option<ModelSummary> {
        let (node, fit) = (&self.node, self.node.learned.fit);
        let watts = node.meter(&self.meters).filter(|meter| !meter.is_counter());
        let response = watts.and_then(|meter| node.learned.responses.get(&meter.name));
        let gain = |gain: Option<Gain>, of_gpus| gain.filter(|_| node.has_fast(&self.meters, of_gpus));
        node.usable_model().map(|model| ModelSummary {
            gives_total: node.basis.modelled,
            fit: Fit { cpu: gain(fit.cpu, false), gpus: gain(fit.gpus, true), rest: Some(model.rest), ..fit },
            response: response.copied().unwrap_or_default(),
            rapl_reads_high: node.learned.rapl_reads_high,
        })
    }
}

impl JobAccount {
    pub(super) fn summary(self, id: JobId, power: Option<Power>) -> JobSummary {
        let JobTotal { began, usage } = self.into_total();
        let (has_marks, usage) = (!usage.phases.is_empty(), usage.fitted());
        JobSummary { id, energy: usage.energy, power, began, has_marks, usage }
    }
}

impl MeterState {
    fn summary(&self) -> MeterSummary {
        MeterSummary {
            name: self.name.clone(),
            status: self.health.status(),
            fault: self.health.fault.clone(),
            coverage: self.coverage,
            watts_only: self.coverage.is_some() && !self.is_counter(),
            read_at: self.health.last_good,
            limit: self.current_limit().filter(|&limit| limit != NO_LIMIT),
        }
    }
}
