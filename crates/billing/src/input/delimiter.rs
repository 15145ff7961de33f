//! Cuts a line into cells.

use std::borrow::Cow;
use std::cell::RefCell;

use csv_core::ReadFieldResult;

pub type Cells<'a> = Vec<Cow<'a, [u8]>>;

#[derive(Clone, Debug)]
pub struct Delimiter {
    pub bytes: Vec<u8>,
    /// Reads quoted cells. Only spreadsheets quote, and their delimiter is always one byte.
    csv: Option<Box<RefCell<csv_core::Reader>>>,
}

impl Delimiter {
    pub fn new(bytes: Vec<u8>) -> Self {
        // End a record at a zero byte, which no text has, so that a cell can hold a line break.
        let end = csv_core::Terminator::Any(0);
        let csv = (bytes.len() == 1)
            .then(|| csv_core::ReaderBuilder::new().delimiter(bytes[0]).terminator(end).build());
        Self { bytes, csv: csv.map(|reader| Box::new(RefCell::new(reader))) }
    }

    /// sacct quotes nothing and spreadsheets quote some cells, so a line is CSV only if its quotation marks pair up.
    pub fn split<'a>(&self, line: &'a [u8]) -> Cells<'a> {
        let is_quoted = || {
            memchr::memchr(b'"', line).is_some() && line.iter().filter(|&&byte| byte == b'"').count() % 2 == 0
        };
        if let Some(csv) = self.csv.as_ref().filter(|_| is_quoted() && !line.contains(&0)) {
            return csv_cells(&mut csv.borrow_mut(), line);
        }
        let mut cells = Vec::with_capacity(16);
        if let [delimiter] = self.bytes[..] {
            cells.extend(line.split(|&byte| byte == delimiter).map(Cow::Borrowed));
            return cells;
        }
        let mut start = 0;
        for (at, &byte) in line.iter().enumerate() {
            if byte == self.bytes[0] && at >= start && line[at..].starts_with(&self.bytes) {
                cells.push(Cow::Borrowed(&line[start..at]));
                start = at + self.bytes.len();
            }
        }
        cells.push(Cow::Borrowed(&line[start..]));
        cells
    }
}

fn csv_cells(reader: &mut csv_core::Reader, mut line: &[u8]) -> Cells<'static> {
    reader.reset();
    let (mut cells, mut cell, mut filled) = (Vec::new(), vec![0; line.len() + 1], 0);
    loop {
        let (result, read, written) = reader.read_field(line, &mut cell[filled..]);
        (line, filled) = (&line[read..], filled + written);
        match result {
            ReadFieldResult::InputEmpty => {}
            ReadFieldResult::Field { .. } => {
                cells.push(Cow::Owned(cell[..std::mem::take(&mut filled)].to_vec()))
            }
            ReadFieldResult::OutputFull | ReadFieldResult::End => return cells,
        }
    }
}
