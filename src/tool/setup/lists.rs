//! The comma lists in Slurm's files.

use crate::config::syntax::{Conf, Setting};

impl Setting {
    /// The items of a comma list, in lower case and without a plugin's kind: `select/linear` is `linear`.
    pub fn items(&self) -> Vec<String> {
        let items = self.value.split(',').filter_map(|item| item.rsplit('/').next());
        items.map(|item| item.trim().to_ascii_lowercase()).filter(|item| !item.is_empty()).collect()
    }
}

impl Conf {
    /// Whether the comma list under `key` has `item`, which is given as `Setting::items` gives it.
    pub fn lists(&self, key: &str, item: &str) -> bool {
        self.get(key).is_some_and(|setting| setting.items().iter().any(|listed| listed == item))
    }
}
