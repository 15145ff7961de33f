//! Forwards the `log` crate's records to Slurm's log.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::bindings as abi;
use super::host::c_string;
use super::loader::symbol;

type Print = unsafe extern "C" fn(*const c_char, ...);

struct SlurmLog {
    level: unsafe extern "C" fn() -> c_int,
    error: Print,
    info: Print,
    debug: Print,
    debug2: Print,
}

/// Statics outlive a reload of the plugin, so a second call finds this done.
pub fn install() {
    static LOG: OnceLock<Option<SlurmLog>> = OnceLock::new();
    // SAFETY: each field's type is its function's signature in every release.
    let find = || unsafe {
        Some(SlurmLog {
            level: symbol(c"slurm_get_log_level")?,
            error: symbol(c"slurm_error")?,
            info: symbol(c"slurm_info")?,
            debug: symbol(c"slurm_debug")?,
            debug2: symbol(c"slurm_debug2")?,
        })
    };
    if LOG.get_or_init(find).as_ref().is_some_and(|log| log::set_logger(log).is_ok()) {
        log::set_max_level(LevelFilter::Trace);
    }
}

impl SlurmLog {
    /// Slurm's level, its function, and a prefix: older releases have no warnings.
    fn route(&self, level: Level) -> (u32, Print, &'static str) {
        match level {
            Level::Error => (abi::SJ_LOG_ERROR, self.error, ""),
            Level::Warn => (abi::SJ_LOG_INFO, self.info, "warning: "),
            Level::Info => (abi::SJ_LOG_INFO, self.info, ""),
            Level::Debug => (abi::SJ_LOG_DEBUG, self.debug, ""),
            Level::Trace => (abi::SJ_LOG_DEBUG2, self.debug2, ""),
        }
    }
}

impl Log for SlurmLog {
    /// Only our own records pass: ipmi-rs warns of each timeout, which we report once.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // SAFETY: it takes nothing and only reads a number.
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
            && self.route(metadata.level()).0 as c_int <= unsafe { (self.level)() }
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let (_, print, prefix) = self.route(record.level());
            // Devices and files supply parts of a message, and must not be able to forge a line.
            let line = c_string(&format!("sjoule: {prefix}{}", record.args()).replace(char::is_control, " "));
            // SAFETY: the format takes one C string.
            unsafe { print(c"%s".as_ptr(), line.as_ptr()) };
        }
    }

    fn flush(&self) {}
}
