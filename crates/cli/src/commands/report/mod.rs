//! `sjoule report`: the energy, carbon and cost of jobs, from Slurm's accounts and the nodes' records.
//!
//! Runs flow from `source` through `sacct` into `bill`, which has `split` divide each over time, with the
//! help of `recorded`. The rows go to `table`, `export` and `html`.

mod accounts;
mod bill;
mod calendar;
mod export;
mod groups;
mod html;
mod progress;
mod recorded;
pub mod sacct;
mod sharing;
mod source;
mod split;
mod sum;
mod summary;
mod table;

use std::fs;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Context;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use self::accounts::Accounts;
use self::bill::{Bill, Site};
use self::calendar::Calendar;
use self::export::{Export, Form};
use self::groups::{By, Row};
use self::html::Statement;
use self::progress::Progress;
use self::recorded::Recorded;
use self::sacct::{Column, Needs, Record};
use self::split::Splitter;
use self::sum::Sum;
use self::summary::{Summary, Terms};
use self::table::Largest;
use super::period::{self, Period};
use super::rates::{self, Rates};
use super::{Outcome, SUCCESS, output, record_dir, setup};
use crate::energy::Attribution;
use crate::records::RecordDir;

const USUAL_PERIOD: SignedDuration = SignedDuration::from_hours(30 * 24);
const USUAL_ROWS: usize = 20;
/// The exit status that clap gives for it.
const WRONG_USAGE: u8 = 2;

const EXAMPLES: &str = "\
Examples:
  sjoule report --carbon-intensity 230 --price 0.28
  sjoule report --by account --since 2025-05-01 --until 2025-06-01 --csv
  sjoule report --by account,month --prorate --price prices.csv --pue 1.3
  sjoule report --tree -A physics -S 2025-05-01 -E 2025-06-01 --html may.html
  sjoule report --by job --top 10 may.txt

Price, CarbonIntensity and PUE in /etc/sjoule.conf are the site's defaults.
The exit status is 1 if sacct fails, a record cannot be read, or a rate file lacks a time.";

/// Report kWh, CO2e and cost by job, user, account, partition, day or month
///
/// Asks sacct for the jobs that ended in a period, or reads its saved output. Jobs with no energy,
/// and impossible records left by other plugins, are counted apart and never summed.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Saved output of sacct, or - for stdin
    #[arg(value_name = "FILE", long_help = format!("Saved output of sacct, or - for stdin\n\nBest made with: sacct -aDP -S TIME -o {}", sacct::FORMAT))]
    files: Vec<PathBuf>,
    /// What a row stands for; several may be joined with commas
    #[arg(long, value_enum, value_delimiter = ',', default_value = "user")]
    by: Vec<By>,
    /// The period's start, in any form that sacct takes; by default 30 days ago, and none for files
    #[arg(short = 'S', long, value_name = "TIME", value_parser = period::time)]
    since: Option<Timestamp>,
    /// The period's end, which it does not include; by default now, and none for files
    #[arg(short = 'E', long, value_name = "TIME", value_parser = period::time)]
    until: Option<Timestamp>,
    /// Split each job over the time in which it ran, and do not bill all of it at its end
    #[arg(long)]
    prorate: bool,
    /// Only the jobs of these users
    #[arg(short, long, value_name = "NAMES", value_delimiter = ',')]
    user: Vec<String>,
    /// Only the jobs of these accounts
    #[arg(short = 'A', long, value_name = "NAMES", value_delimiter = ',')]
    account: Vec<String>,
    /// Accounts include their sub-accounts, as sacctmgr has them
    #[arg(long)]
    tree: bool,
    #[command(flatten)]
    rates: rates::Arguments,
    /// A job that averages more than this on each node is impossible
    #[arg(long, value_name = "WATTS", default_value_t = 30_000, value_parser = clap::value_parser!(u32).range(1..))]
    max_watts: u32,
    /// Show the N largest rows of the table, and the sum of the others; by default 20, or all days and months
    #[arg(long, value_name = "N", conflicts_with_all = ["csv", "json"])]
    top: Option<NonZeroUsize>,
    /// Print every row as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print every row as JSON
    #[arg(long)]
    json: bool,
    /// Also write a statement to this file, as one web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The currency of the price, for the statement to name
    #[arg(long, value_name = "NAME", requires = "html")]
    currency: Option<String>,
    #[command(flatten)]
    records: record_dir::Arguments,
    #[command(flatten)]
    setup: setup::Files,
}

impl Arguments {
    /// Wrong usage that clap cannot see.
    fn mistake(&self) -> Option<&'static str> {
        if (1..self.by.len()).any(|at| self.by[..at].contains(&self.by[at])) {
            return Some("--by names a column twice");
        }
        (self.top.is_some() && self.has_nested_rows())
            .then_some("--top cannot shorten a tree, whose rows include each other; choose accounts with -A")
    }

    /// By whom idle GPUs are listed.
    fn owner(&self) -> By {
        if self.by.contains(&By::Account) && !self.by.contains(&By::User) { By::Account } else { By::User }
    }

    fn has_dates(&self) -> bool {
        self.by.iter().any(|by| by.is_time())
    }

    /// Whether the row of an account includes those of its sub-accounts.
    fn has_nested_rows(&self) -> bool {
        self.tree && self.by.contains(&By::Account) && !self.by.contains(&By::Job)
    }

    fn period(&self, zone: &TimeZone) -> anyhow::Result<Period> {
        let now = self.files.is_empty().then(period::now);
        Period::new(self.since.or(now.map(|now| now - USUAL_PERIOD)), self.until.or(now), zone)
    }

    fn needs(&self, rates: &Rates) -> Needs {
        let filters = [(Column::User, &self.user), (Column::Account, &self.account)];
        let filters = filters.into_iter().filter(|(_, names)| !names.is_empty()).map(|(column, _)| column);
        let start = self.prorate || rates.vary();
        Needs {
            columns: self.by.iter().filter_map(|by| by.column()).chain(filters).collect(),
            start,
            end: start || self.has_dates() || self.since.is_some() || self.until.is_some(),
        }
    }
}

/// Where the rows go.
struct Sink<'a> {
    /// For the table and the statement.
    largest: Option<Largest>,
    export: Option<Export<'a>>,
}

impl<'a> Sink<'a> {
    fn new(arguments: &Arguments, terms: &'a Terms<'a>) -> Self {
        let form = arguments.csv.then_some(Form::Csv).or(arguments.json.then_some(Form::Json));
        let is_ordered = terms.tree || arguments.has_dates() && !arguments.by.contains(&By::Job);
        let limit = arguments.top.map_or(if is_ordered { usize::MAX } else { USUAL_ROWS }, NonZeroUsize::get);
        Self {
            largest: (form.is_none() || arguments.html.is_some()).then(|| Largest::new(limit, is_ordered)),
            export: form.map(|form| Export::new(form, terms)),
        }
    }

    fn row(&mut self, row: &Row) -> anyhow::Result<()> {
        self.largest.iter_mut().for_each(|largest| largest.offer(row));
        self.export.iter_mut().try_for_each(|export| export.row(row)).context("cannot write to stdout")
    }

    fn finish(self, terms: &Terms, summary: &Summary) -> anyhow::Result<()> {
        match (self.export, self.largest) {
            (Some(export), _) => {
                export.finish(summary).context("cannot write to stdout")?;
                summary
                    .counted_apart()
                    .iter()
                    .for_each(|line| output::note(format_args!("not summed: {line}")));
                summary.warnings().iter().for_each(|line| output::note(format_args!("warning: {line}")));
            }
            (None, Some(largest)) if summary.total != Sum::default() || summary.reconciliation.is_some() => {
                output::print(table::render(&largest, terms, summary))?;
            }
            (None, _) => {
                output::note(format_args!("no job was found; the period is: {}", terms.period_in_words()))
            }
        }
        Ok(())
    }
}

pub fn run(arguments: &Arguments) -> Outcome {
    let by = &arguments.by;
    if let Some(mistake) = arguments.mistake() {
        output::error(mistake);
        return Ok(WRONG_USAGE);
    }
    let (rates, zone) = (Rates::load(&arguments.rates)?, TimeZone::system());
    let (period, prorate) = (arguments.period(&zone)?, arguments.prorate);
    let has_days = arguments.has_dates() || arguments.html.is_some();
    let calendar = Calendar { period, zone: zone.clone(), has_days };
    let (owner, tree) = (arguments.owner(), arguments.has_nested_rows());
    let terms = Terms { by, owner, tree, period, zone, prorate, rates: &rates };

    let mut sink = Sink::new(arguments, &terms);
    let site = site(arguments, &calendar, &rates)?;
    let mut bill =
        Bill::new(arguments, Splitter { calendar: &calendar, rates: &rates, prorate }, site, &mut sink);
    let rows_scroll_past =
        (arguments.csv || arguments.json) && by.contains(&By::Job) && io::stdout().is_terminal();
    let notes =
        read(arguments, period, &arguments.needs(&rates), &Progress::start(!rows_scroll_past), &mut bill)?;
    let (summary, details) = bill.finish(arguments.files.is_empty().then(period::now))?;
    notes.iter().chain(&summary.notes()).for_each(output::note);

    sink.largest.iter_mut().for_each(Largest::trim);
    if let (Some(path), Some(mut details), Some(rows)) = (&arguments.html, details, &sink.largest) {
        details.largest_jobs.trim();
        let statement = Statement { arguments, terms: &terms, summary: &summary, details: &details, rows };
        fs::write(path, statement.to_string()).with_context(|| format!("cannot write {}", path.display()))?;
    }
    sink.finish(&terms, &summary)?;
    Ok(SUCCESS)
}

fn site<'a>(arguments: &Arguments, calendar: &'a Calendar, rates: &'a Rates) -> anyhow::Result<Site<'a>> {
    let settings = arguments.setup.settings();
    let cluster =
        arguments.setup.read_slurm_conf().ok().and_then(|conf| conf.value("ClusterName").map(String::from));
    // A report from files must not wait for a slurmctld that may be out of reach.
    let records = &arguments.records;
    let dir =
        if arguments.files.is_empty() { records.find(&settings) } else { records.configured(&settings) };
    let dir = dir.as_deref().and_then(|path| {
        RecordDir::open(path)
            .map_err(|error| output::note(format_args!("{error}; reporting without them")))
            .ok()
    });
    Ok(Site {
        has_shares: settings.attribution == Attribution::Share,
        tree: arguments.tree.then(|| Accounts::read(cluster.as_deref(), &arguments.account)).transpose()?,
        records: dir.map(|dir| Recorded::new(dir, calendar, rates)),
        cluster,
    })
}

/// Takes in every job, and returns what the user should know about the input.
fn read(
    arguments: &Arguments,
    period: Period,
    needs: &Needs,
    progress: &Progress,
    bill: &mut Bill,
) -> anyhow::Result<Vec<String>> {
    let mut take = |job: &Record| {
        progress.count_job();
        bill.add(job)
    };
    if arguments.files.is_empty() {
        return source::sacct(period, arguments.prorate, needs, &mut take);
    }
    let mut notes = Vec::new();
    for path in &arguments.files {
        notes.extend(source::file(path, needs, &mut take)?);
    }
    Ok(notes)
}
