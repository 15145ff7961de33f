use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use insta::assert_snapshot;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::slurm::{Daemon, Set, Slurm};
use crate::support::{Node, NvmlStatus, wait_until};
use crate::{Ran, Running, install_script, ran, read_after, sjoule, sjoule_as_nobody};

/// The kind of meters that a node has.
#[derive(Clone, Copy, PartialEq)]
enum Meters {
    /// Steady watts give the same figure however late a reading is, so the figure must be close.
    Watts,
    /// A late reading moves a counter's energy in time, so the figure must only be roughly right.
    Counters,
}

impl Meters {
    /// A node of 400 W with a GPU of 250 W.
    fn add_to(self, node: &Node) {
        let (bmc, gpu) = (node.add_bmc(400), node.add_gpu(250));
        if self == Self::Watts {
            bmc.set("xcc", 0);
            gpu.fail("energy", NvmlStatus::NotSupported);
        }
    }

    /// Runs a sleep of `seconds` under `command`, which is `sjoule run --json`, and checks its figures.
    #[track_caller]
    fn check(self, command: &mut Command, seconds: f64) {
        let ended = Ran::of(command.args(["--", "/bin/sleep", &seconds.to_string()]));
        let summary: Value = serde_json::from_str(&ended.stderr).unwrap_or_else(|_| panic!("{ended}"));
        let elapsed = summary["seconds"].as_f64().unwrap();
        let (source, leeway) = if self == Self::Watts { ("dcmi", 0.15) } else { ("xcc", 1.0) };
        let leeway = f64::min(leeway, elapsed / 2.0);
        assert!(ended.status == Some(0) && elapsed >= seconds && summary["source"] == source, "{ended}");
        for (joules, watts) in [(&summary["joules"], 400.0), (&summary["components"]["gpu0"], 250.0)] {
            let is_near = |joules: f64| (joules / watts - elapsed).abs() <= leeway;
            assert!(joules.as_f64().is_some_and(is_near), "{ended}");
        }
    }
}

/// Users other than root get readings of the GPUs only while a step runs.
fn step_that_holds_the_gpu(slurm: &Slurm, slurmd: &Daemon) -> Daemon {
    let mut step = slurm.slurmstepd(slurmd);
    step.set(Set::StepPtr);
    wait_until("the GPU has a power", || {
        ran(&slurm.node, "top --json").json()["components"][0]["watts"].is_number()
    });
    step
}

#[test]
fn on_an_empty_node_other_users_are_told_if_their_figure_lacks_the_gpus() {
    let slurm = Slurm::new(&["EnergyGPUs=separate"]);
    slurm.node.add_bmc(400);
    slurm.node.add_gpu(250);
    let _slurmd = slurm.slurmd_with_gpus_at(650);
    wait_until("the GPU is released", || {
        let figures = ran(&slurm.node, "top --json").json();
        // The GPU also has no power before it has been read, but then the node's lacks it too.
        figures["watts"].as_f64() > Some(500.0) && figures["components"][0]["watts"].is_null()
    });
    if let Some(mut command) = sjoule_as_nobody(&slurm.node, "run -- /bin/true") {
        let ended = Ran::of(&mut command);
        assert!(ended.stderr.contains("the GPUs were not read") && !ended.stderr.contains("gpu0"), "{ended}");
    }
}

/// An instant shows that the time before the command is not charged.
const CASES: [(Meters, f64); 3] = [(Meters::Watts, 0.02), (Meters::Watts, 2.0), (Meters::Counters, 3.0)];

#[test]
fn a_command_is_measured_without_slurm() {
    for (meters, seconds) in CASES {
        let node = Node::new();
        meters.add_to(&node);
        meters.check(&mut sjoule(&node, "run --json"), seconds);
    }
}

#[test]
fn beside_slurmd_anyone_can_measure_a_command() {
    for (meters, seconds) in CASES {
        let slurm = Slurm::new(&[]);
        meters.add_to(&slurm.node);
        let slurmd = slurm.slurmd_at(400);
        let _step = step_that_holds_the_gpu(&slurm, &slurmd);
        let loads = slurm.node.nvml_loads();
        meters.check(&mut sjoule(&slurm.node, "run --json"), seconds);
        if let Some(mut command) = sjoule_as_nobody(&slurm.node, "run --json") {
            meters.check(&mut command, seconds);
        }
        assert_eq!(slurm.node.nvml_loads(), loads, "only slurmd reads the hardware");
    }
}

#[test]
fn an_instant_between_two_ticks_of_a_counter_is_not_free() {
    let slurm = Slurm::new(&[]);
    slurm.node.add_bmc(4000);
    let check = |mut command: Command| {
        let summary: Value = serde_json::from_str(&Ran::of(command.arg("/bin/true")).stderr).unwrap();
        assert!(summary["joules"].as_f64() > Some(0.0), "{summary}");
    };
    check(sjoule(&slurm.node, "run --json"));
    let _slurmd = slurm.slurmd_at(4000);
    wait_until("slurmd publishes a power", || ran(&slurm.node, "top --json").json()["watts"].is_number());
    check(sjoule(&slurm.node, "run --json"));
    sjoule_as_nobody(&slurm.node, "run --json").into_iter().for_each(check);
}

#[test]
fn the_command_keeps_stdout_and_its_exit_status() {
    let node = Node::new();
    node.add_bmc(400);
    node.add_gpu(250);
    install_script(&node, "work", "echo \"$@\"; sleep 0.2; exit 7");
    let filters = vec![(r" +\d+\.\d+ ([JWs])", " [n] $1"), (r"(?m)^.*estimated.*\n", ""), (" +", " ")];
    insta::with_settings!({filters => filters}, { assert_snapshot!("summary", ran(&node, "run work --json -o")) });

    let ended = ran(&node, "run --json --output out.json -- work");
    assert_eq!((ended.status, ended.stderr.as_str()), (Some(7), ""));
    assert_eq!(
        serde_json::from_slice::<Value>(&fs::read(node.path("out.json")).unwrap()).unwrap()["source"],
        "xcc"
    );
}

#[test]
fn a_command_that_cannot_run_has_the_shells_status() {
    let node = Node::new();
    node.add_bmc(400);
    ran(&node, "run -- missing").ended(127, "cannot run missing");
    ran(&node, "run -- ./lib").ended(126, "cannot run ./lib");
    ran(&node, "run --output no/file -- /bin/mkdir made").ended(1, "cannot write no/file");
    assert!(!node.path("made").exists());
}

#[test]
fn without_a_meter_the_command_runs_and_its_energy_is_unknown() {
    let ended = ran(&Node::new(), "run --json -- /bin/echo done");
    ended.ended(0, "the energy is unknown");
    assert!(ended.stdout == "done\n" && ended.stderr.contains("\"joules\": null"), "{ended}");
}

#[test]
fn a_signal_reaches_the_command_and_its_exit_status_is_passed_on() {
    let node = Node::new();
    node.add_bmc(400);
    install_script(&node, "tidy", "trap 'exit 9' USR1; echo ready; while :; do sleep 0.1; done");
    install_script(&node, "plain", "echo ready; exec sleep 600");
    for (program, signal, expected) in
        [("tidy", Signal::SIGUSR1, (Some(9), None)), ("plain", Signal::SIGTERM, (None, Some(15)))]
    {
        let mut running = Running(
            sjoule(&node, "run --output out --").arg(program).stdout(Stdio::piped()).spawn().unwrap(),
        );
        read_after(running.0.stdout.take().unwrap(), "ready");
        running.signal(signal);
        let status = running.0.wait().unwrap();
        assert_eq!((status.code(), status.signal()), expected);
        assert!(fs::read_to_string(node.path("out")).unwrap().contains("node, by xcc"));
    }
}
