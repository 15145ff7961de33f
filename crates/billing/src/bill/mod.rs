//! A bill: the energy, carbon and cost of the runs in a period, summed into rows.
//!
//! It keeps almost nothing of each run, so its memory hardly grows with their number.

mod groups;
mod largest;
mod repeats;
mod sharing;
mod sum;
mod summary;
mod terms;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::Context;
use jiff::Timestamp;

use self::groups::Groups;
pub use self::groups::{BillRow, By, Label, TakeRow};
pub use self::largest::{Kept, Largest};
use self::repeats::Repeats;
use self::sharing::Sharing;
pub use self::sum::Sum;
pub use self::summary::{BillSummary, Details, Examples, Reconciliation};
pub use self::terms::{BillTerms, Cluster};
use crate::pricing::{Portion, Portions, PricedEnergy, Pricing, UsagePart};
use crate::records::{RecordedRun, RunRecords};
use crate::run_energy::{FigureSource, NoEnergy, run_energy};
use crate::slurm::sacct::Run;
use crate::time::BillingPeriod;

/// How many jobs a statement lists.
const LARGEST_JOBS: usize = 15;

pub struct Bill<'a> {
    terms: &'a BillTerms,
    cluster: &'a Cluster,
    pricing: Pricing<'a>,
    records: Option<RunRecords<'a>>,
    labels: Vec<Label>,
    groups: Groups,
    repeats: Repeats,
    sharing: Sharing,
    /// They are billed last, because a later file may have the finished run.
    running: Vec<Run>,
    /// For each account that has come so far, whether it is billed.
    billed_accounts: HashMap<String, bool>,
    /// From the first start to the last end of the billed runs.
    extent: Option<Range<Timestamp>>,
    /// The billed joules that were used outside the period.
    outside_joules: u64,
    /// What the records hold of the billed runs in the period.
    claimed_joules: f64,
    idle_gpus: HashMap<String, PricedEnergy>,
    summary: BillSummary,
}

impl<'a> Bill<'a> {
    pub fn new(terms: &'a BillTerms, cluster: &'a Cluster) -> Self {
        let details = || Details { days: BTreeMap::new(), largest_jobs: Largest::new(LARGEST_JOBS, false) };
        Self {
            terms,
            cluster,
            pricing: terms.pricing(),
            records: cluster.records.as_ref().map(|dir| RunRecords::new(dir, terms.pricing(), None)),
            labels: Label::all(&terms.by),
            groups: Groups::new(&terms.by),
            repeats: Repeats::default(),
            sharing: Sharing::default(),
            running: Vec::new(),
            billed_accounts: HashMap::new(),
            extent: None,
            outside_joules: 0,
            claimed_joules: 0.0,
            idle_gpus: HashMap::new(),
            summary: BillSummary { details: terms.has_details.then(details), ..BillSummary::default() },
        }
    }

    /// Bills `run` if the terms include it. In a bill by job, its rows go to `take_row` at once.
    pub fn add(&mut self, run: &Run, take_row: TakeRow) -> anyhow::Result<()> {
        if run.never_started && run.joules <= Some(0) {
            return Ok(());
        }
        if run.is_running == Some(true) {
            // Its finished steps do not show what it has used in the period.
            self.running.push(Run { steps: Vec::new(), ..run.clone() });
            return Ok(());
        }
        self.bill(run, take_row)
    }

    /// Gives the remaining rows to `take_row`. `now` is set if the runs came straight from sacct.
    pub fn finish(mut self, now: Option<Timestamp>, take_row: TakeRow) -> anyhow::Result<BillSummary> {
        for mut run in std::mem::take(&mut self.running) {
            run.end = now.or(run.end).max(run.start);
            if !self.repeats.has_seen(&run) {
                self.bill(&run, take_row)?;
            }
        }
        let reconciliation = self.reconciliation();
        let mut idle_gpus = Vec::from_iter(self.idle_gpus);
        idle_gpus.sort_by(|one, other| (other.1.joules, &one.0).cmp(&(one.1.joules, &other.0)));
        let has_jobs = |name: &&String| {
            self.terms.tree.is_some()
                || self.billed_accounts.keys().any(|seen| seen.eq_ignore_ascii_case(name))
        };
        let mut summary = BillSummary {
            reconciliation,
            idle_gpus,
            repeats: self.repeats.count,
            idle_accounts: self.terms.accounts.iter().filter(|name| !has_jobs(name)).cloned().collect(),
            record_problems: self.records.map(|records| records.problems.messages()).unwrap_or_default(),
            ..self.summary
        };
        summary.details.iter_mut().for_each(|details| details.largest_jobs.trim());
        drop(self.repeats);
        self.groups.finish(self.terms.tree.as_ref(), take_row)?;
        Ok(summary)
    }

    fn bill(&mut self, run: &Run, take_row: TakeRow) -> anyhow::Result<()> {
        let is_in_period = self.is_in_period(run);
        if !(is_in_period && self.has_wanted_owner(run)) {
            if is_in_period {
                // Discard this run's records. They were loaded with the others, and would stay in memory.
                self.take_records(run);
            }
            self.note_sharing(run, false, &[]);
            return Ok(());
        }
        if !self.repeats.is_new(run, run.joules > Some(0) || !run.steps.is_empty()) {
            return Ok(());
        }
        let last_row = self.last_row_alone(run);
        let recorded = self.take_records(run).unwrap_or_else(|| {
            self.summary.unmatched.add(&run.id);
            RecordedRun::default()
        });
        let energy = run_energy(run, &recorded, self.terms.max_watts);
        let parts = if energy.is_ok() { recorded.parts() } else { Vec::new() };
        match energy.map(|energy| energy.source) {
            Ok(FigureSource::Slurm) => {}
            Ok(FigureSource::Records) => {
                self.repeats.note_energy(run);
                self.summary.from_records.add(&run.id);
            }
            Ok(FigureSource::Steps) => self.summary.from_steps.add(&run.id),
            Err(NoEnergy::Impossible) => self.summary.impossible.add(&run.id),
            Err(NoEnergy::Missing) if self.terms.prorate && run.is_running == Some(true) => {
                self.summary.unfinished.add(&run.id);
            }
            Err(NoEnergy::Missing) => {}
        }
        if energy.is_ok() {
            self.note_sharing(run, true, &parts);
        }
        let joules = energy.map_or(0, |energy| energy.joules);
        let portions =
            self.price(run, joules, &parts, last_row).with_context(|| format!("job {}", run.id))?;
        self.add_to_rows(run, energy.err(), &portions, take_row)?;
        self.add_to_summary(run, energy.err(), &portions);
        Ok(())
    }

    fn is_in_period(&self, run: &Run) -> bool {
        let period = self.terms.period;
        match (self.terms.prorate, run.is_running) {
            _ if period == BillingPeriod::default() => true,
            (true, _) => run.span().is_some_and(|span| period.overlaps(&span)),
            (false, Some(true)) => false,
            (false, _) => run.end.is_some_and(|end| period.contains(end)),
        }
    }

    fn has_wanted_owner(&mut self, run: &Run) -> bool {
        let BillTerms { users, accounts, tree, .. } = self.terms;
        if !users.is_empty() && !users.iter().any(|name| run.user == name) {
            return false;
        }
        accounts.is_empty()
            || self.billed_accounts.get(&*run.account).copied().unwrap_or_else(|| {
                let is_billed = match tree {
                    Some(tree) => !tree.path(&run.account).is_empty(),
                    None => accounts.iter().any(|name| name.eq_ignore_ascii_case(&run.account)),
                };
                *self.billed_accounts.entry(run.account.to_string()).or_insert(is_billed)
            })
    }

    fn records_for(&mut self, run: &Run) -> Option<&mut RunRecords<'a>> {
        let is_local = run.cluster.is_empty()
            || self.cluster.name.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(&run.cluster));
        // Without --prorate, a running job is not billed yet, so leave its records.
        let is_due = self.terms.prorate || run.is_running != Some(true);
        self.records.as_mut().filter(|_| is_local && is_due)
    }

    /// `None` if the input lacks what is needed to find them.
    fn take_records(&mut self, run: &Run) -> Option<RecordedRun> {
        self.records_for(run).map_or(Some(RecordedRun::default()), |records| records.take(run))
    }

    /// A later period's bill has only the last row of a resized job. This gives the joules and parts that it prorates.
    fn last_row_alone(&mut self, run: &Run) -> Option<(u64, Vec<UsagePart>)> {
        let [_, row] = run.resized_rows.as_deref().filter(|_| self.terms.prorate)?;
        let max_watts = self.terms.max_watts;
        let figures = |recorded: &RecordedRun| {
            run_energy(row, recorded, max_watts)
                .map_or((0, Vec::new()), |energy| (energy.joules, recorded.parts()))
        };
        Some(match self.records_for(row) {
            Some(records) => records.peek(row, figures),
            None => figures(&RecordedRun::default()),
        })
    }

    /// The records show how a run was charged. For a run that has none, the present setting is assumed.
    fn note_sharing(&mut self, run: &Run, is_billed: bool, parts: &[UsagePart]) {
        if parts.iter().any(|part| part.usage.is_overcharged) {
            self.summary.overcharged.add(&run.id);
        }
        if !self.cluster.has_shares {
            self.sharing.add(run, is_billed && parts.is_empty(), |id| self.summary.sharing.add(id));
        }
    }

    /// Prices the run, and adds it to the figures of the reconciliation.
    fn price(
        &mut self,
        run: &Run,
        joules: u64,
        parts: &[UsagePart],
        last_row: Option<(u64, Vec<UsagePart>)>,
    ) -> anyhow::Result<Portions> {
        let Some(span) = (if self.terms.prorate { run.span() } else { run.whole_span() }) else {
            let day = run.end.and_then(|end| self.pricing.calendar.day(end));
            return Ok(Portions::from_elem(
                Portion { day, amounts: PricedEnergy { joules, ..PricedEnergy::default() } },
                1,
            ));
        };
        let priced = match last_row {
            None => self.pricing.price(joules, &span, parts)?,
            // Spread it as a later bill will. What that bill cannot find is billed at the change of size.
            Some((found, found_parts)) => {
                let found = found.min(joules);
                let mut priced = self.pricing.price(joules - found, &(span.start..span.start), &[])?;
                priced.portions.extend(self.pricing.price(found, &span, &found_parts)?.portions);
                priced
            }
        };
        self.outside_joules = self.outside_joules.saturating_add(priced.outside_joules);
        let inside = parts.iter().filter(|part| self.terms.period.contains(part.span.start));
        self.claimed_joules += inside.map(|part| part.usage.joules).sum::<f64>();
        let extent = self.extent.get_or_insert(span.clone());
        *extent = extent.start.min(span.start)..extent.end.max(span.end);
        Ok(priced.portions)
    }

    /// The run counts once in each row in which it has a portion.
    fn add_to_rows(
        &mut self,
        run: &Run,
        lacks: Option<NoEnergy>,
        portions: &[Portion],
        take_row: TakeRow,
    ) -> anyhow::Result<()> {
        let by = &self.terms.by;
        let date = |portion: &Portion| match (by.contains(&By::Day), by.contains(&By::Month)) {
            (false, true) => portion.day.map(|day| day.first_of_month()),
            (by_day, _) => portion.day.filter(|_| by_day),
        };
        let key = (!by.contains(&By::Job)).then(|| self.groups.key(run));
        for portions in portions.chunk_by(|one, next| date(one) == date(next)) {
            let (date, sum) = (
                date(&portions[0]),
                Sum::of_run(lacks, portions.iter().map(|portion| portion.amounts).sum()),
            );
            match key {
                Some(key) => self.groups.add(key.on(date), sum),
                None => {
                    let dates = [By::Day, By::Month].map(|of| of.date(date));
                    let labels: Vec<_> = self.labels.iter().map(|label| label.text(run, &dates)).collect();
                    take_row(&BillRow { labels: &labels, above: &[], sum: &sum })?;
                }
            }
        }
        Ok(())
    }

    fn add_to_summary(&mut self, run: &Run, lacks: Option<NoEnergy>, portions: &[Portion]) {
        let whole = Sum::of_run(lacks, portions.iter().map(|portion| portion.amounts).sum());
        self.summary.total += whole;
        let idle_gpu_joules = whole.amounts.breakdown.map_or(0.0, |breakdown| breakdown.idle_gpu_joules);
        if idle_gpu_joules >= 1.0 {
            // At rates that vary, idle energy is priced at the run's mean.
            let charge = whole.amounts.charge.scaled(idle_gpu_joules / whole.amounts.joules.max(1) as f64);
            let amounts = PricedEnergy { joules: idle_gpu_joules.round() as u64, charge, breakdown: None };
            *self.idle_gpus.entry(self.terms.gpu_owner().text(run).to_owned()).or_default() += amounts;
        }
        if let Some(details) = self.summary.details.as_mut().filter(|_| whole.jobs > 0) {
            for (day, amounts) in portions.iter().filter_map(|portion| Some((portion.day?, portion.amounts)))
            {
                *details.days.entry(day).or_default() += amounts;
            }
            let labels: [&str; 4] = [&run.id, &run.name, &run.user, &run.account];
            details.largest_jobs.offer(&BillRow { labels: &labels, above: &[], sum: &whole });
        }
    }

    fn reconciliation(&mut self) -> Option<Reconciliation> {
        let (period, extent) = (self.terms.period, self.extent.as_ref());
        let since = period.since.or(extent.map(|extent| extent.start))?;
        let until = period.until.or(extent.map(|extent| extent.end))?;
        let (nodes, span) = self.records.as_mut()?.node_sums(&(since..until.max(since)))?;
        let billed = self.summary.total.amounts.joules;
        Some(Reconciliation::new(span, &nodes, billed, self.outside_joules, self.claimed_joules))
    }
}
