//! The tool's parsers, as the fuzz targets call them. Neither does any I/O.

use std::path::Path;

use super::rates::{self, Kind};
use super::report::sacct;
use super::{hostlist, period};
use crate::config::syntax::{Conf, Dialect};

/// Reads `input` as sacct's output.
pub fn sacct_output(input: &[u8]) {
    let mut jobs = 0;
    let _ = sacct::read(input, &sacct::Needs::default(), |job| {
        assert!(job.id.starts_with(|first: char| first.is_ascii_digit()));
        assert!(job.span().is_none_or(|span| span.start <= span.end));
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

/// Reads `input` as a file of prices and as one of intensities, in a zone whose clocks change.
pub fn rate_files(input: &[u8]) {
    let zone = jiff::tz::TimeZone::posix("EST5EDT,M3.2.0,M11.1.0").unwrap_or(jiff::tz::TimeZone::UTC);
    for (kind, column) in [(Kind::Price, None), (Kind::CarbonIntensity, None), (Kind::Price, Some("2"))] {
        let Ok(contents) = rates::file::read(input, kind, column, &zone) else { continue };
        let series = rates::Series::new(&contents.intervals);
        assert!(contents.intervals.windows(2).all(|pair| pair[0].span.end <= pair[1].span.start));
        for interval in &contents.intervals {
            assert!(interval.span.start < interval.span.end);
            assert_eq!(series.mean(&interval.span), Ok(interval.value));
        }
    }
}

/// Reads `input` as the end of a period, and as a list of hosts.
pub fn times_and_hosts(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = period::time(&text);
    assert!(hostlist::expand(&text).into_iter().flatten().all(|name| !name.is_empty()));
}
