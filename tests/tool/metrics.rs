use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use crate::slurm::{Get, Role, Set, Slurm};
use crate::support::{Node, wait_until};
use crate::{Ran, Running, ran, read_after, sjoule, sjoule_as_nobody};

fn value(metrics: &str, series: &str) -> Option<f64> {
    metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

pub fn serve(node: &Node) -> (Running, String) {
    let mut server = Running(sjoule(node, "metrics --listen 0").stderr(Stdio::piped()).spawn().unwrap());
    let url = read_after(server.0.stderr.take().unwrap(), "serving http://");
    (server, url.trim_end_matches("/metrics").to_owned())
}

fn request(address: &str, line: &str) -> String {
    let mut client = TcpStream::connect(address).unwrap();
    write!(client, "{line} HTTP/1.1\r\nHost: node\r\n\r\n").unwrap();
    let mut response = String::new();
    client.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn promtool_accepts_every_metric_of_a_shared_node() {
    let slurm = Slurm::new(&["EnergyAttribution=share", "EnergyIdleWatts=100"]);
    slurm.node.add_bmc(400);
    slurm.node.add_gpu(250);
    let slurmd = slurm.slurmd_at(400);
    let mut step = slurm.slurmstepd(&slurmd);
    step.set(Set::StepPtr);
    let mut metrics = String::new();
    wait_until("every metric has a value", || {
        step.get(Get::NodeEnergyUp);
        metrics = ran(&slurm.node, "metrics").stdout;
        ["job_power_watts", "component_power_watts", "unattributed"].iter().all(|name| metrics.contains(name))
    });
    let saved = File::open(slurm.node.write("metrics.prom", metrics)).unwrap();
    let checked = Ran::of(Command::new("promtool").args(["check", "metrics"]).stdin(saved));
    assert_eq!((checked.status, checked.stderr.as_str()), (Some(0), ""));
}

#[test]
fn anyone_gets_whole_joules_and_the_bmc_is_not_asked() {
    let slurm = Slurm::new(&["EnergyIPMIFrequency=3600"]);
    let bmc = slurm.node.add_bmc(400);
    let _slurmd = slurm.slurmd_at(400);
    let (_server, address) = serve(&slurm.node);
    wait_until("slurmd has published some energy", || {
        value(&request(&address, "GET /metrics"), "sjoule_node_energy_joules_total") > Some(0.0)
    });
    // slurmd may still be probing for other meters, so only the reads of xcc count.
    let reads = || bmc.requests().iter().filter(|request| request.starts_with("3A 32")).count();
    let reads_before = reads();
    let by_nobody = sjoule_as_nobody(&slurm.node, "metrics").map(|mut command| Ran::of(&mut command).stdout);
    let scrapes = (0..10).map(|_| request(&address, "GET /metrics"));
    for metrics in scrapes.chain([ran(&slurm.node, "metrics").stdout]).chain(by_nobody) {
        let joules = value(&metrics, "sjoule_node_energy_joules_total").unwrap();
        assert!(joules > 0.0 && joules.fract() == 0.0, "{metrics}");
    }
    // One read may have been under way.
    assert!(reads() <= reads_before + 1);
}

#[test]
fn the_server_follows_slurmd_as_it_comes_and_goes() {
    let slurm = Slurm::new(&[]);
    let (_server, address) = serve(&slurm.node);
    assert!(address.starts_with("127.0.0.1:"));
    assert!(request(&address, "GET /metrics").starts_with("HTTP/1.1 503"));

    slurm.node.add_bmc(400);
    let mut slurmd = slurm.slurmd_at(400);
    let mut live = String::new();
    wait_until("the ledger is served", || {
        live = request(&address, "GET /metrics?x=1");
        value(&live, "sjoule_node_power_watts").is_some()
    });
    slurmd.kill();
    let stale = request(&address, "GET /metrics");
    assert_eq!(
        (value(&stale, "sjoule_sampler_up"), value(&stale, "sjoule_node_power_watts")),
        (Some(0.0), None)
    );
    assert!(
        value(&stale, "sjoule_node_energy_joules_total") >= value(&live, "sjoule_node_energy_joules_total")
    );

    fs::remove_dir_all(slurm.node.path("state")).unwrap();
    assert!(request(&address, "GET /metrics").starts_with("HTTP/1.1 503"));
}

#[test]
fn a_silent_or_wrong_client_holds_up_no_other() {
    let node = Node::new();
    node.add_bmc(400);
    let (_server, address) = serve(&node);
    let mut silent = TcpStream::connect(&address).unwrap();
    TcpStream::connect(&address).unwrap().write_all(&[0xff; 100]).unwrap();
    assert!(request(&address, "GET /").starts_with("HTTP/1.1 404"));
    assert!(request(&address, "DELETE /metrics").starts_with("HTTP/1.1 405"));
    assert!(request(&address, "HEAD /metrics").ends_with("\r\n\r\n"));
    wait_until("it has a power", || {
        value(&request(&address, "GET /metrics"), "sjoule_node_power_watts").is_some()
    });

    // On a busy machine, a silent client's time may run out during one request.
    wait_until("a request is answered while a silent client is connected", || {
        let silent = TcpStream::connect(&address).unwrap();
        request(&address, "GET /");
        silent.set_nonblocking(true).unwrap();
        silent.peek(&mut [0]).is_err()
    });
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);
    ran(&node, &format!("metrics --listen {address}")).ended(1, "Address already in use");
}

#[test]
fn of_several_slurmds_one_must_be_named() {
    let slurm = Slurm::new(&["EnergySource=fake"]);
    let _slurmds = ["n1", "n2"].map(|name| {
        let mut slurmd = slurm.spawn(Role::Slurmd, &["-N", name]);
        slurmd.load(&slurm.plugin);
        slurmd.configure(&slurm.conf);
        wait_until("it publishes", || {
            ran(&slurm.node, &format!("metrics --node {name}")).stdout.contains("\"fake\"")
        });
        slurmd
    });
    ran(&slurm.node, "metrics").ended(1, "several slurmds run on this host (n1, n2); choose one with --node");
    ran(&slurm.node, "metrics --node n3").ended(1, "no slurmd called n3");
}
