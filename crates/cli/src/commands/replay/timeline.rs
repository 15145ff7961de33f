//! The power of each meter and of the result over a whole trace, in a fixed amount of memory.

use std::collections::BTreeMap;

use sjoule_energy::meters::MeterState;
use sjoule_energy::{Ledger, Moment, Power};

/// When a trace needs more buckets than this, they are merged in pairs.
const BUCKETS: usize = 480;
const FIRST_BUCKET_SECONDS: f64 = 0.01;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// 1 while a step runs, and else 0.
    Steps,
    Result,
    Meter(String),
    Gpus,
}

#[derive(Clone, Copy, Default)]
struct Bucket {
    /// The time in which the power was known, and the energy in that time.
    seconds: f64,
    joules: f64,
}

pub struct Timeline {
    series: BTreeMap<Subject, Vec<Bucket>>,
    bucket_seconds: f64,
    first: Option<Moment>,
    /// The time from `first` to the end of what has been filled.
    seconds: f64,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { series: BTreeMap::new(), bucket_seconds: FIRST_BUCKET_SECONDS, first: None, seconds: 0.0 }
    }
}

impl Timeline {
    /// Fills the time up to `now` with the recent power that `ledger` shows.
    pub fn extend(&mut self, ledger: &Ledger, a_step_runs: bool, now: Moment) {
        let until = now.since(*self.first.get_or_insert(now)).as_secs_f64();
        if until <= self.seconds {
            return;
        }
        while until >= self.bucket_seconds * BUCKETS as f64 {
            self.merge_pairs();
        }
        let power = |meter: &MeterState| meter.power(now).filter(|_| meter.health.fault.is_none());
        let (gpus, others): (Vec<_>, Vec<_>) = ledger.meters.iter().partition(|meter| meter.is_gpu());
        let meters = others.into_iter().map(|meter| (Subject::Meter(meter.name.clone()), power(meter)));
        let own = [
            (Subject::Steps, Some(Power::from_whole(a_step_runs.into()))),
            (Subject::Result, ledger.power(now)),
            (Subject::Gpus, gpus.into_iter().filter_map(power).reduce(|sum, power| sum + power)),
        ];
        for (subject, power) in meters.chain(own) {
            power.into_iter().for_each(|power| self.fill(subject.clone(), power.as_f64(), until));
        }
        self.seconds = until;
    }

    fn fill(&mut self, subject: Subject, watts: f64, until: f64) {
        let (from, width) = (self.seconds, self.bucket_seconds);
        let buckets = self.series.entry(subject).or_insert_with(|| vec![Bucket::default(); BUCKETS]);
        let reached = buckets.iter_mut().enumerate().take((until / width) as usize + 1);
        for (index, bucket) in reached.skip((from / width) as usize) {
            let seconds = (until.min((index + 1) as f64 * width) - from.max(index as f64 * width)).max(0.0);
            bucket.seconds += seconds;
            bucket.joules += watts * seconds;
        }
    }

    fn merge_pairs(&mut self) {
        self.bucket_seconds *= 2.0;
        for buckets in self.series.values_mut() {
            *buckets = buckets.chunks(2).map(sum).collect();
            buckets.resize(BUCKETS, Bucket::default());
        }
    }

    /// The mean power of each subject in `count` equal parts of the trace.
    pub fn columns(&self, count: usize) -> impl Iterator<Item = (&Subject, Vec<Option<f64>>)> {
        let used = self.seconds / self.bucket_seconds;
        let edge = move |column: usize| ((used * column as f64 / count as f64) as usize).min(BUCKETS - 1);
        self.series.iter().map(move |(subject, buckets)| {
            let mean = |column| {
                let Bucket { seconds, joules } =
                    sum(&buckets[edge(column)..edge(column + 1).max(edge(column) + 1)]);
                (seconds > 0.0).then(|| joules / seconds)
            };
            (subject, (0..count).map(mean).collect())
        })
    }
}

fn sum(buckets: &[Bucket]) -> Bucket {
    Bucket {
        seconds: buckets.iter().map(|bucket| bucket.seconds).sum(),
        joules: buckets.iter().map(|bucket| bucket.joules).sum(),
    }
}
