//! The options that set the price and its currency, the carbon intensity and the PUE.

use anyhow::Error;
use sjoule_billing::rates::{Given, Kind, Rate, Rates, pue};

use super::site::{Defaults, Key};

/// The options of each subcommand that shows cost and CO2e.
#[derive(Default, clap::Args)]
#[group(id = "rates")]
pub struct Arguments {
    /// Grams of CO2e for a kWh: a number, or a FILE or FILE:COLUMN of values over time
    #[arg(long, value_name = "GRAMS", allow_negative_numbers = true)]
    #[arg(value_parser = |text: &str| Given::parse(text, Kind::CarbonIntensity))]
    carbon_intensity: Option<Given>,
    /// The price of a kWh, in any currency: a number, or a FILE or FILE:COLUMN of values over time
    #[arg(long, allow_negative_numbers = true, value_parser = |text: &str| Given::parse(text, Kind::Price))]
    price: Option<Given>,
    /// The currency of the price, such as EUR
    #[arg(long, value_name = "NAME")]
    currency: Option<String>,
    /// The facility's energy for each kWh that the nodes use; cost and CO2e are of that
    #[arg(long, value_name = "FACTOR", value_parser = pue)]
    pue: Option<f64>,
}

impl Arguments {
    /// The rates that the options give, and for the others the site's `defaults`. Reads their files.
    pub fn load(&self, defaults: &Defaults) -> anyhow::Result<Rates> {
        let rate = |given: &Option<Given>, key, kind| match given {
            Some(given) => Rate::load(given, kind).map(Some),
            None => {
                defaults.parse(key, |text| Rate::load(&Given::parse(text, kind).map_err(Error::msg)?, kind))
            }
        };
        Ok(Rates {
            price: rate(&self.price, Key::Price, Kind::Price)?,
            carbon_intensity: rate(&self.carbon_intensity, Key::CarbonIntensity, Kind::CarbonIntensity)?,
            pue: match self.pue {
                None => defaults.parse(Key::Pue, |text| pue(text).map_err(Error::msg))?,
                given => given,
            },
            currency: self.currency.as_deref().or(defaults.text(Key::Currency)).map(String::from),
        })
    }
}
