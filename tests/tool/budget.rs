//! `sjoule budget`, with stand-ins for sacct and sacctmgr. tests/system/cluster/test_budgets.py has real Slurm.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use jiff::{SignedDuration, Timestamp};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::office::{DAY, Job, MAY_1, Site, fields};
use crate::support::{Node, wait_until};
use crate::{Ran, Running, install_script, on_terminal, read_after, sjoule, sjoule_unprivileged};

/// Each account's `GrpJobs` is in a file of its name in `limits`. While there is a file `hold`, a change waits.
const SACCTMGR: &str = r#"case $* in
*ParentName*) printf 'c|root||\nc|physics|root|\nc|astro|physics|\nc|bio|root|\nother|gone|root|\nc|$(x);y|root|\n' ;;
*GrpJobs) for file in limits/*; do echo "c|${file#*/}||$(cat "$file")"; done; echo "other|bio||0"; echo "c|astro|$(id -un)|" ;;
*modify*)
    [ "$6" = cluster=c ] || exit 1
    echo "$5 $8" >> changes
    while [ -e hold ]; do sleep 0.01; done
    echo "${8#*=}" | sed s/-1// > "limits/${5#*=}" ;;
esac"#;
const STOPS: &str = "/var/lib/sjoule/budget-stops.json";

/// In May 2025, astro and bio each used 8 kWh. physics is above astro, and has `GrpJobs=7`.
fn site() -> Site {
    with_slurm(Site::usual())
}

fn with_slurm(site: Site) -> Site {
    let node = &site.node;
    node.write("etc/slurm.conf", "ClusterName=C\n");
    fs::create_dir_all(node.path("/var/lib")).unwrap();
    install_script(node, "sacctmgr", SACCTMGR);
    install_script(node, "sacct", "echo >> calls; cat jobs");
    for (account, limit) in [("root", ""), ("physics", "7"), ("astro", ""), ("bio", ""), ("$(x);y", "")] {
        node.write(&format!("limits/{account}"), limit);
    }
    site
}

fn budgets(site: &Site, rows: &str, more: &str) -> Ran {
    site.node.write("budgets.csv", format!("account,kwh,since,until\n{rows}"));
    site.ran(&format!("budget --file budgets.csv {more}"))
}

fn limits(node: &Node) -> [String; 2] {
    ["physics", "bio"]
        .map(|account| fs::read_to_string(node.path(&format!("limits/{account}"))).unwrap().trim().into())
}

#[test]
fn use_includes_sub_accounts_and_is_prorated_in_one_pass() {
    let site = site();
    let rows = "physics,100,2025-01-01,2025-05-01T01:00\nPhysics,6,2025-05-01T01:00,\nbio,8,2025-01-01,2199-01-01\nbio,1,2199-01-01,\n";
    let found = budgets(&site, rows, "--json --all").json();
    let expected = json!([
        ["physics", 3.0, "ok", false],
        ["physics", 5.0, "low", true],
        ["bio", 8.0, "spent", true],
        ["bio", 0.0, "ok", false]
    ]);
    assert_eq!(fields(&found["budgets"], &["account", "used_kwh", "status", "current"]), expected);
    assert_eq!(
        (fs::read_to_string(site.node.path("calls")).unwrap(), limits(&site.node)),
        ("\n".into(), ["7".into(), "".into()])
    );
    assert_eq!(
        fields(&budgets(&site, rows, "--json -A astro").json()["budgets"], &["kwh"]),
        json!([[100.0], [6.0]])
    );
    assert_eq!(
        site.ran(&format!("report {DAY} -A bio --json")).json()["total"]["kwh"],
        found["budgets"][2]["used_kwh"]
    );
}

#[test]
fn a_budget_runs_out_at_the_rate_of_the_last_two_weeks() {
    let (now, days) = (Timestamp::now(), |days: i64| SignedDuration::from_hours(24 * days));
    let hour = (now.as_second() - MAY_1) / 3600;
    let job =
        |id, hours_ago| Job::new(id, "bio", "COMPLETED", "n9", hour - hours_ago..hour - hours_ago + 14, 2000);
    let site = with_slurm(Site::of(vec![job(1, 1000), job(2, 100)]));
    let standing = |kwh: u32, until: &str| {
        let found = budgets(&site, &format!("bio,{kwh},2025-06-01,{until}"), "--json --all").json();
        fields(&found["budgets"], &["used_kwh", "status", "runs_out"])[0].take()
    };
    // It uses 2 kWh a day. The day may change while the test runs.
    let (found, latest) = (standing(256, ""), Timestamp::now() + SignedDuration::from_secs(2));
    assert!(
        [now, latest]
            .iter()
            .any(|&now| found == json!([56.0, "ok", (now + days(100)).strftime("%F").to_string()])),
        "{found}"
    );
    assert_eq!(standing(256, &(now + days(50)).to_string()), json!([56.0, "ok", null]));
    assert_eq!((&standing(70, "")[1], &standing(71, "")[1]), (&json!("low"), &json!("ok")));
    // It has used only half of this one, but in five days.
    let new = budgets(&site, &format!("bio,56,{},", now - days(5)), "--json --all").json();
    assert_eq!(fields(&new["budgets"], &["used_kwh", "status"]), json!([[28.0, "low"]]));
}

#[test]
fn a_stop_is_lifted_when_its_budget_is_raised_ends_or_is_removed() {
    let site = site();
    for lifting in ["physics,9,2025-01-01,", "physics,5,2025-01-01,2025-06-01", "astro,9,2025-01-01,"] {
        budgets(&site, "physics,5,2025-01-01,\nbio,9,2025-01-01,", "--enforce")
            .ended(0, "stopped physics with GrpJobs=0; it had GrpJobs=7");
        site.ran("budget --file ./limits/../budgets.csv --enforce")
            .ended(0, "Jobs of physics and its sub-accounts wait");
        assert_eq!(limits(&site.node), ["0", ""]);
        budgets(&site, lifting, "--enforce").ended(0, "released physics; it has GrpJobs=7 again");
    }
    assert_eq!(
        fs::read_to_string(site.node.path("changes")).unwrap(),
        "name=physics GrpJobs=0\nname=physics GrpJobs=7\n".repeat(3)
    );
}

#[test]
fn nothing_is_released_on_input_that_is_bad_or_incomplete() {
    let site = site();
    let spent = "physics,5,2025-01-01,\nbio,5,2025-01-01,\n";
    budgets(&site, spent, "--enforce").ended(0, "stopped bio with GrpJobs=0; it had no GrpJobs");
    budgets(&site, "", "--enforce").ended(1, "budgets.csv: it has no budget");
    budgets(&site, "physics,99,soon,", "--enforce").ended(1, "budgets.csv: line 2: since is \"soon\"");
    budgets(&site, &spent.replace("physics", "fysics"), "--enforce")
        .ended(1, "line 2: there is no account fysics; did you mean physics?");
    budgets(&site, "gone,5,2025-01-01,\n", "--enforce").ended(1, "line 2: this cluster has no account gone");
    budgets(&site, "gone,5,2025-01-01,\n", "--enforce").ended(1, "bio stays stopped for its budget in");
    install_script(&site.node, "sacct", "sed '1s/$/|Cluster/; 2,$s/$/|other/' jobs");
    budgets(&site, "physics,99,2025-01-01,", "--enforce")
        .ended(1, "sacct lists the jobs of the cluster other");
    install_script(&site.node, "sacct", "head -n 1 jobs");
    let lower = budgets(&site, spent, "--enforce --json").json();
    assert_eq!(
        fields(&lower["budgets"], &["used_kwh", "status", "stopped"]),
        json!([[8.0, "spent", true], [8.0, "spent", true]])
    );
    install_script(&site.node, "sacct", "cat jobs; exit 1");
    budgets(&site, "physics,99,2025-01-01,", "--enforce").ended(1, "sacct failed");
    fs::set_permissions(site.node.path("budgets.csv"), Permissions::from_mode(0o666)).unwrap();
    site.ran("budget --file budgets.csv --enforce").ended(1, "other users than root may write");
    assert_eq!(limits(&site.node), ["0", "0"]);

    site.ran("budget --release --file other.csv").ended(0, "no stop was lifted");
    site.ran("budget --release").ended(0, "released bio; it has no GrpJobs again");
    assert_eq!(limits(&site.node), ["7", ""]);
}

#[test]
fn a_run_waits_for_the_change_that_a_killed_one_began() {
    let site = site();
    let node = &site.node;
    node.write("budgets.csv", "physics,5,2025-01-01,");
    let hold = node.write("hold", "");
    let start = |arguments| {
        Running(sjoule(node, arguments).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap())
    };
    let mut killed = start("budget --file budgets.csv --enforce");
    wait_until("sacctmgr is asked to stop the account", || node.path("changes").exists());
    killed.signal(Signal::SIGKILL);
    killed.0.wait().unwrap();

    let mut release = start("budget --release");
    read_after(release.0.stderr.as_mut().unwrap(), "waiting for another");
    fs::remove_file(hold).unwrap();
    assert!(release.0.wait().unwrap().success());
    assert_eq!(
        fs::read_to_string(node.path("changes")).unwrap(),
        "name=physics GrpJobs=0\nname=physics GrpJobs=7\n"
    );
    assert_eq!(limits(node), ["7", ""]);
}

#[test]
fn what_would_surprise_the_site_gets_a_note() {
    let site = site();
    budgets(&site, "bio,5,2025-01-01,2025-12-31", "")
        .ended(0, "line 2: a budget ends before its until, so 2025-12-31 is not in it");
    install_script(&site.node, "scontrol", "echo 'AccountingStorageEnforce = associations'");
    budgets(&site, "physics,5,2025-01-01,", "--enforce").ended(0, "warning: Slurm ignores GrpJobs");
    site.node.write("limits/physics", "3");
    budgets(&site, "physics,9,2025-01-01,", "--enforce")
        .ended(0, "that is left alone; before the stop it had GrpJobs=7");
    assert_eq!(limits(&site.node), ["3", ""]);
}

#[test]
fn a_name_is_never_a_command_and_a_refused_change_is_tried_again() {
    let site = site();
    budgets(&site, "$(x);y,0,2025-01-01,", "--enforce").ended(0, "stopped $(x);y with");
    install_script(&site.node, "sacctmgr", &SACCTMGR.replace("cluster=c ", "none "));
    site.ran("budget --release").ended(1, "cannot change $(x);y: sacctmgr failed");
    install_script(&site.node, "sacctmgr", SACCTMGR);
    site.ran("budget --release").ended(0, "released $(x);y");
}

/// The fixture is frozen: every later release must lift its stop.
#[test]
fn the_stops_of_format_1_are_lifted_and_a_damaged_file_changes_nothing() {
    let site = site();
    site.ran("budget --release").ended(0, "no account is stopped");
    assert!(!site.node.path("/var/lib/sjoule").exists());
    let saved = include_str!("../fixtures/budget-stops-1.json");
    site.node.write("limits/physics", "0");
    for (text, cause) in [
        (&saved[..60], "is damaged"),
        (&saved.replace("\"format\": 1", "\"format\": 2"), "from a later release"),
    ] {
        site.node.write(STOPS, text);
        budgets(&site, "bio,1,2025-01-01,", "--enforce").ended(1, cause);
    }
    site.node.write(STOPS, saved);
    site.ran("budget --release").ended(0, "released physics");
    assert_eq!(limits(&site.node), ["7", ""]);
}

#[test]
fn a_user_sees_her_own_budgets_and_why_her_job_waits() {
    let site = site();
    let rows = "physics,5,2025-01-01,2199-01-01\nbio,9,2025-01-01,\nastro,40000,2025-01-01,\nastro,100,2024-01-01,2025-01-01\n";
    budgets(&site, rows, "--enforce").ended(0, "stopped physics");
    site.node.write("/etc/sjoule.conf", format!("Budgets={}", site.node.path("budgets.csv").display()));
    fs::remove_dir_all(site.node.path("records")).unwrap();
    crate::configure(&site.node, "");
    insta::assert_snapshot!("terminal", on_terminal(&site.node, "budget --all"));
    install_script(&site.node, "sacct", "cat jobs");
    let hers: Value = Ran::of(&mut sjoule_unprivileged(&site.node, "budget --json")).json();
    assert_eq!(
        fields(&hers["budgets"], &["account", "stopped"]),
        json!([["physics", true], ["astro", false], ["astro", false]])
    );
}
