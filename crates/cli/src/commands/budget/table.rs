//! The budgets for people: a bar for each, and why jobs wait.

use comfy_table::Color;
use jiff::Timestamp;
use sjoule_billing::budget::{Standing, Status};

use super::Row;
use crate::ui::bill::caveats::Caveats;
use crate::ui::bill::facts;
use crate::ui::bill::figures::ungrouped;
use crate::ui::graph;
use crate::ui::output::{self, cell, known};
use crate::ui::quantity::significant;

const TITLES: [&str; 7] = ["ACCOUNT", ">USED kWh", ">OF", ">", ">STATUS", ">RUNS OUT", ">ENDS"];
const BAR_CELLS: usize = 10;

/// The current budgets come first, and of those the ones that are nearest to their end.
pub fn render(mut rows: Vec<Row>, caveats: &Caveats, now: Timestamp) -> String {
    if rows.is_empty() {
        return "No budget covers those accounts.".into();
    }
    rows.sort_by(|Row { standing: one, .. }, Row { standing: other, .. }| {
        (other.is_current, one.status())
            .cmp(&(one.is_current, other.status()))
            .then(part(other).total_cmp(&part(one)))
    });
    let day = |time| caveats.terms.zone.to_datetime(time).date();
    let row = |Row { standing, is_stopped }: &Row| {
        let Standing { budget, used_kwh, is_too_low, is_current, runs_out, .. } = standing;
        let (status, colour) = match standing.status() {
            _ if budget.since > now => (cell("later"), Color::Grey),
            _ if !is_current => (cell("ended"), Color::Grey),
            _ if *is_stopped => (output::bad("stopped"), Color::Red),
            Status::Spent => (output::bad("spent"), Color::Red),
            Status::Low => (output::doubtful("low"), Color::Yellow),
            Status::Ok => (output::good("ok"), Color::Green),
        };
        [
            cell(&budget.account),
            cell(format!("{}{}", if *is_too_low { "≥" } else { "" }, significant(*used_kwh))),
            cell(budget.kwh),
            cell(graph::gauge(part(standing), BAR_CELLS)).fg(colour),
            status,
            known(runs_out.map(day)),
            known(budget.until.map(day)),
        ]
    };
    let waiting = rows.iter().filter(|row| row.is_stopped).map(|Row { standing, .. }| {
        let (account, until) = (
            &standing.budget.account,
            standing.budget.until.map(|until| format!(", or ends on {}", day(until))),
        );
        let why = match standing.status() {
            Status::Spent => {
                format!("its budget is spent. sjoule lifts its own stop when the budget is raised{}", until.unwrap_or_default())
            }
            _ => "it has GrpJobs=0. Its budget may have been spent by jobs that are not counted here; your site can tell".into(),
        };
        output::paragraph(
            &format!("Jobs of {account} and its sub-accounts wait as AssocGrpJobsLimit, because {why}."),
            2,
        )
    });
    output::sections([
        output::table(&TITLES, rows.iter().map(row)),
        Vec::from_iter(waiting).join("\n"),
        facts::lines(
            [facts::from_records(caveats.totals, caveats.summary, ungrouped), caveats.facts()].concat(),
        ),
    ])
}

fn part(standing: &Standing) -> f64 {
    if standing.budget.kwh > 0.0 { standing.used_kwh / standing.budget.kwh } else { 1.0 }
}
