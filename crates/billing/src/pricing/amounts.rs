//! Sums of priced energy, and the figures that are shown of them.

use std::iter::Sum;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::rates::{Charge, JOULES_PER_KWH, Rates};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PricedEnergy {
    pub joules: u64,
    /// Only rates that vary over time are summed here. [`Self::figures`] applies the others.
    pub(crate) charge: Charge,
    /// `None` if none of the energy has records.
    pub breakdown: Option<Breakdown>,
}

/// Parts of some energy that only the records know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Breakdown {
    pub estimated_joules: f64,
    /// Of the job's own GPUs: all that they used, and what they used without work.
    pub gpu_joules: f64,
    pub idle_gpu_joules: f64,
    /// From meters that cover only a part of their node.
    pub partial_joules: f64,
    /// What jobs were charged beyond their node's energy, because each paid for all of a shared node.
    pub excess_joules: f64,
}

/// What each joule of a job bears of the energy that no job was charged.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Overhead {
    pub joules: f64,
    pub(crate) charge: Charge,
    /// How much of that energy no job in the input bears. Unlike the others, this is not for each joule.
    pub unbilled_joules: f64,
}

/// A figure is `None` if it was not asked for, or if it is unknown.
#[derive(Clone, Copy, Debug, Default)]
pub struct PricedFigures {
    pub kwh: Option<f64>,
    pub overhead_kwh: Option<f64>,
    pub facility_kwh: Option<f64>,
    pub co2e_kg: Option<f64>,
    pub embodied_co2e_kg: Option<f64>,
    pub cost: Option<f64>,
}

impl PricedEnergy {
    /// The facility's kWh, the CO2e and the cost include the `overhead`.
    pub fn figures(&self, rates: &Rates, overhead: Option<Overhead>) -> PricedFigures {
        let (own, borne) = (self.joules as f64, overhead.unwrap_or_default());
        let (joules, mut charge) = (own + own * borne.joules, self.charge);
        charge += borne.charge.scaled(own);
        let [co2e_kg, cost] = rates.settle(joules, charge);
        PricedFigures {
            kwh: Some(own / JOULES_PER_KWH),
            overhead_kwh: overhead.map(|borne| own * borne.joules / JOULES_PER_KWH),
            facility_kwh: rates.pue.map(|_| rates.facility_kwh(joules)),
            co2e_kg,
            embodied_co2e_kg: None,
            cost,
        }
    }

    /// `joules` of this energy. At rates that vary, they are priced at its mean.
    pub(crate) fn part(&self, joules: f64) -> Self {
        let charge = self.charge.scaled(joules / self.joules.max(1) as f64);
        Self { joules: joules.round() as u64, charge, breakdown: None }
    }
}

impl Breakdown {
    pub(crate) fn to_array(self) -> [f64; 5] {
        [
            self.estimated_joules,
            self.gpu_joules,
            self.idle_gpu_joules,
            self.partial_joules,
            self.excess_joules,
        ]
    }

    pub(crate) fn from_array(
        [estimated_joules, gpu_joules, idle_gpu_joules, partial_joules, excess_joules]: [f64; 5],
    ) -> Self {
        Self { estimated_joules, gpu_joules, idle_gpu_joules, partial_joules, excess_joules }
    }
}

impl AddAssign for Breakdown {
    fn add_assign(&mut self, more: Self) {
        let (mine, more) = (self.to_array(), more.to_array());
        *self = Self::from_array(std::array::from_fn(|at| mine[at] + more[at]));
    }
}

impl AddAssign for PricedEnergy {
    fn add_assign(&mut self, more: Self) {
        self.joules = self.joules.saturating_add(more.joules);
        self.charge += more.charge;
        if let Some(more) = more.breakdown {
            *self.breakdown.get_or_insert_default() += more;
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
