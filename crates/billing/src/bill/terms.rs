//! What a bill is asked for.

use jiff::tz::TimeZone;

use super::By;
use crate::pricing::{Calendar, Pricing};
use crate::rates::Rates;
use crate::records::RecordDir;
use crate::slurm::accounts::AccountTree;
use crate::slurm::sacct::{Column, Needs};
use crate::time::BillingPeriod;

pub struct BillTerms {
    /// What a row stands for.
    pub by: Vec<By>,
    /// Only the jobs of these users are billed, unless it is empty.
    pub users: Vec<String>,
    /// The same for accounts.
    pub accounts: Vec<String>,
    /// If it is set, accounts include their sub-accounts.
    pub tree: Option<AccountTree>,
    pub period: BillingPeriod,
    pub zone: TimeZone,
    /// Whether a run is billed when it used its energy. Otherwise all of it is billed at its end.
    pub prorate: bool,
    pub rates: Rates,
    /// A run that averages more than this on each node is impossible.
    pub max_watts: u32,
    /// Whether to keep the [`Details`](super::Details) for a statement.
    pub has_details: bool,
}

/// What is known of the cluster whose jobs are billed.
#[derive(Default)]
pub struct Cluster {
    pub name: Option<String>,
    /// Whether `EnergyAttribution=share` is set now.
    pub has_shares: bool,
    pub records: Option<RecordDir>,
}

impl BillTerms {
    /// Whether idle GPUs are listed by user or by account.
    pub fn gpu_owner(&self) -> By {
        if self.by.contains(&By::Account) && !self.by.contains(&By::User) { By::Account } else { By::User }
    }

    pub fn has_dates(&self) -> bool {
        self.by.iter().any(|by| by.is_time())
    }

    /// Whether the row of an account includes those of its sub-accounts.
    pub fn has_nested_rows(&self) -> bool {
        self.tree.is_some() && By::can_nest(&self.by)
    }

    /// What sacct's output must have for this bill.
    pub fn needs(&self) -> Needs {
        let filters = [(Column::User, &self.users), (Column::Account, &self.accounts)];
        let filters = filters.into_iter().filter(|(_, names)| !names.is_empty()).map(|(column, _)| column);
        let start = self.prorate || self.rates.vary();
        Needs {
            columns: self.by.iter().filter_map(|by| by.column()).chain(filters).collect(),
            start,
            end: start || self.has_dates() || self.period != BillingPeriod::default(),
        }
    }

    pub(super) fn pricing(&self) -> Pricing<'_> {
        let has_days = self.has_dates() || self.has_details;
        let calendar = Calendar { period: self.period, zone: self.zone.clone(), has_days };
        Pricing { calendar, rates: &self.rates, prorate: self.prorate }
    }
}
