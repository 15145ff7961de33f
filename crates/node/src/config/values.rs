//! The kinds of value that keys take. Each parser gives `None` for what it does not allow.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use sjoule_energy::{Attribution, GpuPolicy, Power};

use super::sources::SOURCES;

/// Slurm's spellings. A value is shown with its first spelling here.
pub const BOOLEANS: &[(&str, bool)] = &[
    ("yes", true),
    ("no", false),
    ("true", true),
    ("false", false),
    ("up", true),
    ("down", false),
    ("1", true),
    ("0", false),
];

pub const GPU_POLICIES: &[(&str, GpuPolicy)] = &[
    ("auto", GpuPolicy::Auto),
    ("included", GpuPolicy::Included),
    ("separate", GpuPolicy::Separate),
    ("ignore", GpuPolicy::Ignore),
];

pub const ATTRIBUTIONS: &[(&str, Attribution)] =
    &[("node", Attribution::Node), ("share", Attribution::Share)];

pub fn choice<T: Copy>(choices: &[(&str, T)], text: &str) -> Option<T> {
    choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|&(_, value)| value)
}

pub fn spelling<T: PartialEq>(choices: &[(&str, T)], value: T) -> Option<String> {
    choices.iter().find(|(_, other)| *other == value).map(|&(word, _)| word.into())
}

/// Parses an optional value. `word`, such as `none`, means that the key is unset, and gives `Some(None)`.
pub fn unless<T>(word: &str, text: &str, parse: impl Fn(&str) -> Option<T>) -> Option<Option<T>> {
    if text.eq_ignore_ascii_case(word) { Some(None) } else { parse(text).map(Some) }
}

pub fn sources(text: &str) -> Option<Option<Vec<&'static str>>> {
    unless("auto", text, |text| {
        let mut sources = Vec::new();
        for word in text.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            let name =
                SOURCES.iter().map(|source| source.name).find(|name| name.eq_ignore_ascii_case(word))?;
            if !sources.contains(&name) {
                sources.push(name);
            }
        }
        (!sources.is_empty()).then_some(sources)
    })
}

pub fn seconds(text: &str) -> Option<Duration> {
    let count = text.strip_suffix(['s', 'S']).unwrap_or(text).trim_end().parse().ok()?;
    (1..=86_400).contains(&count).then(|| Duration::from_secs(count))
}

pub fn watts(text: &str, least: f64) -> Option<Power> {
    number(text.strip_suffix(['w', 'W']).unwrap_or(text).trim_end(), least..=1e6).map(Power::from_watts)
}

/// What [`gpu_limit`] takes.
pub const GPU_LIMITS: &str = "whole watts from 1 to 100000, such as 250";

/// Every driver can hold whole watts exactly.
pub fn gpu_limit(text: &str) -> Option<Power> {
    watts(text.trim(), 1.0).filter(|&limit| limit == limit.rounded() && limit.whole() <= 100_000)
}

pub fn number(text: &str, allowed: RangeInclusive<f64>) -> Option<f64> {
    text.parse().ok().filter(|number| allowed.contains(number))
}

pub fn path(text: &str) -> Option<PathBuf> {
    (text.starts_with('/') && !text.contains(char::is_control)).then(|| text.into())
}
