//! Slurm's version, node name and step name, found without calling Slurm.
#![forbid(unsafe_code)]

pub mod identity;
pub mod version;
