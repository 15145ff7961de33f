//! Probes of a BMC that misbehaves.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use sjoule_energy::testing::watts;
use sjoule_energy::{Power, Value};

use super::bmc::*;
use super::*;
use crate::ipmi::testing::{sdr_record, xcc_watts};
use crate::ipmi::{Error, Request, Transport};

type Reply = Result<(u8, Vec<u8>), Error>;

/// The same node, but `spoil` can change each reply of its BMC.
fn spoiled(node: Hardware, mut spoil: impl FnMut(&Request, Reply) -> Reply + Send + 'static) -> Hardware {
    let inner = node.bmc.clone();
    let bmc = Bmc::over(move |request: &Request| {
        let reply = match inner.ask(request) {
            Err(Error::Code(code)) => Ok((code, Vec::new())),
            reply => reply.map(|data| (0, data)),
        };
        spoil(request, reply)
    });
    Hardware { bmc: bmc.into(), ..node }
}

/// The first meter that opens, or else the first that fails.
fn first_meter(hardware: &Hardware) -> (&'static str, Opened) {
    let mut opened = SOURCES.iter().map(|source| (source.name, source.open(hardware)));
    opened.find(|(_, opened)| !opened.as_ref().is_err_and(Fault::is_absence)).unwrap()
}

fn node_watts(meter: &mut dyn Meter) -> Power {
    let Ok(Value::Watts(power, _)) = meter.read().unwrap().samples[0].value else { panic!("no watts") };
    power
}

fn gpu_tray() -> Hardware {
    on_bmc(LENOVO, |netfn, _, data| match (netfn, data.get(1)?) {
        (0x3A, 8) => Some(vec![0, 0, 0, 0, 0, 0, 181, 0, 5, 1, 25, 0, 0, 0]),
        (0x3A, _) => Some(xcc_watts(1, 181)),
        _ => None,
    })
}

/// The watts of its platform, processors and memory.
fn node_manager(root: &Path, domains: [u8; 3]) -> Hardware {
    hardware(root, OTHER_MAKER, move |request| {
        let power = *domains.get(usize::from(*request.data.get(4)?))?;
        let reply = [&[0x57, 1, 0, power, 0][..], &[0; 14], &[0x50]].concat();
        (request.target.bridge == Some((0x2C, 6))).then_some((0, reply))
    })
}

fn dcmi() -> Hardware {
    on_bmc(OTHER_MAKER, |netfn, _, _| (netfn == 0x2C).then(|| dcmi_reply(300, 0x40)))
}

#[test]
fn no_single_bad_reply_changes_what_a_probe_finds() {
    let nodes: [fn() -> Hardware; 6] = [
        gpu_tray,
        dcmi,
        || node_manager(Path::new("/nonexistent"), [250, 140, 30]),
        || on_bmc(674, |netfn, _, _| (netfn == 0x30).then(|| vec![44, 1])),
        || with_records(supplies(), &[(16, 90), (29, 200), (30, 170), (32, 180)]),
        || {
            on_bmc(OTHER_MAKER, |netfn, command, data| match (netfn, command) {
                (0x2E, 0x82) => Some([&data[..3], &[1, 2, 0, 9]].concat()),
                (0x2E, 0x81) => Some([&data[..3], &(5000 + u64::from(data[6])).to_be_bytes()].concat()),
                _ => None,
            })
        },
    ];
    let damages: [fn(usize) -> Reply; 6] = [
        |length| Ok((0, vec![0xFF; length])),
        |length| Ok((0, vec![0; length])),
        |_| Ok((0, vec![1])),
        |_| Ok((0xC1, Vec::new())),
        |_| Ok((0xFF, Vec::new())),
        |_| Err(Error::Timeout(Duration::from_secs(1))),
    ];
    // With the reply number `bad` damaged: what is found, and whether the probes got that far.
    let found = |node: fn() -> Hardware, bad: usize, damage: fn(usize) -> Reply| {
        let (armed, mut count) = (Arc::new(AtomicBool::new(true)), 0);
        let still_armed = armed.clone();
        let (name, meter) = first_meter(&spoiled(node(), move |_, reply| {
            count += 1;
            let is_hit = count == bad && still_armed.swap(false, Ordering::Relaxed);
            if is_hit { damage(reply.map_or(0, |(_, data)| data.len())) } else { reply }
        }));
        let was_hit = !armed.swap(false, Ordering::Relaxed);
        ((name, meter.and_then(|mut meter| meter.read())), was_hit)
    };
    for node in nodes {
        let (expected, _) = found(node, 0, damages[0]);
        assert!(expected.1.is_ok(), "{expected:?}");
        for (index, damage) in damages.into_iter().enumerate() {
            let outcomes = (1..).map(|bad| (bad, found(node, bad, damage)));
            for (bad, (outcome, _)) in outcomes.take_while(|(_, (_, was_hit))| *was_hit) {
                assert_eq!(outcome, expected, "damage {index} to reply {bad}");
            }
        }
    }
}

#[test]
fn a_gpu_tray_that_comes_up_late_is_counted_from_then_on() {
    let is_up = Arc::new(AtomicBool::new(false));
    let shown = is_up.clone();
    let node = spoiled(gpu_tray(), move |request, reply| match request.data.get(1) {
        Some(8) if !shown.load(Ordering::Relaxed) => Ok((0, vec![0xFF; 14])),
        _ => reply,
    });
    let mut meter = first_meter(&node).1.unwrap();
    is_up.store(true, Ordering::Relaxed);
    let read: Vec<_> = (0..61).map(|_| node_watts(&mut *meter)).collect();
    assert_eq!((read[0], read[60]), (watts(181), watts(442)));
}

#[test]
fn a_silent_bridge_is_absent_and_is_not_asked_again() {
    let (sender, asked) = mpsc::channel();
    let node = spoiled(with_records(supplies(), &[(29, 200)]), move |request, reply| {
        sender.send((request.netfn, request.target.bridge.is_some())).unwrap();
        if request.target.bridge.is_some() { Err(Error::Timeout(Duration::ZERO)) } else { reply }
    });
    assert_eq!(first_meter(&node).0, "sdr");
    assert_eq!(asked.try_iter().filter(|&(_, bridged)| bridged).count(), 4);
    assert_eq!(first_meter(&node).0, "sdr");
    assert!(asked.try_iter().all(|(netfn, bridged)| !bridged && netfn != 0x0A), "the repository is kept too");
}

#[test]
fn a_command_that_the_bmc_ignores_is_absent_but_a_silent_bmc_is_not() {
    let silent = |is_silent: fn(&Request) -> bool| {
        spoiled(
            dcmi(),
            move |request, reply| {
                if is_silent(request) { Err(Error::Timeout(Duration::ZERO)) } else { reply }
            },
        )
    };
    assert_eq!(first_meter(&silent(|request| request.netfn == 0x2E)).0, "dcmi");
    assert_eq!(reason(&silent(|_| true), "dcmi").kind, FaultKind::Unreachable);
}

#[test]
fn a_probe_that_waits_does_not_hold_up_a_reading() {
    struct Shared(mpsc::Sender<mpsc::Sender<()>>);
    impl Transport for Shared {
        fn exchange(&mut self, request: &Request) -> Reply {
            if request.netfn == 0x2E {
                let (release, released) = mpsc::channel();
                self.0.send(release).unwrap();
                released.recv_timeout(Duration::from_secs(60)).map_err(|_| Error::Ignored)?;
            }
            Ok((0, Vec::new()))
        }

        fn duplicate(&self) -> Option<Box<dyn Transport>> {
            Some(Box::new(Self(self.0.clone())))
        }
    }
    let (sender, waiting) = mpsc::channel();
    let bmc = Bmc::over(Shared(sender));
    std::thread::scope(|scope| {
        let probe = scope.spawn(|| bmc.probe(&Request::new(0x2E, 0, &[]), |_| Ok(())));
        let release = waiting.recv().unwrap();
        bmc.ask(&Request::new(0x2C, 2, &[])).unwrap();
        release.send(()).unwrap();
        probe.join().unwrap().unwrap();
    });
}

#[test]
fn a_sensor_that_is_not_scanned_has_no_reading() {
    let node = with_records(vec![sdr_record(1, 7, "Sys Power")], &[(1, 255)]);
    let node = spoiled(
        node,
        |request, reply| if request.command == 0x2D { Ok((0, vec![255, 0x80])) } else { reply },
    );
    assert!(reason(&node, "sdr").cause.contains("1 \"Sys Power\" with no reading"));
    assert!(reason(&with_sensors(node, "Node=1"), "sdr").cause.contains("has no reading"));
}

#[test]
fn a_platform_figure_below_node_managers_own_parts_is_refused_unless_the_site_asks() {
    let mut node = node_manager(Path::new("/nonexistent"), [12, 140, 30]);
    assert!(reason(&node, "nm").cause.ends_with("reads 12 W, but the processors alone use 170 W"));
    node.settings.sources = Some(vec!["nm"]);
    assert_eq!(node_watts(&mut *first_meter(&node).1.unwrap()), watts(12));
}

#[test]
fn a_figure_far_below_rapls_is_refused() {
    let root = tempdir().unwrap();
    let zone = root.path().join("sys/class/powercap/intel-rapl:0");
    put(&zone, "name", "package-0");
    put(&zone, "max_energy_range_uj", 262_143_328_850_u64);
    put(&zone, "energy_uj", 1_000_000_000_u64);
    let sdr = Hardware {
        root: root.path().into(),
        ..with_records(vec![sdr_record(1, 7, "Sys Power")], &[(1, 12)])
    };
    let (began, is_done) = (std::time::Instant::now(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let counter = std::fs::File::options().write(true).open(zone.join("energy_uj")).unwrap();
            while !is_done.load(Ordering::Relaxed) && began.elapsed().as_secs() < 100 {
                let line = format!("{}\n", 1_000_000_000 + 300 * began.elapsed().as_micros());
                std::os::unix::fs::FileExt::write_all_at(&counter, line.as_bytes(), 0).unwrap();
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        for (name, node) in [("sdr", sdr), ("nm", node_manager(root.path(), [12, 0, 0]))] {
            // On a busy machine, the counter may stand still for one whole check.
            crate::testing::wait_until("the figure is refused", || {
                source(name).unwrap().open(&node).is_err_and(|fault| fault.cause.contains("reads 12 W, but"))
            });
        }
        is_done.store(true, Ordering::Relaxed);
    });
}
