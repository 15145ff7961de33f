//! What the ledger has noticed about a meter. The sampler turns these into log lines.

use super::meters::counter::CounterEvent;
use super::{Fault, Power};

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub meter: String,
    /// The channel, where the event concerns only one.
    pub channel: Option<String>,
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EventKind {
    Absent(Fault),
    /// The meter has become failing. If the node's total depends on it, this has the power of the estimate.
    Failing(Fault, Option<Power>),
    /// An attempt failed, and the meter's status stays as it was.
    AttemptFailed(Fault),
    Recovered,
    /// A good reading has followed one or two bad ones.
    DroppedReading(Fault),
    /// The meter answered, but not for this channel.
    ChannelSkipped(Fault),
    /// The meter's own remark on a reading.
    Warning(String),
    Counter(CounterEvent),
    /// A surprising reading was not confirmed by the next.
    SpikeDropped,
    /// The node's meter was seen to follow the GPUs' load, or not to.
    FollowsGpus(bool),
    /// The node's meter reads clearly less than the least that the node can draw, while the fast meters read `parts`.
    BelowItsParts {
        meter: Power,
        parts: Power,
    },
    /// The node's meter follows the processors' load, but only with this gain. `None` withdraws that.
    RaplReadsHigh(Option<f64>),
}
