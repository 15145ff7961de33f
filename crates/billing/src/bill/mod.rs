//! A bill: the energy, carbon and cost of each run in a period. Reports, budgets and savings each sum them in their way.
//!
//! It keeps almost nothing of each run, so its memory hardly grows with their number.

mod groups;
mod input;
mod largest;
mod repeats;
mod resized;
mod sharing;
mod spool;
mod sum;
mod summary;
mod tally;
mod terms;
mod totals;

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{bail, ensure};
use jiff::Timestamp;

pub use self::groups::{BillRow, By, TakeRow};
pub use self::input::{Input, read_runs};
pub use self::largest::{Kept, Largest};
use self::repeats::Repeats;
use self::resized::LastRow;
pub(crate) use self::sharing::Sharing;
pub use self::spool::Spool;
pub use self::sum::Sum;
pub use self::summary::{BillSummary, Hidden, Reconciliation};
pub use self::tally::{Details, Tallied, Tally};
pub use self::terms::{BillTerms, Cluster};
use self::totals::Remarks;
pub use self::totals::{BilledRun, Examples, Remark, Totals};
use crate::pricing::{Portion, Portions, PricedEnergy, PricedRun, Pricing, UsagePart, UsageParts};
use crate::records::{GpuChoice, RecordedRun, RunRecords, TakenGpus};
use crate::run_energy::{FigureSource, NoEnergy, RunEnergy, run_energy};
use crate::slurm::hostlist::MOST_NAMES;
use crate::slurm::sacct::{Resizes, Run};
use crate::time::BillingPeriod;

/// Gets each run that is billed.
pub type TakeRun<'a> = &'a mut dyn FnMut(&BilledRun) -> anyhow::Result<()>;

pub struct Bill<'a> {
    terms: &'a BillTerms,
    cluster: &'a Cluster,
    pricing: Pricing<'a>,
    /// Whether it is an error if rates or records are lacking. Otherwise those figures are unknown.
    is_strict: bool,
    records: Option<RunRecords<'a>>,
    resizes: Resizes,
    repeats: Repeats,
    sharing: Sharing,
    /// They are billed last, because a later file may have the finished run.
    running: Vec<Run>,
    /// For each account that has come so far, whether it is billed.
    billed_accounts: HashMap<String, bool>,
    /// From the first start to the last end of the priced runs.
    extent: Option<Range<Timestamp>>,
    billed_joules: u64,
    /// The billed joules that were used outside the period.
    outside_joules: u64,
    /// What the records hold of the billed runs in the period.
    claimed_joules: f64,
    /// What all users and accounts are billed. It is complete only if the terms have an overhead.
    all_joules: f64,
    summary: BillSummary,
}

impl<'a> Bill<'a> {
    pub fn new(terms: &'a BillTerms, cluster: &'a Cluster) -> Self {
        Self { is_strict: true, ..Self::to_compare(terms, cluster, terms.period) }
    }

    /// The same bill for another `period`.
    pub fn to_compare(terms: &'a BillTerms, cluster: &'a Cluster, period: BillingPeriod) -> Self {
        Self {
            terms,
            cluster,
            pricing: terms.pricing(period),
            is_strict: false,
            records: cluster.records.as_ref().map(|dir| RunRecords::new(dir, terms.pricing(period), None)),
            resizes: Resizes::default(),
            repeats: Repeats::default(),
            sharing: Sharing::default(),
            running: Vec::new(),
            billed_accounts: HashMap::new(),
            extent: None,
            billed_joules: 0,
            outside_joules: 0,
            claimed_joules: 0.0,
            all_joules: 0.0,
            summary: BillSummary::default(),
        }
    }

    /// Bills one of sacct's rows, if the terms include it.
    pub fn add(&mut self, row: &Run, take: TakeRun) -> anyhow::Result<()> {
        let Some(run) = self.resizes.join(row) else { return Ok(()) };
        if run.never_started && run.joules <= Some(0) {
            return Ok(());
        }
        // An older file may have one of these rows as running.
        run.earlier_rows().iter().for_each(|row| self.repeats.note_energy(row));
        if run.is_running == Some(true) {
            // Its finished steps do not show what it has used in the period.
            self.running.push(Run { steps: Vec::new(), ..run.into_owned() });
            return Ok(());
        }
        self.summary.first_end = self.summary.first_end.into_iter().chain(run.end).min();
        self.bill(&run, take)
    }

    /// Bills the runs that have not ended.
    pub fn finish(mut self, take: TakeRun) -> anyhow::Result<BillSummary> {
        for mut run in std::mem::take(&mut self.running) {
            run.end = self.terms.input.now().or(run.end).max(run.start);
            if self.repeats.has_seen(&run) {
                continue;
            }
            self.bill(&run, take)?;
            if self.terms.has_overhead && !self.terms.prorate {
                // It is billed later, and must not count as a job that the input lacks.
                self.records.as_mut().map(|records| records.take(&run));
            }
        }
        for run in std::mem::take(&mut self.resizes).unfinished() {
            // Another file may have had the last row, or the first while it still ran.
            let last_row = Run { start: run.end, ..run.clone() };
            if !self.repeats.has_seen(&last_row) && !self.repeats.has_seen(run.first_row()) {
                self.bill(&run, take)?;
            }
        }
        self.summarise()
    }

    fn bill(&mut self, run: &Run, take: TakeRun) -> anyhow::Result<()> {
        let is_in_period = self.is_in_period(run);
        let is_wanted = is_in_period && self.has_wanted_owner(run);
        if !is_wanted {
            self.note_sharing(run, false);
        }
        // The overhead is spread over all jobs, so it needs the figures of the others too.
        if !(is_wanted || is_in_period && self.terms.has_overhead) {
            if is_in_period {
                // Discard this run's records. They were loaded with the others, and would stay in memory.
                self.records_for(run).map(|records| records.take(run));
            }
            return Ok(());
        }
        if !self.repeats.is_new(run, run.joules > Some(0) || !run.steps.is_empty()) {
            self.summary.repeats += u64::from(is_wanted);
            return Ok(());
        }
        let last_row = self.last_row_alone(run);
        let recorded =
            self.records_for(run).map_or(Some(RecordedRun::default()), |records| records.take(run));
        let is_unmatched = recorded.is_none();
        ensure!(
            !(is_unmatched && self.terms.has_overhead && self.is_strict),
            "--overhead needs each job's records, and job {} cannot be found there; add JobIDRaw to sacct's --format",
            run.id
        );
        let mut recorded = recorded.unwrap_or_default();
        let gpus = recorded.keep_own_gpus(run.first_row().gpus, &mut TakenGpus::new());
        let energy = run_energy(run, &recorded, self.terms.max_watts);
        if energy.is_ok_and(|energy| energy.source == FigureSource::Records) {
            self.repeats.note_energy(run);
        }
        let parts = if energy.is_ok() { recorded.parts() } else { UsageParts::new() };
        let last_row = last_row.filter(|_| energy.is_ok());
        let mut priced = self.price(run, energy.map_or(0, |energy| energy.joules), &parts, last_row.as_ref());
        let joules =
            priced.portions.iter().map(|portion| portion.amounts.joules).fold(0, u64::saturating_add);
        self.all_joules += joules as f64;
        if !is_wanted {
            return Ok(());
        }
        if let Some(gap) = priced.gap_in_rates.filter(|_| self.is_strict) {
            bail!("job {}: {gap}", run.id);
        }
        self.billed_joules = self.billed_joules.saturating_add(joules);
        self.outside_joules = self.outside_joules.saturating_add(priced.outside_joules);
        let inside = parts.iter().filter(|part| self.pricing.calendar.period.contains(part.span.start));
        self.claimed_joules += inside.map(|part| part.usage.joules).sum::<f64>();
        if energy.is_ok() {
            // The records show how a run was charged. For a run that has none, the present setting is assumed.
            self.note_sharing(run, parts.is_empty());
        }

        let mut remarks = self.remarks(run, energy, &recorded, &parts);
        let has_idle_gpus = || parts.iter().any(|part| part.usage.breakdown.idle_gpu_joules > 0.0);
        remarks.extend((gpus == GpuChoice::All && has_idle_gpus()).then_some(Remark::UnknownGpus));
        remarks.extend((gpus == GpuChoice::Unlisted).then_some(Remark::UnlistedGpus));
        remarks.extend((is_unmatched && run.has_id()).then_some(Remark::Unmatched));
        remarks.extend((!self.add_embodied(run, &mut priced.portions)).then_some(Remark::NoEmbodied));
        // Only its earlier rows are in the period, and they bear nothing.
        if last_row.is_some() && priced.portions.is_empty() {
            return Ok(());
        }
        let (lacks, portions) = (energy.err(), &priced.portions);
        take(&BilledRun { run, whole: Sum::of_portions(lacks, portions), lacks, portions, remarks })
    }

    fn is_in_period(&self, run: &Run) -> bool {
        let period = self.pricing.calendar.period;
        match (self.terms.prorate, run.is_running) {
            _ if period == BillingPeriod::default() => true,
            (true, _) => run.whole_span().is_some_and(|span| period.overlaps(&span)),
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
        // A running job is billed only if it is prorated, and if later bills will split it in the same way.
        let can_be_split = self.terms.prorate && !run.is_resizing() && !self.is_billed_in_last_row(run);
        let is_due = run.is_running != Some(true) || can_be_split;
        self.records.as_mut().filter(|_| is_local && is_due)
    }

    fn note_sharing(&mut self, run: &Run, is_suspect: bool) {
        if !self.cluster.has_shares && !run.is_resizing() {
            self.sharing.add(run, is_suspect, |id| self.summary.sharing.add(id));
        }
    }

    fn price(
        &mut self,
        run: &Run,
        joules: u64,
        parts: &[UsagePart],
        last_row: Option<&LastRow>,
    ) -> PricedRun {
        let Some(span) = run.whole_span() else {
            let (day, amounts) = (
                run.end.and_then(|end| self.pricing.calendar.day(end)),
                PricedEnergy { joules, ..PricedEnergy::default() },
            );
            return PricedRun {
                portions: Portions::from_elem(Portion { day, amounts, ..Portion::default() }, 1),
                ..PricedRun::default()
            };
        };
        // A job that had not ended in a saved file may have run on, and the records then have that time too.
        let ends = parts.iter().filter(|_| run.is_running == Some(true)).map(|part| part.span.end);
        let span = span.start..ends.fold(span.end, Timestamp::max);
        let extent = self.extent.get_or_insert(span.clone());
        *extent = extent.start.min(span.start)..extent.end.max(span.end);
        match last_row {
            Some(row) => self.price_in_last_row(joules, row),
            None => self.pricing.price(joules, &span, parts),
        }
    }

    /// Returns false if they are asked for, and some of them are unknown.
    fn add_embodied(&mut self, run: &Run, portions: &mut Portions) -> bool {
        let Some(embodied) =
            self.terms.embodied.as_ref().filter(|_| self.terms.prorate || !run.is_resizing())
        else {
            return true;
        };
        let mut is_whole = true;
        for row in run.earlier_rows().iter().chain([run]) {
            let kg = embodied.of_row(row, |node| {
                let unknown = &mut self.summary.nodes_without_row;
                is_whole = false;
                if !unknown.contains(node) && unknown.len() < MOST_NAMES {
                    unknown.insert(node.to_owned());
                }
            });
            match (kg, row.span().filter(|_| self.terms.prorate)) {
                (None, _) => is_whole = false,
                (Some(kg), Some(span)) => self.pricing.add_embodied(kg, span, portions),
                (Some(kg), None) => {
                    portions.iter_mut().take(1).for_each(|only| *only.embodied_kg.get_or_insert(0.0) += kg)
                }
            }
        }
        is_whole
    }

    fn remarks(
        &self,
        run: &Run,
        energy: Result<RunEnergy, NoEnergy>,
        recorded: &RecordedRun,
        parts: &[UsagePart],
    ) -> Remarks {
        let (source, is_running) = (energy.ok().map(|energy| energy.source), run.is_running == Some(true));
        let is_incomplete =
            energy.is_ok_and(|energy| !energy.is_complete) && source != Some(FigureSource::Steps);
        let all = [
            (Remark::Impossible, energy == Err(NoEnergy::Impossible)),
            (Remark::FromRecords, source == Some(FigureSource::Records)),
            (Remark::FromSteps, source == Some(FigureSource::Steps)),
            (
                Remark::Incomplete,
                is_incomplete
                    && !(is_running && run.whole_span().is_some_and(|span| recorded.is_up_to_date(&span))),
            ),
            (
                Remark::Unfinished,
                energy == Err(NoEnergy::Missing) && self.terms.prorate && is_running && !run.is_resizing(),
            ),
            (Remark::Resizing, run.is_resizing()),
            (Remark::MayBeBilledBefore, energy.is_ok() && self.may_be_billed_before(run)),
            (Remark::WithoutId, !run.has_id()),
            (Remark::Overcharged, parts.iter().any(|part| part.usage.breakdown.excess_joules > 0.0)),
        ];
        all.into_iter().filter_map(|(remark, applies)| applies.then_some(remark)).collect()
    }
}
