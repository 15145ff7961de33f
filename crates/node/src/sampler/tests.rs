//! The sampler with its threads, sockets and files. The counter moves only when a test moves it, or by
//! a joule at each reading, so that no result depends on how fast the test runs.

mod marks;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use sjoule_energy::{Attribution, Status, Summary};
use tempfile::TempDir;

use super::*;
use crate::config::FAKE;
use crate::ipmi::testing::{xcc_counter, xcc_watts};
use crate::meter::testing::hardware;
use crate::state::{dir, envelope, ledger_file, protocol};
use crate::step::StepSession;
use crate::testing::{tempdir, wait_until};

#[derive(Default)]
struct Xcc {
    millijoules: AtomicU64,
    busy: AtomicBool,
    stuck: AtomicBool,
}

struct Rig {
    root: TempDir,
    xcc: Arc<Xcc>,
    hardware: Hardware,
    folder: StateDir,
}

impl Rig {
    fn new(settings: Settings) -> Self {
        let (root, xcc) = (tempdir(), Arc::new(Xcc { millijoules: 1_000_000_000.into(), ..Xcc::default() }));
        let bmc = xcc.clone();
        let hardware = hardware(root.path(), 19046, move |request| {
            wait_until("the BMC was let go", || !bmc.stuck.load(Relaxed));
            match request.data[..] {
                [4, 2, ..] if bmc.busy.load(Relaxed) => Some((0xC0, vec![])),
                [4, 2, ..] => Some((0, xcc_counter(bmc.millijoules.fetch_add(1, Relaxed)))),
                [0xDC, 1, ..] => Some((0, [&[0xDC, 200, 0][..], &[0x40; 15]].concat())),
                _ => None,
            }
        });
        let folder = StateDir::new(root.path().join("state/node1"));
        Self { root, xcc, hardware: Hardware { settings, ..hardware }, folder }
    }

    fn start(&self) -> Sampler {
        let sampler = Sampler::start(self.hardware.clone(), Some(self.folder.clone())).unwrap();
        wait_until("the meters were probed", || sampler.has_probed());
        sampler
    }

    fn step(&self, job: u32) -> StepSession {
        StepSession::begin(format!("{job}.0"), Some(job), self.hardware.clone(), self.folder.clone(), None)
    }

    fn file(&self, name: &str) -> std::path::PathBuf {
        self.folder.path().join(name)
    }

    fn is_free(&self) -> bool {
        self.folder.open().unwrap().try_lock(dir::LOCK).unwrap().is_some()
    }

    fn published(&self) -> Option<Summary> {
        self.folder.open().ok()?.load(dir::SUMMARY, envelope::decode).ok().map(|summary| summary.value)
    }

    fn wait_for_steps(&self, count: usize) {
        wait_until("the steps were published", || {
            self.published().is_some_and(|summary| summary.steps.len() == count)
        });
    }
}

/// Waits for a reading that was asked for after now.
fn read_anew(sampler: &mut Sampler) {
    let now = os::now();
    wait_until("the meter was read", || {
        sampler.refresh();
        sampler.read(Ledger::read_at) > Some(now)
    });
}

#[test]
fn eleven_steps_ask_at_once_and_all_are_answered() {
    let rig = Rig::new(Settings::default());
    let mut sampler = rig.start();
    let mut steps: Vec<_> = (1..=11).map(|job| rig.step(job)).collect();
    rig.wait_for_steps(11);
    read_anew(&mut sampler);
    rig.xcc.millijoules.fetch_add(5_000_000, Relaxed);
    std::thread::scope(|scope| {
        for step in &mut steps {
            scope.spawn(|| wait_until("a step was charged", || step.charge().energy.whole() >= 5000));
        }
    });
    drop(steps);
    rig.wait_for_steps(0);
    wait_until("their files were removed", || fs::read_dir(rig.file(dir::STEPS)).unwrap().count() == 0);
}

#[test]
fn a_new_sampler_waits_for_the_old_one_and_finds_the_steps_that_still_run() {
    let rig = Rig::new(Settings { attribution: Attribution::Share, ..Settings::default() });
    let mut old = rig.start();
    read_anew(&mut old);
    let (_running, ended) = (rig.step(1), rig.step(2));
    rig.wait_for_steps(2);
    let new = Sampler::start(rig.hardware.clone(), Some(rig.folder.clone())).unwrap();
    rig.xcc.millijoules.fetch_add(7_000_000, Relaxed);
    assert!(!new.has_probed());
    drop(old);
    drop(ended);
    wait_until("the new sampler took over", || {
        let summary = new.read(|ledger| ledger.summary(os::now()));
        summary.energy.whole() >= 7000 && summary.jobs.iter().map(|job| job.id).eq([1])
    });
}

#[test]
fn damaged_state_is_replaced_and_the_step_is_found_by_its_file() {
    let damages: [fn(&std::path::Path); 4] = [
        |ledger| fs::write(ledger, "").unwrap(),
        |ledger| fs::write(ledger, [0xFF; 9000]).unwrap(),
        |ledger| drop((fs::remove_file(ledger), fs::create_dir(ledger))),
        |ledger| drop((fs::remove_file(ledger), nix::unistd::mkfifo(ledger, nix::sys::stat::Mode::S_IRWXU))),
    ];
    for damage in damages {
        let rig = Rig::new(Settings::default());
        let (sampler, _step) = (rig.start(), rig.step(1));
        rig.wait_for_steps(1);
        drop(sampler);
        wait_until("the folder was let go", || rig.is_free());
        damage(&rig.file(dir::LEDGER));
        let _sampler = rig.start();
        wait_until("the ledger was whole", || {
            ledger_file::current(&rig.folder.open().unwrap())
                .is_some_and(|ledger| ledger.value.steps().len() == 1)
        });
    }
}

#[test]
fn a_folder_that_is_removed_is_made_anew_and_only_root_sees_the_ledger() {
    let rig = Rig::new(Settings::default());
    let _sampler = rig.start();
    fs::rename(rig.folder.path(), rig.root.path().join("elsewhere")).unwrap();
    wait_until("the summary was back", || rig.published().is_some());
    let mode = |name| fs::metadata(rig.file(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(
        ["ledger2", "lock", "steps", "steps2.sock", "steps.sock", "summary2", "refresh.sock", "marks.sock"]
            .map(mode),
        [0o600, 0o600, 0o700, 0o600, 0o600, 0o644, 0o666, 0o666]
    );
}

#[test]
fn without_a_sampler_a_step_reads_the_counter_itself() {
    let rig = Rig::new(Settings { sources: Some(vec![FAKE]), ..Settings::default() });
    let mut step = rig.step(1);
    wait_until("the step was charged", || step.charge().energy.whole() >= 100);
    let charge = step.charge().energy;
    assert!(charge <= sjoule_energy::testing::watts(750) * os::now().since(step.began()));
}

#[test]
fn a_stuck_meter_keeps_neither_a_step_nor_the_sampler_from_ending() {
    let rig = Rig::new(Settings { timeout: Duration::from_secs(1), ..Settings::default() });
    let sampler = rig.start();
    rig.xcc.stuck.store(true, Relaxed);
    let mut step = rig.step(1);
    wait_until("the read was given up", || {
        step.charge();
        sampler.read(|ledger| {
            ledger.health("xcc").fault.as_ref().is_some_and(|fault| fault.to_string().contains("stuck"))
        })
    });
    drop(sampler);
    wait_until("the folder was let go", || rig.is_free());
    rig.xcc.stuck.store(false, Relaxed);
}

#[test]
fn a_meter_whose_probe_outlasts_the_timeout_is_kept_and_used() {
    let (root, (release, held)) = (tempdir(), std::sync::mpsc::channel::<()>());
    let held = parking_lot::Mutex::new(held);
    let slow = hardware(root.path(), 19046, move |request| {
        let _ = held.lock().recv();
        (request.data[..2] == [4, 2]).then(|| (0, xcc_watts(1, 300)))
    });
    let settings =
        Settings { timeout: Duration::from_secs(1), sources: Some(vec!["xcc"]), ..Settings::default() };
    let sampler = Sampler::start(Hardware { settings, ..slow }, None).unwrap();
    wait_until("the probe was given up", || sampler.read(|ledger| ledger.health("xcc").fault.is_some()));
    drop(release);
    wait_until("it led", || sampler.read(|ledger| ledger.active().is_some()));
}

#[test]
fn another_meter_of_the_bmc_is_probed_only_to_stand_in() {
    let rig = Rig::new(Settings::default());
    rig.xcc.busy.store(true, Relaxed);
    let mut sampler = rig.start();
    let state = |sampler: &Sampler| {
        sampler.read(|ledger| (ledger.active().map(String::from), ledger.health("nm").status()))
    };
    assert_eq!(state(&sampler), (Some("dcmi".into()), Status::Unprobed));
    rig.xcc.busy.store(false, Relaxed);
    wait_until("xcc led again", || {
        sampler.refresh();
        state(&sampler).0.as_deref() == Some("xcc")
    });
}

#[test]
fn an_unknown_message_is_answered_with_unsupported_and_the_connection_stays() {
    let rig = Rig::new(Settings::default());
    let (sampler, (socket, other_end)) = (rig.start(), protocol::socket_pair().unwrap());
    sampler.shared.send(Message::Connection(other_end));
    let answer_to = |message: &[u8]| {
        protocol::send(&socket, message).unwrap();
        let mut answer = None;
        wait_until("an answer came", || (answer = protocol::receive(&socket).unwrap(), answer.is_some()).1);
        answer.unwrap()
    };
    for (kind, version) in [(b'X', 2), (b'Q', 3)] {
        assert_eq!(answer_to(&envelope::seal(kind, version, [0; 16], &[0; 20_000])), protocol::unsupported());
    }
    for (format, version) in [(protocol::Format::One, 1), (protocol::Format::Two, 2)] {
        assert_eq!(answer_to(&Request::fresh(None, os::now()).encode(format))[6..8], [b'R', version]);
    }
}

#[test]
fn a_later_releases_ledger_is_used_and_never_written_over() {
    let rig = Rig::new(Settings { sources: Some(vec![FAKE]), ..Settings::default() });
    let ledger = Ledger {
        shown: sjoule_energy::testing::joules(777_000),
        ..Ledger::new(rig.hardware.settings.rules())
    };
    let later = crate::state::tests::with_unknown_fields(&envelope::encode(&ledger, envelope::boot_id()));
    rig.folder.create().unwrap();
    fs::write(rig.file(dir::LEDGER), &later).unwrap();
    // Without a sampler, a step reads the meter and would leave the result for the others.
    let mut step = rig.step(1);
    wait_until("the step read the meter", || step.charge().energy > sjoule_energy::Energy::ZERO);
    assert!(!rig.file(dir::DIRECT_LEDGER).exists());
    assert_eq!(rig.start().read(|ledger| ledger.total(os::now()).whole()), 777_000);
    assert_eq!(fs::read(rig.file("ledger2.later")).unwrap(), later);
}

#[test]
fn a_step_that_is_stuck_in_a_read_does_not_keep_a_new_sampler_from_starting() {
    let rig = Rig::new(Settings::default());
    let _turn = rig.folder.create().unwrap().try_lock(dir::DIRECT_LOCK).unwrap().unwrap();
    assert!(rig.start().read(|ledger| ledger.active() == Some("xcc")));
}
