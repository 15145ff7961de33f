//! The energy that a step reports to Slurm, worked out from the ledger's statements.

use std::time::Duration;

use super::{Component, Energy, FRESH, Moment, Power};

/// A step's energy may be off by its power times this. At both its start and its end, that allows for one tick of a
/// counter and for the age of a fresh reading.
const TIMING_ERROR: Duration = FRESH.saturating_mul(4);

/// A step's charge at one moment, as a ledger states it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Statement {
    pub at: Moment,
    pub energy: Energy,
    pub power: Option<Power>,
    /// The node's breakdown, as running totals.
    pub components: Vec<Component>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepFigure {
    /// The latest statement that was believed.
    pub statement: Statement,
    /// The figure that Slurm was last given.
    pub energy: Energy,
}

impl StepFigure {
    pub fn new(began: Moment) -> Self {
        Self { statement: Statement { at: began, ..Statement::default() }, energy: Energy::ZERO }
    }

    /// The step's figure at `now`. `latest` is a statement that has come since the last call.
    pub fn at(mut self, now: Moment, latest: Option<Statement>, extrapolate: bool) -> Self {
        let carried = |statement: &Statement, to: Moment| {
            let age = to.since(statement.at);
            statement.energy
                + statement.power.unwrap_or_default() * if extrapolate { age } else { age.min(FRESH) }
        };
        // A ledger that was started anew knows less than the step does, until it has measured some power.
        let believed =
            latest.filter(|new| new.power.is_some() || new.energy >= carried(&self.statement, new.at));
        if let Some(statement) = believed {
            self.statement = statement;
        }
        let energy = carried(&self.statement, now);
        // A fall within the error of a reading is noise. A larger one is a counter correcting an estimate.
        let noise = self.statement.power.unwrap_or_default() * TIMING_ERROR;
        self.energy = if self.energy - energy <= noise { energy.max(self.energy) } else { energy };
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, joules, watts};

    fn statement(seconds: f64, energy: u64, power: Option<u64>) -> Option<Statement> {
        Some(Statement {
            at: at(seconds),
            energy: joules(energy),
            power: power.map(watts),
            components: vec![],
        })
    }

    /// Told at second 10 that it has used 1000 J, at 100 W.
    fn told() -> StepFigure {
        StepFigure::new(at(0.0)).at(at(10.0), statement(10.0, 1000, Some(100)), true)
    }

    #[test]
    fn the_last_statement_is_carried_forward_unless_the_site_forbids_it() {
        assert_eq!([true, false].map(|on| told().at(at(20.0), None, on).energy.whole()), [2000, 1005]);
    }

    #[test]
    fn a_small_fall_is_noise_and_a_large_one_is_a_correction() {
        let after = |energy| told().at(at(10.0), statement(10.0, energy, Some(100)), true).energy.whole();
        assert_eq!([990, 900].map(after), [1000, 900]);
    }

    #[test]
    fn a_new_ledger_that_knows_no_power_does_not_lower_the_figure() {
        assert_eq!(told().at(at(20.0), statement(20.0, 1000, None), true).energy, joules(2000));
    }
}
