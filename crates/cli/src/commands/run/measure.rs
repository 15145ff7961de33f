//! Measures the node, or a job's share of it, while some work runs.

use std::io;
use std::ops::Range;
use std::time::Duration;

use anyhow::bail;
use serde::{Serialize, Serializer};
use sjoule_energy::{
    Attribution, Component, Coverage, Energy, FRESH, Fraction, Measured, Moment, Power, Status, StepFigure,
    Summary,
};
use sjoule_node::config::Settings;
use sjoule_node::meter::Hardware;
use sjoule_node::os;
use sjoule_node::sampler::OVERDUE;
use sjoule_node::state::StateDir;
use sjoule_node::state::job_messages::{JobAnswer, JobRequest};
use sjoule_node::state::protocol::Request;
use sjoule_node::step::{SamplerClient, StepSession};

use crate::ui::output;
use crate::watch::{self, Watch};

/// Shorter work gets the mean power between the two readings. Subtracting the time around it would leave mostly error.
const SHORTEST_EXACT_WORK: Duration = Duration::from_millis(250);

/// The names of the fields are those of `sjoule run --json`.
#[derive(Default, Serialize)]
pub struct Measurement {
    pub joules: Option<f64>,
    pub seconds: f64,
    /// The meter that gave `joules`.
    pub source: Option<String>,
    /// `node`, or `share` if the figures are the job's share of the node.
    pub attribution: &'static str,
    /// The part of `joules` that bridges a gap in the readings.
    pub estimated_joules: Option<f64>,
    /// The name and the joules of each component.
    #[serde(serialize_with = "as_object")]
    pub components: Vec<(String, f64)>,
}

fn as_object<S: Serializer>(pairs: &[(String, f64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().map(|(name, value)| (name, value)))
}

/// A measurement that has begun.
pub struct Measuring {
    method: Method,
    watch: Watch,
    began: Moment,
    before: Summary,
}

enum Method {
    /// For root, and with the tool's own sampler: exactly as a step is measured.
    Step(Box<StepSession>),
    /// Inside a job, by the slurmd of this folder: as a phase is measured, and in whole joules.
    InJob(StateDir),
    /// For other users outside a job: from slurmd's summaries, whose readings may be up to a second late.
    Summaries,
}

/// The energy of the node and of each component while the work ran.
type Used = (Energy, Vec<Component>);

impl Measuring {
    /// `folder` is slurmd's state folder.
    pub fn start(settings: &Settings, folder: Option<StateDir>) -> anyhow::Result<Self> {
        let watch = Watch::open(settings, folder)?;
        let mut before = watch.summary()?;
        watch.ensure_metered(&before)?;
        let (folder, client) = match &watch {
            Watch::Published(folder) => {
                (Some(folder.clone()), folder.open().and_then(|dir| SamplerClient::connect(&dir)).ok())
            }
            Watch::Own(sampler) => (None, Some(sampler.connect()?)),
        };
        let (is_shared, began) = (before.attribution == Attribution::Share, os::now());
        if let Some(folder) =
            folder.clone().filter(|folder| (is_shared || client.is_none()) && begin_in_job(folder, is_shared))
        {
            return Ok(Self { method: Method::InJob(folder), watch, began, before });
        }
        let Some(mut client) = client else {
            let before = watch.fresh_summary()?;
            return Ok(Self { method: Method::Summaries, watch, began: os::now(), before });
        };
        let request = Request::fresh(None, os::now());
        client.ask(&request, request.deadline + FRESH)?;
        let mut step =
            StepSession::of_command("sjoule run".into(), Hardware::new(settings.clone()), folder, client);
        let began = step.began();
        // The sampler answers a start at once, unless it is short of CPU.
        before.components = step.await_start(began + OVERDUE).statement.components.clone();
        Ok(Self { method: Method::Step(step.into()), watch, began, before })
    }

    /// Call this about once a second. Otherwise slurmd reads a meter of watts only every 30 s on an empty node.
    pub fn tick(&self) {
        let Summary { meters, gpus_added, .. } = &self.before;
        let adds_watts = *gpus_added && meters.iter().any(|meter| meter.watts_only);
        if matches!(self.method, Method::Summaries) && (adds_watts || node_meter_gives_watts(&self.before)) {
            self.watch.request_reading();
        }
    }

    /// Also tells the user which meters failed or were not read.
    pub fn finish(mut self) -> anyhow::Result<Measurement> {
        let (work, before) = (self.began..os::now(), &self.before);
        let seconds = work.end.since(work.start).as_secs_f64();
        let is_share = matches!(self.method, Method::InJob(_)) && before.attribution == Attribution::Share;
        let mut estimated = None;
        let used = match &mut self.method {
            Method::Step(step) => Some(used_by_step(step, before, work.clone())),
            Method::InJob(folder) => match end_in_job(folder, work.clone()) {
                Ok(measured) => {
                    estimated = Some(measured.estimated);
                    Some((measured.energy, measured.components))
                }
                Err(error) if is_share => bail!("slurmd did not give the job's share: {error}"),
                Err(_) => None,
            },
            Method::Summaries => None,
        };
        let after = if used.is_some() { self.watch.summary()? } else { self.watch.fresh_summary()? };
        let (energy, mut components) = used.unwrap_or_else(|| used_between(before, &after, work.clone()));
        if estimated.is_some() && !is_share {
            // A job's account does not have the other parts that the node's meter shows, such as sensors' labels.
            let (_, mut others) = used_between(before, &after, work);
            others.retain(|other| components.iter().all(|own| own.name != other.name));
            components.extend(others);
        }
        watch::faults(&after).for_each(output::note);
        if estimated.is_none()
            && unread_gpus(&after).any(|name| components.iter().all(|part| part.name != *name))
        {
            output::note(
                "the GPUs were not read, because no job runs on this node; run this in a job, or as root",
            );
        }
        Ok(Measurement {
            joules: Some(energy.as_f64()),
            seconds,
            attribution: if is_share { "share" } else { "node" },
            estimated_joules: Some(
                estimated
                    .unwrap_or(after.estimated - before.estimated)
                    .min(energy)
                    .max(Energy::ZERO)
                    .as_f64(),
            ),
            source: after.active.or_else(|| before.active.clone()),
            components: components.into_iter().map(|part| (part.name, part.energy.as_f64())).collect(),
        })
    }
}

/// False if this process is in no job, or slurmd does not measure for it.
fn begin_in_job(folder: &StateDir, is_shared: bool) -> bool {
    let why = match folder.ask_as_job(&JobRequest::Begin) {
        Ok(JobAnswer::Ok(_)) => return true,
        Ok(JobAnswer::Warning(why) | JobAnswer::Error(why)) => why,
        Err(error) => format!("slurmd did not answer: {error}"),
    };
    if is_shared && std::env::var_os("SLURM_JOB_ID").is_some() {
        output::note(format_args!("the figure is the whole node's, and not the job's share: {why}"));
    }
    false
}

fn end_in_job(folder: &StateDir, work: Range<Moment>) -> io::Result<Measured> {
    let part = Fraction::of_time(work.end.since(work.start), wait_for_meters(&work).since(work.start));
    let mut measured: Measured = folder.ask_as_job(&JobRequest::End)?.value()?;
    let components = measured.components.iter_mut().map(|component| &mut component.energy);
    for energy in components.chain([&mut measured.energy, &mut measured.estimated]) {
        *energy = (*energy * part).rounded();
    }
    Ok(measured)
}

/// A meter may need two ticks to move. Shorter work gets its fraction of the time up to the moment that this returns.
fn wait_for_meters(work: &Range<Moment>) -> Moment {
    std::thread::sleep((work.start + 2 * FRESH).since(os::now()));
    os::now()
}

fn used_by_step(step: &mut StepSession, before: &Summary, work: Range<Moment>) -> Used {
    let asked = wait_for_meters(&work);
    let StepFigure { energy, statement } = step.charge();
    let part = Fraction::of_time(work.end.since(work.start), statement.at.max(asked).since(work.start));
    (*energy * part, rises(&before.components, statement.components.iter(), |_, rise| rise * part))
}

fn used_between(before: &Summary, after: &Summary, work: Range<Moment>) -> Used {
    let during = |rise, power, [first, last]: [Option<Moment>; 2]| {
        trim(rise, first.unwrap_or(work.start)..last.unwrap_or(work.end), work.clone(), power).rounded()
    };
    let read = after.components.iter().filter(|part| part.power.is_some());
    let components = rises(&before.components, read, |earlier, rise| {
        during(rise, earlier.power, [before, after].map(|summary| watch::read_at(summary, &earlier.name)))
    });
    let counted_to = [before, after].map(|summary| summary.counted_to.or(summary.read_at));
    (during(after.energy - before.energy, before.power, counted_to), components)
}

fn node_meter_gives_watts(summary: &Summary) -> bool {
    summary.meters.iter().any(|meter| meter.watts_only && Some(&meter.name) == summary.active.as_ref())
}

/// The GPUs on which the total depends, and which are not being read, as on an empty node.
fn unread_gpus(summary: &Summary) -> impl Iterator<Item = &String> {
    let is_unread =
        |name: &str| summary.components.iter().any(|part| part.name == name && part.power.is_none());
    let are_needed = summary.gpus_added || node_meter_gives_watts(summary);
    let gpus = summary.meters.iter().filter(|meter| matches!(meter.coverage, Some(Coverage::Gpu(_))));
    gpus.filter(move |gpu| are_needed && gpu.status == Status::Present && is_unread(&gpu.name))
        .map(|gpu| &gpu.name)
}

/// The part of the `rise` between two `readings` that was used during `work`. Before and after the work, the
/// meter is assumed to have been at its earlier `power`.
fn trim(rise: Energy, readings: Range<Moment>, work: Range<Moment>, power: Option<Power>) -> Energy {
    let (span, time) = (readings.end.since(readings.start), work.end.since(work.start));
    match power {
        Some(power) if span.is_zero() => power * time,
        Some(power) if time >= SHORTEST_EXACT_WORK => (rise + power * time - power * span).max(Energy::ZERO),
        _ => rise.per(span) * time,
    }
}

/// The rise in energy of each component that is in both lists. `adjust` gets the earlier component and the rise.
fn rises<'a>(
    before: &[Component],
    after: impl Iterator<Item = &'a Component>,
    adjust: impl Fn(&Component, Energy) -> Energy,
) -> Vec<Component> {
    let since = |now: &Component| {
        let then = before.iter().find(|then| then.name == now.name)?;
        Some(Component { energy: adjust(then, (now.energy - then.energy).max(Energy::ZERO)), ..now.clone() })
    };
    after.filter_map(since).collect()
}

#[cfg(test)]
mod tests {
    use sjoule_energy::testing::{at, joules, watts};

    use super::*;
    use crate::samples::learned_node;

    #[test]
    fn the_total_can_be_more_recent_than_the_nodes_meter() {
        // The node draws 900 W. Its own meter is read at 2 s, and the fast meters carry the total on to 2.9 s.
        let summary = |read, counted: f64| {
            let (read_at, counted_to) = (Some(at(read)), Some(at(counted)));
            Summary { read_at, counted_to, energy: joules((900.0 * counted) as _), ..learned_node() }
        };
        assert_eq!(used_between(&summary(0.0, 0.0), &summary(2.0, 2.9), at(0.0)..at(2.0)).0, joules(1800));
    }

    #[test]
    fn the_time_around_the_work_is_taken_off_at_the_earlier_power() {
        let rise = joules(30 * 100 + 2 * 500 + 100);
        assert_eq!(trim(rise, at(0.0)..at(33.0), at(30.0)..at(32.0), Some(watts(100))), joules(1000));
    }

    #[test]
    fn one_extra_tick_does_not_give_brief_work_an_absurd_power() {
        assert_eq!(trim(joules(1050), at(0.0)..at(1.0), at(0.0)..at(0.02), Some(watts(1000))), joules(21));
    }

    #[test]
    fn work_that_no_reading_followed_gets_the_earlier_power() {
        assert_eq!(trim(Energy::ZERO, at(0.0)..at(0.0), at(1.0)..at(4.0), Some(watts(100))), joules(300));
    }
}
