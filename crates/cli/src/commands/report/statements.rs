//! Gathers the statements in one pass over the jobs, with the previous period, and writes their files.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::Context;
use sjoule_billing::bill::{
    Bill, BillSummary, BillTerms, BilledRun, By, Cluster, Largest, Tallied, Tally, Totals,
};
use sjoule_billing::slurm::sacct::Run;
use sjoule_billing::time::BillingPeriod;
use sjoule_node::text::counted;

use super::statement::{Comparison, HtmlStatement};
use crate::ui::{output, progress};

/// A file's name may have 255 bytes.
const LONGEST_STEM: usize = 200;

/// Whose statements rows of `by` give.
pub fn owner(by: &[By]) -> Option<By> {
    by.iter().copied().find(|by| matches!(by, By::Account | By::User))
}

/// The accounts or the user on whose statements `run` is.
fn owners(run: &Run, owner: By, terms: &BillTerms) -> Vec<String> {
    match &terms.tree {
        Some(tree) if owner == By::Account => tree.path(&run.account),
        _ => vec![owner.text(run).to_owned()],
    }
}

pub struct Statements<'a> {
    terms: &'a BillTerms,
    /// For the statement of the whole report.
    file: Option<&'a Path>,
    /// For those of the owners.
    folder: Option<&'a Path>,
    /// Set with `folder`.
    pub owner: Option<By>,
    /// The rows of an owner's statement.
    by: Vec<By>,
    tallies: BTreeMap<String, Tally>,
}

impl<'a> Statements<'a> {
    /// Makes `folder` at once, so that no long report is wasted.
    pub fn new(
        terms: &'a BillTerms,
        by: &[By],
        file: Option<&'a Path>,
        folder: Option<&'a Path>,
    ) -> anyhow::Result<Self> {
        folder.iter().try_for_each(|path| {
            fs::create_dir_all(path).with_context(|| format!("cannot make {}", path.display()))
        })?;
        let owner = folder.and(owner(by));
        let mut by = Vec::from_iter(by.iter().copied().filter(|&by| Some(by) != owner && by != By::Job));
        if by.is_empty() {
            by.push(if owner == Some(By::User) { By::Account } else { By::User });
        }
        Ok(Self { terms, file, folder, owner, by, tallies: BTreeMap::new() })
    }

    pub fn add(&mut self, billed: &BilledRun) -> anyhow::Result<()> {
        for name in self.owner.into_iter().flat_map(|owner| owners(billed.run, owner, self.terms)) {
            self.tallies
                .entry(name)
                .or_insert_with(|| Tally::new(&self.by, true))
                .add(billed, &mut |_| Ok(()))?;
        }
        Ok(())
    }

    /// `tallied` and `rows` are those of the whole report.
    pub fn write(
        self,
        site: Option<&str>,
        summary: &BillSummary,
        previous: Option<&Previous>,
        tallied: &Tallied,
        rows: Option<&Largest>,
    ) -> anyhow::Result<()> {
        let terms = self.terms;
        let write = |path: &Path, owner: Option<(By, &str)>, tallied: &Tallied, rows: &Largest| {
            let previous = previous.map(|previous| previous.of(owner.map(|(_, name)| name)));
            let page = HtmlStatement { site, terms, summary, owner, tallied, rows, previous }.render()?;
            fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))
        };
        self.file.zip(rows).into_iter().try_for_each(|(path, rows)| write(path, None, tallied, rows))?;
        let Some((folder, owner)) = self.folder.zip(self.owner) else { return Ok(()) };
        let (count, bar) = (self.tallies.len(), progress::bar("statements"));
        for (done, (name, tally)) in self.tallies.into_iter().enumerate() {
            let mut rows = super::largest(terms, &self.by, None);
            let tallied = tally.finish(terms.tree.as_ref(), &mut |row| {
                rows.offer(row);
                Ok(())
            })?;
            rows.trim();
            write(&folder.join(file_name(&name, done)), Some((owner, &name)), &tallied, &rows)?;
            progress::mover(&bar)(done + 1, count);
        }
        drop(bar);
        output::note(format_args!("wrote {} to {}", counted(count, "statement"), folder.display()));
        Ok(())
    }
}

/// A name that stays in its folder, and is different for each `owner`. `number` tells apart those that are cut short.
fn file_name(owner: &str, number: usize) -> String {
    let mut stem = String::new();
    for (at, letter) in owner.char_indices() {
        if letter.is_alphanumeric() || letter == '_' || at > 0 && ".-@".contains(letter) {
            stem.push(letter);
        } else {
            letter.encode_utf8(&mut [0; 4]).bytes().for_each(|byte| _ = write!(stem, "%{byte:02X}"));
        }
        if stem.len() > LONGEST_STEM {
            return format!("{stem}~{number}.html");
        }
    }
    if stem.is_empty() { "(none).html".into() } else { stem + ".html" }
}

/// The bill of the previous period, while the runs are being read.
pub struct Earlier<'a> {
    pub period: BillingPeriod,
    bill: Bill<'a>,
    sums: Sums<'a>,
}

struct Sums<'a> {
    terms: &'a BillTerms,
    owner: Option<By>,
    total: Totals,
    by_owner: BTreeMap<String, Totals>,
}

/// The same, when it is done.
pub struct Previous<'a> {
    period: BillingPeriod,
    summary: BillSummary,
    sums: Sums<'a>,
}

impl<'a> Earlier<'a> {
    /// `None` if the report's period has an open end.
    pub fn new(terms: &'a BillTerms, cluster: &'a Cluster, owner: Option<By>) -> Option<Self> {
        let period = terms.period.previous(&terms.zone)?;
        let sums = Sums { terms, owner, total: Totals::default(), by_owner: BTreeMap::new() };
        Some(Self { period, bill: Bill::to_compare(terms, cluster, period), sums })
    }

    pub fn add(&mut self, run: &Run) -> anyhow::Result<()> {
        self.bill.add(run, &mut |billed| self.sums.add(billed))
    }

    pub fn finish(self) -> anyhow::Result<Previous<'a>> {
        let Self { period, bill, mut sums } = self;
        let summary = bill.finish(&mut |billed| sums.add(billed))?;
        Ok(Previous { period, summary, sums })
    }
}

impl Sums<'_> {
    fn add(&mut self, billed: &BilledRun) -> anyhow::Result<()> {
        self.total.add(billed);
        for name in self.owner.into_iter().flat_map(|owner| owners(billed.run, owner, self.terms)) {
            self.by_owner.entry(name).or_default().add(billed);
        }
        Ok(())
    }
}

impl Previous<'_> {
    fn of(&self, owner: Option<&str>) -> Comparison<'_> {
        let totals = owner.map_or(Some(&self.sums.total), |name| self.sums.by_owner.get(name));
        Comparison { period: self.period, summary: &self.summary, totals }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_name_is_its_owners_and_leaves_no_folder() {
        let names =
            ["astro-2.x", "rené", "../x", "-rf", "a/b c", "a%2F", ""].map(|owner| file_name(owner, 0));
        assert_eq!(
            names,
            ["astro-2.x", "rené", "%2E.%2Fx", "%2Drf", "a%2Fb%20c", "a%252F", "(none)"]
                .map(|stem| format!("{stem}.html"))
        );
        let long = [1, 2].map(|number| file_name(&format!("{}{number}", "/".repeat(300)), number));
        assert!(long[0] != long[1] && long[0].len() < 255);
    }
}
