//! A node's file in the shared folder. Any call here may hang.
//!
//! Root writes it, so it follows no link and writes no file that another user could have made.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use jiff::civil::Date;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat, readlinkat};
use nix::sys::stat::{Mode, mkdirat};
use nix::unistd::geteuid;

/// Open to all, whatever the umask, so that the mode of the folder above decides who may read.
const DAY_MODE: u32 = 0o755;
const FILE_MODE: u32 = 0o644;
const SET_GROUP: u32 = 0o2000;
/// The kernel's own limit.
const MOST_LINKS: u32 = 40;

pub struct DayFile(File);

impl DayFile {
    /// `folder` itself is never made: it may lie on a file system that is not yet mounted.
    pub fn open(folder: &Path, day: Date, node: &str) -> io::Result<Self> {
        let folder = descend(File::open("/")?, folder, &mut 0)?;
        // Where NFS maps root to another user, that user owns the folder and all that we make in it.
        let owners = [geteuid().as_raw(), 0, folder.metadata()?.uid()];
        let (day, name) = (day.to_string(), format!("{node}.jsonl"));

        let made = mkdirat(&folder, day.as_str(), Mode::from_bits_truncate(DAY_MODE));
        let day_folder = open_at(&folder, &day, OFlag::O_DIRECTORY).map_err(|error| match made {
            Err(errno) if errno != Errno::EEXIST => errno.into(),
            _ => io::Error::other(format!("{day}: {error}")),
        })?;
        let found = day_folder.metadata()?;
        if !owners.contains(&found.uid()) {
            return Err(foreign(&day, found.uid()));
        }
        if made.is_ok() {
            // Some file systems have no modes, and their records are still worth writing.
            let _ = day_folder.set_permissions(Permissions::from_mode(DAY_MODE | found.mode() & SET_GROUP));
        }

        let path = format!("{day}/{name}");
        let file = open_at(&day_folder, &name, OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_NONBLOCK)
            .map_err(|error| io::Error::other(format!("{path}: {error}")))?;
        let found = file.metadata()?;
        if !owners.contains(&found.uid()) {
            return Err(foreign(&path, found.uid()));
        }
        if !found.is_file() || found.nlink() > 1 {
            return Err(io::Error::other(format!("{path} is not a plain file with one name")));
        }
        if found.len() == 0 {
            let _ = file.set_permissions(Permissions::from_mode(FILE_MODE));
        }
        Ok(Self(file))
    }

    /// The file's length, and the part of `lines` that it still lacks. An earlier attempt may have written a
    /// part of them before a crash, or before the disk was full.
    pub fn missing_part(&self, lines: &[u8]) -> io::Result<(u64, Vec<u8>)> {
        let length = self.0.metadata()?.len();
        let size = length.min(lines.len() as u64 + 1);
        let mut tail = vec![0; size as usize];
        self.0.read_exact_at(&mut tail, length - size)?;
        if size == length {
            tail.insert(0, b'\n');
        }
        let mut line_starts = (0..tail.len()).filter(|&at| tail[at] == b'\n').map(|at| &tail[at + 1..]);
        let missing = line_starts.find_map(|written| lines.strip_prefix(written));
        // Otherwise the file ends in a torn line whose rest is lost.
        Ok((length, missing.map_or_else(|| [b"\n", lines].concat(), Vec::from)))
    }

    /// Writes at `offset` and does not append. So a write that hangs and ends later adds no second copy.
    pub fn write(self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)?;
        self.0.sync_data()
    }
}

fn foreign(name: &str, owner: u32) -> io::Error {
    io::Error::other(format!("{name} belongs to user {owner}, who is neither root nor the folder's owner"))
}

fn open_at(folder: &File, name: impl AsRef<Path>, flags: OFlag) -> io::Result<File> {
    let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NOCTTY;
    Ok(openat(folder, name.as_ref(), flags, Mode::from_bits_truncate(FILE_MODE))?.into())
}

/// Opens the folder at `path`, and follows only the links that root made.
fn descend(from: File, path: &Path, links: &mut u32) -> io::Result<File> {
    path.components().try_fold(from, |folder, name| {
        match open_at(&folder, name, OFlag::O_PATH | OFlag::O_DIRECTORY) {
            Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
                let link = open_at(&folder, name, OFlag::O_PATH)?;
                let found = link.metadata()?;
                *links += 1;
                if !found.is_symlink() {
                    Err(error)
                } else if ![0, geteuid().as_raw()].contains(&found.uid()) {
                    let name = name.as_os_str().to_string_lossy();
                    Err(io::Error::other(format!("{name} is a link that belongs to user {}", found.uid())))
                } else if *links > MOST_LINKS {
                    Err(Errno::ELOOP.into())
                } else {
                    descend(folder, readlinkat(&link, "")?.as_ref(), links)
                }
            }
            opened => opened,
        }
    })
}
