//! Recognises files that are not text, and prepares text for a terminal, a spreadsheet or a message.

use std::borrow::Cow;
use std::fmt::Display;

/// What some editors put at the start of a UTF-8 file.
pub(crate) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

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

    /// The cause and the remedy that `error` holds. For an error of the system, which has no remedy, `remedy` is used.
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

/// A line of a configuration file, as UTF-8 or else as Latin-1. The plugin has no library for encodings, to stay
/// small. All other input goes through the billing crate's `input::decode`.
pub(crate) fn decode(bytes: &[u8]) -> Cow<'_, str> {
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

/// Escapes `text` for a quoted CSV cell. An apostrophe goes before anything that starts a formula. That includes
/// a formula after a semicolon, because some spreadsheets start a new cell there.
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

/// `text`, cut to at most `most` characters.
pub fn shortened(text: &str, most: usize) -> Cow<'_, str> {
    match text.char_indices().nth(most.saturating_sub(1)) {
        Some((end, _)) if text[end..].chars().nth(1).is_some() => Cow::Owned(format!("{}…", &text[..end])),
        _ => Cow::Borrowed(text),
    }
}

/// "1 job", "2 jobs".
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// "a, b, c, d, e, …".
pub fn first_few(items: impl IntoIterator<Item: Display>) -> String {
    let mut items = items.into_iter().map(|item| item.to_string());
    let mut few: Vec<_> = items.by_ref().take(5).collect();
    few.extend(items.next().map(|_| "…".into()));
    few.join(", ")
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

    #[test]
    fn a_terminal_obeys_nothing_in_printable_text() {
        assert_eq!(printable("a\x1b[2Jb\r\n\u{9b}\u{202e}"), r"a\u{1b}[2Jb\r\n\u{9b}\u{202e}");
        assert_eq!(printable("Zoë 計算"), "Zoë 計算");
    }

    #[test]
    fn only_text_that_is_too_long_is_shortened() {
        assert_eq!(shortened("äöüß", 4), "äöüß");
        assert_eq!(shortened("äöüßé", 4), "äöü…");
    }
}
