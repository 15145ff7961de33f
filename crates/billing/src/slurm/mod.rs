//! Slurm's commands, and what they print.

pub mod accounts;
pub mod command;
pub mod config;
pub mod hostlist;
pub mod job_limits;
pub mod queries;
pub mod sacct;
