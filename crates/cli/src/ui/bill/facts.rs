//! How a bill's figures were got: its period, its meters, and what the records add.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::{Value, json};
use sjoule_billing::bill::{BillSummary, BillTerms, Reconciliation, Remark, Totals};
use sjoule_billing::input::written::shown;
use sjoule_billing::rates::JOULES_PER_KWH;
use sjoule_billing::records::RecordedPeriod;
use sjoule_billing::time::BillingPeriod;
use sjoule_node::text::counted;

use super::caveats::jobs;
use super::figures::{Digits, decimals};
use crate::ui::output;

/// A name, and its text.
pub type Fact = (&'static str, String);

/// `period`, and which energy belongs to it.
pub fn period(terms: &BillTerms, period: BillingPeriod) -> String {
    let time = |time| shown(time, &terms.zone);
    let span = match (period.since, period.until) {
        (Some(since), Some(until)) => format!("from {} up to {}", time(since), time(until)),
        (Some(since), None) => format!("from {} on", time(since)),
        (None, Some(until)) => format!("before {}", time(until)),
        (None, None) => return "all jobs in the input".to_owned(),
    };
    format!("{} {span}", if terms.prorate { "energy used" } else { "jobs that ended" })
}

pub fn period_json(terms: &BillTerms) -> Value {
    let [since, until] =
        [terms.period.since, terms.period.until].map(|time| time.map(|time| iso(time, &terms.zone)));
    json!({ "since": since, "until": until, "prorated": terms.prorate })
}

/// "2025-06-01T00:00:00+02:00".
pub fn iso(time: Timestamp, zone: &TimeZone) -> String {
    time.display_with_offset(zone.to_offset(time)).to_string()
}

/// "0.400 kWh (10.0%)", for `joules` out of `all`.
pub fn part(joules: f64, all: u64, digits: Digits) -> String {
    let kwh = joules / JOULES_PER_KWH;
    format!("{} kWh ({:.1}%)", digits(kwh, decimals(kwh)), 100.0 * joules / all.max(1) as f64)
}

/// What the records show about the total.
pub fn from_records(totals: &Totals, summary: &BillSummary, digits: Digits) -> Vec<Fact> {
    let (records, amounts) = (measured(summary), totals.sum.amounts);
    let estimated = amounts.breakdown.map(|breakdown| match breakdown.estimated_joules {
        0.0 => "none of the energy that the records cover".to_owned(),
        joules => format!("{}, for times when a meter gave no reading", part(joules, amounts.joules, digits)),
    });
    let meters = records.map(|records| {
        let mut meters = Vec::from_iter(meters(records));
        meters.sort_by_key(|&(_, nodes)| Reverse(nodes));
        Vec::from_iter(
            meters
                .into_iter()
                .map(|(meter, nodes)| format!("{meter} on {}", counted(digits(nodes.into(), 0), "node"))),
        )
        .join(", ")
    });
    let attribution = records.map(|records| match attribution(records) {
        "share" => "jobs that share a node are each charged their part of it",
        "node" => "each job is charged its whole nodes",
        _ => "some nodes are split among their jobs, and the others are charged whole",
    });
    let facts = [
        ("Meters", meters),
        ("Attribution", attribution.map(String::from)),
        ("Estimated", estimated),
        (
            "From records",
            jobs(
                totals.jobs(Remark::FromRecords),
                "whose figure in Slurm is missing, is impossible or lacks a node",
                digits,
            ),
        ),
        (
            "Idle GPUs",
            jobs(
                totals.jobs(Remark::UnknownGpus),
                "for which every GPU of the nodes counts, for lack of AllocTRES",
                digits,
            ),
        ),
        (
            "Unlisted GPUs",
            jobs(totals.jobs(Remark::UnlistedGpus), "used GPUs that sacct does not show", digits).map(
                |jobs| format!("{jobs}; unused GPUs are found only if AccountingStorageTRES has gres/gpu"),
            ),
        ),
        (
            "Overhead",
            summary.overhead.map(|overhead| {
                format!(
                    "{}% on top of each job's energy, for what the nodes used and no job was charged",
                    digits(100.0 * overhead.joules, 1)
                )
            }),
        ),
    ];
    facts.into_iter().filter_map(|(name, fact)| Some((name, fact?))).collect()
}

/// The meters and the attribution. `null` without records.
pub fn method_json(summary: &BillSummary) -> Value {
    json!(
        measured(summary)
            .map(|records| json!({ "meters": meters(records), "attribution": attribution(records) }))
    )
}

pub fn measured(summary: &BillSummary) -> Option<&RecordedPeriod> {
    summary.records.as_ref().filter(|records| !records.nodes.is_empty())
}

/// How many nodes have each meter.
fn meters(records: &RecordedPeriod) -> BTreeMap<&str, u32> {
    let mut meters = BTreeMap::new();
    records
        .nodes
        .values()
        .for_each(|node| *meters.entry(node.meter.as_deref().unwrap_or("none")).or_default() += 1);
    meters
}

fn attribution(records: &RecordedPeriod) -> &'static str {
    match records.sums.shared_joules {
        0.0 => "node",
        shared if shared == records.sums.joules => "share",
        _ => "mixed",
    }
}

/// Lines such as "Period: …" for a terminal.
pub fn lines(facts: impl IntoIterator<Item = Fact>) -> String {
    Vec::from_iter(facts.into_iter().map(|(name, fact)| output::paragraph(&format!("{name}: {fact}"), 2)))
        .join("\n")
}

/// Each line's name, its kWh, and its part of the nodes' total. The last line is that total.
pub fn reconciliation(of: &Reconciliation, digits: Digits) -> Vec<[String; 3]> {
    let kwh = |joules: i64| joules as f64 / JOULES_PER_KWH;
    let decimals = decimals(kwh(of.nodes_joules));
    let is_visible = |joules| kwh(joules).abs() >= 0.5 * 0.1_f64.powi(decimals as i32);
    let difference = if of.difference_joules < 0 {
        "Charged twice, or not in the records"
    } else {
        "In the records, but not charged"
    };
    let lines = [
        ("Jobs in this report", of.jobs_joules, true),
        ("Of that, used before the period", of.before_period_joules, false),
        ("Other jobs", of.other_jobs_joules, false),
        (difference, of.difference_joules, false),
        ("Unallocated", of.unallocated_joules, true),
        ("All nodes", of.nodes_joules, true),
    ];
    let shown = lines.into_iter().filter(|&(_, joules, always)| always || is_visible(joules));
    // Adding 0 turns -0 into 0.
    let percent = |joules| (joules as f64 * 1000.0 / of.nodes_joules.max(1) as f64).round() / 10.0 + 0.0;
    shown
        .map(|(name, joules, _)| {
            [name.to_owned(), digits(kwh(joules), decimals), digits(percent(joules), 1) + "%"]
        })
        .collect()
}
