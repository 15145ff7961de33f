//! Reads sacct's output, a line at a time: parsable with any delimiter, in fixed columns, or saved
//! again by a spreadsheet. What could be read in two ways is an error, because people bill from it.

mod layout;
mod record;
mod values;

use std::borrow::Cow;
use std::io::{BufRead, Read};

use anyhow::{Context, anyhow, bail, ensure};

pub use self::layout::Column;
use self::layout::{Cells, Layout};
pub use self::record::Record;
use crate::tool::output::counted;
use crate::tool::text::{BYTE_ORDER_MARK, foreign_format};

/// The fields that a report uses, as sacct's `--format` takes them.
pub const FORMAT: &str = "JobID,JobName,User,Account,Start,ElapsedRaw,NNodes,ConsumedEnergyRaw";

/// Slurm allows a submit line of 1 MiB. Anything much longer is not sacct's, and is not to fill the memory.
const LONGEST_RECORD: usize = 2 << 20;
/// Slurm's limit on a job's name.
const LONGEST_NAME: usize = 1024;
/// How many delimiters the free text of one record may hold.
const MOST_STRAY_DELIMITERS: usize = LONGEST_NAME;

/// Passes each job of `input` to `take`, and returns what the user should know about the input.
///
/// Steps are passed over, since their energy is part of their job's. `needed` are the columns that
/// the caller cannot do without, beside the job's id and energy.
pub fn read(
    input: impl BufRead,
    needed: &[Column],
    take: impl FnMut(&Record) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<String>> {
    let mut reader = Reader { lines: Lines::of(input)?, needed, take, seen: Seen::default() };
    let mut line = Vec::new();
    let mut layout = None;
    while reader.lines.replace(&mut line)? {
        let number = reader.lines.number;
        // Exports are often joined with `cat`, so a header may come anywhere.
        let text = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&line);
        let header = if mentions_job_id(text) { reader.header(text, layout.is_none()) } else { Ok(None) };
        match (header.with_context(|| format!("line {number}"))?, &layout) {
            (Some(next), _) => layout = Some(next),
            (None, Some(layout)) => {
                reader.record(&mut line, layout).with_context(|| format!("line {number}"))?
            }
            (None, None) => reader.seen.title(text, number),
        }
    }
    ensure!(
        layout.is_some(),
        "there is no header line with JobID and ConsumedEnergyRaw; save the output of `sacct -aXP -o {FORMAT}`, \
         without --noheader or --json"
    );
    reader.seen.into_notes()
}

fn mentions_job_id(line: &[u8]) -> bool {
    let mut letters = line.iter().filter(|byte| byte.is_ascii_alphabetic());
    let mut last = [0; 5];
    letters.any(|letter| {
        last = [last[1], last[2], last[3], last[4], letter.to_ascii_lowercase()];
        &last == b"jobid"
    })
}

struct Reader<'a, R, F> {
    lines: Lines<R>,
    needed: &'a [Column],
    take: F,
    seen: Seen,
}

impl<R: BufRead, F: FnMut(&Record) -> anyhow::Result<()>> Reader<'_, R, F> {
    fn header(&mut self, line: &[u8], first: bool) -> anyhow::Result<Option<Layout>> {
        let Some(mut layout) = Layout::of_header(line) else { return Ok(None) };
        let has_energy = layout.has(&[Column::ConsumedEnergyRaw, Column::ConsumedEnergy, Column::AllocTres]);
        // Such as the command that made the file, pasted above its output.
        if layout.needs_dashes() && !has_energy && !(first && line.trim_ascii_start().starts_with(b"JobID")) {
            return Ok(None);
        }
        if line.trim_ascii_start().starts_with(b"#") || line.windows(6).any(|word| word == b"sacct ") {
            return Ok(None);
        }
        ensure!(has_energy, "there is no column of joules; add ConsumedEnergyRaw to sacct's --format");
        if let Some(column) = self.needed.iter().find(|&&column| !layout.has(&[column])) {
            bail!("there is no {column:?} column; add it to sacct's --format, or report --by job");
        }
        if layout.needs_dashes() {
            let mut dashes = Vec::new();
            while self.lines.replace(&mut dashes)? && dashes.is_empty() {}
            ensure!(
                layout.measure(&dashes),
                "the header lacks its line of dashes; save the output of `sacct -P`"
            );
        }
        Ok(Some(layout))
    }

    fn record(&mut self, line: &mut Vec<u8>, layout: &Layout) -> anyhow::Result<()> {
        let number = self.lines.number;
        let mut cells = layout.cells(line);
        if cells.iter().all(|cell| cell.trim_ascii().is_empty()) {
            return Ok(());
        }
        // A line break in a job's name ends the line early.
        let mut joined = false;
        while layout
            .place(Column::JobName)
            .is_some_and(|name| name + 1 == cells.len() && cells.len() < layout.width)
        {
            if cells[cells.len() - 1].len() > LONGEST_NAME || !self.lines.extend(line)? {
                bail!("the record ends in the job's name; was the file cut short?");
            }
            (cells, joined) = (layout.cells(line), true);
        }
        let is_prose = cells.len() == 1 || line.starts_with(b"#") || line.starts_with(b"sacct: ");
        if is_prose || (!layout.is_aligned(line) && !line.trim_ascii_start()[0].is_ascii_digit()) {
            self.seen.stray(number);
            return Ok(());
        }
        ensure!(
            layout.is_aligned(line),
            "the values are not under their titles; save the output of `sacct -P`"
        );
        if layout.delimiter().is_none() {
            cells.resize(layout.width, Cow::Borrowed(b"")); // editors strip the blanks at a line's end
        }
        let miscounted =
            |hint| anyhow!("{} where the header has {}; {hint}", counted(cells.len(), "field"), layout.width);
        if cells.len() < layout.width || (joined && cells.len() > layout.width) {
            return Err(miscounted("was the file cut short or edited?"));
        }
        if cells.len() > layout.width {
            cells = mend(&cells, layout)
                .ok_or_else(|| miscounted("save it again with `sacct -P --delimiter='^|^'`"))?;
        }
        match Record::of(&cells, layout).map_err(anyhow::Error::msg)? {
            None => self.seen.stray(number),
            Some(record) if self.seen.is_job(&record, layout)? => (self.take)(&record)?,
            Some(_) => {}
        }
        Ok(())
    }
}

/// Makes a record of too many `cells`, by taking the extra delimiters as part of a free text, or as
/// trailing ones. Gives `None` unless every reading that makes sense bills alike.
fn mend<'a>(cells: &Cells<'a>, layout: &Layout) -> Option<Cells<'a>> {
    let extra = Some(cells.len() - layout.width).filter(|&extra| extra <= MOST_STRAY_DELIMITERS)?;
    let delimiter = layout.delimiter()?;
    let mut readings: Vec<Cells> = Vec::new();
    for &place in &layout.free_text {
        let text = Cow::Owned(cells[place..=place + extra].join(delimiter));
        readings.push([&cells[..place], &[text], &cells[place + extra + 1..]].concat());
    }
    if cells[layout.width..].iter().all(|cell| cell.trim_ascii().is_empty()) {
        readings.push(cells[..layout.width].to_vec());
    }
    let mut sensible = readings.iter().filter_map(|cells| Some((cells, Record::of(cells, layout).ok()??)));
    let (first, record) = sensible.next()?;
    sensible.all(|(_, other)| record.bills_like(&other)).then(|| first.clone())
}

/// What has been noticed about the input so far.
#[derive(Default)]
struct Seen {
    jobs: u64,
    steps: u64,
    last_job: String,
    /// How many lines were no records, and the first of them.
    strays: Option<(u64, u64)>,
    rounded: bool,
    unbounded: bool,
    cut_names: bool,
}

impl Seen {
    /// A line above the header is a title, unless it looks like a record that has lost its header.
    fn title(&mut self, line: &[u8], number: u64) {
        if line.first().is_some_and(u8::is_ascii_digit) {
            self.stray(number);
        }
    }

    fn stray(&mut self, number: u64) {
        self.strays.get_or_insert((0, number)).0 += 1;
    }

    fn is_job(&mut self, record: &Record, layout: &Layout) -> anyhow::Result<bool> {
        // A spreadsheet turns the step 12.0 into 12, but steps have no user.
        let lost_its_dot =
            layout.has(&[Column::User]) && record.user.is_empty() && record.id == self.last_job;
        if record.id.contains(['.', ',']) && !record.id.contains('[') || lost_its_dot {
            self.steps += 1;
            return Ok(false);
        }
        if layout.delimiter().is_none() {
            ensure!(
                !record.id.ends_with('+') || !record.user.is_empty(),
                "sacct cut the id {} short, so it may be a step's; save the output of `sacct -P`",
                record.id
            );
            self.cut_names |= record.user.ends_with('+') || record.account.ends_with('+');
        }
        self.jobs += 1;
        self.last_job.replace_range(.., &record.id);
        self.rounded |= record.rounded;
        self.unbounded |= record.joules > Some(0) && (record.seconds.is_none() || record.nodes.is_none());
        Ok(true)
    }

    fn into_notes(self) -> anyhow::Result<Vec<String>> {
        ensure!(
            self.jobs > 0 || self.steps == 0,
            "there are steps but no jobs; save the output of `sacct -X`"
        );
        let notes = [
            (self.rounded, "some energies are rounded; ConsumedEnergyRaw, as sacct prints it, is exact"),
            (self.unbounded, "without ElapsedRaw and NNodes, only the grossest impossible records are found"),
            (
                self.cut_names,
                "sacct cut some names short, and those that begin alike are merged; use `sacct -P`",
            ),
        ];
        let strays = self.strays.map(|(count, first)| {
            format!("ignored {} with no job, first line {first}", counted(count, "line"))
        });
        Ok(notes
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, note)| note.to_owned())
            .chain(strays)
            .collect())
    }
}

/// Lines that end in LF, CRLF or CR.
struct Lines<R> {
    input: R,
    end: u8,
    /// Of the line last read, from 1.
    number: u64,
}

impl<R: BufRead> Lines<R> {
    fn of(mut input: R) -> anyhow::Result<Self> {
        let start = input.fill_buf()?;
        if let Some(why) = foreign_format(start) {
            bail!(why);
        }
        let only_returns = !start.contains(&b'\n') && start.trim_ascii_end().contains(&b'\r');
        Ok(Self { end: if only_returns { b'\r' } else { b'\n' }, input, number: 0 })
    }

    /// Puts the next line in `line`, or says that there is none.
    fn replace(&mut self, line: &mut Vec<u8>) -> anyhow::Result<bool> {
        line.clear();
        self.append(line)
    }

    /// Continues `line` with the next one, or says that there is none.
    fn extend(&mut self, line: &mut Vec<u8>) -> anyhow::Result<bool> {
        line.push(b'\n');
        self.append(line)
    }

    fn append(&mut self, line: &mut Vec<u8>) -> anyhow::Result<bool> {
        let before = line.len();
        let length = self.input.by_ref().take(LONGEST_RECORD as u64).read_until(self.end, line)?;
        self.number += 1;
        ensure!(length < LONGEST_RECORD, "line {} has no end; is this sacct's output?", self.number);
        while line.len() > before && line.last().is_some_and(|byte| b"\r\n".contains(byte)) {
            line.pop();
        }
        Ok(length > 0)
    }
}

#[cfg(test)]
mod tests;
