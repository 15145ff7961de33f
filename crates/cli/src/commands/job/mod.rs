//! `sjoule job`: a job's receipt, or several side by side.

mod comparison;
mod live;
mod page;
mod receipt;
mod slurm;

use std::cell::LazyCell;
use std::time::Duration;

use anyhow::{anyhow, bail};
use jiff::tz::TimeZone;

use self::live::LiveJob;
use self::page::Page;
use self::receipt::Receipt;
use self::slurm::{Found, SlurmRun};
use super::rates::{self, Rates};
use super::written::{self, TimeReader};
use super::{FAILURE, Outcome, SUCCESS, output, record_dir, setup};
use crate::records::{RecordDir, RunOnNode, RunRecords, Time};

const EXAMPLES: &str = "\
Examples:
  sjoule job 17                                     the receipt of job 17
  sjoule job 17_3                                   of one task of an array; 17 is all of them
  sjoule job 17 21                                  did the second run use less?
  sjoule job 17 --price 0.3 --carbon-intensity 250  with its cost and CO2e
  sjoule job                                        in a job's script: that job so far";

/// Show a job's energy, cost and CO2e, its power over time, and its nodes and GPUs
///
/// It reads sacct and the records in EnergyRecordDir. The runs of a requeued job are summed. Without
/// records it shows what Slurm knows.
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
    #[arg(long, value_name = "DATE", value_parser = date)]
    before: Option<Time>,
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

fn date(text: &str) -> Result<Time, written::BadTime> {
    Ok(TimeReader::default().read(text)?.instants(&TimeZone::system())[0].into())
}

pub fn run(arguments: &Arguments) -> Outcome {
    let own_id = slurm::own_id();
    let ids = if arguments.ids.is_empty() { own_id.as_slice() } else { &arguments.ids };
    if ids.is_empty() {
        output::error("name a job, as in `sjoule job 17`; only inside a job can the ID be left out");
        return Ok(super::WRONG_USAGE);
    }
    let settings = arguments.files.quiet_settings();
    let records = match arguments.records.find(&settings) {
        Some(path) => RecordDir::open(&path).map_err(|error| error.to_string()),
        None => Err("this cluster sets no EnergyRecordDir".to_owned()),
    };
    let sources = Sources {
        records,
        live: LazyCell::new(Box::new(move || live::jobs(&settings.state_dir))),
        rates: Rates::load(&arguments.rates)?,
        before: arguments.before.unwrap_or(Time::LAST),
    };

    let (mut receipts, mut status) = (Vec::new(), SUCCESS);
    for id in ids {
        let (receipt, uncovered) = sources.receipt(id, own_id.as_ref() == Some(id))?;
        if let Some(error) = uncovered {
            output::error(format_args!("job {id} has no cost or CO2e: {error:#}"));
            // As a script's last line, this command's status is the job's. A late price must not fail that.
            status = if arguments.ids.is_empty() { SUCCESS } else { FAILURE };
        }
        receipts.push(receipt);
    }
    if arguments.json {
        for receipt in &receipts {
            receipt.notes.iter().for_each(|note| output::note(format_args!("job {}: {note}", receipt.job)));
        }
    }
    match (&receipts[..], arguments.json) {
        ([receipt], true) => output::json(receipt)?,
        (_, true) => output::json(&receipts)?,
        ([receipt], false) => {
            let page = Page { receipt, rates: &sources.rates, zone: &TimeZone::system(), all: arguments.all };
            output::print(page.render())?;
        }
        (_, false) => output::print(comparison::render(&receipts))?,
    }
    Ok(status)
}

type Live = LazyCell<Vec<LiveJob>, Box<dyn FnOnce() -> Vec<LiveJob>>>;

/// All that receipts are made from, except Slurm's commands.
struct Sources {
    /// The folder, or why there is none.
    records: Result<RecordDir, String>,
    /// Asked for only if a job is running.
    live: Live,
    rates: Rates,
    before: Time,
}

impl Sources {
    /// The receipt, and the error of a file of rates that does not cover it.
    fn receipt(&self, id: &str, is_own: bool) -> anyhow::Result<(Receipt, Option<anyhow::Error>)> {
        let (Found { mut runs, others }, mut notes) = self.find(id, is_own)?;
        let records = self.records_of(&runs, &others);
        let unrecorded = runs
            .iter_mut()
            .zip(&records)
            .filter(|(run, records)| run.is_running && !receipt::is_recorded(records));
        let mut unrecorded: Vec<_> = unrecorded.map(|(run, _)| run).collect();
        if !unrecorded.is_empty() {
            notes.extend(slurm::add_running_steps(&mut unrecorded).err().map(|error| format!("{error}.")));
        }

        let (mut receipt, uncovered) = Receipt::new(id, &runs, &records, &self.rates);
        if receipt.joules == 0 {
            match &self.records {
                Ok(dir) => bail!(
                    "neither Slurm nor {} has any energy of job {id}; `sjoule doctor` on its nodes says why",
                    dir.path().display()
                ),
                Err(why) => bail!("Slurm has no energy of job {id}, and there are no records: {why}"),
            }
        }
        if let Some(why) = self.records.as_ref().err().filter(|_| !records.iter().all(receipt::is_recorded)) {
            notes.push(format!(
                "Components, nodes, GPUs and the power over time need records, and there are none: {why}."
            ));
        }
        receipt.notes = [receipt.doubts(self.records.is_ok()), notes].concat();
        Ok((receipt, uncovered))
    }

    /// The job's runs that have started, of which there is at least one, and notes on the rest.
    fn find(&self, id: &str, is_own: bool) -> anyhow::Result<(Found, Vec<String>)> {
        let now = Time::now();
        let began_here =
            |job| self.live.iter().find(|live| live.entry.job == job).map(|live| live.entry.start);
        let own_run = is_own.then(|| slurm::own_run(began_here, now)).flatten();
        let known =
            slurm::sacct(id, now).or_else(|error| own_run.as_ref().map(|_| Vec::new()).ok_or(error))?;
        let mut found = slurm::latest_job(known, self.before);
        // slurmdbd hears of a start some seconds late.
        if let Some(own) =
            own_run.filter(|own| !found.runs.iter().any(|run| run.is_running && run.run.job == own.run.job))
        {
            found
                .runs
                .retain(|run| run.name == own.name && (run.has_started() || run.run.job != own.run.job));
            found.runs.push(own);
        }
        let state =
            found.runs.last().map(|run| run.state.clone()).ok_or_else(|| match found.others.is_empty() {
                true => anyhow!("sacct knows no job {id}; check the ID, and that you may see that job"),
                false => anyhow!("sacct knows no job {id} that was submitted before that date"),
            })?;
        let is_waiting = found.runs.iter().any(|run| run.state == "PENDING");
        found.runs.retain(SlurmRun::has_started);
        let Some(first) = found.runs.first() else { bail!("job {id} has not run; it is {state}") };

        let earlier =
            found.others.iter().map(|run| run.submitted).filter(|&time| time < first.submitted).max();
        let reused = earlier.map(|time| {
            let time = written::shown(time.into(), &TimeZone::system());
            format!("Another job had this number on {time}, and is left out. --before chooses it.")
        });
        let waiting = is_waiting.then(|| "A part of the job is still waiting to run.".to_owned());
        Ok((found, reused.into_iter().chain(waiting).collect()))
    }

    /// What the records and the live figures hold of each run.
    fn records_of(&self, runs: &[SlurmRun], others: &[SlurmRun]) -> Vec<RunRecords> {
        let resolution = receipt::resolution(runs);
        // Before the records, so that a line that is written meanwhile leaves no gap.
        let live = if runs.iter().any(|run| run.is_running) { &self.live[..] } else { &[] };
        let mut records = match &self.records {
            Ok(dir) => {
                let [runs, others] =
                    [runs, others].map(|runs| Vec::from_iter(runs.iter().map(|run| run.run.clone())));
                let (records, problems) = dir.runs(&runs, &others, resolution);
                problems.messages().iter().for_each(output::note);
                records
            }
            Err(_) => runs
                .iter()
                .map(|run| RunRecords { absent: run.run.nodes.clone(), ..RunRecords::default() })
                .collect(),
        };
        live.iter().for_each(|live| add_live(runs, &mut records, live, resolution));
        records
    }
}

/// Adds what `live` has beyond the records to its job's present run.
fn add_live(runs: &[SlurmRun], records: &mut [RunRecords], live: &LiveJob, resolution: Duration) {
    let mut entry = live.entry.clone();
    let Some(present) = runs.iter().rposition(|run| run.is_running && run.run.job == entry.job) else {
        return;
    };
    for (run, records) in runs.iter().zip(&*records).filter(|(run, _)| run.run.job == live.entry.job) {
        let is_in_live_figures = !run.is_running && run.run.span.end > entry.start + Duration::from_secs(1);
        if is_in_live_figures && !receipt::is_recorded(records) {
            // That run is counted by Slurm's figure, and its part of the live figures is unknown.
            return;
        }
        records.nodes.get(&live.node).inspect(|node| node.deduct_from(&mut entry));
    }
    let (run, records) = (runs[present].run.span, &mut records[present]);
    if !records.nodes.contains_key(&live.node) {
        // If Slurm has another name for this node, it stands for one of those that were not found.
        let place = records.absent.iter().position(|name| *name == live.node);
        place
            .or(records.absent.len().checked_sub(1).filter(|&last| last == 0))
            .map(|place| records.absent.remove(place));
    }
    let node = records.nodes.entry(live.node.clone()).or_insert_with(|| RunOnNode::new(None, resolution));
    node.add_live(run, &entry, &live.recent);
    node.meter.clone_from(&live.meter);
    node.is_partial |= live.is_partial;
}
