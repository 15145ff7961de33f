//! Format 2: the tag of every field and variant that is stored or sent.
//!
//! The tags are the format, and the names are not, so a field or a type can be renamed freely. To add a field or a
//! variant, give it a new tag. To change a field's type or meaning, give it a new tag too, and retire the old
//! one. Energy is in microjoules, power in microwatts, and time in microseconds.
#![allow(
    unused_parens,
    clippy::double_parens,
    reason = "a variant's value is `()` or `(value)` in one macro"
)]

use sjoule_energy::accounts::job::{JobAccount, JobTotal, Measurement};
use sjoule_energy::accounts::phases::{Mark, Phase, Phases};
use sjoule_energy::accounts::piece::{GpuPiece, PieceUsage};
use sjoule_energy::accounts::shares::ShareState;
use sjoule_energy::accounts::split::{JobActivity, JobInterval};
use sjoule_energy::accounts::{Accounts, IdlePower, NodeTotals, StepAccount};
use sjoule_energy::estimator::learned::{GpuCoverage, Learned};
use sjoule_energy::ledger::periods::{Recorded, WaitingEntry};
use sjoule_energy::ledger::settling::Interval;
use sjoule_energy::limits::{Grant, Range, Saved, StoredLimits};
use sjoule_energy::meters::MeterState;
use sjoule_energy::meters::channel::{Booked, Channel};
use sjoule_energy::meters::counter::CounterTracker;
use sjoule_energy::meters::history::{History, OpenEdge, Point};
use sjoule_energy::meters::outliers::Held;
use sjoule_energy::meters::utilisation::{Idleness, Utilisation};
use sjoule_energy::model::{Model, Parts};
use sjoule_energy::node::Node;
use sjoule_energy::node::basis::Basis;
use sjoule_energy::*;

use super::codec::{Codec, Error, Reader, Writer, enums, numbers, structs};
use super::protocol::{Reply, Request};
use super::release02;

numbers!(Energy, Power, Moment, Fraction, GpuDevice);

enums! {
    Attribution { 0: Node, 1: Share }
    Coverage { 0: WholeNode, 1: Processors, 2: Gpu(device) }
    FaultKind { 0: Absent, 1: Unsupported, 2: Failing, 3: Unreachable, 4: Denied }
    GpuPolicy { 0: Auto, 1: Included, 2: Separate, 3: Ignore }
    Held { 0: Watts(power), 1: Counter(energy), 2: Jump(energy) }
    Part { 0: Whole, 1: Cpu, 2: Memory, 3: Gpu(name), 4: Label(name) }
    Status { 0: Unprobed, 1: Present, 2: Absent, 3: Failing }
}

// The steps' messages and files.
structs! {
    Request { 0: info, 1: at, 2: deadline }
    Reply { 0: at, 1: statement }
    StepInfo { 0: id, 1: name, 2: job, 3: gpus, 4: known, 5: pause, 6: is_confined }
    StepId { 0: pid, 1: began }
    Pause { 0: from, 1: to }
    Statement { 0: at, 1: energy, 2: power, 3: components }
    Component { 0: name, 1: energy, 2: power }
}

// The GPUs' power limits.
structs! {
    StoredLimits { 0: grants, 1: saved, 2: knows_gpus }
    Grant { 0: gpus, 1: runs_under, 2: may_limit, 3: overruled, 4: wish, 5: is_default }
    Saved { 0: before, 1: last, 2: next, 3: job }
    Range { 0: gpu, 1: limit, 2: least, 3: most }
}

// The summary.
structs! {
    Summary {
        0: at, 1: active, 2: read_at, 3: gpus_added, 4: energy, 5: estimated, 6: power, 7: mean_power,
        8: components, 9: meters, 10: attribution, 11: steps, 12: jobs, 13: unattributed, 14: idle_power,
        15: began, 16: partial, 17: follows_gpus, 19: model, 20: counted_to,
    } [retired 18]
    ModelSummary { 0: gives_total, 1: fit, 2: response, 3: rapl_reads_high }
    MeterSummary { 0: name, 1: status, 2: fault, 3: coverage, 4: watts_only, 5: read_at, 6: limit }
    StepSummary { 0: name, 1: job, 2: began, 3: energy, 4: power }
    JobSummary { 0: id, 1: energy, 2: power, 3: began, 4: usage, 5: has_marks }
    Measured { 0: time, 1: energy, 2: estimated, 3: components }
    JobUsage { 0: energy, 1: estimated, 2: cpu, 3: memory, 4: gpus, 5: peak, 6: timeline, 7: phases }
    Phases { 0: list, 1: marks }
    Phase { 0: name, 1: usage }
    Mark { 0: at, 1: phase }
    PieceUsage { 0: time, 1: energy, 2: estimated, 3: cpu, 4: memory, 5: gpus }
    GpuPiece { 0: energy, 1: idle, 2: idle_energy }
    GpuUsage { 0: key, 1: name, 2: energy, 3: idle, 4: idle_energy, 5: held, 6: limit }
    UsualLimit { 0: limit, 1: lead }
    Fault { 0: kind, 1: cause, 2: remedy }
}

/// `PowerSpan { 0: from, 1: to, 2: power }`. The timelines are most of a shared node's ledger, so each span is written
/// in one piece, with its numbers at full width.
impl Codec for PowerSpan {
    fn write(&self, out: &mut Writer) {
        const MAP_OF_THREE: u8 = 0xA3;
        const POSITIVE: u8 = 0x1B;
        const NEGATIVE: u8 = 0x3B;
        let power =
            if self.power.0 < 0 { (NEGATIVE, !self.power.0 as u64) } else { (POSITIVE, self.power.0 as u64) };
        let fields = [(POSITIVE, self.from.0), (POSITIVE, self.to.0), power];
        let mut bytes = [MAP_OF_THREE; 31];
        for (tag, (place, (sign, number))) in (0..).zip(bytes[1..].chunks_exact_mut(10).zip(fields)) {
            place[..2].copy_from_slice(&[tag, sign]);
            place[2..].copy_from_slice(&number.to_be_bytes());
        }
        out.writer_mut().extend_from_slice(&bytes);
    }

    fn read(input: &mut Reader<'_>) -> Result<Self, Error> {
        let mut span = Self::default();
        for _ in 0..input.map_length()? {
            match input.cbor.u32()? {
                0 => span.from = Codec::read(input)?,
                1 => span.to = Codec::read(input)?,
                2 => span.power = Codec::read(input)?,
                _ => input.skip_unknown()?,
            }
        }
        Ok(span)
    }
}

// The ledger.
structs! {
    Ledger {
        0: rules, 1: next_rules, 2: meters, 4: began, 5: accounts, 6: settled, 7: open, 8: edges, 9: unsurveyed,
        13: withheld, 14: shown, 15: shown_unallocated, 16: recorded, 17: periods, 18: node,
        19: waiting, ..estimator, ..verdicts, ..events, ..past_shares,
    } [retired 3 => release02::node, 10 => release02::booked, 11, 12]
    Rules { 0: order, 1: gpus, 2: attribution, 3: idle, 4: limit, 5: extrapolate, 6: calibration, 7: fusion }
    Interval { 0: to, 3: job_intervals, 4: model, 5: idle_gpus, 6: gpu_limits } [retired 1 => release02::level, 2]
    Idleness { 0: part, 1: power }
    Recorded { 0: to, 1: totals }
    WaitingEntry { 0: entry, 1: total }
    Period {
        0: from, 1: to, 2: wall_to, 3: meter, 4: status, 5: partial, 6: attribution, 7: calibration,
        8: energy, 9: estimated, 10: unallocated, 11: jobs,
    }
    JobPeriod { 0: id, 1: from, 2: to, 3: ended, 4: usage }
}

// Its meters.
structs! {
    MeterState {
        0: name, 1: coverage, 2: health, 3: channels, 4: window, 6: frozen_at, 7: utilisation, 8: limit,
    } [retired 5]
    Utilisation { 0: busy, 1: worked_at, 2: idle_power, 3: unconfirmed }
    Health { 0: last_good, 1: fault, 2: failures }
    Channel {
        0: key, 1: part, 2: counted, 3: history, 4: power, 5: lowest, 6: highest, 7: counter,
        10: odometer, 11: missing_since, 12: lost_at, 13: released, 14: shown, 15: booked, 16: held,
    } [retired 8, 9]
    Booked { 0: total, 1: since, 2: estimated, 3: without_gpus }
    CounterTracker {
        0: raw, 1: changed_at, 2: first_seen, 3: last_seen, 4: timed, 5: tick, 6: ticks, 8: quick_changes,
        9: steady_changes,
    } [retired 7]
    History { 0: points, 1: open_edge }
    Point { 0: at, 1: total, 2: estimated, 3: inserted }
    OpenEdge { 0: at, 1: until, 2: room }
}

// Its model of the node.
structs! {
    Node { 0: basis, 1: model, 2: learned }
    Basis { 0: active, 1: meter, 2: modelled, 3: fast, 5: added, 6: gpus_added } [retired 4 => release02::covered]
    Model { 0: gains, 1: rest, 2: least, 3: unread }
    Parts { 0: cpu, 1: gpus }
    Learned { 0: fit, 1: responses, 2: follows_gpus, 3: rapl_reads_high, 4: meter, 5: other_meters }
    GpuCoverage { 0: follows, 1: gain }
    Fit { 0: cpu, 1: gpus, 2: fans, 3: rest }
    Gain { 0: value, 1: doubt, 2: seen }
    Response { 0: window, 1: delay, 2: refresh, 3: resolution, 4: noise }
}

// Its accounts.
structs! {
    Accounts { 0: node, 1: steps, 2: jobs, 3: idle }
    NodeTotals { 0: energy, 1: estimated, 2: unallocated }
    IdlePower { 0: power, 1: evidence }
    StepAccount { 0: name, 1: job, 2: since, 3: energy, 4: asked, 5: suspended }
    JobAccount {
        0: began, 1: ended, 2: pauses, 3: running_since, 4: usage, 5: told, 6: share, 7: recorded,
        8: recorded_to, 9: peak_in_period, 10: earlier, 11: measurements,
    }
    Measurement { 0: id, 1: ended, 2: usage }
    JobTotal { 0: began, 1: usage }
    ShareState { 0: recent, 1: cpus, 2: confined_to, 3: using, 4: is_confined }
    JobInterval { 0: activity, 1: assumed }
    JobActivity { 0: cpus, 1: cpu_time, 2: gpus }
}
