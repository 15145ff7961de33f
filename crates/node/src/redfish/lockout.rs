//! When a login may be sent. A BMC locks an account, or an address, after three to five wrong passwords.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Error;

const MINUTE: Duration = Duration::from_secs(60);
/// The pause after each refusal in a row. Only a login that has worked gets the first: a BMC that is
/// starting can refuse the right password.
const PAUSES: [Duration; 3] = [MINUTE, Duration::from_secs(3600), Duration::from_secs(86_400)];
/// Some BMCs answer a wrong password only after a delay, which can be longer than our timeout.
const MOST_UNANSWERED: usize = 2;

/// How the BMC has answered one version of the login file. Times are those of the monotonic clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lockout {
    version: String,
    has_worked: bool,
    refusals: usize,
    /// The HTTP status of the last refusal.
    status: u16,
    unanswered: usize,
    failed_at: Duration,
}

impl Lockout {
    /// Whether this `version` of the login may be sent.
    pub fn permit(&mut self, version: &str, now: Duration) -> Result<(), Error> {
        if self.version != version {
            *self = Self { version: version.into(), ..Self::default() };
        }
        // A time in the future is from before a reboot.
        let elapsed = now.checked_sub(self.failed_at).unwrap_or(Duration::MAX);
        let pause = PAUSES[self.refusals.saturating_sub(self.has_worked.into()).min(PAUSES.len() - 1)];
        if self.refusals > 0 && elapsed < pause {
            Err(Error::LoginRefused(self.status))
        } else if self.unanswered >= MOST_UNANSWERED && elapsed < 10 * MINUTE {
            Err(Error::LoginUnanswered)
        } else {
            Ok(())
        }
    }

    /// Whether the BMC accepted the login the last time that it answered.
    pub fn is_accepted(&self) -> bool {
        self.has_worked && self.refusals == 0
    }

    pub fn was_refused_with(&self, status: u16) -> bool {
        self.refusals > 0 && self.status == status
    }

    /// Notes the outcome of a request that carried the login.
    pub fn record<T>(&mut self, outcome: &Result<T, Error>, now: Duration) {
        match outcome {
            Ok(_) => (self.has_worked, self.refusals, self.unanswered) = (true, 0, 0),
            Err(Error::LoginRefused(status)) => {
                (self.refusals, self.status, self.failed_at) =
                    (self.refusals.saturating_add(1), *status, now);
            }
            Err(Error::Timeout(_) | Error::Connection { .. }) if !self.is_accepted() => {
                (self.unanswered, self.failed_at) = (self.unanswered.saturating_add(1), now);
            }
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The minutes of two days in which a login is sent, if it is tried each minute.
    fn sent(outcome: impl Fn(u32) -> Result<(), Error>) -> Vec<u32> {
        let mut lockout = Lockout::default();
        let mut send = |minute| {
            let permitted = lockout.permit("1", minute * MINUTE).is_ok();
            permitted.then(|| lockout.record(&outcome(minute), minute * MINUTE)).is_some()
        };
        (0..2880).filter(|&minute| send(minute)).collect()
    }

    #[test]
    fn a_wrong_password_is_sent_again_after_an_hour_and_then_daily() {
        assert_eq!(sent(|_| Err(Error::LoginRefused(401))), [0, 60, 1500]);
    }

    #[test]
    fn a_password_that_has_worked_gets_one_early_retry() {
        let refused_in = |minutes: std::ops::Range<u32>| {
            sent(|minute| if minutes.contains(&minute) { Err(Error::LoginRefused(401)) } else { Ok(()) })
        };
        assert_eq!(refused_in(1..9999), [0, 1, 2, 62, 1502]);
        assert_eq!(refused_in(1..2).len(), 2880);
    }

    #[test]
    fn timeouts_delay_only_a_login_that_has_never_worked() {
        assert_eq!(sent(|_| Err(Error::Timeout(MINUTE)))[..4], [0, 1, 11, 21]);
        assert_eq!(sent(|minute| if minute == 0 { Ok(()) } else { Err(Error::Timeout(MINUTE)) }).len(), 2880);
    }
}
