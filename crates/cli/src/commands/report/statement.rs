//! A statement for a project: one HTML file with no script, that loads nothing else.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write};
use std::path::Path;

use jiff::civil::Date;
use jiff::{SignedDuration, Timestamp};

use super::Arguments;
use super::bill::Details;
use super::groups::{By, Label};
use super::sum::Amounts;
use super::summary::{Summary, Terms, decimals};
use super::table::{Largest, MOST_IDLE_OWNERS};
use crate::tool::output::{counted, printable, shortened};
use crate::tool::rates::Rate;
use crate::tool::written::shown;

const STYLE: &str = include_str!("statement.css");
/// In the order of [`Figures::in_order`](super::summary::Figures::in_order).
const TITLES: [&str; 4] = ["kWh", "Facility kWh", "kg CO₂e", "Cost"];
const LONGEST_NAME: usize = 48;
const LONGEST_UNBROKEN_NAME: usize = 16;

/// Text that a browser shows and never obeys.
struct Text<T>(T);

impl<T: AsRef<str>> Display for Text<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        printable(self.0.as_ref()).chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(out, "&#{};", u32::from(character)),
            _ => out.write_char(character),
        })
    }
}

pub struct Statement<'a> {
    pub arguments: &'a Arguments,
    pub terms: &'a Terms<'a>,
    pub summary: &'a Summary,
    pub details: &'a Details,
    /// The rows of `--by`, trimmed.
    pub rows: &'a Largest,
}

impl Display for Statement<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let subject = self.subject();
        write!(
            out,
            "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>Energy statement: {subject}</title>\n<style>\n{STYLE}</style>\n</head>\n<body>\n\
             <header><h1>Energy statement</h1><p class=\"subject\">{subject}</p><p>{}</p></header>\n",
            Text(capitalised(&self.terms.period_in_words())),
            subject = Text(&subject),
        )?;
        self.totals(out)?;
        self.rates(out)?;
        self.chart(out)?;
        if !self.terms.by.contains(&By::Job) {
            let names: Vec<_> = self.terms.by.iter().map(|by| by.name()).collect();
            self.table(out, &format!("By {}", names.join(" and ")), &Label::all(self.terms.by), self.rows)?;
        }
        self.table(out, "Largest jobs", &Label::all(&[By::Job]), &self.details.largest_jobs)?;
        self.idle_gpus(out)?;
        self.reconciliation(out)?;
        self.notes(out)?;
        let made = shown(Timestamp::now().round(jiff::Unit::Minute).unwrap_or_default(), &self.terms.zone);
        writeln!(
            out,
            "<footer>Made on {made} by sjoule {}.</footer>\n</body>\n</html>",
            env!("CARGO_PKG_VERSION")
        )
    }
}

impl Statement<'_> {
    fn subject(&self) -> String {
        let Arguments { user, account, tree, .. } = self.arguments;
        let listed = |noun: &str, names: &[String], more: &str| {
            let plural = if names.len() > 1 { "s" } else { "" };
            (!names.is_empty()).then(|| format!("{noun}{plural} {}{more}", names.join(", ")))
        };
        let parts = [
            listed("Account", account, if *tree { ", with sub-accounts" } else { "" }),
            listed("User", user, ""),
        ];
        parts
            .into_iter()
            .flatten()
            .reduce(|one, other| format!("{one} · {other}"))
            .unwrap_or_else(|| "All accounts".to_owned())
    }

    /// Each figure of `amounts` that has a rate, with as many decimals as the total has.
    fn figures(&self, amounts: Option<&Amounts>) -> Vec<String> {
        let total = self.terms.figures(&self.summary.total).in_order();
        let figures = amounts.map(|amounts| self.terms.figures_of(amounts)).unwrap_or_default().in_order();
        let text = |at: usize| {
            figures[at].map_or("–".to_owned(), |figure| grouped(figure, decimals(total[at].unwrap_or(0.0))))
        };
        self.terms.shown_figures().into_iter().map(text).collect()
    }

    fn titles(&self) -> impl Iterator<Item = String> {
        self.terms.shown_figures().into_iter().map(|at| match (TITLES[at], &self.arguments.currency) {
            ("Cost", Some(currency)) => format!("Cost, {}", Text(currency)),
            (title, _) => title.to_owned(),
        })
    }

    fn totals(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let total = &self.summary.total;
        write!(
            out,
            "<dl class=\"totals\"><div><dt>Jobs</dt><dd>{}</dd></div>",
            grouped(total.jobs.into(), 0)
        )?;
        for (title, figure) in self.titles().zip(self.figures(total.joules().map(|_| &total.amounts))) {
            write!(out, "<div><dt>{title}</dt><dd>{figure}</dd></div>")?;
        }
        writeln!(out, "</dl>")
    }

    fn rates(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (rates, total) = (self.terms.rates, self.terms.figures(&self.summary.total));
        let kwh = total.facility_kwh.or(total.kwh).filter(|&kwh| kwh > 0.0);
        let described = |rate: &Option<Rate>, amount: Option<f64>, unit: &str| match rate.as_ref()? {
            Rate::Flat(rate) => Some(format!("{rate} {unit}")),
            Rate::Varying { file, .. } => {
                // The project has no use for the site's folders.
                let file = Path::new(file).file_name().unwrap_or_default().to_string_lossy();
                let mean = amount.zip(kwh).map(|(amount, kwh)| amount / kwh);
                let mean = mean.map(|mean| {
                    format!(", on average {mean:.*} {unit}", decimals(mean) + usize::from(mean.abs() < 1.0))
                });
                Some(format!("by the time of use, from {file}{}", mean.unwrap_or_default()))
            }
        };
        let facts = [
            ("Price", described(&rates.price, total.cost, "per kWh")),
            (
                "Carbon intensity",
                described(&rates.carbon_intensity, total.co2e_kg.map(|kg| kg * 1000.0), "g CO₂e per kWh"),
            ),
            (
                "PUE",
                rates.pue.map(|pue| {
                    format!("{pue}, for cooling and power supply; cost and CO₂e are of the facility kWh")
                }),
            ),
        ];
        let facts = facts.into_iter().filter_map(|(name, fact)| Some((name, fact?)));
        write!(out, "<dl class=\"rates\">")?;
        for (name, fact) in facts.chain(self.summary.told_by_records()) {
            write!(out, "<dt>{name}</dt><dd>{}</dd>", Text(fact))?;
        }
        writeln!(out, "</dl>")
    }

    fn chart(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (days, period) = (&self.details.days, self.terms.period);
        let (Some((&first, _)), Some((&last, _))) = (days.first_key_value(), days.last_key_value()) else {
            return Ok(());
        };
        let day = |time| self.terms.zone.to_datetime(time).date();
        let first = period.since.map_or(first, day);
        let last = period.until.map_or(last, |until| day(until - SignedDuration::from_secs(1)));
        let kwh = days
            .iter()
            .map(|(&day, amounts)| (day, self.terms.figures_of(amounts).kwh.unwrap_or(0.0)))
            .collect();
        let when = if self.terms.prorate { "day" } else { "the day on which each job ended" };
        writeln!(out, "<section><h2>kWh by {when}</h2>\n{}</section>", Chart { first, last, kwh })
    }

    fn table(
        &self,
        out: &mut fmt::Formatter,
        heading: &str,
        labels: &[Label],
        rows: &Largest,
    ) -> fmt::Result {
        if rows.rows().next().is_none() {
            return Ok(());
        }
        let is_of_jobs = labels.contains(&Label::JobName);
        let is_shown = |at: &usize| rows.rows().any(|row| !row.labels[*at].is_empty());
        let columns: Vec<usize> = (0..labels.len()).filter(|at| *at == 0 || is_shown(at)).collect();
        let names: Vec<_> = columns.iter().map(|&at| capitalised(labels[at].name())).collect();
        open_table(
            out,
            heading,
            &names,
            (!is_of_jobs).then(|| "Jobs".to_owned()).into_iter().chain(self.titles()),
        )?;
        let figures = |sum: &super::sum::Sum| {
            let jobs = (!is_of_jobs).then(|| grouped(sum.jobs.into(), 0));
            jobs.into_iter().chain(self.figures(sum.joules().map(|_| &sum.amounts))).collect::<Vec<_>>()
        };
        for row in rows.rows() {
            let names: Vec<_> = columns.iter().map(|&at| row.indented(labels, at, "\u{2003}")).collect();
            write_row(out, "", &names, &figures(&row.sum))?;
        }
        let alone = |name: String| [vec![name], vec![String::new(); columns.len() - 1]].concat();
        if let Some((count, sum)) = rows.others() {
            write_row(out, "", &alone(counted(grouped(count as f64, 0), "other")), &figures(sum))?;
        }
        write_row(out, " class=\"total\"", &alone("Total".to_owned()), &figures(&self.summary.total))?;
        writeln!(out, "</tbody></table></section>")
    }

    fn idle_gpus(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.summary.idle_gpus.is_empty() {
            return Ok(());
        }
        open_table(
            out,
            "Of that, GPUs that jobs held and left idle",
            &[capitalised(self.terms.owner.name())],
            self.titles(),
        )?;
        for (owner, amounts) in self.summary.idle_gpus.iter().take(MOST_IDLE_OWNERS) {
            write_row(out, "", &[owner], &self.figures(Some(amounts)))?;
        }
        writeln!(out, "</tbody></table></section>")
    }

    /// A project's statement does not show the rest of the cluster.
    fn reconciliation(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let is_whole_cluster = self.arguments.user.is_empty() && self.arguments.account.is_empty();
        let Some(reconciliation) = self.summary.reconciliation.as_ref().filter(|_| is_whole_cluster) else {
            return Ok(());
        };
        open_table(out, "Reconciliation with the nodes' meters", &["Energy"], ["kWh", "Part"])?;
        let lines = reconciliation.lines();
        for (index, line) in lines.iter().enumerate() {
            write_row(
                out,
                if index + 1 == lines.len() { " class=\"total\"" } else { "" },
                &line[..1],
                &line[1..],
            )?;
        }
        writeln!(out, "</tbody></table></section>")
    }

    fn notes(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let apart = self.summary.counted_apart().into_iter().map(|line| format!("not summed: {line}"));
        let notes: Vec<_> = apart.chain(self.summary.warnings()).collect();
        if notes.is_empty() {
            return Ok(());
        }
        write!(out, "<section><h2>Notes</h2><ul>")?;
        notes.iter().try_for_each(|note| write!(out, "<li>{}.</li>", Text(capitalised(note))))?;
        writeln!(out, "</ul></section>")
    }
}

fn open_table(
    out: &mut fmt::Formatter,
    heading: &str,
    names: &[impl Display],
    figures: impl IntoIterator<Item = impl Display>,
) -> fmt::Result {
    write!(out, "<section><h2>{heading}</h2>\n<table><thead><tr>")?;
    names.iter().try_for_each(|name| write!(out, "<th>{name}</th>"))?;
    figures.into_iter().try_for_each(|title| write!(out, "<th class=\"figure\">{title}</th>"))?;
    writeln!(out, "</tr></thead><tbody>")
}

fn write_row(
    out: &mut fmt::Formatter,
    attributes: &str,
    names: &[impl AsRef<str>],
    figures: &[String],
) -> fmt::Result {
    write!(out, "<tr{attributes}>")?;
    for name in names.iter().map(|name| shortened(name.as_ref(), LONGEST_NAME)) {
        let class = if name.chars().count() > LONGEST_UNBROKEN_NAME { " class=\"long\"" } else { "" };
        write!(out, "<td{class}>{}</td>", Text(name))?;
    }
    figures.iter().try_for_each(|figure| write!(out, "<td class=\"figure\">{figure}</td>"))?;
    writeln!(out, "</tr>")
}

/// A bar for each day, as SVG.
struct Chart {
    first: Date,
    last: Date,
    kwh: BTreeMap<Date, f64>,
}

impl Display for Chart {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        const LEFT: f64 = 56.0;
        const WIDTH: f64 = 644.0;
        const TOP: f64 = 10.0;
        const HEIGHT: f64 = 150.0;
        const WIDEST_BAR: f64 = 48.0;
        const MOST_LABELS: i64 = 8;
        let number = |day: Date| day.duration_since(self.first).as_hours() / 24;
        let count = number(self.last).max(0) + 1;
        let pitch = WIDTH / count as f64;
        let middle = |number: i64| LEFT + pitch * (number as f64 + 0.5);
        let most = self.kwh.values().copied().fold(1e-6, f64::max);
        // The grid's lines are 1, 2 or 5 times a power of ten apart.
        let power = 10_f64.powf((most / 4.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0].into_iter().find(|times| times * power * 4.0 >= most).unwrap_or(10.0) * power;
        let lines = (most / step).ceil();
        let y = |kwh: f64| TOP + HEIGHT * (1.0 - kwh / (lines * step));

        writeln!(out, "<svg viewBox=\"0 0 720 186\" role=\"img\" aria-label=\"kWh for each day\">")?;
        for kwh in (0..=lines as u32).map(|line| f64::from(line) * step) {
            let (y, label) = (y(kwh), grouped(kwh, (-step.log10().floor()).max(0.0) as usize));
            write!(out, "<line x1=\"{LEFT}\" x2=\"{}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>", LEFT + WIDTH)?;
            writeln!(
                out,
                "<text x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{label}</text>",
                LEFT - 6.0,
                y + 4.0
            )?;
        }
        let width = (pitch * 0.8).clamp(0.5, WIDEST_BAR);
        for (&day, &kwh) in &self.kwh {
            let (x, y, label) = (middle(number(day)) - width / 2.0, y(kwh), grouped(kwh, decimals(most)));
            write!(
                out,
                "<rect x=\"{x:.2}\" y=\"{y:.1}\" width=\"{width:.2}\" height=\"{:.1}\">",
                TOP + HEIGHT - y
            )?;
            writeln!(out, "<title>{day}: {label} kWh</title></rect>")?;
        }
        let form = if self.first.year() == self.last.year() { "%-d %b" } else { "%F" };
        for number in (0..count).step_by(((count + MOST_LABELS - 1) / MOST_LABELS) as usize) {
            let day = self.first.saturating_add(SignedDuration::from_hours(24 * number)).strftime(form);
            writeln!(
                out,
                "<text x=\"{:.1}\" y=\"{}\" text-anchor=\"middle\">{day}</text>",
                middle(number),
                TOP + HEIGHT + 18.0
            )?;
        }
        write!(out, "</svg>")
    }
}

/// "12 345.67", with a narrow space, which means the same in every country.
fn grouped(figure: f64, decimals: usize) -> String {
    let mut text = format!("{:.decimals$}", figure.abs());
    let whole = text.find('.').unwrap_or(text.len());
    (1..whole).rev().skip(2).step_by(3).for_each(|at| text.insert(at, '\u{202f}'));
    if figure < 0.0 { format!("−{text}") } else { text }
}

fn capitalised(text: &str) -> String {
    let mut characters = text.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_stand_apart() {
        let shown = [(999.0, 0), (1000.0, 0), (-1_234_567.891, 2)]
            .map(|(figure, decimals)| grouped(figure, decimals));
        assert_eq!(shown.map(|text| text.replace('\u{202f}', " ")), ["999", "1 000", "−1 234 567.89"]);
    }
}
