//! The built plugin, loaded and called by C programs that stand in for Slurm's daemons.

#![allow(clippy::unwrap_used)]

mod abi;
mod calls;
mod faults;
mod gpus;
mod loading;
mod node_file;
mod nvml_process;
mod slurm;
mod step;
#[path = "../support/mod.rs"]
mod support;

use std::time::{Instant, SystemTime};
use std::{fs, thread};

use slurm::{Daemon, Get, NO_VAL, Release, Role, Set, Slurm};
use step::{Step, use_energy};
use support::{BmcFault, NvmlStatus, wait_until};

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn errors_with(daemon: &Daemon, text: &str) -> usize {
    daemon.logged("error").iter().filter(|line| line.contains(text)).count()
}
