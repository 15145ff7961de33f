//! What a bill is asked for.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::{By, Input};
use crate::embodied::Embodied;
use crate::pricing::{Calendar, Pricing};
use crate::rates::Rates;
use crate::records::RecordDir;
use crate::run_energy::DEFAULT_MAX_WATTS;
use crate::slurm::accounts::AccountTree;
use crate::slurm::config::Visible;
use crate::slurm::sacct::{Column, Needs};
use crate::time::BillingPeriod;

pub struct BillTerms {
    pub input: Input,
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
    /// Whether each run is told apart by day.
    pub has_days: bool,
    /// Further times at which a prorated run is told apart, in order.
    pub cuts: Vec<Timestamp>,
    pub rates: Rates,
    /// Whether the jobs bear the energy that none of them was charged.
    pub has_overhead: bool,
    pub embodied: Option<Embodied>,
    /// A run that averages more than this on each node is impossible.
    pub max_watts: u32,
}

/// What is known of the cluster whose jobs are billed.
#[derive(Default)]
pub struct Cluster {
    pub name: Option<String>,
    /// Whether `EnergyAttribution=share` is known to be set now.
    pub has_shares: bool,
    pub records: Option<RecordDir>,
    /// Whether it keeps records, and their folder cannot be read.
    pub has_unread_records: bool,
    /// Which of the jobs that are asked for are in the input.
    pub visible: Visible,
}

impl Default for BillTerms {
    /// All jobs, with no rates.
    fn default() -> Self {
        Self {
            input: Input::Files(Vec::new()),
            users: Vec::new(),
            accounts: Vec::new(),
            tree: None,
            period: BillingPeriod::default(),
            zone: TimeZone::system(),
            prorate: false,
            has_days: false,
            cuts: Vec::new(),
            rates: Rates::default(),
            has_overhead: false,
            embodied: None,
            max_watts: DEFAULT_MAX_WATTS,
        }
    }
}

impl BillTerms {
    /// Whether no user and no account is left out.
    pub fn has_all_jobs(&self) -> bool {
        self.users.is_empty() && self.accounts.is_empty()
    }

    /// Whether the row of an account includes those of its sub-accounts, in rows of `by`.
    pub fn has_nested_rows(&self, by: &[By]) -> bool {
        self.tree.is_some() && By::can_nest(by)
    }

    /// What sacct's output must have for rows of `by`.
    pub(super) fn needs(&self, by: &[By]) -> Needs {
        let filters = [(Column::User, &self.users), (Column::Account, &self.accounts)];
        let filters = filters.into_iter().filter(|(_, names)| !names.is_empty()).map(|(column, _)| column);
        let start = self.prorate || self.rates.vary() || self.has_overhead;
        Needs {
            details: false,
            columns: by.iter().filter_map(|by| by.column()).chain(filters).collect(),
            start,
            end: start || by.iter().any(|by| by.is_time()) || self.period != BillingPeriod::default(),
        }
    }

    pub(super) fn pricing(&self, period: BillingPeriod) -> Pricing<'_> {
        let calendar =
            Calendar { period, zone: self.zone.clone(), has_days: self.has_days, cuts: self.cuts.clone() };
        Pricing { calendar, rates: &self.rates, prorate: self.prorate }
    }
}
