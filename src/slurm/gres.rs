//! Asks slurmd for its list of GPUs.

use std::ffi::{CStr, c_int, c_void};

use libloading::os::unix::{Library, RTLD_LAZY};
use nix::libc;
use sjoule_node::slurm::gpus::{GpuFile, SlurmGpus};
use sjoule_node::slurm::version::Version;

use super::bindings::{SJ_GRES_DEVICE_CHAR, sj_gres_device_2011_t, sj_gres_device_2205_t};
use super::loader;

type Visit = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;

/// `None` if slurmd has no GPU with a device file.
///
/// # Safety
/// `version` must be the host's, and supported. No other thread may be reloading gres.conf.
pub unsafe fn gpus(version: Version) -> Option<SlurmGpus> {
    unsafe extern "C" fn note(device: *mut c_void, devices: *mut c_void) -> c_int {
        // SAFETY: Slurm passes on the vector that it was given below.
        unsafe { (*devices.cast::<Vec<*mut c_void>>()).push(device) };
        0
    }
    let loaded = loader::loaded_files();
    let plugin = |name| loaded.iter().find(|file| file.ends_with(name));
    let mut devices = Vec::<*mut c_void>::new();
    // SAFETY: the file is loaded already, and the functions have these signatures in every supported release. The list
    // stays Slurm's, and the callback runs only within the call.
    unsafe {
        let library = Library::open(Some(plugin("gres_gpu.so")?), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        let mut names = [&b"gres_p_get_devices\0"[..], b"get_devices\0"].into_iter();
        let get_list =
            names.find_map(|name| library.get::<unsafe extern "C" fn() -> *mut c_void>(name).ok())?;
        let for_each: unsafe extern "C" fn(*mut c_void, Visit, *mut c_void) -> c_int =
            loader::symbol(c"slurm_list_for_each")?;
        for_each(Some(get_list()).filter(|list| !list.is_null())?, note, (&raw mut devices).cast());
    }
    // SAFETY: the list holds the host's `gres_device_t`.
    let files = devices.into_iter().map(|device| unsafe { file(device, version) });
    Some(SlurmGpus {
        files: files.collect::<Option<_>>()?,
        uses_file_numbers: version < Version::new(21, 8, 0),
        are_shared: ["gres_shard.so", "gres_mps.so"].into_iter().any(|name| plugin(name).is_some()),
    })
}

/// A file that is not a character device gets the device numbers 0.
///
/// # Safety
/// `device` must point to a `gres_device_t` of this release.
unsafe fn file(device: *const c_void, version: Version) -> Option<GpuFile> {
    let (index, number, numbers) = if version < Version::new(22, 5, 0) {
        // SAFETY: as the caller promises. Its rule is null or a C string.
        let (device, rule) = unsafe {
            let device = device.cast::<sj_gres_device_2011_t>().read();
            (device, (!device.rule.is_null()).then(|| CStr::from_ptr(device.rule)))
        };
        let numbers = rule.and_then(|rule| {
            let (major, minor) =
                rule.to_str().ok()?.strip_prefix("c ")?.split(' ').next()?.split_once(':')?;
            major.parse().ok().zip(minor.parse().ok())
        });
        (device.index, device.dev_num, numbers)
    } else {
        // SAFETY: as the caller promises.
        let device = unsafe { device.cast::<sj_gres_device_2205_t>().read() };
        (
            device.index,
            device.dev_num,
            (device.type_ == SJ_GRES_DEVICE_CHAR).then_some((device.major, device.minor)),
        )
    };
    let (major, minor) = numbers.unwrap_or_default();
    Some(GpuFile { position: index.try_into().ok()?, number: number.try_into().ok()?, major, minor })
}
