use anyhow::bail;
use proptest::prelude::*;

use super::*;
use crate::budget::{Budget, Usage};

const NOW: Timestamp = Timestamp::constant(1_750_000_000, 0);
const ACCOUNTS: [&str; 2] = ["bio", "physics"];

/// A site on which the process is killed at its `calls_left`th call, before or after the call has its effect.
#[derive(Default)]
struct FakeSite {
    limits: BTreeMap<String, JobLimit>,
    saved: Stops,
    calls_left: Option<u32>,
    dies_after_effect: bool,
    is_dead: bool,
    ignores_writes: bool,
}

impl FakeSite {
    fn new(limits: [JobLimit; 2]) -> Self {
        Self { limits: ACCOUNTS.map(String::from).into_iter().zip(limits).collect(), ..Self::default() }
    }

    fn call(&mut self, effect: impl FnOnce(&mut Self)) -> anyhow::Result<()> {
        let dies = self.calls_left == Some(0);
        self.calls_left = self.calls_left.map(|calls| calls.saturating_sub(1));
        if !self.is_dead && (!dies || self.dies_after_effect) {
            effect(self);
        }
        self.is_dead |= dies;
        if self.is_dead { bail!("killed") } else { Ok(()) }
    }

    /// Runs `--enforce` on a file in which each account has 10 kWh, and has used as much as `used_kwh` says.
    fn enforce(&mut self, file: &str, used_kwh: [Option<f64>; 2]) -> anyhow::Result<Vec<(String, Event)>> {
        self.enforce_with(file, used_kwh, 10.0, NOW - jiff::SignedDuration::from_hours(1))
    }

    fn enforce_with(
        &mut self,
        file: &str,
        used_kwh: [Option<f64>; 2],
        kwh: f64,
        since: Timestamp,
    ) -> anyhow::Result<Vec<(String, Event)>> {
        let rows = || ACCOUNTS.into_iter().zip(used_kwh).filter_map(|(account, used)| Some((account, used?)));
        let budgets =
            rows().map(|(account, _)| Budget { line: 1, account: account.into(), kwh, since, until: None });
        let mut standings = Usage::new(budgets.collect(), NOW).standings(false);
        standings.iter_mut().zip(rows()).for_each(|(standing, (_, used))| standing.used_kwh = used);
        let mut stops = self.saved.clone();
        stops.judge("c", file.as_ref(), &mut standings, true, NOW);
        stops.apply("c", self)
    }

    fn release(&mut self) -> anyhow::Result<Vec<(String, Event)>> {
        let mut stops = self.saved.clone();
        stops.forget(None);
        stops.apply("c", self)
    }

    fn shown(&self) -> [JobLimit; 2] {
        ACCOUNTS.map(|account| self.limits[account])
    }
}

impl Site for FakeSite {
    fn limits(&mut self, _: &str) -> anyhow::Result<BTreeMap<String, JobLimit>> {
        self.call(|_| ()).map(|()| self.limits.clone())
    }

    fn set_limit(&mut self, cluster: &str, account: &str, limit: JobLimit) -> anyhow::Result<()> {
        self.call(|site| {
            let saved = &site.saved.0[cluster][account];
            let expected = if limit == STOPPED { site.limits[account] } else { limit };
            assert_eq!((saved.old, saved.phase), (expected, Phase::Changing), "the old limit is saved first");
            if !site.ignores_writes {
                site.limits.insert(account.into(), limit);
            }
        })
    }

    fn save(&mut self, stops: &Stops) -> anyhow::Result<()> {
        self.call(|site| site.saved = stops.clone())
    }
}

#[test]
fn an_account_waits_until_the_last_of_its_spent_budgets_has_gone() {
    let mut site = FakeSite::new([Some(7), None]);
    site.enforce("a", [Some(10.0), Some(11.0)]).unwrap();
    site.enforce("b", [Some(12.0), Some(9.0)]).unwrap();
    assert_eq!(site.shown(), [STOPPED; 2]);
    site.enforce("a", [None, None]).unwrap();
    assert_eq!(site.shown(), [STOPPED, None]);
    site.enforce("b", [None, Some(9.0)]).unwrap();
    assert_eq!((site.shown(), site.saved.0["c"].len()), ([Some(7), None], 0));
}

#[test]
fn a_lower_figure_releases_nothing_but_a_higher_budget_or_a_new_period_does() {
    let (mut site, since) = (FakeSite::new([None; 2]), NOW - jiff::SignedDuration::from_hours(1));
    site.enforce("a", [Some(11.0), Some(15.0)]).unwrap();
    site.enforce("a", [Some(0.0); 2]).unwrap();
    assert_eq!(site.shown(), [STOPPED; 2]);
    site.enforce_with("a", [Some(0.0); 2], 12.0, since).unwrap();
    assert_eq!(site.shown(), [None, STOPPED]);
    site.enforce_with("a", [Some(0.0); 2], 12.0, NOW).unwrap();
    assert_eq!(site.shown(), [None; 2]);
}

#[test]
fn what_somebody_else_has_set_is_left_alone() {
    let mut site = FakeSite::new([STOPPED, Some(7)]);
    let events = site.enforce("a", [Some(11.0); 2]).unwrap();
    assert!(matches!(events[..], [(_, Event::AlreadyZero), (_, Event::Stopped(Some(7)))]), "{events:?}");
    for limit in [Some(3), STOPPED] {
        site.limits.insert("physics".into(), limit);
        site.enforce("a", [Some(11.0); 2]).unwrap();
        assert_eq!(site.shown(), [STOPPED, limit]);
    }
    site.release().unwrap();
    assert_eq!((site.shown(), site.saved.0["c"].len()), ([STOPPED; 2], 0));
}

#[test]
fn a_stop_ends_with_its_budget_even_if_its_file_is_no_longer_enforced() {
    let mut site = FakeSite::new([Some(7), None]);
    site.enforce("old", [Some(11.0); 2]).unwrap();
    for (stop, seconds) in site.saved.0.get_mut("c").unwrap().values_mut().zip([0, 1]) {
        stop.budgets.values_mut().for_each(|spent| spent.until = Some(NOW.as_second() + seconds));
    }
    site.enforce("new", [None; 2]).unwrap();
    assert_eq!(site.shown(), [Some(7), STOPPED]);
    assert_eq!(site.saved.held_without("c", &[]), [(&"physics".into(), &"old".into())]);
}

#[test]
fn a_database_without_the_cluster_costs_no_old_limit() {
    let mut site = FakeSite::new([Some(7), None]);
    site.enforce("a", [Some(11.0), None]).unwrap();
    let limits = std::mem::take(&mut site.limits);
    assert!(site.release().is_err());
    site.limits = limits;
    site.release().unwrap();
    assert_eq!(site.shown(), [Some(7), None]);
}

#[derive(Clone, Debug)]
enum Action {
    /// The file, and for each account whether its row is there and spent.
    Enforce(&'static str, [bool; 2]),
    Release,
}

fn any_action() -> impl Strategy<Value = (Action, Option<u32>, [bool; 2])> {
    let enforce = (prop::sample::select(vec!["a", "b"]), any::<[bool; 2]>())
        .prop_map(|(file, spent)| Action::Enforce(file, spent));
    (
        prop_oneof![4 => enforce, 1 => Just(Action::Release)],
        prop::option::weighted(0.6, 0..7_u32),
        [prop::bool::weighted(0.5), prop::bool::weighted(0.1)],
    )
}

proptest! {
    #![proptest_config(sjoule_energy::testing::seeded())]

    #[test]
    fn no_kill_and_no_lost_write_leaves_an_account_stopped_or_loses_its_limit(
        own in prop::array::uniform2(prop::option::of(0..3_u32)),
        actions in prop::collection::vec(any_action(), 0..12),
    ) {
        let mut site = FakeSite::new(own);
        for (action, calls_left, [dies_after_effect, ignores_writes]) in actions {
            site = FakeSite { calls_left, dies_after_effect, ignores_writes, is_dead: false, ..site };
            let (result, spent) = match action {
                Action::Enforce(file, spent) => (site.enforce(file, spent.map(|is_spent| is_spent.then_some(11.0))), spent),
                Action::Release => (site.release(), [false; 2]),
            };
            for at in 0..2 {
                let must_wait = result.is_ok() && !ignores_writes && spent[at];
                prop_assert!(site.shown()[at] == STOPPED || site.shown()[at] == own[at] && !must_wait);
            }
        }
        site = FakeSite { limits: site.limits, saved: site.saved, ..FakeSite::default() };
        site.release().unwrap();
        prop_assert_eq!(site.shown(), own);
        prop_assert!(site.saved.0.values().all(BTreeMap::is_empty));
    }
}
