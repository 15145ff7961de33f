//! What a report says beside its rows: its terms, the total, the reconciliation and the warnings.

use std::fmt;
use std::ops::Range;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::groups::By;
use super::recorded::NodeSums;
use super::sum::{Amounts, Sum};
use crate::tool::output::counted;
use crate::tool::period::Period;
use crate::tool::rates::{JOULES_PER_KWH, Rates};
use crate::tool::written::shown;

/// The terms on which a report is made.
pub struct Terms<'a> {
    pub by: &'a [By],
    /// By whom idle GPUs are listed.
    pub owner: By,
    pub tree: bool,
    pub period: Period,
    pub zone: TimeZone,
    pub prorate: bool,
    pub rates: &'a Rates,
}

/// The amounts that are shown of some energy. Those without a rate are unknown.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub kwh: Option<f64>,
    pub facility_kwh: Option<f64>,
    pub co2e_kg: Option<f64>,
    pub cost: Option<f64>,
}

impl Figures {
    pub fn in_order(self) -> [Option<f64>; 4] {
        [self.kwh, self.facility_kwh, self.co2e_kg, self.cost]
    }
}

impl Terms<'_> {
    pub fn figures(&self, sum: &Sum) -> Figures {
        sum.joules().map_or_else(Figures::default, |_| self.figures_of(&sum.amounts))
    }

    pub fn figures_of(&self, amounts: &Amounts) -> Figures {
        let joules = amounts.joules as f64;
        let charge = self.rates.settle(joules, amounts.charge);
        Figures {
            kwh: Some(joules / JOULES_PER_KWH),
            facility_kwh: self.rates.pue.map(|_| self.rates.facility_kwh(joules)),
            co2e_kg: charge.co2e_kg,
            cost: charge.cost,
        }
    }

    /// The places in [`Figures::in_order`] that have a rate.
    pub fn shown_figures(&self) -> Vec<usize> {
        let known = self.figures_of(&Amounts::default()).in_order();
        (0..known.len()).filter(|&at| known[at].is_some()).collect()
    }

    /// The period, and which energy belongs to it.
    pub fn period_in_words(&self) -> String {
        let time = |time| shown(time, &self.zone);
        let span = match (self.period.since, self.period.until) {
            (Some(since), Some(until)) => format!("from {} up to {}", time(since), time(until)),
            (Some(since), None) => format!("from {} on", time(since)),
            (None, Some(until)) => format!("before {}", time(until)),
            (None, None) => return "all jobs in the input".to_owned(),
        };
        format!("{} {span}", if self.prorate { "energy used" } else { "jobs that ended" })
    }

    /// "2025-06-01T00:00:00+02:00".
    pub fn iso(&self, time: Timestamp) -> String {
        time.display_with_offset(self.zone.to_offset(time)).to_string()
    }
}

/// Some jobs, of which the first few are named.
#[derive(Default)]
pub struct Examples {
    count: u64,
    ids: Vec<String>,
}

impl Examples {
    const MOST: usize = 5;

    pub fn add(&mut self, id: impl fmt::Display) {
        self.count += 1;
        if self.ids.len() < Self::MOST {
            self.ids.push(id.to_string());
        }
    }

    /// "2 jobs `what` (105, 106)", unless there is none.
    fn told(&self, what: &str) -> Option<String> {
        (self.count > 0).then(|| format!("{} {what} ({self})", counted(self.count, "job")))
    }
}

impl fmt::Display for Examples {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let more = if self.count > self.ids.len() as u64 { ", …" } else { "" };
        write!(formatter, "{}{more}", self.ids.join(", "))
    }
}

#[derive(Default)]
pub struct Summary {
    pub total: Sum,
    pub reconciliation: Option<Reconciliation>,
    /// By user or account, the largest first.
    pub idle_gpus: Vec<(String, Amounts)>,
    pub repeats: u64,
    pub impossible: Examples,
    /// Their energy is not in Slurm's accounts.
    pub from_records: Examples,
    /// They still run, and have no records.
    pub unfinished: Examples,
    /// The input lacks what it takes to find their records.
    pub unmatched: Examples,
    /// The records show that they were each charged all of a shared node.
    pub overcharged: Examples,
    /// sacct shows that they shared a node.
    pub sharing: Examples,
    /// The accounts that were asked for and have no job of their own.
    pub idle_accounts: Vec<String>,
    pub record_problems: Vec<String>,
}

impl Summary {
    /// What is counted and not summed.
    pub fn counted_apart(&self) -> Vec<String> {
        let told = |count: u64, noun, what| (count > 0).then(|| format!("{} {what}", counted(count, noun)));
        let kinds = [
            told(self.total.missing.into(), "job", "with no energy"),
            self.impossible.told("with an impossible energy"),
            told(self.repeats, "record", "that came before"),
        ];
        kinds.into_iter().flatten().collect()
    }

    /// What may make the bill wrong, each with its remedy after a semicolon.
    pub fn warnings(&self) -> Vec<String> {
        let with = |jobs: &Examples, what, remedy| Some(format!("{}; {remedy}", jobs.told(what)?));
        let kinds = [
            with(
                &self.overcharged,
                "paid for all of a shared node",
                "set EnergyAttribution=share to split it",
            ),
            with(
                &self.sharing,
                "ran on a shared node",
                "without EnergyAttribution=share, each was charged all of it",
            )
            .map(|warning| format!("at least {warning}")),
            with(&self.unfinished, "had not ended", "report again later to bill their part of this period"),
        ];
        kinds.into_iter().flatten().collect()
    }

    /// What only the person who makes the report needs to know.
    pub fn notes(&self) -> Vec<String> {
        let unmatched = self.unmatched.told("cannot be found in the records");
        let unmatched =
            unmatched.map(|jobs| format!("{jobs}; add JobIDRaw, Start and End to sacct's --format"));
        let accounts = self
            .idle_accounts
            .iter()
            .map(|name| format!("the account {name} has no jobs of its own; --tree adds its sub-accounts"));
        self.record_problems.iter().cloned().chain(unmatched).chain(accounts).collect()
    }

    /// What the records tell of the total, under a name for each.
    pub fn told_by_records(&self) -> Vec<(&'static str, String)> {
        let Amounts { joules, recorded, .. } = self.total.amounts;
        let estimated = recorded.map(|recorded| {
            let (kwh, part) = (
                recorded.estimated_joules / JOULES_PER_KWH,
                recorded.estimated_joules / joules.max(1) as f64,
            );
            match kwh {
                0.0 => "none of the energy that the records cover".to_owned(),
                _ => format!(
                    "{kwh:.*} kWh ({:.1}%), for times when a meter gave no reading",
                    decimals(kwh),
                    part * 100.0
                ),
            }
        });
        let facts = [
            ("Estimated", estimated),
            ("From records", self.from_records.told("with no energy in Slurm's accounts")),
        ];
        facts.into_iter().filter_map(|(name, fact)| Some((name, fact?))).collect()
    }
}

/// How the report's total leads to the nodes' own. The joules add up to `nodes_joules`.
#[derive(Serialize)]
pub struct Reconciliation {
    #[serde(skip)]
    pub span: Range<Timestamp>,
    jobs_joules: i64,
    /// Not above 0: what the billed jobs used before the period.
    before_period_joules: i64,
    other_jobs_joules: i64,
    /// What the nodes' records have for the billed jobs, less what those are billed.
    difference_joules: i64,
    unallocated_joules: i64,
    nodes_joules: i64,
}

impl Reconciliation {
    /// `billed` is the report's total. Of that, `outside` was used before the period, and the records have `claimed` in it.
    pub fn new(span: Range<Timestamp>, nodes: &NodeSums, billed: u64, outside: u64, claimed: f64) -> Self {
        let whole = |joules: f64| joules.round().min(1e18) as i64;
        let parts = [
            billed as f64,
            outside as f64,
            nodes.job_joules - claimed,
            nodes.unallocated_joules,
            nodes.joules,
        ];
        let [jobs_joules, outside, other_jobs_joules, unallocated_joules, nodes_joules] = parts.map(whole);
        Self {
            span,
            jobs_joules,
            before_period_joules: -outside,
            other_jobs_joules,
            difference_joules: nodes_joules
                - unallocated_joules
                - other_jobs_joules
                - (jobs_joules - outside),
            unallocated_joules,
            nodes_joules,
        }
    }

    /// Each line's name, kWh and part of the nodes' total, as text. The last line is that total.
    pub fn lines(&self) -> Vec<[String; 3]> {
        let kwh = |joules: i64| joules as f64 / JOULES_PER_KWH;
        let decimals = decimals(kwh(self.nodes_joules));
        let is_visible = |joules| kwh(joules).abs() >= 0.5 * 0.1_f64.powi(decimals as i32);
        let difference = if self.difference_joules < 0 {
            "Charged twice, or not in the records"
        } else {
            "In the records, but not charged"
        };
        let lines = [
            ("Jobs in this report", self.jobs_joules, true),
            ("Of that, used before the period", self.before_period_joules, false),
            ("Other jobs", self.other_jobs_joules, false),
            (difference, self.difference_joules, false),
            ("Unallocated", self.unallocated_joules, true),
            ("All nodes", self.nodes_joules, true),
        ];
        let shown = lines.into_iter().filter(|&(_, joules, always)| always || is_visible(joules));
        let percent = |joules| joules as f64 * 100.0 / self.nodes_joules.max(1) as f64;
        shown
            .map(|(name, joules, _)| {
                [name.to_owned(), format!("{:.decimals$}", kwh(joules)), format!("{:.1}%", percent(joules))]
            })
            .collect()
    }
}

/// Enough for three digits of `total`, and at least the two of money.
pub fn decimals(total: f64) -> usize {
    if total == 0.0 { 2 } else { (2.0 - total.abs().log10().floor()).clamp(2.0, 7.0) as usize }
}
