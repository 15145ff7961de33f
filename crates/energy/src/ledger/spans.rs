//! Works out the node's energy in the time that is still open, and who ran in it.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::Ledger;
use super::settling::Interval;
use crate::accounts::shares;
use crate::accounts::span::{GpuSpan, JobTime, Segment, Span};
use crate::accounts::split::{Amounts, Split};
use crate::meters::MeterState;
use crate::meters::channel::Channel;
use crate::{Coverage, JobId, Moment, Part, Status};

/// `from..to` in parts that end at each of the sorted `edges` within it.
fn divided(from: Moment, to: Moment, edges: &[Moment]) -> impl Iterator<Item = (Moment, Moment)> {
    let within =
        edges[edges.partition_point(|&edge| edge <= from)..].iter().take_while(move |&&edge| edge < to);
    let ends = within.copied().chain([to]);
    ends.scan(from, |start, end| Some((std::mem::replace(start, end), end)))
        .filter(|(start, end)| start < end)
}

impl Ledger {
    fn open_edges(&self, edges: impl Iterator<Item = Moment>) -> Vec<Moment> {
        let mut edges: Vec<_> = edges.filter(|&edge| edge > self.settled).collect();
        edges.sort_unstable();
        edges
    }

    /// The open time from `since` to `until`, divided at each cut and at each job's edges. The sums over the jobs are
    /// carried from one segment to the next, because hundreds of jobs can end within a second.
    pub(super) fn segments(&self, since: Moment, until: Moment) -> Vec<Rc<Segment>> {
        let edges = self.open_edges(self.accounts.jobs.values().flat_map(|job| job.edges()));
        let tail = (self.began.is_some() && until > self.last_cut()).then(|| self.unsurveyed_interval(until));
        let (mut segments, mut end) = (Vec::new(), self.settled);
        for interval in self.open.iter().chain(&tail) {
            let start = std::mem::replace(&mut end, interval.to);
            if start.max(since) >= end.min(until) {
                continue;
            }
            let job_times = self.job_times(start, interval);
            let idle_gpus = Rc::<[_]>::from(&interval.idle_gpus[..]);
            let gpu_limits = Rc::<[_]>::from(&interval.gpu_limits[..]);
            let changes =
                job_times.iter().flat_map(|job| [(job.time.start, 1, job), (job.time.end, -1, job)]);
            let mut changes = Vec::from_iter(changes.filter(|&(at, ..)| at < end));
            changes.sort_by_key(|&(at, ..)| at);
            let (mut changes, mut split) = (changes.into_iter().peekable(), Split::default());
            for (from, to) in divided(start.max(since), end.min(until), &edges) {
                while let Some((_, sign, job)) = changes.next_if(|&(at, ..)| at <= from) {
                    split.count(&job.split_by, sign);
                }
                let (model, idle_gpus, gpu_limits) = (interval.model, idle_gpus.clone(), gpu_limits.clone());
                let (job_times, split) = (job_times.clone(), split.clone());
                segments.push(Rc::new(Segment { from, to, model, idle_gpus, gpu_limits, job_times, split }));
            }
        }
        segments
    }

    /// When each job ran in `interval`, which begins at `start`.
    fn job_times(&self, start: Moment, interval: &Interval) -> Rc<[JobTime]> {
        let mut times = Vec::with_capacity(self.accounts.jobs.len());
        for (&id, job) in &self.accounts.jobs {
            let edges = self.open_edges(job.edges());
            let running = divided(start, interval.to, &edges).filter(|&(from, _)| job.runs_at(from));
            times.extend(running.map(|(from, to)| {
                let split_by = shares::to_split_by(job, start..interval.to, interval.job_intervals.get(&id));
                JobTime { job: id, time: from..to, split_by }
            }));
        }
        times.into()
    }

    /// One span for each of `segments`, as far as it lies in `from..to`.
    pub(super) fn spans_of(
        &self,
        segments: &[Rc<Segment>],
        from: Moment,
        to: Moment,
    ) -> impl Iterator<Item = Span> {
        segments.iter().filter_map(move |segment| {
            let (from, to) = (from.max(segment.from), to.min(segment.to));
            (from < to).then(|| self.span(segment, from, to))
        })
    }

    /// The open time from `since` to `until`, with one span for each segment.
    pub(super) fn spans(&self, since: Moment, until: Moment) -> Vec<Span> {
        self.spans_of(&self.segments(since, until), since, until).collect()
    }

    /// The open time up to `until`, also divided at each step's start, as the accounts need it. The spans
    /// have pieces only for the jobs whose phases are wanted.
    pub(super) fn spans_to_book(&self, until: Moment, wants_phases: impl Fn(JobId) -> bool) -> Vec<Span> {
        let starts = self.open_edges(self.accounts.steps.values().map(|step| step.since));
        let mut spans = Vec::new();
        for segment in self.segments(self.settled, until) {
            spans.extend(
                divided(segment.from, segment.to, &starts).map(|(from, to)| self.span(&segment, from, to)),
            );
        }
        for (&id, job) in self.accounts.jobs.iter().filter(|&(&id, _)| wants_phases(id)) {
            self.divide_for_job(id, &self.open_edges(job.divisions()), &mut spans);
        }
        spans
    }

    /// Gives each of `spans` its pieces for a job whose marks are at the sorted `edges`.
    fn divide_for_job(&self, id: JobId, edges: &[Moment], spans: &mut [Span]) {
        for span in spans.iter_mut().take_while(|span| edges.last() > Some(&span.from)) {
            if divided(span.from, span.to, edges).nth(1).is_some() {
                let times = divided(span.from, span.to, edges);
                span.pieces.insert(id, times.map(|(from, to)| self.span(&span.segment, from, to)).collect());
            }
        }
    }

    fn span(&self, segment: &Rc<Segment>, from: Moment, to: Moment) -> Span {
        let increase = |channel: &Channel| channel.total_at(to) - channel.total_at(from);
        let uncalibrated = self.node.energy(&self.meters, from, to, segment.model);
        let energy = uncalibrated.times(self.rules.calibration);
        let mut gpus = Vec::new();
        for meter in &self.meters {
            let Some(Coverage::Gpu(device)) = meter.coverage else { continue };
            let idle = segment.idle_gpus.iter().find(|(name, _)| *name == meter.name);
            gpus.extend(meter.counted().map(|channel| GpuSpan {
                key: channel.key.clone(),
                name: meter.name.clone(),
                device,
                energy: increase(channel),
                idleness: idle.map(|&(_, idleness)| idleness).unwrap_or_default(),
            }));
        }
        let pools = self.is_shared().then(|| {
            let idle = self.rules.idle.or(self.accounts.idle.power).unwrap_or_default() * to.since(from);
            let gpus = gpus.iter().map(|gpu| (gpu.device, gpu.energy)).collect();
            segment.split.pools(&Amounts { node: energy, idle, gpus })
        });
        Span {
            segment: segment.clone(),
            from,
            to,
            energy,
            estimated: self
                .node
                .estimated(&self.meters, from, to, uncalibrated)
                .times(self.rules.calibration),
            cpu: self.channels_of(&Part::Cpu).map(increase).reduce(|sum, energy| sum + energy),
            memory: self.channels_of(&Part::Memory).map(increase).reduce(|sum, energy| sum + energy),
            gpus,
            pools,
            pieces: BTreeMap::new(),
        }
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
