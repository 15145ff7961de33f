//! Checks of slurm.conf and cgroup.conf.

use sjoule_billing::slurm::config::ENFORCING;
use sjoule_node::config::syntax::{Conf, Setting};
use sjoule_node::text::first_few;

use crate::findings::Findings;

pub const ENERGY_TYPE: &str = "AcctGatherEnergyType";
const ENFORCE: &str = "AccountingStorageEnforce";
const USE_SJOULE: &str =
    "set AcctGatherEnergyType=acct_gather_energy/sjoule in slurm.conf, and restart slurmd";

/// "FILE:LINE: Key=Value", or "Key is not set".
fn described(conf: &Conf, key: &str) -> String {
    match conf.get(key) {
        Some(Setting { place, value, .. }) => format!("{place}: {key}={value}"),
        None => format!("{key} is not set"),
    }
}

fn is_off(conf: &Conf, key: &str) -> bool {
    conf.get(key).is_none_or(|setting| setting.items().iter().all(|item| item == "none"))
}

/// The name under which Slurm may find our plugin: `sjoule`, or a stock plugin that it can replace.
pub fn our_name(slurm: &Conf) -> Option<&'static str> {
    ["sjoule", "xcc", "ipmi"].into_iter().find(|name| slurm.lists(ENERGY_TYPE, name))
}

/// Returns [`our_name`].
pub fn check_energy_type(slurm: &Conf, findings: &mut Findings) -> Option<&'static str> {
    let listed = slurm.get(ENERGY_TYPE).map(Setting::items).unwrap_or_default();
    let ours = our_name(slurm);
    let effect = match ours {
        _ if listed.len() > 1 => "lists several plugins, so Slurm adds their energy up again and again",
        _ if is_off(slurm, ENERGY_TYPE) => "so no energy is measured",
        None => "so Slurm does not use sjoule",
        // Slurm makes the file's name from this value, so its case matters.
        Some(name) if !slurm.value(ENERGY_TYPE).is_some_and(|value| value.ends_with(name)) => {
            "but a plugin's name is in lower case"
        }
        Some(_) => return ours,
    };
    let joint = if listed.len() > 1 { " " } else { ", " };
    findings.error(
        "energy-type",
        format_args!("{}{joint}{effect}", described(slurm, ENERGY_TYPE)),
        USE_SJOULE,
    );
    ours
}

/// Checks what Slurm needs in order to ask for energy, and to record it.
pub fn check_accounting(slurm: &Conf, findings: &mut Findings) {
    if is_off(slurm, "JobAcctGatherType") {
        findings.error(
            "job-acct-gather",
            format_args!(
                "{}, so Slurm records no energy for any step",
                described(slurm, "JobAcctGatherType")
            ),
            "set JobAcctGatherType=jobacct_gather/cgroup, or jobacct_gather/linux, in slurm.conf",
        );
    }
    // X11 and RunInJob also turn Contain on.
    if !["contain", "x11", "runinjob"].iter().any(|flag| slurm.lists("PrologFlags", flag)) {
        findings.error(
            "prolog-flags",
            format_args!(
                "{}, so a job's total counts parallel steps twice and can miss its batch step",
                described(slurm, "PrologFlags")
                    + if slurm.get("PrologFlags").is_some() { " lacks Contain" } else { "" }
            ),
            "set PrologFlags=Contain in slurm.conf, beside any flags that it has",
        );
    }
    if let Some(flag) = ["nosteps", "nojobs"].into_iter().find(|flag| slurm.lists(ENFORCE, flag)) {
        findings.error(
            "accounting-enforce",
            format_args!(
                "{} has {flag}, so Slurm drops the message that carries a job's energy",
                described(slurm, ENFORCE)
            ),
            "remove nosteps and nojobs from it",
        );
    }
    if slurm.value("AcctGatherNodeFreq").is_none_or(|seconds| seconds.parse() == Ok(0)) {
        findings.warning(
            "node-freq",
            format_args!(
                "{}, so the watts in `scontrol show node` are never updated",
                described(slurm, "AcctGatherNodeFreq")
            ),
            "set AcctGatherNodeFreq=30 in slurm.conf",
        );
    }
    if is_off(slurm, "AccountingStorageType") {
        findings.warning(
            "accounting-storage",
            format_args!(
                "{}, so no job's energy is kept for sacct",
                described(slurm, "AccountingStorageType")
            ),
            "run slurmdbd, and set AccountingStorageType=accounting_storage/slurmdbd in slurm.conf",
        );
    }
}

/// Warns if Slurm would let the jobs of a stopped account run.
pub fn check_limits_are_enforced(slurm: &Conf, findings: &mut Findings) {
    if !ENFORCING.iter().any(|flag| slurm.lists(ENFORCE, flag)) {
        findings.warning(
            "budget-enforce",
            format_args!("{}, so Slurm ignores the GrpJobs=0 of a spent budget", described(slurm, ENFORCE)),
            "add limits to AccountingStorageEnforce in slurm.conf, and restart slurmctld",
        );
    }
}

/// Warns if jobs can share a node. `default_select` is this Slurm's default `SelectType`.
pub fn check_exclusive(slurm: &Conf, default_select: &str, findings: &mut Findings) {
    let shared = shared_partitions(slurm, default_select);
    if !shared.is_empty() {
        findings.warning(
            "shared-nodes",
            format_args!(
                "jobs can share a node (partition {}), and each is charged all of it",
                first_few(shared)
            ),
            "set EnergyAttribution=share in acct_gather.conf, or OverSubscribe=EXCLUSIVE on the partition",
        );
    }
}

fn shared_partitions<'a>(slurm: &'a Conf, default_select: &str) -> Vec<&'a str> {
    let select = slurm.get("SelectType").and_then(|setting| setting.items().pop());
    let whole_nodes = select.as_deref().unwrap_or(default_select) == "linear";
    let mut shared = Vec::new();
    let mut shares_by_default = !whole_nodes;
    for line in slurm.lines().filter(|line| line[0].is("PartitionName")) {
        let value = |keys: &[&str]| {
            let setting = line.iter().rev().find(|setting| keys.iter().any(|key| setting.is(key)));
            setting.map(|setting| setting.value.to_ascii_lowercase())
        };
        // `Shared` is the old name.
        let shares = match (value(&["OverSubscribe", "Shared"]).as_deref(), value(&["Exclusive"]).as_deref())
        {
            (Some("exclusive"), _) | (_, Some("node" | "topo")) => false,
            (Some("no" | "force:1" | "yes:1"), _) => !whole_nodes,
            (Some(_), _) => true,
            (None, _) => shares_by_default,
        };
        if line[0].value.eq_ignore_ascii_case("DEFAULT") {
            shares_by_default = shares;
        } else if shares {
            shared.push(line[0].value.as_str());
        }
    }
    shared
}

/// Warns if the kernel does not show which GPUs a job holds.
pub fn check_devices_are_confined(slurm: &Conf, cgroup: &Conf, findings: &mut Findings) {
    let is_set = ["yes", "true", "up", "1"].iter().any(|yes| cgroup.lists("ConstrainDevices", yes));
    let cause = match (is_set, slurm.lists("TaskPlugin", "cgroup")) {
        (true, true) => return,
        (true, false) => {
            format!("ConstrainDevices needs task/cgroup, but {}", described(slurm, "TaskPlugin"))
        }
        (false, _) => described(cgroup, "ConstrainDevices"),
    };
    findings.warning(
        "constrain-devices",
        format_args!("{cause}, so a job pays for a GPU only from when one of its processes is seen on it"),
        "set ConstrainDevices=yes in cgroup.conf, and have task/cgroup in slurm.conf's TaskPlugin",
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_shares_nodes_as_its_selector_its_line_and_the_default_line_say() {
        let partitions = "PartitionName=a\nPartitionName=b Shared=FORCE:2\npartitionname=default OverSubscribe=Exclusive\n\
                          PartitionName=c\nPartitionName=d OverSubscribe=NO\n";
        for (select, default, shared) in [
            ("SelectType=select/cons_tres", "linear", &["a", "b", "d"][..]),
            ("SelectType=select/linear", "cons_tres", &["b"]),
            ("", "linear", &["b"]),
        ] {
            let conf = Conf::of_files(
                sjoule_node::config::syntax::Dialect::Sjoule,
                &[("a", &format!("{partitions}{select}"))],
            );
            assert_eq!(shared_partitions(&conf, default), shared);
        }
    }
}
