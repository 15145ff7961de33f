//! Holds what the node was charged against what its meter has since shown of that time.

use std::time::Duration;

use super::belief::Belief;
use super::is_at_work;
use super::learned::Fit;
use super::load_history::{LoadHistory, Stretch, load_of};
use crate::energy::accounts::Correction;
use crate::energy::node::model::Parts;
use crate::energy::{Energy, Moment, Power};

/// The charge for work whose gain is new becomes final after this long.
const LONGEST_DOUBT: Duration = Duration::from_secs(120);
/// The errors of the figures' times cancel out only over about this long, so they go to no step that is younger.
const LONG_RUN: Duration = Duration::from_secs(60);

/// Each correction walks all steps, so one of less than this part waits until a figure has shown its time.
const NEGLIGIBLE: f64 = 0.003;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Revision {
    /// The charges up to `revised` are final. The figures have shown the time up to `shown`.
    pub revised: Moment,
    pub shown: Moment,
    /// The charges up to this have been held against a figure.
    pub reached: Moment,
    /// The watts of the last figure that the fit does not explain, as far as they belong to its time.
    pub unexplained: Power,
    /// The others, which are right only in the sum over many figures.
    pub untimed: Power,
    /// Whether the processors' gain and the GPUs' were new at the last revision.
    pub were_new: [bool; 2],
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

    /// Charges the time up to `settled` anew. A charge is final once the figures have shown its time, and its gains
    /// are no longer new. Until then it follows the model.
    pub fn revise(
        &mut self,
        history: &mut LoadHistory,
        settled: Moment,
        known: &Knowledge,
    ) -> Vec<Correction> {
        let (mut corrections, mut untimed) = (Vec::new(), Energy::ZERO);
        let are_new = [known.fit.cpu, known.fit.gpus].map(|gain| gain.unwrap_or_default().is_new());
        let were_new = std::mem::replace(&mut self.were_new, are_new);
        history.revise(self.revised, settled, |Stretch { from, to, terms, charged }| {
            let (time, load, [.., heat]) = (to.since(from), load_of(terms), terms);
            let mut model = known.cautious.model(heat, known.least);
            let is_shown = from + time / 2 <= self.shown;
            if is_shown {
                let [cpu, gpus] = is_at_work(load, known.idle, model.power(load).as_f64());
                let [was_in_doubt, is_in_doubt] =
                    [were_new, are_new].map(|new| (cpu && new[0]) || (gpus && new[1]));
                if !is_in_doubt || to + LONGEST_DOUBT < self.shown {
                    model = known.belief.model(heat, known.least);
                    self.revised = if from <= self.revised { to } else { self.revised };
                }
                // What the fit leaves unexplained is charged once, with the first figure that shows this time.
                let is_first = to > self.reached;
                self.reached = self.reached.max(to);
                if is_first && !is_in_doubt {
                    (model.rest, untimed) = (model.rest + self.unexplained, untimed + self.untimed * time);
                } else if !is_in_doubt && !was_in_doubt {
                    return Energy::ZERO;
                }
            }
            let change = model.power(load) * time - charged;
            if !is_shown && change.as_f64().abs() < NEGLIGIBLE * charged.as_f64() {
                return Energy::ZERO;
            }
            corrections.push(Correction::new(from, change));
            change
        });
        corrections.push(Correction::new(self.reached - LONG_RUN, untimed));
        corrections.retain(|correction| correction.energy != Energy::ZERO);
        corrections
    }
}
