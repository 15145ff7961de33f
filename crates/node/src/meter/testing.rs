//! A node for the tests.

use std::path::Path;

use super::Hardware;
use crate::config::Settings;
use crate::ipmi::{Bmc, Request};

/// A node with the files under `root`, and a BMC of `maker`. The BMC refuses a command for which `answer` gives `None`.
pub fn hardware(
    root: &Path,
    maker: u32,
    mut answer: impl FnMut(&Request) -> Option<(u8, Vec<u8>)> + Send + 'static,
) -> Hardware {
    let bmc = Bmc::over(move |request: &Request| match (request.netfn, request.command) {
        (6, 1) => Ok((0, [&[0; 6][..], &maker.to_le_bytes(), &[0]].concat())),
        _ => Ok(answer(request).unwrap_or((0xC1, Vec::new()))),
    });
    Hardware { root: root.into(), bmc: bmc.into(), ..Hardware::new(Settings::default()) }
}
