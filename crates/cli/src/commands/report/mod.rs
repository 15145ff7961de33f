//! `sjoule report`: the energy, carbon and cost of jobs, from Slurm's accounts and the nodes' records.

mod chart;
mod export;
mod statement;
mod statements;
mod table;

use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use sjoule_billing::bill::{BillRow, BillSummary, BillTerms, By, Cluster, Largest, Sum, Tallied, Tally};
use sjoule_billing::embodied::Embodied;
use sjoule_billing::time::BillingPeriod;

use self::export::{Export, Form};
use self::statements::{Earlier, Statements};
use crate::options::jobs;
use crate::options::site::{Defaults, Key};
use crate::runs::Source;
use crate::ui::bill::caveats::Caveats;
use crate::ui::bill::facts;
use crate::ui::output;
use crate::{Outcome, SUCCESS, WRONG_USAGE};

const USUAL_ROWS: usize = 20;
/// How many users or accounts are listed for their idle GPUs.
const MOST_IDLE_OWNERS: usize = 10;

const EXAMPLES: &str = "\
Examples:
  sjoule report --carbon-intensity 230 --price 0.28
  sjoule report --by account --since 2025-05-01 --until 2025-06-01 --csv
  sjoule report --by account,month --prorate --price prices.csv --pue 1.3
  sjoule report --by account --overhead --embodied nodes.csv --html-dir may
  sjoule report --tree -A physics -S 2025-05-01 -E 2025-06-01 --html may.html
  sjoule report --by job --top 10 may.txt

Price, Currency, CarbonIntensity, PUE, Embodied and Site in /etc/sjoule.conf are the site's defaults.
The exit status is 1 if sacct fails, a record cannot be read, or a rate file lacks a time.";

/// Report kWh, CO2e and cost by job, user, account, month and more
///
/// Asks sacct for the jobs that ended in a period, or reads its saved output. Jobs with no energy,
/// and impossible records left by other plugins, are counted apart and never summed.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// What a row stands for; several may be joined with commas
    #[arg(long, value_parser = by(), value_delimiter = ',', default_value = "user")]
    by: Vec<By>,
    #[command(flatten)]
    jobs: jobs::Arguments,
    /// Spread the energy that no job was charged over all jobs, by their energy; needs records
    #[arg(long)]
    overhead: bool,
    /// Add the emissions from making the nodes, from rows of nodes,cpus,kg_co2e,years
    #[arg(long, value_name = "FILE")]
    embodied: Option<PathBuf>,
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
    /// Also write a statement for each account or user of --by into this folder
    #[arg(long, value_name = "DIR")]
    html_dir: Option<PathBuf>,
    /// The name of the site, for the statements
    #[arg(long, value_name = "NAME")]
    site: Option<String>,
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
        if self.html_dir.is_some() && statements::owner(&self.by).is_none() {
            return Some("--html-dir writes a statement for each account or user; add one of them to --by");
        }
        (self.top.is_some() && self.jobs.tree && By::can_nest(&self.by))
            .then_some("--top cannot shorten a tree, whose rows include each other; choose accounts with -A")
    }

    fn has_statements(&self) -> bool {
        self.html.is_some() || self.html_dir.is_some()
    }

    fn terms(&self, defaults: &Defaults) -> anyhow::Result<(BillTerms, Cluster)> {
        let embodied =
            self.embodied.clone().map_or_else(|| defaults.path(Key::Embodied), |path| Ok(Some(path)))?;
        let embodied = embodied.as_deref().map(read_embodied).transpose()?;
        let (terms, cluster) = self.jobs.read(defaults)?;
        ensure!(
            !self.overhead || cluster.records.is_some(),
            "--overhead needs the nodes' records; set EnergyRecordDir in acct_gather.conf, or name a folder with --records"
        );
        let has_days = self.has_statements() || self.by.iter().any(|by| by.is_time());
        Ok((BillTerms { has_days, has_overhead: self.overhead, embodied, ..terms }, cluster))
    }
}

pub fn read_embodied(path: &Path) -> anyhow::Result<Embodied> {
    let file = std::fs::File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    Embodied::read(file).with_context(|| path.display().to_string())
}

pub fn run(arguments: &Arguments) -> Outcome {
    if let Some(mistake) = arguments.mistake() {
        output::error(mistake);
        return Ok(WRONG_USAGE);
    }
    let defaults = Defaults::read();
    let (terms, cluster) = arguments.terms(&defaults)?;
    let mut rows = Rows::new(arguments, &terms)?;
    let mut statements =
        Statements::new(&terms, &arguments.by, arguments.html.as_deref(), arguments.html_dir.as_deref())?;
    let mut tally = Tally::new(&arguments.by, arguments.html.is_some());
    let mut earlier =
        arguments.has_statements().then(|| Earlier::new(&terms, &cluster, statements.owner)).flatten();
    let since = earlier.as_ref().map_or(terms.period.since, |earlier| earlier.period.since);
    let source = Source {
        period: BillingPeriod { since, ..terms.period },
        // Rows of jobs scroll past as they are read.
        shows_progress: !(rows.export.is_some()
            && arguments.by.contains(&By::Job)
            && io::stdout().is_terminal()),
        ..Source::new(&terms, &cluster, &arguments.by)
    };
    let add_to_earlier = |run: &_| earlier.iter_mut().try_for_each(|earlier| earlier.add(run));
    let summary = source.bill(add_to_earlier, &mut |billed| {
        statements.add(billed)?;
        tally.add(billed, &mut |row| rows.add(row))
    })?;
    rows.export.iter_mut().try_for_each(|export| export.settle(&summary))?;
    let tallied = tally.finish(terms.tree.as_ref(), &mut |row| rows.add(row))?;
    Caveats::new(&terms, &tallied.totals, &summary).note_details();

    rows.largest.iter_mut().for_each(Largest::trim);
    let previous = earlier.map(Earlier::finish).transpose()?;
    let site = arguments.site.as_deref().or(defaults.text(Key::Site));
    statements.write(site, &summary, previous.as_ref(), &tallied, rows.largest.as_ref())?;
    rows.finish(&terms, &tallied, &summary)?;
    Ok(SUCCESS)
}

/// Keeps the rows of `by` that a table shows, unless `top` says how many.
fn largest(terms: &BillTerms, by: &[By], top: Option<NonZeroUsize>) -> Largest {
    let is_ordered = terms.has_nested_rows(by) || by.iter().any(|by| by.is_time()) && !by.contains(&By::Job);
    Largest::new(top.map_or(if is_ordered { usize::MAX } else { USUAL_ROWS }, NonZeroUsize::get), is_ordered)
}

/// Where the bill's rows go.
struct Rows<'a> {
    /// For the table and the statement.
    largest: Option<Largest>,
    export: Option<Export<'a>>,
}

impl<'a> Rows<'a> {
    fn new(arguments: &'a Arguments, terms: &'a BillTerms) -> anyhow::Result<Self> {
        let form = arguments.csv.then_some(Form::Csv).or(arguments.json.then_some(Form::Json));
        Ok(Self {
            largest: (form.is_none() || arguments.html.is_some())
                .then(|| largest(terms, &arguments.by, arguments.top)),
            export: form.map(|form| Export::new(form, terms, &arguments.by)).transpose()?,
        })
    }

    fn add(&mut self, row: &BillRow) -> anyhow::Result<()> {
        self.largest.iter_mut().for_each(|largest| largest.offer(row));
        self.export.iter_mut().try_for_each(|export| export.add(row))
    }

    fn finish(self, terms: &BillTerms, tallied: &Tallied, summary: &BillSummary) -> anyhow::Result<()> {
        let caveats = Caveats::new(terms, &tallied.totals, summary);
        match (self.export, self.largest) {
            (Some(export), _) => export.finish(tallied, &caveats).context(output::WRITE_FAILED)?,
            (None, Some(largest))
                if tallied.totals.sum != Sum::default() || summary.reconciliation.is_some() =>
            {
                return output::print(table::render(&largest, tallied, &caveats));
            }
            (None, _) => output::note(format_args!(
                "no job was found; the period is: {}",
                facts::period(terms, terms.period)
            )),
        }
        caveats.note();
        Ok(())
    }
}
