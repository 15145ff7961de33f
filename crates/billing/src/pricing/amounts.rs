//! Sums of priced energy, and the figures that are shown of them.

use std::iter::Sum;
use std::ops::AddAssign;

use crate::rates::{Charge, JOULES_PER_KWH, Rates};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PricedEnergy {
    pub joules: u64,
    /// Only rates that vary over time are summed here. [`Self::figures`] applies the others.
    pub(crate) charge: Charge,
    /// `None` if none of the energy has records.
    pub breakdown: Option<Breakdown>,
}

/// Parts of some energy that only the records know.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Breakdown {
    pub estimated_joules: f64,
    pub idle_gpu_joules: f64,
}

/// A figure is `None` if its rate is not set, or if the energy is unknown.
#[derive(Clone, Copy, Debug, Default)]
pub struct PricedFigures {
    pub kwh: Option<f64>,
    pub facility_kwh: Option<f64>,
    pub co2e_kg: Option<f64>,
    pub cost: Option<f64>,
}

impl PricedEnergy {
    pub fn figures(&self, rates: &Rates) -> PricedFigures {
        let joules = self.joules as f64;
        let [co2e_kg, cost] = rates.settle(joules, self.charge);
        PricedFigures {
            kwh: Some(joules / JOULES_PER_KWH),
            facility_kwh: rates.pue.map(|_| rates.facility_kwh(joules)),
            co2e_kg,
            cost,
        }
    }
}

impl AddAssign for PricedEnergy {
    fn add_assign(&mut self, more: Self) {
        self.joules = self.joules.saturating_add(more.joules);
        self.charge += more.charge;
        if let Some(more) = more.breakdown {
            let breakdown = self.breakdown.get_or_insert_default();
            breakdown.estimated_joules += more.estimated_joules;
            breakdown.idle_gpu_joules += more.idle_gpu_joules;
        }
    }
}

impl Sum for PricedEnergy {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|amounts| sum += amounts);
        sum
    }
}
