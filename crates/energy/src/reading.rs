//! What a meter says when it is read.

use std::fmt;
use std::time::Duration;

use super::{Energy, Fault, Fraction, Power};

/// One answer of a meter: a sample for each of its channels.
#[derive(Clone, Debug, PartialEq)]
pub struct Reading {
    pub coverage: Coverage,
    pub samples: Vec<Sample>,
    /// A problem that did not spoil the reading, for the log.
    pub warning: Option<String>,
    /// The processes on a GPU, if shares need them.
    pub pids: Vec<u32>,
    /// The part of the last second or so in which a GPU was at work, if its driver reports that.
    pub busy: Option<Fraction>,
    /// A GPU's power limit, if its driver reports that. It may be [`NO_LIMIT`](crate::limits::NO_LIMIT).
    pub limit: Option<Power>,
    /// The time over which the meter averages its watts, if it reports that.
    pub window: Option<Duration>,
}

impl Reading {
    pub fn new(coverage: Coverage, samples: Vec<Sample>) -> Self {
        Self { coverage, samples, warning: None, pids: Vec::new(), busy: None, limit: None, window: None }
    }

    /// The reading of a meter that has one value, for the whole node.
    pub fn whole_node(value: Value) -> Self {
        Self::new(Coverage::WholeNode, vec![Sample::counted("node", Part::Whole, Ok(value))])
    }
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("read")?;
        self.samples.iter().try_for_each(|Sample { key, value, .. }| match value {
            Ok(Value::Counter(counter)) => write!(f, " {key}={}", counter.energy),
            Ok(Value::Watts(power, _)) => write!(f, " {key}={power}"),
            Err(_) => write!(f, " {key}=nothing"),
        })
    }
}

/// What a meter covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Coverage {
    /// The node, with its GPUs.
    #[default]
    WholeNode,
    /// The processors and perhaps their memory, but no GPU.
    Processors,
    /// One GPU. Its device number is unknown where the driver does not give it.
    Gpu(Option<GpuDevice>),
}

/// The minor number of a GPU's device file. `/dev/nvidiaN` counts from 0 and `/dev/dri/renderDN` from 128, so their
/// numbers do not collide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuDevice(pub u8);

impl GpuDevice {
    pub fn is_nvidia(self) -> bool {
        self.0 < 128
    }
}

/// The path of its device file.
impl fmt::Display for GpuDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "/dev/{}{}", if self.is_nvidia() { "nvidia" } else { "dri/renderD" }, self.0)
    }
}

/// One channel's part of a reading.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// Names the channel within its meter, also across restarts. A GPU's is its UUID.
    pub key: String,
    pub part: Part,
    /// Whether the channel adds to its meter's total. If not, another channel already includes it.
    pub counted: bool,
    /// The value, or why this channel has none.
    pub value: Result<Value, Fault>,
}

impl Sample {
    pub fn counted(key: impl Into<String>, part: Part, value: Result<Value, Fault>) -> Self {
        Self { key: key.into(), part, counted: true, value }
    }

    pub fn detail(key: impl Into<String>, part: Part, value: Result<Value, Fault>) -> Self {
        Self { counted: false, ..Self::counted(key, part, value) }
    }
}

/// Where a channel shows in the breakdown.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Part {
    /// Nowhere: it is not a component.
    #[default]
    Whole,
    Cpu,
    Memory,
    Gpu(String),
    /// A label of `EnergyIPMIPowerSensors`.
    Label(String),
}

impl Part {
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Whole => None,
            Self::Cpu => Some("cpu"),
            Self::Memory => Some("memory"),
            Self::Gpu(name) | Self::Label(name) => Some(name),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    Counter(Counter),
    Watts(Power, Option<Odometer>),
}

impl Value {
    pub fn watts(power: Power) -> Self {
        Self::Watts(power, None)
    }

    /// A counter too wide ever to wrap.
    pub fn counter(energy: Energy) -> Self {
        Self::Counter(Counter { energy, wrap: None })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Counter {
    pub energy: Energy,
    pub wrap: Option<Wrap>,
}

/// How a counter returns to zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wrap {
    pub range: Energy,
    /// The most that this channel can draw, if that is far below a node's limit.
    pub ceiling: Option<Power>,
}

/// A counter too coarse for steps, but good for bridging a gap.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Odometer {
    pub energy: Energy,
    pub resolution: Energy,
}
