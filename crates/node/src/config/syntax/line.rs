//! One line of a configuration file.

use crate::text::Unusable;

/// Far above what the largest cluster needs.
pub const MOST_SETTINGS: usize = 100_000;

/// Puts the line's keys and values in `pairs`, up to its first error.
pub fn split_line<'a>(line: &'a str, pairs: &mut Vec<(&'a str, &'a str)>) -> Result<(), Unusable> {
    let mut rest = line.trim_ascii();
    while !rest.is_empty() && pairs.len() <= MOST_SETTINGS {
        let end =
            rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '.').unwrap_or(rest.len());
        let (key, after_key) = rest.split_at(end);
        let operator = after_key.trim_ascii_start();
        let value = operator.strip_prefix(['+', '-', '*', '/']).unwrap_or(operator).strip_prefix('=');
        let Some(value) = value.filter(|_| !key.is_empty()).map(str::trim_ascii_start) else {
            return Err(not_a_setting(rest, pairs.is_empty()));
        };
        if value.is_empty() {
            let key = if pairs.is_empty() { key } else { "the last key" };
            return Err(Unusable::new(format!("{key} has no value"), "give it one, or remove it"));
        }
        let (value, after_value) = split_value(value);
        pairs.push((key, value));
        rest = after_value.trim_ascii_start();
    }
    Ok(())
}

fn not_a_setting(text: &str, is_first: bool) -> Unusable {
    if text.split('=').next().is_some_and(|key| key.contains(['\u{a0}', '\u{200b}', '\u{feff}'])) {
        Unusable::new("the line has an invisible character, such as a no-break space", "type it again")
    } else if is_first && included_name(text).is_some() {
        Unusable::new("Include is indented", "start the line with it")
    } else if is_first {
        Unusable::new("the line is not Key=Value", "correct it, or make it a comment with #")
    } else {
        Unusable::new("a value has a space in it", "remove the space, or put the value in double quotes")
    }
}

/// The value at the start of `text`, and what follows it.
fn split_value(text: &str) -> (&str, &str) {
    let is_space = |c: char| c.is_ascii_whitespace();
    let quoted = text.strip_prefix('"').and_then(|inside| inside.split_once('"'));
    quoted
        .filter(|(_, after)| after.is_empty() || after.starts_with(is_space))
        .unwrap_or_else(|| text.split_once(is_space).unwrap_or((text, "")))
}

/// The file that `line` includes, if it is such a line.
pub fn included_name(line: &str) -> Option<Result<&str, Unusable>> {
    let (word, name) = line.split_once(|c: char| c.is_ascii_whitespace())?;
    let name = name.trim_ascii();
    word.eq_ignore_ascii_case("include").then(|| {
        if name.is_empty() || name.contains(|c: char| c.is_ascii_whitespace() || c == '*' || c == '"') {
            return Err(Unusable::new(
                "Include takes one file, with no quotes or wildcards",
                "write a line for each",
            ));
        }
        Ok(name)
    })
}

/// Appends `line` to `text`, without its comment and its escapes. True if the next line continues it.
pub fn append_unescaped(line: &str, text: &mut String) -> bool {
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            '#' => break,
            '\\' if ends_here(characters.as_str()) => return true,
            '\\' => text.extend(characters.next()),
            _ => text.push(character),
        }
    }
    false
}

/// Whether `rest`, which follows a backslash, is only blanks and perhaps a comment. `\#` is an escape.
fn ends_here(rest: &str) -> bool {
    let after_blanks = rest.trim_ascii_start();
    after_blanks.is_empty() || (after_blanks.starts_with('#') && !rest.starts_with('#'))
}
