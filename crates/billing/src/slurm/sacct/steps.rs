//! Tells the rows of jobs from those of steps, and gives a run with no energy that of its `.extern` row.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use anyhow::{bail, ensure};

use super::layout::{Column, Layout};
use super::record::Record;
use super::values::without_zero_decimals;
use crate::tool::quantity::ungrouped;

pub struct Jobs<F> {
    take: F,
    /// A run with no energy of its own, until its steps have been read.
    waiting: Option<Record<'static>>,
    last_job: String,
    /// Whether a spreadsheet had written the last job's id as `101.0`.
    last_had_decimals: bool,
    hasher: RandomState,
    /// The ids of the runs that were passed on with no energy, hashed.
    without_energy: HashSet<u64>,
    /// The same for `.extern` rows that did not follow their job, each with its line.
    misplaced: HashMap<u64, u64>,
    jobs: u64,
    steps: u64,
    rounded: bool,
    unbounded: bool,
    cut_names: bool,
}

impl<F: FnMut(&Record) -> anyhow::Result<()>> Jobs<F> {
    pub fn new(take: F) -> Self {
        Self {
            take,
            waiting: None,
            last_job: String::new(),
            last_had_decimals: false,
            hasher: RandomState::new(),
            without_energy: HashSet::new(),
            misplaced: HashMap::new(),
            jobs: 0,
            steps: 0,
            rounded: false,
            unbounded: false,
            cut_names: false,
        }
    }

    pub fn add(&mut self, mut record: Record, layout: &Layout, line: u64) -> anyhow::Result<()> {
        let has_separator = record.id.contains(['.', ',']) && !record.id.contains('[');
        if has_separator {
            match self.job_in_disguise(&record, layout)? {
                Some(id) => record.id = id.into(),
                None => return self.add_step(&record, line),
            }
        // A spreadsheet turns the step 12.0 into 12, but steps have no user.
        } else if layout.has(&[Column::User]) && record.user.is_empty() && record.id == self.last_job {
            return self.add_step(&record, line);
        }
        if layout.delimiter().is_none() {
            ensure!(
                !record.id.ends_with('+') || !record.user.is_empty(),
                "sacct cut the id {} short, so it may be a step's; save the output of `sacct -P`",
                record.id
            );
            self.cut_names |=
                [&record.user, &record.account, &record.partition].iter().any(|name| name.ends_with('+'));
        }
        self.pass_on_waiting()?;
        self.jobs += 1;
        self.last_job.replace_range(.., &record.id);
        self.last_had_decimals = has_separator;
        record.number = record.number.or_else(|| record.id.parse().ok());
        if record.joules > Some(0) {
            return self.pass_on(&record);
        }
        self.waiting = Some(record.into_owned());
        Ok(())
    }

    /// The job's id, if one such as `101.0` or `12,345` is a job's that was saved as a number.
    fn job_in_disguise(&self, record: &Record, layout: &Layout) -> anyhow::Result<Option<String>> {
        let whole = without_zero_decimals(&record.id);
        let is_plain = whole.bytes().all(|byte| byte.is_ascii_digit());
        let Some(id) = is_plain.then(|| whole.to_owned()).or_else(|| ungrouped(whole)) else {
            return Ok(None);
        };
        let follows_its_job = record.id.split(['.', ',']).next() == Some(&self.last_job);
        if follows_its_job && !self.last_had_decimals {
            return Ok(None);
        }
        if layout.has(&[Column::User]) {
            return Ok((!record.user.is_empty()).then_some(id));
        }
        ensure!(
            !follows_its_job,
            "{} could be a step or another run of job {id}; add User to sacct's --format",
            record.id
        );
        Ok((is_plain && record.energy_has_decimals).then_some(id))
    }

    fn add_step(&mut self, step: &Record, line: u64) -> anyhow::Result<()> {
        self.steps += 1;
        let Some((job, name)) = step.id.split_once('.') else { return Ok(()) };
        // Fixed columns cut the name short, as in `1234567.ext+`.
        let is_extern = name
            .strip_suffix('+')
            .map_or(name == "extern", |start| !start.is_empty() && "extern".starts_with(start));
        if !is_extern || step.joules <= Some(0) {
            return Ok(());
        }
        if job != self.last_job {
            self.misplaced.entry(self.hasher.hash_one(job)).or_insert(line);
        } else if let Some(run) = self.waiting.as_mut() {
            ensure!(
                run.joules <= Some(0) || run.joules == step.joules,
                "job {job} has a second .extern row; keep the rows in sacct's order"
            );
            (run.joules, run.rounded) = (step.joules, step.rounded);
        }
        Ok(())
    }

    fn pass_on_waiting(&mut self) -> anyhow::Result<()> {
        let Some(run) = self.waiting.take() else { return Ok(()) };
        if run.joules <= Some(0) {
            if run.never_started {
                return Ok(());
            }
            self.without_energy.insert(self.hasher.hash_one(&*run.id));
        }
        self.pass_on(&run)
    }

    fn pass_on(&mut self, run: &Record) -> anyhow::Result<()> {
        self.rounded |= run.rounded;
        self.unbounded |= run.joules > Some(0) && (run.held_seconds().is_none() || run.nodes.is_none());
        (self.take)(run)
    }

    /// Returns what the user should know about the input.
    pub fn finish(mut self) -> anyhow::Result<Vec<String>> {
        self.pass_on_waiting()?;
        ensure!(self.jobs > 0 || self.steps == 0, "there are steps but no jobs; keep the jobs' own rows");
        let needed = self.misplaced.iter().filter(|(job, _)| self.without_energy.contains(job));
        if let Some(line) = needed.map(|(_, line)| line).min() {
            bail!(
                "line {line}: this .extern row has its job's energy, but does not follow it; keep the rows in sacct's order"
            );
        }
        let notes = [
            (self.rounded, "some energies are rounded; ConsumedEnergyRaw, as sacct prints it, is exact"),
            (self.unbounded, "without ElapsedRaw and NNodes, only the grossest impossible records are found"),
            (
                self.cut_names,
                "sacct cut some names short, and those that begin alike are merged; use `sacct -P`",
            ),
            (
                self.steps == 0 && !self.without_energy.is_empty(),
                "it has no steps, and Slurm keeps the energy of a requeued or cancelled run only in its .extern step; save it without -X",
            ),
        ];
        Ok(notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()).collect())
    }
}
