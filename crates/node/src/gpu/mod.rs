//! What the GPUs' drivers show. The meters and `sjoule gpus` are both built on it.

pub mod amd;
mod card;
mod description;
#[cfg(test)]
pub mod fixture;
pub mod intel;
mod limit_file;
pub mod nvml;
pub mod pci;
mod process_list;
mod unmetered;

pub use card::{Card, render_node_of};
pub use description::{Description, Vendor};
pub use limit_file::LimitFile;
pub use process_list::ProcessList;
pub use unmetered::unmetered;
