//! What was learned about the hardware. Nothing else of the estimator is stored. It is kept across reboots.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Power;

/// A gain is new until the observations have shown work of its kind for this long.
pub const NEW_UNTIL: Duration = Duration::from_secs(50);
/// A gain counts as learned when its standard deviation is below this, which is about a quarter of the prior's.
const LEARNED_STD_DEV: f64 = 0.07;
/// A meter follows a load if the gain is above this. No supply loses that much, so the meter must see the load itself.
const MIN_FOLLOWED_GAIN: f64 = 0.6;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Learned {
    pub fit: Fit,
    /// By the name of the node's meter.
    pub responses: BTreeMap<String, Response>,
    /// The verdict on whether the node's meter covers the GPUs, if there is one.
    pub follows_gpus: Option<bool>,
    pub rapl_reads_high: bool,
    /// The meter that `follows_gpus` and the GPUs' gain are about.
    pub meter: Option<String>,
    /// The GPU verdict and gain of each other meter that has been the node's meter, by its name.
    pub other_meters: BTreeMap<String, GpuCoverage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuCoverage {
    pub follows: Option<bool>,
    pub gain: Option<Gain>,
}

/// How the node's meter depends on the fast meters.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fit {
    pub cpu: Option<Gain>,
    pub gpus: Option<Gain>,
    /// The gain on the fast meters' power of the last half minute, which the fans follow.
    pub fans: Option<Gain>,
    /// The power that no gain explains. It becomes unknown again when the set of fast meters changes.
    pub rest: Option<Power>,
}

/// The node's watts for each watt of a fast meter.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Gain {
    pub value: f64,
    /// The standard deviation of the error of `value`.
    pub doubt: f64,
    /// For how long the meter has shown work of this kind, up to [`NEW_UNTIL`].
    pub seen: Duration,
}

/// How a meter's watts show the node's power.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Response {
    /// The watts are a mean over `window`, shown `delay` late, and renewed every `refresh`.
    pub window: Option<Duration>,
    pub delay: Option<Duration>,
    pub refresh: Option<Duration>,
    /// The smallest change that the watts have shown.
    pub resolution: Option<Power>,
    /// The standard deviation of the noise, as a fraction of the watts.
    pub noise: Option<f64>,
}

impl Learned {
    /// Makes `meter` the node's meter, and switches to its own GPU verdict and gain. Without `fusion` nothing could
    /// correct those, so all are dropped. Returns whether `follows_gpus` has changed.
    pub(crate) fn note_meter(&mut self, meter: &str, fusion: bool) -> bool {
        let before = GpuCoverage { follows: self.follows_gpus, gain: self.fit.gpus };
        if self.meter.as_deref() != Some(meter) {
            if let Some(last) = self.meter.replace(meter.into()) {
                let known = self.other_meters.remove(meter).unwrap_or_default();
                (self.follows_gpus, self.fit.gpus) = (known.follows, known.gain);
                self.other_meters.insert(last, before);
            }
        }
        if !fusion {
            (self.follows_gpus, self.fit.gpus, self.other_meters) = Default::default();
        }
        self.follows_gpus != before.follows
    }
}

impl Gain {
    pub fn is_new(self) -> bool {
        self.seen < NEW_UNTIL
    }

    pub fn is_learned(self) -> bool {
        self.doubt < LEARNED_STD_DEV
    }

    /// Whether the meter is known to follow this load.
    pub(crate) fn is_followed(self) -> bool {
        let (lowest, _) = self.bounds();
        self.is_learned() && lowest > MIN_FOLLOWED_GAIN
    }

    /// The lowest and the highest plausible value: three standard deviations to each side.
    pub(crate) fn bounds(self) -> (f64, f64) {
        (self.value - 3.0 * self.doubt, self.value + 3.0 * self.doubt)
    }
}

impl Response {
    /// Whether the meter is known to sample only short moments, and to miss the time between them.
    pub(crate) fn only_samples(&self) -> bool {
        self.window.zip(self.refresh).is_some_and(|(window, refresh)| window < refresh / 4)
    }
}

impl Fit {
    /// Whether the CPU gain and the GPU gain are both new.
    pub fn is_new(&self) -> bool {
        [self.cpu, self.gpus].iter().flatten().all(|gain| gain.is_new())
    }
}
