use std::fmt::Write;
use std::time::Duration;

use log::Level;
use proptest::prelude::*;
use sjoule_energy::estimator::learned::Learned;
use sjoule_energy::testing::{joules, watts};
use sjoule_energy::{
    Counter, Coverage, Energy, Fault, Fit, Gain, Ledger, Odometer, Part, Power, Reading, Response, Sample,
    StepFigure, StepId, StepInfo, Value, Wrap,
};
use sjoule_node::config::Settings;
use sjoule_node::sampler::trace_queue::{self, TraceQueue};
use sjoule_node::trace::{self, Entry, Item, StepEvent};

use super::rows::ORIGIN;
use super::*;

const MINIMAL: &str = include_str!("../../../../../tests/fixtures/traces/minimal.csv");
const FULL: &str = include_str!("../../../../../tests/fixtures/traces/full.csv");
const HEADER: &str = "seconds,kind,name,value\n";

fn played(trace: impl AsRef<[u8]>) -> (Player, Vec<String>) {
    replay(trace.as_ref(), None).unwrap()
}

fn charges(trace: impl AsRef<[u8]>) -> Vec<(String, u64)> {
    played(trace).0.steps.all.into_iter().map(|step| (step.name, step.energy.whole())).collect()
}

fn refusal(trace: &str) -> String {
    format!("{:#}", replay(trace.as_bytes(), None).err().unwrap())
}

/// `seconds` of a node that draws 100 W by its counter. `rows` come after the reading of their second.
fn steady(seconds: u32, rows: &[(u32, &str)]) -> String {
    let mut trace = HEADER.to_owned();
    for second in 0..=seconds {
        writeln!(trace, "{second},node_joules,xcc,{}", 1000 + 100 * second).unwrap();
        rows.iter().filter(|row| row.0 == second).for_each(|(_, row)| trace += &format!("{second},{row}\n"));
    }
    trace
}

#[test]
fn rows_of_one_moment_are_one_reading() {
    let (player, warnings) = played(MINIMAL);
    assert_eq!((player.steps.all[0].energy, warnings), (joules(2000), vec![]));
    assert!(player.log.iter().all(|line| line.level == Level::Info));

    let without_node: String = MINIMAL.split_inclusive('\n').filter(|row| !row.contains("xcc")).collect();
    assert_eq!(charges(&without_node), [("17.0".into(), 5 * (2 * 140 + 10 + 50))]);
    // Another program reads one package after the other.
    assert_eq!(
        charges(without_node.replace("125,cpu_joules,package-0", "124,cpu_joules,package-0"))[0].1,
        1700
    );
}

#[test]
fn a_full_trace_has_its_settings_its_suspensions_and_the_figure_that_slurm_last_asked_for() {
    assert_eq!(charges(FULL), [("8.batch".into(), 1000 + 3 * 300), ("9.0".into(), 2 * 300)]);
    let (player, warnings) = played(FULL);
    let wraps =
        player.log.iter().filter(|line| line.message.starts_with("rapl (package-0): the counter wrapped"));
    assert_eq!((wraps.count(), warnings), (1, vec![]));
}

#[test]
fn any_meter_of_the_node_comes_before_rapl() {
    for meter in ["redfish", "fake", "pdu-7"] {
        let (player, _) = played(MINIMAL.replace("xcc", meter));
        assert_eq!((player.ledger.active(), player.steps.all[0].energy), (Some(meter), joules(2000)));
    }
}

#[test]
fn later_rows_never_change_a_steps_figure() {
    // The counter is silent while the step ends, and then shows that the node drew more than was estimated.
    let silent = steady(5, &[(2, "begin,1.0,")])
        + &(6..9).map(|second| format!("{second},failure,xcc,it is busy\n")).collect::<String>()
        + "9,end,1.0,\n";
    let (player, _) = played(format!("{silent}10,node_joules,xcc,2300\n11,node_joules,xcc,2400\n"));
    assert_eq!((player.steps.all[0].energy, charges(&silent)[0].1), (joules(700), 700));
    assert!(player.ledger.total(player.now) > joules(1100));
    let error = player.log.iter().find(|line| line.level == Level::Error).unwrap();
    assert_eq!((rows::seconds(error.at), error.message.starts_with("xcc: it is busy")), (8.0, true));
}

#[test]
fn steps_may_overlap_repeat_a_name_and_lack_an_edge() {
    let trace = steady(
        9,
        &[
            (1, "end,0.0,"),
            (2, "begin,1.0,"),
            (3, "begin,2.0,"),
            (4, "end,1.0,"),
            (5, "begin,1.0,"),
            (6, "begin,2.0,"),
            (7, "end,2.0,"),
            (8, "end,1.0,"),
        ],
    );
    let expected = [("1.0", 200), ("2.0", 600), ("1.0", 300), ("2.0", 100)];
    assert_eq!(charges(&trace), expected.map(|(name, joules)| (name.into(), joules)));
    let warnings = played(&trace).1.join("\n");
    for part in ["no begin, such as 0.0", "two steps called 2.0", "as far as the trace shows them: 2.0"] {
        assert!(warnings.contains(part), "{warnings}");
    }
}

#[test]
fn after_a_gap_only_the_steps_that_are_named_go_on() {
    let rows = [
        (1, "begin,1.0,"),
        (1, "begin,2.0,"),
        (4, "dropped,,12"),
        (4, "start,sjoule,0.2.0"),
        (4, "setting,EnergyAttribution,share"),
        (4, "running,2.0,1"),
        (4, "running,3.0,50"),
        (8, "end,2.0,"),
        (8, "end,3.0,"),
    ];
    assert_eq!(charges(steady(9, &rows)).iter().map(|step| step.1).collect::<Vec<_>>(), [300, 700, 450]);
    let warnings = played(steady(9, &rows)).1.join("\n");
    for part in ["12 rows", "1 gap", "each step the whole node"] {
        assert!(warnings.contains(part), "{warnings}");
    }
}

#[test]
fn gpus_that_go_unread_on_an_empty_node_are_released() {
    let is_released =
        |rows: &[_]| played(steady(9, rows)).0.ledger.meter("gpu0").unwrap().channels[0].released;
    assert!(is_released(&[(1, "gpu_watts,gpu0,50")]));
    assert!(!is_released(&[(1, "gpu_watts,gpu0,50"), (2, "begin,1.0,")]));
}

#[test]
fn the_power_from_before_the_trace_stands_in_until_a_meter_is_read() {
    let trace = "seconds,kind,name,value,details\n\
                 0,recent,xcc,100,of=node\n0,recent,gpu0,50,of=gpu\n0,release_gpus,,,\n0,cut,,,\n\
                 10,cut,,,\n20,node_joules,xcc,7000,\n21,node_joules,xcc,7100,\n";
    let (player, _) = played(trace);
    assert_eq!(player.ledger.total(player.now).rounded(), joules(2100));
    assert_eq!(player.ledger.meter("gpu0").unwrap().power(player.now), Some(watts(50)));
    let [line] = &player.log[..] else { panic!() };
    assert!(line.message.starts_with("using xcc, an energy counter"), "{}", line.message);
}

/// A node idles at 250 W, and its meter is 5 s late. A step of 2 s adds 200 W to RAPL, and 260 W to the node.
/// `learned` has a name, a value and a meter for each row, and comes at `second`.
fn short_step(learned: &[impl AsRef<str>], second: u32) -> String {
    let (mut trace, mut rapl) = ("seconds,kind,name,value,meter\n".to_owned(), 1000);
    for now in 0..=20 {
        if now == second {
            writeln!(trace, "{now},start,sjoule,0.3.0,\n{now},setting,EnergyMaxWatts,5000,").unwrap();
            learned.iter().for_each(|row| writeln!(trace, "{now},learned,{}", row.as_ref()).unwrap());
        }
        rapl += if (11..=12).contains(&now) { 300 } else { 100 };
        let node = if (16..=17).contains(&now) { 510 } else { 250 };
        writeln!(trace, "{now},cpu_joules,package-0,{rapl},\n{now},node_watts,dcmi,{node},").unwrap();
        match now {
            10 => trace += "10,begin,1.0,,\n",
            12 => trace += "12,end,1.0,,\n",
            _ => {}
        }
    }
    trace
}

#[test]
fn a_first_short_step_is_charged_by_the_gain_that_the_node_had_learned() {
    let learned = [
        "cpu_gain,1.3,",
        "cpu_gain_doubt,0.01,",
        "cpu_gain_seen_seconds,50,",
        "window_seconds,1,dcmi",
        "delay_seconds,5,dcmi",
        "refresh_seconds,1,dcmi",
    ];
    // The later rows follow a gap.
    for second in [0, 4] {
        let joules = charges(short_step(&learned, second))[0].1;
        assert!(joules.abs_diff(2 * 510) <= 15, "{joules} J with the rows at {second} s");
    }
    let unlearned = charges(short_step(&learned[..0], 0))[0].1;
    assert!(unlearned < 960, "{unlearned} J");
}

#[test]
fn learned_values_at_their_limits_still_give_a_result() {
    for ends in [[0, 0], [0, 1], [1, 0], [1, 1]] {
        let rows = trace::learned::QUANTITIES.map(|(name, quantity)| {
            let limits = <[f64; 2]>::from(quantity.range().into_inner());
            format!("{name},{},dcmi", limits[ends[usize::from(quantity.is_of_meter())]])
        });
        assert!(charges(short_step(&rows, 0))[0].1 > 0, "{rows:?}");
    }
}

#[test]
fn what_was_learned_is_read_as_it_was_written() {
    let time = |millis| Some(Duration::from_millis(millis));
    let gain = |value, doubt, seen| Some(Gain { value, doubt, seen: Duration::from_secs(seen) });
    let response = Response {
        window: time(5000),
        delay: time(1250),
        refresh: time(500),
        resolution: Some(watts(6)),
        noise: Some(0.004),
    };
    let fit = Fit {
        cpu: gain(1.123_456, 0.01, 50),
        gpus: gain(0.08, 0.2, 7),
        fans: gain(-0.002, 0.03, 20),
        rest: Some(Power::from_watts(-12.5)),
    };
    let learned = Learned {
        fit,
        responses: [("dcmi".into(), response)].into(),
        follows_gpus: Some(false),
        ..Learned::default()
    };
    let items =
        trace::start(&Settings::default()).into_iter().chain(trace::learned::items(&learned, Some("dcmi")));
    let entries: Vec<_> = items.map(|item| Entry { now: ORIGIN, at: ORIGIN, item }).collect();
    assert_eq!(played(trace::header() + &trace::to_csv(&entries, ORIGIN)).0.ledger.node.learned, learned);
}

#[test]
fn what_a_later_release_adds_is_skipped_with_one_warning() {
    let later = FULL
        .replace("meter,details", "meter,details,rack")
        .replace("busy=no", "busy=no clock=1410,r7")
        .replace("0.000800,failure", "0.000800,fan_rpm,fan0,9000\n0.000800,failure")
        .replace(
            "0.000412,running",
            "0.000412,setting,EnergyNew,yes\n0.000412,learned,pump,on\n0.000412,running",
        );
    assert_eq!(charges(&later), charges(FULL));
    let [warning] = &played(&later).1[..] else { panic!() };
    assert!(
        ["rack", "clock", "fan_rpm", "EnergyNew", "pump"].iter().all(|name| warning.contains(name)),
        "{warning}"
    );
}

#[test]
fn a_later_releases_meters_and_faults_are_skipped_with_their_lines() {
    let (start, rest) = (
        "seconds,kind,name,value,details\n",
        "0,node_watts,new,400,\n0,begin,1.0,,\n2,node_watts,new,400,\n2,end,1.0,,\n",
    );
    let later = "0,setting,EnergySource,new,\n0,recent,nic0,9,of=nic\n0,failure,xcc,it is hot,fault=hot\n";
    let trace = format!("{start}{later}{rest}");
    assert_eq!(charges(&trace), charges(format!("{start}{rest}")));
    let [warning] = &played(&trace).1[..] else { panic!() };
    let skipped = ["`EnergySource=new` (line 2)", "`of=nic` (line 3)", "`fault=hot` (line 4)"];
    assert!(skipped.iter().all(|what| warning.contains(what)), "{warning}");
}

#[test]
fn a_trace_that_a_spreadsheet_saved_gives_the_same_figures() {
    let each_line =
        |change: fn(&str) -> String| MINIMAL.lines().map(|line| change(line) + "\r\n").collect::<String>();
    let forms: [Vec<u8>; 9] = [
        format!("\u{feff}sep=,\r\n{}", MINIMAL.replace('\n', "\r\n")).into(),
        MINIMAL.replace(',', ";").replace('.', ",").into(),
        format!("\u{feff}{}", MINIMAL.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect(),
        each_line(|line| format!("\"{}\"", line.replace(',', "\",\"").replace('.', ","))).into(),
        each_line(|line| format!("\"{line}\";;")).into(),
        (each_line(|line| format!("{line},,")) + ",,,,,\r\n\r\n").into(),
        each_line(|line| line.split(',').rev().collect::<Vec<_>>().join(",").to_uppercase()).into(),
        MINIMAL.replace("17.0,", "17,").replace(".000\n", "\n").into(),
        MINIMAL.replace("90800.250", "9.080025E+04").replace("92800.250", "\"92,800.25\"").into(),
    ];
    for form in forms {
        assert_eq!(charges(&form)[0].1, 2000, "{}", String::from_utf8_lossy(&form));
    }
    let german = FULL.replace(",EnergyCalibration,1.5,", ",EnergyCalibration,\"1,5\",");
    assert_eq!(charges(german), charges(FULL));
}

#[test]
fn damage_is_refused_with_its_line_and_cause() {
    let long = "x".repeat(20_000);
    for (row, cause) in [
        ("6,node_watts,dcmi,many", "the column `value` has \"many\": it should be a number"),
        ("6,node_watts,dcmi,NaN", "the column `value` has \"NaN\""),
        ("6,node_watts,dcmi,", "the column `value` is empty"),
        ("6,node_watts,dcmi,412,5", "\"5\" is in column 5, which has no title"),
        ("6,node_joules,xcc,-3", "it has -3 J"),
        ("6,node_watts,dcmi,-412", "it has -412 W"),
        ("6,recent,dcmi,-412", "it has -412 W"),
        ("6,running,1.0,1e300", "the step's 1e300 J are beyond the limit"),
        ("31536006,begin,1.0,", "the time jumps from 5.000 s to 31536006.000 s"),
        ("6,node_wa", "the row is cut short"),
        ("6,412,dcmi,", "the column `kind` has \"412\""),
        ("6,begin,,", "the column `name` is empty"),
        ("soon,begin,1.0,", "the column `seconds` has \"soon\""),
        ("1e300,begin,1.0,", "the time 1e300 s is beyond the limit"),
        ("2,begin,1.0,", "the time goes back from 5.000 s to 2.000 s"),
        ("6,learned,cpu_gain,high", "the column `value` has \"high\""),
        ("6,learned,cpu_gain,110", "cpu_gain is 110.0; it must be from -10 to 10"),
        ("6,learned,delay_seconds,-1", "delay_seconds is -1.0; it must be from 0 to 86400"),
        ("6,learned,delay_seconds,1", "the column `meter` is empty"),
        ("6,learned,gpu_gain_doubt,0.1", "gpu_gain_doubt comes before gpu_gain"),
        ("6,learned,follows_gpus,maybe", "follows_gpus is \"maybe\"; it must be yes or no"),
        ("6,learned,,1", "the column `name` is empty"),
        ("6,setting,EnergyCalibration,9", "EnergyCalibration=9 is not valid"),
        (&format!("6,begin,{},", &long[..300]), "a name is longer than 256 bytes"),
        (&long, "it is longer than 16384 bytes"),
    ] {
        let message = refusal(&format!("{HEADER}5,node_watts,dcmi,400\n\n{row}\n"));
        assert!(message.starts_with(&format!("line 4: {cause}")), "{message}");
    }
    for at in ["-10000000000", "40000000"] {
        let message = refusal(&format!("seconds,kind,name,value,at\n10,begin,1.0,,{at}\n"));
        assert!(message.starts_with(&format!("line 2: the column `at` has {at}.000 s")), "{message}");
    }
    assert!(refusal("").starts_with("line 1: there is no header"));
    assert!(refusal(HEADER).starts_with("line 1: the trace ends before"));
    // What a spreadsheet that expects a decimal comma makes of a trace.
    let mangled =
        refusal("seconds;kind;name;value\n0.000;cpu_joules;package-0;3.000.125\n1.001;begin;17.0;\n");
    assert!(mangled.starts_with("line 2: ") && mangled.contains("decimals or thousands"), "{mangled}");
}

#[test]
fn a_last_row_that_is_cut_short_is_skipped_with_a_warning() {
    let ending_in = |row| {
        let (player, warnings) = played(format!("seconds,kind,name,value,at\n0,node_watts,dcmi,412,\n{row}"));
        (rows::seconds(player.now), warnings)
    };
    let warning = "line 3: the last row is cut short, and is skipped";
    assert_eq!(ending_in("1,node_watts,dcmi,4"), (0.0, vec![warning.into()]));
    assert_eq!(ending_in("1,node_watts,dcmi,412,"), (1.0, vec![]));
    assert_eq!(ending_in("1,node_watts,dcmi,412\n"), (1.0, vec![]));
}

#[test]
fn readings_that_never_give_the_total_get_a_warning() {
    let warnings = |source| {
        played(steady(9, &[]).replace(HEADER, &format!("{HEADER}0,setting,EnergySource,{source}\n"))).1
    };
    assert!(warnings("dcmi").concat().contains("no meter ever gave the node's total"));
    assert!(warnings("xcc").is_empty());
}

#[test]
fn a_meter_whose_rows_stop_under_a_step_gets_a_warning() {
    let warnings = |rows: &[_]| played(steady(100, rows)).1;
    let [warning] = &warnings(&[(1, "cpu_watts,package-0,50"), (2, "begin,1.0,"), (99, "end,1.0,")])[..]
    else {
        panic!()
    };
    assert!(warning.starts_with("rapl has no row for over a minute after 1.000 s"), "{warning}");
    assert!(warnings(&[(1, "cpu_watts,package-0,50"), (90, "begin,1.0,"), (99, "end,1.0,")]).is_empty());
}

#[test]
fn a_step_that_ends_on_an_unconfirmed_reading_gets_a_warning() {
    let trace = steady(9, &[(9, "begin,1.0,")]) + "10,node_joules,xcc,2600\n";
    let [warning] = &played(format!("{trace}10,end,1.0,\n")).1[..] else { panic!() };
    assert!(warning.starts_with("step 1.0 ends on a surprising reading"), "{warning}");
    assert!(played(trace + "10.05,node_joules,xcc,2635\n10.05,end,1.0,\n").1.is_empty());
}

#[test]
fn rows_that_clash_on_one_meter_are_refused() {
    let clashes = [
        ([(1, "gpu_joules,gpu0,50"), (1, "gpu_watts,gpu0,50")], "line 5: gpu0 gives both joules and watts"),
        ([(1, "gpu_watts,gpu0,50"), (1, "gpu_watts,xcc,50")], "line 5: two kinds of meter are called xcc"),
        (
            [(1, "cpu_watts,package-0,50"), (2, "node_watts,rapl,90")],
            "line 6: two kinds of meter are called rapl",
        ),
    ];
    for (rows, message) in clashes {
        let refusal = refusal(&steady(3, &rows));
        assert!(refusal.starts_with(message), "{refusal}");
    }
}

#[test]
fn the_nodes_total_reaches_as_far_as_its_last_step() {
    let (player, _) = played(steady(3, &[(0, "begin,1.0,")]) + "8,end,1.0,\n");
    assert_eq!(player.steps.all[0].energy, joules(800));
    assert!(display::text(&player).contains("The node used 800 J in 8 s"));
}

#[test]
fn a_cut_in_another_programs_trace_does_not_stop_the_learning() {
    let trace = short_step(&[""; 0], 99);
    assert!(played(trace.replacen("\n", "\n0,cut,,,\n", 1)).0.ledger.node.model.is_some());
}

#[test]
fn a_trace_that_begins_under_a_late_meter_gives_the_next_steps_the_nodes_own_figures() {
    // RAPL reads 100 W, and 500 W more in the first 20 s of each 40. The BMC shows 50 W more than its mean over 5 s.
    let rapl = |second: u32| 100 * second + 500 * (second / 40 * 20 + (second % 40).min(20));
    for start in [202, 221, 235] {
        let (settings, queue) = (Settings::default(), TraceQueue::default());
        let (mut ledger, mut entries, mut charged) = (Ledger::new(settings.rules()), Vec::new(), Vec::new());
        let mut running = None::<StepInfo>;
        for second in 10..250 {
            let (now, taken) = (ORIGIN + Duration::from_secs(second.into()), second / 5 * 5);
            let zone =
                Sample::counted("package-0", Part::Cpu, Ok(Value::counter(joules(rapl(second).into()))));
            let mean = Value::watts(watts((50 + (rapl(taken) - rapl(taken - 5)) / 5).into()));
            queue.record(&mut ledger, "rapl", &Reading::new(Coverage::Processors, vec![zone]), now, now);
            queue.record(&mut ledger, "dcmi", &Reading::whole_node(mean), now, now);
            ledger.cut(now, Some(&[]));
            entries.extend(queue.take(second >= start));
            if second == start {
                entries.extend(trace_queue::opening(&ledger, &settings, now));
            } else if second > start {
                // A step runs in each second.
                let mut note = |item| entries.push(Entry { now, at: now, item });
                note(Item::Cut);
                if let Some(info) = running.take() {
                    charged.push(ledger.statement(info.id, now).unwrap().energy);
                    ledger.close_account(info.id, now);
                    note(Item::Step(info.name, StepEvent::End));
                }
                let info =
                    StepInfo::new(StepId { pid: second, began: now }, format!("{second}.0"), Some(second));
                ledger.open_account(running.insert(info), now);
                note(Item::Step(format!("{second}.0"), StepEvent::Begin));
            }
        }
        let (player, _) = played(trace::header() + &trace::to_csv(&entries, ORIGIN));
        assert_eq!(player.steps.all.len(), charged.len() + 1);
        for (step, charge) in player.steps.all.iter().zip(charged) {
            let error = step.energy.as_f64() / charge.as_f64() - 1.0;
            assert!(error.abs() < 0.02, "from {start} s, {} has {} for {charge}", step.name, step.energy);
        }
    }
}

#[test]
fn a_trace_past_a_limit_is_refused() {
    for (kind, limit, cause) in [
        ("begin", 2048, "more than 2048 steps"),
        ("gpu_watts", 128, "more than 128 meters"),
        ("failure", 128, "more than 128 meters"),
        ("cpu_joules", 64, "more than 64 channels"),
    ] {
        let rows: String = (0..5000).map(|index| format!("1,{kind},n{index},7\n")).collect();
        let message = refusal(&format!("{HEADER}{rows}"));
        assert!(
            message.starts_with(&format!("line {}: ", limit + 2)) && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn the_picture_fits_80_columns_and_names_stay_text() {
    let name = format!("\x1b[2J{}", "長".repeat(60));
    let trace = MINIMAL.replace("17.0,", &format!("{name},")).replace("xcc", &name);
    let (player, _) = replay(trace.as_bytes(), Some(Timeline::default())).unwrap();
    let text = display::text(&player);
    let plain = anstream::adapter::strip_str(&text).to_string();
    let width = |line: &str| line.chars().count() + line.matches('長').count();
    let (picture, _) = plain.split_once("LOG").unwrap();
    assert!(!text.contains("\x1b[2J") && picture.lines().all(|line| width(line) <= 80), "{plain}");
}

#[test]
fn the_timeline_keeps_its_shape_however_long_the_trace_is() {
    for step in [1, 1000] {
        let rows =
            (0..=600).map(|n| format!("{},node_watts,dcmi,{}\n", n * step, if n < 300 { 200 } else { 300 }));
        let trace = format!("{HEADER}{}", rows.collect::<String>());
        let timeline = replay(trace.as_bytes(), Some(Timeline::default())).unwrap().0.timeline.unwrap();
        let (_, halves) = timeline.columns(2).last().unwrap();
        assert_eq!(
            halves.iter().map(|watts| (watts.unwrap() / 10.0).round()).collect::<Vec<_>>(),
            [20.0, 30.0]
        );
    }
}

#[test]
fn written_text_is_no_formula_and_no_uuid_is_written() {
    let sample = Sample::counted("GPU-5105", Part::Gpu("gpu0".into()), Ok(Value::watts(watts(70))));
    let items = [
        Item::Reading("gpu0".into(), Reading::new(Coverage::Gpu(None), vec![sample])),
        Item::Failure("xcc".into(), Fault::failing("=1,\"a\"\n\x1b")),
    ];
    let entries = items.map(|item| Entry { now: ORIGIN + Duration::from_millis(1500), at: ORIGIN, item });
    assert_eq!(
        trace::to_csv(&entries, ORIGIN),
        "1.500000,gpu_watts,gpu0,70,0,,\n1.500000,failure,xcc,\"'=1,\"\"a\"\"\\n\\u{1b}\",0,,\n"
    );
}

/// What `meter` answers when the node has used `total` at `power`.
fn reading(meter: &str, total: Energy, power: Power, fails: bool) -> Reading {
    let wrap = Wrap { range: joules(4000), ceiling: Some(watts(2500)) };
    let zone = |part: i64| {
        Ok(Value::Counter(Counter { energy: Energy(1 + total.0 / part % wrap.range.0), wrap: Some(wrap) }))
    };
    match meter {
        "dell" => {
            let value = Value::Watts(power, Some(Odometer { energy: total, resolution: joules(3600) }));
            Reading { window: Some(Duration::from_millis(2500)), ..Reading::whole_node(value) }
        }
        "rapl" => {
            let memory = if fails { Err(Fault::denied("it is locked")) } else { zone(20) };
            let memory = Sample::counted("package-0/dram", Part::Memory, memory);
            Reading::new(Coverage::Processors, vec![Sample::counted("package-0", Part::Cpu, zone(3)), memory])
        }
        _ => {
            let sample =
                Sample::counted(meter, Part::Gpu(meter.into()), Ok(Value::counter(total.scaled(1, 4))));
            Reading {
                busy: Some(sjoule_energy::Fraction::new(fails.into(), 4)),
                ..Reading::new(Coverage::Gpu(None), vec![sample])
            }
        }
    }
}

proptest! {
    #![proptest_config(sjoule_energy::testing::seeded())]

    /// Each round has its length, the node's watts, whether a meter fails, and whether a step begins or ends.
    #[test]
    fn a_written_trace_gives_the_ledgers_own_figures_to_the_microjoule(
        rounds in prop::collection::vec((50_000..2_000_000_u64, 150..900_u64, 0..12_usize, 0..5), 1..40),
        calibration in 0.5..2.0,
    ) {
        let settings = Settings { calibration, ..Settings::default() };
        let (mut ledger, mut at, mut total) = (Ledger::new(settings.rules()), ORIGIN, joules(9000));
        let opening = trace::start(&settings).into_iter().chain([Item::Cut]);
        let mut entries: Vec<_> = opening.map(|item| Entry { now: at, at, item }).collect();
        let (mut running, mut charged) = (None::<StepInfo>, Vec::new());
        for (micros, power, failing, edge) in rounds {
            at = at + Duration::from_micros(micros);
            total += watts(power) * Duration::from_micros(micros);
            let mut now = at;
            for (index, meter) in ["rapl", "gpu0", "dell"].into_iter().enumerate() {
                now = now + Duration::from_micros(700 << (2 * index));
                let item = if failing == index {
                    ledger.fail(meter, Fault::unreachable("it is silent"), now);
                    Item::Failure(meter.into(), Fault::unreachable("it is silent"))
                } else {
                    let reading = reading(meter, total, watts(power), failing == 3);
                    ledger.record(meter, &reading, at, now);
                    Item::Reading(meter.into(), reading)
                };
                entries.push(Entry { now, at, item });
            }
            let mut note = |item| entries.push(Entry { now, at, item });
            if let Some(info) = running.take_if(|_| edge == 0) {
                ledger.open_account(&info, at);
                charged.push(StepFigure::new(info.id.began).at(at, ledger.statement(info.id, at), true).energy);
                ledger.close_account(info.id, now);
                [StepEvent::Ask, StepEvent::End].into_iter().for_each(|event| note(Item::Step(info.name.clone(), event)));
            } else if edge == 0 {
                let info = running.insert(StepInfo::new(StepId { pid: 1, began: at }, "5.0".into(), Some(5)));
                ledger.open_account(info, at);
                note(Item::Step(info.name.clone(), StepEvent::Begin));
            }
            ledger.cut(at, Some(&[]));
            note(Item::Cut);
        }
        let (player, _) = played(trace::header() + &trace::to_csv(&entries, ORIGIN));
        let ended = player.steps.all.iter().filter(|step| step.ended.is_some());
        prop_assert_eq!(ended.map(|step| step.energy).collect::<Vec<_>>(), charged);
        prop_assert_eq!(player.ledger.total(player.now), ledger.total(player.now));
    }
}
