//! Reads the file of budgets.

use std::io::Read;

use anyhow::{bail, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::input::numbers;
use crate::input::table::{Column, Entry, Table};
use crate::input::written::{BadTime, TimeReader};
use crate::time::BillingPeriod;

const COLUMNS: [Column; 4] = [
    Column { titles: &["account", "accounts", "project"], unit: None },
    Column { titles: &["kwh", "budget (kWh)", "kWh budget"], unit: Some("kWh") },
    Column { titles: &["since", "from", "start"], unit: None },
    Column { titles: &["until", "to", "end"], unit: None },
];
/// Far more than the accounts of the largest site, for some years.
const MOST_BUDGETS: usize = 20_000;
const LONGEST_NAME: usize = 255;

#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    pub line: u64,
    /// In lower case, as Slurm keeps it.
    pub account: String,
    pub kwh: f64,
    pub since: Timestamp,
    /// The budget does not include this. `None` if it has no end.
    pub until: Option<Timestamp>,
}

impl Budget {
    pub fn period(&self) -> BillingPeriod {
        BillingPeriod { since: Some(self.since), until: self.until }
    }
}

/// Reads rows of `account,kwh,since,until`. There is at least one, and no two of an account overlap.
pub fn read(input: impl Read, zone: &TimeZone) -> anyhow::Result<Vec<Budget>> {
    let table = Table::read(input, "a file of budgets", &COLUMNS)?;
    ensure!(
        table.entries().count() <= MOST_BUDGETS,
        "it has over {MOST_BUDGETS} budgets; remove those that have ended"
    );
    // A first pass learns whether the day or the month comes first.
    let mut times = TimeReader::default();
    table.entries().for_each(|entry| _ = [2, 3].map(|column| times.read(entry.text(column))));
    let budgets = table.parse(|entry| budget(entry, times, zone))?;
    ensure!(
        !budgets.is_empty(),
        "it has no budget; add a row such as physics,5000,2025-01-01,2026-01-01, or end all stops with `sjoule budget --release`"
    );

    let mut sorted = Vec::from_iter(&budgets);
    sorted.sort_by_key(|budget| (&budget.account, budget.since));
    let overlap =
        |pair: &&[&Budget]| pair[0].account == pair[1].account && pair[0].period().contains(pair[1].since);
    if let Some([one, other]) = sorted.windows(2).find(overlap) {
        let (first, last) = (one.line.min(other.line), one.line.max(other.line));
        bail!("lines {first} and {last} overlap; give {} one budget for each time", one.account);
    }
    Ok(budgets)
}

fn budget(entry: &Entry, mut times: TimeReader, zone: &TimeZone) -> anyhow::Result<Budget> {
    let account = entry.text(0).to_lowercase();
    if account.is_empty() || account.len() > LONGEST_NAME {
        return Err(entry.refusal(0, "it should be the name of one of Slurm's accounts"));
    }
    let kwh = entry.number(1, 0.0, 1e12)?;
    let mut time = |column| match times.read(entry.text(column)) {
        Ok(time) => Ok(time.instants(zone)[0]),
        Err(BadTime::Unreadable) => Err(entry.refusal(column, "it should be a date such as 2025-05-31")),
        Err(BadTime::DayOrMonth) => {
            Err(entry.refusal(column, "the day or the month could come first; write it like 2025-05-31"))
        }
    };
    let (since, until) = (time(2)?, (!numbers::is_missing(entry.text(3))).then(|| time(3)).transpose()?);
    if until.is_some_and(|until| until <= since) {
        return Err(entry.refusal(3, "it should be after since, because a budget does not include its end"));
    }
    Ok(Budget { line: entry.line(), account, kwh, since, until })
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "account,kwh,since,until\nphysics,5000,2025-02-01,2025-07-15\nphysics,1200.5,2025-07-15,\n";

    fn budgets(file: &str) -> Result<Vec<String>, String> {
        let shown = |Budget { account, kwh, since, until, .. }| format!("{account} {kwh} {since} {until:?}");
        Ok(read(file.as_bytes(), &TimeZone::UTC)
            .map_err(|error| format!("{error:#}"))?
            .into_iter()
            .map(shown)
            .collect())
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_typed_or_saved() {
        let expected = [
            "physics 5000 2025-02-01T00:00:00Z Some(2025-07-15T00:00:00Z)",
            "physics 1200.5 2025-07-15T00:00:00Z None",
        ];
        for file in [
            CLEAN,
            CLEAN.split_once('\n').unwrap().1,
            &(CLEAN.replace("until", "until,note").replace("15\n", "15,\"see ticket\n#123\"\n")
                + "Approved on 3 May 2025\n* estimated\n== Notes ==\n---- ----\nSource: (2024) report\n"),
            "Budgets for 2025;;;\r\n;;;\r\nAccount;kWh;From;To\r\nPhysics;5.000;01.02.2025;15.07.2025\r\nPHYSICS;1.200,5;15.07.25;\r\nTotal;6.200,5;;\r\n",
            "note,until,since,Budget (kWh),account\nfirst,7/15/2025,2/1/2025,\"5,000\",physics\n,,7/15/2025,1200.5 kWh,physics\n",
            "account  kwh     since       until\nphysics  5000    2025-02-01  2025-07-15\n# bio  1  2025-01-01\nphysics  1200.5  2025-07-15  -\n",
        ] {
            assert_eq!(budgets(file), Ok(expected.map(String::from).into()), "{file}");
        }
    }

    #[test]
    fn an_account_may_be_called_total() {
        assert_eq!(budgets("total,2.125,2025-01-01,").unwrap(), ["total 2.125 2025-01-01T00:00:00Z None"]);
    }

    #[test]
    fn a_bad_file_gets_its_line_and_cause() {
        for (file, cause) in [
            (&*CLEAN.replace("2025-07-15,\n", "2025-07-14,\n"), "lines 2 and 3 overlap"),
            (&format!("{CLEAN}Physics,1,2030-01-01,2031-01-01\n"), "lines 3 and 4 overlap"),
            (
                &CLEAN.replace("2025-02-01", "2025-08-01"),
                "line 2: until is \"2025-07-15\"; it should be after since",
            ),
            (
                &CLEAN.replace("2025-02-01", "01/02/2025"),
                "line 2: since is \"01/02/2025\"; the day or the month",
            ),
            (&CLEAN.replace("2025-02-01", "45689"), "line 2: since is \"45689\"; it should be a date"),
            (&CLEAN.replace("5000", "5 MWh"), "line 2: kwh is \"5 MWh\"; it should be a number"),
            (&CLEAN.replace("5000", "-5"), "line 2: kwh is \"-5\""),
            (&CLEAN.replace("5000", "5,000"), "line 2: 5 fields where the header has 4"),
            (&format!("{CLEAN},5,2025-01-01,\n"), "line 4: account is \"\""),
            (&format!("{CLEAN}bio\n"), "line 4: kwh is \"\""),
            (&format!("{CLEAN}bio 5 2025-01-01 2026-01-01\n"), "line 4: kwh is \"\""),
            (&format!("{CLEAN}{}", "a,1,2025-01-01,\n".repeat(MOST_BUDGETS)), "it has over 20000 budgets"),
            (
                "account,kwh,since,until\nphysics,50.000,2025-01-01,\n",
                "line 2: kwh is \"50.000\"; its separator",
            ),
            (&CLEAN.replace("15\n", "15,\"big grant\n"), "line 2: a quotation mark is not closed"),
            (&format!("bio,9,2025-01-01,\n{CLEAN}"), "line 1: this row stands above the header"),
            (
                &format!("{CLEAN}kwh,account,since,until\n"),
                "line 4: this header has its columns in another order",
            ),
            (
                &CLEAN.replace("until", "until,Budget (kWh)"),
                "line 1: both \"kwh\" and \"Budget (kWh)\" could be",
            ),
            ("no,account,kwh,since,until\n#12,bio,9,2025-01-01,\n", "line 2: it begins with #"),
            (&format!("{CLEAN}bio;Ann Lee;900;2025-01-01\n"), "line 4: kwh is \"\""),
            (&format!("{CLEAN}bio;900 kWh;2025-01-01;\n"), "line 4: kwh is \"\""),
            (&format!("{CLEAN}bio 900kWh 2025-01-01\n"), "line 4: kwh is \"\""),
            (
                "account,since,until,kwh,note\nbio,2025-01-01,,50,500\n",
                "line 2: kwh is \"50\"; three digits follow",
            ),
            ("account  kwh  since  until\nbio  9  2026-01-01\n", "line 2: a cell is missing"),
            ("\"account,kwh,since,until\"\n\n\n\"bio,x,2025-01-01,\"\n", "line 4: kwh is \"x\""),
            ("account,kwh,since,until\n", "it has no budget"),
            (&format!("{CLEAN}bio ~500 2025-01-01 2030-01-01\n"), "line 4: kwh is \"\""),
            (&format!("{CLEAN}bio : 500 kWh from 2025-01-01\n"), "line 4: kwh is \"\""),
            ("account,kwh,since\nbio,9,2025-01-01\n", "line 1: the header has no column until"),
            ("", "it is empty"),
        ] {
            let error = budgets(file).unwrap_err();
            assert!(error.starts_with(cause), "{file}: {error}");
        }
    }
}
