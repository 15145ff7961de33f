//! The emissions from making the nodes. A job bears them by its time, and by its part of its nodes' CPUs.

use std::collections::HashMap;
use std::io::Read;

use anyhow::{bail, ensure};
use foldhash::fast::RandomState;

use crate::input::table::{Column, Table};
use crate::slurm::hostlist::{self, BadList, MOST_NAMES};
use crate::slurm::sacct::Run;

const SECONDS_PER_YEAR: f64 = 365.25 * 86_400.0;
const COLUMNS: [Column; 4] = [
    Column { titles: &["nodes", "node", "nodelist", "hosts"], unit: None },
    Column { titles: &["cpus", "cpu", "cpus per node"], unit: Some("CPUs") },
    Column { titles: &["kg_co2e", "co2e_kg", "kg_co2eq", "kg_co2", "kg"], unit: Some("kg") },
    Column { titles: &["years", "life (years)", "lifetime (years)"], unit: Some("years") },
];

pub struct Embodied {
    /// The place in `kinds` of each node.
    nodes: HashMap<Box<str>, usize, RandomState>,
    kinds: Vec<NodeKind>,
}

/// A row of the file.
struct NodeKind {
    line: u64,
    cpus: f64,
    kg_per_second: f64,
}

impl Embodied {
    /// Reads rows of `nodes,cpus,kg_co2e,years`.
    pub fn read(input: impl Read) -> anyhow::Result<Self> {
        let mut all = Self { nodes: HashMap::default(), kinds: Vec::new() };
        Table::read(input, "a file of embodied emissions", &COLUMNS)?.parse(|entry| {
            let list =
                Vec::from_iter(entry.text(0).split([',', ' ']).filter(|part| !part.is_empty())).join(",");
            match hostlist::count(&list).map_err(|why| entry.refusal(0, why))? {
                0 => return Err(entry.refusal(0, BadList::Malformed)),
                count => ensure!(
                    all.nodes.len() + count <= MOST_NAMES,
                    "the file may have at most {MOST_NAMES} nodes"
                ),
            }
            let (cpus, kg, years) =
                (entry.number(1, 1.0, 1e6)?, entry.number(2, 0.0, 1e7)?, entry.number(3, 0.1, 100.0)?);
            if cpus.fract() != 0.0 {
                return Err(entry.refusal(1, "it should be a whole number"));
            }
            all.kinds.push(NodeKind {
                line: entry.line(),
                cpus,
                kg_per_second: kg / (years * SECONDS_PER_YEAR),
            });
            for name in hostlist::expand(&list)? {
                if let Some(other) = all.nodes.insert(name.as_str().into(), all.kinds.len() - 1) {
                    bail!("line {} also has {name}; give each node one row", all.kinds[other].line);
                }
            }
            Ok(())
        })?;
        ensure!(!all.kinds.is_empty(), "it has no row; add one such as gpu[01-40],64,3700,6");
        Ok(all)
    }

    /// The kg that one of sacct's rows bears. `None` if it lacks its time, its CPUs or its nodes, or none of its nodes
    /// is in the file. Each node that is not in the file is given to `unknown`, and adds nothing.
    pub(crate) fn of_row(&self, row: &Run, mut unknown: impl FnMut(&str)) -> Option<f64> {
        // While a job is suspended, another has its nodes.
        let (seconds, allocated) = (row.seconds.or(row.held_seconds())?, row.cpus?);
        let (mut all, mut known, mut cpus, mut kg_per_second) = (0.0, 0.0, 0.0, 0.0);
        let add = |name: &str| {
            all += 1.0;
            let Some(kind) = self.nodes.get(name).map(|&place| &self.kinds[place]) else {
                return unknown(name);
            };
            (known, cpus, kg_per_second) =
                (known + 1.0, cpus + kind.cpus, kg_per_second + kind.kg_per_second);
        };
        hostlist::for_each(&row.node_list, add).ok()?;
        (known > 0.0)
            .then(|| kg_per_second * seconds as f64 * (allocated as f64 * known / all / cpus).min(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of these nodes emits 0.1 kg an hour, and each of those 0.4 kg.
    const CLEAN: &str = "nodes,cpus,kg_co2e,years\n\"n[1-2,4]\",64,4383,5\ngpu1,32,8766,2.5\n";

    /// The grams for an hour, and the nodes that have no row.
    fn grams(file: &str, nodes: &str, cpus: u64) -> (Option<f64>, String) {
        let run = Run { node_list: nodes.into(), cpus: Some(cpus), seconds: Some(3600), ..Run::default() };
        let mut unknown = String::new();
        let kg = Embodied::read(file.as_bytes()).unwrap().of_row(&run, |name| unknown += name);
        (kg.map(|kg| (kg * 1e9).round() / 1e6), unknown)
    }

    #[test]
    fn a_job_bears_its_part_of_its_nodes_cpus() {
        for (nodes, cpus, expected, unknown) in [
            ("n1", 64, Some(100.0), ""),
            ("n1", 16, Some(25.0), ""),
            ("n1", 128, Some(100.0), ""),
            ("n4,gpu1", 48, Some(250.0), ""),
            ("n[2-3]", 64, Some(50.0), "n3"),
            ("n3", 64, None, "n3"),
            ("", 64, None, ""),
        ] {
            assert_eq!(grams(CLEAN, nodes, cpus), (expected, unknown.into()), "{nodes}");
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_typed_or_saved() {
        for file in [
            &CLEAN.replace('"', ""),
            &CLEAN.replace("n[1-2,4]", "n1 n2, n4"),
            CLEAN.split_once('\n').unwrap().1,
            &format!(
                "\u{feff}Our nodes\r\n\r\n# it's \"from\n{}Total,,13149,\r\n",
                CLEAN.replace('\n', "\r\n")
            ),
            "Years;Kind;Nodes;CPUs;kg CO₂e\n5;thin;n[1-2,4];64;4.383\n2,5;fat;gpu1;32;8.766\n",
            "nodes     cpus  kg_co2e  years\nn[1-2,4]  64    4383     5\ngpu1      32    8766     2.5\n",
            "# nodes, cpus, kg_co2e, years\nn[1-2, 4], 64, 4383 kg, 5 years\ngpu1, 32, 8766, 2.5",
        ] {
            assert_eq!(grams(file, "n4,gpu1", 96).0, Some(500.0), "{file}");
        }
    }

    #[test]
    fn a_bad_file_gets_its_line_and_cause() {
        for (file, cause) in [
            (&*CLEAN.replace("gpu1", "n2"), "line 3: line 2 also has n2"),
            (&CLEAN.replace("gpu1", "g1,g2"), "line 3: 5 fields where the header has 4"),
            (
                &CLEAN.replace("gpu1", "g[1-999999]"),
                "line 3: nodes is \"g[1-999999]\"; a list may have at most",
            ),
            (&format!("{CLEAN}a[1-150000],1,1,1\nb[1-150000],1,1,1\n"), "line 5: the file may have at most"),
            (&CLEAN.replace("2.5", "0"), "line 3: years is \"0\"; it should be a number from 0.1"),
            (&CLEAN.replace(",32,8766,2.5", ""), "line 3: cpus is \"\""),
            ("nodes;cpus;kg_co2e;years\nn1;64;4.383;5\n", "line 2: kg_co2e is \"4.383\"; its separator"),
            (
                "nodes,cpus,kg_co2e,years,note\nn1,64,4,050,5\n",
                "line 2: kg_co2e is \"4\"; three digits follow",
            ),
            ("nodes,cpus,kg_co2e,years\n", "it has no row"),
            ("nodes,cpus,tonnes,years\nn1,64,4,5\n", "line 1: the header has no column kg_co2e"),
            ("a,b,c,d\nn1,64,4,5\n", "there is no header"),
            ("\n", "it is empty"),
        ] {
            let error = format!("{:#}", Embodied::read(file.as_bytes()).err().unwrap());
            assert!(error.starts_with(cause), "{file}: {error}");
        }
    }
}
