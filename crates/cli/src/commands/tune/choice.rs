//! Which limits to try, which of them is the best, and how sure that is.

use std::cmp::Reverse;

use anyhow::{Context, ensure};
use serde::Serialize;
use sjoule_energy::limits::{NO_LIMIT, Range};

use crate::ui::quantity::percent;

/// Of the GPU's own limit. In published traces the best limit is near 70% of it.
const USUAL_PERCENTS: [u64; 5] = [100, 85, 70, 55, 40];
/// A GPU takes about a second to settle under a limit, and a program's start is not its usual work.
const SHORTEST_SECONDS: f64 = 10.0;
/// Two runs of the same work differ by about this part.
const LEAST_NOISE: f64 = 0.01;
/// Very short runs have their own warning, and must not hide that one was far quicker than another.
const MOST_NOISE: f64 = 0.2;
/// A GPU's counter moves every 0.1 s, which is the doubt at each end of a run.
const EDGE_SECONDS: f64 = 0.2;

/// The names of the fields are those of `sjoule tune --json`.
#[derive(Clone, Debug, Serialize)]
pub struct Run {
    pub limit_watts: u64,
    pub seconds: f64,
    pub joules: f64,
    pub estimated_joules: f64,
}

/// The limits in the order in which they are tried, and a note for each of `asked` that the GPUs do not take.
pub fn limits_to_try(asked: &[u64], gpus: &[Range]) -> anyhow::Result<(Vec<u64>, Vec<String>)> {
    let most = gpus.iter().map(|gpu| gpu.most).max().context("the job has no GPU")?;
    ensure!(
        most != NO_LIMIT || !asked.is_empty(),
        "these GPUs have no limit of their own to start from; give --limits"
    );
    let least = gpus.iter().map(|gpu| gpu.least.unwrap_or_default()).min().unwrap_or_default();
    let (least, most) = (least.whole().max(1), most.whole());
    let usual = USUAL_PERCENTS
        .map(|percent| if percent == 100 { most } else { (most.saturating_mul(percent) + 250) / 500 * 5 });
    let (mut limits, mut notes) = (Vec::new(), Vec::new());
    for &wish in if asked.is_empty() { &usual[..] } else { asked } {
        let limit = wish.max(least).min(most);
        if limit != wish && !asked.is_empty() {
            let end = if limit < wish { "most" } else { "least" };
            notes.push(format!(
                "trying {limit} W in place of {wish} W, since that is the {end} that the GPUs take"
            ));
        }
        limits.extend((!limits.contains(&limit)).then_some(limit));
    }
    ensure!(limits.len() > 1, "there is nothing to compare {} W with; give two or more --limits", limits[0]);
    Ok((limits, notes))
}

/// `wish`, unless each of `gpus` has a higher limit, or each a lower. Intel's driver states no range beforehand.
pub fn limit_in_force(wish: u64, gpus: &[Range]) -> u64 {
    let limits = || gpus.iter().map(|gpu| gpu.limit.whole());
    wish.max(limits().min().unwrap_or(wish)).min(limits().max().unwrap_or(wish))
}

pub struct Choice<'a> {
    /// The highest limit first. The others are held against that one.
    pub runs: Vec<&'a Run>,
    pub best: &'a Run,
    /// As a part of the first run's time.
    pub max_slowdown: Option<f64>,
}

impl<'a> Choice<'a> {
    pub fn of(runs: &'a [Run], max_slowdown: Option<f64>) -> Option<Self> {
        let mut runs = Vec::from_iter(runs);
        runs.sort_by_key(|run| Reverse(run.limit_watts));
        let mut choice = Self { best: runs.first()?, runs, max_slowdown };
        choice.best = choice.least_of(|_| true)?;
        Some(choice)
    }

    pub fn is_too_slow(&self, run: &Run) -> bool {
        self.max_slowdown.is_some_and(|most| run.seconds > self.runs[0].seconds * (1.0 + most))
    }

    /// The run with the least energy, of those that are `wanted` and quick enough. Of equals, it is the higher limit.
    fn least_of(&self, wanted: impl Fn(&Run) -> bool) -> Option<&'a Run> {
        let runs = self.runs.iter().copied().filter(|run| wanted(run) && !self.is_too_slow(run));
        runs.min_by(|one, other| one.joules.total_cmp(&other.joules))
    }

    /// Why another try might give another answer.
    pub fn doubts(&self) -> Vec<String> {
        let shortest = self.runs.iter().map(|run| run.seconds).fold(f64::INFINITY, f64::min);
        let timing = (EDGE_SECONDS / shortest).clamp(LEAST_NOISE, MOST_NOISE);
        // A lower limit never makes the same work quicker, so any such gain is noise.
        let later = |(place, &higher): (usize, &&'a Run)| {
            self.runs[place + 1..].iter().map(move |&lower| (higher, lower))
        };
        let gains = self.runs.iter().enumerate().flat_map(later).map(|(higher, lower)| {
            (1.0 - lower.seconds / higher.seconds, higher.limit_watts, lower.limit_watts)
        });
        let gain = gains.max_by(|one, other| one.0.total_cmp(&other.0)).filter(|gain| gain.0 > 2.0 * timing);
        let estimated = self.runs.iter().map(|run| run.estimated_joules / run.joules).fold(0.0, f64::max);
        let noise = timing.max(gain.map_or(0.0, |gain| gain.0));
        let next = self.least_of(|run| run.limit_watts != self.best.limit_watts);
        let close = next
            .map(|next| (next.joules / self.best.joules - 1.0, next.limit_watts))
            .filter(|gap| gap.0 < noise);
        let doubts = [
            (shortest < SHORTEST_SECONDS).then(|| {
                format!("A run of {shortest:.1} s is too short to be sure. Give the command a minute of work.")
            }),
            gain.map(|(gain, higher, lower)| {
                format!(
                    "The runs are noisy: {lower} W was {} quicker than {higher} W. Run the command once before, so that its caches are warm.",
                    percent(gain)
                )
            }),
            close.map(|(gap, next)| {
                let (best, gap, noise) = (self.best.limit_watts, percent(gap), percent(noise));
                format!("{best} W and {next} W cannot be told apart: they differ by {gap}, and the noise is about {noise}.")
            }),
            (estimated > 0.1).then(|| format!("{} of one run's energy is estimated, for a gap in the readings.", percent(estimated))),
        ];
        doubts.into_iter().flatten().collect()
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use sjoule_energy::testing::{seeded, watts};

    use super::*;

    #[test]
    fn a_run_is_named_after_the_limit_that_the_driver_has_made_of_the_wish() {
        let gpus = |limits: [u64; 2]| limits.map(|limit| Range { limit: watts(limit), ..Range::default() });
        let in_force =
            [[100, 100], [100, 150], [150, 120], [80, 90]].map(|limits| limit_in_force(100, &gpus(limits)));
        assert_eq!(in_force, [100, 100, 120, 90]);
    }

    /// From each run's limit, seconds and mean watts.
    pub fn runs(figures: &[(u64, f64, f64)]) -> Vec<Run> {
        let run = |&(limit_watts, seconds, watts)| Run {
            limit_watts,
            seconds,
            joules: seconds * watts,
            estimated_joules: 0.0,
        };
        figures.iter().map(run).collect()
    }

    #[test]
    fn the_limits_lie_within_the_gpus_range_and_each_comes_once() {
        let gpu = |least, most| [Range { least: Some(watts(least)), most, ..Range::default() }];
        let limits = |asked: &[u64], gpus: &[Range]| {
            limits_to_try(asked, gpus).map(|(limits, notes)| (limits, notes.len())).ok()
        };
        assert_eq!(limits(&[], &gpu(200, watts(700))), Some((vec![700, 595, 490, 385, 280], 0)));
        assert_eq!(limits(&[], &gpu(150, watts(251))), Some((vec![251, 215, 175, 150], 0)));
        assert_eq!(limits(&[100, 900, 200, 400], &gpu(200, watts(700))), Some((vec![200, 700, 400], 2)));
        assert_eq!(limits(&[300, 150], &gpu(0, NO_LIMIT)), Some((vec![300, 150], 0)));
        assert_eq!(
            [limits(&[], &gpu(0, NO_LIMIT)), limits(&[800, 900], &gpu(200, watts(700)))],
            [None, None]
        );
    }

    #[test]
    fn runs_that_are_short_noisy_or_close_are_doubted_and_clear_ones_are_not() {
        let doubts = |figures: &[_]| Choice::of(&runs(figures), None).unwrap().doubts().join("\n");
        assert_eq!(doubts(&[(700, 60.0, 1300.0), (550, 63.0, 1150.0), (400, 78.0, 1000.0)]), "");
        assert!(doubts(&[(700, 6.0, 1300.0), (550, 6.3, 1150.0)]).starts_with("A run of 6.0 s is too short"));
        let cold = doubts(&[(700, 70.0, 1200.0), (550, 63.0, 1250.0)]);
        assert!(
            cold.contains("550 W was 10% quicker than 700 W") && cold.contains("cannot be told apart"),
            "{cold}"
        );
        assert!(
            doubts(&[(700, 60.0, 900.0), (550, 60.1, 895.0)])
                .starts_with("550 W and 700 W cannot be told apart")
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_best_is_quick_enough_and_no_other_that_is_uses_less(
            figures in prop::collection::vec((1.0..99.0, 100.0..999.0), 1..8), most in prop::option::of(0.0..1.0),
        ) {
            let runs = runs(&Vec::from_iter((1..).zip(figures).map(|(limit, (seconds, watts))| (limit, seconds, watts))));
            let (best, highest) = (Choice::of(&runs, most).unwrap().best, &runs[runs.len() - 1]);
            let is_quick = |run: &Run| most.is_none_or(|most| run.seconds <= highest.seconds * (1.0 + most));
            prop_assert!(is_quick(best) && runs.iter().all(|run| !is_quick(run) || run.joules >= best.joules));
        }
    }
}
