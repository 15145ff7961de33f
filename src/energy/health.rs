//! Whether a meter works, and when to try it again.

use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

use super::Moment;

const FAILURES_IN_A_ROW: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// A BMC that is still starting may disown a command that it later serves.
const ASK_AGAIN: Duration = Duration::from_secs(3600);

/// Why a meter gave no reading. Each reason names the cause, and the remedy where there is one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, BorshSerialize, BorshDeserialize)]
pub enum Fault {
    /// Its device or files are not there.
    #[error("{0}")]
    Absent(String),
    /// Its device is there, and has no such meter.
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}")]
    Failing(String),
    /// Its BMC answers nothing, so no other meter behind that BMC will work either.
    #[error("{0}")]
    Unreachable(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Status {
    Unprobed,
    Present,
    Absent,
    Failing,
}

#[derive(Clone, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Health {
    /// When the meter last gave a good reading.
    pub last_good: Option<Moment>,
    /// Why the last attempt failed, if it did.
    pub fault: Option<Fault>,
    failures: u32,
}

impl Health {
    pub const UNPROBED: Self = Self { last_good: None, fault: None, failures: 0 };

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
            (Some(Fault::Absent(_) | Fault::Unsupported(_)), None) => Status::Absent,
            (Some(_), None) => Status::Failing,
            // Hardware that has worked and then vanishes is broken, not absent.
            (_, Some(_)) if self.failures >= FAILURES_IN_A_ROW => Status::Failing,
            (_, Some(_)) => Status::Present,
        }
    }

    /// Whether it has only just become failing, and has not been probed anew.
    pub fn has_just_failed(&self) -> bool {
        self.last_good.is_some() && self.failures == FAILURES_IN_A_ROW
    }

    /// How long to wait after the last attempt, if that failed.
    pub fn retry_after(&self) -> Option<Duration> {
        Some(match (self.fault.as_ref()?, self.status()) {
            (Fault::Unsupported(_), Status::Absent) => ASK_AGAIN,
            (_, Status::Absent) => LONGEST_RETRY,
            _ => (FIRST_RETRY * (1 << self.failures.saturating_sub(FAILURES_IN_A_ROW).min(5)))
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
                health.fail(Fault::Absent("the driver is unbound".into()));
                (health.status(), health.retry_after().unwrap().as_secs())
            })
            .collect();
        let (present, failing) = (Status::Present, Status::Failing);
        assert_eq!(seen[..3], [(present, 1), (present, 1), (failing, 1)]);
        assert_eq!(seen[3..8], [2, 4, 8, 16, 30].map(|seconds| (failing, seconds)));
        assert_eq!(seen[99], (failing, 30));
        health.succeed(Moment::BOOT);
        assert_eq!((health.status(), health.retry_after()), (present, None));
    }

    #[test]
    fn hardware_that_was_never_there_is_absent() {
        let mut health = Health::default();
        (0..5).for_each(|_| health.fail(Fault::Absent("no device".into())));
        assert_eq!(health.status(), Status::Absent);
    }
}
