//! Simulated meters with known flaws, and what the comparison says about them.

use proptest::prelude::*;
use sjoule_energy::testing::seeded;
use sjoule_energy::{Counter, Coverage, Energy, Fault, GpuPolicy, Power, Reading, Value, Wrap};
use sjoule_node::config::Settings;

use super::analysis::{Analysis, Recording};
use super::curve::{Attempt, Curve};
use super::verdict::Verdict;

const LOAD: std::ops::Range<f64> = 20.0..50.0;
const END: f64 = 60.0;

#[derive(Clone, Copy, Debug)]
struct Simulated {
    coverage: Coverage,
    idle: f64,
    loaded: f64,
    /// When its power rises.
    onset: f64,
    /// The time over which it averages its watts. `None` for a counter.
    window: Option<f64>,
    refresh: f64,
    phase: f64,
    read_every: f64,
    /// The largest error of its watts, as a fraction.
    noise: f64,
}

const COUNTER: Simulated = Simulated {
    coverage: Coverage::WholeNode,
    idle: 150.0,
    loaded: 900.0,
    onset: LOAD.start,
    window: None,
    refresh: 0.001,
    phase: 0.0,
    read_every: 0.15,
    noise: 0.0,
};
const LATE: Simulated = Simulated { window: Some(4.0), refresh: 1.0, phase: 0.3, noise: 0.01, ..COUNTER };
const RAPL: Simulated =
    Simulated { coverage: Coverage::Processors, idle: 100.0, loaded: 800.0, read_every: 0.1, ..COUNTER };
const GPU: Simulated = Simulated { coverage: Coverage::Gpu(None), idle: 50.0, loaded: 450.0, ..RAPL };

impl Simulated {
    fn joules(&self, at: f64) -> f64 {
        1e5 + self.idle * at + (self.loaded - self.idle) * (at.clamp(self.onset, LOAD.end) - self.onset)
    }

    fn reading(&self, at: f64) -> Reading {
        let tick = (at / self.refresh - self.phase).floor();
        let at = (tick + self.phase) * self.refresh;
        let value = match self.window {
            Some(window) => {
                let watts = (self.joules(at) - self.joules(at - window)) / window;
                Value::watts(Power::from_watts((watts * (1.0 + self.noise * (tick * 2.4).sin())).round()))
            }
            None => {
                let wrap = Some(Wrap { range: Energy::from_whole(110_000), ceiling: None });
                Value::Counter(Counter {
                    energy: Energy::from_milli((self.joules(at) % 110e3 * 1e3) as u64),
                    wrap,
                })
            }
        };
        Reading { coverage: self.coverage, ..Reading::whole_node(value) }
    }

    fn attempts(&self) -> Vec<Attempt> {
        let times = (0..).map(|count| (f64::from(count) + 0.1 * f64::from(count).sin()) * self.read_every);
        times.take_while(|&at| at < END).map(|at| Attempt { at, outcome: Ok(self.reading(at)) }).collect()
    }
}

fn recording_of(meters: impl IntoIterator<Item = (&'static str, Vec<Attempt>)>) -> Recording {
    let curves = meters.into_iter().map(|(name, attempts)| (name.into(), Curve::new(&attempts))).collect();
    Recording { curves, idle_from: 0.0, load: LOAD, end: END }
}

fn recording(meters: &[(&'static str, Simulated)]) -> Recording {
    recording_of(meters.iter().map(|(name, meter)| (*name, meter.attempts())))
}

/// Each flaw as "meter flaw", then the recommended meter.
fn flaws(recording: &Recording) -> String {
    let verdict = Verdict::new(&Analysis::of(recording), &Settings::default());
    let flaws = verdict
        .meters
        .iter()
        .flat_map(|row| row.flaws.iter().map(|remark| format!("{} {}", row.name, remark.flaw)));
    let flaws: Vec<_> = flaws.filter(|flaw| flaw != "rapl partial").collect();
    format!("{} => {}", flaws.join(", "), verdict.recommended.unwrap_or("none"))
}

fn advice(meters: &[(&'static str, Simulated)], settings: Settings) -> String {
    Verdict::new(&Analysis::of(&recording(meters)), &settings).advice.join("\n")
}

#[test]
fn each_kind_of_bad_meter_is_named_and_the_right_one_is_recommended() {
    let quick = Simulated { window: Some(0.1), refresh: 0.1, ..LATE };
    let at = |idle, loaded| Simulated { idle, loaded, ..quick };
    let (frozen, rapl, gpu) = (Simulated { noise: 0.0, ..at(150.0, 150.0) }, ("rapl", RAPL), ("gpu0", GPU));
    for (meters, expected) in [
        (&[("xcc", COUNTER), ("dcmi", quick), rapl][..], " => xcc"),
        (&[("dcmi", LATE), rapl], "dcmi late, dcmi coarse => dcmi"),
        (&[("dcmi", LATE), ("sdr", quick)], "dcmi late, dcmi coarse => sdr"),
        (&[("xcc", Simulated { refresh: 5.0, phase: 0.6, ..COUNTER }), rapl], "xcc coarse => xcc"),
        (&[("xcc", Simulated { idle: 0.0, loaded: 0.0, ..COUNTER }), ("dcmi", quick)], "xcc frozen => dcmi"),
        (&[("dcmi", frozen), rapl], "dcmi frozen => rapl"),
        (&[("dcmi", at(150.0, 150.0)), ("sdr", quick)], "dcmi frozen => sdr"),
        (&[("dcmi", quick), rapl, gpu], "dcmi leaves-gpus-out => dcmi"),
        (&[("dcmi", quick), ("sdr", at(200.0, 1350.0)), rapl, gpu], "dcmi leaves-gpus-out => sdr"),
        (
            &[("dcmi", frozen), ("rapl", Simulated { loaded: 100.0, ..RAPL }), gpu],
            "dcmi leaves-gpus-out => dcmi",
        ),
        (&[("dcmi", at(150.0, 600.0)), rapl], "rapl too-high => dcmi"),
        (&[("dcmi", at(75.0, 450.0)), ("sdr", quick), rapl], "dcmi too-low => sdr"),
        (&[("dcmi", quick), ("sdr", at(170.0, 1030.0))], "sdr disagrees => dcmi"),
        (&[("dcmi", at(300.0, 1800.0)), ("nm", quick), ("sdr", quick)], "dcmi disagrees => nm"),
        (
            &[("hwmon", Simulated { window: Some(300.0), noise: 0.0, ..LATE }), rapl],
            "hwmon late, hwmon coarse, hwmon unsettled => hwmon",
        ),
        (&[("redfish", Simulated { read_every: 5.0, ..quick }), rapl], " => redfish"),
        (&[gpu], " => none"),
    ] {
        assert_eq!(flaws(&recording(meters)), expected, "{meters:?}");
    }
}

#[test]
fn a_command_that_is_slow_to_start_does_not_make_a_meter_late() {
    let meters =
        [("xcc", COUNTER), ("rapl", RAPL)].map(|(name, meter)| (name, Simulated { onset: 28.0, ..meter }));
    assert_eq!(flaws(&recording(&meters)), " => xcc");
}

#[test]
fn a_spike_a_reset_and_a_lost_reply_leave_the_levels_right() {
    let (mut counter, mut watts) =
        (COUNTER.attempts(), Simulated { window: Some(0.1), ..COUNTER }.attempts());
    for attempt in counter.iter_mut().filter(|attempt| attempt.at > 40.0) {
        if let Ok(Value::Counter(counter)) = &mut attempt.outcome.as_mut().unwrap().samples[0].value {
            counter.energy -= Energy::from_whole(11_000);
        }
    }
    watts[100].outcome = Ok(Reading::whole_node(Value::watts(Power::from_whole(25_000))));
    watts[280].outcome = Err(Fault::failing("busy"));
    let recording = recording_of([("xcc", counter), ("dcmi", watts)]);
    assert_eq!(flaws(&recording), "xcc spikes, dcmi lost-replies, dcmi spikes => xcc");
    for meter in Analysis::of(&recording).meters {
        let (idle, loaded) = (meter.levels.idle.unwrap(), meter.levels.loaded.unwrap());
        assert!(
            (idle - 150.0).abs() < 3.0 && (loaded - 900.0).abs() < 15.0,
            "{}: {idle} {loaded}",
            meter.name
        );
    }
}

#[test]
fn a_late_reply_is_no_spike() {
    let mut attempts = COUNTER.attempts();
    attempts.drain(251..257);
    attempts[250].at = attempts[251].at - 0.001;
    assert_eq!(flaws(&recording_of([("xcc", attempts)])), " => xcc");
}

#[test]
fn a_meter_that_hangs_or_fails_is_not_recommended() {
    let mut hung = COUNTER.attempts();
    hung.truncate(200);
    let failing = vec![Attempt { at: 0.0, outcome: Err(Fault::failing("busy")) }];
    let recording =
        recording_of([("xcc", hung), ("dcmi", failing), ("sdr", Vec::new()), ("rapl", RAPL.attempts())]);
    assert_eq!(flaws(&recording), "xcc hung, dcmi failing, sdr hung => rapl");
}

#[test]
fn a_meter_is_still_hung_when_its_read_has_just_timed_out() {
    let mut attempts = COUNTER.attempts();
    attempts.retain(|attempt| attempt.at < END - 11.0);
    attempts.push(Attempt { at: END - 1.0, outcome: Err(Fault::failing("no answer in 10 s")) });
    assert_eq!(flaws(&recording_of([("xcc", attempts)])), "xcc hung => none");
}

#[test]
fn the_advice_names_the_setting_that_would_help() {
    let (rapl, gpu, usual) = (("rapl", RAPL), ("gpu0", GPU), Settings::default);
    let frozen = Simulated { loaded: 150.0, ..LATE };
    let with_gpu = Simulated { idle: 200.0, loaded: 1350.0, ..COUNTER };
    for (meters, settings, expected) in [
        (&[("dcmi", frozen), ("sdr", LATE)][..], usual(), "set EnergySource=sdr"),
        (&[("dcmi", LATE)], usual(), "modprobe intel_rapl_msr"),
        (&[("dcmi", LATE), rapl], Settings { fusion: false, ..usual() }, "remove EnergyFusion"),
        (&[("dcmi", LATE), rapl, gpu], usual(), "Set EnergyGPUs=separate"),
        (&[("xcc", with_gpu), rapl, gpu], Settings { gpus: GpuPolicy::Separate, ..usual() }, "counted twice"),
        (&[("xcc", with_gpu), ("gpu0", Simulated { loaded: 50.0, ..GPU })], usual(), "did not use the GPUs"),
        (&[("xcc", COUNTER)], Settings { limit: Power::from_whole(800), ..usual() }, "EnergyMaxWatts=800"),
        (&[("dcmi", frozen)], usual(), "does not prove it right"),
    ] {
        let advice = advice(meters, settings);
        assert!(advice.contains(expected), "{expected}: {advice}");
    }
}

#[test]
fn the_text_has_graphs_a_table_and_a_verdict() {
    let dcmi = Simulated { idle: 200.0, loaded: 1350.0, window: Some(5.0), refresh: 5.0, ..LATE };
    let recording = recording(&[("dcmi", dcmi), ("rapl", RAPL), ("gpu0", GPU)]);
    let analysis = Analysis::of(&recording);
    let text = super::display::text(&recording, &analysis, &Verdict::new(&analysis, &Settings::default()));
    // Where a terminal is attached, the sentences are wrapped to fit it.
    let figures: Vec<_> = text.split("\n\n").take(2).collect();
    insta::assert_snapshot!("text", anstream::adapter::strip_str(&figures.join("\n\n")));
    assert!(text.contains("Trust dcmi"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_meter_of_watts_is_measured_whatever_its_window_and_refresh(
        window in 0.5..8.0, refresh in 0.5..5.0, phase in 0.0..1.0, read_every in 0.1..0.3, noise in 0.0..0.02,
    ) {
        let meter = Simulated { window: Some(window), refresh, phase, read_every, noise, ..COUNTER };
        let recording = recording(&[("dcmi", meter), ("rapl", RAPL)]);
        let analysis = Analysis::of(&recording);
        let found = &analysis.meters[0];
        prop_assert!(found.is_usable() && !flaws(&recording).contains("unsettled"));
        prop_assert!((found.levels.idle.unwrap() / 150.0 - 1.0).abs() < 0.025);
        prop_assert!((found.levels.loaded.unwrap() / 900.0 - 1.0).abs() < 0.025);
        prop_assert!((window / 2.0 - 0.5..window / 2.0 + refresh + 0.5).contains(&found.delay.unwrap()));
        // Watts that never vary show their refresh only while they rise.
        if noise > 0.01 {
            prop_assert!((found.curve.refresh.unwrap() / refresh - 1.0).abs() < 0.15);
        }
    }

    #[test]
    fn a_counter_is_measured_whatever_its_tick(refresh in 0.01..9.0, phase in 0.0..1.0, read_every in 0.1..0.3) {
        let recording = recording(&[("xcc", Simulated { refresh, phase, read_every, ..COUNTER }), ("rapl", RAPL)]);
        let analysis = Analysis::of(&recording);
        let found = &analysis.meters[0];
        prop_assert!(found.is_usable() && found.curve.spikes == 0);
        prop_assert!((found.levels.idle.unwrap() / 150.0 - 1.0).abs() < 0.06);
        prop_assert!((found.levels.loaded.unwrap() / 900.0 - 1.0).abs() < 0.04);
        prop_assert!((found.curve.refresh.unwrap() - refresh.max(read_every)).abs() < read_every);
    }
}
