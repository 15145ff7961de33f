//! The kernel's one-line files.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::energy::Fault;

/// A file that starts with a number. It stays open, since opening costs more than reading.
pub struct Attribute {
    path: PathBuf,
    file: Option<File>,
}

impl Attribute {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: None }
    }

    pub fn open(path: PathBuf) -> Result<Self, Fault> {
        match File::open(&path) {
            Ok(file) => Ok(Self { path, file: Some(file) }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Fault::absent(format!("there is no {}", path.display())))
            }
            Err(error) => Err(unreadable(&path, &error)),
        }
    }

    pub fn number(&mut self) -> Result<u64, Fault> {
        // After any failure the file is opened anew: its driver may have been reloaded.
        let file = self.file.take().map_or_else(|| File::open(&self.path), Ok);
        let mut buffer = [0; 64];
        let (length, file) = file
            .and_then(|file| Ok((file.read_at(&mut buffer, 0)?, file)))
            .map_err(|error| unreadable(&self.path, &error))?;
        let text = &buffer[..length];
        let number = parse_number(text).ok_or_else(|| {
            Fault::failing(format!(
                "{} holds \"{}\", not a whole line with a number",
                self.path.display(),
                text.escape_ascii()
            ))
        })?;
        self.file = Some(file);
        Ok(number)
    }
}

/// The number at the start of a line. A line without its end was cut short, and so may the number be.
pub fn parse_number(text: &[u8]) -> Option<u64> {
    std::str::from_utf8(text.strip_suffix(b"\n")?).ok()?.split_ascii_whitespace().next()?.parse().ok()
}

fn unreadable(path: &Path, error: &io::Error) -> Fault {
    let cause = format!("cannot read {}: {error}", path.display());
    if error.kind() == io::ErrorKind::PermissionDenied { Fault::denied(cause) } else { Fault::failing(cause) }
}

/// The line in a file, if it can be read.
pub fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// The names in `folder`, with `hwmon2` before `hwmon10`. None if it cannot be listed.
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
