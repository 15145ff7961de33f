//! Turns bytes into text.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};

/// The detector reads only 5 MB a second, so it stops this many bytes after the first that is not UTF-8.
const ENOUGH: usize = 64 << 10;
/// The detector takes a country as a hint. This one favours Latin-1 where a name is too short to tell.
const COUNTRY: &[u8] = b"fr";

/// `bytes` as text. The encoding of bytes that are not UTF-8 is guessed.
///
/// Call it for each cell of a long table. Slurm passes names on as users typed them, so one file can have
/// several encodings.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    std::str::from_utf8(bytes).map(Cow::Borrowed).unwrap_or_else(|error| {
        let end = bytes.len().min(error.valid_up_to() + ENOUGH);
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        detector.feed(&bytes[..end], end == bytes.len());
        detector.guess(Some(COUNTRY), Utf8Detection::Deny).decode_without_bom_handling(bytes).0
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_in_the_encoding_that_they_have() {
        for (bytes, name) in [
            ("Zoë 計算".as_bytes(), "Zoë 計算"),
            (b"Jos\xe9", "José"),
            (b"\xb5s", "µs"),
            (b"12\xa0000 \x80", "12\u{a0}000 €"),
            (b"\xc8\xe2\xe0\xed\xee\xe2", "Иванов"),
        ] {
            assert_eq!(decode(bytes), name);
        }
    }

    #[test]
    fn names_that_differ_in_one_letter_of_latin_1_stay_different() {
        for (before, after) in [("", ""), ("ren", ""), ("", "mile"), ("m", "ller")] {
            for letter in 0xc0..=0xff {
                let bytes = [before.as_bytes(), &[letter], after.as_bytes()].concat();
                assert_eq!(decode(&bytes), format!("{before}{}{after}", char::from(letter)));
            }
        }
    }

    #[test]
    fn latin_1_is_read_when_it_first_comes_late_in_a_long_text() {
        let bytes = ["1|plain\n".repeat(ENOUGH).as_bytes(), b"2|ren\xe9\n3|ren\xe8\n"].concat();
        assert!(decode(&bytes).ends_with("2|rené\n3|renè\n"));
    }
}
