//! What is timed. Each takes an empty folder for its fixture tree and state.

use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use nix::time::ClockId;
use sjoule_energy::estimator::Estimator;
use sjoule_energy::estimator::load_history::LoadHistory;
use sjoule_energy::model::Parts;
use sjoule_energy::simulation::{Bmc, day};
use sjoule_energy::{Attribution, Energy, FRESH, Ledger, Moment, Power, Reading, StepId, StepInfo, Value};
use sjoule_node::config::Settings;
use sjoule_node::jobs::{RunningJobs, Surveyor};
use sjoule_node::meter::Hardware;
use sjoule_node::os;
use sjoule_node::sampler::Sampler;
use sjoule_node::slurm::gpus::SlurmGpus;
use sjoule_node::state::{StateDir, envelope};
use sjoule_node::testing::put;

use crate::plugin::{Daemon, Host, Plugin, Table};

struct FakeSlurm<'a>(Daemon, &'a Path);

impl Host for FakeSlurm<'_> {
    fn daemon(&self) -> Daemon {
        self.0
    }

    fn replaces_bmc_plugin(&self) -> bool {
        false
    }

    fn gpus(&self) -> Arc<SlurmGpus> {
        Arc::default()
    }

    fn is_profiling_energy(&self) -> bool {
        false
    }

    fn create_table(&self, _: &str, _: &[String]) -> Option<i32> {
        None
    }

    fn add_row(&self, _: i32, _: &mut [u64], _: i64) {}
}

impl Table for FakeSlurm<'_> {
    fn get(&self, key: &str) -> Option<String> {
        match key {
            "EnergyXCCFake" => Some("yes".into()),
            "EnergyStateDir" => Some(self.1.display().to_string()),
            _ => None,
        }
    }

    fn set(&self, _: &str, _: &str) {}
}

/// A get in slurmd, and one in a step of that slurmd, which is fresh every 50 ms and otherwise cached.
pub fn gets(root: &Path) -> [impl FnMut() + use<>; 2] {
    [Daemon::Slurmd, Daemon::Slurmstepd].map(|daemon| {
        let (mut plugin, slurm) = (Plugin::default(), FakeSlurm(daemon, root));
        plugin.configure(&slurm, &slurm);
        plugin.begin_step();
        while plugin.figures(true).energy == Energy::ZERO {
            sleep(FRESH);
        }
        move || _ = black_box(plugin.figures(false))
    })
}

/// A sampler that publishes two RAPL sockets and eight GPUs. The GPUs are AMD's, so no NVML is timed.
pub struct Rounds {
    root: PathBuf,
    sampler: Sampler,
}

impl Rounds {
    /// Starts the sampler, and waits for its first round.
    pub fn start(root: &Path) -> Self {
        for gpu in 0..8 {
            put(root, &format!("sys/class/hwmon/hwmon{gpu}/name"), "amdgpu");
            put(root, &format!("sys/class/hwmon/hwmon{gpu}/power1_input"), 300_000_000);
        }
        Self::advance_counters(root);
        let settings = Settings { sources: Some(vec!["rapl"]), ..Settings::default() };
        let hardware = Hardware { root: root.into(), ..Hardware::new(settings) };
        let sampler = Sampler::start(hardware, Some(StateDir::new(root.join("state")))).expect("threads");
        while !sampler.has_probed() {
            sleep(FRESH);
        }
        assert_eq!(sampler.read(|ledger| ledger.summary(os::now())).components.len(), 10);
        Self { root: root.into(), sampler }
    }

    fn advance_counters(root: &Path) {
        let micro = os::now().since(sjoule_energy::Moment::BOOT).as_micros() * 100 % 262_143_328_850;
        for (zone, name) in [("0", "package-0"), ("0:0", "dram"), ("1", "package-1"), ("1:0", "dram")] {
            let zone = root.join(format!("sys/class/powercap/intel-rapl:{zone}"));
            put(&zone, "name", name);
            put(&zone, "max_energy_range_uj", 262_143_328_850_u64);
            put(&zone, "energy_uj", micro);
        }
    }

    /// The CPU time, in user and kernel mode, that the sampler's threads take for one round.
    pub fn time_one(&self) -> Duration {
        let clock = |id: ClockId| id.now().map_or(Duration::ZERO, Duration::from);
        let others = || {
            clock(ClockId::CLOCK_PROCESS_CPUTIME_ID).saturating_sub(clock(ClockId::CLOCK_THREAD_CPUTIME_ID))
        };
        Self::advance_counters(&self.root);
        let before = others();
        self.sampler.request_reading();
        sleep(FRESH + FRESH / 10);
        others().saturating_sub(before)
    }
}

/// One round of shares over `count` jobs in cgroups: the reading, the survey, the cut and the encoding.
pub fn shares(root: &Path, count: u32) -> impl FnMut() + use<> {
    let mut ledger = Ledger::new(Settings { attribution: Attribution::Share, ..Settings::default() }.rules());
    let (mut now, mut used) = (os::now(), Energy::ZERO);
    put(root, "sys/devices/system/cpu/online", format!("0-{}", count - 1));
    for job in 0..count {
        put(root, &format!("proc/{job}/cgroup"), format!("0::/slurm/job_{job}/step_0/slurm"));
        put(
            root,
            &format!("sys/fs/cgroup/slurm/job_{job}/cpu.stat"),
            "usage_usec 5000\nuser_usec 4000\nsystem_usec 1000",
        );
        put(root, &format!("sys/fs/cgroup/slurm/job_{job}/cpuset.cpus"), job);
        ledger.open_account(
            &StepInfo::new(StepId { pid: job, began: now }, format!("{job}.0"), Some(job)),
            now,
        );
    }
    let (mut surveyor, mut ledger_bytes, mut summary_bytes) =
        (Surveyor::new(root.into()), Vec::new(), Vec::new());
    move || {
        (now, used) = (now + Duration::from_secs(1), used + Energy::from_whole(500));
        ledger.record("xcc", &Reading::whole_node(Value::counter(used)), now, now);
        ledger.cut(now, Some(&surveyor.survey(&RunningJobs::of(&ledger, Default::default()))));
        envelope::encode_into(&mut ledger_bytes, &ledger, [0; 16]);
        envelope::encode_into(&mut summary_bytes, &ledger.summary(now).coarse(), [0; 16]);
        black_box((&ledger_bytes, &summary_bytes));
    }
}

/// The ledger's work for `count` jobs of a shared node that all end within a second, as after a `scancel`.
pub fn ends(count: u32) {
    let mut ledger = Ledger::new(Settings { attribution: Attribution::Share, ..Settings::default() }.rules());
    let at = |micros| Moment::BOOT + Duration::from_micros(micros);
    let steps =
        (0..count).map(|job| StepInfo::new(StepId { pid: job, began: at(0) }, "1.0".into(), Some(job)));
    steps.clone().for_each(|step| _ = ledger.open_account(&step, at(0)));
    for (second, now) in (0..5).map(|second| (second, at(second * 1_000_000))) {
        let reading = Reading::whole_node(Value::counter(Energy::from_whole(500 * (second + 1))));
        ledger.record("xcc", &reading, now, now);
        ledger.cut(now, Some(&[]));
    }
    for (step, now) in steps.zip((4_000_000..).step_by(1_000_000 / count as usize).map(at)) {
        black_box(ledger.statement(step.id, now));
        ledger.close_account(step.id, now);
    }
}

/// All that the estimator does for one reading, with a full history, on a BMC whose watts change each time.
pub fn estimator() -> impl FnMut() {
    let mut estimator = Estimator::new(
        LoadHistory::new(Moment::BOOT),
        Moment::BOOT,
        Default::default(),
        Default::default(),
        true,
        false,
    );
    let load = |second: u32| Parts { cpu: 150.0, gpus: 1500.0 + 1000.0 * (f64::from(second) / 7.0).sin() };
    let mut second = 0;
    let mut read = move || {
        second += 1;
        let now = Moment::BOOT + Duration::from_secs(second.into());
        let model = estimator.model(Parts::default()).unwrap_or_default();
        estimator.history.keep_settled(now);
        estimator.history.push(now, load(second), model.power(load(second)) * Duration::from_secs(1));
        estimator.read_watts(now, Power::from_watts((60.0 + 1.1 * load(second - 1).sum()).round()), None);
        black_box((estimator.learn(), estimator.revise(now, Parts::default())));
    };
    (0..1000).for_each(|_| read());
    read
}

/// A Markdown table of the steps' errors, over eight simulated hours for each kind of node and BMC.
pub fn restless_days() -> String {
    let bmcs = [
        Bmc::watts(5.0, 5.0, 0.0),
        Bmc::watts(1.0, 1.0, 2.0),
        Bmc { step: 8.0, ..Bmc::watts(0.1, 1.0, 0.0) },
        Bmc::watts(1.0, 10.0, 0.0),
        Bmc { step: 36.0, noise: 0.03, ..Bmc::watts(2.0, 5.0, 1.0) },
        Bmc::watts(25.0, 2.0, 4.0),
        Bmc::watts(60.0, 10.0, 0.0),
        Bmc::watts(60.0, 60.0, 0.0),
    ];
    let mut table = String::from(
        "| Window | Refresh | Delay | Step | Noise | Node | Steps | Median | 95% | Worst | Sum | False alarms |\n",
    );
    table += "|--:|--:|--:|--:|--:|---|--:|--:|--:|--:|--:|--:|\n";
    for (seed, (bmc, node)) in (0..).zip(bmcs.into_iter().flat_map(|bmc| [(bmc, "CPUs"), (bmc, "GPUs")])) {
        let day::Errors { steps, median, p95, worst, sum, alarms } =
            day::errors(bmc, node == "GPUs", 480.0, seed);
        let [noise, median, p95, worst, sum] = [bmc.noise, median, p95, worst, sum].map(|part| 100.0 * part);
        let Bmc { window, refresh, delay, step, .. } = bmc;
        table += &format!(
            "| {} s | {refresh} s | {delay} s | {step} W | {noise:.0}% | {node} | {steps} | {median:.1}% | {p95:.1}% | {worst:.0}% | {sum:+.2}% | {alarms} |\n",
            window.unwrap_or_default()
        );
    }
    table
}
