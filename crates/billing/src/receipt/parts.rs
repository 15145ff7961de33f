//! What sacct says of a job's steps and tasks, and of what it was given.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::LEAST_TIMED_SECONDS;
use crate::run_energy::{DEFAULT_MAX_WATTS, own_joules};
use crate::slurm::sacct::Run;

/// A step, or a task of an array.
#[derive(Clone, Debug, Default, Serialize)]
pub struct PartUse {
    pub id: String,
    pub name: String,
    pub state: String,
    pub seconds: u64,
    pub joules: Option<u64>,
}

/// What a job was given, for the time that it ran.
#[derive(Debug, Default)]
pub struct Resources {
    pub clusters: BTreeSet<String>,
    /// As the site's accounts name them, such as `a100`.
    pub gpu_models: BTreeSet<String>,
    pub node_hours: f64,
    pub cpu_hours: f64,
    pub gpu_hours: f64,
}

impl PartUse {
    fn of(row: &Run, joules: Option<u64>) -> Self {
        let [id, name, state] = [&row.id, &row.name, &row.state].map(ToString::to_string);
        Self { id, name, state, seconds: row.elapsed_seconds().unwrap_or(0), joules }
    }

    pub fn mean_watts(&self) -> Option<f64> {
        self.joules
            .filter(|_| self.seconds >= LEAST_TIMED_SECONDS)
            .map(|joules| joules as f64 / self.seconds as f64)
    }

    /// Whether it is a step that lasts as long as its job, and so overlaps all others.
    pub fn spans_job(&self) -> bool {
        [".batch", ".extern", ".interactive"].iter().any(|name| self.id.ends_with(name))
    }
}

pub fn steps(runs: &[Run]) -> Vec<PartUse> {
    let rows = runs.iter().flat_map(|run| &run.step_rows);
    rows.map(|step| PartUse::of(step, own_joules(step, DEFAULT_MAX_WATTS).ok())).collect()
}

/// The tasks among `runs`, each of which used `joules`. One that was requeued is summed.
pub fn tasks(runs: &[Run], joules: &[Option<u64>]) -> Vec<PartUse> {
    let mut tasks = BTreeMap::<_, PartUse>::new();
    for (run, &joules) in
        runs.iter().zip(joules).filter(|(run, _)| run.id.contains('_') && run.step_name().is_none())
    {
        let (mut task, key) = (PartUse::of(run, joules), (run.id.len(), &run.id));
        if let Some(earlier) = tasks.get(&key) {
            task.seconds = task.seconds.saturating_add(earlier.seconds);
            task.joules = joules.into_iter().chain(earlier.joules).reduce(u64::saturating_add);
        }
        tasks.insert(key, task);
    }
    let mut tasks = Vec::from_iter(tasks.into_values());
    tasks.sort_by_key(|task| Reverse(task.joules));
    tasks
}

impl Resources {
    pub(super) fn of(runs: &[Run]) -> Self {
        let mut all = Self::default();
        for row in runs.iter().flat_map(|run| run.earlier_rows().iter().chain([run])) {
            let hours =
                |count: Option<u64>| count.unwrap_or(0) as f64 * row.seconds.unwrap_or(0) as f64 / 3600.0;
            all.node_hours += hours(row.nodes.or_else(|| Some(row.node_names().len() as u64)));
            all.cpu_hours += hours(row.cpus);
            all.gpu_hours += hours(row.gpus);
            all.clusters.extend((!row.cluster.is_empty()).then(|| row.cluster.to_string()));
            all.gpu_models.extend(row.gpu_models.iter().cloned());
        }
        all
    }
}
