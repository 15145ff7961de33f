//! The tree of Slurm's accounts.

use std::collections::HashMap;
use std::process::Command;

use anyhow::{Context, bail};

use super::command::{self, USUAL_TIMEOUT};

/// Slurm keeps the names of accounts in lower case, and so does this.
#[derive(Debug, Default)]
pub struct AccountTree {
    /// The root's parent is empty.
    parents: HashMap<String, String>,
    /// The accounts that the report is limited to, with those below them. It is empty if there is no limit.
    tops: Vec<String>,
}

impl AccountTree {
    /// Asks sacctmgr. Where the clusters' trees differ, that of `cluster` is used. Each of `tops` must exist.
    pub fn read(cluster: Option<&str>, tops: &[String]) -> anyhow::Result<Self> {
        let mut accounts =
            Self { tops: tops.iter().map(|top| top.to_lowercase()).collect(), ..Self::default() };
        // An account that has been deleted still has jobs to bill.
        for options in [&["withdeleted"][..], &[]] {
            accounts.add(&associations(options)?, cluster);
        }
        accounts.tops.iter().try_for_each(|top| accounts.require(top))?;
        Ok(accounts)
    }

    /// Whether this user can see an account `name`, which may have been deleted.
    pub fn has(&self, name: &str) -> bool {
        self.parents.contains_key(name)
    }

    /// The same, with a message.
    pub fn require(&self, name: &str) -> anyhow::Result<()> {
        if self.has(name) {
            return Ok(());
        }
        let near = self.parents.keys().filter(|known| known.len().abs_diff(name.len()) <= 2);
        match near
            .map(|known| (strsim::damerau_levenshtein(known, name), known))
            .min()
            .filter(|&(distance, _)| distance <= 2)
        {
            Some((_, similar)) => bail!("there is no account {name}; did you mean {similar}?"),
            None => bail!("there is no account {name}; `sacctmgr show account` lists those that you may see"),
        }
    }

    fn add(&mut self, listing: &str, cluster: Option<&str>) {
        let rows =
            listing.lines().filter_map(|line| match line.split('|').map(str::trim).collect::<Vec<_>>()[..] {
                [of_cluster, account, parent, ""] => Some((of_cluster, account, parent)),
                _ => None,
            });
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|(of_cluster, ..)| {
            cluster.is_some_and(|cluster| cluster.eq_ignore_ascii_case(of_cluster))
        });
        self.parents.extend(
            rows.into_iter().map(|(_, account, parent)| (account.to_lowercase(), parent.to_lowercase())),
        );
    }

    /// The accounts from the report's top down to `account`. Empty if `account` is not in the report.
    pub fn path(&self, account: &str) -> Vec<String> {
        let mut path = vec![account.to_lowercase()];
        while let Some(parent) = self.parents.get(&path[path.len() - 1]) {
            if parent.is_empty() || path.contains(parent) {
                break;
            }
            path.push(parent.clone());
        }
        if !self.tops.is_empty() {
            path.truncate(path.iter().rposition(|name| self.tops.contains(name)).map_or(0, |top| top + 1));
        }
        path.reverse();
        path
    }
}

fn associations(options: &[&str]) -> anyhow::Result<String> {
    let query =
        ["--noheader", "--parsable2", "show", "association", "format=Cluster,Account,ParentName,User"];
    command::output(Command::new("sacctmgr").args(query).args(options), USUAL_TIMEOUT)
        .context("cannot read the accounts")
}
