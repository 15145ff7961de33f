//! Keeps a GPU that is not being read from leaving its work in the rest.
//!
//! While the GPUs of an empty node are released, one is lost, or slurmd is down, the node's meter shows their work
//! and the fast meters do not. It then goes into the rest, which is right for that time and wrong once they are read
//! again. So the model keeps it apart, and the filters go back to a checkpoint.

use super::Estimator;
use super::bank::Bank;
use super::learned::Fit;
use super::standstill::{Standstill, large_change};
use crate::energy::{Moment, Power};

/// What was known when all fast meters were last being read.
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
    /// Those that are not read are taken to be idle, so their power can only be higher.
    Released,
    /// One is carried forward at its last power, which can be wrong either way.
    Silent,
}

impl Estimator {
    /// Notes whether a GPU is unread. When that ends, its work is taken out of the rest again.
    pub fn note_unread_gpus(&mut self, gpus: Gpus, now: Moment) {
        if gpus != Gpus::Read {
            let new = || Checkpoint { bank: self.bank.clone(), fit: self.fit, gpus };
            let checkpoint = self.checkpoint.get_or_insert_with(new);
            checkpoint.gpus = checkpoint.gpus.max(gpus);
            return;
        }
        let work = self.unread_work();
        let Some(before) = self.checkpoint.take() else { return };
        if work.is_some() {
            (self.belief, self.bank, self.fit, self.learned) =
                (before.bank.belief(), before.bank, before.fit, None);
            self.standstill.iter_mut().for_each(Standstill::forget_loads);
        }
        // A GPU's work is spread evenly over its gap, so the first figure must lie after a gap that may hold any.
        if work.is_some() || (before.gpus == Gpus::Silent && self.learned.is_none()) {
            self.known_from = now;
        }
    }

    /// The fit that holds while all GPUs are read. Only this one may be stored.
    pub fn lasting_fit(&self) -> Fit {
        self.unread_work().and(self.checkpoint.as_ref()).map_or(self.fit, |before| before.fit)
    }

    /// The watts that the fit has gained since the checkpoint, if the meter shows a change on the unread GPUs.
    pub(super) fn unread_work(&self) -> Option<Power> {
        let (before, last) =
            self.checkpoint.as_ref().filter(|before| before.fit.rest.is_some()).zip(self.learned)?;
        let [then, now] = [&before.bank, &self.bank].map(|bank| bank.best().expects(self.learned_load));
        let has_risen = last.watts.max(now) >= then + large_change(then);
        // Beside idle GPUs, a fall is that of the fans, and stands.
        let has_fallen = before.gpus == Gpus::Silent && last.watts.min(now) <= then - large_change(then);
        (has_risen || has_fallen).then(|| Power::from_watts(now - then))
    }
}
