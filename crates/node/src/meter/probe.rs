//! Tries every meter once, for `sjoule probe`. The sampler has its own probes, since it keeps the meters open.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use sjoule_energy::{Fault, GpuPolicy, Ledger, Power, Reading, Status, Value};

use super::{GPU_FAMILIES, GpuFamily, Hardware, Link, Meter, SOURCES, Source, parts};
use crate::config::{FAKE, Settings};
use crate::os;

/// A counter may move only every 15 s.
const TIME_TO_MOVE: Duration = Duration::from_secs(16);
/// A counter's power is taken between two of its changes that are this far apart.
const POWER_INTERVAL: Range<Duration> = Duration::from_millis(500)..Duration::from_millis(1500);
/// The time between two readings, for each request that one takes.
const PAUSE: Duration = Duration::from_millis(60);

#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    /// A node meter's name, a GPU's, or that of a family of GPUs of which none was found.
    pub name: String,
    pub is_gpu: bool,
    pub outcome: Result<Reading, Fault>,
    /// A rough figure. A coarse counter has none.
    pub power: Option<Power>,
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
    /// Adds a meter to the list, or replaces the entry of that name.
    Update(Probe),
    /// This family's GPUs were found, and are listed in its place.
    Found(&'static str),
    /// A counter answers, and has not moved yet.
    Waiting,
}

type Sender = mpsc::Sender<Progress>;

/// The node's meters, in groups that must be read in turn. The fake one is there if the settings ask for it.
pub fn source_groups(settings: &Settings) -> Vec<Vec<&'static Source>> {
    let sources = SOURCES.iter().filter(|source| source.name != FAKE || settings.order().contains(&FAKE));
    let (on_bmc, others): (Vec<_>, Vec<_>) = sources.partition(|source| source.link == Link::Ipmi);
    others.into_iter().map(|source| vec![source]).chain([on_bmc]).collect()
}

/// The families of GPUs that the settings let us read.
pub fn gpu_families(settings: &Settings) -> &'static [GpuFamily] {
    if settings.gpus == GpuPolicy::Ignore { &[] } else { GPU_FAMILIES }
}

/// Every node meter in the order of `auto`, then the GPUs.
/// It returns once nothing has happened for a little longer than `EnergyIPMITimeout`.
pub fn probe_all(hardware: &Hardware) -> Vec<Probe> {
    let hardware = Arc::new(hardware.clone());
    let (groups, families) = (source_groups(&hardware.settings), gpu_families(&hardware.settings));
    let mut probes: Vec<_> = groups.iter().flatten().map(|source| unanswered(source.name, false)).collect();
    probes.sort_by_key(|probe| SOURCES.iter().position(|source| source.name == probe.name));
    probes.extend(families.iter().map(|family| unanswered(family.name, true)));

    let (sender, progress) = mpsc::channel();
    for group in groups {
        in_background(&hardware, &sender, move |hardware, sender| probe_in_turn(&group, hardware, sender));
    }
    for family in families {
        in_background(&hardware, &sender, |hardware, sender| probe_family(family, hardware, sender));
    }
    drop(sender);

    while let Ok(news) = progress.recv_timeout(hardware.settings.timeout + POWER_INTERVAL.end) {
        match news {
            Progress::Waiting => {}
            Progress::Found(family) => probes.retain(|probe| probe.name != family),
            Progress::Update(new) => match probes.iter_mut().find(|probe| probe.name == new.name) {
                Some(probe) => *probe = new,
                None => probes.push(new),
            },
        }
    }
    probes.sort_by_key(|probe| probe.is_gpu.then(|| (probe.name.len(), probe.name.clone())));
    probes
}

/// What a meter is listed as until it has answered.
fn unanswered(name: &str, is_gpu: bool) -> Probe {
    probed(name, is_gpu, Err(Fault::failing("it did not answer within EnergyIPMITimeout")))
}

fn probed(name: &str, is_gpu: bool, outcome: Result<(Reading, Option<Power>), Fault>) -> Probe {
    let power = outcome.as_ref().ok().and_then(|(_, power)| *power);
    Probe { name: name.into(), is_gpu, outcome: outcome.map(|(reading, _)| reading), power }
}

fn in_background(
    hardware: &Arc<Hardware>,
    sender: &Sender,
    work: impl FnOnce(&Arc<Hardware>, &Sender) + Send + 'static,
) {
    let (hardware, sender) = (hardware.clone(), sender.clone());
    // A thread that cannot start leaves its meters marked as not answering.
    let _ = os::spawn("probe", move || work(&hardware, &sender));
}

fn probe_in_turn(sources: &[&Source], hardware: &Hardware, sender: &Sender) {
    let pause = |source: &Source| if source.link == Link::Network { super::NETWORK_PERIOD } else { PAUSE };
    let mut no_device: Option<Fault> = None;
    for source in sources {
        let outcome = no_device.clone().map_or_else(
            || test_meter(&mut *source.open(hardware)?, &hardware.settings, pause(source), sender),
            Err,
        );
        no_device = outcome.clone().err().filter(|fault| source.finds_no_bmc(fault));
        let _ = sender.send(Progress::Update(probed(source.name, false, outcome)));
    }
    if sources.iter().any(|source| source.link == Link::Ipmi) {
        hardware.bmc.close();
    }
}

fn probe_family(family: &'static GpuFamily, hardware: &Arc<Hardware>, sender: &Sender) {
    let gpus = match (family.find)(hardware) {
        Ok(gpus) => gpus,
        Err(fault) => {
            return drop(sender.send(Progress::Update(probed(family.name, true, Err(fault)))));
        }
    };
    let _ = sender.send(Progress::Found(family.name));
    for (name, mut gpu) in gpus {
        let _ = sender.send(Progress::Update(unanswered(&name, true)));
        in_background(hardware, sender, move |hardware, sender| {
            let outcome = test_meter(&mut *gpu, &hardware.settings, PAUSE, sender);
            let _ = sender.send(Progress::Update(probed(&name, true, outcome)));
        });
    }
}

/// A reading that the ledger would accept, and the meter's power. A counter must also move.
fn test_meter(
    meter: &mut dyn Meter,
    settings: &Settings,
    pause: Duration,
    sender: &Sender,
) -> Result<(Reading, Option<Power>), Fault> {
    let (began, first) = (os::now(), meter.read()?);
    let mut ledger = Ledger::new(settings.rules());
    if !ledger.record("", &first, began, began) {
        return ledger.health("").fault.clone().map_or(Ok((first, None)), Err);
    }
    if !first.samples.iter().any(|sample| matches!(sample.value, Ok(Value::Counter(_)))) {
        let power = power_between(&first, &first, Duration::ZERO);
        return Ok((first, power));
    }
    let pause = pause * meter.requests();
    // The first reading that differs from the one before it, and comes within the range `time` from now.
    let mut next_change = |mut last: Reading, time: Range<Duration>| {
        let began = os::now();
        while os::now().since(began) + pause < time.end {
            std::thread::sleep(pause);
            let reading = meter.read()?;
            if reading.samples != last.samples && os::now().since(began) >= time.start {
                return Ok(Some((reading, os::now().since(began))));
            }
            last = reading;
            let _ = sender.send(Progress::Waiting);
        }
        Ok::<_, Fault>(None)
    };
    let moved = next_change(first, Duration::ZERO..TIME_TO_MOVE + pause)?;
    let (moved, _) =
        moved.ok_or_else(|| Fault::failing("its counter stands still, so it measures nothing"))?;
    let later = next_change(moved.clone(), POWER_INTERVAL).ok().flatten();
    let power = later.and_then(|(later, time)| power_between(&moved, &later, time));
    Ok((moved, power))
}

/// `None` if a channel is missing, or a counter has wrapped.
fn power_between(earlier: &Reading, later: &Reading, time: Duration) -> Option<Power> {
    let channels = earlier.samples.iter().zip(&later.samples).filter(|(_, sample)| sample.counted);
    channels.map(|(earlier, later)| parts::power_between(earlier, later, time)).sum()
}
