//! Which node and step this process is, without any of Slurm's private structs.

use sjoule_energy::JobId;

/// slurmd's short options that take a value.
const TAKE_VALUE: &str = "dfFLnN";

/// The value of slurmd's `-N`, in any form that getopt takes.
pub fn node_name(arguments: &[String]) -> Option<String> {
    let (mut arguments, mut name) = (arguments.iter().skip(1), None);
    while let Some(argument) = arguments.next() {
        let Some(flags) = argument.strip_prefix('-').filter(|flags| !flags.starts_with('-')) else {
            continue;
        };
        let Some(at) = flags.find(|flag| TAKE_VALUE.contains(flag)) else { continue };
        let (flag, attached) = flags[at..].split_at(1);
        let value = if attached.is_empty() && flag != "F" { arguments.next()? } else { attached };
        if flag == "N" {
            name = Some(value);
        }
    }
    // It becomes the name of a folder.
    name.filter(|name| !name.is_empty() && !name.contains('/') && !name.starts_with('.')).map(String::from)
}

/// The step's name and its job, from a title such as `slurmstepd: [17.batch]`.
pub fn step_name(title: &str) -> Option<(String, JobId)> {
    let name = title.split_once('[')?.1.split([']', ' ']).next()?;
    let job = name.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()?;
    Some((name.into(), job))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_name_is_found_however_getopt_would_find_it() {
        let name = |line: &str| node_name(&line.split(' ').map(String::from).collect::<Vec<_>>());
        for line in ["slurmd -N n7", "slurmd -Nn7", "slurmd -DvN n7 --systemd", "slurmd -f -Nx -F -Nn7"] {
            assert_eq!(name(line).as_deref(), Some("n7"), "{line}");
        }
        for line in ["slurmd -D", "slurmd -N", "slurmd -f/etc/Nodes.conf", "slurmd -N ../etc"] {
            assert_eq!(name(line), None, "{line}");
        }
    }

    #[test]
    fn the_step_is_read_from_the_title() {
        assert_eq!(step_name("slurmstepd: [17.batch]"), Some(("17.batch".into(), 17)));
        assert_eq!(step_name("slurmstepd: [17.0+1 stepmgr]"), Some(("17.0+1".into(), 17)));
        assert_eq!(step_name("/usr/sbin/slurmstepd"), None);
    }
}
