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

use std::time::{Duration, Instant};

pub use build::{CBuild, plugin, repository};
pub use node::{Bmc, BmcFault, Gpu, Node, NvmlStatus};

/// How long a test waits for something that should come at once. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until `condition` holds, and panics with `what` if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}
