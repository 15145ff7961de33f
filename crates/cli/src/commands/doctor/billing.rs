//! Checks for billing weights and limits that Slurm accepts, but that do not work or that defeat a budget.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use sjoule_billing::budget::store::{FOLDER, Store};
use sjoule_billing::slurm;
use sjoule_node::config::node_file;
use sjoule_node::config::syntax::Conf;
use sjoule_node::text::first_few;

use crate::child;
use crate::findings::Findings;
use crate::options::site::{Defaults, Key};
use crate::ui::output;

const TIMEOUT: Duration = Duration::from_secs(5);

/// What sacctmgr lists, the fields that name an entry, and its limits on trackable resources.
const QUERIES: [(&[&str], &[&str], &[&str]); 2] = [
    (
        &["association", "WOPLimits"],
        &["Account", "User"],
        &["GrpTRESMins", "GrpTRESRunMins", "GrpTRES", "MaxTRESMins", "MaxTRES"],
    ),
    (
        &["qos"],
        &["Name"],
        &["GrpTRESMins", "GrpTRESRunMins", "GrpTRES", "MaxTRESMins", "MaxTRES", "MaxTRESPU", "MaxTRESPA"],
    ),
];

/// Whether a list such as `CPU=1,Energy=2` has energy in it.
fn names_energy(list: &str) -> bool {
    list.split(',')
        .filter_map(|item| item.split_once('='))
        .any(|(name, _)| name.trim().eq_ignore_ascii_case("energy"))
}

/// Whether the site names a file of budgets, or has enforced one on this host.
pub fn has_budgets() -> bool {
    Store::exists(FOLDER.as_ref())
        || Defaults(node_file::read().unwrap_or_default()).text(Key::Budgets).is_some()
}

pub fn check_weights(slurm: &Conf, findings: &mut Findings) {
    let partitions = slurm.lines().filter(|line| line[0].is("PartitionName"));
    let weighs_energy = partitions.filter(|line| {
        line.iter().any(|setting| setting.is("TRESBillingWeights") && names_energy(&setting.value))
    });
    let lines: Vec<_> = weighs_energy.map(|line| &line[0]).collect();
    if let Some(first) = lines.first() {
        findings.error(
            "billing-weights",
            format_args!(
                "{}: TRESBillingWeights has Energy (partition {}), so Slurm gives those jobs no billing at all",
                first.place,
                first_few(lines.iter().map(|line| &line.value))
            ),
            "remove Energy from the weights, and bill energy with `sjoule report`",
        );
    }
}

/// Asks slurmdbd for limits on energy. Many compute nodes cannot reach it, so a failure gives only a note.
pub fn check_limits(slurm_conf: &Path, has_budgets: bool, findings: &mut Findings) {
    let Some(sacctmgr) = child::find("sacctmgr".as_ref()) else { return };
    let show = |entity: &[&str], fields: &[&str]| {
        let mut command = Command::new(&sacctmgr);
        command.args(["--noheader", "--parsable2", "show"]).args(entity).env("SLURM_CONF", slurm_conf);
        slurm::command::output(command.arg(format!("format={}", fields.join(","))), TIMEOUT)
    };
    let mut limits = Vec::new();
    for (entity, names, fields) in QUERIES {
        let Ok(listing) = show(entity, &[names, fields].concat()) else {
            return output::note(
                "sacctmgr gave no answer, so the limits in Slurm's database were not checked",
            );
        };
        for line in listing.lines() {
            let mut values = line.split('|');
            let name: Vec<_> = values.by_ref().take(names.len()).filter(|name| !name.is_empty()).collect();
            let on_energy = fields.iter().zip(values).filter(|(_, list)| names_energy(list));
            limits.extend(on_energy.map(|(field, _)| format!("{field} of {} {}", entity[0], name.join("/"))));
        }
    }
    if !limits.is_empty() {
        findings.warning(
            "energy-limit",
            format_args!("Slurm accepts a limit on energy, but never enforces it: {}", first_few(limits)),
            "remove it with sacctmgr, as in GrpTRESMins=energy=-1, and use `sjoule budget --enforce`",
        );
    }
    let listing =
        has_budgets.then(|| show(&["qos"], &["Name", "GrpJobs"]).ok()).flatten().unwrap_or_default();
    let limited = listing
        .lines()
        .filter_map(|line| line.split_once('|'))
        .filter(|(_, jobs)| matches!(jobs.parse(), Ok(1_u32..)));
    let names = Vec::from_iter(limited.map(|(name, _)| name));
    if !names.is_empty() {
        findings.warning(
            "budget-qos",
            format_args!("a QOS's own GrpJobs overrides an account's, so a spent budget does not stop the jobs of the QOS {}", first_few(names)),
            "remove GrpJobs from the QOS with sacctmgr, and limit it in another way, such as GrpTRES or MaxJobsPerUser",
        );
    }
}
