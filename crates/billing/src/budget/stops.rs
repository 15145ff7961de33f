//! Stops the accounts whose budgets are spent, and puts their own limits back. It does no I/O of its own.
//!
//! An account's old limit is saved before Slurm is changed, and is forgotten only after Slurm shows it again. So the
//! process may be killed at any point, and the next run goes on from there.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sjoule_node::records::unix_seconds;

use super::Standing;
use crate::slurm::job_limits::JobLimit;

const STOPPED: JobLimit = Some(0);

/// The stops, by cluster and account.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stops(pub BTreeMap<String, BTreeMap<String, Stop>>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    /// The account's own `GrpJobs`.
    pub old: JobLimit,
    pub phase: Phase,
    /// The spent budgets, by their file. Without any, the stop is to be lifted.
    pub budgets: BTreeMap<PathBuf, Spent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The old limit has not been read yet. Such a stop is never saved.
    #[serde(skip)]
    New,
    /// Slurm may have the old limit or 0, because a change has not been made or not been confirmed.
    Changing,
    Stopped,
    /// Somebody else has set the limit since, and it is left alone.
    Overridden,
}

/// The highest figure that showed a budget to be spent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spent {
    pub used_kwh: f64,
    #[serde(with = "unix_seconds")]
    pub since: Timestamp,
    /// In Unix seconds.
    pub until: Option<i64>,
}

/// Slurm, and the place where the stops are saved.
pub trait Site {
    /// The limit of each account.
    fn limits(&mut self, cluster: &str) -> anyhow::Result<BTreeMap<String, JobLimit>>;
    fn set_limit(&mut self, cluster: &str, account: &str, limit: JobLimit) -> anyhow::Result<()>;
    /// When it returns, `stops` survive a crash.
    fn save(&mut self, stops: &Stops) -> anyhow::Result<()>;
}

/// What was done to an account, or why nothing was.
#[derive(Debug)]
pub enum Event {
    /// It had this limit.
    Stopped(JobLimit),
    /// It has this limit again.
    Released(JobLimit),
    /// Its budget is spent, and somebody else has set its limit to 0.
    AlreadyZero,
    /// Somebody else has changed its limit since it was stopped.
    LeftAlone {
        old: JobLimit,
        present: JobLimit,
    },
    Failed(anyhow::Error),
}

impl Event {
    /// The limit that the account has now, if that is known.
    pub fn limit(&self) -> Option<JobLimit> {
        match *self {
            Self::Stopped(_) | Self::AlreadyZero => Some(STOPPED),
            Self::Released(present) | Self::LeftAlone { present, .. } => Some(present),
            Self::Failed(_) => None,
        }
    }
}

impl Stops {
    /// Takes over which accounts of `cluster` the budgets in `file` show to be spent, and changes nothing in Slurm yet.
    ///
    /// Use never falls, but a figure can, as when records or old jobs are missing. So a standing is raised to an
    /// earlier figure of its period. An account that has no row keeps its stop unless `is_whole_file`.
    pub fn judge(
        &mut self,
        cluster: &str,
        file: &Path,
        standings: &mut [Standing],
        is_whole_file: bool,
        now: Timestamp,
    ) {
        let stops = self.0.entry(cluster.into()).or_default();
        let listed = BTreeSet::from_iter(standings.iter().map(|standing| standing.budget.account.clone()));
        let mut earlier = BTreeMap::new();
        for (account, stop) in stops.iter_mut() {
            if is_whole_file || listed.contains(account) {
                earlier.extend(stop.budgets.remove(file).map(|spent| (account.clone(), spent)));
            }
            // A file that is no longer enforced must not hold an account for ever.
            stop.budgets.retain(|_, spent| spent.until.is_none_or(|until| now.as_second() < until));
        }
        for standing in standings.iter_mut().filter(|standing| standing.is_current) {
            let (account, since) = (&standing.budget.account, standing.budget.since);
            if let Some(spent) = earlier
                .get(account)
                .filter(|spent| since <= spent.since && spent.used_kwh > standing.used_kwh)
            {
                (standing.used_kwh, standing.is_too_low) = (spent.used_kwh, true);
            }
            if standing.must_stop() {
                let new = Stop { old: None, phase: Phase::New, budgets: BTreeMap::new() };
                let spent = Spent {
                    used_kwh: standing.used_kwh,
                    since,
                    until: standing.budget.until.map(Timestamp::as_second),
                };
                stops.entry(account.clone()).or_insert(new).budgets.insert(file.into(), spent);
            }
        }
    }

    /// The files of the budgets that hold accounts.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.values().flat_map(BTreeMap::values).flat_map(|stop| stop.budgets.keys()).map(PathBuf::as_path)
    }

    /// The stopped accounts of `cluster` that none of `standings` shows to be spent, each with a file that holds it.
    pub fn held_without(&self, cluster: &str, standings: &[Standing]) -> Vec<(&String, &PathBuf)> {
        let spent = BTreeSet::from_iter(
            standings.iter().filter(|standing| standing.must_stop()).map(|standing| &standing.budget.account),
        );
        let held = self
            .0
            .get(cluster)
            .into_iter()
            .flatten()
            .filter(|(account, stop)| stop.phase == Phase::Stopped && !spent.contains(account));
        held.filter_map(|(account, stop)| Some((account, stop.budgets.keys().next()?))).collect()
    }

    /// Drops the budgets of `file`, or all budgets.
    pub fn forget(&mut self, file: Option<&Path>) {
        for stop in self.0.values_mut().flat_map(BTreeMap::values_mut) {
            stop.budgets.retain(|own, _| file.is_some_and(|file| own != file));
        }
    }

    /// Makes Slurm agree with the stops of `cluster`. Returns what happened, by account.
    pub fn apply(&mut self, cluster: &str, site: &mut impl Site) -> anyhow::Result<Vec<(String, Event)>> {
        let Some(stops) = self.0.get_mut(cluster).filter(|stops| !stops.is_empty()) else {
            return Ok(Vec::new());
        };
        let (limits, mut events, mut changes) = (site.limits(cluster)?, Vec::new(), Vec::new());
        // Every cluster has the account root. Without this check, a wrong database would look like deleted accounts.
        ensure!(!limits.is_empty(), "sacctmgr shows no account of the cluster {cluster}");
        stops.retain(|account, stop| {
            // The limit of a deleted account went with it.
            let Some(&present) = limits.get(account) else { return false };
            let (change, event) = stop.compare(present);
            events.extend(event.map(|event| (account.clone(), event)));
            changes.extend(change.map(|limit| (account.clone(), limit)));
            change.is_some() || !stop.budgets.is_empty() && stop.phase != Phase::New
        });
        site.save(self)?;
        if changes.is_empty() {
            return Ok(events);
        }

        let results =
            Vec::from_iter(changes.iter().map(|(account, limit)| site.set_limit(cluster, account, *limit)));
        let (limits, stops) = (site.limits(cluster)?, self.0.entry(cluster.into()).or_default());
        for ((account, limit), result) in changes.into_iter().zip(results) {
            let event = match stops.get_mut(&account) {
                Some(stop) if limits.get(&account) == Some(&limit) && limit == STOPPED => {
                    stop.phase = Phase::Stopped;
                    Event::Stopped(stop.old)
                }
                Some(_) if limits.get(&account) == Some(&limit) => {
                    stops.remove(&account);
                    Event::Released(limit)
                }
                _ => Event::Failed(
                    result.err().unwrap_or_else(|| anyhow!("sacctmgr does not show the new GrpJobs")),
                ),
            };
            events.push((account, event));
        }
        site.save(self)?;
        Ok(events)
    }
}

impl Stop {
    /// Takes note of the account's `present` limit. Returns the limit to set, and what to tell the user.
    fn compare(&mut self, present: JobLimit) -> (Option<JobLimit>, Option<Event>) {
        let is_spent = !self.budgets.is_empty();
        match (self.phase, present) {
            (Phase::New, STOPPED) => (None, Some(Event::AlreadyZero)),
            (Phase::Stopped, Some(1..) | None) | (Phase::Overridden, _) => {
                self.phase = Phase::Overridden;
                (None, Some(Event::LeftAlone { old: self.old, present }))
            }
            (_, STOPPED) if is_spent => {
                self.phase = Phase::Stopped;
                (None, None)
            }
            (_, STOPPED) => {
                self.phase = Phase::Changing;
                (Some(self.old), None)
            }
            (Phase::New | Phase::Changing, _) => {
                (self.old, self.phase) = (present, Phase::Changing);
                (is_spent.then_some(STOPPED), None)
            }
        }
    }
}

#[cfg(test)]
mod tests;
