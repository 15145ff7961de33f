//! Opens configuration files. This is the only I/O in `config`.

use std::collections::VecDeque;
use std::fs::{self, Metadata, OpenOptions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::getuid;

use crate::text::Unusable;

/// The most symbolic links that Linux follows in one path.
const MOST_LINKS: usize = 40;
const STICKY: u32 = 0o1000;

/// Opens a file for reading. A pipe in its place does not block the caller.
pub fn open(path: &Path) -> io::Result<Box<dyn BufRead>> {
    let file = OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    Ok(Box::new(BufReader::new(file)))
}

/// Opens a file that nobody but root and this process's user can have written or replaced.
pub fn open_trusted(path: &Path) -> io::Result<Box<dyn BufRead>> {
    open(&resolve_trusted(path)?)
}

/// Whether `uid` is root or this process's user. The real user counts, because slurmstepd changes its effective one.
pub fn is_trusted_user(uid: u32) -> bool {
    uid == 0 || uid == getuid().as_raw()
}

/// `path` without links, if only trusted users can have written or replaced it.
///
/// Every folder and link on the way is checked, so nobody else can change the path after the check.
pub fn resolve_trusted(path: &Path) -> io::Result<PathBuf> {
    let parts = |path: &Path| path.iter().map(PathBuf::from).collect::<VecDeque<_>>();
    // A missing file is reported as missing, whoever owns its folder.
    fs::metadata(path)?;
    let (mut left, mut reached, mut links) = (parts(&std::path::absolute(path)?), PathBuf::new(), 0);
    while let Some(part) = left.pop_front() {
        let next = reached.join(part);
        let found = fs::symlink_metadata(&next)?;
        check_writers(&next, &found).map_err(io::Error::other)?;
        if !found.is_symlink() {
            reached = next;
        } else if links < MOST_LINKS {
            links += 1;
            left = parts(&fs::read_link(&next)?).into_iter().chain(left).collect();
        } else {
            return Err(Errno::ELOOP.into());
        }
    }
    Ok(reached)
}

fn check_writers(path: &Path, found: &Metadata) -> Result<(), Unusable> {
    let path = path.display();
    if !is_trusted_user(found.uid()) {
        let cause = format!("{path} belongs to user {}, not to root", found.uid());
        return Err(Unusable::new(cause, format!("check its content, then run `chown -h root {path}`")));
    }
    // In a sticky folder, such as /tmp, only its owner can replace a file. The kernel ignores a link's mode.
    let is_protected = found.is_symlink() || (found.is_dir() && found.mode() & STICKY != 0);
    if found.mode() & 0o022 != 0 && !is_protected {
        let cause = format!("other users than root may write to {path}");
        return Err(Unusable::new(cause, format!("check its content, then run `chmod go-w {path}`")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_file_is_refused_if_others_can_write_it_or_anything_on_the_way_to_it() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        let chmod = |name, mode| fs::set_permissions(at(name), PermissionsExt::from_mode(mode)).unwrap();
        for folder in ["etc", "between", "real"] {
            fs::create_dir(at(folder)).unwrap();
        }
        fs::write(at("real/file"), "").unwrap();
        symlink("../real/file", at("between/link")).unwrap();
        symlink(at("between/link"), at("etc/link")).unwrap();
        let names = ["", "etc", "between", "real", "real/file"];
        names.iter().for_each(|name| chmod(name, 0o755));
        let refusal = || open_trusted(&at("etc/link")).err().map(|error| error.to_string());
        for (name, mode) in names.into_iter().zip([0o777, 0o775, 0o757, 0o777, 0o1664]) {
            assert_eq!(refusal(), None);
            chmod(name, mode);
            assert!(refusal().is_some_and(|why| why.contains(&format!("{name}`"))), "{name}");
            chmod(name, 0o755);
        }
        chmod("real", 0o1777);
        assert_eq!(refusal(), None);
    }
}
