//! The tool's parsers, as the fuzz targets call them. Neither does any I/O.

use std::path::Path;

use super::report::sacct;
use crate::config::syntax::{Conf, Dialect};

/// Reads `input` as sacct's output.
pub fn sacct_output(input: &[u8]) {
    let mut jobs = 0;
    let _ = sacct::read(input, &[], |job| {
        assert!(job.id.starts_with(|first: char| first.is_ascii_digit()));
        jobs += 1;
        Ok(())
    });
    assert!(jobs < input.split(|byte| b"\r\n".contains(byte)).count());
}

/// Reads `input` as one of Slurm's configuration files, and as every file that it includes.
pub fn slurm_conf(input: &[u8]) {
    if let Ok(conf) =
        Conf::read(Path::new("slurm.conf"), Dialect::Slurm { cluster: None }, &|_| Ok(Box::new(input)))
    {
        assert!(conf.settings.iter().all(|setting| !setting.key.is_empty()));
    }
}
