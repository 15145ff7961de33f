//! Says in the log which meter gives the node's total, or why none does.

use log::Level;

use crate::config::Settings;
use crate::energy::{Coverage, GPUS_ALONE, Ledger, Notice, Status};
use crate::meter;

#[derive(Default)]
pub struct SelectionLog {
    /// The lead that was last announced.
    active: Option<Option<String>>,
    missed_bmc: bool,
}

impl SelectionLog {
    /// Whether the total's source is another than was last announced.
    pub fn is_behind(&self, ledger: &Ledger) -> bool {
        self.active.as_ref().map(Option::as_deref) != Some(ledger.source())
    }

    /// What there is to say of the source, once the probes are over.
    pub fn news(&mut self, ledger: &Ledger, settings: &Settings) -> Vec<Notice> {
        let mut news = Vec::new();

        let mut say = |level, text| news.push(Notice { level, text, topic: None });
        self.active = Some(ledger.source().map(String::from));

        let order = &ledger.rules().order;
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
        let failing = order
            .iter()
            .take_while(|&name| Some(&**name) != ledger.source())
            .find(|name| status(name) == Status::Failing);

        match (missing_bmc, ledger.source(), failing) {
            (Some(reason), ..) if !std::mem::replace(&mut self.missed_bmc, true) => {
                say(
                    Level::Error,
                    format!("a BMC's meter is expected, and there is none: {reason}; {outcome}"),
                );
            }
            (_, Some(active), Some(better)) => {
                say(Level::Warn, format!("{active} stands in for {better} until that is back; {outcome}"))
            }
            (_, Some(_), None) => say(Level::Info, outcome),
            (_, None, None) if settings.names_meters() => {
                let reasons: Vec<_> =
                    order.iter().filter_map(|name| Some(format!("{name}: {}", reason(name)?))).collect();
                say(
                    Level::Error,
                    format!("no configured meter is there ({}); {outcome}", reasons.join("; ")),
                );
            }
            (_, None, _) => say(Level::Warn, format!("this node has no usable meter: {outcome}")),
        }
        news
    }
}

fn describe(ledger: &Ledger, active: &str) -> String {
    let kind = if ledger.is_counter(active) { "an energy counter" } else { "a power meter" };
    let covers = match (ledger.coverage(active) == Some(Coverage::WholeNode), ledger.gpus_added()) {
        (true, false) => "the whole node, with any GPUs",
        (true, true) => "the node; any GPUs are added",
        (false, true) => "only the processors and their memory; any GPUs are added",
        (false, false) => "only the processors and their memory; no GPUs are added",
    };
    format!("{kind} that covers {covers}")
}
