//! Format 1, which the first release speaks. Its steps run on for days under a later slurmd, and a later
//! release's steps start under its slurmd until that is restarted.
//!
//! Its readers cannot be changed. They write over a ledger that they cannot decode, so format 2 has files of its
//! own. They hang up on a long reply, which closes their account.

mod ledger;
mod types;

use borsh::{BorshDeserialize, BorshSerialize};
use sjoule_energy::*;

pub use self::ledger::{decode_ledger, encode_ledger};
use super::envelope::{self, BootId, Damage, Decoded};
use super::protocol::{Reply, Request};

pub const LEDGER: &str = "ledger";
pub const SUMMARY: &str = "summary";
pub const STEPS_SOCKET: &str = "steps.sock";

const VERSION: u8 = 1;
const LARGEST_MESSAGE: usize = 8192;

fn encode(kind: u8, boot: BootId, value: &impl BorshSerialize) -> Vec<u8> {
    envelope::seal(kind, VERSION, boot, &borsh::to_vec(value).unwrap_or_default())
}

fn decode<T: BorshDeserialize, U>(
    kind: u8,
    bytes: &[u8],
    convert: impl Fn(T) -> U,
) -> Result<Decoded<U>, Damage> {
    let (boot, value) = envelope::unseal(bytes, kind, VERSION)?;
    Ok(Decoded {
        value: convert(borsh::from_slice(value).map_err(|_| Damage::Malformed)?),
        boot,
        is_complete: true,
    })
}

pub fn decode_step_info(bytes: &[u8]) -> Result<Decoded<StepInfo>, Damage> {
    decode(b'C', bytes, step_info)
}

pub fn decode_request(bytes: &[u8]) -> Result<Request, Damage> {
    let convert = |old: types::Request| Request {
        info: old.claim.map(step_info),
        at: Moment(old.at),
        deadline: Moment(old.deadline),
    };
    decode(b'Q', bytes, convert).map(|request| request.value)
}

pub fn encode_request(request: &Request) -> Vec<u8> {
    let claim = request.info.clone().map(|StepInfo { id, name, job, gpus, known, .. }| types::Claim {
        id: (id.pid, id.began.0),
        name,
        job,
        gpus: gpus.iter().map(|gpu| gpu.0).collect(),
        known: (known.0.0, known.1.0),
    });
    encode(b'Q', BootId::default(), &types::Request { claim, at: request.at.0, deadline: request.deadline.0 })
}

pub fn decode_reply(bytes: &[u8]) -> Result<Reply, Damage> {
    let statement = |old: types::Statement| Statement {
        at: Moment(old.at),
        energy: Energy(old.energy),
        power: old.power.map(Power),
        components: old.components.into_iter().map(component).collect(),
    };
    decode(b'R', bytes, |old: types::Reply| Reply {
        at: Moment(old.at),
        statement: old.statement.map(statement),
    })
    .map(|reply| reply.value)
}

/// The breakdown is left out if the reply would be too long with it.
pub fn encode_reply(reply: &Reply) -> Vec<u8> {
    let encode_with = |count| {
        let component =
            |part: &Component| (part.name.clone(), part.energy.0, part.power.map(|power| power.0));
        let statement = reply.statement.as_ref().map(|new| types::Statement {
            at: new.at.0,
            energy: new.energy.0,
            power: new.power.map(|power| power.0),
            components: new.components.iter().take(count).map(component).collect(),
        });
        encode(b'R', BootId::default(), &types::Reply { at: reply.at.0, statement })
    };
    Some(encode_with(usize::MAX))
        .filter(|bytes| bytes.len() <= LARGEST_MESSAGE)
        .unwrap_or_else(|| encode_with(0))
}

pub fn decode_summary(bytes: &[u8]) -> Result<Decoded<Summary>, Damage> {
    let meter = |old: types::MeterSummary| {
        let status = [Status::Unprobed, Status::Present, Status::Absent, Status::Failing]
            .get(usize::from(old.status))
            .copied();
        let kind = if status == Some(Status::Absent) { FaultKind::Absent } else { FaultKind::Failing };
        MeterSummary {
            limit: None,
            name: old.name,
            status: status.unwrap_or_default(),
            fault: old.reason.map(|reason| Fault::new(kind, reason)),
            coverage: old.role.map(coverage),
            watts_only: old.watts_only,
            read_at: old.read_at.map(Moment),
        }
    };
    let step = |types::StepSummary { name, job, began, energy, power }| StepSummary {
        name,
        job,
        began: Moment(began),
        energy: Energy(energy),
        power: power.map(Power),
    };
    let job = |(id, energy, power): (_, _, Option<_>)| {
        let usage = JobUsage { energy: Energy(energy), ..JobUsage::default() };
        JobSummary { id, energy: usage.energy, power: power.map(Power), usage, ..JobSummary::default() }
    };
    decode(b'S', bytes, |old: types::Summary| Summary {
        at: Moment(old.at),
        partial: old.lead.is_some()
            && !old.meters.iter().any(|meter| {
                Some(&meter.name) == old.lead.as_ref() && matches!(meter.role, Some(types::Role::WholeNode))
            }),
        active: old.lead,
        read_at: old.read_at.map(Moment),
        gpus_added: old.gpus_added,
        energy: Energy(old.energy),
        estimated: Energy(old.estimated),
        power: old.power.map(Power),
        mean_power: old.mean_power.map(Power),
        components: old.components.into_iter().map(component).collect(),
        meters: old.meters.into_iter().map(meter).collect(),
        attribution: attribution(old.is_shared),
        steps: old.steps.into_iter().map(step).collect(),
        jobs: old.jobs.into_iter().map(job).collect(),
        unattributed: old.unattributed.map(Energy),
        idle_power: old.idle_power.map(Power),
        ..Summary::default()
    })
}

fn step_info(types::Claim { id, name, job, gpus, known }: types::Claim) -> StepInfo {
    StepInfo {
        gpus: devices(&gpus),
        known: (Energy(known.0), Moment(known.1)),
        ..StepInfo::new(step_id(id), name, job)
    }
}

fn step_id((pid, began): types::StepId) -> StepId {
    StepId { pid, began: Moment(began) }
}

fn devices(minors: &[u8]) -> Vec<GpuDevice> {
    minors.iter().copied().map(GpuDevice).collect()
}

fn component((name, energy, power): types::Component) -> Component {
    Component { name, energy: Energy(energy), power: power.map(Power) }
}

fn attribution(is_shared: bool) -> Attribution {
    if is_shared { Attribution::Share } else { Attribution::Node }
}

fn coverage(role: types::Role) -> Coverage {
    match role {
        types::Role::WholeNode => Coverage::WholeNode,
        types::Role::Processors => Coverage::Processors,
        types::Role::Gpu(device) => Coverage::Gpu(device.map(GpuDevice)),
    }
}
