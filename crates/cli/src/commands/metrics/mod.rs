//! `sjoule metrics`: the node's figures for Prometheus.

mod server;
mod text;

use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use sjoule_energy::Energy;
use sjoule_node::config::Settings;
use sjoule_node::os;

use crate::ui::output;
use crate::watch::Watch;
use crate::{Outcome, SUCCESS, setup};

const EXAMPLES: &str = "\
Examples:
  sjoule metrics                        print them once
  sjoule metrics --listen               serve them at http://127.0.0.1:9877/metrics
  sjoule metrics --listen 0.0.0.0:9877  serve them to other hosts too";

/// Print or serve the node's figures for Prometheus
///
/// They come from the ledger that slurmd publishes, so any user may ask, and a scrape costs the BMC
/// nothing. Where there is no ledger, it reads the hardware itself and counts from its own start.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Serve them at PORT or HOST:PORT; on loopback unless a host is given, and on 9877 unless a port is
    #[arg(long, value_name = "ADDR", num_args = 0..=1, default_missing_value = "9877", value_parser = server::address)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    state: setup::State,
}

pub fn run(arguments: &Arguments) -> Outcome {
    // A server looks for the folder again at each scrape, since slurmd may start later.
    let settings = match arguments.listen {
        Some(_) => arguments.state.files.settings(),
        None => arguments.state.find()?.0,
    };
    let mut scraper = Scraper {
        settings,
        state: &arguments.state,
        own: None,
        has_ledger: false,
        bridged: arguments.listen.map(|_| Bridged::default()),
    };
    let Some(address) = arguments.listen else {
        output::print(scraper.scrape()?)?;
        if scraper.own.is_some() {
            output::note("no slurmd publishes figures here, so the totals count from this command's start");
        }
        return Ok(SUCCESS);
    };
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    if let Err(error) = scraper.scrape() {
        output::note(format_args!("no figures yet: {error:#}"));
    }
    output::note(format_args!("serving http://{}/metrics", listener.local_addr()?));
    let scraper = Mutex::new(scraper);
    server::serve(&listener, &|| {
        scraper.lock().scrape().map(|text| text + "\n").map_err(|error| format!("{error:#}"))
    })
}

/// Gets the figures for each scrape.
///
/// Once it has found a ledger, it keeps to that even while slurmd is down. If it switched between the ledger's
/// total and its own, Prometheus would take the jump for energy that was used.
struct Scraper<'a> {
    settings: Settings,
    state: &'a setup::State,
    /// Reads the hardware until a ledger is found.
    own: Option<Watch>,
    has_ledger: bool,
    bridged: Option<Bridged>,
}

/// The sum of the rises of the ledger's estimated energy. That figure itself falls when a counter fills in
/// a gap, so Prometheus cannot take its rate.
#[derive(Default)]
struct Bridged {
    sum: Energy,
    last: Option<Energy>,
}

impl Bridged {
    fn update(&mut self, estimated: Energy) -> Energy {
        self.sum += (estimated - self.last.replace(estimated).unwrap_or(estimated)).max(Energy::ZERO);
        self.sum
    }
}

impl Scraper<'_> {
    fn scrape(&mut self) -> anyhow::Result<String> {
        let published =
            self.state.folder(&self.settings)?.map(|folder| (folder.has_sampler(), folder.summary()));
        let (is_sampling, summary) = match published {
            Some((is_sampling, Ok(summary))) => {
                (self.own, self.has_ledger) = (None, true);
                (is_sampling, summary)
            }
            Some((is_sampling, Err(error))) if is_sampling || self.has_ledger => return Err(error.into()),
            None if self.has_ledger => bail!("slurmd's state folder has gone; restart slurmd"),
            _ => {
                let watch = match &mut self.own {
                    Some(watch) => watch,
                    none => none.insert(Watch::open(&self.settings, None)?),
                };
                let summary = watch.summary_with_power()?;
                watch.ensure_metered(&summary)?;
                (true, summary)
            }
        };
        // Other users read the metrics even if root serves them, so they have only whole joules.
        let summary = summary.coarse();
        let bridged = self.bridged.as_mut().map(|bridged| bridged.update(summary.estimated));
        Ok(text::render(&summary, is_sampling, bridged, os::now()))
    }
}

#[cfg(test)]
mod tests {
    use sjoule_energy::testing::joules;

    use super::*;

    #[test]
    fn bridged_energy_counts_from_the_first_scrape_and_never_falls() {
        let mut bridged = Bridged::default();
        let sums = [500, 800, 500, 550].map(|estimated| bridged.update(joules(estimated)).whole());
        assert_eq!(sums, [0, 300, 300, 350]);
    }
}
