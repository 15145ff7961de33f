//! Holds what the node was charged against what its meter has since shown of that time.

use std::time::Duration;

use super::belief::Belief;
use super::learned::Fit;
use super::load_history::{LoadHistory, load_of};
use super::{WORK, above};
use crate::energy::accounts::Correction;
use crate::energy::node::model::Parts;
use crate::energy::{Energy, Moment, Power};

/// The charge for work whose gain is new becomes final after this long.
const LONGEST_DOUBT: Duration = Duration::from_secs(120);
/// The errors of the figures' times cancel out only over about this long, so they go to no step that is younger.
const LONG_RUN: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Revision {
    /// The charges up to `revised` are final. The figures have shown the time up to `shown`.
    pub revised: Moment,
    pub shown: Moment,
    /// The charges up to this have been revised at least once.
    pub reached: Moment,
    /// The watts of the last figure that the fit does not explain, as far as they belong to its time.
    pub unexplained: Power,
    /// The others, which are right only in the sum over many figures.
    pub untimed: Power,
}

/// What the charges are held against.
pub struct Knowledge<'a> {
    pub belief: &'a Belief,
    /// The same, as far as a step may be charged by it.
    pub cautious: Belief,
    pub fit: &'a Fit,
    pub idle: Parts,
    pub least: Parts,
}

impl Revision {
    /// Leaves the charges up to `moment` as they are.
    pub fn skip_to(&mut self, moment: Moment) {
        self.revised = self.revised.max(moment);
    }

    /// Revises the charges up to `settled`. Work whose gain is still new is revised again with each figure.
    pub fn revise(
        &mut self,
        history: &mut LoadHistory,
        settled: Moment,
        known: &Knowledge,
    ) -> Vec<Correction> {
        let (mut corrections, mut untimed) = (Vec::new(), Energy::ZERO);
        history.revise(self.revised, |stretch| {
            let (time, load, [.., heat]) =
                (stretch.to.since(stretch.from), load_of(stretch.terms), stretch.terms);
            if stretch.to > settled || stretch.from + time / 2 > self.shown {
                return None;
            }
            let cautious = known.cautious.model(heat, known.least);
            let (work, least_work) = (above(load, known.idle), WORK * cautious.power(load).as_f64());
            let is_new = [(known.fit.cpu, work.cpu), (known.fit.gpus, work.gpus)]
                .iter()
                .any(|(gain, work)| gain.unwrap_or_default().is_new() && *work > least_work);
            let is_final = !is_new || stretch.to + LONGEST_DOUBT < self.shown;
            let is_first = stretch.to > self.reached;
            self.reached = self.reached.max(stretch.to);
            if is_final && stretch.from <= self.revised {
                self.revised = stretch.to;
            }
            let mut model = if is_final { known.belief.model(heat, known.least) } else { cautious };
            match (is_new, is_first) {
                (true, _) => {}
                (false, true) => {
                    (model.rest, untimed) = (model.rest + self.unexplained, untimed + self.untimed * time)
                }
                (false, false) => return Some(Energy::ZERO),
            }
            let change = model.power(load) * time - stretch.charged;
            corrections.push(Correction::new(stretch.from, change));
            Some(change)
        });
        corrections.push(Correction::new(self.reached - LONG_RUN, untimed));
        corrections.retain(|correction| correction.energy != Energy::ZERO);
        corrections
    }
}
