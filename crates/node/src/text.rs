//! Files that should be text, and text that must stay text.

use std::borrow::Cow;

/// What some editors put at the start of a UTF-8 file.
pub const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Why a file cannot be used, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {remedy}")]
pub struct Unusable {
    pub cause: String,
    pub remedy: String,
}

impl Unusable {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }

    /// The cause and the remedy that `error` holds. `remedy` is for an error of the system, which has none.
    #[cfg(feature = "cli")]
    pub fn of(error: &std::io::Error, remedy: &str) -> Self {
        let held = error.get_ref().and_then(|inner| inner.downcast_ref::<Self>());
        held.cloned().unwrap_or_else(|| Self::new(error.to_string(), remedy))
    }
}

/// Why a file that begins with `start` is not text that we can read.
pub fn foreign_format(start: &[u8]) -> Option<Unusable> {
    let (cause, remedy) = match start {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [_, 0, _, 0, ..] | [0, _, 0, _, ..] => {
            ("it is in UTF-16", "convert it with `iconv -f UTF-16 -t UTF-8`")
        }
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] => {
            ("it is compressed", "unpack it")
        }
        [b'P', b'K', 3, 4, ..] => ("it is a workbook or a zip archive", "save it as plain text"),
        _ => return None,
    };
    Some(Unusable::new(cause, remedy))
}

/// UTF-8, or else Latin-1, which keeps different names different where a replacement mark would not.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    std::str::from_utf8(bytes).map_or_else(|_| bytes.iter().copied().map(char::from).collect(), Cow::Borrowed)
}

/// Whether a terminal would obey `character` instead of showing it: a control character, a line
/// break, or a change of the direction of writing.
fn is_command(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the characters that a terminal would obey. Use it for text from a user, a file or a device.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_command) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        if is_command(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    Cow::Owned(shown)
}

/// The inside of a quoted cell, in which no spreadsheet finds a formula: an apostrophe goes before
/// whatever starts one. Spreadsheets that cut at semicolons start a cell there too.
pub fn spreadsheet_text(text: &str) -> Cow<'_, str> {
    const FORMULA: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let text = printable(text);
    if !text.contains(['"', ';']) && !text.trim_start().starts_with(FORMULA) {
        return text;
    }
    let parts = text.split(';').map(|part| {
        let is_formula =
            part.trim_start_matches(|c: char| c == '"' || c.is_whitespace()).starts_with(FORMULA);
        format!("{}{}", if is_formula { "'" } else { "" }, part.replace('"', "\"\""))
    });
    Cow::Owned(parts.collect::<Vec<_>>().join(";"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spreadsheet_finds_no_formula_in_a_name() {
        for (name, cell) in [
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("\t=1", r"\t=1"),
            ("a;-2", "a;'-2"),
            ("say \"a-b\"", "say \"\"a-b\"\""),
        ] {
            assert_eq!(spreadsheet_text(name), cell);
        }
    }
}
