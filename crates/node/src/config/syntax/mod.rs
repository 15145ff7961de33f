//! The syntax of Slurm's configuration files, which /etc/sjoule.conf shares: comments, continued lines,
//! escapes, `Include`, any letter case and CRLF. The caller opens the files.
//!
//! An error never quotes a value, which may be a password.

mod line;

use std::fmt;
use std::io::{self, BufRead, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use line::{MOST_SETTINGS, append_unescaped, included_name, split_line};

use crate::text::{BYTE_ORDER_MARK, Unusable, decode, foreign_format};

// Each limit is far above what the largest cluster needs. Together they bound the time and the memory.
const MOST_ERRORS: usize = 20;
const MOST_INCLUDES: usize = 1000;
const DEEPEST_INCLUDE: usize = 16;
const MOST_BYTES: u64 = 64 << 20;

/// Opens a file.
pub type Open<'a> = &'a dyn Fn(&Path) -> io::Result<Box<dyn BufRead + 'a>>;

/// Which program the file is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect<'a> {
    /// `cluster` replaces `%c` in the name of an included file, until a `ClusterName` is read.
    Slurm { cluster: Option<&'a str> },
    /// Also accepts a byte order mark, and lines that end in CR. No part of a bad line is used.
    Sjoule,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    file: Arc<Path>,
    line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}:{}", self.file.display(), self.line)
    }
}

#[derive(Debug)]
pub struct Setting {
    pub key: String,
    pub value: String,
    /// Where its line starts. The settings of a node or a partition share one.
    pub place: Place,
}

impl Setting {
    pub fn is(&self, key: &str) -> bool {
        self.key.eq_ignore_ascii_case(key)
    }

    /// The items of a comma list, in lower case and without a plugin's kind: `select/linear` is `linear`.
    pub fn items(&self) -> Vec<String> {
        let items = self.value.split(',').filter_map(|item| item.rsplit('/').next());
        items.map(|item| item.trim().to_ascii_lowercase()).filter(|item| !item.is_empty()).collect()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("{0}: {1}")]
    Syntax(Place, Unusable),
    #[error("{}: cannot include {}: {}", .0, .1.display(), .2)]
    Include(Place, PathBuf, io::Error),
    /// Nothing after this line was read.
    #[error("{0}: {1}")]
    Stopped(Place, Unusable),
}

/// The settings of a file, and of the files that it includes. Of the `NodeName` lines, which can be
/// most of slurm.conf, only the first is kept.
#[derive(Debug, Default)]
pub struct Conf {
    pub settings: Vec<Setting>,
    pub errors: Vec<LineError>,
}

impl Conf {
    pub fn read(path: &Path, dialect: Dialect, open: Open) -> io::Result<Self> {
        let mut parser = Parser {
            conf: Self::default(),
            dialect,
            open,
            open_files: Vec::new(),
            includes: 0,
            bytes_left: MOST_BYTES,
            has_nodes: false,
        };
        if let ControlFlow::Break(error) = parser.add_file(path)? {
            parser.conf.errors.push(error);
        }
        Ok(parser.conf)
    }

    /// The last setting of `key`, which is the one that Slurm uses.
    pub fn get(&self, key: &str) -> Option<&Setting> {
        self.settings.iter().rev().find(|setting| setting.is(key))
    }

    pub fn value(&self, key: &str) -> Option<&str> {
        self.get(key).map(|setting| setting.value.as_str())
    }

    /// Whether the comma list under `key` has `item`, which is given as `Setting::items` gives it.
    pub fn lists(&self, key: &str, item: &str) -> bool {
        self.get(key).is_some_and(|setting| setting.items().iter().any(|listed| listed == item))
    }

    /// The settings, line by line.
    pub fn lines(&self) -> impl Iterator<Item = &[Setting]> {
        self.settings.chunk_by(|one, next| one.place == next.place)
    }
}

/// `Break` stops the reading of all files.
type Flow = ControlFlow<LineError>;

fn stop(place: &Place, cause: &str, remedy: &str) -> Flow {
    Flow::Break(LineError::Stopped(place.clone(), Unusable::new(cause, remedy)))
}

struct Parser<'a, 'b> {
    conf: Conf,
    dialect: Dialect<'a>,
    open: Open<'b>,
    /// The chain of includes. The last is the file that is being read.
    open_files: Vec<Arc<Path>>,
    includes: usize,
    bytes_left: u64,
    has_nodes: bool,
}

impl Parser<'_, '_> {
    fn add_file(&mut self, path: &Path) -> io::Result<Flow> {
        let mut reader = (self.open)(path)?;
        let start = reader.fill_buf()?;
        if let Some(why) = foreign_format(start) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        let first = Place { file: path.into(), line: 1 };
        let only_returns = !start.contains(&b'\n') && start.trim_ascii_end().contains(&b'\r');
        if start.starts_with(BYTE_ORDER_MARK) {
            reader.consume(BYTE_ORDER_MARK.len());
            self.slurm_refuses(
                &first,
                "the file starts with a byte order mark",
                "save it as UTF-8 without one",
            );
        }
        if only_returns {
            self.slurm_refuses(
                &first,
                "the lines end in CR alone, so Slurm sees only one",
                "save the file with LF",
            );
        }
        self.open_files.push(first.file.clone());
        let flow = self.add_lines(reader, if only_returns { b'\r' } else { b'\n' }, first);
        self.open_files.pop();
        flow
    }

    /// Notes an error that only Slurm's files have.
    fn slurm_refuses(&mut self, place: &Place, cause: &str, remedy: &str) {
        if self.dialect != Dialect::Sjoule {
            self.conf.errors.push(LineError::Syntax(place.clone(), Unusable::new(cause, remedy)));
        }
    }

    fn add_lines(&mut self, mut reader: impl BufRead, line_end: u8, mut place: Place) -> io::Result<Flow> {
        let (mut bytes, mut text) = (Vec::new(), String::new());
        for next_line in 2.. {
            bytes.clear();
            let length = reader.by_ref().take(self.bytes_left).read_until(line_end, &mut bytes)?;
            self.bytes_left -= length as u64;
            if self.bytes_left == 0 {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            if append_unescaped(&decode(&bytes), &mut text) {
                continue;
            }
            let flow = self.add_line(&text, &place);
            if flow.is_break() || length == 0 {
                return Ok(flow);
            }
            text.clear();
            place.line = next_line;
        }
        Ok(Flow::Continue(()))
    }

    fn add_line(&mut self, text: &str, place: &Place) -> Flow {
        let added = match included_name(text) {
            Some(name) => match name.and_then(|name| self.resolve(name, place)) {
                Ok(path) => Ok(self.include(path, place)?),
                Err(why) => Err(why),
            },
            None => self.add_settings(text, place),
        };
        self.conf.errors.extend(added.err().map(|why| LineError::Syntax(place.clone(), why)));
        let cause = if self.conf.errors.len() >= MOST_ERRORS {
            "too many lines are bad, so the rest was not read"
        } else if self.conf.settings.len() > MOST_SETTINGS {
            "there are too many settings, so the rest was not read"
        } else {
            return Flow::Continue(());
        };
        stop(place, cause, "check that this is the right file")
    }

    /// The path of the file that the line at `place` includes as `name`.
    fn resolve(&self, name: &str, place: &Place) -> Result<PathBuf, Unusable> {
        let folder = place.file.parent().unwrap_or(Path::new(""));
        let Dialect::Slurm { cluster } = self.dialect else { return Ok(folder.join(name)) };
        if !name.contains("%c") {
            return Ok(folder.join(name));
        }
        let cluster = self.conf.value("ClusterName").or(cluster);
        let cluster =
            cluster.ok_or_else(|| Unusable::new("%c comes before ClusterName", "set that first"))?;
        Ok(folder.join(name.replace("%c", &cluster.to_ascii_lowercase())))
    }

    fn include(&mut self, path: PathBuf, place: &Place) -> Flow {
        self.includes += 1;
        // The limits catch a loop whose paths differ, as with `..` or a link.
        let is_loop = self.open_files.iter().any(|open| **open == *path);
        if is_loop || self.open_files.len() > DEEPEST_INCLUDE || self.includes > MOST_INCLUDES {
            return stop(place, "the files include each other without end", "remove this Include");
        }
        self.add_file(&path).unwrap_or_else(|error| {
            self.conf.errors.push(LineError::Include(place.clone(), path, error));
            Flow::Continue(())
        })
    }

    fn add_settings(&mut self, line: &str, place: &Place) -> Result<(), Unusable> {
        let mut pairs = Vec::new();
        let parsed = split_line(line, &mut pairs);
        let is_node = pairs.first().is_some_and(|(key, _)| key.eq_ignore_ascii_case("NodeName"));
        let is_later_node = is_node && std::mem::replace(&mut self.has_nodes, true);
        // In our own file a bad line is dropped whole. Otherwise `EnergyMaxWatts=1 000` would set 1 W.
        if !is_later_node && (parsed.is_ok() || self.dialect != Dialect::Sjoule) {
            let setting = |(key, value): (&str, &str)| Setting {
                key: key.into(),
                value: value.into(),
                place: place.clone(),
            };
            self.conf.settings.extend(pairs.into_iter().map(setting));
        }
        parsed
    }
}

#[cfg(any(test, feature = "testing"))]
impl Conf {
    /// Reads the first of `files`, each a path and its text.
    pub fn of_files(dialect: Dialect, files: &[(&str, &str)]) -> Self {
        let open = |path: &Path| {
            let (_, text) =
                files.iter().find(|(name, _)| Path::new(name) == path).ok_or(io::ErrorKind::NotFound)?;
            Ok(Box::new(text.as_bytes()) as Box<dyn BufRead>)
        };
        Self::read(Path::new(files[0].0), dialect, &open).expect("the first file is there")
    }
}

#[cfg(test)]
mod tests;
