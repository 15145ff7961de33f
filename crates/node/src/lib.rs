//! What runs on a compute node: the settings, the meters, the sampler, the steps, and the files that they share.

pub mod config;
pub mod gpu;
pub mod ipmi;
pub mod jobs;
pub mod limits;
mod logging;
pub mod meter;
pub mod os;
pub mod records;
pub mod redfish;
pub mod sampler;
pub mod slurm;
pub mod state;
pub mod step;
pub mod sysfs;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
pub mod trace;
