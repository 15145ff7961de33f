//! Runs the built `sjoule` command on stand-in hardware, as its users do.

// A failed helper should fail its test.
#![allow(clippy::unwrap_used)]

mod conventions;
mod gpus;
mod report;
#[path = "../support/mod.rs"]
mod support;
mod units;

use std::fmt;
use std::process::Command;

use support::Node;

const SJOULE: &str = env!("CARGO_BIN_EXE_sjoule");

/// `sjoule` with the words of `arguments`, in the node's folder and blind to any Slurm on this machine.
fn sjoule(node: &Node, arguments: &str) -> Command {
    let mut command = node.command(SJOULE);
    command.args(arguments.split_whitespace()).current_dir(node.path(""));
    command.env("SLURM_CONF", "etc/slurm.conf").env("PATH", node.path("bin"));
    command.env_remove("NO_COLOR").env_remove("CLICOLOR_FORCE");
    command
}

/// Runs `sjoule` with the words of `arguments` to its end.
fn ran(node: &Node, arguments: &str) -> Ran {
    Ran::of(&mut sjoule(node, arguments))
}

/// Puts a shell script on the node's PATH.
fn install_script(node: &Node, name: &str, body: &str) {
    // Written by another process: a file that one of our threads has open while another forks cannot be run.
    let draft = node.write(&format!("drafts/{name}"), format!("#!/bin/sh\nPATH=/usr/bin:/bin\n{body}\n"));
    let status = Command::new("install").arg("-D").arg(draft).arg(node.path("bin").join(name)).status();
    assert!(status.unwrap().success());
}

/// All that a command left behind. It shows as a snapshot holds it.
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
