//! Says in words what a bill lacks, and what may make it wrong.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sjoule_billing::bill::{BillSummary, BillTerms, Examples, Hidden, Remark, Totals};
use sjoule_billing::input::written::shown;
use sjoule_billing::records::{Gaps, RecordedPeriod};
use sjoule_node::text::{counted, first_few};

use super::facts::{self, Fact};
use super::figures::{Digits, ungrouped};
use crate::ui::{output, quantity};

/// For how many different sets of missing days the nodes are named.
const MOST_GAPS: usize = 3;

/// The part of the overhead that may go unbilled without a warning.
const NOTABLE_UNBILLED: f64 = 0.005;

/// What is said about the jobs of a remark: what they did, and what follows from it.
const WARNINGS: [(Remark, &str, &str); 8] = [
    (
        Remark::MayBeBilledBefore,
        "began before the period and changed in size",
        "an earlier bill may have some of the same energy, so prorate from sacct and not from a file",
    ),
    (Remark::Overcharged, "paid for all of a shared node", "set EnergyAttribution=share to split it"),
    (Remark::Unfinished, "had not ended", "report again later to bill their part of this period"),
    (
        Remark::Resizing,
        "changed in size, and had not ended in the input",
        "Slurm has a job's energy in its last row, which is billed in its own period",
    ),
    (
        Remark::FromSteps,
        "had energy only in steps",
        "that may be too low, so set PrologFlags=Contain and EnergyRecordDir",
    ),
    (
        Remark::Incomplete,
        "used more than Slurm or the records know",
        "a node failed, or some of its records are missing",
    ),
    (
        Remark::WithoutId,
        "had no JobID",
        "repeated runs cannot be told apart, so check that no row comes twice and that none is a step",
    ),
    (
        Remark::NoEmbodied,
        "got too little of the embodied emissions, or none",
        "those need AllocCPUS, NodeList and ElapsedRaw from sacct, and a row for the nodes",
    ),
];

pub struct Caveats<'a> {
    pub terms: &'a BillTerms,
    pub totals: &'a Totals,
    pub summary: &'a BillSummary,
    /// False if `totals` are of one account or user out of the bill, who must not see the others' jobs.
    pub is_whole_bill: bool,
    /// Whether the figures include the energy that no job was charged.
    pub has_idle_energy: bool,
    pub digits: Digits,
}

impl<'a> Caveats<'a> {
    /// For the whole bill, in a terminal or for a program.
    pub fn new(terms: &'a BillTerms, totals: &'a Totals, summary: &'a BillSummary) -> Self {
        Self {
            terms,
            totals,
            summary,
            is_whole_bill: true,
            has_idle_energy: terms.has_overhead,
            digits: ungrouped,
        }
    }

    /// Whether nothing is known to be missing.
    pub fn is_complete(&self) -> bool {
        // A job whose figure suffers from a gap is in `is_too_low`. Otherwise a gap takes away only unallocated energy.
        let has_gaps = (self.has_idle_energy || self.is_of_site()) && self.summary.has_gaps();
        !(self.totals.is_too_low || self.summary.lacks_input() || has_gaps)
            && self.of_idle_energy().is_empty()
    }

    fn is_of_site(&self) -> bool {
        self.is_whole_bill && self.terms.has_all_jobs()
    }

    /// What is counted and not summed.
    pub fn not_summed(&self) -> Vec<String> {
        let count = |count: u64, noun, what| {
            (count > 0).then(|| format!("{} {what}", counted((self.digits)(count as f64, 0), noun)))
        };
        let kinds = [
            count(self.totals.sum.missing.into(), "job", "with no energy"),
            jobs(self.totals.jobs(Remark::Impossible), "with an impossible energy", self.digits),
            count(self.summary.repeats, "record", "that came before").filter(|_| self.is_whole_bill),
        ];
        kinds.into_iter().flatten().collect()
    }

    /// What may make the bill wrong.
    pub fn warnings(&self) -> Vec<String> {
        let Self { terms, totals, summary, digits, .. } = *self;
        let hidden = summary.hidden.map(|hidden| match hidden {
            Hidden::BySetting => "PrivateData=jobs hides other users' jobs from you, so they are not counted; an operator sees all",
            Hidden::ByRecords => "the records have jobs that sacct did not list; PrivateData=jobs may hide them from you",
        });
        let of_jobs = WARNINGS.iter().filter_map(|&(remark, what, then)| {
            Some(format!("{}; {then}", jobs(totals.jobs(remark), what, digits)?))
        });
        let without_row = (self.is_whole_bill && !summary.nodes_without_row.is_empty()).then(|| {
            format!(
                "the file of embodied emissions has no row for {}",
                nodes(Vec::from_iter(&summary.nodes_without_row), digits)
            )
        });
        let others = [
            self.sharing(),
            self.partial(),
            summary
                .has_unread_records
                .then(|| "some records could not be read, so energy may be missing".into()),
            without_row,
        ];
        let gaps = summary.records.iter().flat_map(|records| gaps(records, digits));
        let first = hidden.map(String::from).into_iter().chain(terms.rates.doubts());
        first
            .chain(of_jobs)
            .chain(others.into_iter().flatten())
            .chain(self.of_idle_energy())
            .chain(gaps)
            .collect()
    }

    /// What is missing of the energy that no job was charged.
    fn of_idle_energy(&self) -> Vec<String> {
        let Some(records) = self.summary.records.as_ref().filter(|_| self.has_idle_energy) else {
            return Vec::new();
        };
        let (idle, digits) = (records.sums.unallocated_joules, self.digits);
        let partial = partial_nodes(records, digits);
        let unbilled = self
            .summary
            .overhead
            .map(|overhead| overhead.unbilled_joules)
            .filter(|&joules| self.is_of_site() && joules > NOTABLE_UNBILLED * idle);
        let all = [
            records.late_start.map(|start| {
                format!(
                    "the records start at {}, so the idle energy before that is unknown",
                    shown(start, &self.terms.zone)
                )
            }),
            partial.map(|nodes| {
                format!("the idle energy is too low, because the meters cover only a part of {nodes}")
            }),
            unbilled.map(|joules| {
                format!(
                    "{} of the overhead are not billed here, because the input lacks the jobs that bear them",
                    facts::part(joules, idle as u64, digits)
                )
            }),
        ];
        all.into_iter().flatten().collect()
    }

    fn sharing(&self) -> Option<String> {
        let jobs = jobs(&self.summary.sharing, "ran on a shared node", self.digits)?;
        let jobs = if self.is_whole_bill {
            format!("at least {jobs}")
        } else {
            "some of the cluster's jobs ran on a shared node".into()
        };
        Some(format!("{jobs}; without EnergyAttribution=share, each was charged all of it"))
    }

    fn partial(&self) -> Option<String> {
        let amounts = self.totals.sum.amounts;
        let joules = amounts.breakdown.map(|parts| parts.partial_joules).filter(|&joules| joules > 0.0)?;
        let named = self
            .summary
            .records
            .as_ref()
            .filter(|_| self.is_of_site())
            .and_then(|records| partial_nodes(records, self.digits));
        let nodes = named.unwrap_or("their nodes".into());
        let part = facts::part(joules, amounts.joules, self.digits);
        Some(format!(
            "{part} are from partial meters, which cover only a part of {nodes}; the true energy is higher"
        ))
    }

    /// For a terminal.
    pub fn facts(&self) -> Vec<Fact> {
        let not_summed = self.not_summed().into_iter().map(|line| ("Not summed", line));
        not_summed.chain(self.warnings().into_iter().map(|line| ("Warning", line))).collect()
    }

    /// Writes them to stderr, beside a result that has no place for them.
    pub fn note(&self) {
        self.facts()
            .iter()
            .for_each(|(name, line)| output::note(format_args!("{}: {line}", name.to_lowercase())));
    }

    /// Writes to stderr what only the person who makes the bill needs to know.
    pub fn note_details(&self) {
        let unmatched =
            jobs(self.totals.jobs(Remark::Unmatched), "cannot be found in the records", self.digits)
                .map(|jobs| format!("{jobs}; add JobIDRaw, Start and End to sacct's --format"));
        let accounts =
            self.summary.idle_accounts.iter().map(|name| {
                format!("the account {name} has no jobs of its own; --tree adds its sub-accounts")
            });
        let is_open = self.terms.period.since.is_none() || self.terms.period.until.is_none();
        let idle_time = facts::measured(self.summary).filter(|_| self.has_idle_energy && is_open).map(|records| {
            let [from, to] = [records.span.start, records.span.end].map(|time| shown(time, &self.terms.zone));
            format!("the idle energy is from {from} up to {to}; give --since and --until, so that no other period has it too")
        });
        self.summary
            .record_problems
            .messages()
            .into_iter()
            .chain(unmatched)
            .chain(accounts)
            .chain(idle_time)
            .for_each(output::note);
    }
}

/// "2 jobs `what` (105, 106)", unless there is none.
pub fn jobs(jobs: &Examples, what: &str, digits: Digits) -> Option<String> {
    let more = if jobs.count > jobs.ids.len() as u64 { ", …" } else { "" };
    (jobs.count > 0).then(|| {
        format!("{} {what} ({}{more})", counted(digits(jobs.count as f64, 0), "job"), jobs.ids.join(", "))
    })
}

/// "n1", or "7 nodes (n1, n2, n3, n4, n5, …)".
fn nodes(names: Vec<&String>, digits: Digits) -> String {
    match names[..] {
        [only] => only.clone(),
        _ => format!("{} ({})", counted(digits(names.len() as f64, 0), "node"), first_few(names)),
    }
}

fn partial_nodes(records: &RecordedPeriod, digits: Digits) -> Option<String> {
    let partial = Vec::from_iter(
        records.nodes.iter().filter(|(_, node)| node.sums.partial_joules > 0.0).map(|(name, _)| name),
    );
    (!partial.is_empty()).then(|| nodes(partial, digits))
}

/// "2025-05-10 to 2025-05-11" for each run of days.
pub fn days(gaps: &Gaps) -> impl Iterator<Item = String> {
    gaps.days.iter().map(|days| match (days.start(), days.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first} to {last}"),
    })
}

/// Nodes that lack the same days are named together, and those that lack the most come first.
fn gaps(records: &RecordedPeriod, digits: Digits) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    records.gaps.iter().for_each(|(node, gaps)| {
        groups.entry(first_few(days(gaps))).or_default().push((node, gaps.length.as_secs()))
    });
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_cached_key(|(_, nodes)| Reverse(nodes.iter().map(|(_, seconds)| seconds).sum::<u64>()));
    let others: usize = groups.iter().skip(MOST_GAPS).map(|(_, nodes)| nodes.len()).sum();
    let named = groups.into_iter().take(MOST_GAPS).map(|(days, group)| {
        let (names, seconds): (Vec<_>, Vec<_>) = group.into_iter().unzip();
        let (most, up_to) = (seconds.iter().copied().max().unwrap_or(0), if names.len() > 1 { "up to " } else { "" });
        format!(
            "the records of {} lack {up_to}{}, on {days} (UTC); unless a node was off then, only Slurm's figures of its jobs are known",
            nodes(names, digits),
            quantity::duration(most)
        )
    });
    let more = (others > 0).then(|| {
        format!(
            "the records of {} lack other days; missing_records in `sjoule report --json` lists them",
            counted(digits(others as f64, 0), "more node")
        )
    });
    named.chain(more).collect()
}
