//! Spreads a run's energy over its time, and prices it. Receipts and bills both use it.

mod amounts;
mod calendar;
mod parts;

use std::ops::Range;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use smallvec::{SmallVec, smallvec};

pub use self::amounts::{Breakdown, Overhead, PricedEnergy, PricedFigures};
pub(crate) use self::calendar::Calendar;
pub(crate) use self::parts::{Usage, UsagePart, UsageParts, idle_joules, power};
use crate::rates::{Charge, Rates};
use crate::time::{BillingPeriod, TimeRange};

/// A shorter gap in a run's records is ignored.
const SHORTEST_GAP: SignedDuration = SignedDuration::from_secs(60);

pub(crate) struct Pricing<'a> {
    pub calendar: Calendar,
    pub rates: &'a Rates,
    /// Whether a run is billed when it used its energy. Otherwise all of it is billed at its end.
    pub prorate: bool,
}

/// What a run is billed.
#[derive(Debug, Default)]
pub(crate) struct PricedRun {
    /// In the order of time.
    pub portions: Portions,
    /// The part of the billed joules that was used outside the period.
    pub outside_joules: u64,
    /// The first billed time for which a file of rates has no value, in words.
    pub gap_in_rates: Option<String>,
}

/// Most runs have one or two, so they need no allocation.
pub(crate) type Portions = SmallVec<[Portion; 2]>;

/// What a run is billed between two cuts of the calendar. Unless it is prorated, it has one portion.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Portion {
    pub start: Timestamp,
    /// Set if days matter.
    pub day: Option<Date>,
    pub amounts: PricedEnergy,
    pub embodied_kg: Option<f64>,
}

/// Energy that is still to be rounded and priced.
struct Piece {
    /// Within the run, and not divided by a cut of the calendar.
    span: Range<Timestamp>,
    usage: Usage,
    is_recorded: bool,
}

impl<'a> Pricing<'a> {
    /// For a receipt, which is priced like a bill that has no period.
    pub fn of_whole_runs(rates: &'a Rates) -> Self {
        let calendar = Calendar {
            period: BillingPeriod::default(),
            zone: TimeZone::UTC,
            has_days: false,
            cuts: Vec::new(),
        };
        Self { calendar, rates, prorate: false }
    }

    /// Prices `joules` that were used during `run`: as its `recorded` parts show, and evenly where there are
    /// none.
    pub fn price(&self, joules: u64, run: &Range<Timestamp>, recorded: &[UsagePart]) -> PricedRun {
        let mut priced = PricedRun::default();
        let mut pieces = self.pieces(joules as f64, run, recorded);
        pieces.sort_by_key(|piece| piece.span.start);
        let last_day = (!self.prorate).then(|| self.calendar.day(run.end));
        // Rounding the running sum makes the whole joules of all periods add up to the run's.
        let (mut exact, mut rounded) = (0.0, 0);
        for (index, piece) in pieces.iter().enumerate() {
            exact += piece.usage.joules;
            let so_far = if index + 1 == pieces.len() { joules } else { (exact.round() as u64).min(joules) };
            let whole = so_far - std::mem::replace(&mut rounded, so_far);
            if !self.calendar.period.contains(piece.span.start) {
                if self.prorate {
                    continue;
                }
                priced.outside_joules += whole;
            }
            let (start, amounts) = (piece.span.start, self.amounts(piece, whole));
            if !amounts.charge.is_known() && priced.gap_in_rates.is_none() {
                priced.gap_in_rates = self.rates.gaps(&piece.span);
            }
            let day = last_day.unwrap_or_else(|| self.calendar.day(start));
            let cut = |time| self.calendar.further_cut(time).filter(|_| self.prorate);
            match priced.portions.last_mut().filter(|last| last.day == day && cut(last.start) == cut(start)) {
                Some(last) => last.amounts += amounts,
                None => priced.portions.push(Portion { start, day, amounts, embodied_kg: None }),
            }
        }
        priced
    }

    /// Adds `kg` of embodied emissions, which were borne evenly over `span`, to the `portions` of their prorated run.
    pub fn add_embodied(&self, kg: f64, span: Range<Timestamp>, portions: &mut Portions) {
        let mut add = |start, day, kg| {
            let place = portions.partition_point(|portion| portion.day < day);
            if portions.get(place).is_none_or(|portion| portion.day != day) {
                portions.insert(place, Portion { start, day, ..Portion::default() });
            }
            *portions[place].embodied_kg.get_or_insert(0.0) += kg;
        };
        for (part, fraction) in
            self.calendar.parts(span).filter(|(part, _)| self.calendar.period.contains(part.start))
        {
            add(part.start, self.calendar.day(part.start), kg * fraction);
        }
    }

    fn pieces(&self, joules: f64, run: &Range<Timestamp>, recorded: &[UsagePart]) -> SmallVec<[Piece; 2]> {
        let known: f64 = recorded.iter().map(|part| part.usage.joules).sum();
        let gaps = if known == 0.0 {
            smallvec![run.clone()]
        } else if known < joules {
            gaps(run, recorded)
        } else {
            SmallVec::new()
        };
        // What the records lack was used in their gaps. If there is no gap, they are scaled to `joules`.
        let scale = if gaps.is_empty() { joules / known } else { 1.0 };
        let last_instant = (run.end - SignedDuration::from_millis(1)).max(run.start);
        let mut pieces = SmallVec::new();
        pieces.extend(recorded.iter().map(|UsagePart { span, usage }| {
            // A node's clock may be wrong, so sacct's times decide to which periods a run belongs.
            let start = span.start.clamp(run.start, last_instant);
            Piece {
                span: start..span.end.clamp(start, run.end),
                usage: usage.scaled(scale),
                is_recorded: true,
            }
        }));
        let seconds = |span: &Range<Timestamp>| span.length().as_secs_f64();
        let all = (gaps.len() > 1).then(|| gaps.iter().map(seconds).sum::<f64>());
        for gap in gaps {
            let of_gap = (joules - known) * all.map_or(1.0, |all| seconds(&gap) / all);
            pieces.extend(self.calendar.parts(gap).map(|(span, fraction)| {
                let joules = of_gap * fraction;
                Piece {
                    span,
                    usage: Usage { joules, unpriced_joules: [joules; 2], ..Usage::default() },
                    is_recorded: false,
                }
            }));
        }
        pieces
    }

    fn amounts(&self, Piece { span, usage, is_recorded }: &Piece, whole: u64) -> PricedEnergy {
        let mut charge = Charge::default();
        if self.rates.vary() && usage.joules > 0.0 {
            charge = usage.charge;
            if usage.unpriced_joules != [0.0; 2] {
                let per_joule = self.rates.charge(1.0, span);
                let [for_carbon, for_price] = usage.unpriced_joules.map(|joules| per_joule.scaled(joules));
                charge += Charge { co2e_kg: for_carbon.co2e_kg, cost: for_price.cost };
            }
            charge = charge.scaled(whole as f64 / usage.joules);
        }
        PricedEnergy { joules: whole, charge, breakdown: is_recorded.then_some(usage.breakdown) }
    }
}

/// The times in `run` that no part covers. `parts` are in the order of their starts.
fn gaps(run: &Range<Timestamp>, parts: &[UsagePart]) -> SmallVec<[Range<Timestamp>; 1]> {
    let (mut gaps, mut covered) = (SmallVec::new(), run.start);
    for span in parts.iter().map(|part| part.span.clone()).chain(std::iter::once(run.end..run.end)) {
        let end = span.start.min(run.end);
        if end.duration_since(covered) >= SHORTEST_GAP {
            gaps.push(covered..end);
        }
        covered = covered.max(span.end);
    }
    gaps
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(seconds: i64) -> Timestamp {
        // Two days before clocks go back in Europe.
        Timestamp::from_second(1_761_264_000 + seconds).unwrap()
    }

    fn billed(
        joules: u64,
        run: &Range<Timestamp>,
        period: BillingPeriod,
        recorded: &[UsagePart],
    ) -> Vec<u64> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let calendar = Calendar { period, zone, has_days: true, cuts: Vec::new() };
        let pricing = Pricing { calendar, rates: &Rates::default(), prorate: true };
        pricing.price(joules, run, recorded).portions.iter().map(|portion| portion.amounts.joules).collect()
    }

    #[test]
    fn the_day_on_which_clocks_go_back_has_25_hours() {
        assert_eq!(billed(72, &(at(0)..at(72 * 3600)), BillingPeriod::default(), &[]), [22, 24, 25, 1]);
    }

    #[test]
    fn what_the_records_lack_was_used_in_their_gap() {
        let first_day =
            [UsagePart { span: at(0)..at(22 * 3600), usage: Usage { joules: 10.0, ..Usage::default() } }];
        assert_eq!(billed(100, &(at(0)..at(30 * 3600)), BillingPeriod::default(), &first_day), [10, 90]);
    }

    proptest! {
        #![proptest_config(sjoule_energy::testing::seeded())]

        #[test]
        fn two_periods_add_up_to_the_runs_joules(
            joules in 0..1_000_000_000_000_000_u64,
            length in prop_oneof![0..3_i64, 0..400_000_i64],
            cut in prop_oneof![-1..4_i64, 0..400_000_i64],
            parts in prop::collection::vec((-2..400_000_i64, 0.0..1e12), 0..4),
        ) {
            let part = |(start, joules)| UsagePart { span: at(start)..at(start + 1), usage: Usage { joules, ..Usage::default() } };
            let mut recorded: Vec<_> = parts.into_iter().map(part).collect();
            recorded.sort_by_key(|part| part.span.start);
            let periods = [BillingPeriod { since: None, until: Some(at(cut)) }, BillingPeriod { since: Some(at(cut)), until: None }];
            let run = at(0)..at(length);
            let periods = periods.into_iter().filter(|period| period.overlaps(&run));
            prop_assert_eq!(periods.flat_map(|period| billed(joules, &run, period, &recorded)).sum::<u64>(), joules);
        }
    }
}
