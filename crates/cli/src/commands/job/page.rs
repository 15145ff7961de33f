//! A receipt as a page of 80 columns. `output::print` takes the colours out where they are not wanted.

use std::fmt::Display;

use clap::builder::styling::{AnsiColor, Style};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use sjoule_billing::rates::{Rate, Rates};
use sjoule_billing::receipt::{GpuUse, NodeUse, Receipt};
use sjoule_billing::run_energy::FigureSource;
use sjoule_node::text::{counted, printable, shortened};

use crate::ui::graph::{self, TIME_COLUMNS};
use crate::ui::output;
use crate::ui::quantity::{self, percent, significant};

pub const WIDTH: usize = 80;
const BAR_WIDTH: usize = 44;
/// Without `--all`, a list has at most this many rows.
const SHORT_LIST: usize = 8;

pub const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const WARNING: Style = AnsiColor::Yellow.on_default();
pub const POWER: Style = AnsiColor::Cyan.on_default();
/// The title and the colour of each component, in the order of `Components::named`.
pub const COMPONENTS: [(&str, AnsiColor); 4] = [
    ("CPU", AnsiColor::Blue),
    ("Memory", AnsiColor::Magenta),
    ("GPU", AnsiColor::Green),
    ("Other", AnsiColor::Cyan),
];

pub struct Page<'a> {
    pub receipt: &'a Receipt,
    pub rates: &'a Rates,
    pub zone: &'a TimeZone,
    /// Whether to list every node and GPU.
    pub all: bool,
}

pub fn styled(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Untrusted text, as at most `width` characters.
pub fn fitted(text: &str, width: usize) -> String {
    shortened(&printable(text), width).into_owned()
}

/// `text` as lines that fit the page, each after two spaces.
pub fn wrapped(text: &str, style: Style) -> Vec<String> {
    output::word_lines(text, WIDTH - 2).iter().map(|line| format!("  {}", styled(style, line))).collect()
}

pub fn notes(notes: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    section("Notes", notes.into_iter().flat_map(|note| wrapped(note.as_ref(), WARNING)).collect())
}

fn section(title: &str, lines: Vec<String>) -> Vec<String> {
    if lines.is_empty() { lines } else { [vec![String::new(), styled(BOLD, title)], lines].concat() }
}

/// "12.4 g", "3.10 kg".
pub fn mass(kg: f64) -> String {
    if kg < 0.9995 { format!("{} g", significant(kg * 1000.0)) } else { format!("{} kg", significant(kg)) }
}

/// With two decimals, or as many as a small amount needs.
pub fn money(amount: f64) -> String {
    if amount != 0.0 && amount.abs() < 0.01 {
        significant(amount).trim_end_matches('0').to_owned()
    } else {
        format!("{amount:.2}")
    }
}

impl Page<'_> {
    pub fn render(&self) -> String {
        let sections = [
            self.heading(),
            self.totals(),
            section("Components", self.components()),
            section("Power", self.graph()),
            section("Nodes", self.nodes()),
            section("GPUs", self.gpus()),
            notes(&self.receipt.notes),
        ];
        Vec::from_iter(sections.iter().flatten().map(|line| line.trim_end())).join("\n")
    }

    fn clock(&self, time: Timestamp, form: &str) -> String {
        time.to_zoned_datetime(self.zone.clone()).strftime(form).to_string()
    }

    fn heading(&self) -> Vec<String> {
        let Receipt { job, name, user, state, start, parts, runs, .. } = self.receipt;
        let right = fitted(&if user.is_empty() { state.clone() } else { format!("{user}, {state}") }, 44);
        let room = WIDTH - right.chars().count();
        let left = fitted(&format!("Job {job}: {name}"), room - 2);
        let mut about = format!(
            "{} on {} from {}",
            quantity::duration(self.receipt.seconds),
            counted(self.receipt.nodes.len(), "node"),
            self.clock(*start, "%F %H:%M %Z")
        );
        if *parts > 1 {
            about += &format!(", in {parts} parts");
        }
        if runs > parts {
            about += &format!(", requeued {}", counted(runs - parts, "time"));
        }
        vec![
            format!("{}{right}", styled(BOLD, format!("{left:room$}"))),
            about,
            styled(DIM, "─".repeat(WIDTH)),
        ]
    }

    /// "1.98 MJ from Slurm, 0.4% of it estimated".
    fn joules_and_their_origin(&self) -> String {
        let Receipt { joules, sources, estimated_joules, unrecorded_joules, caveats, .. } = self.receipt;
        let source = match sources.contains(&FigureSource::Records) {
            false => " from Slurm",
            true if sources.len() > 1 => "",
            true if caveats.is_running => " so far",
            true => " from the records",
        };
        let estimated = match estimated_joules {
            None => String::new(),
            Some(0) if *unrecorded_joules == 0 => ", all of it measured".into(),
            Some(estimated) => format!(", {} of it estimated", percent(*estimated as f64 / *joules as f64)),
        };
        format!("{}{source}{estimated}", quantity::joules(*joules as f64))
    }

    fn totals(&self) -> Vec<String> {
        let receipt = self.receipt;
        let row = |title: &str, value: String, remark: String| {
            format!(
                "  {title:<10}{}{}",
                styled(BOLD, format!("{value:<21}")),
                styled(DIM, fitted(&remark, 47))
            )
        };
        let at_least = if receipt.complete { "" } else { "over " };
        let energy = format!("{at_least}{} kWh", significant(receipt.kwh));
        let mut rows = vec![row("Energy", energy, self.joules_and_their_origin())];
        if let Some((kwh, pue)) = receipt.facility_kwh.zip(self.rates.pue) {
            rows.push(row(
                "Facility",
                format!("{at_least}{} kWh", significant(kwh)),
                format!("at a PUE of {pue}"),
            ));
        }
        let rate = |rate: &Option<Rate>, unit: &str| match rate {
            Some(Rate::Flat(value)) => format!("at {value} {unit}"),
            Some(Rate::Varying { file, .. }) => format!("from {}", file.rsplit('/').next().unwrap_or(file)),
            None => String::new(),
        };
        rows.extend(receipt.co2e_kg.map(|kg| {
            row("CO2e", format!("{at_least}{}", mass(kg)), rate(&self.rates.carbon_intensity, "g per kWh"))
        }));
        rows.extend(receipt.cost.map(|cost| {
            let currency =
                self.rates.currency.as_ref().map(|name| format!(" {}", fitted(name, 8))).unwrap_or_default();
            row("Cost", format!("{at_least}{}{currency}", money(cost)), rate(&self.rates.price, "per kWh"))
        }));
        if let Some(mean) = receipt.mean_watts() {
            let peak =
                receipt.peak_watts.map(|peak| format!(", and {peak} W at the peak")).unwrap_or_default();
            rows.push(row("Power", quantity::watts(mean), format!("on average{peak}")));
        }
        if self.rates.price.is_none() && self.rates.carbon_intensity.is_none() {
            rows.push(styled(DIM, "  For CO2e and cost, give --carbon-intensity and --price."));
        }
        rows
    }

    fn components(&self) -> Vec<String> {
        let receipt = self.receipt;
        let named = COMPONENTS.iter().zip(receipt.components.named());
        let mut parts = Vec::from_iter(
            named.filter_map(|(&(title, colour), (_, joules))| Some((title, colour, joules?))),
        );
        if parts.iter().all(|&(title, ..)| title == "Other") {
            return Vec::new();
        }
        parts.extend((receipt.unrecorded_joules > 0).then_some((
            "Unknown",
            AnsiColor::Yellow,
            receipt.unrecorded_joules,
        )));
        let largest = parts.iter().map(|&(.., joules)| joules).fold(1, u64::max);
        let row = |(title, colour, joules): (&str, AnsiColor, u64)| {
            let bar = styled(colour.on_default(), graph::bar(joules as f64 / largest as f64, BAR_WIDTH));
            let part = percent(joules as f64 / receipt.joules as f64);
            format!("  {title:<10}{bar}{part:>10}{:>14}", quantity::joules(joules as f64))
        };
        parts.into_iter().map(row).collect()
    }

    fn graph(&self) -> Vec<String> {
        let Receipt { start, end, .. } = *self.receipt;
        let columns = self.receipt.columns(TIME_COLUMNS);
        let Some(top) = columns.iter().flatten().copied().reduce(f64::max).filter(|&top| top > 0.0) else {
            return Vec::new();
        };
        graph::over_time(&columns, top, quantity::watts, &(start..end), self.zone)
    }

    /// The rows of `items` in their order. If they are too many, those that `rank` puts first.
    fn listed<T, Rank: Ord>(
        &self,
        items: &[T],
        noun: &str,
        rank: impl Fn(&T) -> Rank,
        row: impl Fn(&T) -> String,
    ) -> Vec<String> {
        let mut shown = Vec::from_iter(0..items.len());
        if !self.all {
            shown.sort_by_key(|&index| rank(&items[index]));
            shown.truncate(SHORT_LIST);
            shown.sort_unstable();
        }
        let hidden = items.len() - shown.len();
        let more =
            (hidden > 0).then(|| styled(DIM, format!("  and {}; --all lists them", counted(hidden, noun))));
        shown.into_iter().map(|index| row(&items[index])).chain(more).collect()
    }

    /// The columns that the longest node's name needs, within bounds.
    fn name_width(&self) -> usize {
        self.receipt.nodes.iter().map(|node| node.name.chars().count()).fold(8, usize::max).min(18)
    }

    fn nodes(&self) -> Vec<String> {
        if self.receipt.nodes.iter().all(|node| node.joules.is_none()) {
            return Vec::new();
        }
        let width = self.name_width();
        let remark = |node: &NodeUse| {
            let estimated = node.estimated_joules as f64 / node.joules.unwrap_or(0) as f64;
            let remarks = [
                (node.missing_seconds > 0)
                    .then(|| format!("{} missing", quantity::duration(node.missing_seconds))),
                node.partial.then(|| "partial meter".into()),
                (node.estimated_joules > 0).then(|| format!("{} estimated", percent(estimated))),
            ];
            Vec::from_iter(remarks.into_iter().flatten()).join(", ")
        };
        let rank = |node: &NodeUse| (remark(node).is_empty(), std::cmp::Reverse(node.joules));
        self.listed(&self.receipt.nodes, "more node", rank, |node| {
            let (name, meter) = (fitted(&node.name, width), fitted(node.meter.as_deref().unwrap_or("-"), 8));
            let joules = node.joules.map_or_else(|| "-".into(), |joules| quantity::joules(joules as f64));
            let remark = fitted(&remark(node), 66 - 14 - width);
            format!(
                "  {name:width$}  {meter:<8}  {}{joules:>14}",
                styled(WARNING, format!("{remark:0$}", 66 - 14 - width))
            )
        })
    }

    fn gpus(&self) -> Vec<String> {
        let (receipt, width) = (self.receipt, self.name_width());
        let rank = |gpu: &GpuUse| (!gpu.is_mostly_idle(), std::cmp::Reverse(gpu.joules));
        let mut rows = self.listed(&receipt.gpus, "more GPU", rank, |gpu| {
            let (node, name, uuid) = (fitted(&gpu.node, width), fitted(&gpu.name, 8), fitted(&gpu.uuid, 13));
            let style = if gpu.is_mostly_idle() { WARNING } else { Style::new() };
            let idle = styled(
                style,
                format!("{:>1$}", format!("idle {}", percent(gpu.idle_part())), 66 - 27 - width),
            );
            format!("  {node:width$}  {name:<8}  {uuid:<13}{idle}{:>14}", quantity::joules(gpu.joules as f64))
        });
        let idle = Vec::from_iter(receipt.gpus.iter().filter(|gpu| gpu.is_mostly_idle()));
        let subject = match idle[..] {
            [] => return rows,
            [gpu] => format!("{} on {} was mostly idle. It", gpu.name, gpu.node),
            _ => format!("{} of {} GPUs were mostly idle. They", idle.len(), receipt.gpus.len()),
        };
        let joules: f64 = idle.iter().map(|gpu| gpu.joules as f64).sum();
        let part = joules / receipt.joules as f64;
        let cost = receipt.cost.map(|cost| format!(", and cost {}", money(cost * part))).unwrap_or_default();
        let used = format!("{subject} used {} of the job's energy{cost}.", percent(part));
        rows.extend(wrapped(&used, WARNING));
        rows
    }
}
