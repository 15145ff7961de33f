//! `EnergyIPMIPowerSensors`, in the form that Slurm's ipmi plugin takes.

use std::fmt;

/// Each label becomes two profile columns and a channel of the ledger.
const MOST_LABELS: usize = 32;
const LONGEST_LABEL: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PowerSensors {
    pub node: NodeSensors,
    /// The other labels, each with the SDR record ids that it sums.
    pub labels: Vec<(String, Vec<u16>)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeSensors {
    Records(Vec<u16>),
    Dcmi,
    DcmiEnhanced,
}

impl PowerSensors {
    pub fn parse(text: &str) -> Option<Self> {
        let (mut node, mut labels) = (None, Vec::<(String, _)>::new());
        for entry in text.split(';').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (label, ids) = entry.split_once('=').map(|(label, ids)| (label.trim(), ids.trim()))?;
            if label.eq_ignore_ascii_case("Node") && node.is_none() {
                node = Some(match ids.to_ascii_uppercase().as_str() {
                    "DCMI" => NodeSensors::Dcmi,
                    "DCMI_ENHANCED" => NodeSensors::DcmiEnhanced,
                    _ => NodeSensors::Records(record_ids(ids)?),
                });
                continue;
            }
            let repeated = labels
                .iter()
                .map(|(other, _)| &**other)
                .chain(["Node"])
                .any(|other| other.eq_ignore_ascii_case(label));
            let plain = (1..=LONGEST_LABEL).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_graphic());
            if repeated || !plain || labels.len() == MOST_LABELS {
                return None;
            }
            labels.push((label.into(), record_ids(ids)?));
        }
        Some(Self { node: node?, labels })
    }
}

/// An id that is listed twice is summed once.
fn record_ids(text: &str) -> Option<Vec<u16>> {
    let mut ids = text.split(',').map(|id| id.trim().parse().ok()).collect::<Option<Vec<u16>>>()?;
    ids.sort_unstable();
    ids.dedup();
    Some(ids)
}

impl fmt::Display for PowerSensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |ids: &[u16]| ids.iter().map(u16::to_string).collect::<Vec<_>>().join(",");
        match &self.node {
            NodeSensors::Records(ids) => write!(f, "Node={}", list(ids))?,
            NodeSensors::Dcmi => f.write_str("Node=DCMI")?,
            NodeSensors::DcmiEnhanced => f.write_str("Node=DCMI_ENHANCED")?,
        }
        self.labels.iter().try_for_each(|(label, ids)| write!(f, ";{label}={}", list(ids)))
    }
}
