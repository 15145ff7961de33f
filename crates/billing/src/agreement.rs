//! A receipt and a bill give a job the same figure, and that figure follows the rule.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use proptest::prelude::*;
use sjoule_node::records::{Components, JobEntry, Line, day_of, from_unix_millis};

use crate::bill::{Bill, BillTerms, BilledRun, Cluster, Input};
use crate::pricing::PricedEnergy;
use crate::rates::{Given, Kind, Rate, Rates};
use crate::receipt::{Job, Sources};
use crate::records::RecordDir;
use crate::records::tests::{line, text};
use crate::slurm::sacct::{self, Run};

/// 2026-03-01 23:00 UTC, so that many runs go over midnight.
const START: i64 = 1_772_406_000;
/// The watts of each node. A run has one or more of them.
const WATTS: [u64; 3] = [400, 700, 1000];

/// What sacct has for a run.
#[derive(Clone, Copy, Debug, PartialEq)]
enum InSlurm {
    OwnRow,
    ExternStep,
    BatchStep,
    Nothing,
    Zero,
    Impossible,
    WithoutTheLastNode,
}

#[derive(Clone, Debug)]
struct TrueRun {
    /// The seconds since the run before ended.
    pause: i64,
    seconds: i64,
    /// Indices into [`WATTS`].
    nodes: Vec<usize>,
    in_slurm: InSlurm,
    has_records: bool,
}

#[derive(Clone, Debug)]
struct TrueJob {
    runs: Vec<TrueRun>,
    /// Whether each run is a task of an array. Otherwise the job was requeued.
    is_array: bool,
    /// Whether the last run has not ended.
    is_running: bool,
    /// By how many seconds each node's clock is wrong.
    skews: [i64; 3],
}

impl TrueRun {
    fn joules_on(&self, nodes: &[usize]) -> u64 {
        nodes.iter().map(|&node| WATTS[node] * self.seconds as u64).sum()
    }

    /// Slurm takes its last figure a moment before the job leaves each node.
    fn slurm_joules(&self, nodes: &[usize]) -> u64 {
        self.joules_on(nodes) - 20 * nodes.len() as u64
    }

    fn expected_joules(&self) -> u64 {
        match (self.in_slurm, self.has_records) {
            (InSlurm::OwnRow | InSlurm::ExternStep, _) => self.slurm_joules(&self.nodes),
            (_, true) => self.joules_on(&self.nodes),
            (InSlurm::BatchStep, false) => self.slurm_joules(&self.nodes[..1]),
            (InSlurm::WithoutTheLastNode, false) => self.slurm_joules(&self.nodes[..self.nodes.len() - 1]),
            (InSlurm::Nothing | InSlurm::Zero | InSlurm::Impossible, false) => 0,
        }
    }
}

impl TrueJob {
    /// Each run with its `JobIDRaw`, its start, and whether it has ended.
    fn schedule(&self) -> impl Iterator<Item = (&TrueRun, u32, i64, bool)> {
        self.runs.iter().enumerate().scan(START, |time, (index, run)| {
            let start = *time + run.pause;
            *time = start + run.seconds;
            let number = 17 + if self.is_array { index as u32 } else { 0 };
            Some((run, number, start, !self.is_running || index + 1 < self.runs.len()))
        })
    }

    fn now(&self) -> Timestamp {
        Timestamp::constant(START + self.runs.iter().map(|run| run.pause + run.seconds).sum::<i64>(), 0)
    }

    fn sacct_runs(&self) -> Vec<Run> {
        let mut rows =
            "JobID|JobIDRaw|User|State|Submit|Start|End|ElapsedRaw|NNodes|NodeList|ConsumedEnergyRaw\n"
                .to_owned();
        for (run, number, start, has_ended) in self.schedule() {
            let id = if self.is_array { format!("17_{}", number - 17) } else { "17".into() };
            let (state, end) = if has_ended {
                (if self.is_array { "COMPLETED" } else { "REQUEUED" }, (start + run.seconds).to_string())
            } else {
                ("RUNNING", "Unknown".into())
            };
            let names = Vec::from_iter(run.nodes.iter().map(|node| format!("n{node}"))).join(",");
            let submit = if self.is_array { START } else { start };
            let rest = format!("{state}|{submit}|{start}|{end}|{}|{}|{names}", run.seconds, run.nodes.len());
            let joules = |nodes| run.slurm_joules(nodes).to_string();
            let (own, step) = match run.in_slurm {
                InSlurm::OwnRow => (joules(&run.nodes), Some(("extern", "7".into()))),
                InSlurm::ExternStep => (String::new(), Some(("extern", joules(&run.nodes)))),
                InSlurm::BatchStep => ("0".into(), Some(("batch", joules(&run.nodes[..1])))),
                InSlurm::Nothing => (String::new(), None),
                InSlurm::Zero => ("0".into(), Some(("extern", "0".into()))),
                InSlurm::Impossible => ("4294967294".into(), None),
                InSlurm::WithoutTheLastNode => (joules(&run.nodes[..run.nodes.len() - 1]), None),
            };
            writeln!(rows, "{id}|{number}|ann|{rest}|{own}").unwrap();
            step.into_iter().for_each(|(name, joules)| {
                writeln!(rows, "{id}.{name}|{number}.{name}||{rest}|{joules}").unwrap()
            });
        }
        let mut runs = Vec::new();
        sacct::read(rows.as_bytes(), &sacct::Needs::default(), |run| {
            runs.push(run);
            Ok(())
        })
        .unwrap();
        runs
    }

    /// Each node writes a line at each quarter of an hour, and when the job ends.
    fn write_records(&self, dir: &Path) {
        for (run, job, start, has_ended) in self.schedule().filter(|(run, ..)| run.has_records) {
            for &node in &run.nodes {
                // sacct cuts off the fraction of a second.
                let mut from = (start + self.skews[node]) * 1000 + 400;
                let end = from + run.seconds * 1000;
                while from < end {
                    let to = end.min((from / 900_000 + 1) * 900_000);
                    let (joules, ended) = (WATTS[node] * (to - from) as u64 / 1000, has_ended && to == end);
                    let [start, end] = [from, to].map(from_unix_millis);
                    let components = Components {
                        cpu: Some(joules / 3),
                        other: Some(joules - joules / 3),
                        ..Components::default()
                    };
                    let entry =
                        JobEntry { job, start, end, ended, joules, components, ..JobEntry::default() };
                    let (name, uptime_ms) = (format!("n{node}"), from as u64);
                    let path = dir.join(format!("{}/{name}.jsonl", day_of(start)));
                    let line = Line {
                        node: name,
                        start,
                        end,
                        uptime_ms,
                        joules,
                        jobs: vec![entry],
                        ..line(0, 0, None)
                    };
                    fs::create_dir_all(path.parent().unwrap()).unwrap();
                    fs::write(&path, fs::read_to_string(&path).unwrap_or_default() + &text(&line)).unwrap();
                    from = to;
                }
            }
        }
    }

    /// Requires that the receipt and the bill agree, and returns their joules.
    fn agreed_joules(&self) -> u64 {
        let dir = tempfile::tempdir().unwrap();
        self.write_records(dir.path());
        let cluster = Cluster {
            records: self
                .runs
                .iter()
                .any(|run| run.has_records)
                .then(|| RecordDir::open(dir.path()).unwrap()),
            ..Cluster::default()
        };
        let terms = BillTerms { input: Input::Sacct { now: self.now() }, ..terms(dir.path()) };
        let (mut bill, mut total) = (Bill::new(&terms, &cluster), PricedEnergy::default());
        let mut add = |billed: &BilledRun| {
            total += billed.whole.amounts;
            Ok(())
        };
        self.sacct_runs().iter().for_each(|run| bill.add(run, &mut add).unwrap());
        bill.finish(&mut add).unwrap();

        let job = Job::among("17", self.sacct_runs(), None, None, self.now()).unwrap();
        let receipt = Sources::new(cluster.records.as_ref(), &terms.rates, Vec::new).receipt_of("17", job);
        assert_eq!(receipt.joules, total.joules);
        let costs = [receipt.cost, total.figures(&terms.rates, None).cost].map(Option::unwrap);
        assert!((costs[0] - costs[1]).abs() < 1e-5, "{costs:?}");
        let by_node: u64 = receipt.nodes.iter().filter_map(|node| node.joules).sum();
        let by_component: u64 = receipt.components.named().iter().filter_map(|(_, joules)| *joules).sum();
        assert_eq!([by_node, by_component], [receipt.joules - receipt.unrecorded_joules; 2]);
        receipt.joules
    }
}

/// A bill by day, at a price that changes each hour.
fn terms(dir: &Path) -> BillTerms {
    let prices = String::from_iter((-2..12).map(|hour| format!("{},0.{}\n", START + 3600 * hour, hour + 12)));
    fs::write(dir.join("prices.csv"), format!("time,price\n{prices}")).unwrap();
    let price = Rate::load(&Given::File(dir.join("prices.csv").display().to_string()), Kind::Price).unwrap();
    BillTerms {
        zone: TimeZone::UTC,
        prorate: true,
        has_days: true,
        rates: Rates { price: Some(price), ..Rates::default() },
        ..BillTerms::default()
    }
}

fn any_job(pauses: std::ops::Range<i64>, most_skew: i64) -> impl Strategy<Value = TrueJob> {
    use InSlurm::*;
    let in_slurm = prop::sample::select(vec![
        OwnRow,
        ExternStep,
        BatchStep,
        Nothing,
        Zero,
        Impossible,
        WithoutTheLastNode,
    ]);
    let pause = prop_oneof![Just(pauses.start), pauses];
    let run = (
        pause,
        prop_oneof![6..20_i64, 20..4000_i64],
        prop::sample::subsequence(vec![0, 1, 2], 1..=3),
        in_slurm,
        prop::bool::weighted(0.7),
    )
        .prop_map(|(pause, seconds, nodes, in_slurm, has_records)| TrueRun {
            pause,
            seconds,
            nodes,
            in_slurm,
            has_records,
        });
    let skews = prop::array::uniform3(-most_skew..=most_skew);
    (prop::collection::vec(run, 1..5), any::<[bool; 2]>(), skews).prop_map(
        move |(mut runs, [is_array, is_running], skews)| {
            // A wrong clock hides the records of a requeued run that is shorter than twice the error.
            runs.iter_mut().filter(|_| !is_array).for_each(|run| run.seconds += 2 * most_skew);
            runs.last_mut().filter(|_| is_running).into_iter().for_each(|run| run.in_slurm = Nothing);
            TrueJob { runs, is_array, is_running, skews }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..sjoule_energy::testing::seeded() })]

    /// Runs may follow each other at once if the clocks are right. If they are wrong, they must lie apart.
    #[test]
    fn receipt_and_bill_follow_the_rule(job in prop_oneof![any_job(0..200, 0), any_job(600..900, 280)]) {
        let expected: u64 = job.runs.iter().map(TrueRun::expected_joules).sum();
        prop_assert_eq!(job.agreed_joules(), expected);
    }

    #[test]
    fn they_agree_even_where_wrong_clocks_mix_up_the_runs(job in any_job(0..200, 400)) {
        job.agreed_joules();
    }
}
