//! A job's account on this node: when it ran, and what it used, by component and over time.

use std::ops::Range;
use std::time::Duration;

use super::phases::{MOST_NAMES, Marked};
use super::piece::{GpuPiece, PieceUsage};
use super::shares::ShareState;
use super::span::{JobCharge, Span};
use crate::{
    Energy, FRESH, Fraction, GpuUsage, JobId, JobPeriod, JobUsage, Moment, POWER_WINDOW, Power, PowerSpan,
    StepId,
};

/// A span of the timeline is about as long as the job's age divided by `SPANS_PER_AGE`, within these limits.
const SPANS_PER_AGE: u32 = 16;
const TIMELINE_SPANS: [Duration; 2] = [Duration::from_millis(900), Duration::from_secs(50)];
/// A period is at most a quarter of an hour long, so only a node that writes no records reaches this.
const LONGEST_TIMELINE: usize = 128;
/// Over this time, one tick of a counter changes a mean by 1%.
const EXACT_MEAN: Duration = Duration::from_secs(5);

/// A time in which a job is charged nothing: it is suspended, or has no step on this node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pause {
    pub from: Moment,
    /// `None` while it lasts.
    pub to: Option<Moment>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobAccount {
    pub began: Moment,
    pub ended: Option<Moment>,
    /// The pauses that are not yet settled.
    pub pauses: Vec<Pause>,
    /// Its start, or the end of its last pause.
    pub running_since: Moment,
    pub usage: JobUsage,
    /// With shares, its energy as it stood at its end.
    pub told: Option<Energy>,
    pub share: ShareState,
    /// The part of `usage` that entries have already, and up to when.
    pub recorded: JobUsage,
    pub recorded_to: Moment,
    pub peak_in_period: Option<Power>,
    /// What the job had used if an entry of it still waited when this account was opened. It is only shown.
    pub earlier: Option<JobTotal>,
    pub measurements: Vec<Measurement>,
}

/// What the job uses while one of its processes runs a command under `sjoule run`. It starts no phase.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Measurement {
    pub id: StepId,
    pub ended: Option<Moment>,
    pub usage: PieceUsage,
}

impl Measurement {
    fn time(&self) -> Range<Moment> {
        self.id.began..self.ended.unwrap_or(Moment(u64::MAX))
    }
}

/// All that a job has used on this node since `began`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobTotal {
    pub began: Moment,
    pub usage: JobUsage,
}

impl JobAccount {
    pub fn new(began: Moment) -> Self {
        Self { began, running_since: began, recorded_to: began, ..Self::default() }
    }

    pub fn is_running(&self) -> bool {
        self.ended.is_none() && self.pauses.iter().all(|pause| pause.to.is_some())
    }

    /// Whether it is charged for the time that begins at `moment`.
    pub fn runs_at(&self, moment: Moment) -> bool {
        let within = |from: Moment, to: Option<Moment>| from <= moment && to.is_none_or(|to| moment < to);
        within(self.began, self.ended) && !self.pauses.iter().any(|pause| within(pause.from, pause.to))
    }

    /// The moments at which it starts or stops being charged.
    pub fn edges(&self) -> impl Iterator<Item = Moment> {
        let pauses = self.pauses.iter().flat_map(|pause| [Some(pause.from), pause.to]);
        pauses.chain([Some(self.began), self.ended]).flatten()
    }

    /// Its end, if no entry has that yet.
    pub fn unrecorded_end(&self) -> Option<Moment> {
        self.ended.filter(|&ended| ended > self.recorded_to)
    }

    /// Notes that a step of it is charged from `moment` on.
    pub fn add_step(&mut self, moment: Moment) {
        if let Some(ended) = self.ended.take().filter(|&ended| ended < moment) {
            self.pauses.push(Pause { from: ended, to: Some(moment) });
            self.running_since = moment;
        }
        (self.began, self.told) = (self.began.min(moment), None);
    }

    pub fn suspend(&mut self, moment: Moment) {
        if self.is_running() {
            self.pauses.push(Pause { from: moment, to: None });
        }
    }

    pub fn resume(&mut self, moment: Moment) {
        for pause in self.pauses.iter_mut().filter(|pause| pause.to.is_none()) {
            (pause.to, self.running_since) = (Some(moment), moment);
        }
    }

    pub fn note_power(&mut self, power: Power) {
        self.usage.peak = self.usage.peak.max(Some(power));
        self.peak_in_period = self.peak_in_period.max(Some(power));
    }

    pub fn book(&mut self, span: &Span, JobCharge { job, energy, gpus, of_cpu }: JobCharge) {
        let is_divided = !self.usage.phases.is_empty() || !self.measurements.is_empty();
        let (usage, estimated) = (&mut self.usage, span.estimated * energy.of(span.energy));
        usage.energy += energy;
        usage.estimated += estimated;
        let [cpu, memory] =
            [(&mut usage.cpu, span.cpu), (&mut usage.memory, span.memory)].map(|(total, used)| {
                *total = used.map(|used| total.unwrap_or_default() + used * of_cpu).or(*total);
                used.unwrap_or_default() * of_cpu
            });
        let mut piece =
            PieceUsage { time: span.duration(), energy, estimated, cpu, memory, gpus: Vec::new() };
        let mut places = Vec::new();
        for (in_span, energy) in gpus {
            let gpu = &span.gpus[in_span];
            let place = usage.gpus.iter().position(|known| known.key == gpu.key).unwrap_or_else(|| {
                let (key, name) = (gpu.key.clone(), gpu.name.clone());
                usage.gpus.push(GpuUsage { key, name, ..GpuUsage::default() });
                usage.gpus.len() - 1
            });
            let (idle, idle_energy) = gpu.idleness.of(span.duration(), gpu.energy);
            // Several jobs may divide the GPU.
            let idle_energy = energy * idle_energy.of(gpu.energy);
            let known = &mut usage.gpus[place];
            known.energy += energy;
            known.idle = known.idle.saturating_add(idle);
            known.idle_energy += idle_energy;
            let device = gpu.device.filter(|_| self.share.is_confined && span.pools.is_none());
            known.held = device.map(|device| self.share.confined_to.contains(&device));
            if let Some(&(_, limit)) = span.segment.gpu_limits.iter().find(|(name, _)| *name == gpu.name) {
                known.limit.note(limit, span.duration());
            }
            if is_divided {
                piece.gpus.resize(usage.gpus.len(), GpuPiece::default());
                piece.gpus[place] = GpuPiece { energy, idle, idle_energy };
                places.push((in_span, place));
            }
        }
        match span.pieces.get(&job) {
            Some(pieces) => piece
                .divide(pieces, &places)
                .into_iter()
                .for_each(|(time, piece)| self.book_piece(time, &piece)),
            None => self.book_piece(span.from..span.to, &piece),
        }
        if span.to > self.recorded_to {
            self.extend_timeline(span.from.max(self.recorded_to), span.to, energy.per(span.duration()));
        }
    }

    fn book_piece(&mut self, time: Range<Moment>, piece: &PieceUsage) {
        let running = self.measurements.iter_mut().filter(|measured| measured.time().contains(&time.start));
        running.for_each(|measured| measured.usage += piece);
        self.usage.phases.book(time, piece);
    }

    /// Adds `energy` that was missing from its charges for `time`. `estimated` of those is no longer an estimate.
    pub(super) fn correct(&mut self, time: &Range<Moment>, energy: Energy, estimated: Energy) {
        self.usage.energy += energy;
        self.usage.estimated = (self.usage.estimated - estimated).max(Energy::ZERO);
        self.usage.phases.correct(time, energy);
        for measured in &mut self.measurements {
            let own = measured.time();
            measured.usage.energy += energy.during(time, &own);
            measured.usage.estimated -= estimated.during(time, &own);
        }
    }

    /// Starts the phase `name` at `at`. `allowance` limits the job's names and marks.
    pub fn mark(&mut self, name: &str, at: Moment, settled: Moment, allowance: usize) -> Marked {
        self.usage.begin_phases(self.began, settled);
        self.recorded.begin_phases(self.began, self.recorded_to);
        self.usage.phases.forget_marks(settled, self.recorded_to);
        self.usage.phases.mark(name, at, settled, allowance)
    }

    /// The moments at which its phases and measurements divide its charge.
    pub fn divisions(&self) -> impl Iterator<Item = Moment> {
        let measured =
            self.measurements.iter().flat_map(|measured| [Some(measured.id.began), measured.ended]);
        self.usage.phases.marks.iter().map(|mark| mark.at).chain(measured.flatten())
    }

    fn extend_timeline(&mut self, from: Moment, to: Moment, power: Power) {
        let length = (from.since(self.began) / SPANS_PER_AGE).clamp(TIMELINE_SPANS[0], TIMELINE_SPANS[1]);
        let timeline = &mut self.usage.timeline;
        match timeline.last_mut().filter(|last| last.to == from && from.since(last.from) < length) {
            Some(last) => {
                last.power += (power - last.power) * Fraction::of_time(to.since(from), to.since(last.from));
                last.to = to;
            }
            None => timeline.push(PowerSpan { from, to, power }),
        }
        timeline.drain(..timeline.len().saturating_sub(LONGEST_TIMELINE));
    }

    /// The job's live figure. It includes every entry that the records lack, and begins at the start of a run, so a
    /// reader gets the rest by taking off the recorded entries since then.
    pub fn into_total(self) -> JobTotal {
        match self.earlier {
            Some(JobTotal { began, usage }) => JobTotal { began, usage: self.usage.plus(usage) },
            None => JobTotal { began: self.began, usage: self.usage },
        }
    }

    /// The entry that ends at `now`, or at the job's end: the part of `usage` that no entry has yet.
    pub fn take_entry(&mut self, id: JobId, usage: JobUsage, now: Moment) -> Option<JobPeriod> {
        let to = Some(self.ended.unwrap_or(now).min(now)).filter(|&to| to > self.recorded_to)?;
        let from = std::mem::replace(&mut self.recorded_to, to);
        let mut usage = usage.rounded().take_new(&mut self.recorded);
        usage.phases = usage.phases.with_marks_of(from..to);
        usage.phases.keep_names(MOST_NAMES);
        let ended = self.ended.is_some_and(|ended| ended <= now);
        // However short a whole job is, its peak is not below its mean.
        let has_mean = to.since(from) >= EXACT_MEAN || (ended && from <= self.running_since);
        let mean = has_mean.then(|| usage.energy.per(to.since(from)));
        let peak = peak(mean, self.peak_in_period.take(), &usage.timeline);
        let peak = peak.unwrap_or(usage.energy.per(to.since(from) + FRESH)).rounded();
        // This takes at most a tick's energy from a span.
        usage.timeline.iter_mut().for_each(|span| span.power = span.power.min(peak));
        usage.peak = Some(peak);
        self.usage.timeline.clear();
        self.usage.gpus.iter_mut().for_each(|gpu| gpu.limit.lead = Duration::ZERO);
        Some(JobPeriod { id, from, to, ended, usage: usage.fitted() })
    }
}

/// The highest of a period's `mean`, its highest `recent` power and its `timeline`. A counter can put one tick too
/// many into any span, so each figure is first lowered by one tick.
fn peak(mean: Option<Power>, recent: Option<Power>, timeline: &[PowerSpan]) -> Option<Power> {
    let least = |power: Power, time: Duration| power * Fraction::of_time(time, time + FRESH);
    let recent = recent.map(|power| {
        let least = least(power, POWER_WINDOW - FRESH);
        // If the power was surely above the mean, the figure is as likely too low as too high, and is not lowered.
        if mean.is_some_and(|mean| least > mean + (power - least).scaled(1, 2)) { power } else { least }
    });
    timeline.iter().map(|span| least(span.power, span.to.since(span.from))).chain(recent).chain(mean).max()
}
