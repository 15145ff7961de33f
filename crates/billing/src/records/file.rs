//! Reads one node's files line by line, and checks each line by itself and against those before it.

use std::collections::HashSet;
use std::fmt::Display;
use std::io::{BufRead, Read};
use std::time::Duration;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::problems::{Kind, Problems};
use crate::records::line::FORMAT;
use crate::records::{JobEntry, Line, Span, Time};

/// Far more than a line with a job on each of a thousand CPUs.
const LONGEST_LINE: u64 = 8 << 20;
/// No node draws this. It also keeps every sum far from overflow.
const MOST_WATTS: u64 = 1_000_000;
const LONGEST_SPAN: Duration = Duration::from_secs(3650 * 86_400);
/// A line may be this much shorter than the time whose energy it holds, as when a counter fills in a gap.
const LONGEST_CORRECTION: Duration = Duration::from_secs(86_400);
/// Smaller steps of the wall clock are not worth a warning.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(5);
/// How a line begins. A torn line that lost its newline has the next one behind it.
const OPENING: &[u8] = br#"{"format":"#;

/// What a line's `jobs` are read as: a list, or nothing.
pub trait Jobs: DeserializeOwned {
    fn entries(&self) -> &[JobEntry];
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
}

pub struct NodeReader<'a> {
    node: &'a str,
    seen: HashSet<(Time, Time, u64)>,
    previous: Option<Previous>,
    pub problems: Problems,
}

/// Where the last line ended, on both clocks.
struct Previous {
    boot: String,
    end: Time,
    uptime_ms: u64,
}

impl<'a> NodeReader<'a> {
    pub fn new(node: &'a str) -> Self {
        Self { node, seen: HashSet::new(), previous: None, problems: Problems::default() }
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
                let behind = text.windows(OPENING.len()).rposition(|bytes| bytes == OPENING);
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

    /// What is odd about `line`, given the lines before it.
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
            self.previous.replace(Previous { boot: line.boot.clone(), end: line.end, uptime_ms })?;
        let passed = line.uptime_ms.checked_sub(previous.uptime_ms).filter(|_| line.boot == previous.boot);
        let expected = previous.end + Duration::from_millis(passed.unwrap_or(0));
        let (ahead, behind) = (line.start.since(expected), expected.since(line.start));
        match passed {
            Some(_) if !line.boot.is_empty() && ahead.max(behind) > CLOCK_TOLERANCE => {
                let way = if ahead.is_zero() { "back" } else { "forward" };
                let seconds = ahead.max(behind).as_secs();
                let effect = "no energy is lost, but it may be shown at the wrong time";
                Some((Kind::ClockSet, format!("the node's clock was set {way} by {seconds} s; {effect}")))
            }
            _ if behind > CLOCK_TOLERANCE => {
                let causes = "the clock was wrong, or two nodes write under one name";
                let seconds = behind.as_secs();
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
    match serde_json::from_str::<Line<J>>(text) {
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
    let is_span = |span: Span| span.start <= span.end && span.length() <= LONGEST_SPAN;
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

/// Reads `input` as a file of the node `n1`, and sums it as the commands do.
#[cfg(feature = "internals")]
pub fn fuzz(input: &[u8]) {
    let always = Span { start: Time::EPOCH, end: Time::LAST };
    let (mut node, mut run) =
        (super::NodeTotals::default(), super::JobTotals::new(Duration::from_secs(86_400 * 365)));
    let (mut reader, mut lines) = (NodeReader::new("n1"), 0);
    reader.read("n1.jsonl", input, |line: Line| {
        let written = serde_json::to_vec(&line).unwrap_or_default();
        assert!(parse::<Vec<JobEntry>>(&written).is_ok_and(|again| again.joules == line.joules));
        node.add(&line, always);
        line.jobs.iter().for_each(|entry| run.add(entry));
        lines += 1;
    });
    assert!(lines <= input.split(|&byte| byte == b'\n').count());
    let _ = (node.missing(always), run.timeline().count(), reader.problems.messages());
}
