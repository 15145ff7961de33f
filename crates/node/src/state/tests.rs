use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

use minicbor::Decoder;
use minicbor::data::Type;
use proptest::prelude::*;
use sjoule_energy::limits::{Grant, Saved, StoredLimits};
use sjoule_energy::testing::{as_stored, at, joules, seeded, watts};
use sjoule_energy::*;

use super::codec::Writer;
use super::envelope::{Stored, decode, encode};
use super::protocol::{Format, Reply, Request};
use super::*;
use crate::limits::messages::{Asker, LimitReply, LimitRequest};

/// Each format's files were written by the release that introduced it. Never regenerate them: they are what is on
/// a node's disk, and in its running steps, during an upgrade.
macro_rules! fixture {
    ($path:literal) => {
        &include_bytes!(concat!("../../../../tests/fixtures/", $path))[..]
    };
}

fn rapl(ledger: &mut Ledger, seconds: f64, raw: u64) {
    let sample = Sample::counted("package-0", Part::Cpu, Ok(Value::counter(joules(raw))));
    assert!(ledger.record(
        "rapl",
        &Reading::new(Coverage::Processors, vec![sample]),
        at(seconds),
        at(seconds)
    ));
}

/// The format-1 fixtures are of a shared node with RAPL, a GPU and a failing BMC.
fn migrated() -> (Ledger, StepInfo) {
    let info = format1::decode_step_info(fixture!("format-1/mark")).unwrap().value;
    (format1::decode_ledger(fixture!("format-1/ledger")).unwrap().value, info)
}

#[test]
fn a_format_1_ledger_is_migrated_whole_and_its_step_goes_on() {
    let ((ledger, info), old) =
        (migrated(), format1::decode_summary(fixture!("format-1/summary")).unwrap().value);
    let figures = |summary: Summary| {
        let meters: Vec<_> = summary
            .meters
            .into_iter()
            .map(|meter| (meter.name, meter.status, meter.coverage, meter.read_at))
            .collect();
        let node = (
            summary.active,
            summary.energy,
            summary.power,
            summary.mean_power,
            summary.unattributed,
            summary.idle_power,
        );
        (node, summary.components, meters, summary.steps, summary.jobs[0].energy, summary.partial)
    };
    assert_eq!(figures(ledger.summary(at(20.0)).coarse()), figures(old));
    assert_eq!(
        Reply::decode(fixture!("format-1/reply")).unwrap().statement,
        ledger.statement(info.id, at(20.0))
    );

    let rules = ledger.rules.clone();
    let mut ledger = ledger.resume(rules, at(30.0));
    rapl(&mut ledger, 30.0, 3000);
    assert_eq!(ledger.statement(info.id, at(30.0)).unwrap().energy, joules(8000));
}

#[test]
fn format_1_messages_are_written_as_the_first_release_wrote_them() {
    let (request, format) = Request::decode(fixture!("format-1/request")).unwrap();
    assert_eq!((request.info.as_ref(), format), (Some(&migrated().1), Format::One));
    assert_eq!(request.encode(Format::One)[32..], fixture!("format-1/request")[32..]);
    let mut reply = Reply::decode(fixture!("format-1/reply")).unwrap();
    assert_eq!(reply.encode(Format::One)[32..], fixture!("format-1/reply")[32..]);

    // The first release hangs up on a longer reply.
    reply.statement.as_mut().unwrap().components = vec![Component::default(); 1000];
    let shortened = reply.encode(Format::One);
    assert!(
        shortened.len() <= 8192
            && Reply::decode(&shortened).unwrap().statement.unwrap().energy == joules(4000)
    );
}

#[test]
fn the_ledger_that_is_kept_for_first_release_steps_lets_them_read_on() {
    let (mut ledger, info) = migrated();
    rapl(&mut ledger, 30.0, 3000);
    let mut theirs =
        format1::decode_ledger(&format1::encode_ledger(&ledger, [0; 16]).unwrap()).unwrap().value;
    for ledger in [&mut ledger, &mut theirs] {
        rapl(ledger, 40.0, 4200);
        assert_eq!(ledger.statement(info.id, at(40.0)).unwrap().energy, joules(12_200));
    }
}

/// A ledger with a value of every stored type: a shared node with late watts, RAPL and a GPU, whose counter has
/// failed, and whose second job is suspended.
fn full_ledger() -> (Ledger, StepInfo) {
    let order = ["xcc", "dcmi", "rapl"].map(String::from).into();
    let mut ledger = Ledger::new(Rules { order, attribution: Attribution::Share, ..Rules::default() });
    let info = |job| StepInfo::new(StepId { pid: job, began: at(10.0) }, format!("{job}.0"), Some(job));
    let suspended =
        StepInfo { pause: Some(Pause { from: at(69.0), to: None }), gpus: vec![GpuDevice(0)], ..info(2) };
    ledger.keep_periods(true, at(0.0));
    for second in 0..=70 {
        let now = at(second as f64);
        match second {
            10 => [info(1), info(2)].iter().for_each(|info| _ = ledger.open_account(info, now)),
            40 => ledger.close_period(now, Duration::from_secs(1_800_000_000)),
            69 => _ = ledger.open_account(&suspended, now),
            _ => {}
        }
        rapl(&mut ledger, second as f64, 1000 + 100 * second);
        let gpu = Sample::counted("GPU-0", Part::Gpu("gpu0".into()), Ok(Value::watts(watts(60))));
        let gpu = Reading::new(Coverage::Gpu(Some(GpuDevice(0))), vec![gpu]);
        ledger.record("gpu0", &Reading { limit: Some(watts(250)), ..gpu }, now, now);
        ledger.record("dcmi", &Reading::whole_node(Value::watts(watts(200))), now, now);
        match second {
            0..5 => {
                _ = ledger.record(
                    "xcc",
                    &Reading::whole_node(Value::counter(joules(1000 + 200 * second))),
                    now,
                    now,
                )
            }
            _ => ledger.fail("xcc", Fault::failing("it is busy").with_remedy("restart it"), now),
        }
        let usage = |job| JobUse {
            job,
            cpus: Some(Fraction::new(1, 2)),
            cpu_time: Some(Duration::from_secs(1)),
            gpus: vec![],
        };
        ledger.cut(now, Some(&[usage(1), usage(2)]));
    }
    ledger.meters[0].channels[0].history.open_edge = Some(Default::default());
    (ledger, suspended)
}

/// Copies one CBOR value, with a field that no release knows added to every struct in it.
fn add_unknown_fields(input: &mut Decoder<'_>, out: &mut Writer) {
    let count = match input.datatype().unwrap() {
        Type::Map => {
            let fields = input.map().unwrap().unwrap();
            out.map(fields + 1)
                .unwrap()
                .u32(9999)
                .unwrap()
                .array(2)
                .unwrap()
                .str("later")
                .unwrap()
                .map(0)
                .unwrap();
            2 * fields
        }
        Type::Array => input.array().unwrap().inspect(|&items| _ = out.array(items)).unwrap(),
        _ => {
            let start = input.position();
            input.skip().unwrap();
            return out.writer_mut().extend(&input.input()[start..input.position()]);
        }
    };
    (0..count).for_each(|_| add_unknown_fields(input, out));
}

/// The file or message `bytes`, as a later release might write it.
pub fn with_unknown_fields(bytes: &[u8]) -> Vec<u8> {
    let ((boot, value), mut out) = (envelope::unseal(bytes, bytes[6], 2).unwrap(), Writer::new(Vec::new()));
    add_unknown_fields(&mut Decoder::new(value), &mut out);
    envelope::seal(bytes[6], 2, boot, out.writer())
}

fn check_reads_back<T: Stored + PartialEq + std::fmt::Debug>(value: &T) {
    let bytes = encode(value, [1; 16]);
    let [own, later] = [&bytes, &with_unknown_fields(&bytes)].map(|bytes| decode::<T>(bytes).unwrap());
    assert_eq!((&own.value, own.is_complete, &later.value, later.is_complete), (value, true, value, false));
}

#[test]
fn every_struct_at_every_level_can_gain_a_field() {
    let (ledger, info) = full_ledger();
    let replaced = ledger.meter("xcc").unwrap().channels[0].booked;
    assert!(replaced.is_some() && !ledger.node.learned.responses.is_empty() && !ledger.periods.is_empty());
    assert_eq!(decode::<Ledger>(&encode(&ledger, [0; 16])).unwrap().value, as_stored(&ledger));
    check_reads_back(&as_stored(&ledger));
    check_reads_back(&ledger.summary(at(70.0)));
    check_reads_back(&Reply { at: at(70.0), statement: ledger.statement(info.id, at(70.0)) });
    check_reads_back(&Request::fresh(Some(info), at(70.0)));
}

#[test]
fn the_limits_and_their_messages_are_read_as_they_were_first_written() {
    let (gpu, other) = (GpuDevice(1), GpuDevice(128));
    let (gpus, runs_under, may_limit, overruled) =
        (vec![gpu, GpuDevice(129)], vec![gpu, other], vec![gpu], vec![other]);
    let grant = Grant { gpus, runs_under, may_limit, overruled, wish: Some(watts(250)), is_default: true };
    let saved = Saved { before: watts(600), last: watts(400), next: Some(watts(250)), job: Some(7) };
    let stored = StoredLimits { grants: [(7, grant)].into(), saved: [(gpu, saved)].into(), knows_gpus: true };
    let request = LimitRequest { asker: Asker::Prolog, job: 7, wish: Some(watts(250)), gpus: vec![0, 2] };
    let reply = LimitReply { is_waiting: true, lines: vec!["why".into()] };
    assert_eq!(envelope::value(fixture!("format-2/limits")), Some(stored));
    assert_eq!(envelope::value(fixture!("format-2/limit-request")), Some(request));
    assert_eq!(envelope::value(fixture!("format-2/limit-reply")), Some(reply));
}

#[test]
fn phases_and_measurements_are_read_back() {
    let (mut ledger, _) = full_ledger();
    ledger.mark(1, "load", at(70.0));
    ledger.begin_measurement(1, 9, at(70.5));
    ledger.mark(1, "train", at(71.0));
    rapl(&mut ledger, 75.0, 8500);
    ledger.close_period(at(75.0), Duration::from_secs(1_800_000_035));
    check_reads_back(&as_stored(&ledger));

    let stored = decode::<Ledger>(fixture!("format-2/ledger-phases")).unwrap();
    let phases = &stored.value.periods[1].jobs[0].usage.phases;
    let seconds = Vec::from_iter(phases.list.iter().map(|phase| (&*phase.name, phase.usage.time.as_secs())));
    assert_eq!(seconds, [("(start)", 30), ("(other)", 0), ("load", 1), ("train", 4)]);
    assert!(stored.is_complete && stored.value.measurements(1).count() == 1);
}

#[test]
fn the_ends_that_wait_for_their_period_are_read_back() {
    let (mut ledger, _) = full_ledger();
    let step = |pid, second| StepInfo::new(StepId { pid, began: at(second) }, "1.1".into(), Some(1));
    ledger.close_account(step(1, 10.0).id, at(70.0));
    ledger.open_account(&step(3, 71.0), at(71.0));
    ledger.close_account(step(3, 71.0).id, at(72.0));
    ledger.cut(at(73.0), None);
    assert_eq!((ledger.waiting.len(), ledger.period_due()), (2, Some(at(70.0))));
    ledger.accounts.jobs.get_mut(&1).unwrap().earlier = Some(ledger.waiting[0].total.clone());
    check_reads_back(&as_stored(&ledger));
}

#[test]
fn every_enum_can_gain_a_variant_and_a_missing_field_is_the_default() {
    fn later_variant<T: codec::Codec + Default + PartialEq>() -> bool {
        let mut out = Writer::new(Vec::new());
        out.array(2).unwrap().u32(99).unwrap().str("later").unwrap().bool(true).unwrap();
        let mut input = codec::Reader { cbor: Decoder::new(out.writer()), is_complete: true };
        T::read(&mut input).is_ok_and(|value| value == T::default())
            && !input.is_complete
            && input.cbor.bool().unwrap()
    }
    assert!(later_variant::<Attribution>() && later_variant::<Coverage>() && later_variant::<FaultKind>());
    assert!(later_variant::<GpuPolicy>() && later_variant::<Part>() && later_variant::<Status>());
    let empty_map = decode::<Ledger>(&envelope::seal(b'L', 2, [0; 16], &[0xA0])).unwrap();
    assert_eq!((empty_map.value, empty_map.is_complete), (Ledger::default(), true));
}

#[test]
fn format_2_opens_whole_and_its_step_goes_on() {
    let (ledger, summary) = (
        decode::<Ledger>(fixture!("format-2/ledger")).unwrap(),
        decode::<Summary>(fixture!("format-2/summary")).unwrap(),
    );
    let info = decode::<StepInfo>(fixture!("format-2/step")).unwrap();
    assert!(ledger.is_complete && summary.is_complete && info.is_complete);
    assert_eq!(Request::decode(fixture!("format-2/request")).unwrap().0.info.as_ref(), Some(&info.value));
    let mut ledger = ledger.value;
    let figures = |summary: Summary| {
        let jobs: Vec<_> = summary
            .jobs
            .iter()
            .map(|job| (job.id, job.energy, job.usage.cpu, job.usage.timeline.len()))
            .collect();
        (jobs, Summary { jobs: Vec::new(), model: None, counted_to: None, ..summary })
    };
    assert_eq!(figures(ledger.summary(at(70.0)).coarse()), figures(summary.value.clone()));
    assert_eq!(
        Reply::decode(fixture!("format-2/reply")).unwrap().statement,
        ledger.statement(info.value.id, at(70.0))
    );
    assert_eq!((summary.value.energy, summary.value.steps[0].energy), (joules(14_000), joules(5970)));

    rapl(&mut ledger, 71.0, 8100);
    let running = StepId { pid: 1, ..info.value.id };
    let gain = |step| {
        ledger.statement(step, at(71.0)).unwrap().energy > ledger.statement(step, at(70.0)).unwrap().energy
    };
    assert_eq!([running, info.value.id].map(gain), [true, false], "the second job is suspended");
}

#[test]
fn a_counter_that_failed_under_0_2_replaces_its_stand_in_when_it_returns() {
    // It was last read at second 4, and the node has drawn 10 W more since than its stand-in said.
    let mut ledger = decode::<Ledger>(fixture!("format-2/ledger")).unwrap().value;
    rapl(&mut ledger, 71.0, 8100);
    let counter = Reading::whole_node(Value::counter(joules(1800 + 210 * 67)));
    // So large a gain is believed at its second reading.
    (0..2).for_each(|_| _ = ledger.record("xcc", &counter, at(71.0), at(71.0)));
    let node = ledger.accounts.node;
    assert_eq!(
        (ledger.active(), node.energy.whole(), node.estimated),
        (Some("xcc"), 800 + 210 * 67, Energy::ZERO)
    );
}

#[test]
fn the_verdict_of_0_2_that_a_bmc_leaves_the_gpus_out_is_not_inherited() {
    // 0.2 wrote this at second 103, after a training loop behind a BMC that covers the GPUs.
    let old = decode::<Ledger>(fixture!("format-2/ledger-gpus-left-out")).unwrap();
    let (step, rules) = (StepId { pid: 1, began: at(3.0) }, old.value.rules.clone());
    let figures = |ledger: &Ledger, second| {
        [ledger.statement(step, at(second)).unwrap().energy, ledger.total(at(second))].map(Energy::whole)
    };
    assert_eq!((figures(&old.value, 103.0), old.is_complete), ([353_643, 354_273], true));

    // The node goes on at 2100 W, of which the GPU draws 1860.
    let mut ledger = old.value.resume(rules, at(103.0));
    for second in 1..=20 {
        let now = at(103.0 + second as f64);
        rapl(&mut ledger, 103.0 + second as f64, 370_300 + 100 * second);
        let gpu = Sample::counted(
            "GPU-0",
            Part::Gpu("gpu0".into()),
            Ok(Value::counter(joules(402_180 + 1860 * second))),
        );
        ledger.record("gpu0", &Reading::new(Coverage::Gpu(Some(GpuDevice(0))), vec![gpu]), now, now);
        ledger.record("xcc", &Reading::whole_node(Value::watts(watts(2100))), now, now);
        ledger.cut(now, None);
    }
    let summary = ledger.summary(at(123.0));
    assert_eq!((summary.gpus_added, summary.follows_gpus), (false, None));
    assert!(summary.power.unwrap().distance(watts(2100)) < watts(42), "{:?}", summary.power);
    // Only the first second is charged as 0.2 would have.
    assert!(
        (20 * 2100..22 * 2100).contains(&(figures(&ledger, 123.0)[0] - 353_643)),
        "{:?}",
        figures(&ledger, 123.0)
    );
}

#[test]
fn what_the_estimator_has_learned_is_read_back() {
    let ledger = decode::<Ledger>(fixture!("format-2/ledger-learned")).unwrap();
    let (model, learned) = (ledger.value.node.model.unwrap(), &ledger.value.node.learned);
    assert!(ledger.is_complete && learned.fit.cpu.is_some() && learned.responses.contains_key("dcmi"));
    assert_eq!((model.rest.whole(), ledger.value.total(at(70.0)).whole()), (40, 14_000));
    assert_eq!(ledger.value.meter("xcc").unwrap().channels[0].booked.unwrap().since, at(4.0));
}

#[test]
fn a_folder_that_another_user_could_have_made_or_replaced_is_refused() {
    let root = crate::testing::tempdir();
    let chmod = |name: &str, mode| {
        fs::set_permissions(root.path().join(name), PermissionsExt::from_mode(mode)).unwrap()
    };
    let state = StateDir::new(root.path().join("shm/sjoule/n1"));
    state.create().unwrap().writable("file", 0o600).unwrap();
    // Only its owner can replace a folder in a sticky one, but anyone could add files to the node's own.
    for (name, mode, is_safe) in [
        ("shm", 0o1777, true),
        ("shm", 0o777, false),
        ("shm/sjoule", 0o775, false),
        ("shm/sjoule/n1", 0o1777, false),
    ] {
        chmod(name, mode);
        assert_eq!(state.open_for_reading("file").is_ok(), is_safe, "{name}");
        chmod(name, 0o755);
    }
    symlink(state.path().join("file"), state.path().join("link")).unwrap();
    assert!(state.open_for_reading("link").is_err());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_span_of_a_timeline_reads_back(from: u64, to: u64, power: i64) {
        let timeline = vec![PowerSpan { from: Moment(from), to: Moment(to), power: Power(power) }];
        let job = JobSummary { usage: JobUsage { timeline, ..JobUsage::default() }, ..JobSummary::default() };
        check_reads_back(&Summary { jobs: vec![job], ..Summary::default() });
    }

    #[test]
    fn any_damage_is_noticed(index in 0..fixture!("format-2/ledger").len(), flip in 1..=u8::MAX) {
        let mut bytes = fixture!("format-2/ledger").to_vec();
        prop_assert!(decode::<Ledger>(&bytes[..index]).is_err());
        bytes[index] ^= flip;
        prop_assert!(decode::<Ledger>(&bytes).is_err());
    }
}
