//! Checks of what was learned of the node.

use super::finding::Findings;
use crate::energy::Gain;
use crate::tool::learned::Learned;

/// A node draws at least 1 W for each watt of its processors. This leaves room for the meters' errors.
const LEAST_CPU_GAIN: f64 = 0.9;

pub fn check(learned: &Learned, findings: &mut Findings) {
    let gain = learned.cpu_gain.map(|gain| Gain { value: gain.value, doubt: gain.doubt, ..Gain::default() });
    if let Some(gain) = gain.filter(|gain| gain.bounds().1 < LEAST_CPU_GAIN) {
        findings.warning(
            "cpu-gain",
            format_args!("RAPL reads too high: the node's meter shows {:.3} W for each watt", gain.value),
            "run `sjoule compare`, and check the node's meter against a wall meter",
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tool::samples::learned_node;

    #[test]
    fn only_a_gain_that_is_learned_and_surely_low_gets_a_warning() {
        let checks = |value, doubt| {
            let (mut summary, mut findings) = (learned_node(), Findings::default());
            summary.model.as_mut().unwrap().fit.cpu = Some(Gain { value, doubt, ..Gain::default() });
            check(&Learned::of(&summary).unwrap(), &mut findings);
            Vec::from_iter(findings.0.iter().map(|finding| finding.check))
        };
        assert_eq!(checks(0.83, 0.02), ["cpu-gain"]);
        assert!(checks(0.85, 0.02).is_empty() && checks(0.7, 0.2).is_empty());
    }
}
