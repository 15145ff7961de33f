//! What Slurm looks up when plugstack.conf names the plugin's file. No hook ever fails: that could drain the node.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, ptr};

use parking_lot::Mutex;
use sjoule_node::os;
use sjoule_node::slurm::gpus::SlurmGpus;

use super::bindings::{self as abi, sj_spank_option_t};
use super::exports::{self, SUCCESS};
use super::loader::symbol;
use super::{gres, logger};
use crate::plugin::gpu_limit;

type Spank = *mut c_void;

/// Slurm copies it.
const OPTION: sj_spank_option_t = sj_spank_option_t {
    name: c"gpu-power-limit".as_ptr(),
    arginfo: c"W".as_ptr(),
    usage: c"limit each of the job's GPUs to this many watts".as_ptr(),
    has_arg: 1,
    val: 0,
    cb: Some(take_option),
};

/// How the names end of the variables in which Slurm passes the option on.
const VARIABLE_END: &[u8] = b"_SPANK_OPTION_sjoule_energy_accounting_plugin_gpu_power_limit";

/// In slurmd: whether it has loaded this file through plugstack.conf, and its GPUs as they were then.
static IS_IN_SLURMD: AtomicBool = AtomicBool::new(false);
static FIRST_GPUS: Mutex<Option<SlurmGpus>> = Mutex::new(None);
/// In slurmstepd: the step's value of the option, and what its first task prints.
static VALUE: OnceLock<String> = OnceLock::new();
static NOTICE: OnceLock<String> = OnceLock::new();

/// For each `conf_set` in slurmd. Empty without the line in plugstack.conf, which slurmd reads before it loads energy plugins.
///
/// The first `conf_set` may come from any thread, at any time. A later one comes from a reconfigure up to 23.02, right
/// after the same thread has read gres.conf again.
pub fn gpus() -> SlurmGpus {
    // SAFETY: as above, nothing is reloading the list then.
    let again =
        || IS_IN_SLURMD.load(Ordering::Relaxed).then(|| unsafe { gres::gpus(exports::host_version()) })?;
    FIRST_GPUS.lock().take().or_else(again).unwrap_or_default()
}

/// The boundary that no panic crosses.
fn hook(work: impl FnOnce() -> Option<()>) -> c_int {
    let _ = os::catch_panic(work).inspect_err(|message| log::error!("{message}"));
    SUCCESS
}

fn is_context(context: abi::sj_spank_context) -> bool {
    // SAFETY: this is its signature in spank.h, and it only returns a number.
    unsafe {
        symbol::<unsafe extern "C" fn() -> c_int>(c"spank_context")
            .is_some_and(|own| own() == context as c_int)
    }
}

/// # Safety
/// `value` must be null or a C string.
unsafe fn text(value: *const c_char) -> Option<String> {
    // SAFETY: as the caller promises.
    (!value.is_null()).then(|| unsafe { CStr::from_ptr(value) }.to_string_lossy().into_owned())
}

/// On a node a bad value is only reported, so that it cannot fail a job.
unsafe extern "C" fn take_option(_: c_int, value: *const c_char, is_remote: c_int) -> c_int {
    let mut status = SUCCESS;
    hook(|| {
        // SAFETY: Slurm passes the option's value.
        let value = unsafe { text(value) }?;
        if is_remote != 0 {
            return VALUE.set(value).ok();
        }
        let why = gpu_limit::parse(&value).err()?;
        logger::install();
        log::error!("{why}");
        status = abi::SJ_ERROR;
        None
    });
    status
}

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init(spank: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(|| {
        if is_context(abi::SJ_SPANK_CONTEXT_SLURMD) {
            let version = Some(exports::host_version()).filter(|version| version.is_supported())?;
            // SAFETY: slurmd calls this as it starts, after it has read gres.conf and before it has other threads.
            *FIRST_GPUS.lock() = Some(unsafe { gres::gpus(version) }.unwrap_or_default());
            IS_IN_SLURMD.store(true, Ordering::Relaxed);
            return Some(());
        }
        if is_context(abi::SJ_SPANK_CONTEXT_ALLOCATOR) {
            // Slurm keeps the option in a job's environment, from which a job that it submits would inherit it.
            for (name, _) in
                env::vars_os().filter(|(name, _)| name.as_encoded_bytes().ends_with(VARIABLE_END))
            {
                // SAFETY: sbatch and salloc call this as they start, before they have other threads.
                unsafe { env::remove_var(name) };
            }
        }
        let mut option = OPTION;
        // SAFETY: this is its signature in spank.h, and `spank` is Slurm's.
        unsafe {
            let register: unsafe extern "C" fn(Spank, *mut sj_spank_option_t) -> c_int =
                symbol(c"spank_option_register")?;
            register(spank, &raw mut option);
        }
        Some(())
    })
}

/// In slurmstepd this runs as root, before any task.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_init_post_opt(_: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(|| {
        is_context(abi::SJ_SPANK_CONTEXT_REMOTE).then_some(())?;
        let ask = |wish| exports::in_plugin(|plugin| plugin.ask_about_limit(wish));
        NOTICE.set(gpu_limit::notice(VALUE.get().map(String::as_str), ask)).ok()
    })
}

/// This runs in each task's process, which has the job's stderr. It is a fork, so it takes no lock.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_task_init(spank: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(|| {
        let (notice, mut task) = (NOTICE.get().filter(|notice| !notice.is_empty())?, -1);
        // SAFETY: this is its signature in spank.h, and for this item it writes one int.
        unsafe {
            let get_item: unsafe extern "C" fn(Spank, c_int, ...) -> c_int = symbol(c"spank_get_item")?;
            get_item(spank, abi::SJ_SPANK_TASK_ID as c_int, &raw mut task);
        }
        (task == 0).then(|| _ = nix::unistd::write(std::io::stderr(), notice.as_bytes()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_job_prolog(spank: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(|| {
        let (mut option, mut value) = (OPTION, ptr::null());
        // SAFETY: this is its signature in spank.h. It leaves the pointer null, or gives a string that Slurm keeps.
        let value = unsafe {
            let get: unsafe extern "C" fn(Spank, *mut sj_spank_option_t, *mut *const c_char) -> c_int =
                symbol(c"spank_option_getopt")?;
            get(spank, &raw mut option, &raw mut value);
            text(value)
        };
        gpu_limit::prolog(value.as_deref(), exports::host_version())
    })
}

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_job_epilog(_: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    hook(gpu_limit::epilog)
}

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_exit(_: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    exports::ignore_next_fini()
}

#[unsafe(no_mangle)]
extern "C" fn slurm_spank_slurmd_exit(_: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    exports::ignore_next_fini()
}
