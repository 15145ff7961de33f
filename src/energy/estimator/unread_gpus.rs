//! Keeps a GPU that is not being read from leaving its work in the rest.
//!
//! While the GPUs of an empty node are released, or one is lost, the node's meter shows their work and the fast
//! meters do not. It then goes into the rest, which is right for that time and wrong once they are read again.

use super::Estimator;
use super::bank::Bank;
use super::learned::Fit;
use super::standstill::large_change;
use crate::energy::Moment;

/// What was known when all fast meters were last being read.
#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    bank: Bank,
    fit: Fit,
}

impl Estimator {
    /// Notes whether a GPU is unread. True if that has just ended, and what was learned meanwhile is undone.
    pub fn note_unread_gpus(&mut self, are_unread: bool, now: Moment) -> bool {
        if are_unread {
            self.checkpoint.get_or_insert_with(|| Checkpoint { bank: self.bank.clone(), fit: self.fit });
            return false;
        }
        let Some(before) = self.checkpoint.take().filter(|before| before.fit.rest.is_some()) else {
            return false;
        };
        let Some(last) = self.learned else { return false };
        let terms = self.bank.best().see(&last, &self.history).terms;
        let expected = before.bank.best().expects(terms);
        // Their work can only have raised the rest. If it has fallen, as when the fans slowed down, that stands.
        if last.watts.max(self.bank.best().expects(terms)) < expected + large_change(expected) {
            return false;
        }
        (self.belief, self.bank, self.fit) = (before.bank.belief(), before.bank, before.fit);
        (self.learned, self.standstill, self.known_from) = (None, None, now);
        self.revision.skip_to(self.known_from);
        true
    }
}
