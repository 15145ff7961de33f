//! Which meters make up the node's total, and how. This follows from the rules and the meters' health.

use super::Node;
use crate::meters::{self, MeterState};
use crate::{Coverage, GPUS_ALONE, GpuPolicy, Moment, Rules, Status};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Basis {
    /// The meter that `choose_active` chose.
    pub active: Option<String>,
    /// The active meter, if it covers the whole node.
    pub meter: Option<String>,
    /// Whether the model gives the energy. If not, `meter` gives it, and the model only fills its gaps.
    pub modelled: bool,
    /// The fast meters that are compared with `meter`: the processors' and the GPUs'.
    pub fast: Vec<String>,
    /// The meters that are added as they are.
    pub added: Vec<String>,
    pub gpus_added: bool,
}

impl Basis {
    pub fn choose(rules: &Rules, meters: &[MeterState], node: &Node, now: Moment) -> Self {
        let active = meters::choose_active(&rules.order, meters, node.basis.active.as_deref(), now);
        let active = active.and_then(|name| meters::find(meters, name));
        let meter = active.filter(|meter| meter.coverage == Some(Coverage::WholeNode));
        let gpus = meters
            .iter()
            .filter(|meter| meter.is_gpu() && meter.is_in_use() && rules.gpus != GpuPolicy::Ignore);

        // If the node's meter has failed, the model replaces it until another meter of the whole node takes over.
        let has_failed = |meter: &MeterState| {
            meter.coverage == Some(Coverage::WholeNode) && meter.health.status() == Status::Failing
        };
        let model_stands_in =
            rules.fusion && node.model.is_some() && active.is_some() && meters.iter().any(has_failed);
        let covers_node = meter.is_some() || model_stands_in;
        let gpus_added = match rules.gpus {
            _ if active.is_none() => rules.order.iter().any(|name| name == GPUS_ALONE),
            GpuPolicy::Auto => !covers_node || node.learned.follows_gpus == Some(false),
            GpuPolicy::Separate => true,
            GpuPolicy::Included | GpuPolicy::Ignore => false,
        };

        let uses_fast_meters = covers_node && rules.fusion;
        let fast: Vec<_> =
            processors(rules, meters).into_iter().chain(gpus.clone()).filter(|_| uses_fast_meters).collect();
        let is_late = meter.is_none_or(|meter| !meter.is_quick_counter());
        let modelled = is_late && node.model.is_some() && !fast.is_empty();
        let partial_meter = active.filter(|_| meter.is_none() && !modelled);
        Self {
            active: active.map(|meter| meter.name.clone()),
            meter: meter.map(|meter| meter.name.clone()),
            modelled,
            fast: names(fast.into_iter()),
            added: names(partial_meter.into_iter().chain(gpus.filter(|_| gpus_added))),
            gpus_added,
        }
    }

    /// What gives the node's total: the active meter, or else the GPUs alone.
    pub fn source(&self) -> Option<&str> {
        self.active.as_deref().or((!self.added.is_empty()).then_some(GPUS_ALONE))
    }

    /// Whether this basis only adds meters to `old`, so that the energy which `old` measured stays the same.
    pub(crate) fn extends(&self, old: &Self) -> bool {
        let has_all = |old: &[String], new: &[String]| old.iter().all(|name| new.contains(name));
        let has_same_model_inputs =
            if self.modelled { self.fast == old.fast } else { has_all(&old.fast, &self.fast) };
        (&self.active, self.modelled, self.gpus_added) == (&old.active, old.modelled, old.gpus_added)
            && has_same_model_inputs
            && has_all(&old.added, &self.added)
    }

    /// Whether the total leaves out a part of the node.
    pub fn is_partial(&self) -> bool {
        self.meter.is_none() && !self.modelled && self.source().is_some()
    }

    /// The meters whose latest readings give the energy of the last moments.
    pub fn immediate(&self) -> impl Iterator<Item = &String> + Clone {
        let model_inputs = self.fast.iter().filter(|_| self.modelled);
        self.meter.iter().filter(|_| !self.modelled).chain(model_inputs).chain(&self.added)
    }

    pub fn all(&self) -> impl Iterator<Item = &String> + Clone {
        self.meter.iter().chain(&self.fast).chain(&self.added)
    }
}

/// The one meter that is used for the processors: the first that works, by the rules' order.
pub fn processors<'a>(rules: &Rules, meters: &'a [MeterState]) -> Option<&'a MeterState> {
    let working = meters.iter().filter(|meter| {
        meter.coverage == Some(Coverage::Processors)
            && meter.is_in_use()
            && meter.health.status() == Status::Present
    });
    working.min_by_key(|meter| rules.order.iter().position(|name| *name == meter.name).unwrap_or(usize::MAX))
}

fn names<'a>(meters: impl Iterator<Item = &'a MeterState>) -> Vec<String> {
    meters.map(|meter| meter.name.clone()).collect()
}
