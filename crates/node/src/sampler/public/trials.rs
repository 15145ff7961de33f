//! The limits that `sjoule tune` tries. Each lasts for as long as its connection.

use std::sync::Arc;

use sjoule_energy::{JobId, Moment, Power};

use super::requests::Unserved;
use crate::sampler::Shared;
use crate::state::job_messages::{JobAnswer, TrialLimits};

/// Dropping it gives the job its own limit again.
pub struct Trial {
    shared: Arc<Shared>,
    job: JobId,
}

impl Trial {
    pub fn begin(shared: &Arc<Shared>, job: JobId, limit: Power, now: Moment) -> Result<Self, Unserved> {
        let begun = shared.limiter.lock().begin_trial(job, limit, now);
        if let Some(turn) = begun.map_err(|notice| Unserved::Refused(notice.to_string()))? {
            return Err(Unserved::Until(turn));
        }
        shared.wake();
        Ok(Self { shared: shared.clone(), job })
    }

    /// `None` while a GPU is worth waiting for.
    pub fn answer(&self, now: Moment) -> Option<JobAnswer> {
        let outcome = self.shared.limiter.lock().outcome(self.job, now)?;
        Some(match outcome.notices.iter().find(|notice| !notice.is_adjustment()) {
            Some(notice) => JobAnswer::Error(notice.to_string()),
            None => JobAnswer::with(&TrialLimits { gpus: outcome.holding }),
        })
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        self.shared.limiter.lock().end_trial(self.job);
        self.shared.wake();
    }
}
