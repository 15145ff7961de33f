//! What a site's office needs of `sjoule report`: a bill that says what it lacks, overhead, embodied emissions, and a
//! statement for each account.

use std::fs;
use std::ops::Range;

use insta::assert_snapshot;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::Node;
use crate::{Ran, configure, install_script, on_terminal, sjoule, sjoule_unprivileged};

/// 2025-05-01 00:00 UTC. Hours count from it.
pub const MAY_1: i64 = 1_746_057_600;
pub const DAY: &str = "-S 2025-05-01 -E 2025-05-02";
const HEADER: &str = "JobID|JobIDRaw|JobName|User|Account|QOS|State|Start|End|ElapsedRaw|NNodes|AllocCPUS|NodeList|ConsumedEnergyRaw\n";

/// A job on one node. Its GPU idles at 100 W.
pub struct Job {
    pub id: u32,
    pub account: String,
    pub state: &'static str,
    pub node: &'static str,
    pub hours: Range<i64>,
    pub watts: i64,
}

impl Job {
    pub fn new(
        id: u32,
        account: &str,
        state: &'static str,
        node: &'static str,
        hours: Range<i64>,
        watts: i64,
    ) -> Self {
        Self { id, account: account.into(), state, node, hours, watts }
    }

    fn row(&self) -> String {
        let Self { id, account, state, node, hours, watts } = self;
        let (start, end, seconds) =
            (MAY_1 + 3600 * hours.start, MAY_1 + 3600 * hours.end, 3600 * (hours.end - hours.start));
        let (user, qos) = (id % 2, if *id == 1 { "high" } else { "normal" });
        format!(
            "{id}|{id}|solve{}|u{user}|{account}|{qos}|{state}|{start}|{end}|{seconds}|1|32|{node}|{}\n",
            id / 3,
            watts * seconds
        )
    }
}

/// Nodes that idle at 500 W, with their records, and sacct's rows in the file `jobs`.
pub struct Site {
    pub node: Node,
    jobs: Vec<Job>,
}

impl Site {
    /// On 1 May the jobs use 16 kWh, and their two nodes idle for 21 kWh.
    pub fn usual() -> Self {
        Self::of(vec![
            Job::new(1, "astro", "COMPLETED", "n1", 0..2, 3000),
            Job::new(2, "bio", "FAILED", "n2", 0..1, 2000),
            Job::new(3, "astro", "TIMEOUT", "n2", 6..8, 1000),
            Job::new(4, "bio", "COMPLETED", "n1", 12..13, 6000),
        ])
    }

    pub fn of(jobs: Vec<Job>) -> Self {
        let site = Self { node: Node::new(), jobs };
        site.node.write("jobs", HEADER.to_owned() + &String::from_iter(site.jobs.iter().map(Job::row)));
        configure(&site.node, &format!("EnergyRecordDir={}", site.node.path("records").display()));
        ["n1", "n2"].iter().for_each(|name| site.record(name, 0..24, "node"));
        site
    }

    /// Adds a line of the node `name` for each of `hours`. Jobs that share it are each charged all of it.
    pub fn record(&self, name: &str, hours: Range<i64>, covers: &str) {
        for hour in hours {
            let (start, end) = (MAY_1 + 3600 * hour, MAY_1 + 3600 * (hour + 1));
            let jobs =
                Vec::from_iter(self.jobs.iter().filter(|job| job.node == name && job.hours.contains(&hour)));
            let entries = jobs.iter().map(|job| {
                json!({
                    "job": job.id, "start": start, "end": end, "ended": job.hours.end == hour + 1, "joules": 3600 * job.watts,
                    "estimated_joules": 0, "peak_watts": job.watts, "interval": 3600, "watts": [job.watts],
                    "gpus": [{"name": "gpu0", "uuid": "GPU-1", "joules": 360_000, "idle_seconds": 3600}],
                })
            });
            let joules = 3600 * jobs.first().map_or(500, |job| job.watts);
            let line = json!({
                "format": 1, "node": name, "start": start, "end": end, "uptime_ms": (hour + 100) * 3_600_000, "meter": "xcc",
                "covers": covers, "status": "ok", "attribution": "node", "joules": joules, "estimated_joules": 0,
                "unallocated_joules": if jobs.is_empty() { joules } else { 0 }, "jobs": Vec::from_iter(entries),
            });
            let file =
                format!("records/{}/{name}.jsonl", Timestamp::from_second(start).unwrap().strftime("%F"));
            self.node.write(
                &file,
                format!("{}{line}\n", fs::read_to_string(self.node.path(&file)).unwrap_or_default()),
            );
        }
    }

    pub fn ran(&self, arguments: &str) -> Ran {
        Ran::of(sjoule(&self.node, arguments).env("TZ", "UTC0"))
    }

    fn report(&self, arguments: &str) -> Value {
        self.ran(&format!("report --json {arguments}")).json()
    }

    fn page(&self, name: &str) -> String {
        fs::read_to_string(self.node.path(name)).unwrap().replace('\u{202f}', " ")
    }
}

/// The values of `fields` in each of `rows`.
pub fn fields(rows: &Value, fields: &[&str]) -> Value {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| Value::from_iter(fields.iter().map(|field| row[field].clone())))
        .collect()
}

#[test]
fn the_overhead_is_spread_by_energy_and_is_the_same_in_every_bill() {
    let site = Site::usual();
    let figures = ["account", "kwh", "overhead_kwh", "facility_kwh", "cost"];
    let rows = |more: &str| {
        fields(
            &site.report(&format!("{DAY} --overhead --by account --pue 2 --price 0.5 {more}"))["rows"],
            &figures,
        )
    };
    assert_eq!(rows("jobs"), json!([["astro", 8.0, 10.5, 37.0, 18.5], ["bio", 8.0, 10.5, 37.0, 18.5]]));
    let own = fs::read_to_string(site.node.path("jobs")).unwrap();
    site.node.write(
        "own",
        String::from_iter(own.lines().filter(|row| !row.contains("bio")).map(|row| format!("{row}\n"))),
    );
    for input in ["jobs -A astro", "jobs jobs -A astro --prorate", "own"] {
        assert_eq!(rows(input), json!([rows("jobs")[0]]), "{input}");
    }
    let jobs = site.report(&format!("jobs {DAY} --overhead --by job"));
    assert_eq!(fields(&jobs["rows"], &["overhead_kwh"]), json!([[7.875], [2.625], [2.625], [7.875]]));
    site.ran("report jobs --overhead -S 2024-01-01 -E 2024-02-01")
        .ended(1, "they have no energy in this period");
    configure(&site.node, "");
    site.ran("report jobs --overhead").ended(1, "--overhead needs the nodes' records; set EnergyRecordDir");
}

#[test]
fn the_overhead_is_priced_when_the_nodes_were_idle_and_is_borne_by_the_periods_own_jobs() {
    let site = Site::usual();
    let prices =
        String::from_iter((0..24).map(|hour| format!("{},{}\n", MAY_1 + 3600 * hour, u8::from(hour == 20))));
    site.node.write("prices.csv", format!("time,price\n{prices}"));
    assert_eq!(site.report(&format!("jobs {DAY} --overhead --price prices.csv"))["total"]["cost"], 1.0);
    site.node.write("prices.csv", format!("time,price\n{}", prices.replace(",1\n", ",\n")));
    site.ran(&format!("report jobs {DAY} --overhead --price prices.csv"))
        .ended(1, "the overhead: prices.csv has no price from 2025-05-01 20:00");
    // Job 3 runs on at 07:00. By then the nodes have idled for ten hours.
    for rule in ["", "--prorate"] {
        assert_eq!(
            site.report(&format!("jobs -S 2025-05-01 -E 2025-05-01T07:00 --overhead {rule}"))["total"]["overhead_kwh"],
            5.0
        );
    }
}

#[test]
fn a_job_that_the_input_lacks_bears_its_overhead_and_the_bill_says_so() {
    let site = Site::of(vec![
        Job::new(1, "astro", "COMPLETED", "n1", 0..4, 2000),
        Job::new(2, "bio", "COMPLETED", "n2", -30..2, 2000),
    ]);
    site.record("n2", -30..0, "node");
    let rows = fs::read_to_string(site.node.path("jobs")).unwrap();
    site.node.write("own", String::from_iter(rows.split_inclusive('\n').take(2)));
    let [in_site, own] =
        ["jobs -A astro", "own"].map(|input| site.report(&format!("{input} {DAY} --overhead")));
    assert_eq!([&in_site["total"]["overhead_kwh"], &own["total"]["overhead_kwh"]], [2.333_333_333; 2]);
    assert!(
        own["warnings"].to_string().contains("18.67 kWh (88.9%) of the overhead are not billed here"),
        "{own}"
    );

    site.node.write("running", rows.replace("bio|normal|COMPLETED", "bio|normal|RUNNING"));
    assert_eq!(site.report("running -S 2025-05-01 --overhead")["total"]["overhead_kwh"], 21.0);
    site.ran("report jobs -S 2025-05-01T10:00 -E 2025-05-02 --overhead")
        .ended(0, "14.00 kWh (100.0%) of the overhead are not");
    site.node.write("tasks", rows.replace("JobIDRaw", "Other").replace("\n1|", "\n1_1|"));
    site.ran("report tasks --overhead").ended(1, "job 1_1 cannot be found there; add JobIDRaw");
}

#[test]
fn nodes_that_were_not_there_in_the_period_lack_no_records() {
    let site = Site::of(vec![Job::new(1, "astro", "COMPLETED", "n1", -60..4, 2000)]);
    site.record("n1", -60..0, "node");
    site.record("retired", -60..-30, "node");
    site.record("new", 24..30, "node");
    assert_eq!(site.report(&format!("jobs {DAY}"))["warnings"], json!([]));
    site.record("retired", 50..60, "node");
    assert_eq!(
        fields(&site.report(&format!("jobs {DAY}"))["missing_records"], &["node"]),
        json!([["retired"]])
    );
}

#[test]
fn a_node_that_slurm_calls_by_another_name_lacks_no_records() {
    let site = Site::usual();
    let unrecorded = Job::new(9, "bio", "COMPLETED", "n1", 20..21, 1).row();
    site.node.write(
        "jobs",
        (fs::read_to_string(site.node.path("jobs")).unwrap() + &unrecorded).replace("|n1|", "|c1|"),
    );
    assert_eq!(site.report(&format!("jobs {DAY}"))["missing_records"], json!([]));
}

#[test]
fn a_job_that_leaves_its_node_just_after_the_periods_start_bears_no_more_than_that_moment() {
    let site = Site::of(vec![
        Job::new(1, "astro", "TIMEOUT", "n1", 0..10, 4000),
        Job::new(2, "bio", "COMPLETED", "n2", 12..14, 4000),
    ]);
    let rows = fs::read_to_string(site.node.path("jobs")).unwrap();
    site.node.write("jobs", rows.replace(&(MAY_1 + 36_000).to_string(), &(MAY_1 + 35_995).to_string()));
    let overhead =
        site.report("jobs -S 2025-05-01T09:59:57 -E 2025-05-02 --overhead")["total"]["overhead_kwh"]
            .as_f64()
            .unwrap();
    assert!((overhead - 13.0).abs() < 0.01, "{overhead}");
}

#[test]
fn embodied_emissions_go_by_time_and_cpus_and_a_node_without_a_row_is_named() {
    let site = Site::of(vec![
        Job::new(1, "astro", "COMPLETED", "n1", 22..28, 0),
        Job::new(2, "bio", "FAILED", "n2", 0..1, 2000),
    ]);
    let file = site.node.write("made.csv", "nodes,cpus,kg_co2e,years\nn1,64,4383,5\n");
    site.node.write("/etc/sjoule.conf", format!("Embodied={}", file.display()));
    let bill = site.report("jobs --prorate --by account,day --carbon-intensity 100");
    let expected = json!([["astro", 0.1, null], ["astro", 0.2, null], ["bio", null, 0.2]]);
    assert_eq!(fields(&bill["rows"], &["account", "embodied_co2e_kg", "co2e_kg"]), expected);
    assert!(bill["warnings"].to_string().contains("embodied emissions has no row for n2"), "{bill}");
    let kg =
        |rule: &str| site.report(&format!("jobs -S 2025-05-02 {rule}"))["total"]["embodied_co2e_kg"].take();
    assert_eq!([kg(""), kg("--prorate")], [0.3, 0.2]);
    site.node.write("bad.csv", "nodes,cpus,kg_co2e,years\nn1,64,much,5\n");
    site.ran("report jobs --embodied bad.csv").ended(1, "bad.csv: line 2: kg_co2e is \"much\"");
}

#[test]
fn rows_can_be_by_state_qos_and_name() {
    let site = Site::usual();
    let rows = |by: &str| fields(&site.report(&format!("jobs --by {by}"))["rows"], &[by, "kwh"]);
    assert_eq!(rows("state"), json!([["COMPLETED", 12.0], ["FAILED", 2.0], ["TIMEOUT", 2.0]]));
    assert_eq!(rows("qos"), json!([["normal", 10.0], ["high", 6.0]]));
    assert_eq!(rows("name"), json!([["solve0", 8.0], ["solve1", 8.0]]));
    site.node.write("jobs", "JobID|ConsumedEnergyRaw\n1|5\n");
    site.ran("report jobs --by qos").ended(1, "there is no QOS column");
}

#[test]
fn a_bill_names_partial_meters_and_the_nodes_and_days_without_records() {
    let site = Site::of(vec![
        Job::new(1, "astro", "COMPLETED", "n1", 0..2, 3000),
        Job::new(2, "bio", "COMPLETED", "n3", 30..31, 2000),
    ]);
    let whole = site.report(&format!("jobs {DAY}"));
    assert_eq!((&whole["complete"], &whole["warnings"]), (&json!(true), &json!([])));
    assert_eq!(whole["method"], json!({"meters": {"xcc": 2}, "attribution": "node"}));

    site.record("n1", 24..96, "node");
    site.record("n2", 72..96, "node");
    let days = |more: &str| site.report(&format!("jobs -S 2025-04-01 -E 2025-05-05 {more}"));
    let gaps =
        json!([["n2", 172_800, ["2025-05-02 to 2025-05-03"]], ["n3", 345_600, ["2025-05-01 to 2025-05-04"]]]);
    assert_eq!(
        (fields(&days("")["missing_records"], &["node", "seconds", "days"]), &days("")["complete"]),
        (gaps, &json!(false))
    );
    assert_eq!([&days("-A astro")["complete"], &days("-A astro --overhead")["complete"]], [true, false]);
    let warnings = days("--overhead")["warnings"].to_string();
    for part in [
        "the records of n2 lack 2 d, on 2025-05-02 to 2025-05-03 (UTC)",
        "the records start at 2025-05-01 00:00",
    ] {
        assert!(warnings.contains(part), "{warnings}");
    }

    site.record("n2", 24..72, "node");
    site.record("n3", 0..96, "part");
    let partial = days("");
    assert_eq!(
        (&partial["total"]["partial_joules"], &partial["complete"]),
        (&json!(7_200_000), &json!(false))
    );
    let warning =
        "2.00 kWh (25.0%) are from partial meters, which cover only a part of n3; the true energy is higher";
    assert_eq!((&partial["warnings"], &days("-A astro")["warnings"]), (&json!([warning]), &json!([])));
    let savings = site.ran("savings jobs -S 2025-04-01 -E 2025-05-05");
    savings.ended(0, "the idle energy is too low, because the meters cover only a part of n3");
    savings.ended(0, "so the idle energy before that is unknown");
}

#[test]
fn a_user_is_told_of_the_jobs_that_slurm_hides_from_her() {
    let site = Site::usual();
    let warnings = |private: &str, level: &str, jobs: &str| {
        install_script(&site.node, "sacct", &format!("grep -e JobID -e '{jobs}' jobs"));
        let config = format!("echo 'PrivateData = none'; echo 'PrivateData = {private}'");
        install_script(
            &site.node,
            "sacctmgr",
            &format!("case $* in *config) {config};; *) echo \"$(id -un)|{level}\"; esac"),
        );
        Ran::of(sjoule_unprivileged(&site.node, &format!("report {DAY} --json")).env("TZ", "UTC0")).json()["warnings"].to_string()
    };
    assert!(
        warnings("accounts,jobs", "None", "u1").contains("PrivateData=jobs hides other users' jobs from you")
    );
    assert!(warnings("none", "None", "u1").contains("the records have jobs that sacct did not list"));
    assert_eq!([warnings("jobs", "Operator", "u"), warnings("none", "None", "u")], ["[]"; 2]);
}

#[test]
fn each_account_gets_its_own_statement_beside_the_previous_period() {
    let site = Site::of(vec![
        Job::new(101, "astro", "COMPLETED", "n1", -20..-18, 2000),
        Job::new(102, "astro", "COMPLETED", "n1", 0..2, 3000),
        Job::new(203, "../<b>", "COMPLETED", "n2", 0..1, 2000),
        Job::new(204, "../<b>", "COMPLETED", "n2", 3..4, 4_000_000_000),
    ]);
    site.node.write("/etc/sjoule.conf", "Site=\"R&D Centre\" Currency=EUR Price=0.5");
    fs::remove_dir_all(site.node.path("records")).unwrap();
    configure(&site.node, "");
    site.ran(&format!("report jobs {DAY} --by account --html-dir out --html all.html"))
        .ended(0, "wrote 2 statements to out");
    site.ran(&format!("report jobs {DAY} -A astro --html astro.html")).ended(0, "Total");
    let [astro, alone, other, all] =
        ["out/astro.html", "astro.html", "out/%2E.%2F%3Cb%3E.html", "all.html"].map(|name| site.page(name));
    assert_eq!(astro.split_once("<footer>").unwrap().0, alone.split_once("<footer>").unwrap().0);
    let previous = r#"<td>Previous</td><td class="figure">1</td><td class="figure">4.00</td><td class="figure">2.00</td>"#;
    for part in ["R&#38;D Centre", "Account astro", "Cost, EUR", previous, "+50.0%", "<h2>Method</h2>"] {
        assert!(astro.contains(part), "{part}: {astro}");
    }
    assert!(!astro.contains("(204)") && !astro.contains("are incomplete") && !other.contains("<b>"));
    assert!(
        [other, all]
            .iter()
            .all(|page| page.contains("impossible energy (204)") && page.contains("are incomplete"))
    );

    // This file has nothing of the day before, and the prices have nothing of the day before that.
    site.ran("report jobs -S 2025-04-30 -E 2025-05-01 --html april.html").ended(0, "Total");
    assert!(site.page("april.html").contains("No job that ended in that time was found"));
    site.node.write("prices.csv", "day,price\n2025-05-01,0.5\n2025-05-02,0.5\n");
    site.ran(&format!("report jobs {DAY} --price prices.csv --html may.html")).ended(0, "Total");
    assert!(site.page("may.html").contains(&previous.replace("2.00", "–")));
    site.ran("report jobs --by month --html-dir out").ended(2, "add one of them to --by");
}

#[test]
fn the_previous_period_has_a_job_that_ran_through_it_and_says_what_it_lacks() {
    let site = Site::of(vec![Job::new(1, "astro", "COMPLETED", "n1", -24..12, 1000)]);
    site.record("n1", -6..0, "node");
    install_script(&site.node, "sacct", "cat jobs");
    let page = |more: &str| {
        site.ran(&format!("report {DAY} --prorate --html may.html {more}")).ended(0, "Total");
        site.page("may.html")
    };
    let previous = r#"<td>Previous</td><td class="figure">1</td><td class="figure">24.00</td>"#;
    assert!(
        page("").contains(previous) && !page("").contains("Some of its energy is unknown"),
        "{}",
        page("")
    );
    assert!(page("--overhead").contains("Some of its energy is unknown"));
}

#[test]
fn a_running_job_is_incomplete_if_its_records_have_a_gap() {
    let site = Site::of(vec![
        Job::new(1, "astro", "RUNNING", "n1", 0..72, 1000),
        Job::new(2, "bio", "RUNNING", "n2", 0..72, 1000),
    ]);
    let rows = fs::read_to_string(site.node.path("jobs")).unwrap();
    site.node.write("jobs", rows.replace("|259200000\n", "|\n"));
    site.record("n1", 24..72, "node");
    site.record("n2", 48..72, "node");
    let bill = |account| site.report(&format!("jobs -S 2025-05-01 -E 2025-05-04 --prorate -A {account}"));
    assert_eq!([&bill("astro")["complete"], &bill("bio")["complete"]], [true, false]);
}

#[test]
fn in_a_tree_a_statement_includes_the_sub_accounts() {
    let site = Site::usual();
    install_script(
        &site.node,
        "sacctmgr",
        r"printf 'c|root||\nc|physics|root|\nc|astro|physics|\nc|bio|root|\n'",
    );
    site.ran("report jobs --tree --by account --html-dir out").ended(0, "wrote 4 statements");
    for (account, kwh) in [("root", "16.00"), ("physics", "8.00"), ("astro", "8.00")] {
        assert!(
            site.page(&format!("out/{account}.html")).contains(&format!("<dt>kWh</dt><dd>{kwh}</dd>")),
            "{account}"
        );
    }
}

#[test]
fn every_table_of_a_statement_has_its_others_its_total_and_grouped_digits() {
    let job = |id: u32| {
        Job::new(
            id,
            &format!("p{id}"),
            "COMPLETED",
            ["n1", "n2"][id as usize % 2],
            i64::from(id / 2)..i64::from(id / 2 + 1),
            900_000,
        )
    };
    let site = Site::of((0..30).map(job).collect());
    site.ran("report jobs --by account --html all.html --max-watts 1000000").ended(0, "Total");
    let page = site.page("all.html");
    let idle = page.split_once("left idle").unwrap().1.split_once("</table>").unwrap().0;
    assert!(
        idle.contains("<td>20 others</td>") && idle.contains("<td>Total</td>") && idle.contains(">3.00<"),
        "{idle}"
    );
    assert!(
        page.contains(r#"<td>All nodes</td><td class="figure">27 009.00</td>"#) && !page.contains("27000"),
        "{page}"
    );
}

#[test]
fn a_report_with_every_column_fits_a_terminal() {
    let site = Site::usual();
    site.node.write("made.csv", "n1,64,4383,5\n");
    let options =
        "--overhead --embodied made.csv --pue 1.3 --price 0.28 --currency EUR --carbon-intensity 230";
    assert_snapshot!(
        "terminal",
        on_terminal(&site.node, &format!("report jobs {DAY} --by account,state {options}"))
    );
}
