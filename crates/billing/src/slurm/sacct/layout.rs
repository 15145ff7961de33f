//! What the header line says: where each column is, and how a line is cut into cells.

use std::borrow::Cow;
use std::ops::Range;

pub use crate::input::delimiter::Cells;
use crate::input::delimiter::Delimiter;

/// A column that sjoule reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Column {
    JobId,
    JobIdRaw,
    JobName,
    User,
    Account,
    Partition,
    Qos,
    Cluster,
    State,
    Submit,
    Start,
    End,
    Suspended,
    NodeList,
    Elapsed,
    ElapsedRaw,
    NNodes,
    AllocNodes,
    AllocCpus,
    NCpus,
    AllocTres,
    ConsumedEnergy,
    ConsumedEnergyRaw,
}

/// The titles, in lower case. `TRESUsageOut…` is not among them: its `energy=` is in watts.
const TITLES: [(&str, Column); 23] = [
    ("jobid", Column::JobId),
    ("jobidraw", Column::JobIdRaw),
    ("jobname", Column::JobName),
    ("user", Column::User),
    ("account", Column::Account),
    ("cluster", Column::Cluster),
    ("partition", Column::Partition),
    ("qos", Column::Qos),
    ("state", Column::State),
    ("submit", Column::Submit),
    ("start", Column::Start),
    ("end", Column::End),
    ("suspended", Column::Suspended),
    ("nodelist", Column::NodeList),
    ("elapsed", Column::Elapsed),
    ("elapsedraw", Column::ElapsedRaw),
    ("nnodes", Column::NNodes),
    ("allocnodes", Column::AllocNodes),
    ("alloccpus", Column::AllocCpus),
    ("ncpus", Column::NCpus),
    ("alloctres", Column::AllocTres),
    ("consumedenergy", Column::ConsumedEnergy),
    ("consumedenergyraw", Column::ConsumedEnergyRaw),
];

/// The columns that users fill in. sacct prints them as they are, delimiters and all.
const FREE_TEXT: [&str; 8] =
    ["jobname", "comment", "constraints", "workdir", "submitline", "extra", "admincomment", "systemcomment"];

impl Column {
    /// As sacct's `--format` spells it.
    pub fn title(self) -> String {
        if self == Self::Qos { "QOS".into() } else { format!("{self:?}") }
    }
}

#[derive(Clone, Debug)]
enum Cut {
    At(Delimiter),
    /// sacct's default: the bytes of each column, as the dashes under the header show them.
    Fixed(Vec<Range<usize>>),
}

#[derive(Clone, Debug)]
pub struct Layout {
    cut: Cut,
    places: [Option<usize>; TITLES.len()],
    /// The number of cells in a row.
    pub width: usize,
    /// The places of the columns that may hold anything.
    pub free_text: Vec<usize>,
}

impl Layout {
    /// `None` if `line` is not a header.
    pub fn of_header(line: &[u8]) -> Option<Self> {
        // Whatever `--delimiter` was given stands between the first two titles.
        let after_title = line.iter().skip_while(|byte| !byte.is_ascii_alphabetic());
        let gap = after_title.skip_while(|byte| byte.is_ascii_alphabetic());
        let own: Vec<u8> = gap
            .take_while(|byte| !byte.is_ascii_alphabetic())
            .filter(|byte| !b" \"".contains(byte))
            .copied()
            .collect();
        let words =
            line.split(|&byte| byte == b' ').filter(|word| !word.is_empty()).map(Cow::Borrowed).collect();
        [own, b"|".into(), b"\t".into(), b";".into(), b",".into()]
            .into_iter()
            .filter(|delimiter| !delimiter.is_empty())
            .map(Delimiter::new)
            .map(|delimiter| (delimiter.split(line), Cut::At(delimiter)))
            .chain([(words, Cut::Fixed(Vec::new()))])
            .filter_map(|(titles, cut)| Self::of_titles(&titles, cut))
            .min_by_key(|layout| layout.places.iter().filter(|place| place.is_none()).count())
    }

    fn of_titles(titles: &Cells, cut: Cut) -> Option<Self> {
        let mut layout =
            Self { cut, places: [None; TITLES.len()], width: titles.len(), free_text: Vec::new() };
        for (place, title) in titles.iter().enumerate() {
            let letters = title.iter().filter(|byte| byte.is_ascii_alphanumeric());
            let title: String = letters.map(|byte| char::from(byte.to_ascii_lowercase())).collect();
            if title.starts_with(|first: char| first.is_ascii_digit()) {
                return None; // a row, of a job that is named like a title
            }
            if let Some(&(_, column)) = TITLES.iter().find(|(known, _)| *known == title) {
                layout.places[column as usize].get_or_insert(place);
            }
            if FREE_TEXT.contains(&title.as_str()) {
                layout.free_text.push(place);
            }
        }
        let known = layout.places.iter().flatten().count();
        let lists_energy = layout.has(&[Column::ConsumedEnergyRaw, Column::ConsumedEnergy]) && known > 1;
        (layout.has_ids() && layout.width > 1 || lists_energy).then_some(layout)
    }

    pub fn has_ids(&self) -> bool {
        self.has(&[Column::JobId, Column::JobIdRaw])
    }

    /// Whether the columns have fixed widths that are not known yet.
    pub fn needs_dashes(&self) -> bool {
        matches!(&self.cut, Cut::Fixed(spans) if spans.is_empty())
    }

    /// Takes the widths from the line under the header. Returns whether that has dashes under each title.
    pub fn measure(&mut self, dashes: &[u8]) -> bool {
        let mut start = 0;
        let mut spans = Vec::new();
        for run in dashes.trim_ascii_end().split(|&byte| byte == b' ') {
            spans.push(start..start + run.len());
            start += run.len() + 1;
        }
        let fits = spans.len() == self.width && dashes.iter().all(|byte| b"- ".contains(byte));
        self.cut = Cut::Fixed(spans);
        fits
    }

    pub fn place(&self, column: Column) -> Option<usize> {
        self.places[column as usize]
    }

    /// Whether there is any of `columns`.
    pub fn has(&self, columns: &[Column]) -> bool {
        columns.iter().any(|&column| self.place(column).is_some())
    }

    /// What stands between cells, unless they have fixed widths.
    pub fn delimiter(&self) -> Option<&[u8]> {
        match &self.cut {
            Cut::At(delimiter) => Some(&delimiter.bytes),
            Cut::Fixed(_) => None,
        }
    }

    /// The cells of `line`, which may be more or fewer than a row has.
    pub fn cells<'a>(&self, line: &'a [u8]) -> Cells<'a> {
        match &self.cut {
            Cut::At(delimiter) => delimiter.split(line),
            Cut::Fixed(spans) => {
                let reached = shifted(spans, line).take_while(|span| span.start <= line.len());
                reached.map(|span| Cow::Borrowed(&line[span.start..span.end.min(line.len())])).collect()
            }
        }
    }

    /// Whether each cell of `line` stands under its title. An editor may have re-spaced fixed columns.
    pub fn is_aligned(&self, line: &[u8]) -> bool {
        match &self.cut {
            Cut::At(_) => true,
            Cut::Fixed(spans) => {
                let end = shifted(spans, line).last().map_or(0, |span| span.end);
                shifted(spans, line).all(|span| line.get(span.end).is_none_or(|&byte| byte == b' '))
                    && line.trim_ascii_end().len() <= end
            }
        }
    }
}

/// Where fixed columns are in `line`. sacct cuts text short, but lets a long number push the rest to the right.
fn shifted(spans: &[Range<usize>], line: &[u8]) -> impl Iterator<Item = Range<usize>> {
    spans.iter().scan(0, move |shift, span| {
        let start = span.start + *shift;
        let digits = line.iter().skip(start).take_while(|byte| byte.is_ascii_digit()).count();
        *shift += digits.saturating_sub(span.len());
        Some(start..span.end + *shift)
    })
}
