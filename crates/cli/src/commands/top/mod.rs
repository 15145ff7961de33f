//! `sjoule top`: live graphs of the power of the node, its components, its jobs and its steps.

mod history;
mod rows;
mod screen;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nix::sys::signal::Signal;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use sjoule_energy::FaultKind;
use sjoule_node::os;

use self::rows::{Clock, Kind, Row};
use self::screen::Screen;
use crate::process::{self, HeldSignals};
use crate::ui::output::{self, cell, known};
use crate::ui::quantity;
use crate::watch::{self, Watch};
use crate::{Outcome, SUCCESS, setup};

/// The longest time until a signal is noticed.
const TICK: Duration = Duration::from_millis(250);

const ON_A_LOGIN_NODE: &str =
    "on a login node, `sjoule job ID` shows a job's energy, and `sjoule nodes` the cluster's";

const EXAMPLES: &str = "\
Examples:
  sjoule top
  sjoule top --interval 10  a longer history
  sjoule top --json         the figures of this moment";

/// Show live graphs of the power of the node, its components and its jobs
///
/// The arrow keys scroll, and q quits. If stdout is not a terminal, it prints the figures once.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The time between samples; the hardware is asked at most once a second
    #[arg(short = 'n', long, value_name = "SECONDS", default_value = "1", value_parser = quantity::seconds)]
    interval: Duration,
    /// Print the figures once, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    state: setup::State,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let (settings, folder) = arguments.state.find()?;
    let has_no_slurmd = folder.is_none();
    let watch = Watch::open(&settings, folder)?;
    let node = match &watch {
        Watch::Published(folder) => setup::node_name(folder),
        Watch::Own(_) => os::short_host_name(),
    };
    let summary = watch.summary()?;
    if has_no_slurmd && summary.active.is_none() {
        let is_denied =
            summary.meters.iter().flat_map(|meter| &meter.fault).any(|fault| fault.kind == FaultKind::Denied);
        let hint = if is_denied { process::root_hint() } else { "" };
        bail!(
            "no slurmd runs here, and no meter can be read; `sjoule probe` says why{hint}; {ON_A_LOGIN_NODE}"
        );
    }
    watch.ensure_metered(&summary)?;
    if arguments.json || !io::stdout().is_terminal() {
        if has_no_slurmd {
            output::note(format_args!(
                "no slurmd runs here, so these are this host's own figures; {ON_A_LOGIN_NODE}"
            ));
        }
        return print_once(&watch, &node, arguments.json);
    }
    let interval = arguments.interval.max(Duration::from_secs(1));
    // These signals must not end the process before the terminal has been restored.
    let signals = HeldSignals::hold(&[Signal::SIGTERM, Signal::SIGINT, Signal::SIGQUIT])?;
    let mut screen = Screen::new(node, Clock::system(), interval, summary);
    screen.has_no_slurmd = has_no_slurmd;
    let shown = ratatui::try_init().and_then(|terminal| show(terminal, screen, &watch, &signals));
    let _ = ratatui::try_restore();
    shown.context("cannot use the terminal")?;
    Ok(SUCCESS)
}

fn show(
    mut terminal: DefaultTerminal,
    mut screen: Screen,
    watch: &Watch,
    signals: &HeldSignals,
) -> io::Result<()> {
    let mut next_sample = Instant::now();
    let mut has_changed = true;
    while signals.arrivals.read_signal()?.is_none() {
        if Instant::now() >= next_sample {
            screen.record(match watch {
                Watch::Published(folder) if !folder.has_sampler() => {
                    Err(io::Error::other("slurmd has stopped, so the meters are not being read"))
                }
                _ => watch.summary(),
            });
            watch.request_reading();
            (next_sample, has_changed) = (Instant::now() + screen.interval, true);
        }
        if std::mem::take(&mut has_changed) {
            terminal.draw(|frame| screen.draw(frame, os::now()))?;
        }
        if event::poll(next_sample.saturating_duration_since(Instant::now()).min(TICK))? {
            has_changed = true;
            let Event::Key(key) = event::read()? else { continue };
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                KeyCode::Up | KeyCode::Char('k') => screen.scroll_by(-1),
                KeyCode::Down | KeyCode::Char('j') => screen.scroll_by(1),
                KeyCode::PageUp => screen.scroll_by(-10),
                KeyCode::PageDown => screen.scroll_by(10),
                _ => {}
            }
        }
    }
    Ok(())
}

fn print_once(watch: &Watch, node: &str, json: bool) -> Outcome {
    let summary = watch.summary_with_power()?;
    watch::faults(&summary).for_each(output::note);
    let clock = Clock::system();
    let rows = rows::of(&summary, node, &clock);
    if json {
        let of = |kind| rows.iter().filter(|row| row.kind == kind).collect::<Vec<&Row>>();
        output::json(&serde_json::json!({
            "node": node,
            "source": summary.active,
            "watts": rows[0].watts,
            "joules": rows[0].joules,
            "since": rows[0].since.map(sjoule_node::records::unix_seconds::of),
            "estimated_joules": summary.estimated.as_f64(),
            "unattributed_joules": summary.unattributed.map(|energy| energy.as_f64()),
            "age_seconds": summary.read_at.map(|at| os::now().since(at).as_secs_f64()),
            "components": of(Kind::Component),
            "jobs": of(Kind::Job),
            "steps": of(Kind::Step),
        }))?;
    } else {
        let lines = rows.iter().map(|row| {
            let since = row.since.map(|time| clock.shown(time, "%F %T"));
            let (watts, joules) = (row.watts.map(quantity::watts), quantity::joules(row.joules));
            [cell(row.label()), known(watts), cell(joules), known(since)]
        });
        output::print(output::table(&["NAME", ">POWER", ">ENERGY", "SINCE"], lines))?;
    }
    Ok(SUCCESS)
}
