//! Where each maker's BMC keeps the node's figure.

use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::{Value as Json, json};
use sjoule_energy::Value;
use sjoule_energy::testing::{joules, seeded, watts};

use crate::redfish::discovery::{Identity, Search};
use crate::redfish::resources::{CHASSIS, Resources};
use crate::redfish::{Error, figure};

#[derive(Clone, Default)]
pub struct Tree {
    pub resources: BTreeMap<String, Json>,
    requests: usize,
    is_late: bool,
}

impl Resources for Tree {
    fn get(&mut self, link: &str) -> Result<Json, Error> {
        self.requests += 1;
        self.resources.get(link).cloned().ok_or_else(|| Error::Status { path: link.into(), status: 404 })
    }

    fn is_late(&self) -> bool {
        self.is_late
    }
}

impl Tree {
    /// Adds a chassis with its `systems`, and its resources by their paths below it.
    pub fn with(mut self, name: &str, kind: &str, systems: &[&str], below: &[(&str, Json)]) -> Self {
        let (home, link) = (format!("{CHASSIS}/{name}"), |path: &str| json!({ "@odata.id": path }));
        let systems: Vec<_> = systems.iter().map(|id| link(&format!("/redfish/v1/Systems/{id}"))).collect();
        let mut chassis = json!({ "ChassisType": kind, "Links": { "ComputerSystems": systems } });
        let mut list = |collection: &str, member: &str| {
            let collection =
                self.resources.entry(collection.into()).or_insert_with(|| json!({ "Members": [] }));
            collection["Members"].as_array_mut().unwrap().push(link(member));
        };
        list(CHASSIS, &home);
        for (path, _) in below {
            let property = path.split('/').next().unwrap();
            chassis[property] = link(&format!("{home}/{property}"));
            if property != *path {
                list(&format!("{home}/{property}"), &format!("{home}/{path}"));
            }
        }
        self.resources
            .extend(below.iter().map(|(path, resource)| (format!("{home}/{path}"), resource.clone())));
        self.resources.insert(home, chassis);
        self
    }

    fn figure(&mut self, identity: &Identity) -> Result<Value, String> {
        let path = Search::default().run(self, identity).map_err(|error| error.to_string())?;
        figure::of_chassis(&self.resources[&path]).map(|figure| figure.value)
    }
}

pub fn power(watts: impl Into<Json>) -> (&'static str, Json) {
    ("Power", json!({ "PowerControl": [{ "PowerConsumedWatts": watts.into() }] }))
}

pub fn metrics(watts: u64) -> (&'static str, Json) {
    ("EnvironmentMetrics", json!({ "PowerWatts": { "Reading": watts } }))
}

pub fn server(resource: (&str, Json)) -> Tree {
    Tree::default().with("1", "RackMount", &["1"], &[resource])
}

fn with_gpus(tree: Tree, name: &str) -> Tree {
    (0..40).fold(tree, |tree, gpu| tree.with(&format!("{name}{gpu}"), "Module", &["HGX_0"], &[metrics(90)]))
}

#[test]
fn each_makers_figure_is_found_in_a_few_requests() {
    let entry = |context, watts| json!({ "PhysicalContext": context, "PowerConsumedWatts": watts });
    let sensor = |watts: u64| json!({ "Reading": watts, "ReadingType": "Power" });
    let baseboard =
        || with_gpus(Tree::default(), "HGX_GPU_").with("HGX_Chassis_0", "Zone", &["HGX_0"], &[metrics(400)]);
    let dgx = [power(Json::Null), ("Sensors/PWR_CPU0", sensor(99)), ("Sensors/PWR_SYSTEM", sensor(600))];
    for (maker, mut tree) in [
        (
            "Dell, HPE, Supermicro",
            server(power(600)).with("Enclosure.0:RAID.1", "Enclosure", &[], &[power(30)]),
        ),
        (
            "Lenovo",
            server(("Power", json!({ "PowerControl": [entry("CPUSubsystem", 99), entry("Chassis", 600)] }))),
        ),
        ("DGX", baseboard().with("DGX", "Other", &["DGX"], &dgx)),
        ("GB200", baseboard().with("Chassis_0", "Shelf", &["System_0"], &[metrics(600)])),
        (
            "OpenBMC",
            server(power(Json::Null)).with(
                "Board",
                "RackMount",
                &["1"],
                &[("Sensors/total_power", sensor(600))],
            ),
        ),
        (
            "a part's name",
            Tree::default().with("Frame", "Enclosure", &[], &[power(9)]).with(
                "CPU_Sled",
                "Sled",
                &[],
                &[power(600)],
            ),
        ),
        (
            "a blade",
            Tree::default().with("Frame", "Enclosure", &["1", "2"], &[power(2400)]).with(
                "B",
                "Blade",
                &["1"],
                &[power(600)],
            ),
        ),
        ("an enclosure of one", Tree::default().with("1", "Enclosure", &["1"], &[power(600)])),
        ("a string", server(power(" 600.0"))),
        ("an object", server(("Power", json!({ "PowerControl": { "PowerConsumedWatts": 600 } })))),
    ] {
        assert_eq!(tree.figure(&Identity::default()), Ok(Value::watts(watts(600))), "{maker}");
        assert!(tree.requests <= 6, "{maker}: {}", tree.requests);
    }
}

#[test]
fn on_a_bmc_of_two_nodes_only_this_nodes_counter_is_taken() {
    let node = |tree: Tree, name, energy: u64| {
        let counter = json!({ "Reading": energy, "ReadingUnits": "J" });
        tree.with(
            name,
            "Blade",
            &[name],
            &[power(500), ("Sensors/ChassisVoltageRegulator0InputEnergy", counter)],
        )
    };
    let mut tree = node(node(Tree::default(), "Node0", 1000), "Node1", 2000);
    let root = tempfile::tempdir().unwrap();
    let unclear = tree.figure(&Identity::read(root.path())).unwrap_err();
    assert!(
        unclear.contains("Node1/Sensors/ChassisVoltageRegulator0InputEnergy:/Reading (a counter)"),
        "{unclear}"
    );
    tree.resources.insert("/redfish/v1/Systems/Node0".into(), json!({ "UUID": "AB-12" }));
    crate::testing::put(root.path(), "sys/class/dmi/id/product_uuid", "ab-12");
    assert_eq!(tree.figure(&Identity::read(root.path())), Ok(Value::counter(joules(1000))));
    crate::testing::put(root.path(), "sys/class/dmi/id/product_uuid", "cd-34");
    crate::testing::put(root.path(), "etc/cray/xname", "x1000c0s3b0n1");
    assert_eq!(tree.figure(&Identity::read(root.path())), Ok(Value::counter(joules(2000))));
}

#[test]
fn a_neighbour_is_not_taken_for_this_node_while_its_own_chassis_is_missing() {
    let mut tree = Tree::default().with("Node0", "Blade", &["Node0"], &[power(500)]);
    assert!(tree.figure(&Identity { uuid: None, chassis: Some("Node1".into()) }).is_err());
    tree = tree.with("Node1", "Blade", &["Node1"], &[power(600)]);
    tree.resources.remove("/redfish/v1/Chassis/Node1");
    assert!(tree.figure(&Identity::default()).unwrap_err().contains("Node1 with HTTP 404"));
}

#[test]
fn a_figure_that_may_not_be_the_nodes_is_listed_and_not_used() {
    let entries = |second: Json| json!({ "PowerControl": [{ "PowerConsumedWatts": 600 }, { "PowerConsumedWatts": second }] });
    let blade = |tree: Tree, name, watts: Json| tree.with(name, "Blade", &[name], &[power(watts)]);
    for mut tree in [
        server(("Power", entries(99.into()))),
        server(("Power", entries(Json::Null))),
        Tree::default().with("Frame", "Enclosure", &["1", "2"], &[power(600)]),
        blade(blade(Tree::default(), "A", Json::Null), "B", 600.into()),
        blade(Tree::default().with("Frame", "Enclosure", &[], &[power(600)]), "A", Json::Null),
    ] {
        let unclear = tree.figure(&Identity::default()).unwrap_err();
        assert!(unclear.contains("/Power:/PowerControl/0/PowerConsumedWatts (600 W)"), "{unclear}");
    }
    let parts_alone = with_gpus(Tree::default(), "HGX_GPU_").figure(&Identity::default());
    let unclear = parts_alone.unwrap_err();
    assert!(unclear.contains("HGX_GPU_0/EnvironmentMetrics:/PowerWatts/Reading (90 W)"), "{unclear}");
    assert!(unclear.ends_with("and more"), "{unclear}");
    assert!(server(power(Json::Null)).figure(&Identity::default()).unwrap_err().starts_with("nothing under"));
}

#[test]
fn a_card_gives_the_nodes_figure_only_if_it_is_the_computers_and_no_other_has_one() {
    let case = |below: &[_]| Tree::default().with("RackMount", "RackMount", &["1"], below);
    let board = |tree: Tree, systems: &[_]| tree.with("RackMount/Baseboard", "Card", systems, &[power(148)]);
    let figure = |mut tree: Tree| tree.figure(&Identity::default());
    let intel = board(case(&[]), &["1"]).with("RackMount/Riser", "Card", &["1"], &[power(20)]);
    assert_eq!(figure(intel.clone()), Ok(Value::watts(watts(148))));
    assert_eq!(figure(board(Tree::default(), &["1"])), Ok(Value::watts(watts(148))));
    assert_eq!(figure(board(case(&[power(600)]), &["1"])), Ok(Value::watts(watts(600))));
    let mut without_case = intel.clone();
    without_case.resources.remove("/redfish/v1/Chassis/RackMount");
    for tree in [
        board(case(&[]), &[]),
        board(case(&[]), &["2"]),
        intel.with("Slot1", "Card", &["1"], &[power(70)]),
        without_case,
    ] {
        let unclear = figure(tree).unwrap_err();
        assert!(unclear.contains("Baseboard/Power:/PowerControl/0/PowerConsumedWatts (148 W)"), "{unclear}");
    }
}

#[test]
fn figures_under_oem_and_unknown_sensors_are_listed_with_the_highest_first() {
    let oem =
        json!({ "Acme": { "InputPowerWatts": 464, "PowerCapWatts": 900, "FanSpeed": 7, "Power\nWatts": 5 } });
    let below = [
        ("Power", json!({ "PowerControl": [{ "Oem": oem }] })),
        ("Sensors/board_pwr", json!({ "Reading": 470 })),
        ("Sensors/inlet", json!({ "Reading": 21 })),
    ];
    assert_eq!(
        Tree::default().with("1", "RackMount", &["1"], &below).figure(&Identity::default()).unwrap_err(),
        "it is unclear which figure is this node's; there are \
         /redfish/v1/Chassis/1/Sensors/board_pwr:/Reading (470 W), \
         /redfish/v1/Chassis/1/Power:/PowerControl/0/Oem/Acme/InputPowerWatts (464 W)"
    );
}

#[test]
fn a_slow_bmc_is_not_searched_for_every_figure() {
    let mut tree = Tree { is_late: true, ..with_gpus(server(power(Json::Null)), "HGX_GPU_") };
    assert!(tree.figure(&Identity::default()).unwrap_err().contains("too slow"));
    assert_eq!(tree.requests, 3);
}

#[test]
fn a_slow_search_goes_on_where_it_paused() {
    let tree = with_gpus(Tree::default(), "Unit").with("1", "RackMount", &["1"], &[power(600)]);
    let (mut tree, mut search) = (Tree { is_late: true, ..tree }, Search::default());
    let outcomes: Vec<_> = (0..41).map(|_| search.run(&mut tree, &Identity::default())).collect();
    assert!(outcomes[..40].iter().all(|outcome| matches!(outcome, Err(Error::Searching(41)))));
    assert_eq!((outcomes[40].is_ok(), tree.requests, search), (true, 2 * 41 + 1, Search::default()));
}

#[test]
fn a_collection_is_read_to_its_last_page() {
    let mut tree = server(power(600));
    let first = json!({ "Members": [], "Members@odata.nextLink": "/redfish/v1/Chassis?$skip=50" });
    let last = tree.resources.insert(CHASSIS.into(), first).unwrap();
    tree.resources.insert(format!("{CHASSIS}?$skip=50"), last);
    assert_eq!(tree.figure(&Identity::default()), Ok(Value::watts(watts(600))));
}

#[test]
fn units_and_windows_are_read_and_impossible_readings_are_refused() {
    let at = |resource: Json, pointer| figure::at(&resource, pointer);
    let energy = at(json!({ "EnergykWh": { "Reading": 1.5 } }), "/EnergykWh/Reading").unwrap();
    assert_eq!(energy.value, Value::counter(joules(5_400_000)));
    let means = json!({ "AverageConsumedWatts": 500, "MaxConsumedWatts": 600, "IntervalInMin": 5 });
    let window = |pointer| at(means.clone(), pointer).unwrap().window.map(|window| window.as_secs());
    assert_eq!((window("/AverageConsumedWatts"), window("/MaxConsumedWatts")), (Some(300), None));
    for resource in [
        json!({ "Reading": 40, "ReadingUnits": "Cel" }),
        json!({ "Reading": 40, "Status": { "State": "Absent" } }),
        json!({ "Reading": 0 }),
        json!({ "Reading": -1 }),
        json!({ "Reading": 1e300 }),
        json!({ "Reading": "NaN" }),
        json!({ "Reading": [40] }),
    ] {
        assert!(at(resource.clone(), "/Reading").is_err(), "{resource}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_resource_that_is_missing_or_of_another_shape_never_leads_to_a_parts_figure(
        damage in proptest::collection::vec((0..7usize, 0..5usize), 1..4),
    ) {
        let mut tree = Tree::default()
            .with("HGX_0", "Zone", &["HGX_0"], &[metrics(400)])
            .with("Frame", "Enclosure", &["1", "2"], &[power(2400)])
            .with("1", "Sled", &["1"], &[power(600)]);
        let paths: Vec<_> = tree.resources.keys().cloned().collect();
        for (index, shape) in damage {
            let shapes = [json!({}), json!({ "Members": 3 }), json!({ "PowerControl": [7] }), json!({ "Links": [] })];
            match shapes.get(shape) {
                Some(shape) => tree.resources.insert(paths[index].clone(), shape.clone()),
                None => tree.resources.remove(&paths[index]),
            };
        }
        let figure = tree.figure(&Identity::default());
        prop_assert!(figure.is_err() || figure == Ok(Value::watts(watts(600))), "{figure:?}");
    }
}
