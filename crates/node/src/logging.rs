//! Logging below the level `info`.
//!
//! The plugin is built with `log/max_level_info`, because the debug messages of its dependencies hold tables that cost
//! private memory in every step. That also drops `log::debug!` and `log::trace!` in our own code.

use std::fmt;

use log::{Level, Record};

/// Logs `message` at any level.
pub fn write(level: Level, message: fmt::Arguments<'_>) {
    log::logger().log(&Record::builder().level(level).target(module_path!()).args(message).build());
}
