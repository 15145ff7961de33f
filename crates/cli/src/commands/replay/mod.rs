//! `sjoule replay`: feeds a trace to the same ledger that the sampler uses.
//!
//! ```text
//! table ─rows─▶ rows ─entries─▶ player ─▶ the ledger, steps, timeline ─▶ display
//! ```

pub mod display;
mod learned;
mod pending;
mod player;
mod rows;
mod steps;
mod table;
mod timeline;
mod warnings;

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, ensure};

use self::player::Player;
use self::rows::Unknown;
use self::table::Table;
pub use self::timeline::Timeline;
use crate::ui::{output, progress};
use crate::{Outcome, SUCCESS};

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
    let timeline = (!arguments.json).then(Timeline::default);
    let (player, warnings) = if arguments.file.as_os_str() == "-" {
        replay(io::stdin().lock(), timeline).context("stdin")?
    } else {
        let name = arguments.file.display().to_string();
        let file = File::open(&arguments.file).with_context(|| format!("cannot read {name}"))?;
        replay(progress::reader(file), timeline).context(name)?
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
pub fn replay(input: impl Read, timeline: Option<Timeline>) -> anyhow::Result<(Player, Vec<String>)> {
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
    let warnings = cut_short.into_iter().chain(warnings::of(&player, &unknown.list())).collect();
    Ok((player, warnings))
}

#[cfg(test)]
mod tests;
