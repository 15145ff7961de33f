//! Reads one node's files line by line, and checks each line by itself and against those before it.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt::Display;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use compact_str::CompactString;
use foldhash::fast::RandomState;
use jiff::Timestamp;
use memchr::memmem::Finder;
use serde::Deserialize;
use sjoule_node::records::{FORMAT, JobEntry, Line, PhaseEntry};

use super::problems::{Kind, Problems};
use super::quick::QuickReader;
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
    pub fn read(&mut self, name: impl Display, mut input: impl BufRead, mut take: impl FnMut(&Line)) {
        self.previous = None;
        let (mut bytes, mut quick) = (Vec::new(), QuickReader::default());
        for number in 1.. {
            bytes.clear();
            match read_line(&mut input, &mut bytes) {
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
            let line = match quick.read(text).filter(|line| is_good(line)) {
                Some(line) => Ok(Cow::Borrowed(line)),
                None => parse(text).map(Cow::Owned).or_else(|(kind, what)| {
                    report(kind, what);
                    let behind = LINE_START.find_iter(text).last();
                    parse(&text[behind.filter(|&at| at > 0).ok_or(())?..]).map(Cow::Owned).map_err(drop)
                }),
            };
            let Ok(line) = line else { continue };
            let problem = self.compare(&line);
            let is_skipped = matches!(problem, Some((Kind::OtherNode | Kind::Duplicate, _)));
            if let Some((kind, what)) = problem {
                self.problems.add(kind, || format!("{name}, line {number}: {what}"));
            }
            if !is_skipped {
                take(&line);
            }
        }
    }

    /// Checks `line` against the lines before it.
    fn compare(&mut self, line: &Line) -> Option<(Kind, String)> {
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

/// Adds the next line to `bytes`, up to [`LONGEST_LINE`] of it, and returns their number.
fn read_line(input: &mut impl BufRead, bytes: &mut Vec<u8>) -> io::Result<usize> {
    // This search is several times as fast as that of `read_until`.
    let buffer = input.fill_buf()?;
    if let Some(end) = memchr::memchr(b'\n', buffer) {
        bytes.extend_from_slice(&buffer[..=end]);
        input.consume(end + 1);
        return Ok(end + 1);
    }
    let length = input.take(LONGEST_LINE).read_until(b'\n', bytes)?;
    if length as u64 == LONGEST_LINE && !bytes.ends_with(b"\n") {
        input.skip_until(b'\n')?;
    }
    Ok(length)
}

fn parse(text: &[u8]) -> Result<Line, (Kind, String)> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }

    let damaged = |why: &str| (Kind::Damaged, format!("it is {why}; skipped"));
    let text = std::str::from_utf8(text).map_err(|_| damaged("not text"))?;
    match serde_json::from_str(text) {
        Ok(line) if is_good(&line) => Ok(line),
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

/// Whether `line` is in our format, and its figures are possible.
fn is_good(line: &Line) -> bool {
    let is_span = |span: Range<Timestamp>| span.start <= span.end && span.length() <= LONGEST_SPAN;
    let most = MOST_WATTS * (line.span().length() + LONGEST_CORRECTION).as_secs();
    let is_possible_job = |job: &JobEntry| {
        let parts = job.components.named().into_iter().filter_map(|(_, joules)| joules);
        let gpus = job.gpus.iter().map(|gpu| gpu.joules);
        let is_seconds = |seconds: &f64| (0.0..=1e9).contains(seconds);
        let is_possible_phase = |phase: &PhaseEntry| {
            phase.idle_seconds.iter().chain(&phase.starts).chain([&phase.seconds]).all(is_seconds)
                && phase.joules.unsigned_abs() <= most
        };
        is_span(job.span())
            && job.phases.iter().all(is_possible_phase)
            && job.gpus.iter().all(|gpu| is_seconds(&gpu.idle_seconds))
            && parts.chain(gpus).chain([job.joules, job.estimated_joules]).all(|joules| joules <= most)
    };
    line.format == FORMAT
        && is_span(line.span())
        && [line.joules, line.estimated_joules, line.unallocated_joules].iter().all(|&joules| joules <= most)
        && line.jobs.iter().all(is_possible_job)
}
