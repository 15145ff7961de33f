//! The options that set the price, the carbon intensity and the PUE.

use anyhow::{Context, Error};
use sjoule_billing::rates::{Given, Kind, Rate, Rates, pue};
use sjoule_node::config::syntax::Conf;
use sjoule_node::config::{TOOL_KEYS, node_file};

use crate::ui::output;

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
    /// The facility's energy for each kWh that the nodes use; cost and CO2e are of that
    #[arg(long, value_name = "FACTOR", value_parser = pue)]
    pue: Option<f64>,
}

impl Arguments {
    /// The rates that the options give, and for the others the defaults in /etc/sjoule.conf. Reads their files.
    pub fn load(&self) -> anyhow::Result<Rates> {
        let read = node_file::read();
        // Report each line that is skipped: nobody would notice that a bill lacks the site's PUE.
        node_file::skipped_lines(&read).iter().for_each(output::note);
        let defaults = read.unwrap_or_default();
        let [price_key, intensity_key, pue_key] = TOOL_KEYS;
        let rate = |given: &Option<Given>, key, kind| match given {
            Some(given) => Rate::load(given, kind).map(Some),
            None => default(&defaults, key, |text| {
                Rate::load(&Given::parse(text, kind).map_err(Error::msg)?, kind)
            }),
        };
        Ok(Rates {
            price: rate(&self.price, price_key, Kind::Price)?,
            carbon_intensity: rate(&self.carbon_intensity, intensity_key, Kind::CarbonIntensity)?,
            pue: match self.pue {
                None => default(&defaults, pue_key, |text| pue(text).map_err(Error::msg))?,
                given => given,
            },
        })
    }
}

fn default<T>(conf: &Conf, key: &str, read: impl Fn(&str) -> anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    let read = |text| read(text).with_context(|| format!("{key}={text} in {}", node_file::PATH));
    conf.value(key).map(read).transpose()
}
