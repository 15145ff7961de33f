//! /etc/sjoule.conf, which overrides acct_gather.conf on one node. No error in it stops slurmd.

use std::io;
use std::path::Path;

use super::syntax::{Conf, Dialect, Setting};
use super::{SECRET_KEYS, Settings, TOOL_KEYS, files, key_names};

pub const PATH: &str = "/etc/sjoule.conf";

/// Keeps a file that is not a configuration file from flooding the log.
const MOST_UNKNOWN_KEYS: usize = 20;

/// Reads the file. A missing file is an empty one.
pub fn read() -> io::Result<Conf> {
    match Conf::read(Path::new(PATH), Dialect::Sjoule, &files::open_trusted) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Conf::default()),
        read => read,
    }
}

/// Applies the result of [`read`] to `settings`. Returns a message for each line or value that was not used.
pub fn apply(read: &io::Result<Conf>, settings: &mut Settings) -> Vec<String> {
    let mut messages = skipped_lines(read);
    let Ok(conf) = read else { return messages };
    for problem in settings.apply(|key| conf.value(key).map(String::from)) {
        messages.extend(conf.get(problem.key).map(|setting| format!("{}: {problem}", setting.place)));
    }
    messages
}

/// A message for each line that is bad or has an unknown key, or one for a file that cannot be read.
pub fn skipped_lines(read: &io::Result<Conf>) -> Vec<String> {
    let conf = match read {
        Ok(conf) => conf,
        Err(error) => return vec![format!("{PATH} is not used: {error}")],
    };
    let unknown = unknown_keys(conf, is_known).map(|(setting, key)| {
        format!("{}: {} is unknown, and is ignored", setting.place, key.unwrap_or("the key after a password"))
    });
    conf.errors.iter().map(ToString::to_string).chain(unknown).collect()
}

pub fn is_known(setting: &Setting) -> bool {
    key_names().chain(TOOL_KEYS).any(|key| setting.is(key))
}

/// The first few settings with an unknown key. The key is `None` if it follows a secret on its line,
/// because it may be the rest of a password that has a space in it.
pub fn unknown_keys(
    conf: &Conf,
    is_known: impl Fn(&Setting) -> bool,
) -> impl Iterator<Item = (&Setting, Option<&str>)> {
    let is_secret = |setting: &Setting| SECRET_KEYS.iter().any(|key| setting.is(key));
    let all = conf.lines().flat_map(move |line| {
        let secret = line.iter().position(is_secret).unwrap_or(line.len());
        line.iter()
            .enumerate()
            .map(move |(index, setting)| (setting, (index <= secret).then_some(&*setting.key)))
    });
    all.filter(move |(setting, _)| !is_known(setting)).take(MOST_UNKNOWN_KEYS)
}
