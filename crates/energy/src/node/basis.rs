//! Which meters make up the node's total, and how. It is a function of the rules and of the meters' health.

use super::Node;
use crate::energy::meters::{self, MeterState};
use crate::energy::{Coverage, GPUS_ALONE, GpuPolicy, Moment, Rules, Status};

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

        // The model stands in for a node meter that has failed, until another takes over.
        let has_failed = |meter: &MeterState| {
            meter.coverage == Some(Coverage::WholeNode) && meter.health.status() == Status::Failing
        };
        let stands_in =
            rules.fusion && node.model.is_some() && active.is_some() && meters.iter().any(has_failed);
        let covers_node = meter.is_some() || stands_in;
        let gpus_added = match rules.gpus {
            _ if active.is_none() => rules.order.iter().any(|name| name == GPUS_ALONE),
            GpuPolicy::Auto => !covers_node || node.learned.follows_gpus == Some(false),
            GpuPolicy::Separate => true,
            GpuPolicy::Included | GpuPolicy::Ignore => false,
        };

        let compares = covers_node && rules.fusion;
        let fast: Vec<_> =
            processors(rules, meters).into_iter().chain(gpus.clone()).filter(|_| compares).collect();
        let is_late = meter.is_none_or(|meter| !meter.is_quick_counter());
        let modelled = is_late && node.model.is_some() && !fast.is_empty();
        let alone = active.filter(|_| meter.is_none() && !modelled);
        Self {
            active: active.map(|meter| meter.name.clone()),
            meter: meter.map(|meter| meter.name.clone()),
            modelled,
            fast: names(fast.into_iter()),
            added: names(alone.into_iter().chain(gpus.filter(|_| gpus_added))),
            gpus_added,
        }
    }

    /// What gives the node's total: the active meter, or else the GPUs alone.
    pub fn source(&self) -> Option<&str> {
        self.active.as_deref().or((!self.added.is_empty()).then_some(GPUS_ALONE))
    }

    /// Whether this is `old` with more meters, and agrees with it on the energy that it has measured.
    pub fn extends(&self, old: &Self) -> bool {
        let has_all = |old: &[String], new: &[String]| old.iter().all(|name| new.contains(name));
        let is_shaped_alike =
            if self.modelled { self.fast == old.fast } else { has_all(&old.fast, &self.fast) };
        (&self.active, self.modelled, self.gpus_added) == (&old.active, old.modelled, old.gpus_added)
            && is_shaped_alike
            && has_all(&old.added, &self.added)
    }

    /// Whether the total leaves out a part of the node.
    pub fn is_partial(&self) -> bool {
        self.meter.is_none() && !self.modelled && self.source().is_some()
    }

    /// The meters on whose readings the total of the last moments depends.
    pub fn immediate(&self) -> impl Iterator<Item = &String> + Clone {
        let shaping = self.fast.iter().filter(|_| self.modelled);
        self.meter.iter().filter(|_| !self.modelled).chain(shaping).chain(&self.added)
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
