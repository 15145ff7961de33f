//! The parsers that run in slurmd and slurmstepd.

use std::time::Duration;

use serde_json::Value as Json;
use sjoule_energy::{Fault, Ledger, Moment, Reading, StepInfo, Summary, Value};
use sjoule_node::config::Settings;
use sjoule_node::ipmi::{self, Bmc, Request};
use sjoule_node::jobs::{cgroup, tree};
use sjoule_node::meter::{self, Hardware};
use sjoule_node::redfish::discovery::{Identity, Search};
use sjoule_node::redfish::{self, Resources, figure};
use sjoule_node::slurm::identity;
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
    ledger.close_period(now, Duration::ZERO);
    format1::encode_ledger(&ledger, [0; 16]);
    ledger.summary(now).coarse();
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
