//! /etc/sjoule.conf, which overrides acct_gather.conf on one node. Nothing in it stops slurmd.

use std::io;
use std::path::Path;

use super::syntax::{Conf, Dialect, Setting};
use super::{SECRET_KEYS, Settings, TOOL_KEYS, files, key_names};

pub const PATH: &str = "/etc/sjoule.conf";

/// One line of the log for each would flood it, if the file is the wrong one.
const MOST_UNKNOWN_KEYS: usize = 20;

/// Reads the file. A missing file is an empty one.
pub fn read() -> io::Result<Conf> {
    match Conf::read(Path::new(PATH), Dialect::Sjoule, &files::open_trusted) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Conf::default()),
        read => read,
    }
}

/// Applies the result of [`read`] to `settings`. Returns a message for each thing that was not used.
pub fn apply(read: &io::Result<Conf>, settings: &mut Settings) -> Vec<String> {
    let conf = match read {
        Ok(conf) => conf,
        Err(error) => return vec![format!("{PATH} is not used: {error}")],
    };
    let mut messages: Vec<_> = conf.errors.iter().map(ToString::to_string).collect();
    messages.extend(unknown_keys(conf, is_known).map(|(setting, key)| {
        format!("{}: {} is unknown, and is ignored", setting.place, key.unwrap_or("the key after a password"))
    }));
    for problem in settings.apply(|key| conf.value(key).map(String::from)) {
        messages.extend(conf.get(problem.key).map(|setting| format!("{}: {problem}", setting.place)));
    }
    messages
}

pub fn is_known(setting: &Setting) -> bool {
    key_names().chain(TOOL_KEYS).any(|key| setting.is(key))
}

/// The first settings that are not known, each with its key if that may be shown. What looks like a key
/// after a secret may be the rest of a password that has a space in it.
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
