//! slurmd's settings: acct_gather.conf, and /etc/sjoule.conf over it.

use std::io;
use std::time::Duration;

use super::{Host, Table};
use crate::config::{Settings, node_file};
use crate::os;

/// Most of the 250 ms for which Slurm may be kept waiting.
const READ_TIMEOUT: Duration = Duration::from_millis(200);

/// Logs one error for each value or line that is not used.
pub fn of_slurmd(host: &impl Host, table: &impl Table) -> Settings {
    let (mut settings, problems) = Settings::parse(|key| table.get(key));
    problems.iter().for_each(|problem| log::error!("acct_gather.conf: {problem}"));
    settings.expects_bmc |= host.replaces_bmc_plugin();
    let late = "its file system did not answer in time; run `scontrol reconfigure` to try again";
    let read = os::within(READ_TIMEOUT, node_file::read).unwrap_or_else(|| Err(io::Error::other(late)));
    node_file::apply(&read, &mut settings).iter().for_each(|message| log::error!("{message}"));
    settings
}
