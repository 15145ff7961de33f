//! A receipt as a page of 80 columns.

use std::cmp::Reverse;

use clap::builder::styling::{AnsiColor, Style};
use jiff::tz::TimeZone;
use sjoule_billing::rates::Rates;
use sjoule_billing::receipt::{GpuUse, NodeUse, Receipt};
use unicode_width::UnicodeWidthStr;

use super::facts::{self, Total};
use super::parts;
use super::text::{self, BOLD, DIM, WARNING, WIDTH, fitted, listed, padded, section, styled, wrapped};
use crate::ui::graph::{self, TIME_COLUMNS};
use crate::ui::quantity::{self, percent};

const BAR_WIDTH: usize = 44;

pub struct Page<'a> {
    pub receipt: &'a Receipt,
    pub rates: &'a Rates,
    pub zone: &'a TimeZone,
    /// How many rows a list may have.
    pub most_rows: usize,
}

impl Page<'_> {
    pub fn render(&self) -> String {
        let sections = [
            self.heading(),
            self.totals(),
            section("Components", self.components()),
            section("Phases", parts::phases(self.receipt, self.most_rows)),
            section("Power", self.graph()),
            section("Tasks", parts::tasks(self.receipt, self.most_rows)),
            section("Steps", parts::steps(self.receipt, self.most_rows)),
            section("Nodes", self.nodes()),
            section("GPUs", self.gpus()),
            text::notes(&self.receipt.notes),
        ];
        Vec::from_iter(sections.iter().flatten().map(|line| line.trim_end())).join("\n")
    }

    fn heading(&self) -> Vec<String> {
        let right = fitted(&facts::owner(self.receipt), 44);
        let left = padded(&facts::title(self.receipt), WIDTH - right.width() - 2);
        let about = fitted(&facts::about(self.receipt, self.zone), WIDTH);
        vec![format!("{}  {right}", styled(BOLD, left)), about, styled(DIM, "─".repeat(WIDTH))]
    }

    fn totals(&self) -> Vec<String> {
        let row = |Total { title, value, remark }| {
            format!(
                "  {title:<10}{}{}",
                styled(BOLD, format!("{value:<21}")),
                styled(DIM, fitted(&remark, 47))
            )
        };
        let mut rows = Vec::from_iter(facts::totals(self.receipt, self.rates).into_iter().map(row));
        if self.rates.price.is_none() && self.rates.carbon_intensity.is_none() {
            rows.push(styled(DIM, "  For CO2e and cost, give --carbon-intensity and --price."));
        }
        rows
    }

    fn components(&self) -> Vec<String> {
        let receipt = self.receipt;
        let parts = facts::components(receipt);
        let largest = parts.iter().map(|&(.., joules)| joules).fold(1, u64::max);
        let row = |(title, colour, joules): (&str, AnsiColor, u64)| {
            let bar = styled(colour.on_default(), graph::bar(joules as f64 / largest as f64, BAR_WIDTH));
            let part = percent(joules as f64 / receipt.joules as f64);
            format!("  {title:<10}{bar}{part:>10}{:>14}", quantity::joules(joules as f64))
        };
        parts.into_iter().map(row).collect()
    }

    fn graph(&self) -> Vec<String> {
        let columns = self.receipt.columns(TIME_COLUMNS);
        let Some(top) = columns.iter().flatten().copied().reduce(f64::max).filter(|&top| top > 0.0) else {
            return Vec::new();
        };
        let graph = graph::over_time(&columns, top, quantity::watts, &self.receipt.drawn_time(), self.zone);
        [parts::phase_names(self.receipt), graph].concat()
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
        let rank = |node: &NodeUse| (facts::remark_on(node).is_empty(), Reverse(node.joules));
        listed(&self.receipt.nodes, self.most_rows, "more node", rank, |node| {
            let (name, meter) = (fitted(&node.name, width), fitted(node.meter.as_deref().unwrap_or("-"), 8));
            let joules = text::joules(node.joules);
            let remark = fitted(&facts::remark_on(node), 66 - 14 - width);
            format!(
                "  {name:width$}  {meter:<8}  {}{joules:>14}",
                styled(WARNING, format!("{remark:0$}", 66 - 14 - width))
            )
        })
    }

    fn gpus(&self) -> Vec<String> {
        let (receipt, width) = (self.receipt, self.name_width());
        let rank = |gpu: &GpuUse| (!gpu.is_mostly_idle(), Reverse(gpu.joules));
        let mut rows = listed(&receipt.gpus, self.most_rows, "more GPU", rank, |gpu| {
            let (node, name, uuid) = (fitted(&gpu.node, width), fitted(&gpu.name, 8), fitted(&gpu.uuid, 13));
            let style = if gpu.is_mostly_idle() { WARNING } else { Style::new() };
            let limit = gpu.limit.watts().map(|watts| format!("  limit {watts} W")).unwrap_or_default();
            let room = usize::saturating_sub(66 - 27, width + limit.len());
            let idle = styled(style, format!("{:>room$}", format!(" idle {}", percent(gpu.idle_part()))));
            format!(
                "  {node:width$}  {name:<8}  {uuid:<13}{limit}{idle}{:>14}",
                quantity::joules(gpu.joules as f64)
            )
        });
        rows.extend(facts::idle_gpus(receipt).iter().flat_map(|idle| wrapped(idle, WARNING)));
        rows
    }
}
