//! `sjoule report` as a site bills by it: periods, rates, accounts, records and statements.

use std::fs;

use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::support::Node;
use crate::{Ran, configure, install_script, sjoule};

const HEADER: &str =
    "JobID|JobIDRaw|User|Account|Partition|State|Start|End|ElapsedRaw|NNodes|NodeList|ConsumedEnergyRaw\n";
/// 4 kWh, in the two hours around the start of June.
const OVER_MIDNIGHT: &str =
    "7_1|8|u1|astro|gpu|COMPLETED|2025-05-31T23:00:00|2025-06-01T01:00:00|7200|1|n1|14400000\n";
const MAY: &str = "-S 2025-05-01 -E 2025-06-01";
const JUNE: &str = "-S 2025-06-01 -E 2025-07-01";
/// 2025-06-01 00:00 UTC.
const MIDNIGHT: i64 = 1_748_736_000;
const KWH: i64 = 3_600_000;

fn node_with(rows: &str) -> Node {
    let node = Node::new();
    node.write("jobs", format!("{HEADER}{rows}"));
    node
}

fn report(node: &Node, arguments: &str) -> Ran {
    Ran::of(sjoule(node, &format!("report {arguments}")).env("TZ", "UTC0"))
}

fn total(node: &Node, arguments: &str) -> Value {
    report(node, &format!("jobs --json {arguments}")).json()["total"].clone()
}

/// The values of `fields` in each row.
fn rows(node: &Node, arguments: &str, fields: &[&str]) -> Value {
    let report = report(node, &format!("jobs --json {arguments}")).json();
    let values = |row: &Value| fields.iter().map(|field| row[field].clone()).collect::<Value>();
    report["rows"].as_array().unwrap().iter().map(values).collect()
}

/// Adds an hour of n1, which starts `hour` hours after midnight. The node draws 4 kW. Each job is its
/// number and its watts in each half of the hour, and has a GPU of 500 W that is idle for half of it.
fn record(node: &Node, hour: i64, jobs: &[(u32, [i64; 2])]) {
    let (start, end) = (MIDNIGHT + hour * 3600, MIDNIGHT + (hour + 1) * 3600);
    let joules = |watts: &[i64; 2]| (watts[0] + watts[1]) * 1800;
    let entries = jobs.iter().map(|(job, watts)| {
        json!({
            "job": job, "start": start, "end": end, "joules": joules(watts), "estimated_joules": joules(watts) / 10,
            "peak_watts": 4000, "interval": 1800, "watts": watts,
            "gpus": [{"name": "gpu0", "uuid": "GPU-1", "joules": KWH / 2, "idle_seconds": 1800}],
        })
    });
    let line = json!({
        "format": 1, "node": "n1", "start": start, "end": end, "meter": "xcc", "covers": "node", "status": "ok",
        "uptime_ms": (hour + 24) * 3_600_000,
        "attribution": "node", "joules": 4 * KWH, "estimated_joules": 0, "jobs": entries.collect::<Value>(),
        "unallocated_joules": (4 * KWH - jobs.iter().map(|(_, watts)| joules(watts)).sum::<i64>()).max(0),
    });
    let file = format!("records/{}/n1.jsonl", if hour < 0 { "2025-05-31" } else { "2025-06-01" });
    node.write(&file, format!("{}{line}\n", fs::read_to_string(node.path(&file)).unwrap_or_default()));
    configure(node, &format!("EnergyRecordDir={}", node.path("records").display()));
}

/// The job over midnight uses 1 kWh before it and 3 kWh after it. Another job follows.
fn node_with_records(rows: &str) -> Node {
    let node = node_with(rows);
    record(&node, -1, &[(8, [1000, 1000])]);
    record(&node, 0, &[(8, [4000, 2000])]);
    record(&node, 1, &[(9, [2000, 2000])]);
    node
}

#[test]
fn a_job_is_billed_at_its_end_or_split_over_its_time() {
    let node = node_with(OVER_MIDNIGHT);
    let kwh = |flag| [MAY, JUNE].map(|period| total(&node, &format!("{flag} {period}"))["kwh"].as_f64());
    assert_eq!((kwh(""), kwh("--prorate")), ([None, Some(4.0)], [Some(2.0), Some(2.0)]));
    assert_eq!(
        rows(&node, "--prorate --by partition,month", &["partition", "month", "jobs", "kwh"]),
        json!([["gpu", "2025-05", 1, 2.0], ["gpu", "2025-06", 1, 2.0]])
    );
    assert_eq!(total(&node, "--prorate --by job,day")["jobs"], 1);
    assert_eq!(rows(&node, "--by job,day", &["job", "day", "kwh"]), json!([["7_1", "2025-06-01", 4.0]]));
}

#[test]
fn the_bills_of_two_periods_add_up_to_a_resized_jobs_energy() {
    let node = Node::new();
    record(&node, -2, &[(8, [4000, 4000])]);
    let [n1, n2] = ["n1", "n2"].map(|name| node.path(&format!("records/2025-05-31/{name}.jsonl")));
    fs::write(n2, fs::read_to_string(&n1).unwrap().replace("n1", "n2")).unwrap();
    record(&node, -1, &[(8, [500, 500])]);
    record(&node, 0, &[(8, [500, 500])]);
    // Slurm has all 9 kWh, lacks the node that was given up, has nothing, or has it in the first row's extern step.
    for (kwh, extern_kwh, expected) in
        [(9, 0, [8.1, 0.9]), (5, 0, [8.5, 0.5]), (0, 0, [8.5, 0.5]), (0, 9, [8.5, 0.5])]
    {
        let joules = kwh * KWH;
        let step = format!("8.extern|8.extern||a||COMPLETED||||||{}\n", extern_kwh * KWH);
        // The records may have other names for the nodes. In the second zone, a day ends before the change of size.
        for (n, zone, by) in [("n", "UTC0", "day"), ("x", "EAST-1:30", "day"), ("n", "EAST-1:30", "user")] {
            let first =
                format!("8|8|u1|a|p|RESIZING|2025-05-31T22:00:00Z|2025-05-31T22:59:59Z|3599|2|{n}[1-2]|\n");
            let last = format!(
                "8|8|u1|a|p|COMPLETED|2025-05-31T22:59:59Z|2025-06-01T01:00:00Z|7201|1|{n}1|{joules}\n"
            );
            node.write("may", format!("{HEADER}{first}{step}{last}"));
            node.write("june", format!("{HEADER}{last}"));
            let bills = ["may -E", "june -S"].map(|start| {
                let arguments = format!("report {start} 2025-06-01T00:00Z --json --prorate --by {by}");
                Ran::of(sjoule(&node, &arguments).env("TZ", zone)).json()
            });
            assert_eq!(
                bills.each_ref().map(|bill| &bill["total"]["kwh"]),
                expected.map(Value::from).each_ref(),
                "{last} {zone} {by}"
            );
            assert_eq!(bills[0]["reconciliation"]["other_jobs_joules"], 0);
        }
    }
}

#[test]
fn a_resized_job_is_billed_once_wherever_its_rows_are() {
    let first = "8|8|u1|a|p|RESIZING|2025-05-31T00:00:00|2025-05-31T23:59:50|86390|2|n[1-2]|0\n";
    let last = format!("8|8|u1|a|p|COMPLETED|2025-05-31T23:59:50|2025-06-01T00:00:50|60|1|n1|{}\n", 24 * KWH);
    let (node, step) = (node_with(first), format!("8.extern|8.extern||a||COMPLETED||||||{}\n", 24 * KWH));
    node.write("last", format!("{HEADER}{last}"));
    node.write("both", format!("{HEADER}{first}{step}{last}"));
    for files in ["both", "jobs last", "jobs both", "both both", "both last", "both jobs"] {
        let bill = report(&node, &format!("{files} --json")).json();
        assert_eq!((&bill["total"]["kwh"], &bill["complete"]), (&json!(24.0), &json!(true)), "{files}");
    }
    report(&node, "jobs").ended(0, "1 job changed in size, and had not ended in the input (8)");
}

/// The job has four nodes for an hour, two for two hours, and then one for the two hours around midnight.
#[test]
fn sacct_is_asked_for_the_rows_of_a_resized_job_that_are_not_in_the_period() {
    let row = |state, hours: [i64; 2], nodes: u32, kwh| {
        let [start, end] = hours.map(|hour| MIDNIGHT + 3600 * hour);
        format!(
            "8|u1|{state}|{start}|{start}|{end}|{}|{nodes}|{nodes}|n[1-{nodes}]|{}\n",
            end - start,
            kwh * KWH
        )
    };
    let header = "JobID|User|State|Submit|Start|End|ElapsedRaw|NNodes|AllocCPUS|NodeList|ConsumedEnergyRaw\n";
    let rows = [
        row("COMPLETED", [-90, -80], 1, 1),
        row("RESIZING", [-4, -3], 4, 0),
        row("RESIZING", [-3, -1], 2, 0),
        row("COMPLETED", [-1, 1], 1, 100),
    ];
    let node = Node::new();
    node.write("all", header.to_owned() + &rows.concat());
    node.write("made.csv", "n[1-4],1,8766,1\n");
    install_script(&node, "sacct", "case $* in *--jobs=8*) cat all;; *) cat listed;; esac");
    for (period, listed, expected) in [
        (JUNE.to_owned(), 3..4, [100.0, 10.0]),
        (format!("--prorate {JUNE}"), 3..4, [20.0, 1.0]),
        ("--prorate -S 2025-05-31T21:30 -E 2025-06-01".into(), 2..4, [50.0, 4.0]),
        ("--prorate -S 2025-05-31 -E 2025-05-31T21:30".into(), 1..3, [30.0, 5.0]),
    ] {
        node.write("listed", header.to_owned() + &rows[listed].concat());
        let total = report(&node, &format!("{period} --json --embodied made.csv")).json()["total"].take();
        assert_eq!([&total["kwh"], &total["embodied_co2e_kg"]], expected, "{period}");
    }
}

#[test]
fn a_saved_file_does_not_prorate_a_resized_job_that_still_runs() {
    let node = node_with_records(
        "8|8|u1|a|p|RESIZING|2025-05-31T23:00:00|2025-05-31T23:30:00|1800|2|n[1-2]|\n\
         8|8|u1|a|p|RUNNING|2025-05-31T23:30:00|Unknown|3600|1|n1|\n",
    );
    assert_eq!(total(&node, &format!("--prorate {MAY}"))["kwh"], json!(null));
    report(&node, &format!("jobs --prorate {MAY}")).ended(0, "1 job had not ended (8)");
}

#[test]
fn a_job_that_changed_its_size_after_one_file_was_saved_counts_once_or_gets_a_warning() {
    let node = node_with_records("8|8|u1|a|p|RUNNING|2025-05-31T23:00:00|Unknown|4000|1|n1|\n");
    let rows = "8|8|u1|a|p|RESIZING|2025-05-31T23:00:00|2025-06-01T00:30:00|5400|1|n1|\n\
        8|8|u1|a|p|COMPLETED|2025-06-01T00:30:00|2025-06-01T01:00:00|1800|1|n1|14400000\n";
    node.write("later", format!("{HEADER}{rows}"));
    let both = total(&node, "later --prorate");
    assert_eq!([&both["jobs"], &both["missing_jobs"], &both["joules"]], [1, 0, 14_400_000]);
    report(&node, &format!("later --prorate {JUNE}"))
        .ended(0, "1 job began before the period and changed in size (8)");
    node.write(
        "running",
        format!("{HEADER}{}", rows.replace("COMPLETED", "RUNNING").replace("14400000", "")),
    );
    let both = total(&node, "running --prorate");
    assert_eq!([&both["jobs"], &both["missing_jobs"]], [0, 1]);
    // Without records, no bill has a job that still runs.
    configure(&node, "");
    assert_eq!(report(&node, &format!("later --prorate {JUNE} --json")).json()["warnings"], json!([]));
}

#[test]
fn each_row_of_a_resized_job_bears_its_embodied_emissions_in_its_own_time() {
    let header = "JobID|User|State|Start|End|ElapsedRaw|NNodes|AllocCPUS|NodeList|ConsumedEnergyRaw\n";
    let running = "8|u1|RUNNING|2025-05-31T20:00:00|Unknown|18000|2|2|n[1-2]|\n";
    let first = "8|u1|RESIZING|2025-05-31T20:00:00|2025-06-01T03:00:00|25200|2|2|n[1-2]|\n";
    let both = format!("{first}8|u1|COMPLETED|2025-06-01T03:00:00|2025-06-01T04:00:00|3600|1|1|n1|{KWH}\n");
    let node = Node::new();
    node.write("made.csv", "n[1-2],1,8766,1\n");
    for (rows, period, kg) in [(running, MAY, 8.0), (first, MAY, 8.0), (&both, MAY, 8.0), (&both, JUNE, 7.0)]
    {
        node.write("jobs", format!("{header}{rows}"));
        assert_eq!(
            total(&node, &format!("--prorate {period} --embodied made.csv"))["embodied_co2e_kg"],
            kg,
            "{rows}"
        );
    }
    assert_eq!(total(&node, &format!("--prorate {MAY}"))["jobs"], 0);
}

#[test]
fn a_period_includes_its_start_and_not_its_end() {
    let node = node_with(OVER_MIDNIGHT);
    let jobs = |flag| {
        ["-E", "-S"].map(|end| total(&node, &format!("{flag} {end} 2025-06-01T01:00"))["jobs"].clone())
    };
    assert_eq!((jobs(""), jobs("--prorate")), ([json!(0), json!(1)], [json!(1), json!(0)]));
    report(&node, "jobs -S 2025-06-02 -E 2025-06-01").ended(1, "is empty");
    report(&node, "jobs -S 01/06/2025").ended(2, "give a time such as");
    node.write("jobs", "JobID|User|ConsumedEnergyRaw\n1|u1|5\n");
    report(&node, &format!("jobs {MAY}")).ended(1, "jobs: line 2: it is not known when the job ran");
}

#[test]
fn a_runs_energy_is_its_own_else_its_extern_steps_else_its_records() {
    let node = node_with_records(
        "7_1|8|u1|astro|gpu|NODE_FAIL|2025-05-31T23:00:00|2025-06-01T01:00:00|7200|1|n1|\n\
         9|9|u1|astro|gpu|REQUEUED|2025-06-01T01:00:00|2025-06-01T02:00:00|3600|1|n1|\n\
         9.extern|9.extern||astro||COMPLETED|2025-06-01T01:00:00|2025-06-01T02:00:00|3600|1|n1|7200001\n\
         9|9|u1|astro|gpu|COMPLETED|2025-06-01T03:00:00|2025-06-01T04:00:00|3600|1|n1|500\n\
         9.extern|9.extern||astro||COMPLETED|2025-06-01T03:00:00|2025-06-01T04:00:00|3600|1|n1|499\n\
         10|10|u1|astro|gpu|CANCELLED by 0|None|2025-06-01T04:00:00|0|1|None assigned|\n",
    );
    let expected = json!([["7_1", 14_400_000], ["9", 7_200_001], ["9", 500]]);
    assert_eq!(rows(&node, "--by job", &["job", "joules"]), expected);
    assert_eq!(rows(&node, "jobs --by job", &["job", "joules"]), expected, "the file twice");
    report(&node, "jobs jobs").ended(0, "3 records that came before");
}

#[test]
fn a_job_that_ran_in_one_export_and_has_ended_in_the_next_is_billed_once() {
    let running = "7_1|8|u1|astro|gpu|RUNNING|2025-05-31T23:00:00|Unknown|5400|1|n1|\n";
    let node = node_with_records(running);
    assert_eq!(total(&node, &format!("--prorate {MAY}"))["kwh"], 1.0);
    let saved_early = node_with_records(&running.replace("5400", "600"));
    assert_eq!(total(&saved_early, "--prorate -E 2025-05-31T23:30")["kwh"], 0.5);
    assert_eq!(total(&node, JUNE)["missing_jobs"], 0);
    report(&node_with(running), &format!("jobs --prorate {MAY}")).ended(0, "1 job had not ended (7_1)");
    node.write("later", format!("{HEADER}{OVER_MIDNIGHT}"));
    let both = total(&node, "later --prorate");
    assert_eq!([&both["jobs"], &both["missing_jobs"], &both["joules"]], [1, 0, 14_400_000]);
}

#[test]
fn rates_over_time_follow_the_records_and_else_an_even_split() {
    let prices = "time,price\n2025-05-31T23:00Z,0.1\n2025-05-31T23:30Z,0.1\n2025-06-01T00:00Z,-0.2\n2025-06-01T00:30Z,1\n";
    for (node, may, june) in
        [(node_with(OVER_MIDNIGHT), 0.3, 1.2), (node_with_records(OVER_MIDNIGHT), 0.15, 0.9)]
    {
        node.write("prices.csv", prices);
        let cost = |flags: &str| {
            total(&node, &format!("--pue 1.5 --price prices.csv {flags}"))["cost"].as_f64().unwrap()
        };
        assert_eq!([MAY, JUNE].map(|period| cost(&format!("--prorate {period}"))), [may, june]);
        assert!((cost(JUNE) - (may + june)).abs() < 1e-9);

        node.write("prices.csv", prices.replace("-0.2", ""));
        assert_eq!(cost(&format!("--prorate {MAY}")), may);
        let failed = report(&node, &format!("jobs --price prices.csv {JUNE}"));
        failed.ended(1, "job 7_1: prices.csv has no price from 2025-06-01 00:00 UTC to 2025-06-01 00:30 UTC");
    }
}

#[test]
fn the_sites_rates_are_the_defaults() {
    let node = node_with(OVER_MIDNIGHT);
    node.write("/etc/sjoule.conf", "Price=0.5\nCarbonIntensity=100\nPUE=1.5\n");
    let figures = |flags| {
        ["kwh", "facility_kwh", "co2e_kg", "cost"].map(|name| total(&node, flags)[name].as_f64().unwrap())
    };
    assert_eq!(figures(""), [4.0, 6.0, 0.6, 3.0]);
    assert_eq!(figures("--price -0.25 --pue 1"), [4.0, 4.0, 0.4, -1.0]);
    report(&node, "jobs --price 0,28").ended(2, "give a number with a decimal point");
    node.write("/etc/sjoule.conf", "CarbonIntensity=0.38 Price=28 Currency=JPY\n");
    let warning = "the carbon intensity is 0.38 g CO2e per kWh, which is unusual; if it is in kg and not in grams, convert it";
    assert_eq!(report(&node, "jobs --json").json()["warnings"], json!([warning]));
    node.write("prices.csv", "HourUTC,SpotPriceEUR\n2025-05-31T23:00Z,200\n2025-06-01T00:00Z,190\n");
    report(&node, "jobs --price prices.csv --currency EUR")
        .ended(0, "is typically 200 EUR per kWh, which is unusual; if it is for a MWh");
    node.write("/etc/sjoule.conf", "PUE=15%\n");
    report(&node, "jobs").ended(1, "PUE=15% in /etc/sjoule.conf: give a number from 1 to 10");
}

#[test]
fn with_records_the_report_ends_with_a_reconciliation() {
    let node = node_with_records(OVER_MIDNIGHT);
    assert_snapshot!("reconciled", report(&node, &format!("jobs {JUNE} --price 0.3 --pue 1.5")).stdout);
    let json = report(&node, &format!("jobs {JUNE} --prorate --by account --json")).json();
    let figures = ["jobs", "before_period", "other_jobs", "difference", "unallocated", "nodes"];
    let figures = figures.map(|name| json["reconciliation"][format!("{name}_joules")].as_i64().unwrap());
    assert_eq!(figures, [3, 0, 2, 0, 3, 8].map(|kwh| kwh * KWH));
    assert_eq!(json["total"]["estimated_joules"], 3 * KWH / 10);
    assert_eq!(
        (&json["idle_gpus"][0]["account"], &json["idle_gpus"][0]["kwh"]),
        (&json!("astro"), &json!(0.25))
    );
}

#[test]
fn jobs_that_each_paid_for_a_whole_node_get_a_warning() {
    let job = |id, nodes| {
        format!(
            "{id}|{id}|u1|a|p|COMPLETED|2025-06-01T00:00:00|2025-06-01T01:00:00|3600|1|{nodes}|14400000\n"
        )
    };
    let node = node_with(&[job(1, "n1"), job(2, "n[1-2]"), job(3, "n3")].concat());
    report(&node, "jobs").ended(0, "at least 2 jobs ran on a shared node (1, 2)");
    configure(&node, "EnergyAttribution=share");
    assert_eq!(report(&node, "jobs --json").json()["warnings"], json!([]));
    // A login node has no acct_gather.conf.
    install_script(&node, "scontrol", "echo 'EnergyAttribution       = share'");
    assert_eq!(report(&node, "jobs --json --config none/slurm.conf").json()["warnings"], json!([]));
    record(&node, 0, &[(1, [4000, 4000]), (2, [4000, 4000])]);
    report(&node, "jobs --csv").ended(0, "warning: 2 jobs paid for all of a shared node (1, 2)");
}

#[test]
fn in_a_tree_accounts_include_their_sub_accounts() {
    let of = |id: &str, account| OVER_MIDNIGHT.replace("7_1", id).replace("astro", account).replace("n1", id);
    let node = node_with(&[of("1", "astro"), of("2", "closed"), of("3", "biology")].concat());
    install_script(
        &node,
        "sacctmgr",
        r#"printf 'c|root||\nc|root||root\nc|physics|root|\nc|astro|physics|\nc|astro||u1\nc|biology|root|\n'
        case $* in *withdeleted*) echo 'c|closed|astro|'; esac"#,
    );
    assert_eq!(
        rows(&node, "--tree -A Physics --by account", &["account", "parent", "kwh"]),
        json!([["physics", null, 8.0], ["astro", "physics", 8.0], ["closed", "astro", 4.0]])
    );
    assert_eq!(total(&node, "--tree --by account")["kwh"], 12.0);
    report(&node, "jobs --tree -A fysics").ended(1, "there is no account fysics; did you mean physics?");
    report(&node, "jobs -A physics").ended(0, "--tree adds its sub-accounts");
}

#[test]
fn a_statement_stands_alone_and_its_names_stay_text() {
    let node = node_with_records(&OVER_MIDNIGHT.replace("u1", "<script>alert('&')</script>"));
    report(&node, "jobs --prorate -A astro --price 0.3 --html bill.html").ended(0, "Total");
    let page = fs::read_to_string(node.path("bill.html")).unwrap();
    for part in [
        "Account astro",
        "<dd>1.20</dd>",
        "0.3 per kWh",
        "2025-06-01: 3.00 kWh",
        "<td>7_1</td>",
        "&#60;script&#62;",
    ] {
        assert!(page.contains(part), "{part}: {page}");
    }
    for part in ["<script", "http:", "https:", "src=", "href=", "url(", "Unallocated"] {
        assert!(!page.contains(part), "{part}: {page}");
    }
    report(&node, "jobs --html missing/bill.html").ended(1, "cannot write missing/bill.html");
}

#[test]
fn every_publishers_file_gives_the_same_bill() {
    let node = node_with(OVER_MIDNIGHT);
    for (price, intensity) in
        [("plain.csv", "neso.csv"), ("entso-e.csv", "electricity-maps.csv"), ("smard.csv", "rte.xls")]
    {
        for name in [price, intensity] {
            node.write(
                name,
                fs::read(format!("{}/tests/fixtures/rates/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap(),
            );
        }
        let total = total(&node, &format!("--price {price} --carbon-intensity {intensity}"));
        assert_eq!([&total["cost"], &total["co2e_kg"]], [0.16, 1.0], "{price}, {intensity}");
    }
}
