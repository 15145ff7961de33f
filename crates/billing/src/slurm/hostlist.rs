//! Slurm's short form of a list of nodes, such as `gpu[01-04,09],login1`.

use std::fmt::Write;
use std::ops::RangeInclusive;

use smallvec::SmallVec;

/// More than the largest supercomputer has.
pub const MOST_NAMES: usize = 200_000;
/// The longest name that a host can have.
const LONGEST_NAME: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum BadList {
    #[error("give nodes such as n1,n2 or gpu[01-16]")]
    Malformed,
    #[error("a list may have at most {MOST_NAMES} nodes, with names of up to {LONGEST_NAME} bytes")]
    TooLong,
}

/// The names in `list`.
pub fn expand(list: &str) -> Result<Vec<String>, BadList> {
    let mut names = Vec::new();
    for_each(list, |name| names.push(name.to_owned())).map(|()| names)
}

/// Gives each name in `list` to `take`, or none if the list is bad.
pub fn for_each(list: &str, mut take: impl FnMut(&str)) -> Result<(), BadList> {
    if !list.contains(['[', ']', ',']) && (1..=LONGEST_NAME).contains(&list.len()) {
        take(list);
        return Ok(());
    }
    count(list)?;
    patterns(list)
        .try_for_each(|pattern| pattern.map(|pattern| spell(&pattern, &mut String::new(), &mut take)))
}

/// How many names `list` has. It makes none of them, so it is quick.
pub fn count(list: &str) -> Result<usize, BadList> {
    patterns(list).try_fold(0, |sum: usize, pattern| {
        let pattern = pattern?;
        let names = pattern.iter().map(Piece::count).fold(1, usize::saturating_mul).saturating_add(sum);
        let fits =
            names <= MOST_NAMES && pattern.iter().map(Piece::most_bytes).sum::<usize>() <= LONGEST_NAME;
        if fits { Ok(names) } else { Err(BadList::TooLong) }
    })
}

/// Some text, and the ranges in the brackets after it, if there are any.
struct Piece<'a> {
    text: &'a str,
    ranges: Vec<Numbers>,
}

/// One range in brackets, such as `08-10`.
struct Numbers {
    range: RangeInclusive<u32>,
    width: usize,
}

/// The parts of `list` between its outer commas.
fn patterns(list: &str) -> impl Iterator<Item = Result<SmallVec<[Piece<'_>; 2]>, BadList>> {
    let mut is_in_brackets = false;
    let parts = list.split(move |letter| {
        is_in_brackets = letter == '[' || is_in_brackets && letter != ']';
        letter == ',' && !is_in_brackets
    });
    parts.filter(|part| !part.is_empty()).map(|part| part.split_inclusive(']').map(Piece::parse).collect())
}

impl<'a> Piece<'a> {
    fn parse(piece: &'a str) -> Result<Self, BadList> {
        let Some((text, ranges)) = piece.split_once('[') else {
            return if piece.ends_with(']') {
                Err(BadList::Malformed)
            } else {
                Ok(Self { text: piece, ranges: Vec::new() })
            };
        };
        let numbers = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let range = first.parse().ok()?..=last.parse().ok()?;
            (!range.is_empty()).then_some(Numbers { range, width: first.len() })
        };
        let ranges = ranges.strip_suffix(']').and_then(|ranges| ranges.split(',').map(numbers).collect());
        Ok(Self { text, ranges: ranges.ok_or(BadList::Malformed)? })
    }

    fn count(&self) -> usize {
        self.ranges
            .iter()
            .map(|numbers| numbers.range.size_hint().0)
            .reduce(usize::saturating_add)
            .unwrap_or(1)
    }

    fn most_bytes(&self) -> usize {
        let digits = |numbers: &Numbers| {
            numbers.width.max(numbers.range.end().checked_ilog10().unwrap_or(0) as usize + 1)
        };
        self.text.len() + self.ranges.iter().map(digits).max().unwrap_or(0)
    }
}

/// Gives `take` each name that begins with `name` and goes on as `pieces` say.
fn spell(pieces: &[Piece], name: &mut String, take: &mut dyn FnMut(&str)) {
    let Some((Piece { text, ranges }, rest)) = pieces.split_first() else { return take(name) };
    name.push_str(text);
    if ranges.is_empty() {
        return spell(rest, name, take);
    }
    let length = name.len();
    for Numbers { range, width } in ranges {
        for number in range.clone() {
            name.truncate(length);
            // Writing to a string cannot fail.
            let _ = write!(name, "{number:0width$}");
            spell(rest, name, take);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_zeros_and_may_be_several() {
        let list = "gpu[08-10,7],login,,r[1-2]n[9-10]-ib";
        assert_eq!(
            expand(list).unwrap().join(" "),
            "gpu08 gpu09 gpu10 gpu7 login r1n9-ib r1n10-ib r2n9-ib r2n10-ib"
        );
        assert_eq!((count(list), expand("")), (Ok(9), Ok(Vec::new())));
    }

    #[test]
    fn a_malformed_list_is_refused() {
        for list in ["n[1", "n1]", "n[3-1]", "n[a]", "n[]", "n[[1]]", "n1,n[2,n3"] {
            assert_eq!(expand(list), Err(BadList::Malformed), "{list}");
        }
    }

    #[test]
    fn the_limit_counts_long_names_and_many_brackets_too() {
        let text = "n".repeat(1000);
        for list in [
            "n[0-4000000000]".to_owned(),
            "n[0-9999]m[0-9999]".to_owned(),
            format!("[1-9]{text}"),
            "[1]".repeat(100_000),
            "n[1-99999],".repeat(100),
            text,
        ] {
            assert_eq!(expand(&list), Err(BadList::TooLong));
        }
        assert_eq!(expand("rack[001-400]-compute[001-400]").unwrap().len(), 160_000);
    }
}
