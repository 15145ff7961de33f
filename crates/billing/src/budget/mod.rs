//! Budgets of energy for accounts: the file, what has been used, and stopping the accounts that are spent.

mod file;
pub mod stops;
pub mod store;
mod usage;

pub use self::file::{Budget, read};
pub use self::usage::{Standing, Status, Usage};
