//! The `Energy` table of a step's profile.

use std::time::Duration;

use sjoule_energy::{Component, Energy, Power, Statement};
use sjoule_node::os;

use super::Host;

#[derive(Default)]
pub struct Profile {
    /// `Some(None)` if Slurm would not make it.
    table: Option<Option<i32>>,
    step: Column,
    /// The components that the first row had: a table's columns cannot change.
    components: Vec<(String, Column)>,
}

/// Turns a running total into whole joules since the row before, without losing the fractions.
#[derive(Default)]
struct Column {
    origin: Energy,
    written: u64,
}

impl Column {
    fn cells(&mut self, total: Energy, power: Option<Power>) -> [u64; 2] {
        let joules = (total - self.origin).whole().saturating_sub(self.written);
        self.written += joules;
        [joules, power.unwrap_or_default().whole()]
    }
}

impl Profile {
    /// `running` is how long the step has run.
    pub fn add_row(&mut self, host: &impl Host, energy: Energy, statement: &Statement, running: Duration) {
        let table = *self.table.get_or_insert_with(|| {
            let at_start = |part: &Component| part.energy - part.power.unwrap_or_default() * running;
            let column =
                |part: &Component| (part.name.clone(), Column { origin: at_start(part), written: 0 });
            self.components = statement.components.iter().map(column).collect();
            let names = self
                .components
                .iter()
                .flat_map(|(name, _)| ["Energy", "Power"].map(|unit| heading(name) + unit));
            host.create_table(
                "Energy",
                &["Energy".into(), "CurrPower".into()].into_iter().chain(names).collect::<Vec<_>>(),
            )
        });
        let Some(table) = table else { return };
        let mut row = self.step.cells(energy, statement.power).to_vec();
        for (name, column) in &mut self.components {
            let part = statement.components.iter().find(|part| part.name == *name);
            row.extend(part.map_or([0, 0], |part| column.cells(part.energy, part.power)));
        }
        host.add_row(table, &mut row, os::wall_seconds(os::now()));
    }
}

/// `CPU`, `Memory` and `GPU0`, in the style of Slurm's own columns. A site's labels stay as they are.
fn heading(component: &str) -> String {
    match component {
        "cpu" => "CPU".into(),
        "memory" => "Memory".into(),
        other => other.strip_prefix("gpu").map_or_else(|| other.into(), |rest| format!("GPU{rest}")),
    }
}
