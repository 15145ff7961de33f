//! Works out the node's energy in the time that is still open, and who ran in it.

use super::Ledger;
use super::settling::Interval;
use crate::energy::accounts::shares;
use crate::energy::accounts::span::{GpuSpan, Span};
use crate::energy::accounts::split::Amounts;
use crate::energy::meters::MeterState;
use crate::energy::meters::channel::Channel;
use crate::energy::{Coverage, Moment, Part, Status};

impl Ledger {
    pub(super) fn job_edges(&self) -> Vec<Moment> {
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

    pub(super) fn spans_of<'a, 'i>(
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
        let energy = self.node.energy(&self.meters, from, to, interval.model);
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
}
