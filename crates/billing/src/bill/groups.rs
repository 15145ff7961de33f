//! What a row stands for, and the sums of the rows that hold more than one job.

use std::cmp::{Ordering, Reverse};
use std::collections::HashMap;

use compact_str::CompactString;
use foldhash::fast::RandomState;
use jiff::civil::Date;

use super::sum::Sum;
use crate::slurm::accounts::AccountTree;
use crate::slurm::sacct::{Column, Run};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum By {
    Job,
    User,
    Account,
    Partition,
    State,
    Qos,
    Name,
    Day,
    Month,
}

impl By {
    pub const ALL: [Self; 9] = [
        Self::Job,
        Self::User,
        Self::Account,
        Self::Partition,
        Self::State,
        Self::Qos,
        Self::Name,
        Self::Day,
        Self::Month,
    ];

    pub fn name(self) -> &'static str {
        ["job", "user", "account", "partition", "state", "qos", "name", "day", "month"][self as usize]
    }

    pub(super) fn column(self) -> Option<Column> {
        match self {
            Self::User => Some(Column::User),
            Self::Account => Some(Column::Account),
            Self::Partition => Some(Column::Partition),
            Self::State => Some(Column::State),
            Self::Qos => Some(Column::Qos),
            Self::Name => Some(Column::JobName),
            Self::Job | Self::Day | Self::Month => None,
        }
    }

    /// The columns that say what a row of `by` stands for. A job brings its name, its user and its account.
    pub fn labels(by: &[Self]) -> Vec<Self> {
        let mut labels = Vec::new();
        for by in by {
            for label in if *by == Self::Job {
                &[Self::Job, Self::Name, Self::User, Self::Account]
            } else {
                std::slice::from_ref(by)
            } {
                if !labels.contains(label) {
                    labels.push(*label);
                }
            }
        }
        labels
    }

    /// Whether rows of `by` can be shown as a tree of accounts.
    pub fn can_nest(by: &[Self]) -> bool {
        by.contains(&Self::Account) && !by.contains(&Self::Job)
    }

    pub fn is_time(self) -> bool {
        matches!(self, Self::Day | Self::Month)
    }

    /// Empty for a time.
    pub fn text(self, job: &Run) -> &str {
        match self {
            Self::Job => &job.id,
            Self::User => &job.user,
            Self::Account => &job.account,
            Self::Partition => &job.partition,
            Self::State => &job.state,
            Self::Qos => &job.qos,
            Self::Name => &job.name,
            Self::Day | Self::Month => "",
        }
    }

    /// "2025-05-31" or "2025-05".
    pub(super) fn date(self, date: Option<Date>) -> String {
        let mut text = date.map(|date| date.to_string()).unwrap_or_default();
        text.truncate(if self == Self::Month { "2025-05".len() } else { text.len() });
        text
    }
}

/// A row's [`NAMED`] labels, as numbers of names, and its day or the first of its month.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    names: [u32; NAMED.len()],
    date: Option<Date>,
}

impl Key {
    pub fn on(self, date: Option<Date>) -> Self {
        Self { date, ..self }
    }
}

const NAMED: [By; 6] = [By::User, By::Account, By::Partition, By::State, By::Qos, By::Name];
const ACCOUNT: usize = 1;

/// A row of the report.
pub struct BillRow<'a> {
    pub labels: &'a [&'a str],
    /// With `--tree`, the accounts above the row's own, from the top down.
    pub above: &'a [String],
    pub sum: &'a Sum,
}

/// Gets each row of a bill as soon as it is final.
pub type TakeRow<'a> = &'a mut dyn FnMut(&BillRow) -> anyhow::Result<()>;

pub struct Groups {
    by: Vec<By>,
    /// For each of [`NAMED`], whether it is in `by`.
    is_named: [bool; NAMED.len()],
    numbers: HashMap<CompactString, u32, RandomState>,
    names: Vec<CompactString>,
    /// The place of each row in `rows`. A hash table has many empty places, so it does not hold the large sums itself.
    places: HashMap<Key, u32, RandomState>,
    rows: Vec<(Key, Sum)>,
}

impl Groups {
    pub fn new(by: &[By]) -> Self {
        Self {
            by: by.to_vec(),
            is_named: NAMED.map(|named| by.contains(&named)),
            numbers: HashMap::default(),
            names: Vec::new(),
            places: HashMap::default(),
            rows: Vec::new(),
        }
    }

    /// The key of `job`'s rows, still without a date.
    pub fn key(&mut self, job: &Run) -> Key {
        Key {
            names: std::array::from_fn(
                |at| if self.is_named[at] { self.number(NAMED[at].text(job)) } else { 0 },
            ),
            date: None,
        }
    }

    fn number(&mut self, name: &str) -> u32 {
        self.numbers.get(name).copied().unwrap_or_else(|| {
            self.numbers.insert(name.into(), self.names.len() as u32);
            self.names.push(name.into());
            self.names.len() as u32 - 1
        })
    }

    pub fn add(&mut self, key: Key, sum: Sum) {
        let place = *self.places.entry(key).or_insert(self.rows.len() as u32) as usize;
        match self.rows.get_mut(place) {
            Some((_, so_far)) => *so_far += sum,
            None => self.rows.push((key, sum)),
        }
    }

    /// Passes on the rows: the largest first, or in the order of their labels if those have times or a `tree`.
    pub fn finish(mut self, tree: Option<&AccountTree>, take: TakeRow) -> anyhow::Result<()> {
        let tree = tree.filter(|_| self.by.contains(&By::Account));
        self.places = HashMap::default();
        if let Some(tree) = tree {
            for (mut key, sum) in std::mem::take(&mut self.rows) {
                for account in tree.path(&self.names[key.names[ACCOUNT] as usize]) {
                    key.names[ACCOUNT] = self.number(&account);
                    self.add(key, sum);
                }
            }
        }
        let Self { by, names, mut rows, .. } = self;
        let paths = Vec::from_iter(tree.iter().flat_map(|tree| names.iter().map(|name| tree.path(name))));
        let number =
            |key: &Key, by| NAMED.iter().position(|&named| named == by).map(|at| key.names[at] as usize);
        let by_labels = |one: &Key, other: &Key| {
            let compare = |&by: &By| match number(one, by).zip(number(other, by)) {
                Some((one, other)) if by == By::Account => {
                    (paths.get(one), &names[one]).cmp(&(paths.get(other), &names[other]))
                }
                Some((one, other)) => names[one].cmp(&names[other]),
                None => one.date.cmp(&other.date),
            };
            by.iter().map(compare).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
        };
        let by_size = tree.is_none() && !by.iter().any(|by| by.is_time());
        let size = |sum: &Sum| Reverse(sum.joules().filter(|_| by_size));
        rows.sort_unstable_by(|one, other| {
            size(&one.1).cmp(&size(&other.1)).then_with(|| by_labels(&one.0, &other.0))
        });
        for (key, sum) in &rows {
            let dates = [By::Day, By::Month].map(|by| by.date(key.date));
            let label = |&by: &By| {
                number(key, by).map_or(&*dates[usize::from(by == By::Month)], |number| names[number].as_str())
            };
            let path = tree.and_then(|_| paths[key.names[ACCOUNT] as usize].split_last());
            take(&BillRow {
                labels: &by.iter().map(label).collect::<Vec<_>>(),
                above: path.map_or(&[], |(_, above)| above),
                sum,
            })?;
        }
        Ok(())
    }
}
