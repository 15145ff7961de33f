//! `sjoule nodes`: every node's energy in a period, and the state of its meter.

mod overview;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use self::overview::{Node, Overview, SILENT_AFTER};
use super::period::{self, Period};
use super::progress_bar::ProgressBar;
use super::{Outcome, SUCCESS, hostlist, output, record_dir, setup, slurm_command};
use crate::os;
use crate::records::{NodeTotals, RecordDir, Span, Time};

const DEFAULT_PERIOD: Duration = Duration::from_secs(86_400);
/// sinfo keeps trying for much longer while slurmctld is down.
const SINFO_TIMEOUT: Duration = Duration::from_secs(3);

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
    #[arg(short = 'S', long, value_name = "TIME", value_parser = period::time)]
    since: Option<Timestamp>,
    /// The period's end; by default now
    #[arg(short = 'E', long, value_name = "TIME", value_parser = period::time)]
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
    let (zone, now) = (TimeZone::system(), Time::from(period::now()));
    let end = arguments.until.map_or(now, Time::from);
    let period = Span { start: arguments.since.map_or(end - DEFAULT_PERIOD, Time::from), end };
    Period::new(Some(period.start.into()), Some(period.end.into()), &zone)?;
    let path = arguments.records.find(&arguments.files.quiet_settings()).context(
        "this cluster keeps no records; set EnergyRecordDir in acct_gather.conf, or name a folder with --records",
    )?;
    let (mut totals, problems) = {
        let bar = ProgressBar::new("nodes");
        RecordDir::open(&path)?.node_totals(period, &|done, all| bar.show(done, all))
    };
    problems.messages().iter().for_each(output::note);
    ensure!(
        !totals.is_empty(),
        "{} has no records of that period; a node writes its first within a quarter of an hour, and slurmd's log says if it cannot",
        path.display()
    );

    let is_recent = now.since(period.end) <= SILENT_AFTER;
    let only = BTreeSet::from_iter(arguments.only.iter().flatten());
    if !only.is_empty() {
        totals.retain(|name, _| only.contains(name));
        only.into_iter().for_each(|name| _ = totals.entry(name.clone()).or_default());
    } else if !arguments.records.is_named() && is_recent {
        add_nodes_that_never_wrote(&mut totals);
    }
    let nodes = totals.into_iter().map(|(name, totals)| Node::new(name, &totals, period, now));
    let mut overview = Overview::new(nodes.collect(), period, problems.spoil_sums());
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

/// A node on which the folder is not mounted has no file, and only Slurm knows that it exists.
fn add_nodes_that_never_wrote(totals: &mut BTreeMap<String, NodeTotals>) {
    let ask = || slurm_command::output("sinfo", &["--all", "--Node", "--noheader", "--format=%N %n %T"]);
    let Some(Ok(listed)) = os::within(SINFO_TIMEOUT, ask) else { return };
    for line in listed.lines() {
        let [name, host, state] = Vec::from_iter(line.split_whitespace())[..] else { continue };
        // Slurm marks a node that it has powered down with a tilde.
        let is_expected = !state.contains('~') && !state.starts_with("future");
        if is_expected && !totals.contains_key(host.split('.').next().unwrap_or(host)) {
            totals.entry(name.into()).or_default();
        }
    }
}
