use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Instant;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{BmcFault, Node, wait_until};
use crate::{Running, configure, install_script, ran, read_after, sjoule};

fn meter<'a>(comparison: &'a serde_json::Value, name: &str) -> &'a serde_json::Value {
    comparison["meters"].as_array().unwrap().iter().find(|meter| meter["name"] == name).unwrap()
}

/// Runs `compare` with a command that takes `seconds`, and calls `on_load` when that has begun.
fn compare_while(node: &Node, seconds: u32, on_load: impl FnOnce()) -> serde_json::Value {
    install_script(node, "load", &format!("echo chatter; touch loaded; sleep {seconds}"));
    std::thread::scope(|scope| {
        let compare = scope.spawn(|| ran(node, "compare --json --idle 2 -- load"));
        wait_until("the load begins", || node.path("loaded").exists());
        on_load();
        compare.join().unwrap().json()
    })
}

#[test]
fn every_meter_is_read_idle_and_under_load_and_the_bmc_is_spared() {
    let node = Node::new();
    let (bmc, gpu, began) = (node.add_bmc(200), node.add_gpu(50), Instant::now());
    let comparison = compare_while(&node, 5, || {
        bmc.set_watts(800);
        gpu.set_watts(300);
    });
    for (name, idle, loaded) in [("xcc", 200.0, 800.0), ("dcmi", 200.0, 800.0), ("gpu0", 50.0, 300.0)] {
        for (field, truth) in [("idle_watts", idle), ("loaded_watts", loaded)] {
            let found = meter(&comparison, name)[field].as_f64().unwrap();
            assert!((found / truth - 1.0).abs() < 0.3, "{name} {field}: {comparison}");
        }
    }
    assert_eq!(comparison["selected"], "xcc");
    assert!(bmc.requests().len() as f64 <= 20.0 * began.elapsed().as_secs_f64());
}

#[test]
fn a_meter_that_hangs_is_named_and_the_others_are_still_read() {
    let node = Node::new();
    let (_bmc, gpu) = (node.add_bmc(200), node.add_gpu(50));
    let comparison = compare_while(&node, 6, || gpu.stick());
    assert_eq!(meter(&comparison, "gpu0")["usable"], false, "{comparison}");
    assert_eq!(meter(&comparison, "dcmi")["loaded_watts"], 200);
}

#[test]
fn with_no_meter_that_answers_it_runs_no_load() {
    let node = Node::new();
    node.add_bmc(200).set_fault(BmcFault::Stuck);
    configure(&node, "EnergyIPMITimeout=1");
    install_script(&node, "load", "touch loaded");
    ran(&node, "compare -- load").ended(1, "xcc did not answer");
    assert!(!node.path("loaded").exists());
}

#[test]
fn a_command_that_fails_or_is_missing_is_an_error() {
    let node = Node::new();
    node.add_bmc(200);
    ran(&node, "compare --idle 80000 -- missing").ended(1, "no such program");
    install_script(&node, "broken", "exit 3");
    let ended = ran(&node, "compare --idle 0.5 -- broken");
    ended.ended(1, "the command failed (exit status: 3)");
    ended.ended(1, "too short");
}

#[test]
fn an_interruption_ends_the_load_and_shows_what_was_measured() {
    let node = Node::new();
    node.add_bmc(200);
    install_script(&node, "load", "echo loading; exec sleep 1000");
    for (load, sign) in [("-- load", "loading"), ("--load 1000", "working on all CPUs")] {
        let mut command = sjoule(&node, &format!("compare --idle 0.5 {load}"));
        let mut compare = Running(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
        read_after(compare.0.stderr.as_mut().unwrap(), sign);
        kill(Pid::from_raw(compare.0.id() as i32), Signal::SIGTERM).unwrap();
        read_after(compare.0.stdout.as_mut().unwrap(), "METER");
        assert_eq!(compare.0.wait().unwrap().signal(), Some(Signal::SIGTERM as i32));
    }
}
