//! The site's defaults for the tool, from /etc/sjoule.conf.

use std::path::PathBuf;

use anyhow::Context;
use sjoule_node::config::syntax::Conf;
use sjoule_node::config::{TOOL_KEYS, node_file};

use crate::ui::output;

/// In the order of [`TOOL_KEYS`].
#[derive(Clone, Copy)]
pub enum Key {
    Price,
    CarbonIntensity,
    Pue,
    Currency,
    Site,
    Embodied,
    Budgets,
}

pub struct Defaults(pub Conf);

impl Defaults {
    /// Reports each line that is skipped: nobody would notice that a bill lacks the site's PUE.
    pub fn read() -> Self {
        let read = node_file::read();
        node_file::skipped_lines(&read).iter().for_each(output::note);
        Self(read.unwrap_or_default())
    }

    pub fn text(&self, key: Key) -> Option<&str> {
        self.0.value(TOOL_KEYS[key as usize])
    }

    /// Reads the value of `key`, if it is set. An error names the key and the file.
    pub fn parse<T>(
        &self,
        key: Key,
        read: impl FnOnce(&str) -> anyhow::Result<T>,
    ) -> anyhow::Result<Option<T>> {
        let read = |text| {
            read(text).with_context(|| format!("{}={text} in {}", TOOL_KEYS[key as usize], node_file::PATH))
        };
        self.text(key).map(read).transpose()
    }

    /// The file that `key` names. A relative path would depend on where the tool is run.
    pub fn path(&self, key: Key) -> anyhow::Result<Option<PathBuf>> {
        self.parse(key, |text| {
            Some(PathBuf::from(text)).filter(|path| path.is_absolute()).context("give an absolute path")
        })
    }
}
