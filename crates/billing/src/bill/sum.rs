//! The sum of some runs.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::pricing::{Overhead, Portion, PricedEnergy, PricedFigures};
use crate::rates::Rates;
use crate::run_energy::NoEnergy;

/// Runs that have no figure are counted, and not summed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sum {
    pub jobs: u32,
    pub missing: u32,
    pub impossible: u32,
    pub amounts: PricedEnergy,
    /// A run bears this by its time, also if it has no figure.
    pub embodied_kg: Option<f64>,
}

impl Sum {
    /// One run that is billed `amounts`, unless it `lacks` a figure.
    pub(crate) fn of_run(lacks: Option<NoEnergy>, amounts: PricedEnergy) -> Self {
        match lacks {
            None => Self { jobs: 1, amounts, ..Self::default() },
            Some(NoEnergy::Missing) => Self { missing: 1, ..Self::default() },
            Some(NoEnergy::Impossible) => Self { impossible: 1, ..Self::default() },
        }
    }

    /// The same for some of its `portions`.
    pub(super) fn of_portions(lacks: Option<NoEnergy>, portions: &[Portion]) -> Self {
        let embodied_kg =
            portions.iter().filter_map(|portion| portion.embodied_kg).reduce(|sum, kg| sum + kg);
        Self { embodied_kg, ..Self::of_run(lacks, portions.iter().map(|portion| portion.amounts).sum()) }
    }

    /// Unknown, and not 0, if no run has a figure.
    pub fn joules(&self) -> Option<u64> {
        (self.jobs > 0).then_some(self.amounts.joules)
    }

    pub fn figures(&self, rates: &Rates, overhead: Option<Overhead>) -> PricedFigures {
        let figures =
            self.joules().map_or_else(PricedFigures::default, |_| self.amounts.figures(rates, overhead));
        PricedFigures { embodied_co2e_kg: self.embodied_kg, ..figures }
    }
}

impl AddAssign for Sum {
    fn add_assign(&mut self, more: Self) {
        self.jobs = self.jobs.saturating_add(more.jobs);
        self.missing = self.missing.saturating_add(more.missing);
        self.impossible = self.impossible.saturating_add(more.impossible);
        self.amounts += more.amounts;
        self.embodied_kg =
            more.embodied_kg.map(|kg| kg + self.embodied_kg.unwrap_or(0.0)).or(self.embodied_kg);
    }
}
