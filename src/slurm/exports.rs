//! What Slurm looks up in the plugin. Each function converts its arguments and calls safe code.
#![allow(non_upper_case_globals)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use parking_lot::Mutex;
use sjoule_node::config::{handover, key_names};
use sjoule_node::os;
use sjoule_node::slurm::version::{SUPPORTED, Version};

use super::bindings::{self as abi, SJ_ERROR};
use super::host::{self, Slurm};
use super::{loader, logger, record};
use crate::plugin::{Daemon, Host, Plugin};

pub const SUCCESS: c_int = abi::SJ_SUCCESS as c_int;

/// It never changes: Slurm makes it a part of the variable that carries `--gpu-power-limit` to the node.
#[unsafe(no_mangle)]
static plugin_name: [u8; 32] = *b"sjoule energy accounting plugin\0";

#[unsafe(no_mangle)]
static plugin_type: [u8; 26] = *b"acct_gather_energy/sjoule\0";

/// Slurm compares this with its own version after `dlopen`, so the constructor sets it first.
#[unsafe(no_mangle)]
static plugin_version: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn take_host_version() {
        if let Ok(Some(version)) = os::catch_panic(loader::host_version) {
            plugin_version.store(version.number(), Ordering::Relaxed);
        }
    }
    take_host_version
};

/// Whether `init` has been called since the last `fini`. SPANK calls both too, also in sbatch, and in a slurmd that has
/// yet to become a daemon. So `init` does nothing else, and the first call as an energy plugin starts the work.
static IS_OPEN: AtomicBool = AtomicBool::new(false);
static IS_SPANK_CLOSING: AtomicBool = AtomicBool::new(false);

/// The process that made that first call. A forked child has its locks and none of its threads, so it takes none.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Set from that call to `fini`, unless the release is one that we cannot work with.
static LOADED: Mutex<Option<(Slurm, Plugin)>> = Mutex::new(None);

pub fn host_version() -> Version {
    Version::from_number(plugin_version.load(Ordering::Relaxed))
}

/// The boundary that no panic crosses.
fn guard<T>(call: impl FnOnce(&mut Option<(Slurm, Plugin)>) -> Option<T>) -> Option<T> {
    (OWNER.load(Ordering::Relaxed) == std::process::id()).then_some(())?;
    os::catch_panic(|| call(&mut LOADED.lock())).inspect_err(|message| log::error!("{message}")).ok()?
}

/// Starts the work, if this is the first call as an energy plugin. It succeeds on any release, or the daemon would stop.
fn load() {
    let claim = || OWNER.compare_exchange(0, std::process::id(), Ordering::Relaxed, Ordering::Relaxed);
    if IS_OPEN.load(Ordering::Relaxed) && claim().is_ok() {
        guard(|loaded| {
            logger::install();
            match find_slurm() {
                Ok(slurm) => *loaded = Some((slurm, Plugin::default())),
                // slurmd has said so, and a step's log is its user's terminal.
                Err(_) if host::daemon() == Daemon::Slurmstepd => {}
                Err(cause) => {
                    log::error!(
                        "{cause}, so no energy is recorded; install a release of sjoule that supports it"
                    )
                }
            }
            Some(())
        });
    }
}

fn with_plugin(call: impl FnOnce(&Slurm, &mut Plugin) -> Option<()>) -> c_int {
    load();
    guard(|loaded| loaded.as_mut().and_then(|(slurm, plugin)| call(slurm, plugin)))
        .map_or(SJ_ERROR, |()| SUCCESS)
}

/// For SPANK's hooks. `None` unless this process uses the file as its energy plugin too.
pub fn in_plugin<T>(call: impl FnOnce(&mut Plugin) -> Option<T>) -> Option<T> {
    guard(|loaded| call(&mut loaded.as_mut()?.1))
}

/// SPANK calls its last hook and then `fini`, while the energy plugin may still be in use.
pub fn ignore_next_fini() -> c_int {
    IS_SPANK_CLOSING.store(true, Ordering::Relaxed);
    SUCCESS
}

/// The error says why the plugin cannot work with this Slurm.
fn find_slurm() -> Result<Slurm, String> {
    let version = host_version();
    if !version.is_supported() {
        return Err(format!("Slurm {version} is not supported, only {SUPPORTED}"));
    }
    Slurm::find(version).map_err(|name| format!("Slurm {version} lacks the function {name:?}"))
}

#[unsafe(no_mangle)]
extern "C" fn init() -> c_int {
    IS_OPEN.store(true, Ordering::Relaxed);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn fini() {
    if !IS_SPANK_CLOSING.swap(false, Ordering::Relaxed) {
        IS_OPEN.store(false, Ordering::Relaxed);
        let unload = |loaded: &mut Option<_>| {
            *loaded = None;
            Some(())
        };
        if guard(unload).is_some() {
            OWNER.store(0, Ordering::Relaxed);
        }
    }
}

/// The sampler keeps the figures up to date by itself.
#[unsafe(no_mangle)]
extern "C" fn acct_gather_energy_p_update_node_energy() -> c_int {
    with_plugin(|_, _| Some(()))
}

/// # Safety
/// `data` must be null or point to what `include/slurm_abi.h` lists for `kind`.
#[unsafe(no_mangle)]
unsafe extern "C" fn acct_gather_energy_p_get_data(kind: c_int, data: *mut c_void) -> c_int {
    // slurmd allocates by this count without initialising it, so it is the one thing that we write on a
    // release that we do not know. There a record may have any size, and Slurm's own zeros stay in it.
    if kind as u32 == abi::SJ_ENERGY_DATA_SENSOR_CNT && !data.is_null() {
        // SAFETY: for this kind it is a uint16_t. With one sensor, every array of records is one record.
        unsafe { data.cast::<u16>().write(1) };
        return SUCCESS;
    }
    with_plugin(|slurm, plugin| {
        let fresh = match kind as u32 {
            _ if data.is_null() => return None,
            abi::SJ_ENERGY_DATA_JOULES_TASK | abi::SJ_ENERGY_DATA_NODE_ENERGY_UP => true,
            abi::SJ_ENERGY_DATA_STRUCT | abi::SJ_ENERGY_DATA_NODE_ENERGY => false,
            abi::SJ_ENERGY_DATA_LAST_POLL => {
                let seconds = plugin.figures(false).read_at.map_or(0, os::wall_seconds);
                // SAFETY: for this kind it is a time_t.
                unsafe { data.cast::<i64>().write(seconds) };
                return Some(());
            }
            _ => return None,
        };
        // SAFETY: for these kinds it is a record of the host's release.
        unsafe { record::write(data, slurm.version, slurm.daemon(), plugin.figures(fresh)) };
        Some(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn acct_gather_energy_p_set_data(kind: c_int, _data: *mut c_void) -> c_int {
    with_plugin(|slurm, plugin| {
        match kind as u32 {
            // `conf_set` has just brought the new settings.
            abi::SJ_ENERGY_DATA_RECONFIG => {}
            abi::SJ_ENERGY_DATA_PROFILE => plugin.add_profile_row(slurm),
            abi::SJ_ENERGY_DATA_STEP_PTR => plugin.begin_step(),
            _ => return None,
        }
        Some(())
    })
}

/// # Safety
/// `options` and `count` must be Slurm's array of keys and its length.
#[unsafe(no_mangle)]
unsafe extern "C" fn acct_gather_energy_p_conf_options(options: *mut *mut c_void, count: *mut c_int) {
    load();
    if !options.is_null() && !count.is_null() {
        // SAFETY: as the caller promises.
        guard(|_| unsafe { host::register_keys(key_names().chain(handover::KEYS), options, count) });
    }
}

/// # Safety
/// `table` must be null or Slurm's table of acct_gather.conf.
#[unsafe(no_mangle)]
unsafe extern "C" fn acct_gather_energy_p_conf_set(_context_id: c_int, table: *mut c_void) {
    with_plugin(|slurm, plugin| {
        // SAFETY: as the caller promises, and it is used only within this call.
        plugin.configure(slurm, &unsafe { slurm.table(table) });
        Some(())
    });
}

/// # Safety
/// `list` must be null or point to Slurm's list of key pairs.
#[unsafe(no_mangle)]
unsafe extern "C" fn acct_gather_energy_p_conf_values(list: *mut *mut c_void) {
    with_plugin(|slurm, plugin| {
        // SAFETY: as the caller promises.
        let list = *unsafe { list.as_ref() }.filter(|list| !list.is_null())?;
        // SAFETY: it is Slurm's list.
        plugin.settings().shown().for_each(|(name, value)| unsafe { slurm.show(list, name, &value) });
        Some(())
    });
}
