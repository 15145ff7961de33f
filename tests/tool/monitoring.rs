//! The alert rules and the dashboard that are shipped.

use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};

use crate::metrics::serve;
use crate::slurm::{Get, Set, Slurm};
use crate::support::{Node, wait_until};
use crate::{Ran, Running, with_rapl};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn shipped(name: &str) -> String {
    fs::read_to_string(format!("{ROOT}/plugin-conf/monitoring/{name}")).unwrap()
}

#[test]
fn each_alert_fires_for_its_fault_and_none_for_a_sound_node() {
    let test = format!("{ROOT}/tests/fixtures/alerts-test.yml");
    Ran::of(Command::new("promtool").args(["test", "rules", &test])).ended(0, "SUCCESS");
}

/// With Grafana's variables filled in.
fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&shipped("sjoule-dashboard.json")).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| target["expr"].as_str().unwrap());
    queries
        .map(|query| {
            query.replace("$instance", ".*").replace("$__range", "1h").replace("$__rate_interval", "1m")
        })
        .collect()
}

#[test]
fn the_dashboard_sums_the_gpus_of_every_maker_and_none_twice() {
    let query = dashboard_queries().into_iter().find(|query| query.contains("amdgpu")).unwrap();
    let components = ["a gpu0", "a gpus", "a cpu", "b amdgpu0", "b intelgpu1", "c accel0", "d gpus"];
    let series = components.map(|names| {
        let (node, component) = names.split_once(' ').unwrap();
        json!({"series": format!("sjoule_component_power_watts{{instance='{node}',component='{component}'}}"), "values": "100"})
    });
    let expected =
        json!([{"expr": query, "eval_time": "0m", "exp_samples": [{"labels": "{}", "value": 500}]}]);
    let test = json!({"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": expected}]});
    let node = Node::new();
    Ran::of(Command::new("promtool").args(["test", "rules"]).arg(node.write("test.yml", test.to_string())))
        .ended(0, "SUCCESS");
}

#[test]
fn every_query_has_a_result_in_a_prometheus_that_scrapes_a_node() {
    let slurm = Slurm::new(&[]);
    slurm.node.add_bmc(400);
    slurm.node.add_gpu(250);
    with_rapl(&slurm.node, || check_each_query(&slurm));
}

fn check_each_query(slurm: &Slurm) {
    let slurmd = slurm.slurmd_at(400);
    let mut step = slurm.slurmstepd(&slurmd);
    step.set(Set::StepPtr);
    let (_server, address) = serve(&slurm.node);

    let config = format!(
        "rule_files: [{ROOT}/plugin-conf/monitoring/sjoule-alerts.yml]\n\
         scrape_configs: [{{job_name: sjoule, scrape_interval: 500ms, static_configs: [{{targets: ['{address}']}}]}}]"
    );
    let log = slurm.node.write("prometheus.log", "");
    let _prometheus = Running(
        Command::new("prometheus")
            .arg(format!("--config.file={}", slurm.node.write("prometheus.yml", config).display()))
            .arg(format!("--storage.tsdb.path={}", slurm.node.path("tsdb").display()))
            .arg("--web.listen-address=127.0.0.1:0")
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap(),
    );
    let mut url = None;
    wait_until("Prometheus listens", || {
        let log = fs::read_to_string(&log).unwrap();
        let ports =
            log.split("address=127.0.0.1:").skip(1).filter_map(|rest| rest.split_once(char::is_whitespace));
        url = ports
            .map(|(port, _)| port)
            .find(|&port| port != "0")
            .map(|port| format!("http://127.0.0.1:{port}"));
        url.is_some()
    });

    // The rules give no result on a sound node, but each metric that they name must exist.
    let rules = shipped("sjoule-alerts.yml");
    let words = rules.split(|letter: char| !letter.is_ascii_lowercase() && letter != '_');
    let metrics = std::collections::BTreeSet::from_iter(words.filter(|word| word.starts_with("sjoule_")));
    assert!(metrics.len() > 5 && dashboard_queries().len() > 10);
    for query in dashboard_queries().iter().map(String::as_str).chain(metrics) {
        wait_until(&format!("{query} has a result"), || {
            step.get(Get::NodeEnergyUp);
            let answer =
                Ran::of(Command::new("promtool").args(["query", "instant", url.as_ref().unwrap(), query]));
            answer.stdout.contains("=>") && !answer.stdout.contains("NaN")
        });
    }
}
