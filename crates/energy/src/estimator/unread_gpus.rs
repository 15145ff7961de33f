//! Keeps the work of unread GPUs out of the rest.
//!
//! GPUs are unread while they are released on an empty node, while one is lost, and while slurmd is down. The node's
//! meter then shows their work, but the fast meters do not, so the filters add that work to the rest. That is right
//! while the GPUs are unread, and wrong afterwards. So the model keeps that work in `Model::unread`, and the filters go
//! back to a checkpoint when the GPUs are read again.

use super::Estimator;
use super::bank::Bank;
use super::learned::Fit;
use super::standstill::{Standstill, large_change};
use crate::{Moment, Power};

/// The filters and the fit at the last time that all fast meters were read.
#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    bank: Bank,
    fit: Fit,
    gpus: Gpus,
}

/// What is known of the GPUs' power.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gpus {
    Read,
    /// The unread GPUs are assumed to be idle, so their true power can only be higher.
    Released,
    /// A GPU is estimated at its last power, which can be too high or too low.
    Silent,
}

impl Estimator {
    /// Notes whether a GPU is unread. Once all are read again, takes their unread work out of the rest.
    pub(crate) fn note_unread_gpus(&mut self, gpus: Gpus, now: Moment) {
        if gpus != Gpus::Read {
            let new = || Checkpoint { bank: self.bank.clone(), fit: self.fit, gpus };
            let checkpoint = self.checkpoint.get_or_insert_with(new);
            checkpoint.gpus = checkpoint.gpus.max(gpus);
            return;
        }
        let work = self.unread_work();
        let Some(before) = self.checkpoint.take() else { return };
        if work.is_some() {
            (self.belief, self.bank, self.fit, self.last_learned) =
                (before.bank.belief(), before.bank, before.fit, None);
            self.standstill.iter_mut().for_each(Standstill::forget_loads);
        }
        // The history spreads a GPU's energy evenly over its gap. So if the gap may hold work, the next observation's
        // window must begin after it.
        if work.is_some() || (before.gpus == Gpus::Silent && self.last_learned.is_none()) {
            self.known_from = now;
        }
    }

    /// The fit that holds while all GPUs are read. Only this one may be stored.
    pub(crate) fn lasting_fit(&self) -> Fit {
        self.unread_work().and(self.checkpoint.as_ref()).map_or(self.fit, |before| before.fit)
    }

    /// By how much the expected watts have changed since the checkpoint, if the meter shows a change in the unread
    /// GPUs' work.
    pub(super) fn unread_work(&self) -> Option<Power> {
        let (before, last) =
            self.checkpoint.as_ref().filter(|before| before.fit.rest.is_some()).zip(self.last_learned)?;
        let [then, now] = [&before.bank, &self.bank].map(|bank| bank.best().expects(self.last_learned_load));
        let has_risen = last.watts.max(now) >= then + large_change(then);
        // Idle GPUs cannot draw less. A fall while they are released comes from the fans, so it stays in the rest.
        let has_fallen = before.gpus == Gpus::Silent && last.watts.min(now) <= then - large_change(then);
        (has_risen || has_fallen).then(|| Power::from_watts(now - then))
    }
}
