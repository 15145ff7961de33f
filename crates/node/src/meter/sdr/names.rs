//! What a power sensor's name and entity say about it.

use crate::ipmi::sdr::Sensor;

const POWER_SUPPLY: u8 = 0x0A;
/// IPMI's entities for processors, disks, memory, add-in cards, backplanes and fans.
const PART_ENTITIES: [u8; 11] = [0x03, 0x04, 0x08, 0x0B, 0x0D, 0x0F, 0x1A, 0x1D, 0x1E, 0x20, 0x41];

/// These two lists are matched within a word, and the others against whole words.
const NO_MEASUREMENT: &str = "limit max peak budget rated headroom alloc capa capp thresh";
const PARTS: &str = "cpu proc mem dimm dram fan gpu pci hdd ssd nvme disk drive stor riser core sock pkg pack \
                     fpga plane standby stby pump accel";

const SHORT_NO_MEASUREMENT: &str = "cap min";
const SHORT_PARTS: &str = "io nic ocp vr aux bp soc pch gb hgx sxm oam ubb v";
const SUPPLY: &str = "ps psu psus pws supply supplies";
const INPUT: &str = "in input pin ac";
const OUTPUT: &str = "out output pout dc";
const THIS_NODE: &str = "node sled blade";
const ENCLOSURE: &str = "chassis enclosure shelf";
const GENERAL: &str = "total tot sum all sys system platform server consumption consumed meter usage level board mb hsc \
                       power pwr pw watt watts w avg average sensor reading";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// The node, and explicitly not the enclosure that it shares.
    ThisNode,
    Whole(Side),
    /// All of an enclosure, which may hold other nodes too.
    Enclosure,
    /// A power supply, with the number, letter or other word that tells it from the others.
    Supply(Option<String>, Side),
    Part,
    Unknown,
    /// A limit or a peak.
    NoMeasurement,
}

/// Where a power supply is measured, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Input,
    Unstated,
    Output,
}

pub fn meaning(sensor: &Sensor) -> Meaning {
    let words = words(&sensor.name);
    let is_in = |word: &str, list: &str| list.split(' ').any(|listed| listed == word);
    let has = |list: &str| words.iter().any(|word| is_in(word, list));
    let within = |list: &str| list.split(' ').any(|listed| words.iter().any(|word| word.contains(listed)));
    let is_number = |word: &&String| word.starts_with(|c: char| c.is_ascii_digit());
    let side = match (has(INPUT), has(OUTPUT)) {
        (true, false) => Side::Input,
        (false, true) => Side::Output,
        _ => Side::Unstated,
    };
    let known = [GENERAL, SUPPLY, INPUT, OUTPUT, THIS_NODE, ENCLOSURE];
    let others: Vec<_> = words.iter().filter(|word| !known.iter().any(|list| is_in(word, list))).collect();
    let number = others.iter().copied().find(|word| is_number(word) || word.len() == 1);
    if within(NO_MEASUREMENT) || has(SHORT_NO_MEASUREMENT) {
        Meaning::NoMeasurement
    } else if within(PARTS) || has(SHORT_PARTS) || PART_ENTITIES.contains(&sensor.entity) {
        Meaning::Part
    } else if (has(SUPPLY) || sensor.entity == POWER_SUPPLY) && !has(THIS_NODE) {
        Meaning::Supply(number.or(others.first().copied()).cloned(), side)
    } else if !others.is_empty() || words.is_empty() {
        Meaning::Unknown
    } else if has(THIS_NODE) {
        Meaning::ThisNode
    } else if has(ENCLOSURE) {
        Meaning::Enclosure
    } else {
        Meaning::Whole(side)
    }
}

/// In lower case. `PS1AvgPwr_In` has the words ps, 1, avg, pwr and in.
fn words(name: &str) -> Vec<String> {
    let (mut words, mut last) = (Vec::<String>::new(), ' ');
    for c in name.chars() {
        let goes_on = last.is_ascii_alphanumeric()
            && last.is_ascii_digit() == c.is_ascii_digit()
            && !(last.is_ascii_lowercase() && c.is_ascii_uppercase());
        match words.last_mut() {
            _ if !c.is_ascii_alphanumeric() => {}
            Some(word) if goes_on => word.push(c.to_ascii_lowercase()),
            _ => words.push(c.to_ascii_lowercase().into()),
        }
        last = c;
    }
    words
}
