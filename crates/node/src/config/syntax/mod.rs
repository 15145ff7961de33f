//! The syntax of Slurm's configuration files, which /etc/sjoule.conf shares: comments, continued lines,
//! escapes, `Include`, any letter case and CRLF. The caller opens the files.
//!
//! An error never quotes a value, which may be a password.

use std::fmt;
use std::io::{self, BufRead, Read};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::text::{BYTE_ORDER_MARK, Unusable, decode, foreign_format};

// Each limit is far above what the largest cluster needs. Together they bound the time and the memory.
const MOST_ERRORS: usize = 20;
const MOST_SETTINGS: usize = 100_000;
const MOST_INCLUDES: usize = 1000;
const DEEPEST_INCLUDE: usize = 16;
const MOST_BYTES: u64 = 64 << 20;

/// Opens a file.
pub type Open<'a> = &'a dyn Fn(&Path) -> io::Result<Box<dyn BufRead + 'a>>;

/// Which program the file is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect<'a> {
    /// `cluster` replaces `%c` in the name of an included file, until a `ClusterName` is read.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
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

    /// The settings, line by line.
    pub fn lines(&self) -> impl Iterator<Item = &[Setting]> {
        self.settings.chunk_by(|one, next| one.place == next.place)
    }
}

/// Whether to read on.
type Flow = ControlFlow<LineError>;

fn stop(place: &Place, cause: &str, remedy: &str) -> Flow {
    Flow::Break(LineError::Stopped(place.clone(), Unusable::new(cause, remedy)))
}

struct Parser<'a, 'b> {
    conf: Conf,
    dialect: Dialect<'a>,
    open: Open<'b>,
    /// The file that is being read, after those that include it.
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
        if self.conf.errors.len() >= MOST_ERRORS {
            return stop(
                place,
                "too many lines are bad, so the rest was not read",
                "check that this is the right file",
            );
        }
        if self.conf.settings.len() > MOST_SETTINGS {
            return stop(
                place,
                "there are too many settings, so the rest was not read",
                "check that this is the right file",
            );
        }
        Flow::Continue(())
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
        // Half of `EnergyMaxWatts=1 000` would be a valid setting.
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

/// Puts the line's keys and values in `pairs`, up to its first error.
fn split_line<'a>(line: &'a str, pairs: &mut Vec<(&'a str, &'a str)>) -> Result<(), Unusable> {
    let mut rest = line.trim_ascii();
    while !rest.is_empty() && pairs.len() <= MOST_SETTINGS {
        let end =
            rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '.').unwrap_or(rest.len());
        let (key, after_key) = rest.split_at(end);
        let operator = after_key.trim_ascii_start();
        let value = operator.strip_prefix(['+', '-', '*', '/']).unwrap_or(operator).strip_prefix('=');
        let Some(value) = value.filter(|_| !key.is_empty()).map(str::trim_ascii_start) else {
            return Err(not_a_setting(rest, pairs.is_empty()));
        };
        if value.is_empty() {
            let key = if pairs.is_empty() { key } else { "the last key" };
            return Err(Unusable::new(format!("{key} has no value"), "give it one, or remove it"));
        }
        let (value, after_value) = split_value(value);
        pairs.push((key, value));
        rest = after_value.trim_ascii_start();
    }
    Ok(())
}

fn not_a_setting(text: &str, is_first: bool) -> Unusable {
    if text.split('=').next().is_some_and(|key| key.contains(['\u{a0}', '\u{200b}', '\u{feff}'])) {
        Unusable::new("the line has an invisible character, such as a no-break space", "type it again")
    } else if is_first && included_name(text).is_some() {
        Unusable::new("Include is indented", "start the line with it")
    } else if is_first {
        Unusable::new("the line is not Key=Value", "correct it, or make it a comment with #")
    } else {
        Unusable::new("a value has a space in it", "remove the space, or put the value in double quotes")
    }
}

/// The value at the start of `text`, and what follows it.
fn split_value(text: &str) -> (&str, &str) {
    let is_space = |c: char| c.is_ascii_whitespace();
    let quoted = text.strip_prefix('"').and_then(|inside| inside.split_once('"'));
    quoted
        .filter(|(_, after)| after.is_empty() || after.starts_with(is_space))
        .unwrap_or_else(|| text.split_once(is_space).unwrap_or((text, "")))
}

/// The file that `line` includes, if it is such a line.
fn included_name(line: &str) -> Option<Result<&str, Unusable>> {
    let (word, name) = line.split_once(|c: char| c.is_ascii_whitespace())?;
    let name = name.trim_ascii();
    word.eq_ignore_ascii_case("include").then(|| {
        if name.is_empty() || name.contains(|c: char| c.is_ascii_whitespace() || c == '*' || c == '"') {
            return Err(Unusable::new(
                "Include takes one file, with no quotes or wildcards",
                "write a line for each",
            ));
        }
        Ok(name)
    })
}

/// Appends `line` to `text`, without its comment and its escapes. True if the next line continues it.
fn append_unescaped(line: &str, text: &mut String) -> bool {
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            '#' => break,
            '\\' if ends_here(characters.as_str()) => return true,
            '\\' => text.extend(characters.next()),
            _ => text.push(character),
        }
    }
    false
}

/// Whether `rest`, which follows a backslash, is only blanks and perhaps a comment. `\#` is an escape.
fn ends_here(rest: &str) -> bool {
    let after_blanks = rest.trim_ascii_start();
    after_blanks.is_empty() || (after_blanks.starts_with('#') && !rest.starts_with('#'))
}

#[cfg(test)]
impl Conf {
    /// Reads the first of `files`, each a path and its text.
    pub fn of_files(dialect: Dialect, files: &[(&str, &str)]) -> Self {
        let open = |path: &Path| {
            let (_, text) =
                files.iter().find(|(name, _)| Path::new(name) == path).ok_or(io::ErrorKind::NotFound)?;
            Ok(Box::new(text.as_bytes()) as Box<dyn BufRead>)
        };
        Self::read(Path::new(files[0].0), dialect, &open).unwrap()
    }
}

#[cfg(test)]
mod tests;
