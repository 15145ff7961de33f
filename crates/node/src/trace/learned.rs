//! The rows of kind `learned`: what the node had learned when the trace began.

use std::ops::RangeInclusive;
use std::time::Duration;

use sjoule_energy::Power;
use sjoule_energy::estimator::learned::Learned;

use super::Item;

/// The name of the one row whose value is `yes` or `no`.
pub const FOLLOWS_GPUS: &str = "follows_gpus";

/// The rows whose value is a number, in the order in which they are written.
pub const QUANTITIES: [(&str, Quantity); 15] = [
    ("cpu_gain", Quantity::Gain(Load::Cpu)),
    ("cpu_gain_doubt", Quantity::Doubt(Load::Cpu)),
    ("cpu_gain_seen_seconds", Quantity::Seen(Load::Cpu)),
    ("gpu_gain", Quantity::Gain(Load::Gpus)),
    ("gpu_gain_doubt", Quantity::Doubt(Load::Gpus)),
    ("gpu_gain_seen_seconds", Quantity::Seen(Load::Gpus)),
    ("fan_gain", Quantity::Gain(Load::Fans)),
    ("fan_gain_doubt", Quantity::Doubt(Load::Fans)),
    ("fan_gain_seen_seconds", Quantity::Seen(Load::Fans)),
    ("rest_watts", Quantity::Rest),
    ("window_seconds", Quantity::Window),
    ("delay_seconds", Quantity::Delay),
    ("refresh_seconds", Quantity::Refresh),
    ("resolution_watts", Quantity::Resolution),
    ("noise_ratio", Quantity::Noise),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    Cpu,
    Gpus,
    Fans,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantity {
    Gain(Load),
    Doubt(Load),
    Seen(Load),
    Rest,
    Window,
    Delay,
    Refresh,
    Resolution,
    Noise,
}

/// One learned number.
#[derive(Clone, Debug, PartialEq)]
pub struct Fact {
    pub quantity: Quantity,
    /// Empty unless the quantity is of a meter.
    pub meter: String,
    /// Within the quantity's range.
    pub value: f64,
}

impl Quantity {
    pub fn name(self) -> &'static str {
        QUANTITIES.iter().find(|(_, quantity)| *quantity == self).map_or("", |(name, _)| name)
    }

    pub fn is_of_meter(self) -> bool {
        matches!(self, Self::Window | Self::Delay | Self::Refresh | Self::Resolution | Self::Noise)
    }

    /// The values that a trace may have. They reach far beyond those of any node.
    pub fn range(self) -> RangeInclusive<f64> {
        match self {
            Self::Gain(_) => -10.0..=10.0,
            Self::Doubt(_) => 0.0..=10.0,
            Self::Seen(_) | Self::Window | Self::Delay | Self::Refresh => 0.0..=86_400.0,
            Self::Rest => -1e6..=1e6,
            Self::Resolution => 0.0..=1e6,
            Self::Noise => 0.0..=1.0,
        }
    }

    fn value_in(self, learned: &Learned, meter: Option<&str>) -> Option<f64> {
        let gain = |load| match load {
            Load::Cpu => learned.fit.cpu,
            Load::Gpus => learned.fit.gpus,
            Load::Fans => learned.fit.fans,
        };
        let response = meter.and_then(|meter| learned.responses.get(meter));
        let seconds = |time: Duration| time.as_secs_f64();
        match self {
            Self::Gain(load) => Some(gain(load)?.value),
            Self::Doubt(load) => Some(gain(load)?.doubt),
            Self::Seen(load) => Some(seconds(gain(load)?.seen)),
            Self::Rest => learned.fit.rest.map(Power::as_f64),
            Self::Window => response?.window.map(seconds),
            Self::Delay => response?.delay.map(seconds),
            Self::Refresh => response?.refresh.map(seconds),
            Self::Resolution => response?.resolution.map(Power::as_f64),
            Self::Noise => response?.noise,
        }
    }
}

/// All that is known in `learned`, with the response of `meter` alone.
pub fn items(learned: &Learned, meter: Option<&str>) -> Vec<Item> {
    let facts = QUANTITIES.into_iter().filter_map(|(_, quantity)| {
        let (least, most) = quantity.range().into_inner();
        let value = quantity.value_in(learned, meter)?.clamp(least, most);
        let meter = meter.filter(|_| quantity.is_of_meter()).unwrap_or_default().into();
        Some(Item::Learned(Fact { quantity, meter, value }))
    });
    facts.chain(learned.follows_gpus.map(Item::FollowsGpus)).collect()
}
