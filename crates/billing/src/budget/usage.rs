//! What has been used of each budget, from one pass over a bill's runs.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::Budget;
use crate::bill::{BillTerms, BilledRun, Input, Totals};
use crate::rates::JOULES_PER_KWH;
use crate::slurm::accounts::AccountTree;
use crate::time::{BillingPeriod, TimeRange};

const DAY: Duration = Duration::from_secs(86_400);
/// The recent rate is the mean over this time.
const RECENT: Duration = Duration::from_secs(14 * 86_400);
/// A budget is low when this part of it is used, or when it will run out within [`SOON`].
const LOW: f64 = 0.8;
const SOON: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Spent,
    Low,
    Ok,
}

pub struct Standing {
    pub budget: Budget,
    pub used_kwh: f64,
    /// If true, more has been used.
    pub is_too_low: bool,
    /// Whether the budget's period has begun, and has not ended.
    pub is_current: bool,
    /// When it will be spent at its recent rate, if that is within its period.
    pub runs_out: Option<Timestamp>,
    is_soon: bool,
}

impl Standing {
    pub fn must_stop(&self) -> bool {
        self.is_current && self.status() == Status::Spent
    }

    pub fn status(&self) -> Status {
        match self.used_kwh {
            used if used >= self.budget.kwh => Status::Spent,
            used if used >= LOW * self.budget.kwh || self.is_soon => Status::Low,
            _ => Status::Ok,
        }
    }
}

pub struct Usage {
    now: Timestamp,
    budgets: Vec<Used>,
    /// The places of each account's own budgets.
    own: HashMap<String, Vec<usize>>,
    /// The same with those of the accounts above it, for the accounts that have come so far.
    inherited: HashMap<String, Vec<usize>>,
    pub totals: Totals,
}

struct Used {
    budget: Budget,
    joules: u64,
    recent_joules: u64,
    is_too_low: bool,
}

impl Usage {
    pub fn new(budgets: Vec<Budget>, now: Timestamp) -> Self {
        let mut own = HashMap::<_, Vec<_>>::new();
        budgets
            .iter()
            .enumerate()
            .for_each(|(place, budget)| own.entry(budget.account.clone()).or_default().push(place));
        let budgets =
            budgets.into_iter().map(|budget| Used { budget, joules: 0, recent_joules: 0, is_too_low: false });
        Self { now, budgets: budgets.collect(), own, inherited: HashMap::new(), totals: Totals::default() }
    }

    /// The terms of the one bill that serves all budgets. `None` if none of them has begun.
    pub fn terms(&self) -> Option<BillTerms> {
        let begun = || self.budgets.iter().map(|used| &used.budget).filter(|budget| budget.since < self.now);
        let since = begun().map(|budget| budget.since).min()?;
        let until = begun().map(|budget| budget.until.map_or(self.now, |until| until.min(self.now))).max();
        let mut cuts =
            Vec::from_iter(begun().flat_map(|budget| [Some(budget.since), budget.until]).flatten());
        cuts.push(self.now - RECENT);
        cuts.sort_unstable();
        cuts.dedup();
        Some(BillTerms {
            input: Input::Sacct { now: self.now },
            period: BillingPeriod { since: Some(since), until },
            prorate: true,
            cuts,
            ..BillTerms::default()
        })
    }

    pub fn add(&mut self, billed: &BilledRun, tree: &AccountTree) {
        let account = billed.run.account.as_str();
        if !self.inherited.contains_key(account) {
            let places =
                tree.path(account).into_iter().filter_map(|name| self.own.get(&name)).flatten().copied();
            self.inherited.insert(account.into(), places.collect());
        }
        let (mut is_counted, is_too_low, recently) = (false, billed.is_too_low(), self.now - RECENT);
        for &place in &self.inherited[account] {
            let used = &mut self.budgets[place];
            let period = used.budget.period();
            for portion in billed.portions.iter().filter(|portion| period.contains(portion.start)) {
                let joules = portion.amounts.joules;
                used.joules = used.joules.saturating_add(joules);
                used.recent_joules =
                    used.recent_joules.saturating_add(if portion.start >= recently { joules } else { 0 });
                used.is_too_low |= is_too_low;
                is_counted = true;
            }
        }
        if is_counted {
            self.totals.add(billed);
        }
    }

    /// In the order of the file. `lacks_input` is whether jobs or records are missing from the bill.
    pub fn standings(&self, lacks_input: bool) -> Vec<Standing> {
        let standing = |Used { budget, joules, recent_joules, is_too_low }: &Used| {
            let (is_current, left) =
                (budget.period().contains(self.now), budget.kwh * JOULES_PER_KWH - *joules as f64);
            let watts =
                *recent_joules as f64 / (budget.since..self.now).length().clamp(DAY, RECENT).as_secs_f64();
            let lasts = Duration::try_from_secs_f64(left / watts).ok().filter(|_| is_current && left > 0.0);
            let runs_out = lasts
                .and_then(|lasts| self.now.checked_add(lasts).ok())
                .filter(|&time| budget.period().contains(time));
            Standing {
                budget: budget.clone(),
                used_kwh: *joules as f64 / JOULES_PER_KWH,
                is_too_low: *is_too_low || lacks_input && budget.since < self.now,
                is_current,
                runs_out,
                is_soon: runs_out.is_some_and(|time| time <= self.now + SOON),
            }
        };
        self.budgets.iter().map(standing).collect()
    }
}
