//! Drives the stand-in daemons of `daemon.c`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::support::procfs::CpuWaits;
use crate::support::{CBuild, Node, PATIENCE, plugin, repository, wait_until};

/// The longest that a call or a daemon's exit may take, not counting its waits for a CPU. The plugin promises 250 ms
/// and 1 s. If it waited for a meter that hangs, that would take 10 s or more.
const CALL_LIMIT: Duration = Duration::from_secs(8);

/// A release of Slurm: its version, and the series that `slurm_api_version` gives.
#[derive(Clone, Copy, Debug)]
pub struct Release(pub [u32; 3], pub u32);

impl Release {
    /// The oldest and the newest of each layout of `acct_gather_energy_t`.
    pub const EDGES: [Self; 6] = [
        Self([20, 11, 0], 36),
        Self([24, 5, 8], 41),
        Self([24, 11, 0], 42),
        Self([24, 11, 3], 42),
        Self([24, 11, 4], 42),
        Self::NEWEST,
    ];
    pub const NEWEST: Self = Self([26, 11, 0], 46);

    fn library(self, name: &str, source: &str) -> PathBuf {
        let Self([major, minor, micro], series) = self;
        CBuild::library(name, &[source])
            .flag(format!("-DSLURM_VERSION={}", major << 16 | minor << 8 | micro))
            .flag(format!("-DSLURM_RELEASE=\"{major}.{minor:02}.{micro}\""))
            .flag(format!("-DSLURM_SERIES={series}"))
            .compile()
    }

    fn libslurm(self) -> PathBuf {
        self.library("libslurmfull.so", "tests/harness/libslurm.c")
    }

    pub fn stock_plugin(self) -> PathBuf {
        self.library("auth_munge.so", "tests/harness/stock_plugin.c")
    }
}

/// The types of `get_data`.
#[derive(Clone, Copy, Debug)]
pub enum Get {
    JoulesTask = 0,
    Struct = 1,
    LastPoll = 4,
    SensorCount = 5,
    NodeEnergy = 6,
    NodeEnergyUp = 7,
}

/// The types of `set_data`.
#[derive(Clone, Copy, Debug)]
pub enum Set {
    Reconfig = 2,
    Profile = 3,
    StepPtr = 8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Slurmd,
    Slurmstepd,
    Slurmctld,
    /// Any other program that loads the plugin, such as sh5util.
    Client,
}

/// Slurm's value for unknown watts.
pub const NO_VAL: u64 = 0xffff_fffe;

/// What a get wrote into `acct_gather_energy_t`.
#[derive(Debug)]
pub struct Energy {
    pub joules: u64,
    pub watts: u64,
    pub average_watts: u64,
    pub poll_time: u64,
}

/// A node with a release of Slurm and the plugin installed.
pub struct Slurm {
    pub node: Node,
    /// The lines of acct_gather.conf.
    pub conf: Vec<String>,
    pub plugin: PathBuf,
    pub under_valgrind: bool,
    /// If not, a step can get its energy only from slurmd.
    pub steps_see_meters: bool,
    /// The daemons that have been started.
    pids: Arc<Mutex<Vec<(Role, Pid)>>>,
}

impl Slurm {
    pub fn new(conf: &[&str]) -> Self {
        Self::of_release(Release::NEWEST, conf)
    }

    pub fn of_release(release: Release, conf: &[&str]) -> Self {
        let node = Node::new();
        fs::copy(release.libslurm(), node.path("lib/libslurmfull.so")).unwrap();
        fs::copy(release.stock_plugin(), node.path("lib/auth_munge.so")).unwrap();
        let state = format!("EnergyStateDir={}", node.path("state").display());
        let conf = conf.iter().map(|line| line.to_string()).chain([state]).collect();
        Self {
            node,
            conf,
            plugin: plugin(),
            under_valgrind: false,
            steps_see_meters: true,
            pids: Arc::default(),
        }
    }

    /// Starts a daemon that has not loaded the plugin yet.
    pub fn spawn(&self, role: Role, arguments: &[&str]) -> Daemon {
        let number = self.pids.lock().unwrap().len() + 1;
        let (name, symbol) = match role {
            Role::Slurmd => ("slurmd", "slurmd_req"),
            Role::Slurmstepd => ("slurmstepd", "stepd_cleanup"),
            Role::Slurmctld => ("slurmctld", "slurmctld_config"),
            Role::Client => ("sh5util", "no_daemon"),
        };
        let program = CBuild::program(name, &["tests/harness/daemon.c"])
            .flag(format!("-DDAEMON_SYMBOL={symbol}"))
            .flag("-rdynamic")
            .flag(Release::NEWEST.libslurm().display().to_string())
            .compile();
        let mut command =
            self.node.command(if self.under_valgrind { Path::new("valgrind") } else { &program });
        if self.under_valgrind {
            let suppressions = repository().join("tests/harness/valgrind.supp");
            command.args(["--quiet", "--error-exitcode=99", "--leak-check=full", "--num-callers=40"]);
            command
                .args(["--show-leak-kinds=definite,indirect", "--errors-for-leak-kinds=definite,indirect"]);
            // Optimised code may compare the value of a `None` and then discard the result, which valgrind reports.
            if !cfg!(debug_assertions) || std::env::var_os("SJOULE_TEST_BUILD").is_some() {
                command.arg("--undef-value-errors=no");
            }
            command.arg(format!("--suppressions={}", suppressions.display())).arg(&program);
        } else if role == Role::Slurmstepd {
            command.arg0(format!("slurmstepd: [{number}.0]"));
        }
        if role == Role::Slurmstepd && !self.steps_see_meters {
            command.env("STAND_IN_NODE", self.node.path("no hardware"));
        }
        let log = self.node.path(&format!("{name}-{number}.log"));
        let stderr = File::options().create(true).append(true).open(&log).unwrap();
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr);
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));

        let (sender, answers) = mpsc::channel();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        thread::spawn(move || stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let (pids, limit) = (self.pids.clone(), if self.under_valgrind { PATIENCE } else { CALL_LIMIT });
        let mut daemon =
            Daemon { child, answers, log, pids, limit, table: Vec::new(), own_threads: Vec::new() };
        self.pids.lock().unwrap().push((role, daemon.pid()));
        daemon.call("ping");
        daemon.own_threads = daemon.proc_entries("task");
        daemon
    }

    /// Makes `daemon` load the plugin and read acct_gather.conf.
    pub fn load_into(&self, daemon: &mut Daemon) {
        daemon.load(&self.plugin);
        daemon.configure(&self.conf);
    }

    /// What a reconfigure does in a daemon that does not execute itself again.
    pub fn reload(&self, daemon: &mut Daemon) {
        daemon.unload();
        self.load_into(daemon);
    }

    pub fn start(&self, role: Role) -> Daemon {
        let mut daemon = self.spawn(role, &[]);
        self.load_into(&mut daemon);
        daemon
    }

    /// Starts slurmd, and waits until it shows about `watts`.
    #[track_caller]
    pub fn slurmd_at(&self, watts: u64) -> Daemon {
        let mut slurmd = self.start(Role::Slurmd);
        slurmd.await_watts(watts);
        slurmd
    }

    /// The same, for watts that include those of a GPU. A step runs for as long as it waits.
    #[track_caller]
    pub fn slurmd_with_gpus_at(&self, watts: u64) -> Daemon {
        let (slurmd, slurmstepd) = self.busy_slurmd_at(watts);
        slurmstepd.stop();
        slurmd
    }

    /// The same, but the step goes on. Returns slurmd and slurmstepd.
    #[track_caller]
    pub fn busy_slurmd_at(&self, watts: u64) -> (Daemon, Daemon) {
        let mut slurmd = self.start(Role::Slurmd);
        let slurmstepd = self.keep_busy(&mut slurmd, watts);
        (slurmd, slurmstepd)
    }

    /// Begins a step, because slurmd keeps the GPUs open only while one runs. Waits until slurmd shows about `watts`.
    #[track_caller]
    pub fn keep_busy(&self, slurmd: &mut Daemon, watts: u64) -> Daemon {
        let mut slurmstepd = self.slurmstepd(slurmd);
        slurmstepd.set(Set::StepPtr);
        wait_until(&format!("a step runs at {watts} W"), || {
            slurmstepd.energy(Get::NodeEnergyUp).joules > 0 && slurmd.shows_watts(watts)
        });
        // Those watts may be from before the step, and slurmd may have closed NVML since.
        let gpu_readings = || slurmd.log().matches(": read GPU-").count();
        let before = gpu_readings();
        wait_until("a GPU is read for the step", || gpu_readings() > before);
        slurmstepd
    }

    /// Starts a slurmstepd whose step has not begun. It is configured twice, as from Slurm 23.02.
    pub fn slurmstepd(&self, slurmd: &Daemon) -> Daemon {
        let mut slurmstepd = self.start(Role::Slurmstepd);
        slurmstepd.configure(&slurmd.table);
        slurmstepd
    }
}

/// A running stand-in daemon.
pub struct Daemon {
    child: Child,
    answers: Receiver<String>,
    log: PathBuf,
    /// All daemons of its node.
    pids: Arc<Mutex<Vec<(Role, Pid)>>>,
    /// The longest that a call may take.
    limit: Duration,
    /// The threads that it had before it loaded the plugin. An emulator adds one.
    own_threads: Vec<PathBuf>,
    /// The configuration as the plugin left it.
    pub table: Vec<String>,
}

impl Daemon {
    /// Runs one of `daemon.c`'s commands. A call that blocks or crashes fails the test.
    #[track_caller]
    pub fn call(&mut self, command: &str) -> String {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
        let (asked, answer) = (Instant::now(), self.answers.recv_timeout(PATIENCE));
        assert!(
            answer.is_ok() && !self.has_blocked(asked),
            "`{command}` gave {answer:?} in {:?}",
            asked.elapsed()
        );
        answer.unwrap()
    }

    fn has_blocked(&self, since: Instant) -> bool {
        let took = since.elapsed();
        took > self.limit && took > self.limit + self.cpu_waits().since(&CpuWaits::default())
    }

    /// Its own, and those of its node's slurmds.
    pub fn cpu_waits(&self) -> CpuWaits {
        let mut pids = self.pids.lock().unwrap().clone();
        pids.retain(|&(role, pid)| role == Role::Slurmd || pid == self.pid());
        CpuWaits::of(&pids.into_iter().map(|(_, pid)| pid).collect::<Vec<_>>())
    }

    #[track_caller]
    pub fn list(&mut self, command: &str) -> Vec<String> {
        self.call(command).split_terminator('\t').map(str::to_owned).collect()
    }

    pub fn try_load(&mut self, plugin: &Path) -> String {
        self.call(&format!("load {}", plugin.display()))
    }

    #[track_caller]
    pub fn load(&mut self, plugin: &Path) {
        let answer = self.try_load(plugin);
        assert!(answer.starts_with("acct_gather_energy/"), "{answer}");
    }

    #[track_caller]
    pub fn unload(&mut self) {
        self.call("fini");
        self.call("unload");
    }

    pub fn configure(&mut self, conf: &[String]) {
        self.call("conf_options");
        for line in conf {
            self.call(&format!("conf_line {line}"));
        }
        self.table = self.list("conf_set");
    }

    /// The numbers that a successful get wrote.
    #[track_caller]
    pub fn get(&mut self, what: Get) -> Vec<u64> {
        let answer = self.call(&format!("get {}", what as u8));
        let fields = answer.strip_prefix("0 ").unwrap_or_else(|| panic!("{what:?} failed: {answer}"));
        // The daemon's rubbish, as a u16, a u32, a u64 and an i64.
        let unwritten = ["42405", "2779096485", "11936128518282651045", "-6510615555426900571"];
        let rubbish = if matches!(what, Get::SensorCount) { &unwritten[..1] } else { &unwritten[1..] };
        assert!(
            !fields.split(' ').any(|field| rubbish.contains(&field)),
            "{what:?} skipped a field: {fields}"
        );
        fields.split(' ').map(|field| field.parse().unwrap()).collect()
    }

    #[track_caller]
    pub fn energy(&mut self, what: Get) -> Energy {
        let fields = self.get(what);
        Energy { joules: fields[0], watts: fields[1], average_watts: fields[2], poll_time: fields[3] }
    }

    #[track_caller]
    pub fn set(&mut self, what: Set) {
        assert_eq!(self.call(&format!("set {}", what as u8)), "0", "{what:?}");
    }

    /// Polls once, as `AcctGatherNodeFreq` makes slurmd do. True if the node's power is within 5% of `watts`.
    #[track_caller]
    pub fn shows_watts(&mut self, watts: u64) -> bool {
        self.call("update");
        self.energy(Get::NodeEnergyUp).watts.abs_diff(watts) <= watts / 20
    }

    #[track_caller]
    pub fn await_watts(&mut self, watts: u64) {
        wait_until(&format!("slurmd shows {watts} W"), || self.shows_watts(watts));
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// The log's lines of one level.
    pub fn logged(&self, level: &str) -> Vec<String> {
        let prefix = format!("{level}: ");
        self.log().lines().filter_map(|line| line.strip_prefix(&prefix)).map(str::to_owned).collect()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().try_into().unwrap())
    }

    /// The entries of a folder under `/proc/PID`.
    pub fn proc_entries(&self, folder: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(format!("/proc/{}/{folder}", self.child.id())).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    /// The `/proc` folders of the threads besides the daemon's own.
    pub fn plugin_threads(&self) -> Vec<PathBuf> {
        self.proc_entries("task").into_iter().filter(|task| !self.own_threads.contains(task)).collect()
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Ends as Slurm's daemons do, and checks that nothing went wrong on the way.
    #[track_caller]
    pub fn stop(mut self) {
        self.unload();
        drop(self.child.stdin.take());
        let began = Instant::now();
        wait_until("the daemon exits", || {
            self.child.try_wait().unwrap().is_some() || self.has_blocked(began)
        });
        assert!(
            self.child.try_wait().unwrap().is_some_and(|status| status.success()),
            "it hangs, or has failed"
        );
        let levels = ["error", "info", "debug", "debug2", "table", "row"];
        for line in self.log().lines() {
            let level = line.split_once(": ").map_or("", |(level, _)| level);
            assert!(levels.contains(&level) && !line.contains("panic"), "in the log: {line}");
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.log();
            let (readings, rest): (Vec<&str>, Vec<&str>) =
                log.lines().partition(|line| line.starts_with("debug2"));
            let last_readings = &readings[readings.len().saturating_sub(5)..];
            eprintln!("--- {}\n{}\n{}", self.log.display(), rest.join("\n"), last_readings.join("\n"));
        }
        self.kill();
    }
}
