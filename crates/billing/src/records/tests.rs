use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use sjoule_node::records::{Components, Covers, JobEntry, Line, MeterStatus};

use super::*;
use crate::pricing::Pricing;
use crate::rates::Rates;
use crate::slurm::sacct::Run;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/records-1");
const MINUTE: Duration = Duration::from_secs(60);

/// Minutes from 2026-03-01 23:30 UTC, when the fixture begins.
fn minutes(start: i64, end: i64) -> Range<Timestamp> {
    let [start, end] = [start, end].map(|minute| Timestamp::constant(1_772_407_800 + 60 * minute, 0));
    start..end
}

fn run(job: u32, span: Range<Timestamp>, nodes: &[&str]) -> Run {
    let (start, end) = (Some(span.start), Some(span.end));
    Run { number: Some(job), start, end, node_list: nodes.join(",").into(), ..Run::default() }
}

/// A line of `n1` at 100 W. `job` is the number of one that ran all the time, and whether it ended.
pub fn line(start: i64, end: i64, job: Option<(u32, bool)>) -> Line {
    let (span, joules) = (minutes(start, end), 6000 * (end - start) as u64);
    let entry = |(job, ended)| JobEntry {
        job,
        start: span.start,
        end: span.end,
        ended,
        joules,
        interval: 60,
        watts: vec![100; (end - start) as usize],
        ..JobEntry::default()
    };
    Line {
        format: 1,
        node: "n1".into(),
        start: span.start,
        end: span.end,
        boot: "b".into(),
        uptime_ms: 60_000 * (start + 10_000) as u64,
        meter: Some("xcc".into()),
        covers: Some(Covers::Node),
        status: MeterStatus::Ok,
        attribution: "node".into(),
        calibration: None,
        joules,
        estimated_joules: 0,
        unallocated_joules: if job.is_some() { 0 } else { joules },
        jobs: job.map(entry).into_iter().collect(),
    }
}

pub fn text(line: &Line) -> String {
    serde_json::to_string(line).unwrap() + "\n"
}

/// A folder in which `n1` has `content` on the fixture's first day.
fn folder(content: impl AsRef<[u8]>) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("2026-03-01")).unwrap();
    fs::write(dir.path().join("2026-03-01/n1.jsonl"), content).unwrap();
    dir
}

fn n1_in(dir: &Path, span: Range<Timestamp>) -> (RecordedNode, Problems) {
    let RecordedNodes { mut nodes, problems, .. } =
        RecordDir::open(dir).unwrap().node_totals(&span, &Default::default(), &|_, _| ());
    (nodes.remove("n1").unwrap_or_default(), problems)
}

fn runs_in(dir: &Path, runs: &[Run]) -> (Vec<RecordedRun>, Problems) {
    let (dir, rates) = (RecordDir::open(dir).unwrap(), Rates::default());
    let mut records = RunRecords::new(&dir, Pricing::of_whole_runs(&rates), Some(OneJob::of(runs, MINUTE)));
    (runs.iter().map(|run| records.take(run).unwrap()).collect(), records.problems)
}

fn totals(run: &RecordedRun) -> Vec<JobTotals> {
    run.totals(run.joules(), MINUTE).map(|(.., totals)| totals).collect()
}

#[track_caller]
fn assert_told(problems: &Problems, text: &str) {
    assert!(problems.messages().iter().any(|message| message.contains(text)), "{problems:?}");
}

/// The fixture is frozen: every later release must get these figures from it.
#[test]
fn format_1_is_read() {
    let (found, problems) = runs_in(FIXTURE.as_ref(), &[run(17, minutes(5, 35), &["n1", "n2"])]);
    assert_eq!((problems.messages(), &found[0].absent), (vec![], &vec![]));
    let [n1, n2] = ["n1", "n2"].map(|node| &found[0].nodes[node]);
    let of_n1 = &totals(&found[0])[0];
    assert_eq!((of_n1.joules, of_n1.estimated_joules, of_n1.peak_watts), (1_440_000, 8000, 920));
    assert_eq!(
        of_n1.components,
        Components { cpu: Some(360_000), memory: Some(54_000), gpu: Some(810_000), other: Some(216_000) }
    );
    let gpus = of_n1.gpus.iter().map(|gpu| (&gpu.uuid[..12], gpu.joules, gpu.idle_seconds));
    assert!(gpus.eq([("GPU-5f2c1a90", 90_000, 1800.0), ("GPU-b81e77d3", 720_000, 19.5)]));
    assert_eq!(of_n1.timeline().map(|(_, watts)| watts * 60.0).sum::<f64>(), 1_440_000.0);
    assert_eq!((n2.joules(), n2.meter.as_deref(), n2.is_partial()), (540_000, Some("rapl"), true));
    assert_eq!(n1.missing + n2.missing, Duration::ZERO);

    let (n1, _) = n1_in(FIXTURE.as_ref(), minutes(0, 45));
    assert_eq!((n1.joules, n1.estimated_joules, n1.unallocated_joules), (1_620_000.0, 8000.0, 180_000.0));
}

#[test]
fn format_1_is_written_as_the_fixture_has_it() {
    for file in ["2026-03-01/n1.jsonl", "2026-03-02/n2.jsonl"] {
        let content = fs::read_to_string(Path::new(FIXTURE).join(file)).unwrap();
        assert_eq!(
            String::from_iter(content.lines().map(|line| text(&serde_json::from_str(line).unwrap()))),
            content
        );
    }
}

#[test]
fn a_line_counts_by_its_part_in_the_period() {
    let dir = folder(text(&line(0, 15, None)));
    let (n1, _) = n1_in(dir.path(), minutes(10, 20));
    assert_eq!((n1.joules, n1.missing(minutes(10, 20))), (30_000.0, 5 * MINUTE));
}

#[test]
fn a_line_from_an_earlier_day_that_reaches_into_the_period_counts() {
    let dir = folder(text(&line(15, 120, None)));
    assert_eq!(n1_in(dir.path(), minutes(60, 120)).0.joules, 360_000.0);
}

#[test]
fn a_line_torn_anywhere_costs_only_itself() {
    let [first, torn, last] = [0, 5, 10].map(|start| text(&line(start, start + 5, Some((7, start == 10)))));
    for (length, newline) in (1..torn.len() - 1).flat_map(|length| [(length, "\n"), (length, "")]) {
        let dir = folder([&first, &torn[..length], newline, &last].concat());
        let (found, problems) = runs_in(dir.path(), &[run(7, minutes(0, 15), &["n1"])]);
        let n1 = &found[0].nodes["n1"];
        assert_eq!((n1.joules(), n1.missing), (60_000, 5 * MINUTE), "{length}");
        assert_told(&problems, "n1.jsonl, line 2: it is ");
        let (n1, problems) = n1_in(dir.path(), minutes(0, 15));
        assert_eq!((n1.joules, n1.missing(minutes(0, 15))), (60_000.0, 5 * MINUTE), "{length}");
        assert_told(&problems, "n1.jsonl, line 2: it is ");
    }
}

#[test]
fn a_job_whose_last_line_is_missing_is_not_complete() {
    let dir = folder(text(&line(0, 15, Some((7, false)))));
    let (found, _) = runs_in(dir.path(), &[run(7, minutes(0, 15), &["n1"])]);
    assert!(found[0].nodes["n1"].missing > Duration::ZERO);
}

#[test]
fn a_run_is_not_complete_while_its_last_step_may_wait_for_a_line() {
    let mut shared = line(0, 5, Some((7, true)));
    for (other_has_ended, seconds_later, missing) in [(false, 5, 58), (true, 5, 0), (false, 100, 0)] {
        shared.jobs.splice(1.., line(0, 5, Some((8, other_has_ended))).jobs);
        let (dir, rates, runs) = (folder(text(&shared)), Rates::default(), [run(7, minutes(0, 6), &["n1"])]);
        let dir = RecordDir::open(dir.path()).unwrap();
        let mut records = RunRecords::new(&dir, Pricing::of_whole_runs(&rates), None);
        records.now = minutes(0, 6).end + Duration::from_secs(seconds_later);
        assert_eq!(records.take(&runs[0]).unwrap().nodes["n1"].missing.as_secs(), missing);
    }
}

#[test]
fn unknown_fields_and_words_are_skipped_and_a_later_format_is_told() {
    let extended = text(&line(0, 5, Some((7, true))))
        .replace(r#""joules""#, r#""water":{"litres":[1]},"joules""#)
        .replace(r#""ok""#, r#""resting""#);
    let later = text(&line(5, 10, None)).replace(r#""format":1"#, r#""format":2"#);
    let dir =
        folder(["\u{feff}", &extended.replace('\n', "\r\n\n"), &later, r#"{"format":3,"node":[]}"#].concat());
    let (found, problems) = runs_in(dir.path(), &[run(7, minutes(0, 5), &["n1"])]);
    assert_eq!((found[0].nodes["n1"].joules(), problems.messages().len()), (30_000, 2));
    assert_told(&problems, "line 3: it is in format 2, from a later release");
    assert!(problems.spoil_sums());
}

#[test]
fn impossible_figures_and_another_nodes_lines_are_left_out() {
    let bad = [
        Line { joules: u64::MAX, ..line(0, 5, None) },
        Line { end: Timestamp::UNIX_EPOCH, ..line(5, 10, None) },
        Line { node: "n2".into(), ..line(10, 15, None) },
    ];
    let dir = folder(String::from_iter(bad.iter().map(text)));
    let (n1, problems) = n1_in(dir.path(), minutes(0, 15));
    assert_eq!((n1.joules, problems.messages().len()), (0.0, 3));
}

#[test]
fn a_line_that_comes_twice_counts_once() {
    let dir = folder([text(&line(0, 5, None)), text(&line(5, 10, None))].concat().repeat(4));
    let (n1, problems) = n1_in(dir.path(), minutes(0, 15));
    assert_eq!((n1.joules, problems.spoil_sums()), (60_000.0, false));
    assert_told(&problems, "6 lines that come twice in all");
}

#[test]
fn a_clock_that_was_set_loses_none_of_a_job() {
    for (jump, way) in [(-600, "back by 36000 s"), (12, "forward by 720 s")] {
        let after =
            Line { uptime_ms: line(5, 10, None).uptime_ms, ..line(5 + jump, 10 + jump, Some((7, true))) };
        let dir = folder(text(&line(0, 5, Some((7, false)))) + &text(&after));
        let (found, problems) = runs_in(dir.path(), &[run(7, minutes(0, 10), &["n1"])]);
        assert_eq!((found[0].nodes["n1"].joules(), problems.spoil_sums()), (60_000, false));
        assert_told(&problems, way);
    }
}

#[test]
fn two_nodes_that_write_under_one_name_are_told() {
    let dir = folder(text(&line(0, 15, None)) + &text(&Line { boot: "c".into(), ..line(1, 15, None) }));
    let (_, problems) = n1_in(dir.path(), minutes(0, 15));
    assert_told(&problems, "it starts 840 s before the last line ended");
}

#[test]
fn a_number_that_came_round_again_is_another_job() {
    let dir = folder(
        [line(0, 5, Some((7, true))), line(5, 6, None), line(6, 8, Some((7, true)))]
            .iter()
            .map(text)
            .collect::<String>(),
    );
    let (old, new) = (run(7, minutes(0, 5), &["n1"]), run(7, minutes(6, 8), &["n1"]));
    for (run, joules) in [(old, 30_000), (new, 12_000)] {
        assert_eq!(runs_in(dir.path(), &[run]).0[0].joules(), joules);
    }
}

#[test]
fn a_wrong_clock_finds_a_short_run_only_on_its_own_nodes_and_only_if_the_length_fits() {
    let dir = folder(text(&line(0, 3, None)) + &text(&line(3, 5, Some((7, true)))));
    let joules = |span, nodes: &[&str]| runs_in(dir.path(), &[run(7, span, nodes)]).0[0].joules();
    assert_eq!([joules(minutes(0, 2), &["n1"]), joules(minutes(7, 9), &["n1"])], [12_000; 2]);
    assert_eq!(joules(minutes(9, 11), &["n1"]), 0, "no clock is that far off");
    assert_eq!(joules(minutes(3, 3), &["n1"]), 0, "it was requeued at once, and the next run has the entry");
    assert_eq!(joules(minutes(0, 2), &["n2"]), 0, "the next run was on another node");
    let requeued = Run { state: "REQUEUED".into(), ..run(7, minutes(0, 2), &["n1"]) };
    let n1 = &runs_in(dir.path(), &[requeued]).0[0].nodes["n1"];
    assert_eq!((n1.joules(), n1.missing), (0, 2 * MINUTE), "the entry may be the next run's");
}

#[test]
fn only_a_plain_date_names_a_days_folder() {
    let dir = folder("");
    for name in ["20260302", "2026-03-02T00:00", "2026-02-30", "lost+found"] {
        fs::create_dir(dir.path().join(name)).unwrap();
    }
    assert_told(&n1_in(dir.path(), minutes(30, 60)).1, "no records for 2026-03-02");
}

#[test]
fn a_node_is_found_under_its_hosts_name() {
    let dir = folder(text(&line(0, 5, Some((7, true)))));
    let (found, _) =
        runs_in(dir.path(), &[run(7, minutes(0, 5), &["alias"]), run(8, minutes(0, 5), &["n9"])]);
    assert_eq!((found[0].nodes["n1"].joules(), found[0].absent.len()), (30_000, 0));
    assert_eq!(found[1].absent, ["n9"]);
}

#[test]
fn missing_days_and_unreadable_files_are_told() {
    let dir = folder(text(&line(0, 5, None)));
    fs::create_dir_all(dir.path().join("2026-03-04/n1.jsonl")).unwrap();
    nix::unistd::mkfifo(&dir.path().join("2026-03-04/n2.jsonl"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let (n1, problems) = n1_in(dir.path(), minutes(-10_000, 30 + 4 * 1440));
    assert_eq!((n1.joules, problems.messages().len()), (30_000.0, 4));
    for text in
        ["for 2026-03-02 to 2026-03-03 (UTC)", "for 2026-03-05 (UTC)", "n2.jsonl: it is not a plain file"]
    {
        assert_told(&problems, text);
    }
}

#[test]
fn live_figures_add_only_what_the_records_lack() {
    let lines = [line(0, 5, Some((7, true))), line(5, 6, None), line(6, 15, Some((7, false)))];
    let dir = folder(String::from_iter(lines.iter().map(text)));
    // The ledger has counted since the job's second stay, or since its first.
    for (since, minutes_used) in [(6, 14), (0, 19)] {
        let (mut found, _) = runs_in(dir.path(), &[run(7, minutes(0, 20), &["n1"])]);
        let found = &mut found[0];
        assert_eq!(found.nodes["n1"].missing, 5 * MINUTE);
        // The recent timeline was taken before the last line was written, and so overlaps it.
        let [mut entry, recent] = [since, 10].map(|start| line(start, 20, Some((7, false))).jobs.remove(0));
        entry.joules = minutes_used * 6000;
        let mut live = LiveJob { node: "n1".into(), meter: None, entry, recent, ..LiveJob::default() };
        found.deduct_from(&mut live);
        found.add_live(live, &minutes(0, 20), &Pricing::of_whole_runs(&Rates::default()), MINUTE);
        assert_eq!((found.joules(), found.is_complete()), (19 * 6000, true));
        assert_eq!(Vec::from_iter(totals(found)[0].timeline().map(|(_, watts)| watts)), [100.0; 19]);
    }
}
