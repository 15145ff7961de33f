//! Checks of what was learned of the node.

use crate::findings::Findings;
use crate::ui::learned::LearnedFacts;

pub fn check(learned: &LearnedFacts, findings: &mut Findings) {
    if let Some(gain) = learned.cpu_gain.filter(|_| learned.rapl_reads_high) {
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
    use crate::samples::learned_node;

    #[test]
    fn only_the_samplers_verdict_on_rapl_gives_a_warning() {
        let checks = |verdict| {
            let (mut summary, mut findings) = (learned_node(), Findings::default());
            let model = summary.model.as_mut().unwrap();
            (model.fit.cpu.as_mut().unwrap().value, model.rapl_reads_high) = (0.7, verdict);
            check(&LearnedFacts::of(&summary).unwrap(), &mut findings);
            Vec::from_iter(findings.0.iter().map(|finding| finding.check))
        };
        assert_eq!([true, false].map(checks), [vec!["cpu-gain"], vec![]]);
    }
}
