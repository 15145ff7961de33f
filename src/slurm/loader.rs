//! Finds out, from the dynamic loader, which Slurm has loaded the plugin.

use std::ffi::{CStr, OsStr, c_char, c_int, c_long, c_void};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY};
use nix::libc;
use sjoule_node::slurm::version::Version;

/// Plugins of which every installation has one, and that do nothing when they are loaded.
const STOCK_PLUGINS: [&str; 4] = ["auth_munge.so", "cred_munge.so", "auth_slurm.so", "auth_none.so"];

/// Whether the process has a global symbol of this name.
pub fn has_symbol(name: &CStr) -> bool {
    // SAFETY: the address is only compared with null.
    unsafe { symbol::<*const c_void>(name) }.is_some()
}

/// # Safety
/// `T` must be the type of the host's symbol: a function pointer, or a pointer to the variable.
pub unsafe fn symbol<T: Copy>(name: &CStr) -> Option<T> {
    // SAFETY: the caller vouches for the type. The host's own symbols stay for as long as the process.
    unsafe { Library::this().get::<T>(name.to_bytes_with_nul()).ok().map(|symbol| *symbol) }
}

/// The file of the shared object that holds `address`.
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: dladdr does not read through the address, and the struct is valid when zeroed.
    let info = unsafe {
        libc::dladdr(address, info.as_mut_ptr());
        info.assume_init()
    };
    // SAFETY: the name is null or a string that lives while the object is loaded.
    unsafe { path_from(info.dli_fname) }
}

/// The host's release, or `None` outside Slurm.
///
/// Slurm loads a plugin only if all three numbers match its own, and a daemon stops if its plugin does not
/// load. Slurm's API gives only the series, so this looks for the rest in several places, the best first.
pub fn host_version() -> Option<Version> {
    // SAFETY: this is its signature in slurm.h.
    let api_version = unsafe { symbol::<unsafe extern "C" fn() -> c_long>(c"slurm_api_version") };
    // SAFETY: it only returns a constant.
    let series = api_version.and_then(|api_version| Version::of_api(unsafe { api_version() } as u64));
    let fits = |version: &Version| match series {
        Some(series) if series.is_supported() => version.series() == series,
        _ => !version.is_supported() && version.major > 0,
    };
    let library = || file_of(api_version? as *const c_void);

    let loaded = loaded_files();
    let mut loaded = loaded.iter().filter_map(|file| plugin_version(file, RTLD_LAZY | libc::RTLD_NOLOAD));
    loaded
        .find(fits)
        .or_else(|| stock_plugin_versions(library()?.parent()?).find(fits))
        .or_else(|| versions_named_in(&fs::read(library()?).ok()?).filter(fits).max())
        .or(series)
}

/// The versions of the stock plugins that are installed in or near the folder of Slurm's library.
fn stock_plugin_versions(folder: &Path) -> impl Iterator<Item = Version> {
    [".", "slurm", "slurm-wlm", "../lib/slurm", "../lib64/slurm"]
        .into_iter()
        .flat_map(move |plugins| STOCK_PLUGINS.map(|name| folder.join(plugins).join(name)))
        .filter_map(|file| plugin_version(&file, RTLD_LAZY))
}

/// Slurm's library holds the name of its release as a string, which it prints for `--version`.
fn versions_named_in(library: &[u8]) -> impl Iterator<Item = Version> {
    library.split(|&byte| byte == 0).filter_map(|text| Version::parse(std::str::from_utf8(text).ok()?))
}

fn plugin_version(file: &Path, flags: c_int) -> Option<Version> {
    // SAFETY: the file is loaded already, or is one of `STOCK_PLUGINS`. Both symbols have these types in
    // every plugin, and are read while the library is open.
    unsafe {
        let library = Library::open(Some(file), flags).ok()?;
        let kind = CStr::from_ptr(*library.get::<*const c_char>(b"plugin_type\0").ok()?);
        let version = **library.get::<*const u32>(b"plugin_version\0").ok()?;
        // A SPANK plugin's type has no slash, and its version is its own.
        kind.to_bytes().contains(&b'/').then(|| Version::from_number(version))
    }
}

/// The loaded objects that may be plugins.
pub fn loaded_files() -> Vec<PathBuf> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, files: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and the vector that it was given below.
        unsafe { (*files.cast::<Vec<PathBuf>>()).extend(path_from((*info).dlpi_name)) };
        0
    }
    let mut files = Vec::<PathBuf>::new();
    // SAFETY: the callback runs only within this call, while `files` is borrowed for it.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut files).cast()) };
    files.retain(|file| {
        file.file_name()
            .is_some_and(|name| !name.as_bytes().starts_with(b"lib") && name.as_bytes().ends_with(b".so"))
    });
    files
}

/// # Safety
/// `name` must be null or a C string.
unsafe fn path_from(name: *const c_char) -> Option<PathBuf> {
    // SAFETY: as the caller promises.
    (!name.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into())
}
