//! Reads the rows of kind `learned`, and puts them into what a ledger has learned.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use sjoule_energy::estimator::learned::Learned;
use sjoule_energy::{Fit, Gain, Power};
use sjoule_node::text::shortened;
use sjoule_node::trace::Item;
use sjoule_node::trace::learned::{FOLLOWS_GPUS, Fact, Load, QUANTITIES, Quantity};

use super::rows::{Unknown, short_text};
use super::table::{Column, Row};

/// `None` for a name of a later release.
pub fn item(row: &Row, unknown: &mut Unknown) -> anyhow::Result<Option<Item>> {
    let name = short_text(row, Column::Name)?.to_ascii_lowercase();
    ensure!(!name.is_empty(), "the column `name` is empty; it should be a name such as `cpu_gain`");
    if name == FOLLOWS_GPUS {
        return match row.text(Column::Value).to_ascii_lowercase().as_str() {
            word @ ("yes" | "no") => Ok(Some(Item::FollowsGpus(word == "yes"))),
            other => bail!("{name} is \"{}\"; it must be yes or no", shortened(other, 40)),
        };
    }
    let Some((_, quantity)) = QUANTITIES.into_iter().find(|(known, _)| *known == name) else {
        unknown.note("learned value", &name);
        return Ok(None);
    };
    let (value, range) = (row.number(Column::Value)?, quantity.range());
    ensure!(
        range.contains(&value),
        "{name} is {value:?}; it must be from {} to {}",
        range.start(),
        range.end()
    );
    let meter = if quantity.is_of_meter() { short_text(row, Column::Meter)? } else { String::new() };
    ensure!(
        !(quantity.is_of_meter() && meter.is_empty()),
        "the column `meter` is empty; it should name the meter that has this {name}"
    );
    Ok(Some(Item::Learned(Fact { quantity, meter, value })))
}

pub fn apply(Fact { quantity, meter, value }: Fact, learned: &mut Learned) -> anyhow::Result<()> {
    let Learned { fit, responses, .. } = learned;
    let too_early = |load| {
        format!("{} comes before {}; put it after that row", quantity.name(), Quantity::Gain(load).name())
    };
    let time = || Duration::from_secs_f64(value);
    let response = || responses.entry(meter).or_default();
    match quantity {
        Quantity::Gain(load) => gain(fit, load).get_or_insert_default().value = value,
        Quantity::Doubt(load) => gain(fit, load).as_mut().with_context(|| too_early(load))?.doubt = value,
        Quantity::Seen(load) => gain(fit, load).as_mut().with_context(|| too_early(load))?.seen = time(),
        Quantity::Rest => fit.rest = Some(Power::from_watts(value)),
        Quantity::Window => response().window = Some(time()),
        Quantity::Delay => response().delay = Some(time()),
        Quantity::Refresh => response().refresh = Some(time()),
        Quantity::Resolution => response().resolution = Some(Power::from_watts(value)),
        Quantity::Noise => response().noise = Some(value),
    }
    Ok(())
}

fn gain(fit: &mut Fit, load: Load) -> &mut Option<Gain> {
    match load {
        Load::Cpu => &mut fit.cpu,
        Load::Gpus => &mut fit.gpus,
        Load::Fans => &mut fit.fans,
    }
}
