//! What the ledger has noticed about a meter. The sampler turns these into log lines.

use super::counter::CounterEvent;
use crate::{Fault, Power};

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub meter: String,
    /// The channel, if the event concerns only one.
    pub channel: Option<String>,
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EventKind {
    Absent(Fault),
    /// The meter has become failing. If the node's total depends on it, this has the power at which it is now
    /// estimated.
    Failing(Fault, Option<Power>),
    /// An attempt failed, and the meter's status stays as it was.
    AttemptFailed(Fault),
    Recovered,
    /// A good reading has followed one or two bad ones.
    DroppedReading(Fault),
    /// The meter answered, but not for this channel.
    ChannelSkipped(Fault),
    /// The warning that came with a reading.
    Warning(String),
    Counter(CounterEvent),
    /// A surprising reading was not confirmed by the next.
    SpikeDropped,
    /// The node's meter was seen to follow the GPUs' load, or not to.
    FollowsGpus(bool),
    /// The node's meter reads clearly less than the node's lower limit. `parts` is what the fast meters read.
    BelowItsParts {
        meter: Power,
        parts: Power,
    },
    /// The node's meter follows the processors' load, but only with this gain. `None` withdraws the verdict.
    RaplReadsHigh(Option<f64>),
}
