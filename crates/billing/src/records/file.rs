//! Reads one node's files line by line, and checks each line by itself and against those before it.

use std::collections::HashSet;
use std::fmt::Display;
use std::io::{BufRead, Read};
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use compact_str::CompactString;
use foldhash::fast::RandomState;
use jiff::Timestamp;
use memchr::memmem::Finder;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use sjoule_node::records::{FORMAT, JobEntry, Line};

use super::problems::{Kind, Problems};
use crate::time::TimeRange;

/// Far more than a line with a job on each of a thousand CPUs.
const LONGEST_LINE: u64 = 8 << 20;
/// No node draws this. It also keeps every sum far from overflow.
const MOST_WATTS: u64 = 1_000_000;
const LONGEST_SPAN: Duration = Duration::from_secs(3650 * 86_400);
/// A line may also hold the energy of this much earlier time, as when a counter fills in a gap.
const LONGEST_CORRECTION: Duration = Duration::from_secs(86_400);
/// Smaller steps of the wall clock are not worth a warning.
const CLOCK_TOLERANCE_MS: u64 = 5000;
/// Finds the start of a line. A torn line has no newline, so the next line follows it directly.
static LINE_START: LazyLock<Finder> = LazyLock::new(|| Finder::new(br#"{"format":"#));
static JOBS_START: LazyLock<Finder> = LazyLock::new(|| Finder::new(br#","jobs":["#));

/// What a line's `jobs` are read as: a list, or nothing.
pub trait Jobs: DeserializeOwned {
    fn entries(&self) -> &[JobEntry];

    /// Reads a line of JSON.
    fn line(text: &str) -> serde_json::Result<Line<Self>> {
        serde_json::from_str(text)
    }
}

impl Jobs for Vec<JobEntry> {
    fn entries(&self) -> &[JobEntry] {
        self
    }
}

impl Jobs for IgnoredAny {
    fn entries(&self) -> &[JobEntry] {
        &[]
    }

    /// Most of a line is its jobs, and cutting them off is much quicker than skipping them as JSON.
    fn line(text: &str) -> serde_json::Result<Line<Self>> {
        let cut = JOBS_START.find(text.as_bytes()).map(|at| text.split_at(at));
        let short = cut
            .filter(|(_, rest)| ends_one_line(rest.as_bytes()))
            .map(|(node, _)| [node, r#","jobs":0}"#].concat());
        short
            .and_then(|short| serde_json::from_str(&short).ok())
            .map_or_else(|| serde_json::from_str(text), Ok)
    }
}

/// Whether `rest`, which starts at a line's jobs, closes that line and holds no part of another.
fn ends_one_line(rest: &[u8]) -> bool {
    let depth = rest.iter().fold(1_u8, |depth, &byte| {
        let (opens, closes) = ((byte == b'{') | (byte == b'['), (byte == b'}') | (byte == b']'));
        depth.wrapping_add(opens.into()).wrapping_sub(closes.into())
    });
    // After a crash, a file can have zeros in place of the lost bytes.
    depth == 0
        && rest.ends_with(b"]}")
        && memchr::memchr(0, rest).is_none()
        && LINE_START.find(rest).is_none()
}

pub struct NodeReader<'a> {
    node: &'a str,
    seen: HashSet<(Timestamp, Timestamp, u64), RandomState>,
    previous: Option<Previous>,
    pub problems: Problems,
}

/// Where the last line ended, on both clocks.
struct Previous {
    boot: CompactString,
    end: Timestamp,
    uptime_ms: u64,
}

impl<'a> NodeReader<'a> {
    pub fn new(node: &'a str) -> Self {
        Self { node, seen: HashSet::default(), previous: None, problems: Problems::default() }
    }

    /// Passes on each good line of the file called `name`, once.
    pub fn read<J: Jobs>(
        &mut self,
        name: impl Display,
        mut input: impl BufRead,
        mut take: impl FnMut(Line<J>),
    ) {
        self.previous = None;
        let mut bytes = Vec::new();
        for number in 1.. {
            bytes.clear();
            let read = input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes).and_then(|length| {
                if length as u64 == LONGEST_LINE && !bytes.ends_with(b"\n") {
                    input.skip_until(b'\n')?;
                }
                Ok(length)
            });
            match read {
                Ok(0) => break,
                Ok(_) => {}
                Err(error) => {
                    return self.problems.add(Kind::Unreadable, || format!("cannot read {name}: {error}"));
                }
            }
            let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii();
            if text.is_empty() {
                continue;
            }
            let mut report =
                |kind, what| self.problems.add(kind, || format!("{name}, line {number}: {what}"));
            let line = parse(text).or_else(|(kind, what)| {
                report(kind, what);
                let behind = LINE_START.find_iter(text).last();
                parse(&text[behind.filter(|&at| at > 0).ok_or(())?..]).map_err(drop)
            });
            let Ok(line) = line else { continue };
            let problem = self.compare(&line);
            let is_skipped = matches!(problem, Some((Kind::OtherNode | Kind::Duplicate, _)));
            if let Some((kind, what)) = problem {
                self.problems.add(kind, || format!("{name}, line {number}: {what}"));
            }
            if !is_skipped {
                take(line);
            }
        }
    }

    /// Checks `line` against the lines before it.
    fn compare<J>(&mut self, line: &Line<J>) -> Option<(Kind, String)> {
        if line.node != self.node {
            return Some((Kind::OtherNode, format!("it is a record of {}; skipped", line.node)));
        }
        // Jobs that end in the same millisecond give lines that look alike, and hold no energy.
        if !self.seen.insert((line.start, line.end, line.uptime_ms))
            && (line.start < line.end || line.joules > 0)
        {
            return Some((Kind::Duplicate, "it repeats an earlier line; counted once".into()));
        }
        let uptime_ms = line.uptime_ms.saturating_add(line.span().length().as_millis() as u64);
        let previous =
            self.previous.replace(Previous { boot: line.boot.as_str().into(), end: line.end, uptime_ms })?;
        let passed = line.uptime_ms.checked_sub(previous.uptime_ms).filter(|_| line.boot == previous.boot);
        let wall_clock_passed = line.start.as_millisecond() - previous.end.as_millisecond();
        let jump = wall_clock_passed.saturating_sub_unsigned(passed.unwrap_or(0));
        let (is_large, seconds) = (jump.unsigned_abs() > CLOCK_TOLERANCE_MS, jump.unsigned_abs() / 1000);
        match passed {
            Some(_) if !line.boot.is_empty() && is_large => {
                let way = if jump < 0 { "back" } else { "forward" };
                let effect = "no energy is lost, but it may be shown at the wrong time";
                Some((Kind::ClockSet, format!("the node's clock was set {way} by {seconds} s; {effect}")))
            }
            _ if is_large && jump < 0 => {
                let causes = "the clock was wrong, or two nodes write under one name";
                Some((Kind::Overlap, format!("it starts {seconds} s before the last line ended: {causes}")))
            }
            _ => None,
        }
    }
}

fn parse<J: Jobs>(text: &[u8]) -> Result<Line<J>, (Kind, String)> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }

    let damaged = |why: &str| (Kind::Damaged, format!("it is {why}; skipped"));
    let text = std::str::from_utf8(text).map_err(|_| damaged("not text"))?;
    match J::line(text) {
        Ok(line) if line.format == FORMAT && is_possible(&line) => Ok(line),
        parsed => Err(match (serde_json::from_str(text), parsed) {
            (Ok(Version { format }), _) if format > FORMAT => (
                Kind::LaterFormat,
                format!("it is in format {format}, from a later release; skipped; upgrade sjoule"),
            ),
            (_, Ok(_)) => damaged("damaged (its figures are impossible)"),
            (_, Err(error)) if error.is_data() => damaged(&format!("not a record ({error})")),
            (_, Err(_)) => damaged("torn"),
        }),
    }
}

fn is_possible<J: Jobs>(line: &Line<J>) -> bool {
    let is_span = |span: Range<Timestamp>| span.start <= span.end && span.length() <= LONGEST_SPAN;
    let most = MOST_WATTS * (line.span().length() + LONGEST_CORRECTION).as_secs();
    let is_possible_job = |job: &JobEntry| {
        let parts = job.components.named().into_iter().filter_map(|(_, joules)| joules);
        let gpus = job.gpus.iter().map(|gpu| gpu.joules);
        is_span(job.span())
            && job.gpus.iter().all(|gpu| (0.0..=1e9).contains(&gpu.idle_seconds))
            && parts.chain(gpus).chain([job.joules, job.estimated_joules]).all(|joules| joules <= most)
    };
    is_span(line.span())
        && [line.joules, line.estimated_joules, line.unallocated_joules].iter().all(|&joules| joules <= most)
        && line.jobs.entries().iter().all(is_possible_job)
}
