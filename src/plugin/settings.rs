//! slurmd's settings: acct_gather.conf, and /etc/sjoule.conf over it once that has been read.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use sjoule_node::config::syntax::Conf;
use sjoule_node::config::{Settings, handover, node_file};
use sjoule_node::os;
use sjoule_node::slurm::identity::node_name;

use super::{Host, Table};

/// Most of the 250 ms for which Slurm may be kept waiting.
pub const READ_TIMEOUT: Duration = Duration::from_millis(200);

/// The node's file, while its file system has not answered.
pub struct Pending {
    settings: Settings,
    read: Receiver<io::Result<Conf>>,
}

/// The file in memory through which steps get the settings that came too late for Slurm's table.
pub struct StepUpdate(File);

/// The settings to start with. It logs one error for each value or line that is not used.
pub fn of_slurmd(host: &impl Host, table: &impl Table) -> (Settings, Option<Pending>) {
    let (mut settings, problems) = Settings::parse(|key| table.get(key));
    problems.iter().for_each(|problem| log::error!("acct_gather.conf: {problem}"));
    settings.expects_bmc |= host.replaces_bmc_plugin();
    let (sender, read) = mpsc::channel();
    let in_time = match os::spawn("settings", move || drop(sender.send(node_file::read()))) {
        Ok(_) => read.recv_timeout(READ_TIMEOUT).ok(),
        Err(error) => Some(Err(error)),
    };
    match in_time {
        Some(read) => (with_node_file(settings, &read), None),
        None => {
            log::warn!(
                "{} is slow to read; its settings apply once its file system answers",
                node_file::PATH
            );
            (settings.clone(), Some(Pending { settings, read }))
        }
    }
}

/// This slurmd's own state folder.
pub fn folder(settings: &Settings) -> PathBuf {
    settings.state_dir.join(node_name(&os::command_line()).unwrap_or_else(os::short_host_name))
}

fn with_node_file(mut settings: Settings, read: &io::Result<Conf>) -> Settings {
    node_file::apply(read, &mut settings).iter().for_each(|message| log::error!("{message}"));
    settings
}

impl Pending {
    /// Blocks until the file has been read, and returns the whole settings.
    pub fn wait(self) -> Settings {
        with_node_file(self.settings, &self.read.recv().unwrap_or_else(|error| Err(io::Error::other(error))))
    }
}

impl StepUpdate {
    pub fn new() -> io::Result<Self> {
        Ok(Self(memfd_create("sjoule-settings", MFdFlags::MFD_CLOEXEC)?.into()))
    }

    /// Only slurmd's own user can open this.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    pub fn write(&mut self, settings: &Settings) -> io::Result<()> {
        self.0.write_all(handover::update(settings, &folder(settings)).as_bytes())
    }

    /// What has been written at `path`. A slurmd that has executed itself since may have another file there.
    pub fn read(path: &str) -> Option<String> {
        let is_ours = std::fs::read_link(path).ok()?.to_str()?.starts_with("/memfd:sjoule-settings");
        is_ours.then(|| std::fs::read_to_string(path).ok())?
    }
}
