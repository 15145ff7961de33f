//! What was learned of the hardware. It is all that is stored of the estimator, and it outlives a reboot.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::energy::Power;

/// A gain is new until the figures have shown its work for the longer time. From the shorter on, it is trusted more.
pub const NEW: [Duration; 2] = [Duration::from_secs(20), Duration::from_secs(50)];
/// A gain counts as learned when work has narrowed its doubt down to this, a quarter of that with which it began.
const LEARNED: f64 = 0.07;
/// A meter follows a load whose gain is above this. That is more than any supply loses, so it shows the load itself.
const FOLLOWED: f64 = 0.6;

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
    /// The verdict and the GPUs' gain for each meter that the node had before, by its name.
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
    /// What no gain explains. It is unknown again when other fast meters are read.
    pub rest: Option<Power>,
}

/// Watts for each watt of a fast meter.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Gain {
    pub value: f64,
    /// The standard deviation of its error.
    pub doubt: f64,
    /// For how long the meter's figures have shown work of this kind, up to the end of [`NEW`].
    pub seen: Duration,
}

/// How a meter's watts show the node's power.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Response {
    /// They are a mean over `window`, shown `delay` late, and renewed every `refresh`.
    pub window: Option<Duration>,
    pub delay: Option<Duration>,
    pub refresh: Option<Duration>,
    /// The smallest change that they have shown.
    pub resolution: Option<Power>,
    /// The standard deviation of their noise, as a part of their value.
    pub noise: Option<f64>,
}

impl Learned {
    /// Each meter has its own verdict and gain for the GPUs. Without `fusion`, nothing could correct them, so all go.
    /// Returns whether the verdict in force has changed.
    pub fn note_meter(&mut self, meter: &str, fusion: bool) -> bool {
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
        self.seen < NEW[1]
    }

    pub fn is_learned(self) -> bool {
        self.doubt < LEARNED
    }

    /// Whether the meter is known to follow this load.
    pub fn is_followed(self) -> bool {
        self.is_learned() && self.bounds().0 > FOLLOWED
    }

    /// The least and the most that it can be, at three standard deviations.
    pub fn bounds(self) -> (f64, f64) {
        (self.value - 3.0 * self.doubt, self.value + 3.0 * self.doubt)
    }
}

impl Response {
    /// Whether its figures are known to show only moments, with unseen time in between.
    pub fn only_samples(&self) -> bool {
        self.window.zip(self.refresh).is_some_and(|(window, refresh)| window < refresh / 4)
    }
}

impl Fit {
    /// Whether both gains are new.
    pub fn is_new(&self) -> bool {
        [self.cpu, self.gpus].iter().flatten().all(|gain| gain.is_new())
    }
}
