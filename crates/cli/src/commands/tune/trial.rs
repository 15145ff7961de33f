//! A limit that slurmd keeps on the job's GPUs for as long as this process stays connected.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sjoule_energy::limits::{NO_LIMIT, Range};
use sjoule_energy::{Coverage, Moment, Power, Summary};
use sjoule_node::os;
use sjoule_node::state::StateDir;
use sjoule_node::state::job_messages::{JobAnswer, JobRequest, TrialLimits};

pub struct Trial {
    pub gpus: Vec<Range>,
    connection: UnixStream,
    began: Moment,
}

impl Trial {
    /// Returns once each GPU has the limit, or the nearest that it takes. `None` asks for the highest.
    pub fn begin(folder: &StateDir, watts: Option<u64>) -> anyhow::Result<Self> {
        let request = JobRequest::Limit(watts.map_or(NO_LIMIT, Power::from_whole));
        let (answer, connection) = folder.ask_and_stay(&request).context("slurmd did not answer")?;
        if matches!(&answer, JobAnswer::Error(why) if why.starts_with("unsupported")) {
            bail!("slurmd runs an earlier release of sjoule until it is restarted");
        }
        Ok(Self { gpus: answer.value::<TrialLimits>()?.gpus, connection, began: os::now() })
    }

    /// Fails if the limit has not lasted until now. `summary` is slurmd's, from after the run.
    pub fn ensure_held(&self, summary: &Summary) -> anyhow::Result<()> {
        let has_hung_up =
            poll(&mut [PollFd::new(self.connection.as_fd(), PollFlags::empty())], PollTimeout::ZERO)? > 0;
        ensure!(!has_hung_up, "slurmd was restarted during the run, which ended its limit; tune again");
        for Range { gpu, limit, .. } in &self.gpus {
            let meter = summary.meters.iter().find(|meter| meter.coverage == Some(Coverage::Gpu(Some(*gpu))));
            let now = meter.filter(|meter| meter.read_at > Some(self.began)).and_then(|meter| meter.limit);
            if let Some(now) = now.filter(|now| now > limit) {
                bail!(
                    "the limit of {gpu} was raised to {now} during the run, by an administrator or because another job shares that GPU"
                );
            }
        }
        Ok(())
    }
}
