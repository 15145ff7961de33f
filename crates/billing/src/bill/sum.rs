//! Which records count, and their sums.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::ops::AddAssign;

use foldhash::quality::RandomState;

use super::sacct::Record;
use crate::tool::rates::Charge;

/// Slurm's NO_VAL and INFINITE, which some plugins leak into the accounts as joules.
const SLURMS_UNKNOWNS: [u64; 2] = [0xffff_fffe, 0xffff_ffff];
/// More than the largest supercomputer uses in a year.
const MOST_JOULES: f64 = 1e15;
/// Other plugins may charge a job for up to one of their periods outside its run.
const SLACK_SECONDS: f64 = 30.0;

/// What a job's record says of its energy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RunEnergy {
    Joules(u64),
    /// Slurm records 0, or nothing, where no meter was read.
    Missing,
    /// More than the job's nodes can have used in its time.
    Impossible,
}

impl RunEnergy {
    pub fn of(job: &Record, max_watts: f64) -> Self {
        let Some(joules @ 1..) = job.joules else { return Self::Missing };
        let most = job.nodes.zip(job.held_seconds()).map_or(MOST_JOULES, |(nodes, seconds)| {
            MOST_JOULES.min(max_watts * nodes.max(1) as f64 * (seconds as f64 + SLACK_SECONDS))
        });
        if joules as f64 > most || SLURMS_UNKNOWNS.contains(&joules) {
            Self::Impossible
        } else {
            Self::Joules(joules)
        }
    }
}

/// What only the records tell of some energy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Recorded {
    pub estimated_joules: f64,
    pub idle_gpu_joules: f64,
}

/// Some energy, and what is known of it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Amounts {
    pub joules: u64,
    /// Only rates that vary over time are summed here. [`Rates::settle`](crate::tool::rates::Rates::settle) applies the others.
    pub charge: Charge,
    pub recorded: Option<Recorded>,
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, more: Self) {
        self.joules = self.joules.saturating_add(more.joules);
        self.charge += more.charge;
        if let Some(more) = more.recorded {
            let recorded = self.recorded.get_or_insert_default();
            recorded.estimated_joules += more.estimated_joules;
            recorded.idle_gpu_joules += more.idle_gpu_joules;
        }
    }
}

/// The energy of some jobs. Those without a usable figure are counted apart.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sum {
    pub jobs: u32,
    pub missing: u32,
    pub impossible: u32,
    pub amounts: Amounts,
}

impl Sum {
    /// One job whose record has `energy`, of which `amounts` are billed.
    pub fn of(energy: RunEnergy, amounts: Amounts) -> Self {
        match energy {
            RunEnergy::Joules(_) => Self { jobs: 1, amounts, ..Self::default() },
            RunEnergy::Missing => Self { missing: 1, ..Self::default() },
            RunEnergy::Impossible => Self { impossible: 1, ..Self::default() },
        }
    }

    /// Unknown, and not 0, if no job has a figure.
    pub fn joules(&self) -> Option<u64> {
        (self.jobs > 0).then_some(self.amounts.joules)
    }
}

impl AddAssign for Sum {
    fn add_assign(&mut self, more: Self) {
        self.jobs = self.jobs.saturating_add(more.jobs);
        self.missing = self.missing.saturating_add(more.missing);
        self.impossible = self.impossible.saturating_add(more.impossible);
        self.amounts += more.amounts;
    }
}

/// Finds the records that came before, as they do where two exports overlap.
///
/// It keeps 64 bits of each. Among a million records, two differ yet match once in 40 million reports.
#[derive(Default)]
pub struct Repeats {
    hasher: RandomState,
    seen: HashSet<u64, RandomState>,
    pub count: u64,
}

impl Repeats {
    /// A run that came with no energy is new once more if it comes with some.
    pub fn is_new(&mut self, job: &Record, has_energy: bool) -> bool {
        let key = self.key(job);
        let new = if has_energy {
            self.seen.insert(key)
        } else {
            !self.seen.contains(&key) && self.seen.insert(!key)
        };
        self.count += u64::from(!new);
        new
    }

    /// Whether `job` came before, with or without energy.
    pub fn has_seen(&self, job: &Record) -> bool {
        let key = self.key(job);
        self.seen.contains(&key) || self.seen.contains(&!key)
    }

    fn key(&self, job: &Record) -> u64 {
        // A requeued job has one id for several runs. Their starts tell them apart, or else their figures.
        let figures = job.start.is_none().then_some((&job.unread_start, job.seconds, job.joules));
        self.hasher.hash_one((
            &job.cluster,
            &job.id,
            &job.user,
            job.start.map(|start| start.as_second()),
            figures,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn energy(joules: u64, seconds: Option<u64>, nodes: Option<u64>) -> RunEnergy {
        RunEnergy::of(&Record { joules: Some(joules), seconds, nodes, ..Record::default() }, 30_000.0)
    }

    #[test]
    fn what_other_plugins_left_in_the_accounts_is_impossible() {
        assert_eq!(energy(8_600_000_000, Some(20), Some(1)), RunEnergy::Impossible);
        assert_eq!(energy(18_446_744_073_709_499_209, None, None), RunEnergy::Impossible);
        assert_eq!(energy(0xffff_fffe, Some(86_400), Some(100)), RunEnergy::Impossible);
    }

    #[test]
    fn the_same_joules_are_possible_for_a_large_job() {
        assert_eq!(energy(8_600_000_000, Some(86_400), Some(128)), RunEnergy::Joules(8_600_000_000));
        assert_eq!(energy(7, Some(0), Some(1)), RunEnergy::Joules(7));
    }

    #[test]
    fn the_time_of_a_suspension_counts_towards_what_is_possible() {
        let [start, end] = [0, 87_000].map(|second| jiff::Timestamp::from_second(second).ok());
        let job =
            Record { joules: Some(26_100_000), seconds: Some(600), nodes: Some(1), ..Record::default() };
        assert_eq!(RunEnergy::of(&job, 30_000.0), RunEnergy::Impossible);
        for job in [Record { start, end, ..job.clone() }, Record { suspended_seconds: 86_400, ..job }] {
            assert_eq!(RunEnergy::of(&job, 30_000.0), RunEnergy::Joules(26_100_000));
        }
    }

    #[test]
    fn zero_joules_is_a_missing_figure() {
        assert_eq!(Sum::of(energy(0, Some(60), Some(1)), Amounts::default()).joules(), None);
    }

    #[test]
    fn another_run_of_a_requeued_job_is_no_repeat() {
        let run = |start| Record {
            id: "7".into(),
            start: jiff::Timestamp::from_second(start).ok(),
            ..Record::default()
        };
        let mut repeats = Repeats::default();
        assert_eq!([9, 10, 9].map(|start| repeats.is_new(&run(start), true)), [true, true, false]);
    }
}
