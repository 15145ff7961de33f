//! Slurm's short form of a list of nodes, such as `gpu[01-04,09],login1`.

/// More than any cluster has. A longer list counts as malformed.
const MOST_NODES: usize = 1 << 20;

/// The names in `list`, or `None` if it is malformed.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let (mut names, mut current, mut rest) = (Vec::new(), vec![String::new()], list);
    loop {
        let (text, after) = rest.split_at(rest.find(['[', ']', ',']).unwrap_or(rest.len()));
        current.iter_mut().for_each(|name| name.push_str(text));
        if let Some(after) = after.strip_prefix('[') {
            let (ranges, after) = after.split_once(']')?;
            let numbers = numbers(ranges).filter(|numbers| numbers.len() * current.len() <= MOST_NODES)?;
            let longer =
                current.iter().flat_map(|name| numbers.iter().map(move |number| format!("{name}{number}")));
            (current, rest) = (longer.collect(), after);
            continue;
        }
        names.extend(current.into_iter().filter(|name| !name.is_empty()));
        if after.is_empty() {
            return Some(names);
        }
        (current, rest) =
            (vec![String::new()], after.strip_prefix(',').filter(|_| names.len() < MOST_NODES)?);
    }
}

fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) = (first.len(), first.parse::<u32>().ok()?, last.parse::<u32>().ok()?);
        if width > 20 || last.checked_sub(first)? as usize + numbers.len() >= MOST_NODES {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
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
}
