use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use insta::assert_snapshot;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::slurm::{Daemon, Set, Slurm};
use crate::support::{Node, wait_until};
use crate::{Ran, Running, install_script, ran, read_after, sjoule, sjoule_as_nobody};

/// How far a busy machine may part a reading from its time.
const LEEWAY_SECONDS: f64 = 0.5;

/// Runs a sleep under `command`, which is `sjoule run --json`, on a node of 400 W with a GPU of 250 W.
#[track_caller]
fn measures_the_node(command: &mut Command) {
    let ended = Ran::of(command.args(["--", "/bin/sleep", "3"]));
    let summary: Value = serde_json::from_str(&ended.stderr).unwrap_or_else(|_| panic!("{ended}"));
    let seconds = summary["seconds"].as_f64().unwrap();
    assert!(ended.status == Some(0) && seconds >= 3.0 && summary["source"] == "xcc", "{ended}");
    for (joules, watts) in [(&summary["joules"], 400.0), (&summary["components"]["gpu0"], 250.0)] {
        assert!((joules.as_f64().unwrap() / watts - seconds).abs() < LEEWAY_SECONDS, "{ended}");
    }
}

/// Other users than root get readings of the GPUs only while a step runs.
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
    let _slurmd = slurm.slurmd_at(650);
    wait_until("the GPU is released", || {
        ran(&slurm.node, "top --json").json()["components"][0]["watts"].is_null()
    });
    if let Some(mut command) = sjoule_as_nobody(&slurm.node, "run -- /bin/true") {
        let ended = Ran::of(&mut command);
        assert!(ended.stderr.contains("the GPUs were not read") && !ended.stderr.contains("gpu0"), "{ended}");
    }
}

#[test]
fn a_command_is_measured_without_slurm() {
    let node = Node::new();
    node.add_bmc(400);
    node.add_gpu(250);
    measures_the_node(&mut sjoule(&node, "run --json"));
}

#[test]
fn beside_slurmd_anyone_can_measure_a_command() {
    let slurm = Slurm::new(&[]);
    slurm.node.add_bmc(400);
    slurm.node.add_gpu(250);
    let slurmd = slurm.slurmd_at(400);
    let _step = step_that_holds_the_gpu(&slurm, &slurmd);
    let loads = slurm.node.nvml_loads();
    measures_the_node(&mut sjoule(&slurm.node, "run --json"));
    if let Some(mut command) = sjoule_as_nobody(&slurm.node, "run --json") {
        measures_the_node(&mut command);
    }
    assert_eq!(slurm.node.nvml_loads(), loads, "only slurmd reads the hardware");
}

#[test]
fn an_instant_is_neither_free_nor_charged_for_the_time_before_it() {
    let slurm = Slurm::new(&[]);
    slurm.node.add_bmc(4000);
    slurm.node.add_gpu(600);
    let check = |command: &mut Command| {
        let summary: Value = serde_json::from_str(&Ran::of(command.arg("/bin/true")).stderr).unwrap();
        let seconds = summary["seconds"].as_f64().unwrap();
        let gpu_seconds = summary["components"]["gpu0"].as_f64().unwrap() / 600.0;
        assert!(
            summary["joules"].as_f64() > Some(0.0) && gpu_seconds < seconds + LEEWAY_SECONDS,
            "{summary}"
        );
    };
    check(&mut sjoule(&slurm.node, "run --json"));
    let slurmd = slurm.slurmd_at(4000);
    let _step = step_that_holds_the_gpu(&slurm, &slurmd);
    check(&mut sjoule(&slurm.node, "run --json"));
    if let Some(mut command) = sjoule_as_nobody(&slurm.node, "run --json") {
        std::thread::sleep(std::time::Duration::from_secs(2));
        check(&mut command);
    }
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
fn a_signal_reaches_the_command_and_its_fate_is_passed_on() {
    let node = Node::new();
    node.add_bmc(400);
    install_script(&node, "tidy", "trap 'exit 9' USR1; echo ready; while :; do sleep 0.1; done");
    install_script(&node, "plain", "echo ready; exec sleep 600");
    for (program, signal, fate) in
        [("tidy", Signal::SIGUSR1, (Some(9), None)), ("plain", Signal::SIGTERM, (None, Some(15)))]
    {
        let mut running = Running(
            sjoule(&node, "run --output out --").arg(program).stdout(Stdio::piped()).spawn().unwrap(),
        );
        read_after(running.0.stdout.take().unwrap(), "ready");
        kill(Pid::from_raw(running.0.id() as i32), signal).unwrap();
        let status = running.0.wait().unwrap();
        assert_eq!((status.code(), status.signal()), fate);
        assert!(fs::read_to_string(node.path("out")).unwrap().contains("node, by xcc"));
    }
}
