//! What the GPUs' drivers show. The meters and `sjoule gpus` are both built on it.

mod description;
pub mod nvml;

pub use description::Description;
