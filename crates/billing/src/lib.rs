//! Receipts and bills, from Slurm's accounts, the nodes' records, and rates. It runs on any host.
//!
//! [`receipt`] and [`bill`] take each run through the same four steps. [`slurm::sacct`] reads it, [`records`]
//! finds its records, [`run_energy`] chooses its figure, and [`pricing`] prices that. [`budget`] and [`savings`]
//! take their runs from a bill.
#![forbid(unsafe_code)]

#[cfg(test)]
mod agreement;
pub mod bill;
pub mod budget;
pub mod embodied;
pub mod input;
pub mod overview;
pub mod pricing;
pub mod rates;
pub mod receipt;
pub mod records;
pub mod run_energy;
pub mod savings;
pub mod slurm;
pub mod time;
