//! The lists of a page that divide a job: its phases, its tasks and its steps.

use std::cmp::Reverse;

use sjoule_billing::receipt::{PartUse, PhaseUse, Receipt};
use unicode_width::UnicodeWidthStr;

use super::text::{self, DIM, POWER, WARNING, WIDTH, left_out, listed, padded, styled, wrapped};
use super::{facts, labels};
use crate::ui::graph::{self, TIME_COLUMNS};
use crate::ui::quantity::{self, percent};

/// A list of phases may be this many times as long as the others.
const MORE_PHASES: usize = 2;

/// A column of figures: its title, and its cell for a phase if that has one.
type Column = (&'static str, fn(&PhaseUse) -> Option<String>);

/// The columns that a page and an HTML table both have, between a phase's name and its energy.
pub const PHASE_COLUMNS: [Column; 5] = [
    ("Time", |phase| (phase.seconds > 0.0).then(|| text::time(phase.seconds))),
    ("Power", |phase| (phase.seconds >= 0.1).then(|| quantity::power(phase.joules as f64 / phase.seconds))),
    ("CPU", |phase| Some(percent(phase.components.cpu? as f64 / phase.joules as f64))),
    ("GPU", |phase| Some(percent(phase.components.gpu? as f64 / phase.joules as f64))),
    ("GPU idle", |phase| phase.idle_part().map(percent)),
];

/// The columns that `texts` need, but at most `most`.
fn width_of(texts: impl Iterator<Item: AsRef<str>>, most: usize) -> usize {
    texts.map(|text| text::fitted(text.as_ref(), most).width()).max().unwrap_or(0)
}

/// A bar for `joules` out of `largest`, after two blanks. A narrow one would say nothing.
fn bar(joules: Option<u64>, largest: u64, width: usize) -> String {
    match width {
        0..6 => " ".repeat(width),
        _ => {
            format!("  {}", styled(POWER, graph::bar(joules.unwrap_or(0) as f64 / largest as f64, width - 2)))
        }
    }
}

/// `most` is the usual limit on the rows of a list.
pub fn phases(receipt: &Receipt, most: usize) -> Vec<String> {
    let phases = &receipt.phases;
    let Some(largest) = phases.iter().map(|phase| phase.joules).max() else { return Vec::new() };
    let columns = PHASE_COLUMNS.into_iter().filter_map(|(title, cell)| {
        let width = width_of(phases.iter().filter_map(cell), WIDTH);
        (width > 0).then_some((title, cell, 2 + width.max(title.len())))
    });
    let columns = Vec::from_iter(columns);
    let room = (WIDTH - 2 - 6 - 9).saturating_sub(columns.iter().map(|&(.., width)| width).sum());
    let name_width = width_of(phases.iter().map(|phase| &phase.name), room);
    let titles = String::from_iter(columns.iter().map(|(title, _, width)| format!("{title:>width$}")));
    let titles = styled(DIM, format!("  {:room$}{:6}{titles}{:>9}", "", "", "Energy"));
    let row = |phase: &PhaseUse| {
        let cells =
            columns.iter().map(|(_, cell, width)| format!("{:>width$}", cell(phase).unwrap_or("-".into())));
        format!(
            "  {}{}{:>6}{}{:>9}",
            padded(&phase.name, name_width),
            bar(Some(phase.joules), largest, room - name_width),
            percent(phase.joules as f64 / receipt.joules as f64),
            String::from_iter(cells),
            text::joules(Some(phase.joules))
        )
    };
    let rows =
        listed(phases, most.saturating_mul(MORE_PHASES), "more phase", |phase| Reverse(phase.joules), row);
    [vec![titles], rows].concat()
}

/// The lines that name the phases along a graph over time.
pub fn phase_names(receipt: &Receipt) -> Vec<String> {
    let stretches = receipt.phase_columns(TIME_COLUMNS);
    let mut ruler = [' '; TIME_COLUMNS];
    for (stretch, _) in &stretches {
        ruler[stretch.clone()].fill('─');
        ruler[stretch.start] = if ruler[..stretch.start].last() > Some(&' ') { '┬' } else { '┌' };
    }
    let mut rows = Vec::<String>::new();
    for label in labels::place(stretches.iter().map(|(stretch, name)| (stretch.start, *name)), TIME_COLUMNS) {
        rows.resize(rows.len().max(label.row + 1), String::new());
        rows[label.row] = padded(&rows[label.row], label.column) + &label.text;
    }
    let ruler = (!stretches.is_empty()).then(|| styled(DIM, String::from_iter(ruler).trim_end()));
    rows.into_iter().rev().chain(ruler).map(|line| format!("{:1$}{line}", "", WIDTH - TIME_COLUMNS)).collect()
}

/// Gives the row of any of `parts`. It has their names if they differ, and their states unless they completed.
fn part_row(parts: &[PartUse]) -> impl Fn(&PartUse) -> String {
    let state =
        |part: &PartUse| if part.state == "COMPLETED" { String::new() } else { format!("  {}", part.state) };
    let has_names = parts.iter().any(|part| part.name != parts[0].name || part.id.contains('.'));
    let name = move |part: &PartUse| if has_names { format!("  {}", part.name) } else { String::new() };
    let id_width = width_of(parts.iter().map(|part| &part.id), 22);
    let state_width = width_of(parts.iter().map(state), 11);
    let room = WIDTH - 2 - id_width - state_width - 13 - 9 - 9;
    let name_width = width_of(parts.iter().map(name), room.min(24));
    let largest = parts.iter().filter_map(|part| part.joules).fold(1, u64::max);
    move |part| {
        format!(
            "  {}{}{}{}{:>13}{:>9}{:>9}",
            padded(&part.id, id_width),
            padded(&name(part), name_width),
            styled(WARNING, padded(&state(part), state_width)),
            bar(part.joules, largest, room - name_width),
            quantity::duration(part.seconds),
            part.mean_watts().map_or("-".into(), quantity::power),
            text::joules(part.joules)
        )
    }
}

/// An array's tasks by their energy. Of more than `most`, those at both ends.
pub fn tasks(Receipt { tasks, .. }: &Receipt, most: usize) -> Vec<String> {
    if tasks.len() <= 1 {
        return Vec::new();
    }
    let row = part_row(tasks);
    let (known, unknown) = tasks.split_at(tasks.partition_point(|task| task.joules.is_some()));
    if tasks.len() <= most {
        return tasks.iter().map(row).collect();
    }
    let (highest, rest) = known.split_at(known.len().min(most / 2));
    let (middle, lowest) = rest.split_at(rest.len().saturating_sub(most / 2));
    let mut rows = Vec::from_iter(highest.iter().map(&row));
    rows.extend(left_out(middle.len(), "more task"));
    rows.extend(lowest.iter().map(&row));
    rows.extend(left_out(unknown.len(), "unmeasured task"));
    let median = known.get(known.len() / 2).map(|task| text::joules(task.joules));
    rows.extend(median.map(|median| styled(DIM, format!("  The median task used {median}."))));
    rows
}

pub fn steps(receipt: &Receipt, most: usize) -> Vec<String> {
    if !facts::has_steps_to_list(receipt) {
        return Vec::new();
    }
    let rows =
        listed(&receipt.steps, most, "more step", |step| Reverse(step.joules), part_row(&receipt.steps));
    [rows, facts::steps_overlap(receipt).map(|note| wrapped(note, DIM)).unwrap_or_default()].concat()
}
