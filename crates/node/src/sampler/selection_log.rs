//! Says in the log which meter gives the node's total, or why none does.

use log::Level;
use sjoule_energy::{GPUS_ALONE, Ledger, Status};

use crate::config::Settings;
use crate::meter;

#[derive(Default)]
pub struct SelectionLog {
    /// The source that was last logged.
    logged: Option<Option<String>>,
    has_missed_bmc: bool,
}

impl SelectionLog {
    /// Whether the total's source has changed since the last line.
    pub fn is_behind(&self, ledger: &Ledger) -> bool {
        self.logged.as_ref().map(Option::as_deref) != Some(ledger.source())
    }

    /// The line for the source, once the probes are over.
    pub fn next_line(&mut self, ledger: &Ledger, settings: &Settings) -> (Level, String) {
        self.logged = Some(ledger.source().map(String::from));
        let order = &ledger.rules.order;
        let status = |name: &str| ledger.health(name).status();
        let reason = |name: &str| Some(ledger.health(name).fault.as_ref()?.to_string());
        let mut on_bmc = order.iter().filter(|name| meter::is_on_bmc(name));
        let no_bmc_meter =
            on_bmc.clone().all(|name| matches!(status(name), Status::Absent | Status::Unprobed));
        let missing_bmc =
            on_bmc.find_map(|name| reason(name)).filter(|_| no_bmc_meter && settings.expects_bmc);
        let outcome = match ledger.source() {
            Some(GPUS_ALONE) => "using the GPUs' meters alone, so the rest of the node is not counted".into(),
            Some(active) => format!("using {active}, {}", describe(ledger, active)),
            None => "jobs get no energy until a meter works; `sjoule probe` shows each one".into(),
        };
        let mut better = order.iter().take_while(|&name| Some(&**name) != ledger.source());

        match (missing_bmc, ledger.source(), better.find(|name| status(name) == Status::Failing)) {
            (Some(reason), ..) if !std::mem::replace(&mut self.has_missed_bmc, true) => {
                (Level::Error, format!("a BMC's meter is expected, and there is none: {reason}; {outcome}"))
            }
            (_, Some(active), Some(failing)) => {
                (Level::Warn, format!("{active} stands in for {failing} until that is back; {outcome}"))
            }
            (_, Some(_), None) => (Level::Info, outcome),
            (_, None, None) if settings.names_meters() => {
                let reasons: Vec<_> =
                    order.iter().filter_map(|name| Some(format!("{name}: {}", reason(name)?))).collect();
                (Level::Error, format!("no configured meter is there ({}); {outcome}", reasons.join("; ")))
            }
            (_, None, _) => (Level::Warn, format!("this node has no usable meter: {outcome}")),
        }
    }
}

fn describe(ledger: &Ledger, active: &str) -> String {
    let basis = &ledger.node.basis;
    let kind = if ledger.meter(active).is_some_and(|meter| meter.is_counter()) {
        "an energy counter"
    } else {
        "a power meter"
    };
    let covers = match (basis.meter.is_some(), basis.gpus_added) {
        (true, false) => "the whole node, with any GPUs",
        (true, true) => "the node; any GPUs are added",
        (false, _) if basis.modelled => {
            "only the processors and their memory; the rest of the node is estimated as it was learned"
        }
        (false, true) => "only the processors and their memory; any GPUs are added",
        (false, false) => "only the processors and their memory; no GPUs are added",
    };
    format!("{kind} that covers {covers}")
}
