//! All that a GPU says about itself.

use borsh::{BorshDeserialize, BorshSerialize};

/// One physical GPU. What it does not report is `None`. The fields are those of `sjoule gpus --json`.
#[derive(Clone, Debug, Default, BorshSerialize, BorshDeserialize, serde::Serialize)]
pub struct Description {
    /// NVML's index. AMD's and Intel's GPUs are numbered on from NVIDIA's last.
    pub index: u32,
    pub vendor: Vendor,
    /// Its name in `sjoule probe`, in the metrics and in the records, such as `gpu0` or `amdgpu0`.
    pub meter: String,
    /// Why the GPU is failing. The other fields then hold what it reported before the failure.
    pub error: Option<String>,
    /// The N of /dev/nvidiaN or /dev/dri/renderDN, which need not be the index.
    pub minor: Option<u32>,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub pci_address: Option<String>,
    pub memory_bytes: Option<u64>,
    pub memory_used_bytes: Option<u64>,
    pub compute_capability: Option<String>,
    pub cores: Option<u32>,
    pub clock_mhz: Option<u32>,
    pub max_clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub max_memory_clock_mhz: Option<u32>,
    pub ecc_enabled: Option<bool>,
    /// Since the driver was loaded.
    pub ecc_uncorrected_errors: Option<u64>,
    pub compute_mode: Option<String>,
    pub mig_enabled: Option<bool>,
    pub power_watts: Option<f64>,
    pub power_limit_watts: Option<f64>,
    /// Since the driver was loaded.
    pub energy_joules: Option<u64>,
    pub pids: Option<Vec<u32>>,
    /// The indices of the GPUs whose memory this one can read directly.
    pub peers: Option<Vec<u32>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
    Intel,
}

impl Vendor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nvidia => "NVIDIA",
            Self::Amd => "AMD",
            Self::Intel => "Intel",
        }
    }
}
