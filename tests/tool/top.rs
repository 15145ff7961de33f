use std::fs::File;
use std::io::{Read, Write};

use nix::pty::{Winsize, openpty};
use nix::sys::signal::Signal;
use nix::sys::termios::tcgetattr;

use crate::slurm::{Get, Set, Slurm};
use crate::support::{Node, wait_until};
use crate::{Ran, Running, SJOULE, prepared, ran};

#[test]
fn it_draws_in_a_terminal_and_leaves_it_as_it_was() {
    let node = Node::new();
    node.add_bmc(400);
    node.add_gpu(250);
    for by_key in [true, false] {
        let pty = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        let before = tcgetattr(&pty.slave).unwrap();
        // In a session of its own, so that it cannot reach the terminal of whoever runs the tests.
        let mut command = prepared(node.command("/usr/bin/setsid"), &node, "--ctty");
        command
            .args([SJOULE, "top"])
            .stdin(pty.slave.try_clone().unwrap())
            .stdout(pty.slave.try_clone().unwrap());
        let mut top = Running(command.spawn().unwrap());

        let (mut terminal, mut drawn) = (File::from(pty.master), Vec::new());
        nix::fcntl::fcntl(&terminal, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
        let mut await_text = |terminal: &mut File, text: &str| {
            wait_until(&format!("top prints {text:?}"), || {
                let _ = terminal.read_to_end(&mut drawn);
                String::from_utf8_lossy(&drawn).contains(text)
            });
        };
        await_text(&mut terminal, "gpu0");
        await_text(&mut terminal, "█");
        if by_key {
            terminal.write_all(b"q").unwrap();
        } else {
            top.signal(Signal::SIGTERM);
        }
        await_text(&mut terminal, "\x1b[?1049l");
        assert!(top.0.wait().unwrap().success());
        assert_eq!(tcgetattr(&pty.slave).unwrap(), before);
    }
}

#[test]
fn in_a_pipe_it_prints_each_jobs_share_once() {
    let slurm = Slurm::new(&["EnergyAttribution=share", "EnergyIdleWatts=100"]);
    slurm.node.add_bmc(400);
    let slurmd = slurm.slurmd_at(400);
    let mut step = slurm.slurmstepd(&slurmd);
    step.set(Set::StepPtr);
    wait_until("the job has been charged", || {
        step.get(Get::NodeEnergyUp);
        ran(&slurm.node, "top --json").json()["jobs"][0]["joules"].as_f64() > Some(0.0)
    });
    let figures = ran(&slurm.node, "top --json").json();
    assert_eq!((&figures["jobs"][0]["name"], &figures["steps"][0]["name"]), (&"2".into(), &"2.0".into()));
    let [node, job, no_job] =
        [&figures["joules"], &figures["jobs"][0]["joules"], &figures["unattributed_joules"]]
            .map(|joules| joules.as_f64().unwrap());
    assert!(job > 0.0 && no_job > 0.0 && job + no_job <= node + 2.0, "{figures}");

    let table = ran(&slurm.node, "top").stdout;
    let names: Vec<_> = table.lines().skip(2).filter_map(|line| line.split("  ").next()).collect();
    assert_eq!(names, ["no job", "job 2", "2.0"]);
}

#[test]
fn on_a_login_node_it_points_to_job_and_does_not_ask_for_root() {
    let node = Node::new();
    let shown = Ran::of(&mut crate::sjoule_unprivileged(&node, "top"));
    shown.ended(1, "no meter can be read; `sjoule probe` says why");
    assert!(shown.stderr.contains("`sjoule job ID`") && !shown.stderr.contains("root"), "{shown}");
}
