use std::fs;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::Path;

use sjoule_energy::testing::{at, joules};
use sjoule_energy::{JobPeriod, Status};

use super::*;
use crate::records::Line;
use crate::testing::wait_until;

/// 2026-03-01 23:30 UTC.
const START: u64 = 1_772_407_800;
const DAYS: [&str; 2] = ["2026-03-01/n1.jsonl", "2026-03-02/n1.jsonl"];

/// A state folder, and beside it the place of the shared folder.
struct Node(tempfile::TempDir);

impl Node {
    fn new(is_mounted: bool) -> Self {
        let node = Self(crate::testing::tempdir());
        fs::create_dir(node.path("n1")).unwrap();
        if is_mounted {
            fs::create_dir(node.path("common")).unwrap();
        }
        node
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn state(&self) -> StateDir {
        StateDir::new(self.path("n1"))
    }

    fn recorder(&self) -> Recorder {
        Recorder::retrying_after(Duration::from_millis(10), self.path("common"), self.state()).unwrap()
    }

    /// Runs a recorder that is given `quarters`, until its spool is empty.
    fn record(&self, quarters: impl IntoIterator<Item = u64>) {
        let recorder = self.recorder();
        quarters.into_iter().for_each(|number| recorder.append(&quarter(number)).unwrap());
        wait_until("all is written", || recorder.shared.next_batch().is_none());
    }

    fn spool(&self, quarters: impl IntoIterator<Item = u64>) {
        let mut spool = Spool::load(self.state());
        quarters.into_iter().for_each(|number| spool.push(&quarter(number), "n1").unwrap());
    }

    fn text(&self, file: &str) -> String {
        fs::read_to_string(self.path("common").join(file)).unwrap_or_default()
    }

    fn lines(&self) -> Vec<Line> {
        let text = DAYS.map(|file| self.text(file)).concat();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn recorded_quarters(&self) -> Vec<u64> {
        self.lines().iter().map(|line| line.joules).collect()
    }

    fn open_error(&self, folder: &str) -> String {
        let day = jiff::civil::date(2026, 3, 1);
        DayFile::open(&self.path(folder), day, "n1").err().map(|error| error.to_string()).unwrap_or_default()
    }
}

/// It has as many joules as its number. The wall clock is read a little late, by a time that varies.
fn quarter(number: u64) -> Period {
    Period {
        from: at(900.0 * number as f64),
        to: at(900.0 * (number + 1) as f64),
        wall_to: Duration::from_secs(START + 900 * (number + 1)) + Duration::from_millis(number * 7 % 20),
        meter: Some("xcc".into()),
        status: Status::Present,
        energy: joules(number),
        ..Period::default()
    }
}

#[test]
fn lines_join_exactly_and_go_to_the_day_of_their_start_also_across_restarts() {
    let node = Node::new(true);
    node.record(0..3);
    node.record(3..5);
    assert_eq!(DAYS.map(|file| node.text(file).lines().count()), [2, 3]);
    assert!(node.lines().windows(2).all(|pair| pair[0].end == pair[1].start));
}

#[test]
fn a_period_that_is_given_again_is_ignored() {
    let node = Node::new(true);
    node.record([0, 1, 1, 0]);
    node.record([0, 1, 2]);
    assert_eq!(node.recorded_quarters(), [0, 1, 2]);
}

#[test]
fn lines_wait_for_the_folder_across_a_restart_and_it_is_never_made() {
    let node = Node::new(false);
    node.recorder().append(&quarter(0)).unwrap();
    let recorder = node.recorder();
    recorder.append(&quarter(1)).unwrap();
    wait_until("it fails", || recorder.shared.is_failing.load(Ordering::SeqCst));
    fs::create_dir(node.path("common")).unwrap();
    wait_until("it works", || !recorder.shared.is_failing.load(Ordering::SeqCst));
    assert_eq!(node.recorded_quarters(), [0, 1]);
}

#[test]
fn a_crash_at_any_byte_of_a_write_neither_loses_nor_repeats_a_line() {
    let node = Node::new(true);
    node.record([2]);
    node.spool(3..5);
    let (before, spool) = (node.text(DAYS[1]).len(), fs::read(node.path("n1/records")).unwrap());
    node.record([]);
    let whole = node.text(DAYS[1]);
    let line_ends = whole.match_indices('\n').flat_map(|(at, _)| [at, at + 1]).filter(|&at| at >= before);
    for length in (before..whole.len()).step_by(37).chain(line_ends) {
        fs::write(node.path("common").join(DAYS[1]), &whole[..length]).unwrap();
        fs::write(node.path("n1/records"), &spool).unwrap();
        node.record([]);
        assert_eq!(node.text(DAYS[1]), whole, "{length}");
    }
}

#[test]
fn a_crash_between_a_spooled_line_and_its_header_repeats_nothing() {
    let node = Node::new(true);
    node.spool([0]);
    let before = fs::read(node.path("n1/records")).unwrap();
    node.spool([1]);
    let after = fs::read(node.path("n1/records")).unwrap();
    fs::write(node.path("n1/records"), [&before, &after[before.len()..]].concat()).unwrap();
    node.record([0, 1]);
    assert_eq!(node.recorded_quarters(), [0, 1]);
}

#[test]
fn a_torn_line_whose_rest_is_lost_is_closed() {
    let node = Node::new(true);
    crate::testing::put(&node.path("common"), DAYS[0], "");
    fs::write(node.path("common").join(DAYS[0]), r#"{"format":1,"node":"n1","start":17000"#).unwrap();
    node.record([0]);
    assert!(serde_json::from_str::<Line>(node.text(DAYS[0]).lines().nth(1).unwrap()).is_ok());
}

#[test]
fn a_damaged_or_removed_spool_is_replaced() {
    let node = Node::new(true);
    fs::write(node.path("n1/records"), [0xff; 999]).unwrap();
    let mut spool = Spool::load(node.state());
    spool.push(&quarter(0), "n1").unwrap();
    fs::remove_file(node.path("n1/records")).unwrap();
    spool.push(&quarter(1), "n1").unwrap();
    node.record([]);
    assert_eq!(node.recorded_quarters(), [0, 1]);
}

#[test]
fn lines_are_recorded_without_a_state_folder() {
    let node = Node::new(true);
    let recorder = node.recorder();
    fs::remove_dir_all(node.path("n1")).unwrap();
    let _ = recorder.append(&quarter(0));
    wait_until("it is written", || node.text(DAYS[0]).ends_with('\n'));
}

#[test]
fn the_spool_keeps_to_its_limit_and_then_works_again() {
    let node = Node::new(true);
    let mut spool = Spool::load(node.state());
    let large = |number| Period {
        meter: Some("x".repeat(spool::LIMIT / 3)),
        jobs: vec![JobPeriod::default()],
        ..quarter(number)
    };
    (0..4).for_each(|number| spool.push(&large(number), "n1").unwrap());
    assert!(fs::metadata(node.path("n1/records")).unwrap().len() < spool::LIMIT as u64);
    node.record([]);
    node.record([4]);
    assert_eq!(node.recorded_quarters(), [0, 1, 4]);
}

#[test]
fn a_thread_that_is_stuck_does_not_hold_up_the_exit_and_writes_nothing_later() {
    let node = Node::new(true);
    let recorder = node.recorder();
    let shared = Arc::clone(&recorder.shared);
    let stuck = shared.writing_since.lock();
    shared.spool.lock().push(&quarter(0), "n1").unwrap();
    let _ = recorder.waker.as_ref().map(|waker| waker.try_send(()));
    drop(recorder);
    node.record([1]);
    drop(stuck);
    wait_until("the thread has ended", || Arc::strong_count(&shared) == 1);
    assert_eq!(node.recorded_quarters(), [0, 1]);
}

#[test]
fn the_records_are_open_to_all_who_may_enter_the_folder() {
    let node = Node::new(true);
    node.record([0]);
    let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
    let file = node.path("common").join(DAYS[0]);
    assert_eq!((mode(&file), mode(file.parent().unwrap())), (0o644, 0o755));
}

#[test]
fn no_link_in_the_folder_is_followed() {
    let node = Node::new(true);
    fs::write(node.path("other"), "").unwrap();
    symlink(node.path("n1"), node.path("common/2026-03-01")).unwrap();
    assert!(node.open_error("common").starts_with("2026-03-01: "));
    fs::remove_file(node.path("common/2026-03-01")).unwrap();
    fs::create_dir(node.path("common/2026-03-01")).unwrap();
    let file = node.path("common").join(DAYS[0]);
    symlink(node.path("other"), &file).unwrap();
    assert!(node.open_error("common").contains("symbolic links"));
    fs::remove_file(&file).unwrap();
    fs::hard_link(node.path("other"), &file).unwrap();
    assert!(node.open_error("common").contains("not a plain file with one name"));
}

#[test]
fn a_link_to_the_folder_is_followed_unless_it_is_another_users() {
    let node = Node::new(true);
    symlink("n1/../common", node.path("link")).unwrap();
    symlink("loop", node.path("loop")).unwrap();
    assert_eq!(node.open_error("link"), "");
    assert!(node.open_error("loop").contains("symbolic links"));
    // Only root can give a file away.
    if lchown(node.path("link"), Some(4321), None).is_ok() {
        assert_eq!(node.open_error("link"), "link is a link that belongs to user 4321");
        lchown(node.path("common/2026-03-01"), Some(4321), None).unwrap();
        assert!(node.open_error("common").starts_with("2026-03-01 belongs to user 4321"));
    }
}
