//! Tells the rows of jobs from those of steps, and gives the steps to a run whose own row has no energy.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use anyhow::{bail, ensure};
use compact_str::format_compact;

use super::layout::{Column, Layout};
use super::run::{Run, RunStep};
use super::values::without_zero_decimals;
use crate::input::numbers::ungrouped;

pub struct Runs<F> {
    take: F,
    /// A run until its steps have been read: one with no energy of its own, or with `keeps_rows` any.
    waiting: Option<Run>,
    lacks_energy: bool,
    keeps_rows: bool,
    last_job: String,
    /// Whether a spreadsheet had written the last job's id as `101.0`.
    last_had_decimals: bool,
    hasher: RandomState,
    /// Hashes of the ids of the runs that were passed on with no energy.
    without_energy: HashSet<u64>,
    /// Hashes of the ids of the jobs whose `.extern` row did not follow them, each with that row's line.
    misplaced: HashMap<u64, u64>,
    jobs: u64,
    steps: u64,
    has_rounded: bool,
    /// Whether a run lacks the columns that show whether its energy is possible.
    has_unchecked: bool,
    has_cut_names: bool,
    has_bad_lists: bool,
}

impl<F: FnMut(Run) -> anyhow::Result<()>> Runs<F> {
    pub fn new(take: F, keeps_rows: bool) -> Self {
        Self {
            take,
            waiting: None,
            lacks_energy: false,
            keeps_rows,
            last_job: String::new(),
            last_had_decimals: false,
            hasher: RandomState::new(),
            without_energy: HashSet::new(),
            misplaced: HashMap::new(),
            jobs: 0,
            steps: 0,
            has_rounded: false,
            has_unchecked: false,
            has_cut_names: false,
            has_bad_lists: false,
        }
    }

    pub fn add(&mut self, mut run: Run, layout: &Layout, line: u64) -> anyhow::Result<()> {
        if !layout.has_ids() {
            if is_step_without_id(&run, layout)? {
                let name = if run.name == "extern" { "extern" } else { "batch" };
                return self.add_step(&Run { id: format_compact!("{}.{name}", self.last_job), ..run }, line);
            }
            run.id = format_compact!("line {line}");
        }
        let has_separator = run.id.contains(['.', ',']) && !run.id.contains('[');
        if has_separator {
            match self.id_saved_as_number(&run, layout)? {
                Some(id) => run.id = id.into(),
                None => return self.add_step(&run, line),
            }
        // A spreadsheet turns the step 12.0 into 12, but steps have no user.
        } else if layout.has(&[Column::User]) && run.user.is_empty() && run.id == self.last_job.as_str() {
            return self.add_step(&run, line);
        }
        if layout.delimiter().is_none() {
            ensure!(
                !run.id.ends_with('+') || !run.user.is_empty(),
                "sacct cut the id {} short, so it may be a step's; save the output of `sacct -P`",
                run.id
            );
            self.has_cut_names |=
                [&run.user, &run.account, &run.partition].iter().any(|name| name.ends_with('+'));
        }
        self.pass_on_waiting()?;
        self.jobs += 1;
        self.last_job.replace_range(.., &run.id);
        self.last_had_decimals = has_separator;
        run.number = run.number.or_else(|| run.id.parse().ok());
        self.lacks_energy = run.joules <= Some(0);
        if !self.lacks_energy && !self.keeps_rows {
            return self.pass_on(run);
        }
        self.waiting = Some(run);
        Ok(())
    }

    /// The job's id, if an id such as `101.0` or `12,345` is not a step's, but a job's that was saved as a number.
    fn id_saved_as_number(&self, run: &Run, layout: &Layout) -> anyhow::Result<Option<String>> {
        let whole = without_zero_decimals(&run.id);
        let is_plain = whole.bytes().all(|byte| byte.is_ascii_digit());
        let Some(id) = is_plain.then(|| whole.to_owned()).or_else(|| ungrouped(whole)) else {
            return Ok(None);
        };
        let follows_its_job = run.id.split(['.', ',']).next() == Some(&self.last_job);
        if follows_its_job && !self.last_had_decimals {
            return Ok(None);
        }
        if layout.has(&[Column::User]) {
            return Ok((!run.user.is_empty()).then_some(id));
        }
        ensure!(
            !follows_its_job,
            "{} could be a step or another run of job {id}; add User to sacct's --format",
            run.id
        );
        Ok((is_plain && run.energy_has_decimals).then_some(id))
    }

    fn add_step(&mut self, step: &Run, line: u64) -> anyhow::Result<()> {
        self.steps += 1;
        let (job, name) = step.id.split_once('.').unwrap_or((&step.id, "0"));
        if let Some(run) = self.waiting.as_mut().filter(|_| self.keeps_rows && job == self.last_job) {
            run.step_rows.push(step.clone());
        }
        let Some(joules @ 1..) = step.joules else { return Ok(()) };
        // Fixed columns cut the name short, as in `1234567.ext+`.
        let is_extern = name
            .strip_suffix('+')
            .map_or(name == "extern", |start| !start.is_empty() && "extern".starts_with(start));
        if job != self.last_job {
            if is_extern {
                self.misplaced.entry(self.hasher.hash_one(job)).or_insert(line);
            }
            return Ok(());
        }
        let Some(run) = self.waiting.as_mut().filter(|_| self.lacks_energy) else { return Ok(()) };
        if is_extern {
            ensure!(
                run.joules <= Some(0) || run.joules == step.joules,
                "job {job} has a second .extern row; keep the rows in sacct's order"
            );
            (run.joules, run.is_rounded) = (step.joules, step.is_rounded);
        } else {
            run.steps.push(RunStep { name: name.into(), seconds: step.seconds, joules });
        }
        Ok(())
    }

    fn pass_on_waiting(&mut self) -> anyhow::Result<()> {
        self.waiting.take().map_or(Ok(()), |run| self.pass_on(run))
    }

    fn pass_on(&mut self, run: Run) -> anyhow::Result<()> {
        if run.joules <= Some(0) && !run.never_started && !run.is_resizing() {
            self.without_energy.insert(self.hasher.hash_one(&*run.id));
        }
        self.has_rounded |= run.is_rounded;
        self.has_bad_lists |= run.has_bad_list;
        self.has_unchecked |= run.joules > Some(0) && (run.held_seconds().is_none() || run.nodes.is_none());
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
            (self.has_rounded, "some energies are rounded; ConsumedEnergyRaw, as sacct prints it, is exact"),
            (
                self.has_unchecked,
                "without ElapsedRaw and NNodes, only the grossest impossible records are found",
            ),
            (
                self.has_cut_names,
                "sacct cut some names short, and those that begin alike are merged; use `sacct -P`",
            ),
            (
                self.has_bad_lists,
                "some lists of nodes are malformed or cut short, so those jobs' nodes are unknown",
            ),
            (
                self.steps == 0 && !self.without_energy.is_empty(),
                "it has no steps, and Slurm keeps the energy of a requeued or cancelled run only in its .extern step; save it without -X",
            ),
        ];
        Ok(notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()).collect())
    }
}

/// sacct gives a step no user and no partition.
fn is_step_without_id(run: &Run, layout: &Layout) -> anyhow::Result<bool> {
    let columns = [(Column::User, &run.user), (Column::Partition, &run.partition)];
    let mut shown = columns.iter().filter(|(column, _)| layout.has(&[*column])).peekable();
    ensure!(
        shown.peek().is_some() || !["batch", "extern"].contains(&run.name.as_str()),
        "this looks like a step, and steps cannot be told from jobs; add JobID to sacct's --format"
    );
    Ok(shown.peek().is_some() && shown.all(|(_, text)| text.is_empty()))
}
