//! Passes notices to the log, so that what happens at every reading does not fill it.

use std::collections::BTreeMap;
use std::time::Duration;

use log::Level;

use crate::energy::{Moment, Notice};

const REPEAT_AFTER: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub struct LogThrottle {
    told: BTreeMap<String, Moment>,
}

impl LogThrottle {
    pub fn write(&mut self, notices: impl IntoIterator<Item = Notice>, now: Moment) {
        for Notice { level, text, topic } in notices {
            log::log!(self.level(level, topic, now), "{text}");
        }
    }

    fn level(&mut self, level: Level, topic: Option<String>, now: Moment) -> Level {
        let Some(topic) = topic else { return level };
        self.told.retain(|_, &mut told| now.since(told) < REPEAT_AFTER);
        if self.told.contains_key(&topic) {
            return Level::Trace;
        }
        self.told.insert(topic, now);
        level
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn a_topic_gets_one_line_a_day() {
        let mut log = LogThrottle::default();
        let mut level = |topic: &str, seconds| log.level(Level::Warn, Some(topic.into()), at(seconds));
        let levels = [level("a", 0.0), level("a", 5.0), level("b", 5.0), level("a", 86_400.0)];
        assert_eq!(levels, [Level::Warn, Level::Trace, Level::Warn, Level::Warn]);
    }
}
