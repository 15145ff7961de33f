//! Tries every meter once, for `sjoule probe`. The sampler does not use this: it keeps what it opens.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::{GPU_FAMILIES, GpuFamily, Hardware, Link, Meter, SOURCES, Source};
use crate::config::{FAKE, Settings};
use crate::energy::{Fault, GpuPolicy, Ledger, Reading, Status, Value};
use crate::os;

/// The slowest counter moves once a second.
const TIME_TO_MOVE: Duration = Duration::from_millis(1500);
const BETWEEN_READINGS: Duration = Duration::from_millis(60);

#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    /// A node meter's name, a GPU's, or that of a family of GPUs of which none was found.
    pub name: String,
    pub is_gpu: bool,
    pub outcome: Result<Reading, Fault>,
}

impl Probe {
    pub fn status(&self) -> Status {
        match &self.outcome {
            Ok(_) => Status::Present,
            Err(fault) if fault.is_absence() => Status::Absent,
            Err(_) => Status::Failing,
        }
    }
}

enum Progress {
    Expect(Probe),
    Done(Probe),
    /// A family has given way to its GPUs.
    Found(&'static str),
}

type Reporter = mpsc::Sender<Progress>;

/// Every hardware meter in the order of `auto`, then the GPUs; also the fake one if `site` asks for it.
/// It returns once nothing has happened for a little longer than `EnergyIPMITimeout`.
pub fn probe_all(hardware: &Hardware) -> Vec<Probe> {
    let hardware = Arc::new(hardware.clone());
    let sources =
        SOURCES.iter().filter(|source| source.name != FAKE || hardware.settings.order().contains(&FAKE));
    let families = GPU_FAMILIES.iter().filter(|_| hardware.settings.gpus != GpuPolicy::Ignore);
    let mut probes: Vec<_> = sources.clone().map(|source| stuck(source.name, false)).collect();
    probes.extend(families.clone().map(|family| stuck(family.name, true)));

    let (reporter, progress) = mpsc::channel();
    let (on_bmc, others): (Vec<_>, Vec<_>) = sources.partition(|source| source.link == Link::Ipmi);
    for group in others.into_iter().map(|source| vec![source]).chain([on_bmc]) {
        in_background(&hardware, &reporter, move |hardware, reporter| {
            probe_in_turn(&group, hardware, reporter)
        });
    }
    for family in families {
        in_background(&hardware, &reporter, |hardware, reporter| probe_family(family, hardware, reporter));
    }
    drop(reporter);

    while let Ok(news) = progress.recv_timeout(hardware.settings.timeout + TIME_TO_MOVE) {
        match news {
            Progress::Expect(probe) => probes.push(probe),
            Progress::Found(family) => probes.retain(|probe| probe.name != family),
            Progress::Done(done) => probes
                .iter_mut()
                .filter(|probe| probe.name == done.name)
                .for_each(|probe| *probe = done.clone()),
        }
    }
    probes.sort_by_key(|probe| probe.is_gpu.then(|| (probe.name.len(), probe.name.clone())));
    probes
}

fn stuck(name: &str, is_gpu: bool) -> Probe {
    Probe {
        name: name.into(),
        is_gpu,
        outcome: Err(Fault::failing("it did not answer within EnergyIPMITimeout")),
    }
}

fn in_background(
    hardware: &Arc<Hardware>,
    reporter: &Reporter,
    work: impl FnOnce(&Arc<Hardware>, &Reporter) + Send + 'static,
) {
    let (hardware, reporter) = (hardware.clone(), reporter.clone());
    // A thread that cannot start leaves its meters marked as not answering.
    let _ = os::spawn("probe", move || work(&hardware, &reporter));
}

fn probe_in_turn(sources: &[&Source], hardware: &Hardware, reporter: &Reporter) {
    let mut no_device: Option<Fault> = None;
    for source in sources {
        let outcome = no_device
            .clone()
            .map_or_else(|| try_out(&mut *(source.open)(hardware)?, &hardware.settings), Err);
        no_device = outcome.clone().err().filter(|fault| source.finds_no_bmc(fault));
        let _ = reporter.send(Progress::Done(Probe { name: source.name.into(), is_gpu: false, outcome }));
    }
    if sources.iter().any(|source| source.link == Link::Ipmi) {
        hardware.bmc.close();
    }
}

fn probe_family(family: &'static GpuFamily, hardware: &Arc<Hardware>, reporter: &Reporter) {
    let gpus = match (family.find)(hardware) {
        Ok(gpus) => gpus,
        Err(fault) => {
            return drop(
                reporter.send(Progress::Done(Probe { outcome: Err(fault), ..stuck(family.name, true) })),
            );
        }
    };
    let _ = reporter.send(Progress::Found(family.name));
    for (name, mut gpu) in gpus {
        let _ = reporter.send(Progress::Expect(stuck(&name, true)));
        in_background(hardware, reporter, move |hardware, reporter| {
            let _ = reporter.send(Progress::Done(Probe {
                name,
                is_gpu: true,
                outcome: try_out(&mut *gpu, &hardware.settings),
            }));
        });
    }
}

/// A reading that the ledger would take and, of a counter, that differs from the one before.
fn try_out(meter: &mut dyn Meter, settings: &Settings) -> Result<Reading, Fault> {
    let (began, first) = (os::now(), meter.read()?);
    let mut ledger = Ledger::new(settings.rules());
    if !ledger.record("", &first, began, began) {
        return ledger.health("").fault.clone().map_or(Ok(first), Err);
    }
    let mut reading = first.clone();
    while reading == first && first.samples.iter().any(|sample| matches!(sample.value, Ok(Value::Counter(_))))
    {
        if os::now().since(began) > TIME_TO_MOVE {
            return Err(Fault::failing("its counter stands still, so it measures nothing"));
        }
        std::thread::sleep(BETWEEN_READINGS);
        reading = meter.read()?;
    }
    Ok(reading)
}
