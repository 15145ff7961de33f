//! Runs the built `sjoule` command on stand-in hardware, as its users do.

// A failed helper should fail its test.
#![allow(clippy::unwrap_used)]

mod bills;
mod budget;
mod compare;
mod conventions;
mod doctor;
mod gpus;
mod install;
mod job;
mod limits;
mod mark;
mod metrics;
mod monitoring;
mod nodes;
mod office;
mod power_restore;
mod probe;
mod receipts;
mod replay;
mod report;
mod run;
mod savings;
#[allow(dead_code, reason = "the harness uses what these tests do not")]
#[path = "../harness/slurm.rs"]
mod slurm;
#[path = "../support/mod.rs"]
mod support;
mod top;
mod trace;
mod units;

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use support::Node;

const SJOULE: &str = env!("CARGO_BIN_EXE_sjoule");

/// `sjoule` with the words of `arguments`, in the node's folder. It finds no Slurm that this machine has.
fn sjoule(node: &Node, arguments: &str) -> Command {
    prepared(node.command(SJOULE), node, arguments)
}

/// The same for a user other than root: nobody, if the tests run as root, and else their own user.
fn sjoule_unprivileged(node: &Node, arguments: &str) -> Command {
    sjoule_as_nobody(node, arguments).unwrap_or_else(|| sjoule(node, arguments))
}

/// The same for a user with no rights, if the tests run as root and so can become one.
fn sjoule_as_nobody(node: &Node, arguments: &str) -> Option<Command> {
    const NOBODY: u32 = 65534;
    nix::unistd::geteuid().is_root().then(|| {
        // That user may be unable to reach the checkout.
        let mut command = node.command(install(node, SJOULE.as_ref(), "sjoule"));
        command.uid(NOBODY).gid(NOBODY);
        prepared(command, node, arguments)
    })
}

fn prepared(mut command: Command, node: &Node, arguments: &str) -> Command {
    if !node.path("etc/acct_gather.conf").exists() {
        configure(node, "");
    }
    command.args(arguments.split_whitespace()).current_dir(node.path(""));
    command.env("SLURM_CONF", "etc/slurm.conf").env("PATH", node.path("bin"));
    command.env_remove("NO_COLOR").env_remove("CLICOLOR_FORCE");
    command
}

/// Runs `sjoule` with the words of `arguments` to its end.
fn ran(node: &Node, arguments: &str) -> Ran {
    Ran::of(&mut sjoule(node, arguments))
}

/// What `sjoule` prints on a terminal of 80 columns. No line may be longer.
#[track_caller]
fn on_terminal(node: &Node, arguments: &str) -> String {
    let pty = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    // In a session of its own, so that it cannot reach the terminal of whoever runs the tests.
    let mut command = prepared(node.command("/usr/bin/setsid"), node, "--ctty");
    command.arg(SJOULE).args(arguments.split_whitespace()).env("NO_COLOR", "1").env("TZ", "UTC0");
    command.stdin(pty.slave.try_clone().unwrap()).stdout(pty.slave).stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    drop(command);
    let mut shown = Vec::new();
    // A terminal ends with an error when its other side is closed.
    let _ = File::from(pty.master).read_to_end(&mut shown);
    let shown = String::from_utf8(shown).unwrap().replace("\r\n", "\n");
    assert!(
        child.wait().unwrap().success() && shown.lines().all(|line| line.chars().count() <= 80),
        "{shown}"
    );
    shown
}

/// Writes acct_gather.conf: `lines`, and the state folder that a stand-in slurmd on this node uses.
fn configure(node: &Node, lines: &str) {
    node.write("etc/acct_gather.conf", format!("{lines}\nEnergyStateDir={}\n", node.path("state").display()));
}

/// Puts a copy of `program` on the node's PATH.
fn install(node: &Node, program: &Path, name: &str) -> PathBuf {
    // Written by another process: a file that one of our threads has open while another forks cannot be run.
    let installed = node.path("bin").join(name);
    assert!(Command::new("install").arg("-CD").arg(program).arg(&installed).status().unwrap().success());
    installed
}

fn install_script(node: &Node, name: &str, body: &str) {
    let draft = node.write(&format!("drafts/{name}"), format!("#!/bin/sh\nPATH=/usr/bin:/bin\n{body}\n"));
    install(node, &draft, name);
}

/// A command that runs beside the test, and is killed if the test ends first.
struct Running(Child);

impl Running {
    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `test` while the node has a RAPL package that counts 100 W.
fn with_rapl(node: &Node, test: impl FnOnce() + Send) {
    let write =
        |name: &str, text: &str| node.write(&format!("/sys/class/powercap/intel-rapl:0/{name}"), text);
    write("name", "package-0\n");
    write("max_energy_range_uj", "262143328850\n");
    let counter = File::options().write(true).open(write("energy_uj", "100000000000\n")).unwrap();
    let began = Instant::now();
    std::thread::scope(|scope| {
        let test = scope.spawn(test);
        while !test.is_finished() {
            let microjoules = 100_000_000_000 + 100 * began.elapsed().as_micros();
            counter.write_all_at(microjoules.to_string().as_bytes(), 0).unwrap();
            std::thread::sleep(Duration::from_millis(20));
        }
    });
}

/// The rest of the first line of `stream` that has `text`.
#[track_caller]
fn read_after(stream: impl Read, text: &str) -> String {
    let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
    lines.find_map(|line| Some(line.split_once(text)?.1.to_owned())).unwrap()
}

/// A command's exit status and output. `Display` gives the form for snapshots.
#[derive(Debug, PartialEq)]
struct Ran {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Ran {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self}"))
    }

    /// Asserts the exit status, and that stdout or stderr has `text`.
    #[track_caller]
    fn ended(&self, status: i32, text: &str) {
        let says_it = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(self.status == Some(status) && says_it, "expected status {status} and {text:?}:\n{self}");
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.stdout)?;
        self.stderr.lines().try_for_each(|line| writeln!(formatter, "[stderr] {line}"))?;
        write!(formatter, "[status] {}", self.status.unwrap_or(-1))
    }
}
