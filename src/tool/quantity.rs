//! Quantities as people type and read them.

use std::time::Duration;

/// Reads a number of seconds from the command line.
pub fn seconds(text: &str) -> Result<Duration, String> {
    match text.strip_suffix('s').unwrap_or(text).parse() {
        Ok(seconds) if (0.1..=86_400.0).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give seconds from 0.1 to 86400".to_owned()),
    }
}

/// Reads a price or a mass from the command line.
pub fn amount(text: &str) -> Result<f64, String> {
    match text.parse() {
        Ok(amount) if (0.0..=1e9).contains(&amount) => Ok(amount),
        _ => Err("give a number from 0 to 1000000000, with a decimal point and no unit".to_owned()),
    }
}

/// The digits of a whole number in groups of three, such as `7,200,000` or `7 200 000`.
pub fn ungrouped(text: &str) -> Option<String> {
    let separator = text.chars().find(|c| [',', '.', '\'', '’', ' ', '\u{a0}', '\u{202f}'].contains(c))?;
    let fits = |(index, group): (usize, &str)| {
        let shaped = if index == 0 {
            (1..=3).contains(&group.len()) && !group.starts_with('0')
        } else {
            group.len() == 3
        };
        shaped && group.bytes().all(|byte| byte.is_ascii_digit())
    };
    text.split(separator).enumerate().all(fits).then(|| text.replace(separator, ""))
}

/// "412 W".
pub fn watts(watts: f64) -> String {
    format!("{watts:.0} W")
}

/// "412 J", "12.6 kJ", "8.60 GJ".
pub fn joules(joules: f64) -> String {
    let mut value = joules;
    let mut prefixes = ["k", "M", "G", "T", "P"].into_iter();
    let mut prefix = "";
    while value >= 999.5 {
        let Some(next) = prefixes.next() else { break };
        (value, prefix) = (value / 1000.0, next);
    }
    let decimals =
        if prefix.is_empty() { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$} {prefix}J")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joules_get_three_digits_and_a_prefix() {
        let shown = [0.0, 999.4, 999.6, 12_649.0, 99_960.0, 8.6e9].map(joules);
        assert_eq!(shown, ["0 J", "999 J", "1.00 kJ", "12.6 kJ", "100 kJ", "8.60 GJ"]);
    }

    #[test]
    fn seconds_are_positive_and_finite() {
        assert_eq!(seconds("2.5s"), Ok(Duration::from_millis(2500)));
        for text in ["0", "-1", "nan", "inf", "1e300", "", "soon"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }
}
