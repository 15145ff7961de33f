//! Reads sacct's output, a line at a time. It may be parsable with any delimiter, in fixed columns, or saved
//! again by a spreadsheet. Text that could mean two things is an error, because people bill from it.

mod layout;
mod resizes;
mod run;
mod source;
mod steps;
mod style;
mod values;

use std::borrow::Cow;
use std::io::Read;

use anyhow::{Context, anyhow, bail, ensure};
use sjoule_node::text::counted;

pub(crate) use self::layout::Column;
use self::layout::{Cells, Layout};
pub(crate) use self::resizes::Resizes;
pub use self::run::{Run, RunStep};
pub(crate) use self::source::{of_file, of_job, of_period, of_user};
use self::steps::Runs;
use self::style::Style;
use crate::input::lines::Lines;

/// The fields that a report uses, as sacct's `--format` takes them. A saved file is safer without `JobName`.
pub const FORMAT: &str = "JobID,JobIDRaw,User,Account,Partition,QOS,State,Start,End,ElapsedRaw,NNodes,AllocCPUS,AllocTRES,NodeList,ConsumedEnergyRaw";

/// Slurm's limit on a job's name.
const LONGEST_NAME: usize = 1024;
/// How many delimiters the free text of one row may hold.
const MOST_STRAY_DELIMITERS: usize = LONGEST_NAME;

/// What the input must have besides each job's id and energy.
#[derive(Default)]
pub struct Needs {
    pub(crate) columns: Vec<Column>,
    pub(crate) start: bool,
    pub(crate) end: bool,
    /// Whether to keep what only a receipt shows: the rows of steps, and the model of the GPUs.
    pub(crate) details: bool,
}

/// Passes each run of a job in `input` to `take`, and returns what the user should know about the input.
pub fn read(
    input: impl Read,
    needs: &Needs,
    take: impl FnMut(Run) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<String>> {
    let (lines, sample) = Lines::of(input, "sacct's output")?;
    let mut reader = Reader {
        lines,
        sample,
        needs,
        style: Style::new(),
        runs: Runs::new(take, needs.details),
        strays: None,
    };
    let mut line = Vec::new();
    let mut layout: Option<Layout> = None;
    while reader.lines.replace(&mut line)? {
        let number = reader.lines.number;
        // Exports are often joined with `cat`, so a header may come anywhere.
        let may_be_header = mentions(&line, b"jobid")
            || !layout.as_ref().is_some_and(Layout::has_ids) && mentions(&line, b"consumedenergy");
        let header = if may_be_header { reader.header(&line, layout.is_none()) } else { Ok(None) };
        match (header.with_context(|| format!("line {number}"))?, &layout) {
            (Some(next), _) => layout = Some(next),
            (None, Some(layout)) => {
                reader.row(&mut line, layout).with_context(|| format!("line {number}"))?
            }
            // A line above the header is a title, unless it looks like a row that has lost its header.
            (None, None) if line.first().is_some_and(u8::is_ascii_digit) => reader.stray(number),
            (None, None) => {}
        }
    }
    ensure!(
        layout.is_some(),
        "there is no header line with ConsumedEnergyRaw; save the output of `sacct -aDP -o {FORMAT}`, \
         without --noheader or --json"
    );
    let strays = reader
        .strays
        .map(|(count, first)| format!("ignored {} with no job, first line {first}", counted(count, "line")));
    Ok(reader.runs.finish()?.into_iter().chain(strays).collect())
}

/// Whether `line` has the letters of `title`, which is in lower case.
fn mentions(line: &[u8], title: &[u8]) -> bool {
    memchr::memchr2_iter(title[0], title[0].to_ascii_uppercase(), line).any(|at| {
        let letters = line[at..].iter().filter(|byte| byte.is_ascii_alphabetic());
        letters.map(u8::to_ascii_lowercase).take(title.len()).eq(title.iter().copied())
    })
}

struct Reader<'a, F> {
    lines: Lines<'a>,
    /// The start of the input, until its first header has been read.
    sample: Vec<u8>,
    needs: &'a Needs,
    style: Style,
    runs: Runs<F>,
    /// How many lines had no job, and the number of the first.
    strays: Option<(u64, u64)>,
}

impl<F: FnMut(Run) -> anyhow::Result<()>> Reader<'_, F> {
    fn stray(&mut self, number: u64) {
        self.strays.get_or_insert((0, number)).0 += 1;
    }

    fn header(&mut self, line: &[u8], first: bool) -> anyhow::Result<Option<Layout>> {
        let Some(mut layout) = Layout::of_header(line) else { return Ok(None) };
        let has_energy = layout.has(&[Column::ConsumedEnergyRaw, Column::ConsumedEnergy, Column::AllocTres]);
        // Not a header, but a line such as the command that made the file.
        if layout.needs_dashes() && !has_energy && !(first && line.trim_ascii_start().starts_with(b"JobID")) {
            return Ok(None);
        }
        if line.trim_ascii_start().starts_with(b"#") || line.windows(6).any(|word| word == b"sacct ") {
            return Ok(None);
        }
        ensure!(has_energy, "there is no column of joules; add ConsumedEnergyRaw to sacct's --format");
        if let Some(column) = self.needs.columns.iter().find(|&&column| !layout.has(&[column])) {
            let other = if *column == Column::User { ", or report --by job" } else { "" };
            bail!("there is no {} column; add it to sacct's --format{other}", column.title());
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

    fn row(&mut self, line: &mut Vec<u8>, layout: &Layout) -> anyhow::Result<()> {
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
        if is_prose
            || (layout.has_ids() && !layout.is_aligned(line) && !line.trim_ascii_start()[0].is_ascii_digit())
        {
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
        match Run::of(&cells, layout, &mut self.style, self.needs).map_err(anyhow::Error::msg)? {
            None => self.stray(number),
            Some(run) => self.runs.add(run, layout, number)?,
        }
        Ok(())
    }
}

/// Repairs a row that has too many `cells`. The extra delimiters may be part of a free text, or stand at the
/// end. Returns `None` unless all repairs that make sense give the same bill.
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
    // If a time cannot be read, the repair has put the columns in the wrong places.
    let mut sensible = readings.iter().filter_map(|cells| {
        let run = Run::of(cells, layout, &mut style.clone(), &Needs::default()).ok()??;
        run.unread_start.is_none().then_some((cells, run))
    });
    let (first, run) = sensible.next()?;
    sensible.all(|(_, other)| run.bills_like(&other)).then(|| first.clone())
}

#[cfg(test)]
mod tests;
