//! Reads sacct's output, a line at a time: parsable with any delimiter, in fixed columns, or saved
//! again by a spreadsheet. What could be read in two ways is an error, because people bill from it.

mod jobs;
mod layout;
mod record;
mod values;

use std::borrow::Cow;
use std::io::Read;

use anyhow::{Context, anyhow, bail, ensure};

use self::jobs::Jobs;
pub use self::layout::Column;
use self::layout::{Cells, Layout};
pub use self::record::Record;
use self::record::Style;
use crate::text::BYTE_ORDER_MARK;
use crate::tool::lines::Lines;
use crate::tool::output::counted;

/// The fields that a report uses, as sacct's `--format` takes them. A saved file is safer without `JobName`.
pub const FORMAT: &str =
    "JobID,JobIDRaw,User,Account,Partition,State,Start,End,ElapsedRaw,NNodes,NodeList,ConsumedEnergyRaw";

/// Slurm's limit on a job's name.
const LONGEST_NAME: usize = 1024;
/// How many delimiters the free text of one record may hold.
const MOST_STRAY_DELIMITERS: usize = LONGEST_NAME;

/// What the caller cannot do without, beside each job's id and energy.
#[derive(Default)]
pub struct Needs {
    pub columns: Vec<Column>,
    pub start: bool,
    pub end: bool,
}

/// Passes each run of a job in `input` to `take`, and returns what the user should know about the input.
pub fn read(
    input: impl Read,
    needs: &Needs,
    take: impl FnMut(&Record) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<String>> {
    let (lines, sample) = Lines::of(input, "sacct's output")?;
    let mut reader =
        Reader { lines, sample, needs, style: Style::new(), jobs: Jobs::new(take), strays: None };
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
            // A line above the header is a title, unless it looks like a record that has lost its header.
            (None, None) if text.first().is_some_and(u8::is_ascii_digit) => reader.stray(number),
            (None, None) => {}
        }
    }
    ensure!(
        layout.is_some(),
        "there is no header line with JobID and ConsumedEnergyRaw; save the output of `sacct -aDP -o {FORMAT}`, \
         without --noheader or --json"
    );
    let strays = reader
        .strays
        .map(|(count, first)| format!("ignored {} with no job, first line {first}", counted(count, "line")));
    Ok(reader.jobs.finish()?.into_iter().chain(strays).collect())
}

fn mentions_job_id(line: &[u8]) -> bool {
    let after_j =
        line.iter().enumerate().filter(|&(_, byte)| byte | 0x20 == b'j').map(|(at, _)| &line[at + 1..]);
    after_j.into_iter().any(|rest| {
        let letters = rest.iter().filter(|byte| byte.is_ascii_alphabetic()).map(u8::to_ascii_lowercase);
        letters.take(4).eq(*b"obid")
    })
}

struct Reader<'a, F> {
    lines: Lines<'a>,
    /// The start of the input, until its first header has been read.
    sample: Vec<u8>,
    needs: &'a Needs,
    style: Style,
    jobs: Jobs<F>,
    /// How many lines were no records, and the first of them.
    strays: Option<(u64, u64)>,
}

impl<F: FnMut(&Record) -> anyhow::Result<()>> Reader<'_, F> {
    fn stray(&mut self, number: u64) {
        self.strays.get_or_insert((0, number)).0 += 1;
    }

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
        if let Some(column) = self.needs.columns.iter().find(|&&column| !layout.has(&[column])) {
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
        for line in std::mem::take(&mut self.sample).split(|byte| b"\r\n".contains(byte)) {
            self.style.learn(&layout.cells(line), &layout);
        }
        Ok(Some(layout))
    }

    fn record(&mut self, line: &mut Vec<u8>, layout: &Layout) -> anyhow::Result<()> {
        let number = self.lines.number;
        let mut cells = layout.cells(line);
        if cells.iter().all(|cell| cell.trim_ascii().is_empty()) {
            return Ok(());
        }
        // A line break in a job's name, or in a spreadsheet's quoted cell, ends the line early.
        let is_in_quotes = |cell: &[u8]| cell.starts_with(b"\"") && !cell[1..].contains(&b'"');
        let mut joined = false;
        while cells.len() < layout.width
            && (layout.place(Column::JobName) == Some(cells.len() - 1)
                || is_in_quotes(&cells[cells.len() - 1]))
        {
            if cells[cells.len() - 1].len() > LONGEST_NAME || !self.lines.extend(line)? {
                bail!("the record ends in the middle of a name; was the file cut short?");
            }
            (cells, joined) = (layout.cells(line), true);
        }
        let is_prose = cells.len() == 1 || line.starts_with(b"#") || line.starts_with(b"sacct: ");
        if is_prose || (!layout.is_aligned(line) && !line.trim_ascii_start()[0].is_ascii_digit()) {
            self.stray(number);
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
            cells = mend(&cells, layout, &self.style)
                .ok_or_else(|| miscounted("save it again with `sacct -P --delimiter='^|^'`"))?;
        }
        match Record::of(&cells, layout, &mut self.style, self.needs).map_err(anyhow::Error::msg)? {
            None => self.stray(number),
            Some(record) => self.jobs.add(record, layout, number)?,
        }
        Ok(())
    }
}

/// Makes a record of too many `cells`, by taking the extra delimiters as part of a free text, or as
/// trailing ones. Gives `None` unless every reading that makes sense bills alike.
fn mend<'a>(cells: &Cells<'a>, layout: &Layout, style: &Style) -> Option<Cells<'a>> {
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
    // A reading that puts something else in the place of a time has moved the columns.
    let mut sensible = readings.iter().filter_map(|cells| {
        let record = Record::of(cells, layout, &mut style.clone(), &Needs::default()).ok()??;
        (!record.has_unreadable_time).then_some((cells, record))
    });
    let (first, record) = sensible.next()?;
    sensible.all(|(_, other)| record.bills_like(&other)).then(|| first.clone())
}

#[cfg(test)]
mod tests;
