//! A channel's recent totals, from which its energy in any recent span is read.

use std::time::Duration;

use crate::{Energy, FRESH, Moment, POWER_WINDOW, Power};

/// Power is measured over at least this long. It is measured over more than `LONGEST_WINDOW` only if no shorter span
/// has readings.
const SHORTEST_WINDOW: Duration = Duration::from_millis(450);
const LONGEST_WINDOW: Duration = Duration::from_millis(3200);
/// A reading that comes this soon after a step's start or end counts as taken at that edge.
const AT_EDGE: Duration = Duration::from_millis(10);
/// The power that follows a gap is first used this long after the gap, and is final after `FINAL_AFTER_GAP`.
const FIRST_AFTER_GAP: Duration = Duration::from_millis(200);
const FINAL_AFTER_GAP: Duration = Duration::from_millis(1500);
/// A gap begins when the next reading was due, which is this long after the last.
const USUAL_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Point {
    pub at: Moment,
    pub total: Energy,
    /// Whether the energy since the point before is an estimate.
    pub estimated: bool,
    /// Whether this point stands for a step's edge, and not for a reading.
    pub inserted: bool,
}

/// A step's start or end that fell in a gap between readings. The power after the gap will tell how much of the gap's
/// energy came after the edge.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OpenEdge {
    pub at: Moment,
    /// The reading that ended the gap.
    pub until: Moment,
    /// The most energy that can have been used after the edge. `None` if nothing measured the gap.
    pub room: Option<Energy>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    /// In the order of time.
    pub points: Vec<Point>,
    pub open_edge: Option<OpenEdge>,
}

impl History {
    pub fn last(&self) -> Option<Point> {
        self.points.last().copied()
    }

    /// The points that stand for readings.
    pub(crate) fn readings(&self) -> impl Iterator<Item = &Point> {
        self.points.iter().filter(|point| !point.inserted)
    }

    /// The last point at or before `moment`, and the first point after it.
    pub(crate) fn around(&self, moment: Moment) -> (Option<Point>, Option<Point>) {
        let (before, after) = self.points.split_at(self.points.partition_point(|point| point.at <= moment));
        (before.last().copied(), after.first().copied())
    }

    /// The total at `moment`, by interpolation. It is constant before the first point and after the last.
    pub fn total_at(&self, moment: Moment) -> Energy {
        match self.around(moment) {
            (Some(from), Some(to)) => from.total + (to.total - from.total).part(from.at..to.at, moment),
            (from, to) => from.or(to).map_or(Energy::ZERO, |point| point.total),
        }
    }

    /// Whether the points give the energy up to `moment`. An open edge must have had its first estimate.
    pub(crate) fn reaches(&self, moment: Moment) -> bool {
        let needed = self.open_edge.map_or(moment, |edge| moment.max(edge.until + FIRST_AFTER_GAP));
        self.last().is_some_and(|last| last.at >= needed)
    }

    /// How much of `from..to` lies in gaps that were estimated. `ends_in_gap` says that a gap follows the last point.
    pub(crate) fn estimated_time(&self, from: Moment, to: Moment, ends_in_gap: bool) -> Duration {
        let first = self.points.partition_point(|point| point.at <= from).saturating_sub(1);
        let pairs = self.points[first..].windows(2).take_while(|pair| pair[0].at < to);
        let closed = pairs.filter(|pair| pair[1].estimated).map(|pair| (pair[0], pair[1].at));
        let gaps = closed.chain(self.last().filter(|_| ends_in_gap).map(|last| (last, to)));
        gaps.map(|(start, end)| {
            let began = if start.inserted { start.at } else { start.at + USUAL_PERIOD };
            end.min(to).since(began.max(from))
        })
        .sum()
    }

    /// Starts a new history at `total`. The time from `since` to `at` is estimated once the power after `at` is known.
    pub fn begin(&mut self, at: Moment, total: Energy, since: Option<Moment>) {
        *self = Self::default();
        if let Some(since) = since.filter(|&since| since < at) {
            self.points.push(Point { at: since, total, estimated: false, inserted: true });
            self.open_edge = Some(OpenEdge { at: since, until: at, room: None });
        }
        self.points.push(Point { at, total, estimated: self.open_edge.is_some(), inserted: false });
    }

    /// Gives up estimating the time before the first reading.
    pub(crate) fn close_start(&mut self) {
        self.open_edge.take_if(|edge| self.points.first().is_some_and(|first| first.at == edge.at));
    }

    pub fn push(&mut self, at: Moment, increase: Energy, estimated: bool, inserted: bool) {
        let last = self.last().unwrap_or_default();
        self.points.push(Point { at: at.max(last.at), total: last.total + increase, estimated, inserted });
    }

    /// Adds a counter's `increase`, and splits it at the steps' `edges` since the last point. `power_before` is a lower
    /// estimate of the channel's power up to those edges.
    pub fn add(
        &mut self,
        at: Moment,
        increase: Energy,
        estimated: bool,
        edges: &[Moment],
        power_before: Option<Power>,
    ) {
        let Some(last) = self.last() else { return };
        let total = last.total + increase;
        let last_edge = |after: Moment, until: Moment| {
            edges.iter().copied().filter(|&edge| after < edge && edge < until).max()
        };
        // The last reading was still fresh at this edge, so no new one was taken. Carry it forward to the edge.
        if let Some((edge, power)) = last_edge(last.at, (at - AT_EDGE).min(last.at + FRESH)).zip(power_before)
        {
            self.push(edge, (power * edge.since(last.at)).min(increase), estimated, true);
        }
        let start = self.last().unwrap_or(last);
        if let Some(edge) = last_edge(last.at + FRESH, at - AT_EDGE) {
            // Energy above the usual power may have been used before the edge, so none of it is put after the edge yet.
            let increase = total - start.total;
            let mean = increase.per(at.since(start.at));
            let cautious = power_before.map_or(mean, |power| power.min(mean));
            self.push(edge, increase - cautious * at.since(edge), estimated, true);
            let room = (!estimated).then(|| increase - cautious * edge.since(start.at));
            self.open_edge = Some(OpenEdge { at: edge, until: at, room });
        }
        self.push(at, total - self.total_at(at), estimated, false);
        self.revise_open_edge(at);
    }

    /// Estimates the time from the open edge to the end of its gap at the power that followed the gap.
    fn revise_open_edge(&mut self, now: Moment) {
        let Some(edge) = self.open_edge.filter(|edge| now >= edge.until + FIRST_AFTER_GAP) else { return };
        let at_end = self.total_at(edge.until);
        let likely = (self.total_at(now) - at_end).per(now.since(edge.until)) * edge.until.since(edge.at);
        let change = likely.min(edge.room.unwrap_or(likely)) - (at_end - self.total_at(edge.at));
        for point in &mut self.points {
            match edge.room {
                Some(_) if point.inserted && point.at == edge.at => point.total -= change,
                None if point.at >= edge.until => point.total += change,
                _ => {}
            }
        }
        self.open_edge.take_if(|edge| now >= edge.until + FINAL_AFTER_GAP);
    }

    /// Removes `energy` that a counter showed and then did not confirm. Returns false if that is more than the recent
    /// readings added.
    pub(crate) fn take_back(&mut self, at: Moment, energy: Energy) -> bool {
        let total = self.total_at(at) - energy;
        let mut measured = self.points.iter().rev().take_while(|point| !point.estimated);
        if !measured.any(|point| point.total < total) {
            return false;
        }
        self.points.retain(|point| point.total < total);
        self.open_edge = None;
        self.push(at, total - self.total_at(at), false, false);
        true
    }

    /// The mean power over the last readings, if they span enough time with no estimate in between.
    pub fn power(&self) -> Option<Power> {
        let last = self.last()?;
        let measured = self.points.windows(2).rev().take_while(|pair| !pair[1].estimated).map(|pair| pair[0]);
        let mut base = None;
        for point in measured.filter(|point| !point.inserted) {
            let span = last.at.since(point.at);
            if span > LONGEST_WINDOW && base.is_some() {
                break;
            }
            base = (span >= SHORTEST_WINDOW).then_some(point);
            if span + FRESH >= POWER_WINDOW {
                break;
            }
        }
        base.map(|base| (last.total - base.total).per(last.at.since(base.at)))
    }

    /// Drops the old points, except those that are needed for the power, for the time from `settled` on, or for a time
    /// in `keep`.
    pub(crate) fn prune(&mut self, settled: Moment, keep: &[Moment]) {
        let Some(last) = self.last() else { return };
        let open_edge = self.open_edge.map_or(last.at, |edge| edge.at);
        let oldest = settled.min(open_edge).min(last.at - LONGEST_WINDOW);
        let mut needed = vec![false; self.points.len()];
        for &moment in keep.iter().chain([&oldest]) {
            let after = self.points.partition_point(|point| point.at <= moment);
            needed.iter_mut().take(after + 1).skip(after.saturating_sub(1)).for_each(|needed| *needed = true);
        }
        let mut needed = needed.into_iter();
        self.points.retain(|point| needed.next() == Some(true) || point.at > oldest);
    }
}
