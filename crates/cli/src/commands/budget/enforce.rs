//! `--enforce` and `--release`: changes the accounts' limits, and says what was changed.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use jiff::Timestamp;
use sjoule_billing::budget::Standing;
use sjoule_billing::budget::stops::{Event, Stops};
use sjoule_billing::budget::store::{FOLDER, Store};
use sjoule_billing::slurm::command::SHORT_TIMEOUT;
use sjoule_billing::slurm::config::ShownConfig;
use sjoule_billing::slurm::job_limits::JobLimit;

use crate::ui::output;
use crate::{FAILURE, Outcome, SUCCESS};

/// The locked stops, while the budgets of one file are counted.
pub struct Enforcement {
    store: Store,
    stops: Stops,
    file: PathBuf,
}

impl Enforcement {
    pub fn begin(file: &Path) -> anyhow::Result<Self> {
        let (store, stops) = lock()?;
        Ok(Self { file: known_name(file, &stops)?, store, stops })
    }

    /// Stops and releases accounts, and notes that in `limits`. See [`Stops::judge`]. Returns false if a change failed.
    pub fn finish(
        self,
        cluster: Option<&str>,
        standings: &mut [Standing],
        limits: &mut BTreeMap<String, JobLimit>,
        is_whole_file: bool,
        now: Timestamp,
    ) -> anyhow::Result<bool> {
        let Self { mut store, mut stops, file } = self;
        let cluster = cluster.context("the cluster's name is unknown, so nothing is changed; check slurm.conf, and that scontrol answers")?.to_lowercase();
        stops.judge(&cluster, &file, standings, is_whole_file, now);
        let events = stops.apply(&cluster, &mut store)?;
        limits.extend(events.iter().filter_map(|(account, event)| Some((account.clone(), event.limit()?))));
        let is_done = tell(events);
        for (account, other) in stops.held_without(&cluster, standings) {
            let remedy = if *other == file {
                "correct the unknown accounts"
            } else {
                "change that file, and enforce it"
            };
            output::note(format_args!(
                "{account} stays stopped for its budget in {0}; {remedy}, or run `sjoule budget --release --file {0}`",
                other.display()
            ));
        }
        let has_spent = standings.iter().any(Standing::must_stop);
        if has_spent && ShownConfig::of_controller(SHORT_TIMEOUT).enforces_limits() == Some(false) {
            output::note(
                "warning: Slurm ignores GrpJobs, so no job waits; add limits to AccountingStorageEnforce in slurm.conf",
            );
        }
        Ok(is_done)
    }
}

/// Lifts the stops of `file`, or all. Where none was ever made, it needs neither Slurm nor root.
pub fn release(file: Option<&Path>) -> Outcome {
    if !Store::exists(FOLDER.as_ref()) {
        output::note("no account is stopped");
        return Ok(SUCCESS);
    }
    let (mut store, mut stops) = lock()?;
    stops.forget(file.map(|file| known_name(file, &stops)).transpose()?.as_deref());
    let (mut is_done, mut is_idle) = (true, true);
    for cluster in Vec::from_iter(stops.0.keys().cloned()) {
        let events = stops
            .apply(&cluster, &mut store)
            .unwrap_or_else(|error| vec![(format!("the accounts of {cluster}"), Event::Failed(error))]);
        is_idle &= events.is_empty();
        is_done &= tell(events);
    }
    if is_idle {
        output::note("no stop was lifted");
    }
    Ok(if is_done { SUCCESS } else { FAILURE })
}

fn lock() -> anyhow::Result<(Store, Stops)> {
    let store = Store::open(FOLDER.as_ref(), || output::note("waiting for another `sjoule budget` to end"))?;
    let stops = store.load()?;
    Ok((store, stops))
}

/// The name under which `stops` know `file`. A link keeps its own name, because it may lead to a new file each year.
fn known_name(file: &Path, stops: &Stops) -> anyhow::Result<PathBuf> {
    let (absolute, real) = (std::path::absolute(file)?, fs::canonicalize(file).ok());
    absolute.to_str().context("the name of the file of budgets must be UTF-8")?;
    let is_same = |known: &&Path| real.is_some() && fs::canonicalize(known).ok() == real;
    let known = stops.files().find(|known| *known == absolute).or_else(|| stops.files().find(is_same));
    Ok(known.map_or(absolute.clone(), Path::to_owned))
}

/// Returns false if something failed.
fn tell(events: Vec<(String, Event)>) -> bool {
    let shown = |limit: JobLimit| limit.map_or("no GrpJobs".into(), |jobs| format!("GrpJobs={jobs}"));
    let mut is_done = true;
    for (account, event) in events {
        match event {
            Event::Stopped(old) => {
                output::note(format_args!("stopped {account} with GrpJobs=0; it had {}", shown(old)))
            }
            Event::Released(old) => {
                output::note(format_args!("released {account}; it has {} again", shown(old)))
            }
            Event::AlreadyZero => output::note(format_args!(
                "{account} already has GrpJobs=0, which sjoule did not set and will not lift"
            )),
            Event::LeftAlone { old, present } => output::note(format_args!(
                "somebody has given {account} {} since it was stopped, and that is left alone; before the stop it had {}",
                shown(present),
                shown(old)
            )),
            Event::Failed(error) => {
                output::error(format_args!("cannot change {account}: {error:#}; the next run tries again"));
                is_done = false;
            }
        }
    }
    is_done
}
