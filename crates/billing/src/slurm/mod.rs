//! Slurm's commands, and what they print.

pub mod accounts;
pub mod command;
pub mod hostlist;
pub mod queries;
pub mod sacct;
