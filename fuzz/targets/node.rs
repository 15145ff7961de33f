//! The parsers that run in slurmd and slurmstepd.

use std::time::Duration;

use serde_json::Value as Json;
use sjoule_energy::limits::{Answer, Limiter, NO_LIMIT, Policy, Seen};
use sjoule_energy::{Energy, Fault, Ledger, Moment, Reading, StepId, StepInfo, Summary, Value};
use sjoule_node::config::Settings;
use sjoule_node::ipmi::{self, Bmc, Request};
use sjoule_node::jobs::{cgroup, tree};
use sjoule_node::limits::messages::{LimitReply, LimitRequest};
use sjoule_node::meter::{self, Hardware};
use sjoule_node::records::{BootTime, Line};
use sjoule_node::redfish::discovery::{Identity, Search};
use sjoule_node::redfish::{self, Resources, figure};
use sjoule_node::slurm::identity;
use sjoule_node::state::job_messages::JobRequest;
use sjoule_node::state::protocol::{Reply, Request as StepRequest};
use sjoule_node::state::trace_messages::{TraceReply, TraceRequest};
use sjoule_node::state::{envelope, format1};

/// Each value of acct_gather.conf. What is shown must read back.
pub fn settings(bytes: &[u8]) {
    let (settings, _) = Settings::parse(|_| Some(String::from_utf8_lossy(bytes).into()));
    let (_, problems) =
        Settings::parse(|name| settings.shown().find(|(key, _)| *key == name).map(|(_, value)| value));
    assert_eq!(problems, []);
}

/// A BMC that takes its replies from `bytes`. Each is a length, a completion code and data.
fn scripted_bmc(bytes: &[u8]) -> Bmc {
    let mut bytes = Vec::from(bytes).into_iter();
    Bmc::over(move |_: &Request| {
        let (length, code) = bytes.next().zip(bytes.next()).ok_or(ipmi::Error::Timeout(Duration::ZERO))?;
        // A busy BMC would only make the run sleep.
        let code = if ipmi::Error::Code(code).is_temporary() { 0 } else { code };
        Ok((code, bytes.by_ref().take(usize::from(length) % 48).collect()))
    })
}

/// Each of the BMC's meters, from its probe to the ledger. The total must never fall.
pub fn bmc_replies(bytes: &[u8]) {
    let Some((&choice, replies)) = bytes.split_first() else { return };
    let sensors = ["none", "Node=DCMI_ENHANCED;A=1", "Node=1,2;A=2"][usize::from(choice >> 4) % 3];
    let (settings, _) = Settings::parse(|key| (key == "EnergyIPMIPowerSensors").then(|| sensors.into()));
    let sources: Vec<_> = meter::SOURCES.iter().filter(|source| source.link == meter::Link::Ipmi).collect();
    let source = sources[usize::from(choice & 15) % sources.len()];
    let settings = Settings { sources: Some(vec![source.name]), ..settings };
    let mut ledger = Ledger::new(settings.rules());
    let hardware = Hardware { bmc: scripted_bmc(replies).into(), ..Hardware::new(settings) };
    let Ok(mut meter) = source.open(&hardware) else { return };
    for second in 1..20 {
        let now = Moment::BOOT + Duration::from_secs(second);
        let before = ledger.total(now - Duration::from_secs(1));
        match meter.read() {
            Ok(reading) => _ = ledger.record(source.name, &reading, now, now),
            Err(fault) => ledger.fail(source.name, fault, now),
        }
        assert!(ledger.total(now) >= before);
    }
}

/// The stored files and the messages, also past their checksum.
pub fn stored_state(bytes: &[u8]) {
    let _ = (envelope::decode::<Ledger>(bytes), StepRequest::decode(bytes));
    let seal = |kind, version| envelope::seal(kind, version, [0; 16], bytes.get(32..).unwrap_or_default());
    for version in [1, 2] {
        let _ = (Reply::decode(&seal(b'R', version)), StepRequest::decode(&seal(b'Q', version)));
    }
    let _ =
        (envelope::decode::<TraceRequest>(&seal(b'T', 2)), envelope::decode::<TraceReply>(&seal(b'W', 2)));
    let _ = envelope::decode::<Summary>(&seal(b'S', 2))
        .or_else(|_| format1::decode_summary(&seal(b'S', 1)))
        .map(|summary| summary.value.coarse());
    let rules = Settings::parse(|key| (key == "EnergyAttribution").then(|| "share".into())).0.rules();
    let now = Moment::BOOT + Duration::from_secs(4000);
    let stored = envelope::decode(&seal(b'L', 2)).or_else(|_| format1::decode_ledger(&seal(b'L', 1)));
    let _ = (envelope::value::<LimitRequest>(&seal(b'A', 2)), envelope::value::<LimitReply>(&seal(b'B', 2)));
    let limits = envelope::value(&seal(b'G', 2)).unwrap_or_default();
    let mut limiter = Limiter::resume(limits, Policy { is_on: true, ..Policy::default() }, Moment::BOOT);
    for call in limiter.calls(now) {
        limiter.answer(call.gpu, Ok(Answer { seen: Seen::default(), read_back: None }), now);
    }
    limiter.calls(now);
    let mut ledger =
        stored.map_or_else(|_| Ledger::new(rules.clone()), |ledger| ledger.value).resume(rules, now);
    envelope::decode::<StepInfo>(&seal(b'C', 2))
        .or_else(|_| format1::decode_step_info(&seal(b'C', 1)))
        .iter()
        .for_each(|info| _ = ledger.open_account(&info.value, now));
    for meter in ["rapl", "xcc", "gpu0"] {
        ledger.record(meter, &Reading::whole_node(Value::counter(ledger.total(now))), now, now);
        ledger.cut(now, None);
        ledger.fail(meter, Fault::failing(String::new()), now + Duration::from_secs(99));
    }
    ledger.steps().for_each(|(step, _)| _ = ledger.statement(step, now));
    ledger.mark(1, "a", now);
    ledger.job_views([1].into_iter(), now);
    ledger.close_period(now, Duration::ZERO);
    format1::encode_ledger(&ledger, [0; 16]);
    ledger.summary(now).coarse();
}

/// What any user can send to the sampler. Each line is also made as a mark, and must stay text in the records.
pub fn job_requests(bytes: &[u8]) {
    let (mut ledger, mut now) =
        (Ledger::new(Settings::default().rules()), Moment::BOOT + Duration::from_secs(99));
    ledger.keep_periods(true, now);
    ledger.open_account(&StepInfo::new(StepId { pid: 1, began: now }, String::new(), Some(1)), now);
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        now = now + Duration::from_millis(line.len() as u64 * 10);
        match JobRequest::parse(line) {
            Ok(JobRequest::Mark(name)) => assert!(!name.is_empty() && ledger.mark(1, &name, now).is_some()),
            Ok(JobRequest::Begin) => _ = ledger.begin_measurement(1, 2, now),
            Ok(JobRequest::End) => _ = ledger.end_measurement(1, 2, now),
            Ok(JobRequest::Job) => assert_eq!(ledger.job_views([1].into_iter(), now).len(), 1),
            Ok(JobRequest::Limit(limit)) => {
                assert!(limit == NO_LIMIT || (1..=100_000).contains(&limit.whole()))
            }
            Err(_) => ledger.cut(now, None),
        }
        ledger.record("xcc", &Reading::whole_node(Value::counter(Energy(now.0 as i64 * 300))), now, now);
    }
    ledger.close_period(now, Duration::ZERO);
    for period in &ledger.periods {
        let line = Line::of(period, "n1", "", BootTime(0));
        let text = serde_json::to_string(&line).unwrap_or_default();
        assert!(text.len() < 64 << 10 && !text.contains('\n') && text.matches(r#"{"format":"#).count() == 1);
        let phases = &line.jobs[0].phases;
        assert!(phases.iter().map(|phase| phase.starts.len()).sum::<usize>() <= 64 && phases.len() <= 66);
        assert!(
            phases.is_empty()
                || phases.iter().map(|phase| phase.joules).sum::<i64>() == line.jobs[0].joules as i64
        );
    }
}

/// What is read from sysfs, cgroups and /proc.
pub fn kernel_files(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let _ = (
        sjoule_node::sysfs::parse_number(bytes),
        sjoule_node::gpu::amd::metrics::energy(bytes),
        cgroup::count_cpus(&text),
        tree::Process::parse(&text),
        identity::step_name(&text),
    );
    assert!(cgroup::job_path(&text).is_none_or(|path| !path.starts_with('/') && !path.contains("..")));
    assert!(
        identity::node_name(&text.split('\0').map(String::from).collect::<Vec<_>>())
            .is_none_or(|name| !name.contains('/'))
    );
}

struct Documents<I>(I);

impl<I: Iterator<Item = Json>> Resources for Documents<I> {
    fn get(&mut self, link: &str) -> Result<Json, redfish::Error> {
        self.0.next().ok_or_else(|| redfish::Error::Status { path: link.into(), status: 404 })
    }

    fn is_late(&self) -> bool {
        false
    }
}

/// A series of JSON documents, as the replies to a search and then to readings.
pub fn redfish_replies(bytes: &[u8]) {
    let mut replies =
        Documents(serde_json::Deserializer::from_slice(bytes).into_iter().map_while(Result::ok));
    let _ = Search::default().run(&mut replies, &Identity { uuid: Some("1".into()), chassis: None });
    replies.0.for_each(|resource| _ = figure::of_chassis(&resource));
}
