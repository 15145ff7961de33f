//! `sjoule nodes`: every node's energy in a period, and the state of its meter.

mod csv;
mod power;
mod table;

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use sjoule_billing::overview::{self, Overview, SILENT_AFTER};
use sjoule_billing::records::RecordDir;
use sjoule_billing::slurm::hostlist::{self, BadList};
use sjoule_billing::time::{self, BillingPeriod};

use self::table::Listed;
use crate::options::record_dir;
use crate::ui::{output, progress, quantity};
use crate::{Outcome, SUCCESS, setup};

const DEFAULT_PERIOD: Duration = Duration::from_secs(86_400);

const EXAMPLES: &str = "\
Examples:
  sjoule nodes                                        the last 24 hours
  sjoule nodes --problems                             which meters need attention?
  sjoule nodes --since 2025-05-01 --until 2025-06-01  to compare with the machine room's meter
  sjoule nodes gpu[01-16]                             one rack
  sjoule nodes --since now-30days --limit 400kW       when was the room over its limit?";

/// Show the nodes' energy and the cluster's power, and which meters need attention
///
/// It reads the records in EnergyRecordDir, which each node writes every quarter of an hour. The nodes
/// that need attention come first.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Only these nodes, in Slurm's short form
    #[arg(value_name = "NODES", value_parser = node_list)]
    only: Vec<String>,
    /// The period's start, in any form that sacct takes; by default a day before its end
    #[arg(short = 'S', long, value_name = "TIME", value_parser = time::parse)]
    since: Option<Timestamp>,
    /// The period's end; by default now
    #[arg(short = 'E', long, value_name = "TIME", value_parser = time::parse)]
    until: Option<Timestamp>,
    /// List only the nodes that need attention; the totals are still of all
    #[arg(long)]
    problems: bool,
    /// List every node; otherwise a terminal shows the healthy nodes of a large cluster in one line
    #[arg(short, long, conflicts_with = "problems")]
    all: bool,
    /// Mark the time above this power, such as 400kW, and name the jobs that drew the most then
    #[arg(long, value_name = "POWER", value_parser = quantity::parse_power, conflicts_with = "csv")]
    limit: Option<f64>,
    /// Print a row of CSV for each node
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    records: record_dir::Arguments,
    #[command(flatten)]
    files: setup::Files,
}

fn node_list(text: &str) -> Result<String, BadList> {
    hostlist::count(text).map(|_| text.into())
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (zone, now) = (TimeZone::system(), time::now());
    let end = arguments.until.unwrap_or(now);
    let period = arguments.since.unwrap_or(end - DEFAULT_PERIOD)..end;
    BillingPeriod::new(Some(period.start), Some(period.end), &zone)?;
    let only = BTreeSet::from_iter(hostlist::expand(&arguments.only.join(","))?);
    let path = arguments.records.find(&arguments.files.quiet_settings()).context(
        "this cluster keeps no records; set EnergyRecordDir in acct_gather.conf, or name a folder with --records",
    )?;
    let dir = RecordDir::open(&path)?;
    let mut recorded = dir.node_totals(&period, &only, &progress::mover(&progress::bar("nodes")));
    recorded.problems.messages().iter().for_each(output::note);
    ensure!(
        !recorded.nodes.is_empty() || !only.is_empty(),
        "{} has no records of that period; a node writes its first within a quarter of an hour, and slurmd's log says if it cannot",
        path.display()
    );

    let is_recent = now - SILENT_AFTER <= period.end;
    only.iter().for_each(|name| _ = recorded.nodes.entry(name.clone()).or_default());
    if only.is_empty() && !arguments.records.is_named() && is_recent {
        overview::add_nodes_that_never_wrote(&mut recorded.nodes);
    }
    let mut overview = Overview::new(recorded, &period, now);
    if let Some(watts) = arguments.limit {
        overview.power.set_limit(
            watts,
            &dir,
            &only,
            &progress::mover(&progress::bar("days above the limit")),
        );
    }
    if arguments.json || arguments.csv {
        overview.nodes.retain(|node| !arguments.problems || node.needs_attention());
        return if arguments.json { output::json(&overview) } else { output::print(csv::render(&overview)) }
            .map(|()| SUCCESS);
    }
    let listed = match arguments.problems {
        true => Listed::Problems,
        false if arguments.all || !io::stdout().is_terminal() => Listed::All,
        false => Listed::Few,
    };
    let late = "\nNodes write every quarter of an hour, so the last minutes are not yet counted.";
    let table = table::render(&overview, listed, &zone) + if is_recent { late } else { "" };
    output::print(output::sections([table, power::render(&overview, &zone)]))?;
    Ok(SUCCESS)
}
