//! Each meter, from its probe to the ledger's total.

mod bmc;
mod gpus;
mod hwmon;
mod probes;
mod rapl_and_cray;

use std::path::Path;

use sjoule_energy::testing::at;
use sjoule_energy::{Coverage, EventKind, GpuDevice, Ledger, Status};
use tempfile::{TempDir, tempdir};

use super::testing::hardware;
use super::*;
use crate::testing::put;

/// The meter that `auto` chose, and what it made of two readings 10 s apart.
#[derive(Debug, PartialEq)]
struct Measured {
    active: String,
    joules: u64,
    components: String,
    warnings: Vec<String>,
}

fn measure(hardware: &Hardware, between: impl FnOnce()) -> Measured {
    let works = |name: &str| Some((name.to_owned(), source(name)?.open(hardware).ok()?));
    let mut ledger = Ledger::new(hardware.settings.rules());
    let mut record = |(name, meter): &mut (String, Box<dyn Meter>), seconds| {
        meter.read().is_ok_and(|reading| ledger.record(name, &reading, at(seconds), at(seconds)))
    };
    let mut candidates = hardware.settings.order().into_iter().filter_map(works);
    let mut meters =
        vec![candidates.find_map(|mut meter| record(&mut meter, 0.0).then_some(meter)).expect("a meter")];
    for mut gpu in amdgpu::find(hardware).unwrap_or_default() {
        assert!(record(&mut gpu, 0.0));
        meters.push(gpu);
    }
    between();
    assert!(meters.iter_mut().all(|meter| record(meter, 10.0)));
    let summary = ledger.summary(at(10.0));
    let components: Vec<_> =
        summary.components.iter().map(|part| format!("{}={}", part.name, part.energy.whole())).collect();
    let mut warnings: Vec<_> = ledger
        .take_events()
        .into_iter()
        .filter_map(|event| match event.kind {
            EventKind::Warning(text) => Some(text),
            EventKind::ChannelSkipped(fault) | EventKind::DroppedReading(fault) => Some(fault.to_string()),
            _ => None,
        })
        .collect();
    warnings.dedup();
    Measured {
        active: summary.active.unwrap(),
        joules: summary.energy.whole(),
        components: components.join(" "),
        warnings,
    }
}

fn clean(active: &str, joules: u64, components: &str) -> Measured {
    Measured { active: active.into(), joules, components: components.into(), warnings: Vec::new() }
}

fn tree() -> (TempDir, Hardware) {
    let root = tempdir().unwrap();
    let hardware = hardware(root.path(), 0, |_| None);
    (root, hardware)
}

#[test]
fn redfish_gives_the_nodes_watts() {
    let (bmc, (_root, hardware)) = (crate::redfish::tests::Node::new(), tree());
    let hardware = Hardware { settings: bmc.settings.clone(), ..hardware };
    assert_eq!(measure(&hardware, || ()), clean("redfish", 6000, ""));
}

#[test]
fn on_a_bare_machine_every_meter_is_absent_and_says_why() {
    let root = tempdir().unwrap();
    let settings = Settings { device: Some(root.path().join("ipmi0")), ..Settings::default() };
    let probes = probe::probe_all(&Hardware { root: root.path().into(), ..Hardware::new(settings) });
    // All but the fake one.
    assert_eq!(probes.len(), SOURCES.len() - 1 + GPU_FAMILIES.len());
    assert!(probes.iter().all(|probe| probe.status() == Status::Absent));
    assert!(probes[0].outcome.as_ref().unwrap_err().to_string().contains("modprobe -a ipmi_si ipmi_devintf"));
}
