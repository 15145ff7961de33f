//! How long to wait for a reply. A lost one should cost about a second, and a slow BMC must still work.

use std::collections::BTreeMap;
use std::time::Duration;

use sjoule_energy::Moment;

const SHORTEST: Duration = Duration::from_secs(1);
/// For a controller behind the BMC that has never answered. The kernel would keep trying for 10 s.
const UNKNOWN_BRIDGE: Duration = Duration::from_millis(500);
/// Such a controller gets no request for this long after two timeouts.
const ABSENT_FOR: Duration = Duration::from_secs(600);

/// The address and channel of a controller behind the BMC; `None` for the BMC itself.
type Bridge = Option<(u8, u8)>;

#[derive(Default)]
pub struct Timeouts(BTreeMap<Bridge, Controller>);

#[derive(Clone, Copy, Default)]
struct Controller {
    /// How long the last replies took; `None` until it has answered.
    latencies: Option<[Duration; 4]>,
    timeouts_in_a_row: u32,
    last_timeout: Moment,
}

impl Controller {
    fn latency(&self) -> Duration {
        self.latencies.into_iter().flatten().max().unwrap_or_default()
    }
}

impl Timeouts {
    /// The time to wait for the next reply; `None` if the request is not worth sending.
    pub fn wait(&self, bridge: Bridge, now: Moment) -> Option<Duration> {
        let controller = |bridge| self.0.get(&bridge).copied().unwrap_or_default();
        let target = controller(bridge);
        if bridge.is_some() && target.latencies.is_none() {
            let is_absent = target.timeouts_in_a_row >= 2 && now.since(target.last_timeout) < ABSENT_FOR;
            return (!is_absent).then(|| UNKNOWN_BRIDGE + 2 * controller(None).latency());
        }
        let usual = SHORTEST.max(2 * target.latency() + SHORTEST / 4);
        Some(usual.mul_f64(2.5_f64.powi(target.timeouts_in_a_row.min(16) as i32)))
    }

    pub fn answered(&mut self, bridge: Bridge, latency: Duration) {
        let controller = self.0.entry(bridge).or_default();
        let [_, a, b, c] = controller.latencies.unwrap_or_default();
        (controller.latencies, controller.timeouts_in_a_row) = (Some([a, b, c, latency]), 0);
    }

    pub fn timed_out(&mut self, bridge: Bridge, now: Moment) {
        let controller = self.0.entry(bridge).or_default();
        controller.timeouts_in_a_row = controller.timeouts_in_a_row.saturating_add(1);
        controller.last_timeout = now;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::collections::VecDeque;
    use std::io;

    use proptest::prelude::*;
    use sjoule_energy::testing::{at, seeded};

    use super::super::driver::{POLL, Wait, await_reply};
    use super::*;

    /// Asks a BMC that serves one request at a time, with no pause between requests. A latency of `None`
    /// loses the reply. Gives the seconds that each request took, as an error if it timed out.
    fn simulate(latencies: impl IntoIterator<Item = Option<f64>>) -> Vec<Result<f64, f64>> {
        let (mut timeouts, clock) = (Timeouts::default(), Cell::new(at(0.0)));
        let mut replies = VecDeque::new();
        let ask = |(id, latency): (usize, Option<f64>)| {
            let asked = clock.get();
            let starts = replies.back().map_or(asked, |&(_, ready)| asked.max(ready));
            replies.extend(latency.map(|seconds| (id, starts + Duration::from_secs_f64(seconds))));
            let receive = || match replies.front().copied().filter(|&(_, ready)| ready <= clock.get() + POLL)
            {
                Some((found, ready)) => {
                    replies.pop_front();
                    clock.set(clock.get().max(ready));
                    if found == id { Ok(()) } else { Err(io::Error::other("another request's")) }
                }
                None => {
                    clock.set(clock.get() + POLL);
                    Err(io::ErrorKind::WouldBlock.into())
                }
            };
            let wait = Wait::new(timeouts.wait(None, asked).unwrap(), Duration::from_secs(10));
            let outcome = await_reply(wait, receive, || clock.get());
            let took = clock.get().since(asked);
            match outcome {
                Ok(()) => timeouts.answered(None, took),
                Err(_) => timeouts.timed_out(None, clock.get()),
            }
            outcome.map(|()| took.as_secs_f64()).map_err(|_| took.as_secs_f64())
        };
        latencies.into_iter().enumerate().map(ask).collect()
    }

    #[test]
    fn a_lost_reply_costs_a_second_and_a_silent_bmc_gets_longer_timeouts() {
        let quick = Some(0.01);
        let took = simulate([quick, None, quick, None, None, None, None, None, quick, None]);
        let lost: Vec<_> = took.iter().filter_map(|took| took.err()).collect();
        assert_eq!(lost, [1.0, 1.0, 2.5, 6.25, 10.0, 10.0, 1.0]);
    }

    #[test]
    fn a_silent_bridge_costs_one_second_in_ten_minutes_and_the_bmc_nothing() {
        let (mut timeouts, bridge) = (Timeouts::default(), Some((0x2C, 6)));
        for _ in 0..2 {
            assert_eq!(timeouts.wait(bridge, at(0.0)), Some(UNKNOWN_BRIDGE));
            timeouts.timed_out(bridge, at(0.0));
        }
        assert_eq!(timeouts.wait(bridge, at(599.0)), None);
        assert_eq!(timeouts.wait(bridge, at(600.0)), Some(UNKNOWN_BRIDGE));
        assert_eq!(timeouts.wait(None, at(1.0)), Some(SHORTEST));
    }

    #[test]
    fn a_bridge_that_has_answered_is_never_given_up() {
        let (mut timeouts, bridge) = (Timeouts::default(), Some((0x2C, 6)));
        timeouts.answered(bridge, Duration::from_millis(30));
        (0..1000).for_each(|_| timeouts.timed_out(bridge, at(0.0)));
        assert!(timeouts.wait(bridge, at(0.0)) > Some(Duration::from_secs(10)));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_bmc_that_turns_slow_costs_one_reading(quick in 0..6usize, slow in 0.01..3.4f64) {
            let took = simulate(std::iter::repeat_n(Some(0.01), quick).chain([Some(slow); 20]));
            prop_assert!(took.iter().filter(|took| took.is_err()).count() <= 1, "{took:?}");
            prop_assert!(took[quick + 19].is_ok_and(|took| (took - slow).abs() < 0.001), "{took:?}");
        }

        #[test]
        fn any_bmc_that_answers_within_the_limit_works_in_the_end(slow in 3.4..8.0f64) {
            let took = simulate([Some(slow); 30]);
            prop_assert!(took[20..].iter().all(Result::is_ok), "{took:?}");
        }
    }
}
