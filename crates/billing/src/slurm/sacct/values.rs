//! Numbers as sacct writes them, and as a spreadsheet leaves them.

use crate::tool::quantity::ungrouped;

/// A cell that is not a number of the kind that its column holds.
#[derive(Debug, PartialEq)]
pub struct Unreadable;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count {
    /// `u64::MAX` if the number is negative or too large: a wrapped figure, either way.
    pub value: u64,
    /// Whether digits were lost, as in `12.35K` or `1.84467E+19`.
    pub rounded: bool,
}

pub fn is_unknown(text: &str) -> bool {
    ["", "-", "n/a", "#n/a", "na", "nan", "null", "none", "unknown", "invalid"]
        .iter()
        .any(|word| text.eq_ignore_ascii_case(word))
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The separator of thousands that `text` proves its file to use, as `7,200,000` and `3.600,0` do.
pub fn thousands_separator(text: &str) -> Option<char> {
    let whole = without_zero_decimals(text);
    let separator = whole.chars().find(|c| ['.', ','].contains(c))?;
    ungrouped(whole)
        .filter(|_| whole.len() < text.len() || whole.matches(separator).count() > 1)
        .and(Some(separator))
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
    if text.strip_prefix('-').is_some_and(is_digits) {
        return Ok(Some(Count { value: u64::MAX, rounded: false }));
    }
    let whole = without_zero_decimals(text);
    let is_sure = |separator| {
        !whole.contains(separator) || [thousands, thousands_separator(text)].contains(&Some(separator))
    };
    if is_digits(whole) {
        return Ok(exact(whole));
    }
    if let Some(digits) = ungrouped(whole).filter(|_| is_sure('.') && is_sure(',')) {
        return Ok(exact(&digits));
    }
    // Slurm's prefixes are powers of 1000 for energy. Beyond peta it writes a question mark.
    let (number, scale) = match text.chars().last().and_then(|last| "KMGTP?".find(last)) {
        Some(power) => (&text[..text.len() - 1], 1000_f64.powi(power as i32 + 1)),
        None if text.contains(['e', 'E']) => (text, 1.0),
        None => return Err(Unreadable),
    };
    match number.replace(',', ".").parse::<f64>() {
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

#[cfg(test)]
mod tests {
    use super::*;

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
    fn durations_have_optional_days_and_hours() {
        assert_eq!(duration("2-01:02:03"), Ok(Some(176_523)));
        assert_eq!(duration("02:03"), Ok(Some(123)));
        assert_eq!(duration("INVALID"), Ok(None));
        assert_eq!(duration("0.04"), Err(Unreadable));
    }
}
