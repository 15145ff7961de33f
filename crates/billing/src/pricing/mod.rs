//! Splits a run's energy over time, and prices what falls in the period.

use std::ops::Range;

use jiff::civil::Date;
use jiff::{SignedDuration, Timestamp};

use super::calendar::Calendar;
use super::recorded::{Part, Usage};
use super::sum::{Amounts, Recorded};
use crate::tool::rates::{Charge, Rates};

/// Records that leave out less of a run than this are taken as complete.
const SHORTEST_GAP: SignedDuration = SignedDuration::from_secs(60);

/// What a run is billed for one day, or for the whole period if days do not matter.
#[derive(Clone, Copy, Debug)]
pub struct Portion {
    pub day: Option<Date>,
    pub amounts: Amounts,
}

/// A run's bill.
#[derive(Debug, Default)]
pub struct Split {
    /// In the order of time.
    pub portions: Vec<Portion>,
    /// Of the joules that are billed, those that were used outside the period.
    pub outside_joules: u64,
}

pub struct Splitter<'a> {
    pub calendar: &'a Calendar,
    pub rates: &'a Rates,
    /// Whether a run is billed when it used its energy. Otherwise all of it is billed at its end.
    pub prorate: bool,
}

/// Energy that is still to be rounded and priced.
struct Piece {
    /// Within the run, and not divided by a cut of the calendar.
    span: Range<Timestamp>,
    usage: Usage,
    is_recorded: bool,
}

impl Splitter<'_> {
    /// Splits `joules` as the `recorded` parts of `run` show, and evenly where there are none.
    pub fn split(
        &self,
        joules: u64,
        run: &Range<Timestamp>,
        recorded: &[Part],
        into: &mut Split,
    ) -> anyhow::Result<()> {
        into.portions.clear();
        into.outside_joules = 0;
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
                into.outside_joules += whole;
            }
            let amounts = self.amounts(piece, whole)?;
            let day = last_day.unwrap_or_else(|| self.calendar.day(piece.span.start));
            match into.portions.last_mut().filter(|last| last.day == day) {
                Some(last) => last.amounts += amounts,
                None => into.portions.push(Portion { day, amounts }),
            }
        }
        Ok(())
    }

    fn pieces(&self, joules: f64, run: &Range<Timestamp>, recorded: &[Part]) -> Vec<Piece> {
        let known: f64 = recorded.iter().map(|part| part.usage.joules).sum();
        let gaps = if known == 0.0 {
            vec![run.clone()]
        } else if known < joules {
            gaps(run, recorded)
        } else {
            Vec::new()
        };
        // What the records lack was used in their gaps. If they have none, they give only the shape.
        let scale = if gaps.is_empty() { joules / known } else { 1.0 };
        let last_instant = (run.end - SignedDuration::from_millis(1)).max(run.start);
        let mut pieces = Vec::with_capacity(recorded.len() + 2);
        pieces.extend(recorded.iter().map(|Part { span, usage }| {
            // A node's times are a little off sacct's, which decide to which periods a run belongs.
            let start = span.start.clamp(run.start, last_instant);
            Piece {
                span: start..span.end.clamp(start, run.end),
                usage: scaled(usage, scale),
                is_recorded: true,
            }
        }));
        let seconds = |span: &Range<Timestamp>| span.end.duration_since(span.start).as_secs_f64();
        let all: f64 = gaps.iter().map(seconds).sum();
        for gap in gaps {
            let of_gap = (joules - known) * if all > 0.0 { seconds(&gap) / all } else { 1.0 };
            pieces.extend(self.calendar.parts(gap).map(|(span, fraction)| {
                let joules = of_gap * fraction;
                Piece {
                    span,
                    usage: Usage { joules, unpriced_joules: joules, ..Usage::default() },
                    is_recorded: false,
                }
            }));
        }
        pieces
    }

    fn amounts(&self, Piece { span, usage, is_recorded }: &Piece, whole: u64) -> anyhow::Result<Amounts> {
        let mut charge = Charge::default();
        if self.rates.vary() && usage.joules > 0.0 {
            charge = usage.charge;
            if usage.unpriced_joules > 0.0 {
                charge += self.rates.charge(usage.unpriced_joules, span)?;
            }
            charge = charge.scaled(whole as f64 / usage.joules);
        }
        let recorded =
            Recorded { estimated_joules: usage.estimated_joules, idle_gpu_joules: usage.idle_gpu_joules };
        Ok(Amounts { joules: whole, charge, recorded: is_recorded.then_some(recorded) })
    }
}

/// The times in `run` that no part covers. `parts` are in the order of their starts.
fn gaps(run: &Range<Timestamp>, parts: &[Part]) -> Vec<Range<Timestamp>> {
    let (mut gaps, mut covered) = (Vec::new(), run.start);
    for span in parts.iter().map(|part| part.span.clone()).chain(std::iter::once(run.end..run.end)) {
        let end = span.start.min(run.end);
        if end.duration_since(covered) >= SHORTEST_GAP {
            gaps.push(covered..end);
        }
        covered = covered.max(span.end);
    }
    gaps
}

fn scaled(usage: &Usage, factor: f64) -> Usage {
    Usage {
        joules: usage.joules * factor,
        estimated_joules: usage.estimated_joules * factor,
        idle_gpu_joules: usage.idle_gpu_joules * factor,
        charge: usage.charge.scaled(factor),
        unpriced_joules: usage.unpriced_joules * factor,
        ..*usage
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;
    use proptest::prelude::*;

    use super::*;
    use crate::tool::period::Period;

    fn at(seconds: i64) -> Timestamp {
        // Two days before clocks go back in Europe.
        Timestamp::from_second(1_761_264_000 + seconds).unwrap()
    }

    fn billed(joules: u64, run: &Range<Timestamp>, period: Period, recorded: &[Part]) -> Vec<u64> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let calendar = Calendar { period, zone, has_days: true };
        let (splitter, mut split) =
            (Splitter { calendar: &calendar, rates: &Rates::default(), prorate: true }, Split::default());
        splitter.split(joules, run, recorded, &mut split).unwrap();
        split.portions.iter().map(|portion| portion.amounts.joules).collect()
    }

    #[test]
    fn the_day_on_which_clocks_go_back_has_25_hours() {
        assert_eq!(billed(72, &(at(0)..at(72 * 3600)), Period::default(), &[]), [22, 24, 25, 1]);
    }

    #[test]
    fn what_the_records_lack_was_used_in_their_gap() {
        let first_day =
            [Part { span: at(0)..at(22 * 3600), usage: Usage { joules: 10.0, ..Usage::default() } }];
        assert_eq!(billed(100, &(at(0)..at(30 * 3600)), Period::default(), &first_day), [10, 90]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn two_periods_add_up_to_the_runs_joules(
            joules in 0..1_000_000_000_000_000_u64,
            length in prop_oneof![0..3_i64, 0..400_000_i64],
            cut in prop_oneof![-1..4_i64, 0..400_000_i64],
            parts in prop::collection::vec((-2..400_000_i64, 0.0..1e12), 0..4),
        ) {
            let part = |(start, joules)| Part { span: at(start)..at(start + 1), usage: Usage { joules, ..Usage::default() } };
            let mut recorded: Vec<_> = parts.into_iter().map(part).collect();
            recorded.sort_by_key(|part| part.span.start);
            let periods = [Period { since: None, until: Some(at(cut)) }, Period { since: Some(at(cut)), until: None }];
            let run = at(0)..at(length);
            let periods = periods.into_iter().filter(|period| period.overlaps(&run));
            prop_assert_eq!(periods.flat_map(|period| billed(joules, &run, period, &recorded)).sum::<u64>(), joules);
        }
    }
}
