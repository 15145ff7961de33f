//! What the user should know about a trace that was replayed.

use sjoule_node::text::{counted, first_few};

use super::player::Player;
use super::rows;

pub fn of(player: &Player, unknown: &[String]) -> Vec<String> {
    let steps = &player.steps;
    let endless: Vec<_> =
        steps.all.iter().filter(|step| step.ended.is_none()).map(|step| &step.name).collect();
    let warnings = [
        (!unknown.is_empty())
            .then(|| format!("skipped what this release does not know: {}", first_few(unknown))),
        (!player.has_readings).then(|| "the trace has no reading".into()),
        (player.has_readings && !player.had_total).then(|| {
            "the trace has readings, but no meter ever gave the node's total; check its EnergySource and its failures".into()
        }),
        player.had_shares.then(|| {
            "the node had EnergyAttribution=share, but a replay charges each step the whole node".into()
        }),
        (player.dropped > 0)
            .then(|| format!("{} were dropped while the trace was taken", counted(player.dropped, "row"))),
        (player.gaps > 0).then(|| {
            format!(
                "the trace has {}; steps that ran then may differ from Slurm's figures",
                counted(player.gaps, "gap")
            )
        }),
        player.silent.as_ref().map(|(meter, since)| {
            format!(
                "{meter} has no row for over a minute after {:.3} s, while a step runs; its last power stands in",
                rows::seconds(*since)
            )
        }),
        steps.unconfirmed.as_ref().map(|name| {
            format!("step {name} ends on a surprising reading that no second one confirms, so its figure lacks that reading")
        }),
        steps.without_begin.as_ref().map(|(name, rows)| {
            format!("skipped {} of steps that have no begin, such as {name}", counted(rows, "row"))
        }),
        steps.duplicate_name.as_ref().map(|name| {
            format!("two steps called {name} run at once; each end is taken for the one that began last")
        }),
        (!endless.is_empty()).then(|| {
            format!(
                "these steps have no end, and are charged as far as the trace shows them: {}",
                first_few(endless)
            )
        }),
    ];
    warnings.into_iter().flatten().collect()
}
