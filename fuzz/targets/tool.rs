//! The tool's parsers, as the fuzz targets call them. None does any I/O.

use std::path::Path;

use super::rates::{self, Kind};
pub use super::replay::fuzz as traces;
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;

    const RATES: [&[u8]; 6] = [
        include_bytes!("../../tests/tool/fixtures/rates/plain.csv"),
        include_bytes!("../../tests/tool/fixtures/rates/entso-e.csv"),
        include_bytes!("../../tests/tool/fixtures/rates/smard.csv"),
        include_bytes!("../../tests/tool/fixtures/rates/electricity-maps.csv"),
        include_bytes!("../../tests/tool/fixtures/rates/rte.xls"),
        b"day;price\n2025-11-01;1\n2025-11-02;2\n2025-11-02 01:00;3\n2025-11-02 01:00;4\n2025-12-01;5\n",
    ];
    const JOBS: [&[u8]; 3] = [
        include_bytes!("../../tests/tool/fixtures/sacct.txt"),
        b"JobID,User,End,Elapsed,ConsumedEnergyRaw\n1.0,\"u1\",31.05.25 23:00,1-0:09,\n1.extern,,Unknown,0:09,\"7,200,000\"\n",
        b"JobID ConsumedEnergy NNodes\n----- -------------- ------\n1     18446744073709499209      2\n",
    ];
    const TRACES: [&[u8]; 2] = [
        include_bytes!("../../tests/tool/fixtures/traces/minimal.csv"),
        include_bytes!("../../tests/tool/fixtures/traces/full.csv"),
    ];
    const TIMES_AND_HOSTS: [&[u8]; 4] =
        [b"now-30days", b"05/01/25-08:00", b"2025-05-01T08:00", b"r[1-2]n[08-10,7],x"];

    /// One of `samples`, with a few short runs of bytes replaced.
    fn damaged(samples: &'static [&'static [u8]]) -> impl Strategy<Value = Vec<u8>> {
        let byte = prop_oneof![4 => select(&b"0123456789,;|.:-/ \"\n\r"[..]), 1 => any::<u8>()];
        let edit = (any::<Index>(), 0..3_usize, prop::collection::vec(byte, 0..3));
        (select(samples), prop::collection::vec(edit, 1..5)).prop_map(|(sample, edits)| {
            let mut bytes = sample.to_vec();
            for (at, length, noise) in edits {
                let at = at.index(bytes.len() + 1);
                bytes.splice(at..(at + length).min(bytes.len()), noise);
            }
            bytes
        })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_readers_of_a_report_keep_their_rules_on_damaged_files(
            rates in damaged(&RATES),
            jobs in damaged(&JOBS),
            text in damaged(&TIMES_AND_HOSTS),
        ) {
            rate_files(&rates);
            sacct_output(&jobs);
            times_and_hosts(&text);
        }

        #[test]
        fn a_damaged_trace_is_replayed_or_refused_with_its_line(trace in damaged(&TRACES)) {
            traces(&trace);
        }
    }
}
