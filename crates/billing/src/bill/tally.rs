//! Sums billed runs into the rows of a report or a statement.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use jiff::civil::Date;

use super::groups::Groups;
use super::{BillRow, BilledRun, By, Largest, Sum, TakeRow, Totals};
use crate::pricing::{Portion, PricedEnergy};
use crate::slurm::accounts::AccountTree;

/// How many jobs a statement lists.
const LARGEST_JOBS: usize = 15;

pub struct Tally {
    labels: Vec<By>,
    /// The shorter of day and month, if a row has one.
    time: Option<By>,
    is_by_job: bool,
    groups: Groups,
    idle_gpus: HashMap<String, Sum>,
    tallied: Tallied,
}

/// What a report has besides its rows.
pub struct Tallied {
    /// What a row stands for.
    pub by: Vec<By>,
    pub totals: Totals,
    /// By [`Self::gpu_owner`], the largest first.
    pub idle_gpus: Vec<(String, Sum)>,
    pub details: Option<Details>,
}

/// What only a statement shows.
pub struct Details {
    pub days: BTreeMap<Date, PricedEnergy>,
    /// Their labels are those of a bill by job.
    pub largest_jobs: Largest,
}

impl Tallied {
    /// Whether idle GPUs are listed by user or by account.
    pub fn gpu_owner(&self) -> By {
        if self.by.contains(&By::Account) && !self.by.contains(&By::User) { By::Account } else { By::User }
    }

    /// The `most` largest owners of idle GPUs, and the total of all. `None` if there is none.
    pub fn largest_idle_gpus(&self, most: usize) -> Option<(Largest, Sum)> {
        let (mut largest, mut total) = (Largest::new(most, false), Sum::default());
        for (owner, sum) in &self.idle_gpus {
            largest.offer(&BillRow { labels: &[owner], above: &[], sum });
            total += *sum;
        }
        largest.trim();
        (total.jobs > 0).then_some((largest, total))
    }
}

impl Tally {
    pub fn new(by: &[By], has_details: bool) -> Self {
        let details = has_details
            .then(|| Details { days: BTreeMap::new(), largest_jobs: Largest::new(LARGEST_JOBS, false) });
        let tallied = Tallied { by: by.to_vec(), totals: Totals::default(), idle_gpus: Vec::new(), details };
        let time = [By::Day, By::Month].into_iter().find(|time| by.contains(time));
        Self {
            labels: By::labels(by),
            time,
            is_by_job: by.contains(&By::Job),
            groups: Groups::new(by),
            idle_gpus: HashMap::new(),
            tallied,
        }
    }

    /// In a report by job, the run's rows go to `take_row` at once.
    pub fn add(&mut self, billed: &BilledRun, take_row: TakeRow) -> anyhow::Result<()> {
        let BilledRun { run, whole, portions, .. } = billed;
        self.tallied.totals.add(billed);
        if let Some(idle) = billed.idle_gpus().map(|idle| Sum::of_run(None, idle)) {
            let owner = self.tallied.gpu_owner().text(run);
            match self.idle_gpus.get_mut(owner) {
                Some(sum) => *sum += idle,
                None => _ = self.idle_gpus.insert(owner.to_owned(), idle),
            }
        }
        if let Some(details) = self.tallied.details.as_mut().filter(|_| whole.jobs > 0) {
            for (day, amounts) in portions.iter().filter_map(|portion| Some((portion.day?, portion.amounts)))
            {
                *details.days.entry(day).or_default() += amounts;
            }
            details.largest_jobs.offer(&BillRow {
                labels: &[&run.id, &run.name, &run.user, &run.account],
                above: &[],
                sum: whole,
            });
        }
        self.add_to_rows(billed, take_row)
    }

    /// The run counts once in each row in which it has a portion.
    fn add_to_rows(
        &mut self,
        BilledRun { run, whole, lacks, portions: all, .. }: &BilledRun,
        take_row: TakeRow,
    ) -> anyhow::Result<()> {
        let date = |portion: &Portion| match self.time? {
            By::Month => portion.day.map(|day| day.first_of_month()),
            _ => portion.day,
        };
        let key = (!self.is_by_job).then(|| self.groups.key(run));
        for portions in all.chunk_by(|one, next| date(one) == date(next)) {
            let date = date(&portions[0]);
            let sum = if portions.len() == all.len() { *whole } else { Sum::of_portions(*lacks, portions) };
            match key {
                Some(key) => self.groups.add(key.on(date), sum),
                None => {
                    let dates = [By::Day, By::Month].map(|of| of.date(date));
                    let text = |&by: &By| {
                        if by.is_time() { &dates[usize::from(by == By::Month)] } else { by.text(run) }
                    };
                    take_row(&BillRow {
                        labels: &Vec::from_iter(self.labels.iter().map(text)),
                        above: &[],
                        sum: &sum,
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Gives the remaining rows to `take_row`.
    pub fn finish(self, tree: Option<&AccountTree>, take_row: TakeRow) -> anyhow::Result<Tallied> {
        let Self { groups, idle_gpus, mut tallied, .. } = self;
        groups.finish(tree, take_row)?;
        tallied.idle_gpus.extend(idle_gpus);
        tallied.idle_gpus.sort_by(|one, other| {
            (Reverse(one.1.joules()), &one.0).cmp(&(Reverse(other.1.joules()), &other.0))
        });
        tallied.details.iter_mut().for_each(|details| details.largest_jobs.trim());
        Ok(tallied)
    }
}
