//! Slurm's short form of a list of nodes, such as `gpu[01-04,09],login1`.

use std::ops::RangeInclusive;

/// The most memory that one list may ask for on the way to its names. That is enough for 300,000 usual ones.
const MOST_BYTES: usize = 16 << 20;

/// The names in `list`, or `None` if it is malformed or too long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let (mut names, mut current, mut rest) = (Vec::new(), vec![String::new()], list);
    let mut bytes_left = MOST_BYTES;
    loop {
        let (text, after) = rest.split_at(rest.find(['[', ']', ',']).unwrap_or(rest.len()));
        bytes_left = bytes_left.checked_sub(current.len().checked_mul(text.len())?)?;
        current.iter_mut().for_each(|name| name.push_str(text));
        if let Some(after) = after.strip_prefix('[') {
            let (ranges, after) = after.split_once(']')?;
            let mut longer = Vec::new();
            let ranges = ranges.split(',').map(Numbers::parse).collect::<Option<Vec<_>>>()?;
            for name in &current {
                for numbers in &ranges {
                    bytes_left = bytes_left.checked_sub(numbers.most_bytes_after(name)?)?;
                    longer.extend(numbers.after(name));
                }
            }
            (current, rest) = (longer, after);
            continue;
        }
        names.extend(current.into_iter().filter(|name| !name.is_empty()));
        if after.is_empty() {
            return Some(names);
        }
        (current, rest) = (vec![String::new()], after.strip_prefix(',')?);
    }
}

/// One range in brackets, such as `08-10`.
struct Numbers {
    range: RangeInclusive<u32>,
    width: usize,
}

impl Numbers {
    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (range, width) = (first.parse().ok()?..=last.parse().ok()?, first.len());
        (width <= 20 && !range.is_empty()).then_some(Self { range, width })
    }

    fn most_bytes_after(&self, name: &str) -> Option<usize> {
        let digits = self.range.end().checked_ilog10().unwrap_or(0) as usize + 1;
        self.range.size_hint().1?.checked_mul(size_of::<String>() + name.len() + digits.max(self.width))
    }

    fn after(&self, name: &str) -> impl Iterator<Item = String> {
        self.range.clone().map(move |number| format!("{name}{number:0width$}", width = self.width))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_zeros_and_may_be_several() {
        let names = expand("gpu[08-10,7],login,r[1-2]n[9-10]-ib").unwrap().join(" ");
        assert_eq!(names, "gpu08 gpu09 gpu10 gpu7 login r1n9-ib r1n10-ib r2n9-ib r2n10-ib");
    }

    #[test]
    fn a_malformed_or_endless_list_is_refused() {
        for list in ["n[1", "n1]", "n[3-1]", "n[a]", "n[]", "n[0-4000000000]", "n[0-9999]m[0-9999]"] {
            assert_eq!(expand(list), None, "{list}");
        }
    }

    #[test]
    fn the_limit_counts_long_names_and_many_brackets_too() {
        let (text, brackets) = ("n".repeat(1000), "[1]".repeat(100));
        let lists = [
            format!("{text}[1-99999]"),
            format!("[1-99999]{text}"),
            format!("[1-9999]{brackets}"),
            "n[1-99999],".repeat(100),
            "[0-999],".repeat(1000),
        ];
        assert_eq!(lists.map(|list| expand(&list).is_some()), [false; 5]);
        assert_eq!(expand("rack[001-400]-compute[001-400]").unwrap().len(), 160_000);
    }
}
