//! What was wrong with the records that were read.

use std::collections::BTreeMap;

/// How many problems of each kind get a message of their own.
const EXAMPLES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    MissingDay,
    Unreadable,
    LaterFormat,
    Damaged,
    OtherNode,
    Overlap,
    Duplicate,
    ClockSet,
}

impl Kind {
    fn plural(self) -> &'static str {
        match self {
            Self::MissingDay => "periods without records",
            Self::Unreadable => "files that cannot be read",
            Self::LaterFormat => "lines from a later release",
            Self::Damaged => "torn or damaged lines",
            Self::OtherNode => "lines in another node's file",
            Self::Overlap => "lines that overlap",
            Self::Duplicate => "lines that come twice",
            Self::ClockSet => "clocks that were set",
        }
    }
}

/// For each kind, how many there were and the first few messages.
#[derive(Debug, Default)]
pub struct Problems(BTreeMap<Kind, (u64, Vec<String>)>);

impl Problems {
    pub(super) fn add(&mut self, kind: Kind, message: impl FnOnce() -> String) {
        let (count, examples) = self.0.entry(kind).or_default();
        *count += 1;
        if examples.len() < EXAMPLES {
            examples.push(message());
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (kind, (more, messages)) in other.0 {
            let (count, examples) = self.0.entry(kind).or_default();
            *count += more;
            examples.extend(messages.into_iter().take(EXAMPLES - examples.len()));
        }
    }

    /// For a caller that says for each node which days it lacks.
    pub(crate) fn without_missing_days(mut self) -> Self {
        self.0.remove(&Kind::MissingDay);
        self
    }

    /// Whether a sum over what was read may be wrong. A repeated line or a clock that was set changes no sum.
    pub fn spoil_sums(&self) -> bool {
        self.0.keys().any(|kind| !matches!(kind, Kind::Duplicate | Kind::ClockSet))
    }

    /// The warnings for the user. They hold text from files, which may not be printable.
    pub fn messages(&self) -> Vec<String> {
        let told = self.0.iter().flat_map(|(kind, (count, examples))| {
            let in_all =
                (*count > examples.len() as u64).then(|| format!("{count} {} in all", kind.plural()));
            examples.iter().cloned().chain(in_all)
        });
        told.collect()
    }
}
