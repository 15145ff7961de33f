//! What the integration tests share: the built plugin, a C compiler, and a node of stand-in hardware.
//!
//! ```ignore
//! let node = Node::new();
//! node.add_bmc(400).set_fault(BmcFault::Busy);
//! node.add_gpu(250).set_pids(&[4242]);
//! let output = node.command(env!("CARGO_BIN_EXE_sjoule")).arg("probe").output();
//! ```

// Each test program uses a part of this module, and a failed helper should fail its test.
#![allow(dead_code, unused_imports, clippy::unwrap_used)]

mod build;
mod node;
pub mod procfs;

pub use build::{CBuild, plugin, repository};
pub use node::{Bmc, BmcFault, Gpu, Node, NvmlStatus};
pub use sjoule_node::testing::{PATIENCE, wait_until};
