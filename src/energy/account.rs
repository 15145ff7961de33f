//! The node's energy since some moment: a step's start, or the boot.

use std::time::Duration;

use borsh::{BorshDeserialize, BorshSerialize};

use super::tally::Increment;
use super::{Energy, FRESH, Moment};

/// How much of a step must be measured before its power can stand for its unmeasured start.
const ENOUGH_TO_JUDGE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq, BorshSerialize, BorshDeserialize)]
pub struct Account {
    pub began: Moment,
    pub energy: Energy,
    /// The part of `energy` that came from a stand-in, which the first meter may yet replace.
    stood_in: Energy,
    blind: Option<BlindStart>,
}

/// A start that no reading marked. The counter cannot say how much of the gap's energy came before it.
#[derive(Clone, Debug, PartialEq, BorshSerialize, BorshDeserialize)]
struct BlindStart {
    until: Moment,
    /// The account's value at `until`.
    value: Option<Energy>,
    /// What the gap used beyond recent power: the most that can be added to the estimate.
    room: Energy,
}

/// Why a stretch counts toward the node's total.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// When its meter began to count.
    pub since: Moment,
    pub active: bool,
    /// Whether it counts only while a better meter is failing.
    pub standing_in: bool,
}

impl Account {
    pub fn new(began: Moment) -> Self {
        Self { began, ..Self::default() }
    }

    /// Credits the part of `stretch` that lies after the account's start, and returns it.
    pub fn credit(&mut self, stretch: &Increment, source: Source) -> Energy {
        let began = self.began.max(source.since);
        let before = stretch.before.unwrap_or(stretch.mean);
        let marked = self.began <= source.since.max(stretch.seen + FRESH);
        let energy = if marked && began <= stretch.from {
            stretch.energy
        } else if began >= stretch.to {
            Energy::ZERO
        } else if marked {
            (stretch.energy - before * began.since(stretch.from)).max(Energy::ZERO)
        } else {
            // The surplus of a gap may have been used before the start, so it is held back for now.
            let cautious = before.min(stretch.mean);
            if source.active {
                let surplus = (stretch.mean - cautious) * stretch.to.since(stretch.seen);
                let unknown = stretch.estimated || stretch.before.is_none();
                self.start_blind(stretch.to, if unknown { Energy::UNLIMITED } else { surplus });
            }
            cautious * stretch.to.since(began.max(stretch.from))
        };
        self.energy += energy;
        if source.standing_in {
            self.stood_in += energy;
        }
        energy
    }

    /// Notes that nothing measured the account from its start to `until`.
    pub fn start_blind(&mut self, until: Moment, room: Energy) {
        if until.since(self.began) > FRESH {
            let earlier = self.blind.take().map_or(Energy::ZERO, |blind| blind.room);
            self.blind = Some(BlindStart { until, value: None, room: room + earlier });
        }
    }

    pub fn began_blind(&self) -> bool {
        self.blind.is_some()
    }

    /// Revises a blind start from the power that followed it. `value` is the account's worth at `at`.
    pub fn revise_start(&mut self, at: Moment, value: Energy) {
        let Some(blind) = &mut self.blind else { return };
        let estimate = *blind.value.get_or_insert(value);
        let measured = at.since(blind.until);
        if measured >= ENOUGH_TO_JUDGE {
            let likely = (value - estimate).per(measured) * blind.until.since(self.began);
            self.energy += (likely.max(Energy::ZERO) - estimate).min(blind.room);
            self.blind = None;
        }
    }

    /// Ends a stand-in. If the first meter's counter ran on, and this account spans the whole gap,
    /// `counted` replaces what the stand-in gave. Returns the change.
    pub fn fail_back(&mut self, counted: Option<(Moment, Energy)>) -> Energy {
        let stood_in = std::mem::take(&mut self.stood_in);
        let spanned = counted.filter(|&(seen, _)| self.began <= seen + FRESH);
        let change = spanned.map_or(Energy::ZERO, |(_, energy)| energy - stood_in);
        self.energy += change;
        change
    }
}
