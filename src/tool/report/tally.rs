//! Which records count, and their sums.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use super::sacct::Record;

/// Slurm's NO_VAL and INFINITE, which some plugins leak into the accounts as joules.
const SLURMS_UNKNOWNS: [u64; 2] = [0xffff_fffe, 0xffff_ffff];
/// More than the largest supercomputer uses in a year.
const MOST_JOULES: f64 = 1e15;
/// Other plugins may charge a job for up to one of their periods outside its run.
const SLACK_SECONDS: f64 = 30.0;

/// What a job's record says of its energy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Energy {
    Joules(u64),
    /// Slurm records 0, or nothing, where no meter was read.
    Missing,
    /// More than the job's nodes can have used in its time.
    Impossible,
}

impl Energy {
    pub fn of(job: &Record, max_watts: f64) -> Self {
        let Some(joules @ 1..) = job.joules else { return Self::Missing };
        let most = job.nodes.zip(job.seconds).map_or(MOST_JOULES, |(nodes, seconds)| {
            MOST_JOULES.min(max_watts * nodes.max(1) as f64 * (seconds as f64 + SLACK_SECONDS))
        });
        if joules as f64 > most || SLURMS_UNKNOWNS.contains(&joules) {
            Self::Impossible
        } else {
            Self::Joules(joules)
        }
    }
}

/// The energy of some jobs. Those without a usable figure are counted apart.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sum {
    pub jobs: u64,
    joules: u64,
    pub missing: u64,
    pub impossible: u64,
}

impl Sum {
    pub fn of(energy: Energy) -> Self {
        match energy {
            Energy::Joules(joules) => Self { jobs: 1, joules, ..Self::default() },
            Energy::Missing => Self { missing: 1, ..Self::default() },
            Energy::Impossible => Self { impossible: 1, ..Self::default() },
        }
    }

    pub fn add(&mut self, other: Self) {
        self.jobs += other.jobs;
        self.joules = self.joules.saturating_add(other.joules);
        self.missing += other.missing;
        self.impossible += other.impossible;
    }

    /// Unknown, and not 0, if no job has a figure.
    pub fn joules(&self) -> Option<u64> {
        (self.jobs > 0).then_some(self.joules)
    }
}

/// Finds the records that came before, as they do where two exports overlap.
///
/// It keeps 64 bits of each. Among a million records, two differ yet match once in 40 million reports.
#[derive(Default)]
pub struct Repeats {
    hasher: RandomState,
    seen: HashSet<u64>,
    pub count: u64,
}

impl Repeats {
    pub fn is_new(&mut self, job: &Record) -> bool {
        // A requeued job has one id for several runs, and each of them counts.
        let run = (&job.cluster, &job.id, &job.user, &job.start, job.seconds, job.joules);
        let new = self.seen.insert(self.hasher.hash_one(run));
        self.count += u64::from(!new);
        new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn energy(joules: u64, seconds: Option<u64>, nodes: Option<u64>) -> Energy {
        Energy::of(&Record { joules: Some(joules), seconds, nodes, ..Record::default() }, 30_000.0)
    }

    #[test]
    fn what_other_plugins_left_in_the_accounts_is_impossible() {
        assert_eq!(energy(8_600_000_000, Some(20), Some(1)), Energy::Impossible);
        assert_eq!(energy(18_446_744_073_709_499_209, None, None), Energy::Impossible);
        assert_eq!(energy(0xffff_fffe, Some(86_400), Some(100)), Energy::Impossible);
    }

    #[test]
    fn the_same_joules_are_possible_for_a_large_job() {
        assert_eq!(energy(8_600_000_000, Some(86_400), Some(128)), Energy::Joules(8_600_000_000));
        assert_eq!(energy(7, Some(0), Some(1)), Energy::Joules(7));
    }

    #[test]
    fn zero_joules_is_a_missing_figure() {
        assert_eq!(Sum::of(energy(0, Some(60), Some(1))).joules(), None);
    }

    #[test]
    fn another_run_of_a_requeued_job_is_no_repeat() {
        let run = |start: &'static str| Record { id: "7".into(), start: start.into(), ..Record::default() };
        let mut repeats = Repeats::default();
        assert_eq!(["09:00", "10:00", "09:00"].map(|start| repeats.is_new(&run(start))), [true, true, false]);
    }
}
