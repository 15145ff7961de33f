//! The sum of some runs.

use std::ops::AddAssign;

use crate::pricing::{PricedEnergy, PricedFigures};
use crate::rates::Rates;
use crate::run_energy::NoEnergy;

/// Runs that have no figure are counted, and not summed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sum {
    pub jobs: u32,
    pub missing: u32,
    pub impossible: u32,
    pub amounts: PricedEnergy,
}

impl Sum {
    /// One run that is billed `amounts`, unless it `lacks` a figure.
    pub(super) fn of_run(lacks: Option<NoEnergy>, amounts: PricedEnergy) -> Self {
        match lacks {
            None => Self { jobs: 1, amounts, ..Self::default() },
            Some(NoEnergy::Missing) => Self { missing: 1, ..Self::default() },
            Some(NoEnergy::Impossible) => Self { impossible: 1, ..Self::default() },
        }
    }

    /// Unknown, and not 0, if no run has a figure.
    pub fn joules(&self) -> Option<u64> {
        (self.jobs > 0).then_some(self.amounts.joules)
    }

    pub fn figures(&self, rates: &Rates) -> PricedFigures {
        self.joules().map_or_else(PricedFigures::default, |_| self.amounts.figures(rates))
    }
}

impl AddAssign for Sum {
    fn add_assign(&mut self, more: Self) {
        self.jobs = self.jobs.saturating_add(more.jobs);
        self.missing = self.missing.saturating_add(more.missing);
        self.impossible = self.impossible.saturating_add(more.impossible);
        self.amounts += more.amounts;
    }
}
