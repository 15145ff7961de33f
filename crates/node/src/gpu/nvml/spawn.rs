//! Starts a child process that runs [`server::serve`], and needs no file but the one that holds this code.
//!
//! The tool runs itself again. The plugin is not a program, so it has the dynamic loader preload its
//! file into `true`. Either way the constructor below takes over before `main`, which never runs.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, OsString, c_int, c_void};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::{env, io};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::libc;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::Mode;

use super::protocol::PROCESS_NAME;
use super::{cgroup, server};
use crate::os;

/// The environment variable that marks the child. It holds the parent's release.
const MARKER: &str = "SJOULE_NVML_CHILD";
/// Raise the protocol's number when the messages or the sockets change.
const RELEASE: &str = concat!(env!("CARGO_PKG_VERSION"), ", protocol 3");
/// Programs that do no harm if the plugin cannot be preloaded. Some systems have only the second.
const HOSTS: [&str; 2] = ["/bin/true", "/usr/bin/env"];

/// The child's exit status if it is another release than its parent.
pub const OTHER_RELEASE: c_int = 3;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn serve_if_child() {
        let Some(release) = env::var_os(MARKER) else { return };
        // Never exit with 0: to the parent, that means that the preload failed and `true` itself ran.
        let status = if release == RELEASE {
            let _ = os::catch_panic(run_child);
            libc::EXIT_FAILURE
        } else {
            OTHER_RELEASE
        };
        // SAFETY: `_exit` has no preconditions. `exit` would run NVML's destructors, which can hang.
        unsafe { libc::_exit(status) }
    }
    serve_if_child
};

fn run_child() -> io::Result<()> {
    // SAFETY: the process has no other thread yet. The programs that NVML runs must not see the marker.
    unsafe { env::remove_var(MARKER) };
    prctl::set_name(PROCESS_NAME)?;
    // Only root may leave, and not in every container. The GPUs are read either way.
    let _ = cgroup::leave_service();
    SigSet::empty().thread_set_mask()?;
    server::serve()
}

/// Starts a child whose control socket is `socket`. The kernel kills it when the calling *thread* ends.
pub fn child(socket: UnixStream) -> io::Result<Child> {
    let plugin = plugin_file()?.map(AsRawFd::as_raw_fd);
    let mut command = plugin.map_or_else(|| Command::new("/proc/self/exe"), preloading);
    command.arg0(OsStr::from_bytes(PROCESS_NAME.to_bytes())).env(MARKER, RELEASE).current_dir("/");
    command.stdin(OwnedFd::from(socket)).stdout(Stdio::null()).stderr(Stdio::null());
    // The terminal's Ctrl-C is for the command that `sjoule run` measures.
    command.process_group(0);
    // SAFETY: between fork and exec the closure makes only system calls. It neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            inherit_only(plugin)
        })
    };
    command.spawn()
}

fn preloading(plugin: RawFd) -> Command {
    let mut libraries = OsString::from(format!("/proc/self/fd/{plugin} "));
    libraries.extend(env::var_os("LD_PRELOAD"));
    let host = HOSTS.into_iter().find(|host| Path::new(host).exists()).unwrap_or(HOSTS[0]);
    let mut command = Command::new(host);
    command.env("LD_PRELOAD", libraries);
    command
}

/// The file that holds this code, or `None` if that is the program itself.
///
/// It stays open for as long as the process, as the plugin stays loaded: an upgrade may replace the file.
fn plugin_file() -> io::Result<Option<&'static File>> {
    static FILE: OnceLock<File> = OnceLock::new();
    // SAFETY: `getauxval` has no preconditions.
    let program = object_at(unsafe { libc::getauxval(libc::AT_ENTRY) } as *const c_void)?;
    let ours = object_at((&raw const FILE).cast())?;
    if ours.dli_fbase == program.dli_fbase {
        return Ok(None);
    }
    if let Some(file) = FILE.get() {
        return Ok(Some(file));
    }
    // SAFETY: after a successful `dladdr` the name is a C string that lives while the object is loaded.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(ours.dli_fname) }.to_bytes());
    let file = file_mapped_at(ours.dli_fbase).map_or_else(|| File::open(path), Ok)?;
    Ok(Some(FILE.get_or_init(|| file)))
}

fn object_at(address: *const c_void) -> io::Result<libc::Dl_info> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `dladdr` does not read through the address.
    if unsafe { libc::dladdr(address, info.as_mut_ptr()) } == 0 {
        return Err(io::Error::other("the dynamic loader does not know sjoule's code"));
    }
    // SAFETY: it has succeeded, so it has filled the struct.
    Ok(unsafe { info.assume_init() })
}

/// This finds the file even if it has been deleted. It needs root, outside a container.
fn file_mapped_at(base: *mut c_void) -> Option<File> {
    let start = format!("{:x}-", base as usize);
    let mut mappings = Path::new("/proc/self/map_files").read_dir().ok()?.flatten();
    File::open(mappings.find(|mapping| mapping.file_name().as_bytes().starts_with(start.as_bytes()))?.path())
        .ok()
}

/// Makes `exec` close every descriptor but the standard three and `kept`.
///
/// `close_range` could do this only from Linux 5.11, and `readdir` allocates.
fn inherit_only(kept: Option<RawFd>) -> io::Result<()> {
    // The offsets of `d_reclen` and `d_name` in `struct linux_dirent64`.
    const LENGTH_AT: usize = 16;
    const NAME_AT: usize = 19;
    let folder = open(c"/proc/self/fd", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?;
    let mut buffer = [0_u8; 4096];
    loop {
        // SAFETY: the kernel writes at most the buffer's length.
        let filled = Errno::result(unsafe {
            libc::syscall(libc::SYS_getdents64, folder.as_raw_fd(), buffer.as_mut_ptr(), buffer.len())
        })?;
        if filled == 0 {
            return Ok(());
        }
        let mut entries = &buffer[..filled as usize];
        while entries.len() > NAME_AT {
            let name =
                CStr::from_bytes_until_nul(&entries[NAME_AT..]).ok().and_then(|name| name.to_str().ok());
            if let Some(descriptor @ 3..) = name.and_then(|name| name.parse::<RawFd>().ok()) {
                let flags = if Some(descriptor) == kept { 0 } else { libc::FD_CLOEXEC };
                // SAFETY: this changes only a flag, in the child's own table of descriptors.
                unsafe { libc::fcntl(descriptor, libc::F_SETFD, flags) };
            }
            entries = &entries[u16::from_ne_bytes([entries[LENGTH_AT], entries[LENGTH_AT + 1]]).into()..];
        }
    }
}
