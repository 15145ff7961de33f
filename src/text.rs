//! Files that should be text.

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
