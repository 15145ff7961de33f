//! What the header of a rate file says: who published it, and which columns hold the times and the values.

use anyhow::{bail, ensure};
use jiff::tz::TimeZone;

use super::Kind;
use super::sheet::{Sheet, is_time};
use super::units::{factor, words};
use crate::input::numbers;
use crate::input::written::{TimeReader, time_of_day};

/// The EU's rules since 1996, written out so that a host needs no database of zones.
const CENTRAL_EUROPE: &str = "CET-1CEST,M3.5.0,M10.5.0/3";
const ZONES_IN_TITLES: [(&str, &str); 5] = [
    ("utc", "UTC0"),
    ("gmt", "UTC0"),
    ("cet", CENTRAL_EUROPE),
    ("eet", "EET-2EEST,M3.5.0/3,M10.5.0/4"),
    ("wet", "WET0WEST,M3.5.0/1,M10.5.0"),
];
const WORDS_FOR_END: [&str; 6] = ["end", "to", "until", "bis", "ende", "fin"];

/// A publisher whose files need rules of their own, such as a time zone that the header does not give.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Publisher {
    EntsoE,
    Neso,
    Octopus,
    Rte,
    Smard,
    Other,
}

pub struct Columns {
    pub publisher: Publisher,
    /// A date and time, a date, or a range of two times.
    pub start: usize,
    /// The time of day, where `start` holds only the date.
    pub clock: Option<usize>,
    pub end: Option<usize>,
    /// ENTSO-E lists the prices of several auctions, and numbers them.
    pub sequence: Option<usize>,
    pub value: usize,
    /// Turns a value into a price for a kWh, or into grams for a kWh.
    pub factor: f64,
    /// The zone that the publisher or the header gives to times that have none.
    pub zone: Option<TimeZone>,
}

impl Columns {
    /// `wanted` is the COLUMN of `FILE:COLUMN`.
    pub fn of(sheet: &Sheet, kind: Kind, wanted: Option<&str>) -> anyhow::Result<Self> {
        let titles: Vec<String> =
            (0..sheet.header.cells.len()).map(|at| plain(sheet.header.cell(at))).collect();
        let title = |column: usize| titles.get(column).map_or("", String::as_str);
        let first = &sheet.first_row;
        let is_end = |column| words(title(column)).any(|word| WORDS_FOR_END.contains(&word));
        let (ends, starts): (Vec<_>, Vec<_>) =
            first.filled().filter(|(_, cell)| is_time(cell)).partition(|&(column, _)| is_end(column));
        // Of several times, take one that has a zone, else one that has a time of day.
        let start = starts.iter().min_by_key(|&&(column, cell)| {
            let has_offset = TimeReader::default().read(cell).is_ok_and(|time| time.offset.is_some());
            (!cell.contains(':'), !has_offset, !title(column).contains("utc"))
        });
        let Some(&(start, cell)) = start else {
            bail!("line {}: no column has the time at which a row starts", sheet.header.line)
        };
        let clocks = first.filled().filter(|&(column, cell)| time_of_day(cell).is_some() && !is_end(column));
        let clock = clocks.map(|(column, _)| column).next().filter(|_| !cell.contains(':'));
        let in_utc = |column| title(column).contains("utc");
        let end = ends
            .iter()
            .map(|&(column, _)| column)
            .find(|&end| clock.is_none() && in_utc(end) == in_utc(start));

        let publisher = Publisher::of(&titles, title(start));
        let time_titles = format!("{} {}", title(start), clock.map_or("", title));
        let others = (0..titles.len()).filter(|&column| {
            let cell = first.cell(column);
            !title(column).is_empty() && !is_time(cell) && time_of_day(cell).is_none()
        });
        let value = value_column(sheet, &titles, others.collect(), kind, wanted)?;
        Ok(Self {
            publisher,
            start,
            clock,
            end,
            sequence: titles.iter().position(|title| title == "sequence"),
            value,
            factor: factor(kind, title(value)),
            zone: zone(publisher, &time_titles)?,
        })
    }
}

impl Publisher {
    fn of(titles: &[String], time_title: &str) -> Self {
        let any = |part: &str| titles.iter().any(|title| title.contains(part));
        let has = |whole: &str| titles.iter().any(|title| title == whole);
        if time_title.starts_with("mtu") {
            Self::EntsoE
        } else if time_title == "datetime" && (has("carbon_intensity") || has("actual") && has("index")) {
            Self::Neso
        } else if any("agile import") {
            Self::Octopus
        } else if any("taux de co2") {
            Self::Rte
        } else if time_title == "datum von" || any("auflösungen") || any("resolutions") {
            Self::Smard
        } else {
            Self::Other
        }
    }
}

fn zone(publisher: Publisher, title: &str) -> anyhow::Result<Option<TimeZone>> {
    // As in "Time (UTC+1)".
    let shift = ["utc", "gmt"].iter().find_map(|name| Some(title.split_once(name)?.1.trim_start()));
    if let Some(shift) = shift.filter(|shift| shift.starts_with(['+', '-'])) {
        let hours = shift.trim_end_matches([')', ']', ' ']).trim_end_matches(":00").parse::<i8>();
        let Some(offset) = hours.ok().and_then(|hours| jiff::tz::Offset::from_hours(hours).ok()) else {
            bail!("the zone in the title \"{}\" is not known; give each time its offset", title.trim())
        };
        return Ok(Some(TimeZone::fixed(offset)));
    }
    let named = ZONES_IN_TITLES
        .iter()
        .find(|(name, _)| words(title).any(|word| word.ends_with(name) && (word == *name || *name == "utc")));
    let rules = named.map(|(_, rules)| *rules).or(match publisher {
        Publisher::Neso => Some("UTC0"),
        Publisher::Rte | Publisher::Smard => Some(CENTRAL_EUROPE),
        Publisher::EntsoE | Publisher::Octopus | Publisher::Other => None,
    });
    Ok(rules.map(TimeZone::posix).transpose()?)
}

fn value_column(
    sheet: &Sheet,
    titles: &[String],
    all: Vec<usize>,
    kind: Kind,
    wanted: Option<&str>,
) -> anyhow::Result<usize> {
    let candidates = match wanted {
        Some(wanted) => named_columns(titles, &all, &plain(wanted)),
        None => likely_columns(sheet, titles, &all, kind),
    };
    let listed = |columns: &[usize]| {
        Vec::from_iter(columns.iter().map(|&column| format!("\"{}\"", sheet.header.cell(column)))).join(", ")
    };
    let line = sheet.header.line;
    ensure!(
        !candidates.is_empty(),
        "line {line}: no column {}; choose one of {} with FILE:COLUMN",
        wanted.map_or_else(|| format!("holds a {kind}"), |wanted| format!("is called \"{wanted}\"")),
        listed(&all)
    );
    ensure!(
        candidates.len() == 1,
        "line {line}: several columns could hold the {kind}; choose one of {} with FILE:COLUMN, where a part of the title is enough",
        listed(&candidates)
    );
    Ok(candidates[0])
}

/// The columns among `all` that `wanted` means: by their title, else by their number, else by a part of the title.
fn named_columns(titles: &[String], all: &[usize], wanted: &str) -> Vec<usize> {
    first_matches(
        all,
        &[&|column| titles[column] == wanted, &|column| wanted.parse() == Ok(column + 1), &|column| {
            titles[column].contains(wanted)
        }],
    )
}

/// The columns among `all` that most likely hold a rate of `kind`.
fn likely_columns(sheet: &Sheet, titles: &[String], all: &[usize], kind: Kind) -> Vec<usize> {
    let is_named = |column: usize| kind_of(&titles[column]) == Some(kind);
    let is_neutral = |column: usize| kind_of(&titles[column]).is_none() && titles[column] != "sequence";
    let mut fitting = first_matches(all, &[&is_named, &is_neutral]);
    if fitting.len() > 1 {
        fitting.retain(|&column| sheet.rows().any(|row| numbers::is_number(row.cell(column))));
    }
    let is_usual = |column: usize| match (kind, &titles[column]) {
        (Kind::Price, title) => title.starts_with("day-ahead price"),
        (Kind::CarbonIntensity, title) => {
            title.replace([' ', '-', '_'], "").contains("lifecycle") || words(title).any(|word| word == "lca")
        }
    };
    // Beside a forecast, or beside the price for what is fed into the grid.
    let billed = if kind == Kind::Price { &["actual", "import"][..] } else { &["actual"] };
    let is_billed = |column: usize| words(&titles[column]).any(|word| billed.contains(&word));
    first_matches(&first_matches(&fitting, &[&is_billed, &|_| true]), &[&is_usual, &|_| true])
}

/// The `columns` that pass the first of `tests` that any of them passes.
fn first_matches(columns: &[usize], tests: &[&dyn Fn(usize) -> bool]) -> Vec<usize> {
    let mut matches =
        tests.iter().map(|test| Vec::from_iter(columns.iter().copied().filter(|&column| test(column))));
    matches.find(|matches| !matches.is_empty()).unwrap_or_default()
}

fn kind_of(title: &str) -> Option<Kind> {
    let has = |parts: &[&str]| parts.iter().any(|part| title.contains(part));
    if has(&["intensit", "co2", "emission", "g/kwh"]) || title == "carbon" {
        Some(Kind::CarbonIntensity)
    } else {
        has(&["price", "preis", "prix", "cost", "tarif", "/mwh", "/kwh"]).then_some(Kind::Price)
    }
}

/// A title in lower case, without its subscript. `GBp` is pence, and gets the code that does not need its case.
fn plain(title: &str) -> String {
    title.trim().replace("GBp", "GBX").to_lowercase().replace('₂', "2")
}
