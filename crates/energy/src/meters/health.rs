//! Whether a meter works, and when to try it again.

use std::time::Duration;

use crate::{FRESH, Fault, FaultKind, Moment};

/// BMCs lose a reply or two when they are busy, so a meter is failing only after this many failures in a row.
const FAILURES_IN_A_ROW: u32 = 3;
/// The pause between tries doubles from the first to the longest, which is an empty node's period.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// When to ask again for an unsupported meter. A BMC that is still starting may reject a command that it later accepts.
const UNSUPPORTED_RETRY: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Unprobed,
    Present,
    Absent,
    Failing,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    /// When the meter last gave a good reading.
    pub last_good: Option<Moment>,
    /// Why the last attempt failed, if it did.
    pub fault: Option<Fault>,
    pub failures: u32,
}

impl Health {
    pub(crate) const UNPROBED: Self = Self { last_good: None, fault: None, failures: 0 };

    pub fn succeed(&mut self, at: Moment) {
        *self = Self { last_good: Some(at), ..Self::default() };
    }

    pub fn fail(&mut self, fault: Fault) {
        self.fault = Some(fault);
        self.failures = self.failures.saturating_add(1);
    }

    pub fn status(&self) -> Status {
        match (&self.fault, self.last_good) {
            (None, None) => Status::Unprobed,
            (Some(fault), None) if fault.is_absence() => Status::Absent,
            (Some(_), None) => Status::Failing,
            // Hardware that has worked and then vanishes is broken, not absent.
            (_, Some(_)) if self.failures >= FAILURES_IN_A_ROW => Status::Failing,
            (_, Some(_)) => Status::Present,
        }
    }

    /// Whether the meter has just become failing, and has not been probed again since.
    pub fn has_just_failed(&self) -> bool {
        self.last_good.is_some() && self.failures == FAILURES_IN_A_ROW
    }

    /// How long to wait after the last attempt, if that failed.
    pub fn retry_after(&self) -> Option<Duration> {
        Some(match (self.fault.as_ref()?.kind, self.status()) {
            (FaultKind::Unsupported, Status::Absent) => UNSUPPORTED_RETRY,
            (_, Status::Absent) => LONGEST_RETRY,
            // One bad reply is usually followed by a good one.
            (_, Status::Present) if self.failures == 1 => FRESH,
            _ => (FIRST_RETRY * 2u32.saturating_pow(self.failures.saturating_sub(FAILURES_IN_A_ROW)))
                .min(LONGEST_RETRY),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_meter_is_failing_after_three_failures_and_is_retried_ever_more_slowly() {
        let mut health = Health::default();
        health.succeed(Moment::BOOT);
        let seen: Vec<_> = (0..100)
            .map(|_| {
                health.fail(Fault::absent("the driver is unbound"));
                (health.status(), health.retry_after().unwrap().as_secs())
            })
            .collect();
        let (present, failing) = (Status::Present, Status::Failing);
        assert_eq!(seen[..3], [(present, 0), (present, 1), (failing, 1)]);
        assert_eq!(seen[3..8], [2, 4, 8, 16, 30].map(|seconds| (failing, seconds)));
        assert_eq!(seen[99], (failing, 30));
        health.succeed(Moment::BOOT);
        assert_eq!((health.status(), health.retry_after()), (present, None));
    }

    #[test]
    fn hardware_that_was_never_there_is_absent() {
        let mut health = Health::default();
        (0..5).for_each(|_| health.fail(Fault::absent("no device")));
        assert_eq!(health.status(), Status::Absent);
    }
}
