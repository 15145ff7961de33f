//! `sjoule report`: the energy, carbon and cost of jobs, from Slurm's accounts and the nodes' records.

mod chart;
mod export;
mod statement;
mod table;
mod wording;

use std::fs;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Context;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use sjoule_billing::bill::{Bill, BillRow, BillSummary, BillTerms, By, Cluster, Largest, Sum, TakeRow};
use sjoule_billing::records::RecordDir;
use sjoule_billing::run_energy::DEFAULT_MAX_WATTS;
use sjoule_billing::slurm::accounts::AccountTree;
use sjoule_billing::slurm::sacct;
use sjoule_billing::time::{self, BillingPeriod};
use sjoule_energy::Attribution;

use self::export::{Export, Form};
use self::statement::HtmlStatement;
use crate::options::{rates, record_dir};
use crate::ui::output;
use crate::ui::progress::{self, Progress};
use crate::{Outcome, SUCCESS, WRONG_USAGE, setup};

const USUAL_PERIOD: SignedDuration = SignedDuration::from_hours(30 * 24);
const USUAL_ROWS: usize = 20;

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
    #[arg(long, value_parser = by(), value_delimiter = ',', default_value = "user")]
    by: Vec<By>,
    /// The period's start, in any form that sacct takes; by default 30 days ago, and none for files
    #[arg(short = 'S', long, value_name = "TIME", value_parser = time::parse)]
    since: Option<Timestamp>,
    /// The period's end, which it does not include; by default now, and none for files
    #[arg(short = 'E', long, value_name = "TIME", value_parser = time::parse)]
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
    #[arg(long, value_name = "WATTS", default_value_t = DEFAULT_MAX_WATTS, value_parser = clap::value_parser!(u32).range(1..))]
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

fn by() -> impl TypedValueParser<Value = By> {
    PossibleValuesParser::new(By::ALL.map(By::name))
        .try_map(|name| By::ALL.into_iter().find(|by| by.name() == name).ok_or("there is no such column"))
}

impl Arguments {
    /// Wrong usage that clap cannot see.
    fn mistake(&self) -> Option<&'static str> {
        if (1..self.by.len()).any(|at| self.by[..at].contains(&self.by[at])) {
            return Some("--by names a column twice");
        }
        (self.top.is_some() && self.tree && By::can_nest(&self.by))
            .then_some("--top cannot shorten a tree, whose rows include each other; choose accounts with -A")
    }

    /// Now, if the jobs come straight from sacct.
    fn now(&self) -> Option<Timestamp> {
        self.files.is_empty().then(time::now)
    }

    fn cluster(&self) -> Cluster {
        let settings = self.setup.settings();
        // A report from files must not wait for a slurmctld that may be out of reach.
        let dir = if self.files.is_empty() {
            self.records.find(&settings)
        } else {
            self.records.configured(&settings)
        };
        let warn = |error: &io::Error| output::note(format_args!("{error}; reporting without them"));
        Cluster {
            name: self
                .setup
                .read_slurm_conf()
                .ok()
                .and_then(|conf| conf.value("ClusterName").map(String::from)),
            has_shares: settings.attribution == Attribution::Share,
            records: dir.and_then(|path| RecordDir::open(&path).inspect_err(warn).ok()),
        }
    }

    fn terms(&self, cluster: &Cluster) -> anyhow::Result<BillTerms> {
        let (zone, now) = (TimeZone::system(), self.now());
        Ok(BillTerms {
            by: self.by.clone(),
            users: self.user.clone(),
            accounts: self.account.clone(),
            rates: self.rates.load()?,
            period: BillingPeriod::new(
                self.since.or(now.map(|now| now - USUAL_PERIOD)),
                self.until.or(now),
                &zone,
            )?,
            tree: self.tree.then(|| AccountTree::read(cluster.name.as_deref(), &self.account)).transpose()?,
            zone,
            prorate: self.prorate,
            max_watts: self.max_watts,
            has_details: self.html.is_some(),
        })
    }
}

pub fn run(arguments: &Arguments) -> Outcome {
    if let Some(mistake) = arguments.mistake() {
        output::error(mistake);
        return Ok(WRONG_USAGE);
    }
    let cluster = arguments.cluster();
    let terms = arguments.terms(&cluster)?;
    let mut rows = Rows::new(arguments, &terms);
    let summary = bill(arguments, &terms, &cluster, &mut |row| rows.add(row))?;
    wording::notes(&summary).iter().for_each(output::note);

    rows.largest.iter_mut().for_each(Largest::trim);
    if let (Some(path), Some(details), Some(rows)) = (&arguments.html, &summary.details, &rows.largest) {
        let statement = HtmlStatement {
            terms: &terms,
            summary: &summary,
            details,
            rows,
            currency: arguments.currency.as_deref(),
        };
        fs::write(path, statement.render()?).with_context(|| format!("cannot write {}", path.display()))?;
    }
    rows.finish(&terms, &summary)?;
    Ok(SUCCESS)
}

/// Bills every run of the input, and tells the user what is doubtful about that input.
fn bill(
    arguments: &Arguments,
    terms: &BillTerms,
    cluster: &Cluster,
    take_row: TakeRow,
) -> anyhow::Result<BillSummary> {
    let rows_scroll_past =
        (arguments.csv || arguments.json) && terms.by.contains(&By::Job) && io::stdout().is_terminal();
    let progress = if rows_scroll_past { Progress::hidden() } else { progress::counter("jobs") };
    let (mut bill, needs, mut notes) = (Bill::new(terms, cluster), terms.needs(), Vec::new());
    let mut add = |run: &sacct::Run| {
        progress.inc(1);
        bill.add(run, take_row)
    };
    if arguments.files.is_empty() {
        notes = sacct::of_period(terms.period, terms.prorate, &needs, &mut add)?;
    }
    for path in &arguments.files {
        notes.extend(sacct::of_file(path, &needs, &mut add)?);
    }
    drop(progress);
    notes.iter().for_each(output::note);
    bill.finish(arguments.now(), take_row)
}

/// Where the bill's rows go.
struct Rows<'a> {
    /// For the table and the statement.
    largest: Option<Largest>,
    export: Option<Export<'a>>,
}

impl<'a> Rows<'a> {
    fn new(arguments: &Arguments, terms: &'a BillTerms) -> Self {
        let form = arguments.csv.then_some(Form::Csv).or(arguments.json.then_some(Form::Json));
        let is_ordered = terms.has_nested_rows() || terms.has_dates() && !terms.by.contains(&By::Job);
        let limit = arguments.top.map_or(if is_ordered { usize::MAX } else { USUAL_ROWS }, NonZeroUsize::get);
        Self {
            largest: (form.is_none() || arguments.html.is_some()).then(|| Largest::new(limit, is_ordered)),
            export: form.map(|form| Export::new(form, terms)),
        }
    }

    fn add(&mut self, row: &BillRow) -> anyhow::Result<()> {
        self.largest.iter_mut().for_each(|largest| largest.offer(row));
        self.export.iter_mut().try_for_each(|export| export.row(row)).context("cannot write to stdout")
    }

    fn finish(self, terms: &BillTerms, summary: &BillSummary) -> anyhow::Result<()> {
        match (self.export, self.largest) {
            (Some(export), _) => {
                export.finish(summary).context("cannot write to stdout")?;
                wording::not_summed(summary)
                    .iter()
                    .for_each(|line| output::note(format_args!("not summed: {line}")));
                wording::warnings(summary)
                    .iter()
                    .for_each(|line| output::note(format_args!("warning: {line}")));
            }
            (None, Some(largest)) if summary.total != Sum::default() || summary.reconciliation.is_some() => {
                output::print(table::render(&largest, terms, summary))?;
            }
            (None, _) => {
                output::note(format_args!("no job was found; the period is: {}", wording::period(terms)))
            }
        }
        Ok(())
    }
}
