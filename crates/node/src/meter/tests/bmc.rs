//! The meters behind IPMI, on a BMC that behaves.

use super::*;
use crate::config::PowerSensors;
use crate::ipmi::Request;
use crate::ipmi::testing::{sdr_record, xcc_counter, xcc_watts};

pub const LENOVO: u32 = 19046;
pub const OTHER_MAKER: u32 = 10876;

pub fn on_bmc(
    maker: u32,
    mut answer: impl FnMut(u8, u8, &[u8]) -> Option<Vec<u8>> + Send + 'static,
) -> Hardware {
    hardware(Path::new("/nonexistent"), maker, move |request| {
        Some((0, answer(request.netfn, request.command, &request.data)?))
    })
}

pub fn with_sensors(mut hardware: Hardware, sensors: &str) -> Hardware {
    hardware.settings.sensors = PowerSensors::parse(sensors);
    hardware
}

pub fn reason(hardware: &Hardware, name: &str) -> Fault {
    source(name).unwrap().open(hardware).and_then(|mut meter| meter.read()).unwrap_err()
}

pub fn dcmi_reply(power: u16, state: u8) -> Vec<u8> {
    [&[0xDC][..], &power.to_le_bytes().repeat(4), &[0; 8], &[state]].concat()
}

#[test]
fn xcc_is_read_as_a_counter_as_watts_or_as_a_gpu_tray() {
    let mut millijoules = (1..).map(|count| count * 3_000_000);
    let counter = on_bmc(LENOVO, move |netfn, _, data| {
        (netfn == 0x3A && data[1] == 2).then(|| xcc_counter(millijoules.next().unwrap()))
    });
    assert_eq!(measure(&counter, || ()), clean("xcc", 3000, ""));
    let v2 = on_bmc(LENOVO, |netfn, _, data| (netfn == 0x3A && data[1] == 2).then(|| xcc_watts(100, 35_000)));
    assert_eq!(measure(&v2, || ()), clean("xcc", 3500, ""));
    // Lenovo's own example of a tray.
    let example = [0x1F, 0x19, 0x9A, 0x60, 0x49, 1, 0xB5, 0, 5, 1, 0x19, 0, 0, 0];
    let tray =
        on_bmc(LENOVO, move |_, _, data| Some(if data[1] == 8 { example.into() } else { xcc_watts(1, 181) }));
    assert_eq!(measure(&tray, || ()), clean("xcc", 4420, "gpus=2610"));
}

#[test]
fn no_oem_command_goes_to_another_makers_bmc_unless_the_site_asks() {
    let mut hardware = on_bmc(OTHER_MAKER, |netfn, _, _| panic!("netfn {netfn:#x} was sent"));
    assert!(
        ["xcc", "dell"]
            .iter()
            .all(|name| matches!(reason(&hardware, name), Fault { kind: FaultKind::Unsupported, .. }))
    );
    hardware = on_bmc(OTHER_MAKER, |_, command, _| (command == 0xB3).then(|| vec![200, 0]));
    hardware.settings.sources = Some(vec!["dell"]);
    assert_eq!(measure(&hardware, || ()), clean("dell", 2000, ""));
}

#[test]
fn aem_falls_back_to_ibms_id_and_to_the_dc_counter() {
    let mut millijoules = (1..).map(|count: u64| count * 2_500_000);
    let hardware = on_bmc(2, move |netfn, command, data| match (netfn, command, data) {
        (0x2E, 0x82, [0x4D, 0x4F, 0, ..]) => Some(vec![0x4D, 0x4F, 0, 1, 2, 0, 9]),
        (0x2E, 0x81, [0x4D, 0x4F, 0, 9, 1, 0x82, 0, 8]) => {
            Some([&data[..3], &millijoules.next()?.to_be_bytes()].concat())
        }
        _ => None,
    });
    assert_eq!(measure(&hardware, || ()), clean("aem", 2500, ""));
}

#[test]
fn dcmi_that_calls_itself_inactive_is_used_if_it_gives_watts() {
    let answering =
        |power| on_bmc(OTHER_MAKER, move |netfn, _, _| (netfn == 0x2C).then(|| dcmi_reply(power, 0)));
    let measured = measure(&answering(319), || ());
    assert_eq!((&*measured.active, measured.joules), ("dcmi", 3190));
    assert!(matches!(&measured.warnings[..], [one] if one.contains("inactive")));
    assert!(matches!(reason(&answering(0), "dcmi"), Fault { kind: FaultKind::Unsupported, .. }));
}

#[test]
fn enhanced_dcmi_asks_for_the_shortest_period() {
    let hardware = on_bmc(OTHER_MAKER, |_, command, data| match (command, data) {
        (1, [0xDC, 5]) => Some(vec![0xDC, 1, 5, 2, 2, 0x41, 0x05]),
        (2, [0xDC, 2, 0x05, 0]) => Some(dcmi_reply(410, 0x40)),
        _ => None,
    });
    assert_eq!(measure(&with_sensors(hardware, "Node=DCMI_ENHANCED"), || ()), clean("dcmi", 4100, ""));
}

/// Serves `records` as a repository, in parts, and cancels the first reservation.
fn repository(records: &[Vec<u8>], request: &Request, reservations: &mut u8) -> Option<(u8, Vec<u8>)> {
    match (request.netfn, request.command, &request.data[..]) {
        (0x0A, 0x22, _) => {
            *reservations += 1;
            Some((0, vec![*reservations, 0]))
        }
        (0x0A, 0x23, [1, _, _, _, 5..=255, _]) => Some((0xC5, vec![])),
        (0x0A, 0x23, &[_, _, id, _, offset, count]) if count <= 16 => {
            let Some(index) = records.iter().position(|record| record[0] == id || id == 0) else {
                return Some((0xCB, vec![]));
            };
            let next = records.get(index + 1).map_or([0xFF; 2], |next| [next[0], 0]);
            Some((
                0,
                next.into_iter()
                    .chain(records[index].iter().copied().skip(offset.into()).take(count.into()))
                    .collect(),
            ))
        }
        _ => None,
    }
}

#[test]
fn node_manager_is_found_where_the_repository_says() {
    let (records, mut reservations) =
        ([vec![4, 0, 0x51, 0xC0, 11, 0x57, 1, 0, 0x0D, 1, 0x2E, 0x30, 0, 0, 0, 0]], 0);
    let hardware = hardware(Path::new("/nonexistent"), OTHER_MAKER, move |request| {
        match (request.command, request.target.bridge) {
            (0xC8, Some((0x2E, 3))) => Some((
                0,
                [&[0x57, 1, 0, [250, 140, 30][usize::from(request.data[4])], 0][..], &[0; 14], &[0x50]]
                    .concat(),
            )),
            _ => repository(&records, request, &mut reservations),
        }
    });
    assert_eq!(measure(&hardware, || ()), clean("nm", 2500, "cpu=1400 memory=300"));
}

#[test]
fn dell_gives_watts_and_says_when_it_has_no_licence() {
    let idrac = on_bmc(674, |netfn, command, _| {
        (netfn == 0x30).then(|| if command == 0xB3 { vec![44, 1] } else { vec![7; 8] })
    });
    assert_eq!(measure(&idrac, || ()), clean("dell", 3000, ""));
    let unlicensed = hardware(Path::new("/nonexistent"), 674, |_| Some((0x6F, vec![])));
    assert!(
        matches!(reason(&unlicensed, "dell"), Fault { kind: FaultKind::Unsupported, cause: text, .. } if text.contains("licence"))
    );
}

/// Sensor N reads `readings[N]`, or is unavailable.
pub fn with_records(records: Vec<Vec<u8>>, readings: &'static [(u8, u8)]) -> Hardware {
    let mut reservations = 0;
    hardware(Path::new("/nonexistent"), OTHER_MAKER, move |request| match request.command {
        0x2D => Some((
            0,
            readings
                .iter()
                .find(|(id, _)| *id == request.data[0])
                .map_or(vec![0, 0x60], |&(_, raw)| vec![raw, 0x40]),
        )),
        _ => repository(&records, request, &mut reservations),
    })
}

pub fn supplies() -> Vec<Vec<u8>> {
    let (malformed, volts) = (
        sdr_record(3, 7, "System Power")[..20].to_vec(),
        [&sdr_record(5, 7, "Total")[..21], &[4; 32]].concat(),
    );
    let named = [
        (16, 3, "CPU0 Power"),
        (29, 10, "PS1 Input"),
        (30, 10, "PS1 Output"),
        (32, 10, "PS2 Input"),
        (33, 10, "PS3 Input"),
    ];
    [malformed, volts]
        .into_iter()
        .chain(named.map(|(id, entity, name)| sdr_record(id, entity, name)))
        .collect()
}

#[test]
fn named_sdr_sensors_are_summed_and_labels_become_components() {
    let hardware = || with_records(supplies(), &[(16, 90), (29, 200), (32, 180)]);
    assert_eq!(
        measure(&with_sensors(hardware(), "Node=29,32;Socket0=16"), || ()),
        clean("sdr", 3800, "Socket0=900")
    );
    let bad_label = measure(&with_sensors(hardware(), "Node=29;Fans=99"), || ());
    assert!(
        bad_label.joules == 2000
            && bad_label.warnings[0].contains("Fans is left out: SDR record 99 does not exist")
    );
    for (ids, cause) in [("29,3", "record 3 is cut short"), ("5", "record 5 does not read watts")] {
        assert!(
            matches!(reason(&with_sensors(hardware(), &format!("Node={ids}")), "sdr"), Fault { kind: FaultKind::Failing, cause: text, .. } if text.contains(cause))
        );
    }
}

#[test]
fn without_named_sensors_the_nodes_own_is_used_or_else_the_supplies_inputs() {
    let readings = &[(16, 90), (29, 200), (30, 170), (32, 180), (40, 240)];
    assert_eq!(measure(&with_records(supplies(), readings), || ()), clean("sdr", 3800, ""));
    let with_total = [&supplies()[..4], &[sdr_record(40, 7, "Pwr Consumption")]].concat();
    assert_eq!(measure(&with_records(with_total, readings), || ()).joules, 2400);
    let only_a_part = with_records(vec![sdr_record(16, 3, "CPU0 Power")], readings);
    assert!(reason(&only_a_part, "sdr").to_string().contains("16 \"CPU0 Power\""));
}
