//! Numbers with a decimal point or a decimal comma, and with or without groups of thousands.

use std::borrow::Cow;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum BadNumber {
    #[error("it should be a number")]
    Unreadable,
    #[error("its separator could mark decimals or thousands; give it two or four decimals")]
    Ambiguous,
}

/// Whether the cell says that there is no value.
pub fn is_missing(cell: &str) -> bool {
    ["", "-", "–", "nd", "n/e", "n/a", "#n/a", "na", "nan", "null", "none"]
        .iter()
        .any(|word| cell.eq_ignore_ascii_case(word))
}

pub fn is_number(cell: &str) -> bool {
    plain(cell, None) != Err(BadNumber::Unreadable)
}

/// The decimal mark that `cell` proves its file to use, if it does.
pub fn decimal_mark(cell: &str) -> Option<char> {
    match ['.', ','].map(|mark| plain_with(cell, mark)) {
        [Some(_), None] => Some('.'),
        [None, Some(_)] => Some(','),
        _ => None,
    }
}

/// Learns a file's decimal mark from its numbers.
#[derive(Default)]
pub struct Marks {
    has_point: bool,
    has_comma: bool,
    /// Whether any number has a comma, for whatever purpose.
    has_any_comma: bool,
}

impl Marks {
    pub fn learn(&mut self, cell: &str) {
        let mark = decimal_mark(cell);
        self.has_point |= mark == Some('.');
        self.has_comma |= mark == Some(',');
        self.has_any_comma |= cell.contains(',');
    }

    /// `None` if the numbers disagree. If they do not show it, it is a point only if that `is_likely`.
    pub fn decimal_mark(&self, is_likely: bool) -> Option<char> {
        match (self.has_point, self.has_comma) {
            (true, false) => Some('.'),
            (false, true) => Some(','),
            (false, false) if is_likely && !self.has_any_comma => Some('.'),
            _ => None,
        }
    }
}

/// `mark` is the file's decimal mark. It is used only if `cell` can be read in two ways, such as `1.080`.
pub fn read(cell: &str, mark: Option<char>) -> Result<f64, BadNumber> {
    plain(cell, mark)?.parse().map_err(|_| BadNumber::Unreadable)
}

/// The number that [`read`] finds, with all its digits: `-1080.50` for `−1.080,50 €`.
pub fn plain(cell: &str, mark: Option<char>) -> Result<String, BadNumber> {
    match ['.', ','].map(|mark| plain_with(cell, mark)) {
        [Some(point), Some(comma)] if point != comma => {
            mark.map(|mark| if mark == '.' { point } else { comma }).ok_or(BadNumber::Ambiguous)
        }
        [point, comma] => point.or(comma).ok_or(BadNumber::Unreadable),
    }
}

/// `None` if `cell` is no finite number when its decimal mark is `mark`.
fn plain_with(cell: &str, mark: char) -> Option<String> {
    const SIGNS: [char; 3] = ['€', '$', '£'];
    let cell = if cell.contains(SIGNS) { Cow::Owned(cell.replace(SIGNS, "")) } else { Cow::Borrowed(cell) };
    let negative = cell.trim().strip_prefix(['-', '−', '–']);
    // Accountants put a negative number in brackets.
    let negative = negative.or_else(|| cell.trim().strip_prefix('(')?.strip_suffix(')'));
    let unsigned = negative.unwrap_or(&cell).trim();
    let (whole, fraction) = unsigned.split_once(mark).unwrap_or((unsigned, ""));
    let digits = ungrouped(whole).map_or(Cow::Borrowed(whole), Cow::Owned);
    let sign = if negative.is_some() { "-" } else { "" };
    let point = if fraction.is_empty() { "" } else { "." };
    let plain = [sign, &digits, point, fraction].concat();
    (!digits.contains('.') && plain.parse().is_ok_and(f64::is_finite)).then_some(plain)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_with_one_meaning_needs_no_mark() {
        for (cell, value) in [
            ("0.30", 0.3),
            ("0,305", 0.305),
            ("1.080,50", 1080.5),
            ("-1,080.5", -1080.5),
            ("1\u{202f}080,5", 1080.5),
            ("−20", -20.0),
            ("(20.00)", -20.0),
            ("-€0.02", -0.02),
            ("3,5E-02", 0.035),
            ("1e-05", 0.00001),
        ] {
            assert_eq!(read(cell, None), Ok(value), "{cell}");
        }
    }

    #[test]
    fn three_digits_after_a_separator_need_the_files_mark() {
        assert_eq!(
            [None, Some('.'), Some(',')].map(|mark| read("1.080", mark)),
            [Err(BadNumber::Ambiguous), Ok(1.08), Ok(1080.0)]
        );
        for cell in ["1.2.3", "inf", "12 kWh", "--1", "1,2.5", "1e999"] {
            assert_eq!(read(cell, Some('.')), Err(BadNumber::Unreadable), "{cell}");
        }
    }
}
