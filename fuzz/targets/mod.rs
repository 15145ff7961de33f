//! The fuzz targets. Each public function gives arbitrary bytes to a parser, and then uses its result.

mod node;
mod tool;

pub use node::*;
pub use tool::*;
