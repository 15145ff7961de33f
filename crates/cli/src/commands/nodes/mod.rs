//! `sjoule nodes`: every node's energy in a period, and the state of its meter.

mod table;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use sjoule_billing::overview::{self, Overview, SILENT_AFTER};
use sjoule_billing::records::RecordDir;
use sjoule_billing::slurm::hostlist;
use sjoule_billing::time::{self, BillingPeriod};

use crate::options::record_dir;
use crate::ui::{output, progress};
use crate::{Outcome, SUCCESS, setup};

const DEFAULT_PERIOD: Duration = Duration::from_secs(86_400);

const EXAMPLES: &str = "\
Examples:
  sjoule nodes                                        the last 24 hours
  sjoule nodes --problems                             which meters need attention?
  sjoule nodes --since 2025-05-01 --until 2025-06-01  to compare with the machine room's meter
  sjoule nodes gpu[01-16]                             one rack";

/// Show every node's energy in a period, and which meters need attention
///
/// It reads the records in EnergyRecordDir, which each node writes every quarter of an hour. The nodes
/// that need attention come first.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Only these nodes, in Slurm's short form
    #[arg(value_name = "NODES", value_parser = node_list)]
    only: Vec<BTreeSet<String>>,
    /// The period's start, in any form that sacct takes; by default a day before its end
    #[arg(short = 'S', long, value_name = "TIME", value_parser = time::parse)]
    since: Option<Timestamp>,
    /// The period's end; by default now
    #[arg(short = 'E', long, value_name = "TIME", value_parser = time::parse)]
    until: Option<Timestamp>,
    /// List only the nodes that need attention; the totals are still of all
    #[arg(long)]
    problems: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    records: record_dir::Arguments,
    #[command(flatten)]
    files: setup::Files,
}

fn node_list(text: &str) -> Result<BTreeSet<String>, &'static str> {
    hostlist::expand(text).map(BTreeSet::from_iter).ok_or("give nodes such as n1,n2 or gpu[01-16]")
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (zone, now) = (TimeZone::system(), time::now());
    let end = arguments.until.unwrap_or(now);
    let period = arguments.since.unwrap_or(end - DEFAULT_PERIOD)..end;
    BillingPeriod::new(Some(period.start), Some(period.end), &zone)?;
    let path = arguments.records.find(&arguments.files.quiet_settings()).context(
        "this cluster keeps no records; set EnergyRecordDir in acct_gather.conf, or name a folder with --records",
    )?;
    let (mut totals, problems) = {
        let bar = progress::bar("nodes");
        RecordDir::open(&path)?.node_totals(&period, &|done, all| {
            bar.set_length(all as u64);
            bar.set_position(done as u64);
        })
    };
    problems.messages().iter().for_each(output::note);
    ensure!(
        !totals.is_empty(),
        "{} has no records of that period; a node writes its first within a quarter of an hour, and slurmd's log says if it cannot",
        path.display()
    );

    let is_recent = now - SILENT_AFTER <= period.end;
    let only = BTreeSet::from_iter(arguments.only.iter().flatten());
    if !only.is_empty() {
        overview::keep_only(&mut totals, only);
    } else if !arguments.records.is_named() && is_recent {
        overview::add_nodes_that_never_wrote(&mut totals);
    }
    let mut overview = Overview::new(totals, &period, now, problems.spoil_sums());
    if arguments.json {
        overview.nodes.retain(|node| !arguments.problems || node.needs_attention());
        output::json(&overview)?;
    } else {
        let late = "\nNodes write every quarter of an hour, so the last minutes are not yet counted.";
        output::print(
            table::render(&overview, arguments.problems, &zone) + if is_recent { late } else { "" },
        )?;
    }
    Ok(SUCCESS)
}
