//! Entry points for this repository's benchmarks and fuzz targets. They change without notice.

pub mod bench;
pub mod fuzz;
