//! `sjoule savings`: where energy went without a result, and what to do about it.

mod advice;
mod table;

use std::num::NonZeroUsize;

use anyhow::bail;
use serde_json::{Value, json};
use sjoule_billing::bill::{By, Largest, Remark, Sum, Totals};
use sjoule_billing::savings::{Failures, Kind, Ranked, Saving, Savings};

use crate::options::jobs;
use crate::options::site::Defaults;
use crate::runs::Source;
use crate::ui::bill::caveats::Caveats;
use crate::ui::bill::facts;
use crate::ui::bill::figures::{Amounts, Figures};
use crate::ui::output;
use crate::{Outcome, SUCCESS};

const EXAMPLES: &str = "\
Examples:
  sjoule savings                               the last 30 days
  sjoule savings -S 2025-05-01 -E 2025-06-01   one month
  sjoule savings --tree -A physics --top 20    one project, with more of its jobs
  sjoule savings -S 05/01 -E 06/01 may.txt     from saved output of sacct";

/// Rank where energy went without a result, and say what to change
///
/// There are three kinds: nodes that were idle, GPUs that jobs held and left idle, and jobs that failed,
/// timed out, ran out of memory or lost a node. No joule is in two of them. The first two need records.
/// It also names the jobs whose GPUs used the most, for `sjoule tune`.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    jobs: jobs::Arguments,
    /// List the N largest cases of each kind
    #[arg(long, value_name = "N", default_value = "5")]
    top: NonZeroUsize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What was found, ready to be shown.
struct Found<'a> {
    /// The largest first.
    savings: Vec<Saving>,
    failures: Failures,
    busy_gpus: Largest,
    /// The kinds that cannot be known, each with the reason.
    unknown: Vec<(Kind, &'static str)>,
    caveats: Caveats<'a>,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (terms, cluster) = arguments.jobs.read(&Defaults::read())?;
    let (mut savings, mut totals) = (Savings::new(arguments.top.get()), Totals::default());
    let summary = Source::new(&terms, &cluster, &[By::State]).bill(|_| Ok(()), &mut |billed| {
        totals.add(billed);
        savings.add(billed);
        Ok(())
    })?;
    let records = facts::measured(&summary);
    let mut unknown = match records {
        None => [Kind::IdleNodes, Kind::IdleGpus]
            .map(|kind| (kind, "it needs the nodes' records of this period; see EnergyRecordDir"))
            .into(),
        Some(_) if !terms.has_all_jobs() => vec![(Kind::IdleNodes, "it belongs to no user and no account")],
        Some(records) => {
            if let Some(gap) =
                terms.rates.gaps(&records.span).filter(|_| !records.sums.unallocated_charge.is_known())
            {
                bail!("the idle nodes: {gap}");
            }
            savings.add_idle_nodes(records);
            Vec::new()
        }
    };
    let has_idle_energy = unknown.is_empty();
    if records.is_some() && totals.jobs(Remark::Unmatched).count > 0 {
        unknown
            .push((Kind::IdleGpus, "some jobs cannot be found in the records; add JobIDRaw, Start and End"));
    }
    let Ranked { mut savings, failures, busy_gpus } = savings.ranked();
    savings.retain(|saving| unknown.iter().all(|(kind, _)| *kind != saving.kind));
    let caveats = Caveats { has_idle_energy, ..Caveats::new(&terms, &totals, &summary) };
    let found = Found { savings, failures, busy_gpus, unknown, caveats };
    found.caveats.note_details();
    if arguments.json {
        output::json(&found.json())?;
        found.caveats.note();
    } else {
        output::print(table::render(&found))?;
    }
    Ok(SUCCESS)
}

impl Found<'_> {
    /// The energy that the savings are a part of: that of the jobs, and that which no job was charged.
    fn all_joules(&self) -> u64 {
        let jobs = self.caveats.totals.sum.amounts;
        let excess = jobs.breakdown.map_or(0.0, |parts| parts.excess_joules);
        let idle = self
            .savings
            .iter()
            .filter(|saving| saving.kind == Kind::IdleNodes)
            .map(|saving| saving.sum.amounts.joules);
        idle.fold(jobs.joules.saturating_sub(excess as u64), u64::saturating_add)
    }

    fn json(&self) -> Value {
        let Caveats { terms, summary, .. } = self.caveats;
        let with = |amounts: Amounts, more: Vec<(&str, Value)>| {
            let mut value = json!(amounts);
            more.into_iter().for_each(|(name, more)| value[name] = more);
            value
        };
        let amounts = |sum: &Sum| Figures::plain(&terms.rates).amounts(&known(sum));
        let cases = |kind: Kind, largest: &Largest| {
            Value::from_iter(largest.rows().map(|case| {
                let labels = kind.labels().into_iter().zip(&case.labels);
                with(amounts(&case.sum), labels.map(|(name, label)| (name, json!(label))).collect())
            }))
        };
        let savings = self.savings.iter().map(|Saving { kind, sum, largest }| {
            let advice = json!(advice::of(*kind, self));
            with(
                amounts(sum),
                vec![
                    ("kind", kind.name().into()),
                    ("count", sum.jobs.into()),
                    ("cases", cases(*kind, largest)),
                    ("advice", advice),
                ],
            )
        });
        let unknown =
            self.unknown.iter().map(|(kind, reason)| json!({ "kind": kind.name(), "reason": reason }));
        json!({
            "savings": Vec::from_iter(savings),
            "to_tune": { "cases": cases(Kind::IdleGpus, &self.busy_gpus), "advice": [advice::TUNE] },
            "unknown": Vec::from_iter(unknown),
            "all_joules": self.all_joules(),
            "period": facts::period_json(terms),
            "rates": terms.rates,
            "method": facts::method_json(summary),
            "complete": self.caveats.is_complete(),
            "warnings": self.caveats.warnings(),
        })
    }
}

/// A kind that has no case has used 0 J, which is not the same as unknown.
fn known(sum: &Sum) -> Sum {
    Sum { jobs: sum.jobs.max(1), ..*sum }
}
