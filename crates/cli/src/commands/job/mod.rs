//! `sjoule job`: a job's receipt, or several side by side.

mod cite;
mod comparison;
mod csv;
mod facts;
mod html;
mod labels;
mod live;
mod notes;
mod page;
mod parts;
mod picture;
mod text;

use std::path::PathBuf;

use anyhow::{Context, bail};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use sjoule_billing::rates::Rates;
use sjoule_billing::receipt::{self, JobName, Receipt, Sources};
use sjoule_billing::records::RecordDir;
use sjoule_billing::time;
use sjoule_energy::Attribution;

use self::cite::Citation;
use self::page::Page;
use crate::options::site::{Defaults, Key};
use crate::options::{rates, record_dir};
use crate::ui::output;
use crate::{FAILURE, Outcome, SUCCESS, WRONG_USAGE, setup};

const EXAMPLES: &str = "\
Examples:
  sjoule job --last                                 the receipt of your last job
  sjoule job 17                                     of job 17, or of all tasks of array 17
  sjoule job 17_3                                   of one task; '17_[1-3]' is three
  sjoule job 17.2                                   of one step
  sjoule job 17 21                                  did the second run use less?
  sjoule job 17 --price 0.3 --carbon-intensity 250  with its cost and CO2e
  sjoule job 17 --html receipt.html                 also as a page, with the power as a picture
  sjoule job 17 21 --cite                           their sum, in sentences for a paper
  sjoule job                                        in a job's script: that job so far";

/// Show a job's energy, cost and CO2e, and its phases, steps, tasks, nodes and GPUs
///
/// It reads sacct and the records in EnergyRecordDir. The runs of a requeued job are summed. Its
/// energy is the same as in `sjoule report`. Without records it shows what Slurm knows. `sjoule mark`
/// divides a job into phases.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Jobs such as 17, 17_3, 17_[1-3] or 17+1, or steps such as 17.2; by default the job that this runs in
    #[arg(value_name = "ID", value_parser = |text: &str| JobName::parse_list(text).map(Names))]
    names: Vec<Names>,
    /// Also take the job that you submitted last, of those that have started
    #[arg(short, long)]
    last: bool,
    /// List every phase, step, task, node and GPU
    #[arg(short, long)]
    all: bool,
    /// Where a job's number came round again: take the job that was submitted before this date
    #[arg(long, value_name = "DATE", value_parser = time::parse_day_first)]
    before: Option<Timestamp>,
    /// Print JSON: an object for one job, and a list for several
    #[arg(long, group = "form")]
    json: bool,
    /// Print CSV: a row for each job, phase, step, task, node and GPU
    #[arg(long, group = "form")]
    csv: bool,
    /// Print a few sentences for a paper: the sum of the jobs, and how it was measured
    #[arg(long, group = "form")]
    cite: bool,
    /// Also write the receipt to this file, as a page for a browser
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    rates: rates::Arguments,
    #[command(flatten)]
    records: record_dir::Arguments,
    #[command(flatten)]
    files: setup::Files,
}

/// The jobs in one argument.
#[derive(Clone)]
struct Names(Vec<JobName>);

pub fn run(arguments: &Arguments) -> Outcome {
    let mut names = Vec::from_iter(arguments.names.iter().flat_map(|Names(names)| names).cloned());
    names.extend(arguments.last.then(|| receipt::last_job(Timestamp::now())).transpose()?);
    let is_own_job = names.is_empty();
    names.extend(receipt::own_job().filter(|_| is_own_job));
    if names.is_empty() {
        output::error(
            "name a job, as in `sjoule job 17` or `sjoule job --last`; only inside a job can that be left out",
        );
        return Ok(WRONG_USAGE);
    }
    let settings = arguments.files.quiet_settings();
    let dir = match arguments.records.find(&settings) {
        Some(path) => RecordDir::open(&path).map_err(|error| error.to_string()),
        None => Err("this cluster sets no EnergyRecordDir".to_owned()),
    };
    let defaults = Defaults::read();
    let rates = arguments.rates.load(&defaults)?;
    rates.doubts().iter().for_each(|doubt| output::note(format_args!("warning: {doubt}")));
    let sources = Sources::new(dir.as_ref().ok(), &rates, || live::jobs(&settings.state_dir));

    let (mut receipts, mut status, has_shares) =
        (Vec::new(), SUCCESS, settings.attribution == Attribution::Share);
    for names in names.chunks(if arguments.cite { names.len() } else { 1 }) {
        let mut receipt = sources.receipt(names, arguments.before)?;
        receipt.caveats.record_problems.iter().for_each(output::note);
        require_energy(&receipt, &dir)?;
        if let Some(gap) = &receipt.caveats.gap_in_rates {
            let lacks = |amount: Option<f64>, rate: &Option<_>| amount.is_none() && rate.is_some();
            let what =
                match (lacks(receipt.cost, &rates.price), lacks(receipt.co2e_kg, &rates.carbon_intensity)) {
                    (true, false) => "cost",
                    (false, true) => "CO2e",
                    _ => "cost or CO2e",
                };
            output::error(format_args!("job {} has no {what}: {gap}", receipt.job));
            // As a script's last line, this command's status is the job's. A missing price must not fail the job.
            status = if is_own_job { SUCCESS } else { FAILURE };
        }
        receipt.notes = notes::of(&receipt, dir.as_ref().err(), has_shares);
        receipts.push(receipt);
    }
    show(&receipts, arguments, &rates, defaults.text(Key::Site), has_shares)?;
    Ok(status)
}

/// `dir` is the folder of records, or why there is none.
fn require_energy(receipt: &Receipt, dir: &Result<RecordDir, String>) -> anyhow::Result<()> {
    let id = &receipt.job;
    match dir {
        _ if receipt.joules > 0 => Ok(()),
        _ if receipt.caveats.is_step && receipt.caveats.is_running => {
            bail!("sstat gave no energy of step {id}; while it runs, only its owner may ask")
        }
        _ if receipt.caveats.is_step => bail!("Slurm has no energy of step {id}"),
        _ if receipt.caveats.impossible_runs > 0 => bail!(
            "Slurm has an impossible energy for job {id}, and no records have the job; other energy plugins leave such figures"
        ),
        Ok(dir) => bail!(
            "neither Slurm nor {} has any energy of job {id}; `sjoule doctor` on its nodes says why",
            dir.path().display()
        ),
        Err(why) => bail!("Slurm has no energy of job {id}, and there are no records: {why}"),
    }
}

fn show(
    receipts: &[Receipt],
    arguments: &Arguments,
    rates: &Rates,
    site: Option<&str>,
    has_shares: bool,
) -> anyhow::Result<()> {
    let &Arguments { json, csv, cite, all, .. } = arguments;
    if let Some(path) = &arguments.html {
        let page = html::render(receipts, rates, site, all)?;
        std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))?;
    }
    for receipt in receipts.iter().filter(|_| json || csv || cite) {
        receipt.notes.iter().for_each(|note| output::note(format_args!("job {}: {note}", receipt.job)));
    }
    match receipts {
        [receipt] if json => output::json(receipt),
        _ if json => output::json(&receipts),
        _ if csv => output::print(csv::render(receipts)),
        [receipt] if cite => {
            if rates.carbon_intensity.is_none() {
                output::note("for the emissions, give --carbon-intensity and --pue");
            }
            output::print(output::paragraph(&Citation { receipt, rates, site, has_shares }.render(), 0))
        }
        [receipt] => {
            let most_rows = if all { usize::MAX } else { text::SHORT_LIST };
            output::print(Page { receipt, rates, zone: &TimeZone::system(), most_rows }.render())
        }
        _ => output::print(comparison::render(receipts)),
    }
}
