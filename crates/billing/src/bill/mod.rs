//! Decides which runs are billed and with what energy, and keeps the sums. Of each job it keeps almost nothing.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::Context;
use jiff::Timestamp;
use jiff::civil::Date;

use super::accounts::Accounts;
use super::groups::{By, Groups, Label, Row};
use super::recorded::{Part, Recorded};
use super::sacct::Record;
use super::sharing::Sharing;
use super::split::{Portion, Split, Splitter};
use super::sum::{Amounts, Repeats, RunEnergy, Sum};
use super::summary::{Reconciliation, Summary};
use super::table::Largest;
use super::{Arguments, Sink};

/// How many jobs a statement lists.
const LARGEST_JOBS: usize = 15;

/// What is known of the site.
pub struct Site<'a> {
    pub cluster: Option<String>,
    /// Whether `EnergyAttribution=share` is set now.
    pub has_shares: bool,
    pub tree: Option<Accounts>,
    pub records: Option<Recorded<'a>>,
}

/// What only a statement shows.
pub struct Details {
    pub days: BTreeMap<Date, Amounts>,
    pub largest_jobs: Largest,
}

pub struct Bill<'a, 's> {
    arguments: &'a Arguments,
    splitter: Splitter<'a>,
    site: Site<'a>,
    labels: Vec<Label>,
    sink: &'s mut Sink<'a>,
    groups: Groups,
    repeats: Repeats,
    sharing: Sharing,
    /// Kept to the end, because a later export may have the finished run.
    running: Vec<Record<'static>>,
    /// Whether each account that has come so far is billed.
    billed_accounts: HashMap<String, bool>,
    /// Kept between jobs for its memory.
    split: Split,
    /// From the first start to the last end of the billed runs.
    extent: Option<Range<Timestamp>>,
    outside_joules: u64,
    /// What the records hold of the billed runs in the period.
    claimed_joules: f64,
    idle_gpus: HashMap<String, Amounts>,
    summary: Summary,
    details: Option<Details>,
}

impl<'a, 's> Bill<'a, 's> {
    pub fn new(
        arguments: &'a Arguments,
        splitter: Splitter<'a>,
        site: Site<'a>,
        sink: &'s mut Sink<'a>,
    ) -> Self {
        let details = || Details { days: BTreeMap::new(), largest_jobs: Largest::new(LARGEST_JOBS, false) };
        Self {
            arguments,
            splitter,
            site,
            labels: Label::all(&arguments.by),
            sink,
            groups: Groups::new(&arguments.by),
            repeats: Repeats::default(),
            sharing: Sharing::default(),
            running: Vec::new(),
            billed_accounts: HashMap::new(),
            split: Split::default(),
            extent: None,
            outside_joules: 0,
            claimed_joules: 0.0,
            idle_gpus: HashMap::new(),
            summary: Summary::default(),
            details: arguments.html.is_some().then(details),
        }
    }

    pub fn add(&mut self, job: &Record) -> anyhow::Result<()> {
        if job.is_running == Some(true) {
            self.running.push(job.clone().into_owned());
            return Ok(());
        }
        self.add_run(job)
    }

    fn add_run(&mut self, job: &Record) -> anyhow::Result<()> {
        let is_wanted = self.is_in_period(job) && self.has_wanted_owner(job);
        if !is_wanted {
            self.note_sharing(job, false, &[]);
            return Ok(());
        }
        let mut energy = RunEnergy::of(job, f64::from(self.arguments.max_watts));
        if !self.repeats.is_new(job, energy != RunEnergy::Missing) {
            return Ok(());
        }
        let parts = self.take_records(job);
        let recorded_joules = parts.iter().map(|part| part.usage.joules).sum::<f64>().round() as u64;
        // Without an end, the run may have gone on. After a change of size, the last row has all the energy.
        let has_ended = job.is_running == Some(false) && !job.is_resized;
        if energy == RunEnergy::Missing
            && recorded_joules > 0
            && (has_ended || self.splitter.prorate && job.is_running == Some(true))
        {
            energy = RunEnergy::Joules(recorded_joules);
            self.repeats.is_new(job, true);
            self.summary.from_records.add(&job.id);
        }
        match energy {
            RunEnergy::Joules(_) => self.note_sharing(job, true, &parts),
            RunEnergy::Impossible => self.summary.impossible.add(&job.id),
            RunEnergy::Missing if self.splitter.prorate && job.is_running == Some(true) => {
                self.summary.unfinished.add(&job.id)
            }
            RunEnergy::Missing => {}
        }
        self.split(job, energy, &parts).with_context(|| format!("job {}", job.id))?;
        self.add_to_sums(job, energy)
    }

    fn is_in_period(&self, job: &Record) -> bool {
        let period = self.splitter.calendar.period;
        match (self.splitter.prorate, job.is_running) {
            _ if period.since.is_none() && period.until.is_none() => true,
            (true, _) => job.span().is_some_and(|span| period.overlaps(&span)),
            (false, Some(true)) => false,
            (false, _) => job.end.is_some_and(|end| period.contains(end)),
        }
    }

    fn has_wanted_owner(&mut self, job: &Record) -> bool {
        let Arguments { user, account, .. } = self.arguments;
        if !user.is_empty() && !user.iter().any(|name| *name == job.user) {
            return false;
        }
        account.is_empty()
            || self.billed_accounts.get(&*job.account).copied().unwrap_or_else(|| {
                let is_billed = match &self.site.tree {
                    Some(tree) => !tree.path(&job.account).is_empty(),
                    None => account.iter().any(|name| name.eq_ignore_ascii_case(&job.account)),
                };
                *self.billed_accounts.entry(job.account.to_string()).or_insert(is_billed)
            })
    }

    fn take_records(&mut self, job: &Record) -> Vec<Part> {
        let is_local = job.cluster.is_empty()
            || self.site.cluster.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(&job.cluster));
        let Some(records) = self.site.records.as_mut().filter(|_| is_local) else { return Vec::new() };
        let Some((number, span)) = job.number.zip(job.span()) else {
            self.summary.unmatched.add(&job.id);
            return Vec::new();
        };
        records.take(number, &span)
    }

    /// The records know how a job was charged. For a job that has none, the present setting must do.
    fn note_sharing(&mut self, job: &Record, is_billed: bool, parts: &[Part]) {
        if parts.iter().any(|part| part.usage.is_overcharged) {
            self.summary.overcharged.add(&job.id);
        }
        if !self.site.has_shares {
            self.sharing.add(job, is_billed && parts.is_empty(), |id| self.summary.sharing.add(id));
        }
    }

    fn split(&mut self, job: &Record, energy: RunEnergy, parts: &[Part]) -> anyhow::Result<()> {
        let (joules, parts) =
            if let RunEnergy::Joules(joules) = energy { (joules, parts) } else { (0, &[][..]) };
        let Some(span) = job.span() else {
            let day = job.end.and_then(|end| self.splitter.calendar.day(end));
            self.split.portions = vec![Portion { day, amounts: Amounts { joules, ..Amounts::default() } }];
            return Ok(());
        };
        self.splitter.split(joules, &span, parts, &mut self.split)?;
        self.outside_joules = self.outside_joules.saturating_add(self.split.outside_joules);
        let inside = parts.iter().filter(|part| self.splitter.calendar.period.contains(part.span.start));
        self.claimed_joules += inside.map(|part| part.usage.joules).sum::<f64>();
        let extent = self.extent.get_or_insert(span.clone());
        *extent = extent.start.min(span.start)..extent.end.max(span.end);
        Ok(())
    }

    /// Adds the job that has just been split to the total and to its rows. It counts once in each.
    fn add_to_sums(&mut self, job: &Record, energy: RunEnergy) -> anyhow::Result<()> {
        let sum_of = |portions: &[Portion]| {
            let mut amounts = Amounts::default();
            portions.iter().for_each(|portion| amounts += portion.amounts);
            Sum::of(energy, amounts)
        };
        let (by, portions) = (&self.arguments.by, &self.split.portions);
        let whole = sum_of(portions);
        self.summary.total += whole;

        let date = |portion: &Portion| match (by.contains(&By::Day), by.contains(&By::Month)) {
            (false, true) => portion.day.map(|day| day.first_of_month()),
            (by_day, _) => portion.day.filter(|_| by_day),
        };
        let key = (!by.contains(&By::Job)).then(|| self.groups.key(job));
        for portions in portions.chunk_by(|one, next| date(one) == date(next)) {
            let (date, sum) = (date(&portions[0]), sum_of(portions));
            match key {
                Some(key) => self.groups.add(key.on(date), sum),
                None => {
                    let dates = [By::Day, By::Month].map(|of| of.date(date));
                    let labels: Vec<_> = self.labels.iter().map(|label| label.text(job, &dates)).collect();
                    self.sink.row(&Row { labels: &labels, above: &[], sum: &sum })?;
                }
            }
        }

        if let Some(idle) =
            whole.amounts.recorded.map(|recorded| recorded.idle_gpu_joules).filter(|&joules| joules >= 1.0)
        {
            // At rates that vary, idle energy is priced at the job's mean.
            let charge = whole.amounts.charge.scaled(idle / whole.amounts.joules.max(1) as f64);
            let amounts = Amounts { joules: idle.round() as u64, charge, recorded: None };
            *self.idle_gpus.entry(self.arguments.owner().text(job).to_owned()).or_default() += amounts;
        }
        if let Some(details) = self.details.as_mut().filter(|_| whole.jobs > 0) {
            for (day, amounts) in portions.iter().filter_map(|portion| Some((portion.day?, portion.amounts)))
            {
                *details.days.entry(day).or_default() += amounts;
            }
            let labels: [&str; 4] = [&job.id, &job.name, &job.user, &job.account];
            details.largest_jobs.offer(&Row { labels: &labels, above: &[], sum: &whole });
        }
        Ok(())
    }

    /// Passes on the rows that are still held. `now` is set if the jobs come straight from sacct.
    pub fn finish(mut self, now: Option<Timestamp>) -> anyhow::Result<(Summary, Option<Details>)> {
        for mut job in std::mem::take(&mut self.running) {
            job.end = now.or(job.end).max(job.start);
            if !self.repeats.has_seen(&job) {
                self.add_run(&job)?;
            }
        }
        self.summary.reconciliation = self.reconciliation();
        self.summary.repeats = self.repeats.count;
        self.summary.idle_gpus = self.idle_gpus.into_iter().collect();
        self.summary.idle_gpus.sort_by(|one, other| (other.1.joules, &one.0).cmp(&(one.1.joules, &other.0)));
        self.summary.record_problems =
            self.site.records.map(|records| records.problems.messages()).unwrap_or_default();
        if self.site.tree.is_none() {
            let has_jobs =
                |name: &&String| self.billed_accounts.keys().any(|seen| seen.eq_ignore_ascii_case(name));
            self.summary.idle_accounts =
                self.arguments.account.iter().filter(|name| !has_jobs(name)).cloned().collect();
        }
        drop(self.repeats);
        self.groups.finish(self.site.tree.as_ref(), |row| self.sink.row(&row))?;
        Ok((self.summary, self.details))
    }

    fn reconciliation(&mut self) -> Option<Reconciliation> {
        let (period, extent) = (self.splitter.calendar.period, self.extent.as_ref());
        let since = period.since.or(extent.map(|extent| extent.start))?;
        let until = period.until.or(extent.map(|extent| extent.end))?;
        let (nodes, span) = self.site.records.as_mut()?.node_sums(&(since..until.max(since)))?;
        Some(Reconciliation::new(
            span,
            &nodes,
            self.summary.total.amounts.joules,
            self.outside_joules,
            self.claimed_joules,
        ))
    }
}
