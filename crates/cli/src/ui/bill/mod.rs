//! The words and figures that reports, statements, budgets and savings have in common.

pub mod caveats;
pub mod facts;
pub mod figures;
pub mod rows;
