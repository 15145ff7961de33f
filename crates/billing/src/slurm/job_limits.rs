//! Reads and sets the `GrpJobs` of a cluster's accounts.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, ensure};

use super::command::{self, USUAL_TIMEOUT};

/// An account's `GrpJobs`, or `None` if it has none.
pub type JobLimit = Option<u32>;

/// What sacctmgr has of one cluster.
#[derive(Default)]
pub struct Associations {
    /// By account.
    pub limits: BTreeMap<String, JobLimit>,
    /// Each user with one of her accounts.
    pub users: Vec<[String; 2]>,
}

impl Associations {
    /// Those that this user may see. Without the name of a `cluster`, they are of all clusters.
    pub fn read(cluster: Option<&str>) -> anyhow::Result<Self> {
        let mut sacctmgr = Command::new("sacctmgr");
        sacctmgr.args([
            "--noheader",
            "--parsable2",
            "show",
            "association",
            "WOPLimits",
            "format=Cluster,Account,User,GrpJobs",
        ]);
        let mut all = Self::default();
        for line in command::output(&mut sacctmgr, USUAL_TIMEOUT)?.lines().filter(|line| line.contains('|')) {
            let unreadable = || format!("cannot read this line of sacctmgr: {line}");
            let [of_cluster, account, user, limit] =
                <[&str; 4]>::try_from(Vec::from_iter(line.split('|'))).ok().with_context(unreadable)?;
            match user {
                _ if cluster.is_some_and(|cluster| !cluster.eq_ignore_ascii_case(of_cluster)) => {}
                "" => {
                    let limit =
                        (!limit.is_empty()).then(|| limit.parse()).transpose().with_context(unreadable)?;
                    all.limits.insert(account.to_lowercase(), limit);
                }
                _ => all.users.push([user.into(), account.to_lowercase()]),
            }
        }
        Ok(all)
    }
}

/// Sets the limit of `account` on `cluster`, and of nothing else.
pub fn set(cluster: &str, account: &str, limit: JobLimit) -> anyhow::Result<()> {
    // sacctmgr reads a list where it finds a comma or a quotation mark, and takes an empty name for all accounts.
    for name in [cluster, account] {
        ensure!(
            !name.trim().is_empty() && !name.contains([',', '"', '\'']),
            "sacctmgr would take \"{name}\" for a list of names"
        );
    }
    let mut sacctmgr = Command::new("sacctmgr");
    sacctmgr.args([
        "--immediate",
        "modify",
        "account",
        "where",
        &format!("name={account}"),
        &format!("cluster={cluster}"),
    ]);
    sacctmgr.args(["set", &format!("GrpJobs={}", limit.map_or(-1, i64::from))]);
    command::output(&mut sacctmgr, USUAL_TIMEOUT).map(drop)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_that_could_mean_several_accounts_is_refused() {
        for name in ["a,b", "", " ", "\"\"", "'a'"] {
            assert!(
                super::set("c", name, Some(0)).unwrap_err().to_string().contains("for a list of names"),
                "{name}"
            );
        }
    }
}
