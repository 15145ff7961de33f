//! What to do about each kind, in Slurm's own terms.

use std::cmp::Reverse;

use sjoule_billing::savings::{Failure, Kind};
use sjoule_node::text::counted;

use super::Found;
use crate::ui::bill::facts;
use crate::ui::quantity::percent;

const POWER_DOWN: &str = "Let Slurm power idle nodes down: set SuspendTime, SuspendProgram and ResumeProgram in slurm.conf. \
    SuspendExcNodes keeps a few ready.";
const PACK: &str = "Some of this is the free part of busy nodes. Fill them first, so that others stay empty: \
    SelectTypeParameters=CR_Pack_Nodes, SchedulerParameters=pack_serial_at_end, and no LLN.";
const ASK_FOR_FEWER: &str = "Ask these users to request only the GPUs that they use, with --gpus or --gres. `sjoule job ID` shows each GPU. \
    Work that needs none belongs in a job of its own, joined with --dependency.";
const LIMIT_GPUS: &str = "Give GPUs a price with TRESBillingWeights, limit interactive jobs with a QOS's MaxWall, \
    and let small jobs share a GPU with gres/shard or MIG.";
pub const TUNE: &str = "A limit on the GPUs' power often saves a tenth of this, for a run that is a few percent longer. \
    Ask these users to find theirs with `sjoule tune`. That needs EnergyGPULimits=yes.";

pub fn of(kind: Kind, found: &Found) -> Vec<String> {
    match kind {
        Kind::IdleNodes => {
            let has_shares = facts::measured(found.caveats.summary)
                .is_some_and(|records| records.sums.shared_joules > 0.0);
            [POWER_DOWN].into_iter().chain(has_shares.then_some(PACK)).map(String::from).collect()
        }
        Kind::IdleGpus => [ASK_FOR_FEWER, LIMIT_GPUS].map(String::from).into(),
        Kind::FailedJobs => {
            let mut failures = Vec::from_iter(&found.failures);
            failures.sort_by_key(|(_, sum)| Reverse(sum.joules()));
            let all: f64 = failures.iter().map(|(_, sum)| sum.amounts.joules as f64).sum();
            let lines = failures.into_iter().map(|(&failure, sum)| {
                let (what, remedy) = of_failure(failure);
                format!(
                    "{} {what}, with {} of this. {remedy}",
                    counted(sum.jobs, "job"),
                    percent(sum.amounts.joules as f64 / all)
                )
            });
            lines.collect()
        }
    }
}

/// What happened, and what helps.
fn of_failure(failure: Failure) -> (&'static str, &'static str) {
    match failure {
        Failure::Failed => (
            "failed",
            "Offer a short partition or QOS for trial runs, and set KillOnBadExit=1, so that a step ends with its first failed task.",
        ),
        Failure::Timeout => (
            "timed out",
            "Their work is lost unless they save it: --signal=B:USR1@300 warns a job in time, and OverTimeLimit lets it finish.",
        ),
        Failure::OutOfMemory => {
            ("ran out of memory", "sacct's MaxRSS shows what to give as --mem. Check DefMemPerCPU too.")
        }
        Failure::NodeFail => (
            "lost a node",
            "Drain bad nodes early with a HealthCheckProgram, and let jobs save their state and use --requeue.",
        ),
    }
}
