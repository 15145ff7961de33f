//! Quantities as people type and read them.

use std::time::Duration;

/// Reads a number of seconds from the command line.
pub fn seconds(text: &str) -> Result<Duration, String> {
    seconds_up_to(text, 86_400.0)
}

pub fn seconds_up_to(text: &str, most: f64) -> Result<Duration, String> {
    match text.strip_suffix('s').unwrap_or(text).parse() {
        Ok(seconds) if (0.1..=most).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(format!("give seconds from 0.1 to {most}")),
    }
}

/// "412 W".
pub fn watts(watts: f64) -> String {
    format!("{watts:.0} W")
}

/// "412 W", "12.6 kW", "1.20 MW": the power of many nodes.
pub fn power(watts: f64) -> String {
    with_prefix(watts, "W")
}

/// Reads a power such as `400kW` from the command line. A number without a unit is in watts.
pub fn parse_power(text: &str) -> Result<f64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units = [("", 1.0), ("W", 1.0), ("kW", 1e3), ("MW", 1e6)];
    let factor =
        units.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim())).map(|(_, factor)| factor);
    let watts = number.trim().parse::<f64>().ok().zip(factor).map(|(number, factor)| number * factor);
    watts.filter(|watts| (1.0..=1e10).contains(watts)).ok_or("give a power such as 400kW, 1.2MW or 900W")
}

/// "412 J", "12.6 kJ", "8.60 GJ".
pub fn joules(joules: f64) -> String {
    with_prefix(joules, "J")
}

fn with_prefix(mut value: f64, unit: &str) -> String {
    let mut prefixes = ["k", "M", "G", "T", "P"].into_iter();
    let mut prefix = "";
    while value >= 999.5 {
        let Some(next) = prefixes.next() else { break };
        (value, prefix) = (value / 1000.0, next);
    }
    let decimals =
        if prefix.is_empty() { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$} {prefix}{unit}")
}

/// "0.00428", "12.6", "8604": three significant digits, or more if they are before the decimal point.
pub fn significant(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    let decimals = if rounded == 0.0 { 0.0 } else { 2.0 - rounded.abs().log10().floor() };
    format!("{value:.0$}", decimals.clamp(0.0, 9.0) as usize)
}

/// "41%", "0.4%", "<0.1%". Only zero is shown as 0%.
pub fn percent(part: f64) -> String {
    match part * 100.0 {
        percent if percent.is_nan() || percent <= 0.0 => "0%".into(),
        ..0.05 => "<0.1%".into(),
        percent @ ..0.95 => format!("{percent:.1}%"),
        percent => format!("{percent:.0}%"),
    }
}

/// "42 s", "5 min 3 s", "2 h 10 min", "3 d": the two largest units.
pub fn duration(seconds: u64) -> String {
    let units = [
        (seconds / 86_400, "d"),
        (seconds / 3600 % 24, "h"),
        (seconds / 60 % 60, "min"),
        (seconds % 60, "s"),
    ];
    let largest =
        units.into_iter().skip_while(|&(count, _)| count == 0).take(2).filter(|&(count, _)| count > 0);
    largest
        .map(|(count, unit)| format!("{count} {unit}"))
        .reduce(|first, second| format!("{first} {second}"))
        .unwrap_or("0 s".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_and_large_figures_stay_legible() {
        assert_eq!(
            [0.0, 0.004_284, 0.9996, -12.64, 8604.2].map(significant),
            ["0", "0.00428", "1.00", "-12.6", "8604"]
        );
        assert_eq!([f64::NAN, 1e-9, 0.004, 0.41].map(percent), ["0%", "<0.1%", "0.4%", "41%"]);
        assert_eq!([0, 303, 7845, 259_260].map(duration), ["0 s", "5 min 3 s", "2 h 10 min", "3 d"]);
    }

    #[test]
    fn joules_get_three_digits_and_a_prefix() {
        let shown = [0.0, 999.4, 999.6, 12_649.0, 99_960.0, 8.6e9].map(joules);
        assert_eq!(shown, ["0 J", "999 J", "1.00 kJ", "12.6 kJ", "100 kJ", "8.60 GJ"]);
    }

    #[test]
    fn a_power_is_read_in_watts_kilowatts_or_megawatts() {
        assert_eq!(["400kW", "0.4 MW", "400000", "400000w"].map(parse_power), [Ok(400_000.0); 4]);
        for text in ["", "kW", "0", "-1kW", "1,5kW", "400kWh", "inf", "1e3"] {
            assert!(parse_power(text).is_err(), "{text}");
        }
    }

    #[test]
    fn seconds_are_positive_and_finite() {
        assert_eq!(seconds("2.5s"), Ok(Duration::from_millis(2500)));
        for text in ["0", "-1", "nan", "inf", "1e300", "", "soon"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }
}
