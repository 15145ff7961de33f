//! What a running sampler shows to other processes.

use std::io;
use std::os::unix::net::UnixDatagram;

use sjoule_energy::{JobSummary, Summary};

use super::dir::{REFRESH_SOCKET, SUMMARY, StateDir};
use super::envelope::Decoded;
use super::job_messages::{JobAnswer, JobRequest};
use super::{envelope, format1, ledger_file};
use crate::os;

impl StateDir {
    /// Whether a sampler is running in this folder. Asking costs it nothing.
    pub fn has_sampler(&self) -> bool {
        self.refresh_socket().is_ok()
    }

    pub fn refresh_socket(&self) -> io::Result<UnixDatagram> {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.connect(self.open()?.path_of(REFRESH_SOCKET))?;
        Ok(socket)
    }

    /// The running jobs whose phases this process may see: all for root, and otherwise the one that it runs in.
    pub fn jobs_with_phases(&self) -> Vec<JobSummary> {
        match self.open().ok().and_then(|dir| ledger_file::current(&dir)) {
            Some(Decoded { value: ledger, .. }) => {
                let views = ledger.job_views(ledger.steps().filter_map(|(_, job)| job), os::now());
                views.into_values().map(|view| view.job).collect()
            }
            None => self.ask_as_job(&JobRequest::Job).and_then(JobAnswer::value).into_iter().collect(),
        }
    }

    /// The figures as last published: from the ledger for root, and in whole joules for others.
    pub fn summary(&self) -> io::Result<Summary> {
        let failure = |error: &dyn std::fmt::Display| {
            io::Error::other(format!("cannot read {}: {error}", self.path().join(SUMMARY).display()))
        };
        let dir = self.open().map_err(|error| failure(&error))?;
        if let Some(ledger) = ledger_file::current(&dir) {
            return Ok(ledger.value.summary(os::now()));
        }
        // That file is there only until slurmd is restarted after an upgrade from the first release.
        let summary = dir
            .load(format1::SUMMARY, format1::decode_summary)
            .or_else(|_| dir.load(SUMMARY, envelope::decode));
        summary.map(|summary| summary.value).map_err(|error| failure(&error))
    }
}
