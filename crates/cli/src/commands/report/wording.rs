//! The words and figures that the table, the statement and the exports have in common.

use sjoule_billing::bill::{BillSummary, BillTerms, By, Examples, Kept, Label, Reconciliation};
use sjoule_billing::input::written::shown;
use sjoule_billing::pricing::{PricedEnergy, PricedFigures};
use sjoule_billing::rates::{JOULES_PER_KWH, Rates};
use sjoule_node::text::counted;

/// How many users or accounts are listed for their idle GPUs.
pub const MOST_IDLE_OWNERS: usize = 10;

/// Takes one item each for kWh, facility kWh, CO2e and cost. Drops those whose rate is not set.
pub fn with_rate<T>(rates: &Rates, things: [T; 4]) -> impl Iterator<Item = T> {
    let is_set = [true, rates.pue.is_some(), rates.carbon_intensity.is_some(), rates.price.is_some()];
    things.into_iter().zip(is_set).filter_map(|(thing, is_set)| is_set.then_some(thing))
}

/// Each of `figures` whose rate is set, with the number of decimals that its `total` needs.
pub fn columns(
    rates: &Rates,
    figures: PricedFigures,
    total: PricedFigures,
) -> impl Iterator<Item = Option<(f64, usize)>> {
    let [figures, total] =
        [figures, total].map(|of| with_rate(rates, [of.kwh, of.facility_kwh, of.co2e_kg, of.cost]));
    figures.zip(total).map(|(figure, total)| Some((figure?, decimals(total.unwrap_or(0.0)))))
}

/// Enough for three digits of `total`, and at least the two of money.
pub fn decimals(total: f64) -> usize {
    if total == 0.0 { 2 } else { (2.0 - total.abs().log10().floor()).clamp(2.0, 7.0) as usize }
}

/// The row's label in place `at`. An account is moved right by `indent` for each account above it.
pub fn indented(row: &Kept, labels: &[Label], at: usize, indent: &str) -> String {
    indent.repeat(if labels[at] == Label::By(By::Account) { row.depth } else { 0 }) + &row.labels[at]
}

/// The period, and which energy belongs to it.
pub fn period(terms: &BillTerms) -> String {
    let time = |time| shown(time, &terms.zone);
    let span = match (terms.period.since, terms.period.until) {
        (Some(since), Some(until)) => format!("from {} up to {}", time(since), time(until)),
        (Some(since), None) => format!("from {} on", time(since)),
        (None, Some(until)) => format!("before {}", time(until)),
        (None, None) => return "all jobs in the input".to_owned(),
    };
    format!("{} {span}", if terms.prorate { "energy used" } else { "jobs that ended" })
}

/// "2 jobs `what` (105, 106)", unless there is none.
fn jobs(jobs: &Examples, what: &str) -> Option<String> {
    let more = if jobs.count > jobs.ids.len() as u64 { ", …" } else { "" };
    (jobs.count > 0).then(|| format!("{} {what} ({}{more})", counted(jobs.count, "job"), jobs.ids.join(", ")))
}

/// What is counted and not summed.
pub fn not_summed(summary: &BillSummary) -> Vec<String> {
    let count = |count: u64, noun, what| (count > 0).then(|| format!("{} {what}", counted(count, noun)));
    let kinds = [
        count(summary.total.missing.into(), "job", "with no energy"),
        jobs(&summary.impossible, "with an impossible energy"),
        count(summary.repeats, "record", "that came before"),
    ];
    kinds.into_iter().flatten().collect()
}

/// What may make the bill wrong.
pub fn warnings(summary: &BillSummary) -> Vec<String> {
    let kinds = [
        jobs(&summary.overcharged, "paid for all of a shared node")
            .map(|jobs| format!("{jobs}; set EnergyAttribution=share to split it")),
        jobs(&summary.sharing, "ran on a shared node").map(|jobs| {
            format!("at least {jobs}; without EnergyAttribution=share, each was charged all of it")
        }),
        jobs(&summary.unfinished, "had not ended")
            .map(|jobs| format!("{jobs}; report again later to bill their part of this period")),
        jobs(&summary.from_steps, "had energy only in steps").map(|jobs| {
            format!("{jobs}; that may be too low, so set PrologFlags=Contain and EnergyRecordDir")
        }),
    ];
    kinds.into_iter().flatten().collect()
}

/// What only the person who makes the report needs to know.
pub fn notes(summary: &BillSummary) -> Vec<String> {
    let unmatched = jobs(&summary.unmatched, "cannot be found in the records")
        .map(|jobs| format!("{jobs}; add JobIDRaw, Start and End to sacct's --format"));
    let accounts = summary
        .idle_accounts
        .iter()
        .map(|name| format!("the account {name} has no jobs of its own; --tree adds its sub-accounts"));
    summary.record_problems.iter().cloned().chain(unmatched).chain(accounts).collect()
}

/// What the records show about the total: a name and a text for each fact.
pub fn facts_from_records(summary: &BillSummary) -> Vec<(&'static str, String)> {
    let PricedEnergy { joules, breakdown, .. } = summary.total.amounts;
    let estimated = breakdown.map(|breakdown| breakdown.estimated_joules).map(|estimated| {
        let (kwh, percent) = (estimated / JOULES_PER_KWH, 100.0 * estimated / joules.max(1) as f64);
        match kwh {
            0.0 => "none of the energy that the records cover".to_owned(),
            _ => {
                format!("{kwh:.*} kWh ({percent:.1}%), for times when a meter gave no reading", decimals(kwh))
            }
        }
    });
    let from_records =
        jobs(&summary.from_records, "whose figure in Slurm is missing, is impossible or lacks a node");
    let facts = [("Estimated", estimated), ("From records", from_records)];
    facts.into_iter().filter_map(|(name, fact)| Some((name, fact?))).collect()
}

/// Each line's name, its kWh, and its part of the nodes' total. The last line is that total.
pub fn reconciliation(of: &Reconciliation) -> Vec<[String; 3]> {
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
    let percent = |joules| joules as f64 * 100.0 / of.nodes_joules.max(1) as f64;
    shown
        .map(|(name, joules, _)| {
            [name.to_owned(), format!("{:.decimals$}", kwh(joules)), format!("{:.1}%", percent(joules))]
        })
        .collect()
}

/// "12 345.67", with a narrow space, which means the same in every country.
pub fn grouped(figure: f64, decimals: usize) -> String {
    let mut text = format!("{:.decimals$}", figure.abs());
    let whole = text.find('.').unwrap_or(text.len());
    (1..whole).rev().skip(2).step_by(3).for_each(|at| text.insert(at, '\u{202f}'));
    if figure < 0.0 { format!("−{text}") } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_stand_apart() {
        let shown = [(999.0, 0), (1000.0, 0), (-1_234_567.891, 2)]
            .map(|(figure, decimals)| grouped(figure, decimals));
        assert_eq!(shown.map(|text| text.replace('\u{202f}', " ")), ["999", "1 000", "−1 234 567.89"]);
    }
}
