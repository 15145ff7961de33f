//! Compares what the node was charged with what its meter later showed of that time, and corrects the charges.

use std::time::Duration;

use super::belief::Belief;
use super::is_at_work;
use super::learned::Fit;
use super::load_history::{LoadHistory, Stretch, load_of};
use crate::accounts::Correction;
use crate::model::Parts;
use crate::{Energy, Moment, Power};

/// A charge for work whose gain is new is provisional. It becomes final after this long.
const LONGEST_PROVISIONAL: Duration = Duration::from_secs(120);
/// The errors of the observations' timestamps cancel out only over about this long. So no younger step is charged for
/// them.
const AVERAGING_TIME: Duration = Duration::from_secs(60);

/// Each correction has to visit all steps. So one that is under this fraction of the charge waits until an observation
/// covers its time.
const NEGLIGIBLE: f64 = 0.003;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Revision {
    /// The charges up to this time are final.
    pub revised: Moment,
    /// The observations cover the time up to this.
    pub shown: Moment,
    /// The charges up to this time have been compared with an observation.
    pub compared: Moment,
    /// The part of the last observation's residual that belongs to that observation's own time.
    pub timed_residual: Power,
    /// The other part. It is right only in the sum over many observations.
    pub untimed_residual: Power,
    /// Whether the CPU gain and the GPU gain were new at the last revision.
    pub were_new: [bool; 2],
}

/// The current estimates, from which the charges are worked out again.
pub struct RevisionInputs<'a> {
    pub belief: &'a Belief,
    /// `belief` as [`Belief::cautious`] gives it. Provisional charges use this.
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

    /// Works out the charges up to `settled` again. A charge is final once the observations cover its time and its
    /// gains are no longer new. Until then it follows the model.
    pub fn revise(
        &mut self,
        history: &mut LoadHistory,
        settled: Moment,
        inputs: &RevisionInputs,
    ) -> Vec<Correction> {
        let (mut corrections, mut untimed) = (Vec::new(), Energy::ZERO);
        let are_new = [inputs.fit.cpu, inputs.fit.gpus].map(|gain| gain.unwrap_or_default().is_new());
        let were_new = std::mem::replace(&mut self.were_new, are_new);
        history.revise(self.revised, settled, |Stretch { from, to, terms, charged }| {
            let (time, load, [.., heat]) = (to.since(from), load_of(terms), terms);
            let mut model = inputs.cautious.model(heat, inputs.least);
            let is_shown = from + time / 2 <= self.shown;
            if is_shown {
                let [cpu, gpus] = is_at_work(load, inputs.idle, model.power(load).as_f64());
                let [was_provisional, is_provisional] = [were_new, are_new]
                    .map(|[cpu_is_new, gpus_are_new]| (cpu && cpu_is_new) || (gpus && gpus_are_new));
                if !is_provisional || to + LONGEST_PROVISIONAL < self.shown {
                    model = inputs.belief.model(heat, inputs.least);
                    self.revised = if from <= self.revised { to } else { self.revised };
                }
                // The residual is charged once, with the first observation that covers this time.
                let is_first = to > self.compared;
                self.compared = self.compared.max(to);
                if is_first && !is_provisional {
                    (model.rest, untimed) =
                        (model.rest + self.timed_residual, untimed + self.untimed_residual * time);
                } else if !is_provisional && !was_provisional {
                    return Energy::ZERO;
                }
            }
            let change = model.power(load) * time - charged;
            if !is_shown && change.as_f64().abs() < NEGLIGIBLE * charged.as_f64() {
                return Energy::ZERO;
            }
            corrections.push(Correction::new(from, to, change));
            change
        });
        corrections.push(Correction::new(self.compared - AVERAGING_TIME, self.compared, untimed));
        corrections.retain(|correction| correction.energy != Energy::ZERO);
        corrections
    }
}
