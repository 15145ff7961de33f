//! What people see: tables, graphs, quantities and progress.

pub mod bill;
pub mod csv;
pub mod graph;
pub mod html;
pub mod learned;
pub mod output;
pub mod progress;
pub mod quantity;
