//! A job's phases: the marks that start them, and what the job used in each.
//!
//! They only divide what the job is charged. No charge is ever worked out from them.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Duration;

use super::piece::PieceUsage;
use crate::{Energy, Fraction, Moment};

/// The phase before a job's first mark.
pub const START: &str = "(start)";
/// The phase that takes all that is beyond the limits.
pub const OTHER: &str = "(other)";
const OTHER_PLACE: u8 = 1;
/// On a receipt, the phase of the energy that the records lack, or whose marks its reader cannot see yet.
pub const UNKNOWN: &str = "(unknown)";

/// In bytes. A control character counts as the six that it takes in a record.
pub const LONGEST_NAME: usize = 64;
/// How many names a job may have on a node, besides those two.
pub const MOST_NAMES: usize = 64;
/// How many marks' times an entry keeps. An account keeps as many of its settled time.
pub const MOST_MARKS: usize = 64;
/// A job's allowance of marks is for any time of this length. It may have `MOST_WINDOWS` of them that are not settled.
const WINDOW: Duration = Duration::from_secs(3);
const MOST_WINDOWS: usize = 48;

/// Both lists are empty until the job's first mark.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Phases {
    /// [`START`], [`OTHER`], and then the job's own in the order of their first marks.
    pub list: Vec<Phase>,
    /// In the order of time. A mark of [`OTHER`] also stands for several whose times were dropped.
    pub marks: Vec<Mark>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Phase {
    pub name: String,
    pub usage: PieceUsage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mark {
    pub at: Moment,
    /// The place of its phase in the list.
    pub phase: u8,
}

/// What came of a mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marked {
    /// False if the job was in that phase already.
    pub starts_phase: bool,
    /// The limit for which the phase is [`OTHER`], if it is.
    pub beyond: Option<Limit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    LengthOfName,
    /// The job may have only this many names.
    Names(usize),
}

impl Phases {
    /// Those of a job that has used `usage` since it `began`, and has made no mark yet.
    pub fn new(began: Moment, usage: PieceUsage) -> Self {
        let list = [(START, usage), (OTHER, PieceUsage::default())];
        let list = list.map(|(name, usage)| Phase { name: name.into(), usage }).into();
        Self { list, marks: vec![Mark { at: began, phase: 0 }] }
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// How many names it has besides [`START`] and [`OTHER`].
    pub(crate) fn own_names(&self) -> usize {
        self.list.len().saturating_sub([START, OTHER].len())
    }

    /// Starts the phase `name` at `at`. The job may have `allowance` names, and as many marks in a [`WINDOW`].
    pub(super) fn mark(&mut self, name: &str, at: Moment, settled: Moment, allowance: usize) -> Marked {
        let found = self.place_for(if [START, UNKNOWN].contains(&name) { OTHER } else { name }, allowance);
        let (phase, last) = (found.unwrap_or(OTHER_PLACE), self.marks.last().copied().unwrap_or_default());
        let starts_phase = last.phase != phase;
        if starts_phase {
            self.marks.push(Mark { at: at.max(last.at).max(settled), phase });
            for (since, most) in [(settled.max(at - WINDOW), allowance), (settled, MOST_WINDOWS * allowance)]
            {
                self.join_marks(self.marks.partition_point(|mark| mark.at <= since)..self.marks.len(), most);
            }
        }
        Marked { starts_phase, beyond: found.err() }
    }

    fn place_for(&mut self, name: &str, most_names: usize) -> Result<u8, Limit> {
        let length: usize = name.bytes().map(|byte| if byte < b' ' { 6 } else { 1 }).sum();
        match self.list.iter().position(|phase| phase.name == name) {
            Some(place) => Ok(place as u8),
            None if length > LONGEST_NAME => Err(Limit::LengthOfName),
            None if self.own_names() >= most_names => Err(Limit::Names(most_names)),
            None => {
                self.list.push(Phase { name: name.into(), usage: PieceUsage::default() });
                Ok((self.list.len() - 1) as u8)
            }
        }
    }

    /// Keeps the times of at most [`MOST_MARKS`] marks up to `settled`. Those that are `recorded` go first.
    pub(super) fn forget_marks(&mut self, settled: Moment, recorded: Moment) {
        let [count, recorded] =
            [settled, recorded].map(|at| self.marks.partition_point(|mark| mark.at <= at));
        let dropped = count.saturating_sub(MOST_MARKS).min(recorded.saturating_sub(1));
        self.marks.drain(..dropped);
        self.join_marks(0..count - dropped, MOST_MARKS);
    }

    /// Leaves at most `most` of the marks in `places`: the last, those of the longest phases, and one of [`OTHER`] for
    /// each run of the rest.
    fn join_marks(&mut self, places: Range<usize>, most: usize) {
        if places.len() <= most {
            return;
        }
        let marks = &self.marks[places.clone()];
        let mut longest =
            Vec::from_iter((0..marks.len() - 1).filter(|&place| marks[place].phase != OTHER_PLACE));
        longest.sort_by_key(|&place| Reverse(marks[place + 1].at.since(marks[place].at)));
        let (mut is_kept, mut count) = (vec![false; marks.len()], 2);
        is_kept[marks.len() - 1] = true;
        for place in longest {
            // Each neighbour that is not kept stays a run of its own.
            let more = usize::from(place > 0 && !is_kept[place - 1]) + usize::from(!is_kept[place + 1]);
            if count + more <= most {
                (is_kept[place], count) = (true, count + more);
            }
        }
        let joined = marks.iter().enumerate().filter_map(|(place, &mark)| match is_kept[place] {
            true => Some(mark),
            false => (place == 0 || is_kept[place - 1]).then_some(Mark { phase: OTHER_PLACE, ..mark }),
        });
        self.marks.splice(places, Vec::from_iter(joined));
    }

    /// For an entry: drops the names that have nothing in it, and adds all but the `most` largest to [`OTHER`].
    pub(crate) fn keep_names(&mut self, most: usize) {
        let first = usize::from(OTHER_PLACE) + 1;
        let has_mark = |place| self.marks.iter().any(|mark| usize::from(mark.phase) == place);
        let is_used = |&place: &usize| {
            let usage = &self.list[place].usage;
            !usage.time.is_zero() || usage.energy != Energy::ZERO || has_mark(place)
        };
        let mut kept = Vec::from_iter((first..self.list.len()).filter(is_used));
        kept.sort_by_key(|&place| Reverse(self.list[place].usage.energy));
        kept.truncate(most);
        for place in (first..self.list.len()).rev().filter(|place| !kept.contains(place)) {
            let dropped = self.list.remove(place);
            self.list[usize::from(OTHER_PLACE)].usage += &dropped.usage;
            for mark in self.marks.iter_mut().filter(|mark| usize::from(mark.phase) >= place) {
                mark.phase = if usize::from(mark.phase) == place { OTHER_PLACE } else { mark.phase - 1 };
            }
        }
    }

    /// The parts of `time` between its marks, each with its phase's place. Time before the first mark is left out.
    pub fn within(&self, time: Range<Moment>) -> impl Iterator<Item = (Range<Moment>, usize)> {
        let first = self.marks.partition_point(|mark| mark.at <= time.start).saturating_sub(1);
        let marks = &self.marks[first..];
        let ends = marks.iter().skip(1).map(|next| next.at).chain([time.end]);
        let parts = marks.iter().zip(ends).take_while(move |(mark, _)| mark.at < time.end);
        parts
            .map(move |(mark, end)| (mark.at.max(time.start)..end.min(time.end), usize::from(mark.phase)))
            .filter(|(part, place)| !part.is_empty() && *place < self.list.len())
    }

    /// Adds what the job used in `time`, which no mark divides.
    pub(super) fn book(&mut self, time: Range<Moment>, usage: &PieceUsage) {
        let place = self.within(time).next().map(|(_, place)| place);
        place.into_iter().for_each(|place| self.list[place].usage += usage);
    }

    /// Gives each phase its part of a correction of `time`. Where the marks' times were dropped, no phase gets any.
    pub(super) fn correct(&mut self, time: &Range<Moment>, energy: Energy) {
        for (part, place) in Vec::from_iter(self.within(time.clone())) {
            if place != usize::from(OTHER_PLACE) {
                self.list[place].usage.energy += energy.during(time, &part);
            }
        }
    }

    /// With only the marks that an entry for `time` keeps.
    pub(super) fn with_marks_of(mut self, time: Range<Moment>) -> Self {
        let marks = self.within(time).map(|(part, place)| Mark { at: part.start, phase: place as u8 });
        self.marks = marks.collect();
        self.join_marks(0..self.marks.len(), MOST_MARKS);
        self
    }

    /// The part of an entry's phases that lies `before` a moment within its `whole` time.
    pub(super) fn part(&self, before: Range<Moment>, whole: Range<Moment>) -> Self {
        let mut part = self.clone().with_marks_of(before.clone());
        let time_of = |time: &Range<Moment>, place| {
            let own = self.within(time.clone()).filter(|&(_, other)| other == place);
            own.map(|(part, _)| part.end.since(part.start)).sum()
        };
        for (place, phase) in part.list.iter_mut().enumerate() {
            phase.usage.scale(Fraction::of_time(time_of(&before, place), time_of(&whole, place)));
        }
        part
    }

    /// Becomes its increase over `taken`, and adds that to `taken`.
    pub(super) fn take_new(&mut self, taken: &mut Self) {
        taken.list.resize_with(self.list.len(), Phase::default);
        self.list
            .iter_mut()
            .zip(&mut taken.list)
            .for_each(|(own, taken)| own.usage.take_new(&mut taken.usage));
    }

    /// Adds the figures of `earlier`, but not its marks.
    pub(super) fn add(&mut self, earlier: &Self) {
        for phase in &earlier.list {
            let place = self.place_for(&phase.name, MOST_NAMES).unwrap_or(OTHER_PLACE);
            self.list[usize::from(place)].usage += &phase.usage;
        }
    }
}
