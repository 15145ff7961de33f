//! Reads a configuration file as Slurm does: comments, continued lines, escapes, `Include`, any
//! letter case and CRLF. What Slurm refuses to start on is a fault here.
//!
//! A fault never quotes a value, which may be a password.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::tool::text::{BYTE_ORDER_MARK, decode, foreign_format};

/// Enough for any site, and an end to files that include each other.
const MOST_INCLUDES: usize = 1000;
const DEEPEST_INCLUDE: usize = 16;

/// Gives the content of a file.
pub type Open<'a> = &'a dyn Fn(&Path) -> io::Result<Vec<u8>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    file: Rc<Path>,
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
pub enum Fault {
    /// Slurm refuses this line. The text gives the cause and, after a semicolon, the remedy.
    #[error("{0}: {1}")]
    Syntax(Place, String),
    #[error("{}: cannot include {}: {}", .0, .1.display(), .2)]
    Include(Place, PathBuf, io::Error),
}

#[derive(Debug, Default)]
pub struct Conf {
    pub settings: Vec<Setting>,
    pub faults: Vec<Fault>,
    includes: usize,
}

impl Conf {
    /// Reads the file at `path`, and those that it includes, through `open`. `cluster` stands for `%c` in
    /// the name of an included file, until a `ClusterName` is read.
    pub fn read(path: &Path, cluster: Option<&str>, open: Open) -> io::Result<Self> {
        let mut conf = Self::default();
        conf.add_file(path, cluster, open, 0)?;
        Ok(conf)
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

    /// The settings of each line that starts with `key`.
    pub fn lines_of(&self, key: &str) -> impl Iterator<Item = &[Setting]> {
        self.settings.chunk_by(|one, next| one.place == next.place).filter(move |line| line[0].is(key))
    }

    fn add_file(&mut self, path: &Path, cluster: Option<&str>, open: Open, depth: usize) -> io::Result<()> {
        let content = open(path)?;
        if let Some(why) = foreign_format(&content) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        let file: Rc<Path> = path.into();
        let mut refuse_file = |why: &str| {
            self.faults.push(Fault::Syntax(Place { file: file.clone(), line: 1 }, why.to_owned()))
        };
        let text = decode(content.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&content));
        if content.starts_with(BYTE_ORDER_MARK) {
            refuse_file("the file starts with a byte order mark; save it as UTF-8 without one");
        }
        let only_returns = !text.contains('\n') && text.trim_end().contains('\r');
        if only_returns {
            refuse_file("the lines end in CR alone, so Slurm sees only one; save the file with LF");
        }
        for (line, text) in logical_lines(text.split(if only_returns { '\r' } else { '\n' })) {
            let place = Place { file: file.clone(), line };
            let parsed = match included_name(&text) {
                Some(name) => name.and_then(|name| self.include(name, &place, cluster, open, depth)),
                None => self.add_settings(&text, &place),
            };
            if let Err(why) = parsed {
                self.faults.push(Fault::Syntax(place, why));
            }
        }
        Ok(())
    }

    fn include(
        &mut self,
        name: &str,
        place: &Place,
        cluster: Option<&str>,
        open: Open,
        depth: usize,
    ) -> Result<(), String> {
        self.includes += 1;
        if depth >= DEEPEST_INCLUDE || self.includes > MOST_INCLUDES {
            // Once is enough to say so.
            let is_first = std::mem::replace(&mut self.includes, 2 * MOST_INCLUDES) < 2 * MOST_INCLUDES;
            return if is_first {
                Err("the files include each other without end; remove this Include".to_owned())
            } else {
                Ok(())
            };
        }
        let name = match self.value("ClusterName").or(cluster) {
            Some(cluster) => name.replace("%c", &cluster.to_ascii_lowercase()),
            None if name.contains("%c") => {
                return Err("%c comes before ClusterName; set that first".to_owned());
            }
            None => name.to_owned(),
        };
        let path = place.file.parent().unwrap_or(Path::new("")).join(name);
        if let Err(error) = self.add_file(&path, cluster, open, depth + 1) {
            self.faults.push(Fault::Include(place.clone(), path, error));
        }
        Ok(())
    }

    fn add_settings(&mut self, line: &str, place: &Place) -> Result<(), String> {
        let mut rest = line.trim_ascii();
        let mut is_first = true;
        while !rest.is_empty() {
            let end =
                rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '.').unwrap_or(rest.len());
            let (key, after_key) = rest.split_at(end);
            let operator = after_key.trim_ascii_start();
            let value = operator.strip_prefix(['+', '-', '*', '/']).unwrap_or(operator).strip_prefix('=');
            let Some(value) = value.filter(|_| !key.is_empty()).map(str::trim_ascii_start) else {
                return Err(not_a_setting(rest, is_first).to_owned());
            };
            if value.is_empty() {
                let key = if is_first { key } else { "the last key" };
                return Err(format!("{key} has no value; give it one, or remove it"));
            }
            let (value, after_value) = split_value(value);
            self.settings.push(Setting {
                key: key.to_owned(),
                value: value.to_owned(),
                place: place.clone(),
            });
            (rest, is_first) = (after_value.trim_ascii_start(), false);
        }
        Ok(())
    }
}

fn not_a_setting(text: &str, is_first: bool) -> &'static str {
    if text.split('=').next().is_some_and(|key| key.contains(['\u{a0}', '\u{200b}', '\u{feff}'])) {
        "the line has an invisible character, such as a no-break space; type it again"
    } else if is_first && included_name(text).is_some() {
        "Include is indented; start the line with it"
    } else if is_first {
        "the line is not Key=Value; correct it, or make it a comment with #"
    } else {
        "a value has a space in it; remove the space, or put the value in double quotes"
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
fn included_name(line: &str) -> Option<Result<&str, String>> {
    let (word, name) = line.split_once(|c: char| c.is_ascii_whitespace())?;
    let name = name.trim_ascii();
    word.eq_ignore_ascii_case("include").then(|| {
        if name.is_empty() || name.contains(|c: char| c.is_ascii_whitespace() || c == '*' || c == '"') {
            return Err(
                "Include takes one file, with no quotes or wildcards; write a line for each".to_owned()
            );
        }
        Ok(name)
    })
}

/// The lines without their comments and escapes, joined where they are continued, each with its first number.
fn logical_lines<'a>(physical: impl Iterator<Item = &'a str>) -> Vec<(usize, String)> {
    let mut lines: Vec<(usize, String)> = Vec::new();
    let mut continues = false;
    for (index, line) in physical.enumerate() {
        let mut text = String::new();
        let mut characters = line.chars();
        let was_continued = std::mem::take(&mut continues);
        while let Some(character) = characters.next() {
            match character {
                '#' => break,
                '\\' if ends_here(characters.as_str()) => {
                    continues = true;
                    break;
                }
                '\\' => text.extend(characters.next()),
                _ => text.push(character),
            }
        }
        match lines.last_mut() {
            Some((_, so_far)) if was_continued => so_far.push_str(&text),
            _ => lines.push((index + 1, text)),
        }
    }
    lines
}

/// Whether `rest`, which follows a backslash, is only blanks and perhaps a comment. `\#` is an escape.
fn ends_here(rest: &str) -> bool {
    let after_blanks = rest.trim_ascii_start();
    after_blanks.is_empty() || (after_blanks.starts_with('#') && !rest.starts_with('#'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(files: &[(&str, &str)]) -> Conf {
        let open = |path: &Path| {
            let found = files.iter().find(|(name, _)| Path::new(name) == path);
            found.map(|(_, text)| text.as_bytes().to_vec()).ok_or(io::ErrorKind::NotFound.into())
        };
        Conf::read(Path::new(files[0].0), None, &open).unwrap()
    }

    // Slurm 22.05 and 26.05 accept each of the first test's forms of line, and refuse the second's.
    #[test]
    fn what_slurm_accepts_is_read_as_slurm_reads_it() {
        for (text, value) in [
            ("key=a,b", "a,b"),
            ("  Key = a,b  # why\r\n", "a,b"),
            ("Other=1 KEY=\"a b\" Last=2", "a b"),
            ("Key=a,\\\r\nb\r\n", "a,b"),
            ("Key=a,\\ # why\nb", "a,b"),
            ("Key=a\\#b\\\\\nOther=1", "a#b\\"),
            ("# a comment is not continued \\\nKey=a", "a"),
            ("Key=a\nKey=b", "b"),
            ("Key=Node=16;Socket0=19", "Node=16;Socket0=19"),
        ] {
            let conf = read(&[("a.conf", text)]);
            assert_eq!((conf.value("Key"), conf.faults.len()), (Some(value), 0), "{text}");
        }
    }

    #[test]
    fn what_slurm_refuses_is_a_fault_that_names_its_line_and_cause() {
        for (text, line, cause) in [
            ("A=1\nKey=\nB=2", 2, "Key has no value"),
            ("Key=a,\\\n  b", 1, "a value has a space"),
            ("; comment", 1, "the line is not Key=Value"),
            ("\u{feff}Key=a", 1, "the file starts with a byte order mark"),
            ("Key\u{a0}=a", 1, "the line has an invisible character"),
            ("  Include b.conf", 1, "Include is indented"),
            ("Include *.conf", 1, "Include takes one file"),
            ("Include a.conf\nInclude a.conf", 1, "the files include each other"),
        ] {
            let faults = read(&[("a.conf", text)]).faults;
            let is_named = |place: &Place, why: &str| place.line == line && why.starts_with(cause);
            assert!(
                matches!(&faults[..], [Fault::Syntax(place, why)] if is_named(place, why)),
                "{text}: {faults:?}"
            );
        }
    }

    #[test]
    fn an_include_is_found_beside_the_file_that_names_it() {
        let conf = read(&[
            ("/etc/a.conf", "ClusterName=Big\nKey=1\nINCLUDE d/%c.conf\r\ninclude /gone"),
            ("/etc/d/big.conf", "Include c.conf"),
            ("/etc/d/c.conf", "\nKey=2"),
        ]);
        assert_eq!(
            conf.get("Key").map(|key| format!("{} {}", key.place, key.value)).unwrap(),
            "/etc/d/c.conf:2 2"
        );
        assert!(matches!(&conf.faults[..], [Fault::Include(_, path, _)] if path == Path::new("/gone")));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_fault_quotes_a_password(before in "[ \t\"]{0,2}", after in "[ =\"#\\\\é]{0,3}") {
            let conf = read(&[("a.conf", &format!("Password={before}hunter2{after}hunter2{after}"))]);
            let faults = format!("{:?}", conf.faults);
            prop_assert!(!faults.contains("hunter2"));
        }
    }
}
