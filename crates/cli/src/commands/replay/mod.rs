//! `sjoule replay`: a trace, through the sampler's own ledger.
//!
//! ```text
//! table ─rows─▶ rows ─entries─▶ player ─▶ the ledger, steps, timeline ─▶ display
//! ```

mod display;
mod learned;
mod pending;
mod player;
mod rows;
mod steps;
mod table;
mod timeline;

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, ensure};

use self::player::Player;
use self::rows::Unknown;
use self::table::Table;
use self::timeline::Timeline;
use super::output::{self, counted};
use super::progress_bar::ProgressBar;
use super::{Outcome, SUCCESS};

const EXAMPLES: &str = "\
Examples:
  sjoule replay trace.csv         the meters beside the result, the steps and the log
  sjoule replay --json trace.csv  for programs
  sjoule replay -                 read the trace from stdin";

/// Work out a node's and its steps' energy again, from a trace
///
/// It gives the readings to the code that slurmd runs, and each step gets the figure that Slurm would
/// have got. It needs no root, Slurm or meter. `sjoule trace` and `sjoule compare --trace` write traces.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The trace, or - for stdin
    file: PathBuf,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let timeline = (!arguments.json).then(Timeline::new);
    let (player, warnings) = if arguments.file.as_os_str() == "-" {
        replay(io::stdin().lock(), timeline).context("stdin")?
    } else {
        let name = arguments.file.display().to_string();
        let file = File::open(&arguments.file).with_context(|| format!("cannot read {name}"))?;
        let size = file.metadata().map_or(0, |metadata| metadata.len() as usize);
        replay(WithProgress { file, read: 0, size, bar: ProgressBar::new("kB") }, timeline).context(name)?
    };
    warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
    if arguments.json {
        output::json(&display::json(&player))?;
    } else {
        output::print(display::text(&player))?;
    }
    Ok(SUCCESS)
}

/// Also returns the warnings about the trace.
fn replay(input: impl Read, timeline: Option<Timeline>) -> anyhow::Result<(Player, Vec<String>)> {
    let (mut table, mut player, mut unknown) =
        (Table::open(input)?, Player::new(timeline), Unknown::default());
    table.unknown_columns().for_each(|title| unknown.note("column", title));
    let mut cut_short = None;
    while let Some(row) = table.next_row()? {
        unknown.line = row.line;
        if row.is_blank() {
            continue;
        }
        if row.is_cut_short {
            cut_short = Some(format!("line {}: the last row is cut short, and is skipped", row.line));
        } else {
            rows::entry(&row, &mut unknown)
                .and_then(|entry| entry.map_or(Ok(()), |entry| player.take(entry)))
                .with_context(|| format!("line {}", row.line))?;
        }
    }
    let last_line = unknown.line.max(1);
    ensure!(player.first.is_some(), "line {last_line}: the trace ends before its first reading or step");
    player.finish();
    let warnings = cut_short.into_iter().chain(warnings(&player, &unknown.list())).collect();
    Ok((player, warnings))
}

fn warnings(player: &Player, unknown: &[String]) -> Vec<String> {
    let steps = &player.steps;
    let endless: Vec<_> =
        steps.all.iter().filter(|step| step.ended.is_none()).map(|step| &step.name).collect();
    let warnings = [
        (!unknown.is_empty())
            .then(|| format!("skipped what this release does not know: {}", output::first_few(unknown))),
        (!player.has_readings).then(|| "the trace has no reading".into()),
        (player.has_readings && !player.had_total).then(|| {
            "the trace has readings, but no meter ever gave the node's total; check its EnergySource and its failures".into()
        }),
        player.had_shares.then(|| {
            "the node had EnergyAttribution=share, but a replay charges each step the whole node".into()
        }),
        (player.dropped > 0)
            .then(|| format!("{} were dropped while the trace was taken", counted(player.dropped, "row"))),
        (player.gaps > 0).then(|| {
            format!(
                "the trace has {}; steps that ran then may differ from Slurm's figures",
                counted(player.gaps, "gap")
            )
        }),
        player.silent.as_ref().map(|(meter, since)| {
            format!(
                "{meter} has no row for over a minute after {:.3} s, while a step runs; its last power stands in",
                rows::seconds(*since)
            )
        }),
        steps.unconfirmed.as_ref().map(|name| {
            format!("step {name} ends on a surprising reading that no second one confirms, so its figure lacks that reading")
        }),
        steps.strays.as_ref().map(|(name, rows)| {
            format!("skipped {} of steps that have no begin, such as {name}", counted(rows, "row"))
        }),
        steps.doubled.as_ref().map(|name| {
            format!("two steps called {name} run at once; each end is taken for the one that began last")
        }),
        (!endless.is_empty()).then(|| {
            format!(
                "these steps have no end, and are charged as far as the trace shows them: {}",
                output::first_few(endless)
            )
        }),
    ];
    warnings.into_iter().flatten().collect()
}

/// A file that shows how much of it has been read. A pipe has no size, and shows nothing.
struct WithProgress {
    file: File,
    read: usize,
    size: usize,
    bar: ProgressBar,
}

impl Read for WithProgress {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.size > 0 {
            self.bar.show(self.read / 1000, self.size / 1000);
        }
        self.file.read(buffer).inspect(|count| self.read += count)
    }
}

/// Replays `input` as a trace, and draws the result.
#[cfg(feature = "internals")]
pub fn fuzz(input: &[u8]) {
    match replay(input, Some(Timeline::new())) {
        Ok((player, _)) => {
            assert!(player.steps.all.iter().all(|step| step.energy.0 >= 0));
            assert!(player.log.is_sorted_by_key(|line| line.at));
            assert!(!display::text(&player).contains(['\r', '\x07']));
        }
        Err(error) => assert!(error.is::<crate::text::Unusable>() || error.to_string().starts_with("line ")),
    }
}

#[cfg(test)]
mod tests;
