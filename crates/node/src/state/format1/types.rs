//! The first release's stored types, in Borsh. They are frozen: not a field may be added, removed or moved.
//!
//! Energy is in microjoules, power in microwatts, a moment in microseconds since the boot, and a fraction in
//! billionths. An enum without values is its variant's number.

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};

type Energy = i64;
type Power = i64;
type Moment = u64;
type Fraction = u32;
/// A process id, and the step's start.
pub type StepId = (u32, Moment);
/// A kind (absent, unsupported, failing or unreachable), and the text.
pub type Fault = (u8, String);
/// A name, an energy and a power.
pub type Component = (String, Energy, Option<Power>);
/// A raw value, its time, and the total that it stands for.
pub type Baseline = (Energy, Moment, Energy);
/// The time, the node's total, each GPU's key, device and total, and whether a fresh reading backs them.
pub type Totals = (Moment, Energy, Vec<(String, Option<u8>, Energy)>, bool);

macro_rules! frozen {
    ($($item:item)*) => {$(#[derive(Default, BorshSerialize, BorshDeserialize)] $item)*};
}

frozen! {
    pub struct Request {
        pub claim: Option<Claim>,
        pub at: Moment,
        pub deadline: Moment,
    }

    pub struct Claim {
        pub id: StepId,
        pub name: String,
        pub job: Option<u32>,
        pub gpus: Vec<u8>,
        pub known: (Energy, Moment),
    }

    pub struct Reply {
        pub at: Moment,
        pub statement: Option<Statement>,
    }

    pub struct Statement {
        pub at: Moment,
        pub energy: Energy,
        pub power: Option<Power>,
        pub components: Vec<Component>,
    }

    pub struct Summary {
        pub at: Moment,
        pub lead: Option<String>,
        pub read_at: Option<Moment>,
        pub gpus_added: bool,
        pub energy: Energy,
        pub estimated: Energy,
        pub power: Option<Power>,
        pub mean_power: Option<Power>,
        pub components: Vec<Component>,
        pub meters: Vec<MeterSummary>,
        /// `EnergyAttribution=share`.
        pub is_shared: bool,
        pub steps: Vec<StepSummary>,
        pub jobs: Vec<(u32, Energy, Option<Power>)>,
        pub unattributed: Option<Energy>,
        pub idle_power: Option<Power>,
    }

    pub struct MeterSummary {
        pub name: String,
        /// Unprobed, present, absent or failing.
        pub status: u8,
        pub reason: Option<String>,
        pub role: Option<Role>,
        pub watts_only: bool,
        pub read_at: Option<Moment>,
    }

    pub struct StepSummary {
        pub name: String,
        pub job: Option<u32>,
        pub began: Moment,
        pub energy: Energy,
        pub power: Option<Power>,
    }

    pub struct Ledger {
        pub rules: Rules,
        pub books: Vec<Book>,
        pub lead: Option<String>,
        pub displaced: Option<String>,
        pub first_led: Option<Moment>,
        pub node: Account,
        pub withheld: Energy,
        pub shown: Energy,
        pub estimated: Energy,
        pub steps: BTreeMap<StepId, Step>,
        pub sharing: Sharing,
    }

    pub struct Rules {
        pub order: Vec<String>,
        /// Auto, included, separate or ignore.
        pub gpus: u8,
        pub is_shared: bool,
        pub idle: Option<Power>,
        pub limit: Power,
        pub extrapolate: bool,
    }

    pub struct Book {
        pub name: String,
        pub role: Option<Role>,
        pub last_good: Option<Moment>,
        pub fault: Option<Fault>,
        pub failures: u32,
        pub counts_since: Option<Moment>,
        pub channels: Vec<Channel>,
    }

    pub enum Role {
        #[default]
        WholeNode,
        Processors,
        Gpu(Option<u8>),
    }

    pub struct Channel {
        pub key: String,
        pub part: Part,
        pub counted: bool,
        pub tally: Tally,
        pub missing_since: Option<Moment>,
    }

    pub enum Part {
        #[default]
        Whole,
        Cpu,
        Memory,
        Gpu(String),
        Label(String),
    }

    pub struct Tally {
        pub total: Energy,
        pub peak: Energy,
        pub booked: Option<Moment>,
        pub seen: Moment,
        pub seen_total: Energy,
        pub power: Option<Power>,
        pub interrupted: bool,
        pub follower: Option<Follower>,
        pub history: Vec<(Moment, Energy)>,
        pub odometer: Option<(Energy, Energy)>,
    }

    pub struct Follower {
        pub last: Baseline,
        pub fallback: Option<Baseline>,
        pub suspect: Option<(Energy, Moment)>,
        pub still_at: Option<Moment>,
    }

    pub struct Account {
        pub began: Moment,
        pub energy: Energy,
        pub stood_in: Energy,
        pub blind: Option<(Moment, Option<Energy>, Energy)>,
    }

    pub struct Step {
        pub name: String,
        pub job: Option<u32>,
        pub account: Account,
        pub settled: Energy,
        pub settled_for: Energy,
    }

    pub struct Sharing {
        pub jobs: BTreeMap<u32, Job>,
        pub last_cut: Option<Totals>,
        pub surveyed: Moment,
        pub unobserved: bool,
        pub learned_idle: Option<Power>,
        pub idle_evidence: u64,
        pub unattributed: Energy,
        pub unattributed_peak: Energy,
    }

    pub struct Job {
        pub began: Moment,
        pub ended: Option<Moment>,
        pub energy: Energy,
        pub last: Option<Fraction>,
        pub recent: Option<Fraction>,
        pub cpus: Option<Fraction>,
        pub unspent: u64,
        pub unreadable: bool,
        pub confined_to: Vec<u8>,
        pub using: Vec<u8>,
    }
}
