//! Finds the one resource that has the node's figure. Figures are never added up, because one chassis can contain another.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::listing::Listing;
use super::resources::{CHASSIS, Resources, link, links, members, name};
use super::{Error, figure};
use crate::sysfs;

/// Values of `ChassisType`. Any other may be a node.
const PART_TYPES: [&str; 8] =
    ["Component", "Module", "Card", "Zone", "StorageEnclosure", "Expansion", "Sidecar", "IPBasedDrive"];
const ENCLOSURE_TYPES: [&str; 6] = ["Enclosure", "Rack", "RackGroup", "Row", "Pod", "ImmersionTank"];

/// A chassis with one of these in its name is looked at only if no other can be the node. That saves
/// about 40 requests on NVIDIA's machines.
const PART_NAMES: [&str; 15] = [
    "hgx",
    "erot",
    "irot",
    "bmc",
    "cpld",
    "fpga",
    "cbc",
    "pdb",
    "gpu",
    "cpu",
    "nvme",
    "riser",
    "plane",
    "interposer",
    "io_board",
];

/// Cray EX's counter.
const ENERGY_SENSOR: &str = "ChassisVoltageRegulator0InputEnergy";
/// The sensors that are known to cover a node: Cray EX's, the DGX H100's, and OpenBMC's.
const NODE_SENSORS: [&str; 4] = [ENERGY_SENSOR, "PWR_SYSTEM", "power_total_power", "total_power"];

/// How far an unfinished search has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Search {
    /// The chassis that have turned out to be parts of a node.
    parts: BTreeSet<String>,
    /// Those of them that may be a node's mainboard.
    boards: BTreeSet<String>,
}

/// What tells this node from the others that its BMC serves.
#[derive(Debug, Default)]
pub struct Identity {
    pub uuid: Option<String>,
    /// Such as `Node1`, for Cray's location `x1000c0s0b0n1`.
    pub chassis: Option<String>,
}

impl Identity {
    pub fn read(root: &Path) -> Self {
        let text = |path| sysfs::text(root.join(path));
        let location = text("etc/cray/xname").or_else(|| text("proc/cray_xname"));
        let number = location.and_then(|location| location.rsplit_once('n')?.1.parse::<u8>().ok());
        Self { uuid: text("sys/class/dmi/id/product_uuid"), chassis: number.map(|n| format!("Node{n}")) }
    }

    /// Whether `chassis` is known to be another node's.
    fn excludes(&self, chassis: &Chassis) -> bool {
        let its = name(&chassis.link);
        its.starts_with("Node") && self.chassis.as_ref().is_some_and(|ours| ours != its)
    }

    fn has_uuid_of(&self, resource: &Json) -> bool {
        self.uuid
            .as_ref()
            .zip(resource["UUID"].as_str())
            .is_some_and(|(ours, its)| ours.eq_ignore_ascii_case(its))
    }
}

struct Chassis {
    link: String,
    resource: Json,
}

impl Chassis {
    fn is_any_of(&self, types: &[&str]) -> bool {
        types.contains(&self.resource["ChassisType"].as_str().unwrap_or_default())
    }

    /// The computers in it. NVIDIA lists its GPU baseboard as one.
    fn systems(&self) -> Vec<&str> {
        links(&self.resource["Links"]["ComputerSystems"]).filter(|link| !is_named_like_a_part(link)).collect()
    }

    /// Intel's servers call their mainboard a card, and keep the node's figure there.
    fn may_be_mainboard(&self) -> bool {
        self.is_any_of(&["Card"]) && self.systems().len() == 1 && !is_named_like_a_part(&self.link)
    }
}

/// The figures that a chassis has.
enum Figures {
    /// The path of a resource with one figure for the whole chassis.
    One(String),
    /// A resource with several figures, which does not say which is the whole chassis's.
    Several,
}

impl Search {
    /// The path of the node's resource. After an error, another call goes on where this one stopped.
    pub fn run(&mut self, service: &mut impl Resources, identity: &Identity) -> Result<String, Error> {
        let mut service = Listing::new(service);
        let members = members(&mut service, CHASSIS)?;
        let (whole, is_any_missing) = self.whole_chassis(&mut service, &members)?;
        // A mainboard's figure is used only if every chassis could be read, since a missing one may have a better figure.
        let boards = self.boards.iter().filter(|_| !is_any_missing);
        let chosen = choose(&mut service, &whole, boards, identity)?;
        *self = Self::default();
        let Some(path) = chosen else {
            let (first, rest): (Vec<_>, Vec<_>) =
                members.iter().partition(|&link| whole.iter().any(|chassis| chassis.link == *link));
            return Err(Error::Unclear(service.explanation(first.into_iter().chain(rest))));
        };
        service.forbidden.iter().for_each(|error| log::info!("redfish: {error}; that is skipped"));
        Ok(path)
    }

    /// The chassis that are not parts of a node, and whether one that may be the node cannot be read.
    fn whole_chassis(
        &mut self,
        service: &mut impl Resources,
        members: &[String],
    ) -> Result<(Vec<Chassis>, bool), Error> {
        let (unlikely, likely): (Vec<_>, Vec<_>) =
            members.iter().cloned().partition(|link| is_named_like_a_part(link));
        let (mut found, mut missing) = (Vec::<Chassis>::new(), None);
        for group in [likely, unlikely] {
            if found.iter().any(|chassis| !chassis.is_any_of(&ENCLOSURE_TYPES)) {
                break;
            }
            for link in group {
                if self.parts.contains(&link) {
                    continue;
                }
                let chassis = match service.get(&link) {
                    Ok(resource) => Chassis { link, resource },
                    Err(error) if is_skipped(&error) => {
                        missing = missing.or(Some(error).filter(|_| !is_named_like_a_part(&link)));
                        continue;
                    }
                    Err(error) => return Err(error),
                };
                self.boards.extend(chassis.may_be_mainboard().then(|| chassis.link.clone()));
                if !chassis.is_any_of(&PART_TYPES) {
                    found.push(chassis);
                } else if self.parts.insert(chassis.link) && service.is_late() {
                    return Err(Error::Searching(members.len()));
                }
            }
        }
        // If a blade is missing, it may be this node, and the blade that was found may be its neighbour. A forbidden
        // chassis may be this node too, unless another is known to hold a computer.
        let has_blades = found.iter().any(|chassis| chassis.is_any_of(&["Blade", "Sled"]));
        let has_computer =
            found.iter().any(|chassis| !chassis.systems().is_empty() && !is_named_like_a_part(&chassis.link));
        match missing {
            Some(error) if has_blades || (matches!(error, Error::Forbidden(_)) && !has_computer) => {
                Err(error)
            }
            missing => Ok((found, missing.is_some())),
        }
    }
}

/// The path of the node's resource, if it is clear which that is.
fn choose<'a>(
    service: &mut Listing<'_, impl Resources>,
    all: &[Chassis],
    boards: impl Iterator<Item = &'a String>,
    identity: &Identity,
) -> Result<Option<String>, Error> {
    let mut nodes: Vec<_> = all.iter().collect();
    narrow(&mut nodes, |chassis| !chassis.is_any_of(&ENCLOSURE_TYPES));
    narrow(&mut nodes, |chassis| !chassis.systems().is_empty());
    if nodes.len() > 1 {
        let mut ours = Vec::new();
        for chassis in &nodes {
            if is_ours(service, chassis, identity)? {
                ours.push(&chassis.link);
            }
        }
        narrow(&mut nodes, |chassis| ours.contains(&&chassis.link));
    }
    let systems: BTreeSet<_> = nodes.iter().flat_map(|chassis| chassis.systems()).collect();
    let is_one_node = match systems.len() {
        0 => nodes.iter().all(|chassis| !chassis.is_any_of(&ENCLOSURE_TYPES)),
        count => count == 1,
    };
    if !is_one_node || nodes.iter().any(|chassis| identity.excludes(chassis)) {
        return Ok(None);
    }
    let mut figures = figures_of_each(service, nodes.iter().copied())?;
    if figures.is_empty() && service.forbidden.is_none() {
        let mut cards = Vec::new();
        for link in boards {
            cards.push(Chassis { link: link.clone(), resource: service.get(link)? });
        }
        let all_systems: BTreeSet<_> = cards.iter().flat_map(Chassis::systems).chain(systems).collect();
        figures = figures_of_each(service, cards.iter().filter(|_| all_systems.len() == 1))?;
    }
    Ok(match &figures[..] {
        // The forbidden figure may be the node's.
        _ if nodes.len() > 1 && service.forbidden.is_some() => None,
        [Figures::One(path)] => Some(path.clone()),
        _ => None,
    })
}

/// Keeps those that are preferred, if there are any.
fn narrow(nodes: &mut Vec<&Chassis>, is_preferred: impl Fn(&Chassis) -> bool) {
    if nodes.iter().any(|chassis| is_preferred(chassis)) {
        nodes.retain(|chassis| is_preferred(chassis));
    }
}

fn is_ours(service: &mut impl Resources, chassis: &Chassis, identity: &Identity) -> Result<bool, Error> {
    if identity.chassis.as_deref() == Some(name(&chassis.link)) || identity.has_uuid_of(&chassis.resource) {
        return Ok(true);
    }
    let ([system], Some(_)) = (&chassis.systems()[..], &identity.uuid) else { return Ok(false) };
    Ok(optional(service.get(system))?.is_some_and(|system| identity.has_uuid_of(&system)))
}

fn figures_of_each<'a>(
    service: &mut impl Resources,
    all: impl Iterator<Item = &'a Chassis>,
) -> Result<Vec<Figures>, Error> {
    all.filter_map(|chassis| figures_of(service, chassis).transpose()).collect()
}

/// The figures in the best resource of `chassis` that has any.
fn figures_of(service: &mut impl Resources, chassis: &Chassis) -> Result<Option<Figures>, Error> {
    // Cray's nodes have a counter, which is better than their watts.
    let order = match name(&chassis.link).starts_with("Node") {
        true => ["Sensors", "Power", "EnvironmentMetrics"],
        false => ["Power", "EnvironmentMetrics", "Sensors"],
    };
    for property in order {
        let Some(mut path) = link(&chassis.resource[property]).map(String::from) else { continue };
        if property == "Sensors" {
            let sensors = optional(members(service, &path))?.unwrap_or_default();
            let known =
                NODE_SENSORS.iter().find_map(|&known| sensors.iter().find(|link| name(link) == known));
            let Some(sensor) = known else { continue };
            path.clone_from(sensor);
        }
        let Some(resource) = optional(service.get(&path))? else { continue };
        let pointers = figure::pointers(&resource);
        if pointers.iter().any(|pointer| figure::at(&resource, pointer).is_ok()) {
            // An entry that has no reading just now may be the node's.
            return Ok(Some(if pointers.len() == 1 { Figures::One(path) } else { Figures::Several }));
        }
    }
    Ok(None)
}

/// BMCs link to resources that they do not have, or that the account may not read. Any other error could hide
/// the node, and ends the search.
fn is_skipped(error: &Error) -> bool {
    error.is_missing() && !matches!(error, Error::Reply { .. })
}

fn optional<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(error) if is_skipped(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn is_named_like_a_part(link: &str) -> bool {
    let name = name(link).to_ascii_lowercase();
    PART_NAMES.iter().any(|part| name.contains(part))
}
