//! Slurm's version, node name, step name and GPUs. Nothing here calls Slurm.
#![forbid(unsafe_code)]

pub mod gpus;
pub mod identity;
pub mod version;
