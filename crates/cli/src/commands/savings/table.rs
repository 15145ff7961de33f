//! The savings for people: a ranking, and for each kind its largest cases and what to do.

use comfy_table::Color;
use sjoule_billing::bill::{Largest, Sum};
use sjoule_billing::savings::{Kind, Saving};
use sjoule_node::text::{counted, printable, shortened};

use super::{Found, advice, known};
use crate::ui::bill::caveats::Caveats;
use crate::ui::bill::facts;
use crate::ui::bill::figures::{Figures, ungrouped};
use crate::ui::bill::rows::{Names, is_filled};
use crate::ui::graph;
use crate::ui::output::{self, bold, cell};
use crate::ui::quantity::percent;

const BAR_CELLS: usize = 12;
const LONGEST_NAME: usize = 14;

pub fn render(found: &Found) -> String {
    let Caveats { terms, totals, summary, .. } = found.caveats;
    let figures = Figures::plain(&terms.rates);
    let kinds = found.savings.iter().filter(|saving| saving.sum.jobs > 0).flat_map(|saving| {
        let advice =
            advice::of(saving.kind, found).into_iter().map(|line| output::paragraph(&format!("→ {line}"), 2));
        [
            format!("{}\n{}", heading(saving), cases(saving.kind, &saving.largest, &saving.sum, figures)),
            Vec::from_iter(advice).join("\n"),
        ]
    });
    let period = vec![("Period", facts::period(terms, terms.period))];
    let unknown =
        found.unknown.iter().map(|(kind, why)| ("Left out", format!("{}, because {why}", kind.name())));
    let closing = [
        facts::lines(
            [period, terms.rates.described(), facts::from_records(totals, summary, ungrouped)].concat(),
        ),
        facts::lines(unknown.chain(found.caveats.facts())),
    ];
    output::sections(
        [ranking(found, figures)].into_iter().chain(kinds).chain(to_tune(found, figures)).chain(closing),
    )
}

fn ranking(found: &Found, figures: Figures) -> String {
    let mut total = Sum::default();
    found.savings.iter().for_each(|saving| total += saving.sum);
    let part = |sum: &Sum, all: u64| sum.amounts.joules as f64 / all.max(1) as f64;
    let row = |name: &str, sum: &Sum| {
        [
            vec![cell(name)],
            figures.cells(&known(sum), &total),
            vec![cell(percent(part(sum, found.all_joules())))],
        ]
        .concat()
    };
    let rows = found
        .savings
        .iter()
        .map(|saving| row(saving.kind.name(), &saving.sum))
        .chain([bold(row("Total", &total))]);
    let most = found.savings.first().map_or(0, |saving| saving.sum.amounts.joules);
    let bars = found
        .savings
        .iter()
        .map(|saving| cell(graph::bar(part(&saving.sum, most), BAR_CELLS).trim_end()).fg(Color::Cyan));
    output::table_with_bars(
        &Vec::from_iter(["KIND"].into_iter().chain(figures.titles()).chain([">OF ALL"])),
        rows.collect(),
        bars,
    )
}

fn heading(Saving { kind, sum, .. }: &Saving) -> String {
    let what = match kind {
        Kind::IdleNodes => format!("what {} used and no job was charged", counted(sum.jobs, "node")),
        Kind::IdleGpus => {
            format!("what the GPUs of {} used while they did no work", counted(sum.jobs, "job"))
        }
        Kind::FailedJobs => format!("all that {} used, which did not complete", counted(sum.jobs, "job")),
    };
    output::paragraph(&format!("{}: {what}", kind.name()), 2)
}

fn to_tune(Found { busy_gpus, .. }: &Found, figures: Figures) -> Vec<String> {
    let Some(first) = busy_gpus.rows().next() else { return Vec::new() };
    let heading = output::paragraph("Worth tuning: the jobs whose GPUs used the most for their work", 2);
    let table = cases(Kind::IdleGpus, busy_gpus, &first.sum, figures);
    vec![format!("{heading}\n{table}"), output::paragraph(&format!("→ {}", advice::TUNE), 2)]
}

fn cases(kind: Kind, largest: &Largest, total: &Sum, figures: Figures) -> String {
    let labels = kind.labels();
    // The JSON has all labels. These are enough to find a job, and fit a terminal.
    let names = Names::new(largest, labels.len(), |at| {
        labels[at] != "account"
            && (labels[at] != "state" || kind == Kind::FailedJobs)
            && is_filled(largest, at)
    });
    let named = names.rows(ungrouped, |case, at| {
        let most = if labels[at] == "name" { LONGEST_NAME } else { usize::MAX };
        shortened(&printable(&case.labels[at]), most).into_owned()
    });
    let rows = named
        .into_iter()
        .map(|(names, sum)| Vec::from_iter(names.iter().map(cell).chain(figures.cells(sum, total))));
    let titles = Vec::from_iter(names.columns.iter().map(|&at| labels[at].to_uppercase()));
    output::table(&Vec::from_iter(titles.iter().map(String::as_str).chain(figures.titles())), rows)
}
