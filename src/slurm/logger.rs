//! Forwards the `log` crate's records to Slurm's log.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::bindings as abi;
use super::host::c_string;
use super::loader::symbol;

type Print = unsafe extern "C" fn(*const c_char, ...);

/// A release that we do not know may lack some of these, and must still get our one error.
struct SlurmLog {
    level: Option<unsafe extern "C" fn() -> c_int>,
    error: Option<Print>,
    info: Option<Print>,
    debug: Option<Print>,
    debug2: Option<Print>,
}

/// Statics outlive a reload of the plugin, so a second call finds this done.
pub fn install() {
    static LOG: OnceLock<SlurmLog> = OnceLock::new();
    // SAFETY: each field's type is its function's signature in every release.
    let find = || unsafe {
        SlurmLog {
            level: symbol(c"slurm_get_log_level"),
            error: symbol(c"slurm_error"),
            info: symbol(c"slurm_info"),
            debug: symbol(c"slurm_debug"),
            debug2: symbol(c"slurm_debug2"),
        }
    };
    if log::set_logger(LOG.get_or_init(find)).is_ok() {
        log::set_max_level(LevelFilter::Trace);
    }
}

impl SlurmLog {
    /// Slurm's level, its function, and a prefix: older releases have no warnings.
    fn route(&self, level: Level) -> (u32, Option<Print>, &'static str) {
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
        let level = self.level.map_or(abi::SJ_LOG_INFO as c_int, |level| unsafe { level() });
        [env!("CARGO_CRATE_NAME"), "sjoule_"].iter().any(|ours| metadata.target().starts_with(ours))
            && self.route(metadata.level()).0 as c_int <= level
    }

    fn log(&self, record: &Record<'_>) {
        if let (true, (_, Some(print), prefix)) =
            (self.enabled(record.metadata()), self.route(record.level()))
        {
            // Devices and files supply parts of a message, and must not be able to forge a line.
            let line = c_string(&format!("sjoule: {prefix}{}", record.args()).replace(char::is_control, " "));
            // SAFETY: the format takes one C string.
            unsafe { print(c"%s".as_ptr(), line.as_ptr()) };
        }
    }

    fn flush(&self) {}
}
