//! The kernel's one-line files.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use sjoule_energy::Fault;

/// A file that is read again and again. It stays open, since opening costs more than reading.
pub struct Attribute {
    path: PathBuf,
    file: Option<File>,
    last_error: Option<Errno>,
}

impl Attribute {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: None, last_error: None }
    }

    pub fn open(path: PathBuf) -> Result<Self, Fault> {
        match File::open(&path) {
            Ok(file) => Ok(Self { file: Some(file), ..Self::new(path) }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Fault::absent(format!("there is no {}", path.display())))
            }
            Err(error) => Err(unreadable(&path, &error)),
        }
    }

    /// The number at the start of the file.
    pub fn number(&mut self) -> Result<u64, Fault> {
        let mut buffer = [0; 64];
        let text = self.bytes(&mut buffer)?;
        parse_number(text).ok_or_else(|| {
            self.file = None;
            let (path, text) = (self.path.display(), text.escape_ascii());
            Fault::failing(format!("{path} holds \"{text}\", not a whole line with a number"))
        })
    }

    /// The start of the file, as far as it fits in `buffer`.
    pub fn bytes<'a>(&mut self, buffer: &'a mut [u8]) -> Result<&'a [u8], Fault> {
        // After any failure the file is opened anew: its driver may have been reloaded.
        let file = self.file.take().map_or_else(|| File::open(&self.path), Ok);
        let read = file.and_then(|file| Ok((file.read_at(buffer, 0)?, file)));
        self.last_error = read.as_ref().err().and_then(io::Error::raw_os_error).map(Errno::from_raw);
        let (length, file) = read.map_err(|error| unreadable(&self.path, &error))?;
        self.file = Some(file);
        Ok(&buffer[..length])
    }

    /// The error number of the last read, if that failed.
    pub fn last_error(&self) -> Option<Errno> {
        self.last_error
    }
}

/// A file that only some drivers or models have. Until it is found, it is looked for only at every 30th use.
pub struct OptionalAttribute {
    attribute: Attribute,
    is_found: bool,
    uses: u32,
}

impl OptionalAttribute {
    const LOOK_EVERY: u32 = 30;

    pub fn new(path: PathBuf) -> Self {
        Self { attribute: Attribute::new(path), is_found: false, uses: 0 }
    }

    pub fn get(&mut self) -> Option<&mut Attribute> {
        self.is_found = self.is_found || (self.uses == 0 && self.attribute.path.exists());
        self.uses = (self.uses + 1) % Self::LOOK_EVERY;
        self.is_found.then_some(&mut self.attribute)
    }
}

/// The number at the start of a line. A line without a newline is refused, because its number may be cut short.
pub fn parse_number(text: &[u8]) -> Option<u64> {
    first_number(std::str::from_utf8(text.strip_suffix(b"\n")?).ok()?)
}

fn first_number(text: &str) -> Option<u64> {
    text.split_ascii_whitespace().next()?.parse().ok()
}

fn unreadable(path: &Path, error: &io::Error) -> Fault {
    let cause = format!("cannot read {}: {error}", path.display());
    if error.kind() == io::ErrorKind::PermissionDenied { Fault::denied(cause) } else { Fault::failing(cause) }
}

/// The line in a file, if it can be read.
pub fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// The number in a file that is read only once, if it can be read. It needs no newline: KFD's `gpuid` has none.
pub fn number(path: impl AsRef<Path>) -> Option<u64> {
    first_number(&text(path)?)
}

/// The names in `folder`, with `hwmon2` before `hwmon10`. Empty if it cannot be listed.
pub fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    names
}

/// The folders of the hwmon chips whose driver calls itself `name`. Older drivers keep their files under `device`.
pub fn hwmon_chips(root: &Path, name: &str) -> Vec<PathBuf> {
    let class = root.join("sys/class/hwmon");
    let chips = names(&class).into_iter().map(|chip| class.join(chip));
    let is_it = |folder: &PathBuf| text(folder.join("name")).as_deref() == Some(name);
    chips.filter_map(|chip| [chip.join("device"), chip].into_iter().find(is_it)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::put;

    #[test]
    fn a_missing_file_is_looked_for_seldom_and_a_found_one_is_always_read() {
        let root = tempfile::tempdir().unwrap();
        let mut file = OptionalAttribute::new(root.path().join("file"));
        assert!(file.get().is_none());
        put(root.path(), "file", 7);
        let numbers: Vec<_> = (1..40).map(|_| file.get()?.number().ok()).collect();
        assert_eq!(numbers, [vec![None; 29], vec![Some(7); 10]].concat());
    }
}
