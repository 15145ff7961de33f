//! When the sampler may hold the GPUs' drivers. A site can reset a GPU only while nothing does.

use std::time::Duration;

use sjoule_energy::Moment;

/// The next step of a job often follows at once, and loading NVML again would cost more than this wait.
const LINGER: Duration = Duration::from_millis(400);
/// Epilogs run in this time after the last step.
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_secs(300);
/// The idle check, which reads the GPUs of an empty node once, ends after this long even if one has not answered.
const LONGEST_CHECK: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuAccess {
    InUse,
    /// The last step ended at this moment.
    Lingering(Moment),
    ReleasedUntil(Moment),
    /// The idle check began at this moment.
    Checking(Moment),
}

impl GpuAccess {
    /// The state at `now`. `is_read` says whether every GPU has been read since a given moment.
    pub fn next(self, steps_run: bool, is_read: impl Fn(Moment) -> bool, now: Moment) -> Self {
        let is_due = self.next_change().is_some_and(|due| due <= now);
        match self {
            _ if steps_run => Self::InUse,
            Self::InUse => Self::Lingering(now),
            Self::Lingering(_) if is_due => Self::ReleasedUntil(now + FIRST_PAUSE),
            Self::ReleasedUntil(_) if is_due => Self::Checking(now),
            Self::Checking(since) if is_due || is_read(since) => Self::ReleasedUntil(now + PAUSE),
            unchanged => unchanged,
        }
    }

    pub fn next_change(self) -> Option<Moment> {
        match self {
            Self::InUse => None,
            Self::Lingering(since) => Some(since + LINGER),
            Self::ReleasedUntil(until) => Some(until),
            Self::Checking(since) => Some(since + LONGEST_CHECK),
        }
    }

    pub fn is_released(self) -> bool {
        matches!(self, Self::ReleasedUntil(_))
    }
}

#[cfg(test)]
mod tests {
    use sjoule_energy::testing::at;

    use super::*;

    #[test]
    fn an_empty_nodes_gpus_are_free_but_for_a_moment_after_a_minute_and_then_every_five() {
        let mut access = GpuAccess::InUse;
        let mut held = Vec::new();
        for tenth in 0..7000 {
            let now = at(f64::from(tenth) / 10.0);
            access = access.next(false, |since| now > since, now);
            held.extend((!access.is_released()).then_some(tenth));
        }
        assert_eq!(held, [0, 1, 2, 3, 604, 3605, 6606]);
        assert_eq!(access.next(true, |_| false, at(700.0)), GpuAccess::InUse);
    }
}
