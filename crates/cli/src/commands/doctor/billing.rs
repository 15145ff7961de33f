//! Checks for billing weights and limits on energy. Slurm accepts them, but they do not work.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use sjoule_billing::slurm;
use sjoule_node::config::syntax::Conf;
use sjoule_node::text::first_few;

use crate::child;
use crate::findings::Findings;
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
pub fn check_limits(slurm_conf: &Path, findings: &mut Findings) {
    let Some(sacctmgr) = child::find("sacctmgr".as_ref()) else { return };
    let mut limits = Vec::new();
    for (entity, names, fields) in QUERIES {
        let mut command = Command::new(&sacctmgr);
        command.args(["--noheader", "--parsable2", "show"]).args(entity).env("SLURM_CONF", slurm_conf);
        command.arg(format!("format={}", [names, fields].concat().join(",")));
        let Ok(listing) = slurm::command::output(&mut command, TIMEOUT) else {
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
            "remove it with sacctmgr, as in GrpTRESMins=energy=-1, and follow budgets with `sjoule report`",
        );
    }
}
