//! Counts, durations and lists of resources as sacct writes them.

use crate::input::numbers;

/// A cell that is not a number of the kind that its column holds.
#[derive(Debug, PartialEq)]
pub struct Unreadable;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count {
    /// `u64::MAX` if the number is negative or too large. Both come from a counter that wrapped.
    pub value: u64,
    /// Whether digits were lost, as in `12.35K` or `1.84467E+19`.
    pub rounded: bool,
}

pub fn is_unknown(text: &str) -> bool {
    numbers::is_missing(text) || ["unknown", "invalid"].iter().any(|word| text.eq_ignore_ascii_case(word))
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The separator of thousands that `text` proves its file to use, as `7,200,000` and `3.600,0` do.
pub fn thousands_separator(text: &str) -> Option<char> {
    numbers::decimal_mark(text).map(other_mark).filter(|&separator| text.contains(separator))
}

fn other_mark(mark: char) -> char {
    if mark == '.' { ',' } else { '.' }
}

/// `450` for `450.0` and `450,00`.
pub fn without_zero_decimals(text: &str) -> &str {
    text.rsplit_once(['.', ','])
        .filter(|(_, decimals)| ["0", "00"].contains(decimals))
        .map_or(text, |(whole, _)| whole)
}

/// A whole number of joules, seconds or nodes, or `None` if the cell says that it is unknown.
///
/// `12.000` and `12,000` are each twelve in some countries and twelve thousand in others. They are
/// unreadable unless their separator is `thousands`, the one that the file is known to use.
pub fn count(text: &str, thousands: Option<char>) -> Result<Option<Count>, Unreadable> {
    let exact = |digits: &str| Some(Count { value: digits.parse().unwrap_or(u64::MAX), rounded: false });
    if is_digits(text) {
        return Ok(exact(text));
    }
    if is_unknown(text) {
        return Ok(None);
    }
    // Slurm's prefixes are powers of 1000 for energy. Beyond peta it writes a question mark.
    match text.chars().last().and_then(|last| "KMGTP?".find(last)) {
        Some(power) => rounded(&text[..text.len() - 1], 1000_f64.powi(power as i32 + 1)),
        None if text.contains(['e', 'E']) => rounded(text, 1.0),
        None => {
            let plain = numbers::plain(text, thousands.map(other_mark)).map_err(|_| Unreadable)?;
            let whole = without_zero_decimals(&plain);
            is_digits(whole.trim_start_matches('-')).then(|| exact(whole)).ok_or(Unreadable)
        }
    }
}

/// `number` has no groups of thousands, so any separator in it is its decimal mark.
fn rounded(number: &str, scale: f64) -> Result<Option<Count>, Unreadable> {
    match numbers::read(number, number.chars().find(|&mark| mark == '.' || mark == ',')) {
        Ok(number) if number >= 0.0 => {
            Ok(Some(Count { value: (number * scale).round() as u64, rounded: true }))
        }
        _ => Err(Unreadable),
    }
}

/// The seconds of `[days-][hours:]minutes:seconds`.
pub fn duration(text: &str) -> Result<Option<u64>, Unreadable> {
    if is_unknown(text) {
        return Ok(None);
    }
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    if !(1..=2).contains(&clock.matches(':').count()) {
        return Err(Unreadable);
    }
    let number = |digits: &str| digits.parse::<u32>().map(u64::from).map_err(|_| Unreadable);
    let seconds = clock.split(':').try_fold(0, |sum, part| Ok(sum * 60 + number(part)?))?;
    Ok(Some(number(days)? * 86_400 + seconds))
}

/// The amount of `resource` in a list such as `cpu=4,energy=450,node=1`, or "" if it has none.
pub fn resource<'a>(list: &'a str, resource: &str) -> &'a str {
    let mut pairs = list.split(',').filter_map(|pair| pair.split_once('='));
    pairs.find(|(name, _)| *name == resource).map_or("", |(_, amount)| amount)
}

/// The GPUs in a list of resources such as `cpu=8,gres/gpu:a100=2`, each count with its model or with "".
pub fn gpus(list: &str) -> impl Iterator<Item = (&str, u64)> {
    list.split(',').filter_map(|pair| {
        let (name, count) = pair.strip_prefix("gres/gpu")?.split_once('=')?;
        Some((if name.is_empty() { name } else { name.strip_prefix(':')? }, count.parse().ok()?))
    })
}

/// A site may count all GPUs, those of each model, or both. `None` if the list is empty.
pub fn gpu_count(list: &str) -> Option<u64> {
    let (all, by_model) = gpus(list).fold((0, 0_u64), |(all, by_model), (model, count)| match model {
        "" => (count, by_model),
        _ => (all, by_model.saturating_add(count)),
    });
    (!list.is_empty()).then_some(all.max(by_model))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_counted_once_however_the_site_lists_them() {
        let lists =
            ["cpu=8,gres/gpu=2", "gres/gpu:a100=2,gres/gpu=2,gres/gpumem=9", "gres/gpu:a=1,gres/gpu:b=1"];
        assert_eq!(lists.map(gpu_count), [Some(2); 3]);
        assert_eq!(["cpu=8,gres/gpuutil=50", ""].map(gpu_count), [Some(0), None]);
    }

    #[test]
    fn counts_are_exact_or_known_to_be_rounded() {
        for (text, value, rounded) in [
            ("450", 450, false),
            ("450.0", 450, false),
            ("450,00", 450, false),
            ("7,200,000", 7_200_000, false),
            ("3.600,00", 3600, false),
            ("12 000", 12_000, false),
            ("12.35K", 12_350, true),
            ("8,60G", 8_600_000_000, true),
            ("1.2E+07", 12_000_000, true),
            ("1.84467E+19", 18_446_700_000_000_000_000, true),
            ("-2", u64::MAX, false),
            ("36893488147419103232", u64::MAX, false),
        ] {
            assert_eq!(count(text, None), Ok(Some(Count { value, rounded })), "{text}");
        }
        assert_eq!(count("N/A", None), Ok(None));
    }

    #[test]
    fn a_count_that_could_mean_two_things_is_unreadable() {
        for text in ["12.000", "12,000", "1,23,456", "12.5", "12 kJ", "1844674407+", "K", "nanK", "é"] {
            assert_eq!(count(text, None), Err(Unreadable), "{text}");
        }
    }

    #[test]
    fn a_separator_that_the_file_uses_for_thousands_is_read_as_that() {
        assert_eq!(
            ["7,200,000", "3.600,0", "450.0", "12,000"].map(thousands_separator),
            [Some(','), Some('.'), None, None]
        );
        assert_eq!(count("12,000", Some(',')), Ok(Some(Count { value: 12_000, rounded: false })));
        assert_eq!(count("12.000", Some(',')), Err(Unreadable));
    }

    #[test]
    fn durations_have_optional_days_and_hours() {
        assert_eq!(duration("2-01:02:03"), Ok(Some(176_523)));
        assert_eq!(duration("02:03"), Ok(Some(123)));
        assert_eq!(duration("INVALID"), Ok(None));
        assert_eq!(duration("0.04"), Err(Unreadable));
    }
}
