//! A year in the life of a node whose true energy is known, with every fault that a BMC can have.

use std::time::Duration;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::tests::Node;
use super::*;
use crate::config::Settings;
use crate::energy::{Counter, JobUse, Part, Sample, Value, Wrap};
use crate::testing::{at, joules};

const YEAR: u64 = 365 * 24 * 3600;
const MOST_WATTS: u64 = 2000;
const RAPL_RANGE: u64 = 262_143;

/// Whole seconds and joules, so that what no fault touched must come out exact.
struct World {
    random: TestRng,
    settings: Settings,
    node: Node,
    now: u64,
    watts: u64,
    used: u64,
    /// What the XCC's counter is ahead of `used`.
    offset: u64,
    mute_until: u64,
    /// The seconds so far that no counter can vouch for, and those that no reading marked at the time.
    lost: u64,
    blind: u64,
    /// When the XCC was last believed, and whether it has restarted since.
    believed: (u64, bool),
    steps: Vec<Running>,
    shown: Energy,
    charged: u64,
    exact_steps: u32,
}

struct Running {
    id: StepId,
    used: u64,
    lost: u64,
    blind: u64,
    marked: bool,
}

fn wrapping(raw: u64, range: u64, ceiling: Option<Power>) -> Value {
    Value::Counter(Counter {
        energy: joules(raw % range),
        wrap: Some(Wrap { range: joules(range), ceiling }),
    })
}

impl World {
    fn new(settings: Settings) -> Self {
        let (random, node) =
            (TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]), Node::with(settings.clone()));
        let mut world = Self {
            random,
            settings,
            node,
            now: 0,
            watts: 150,
            used: 0,
            offset: (1 << 32) - 100_000,
            mute_until: 0,
            lost: 0,
            blind: 0,
            believed: (0, false),
            steps: Vec::new(),
            shown: Energy::ZERO,
            charged: 0,
            exact_steps: 0,
        };
        world.read();
        world
    }

    fn pass(&mut self, seconds: u64) {
        self.now += seconds;
        self.used += self.watts * seconds;
    }

    /// One round of readings. True if the XCC's was believed.
    fn read(&mut self) -> bool {
        let now = at(self.now as f64);
        let package = wrapping(self.used / 2, RAPL_RANGE, Some(Power::from_whole(2500)));
        self.node.0.record(
            "rapl",
            &Reading::new(Coverage::Processors, vec![Sample::counted("p", Part::Cpu, Ok(package))]),
            now,
            now,
        );
        let raw = self.used.wrapping_add(self.offset);
        // A lie is half of the range away, which no power explains.
        let raw = if self.random.random_ratio(1, 5000) { raw.wrapping_add(1 << 31) } else { raw };
        let believed = if self.now < self.mute_until {
            self.node.0.fail("xcc", Fault::failing("mute"), now);
            false
        } else {
            self.node.0.record("xcc", &Reading::whole_node(wrapping(raw, 1 << 32, None)), now, now)
        };
        if believed {
            let (since, restarted) = std::mem::replace(&mut self.believed, (self.now, false));
            self.lost += if restarted { self.now - since } else { 0 };
            self.blind += if self.now - since > 30 { self.now - since } else { 0 };
        }
        let usage = |step: &Running| JobUse {
            job: step.id.pid,
            cpus: None,
            cpu_time: Some(Duration::from_secs(step.id.pid.into())),
            gpus: vec![],
        };
        self.node.0.observe(now, &self.steps.iter().map(usage).collect::<Vec<_>>());
        self.node.0.cut(now);
        self.node.0.take_notices();
        let total = self.node.0.total(now);
        assert!(total >= self.shown, "the total fell at second {}", self.now);
        self.shown = total;
        believed
    }

    fn live_a_year(&mut self) {
        while self.now < YEAR {
            let seconds = self.random.random_range(1..=30);
            self.pass(seconds);
            match self.random.random_range(0..20_000) {
                0..4 => self.mute_until = self.now + self.random.random_range(1..600),
                4 if self.used.wrapping_add(self.offset) % (1 << 32) < 1 << 31 => {
                    (self.offset, self.believed.1) = (0u64.wrapping_sub(self.used), true);
                    self.mute_until = self.now + self.random.random_range(0..120);
                }
                5..8 => {
                    let down = self.random.random_range(0..120);
                    self.pass(down);
                    let stored = borsh::from_slice::<Ledger>(&borsh::to_vec(&self.node.0).unwrap()).unwrap();
                    self.node.0 = stored.resume(self.settings.rules(), at(self.now as f64));
                }
                100..300 if self.steps.len() < 4 => {
                    let id = self.node.begin(self.now as u32, self.now as f64);
                    let marked = self.read();
                    self.steps.push(Running {
                        id,
                        used: self.used,
                        lost: self.lost,
                        blind: self.blind,
                        marked,
                    });
                    self.watts = self.random.random_range(150..MOST_WATTS);
                    continue;
                }
                300..500 if !self.steps.is_empty() => {
                    self.end_a_step();
                    continue;
                }
                _ => {}
            }
            self.read();
        }
    }

    fn end_a_step(&mut self) {
        let marked = self.read();
        let step = self.steps.swap_remove(self.random.random_range(0..self.steps.len()));
        let charge = self.node.0.statement(step.id, at(self.now as f64)).unwrap().energy.whole();
        self.node.0.close_account(step.id, at(self.now as f64));
        self.charged += charge;
        let (used, mut doubt) = (self.used - step.used, self.lost - step.lost);
        if !(marked && step.marked) {
            doubt += self.blind - step.blind + self.now - self.believed.0 + 30;
        }
        let error = if self.node.0.is_shared() { charge.saturating_sub(used) } else { charge.abs_diff(used) };
        assert!(
            error <= doubt * MOST_WATTS,
            "{charge} J for {used} at second {}, with {doubt} s in doubt",
            self.now
        );
        self.exact_steps += u32::from(doubt == 0);
        self.watts = self.random.random_range(150..MOST_WATTS);
    }
}

#[test]
fn a_year_of_faults_costs_no_more_than_the_time_that_no_counter_saw() {
    let mut world = World::new(Settings::default());
    world.live_a_year();
    assert!(world.exact_steps > 10_000 && world.lost > 0 && world.used > 1 << 34, "the year was too quiet");
    assert!(world.shown.whole().abs_diff(world.used) <= world.lost * MOST_WATTS);
}

#[test]
fn a_year_of_shares_adds_up_to_no_more_than_the_node() {
    let mut world = World::new(Settings { attribution: Attribution::Share, ..Settings::default() });
    world.live_a_year();
    let unattributed = world.node.0.summary(at(world.now as f64)).unattributed.unwrap().whole();
    assert!(world.charged <= world.shown.whole());
    assert!((world.charged + unattributed).abs_diff(world.used) < world.used / 1000);
}
