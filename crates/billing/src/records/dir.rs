//! The folder of records: which files hold a period, and reading them for many nodes at once.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, OpenOptions};
use std::io::{self, BufReader};
use std::ops::{Range, RangeInclusive};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use nix::fcntl::OFlag;
use sjoule_node::records::{LATEST, Line, day_of};

use super::file::NodeReader;
use super::problems::{Kind, Problems};

pub(super) const ONE_DAY: Duration = Duration::from_secs(86_400);
/// The number of threads that read. It may exceed the CPUs, because they often wait for a network file system.
const READERS: usize = 8;
/// A node whose last record is older than this is no longer part of the cluster.
const REMEMBERED: Duration = Duration::from_secs(7 * 86_400);
/// A day's folder is made when its first line is written, at a quarter past midnight.
const FIRST_LINE_DUE: Duration = Duration::from_secs(20 * 60);
/// The first line of a day starts when the last one of the day before was closed, just after midnight.
pub(super) const LATE_CLOSE: Duration = Duration::from_secs(60);

pub struct RecordDir {
    path: PathBuf,
    days: BTreeSet<Date>,
}

/// Whose files to read.
#[derive(Clone, Copy)]
pub(super) enum Nodes<'a> {
    /// Each node that has a file in the period, or in the week before it. If a node's lines leave out the
    /// start of the period, its last earlier file is read too: a line is filed under the day of its start.
    All,
    /// The same, but only these.
    Among(&'a BTreeSet<String>),
    /// Only these nodes, and only the days of the period.
    Named(&'a [String]),
    /// The other nodes that have a file in the period.
    Except(&'a [String]),
}

impl RecordDir {
    pub fn open(path: &Path) -> io::Result<Self> {
        let names = names_in(path).map_err(|error| {
            let remedy = match error.kind() {
                io::ErrorKind::PermissionDenied => "the folder's mode decides who may read them",
                _ => "check EnergyRecordDir, and that the folder is mounted on this host",
            };
            io::Error::other(format!("cannot read the records in {}: {error}; {remedy}", path.display()))
        })?;
        Ok(Self { path: path.into(), days: names.iter().filter_map(|name| day_of_folder(name)).collect() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn first_day(&self) -> Option<Date> {
        self.days.first().copied()
    }

    /// The nodes that have a file in the week before `days`, and one in the week after them.
    pub(super) fn nodes_around(&self, days: &RangeInclusive<Date>) -> Vec<String> {
        let weeks = [
            *days.start() - REMEMBERED..*days.start(),
            *days.end() + ONE_DAY..*days.end() + ONE_DAY + REMEMBERED,
        ];
        let nodes = |week| {
            BTreeSet::from_iter(self.days.range(week).flat_map(|&day| self.nodes_on(day).unwrap_or_default()))
        };
        let [before, after] = weeks.map(nodes);
        before.intersection(&after).cloned().collect()
    }

    fn nodes_on(&self, day: Date) -> io::Result<Vec<String>> {
        let names = names_in(&self.path.join(day.to_string()))?;
        let nodes = names.into_iter().filter_map(|name| Some(name.strip_suffix(".jsonl")?.to_owned()));
        Ok(nodes.filter(|node| is_node_name(node)).collect())
    }

    /// Folds each node's lines into a `T`, for the files that hold `span`. Those files also have lines
    /// outside `span`. A node that has no line is left out. `progress` gets the nodes done, and their number.
    pub(super) fn scan<T: Send>(
        &self,
        span: &Range<Timestamp>,
        nodes: Nodes,
        progress: &(dyn Fn(usize, usize) + Sync),
        first: impl Fn() -> T + Sync,
        fold: impl Fn(&mut T, &Line) + Sync,
    ) -> (BTreeMap<String, T>, Problems) {
        let mut problems = Problems::default();
        let days = self.days_of(span, &mut problems);
        let nodes = Vec::from_iter(self.list(span, &days, nodes, &mut problems));
        let (started, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let read_some = || {
            let mine = std::iter::from_fn(|| nodes.get(started.fetch_add(1, Ordering::Relaxed)));
            Vec::from_iter(mine.map(|(node, earlier)| {
                let mut folded = None;
                let problems = self.read_node(node, span, &days, *earlier, |line| {
                    fold(folded.get_or_insert_with(&first), line);
                });
                progress(done.fetch_add(1, Ordering::Relaxed) + 1, nodes.len());
                (node, (folded, problems))
            }))
        };
        let read: BTreeMap<_, _> = thread::scope(|scope| {
            // If the user may start no more threads, this one reads it all.
            let others =
                (1..READERS.min(nodes.len())).map(|_| thread::Builder::new().spawn_scoped(scope, read_some));
            let others: Vec<_> = others.flatten().collect();
            let theirs = others
                .into_iter()
                .map(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            read_some().into_iter().chain(theirs.flatten()).collect()
        });
        let folded = read.into_iter().filter_map(|(node, (folded, more))| {
            problems.merge(more);
            Some((node.clone(), folded?))
        });
        (folded.collect(), problems)
    }

    fn read_node(
        &self,
        node: &str,
        span: &Range<Timestamp>,
        days: &[Date],
        earlier: Option<Date>,
        mut take: impl FnMut(&Line),
    ) -> Problems {
        let mut reader = NodeReader::new(node);
        let mut read = |day: Date, take: &mut dyn FnMut(&Line)| {
            let path = self.path.join(format!("{day}/{node}.jsonl"));
            match open_plain_file(&path) {
                Ok(file) => reader.read(path.display(), BufReader::with_capacity(1 << 16, file), take),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => reader
                    .problems
                    .add(Kind::Unreadable, || format!("cannot read {}: {error}", path.display())),
            }
        };
        let mut first_start = LATEST;
        for &day in days {
            read(day, &mut |line| {
                first_start = first_start.min(line.start);
                take(line);
            });
        }
        if let Some(day) = earlier.filter(|_| first_start > span.start + LATE_CLOSE) {
            read(day, &mut take);
        }
        reader.problems
    }

    /// The days of `span` that have a folder. The others are added to `problems`.
    fn days_of(&self, span: &Range<Timestamp>, problems: &mut Problems) -> Vec<Date> {
        let first = day_of(span.start);
        let last = day_of(span.end - Duration::from_millis(1)).max(first);
        let days: Vec<_> = self.days.range(first..=last).copied().collect();
        // The days before the first record are not missing: the site had not begun to keep any.
        let Some(first_ever) = self.first_day() else { return days };
        let mut expected = first.max(first_ever);
        let end = last.min(day_of(Timestamp::now() - FIRST_LINE_DUE)) + ONE_DAY;
        for day in days.iter().copied().filter(|&day| day < end).chain([end]) {
            if day > expected {
                let last = day - ONE_DAY;
                let dates = if last == expected { last.to_string() } else { format!("{expected} to {last}") };
                problems.add(Kind::MissingDay, || {
                    format!("{} has no records for {dates} (UTC)", self.path.display())
                });
            }
            expected = day + ONE_DAY;
        }
        days
    }

    /// The nodes to read. For [`Nodes::All`] and [`Nodes::Among`], each comes with the last day before `span` on which it has a file.
    fn list(
        &self,
        span: &Range<Timestamp>,
        days: &[Date],
        nodes: Nodes,
        problems: &mut Problems,
    ) -> BTreeMap<String, Option<Date>> {
        let mut in_day = |day: &Date| {
            self.nodes_on(*day).unwrap_or_else(|error| {
                problems.add(Kind::Unreadable, || {
                    format!("cannot read {}: {error}", self.path.join(day.to_string()).display())
                });
                Vec::new()
            })
        };
        let mut listed = BTreeMap::new();
        match nodes {
            Nodes::Named(names) => {
                listed
                    .extend(names.iter().filter(|name| is_node_name(name)).map(|name| (name.clone(), None)));
            }
            Nodes::Except(names) => {
                listed.extend(days.iter().flat_map(in_day).map(|node| (node, None)));
                names.iter().for_each(|name| _ = listed.remove(name));
            }
            Nodes::All | Nodes::Among(_) => {
                listed.extend(days.iter().flat_map(&mut in_day).map(|node| (node, None)));
                for day in self.days.range(day_of(span.start - REMEMBERED)..day_of(span.start)) {
                    listed.extend(in_day(day).into_iter().map(|node| (node, Some(*day))));
                }
            }
        }
        if let Nodes::Among(names) = nodes {
            listed.retain(|name, _| names.contains(name));
        }
        listed
    }
}

/// When `day` starts in UTC.
pub(super) fn start_of(day: Date) -> Timestamp {
    Offset::UTC.to_timestamp(day.into()).unwrap_or(LATEST)
}

fn day_of_folder(name: &str) -> Option<Date> {
    name.parse().ok().filter(|day: &Date| day.to_string() == name)
}

fn is_node_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains('/')
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// A pipe or a device in the place of a file must not block the reader, or feed it for ever.
fn open_plain_file(path: &Path) -> io::Result<File> {
    let file = OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a plain file")) }
}
