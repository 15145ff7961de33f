//! The messages between this process and its NVML child. Both are the same build, so they may change freely.
//!
//! Each [`Request`] gets one [`Answer`]. A [`Subject`] has at most one unanswered request, so no id is needed.

use std::ffi::CStr;
use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};
use nvml_wrapper::error::NvmlError;
use sjoule_energy::Fault;

/// What `ps` shows for the child.
pub const PROCESS_NAME: &CStr = c"sjoule-nvml";
pub const SEE_DMESG: &str = "look for Xid lines in `dmesg`";

/// Without persistence mode NVML takes seconds for each GPU to start. If it were ended after
/// `EnergyIPMITimeout`, it might never finish.
pub const START_TIMEOUT: Duration = Duration::from_secs(120);

/// What a request is about: the GPU of an index, or with `None` the driver.
pub type Subject = Option<u32>;

/// The encoded value that [`Request`] names.
pub type Answer = Result<Vec<u8>, Failure>;

#[derive(Debug, BorshSerialize, BorshDeserialize)]
pub enum Request {
    /// Gives a [`Driver`].
    Driver,
    /// Gives a [`Measurement`].
    Measure(Options),
    /// Each gives a [`Description`](crate::gpu::Description).
    Identify,
    Describe,
    /// Gives those of these GPUs whose memory the subject can read.
    Peers(Vec<u32>),
    /// Gives an optional [`Limit`].
    Limit(LimitCall),
}

#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize)]
pub struct LimitCall {
    /// The N of /dev/nvidiaN. Nothing is done to another GPU.
    pub minor: u32,
    /// If the limit is the first of these, the second is written. Both are in milliwatts.
    pub write: Option<(u32, u32)>,
}

/// In milliwatts.
#[derive(Debug, BorshSerialize, BorshDeserialize)]
pub struct Limit {
    /// From before the write.
    pub limit: u32,
    pub least: u32,
    pub is_default: bool,
    pub read_back: Option<u32>,
}

#[derive(Debug, BorshSerialize, BorshDeserialize)]
pub struct Driver {
    pub gpus: u32,
    pub version: Option<String>,
    pub cuda_version: Option<String>,
}

#[derive(Clone, Copy, Debug, BorshSerialize, BorshDeserialize)]
pub struct Options {
    pub list_processes: bool,
    /// Whether the firmware shows that the GPUs share modules with Grace processors.
    pub on_modules: bool,
}

#[derive(Debug, BorshSerialize, BorshDeserialize)]
pub struct Measurement {
    pub uuid: String,
    /// The N of /dev/nvidiaN.
    pub minor: Option<u32>,
    pub figure: Figure,
    pub busy_percent: Option<u32>,
    /// The limit that is enforced.
    pub limit_milliwatts: Option<u32>,
    /// Empty unless they were asked for.
    pub pids: Result<Vec<u32>, Failure>,
}

#[derive(Debug, BorshSerialize, BorshDeserialize)]
pub enum Figure {
    Millijoules(u64),
    Milliwatts(u32),
    Unsupported,
}

#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub struct Failure {
    cause: String,
    remedy: Option<String>,
}

impl Failure {
    pub fn new(cause: impl Into<String>, remedy: Option<&str>) -> Self {
        Self { cause: cause.into(), remedy: remedy.map(String::from) }
    }
}

impl From<Failure> for Fault {
    fn from(Failure { cause, remedy }: Failure) -> Self {
        Self { remedy, ..Self::failing(cause) }
    }
}

impl From<NvmlError> for Failure {
    fn from(error: NvmlError) -> Self {
        let (cause, remedy) = match error {
            NvmlError::LibloadingError(cause) => {
                let remedy = "install the libraries of the NVIDIA driver";
                return Self::new(format!("cannot load NVML ({cause})"), Some(remedy));
            }
            NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound => {
                ("this NVML lacks a function that is needed", "update the NVIDIA driver")
            }
            NvmlError::DriverNotLoaded => {
                ("the NVIDIA driver is not loaded", "load it with `modprobe nvidia`")
            }
            NvmlError::LibRmVersionMismatch => {
                ("the NVIDIA driver and its library are of different versions", "reload the driver or reboot")
            }
            NvmlError::GpuLost => {
                ("the GPU has fallen off the bus", "look for Xid lines in `dmesg`, and reboot")
            }
            NvmlError::ResetRequired => {
                ("the GPU needs a reset", "drain it and run `nvidia-smi --gpu-reset`")
            }
            NvmlError::NoPermission | NvmlError::OperatingSystem => (
                "access to the GPU is denied",
                "run as root, outside any job or container that confines devices",
            ),
            NvmlError::InsufficientPower => ("the GPU lacks power", "check its power cables"),
            NvmlError::IrqIssue => ("the GPU's interrupts do not work", "look for NVRM lines in `dmesg`"),
            NvmlError::CorruptedInfoROM => ("the GPU's infoROM is corrupt", "ask its vendor to repair it"),
            NvmlError::NotSupported => return Self::new("the GPU does not report this", None),
            other => return Self::new(format!("NVML failed: {other}"), Some(SEE_DMESG)),
        };
        Self::new(cause, Some(remedy))
    }
}
