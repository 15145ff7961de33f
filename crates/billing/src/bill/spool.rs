//! Keeps rows in a temporary file. A job's overhead is known only when all jobs have been read, and a million rows
//! are too many for the memory.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};

use anyhow::Context;

use super::{BillRow, Sum, TakeRow};

const FAILURE: &str = "cannot keep the rows in a temporary file; set TMPDIR to a folder with more room";

pub struct Spool(BufWriter<File>);

impl Spool {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self(BufWriter::new(tempfile::tempfile().context(FAILURE)?)))
    }

    pub fn add(&mut self, row: &BillRow) -> anyhow::Result<()> {
        let bytes = postcard::to_allocvec(&(row.labels, row.above, row.sum)).map_err(anyhow::Error::msg)?;
        self.0.write_all(&bytes.len().to_ne_bytes()).and_then(|()| self.0.write_all(&bytes)).context(FAILURE)
    }

    /// Gives each row to `take_row`, in the order in which they came.
    pub fn replay(self, take_row: TakeRow) -> anyhow::Result<()> {
        let mut file = self.0.into_inner().context(FAILURE)?;
        file.rewind()?;
        let (mut file, mut length, mut bytes) = (BufReader::new(file), [0; size_of::<usize>()], Vec::new());
        while !file.fill_buf()?.is_empty() {
            file.read_exact(&mut length)?;
            bytes.resize(usize::from_ne_bytes(length), 0);
            file.read_exact(&mut bytes)?;
            let (labels, above, sum): (Vec<&str>, Vec<String>, Sum) =
                postcard::from_bytes(&bytes).map_err(anyhow::Error::msg)?;
            take_row(&BillRow { labels: &labels, above: &above, sum: &sum })?;
        }
        Ok(())
    }
}
