//! The tool's parsers.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use sjoule_billing::embodied::Embodied;
use sjoule_billing::rates::{self, Kind};
use sjoule_billing::records::{JobTotals, NodeReader, RecordedNode};
use sjoule_billing::slurm::{hostlist, sacct};
use sjoule_billing::{budget, time};
use sjoule_cli::replay;
use sjoule_node::config::syntax::{Conf, Dialect};
use sjoule_node::records::LATEST;
use sjoule_node::text::Unusable;

/// Reads `input` as sacct's output.
pub fn sacct_output(input: &[u8]) {
    let mut jobs = 0;
    let _ = sacct::read(input, &sacct::Needs::default(), |job| {
        assert!(job.has_id() || job.id.starts_with("line "));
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

/// Reads `input` as a file of budgets, and as one of embodied emissions.
pub fn tables(input: &[u8]) {
    for budget in budget::read(input, &jiff::tz::TimeZone::UTC).unwrap_or_default() {
        assert!(!budget.account.is_empty() && budget.kwh >= 0.0 && budget.period().contains(budget.since));
    }
    let _ = Embodied::read(input);
}

/// Reads `input` as the end of a period, and as a list of hosts.
pub fn times_and_hosts(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = time::parse(&text);
    let names = hostlist::expand(&text);
    assert_eq!(names.as_ref().map(Vec::len).map_err(|why| *why), hostlist::count(&text));
    assert!(names.into_iter().flatten().all(|name| !name.is_empty()));
}

/// Reads `input` as a file of the node `n1`, and sums it as the commands do.
pub fn records(input: &[u8]) {
    let always = Timestamp::UNIX_EPOCH..LATEST;
    let (mut node, mut run) = (RecordedNode::default(), JobTotals::new(Duration::from_secs(86_400 * 365)));
    let (mut reader, mut lines) = (NodeReader::new("n1"), 0);
    reader.read("n1.jsonl", input, |line| {
        let (written, mut read) = (serde_json::to_vec(line).unwrap_or_default(), None);
        NodeReader::new("n1")
            .read("n1.jsonl", &written[..], |again| read = Some((again.span(), again.joules)));
        assert_eq!(read, Some((line.span(), line.joules)));
        node.add(line, &always);
        line.jobs.iter().for_each(|entry| run.add(entry));
        lines += 1;
    });
    assert!(lines <= input.split(|&byte| byte == b'\n').count());
    let _ = (node.missing(always), run.timeline().count(), reader.problems.messages());
}

/// Replays `input` as a trace, and draws the result.
pub fn traces(input: &[u8]) {
    match replay::replay(input, Some(replay::Timeline::default())) {
        Ok((player, _)) => {
            assert!(player.steps.all.iter().all(|step| step.energy.0 >= 0));
            assert!(player.log.is_sorted_by_key(|line| line.at));
            assert!(!replay::display::text(&player).contains(['\r', '\x07']));
        }
        Err(error) => assert!(error.is::<Unusable>() || error.to_string().starts_with("line ")),
    }
}
