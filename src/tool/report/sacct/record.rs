//! What the cells of one line mean.

use std::borrow::Cow;

use super::layout::{Cells, Column, Layout};
use super::values;
use crate::tool::output::shortened;
use crate::tool::text::decode;

/// One run of a job, or of a step. Text that the input lacks is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record<'a> {
    pub id: Cow<'a, str>,
    pub name: Cow<'a, str>,
    pub user: Cow<'a, str>,
    pub account: Cow<'a, str>,
    pub cluster: Cow<'a, str>,
    pub start: Cow<'a, str>,
    pub seconds: Option<u64>,
    pub nodes: Option<u64>,
    pub joules: Option<u64>,
    /// Whether `joules` has lost digits.
    pub rounded: bool,
}

impl<'a> Record<'a> {
    /// Reads as many `cells` as `layout` has columns. Gives `None` if they hold no job id, like a row of totals.
    pub fn of(cells: &'a Cells, layout: &Layout) -> Result<Option<Self>, String> {
        let cell = |column| layout.place(column).map(|place| decode(cells[place].trim_ascii()));
        let text = |column| cell(column).unwrap_or_default();
        let resource =
            |name| cell(Column::AllocTres).map(|list| values::resource(&list, name).to_owned().into());
        let count = |what: &str, text: Option<Cow<str>>| {
            let text = text.unwrap_or_default();
            values::count(&text)
                .map_err(|_| unreadable(what, &text, "a whole number, without separators or a unit"))
        };

        let id = cell(Column::JobId).unwrap_or_else(|| text(Column::JobIdRaw));
        if !id.starts_with(|first: char| first.is_ascii_digit()) {
            return Ok(None);
        }
        let joules = cell(Column::ConsumedEnergyRaw).or_else(|| cell(Column::ConsumedEnergy));
        let joules = count("energy", joules.or_else(|| resource("energy")))?;
        let nodes = cell(Column::NNodes).or_else(|| cell(Column::AllocNodes)).or_else(|| resource("node"));
        let seconds = match cell(Column::ElapsedRaw) {
            Some(raw) => count("elapsed time", Some(raw))?.map(|count| count.value),
            None => {
                let clock = text(Column::Elapsed);
                values::duration(&clock)
                    .map_err(|_| unreadable("elapsed time", &clock, "[days-]hours:minutes:seconds"))?
            }
        };
        Ok(Some(Self {
            id,
            name: text(Column::JobName),
            user: text(Column::User),
            account: text(Column::Account),
            cluster: text(Column::Cluster),
            start: text(Column::Start),
            seconds,
            nodes: count("number of nodes", nodes)?.map(|count| count.value),
            joules: joules.map(|count| count.value),
            rounded: joules.is_some_and(|count| count.rounded),
        }))
    }

    /// Whether both charge the same energy to the same people.
    pub fn bills_like(&self, other: &Record) -> bool {
        (&*self.id, &*self.user, &*self.account, self.joules)
            == (&*other.id, &*other.user, &*other.account, other.joules)
    }
}

fn unreadable(what: &str, text: &str, wanted: &str) -> String {
    format!("the {what} is \"{}\"; it should be {wanted}", shortened(text, 40))
}
