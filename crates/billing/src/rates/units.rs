//! The units of rates: those that a column's title names, and those that an unusual value suggests.

use std::ops::RangeInclusive;

use super::Kind;

/// Hundredths of a currency.
const HUNDREDTHS: [&str; 12] = [
    "ceur",
    "eurct",
    "gbx",
    "pence",
    "cent",
    "cents",
    "centimes",
    "eurocent",
    "eurocents",
    "öre",
    "øre",
    "rappen",
];
/// The same, but only as in `p/kWh` or `(p)`. Elsewhere these may be a region, a time zone or another language's word.
const SHORT_HUNDREDTHS: [&str; 7] = ["p", "c", "ct", "cts", "ore", "rp", "snt"];
/// Currencies of little value, by about how many of them make a euro or a dollar.
const SMALL_CURRENCIES: [(f64, &[&str]); 5] = [
    (4.0, &["aed", "brl", "ils", "myr", "pln", "qar", "ron", "sar", "zł"]),
    (12.0, &["cny", "czk", "dkk", "hkd", "kr", "kč", "mxn", "nok", "rmb", "sek", "thb", "try", "twd", "zar"]),
    (150.0, &["ft", "huf", "inr", "isk", "jpy", "php", "pkr", "rsd", "rub", "yen", "¥", "円", "₹"]),
    (1500.0, &["ars", "clp", "cop", "krw", "₩"]),
    (15_000.0, &["idr", "vnd"]),
];
/// Euros or dollars for a kWh. Wholesale markets lie near the low end, and households in a crisis at a third of the high.
const USUAL_PRICES: RangeInclusive<f64> = 0.002..=2.0;
/// Above this, a price is more likely for a MWh than in cents.
const MOST_CENTS: f64 = 70.0;
/// Grams for a kWh. Water power has about 10 over its life cycle, and lignite 1200.
const USUAL_INTENSITIES: RangeInclusive<f64> = 1.5..=3000.0;

/// What turns a value under `title` into a price for a kWh, or into grams for a kWh. `title` is in lower case.
pub fn factor(kind: Kind, title: &str) -> f64 {
    let per_kwh = if title.contains("mwh") { 1e-3 } else { 1.0 };
    if kind == Kind::Price {
        return if is_in_hundredths(title) { per_kwh / 100.0 } else { per_kwh };
    }
    let title = title.replace("co2", " ");
    let grams = words(&title).find_map(|word| match word {
        "g" | "gram" | "grams" => Some(1.0),
        "kg" | "kgs" | "kilograms" => Some(1e3),
        "t" | "tonne" | "tonnes" => Some(1e6),
        "lb" | "lbs" | "pounds" => Some(453.592_37),
        _ => None,
    });
    grams.map_or(1.0, |grams| grams * per_kwh)
}

fn is_in_hundredths(title: &str) -> bool {
    // A currency's sign stands between a word and the kWh, except in `c€/kWh` and `ct€/kWh`.
    let title = title.replace("c€", "c").replace("ct€", "ct").replace(['$', '€', '£'], " currency ");
    let all = Vec::from_iter(words(&title));
    let is_unit = |pair: &[&str]| {
        SHORT_HUNDREDTHS.contains(&pair[0]) && ["kwh", "mwh", "per", "pro", "par"].contains(&pair[1])
    };
    let mut in_brackets = title.split(['(', '[']).skip(1).filter_map(|rest| rest.split([')', ']']).next());
    title.contains('¢')
        || all.iter().any(|word| HUNDREDTHS.contains(&word.trim_start_matches("price")))
        || all.windows(2).any(is_unit)
        || in_brackets.any(|unit| unit == "p")
}

/// If `value` is far from the usual rates, the unit that it is likely in. `currencies` is text that may name one.
pub fn likely_unit(kind: Kind, value: f64, currencies: &str) -> Option<&'static str> {
    match kind {
        _ if value == 0.0 => None,
        Kind::CarbonIntensity if USUAL_INTENSITIES.contains(&value) => None,
        Kind::CarbonIntensity if value < *USUAL_INTENSITIES.start() => Some("in kg and not in grams"),
        Kind::CarbonIntensity => Some("for a MWh and not for a kWh"),
        Kind::Price => match value.abs() / per_euro(currencies) {
            euros if USUAL_PRICES.contains(&euros) => None,
            euros if euros < *USUAL_PRICES.start() => {
                Some("for a Wh, or not in the unit that its title names")
            }
            ..MOST_CENTS => Some("in cents or pence, or for a MWh"),
            _ => Some("for a MWh and not for a kWh"),
        },
    }
}

fn per_euro(text: &str) -> f64 {
    let text = text.to_lowercase();
    // A code may be joined to the word before it, as in `SpotPriceDKK`.
    let names = |name: &&str| match name.is_ascii() {
        true => words(&text).any(|word| {
            word.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with("price"))
        }),
        false => text.contains(name),
    };
    SMALL_CURRENCIES.iter().find(|(_, known)| known.iter().any(names)).map_or(1.0, |&(per_euro, _)| per_euro)
}

pub fn words(title: &str) -> impl Iterator<Item = &str> {
    title.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty())
}
