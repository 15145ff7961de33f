//! `sjoule budget`: what each account has used of its allowance, and stopping those that have spent it.

mod enforce;
mod table;

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use jiff::tz::TimeZone;
use serde_json::{Value, json};
use sjoule_billing::bill::{BillSummary, BillTerms, By, Cluster};
use sjoule_billing::budget::{self, Budget, Standing, Usage};
use sjoule_billing::slurm::accounts::AccountTree;
use sjoule_billing::slurm::config::{self, Visible};
use sjoule_billing::slurm::job_limits::Associations;
use sjoule_billing::slurm::sacct::Run;
use sjoule_billing::time;
use sjoule_node::text::counted;

use self::enforce::Enforcement;
use crate::options::cluster;
use crate::options::site::{Defaults, Key};
use crate::runs::Source;
use crate::ui::bill::caveats::Caveats;
use crate::ui::bill::facts;
use crate::ui::bill::figures::tidied;
use crate::ui::output;
use crate::{FAILURE, Outcome, SUCCESS};

/// For how many unknown accounts a similar name is looked for, which is slow.
const MOST_SUGGESTIONS: usize = 20;

const EXAMPLES: &str = "\
Examples:
  sjoule budget                      your accounts' budgets, or all for root
  sjoule budget --file budgets.csv   try a new file
  sjoule budget -A physics --json
  sjoule budget --enforce            what sjoule-budget.timer runs
  sjoule budget --release            let all stopped accounts run again

The file has rows such as these. A budget includes its sub-accounts, and not the day on which it ends.
  account,kwh,since,until
  physics,50000,2025-01-01,2026-01-01";

/// Show the accounts' energy budgets, and stop those that are spent
///
/// Use is prorated, and includes running jobs as far as the records know them. With --enforce, a spent
/// account gets GrpJobs=0: its running jobs finish, and the others wait. Its own value comes back when
/// the budget is raised, ends or is removed.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The file of budgets; by default Budgets in /etc/sjoule.conf
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Show only the budgets that cover these accounts
    #[arg(short = 'A', long, value_name = "NAMES", value_delimiter = ',', conflicts_with_all = ["enforce", "release"])]
    account: Vec<String>,
    /// Show every budget, and not only those of your accounts
    #[arg(short, long, conflicts_with_all = ["account", "release"])]
    all: bool,
    /// Stop the accounts that are spent, and release those that no longer are
    #[arg(long, conflicts_with = "release")]
    enforce: bool,
    /// Lift every stop that --enforce has made, or with --file those of that file
    #[arg(long)]
    release: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "release")]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Arguments,
}

/// A budget as it is shown.
struct Row {
    standing: Standing,
    /// Whether Slurm has `GrpJobs=0` for the account.
    is_stopped: bool,
}

pub fn run(arguments: &Arguments) -> Outcome {
    if arguments.release {
        return enforce::release(arguments.file.as_deref());
    }
    let path = match &arguments.file {
        Some(path) => path.clone(),
        None => Defaults::read().path(Key::Budgets)?.context(
            "there are no budgets; name their file with --file, or with Budgets in /etc/sjoule.conf",
        )?,
    };
    // The lock comes first. Otherwise a slow run could undo what a later one has done.
    let enforcement = arguments.enforce.then(|| Enforcement::begin(&path)).transpose()?;
    let (zone, now) = (TimeZone::system(), time::now());
    let budgets = read(&path, arguments.enforce, &zone)?;
    let cluster = arguments.cluster.read(true);
    let tree = AccountTree::read(cluster.name.as_deref(), &[])?;
    let mut associations = Associations::read(cluster.name.as_deref())?;
    // An account that has been deleted, or is only on another cluster, can still have a budget of the past.
    let exists = |Budget { account, until, .. }: &Budget| {
        let is_here = associations.limits.is_empty() || associations.limits.contains_key(account);
        tree.has(account) && (is_here || until.is_some_and(|until| until <= now))
    };
    let (budgets, missing): (Vec<_>, Vec<_>) = budgets.into_iter().partition(exists);
    let unknown = tell_unknown(&missing, &tree, &path, cluster.visible);

    let mut usage = Usage::new(arguments.wanted(budgets, &tree, &associations)?, now);
    let terms = usage.terms();
    let summary = terms
        .as_ref()
        .map(|terms| count(&mut usage, terms, &cluster, &tree))
        .transpose()?
        .unwrap_or_default();
    let (mut standings, mut has_failed) = (usage.standings(summary.lacks_input()), unknown > 0);
    if let Some(enforcement) = enforcement {
        let (name, limits) = (cluster.name.as_deref(), &mut associations.limits);
        has_failed |= !enforcement.finish(name, &mut standings, limits, unknown == 0, now)?;
    }

    let is_stopped = |standing: &Standing| {
        standing.is_current && associations.limits.get(&standing.budget.account) == Some(&Some(0))
    };
    let rows = Vec::from_iter(
        standings.into_iter().map(|standing| Row { is_stopped: is_stopped(&standing), standing }),
    );
    let terms = terms.unwrap_or_default();
    let caveats = Caveats::new(&terms, &usage.totals, &summary);
    caveats.note_details();
    if arguments.json {
        let budgets = Vec::from_iter(rows.iter().map(|row| row.json(&zone)));
        output::json(
            &json!({ "budgets": budgets, "method": facts::method_json(&summary), "warnings": caveats.warnings() }),
        )?;
        caveats.note();
    } else {
        output::print(table::render(rows, &caveats, now))?;
    }
    Ok(if has_failed { FAILURE } else { SUCCESS })
}

/// With `is_enforced`, the file decides whose jobs run, so nobody but root may be able to change it.
pub fn read(path: &Path, is_enforced: bool, zone: &TimeZone) -> anyhow::Result<Vec<Budget>> {
    let trusted =
        if is_enforced { sjoule_node::config::files::resolve_trusted(path) } else { Ok(path.into()) };
    let file = trusted.and_then(File::open).with_context(|| format!("cannot use {}", path.display()))?;
    let budgets = budget::read(file, zone).with_context(|| path.display().to_string())?;
    let last_day = |budget: &&Budget| {
        let until = budget.until.map(|until| zone.to_datetime(until));
        until.is_some_and(|until| {
            until.date() == until.date().last_of_month() && until == until.start_of_day()
        })
    };
    if let Some(Budget { line, until: Some(until), .. }) = budgets.iter().find(last_day) {
        let day = zone.to_datetime(*until).date();
        output::note(format_args!(
            "{}: line {line}: a budget ends before its until, so {day} is not in it; write the next day to include it",
            path.display()
        ));
    }
    Ok(budgets)
}

/// Names the `budgets`, whose accounts were not found. Returns how many of them are mistakes.
fn tell_unknown(budgets: &[Budget], tree: &AccountTree, path: &Path, visible: Visible) -> usize {
    // `PrivateData=accounts` hides other people's accounts.
    if visible != Visible::All && !budgets.is_empty() && config::hides_accounts() {
        output::note(format_args!(
            "left out {} of accounts that you may not see",
            counted(budgets.len(), "budget")
        ));
        return 0;
    }
    for (index, Budget { line, account, .. }) in budgets.iter().enumerate() {
        let suggestion = (index < MOST_SUGGESTIONS).then(|| tree.require(account).err()).flatten();
        let why = suggestion
            .map_or_else(|| format!("this cluster has no account {account}"), |error| error.to_string());
        output::error(format_args!("{}: line {line}: {why}", path.display()));
    }
    budgets.len()
}

impl Arguments {
    /// The budgets that cover the accounts of `-A`, or else those of this user, if she has any.
    fn wanted(
        &self,
        mut budgets: Vec<Budget>,
        tree: &AccountTree,
        associations: &Associations,
    ) -> anyhow::Result<Vec<Budget>> {
        let asked = Vec::from_iter(self.account.iter().map(|name| name.to_lowercase()));
        asked.iter().try_for_each(|name| tree.require(name))?;
        let user = config::own_name()
            .filter(|name| !self.all && !self.enforce && asked.is_empty() && name != "root");
        let own = associations
            .users
            .iter()
            .filter(|[name, _]| Some(name) == user.as_ref())
            .map(|[_, account]| account);
        let covering = BTreeSet::from_iter(asked.iter().chain(own).flat_map(|account| tree.path(account)));
        let covers = |budget: &Budget| covering.contains(&budget.account);
        if !asked.is_empty() || budgets.iter().any(covers) {
            budgets.retain(covers);
        }
        Ok(budgets)
    }
}

/// Adds the jobs of all budgets to `usage`, in one pass.
fn count(
    usage: &mut Usage,
    terms: &BillTerms,
    cluster: &Cluster,
    tree: &AccountTree,
) -> anyhow::Result<BillSummary> {
    let is_own = |run: &Run| match &cluster.name {
        Some(name) if !run.cluster.is_empty() && !name.eq_ignore_ascii_case(&run.cluster) => {
            bail!(
                "sacct lists the jobs of the cluster {}, and not of {name}; choose the cluster with SLURM_CONF",
                run.cluster
            )
        }
        _ => Ok(()),
    };
    Source::new(terms, cluster, &[By::Account]).bill(is_own, &mut |billed| {
        usage.add(billed, tree);
        Ok(())
    })
}

impl Row {
    fn json(&self, zone: &TimeZone) -> Value {
        let Standing { budget, used_kwh, is_too_low, is_current, runs_out, .. } = &self.standing;
        json!({
            "account": budget.account,
            "kwh": budget.kwh,
            "since": facts::iso(budget.since, zone),
            "until": budget.until.map(|until| facts::iso(until, zone)),
            "used_kwh": tidied(Some(*used_kwh)),
            "complete": !is_too_low,
            "status": self.standing.status(),
            "runs_out": runs_out.map(|time| zone.to_datetime(time).date().to_string()),
            "current": is_current,
            "stopped": self.is_stopped,
        })
    }
}
