//! `sjoule job`: a job's receipt, or several side by side.

mod comparison;
mod live;
mod notes;
mod page;

use anyhow::bail;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use sjoule_billing::rates::Rates;
use sjoule_billing::receipt::{self, Receipt, Sources};
use sjoule_billing::records::RecordDir;
use sjoule_billing::time;

use self::page::Page;
use crate::options::{rates, record_dir, site};
use crate::ui::output;
use crate::{FAILURE, Outcome, SUCCESS, WRONG_USAGE, setup};

const EXAMPLES: &str = "\
Examples:
  sjoule job 17                                     the receipt of job 17
  sjoule job 17_3                                   of one task of an array; 17 is all of them
  sjoule job 17 21                                  did the second run use less?
  sjoule job 17 --price 0.3 --carbon-intensity 250  with its cost and CO2e
  sjoule job                                        in a job's script: that job so far";

/// Show a job's energy, cost and CO2e, its power over time, and its nodes and GPUs
///
/// It reads sacct and the records in EnergyRecordDir. The runs of a requeued job are summed. Its
/// energy is the same as in `sjoule report`. Without records it shows what Slurm knows.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Jobs as sacct takes them: 17, 17_3 or 17+1; by default the job that this runs in
    #[arg(value_name = "ID", value_delimiter = ',', value_parser = job_id)]
    ids: Vec<String>,
    /// List every node and GPU
    #[arg(short, long)]
    all: bool,
    /// Where a job's number came round again: take the job that was submitted before this date
    #[arg(long, value_name = "DATE", value_parser = time::parse_day_first)]
    before: Option<Timestamp>,
    /// Print JSON: an object for one job, and a list for several
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    rates: rates::Arguments,
    #[command(flatten)]
    records: record_dir::Arguments,
    #[command(flatten)]
    files: setup::Files,
}

fn job_id(text: &str) -> Result<String, &'static str> {
    let number = |text: &str| text.parse::<u32>().ok().filter(|_| !text.starts_with('+'));
    let id = match text.find(['_', '+']) {
        Some(at) => number(&text[..at])
            .zip(number(&text[at + 1..]))
            .map(|(job, part)| format!("{job}{}{part}", &text[at..=at])),
        None => number(text).map(|job| job.to_string()),
    };
    id.ok_or(match text.contains('.') {
        true => "that is a step; a receipt is for a whole job, and sacct has each step's ConsumedEnergy",
        false => "give a job such as 17, an array's task such as 17_3, or a component such as 17+1",
    })
}

pub fn run(arguments: &Arguments) -> Outcome {
    let own_id = receipt::own_id();
    let ids = if arguments.ids.is_empty() { own_id.as_slice() } else { &arguments.ids };
    if ids.is_empty() {
        output::error("name a job, as in `sjoule job 17`; only inside a job can the ID be left out");
        return Ok(WRONG_USAGE);
    }
    let settings = arguments.files.quiet_settings();
    let dir = match arguments.records.find(&settings) {
        Some(path) => RecordDir::open(&path).map_err(|error| error.to_string()),
        None => Err("this cluster sets no EnergyRecordDir".to_owned()),
    };
    let rates = arguments.rates.load(&site::Defaults::read())?;
    rates.doubts().iter().for_each(|doubt| output::note(format_args!("warning: {doubt}")));
    let sources = Sources::new(dir.as_ref().ok(), &rates, || live::jobs(&settings.state_dir));

    let (mut receipts, mut status) = (Vec::new(), SUCCESS);
    for id in ids {
        let mut receipt = sources.receipt(id, arguments.before)?;
        receipt.caveats.record_problems.iter().for_each(output::note);
        require_energy(id, &receipt, &dir)?;
        if let Some(gap) = &receipt.caveats.gap_in_rates {
            let lacks = |amount: Option<f64>, rate: &Option<_>| amount.is_none() && rate.is_some();
            let what =
                match (lacks(receipt.cost, &rates.price), lacks(receipt.co2e_kg, &rates.carbon_intensity)) {
                    (true, false) => "cost",
                    (false, true) => "CO2e",
                    _ => "cost or CO2e",
                };
            output::error(format_args!("job {id} has no {what}: {gap}"));
            // As a script's last line, this command's status is the job's. A missing price must not fail the job.
            status = if arguments.ids.is_empty() { SUCCESS } else { FAILURE };
        }
        receipt.notes = notes::of(&receipt, dir.as_ref().err());
        receipts.push(receipt);
    }
    show(&receipts, arguments, &rates)?;
    Ok(status)
}

/// `dir` is the folder of records, or why there is none.
fn require_energy(id: &str, receipt: &Receipt, dir: &Result<RecordDir, String>) -> anyhow::Result<()> {
    match dir {
        _ if receipt.joules > 0 => Ok(()),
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

fn show(receipts: &[Receipt], arguments: &Arguments, rates: &Rates) -> anyhow::Result<()> {
    for receipt in receipts.iter().filter(|_| arguments.json) {
        receipt.notes.iter().for_each(|note| output::note(format_args!("job {}: {note}", receipt.job)));
    }
    match (receipts, arguments.json) {
        ([receipt], true) => output::json(receipt),
        (_, true) => output::json(&receipts),
        ([receipt], false) => {
            output::print(Page { receipt, rates, zone: &TimeZone::system(), all: arguments.all }.render())
        }
        (_, false) => output::print(comparison::render(receipts)),
    }
}
