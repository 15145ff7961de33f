//! What `top` draws. It is laid out for 80 by 24, and grows with the terminal.

use std::io;
use std::time::Duration;

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{self, Block, BorderType, Paragraph, Sparkline, Table, Wrap};
use sjoule_energy::{Energy, Moment, RECENT, Summary};
use sjoule_node::text::printable;

use super::history::History;
use super::rows::{self, Clock, Kind, Row};
use crate::ui::{graph, quantity};
use crate::watch;

const NAME_WIDTH: u16 = 10;
const POWER_WIDTH: u16 = 7;
const ENERGY_WIDTH: u16 = 7;
const SINCE_WIDTH: u16 = 6;
/// The graph and its frame get at least this many lines, however long the lists are.
const LOWEST_GRAPH: u16 = 9;

pub struct Screen {
    node: String,
    clock: Clock,
    /// Whether no slurmd runs here, as on a login node.
    pub has_no_slurmd: bool,
    pub interval: Duration,
    summary: Summary,
    /// Why `summary` could not be updated.
    error: Option<String>,
    rows: Vec<Row>,
    history: History,
    scroll: usize,
}

impl Screen {
    pub fn new(node: String, clock: Clock, interval: Duration, summary: Summary) -> Self {
        let rows = rows::of(&summary, &node, &clock);
        Self {
            node,
            clock,
            has_no_slurmd: false,
            interval,
            summary,
            error: None,
            rows,
            history: History::default(),
            scroll: 0,
        }
    }

    pub fn record(&mut self, summary: io::Result<Summary>) {
        self.error = summary.map(|summary| self.summary = summary).err().map(|error| error.to_string());
        self.rows = rows::of(&self.summary, &self.node, &self.clock);
        if self.error.is_some() {
            self.rows.iter_mut().for_each(|row| row.watts = None);
        }
        self.history.record(&self.rows);
    }

    pub fn scroll_by(&mut self, lines: isize) {
        self.scroll = self.scroll.saturating_add_signed(lines);
    }

    pub fn draw(&mut self, frame: &mut Frame, now: Moment) {
        let (parts, work): (Vec<_>, Vec<_>) =
            self.rows[1..].iter().partition(|row| row.kind == Kind::Component);
        let longest = parts.len().max(work.len()).max(1);
        let error = self.error.clone().or_else(|| watch::faults(&self.summary).next());
        let foot_height = if error.is_some() { 2 } else { 1 };
        let room = frame.area().height.saturating_sub(1 + LOWEST_GRAPH + foot_height);
        let list_height = room.min(u16::try_from(longest + 2).unwrap_or(u16::MAX).max(room / 2));
        let [head, graph, lists, foot] =
            Layout::vertical([Length(1), Fill(1), Length(list_height), Length(foot_height)])
                .areas(frame.area());
        self.scroll = self.scroll.min(longest.saturating_sub(usize::from(list_height.saturating_sub(2))));

        frame.render_widget(self.headline(now), head);
        self.draw_graph(frame, graph);
        let (parts_title, work_title) =
            (format!("Components{}", self.since(now)), "Jobs and steps, and since when");
        if parts.is_empty() {
            self.draw_list(frame, lists, work_title, &work, Color::Magenta, now);
        } else {
            let [left, right] = Layout::horizontal([Fill(9), Fill(11)]).areas(lists);
            self.draw_list(frame, left, &parts_title, &parts, Color::Green, now);
            self.draw_list(frame, right, work_title, &work, Color::Magenta, now);
        }
        let footer = match error {
            Some(error) => Paragraph::new(printable(&error).into_owned()).red().wrap(Wrap { trim: true }),
            None if self.has_no_slurmd => {
                Paragraph::new(" q quit   No slurmd runs here. For a job's energy, use `sjoule job ID`.")
                    .dim()
            }
            None => Paragraph::new(" q quit   ↑↓ scroll").dim(),
        };
        frame.render_widget(footer, foot);
    }

    /// From when the node's energy and its components' are counted.
    fn since(&self, now: Moment) -> String {
        self.rows[0].since.map(|time| format!(" since {}", self.clock.brief(time, now))).unwrap_or_default()
    }

    fn headline(&self, now: Moment) -> Line<'_> {
        let Summary { active, read_at, estimated, .. } = &self.summary;
        let node = &self.rows[0];
        let mut line = Line::from(format!(" {}  ", printable(&node.name)).bold());
        line.push_span(watts(node).bold().cyan());
        line.push_span(format!("  {}{}", quantity::joules(node.joules), self.since(now)));
        if *estimated >= Energy::from_whole(1) {
            line.push_span(format!(" ({} estimated)", quantity::joules(estimated.as_f64())));
        }
        line.push_span(match active.as_ref().zip(read_at.map(|at| now.since(at))) {
            Some((active, age)) if age < RECENT => format!("  {active}, read {} s ago", age.as_secs()).dim(),
            Some((active, age)) => format!("  {active}, STALE for {} s", age.as_secs()).red(),
            None => "  no meter works".red(),
        });
        line
    }

    fn draw_graph(&self, frame: &mut Frame, area: Rect) {
        let [axis, plot] =
            Layout::horizontal([Length(POWER_WIDTH + 1), Fill(1)]).areas(framed("").inner(area));
        let samples = self.history.last(&self.rows[0], plot.width.into());
        let top = round_up(samples.iter().flatten().copied().max().unwrap_or(0));
        let span = self.interval.as_secs_f64() * f64::from(plot.width);
        frame.render_widget(framed(&format!("Node power, last {span:.0} s")), area);

        let mut labels = vec![Line::default(); axis.height.into()];
        for (line, watts) in [(labels.len().saturating_sub(1), 0), (0, top)] {
            if let Some(label) = labels.get_mut(line) {
                *label = Line::from(format!("{watts} W ")).right_aligned().dim();
            }
        }
        frame.render_widget(Paragraph::new(labels), axis);
        frame.render_widget(Sparkline::default().data(samples).max(top).cyan(), plot);
    }

    fn draw_list(
        &self,
        frame: &mut Frame,
        area: Rect,
        title: &str,
        rows: &[&Row],
        colour: Color,
        now: Moment,
    ) {
        let inside = framed("").inner(area);
        let first = self.scroll.min(rows.len().saturating_sub(inside.height.into()));
        let shown = &rows[first..rows.len().min(first + usize::from(inside.height))];
        let place = if shown.len() < rows.len() {
            format!(" {} to {} of {} ", first + 1, first + shown.len(), rows.len())
        } else {
            String::new()
        };
        let block = framed(title).title_bottom(Line::from(place).right_aligned());
        if rows.is_empty() {
            return frame.render_widget(Paragraph::new("none is running").dim().block(block), area);
        }
        let longest_name = shown.iter().map(|row| row.label().chars().count()).max().unwrap_or(0);
        let name_width =
            u16::try_from(longest_name).unwrap_or(u16::MAX).min(inside.width / 2).max(NAME_WIDTH);
        // All components are counted from the same time, which the title shows.
        let since_width = if rows[0].kind == Kind::Component { 0 } else { SINCE_WIDTH + 1 };
        let energy_width = ENERGY_WIDTH + since_width;
        let sparkline_width = inside.width.saturating_sub(name_width + POWER_WIDTH + energy_width + 3);
        let sparklines: Vec<_> =
            shown.iter().map(|row| self.history.last(row, sparkline_width.into())).collect();
        // One scale for the list, so that its sparklines can be compared.
        let top = sparklines.iter().flatten().flatten().copied().max().unwrap_or(0);
        let lines = shown.iter().zip(&sparklines).map(|(row, samples)| {
            let since = row.since.map(|time| self.clock.brief(time, now)).unwrap_or_default();
            let mut energy = Line::from(quantity::joules(row.joules)).right_aligned();
            if since_width > 0 {
                energy.push_span(format!("{since:>0$}", usize::from(since_width)).dim());
            }
            widgets::Row::new([
                Line::from(printable(&row.label()).into_owned()),
                Line::from(watts(row)).right_aligned().bold(),
                energy,
                Line::from(graph::sparkline(samples, top)).fg(colour),
            ])
        });
        frame.render_widget(
            Table::new(lines, [name_width, POWER_WIDTH, energy_width, sparkline_width]).block(block),
            area,
        );
    }
}

fn framed(title: &str) -> Block<'static> {
    Block::bordered().border_type(BorderType::Rounded).title(format!(" {title} "))
}

fn watts(row: &Row) -> String {
    row.watts.map_or_else(|| "- W".to_owned(), quantity::watts)
}

/// A round number above `watts`, so that the scale seldom changes.
fn round_up(watts: u64) -> u64 {
    let step = 10_u64.pow(watts.max(10).ilog10()) / 2;
    (watts / step + 1).saturating_mul(step)
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use sjoule_energy::testing::at;
    use sjoule_node::records::BootTime;

    use super::*;
    use crate::samples::busy_node;

    fn drawn(screen: &mut Screen, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen.draw(frame, at(1.0))).unwrap();
        terminal.backend().to_string()
    }

    fn watched_for_a_while() -> Screen {
        let clock = Clock { boot_time: BootTime(1_772_352_720_000), zone: TimeZone::UTC };
        let mut screen = Screen::new("node1".into(), clock, Duration::from_secs(1), busy_node(0));
        (0..60).for_each(|second| screen.record(Ok(busy_node(second))));
        screen
    }

    #[test]
    fn eight_gpus_and_their_jobs_are_legible_at_80_by_24() {
        insta::assert_snapshot!("top", drawn(&mut watched_for_a_while(), 80, 24));
    }

    #[test]
    fn a_list_scrolls_to_its_end_and_no_further() {
        let mut screen = watched_for_a_while();
        screen.scroll_by(1000);
        assert!(drawn(&mut screen, 80, 16).contains(" 8 to 10 of 10 "));
        screen.scroll_by(-1);
        assert!(drawn(&mut screen, 80, 16).contains(" 7 to 9 of 10 "));
    }

    #[test]
    fn power_that_cannot_be_read_is_unknown_at_any_size() {
        let mut screen = watched_for_a_while();
        screen.record(Err(io::Error::other("cannot read the summary")));
        assert!(drawn(&mut screen, 300, 100).contains("node1  - W"));
        for (width, height) in [(1, 0), (1, 1), (5, 30), (200, 3), (30, 12)] {
            assert!(!drawn(&mut screen, width, height).contains("node1  0"));
        }
    }
}
