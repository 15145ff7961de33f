//! `sjoule report`: the energy, carbon and cost of jobs, from Slurm's accounts.

mod export;
mod progress;
pub mod sacct;
mod source;
mod table;
mod tally;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Context;

use self::export::{Export, Form};
use self::progress::Progress;
use self::sacct::{Column, Record};
use self::table::Largest;
use self::tally::{Energy, Repeats, Sum};
use super::output::{self, counted};
use super::{Outcome, SUCCESS, quantity};

const JOULES_PER_KWH: f64 = 3.6e6;
/// How many impossible jobs are named.
const EXAMPLES_OF_IMPOSSIBLE: usize = 5;

const EXAMPLES: &str = "\
Examples:
  sjoule report --carbon-intensity 230 --price 0.28
  sjoule report --by account --since 2025-05-01 --until 2025-06-01 --csv
  sjoule report --by job --top 10 may.txt

The exit status is 1 if sacct fails or a record cannot be read.";

/// Report kWh, CO2e and cost by job, user or account
///
/// Asks sacct for the jobs that ended in a period, or reads its saved output. Jobs with no energy,
/// and impossible records left by other plugins, are counted apart and never summed.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Saved output of sacct, or - for stdin
    ///
    /// Best made with: sacct -aXDP -o JobID,JobName,User,Account,Start,ElapsedRaw,NNodes,ConsumedEnergyRaw
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// What a row stands for
    #[arg(long, value_enum, default_value_t = By::User)]
    by: By,
    /// Jobs that ended after this time, in any form that sacct takes
    #[arg(short = 'S', long, value_name = "TIME", default_value = "now-30days", conflicts_with = "files")]
    since: String,
    /// Jobs that ended before this time
    #[arg(short = 'E', long, value_name = "TIME", default_value = "now", conflicts_with = "files")]
    until: String,
    /// Only the jobs of these users
    #[arg(short, long, value_name = "NAMES", value_delimiter = ',')]
    user: Vec<String>,
    /// Only the jobs of these accounts
    #[arg(short = 'A', long, value_name = "NAMES", value_delimiter = ',')]
    account: Vec<String>,
    /// Grams of CO2e for a kWh
    #[arg(long, value_name = "GRAMS", value_parser = quantity::amount)]
    carbon_intensity: Option<f64>,
    /// The price of a kWh, in any currency
    #[arg(long, value_parser = quantity::amount)]
    price: Option<f64>,
    /// A job that averages more than this on each node is impossible
    #[arg(long, value_name = "WATTS", default_value_t = 30_000, value_parser = clap::value_parser!(u32).range(1..))]
    max_watts: u32,
    /// Show this many rows of the table, and the sum of the others
    #[arg(long, value_name = "N", default_value = "20", conflicts_with_all = ["csv", "json"])]
    top: NonZeroUsize,
    /// Print every row as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print every row as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    Job,
    User,
    Account,
}

impl By {
    /// The columns of CSV and JSON that say what a row stands for.
    fn labels(self) -> &'static [&'static str] {
        match self {
            Self::Job => &["job", "name", "user", "account"],
            Self::User => &["user"],
            Self::Account => &["account"],
        }
    }
}

#[derive(Clone, Copy)]
struct Rates {
    grams_per_kwh: Option<f64>,
    price: Option<f64>,
}

impl Rates {
    /// The kWh, the kg of CO2e and the cost.
    fn apply(self, sum: &Sum) -> [Option<f64>; 3] {
        let kwh = sum.joules().map(|joules| joules as f64 / JOULES_PER_KWH);
        [Some(1.0), self.grams_per_kwh.map(|grams| grams / 1000.0), self.price].map(|rate| Some(kwh? * rate?))
    }
}

/// Where the rows go.
enum Sink {
    Table(Largest),
    Export(Export),
}

impl Sink {
    fn row(&mut self, labels: &[impl AsRef<str>], sum: &Sum) -> anyhow::Result<()> {
        match self {
            Self::Table(largest) => largest.offer(labels, sum),
            Self::Export(export) => export.row(labels, sum).context("cannot write to stdout")?,
        }
        Ok(())
    }
}

/// A report in the making. Of each job it keeps only what `repeats` needs.
struct Report<'a> {
    arguments: &'a Arguments,
    sink: Sink,
    groups: HashMap<String, Sum>,
    total: Sum,
    repeats: Repeats,
    impossible_ids: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let rates = Rates { grams_per_kwh: arguments.carbon_intensity, price: arguments.price };
    let form = arguments.csv.then_some(Form::Csv).or(arguments.json.then_some(Form::Json));
    let mut report = Report {
        arguments,
        sink: match form {
            Some(form) => Sink::Export(Export::new(form, arguments.by, rates)),
            None => Sink::Table(Largest::new(arguments.top.get())),
        },
        groups: HashMap::new(),
        total: Sum::default(),
        repeats: Repeats::default(),
        impossible_ids: Vec::new(),
    };
    let rows_scroll_past = form.is_some() && arguments.by == By::Job && io::stdout().is_terminal();
    let notes = report.read(&Progress::start(!rows_scroll_past))?;
    notes.iter().for_each(output::note);
    report.finish(rates)?;
    Ok(SUCCESS)
}

impl Report<'_> {
    /// Takes in every job, and returns what the user should know about the input.
    fn read(&mut self, progress: &Progress) -> anyhow::Result<Vec<String>> {
        let Arguments { files, by, since, until, user, account, .. } = self.arguments;
        let mut take = |job: &Record| {
            progress.count_job();
            self.add(job)
        };
        if files.is_empty() {
            return source::sacct(since, until, &mut take);
        }
        let mut needed = Vec::new();
        needed.extend((*by == By::User || !user.is_empty()).then_some(Column::User));
        needed.extend((*by == By::Account || !account.is_empty()).then_some(Column::Account));
        let mut notes = Vec::new();
        for path in files {
            notes.extend(source::file(path, &needed, &mut take)?);
        }
        Ok(notes)
    }

    fn add(&mut self, job: &Record) -> anyhow::Result<()> {
        let Arguments { by, user, account, max_watts, .. } = self.arguments;
        let among =
            |names: &[String], name: &str| names.is_empty() || names.iter().any(|other| other == name);
        if !among(user, &job.user) || !among(account, &job.account) || !self.repeats.is_new(job) {
            return Ok(());
        }
        let energy = Energy::of(job, f64::from(*max_watts));
        if energy == Energy::Impossible && self.impossible_ids.len() < EXAMPLES_OF_IMPOSSIBLE {
            self.impossible_ids.push(job.id.to_string());
        }
        let sum = Sum::of(energy);
        self.total.add(sum);
        let group = match by {
            By::Job => return self.sink.row(&[&job.id, &job.name, &job.user, &job.account], &sum),
            By::User => &*job.user,
            By::Account => &*job.account,
        };
        match self.groups.get_mut(group) {
            Some(so_far) => so_far.add(sum),
            None => drop(self.groups.insert(group.to_owned(), sum)),
        }
        Ok(())
    }

    fn finish(mut self, rates: Rates) -> anyhow::Result<()> {
        let mut groups: Vec<_> = self.groups.iter().collect();
        groups.sort_by_key(|&(name, sum)| (Reverse(sum.joules()), name));
        for (name, sum) in groups {
            self.sink.row(&[name], sum)?;
        }
        let apart = self.counted_apart();
        match self.sink {
            Sink::Table(_) if self.total == Sum::default() => output::note("no job was found"),
            Sink::Table(largest) => {
                let apart: String =
                    apart.iter().map(|line| format!("\nNot summed: {}", output::printable(line))).collect();
                let gap = if apart.is_empty() { "" } else { "\n" };
                output::print(largest.render(self.arguments.by, rates, &self.total) + gap + &apart)?;
            }
            Sink::Export(export) => {
                export.finish(&self.total).context("cannot write to stdout")?;
                apart.iter().for_each(|line| output::note(format_args!("not summed: {line}")));
            }
        }
        Ok(())
    }

    fn counted_apart(&self) -> Vec<String> {
        let Sum { missing, impossible, .. } = self.total;
        let more = if impossible > self.impossible_ids.len() as u64 { ", …" } else { "" };
        let kinds = [
            (missing, "job", "with no energy".to_owned()),
            (
                impossible,
                "job",
                format!("with an impossible energy ({}{more})", self.impossible_ids.join(", ")),
            ),
            (self.repeats.count, "record", "that came before".to_owned()),
        ];
        let present = kinds.into_iter().filter(|&(count, ..)| count > 0);
        present.map(|(count, noun, what)| format!("{} {what}", counted(count, noun))).collect()
    }
}
