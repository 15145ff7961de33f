//! What a kWh costs and emits: a number, or a file of values over time.

mod columns;
pub mod file;
mod series;
mod sheet;
mod units;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::ops::{AddAssign, Range};
use std::path::Path;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

pub use self::series::Series;
use crate::input::numbers;
use crate::input::written::shown;

pub const JOULES_PER_KWH: f64 = 3.6e6;
/// Twice the size of the longest history that a grid operator publishes as one file.
const LARGEST_FILE: u64 = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Price,
    CarbonIntensity,
}

impl Kind {
    pub fn unit(self, currency: Option<&str>) -> String {
        match (self, currency) {
            (Self::Price, None) => "per kWh".into(),
            (Self::Price, Some(currency)) => format!("{currency} per kWh"),
            (Self::CarbonIntensity, _) => "g CO2e per kWh".into(),
        }
    }

    fn check(self, value: f64) -> Result<f64, String> {
        let least = if self == Self::Price { -1e9 } else { 0.0 };
        if (least..=1e9).contains(&value) {
            Ok(value)
        } else {
            Err(format!("it should be from {least} to 1000000000"))
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if *self == Self::Price { "price" } else { "carbon intensity" })
    }
}

/// A rate as the user gave it.
#[derive(Clone, Debug)]
pub enum Given {
    Number(f64),
    /// `FILE` or `FILE:COLUMN`.
    File(String),
}

impl Given {
    pub fn parse(text: &str, kind: Kind) -> Result<Self, String> {
        match text.parse() {
            Ok(number) => kind.check(number).map(Self::Number),
            Err(_) if text.is_empty() || numbers::is_number(text) => {
                Err("give a number with a decimal point and no unit, or a file".to_owned())
            }
            Err(_) => Ok(Self::File(text.to_owned())),
        }
    }
}

pub fn pue(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|pue| (1.0..=10.0).contains(pue))
        .ok_or_else(|| "give a number from 1 to 10".to_owned())
}

/// A price or a carbon intensity. In JSON it is its number, or `{"file", "column"}`.
#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Rate {
    Flat(f64),
    Varying {
        file: String,
        column: String,
        #[serde(skip)]
        series: Series,
    },
}

impl Rate {
    pub fn load(given: &Given, kind: Kind) -> anyhow::Result<Self> {
        let text = match given {
            Given::Number(number) => return Ok(Self::Flat(*number)),
            Given::File(text) => text,
        };
        // A file's name and a column's title may both hold a colon.
        let splits = text.rmatch_indices(':').map(|(at, _)| (&text[..at], Some(&text[at + 1..])));
        let whole = (text.as_str(), None);
        let (path, column) =
            [whole].into_iter().chain(splits).find(|(path, _)| Path::new(path).exists()).unwrap_or(whole);
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .with_context(|| format!("the {kind} is not a number, and cannot be read from {path}"))?;
        ensure!(
            bytes.len() as u64 <= LARGEST_FILE,
            "{path} is over {} MiB; keep only the years that you bill",
            LARGEST_FILE >> 20
        );
        let contents =
            file::read(&bytes, kind, column, &TimeZone::system()).with_context(|| path.to_owned())?;
        Ok(Self::Varying {
            file: path.to_owned(),
            column: contents.column,
            series: Series::new(&contents.intervals),
        })
    }

    /// The mean over `span`, or the first part of it that has no value.
    fn mean(&self, span: &Range<Timestamp>) -> Result<f64, Range<Timestamp>> {
        match self {
            Self::Flat(value) => Ok(*value),
            Self::Varying { series, .. } => series.mean(span),
        }
    }

    fn uncovered(&self, kind: Kind, span: &Range<Timestamp>) -> Option<String> {
        let Self::Varying { file, series, .. } = self else { return None };
        let (gap, extent, zone) = (series.mean(span).err()?, series.extent(), TimeZone::system());
        let [from, to, first, last] =
            [gap.start, gap.end, extent.start, extent.end].map(|time| shown(time, &zone));
        Some(format!("{file} has no {kind} from {from} to {to}; its values run from {first} to {last}"))
    }

    /// A warning, if the rate seems to be in another unit.
    fn doubt(&self, kind: Kind, currency: Option<&str>) -> Option<String> {
        let (value, title) = match self {
            Self::Flat(value) => (*value, ""),
            Self::Varying { series, column, .. } => (series.typical(), column.as_str()),
        };
        let likely = units::likely_unit(kind, value, &format!("{} {title}", currency.unwrap_or_default()))?;
        let (value, unit) = ((value * 1e6).round() / 1e6, kind.unit(currency));
        let (what, remedy) = match self {
            Self::Flat(_) => (format!("the {kind} is {value} {unit}"), "convert it"),
            Self::Varying { file, .. } => {
                let file = Path::new(file).file_name().unwrap_or_default().to_string_lossy();
                let remedy = match kind {
                    Kind::Price => "name its unit in the column's title, as in EUR/MWh or p/kWh",
                    Kind::CarbonIntensity => "name its unit in the column's title, as in kg/kWh or kg/MWh",
                };
                (format!("the {kind} in {file} is typically {value} {unit}"), remedy)
            }
        };
        let or_currency =
            if kind == Kind::Price && currency.is_none() { ", or name the currency" } else { "" };
        Some(format!("{what}, which is unusual; if it is {likely}, {remedy}{or_currency}"))
    }

    fn described(&self, unit: &str) -> String {
        match self {
            Self::Flat(value) => format!("{value} {unit}"),
            Self::Varying { file, column, .. } => format!("\"{column}\" in {file}"),
        }
    }
}

/// The rates in force. Each may be unset.
#[derive(Debug, Default, Serialize)]
pub struct Rates {
    pub price: Option<Rate>,
    pub carbon_intensity: Option<Rate>,
    pub pue: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub currency: Option<String>,
}

impl Rates {
    /// Whether it matters when the energy was used.
    pub fn vary(&self) -> bool {
        [&self.price, &self.carbon_intensity].iter().any(|rate| matches!(rate, Some(Rate::Varying { .. })))
    }

    /// The kWh that the facility drew for `joules` at the nodes.
    pub fn facility_kwh(&self, joules: f64) -> f64 {
        joules / JOULES_PER_KWH * self.pue.unwrap_or(1.0)
    }

    /// Each rate that is set.
    fn each(&self) -> impl Iterator<Item = (Kind, &Rate)> {
        let rates = [(Kind::Price, &self.price), (Kind::CarbonIntensity, &self.carbon_intensity)];
        rates.into_iter().filter_map(|(kind, rate)| Some((kind, rate.as_ref()?)))
    }

    /// The charge for `joules` that were used evenly over `span`. An amount is unknown if its file lacks some of
    /// that time.
    pub fn charge(&self, joules: f64, span: &Range<Timestamp>) -> Charge {
        let kwh = self.facility_kwh(joules);
        let amount = |rate: &Option<Rate>| match rate {
            Some(rate @ Rate::Varying { .. }) if joules > 0.0 => kwh * rate.mean(span).unwrap_or(f64::NAN),
            _ => 0.0,
        };
        Charge { cost: amount(&self.price), co2e_kg: amount(&self.carbon_intensity) / 1000.0 }
    }

    /// Whether each rate has one value for all of `span`.
    pub fn are_steady(&self, span: &Range<Timestamp>) -> bool {
        self.each().all(|(_, rate)| !matches!(rate, Rate::Varying { series, .. } if !series.is_steady(span)))
    }

    /// Says which time in `span` the files lack. `None` if they have all of it.
    pub fn gaps(&self, span: &Range<Timestamp>) -> Option<String> {
        let gaps = self.each().filter_map(|(kind, rate)| rate.uncovered(kind, span));
        gaps.reduce(|one, other| format!("{one}; {other}"))
    }

    /// The CO2e and the cost of `joules`, if they are known. `summed` is the sum of the charges of its parts.
    /// A flat rate is applied to the whole, so that no rounding errors add up.
    pub fn settle(&self, joules: f64, summed: Charge) -> [Option<f64>; 2] {
        let amount = |rate: &Option<Rate>, summed: f64, unit: f64| match rate.as_ref()? {
            Rate::Flat(rate) => Some(self.facility_kwh(joules) * (rate / unit)),
            Rate::Varying { .. } => Some(summed).filter(|summed| !summed.is_nan()),
        };
        [amount(&self.carbon_intensity, summed.co2e_kg, 1000.0), amount(&self.price, summed.cost, 1.0)]
    }

    /// Says of each file whose values end before `time` when they do.
    pub fn ended_before(&self, time: Timestamp) -> Vec<String> {
        let ended = self.each().filter_map(|(kind, rate)| {
            let Rate::Varying { file, series, .. } = rate else { return None };
            let end = Some(series.extent().end).filter(|&end| end < time)?;
            Some(format!("{file} has no {kind} after {}", shown(end, &TimeZone::system())))
        });
        ended.collect()
    }

    /// A warning for each rate that seems to be in another unit.
    pub fn doubts(&self) -> Vec<String> {
        self.each().filter_map(|(kind, rate)| rate.doubt(kind, self.currency.as_deref())).collect()
    }

    /// The name and the value of each rate that is set, in words.
    pub fn described(&self) -> Vec<(&'static str, String)> {
        let rates = self.each().map(|(kind, rate)| {
            let name = if kind == Kind::Price { "Price" } else { "Carbon intensity" };
            (name, rate.described(&kind.unit(self.currency.as_deref())))
        });
        rates.chain(self.pue.map(|pue| ("PUE", pue.to_string()))).collect()
    }
}

/// What some energy emitted and cost, at the rates that vary over time. An amount is 0 if its rate does not. It is
/// NaN if it is unknown, so that every sum that includes it is unknown too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Charge {
    pub co2e_kg: f64,
    pub cost: f64,
}

impl Charge {
    pub fn scaled(self, factor: f64) -> Self {
        if factor == 0.0 {
            Self::default()
        } else {
            Self { co2e_kg: self.co2e_kg * factor, cost: self.cost * factor }
        }
    }

    pub fn is_known(self) -> bool {
        !(self.co2e_kg + self.cost).is_nan()
    }
}

impl AddAssign for Charge {
    fn add_assign(&mut self, other: Self) {
        self.co2e_kg += other.co2e_kg;
        self.cost += other.cost;
    }
}

#[cfg(test)]
mod tests;
