use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Instant;

use nix::sys::signal::Signal;

use crate::support::{Bmc, BmcFault, Node, wait_until};
use crate::{Running, configure, install_script, ran, read_after, sjoule};

fn meter<'a>(comparison: &'a serde_json::Value, name: &str) -> &'a serde_json::Value {
    comparison["meters"].as_array().unwrap().iter().find(|meter| meter["name"] == name).unwrap()
}

/// Runs `compare`, and calls `on_load` when its load has begun. The load lasts until `bmc` has had twice as many
/// requests as before, and 60 more. Those take over 4 s, and a slow machine makes the load longer.
fn compare_while(node: &Node, bmc: &Bmc, on_load: impl FnOnce()) -> serde_json::Value {
    install_script(node, "load", "echo chatter; touch loaded; while [ -e loaded ]; do sleep 0.1; done");
    let output = File::create(node.path("comparison.json")).unwrap();
    let mut command = sjoule(node, "compare --json --idle 3 -- load");
    let mut compare = Running(command.stdout(output).stderr(Stdio::null()).spawn().unwrap());
    wait_until("the load begins", || node.path("loaded").exists());
    on_load();
    let before = bmc.requests().len();
    wait_until("the meters have been read under load", || bmc.requests().len() >= 2 * before + 60);
    fs::remove_file(node.path("loaded")).unwrap();
    compare.0.wait().unwrap();
    serde_json::from_slice(&fs::read(node.path("comparison.json")).unwrap()).unwrap()
}

#[test]
fn every_meter_is_read_idle_and_under_load_and_the_bmc_gets_at_most_20_requests_a_second() {
    let node = Node::new();
    let (bmc, gpu, began) = (node.add_bmc(200), node.add_gpu(50), Instant::now());
    let comparison = compare_while(&node, &bmc, || {
        bmc.set_watts(1000);
        gpu.set_watts(300);
    });
    let levels = |name| ["idle_watts", "loaded_watts"].map(|field| meter(&comparison, name)[field].as_u64());
    assert_eq!(levels("dcmi"), [Some(200), Some(1000)], "{comparison}");
    // A counter's level depends on when its readings arrive. The unit tests check it exactly.
    for (name, truths) in [("xcc", [200, 1000]), ("gpu0", [50, 300])] {
        for (level, truth) in levels(name).into_iter().zip(truths) {
            assert!(
                level.is_some_and(|level| (truth / 2..truth * 2).contains(&level)),
                "{name}: {comparison}"
            );
        }
    }
    assert_eq!(comparison["selected"], "xcc");
    assert!(bmc.requests().len() as f64 <= 20.0 * began.elapsed().as_secs_f64());
}

#[test]
fn a_meter_that_hangs_is_named_and_the_others_are_still_read() {
    let node = Node::new();
    let (bmc, gpu) = (node.add_bmc(200), node.add_gpu(50));
    let comparison = compare_while(&node, &bmc, || {
        gpu.stick();
        wait_until("a read of the GPU hangs", || gpu.stuck_calls() > 0);
    });
    let gpu = meter(&comparison, "gpu0");
    let is_named = ["hung", "failing"].iter().any(|flaw| gpu["flaws"][0]["flaw"] == *flaw);
    assert!(is_named && gpu["usable"] == false, "{comparison}");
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
        compare.signal(Signal::SIGTERM);
        read_after(compare.0.stdout.as_mut().unwrap(), "METER");
        assert_eq!(compare.0.wait().unwrap().signal(), Some(Signal::SIGTERM as i32));
    }
}
