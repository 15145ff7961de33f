//! The parts of the ledger that release 0.2 stored under tags which are now retired.
//!
//! Its ledger is migrated from them. They are also still written, because a step of 0.2 reads the ledger while
//! slurmd is down. Without them it would take the meters' whole totals for a correction.

use sjoule_energy::estimator::learned::NEW_UNTIL;
use sjoule_energy::ledger::settling::Interval;
use sjoule_energy::meters::MeterState;
use sjoule_energy::meters::channel::Booked;
use sjoule_energy::meters::utilisation::Idleness;
use sjoule_energy::model::{Model, Parts};
use sjoule_energy::node::basis::Basis;
use sjoule_energy::{Energy, Fit, Fraction, Gain, Ledger, Moment, Power};

use super::codec::{Codec, Error, Reader, Writer, structs};

/// The range of gains that 0.2 accepted.
const SANE_GAINS: std::ops::RangeInclusive<f64> = 0.4..=1.6;
/// 0.2 had one gain for the processors and the GPUs. Both start from it, with this standard deviation.
const INHERITED_DOUBT: f64 = 0.1;

#[derive(Default)]
struct OldLedger {
    node: OldNode,
    open: Vec<OldInterval>,
    /// The estimate that the node's counter would replace if it came back.
    revocable: Energy,
    outage: Option<Outage>,
}

#[derive(Default)]
pub struct OldNode {
    basis: Basis,
    model: OldModel,
}

#[derive(Default)]
struct OldModel {
    learned: OldLearned,
    rest: Power,
    level: Option<Power>,
}

#[derive(Default)]
struct OldLearned {
    gains: Vec<f64>,
    follows_gpus: Option<bool>,
}

#[derive(Default)]
struct OldInterval {
    level: Power,
    busy_gpus: Vec<String>,
}

/// A counter that has failed. `total` is its total as carried on by the meter that stands in.
#[derive(Default)]
struct Outage {
    meter: String,
    since: Moment,
    total: Energy,
    gpus_added: bool,
}

structs! {
    OldLedger { 3: node, 7: open, 11: revocable, 12: outage }
    OldNode { 0: basis, 1: model }
    OldModel { 0: learned, 1: rest, 2: level }
    OldLearned { 0: gains, 2: follows_gpus }
    OldInterval { 1: level, 2: busy_gpus }
    Outage { 0: meter, 1: since, 2: total, 3: gpus_added }
}

/// Does nothing to a ledger of a later release, which has its own node.
pub fn migrate(ledger: &mut Ledger, input: &mut Reader<'_>) -> Result<(), Error> {
    if ledger.node != Default::default() {
        return Ok(());
    }
    let OldLedger { node: OldNode { basis, model: old }, open, revocable, outage } = Codec::read(input)?;
    let mut gains: Vec<_> = old.learned.gains.into_iter().filter(|gain| SANE_GAINS.contains(gain)).collect();
    gains.sort_by(f64::total_cmp);
    let gain = gains.get(gains.len() / 3).copied();
    let is_left_out = old.learned.follows_gpus == Some(false);
    let gains = Parts {
        cpu: gain.unwrap_or(1.0),
        gpus: if is_left_out || basis.gpus_added { 0.0 } else { gain.unwrap_or(1.0) },
    };
    let model = |rest| Model { gains, rest, ..Model::default() };
    for gpu in ledger.meters.iter_mut().filter(|meter| meter.is_gpu()) {
        gpu.utilisation.idle_power = gpu.channels.iter().find_map(|channel| channel.lowest);
    }
    for (interval, OldInterval { level, busy_gpus }) in ledger.open.iter_mut().zip(open) {
        interval.model = old.level.map(|_| model(level));
        let idle = ledger.meters.iter().filter(|meter| meter.is_gpu() && !busy_gpus.contains(&meter.name));
        let idleness = |gpu: &MeterState| Idleness { part: Fraction::ONE, power: gpu.utilisation.idle_power };
        interval.idle_gpus = idle.map(|gpu| (gpu.name.clone(), idleness(gpu))).collect();
    }
    // 0.2 often judged wrongly that the meter leaves the GPUs out. Neither that nor what it learned then is kept.
    let gain =
        gain.filter(|_| !is_left_out).map(|value| Gain { value, doubt: INHERITED_DOUBT, seen: NEW_UNTIL });
    ledger.node.learned.fit = Fit { cpu: gain, gpus: gain, ..Fit::default() };
    (ledger.node.basis, ledger.node.model) = (basis, old.level.map(model));
    ledger.reconcile();

    let name = outage.as_ref().map(|outage| &outage.meter).or(ledger.node.basis.meter.as_ref());
    let meter = ledger.meters.iter_mut().find(|meter| Some(&meter.name) == name);
    if let Some(counter) = meter.and_then(|meter| meter.channels.iter_mut().find(|channel| channel.counted)) {
        let replaced = outage.as_ref().map(|outage| Booked {
            total: outage.total,
            since: outage.since,
            without_gpus: outage.gpus_added,
            ..Booked::default()
        });
        counter.booked = replaced.or(counter.booked).map(|booked| Booked { estimated: revocable, ..booked });
    }
    Ok(())
}

/// The model with the one gain that 0.2 has: the GPUs' if they are covered, since they draw the most.
pub fn node(ledger: &Ledger) -> OldNode {
    let (model, follows_gpus) = (ledger.node.model, ledger.node.learned.follows_gpus);
    let gain = model.map(|model| if follows_gpus == Some(true) { model.gains.gpus } else { model.gains.cpu });
    let gains = gain.map(|gain| gain.clamp(*SANE_GAINS.start(), *SANE_GAINS.end())).into_iter().collect();
    let level = model.map(|model| model.rest);
    let model =
        OldModel { learned: OldLearned { gains, follows_gpus }, rest: level.unwrap_or_default(), level };
    OldNode { basis: ledger.node.basis.clone(), model }
}

pub fn booked(ledger: &Ledger) -> Energy {
    ledger.node.measured_total(&ledger.meters, ledger.settled)
}

pub fn level(interval: &Interval) -> Power {
    interval.model.unwrap_or_default().rest
}

/// The fast meters that the node's meter covers.
pub fn covered(basis: &Basis) -> Vec<String> {
    basis.fast.iter().filter(|name| !basis.added.contains(name)).cloned().collect()
}
