//! NVIDIA GPUs, through NVML: their inventory and their energy.

#[cfg(feature = "cli")]
pub mod inventory;
pub mod nvml;
