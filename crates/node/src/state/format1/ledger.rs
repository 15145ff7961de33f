//! Migrates a format-1 ledger, and writes one for the first release's steps to fall back on.

use std::time::Duration;

use sjoule_energy::accounts::job::JobAccount;
use sjoule_energy::accounts::shares::ShareState;
use sjoule_energy::accounts::{IdlePower, NodeTotals, StepAccount};
use sjoule_energy::meters::MeterState;
use sjoule_energy::meters::channel::Channel;
use sjoule_energy::meters::counter::CounterTracker;
use sjoule_energy::meters::history::{History, Point};
use sjoule_energy::*;

use super::{attribution, coverage, decode, devices, encode, step_id, types};
use crate::state::envelope::{BootId, Damage, Decoded};

const GPU_POLICIES: [GpuPolicy; 4] =
    [GpuPolicy::Auto, GpuPolicy::Included, GpuPolicy::Separate, GpuPolicy::Ignore];
const FAULT_KINDS: [FaultKind; 4] =
    [FaultKind::Absent, FaultKind::Unsupported, FaultKind::Failing, FaultKind::Unreachable];

pub fn decode_ledger(bytes: &[u8]) -> Result<Decoded<Ledger>, Damage> {
    decode(b'L', bytes, migrate)
}

/// Format 1 books each channel up to its own last reading. All are carried forward to the latest, and settled there.
fn migrate(old: types::Ledger) -> Ledger {
    let counting =
        old.books.iter().filter(|book| book.counts_since.is_some()).flat_map(|book| &book.channels);
    let tallies: Vec<_> = counting
        .filter(|channel| channel.counted)
        .filter_map(|channel| Some((channel.tally.booked?, channel.tally.power)))
        .collect();
    let latest = tallies.iter().map(|&(booked, _)| booked).max();
    let settled = latest.or(old.steps.values().map(|step| step.account.began).min()).map(Moment);
    let mut ledger = Ledger {
        began: old.first_led.map(Moment).or(settled),
        settled: settled.unwrap_or_default(),
        shown: Energy(old.shown),
        ..Ledger::new(rules(&old.rules))
    };
    let energy_of = |account: &types::Account| {
        let unbooked = tallies.iter().map(|&(booked, power)| {
            Power(power.unwrap_or(0)) * ledger.settled.since(Moment(booked.max(account.began)))
        });
        Energy(account.energy) + unbooked.sum()
    };

    let accounts = &mut ledger.accounts;
    let (energy, unallocated) = (energy_of(&old.node), Energy(old.sharing.unattributed));
    accounts.node = NodeTotals { energy, estimated: Energy(old.estimated), unallocated };
    accounts.idle = IdlePower {
        power: old.sharing.learned_idle.map(Power),
        evidence: Duration::from_micros(old.sharing.idle_evidence),
    };
    for (&id, step) in &old.steps {
        let shared = step.job.and_then(|job| old.sharing.jobs.get(&job));
        let part = shared.map_or(Fraction::ONE, |job| {
            job.recent.map_or(Fraction::new(1, old.sharing.jobs.len() as u64), Fraction)
        });
        let energy = Energy(step.settled) + (energy_of(&step.account) - Energy(step.settled_for)) * part;
        let (id, since) = (step_id(id), Moment(step.account.began));
        accounts.steps.insert(
            id,
            StepAccount { name: step.name.clone(), job: step.job, since, energy, ..StepAccount::default() },
        );
        let Some(job) =
            step.job.map(|job| accounts.jobs.entry(job).or_insert_with(|| JobAccount::new(id.began)))
        else {
            continue;
        };
        job.add_step(id.began);
        job.usage.energy = job.usage.energy.max(energy).max(Energy(shared.map_or(0, |job| job.energy)));
        job.share = shared.map_or_else(ShareState::default, |job| ShareState {
            is_confined: false,
            recent: job.recent.map(Fraction),
            cpus: job.cpus.map(Fraction),
            confined_to: devices(&job.confined_to),
            using: devices(&job.using),
        });
    }
    (ledger.withheld, ledger.shown_unallocated) =
        (Energy(old.withheld), Energy(old.sharing.unattributed_peak));
    ledger.meters = old.books.into_iter().map(meter).collect();
    ledger.with_active(old.lead)
}

fn rules(old: &types::Rules) -> Rules {
    Rules {
        order: old.order.clone(),
        gpus: GPU_POLICIES.get(usize::from(old.gpus)).copied().unwrap_or_default(),
        attribution: attribution(old.is_shared),
        idle: old.idle.map(Power),
        limit: Power(old.limit),
        extrapolate: old.extrapolate,
        ..Rules::default()
    }
}

fn meter(book: types::Book) -> MeterState {
    let fault = book.fault.map(|(kind, text)| {
        Fault::new(FAULT_KINDS.get(usize::from(kind)).copied().unwrap_or_default(), text)
    });
    MeterState {
        name: book.name,
        coverage: book.role.map(coverage),
        health: Health { last_good: book.last_good.map(Moment), fault, failures: book.failures },
        channels: book.channels.into_iter().map(channel).collect(),
        ..MeterState::default()
    }
}

fn channel(types::Channel { key, part, counted, tally, missing_since }: types::Channel) -> Channel {
    let counter = tally.follower.map(|follower| follower.last);
    let last = counter.map(|(_, at, total)| (at, total)).or(tally.booked.map(|booked| (booked, tally.total)));
    let points = last.map(|(at, total)| Point { at: Moment(at), total: Energy(total), ..Point::default() });
    Channel {
        key,
        part: match part {
            types::Part::Whole => Part::Whole,
            types::Part::Cpu => Part::Cpu,
            types::Part::Memory => Part::Memory,
            types::Part::Gpu(name) => Part::Gpu(name),
            types::Part::Label(name) => Part::Label(name),
        },
        counted,
        history: History { points: points.into_iter().collect(), open_edge: None },
        power: tally.power.map(Power),
        highest: Power(tally.power.unwrap_or(0)),
        counter: counter.map(|(raw, at, _)| CounterTracker::new(Energy(raw), Moment(at))),
        odometer: tally.odometer.map(|(raw, total)| (Energy(raw), Energy(total))),
        missing_since: missing_since.map(Moment),
        shown: Energy(tally.peak),
        ..Channel::default()
    }
}

/// What a step of the first release needs if slurmd stops: its charge so far, and a counter to go on reading.
/// Where the total is more than one uncalibrated counter, the rest is a constant power.
pub fn encode_ledger(ledger: &Ledger, boot: BootId) -> Option<Vec<u8>> {
    let (active, basis) = (ledger.meter(ledger.active()?)?, &ledger.node.basis);
    let is_counter = active.is_counter() && !basis.modelled && ledger.rules.calibration == 1.0;
    let at = if is_counter {
        active.counted().filter_map(Channel::read_at).min()?
    } else {
        ledger.last_reading()?
    }
    .max(ledger.settled);
    let tally = |power: Option<Power>| types::Tally {
        booked: Some(at.0),
        seen: at.0,
        power: power.map(|power| power.0),
        ..Default::default()
    };
    let counters = active.counted().filter(|_| is_counter).filter_map(|channel| {
        let (tracker, carried) =
            (channel.counter.as_ref()?, channel.total_at(at) - channel.history.total_at(at));
        let follower =
            types::Follower { last: (tracker.raw.0, tracker.changed_at.0, -carried.0), ..Default::default() };
        Some((channel.key.clone(), types::Tally { follower: Some(follower), ..tally(channel.power) }))
    });
    let book = |name: &str, role, channels: Vec<(String, types::Tally)>| types::Book {
        name: name.into(),
        role: Some(role),
        last_good: Some(at.0),
        counts_since: Some(0),
        channels: channels
            .into_iter()
            .map(|(key, tally)| types::Channel { key, counted: true, tally, ..Default::default() })
            .collect(),
        ..Default::default()
    };
    let rest =
        ledger.power(at).map(|power| power - active.power(at).filter(|_| is_counter).unwrap_or_default());
    let constant = vec![("node".into(), tally(rest))];
    let books = match is_counter {
        true => vec![
            book(&active.name, types::Role::WholeNode, counters.collect()),
            book("rest", types::Role::Gpu(None), constant),
        ],
        false => vec![book(&active.name, types::Role::WholeNode, constant)],
    };

    let steps = ledger.accounts.steps.iter().filter_map(|(&id, step)| {
        let account = types::Account { began: at.max(step.since).0, ..Default::default() };
        let settled = ledger.statement(id, at)?.energy.0;
        Some((
            (id.pid, id.began.0),
            types::Step { name: step.name.clone(), job: step.job, account, settled, settled_for: 0 },
        ))
    });
    let jobs = ledger.accounts.jobs.iter().map(|(&id, job)| {
        (id, types::Job { recent: job.share.recent.map(|part| part.0), ..Default::default() })
    });
    // `gpus` is `EnergyGPUs=separate`, so that the constant is added to the counter.
    let rules = types::Rules {
        order: vec![active.name.clone()],
        gpus: 2,
        is_shared: ledger.is_shared(),
        idle: None,
        limit: ledger.rules.limit.0,
        extrapolate: ledger.rules.extrapolate,
    };
    let sharing = types::Sharing { jobs: jobs.collect(), ..Default::default() };
    let node = types::Account { energy: ledger.total(at).0, ..Default::default() };
    let (lead, first_led) = (Some(active.name.clone()), ledger.began.map(|began| began.0));
    Some(encode(
        b'L',
        boot,
        &types::Ledger {
            rules,
            books,
            lead,
            first_led,
            node,
            steps: steps.collect(),
            sharing,
            ..Default::default()
        },
    ))
}
