//! The one rule for the energy of a run. Receipts and bills both use it, so a job has one figure.

use serde::Serialize;

use crate::records::RecordedRun;
use crate::slurm::sacct::Run;

/// A run that averages more than this on each node is impossible, unless the user sets another limit.
pub const DEFAULT_MAX_WATTS: u32 = 30_000;
/// Slurm's NO_VAL and INFINITE, which some plugins leak into the accounts as joules.
const SLURMS_UNKNOWNS: [u64; 2] = [0xffff_fffe, 0xffff_ffff];
/// More than the largest supercomputer uses in a year.
const MOST_JOULES: f64 = 1e15;
/// Other plugins may charge a job for up to one of their periods outside its run.
const SLACK_SECONDS: f64 = 30.0;

/// Where a run's figure comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FigureSource {
    /// The run's own row in sacct, or else its extern step in sacct or sstat.
    Slurm,
    /// The nodes' records.
    Records,
    /// Its other steps in sacct or sstat. They may leave out a part of the run.
    Steps,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RunEnergy {
    pub joules: u64,
    pub source: FigureSource,
    /// If false, the run may have used more than `joules`.
    pub is_complete: bool,
    /// What Slurm has for the run or its steps, if that is possible.
    pub slurm_joules: Option<u64>,
}

/// Why a run has no figure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum NoEnergy {
    /// Slurm has 0, or nothing, where no meter was read.
    Missing,
    /// Slurm has more than the run's nodes can have used in its time.
    Impossible,
}

/// A run's energy is Slurm's figure, which a user can check in sacct. The records take its place where it is
/// missing, zero or impossible, or lacks a node that they have. The steps serve only where both fail.
pub(crate) fn run_energy(run: &Run, recorded: &RecordedRun, max_watts: u32) -> Result<RunEnergy, NoEnergy> {
    let slurm = own_joules(run, max_watts);
    // A saved file without State and End does not show whether the run went on after it was saved.
    let may_be_outdated = run.is_running.is_none();
    let (joules, source) = match slurm {
        Ok(joules) if !lacks_a_node(joules, run, recorded) => (joules, FigureSource::Slurm),
        Err(why) if may_be_outdated => return Err(why),
        Ok(_) | Err(NoEnergy::Impossible) => (recorded.joules(), FigureSource::Records),
        Err(NoEnergy::Missing) => match joules_of_steps(run, max_watts) {
            Some(joules) if joules > recorded.joules() && !recorded.is_complete() => {
                (joules, FigureSource::Steps)
            }
            _ => (recorded.joules(), FigureSource::Records),
        },
    };
    if joules == 0 {
        return Err(slurm.err().unwrap_or(NoEnergy::Missing));
    }
    let is_complete = recorded.is_complete() || (source == FigureSource::Slurm && run.state != "NODE_FAIL");
    Ok(RunEnergy {
        joules,
        source,
        is_complete,
        slurm_joules: slurm.ok().or_else(|| joules_of_steps(run, max_watts)),
    })
}

/// By how many joules Slurm and sound records can differ. A job leaves a node up to a second after Slurm has
/// taken its last figure.
pub(crate) fn usual_difference(run: &Run, recorded: &RecordedRun) -> u64 {
    recorded.joules() / run.elapsed_seconds().or(run.held_seconds()).unwrap_or(0).max(1)
}

/// Slurm's figure in the row of a run or a step.
pub(crate) fn own_joules(row: &Run, max_watts: u32) -> Result<u64, NoEnergy> {
    checked(row.joules.unwrap_or(0), row, max_watts)
}

fn checked(joules: u64, run: &Run, max_watts: u32) -> Result<u64, NoEnergy> {
    let most = run.most_nodes().zip(run.held_seconds()).map_or(MOST_JOULES, |(nodes, seconds)| {
        MOST_JOULES.min(f64::from(max_watts) * nodes.max(1) as f64 * (seconds as f64 + SLACK_SECONDS))
    });
    match joules {
        0 => Err(NoEnergy::Missing),
        _ if joules as f64 > most || SLURMS_UNKNOWNS.contains(&joules) => Err(NoEnergy::Impossible),
        _ => Ok(joules),
    }
}

/// Slurm gives only the total. Assume that it left out a node if the total is below the records by more than
/// half of the smallest node's energy.
fn lacks_a_node(slurm_joules: u64, run: &Run, recorded: &RecordedRun) -> bool {
    let by_node = || recorded.nodes.values().map(|node| node.joules()).filter(|&joules| joules > 0);
    let shortfall = recorded.joules().saturating_sub(slurm_joules);
    by_node().count() > 1
        && by_node().any(|joules| shortfall > joules / 2)
        && shortfall > usual_difference(run, recorded)
}

/// The least that the run has used, by its steps.
fn joules_of_steps(run: &Run, max_watts: u32) -> Option<u64> {
    let possible = || run.steps.iter().filter(|step| checked(step.joules, run, max_watts).is_ok());
    // Steps that run on a node at the same time each count its energy. Only their lengths can rule that out.
    let timed = || possible().filter(|step| step.seconds.is_some());
    let numbered = || timed().filter(|step| step.name.starts_with(|first: char| first.is_ascii_digit()));
    let seconds = numbered().filter_map(|step| step.seconds).fold(0, u64::saturating_add);
    let ran_in_turn = run.held_seconds().is_some_and(|held| seconds <= held);
    let sum = numbered().map(|step| step.joules).reduce(u64::saturating_add).filter(|_| ran_in_turn);
    possible().map(|step| step.joules).max().max(sum.and_then(|sum| checked(sum, run, max_watts).ok()))
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::slurm::sacct::RunStep;

    fn run(joules: u64, seconds: Option<u64>, nodes: Option<u64>) -> Run {
        Run { joules: Some(joules), seconds, nodes, is_running: Some(false), ..Run::default() }
    }

    fn joules(run: &Run) -> Result<u64, NoEnergy> {
        run_energy(run, &RecordedRun::default(), DEFAULT_MAX_WATTS).map(|energy| energy.joules)
    }

    #[test]
    fn what_other_plugins_left_in_the_accounts_is_impossible() {
        assert_eq!(joules(&run(8_600_000_000, Some(20), Some(1))), Err(NoEnergy::Impossible));
        assert_eq!(joules(&run(18_446_744_073_709_499_209, None, None)), Err(NoEnergy::Impossible));
        assert_eq!(joules(&run(0xffff_fffe, Some(86_400), Some(100))), Err(NoEnergy::Impossible));
    }

    #[test]
    fn the_same_joules_are_possible_for_a_large_job() {
        assert_eq!(joules(&run(8_600_000_000, Some(86_400), Some(128))), Ok(8_600_000_000));
        assert_eq!(joules(&run(7, Some(0), Some(1))), Ok(7));
    }

    #[test]
    fn the_time_of_a_suspension_counts_towards_what_is_possible() {
        let [start, end] = [0, 87_000].map(|second| Timestamp::from_second(second).ok());
        let short = run(26_100_000, Some(600), Some(1));
        assert_eq!(joules(&short), Err(NoEnergy::Impossible));
        for run in [Run { start, end, ..short.clone() }, Run { suspended_seconds: 86_400, ..short }] {
            assert_eq!(joules(&run), Ok(26_100_000));
        }
    }

    #[test]
    fn a_run_with_zero_joules_has_only_what_its_steps_prove() {
        let with_steps = |steps: &[(&str, u64, u64)]| {
            let steps = steps.iter().map(|&(name, seconds, joules)| RunStep {
                name: name.into(),
                seconds: Some(seconds),
                joules,
            });
            joules(&Run { steps: steps.collect(), ..run(0, Some(60), Some(1)) })
        };
        assert_eq!(with_steps(&[]), Err(NoEnergy::Missing));
        assert_eq!(with_steps(&[("batch", 60, 50), ("0", 30, 40), ("1", 30, 30)]), Ok(70));
        assert_eq!(with_steps(&[("batch", 60, 50), ("0", 50, 40), ("1", 50, 40)]), Ok(50));
        assert_eq!(with_steps(&[("batch", 60, 0xffff_fffe)]), Err(NoEnergy::Missing));
    }
}
