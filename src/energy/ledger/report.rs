//! Reads the node's figures out of the ledger.

use super::Ledger;
use super::book::MeterState;
use crate::energy::summary::{JobSummary, MeterSummary, StepSummary};
use crate::energy::tally::Integrator;
use crate::energy::{Component, Energy, Moment, POWER_WINDOW, Part, Power, RECENT, Status, Summary};

impl Ledger {
    /// The channels that add to the node's total, each with the time since when it does.
    pub(super) fn counting(&self) -> impl Iterator<Item = (Moment, &Integrator)> {
        let books = self.books.iter().filter_map(|book| Some((book.counts_since?, book)));
        books.flat_map(|(since, book)| book.counted().map(move |tally| (since, tally)))
    }

    /// What the channels that are in a gap have probably used since they were last booked.
    fn open_estimate(&self, now: Moment) -> Energy {
        let counting = self.books.iter().filter_map(|book| Some((book.counts_since?, book)));
        let channels =
            counting.flat_map(|(since, book)| book.channels.iter().map(move |channel| (since, channel)));
        // One missed reading is no gap yet: an estimate that is shown can never be taken back.
        let silent = channels.filter(|(_, channel)| {
            channel.counted && channel.missing_since.is_some_and(|missed| now.since(missed) >= POWER_WINDOW)
        });
        silent
            .filter_map(|(since, channel)| {
                Some(channel.tally.power()? * now.since(channel.tally.booked()?.max(since)))
            })
            .sum()
    }

    /// The node's total. It never falls: after too high an estimate, it waits for the counter.
    pub fn total(&self, now: Moment) -> Energy {
        self.shown.max(self.node.energy - self.withheld + self.open_estimate(now))
    }

    /// The node's recent power.
    pub fn power(&self, now: Moment) -> Option<Power> {
        self.leaders()
            .filter(|active| is_current(active, now))
            .find_map(MeterState::power)
            .map(|_| self.counting().filter_map(|(_, tally)| tally.power()).sum())
    }

    /// The node's mean power since it was first read, weighted by time.
    pub fn mean_power(&self, now: Moment) -> Option<Power> {
        let span = self
            .read_at()?
            .since(self.first_led.or_else(|| self.leaders().filter_map(|gpu| gpu.counts_since).min())?);
        if span < POWER_WINDOW { self.power(now) } else { Some(self.node.energy.per(span)) }
    }

    /// When the leading meter last gave a good reading.
    pub fn read_at(&self) -> Option<Moment> {
        self.leaders().filter_map(|active| active.health.last_good).max()
    }

    /// The breakdown. Each component comes from one meter, and GPUs from their own where they have one.
    pub(super) fn components(&self, energy: impl Fn(&Integrator) -> Energy, now: Moment) -> Vec<Component> {
        let awake = |book: &&MeterState| book.channels.iter().any(|channel| channel.tally.booked().is_some());
        let gpus_have_meters = self.books.iter().filter(awake).any(MeterState::is_gpu);
        let mut books: Vec<_> = self.books.iter().filter(awake).collect();
        // The shorter name comes first, so that gpu2 precedes gpu10.
        books.sort_by_key(|book| (book.is_gpu(), book.name.len(), &book.name));
        let mut components: Vec<Component> = Vec::new();
        for book in books {
            let taken = components.len();
            for channel in &book.channels {
                let doubled = matches!(channel.part, Part::Gpu(_)) && gpus_have_meters && !book.is_gpu();
                let Some(name) = channel.part.name().filter(|_| !doubled) else { continue };
                let (energy, power) =
                    (energy(&channel.tally), channel.tally.power().filter(|_| is_current(book, now)));
                match components.iter().position(|component| component.name == name) {
                    None => components.push(Component { name: name.into(), energy, power }),
                    Some(index) if index >= taken => {
                        let component = &mut components[index];
                        component.energy += energy;
                        component.power =
                            component.power.into_iter().chain(power).reduce(|sum, power| sum + power);
                    }
                    Some(_) => {}
                }
            }
        }
        components
    }

    pub fn summary(&self, now: Moment) -> Summary {
        let power = self.power(now);
        let meters = self.books.iter().map(|book| MeterSummary {
            name: book.name.clone(),
            status: book.health.status(),
            fault: book.health.fault.clone(),
            coverage: book.coverage,
            watts_only: book.coverage.is_some() && !book.is_counter(),
            read_at: book.health.last_good,
        });
        let steps = self.steps.iter().map(|(id, step)| StepSummary {
            name: step.name.clone(),
            job: step.job,
            began: id.began,
            energy: self.charge(step, now),
            power: power.map(|power| power * self.likely_part(step)),
        });
        let jobs =
            self.sharing.jobs.iter().filter(|(_, job)| job.ended.is_none()).map(|(&id, job)| JobSummary {
                id,
                began: Moment::BOOT,
                usage: Default::default(),
                energy: job.energy.max(Energy::ZERO),
                power: power.map(|power| power * self.sharing.likely_part(id)),
            });
        Summary {
            at: now,
            began: None,
            partial: false,
            follows_gpus: None,
            gain: None,
            active: self.source().map(String::from),
            read_at: self.read_at(),
            gpus_added: self.gpus_added(),
            energy: self.total(now),
            estimated: self.estimated + self.open_estimate(now),
            power,
            mean_power: self.mean_power(now),
            components: self.components(Integrator::peak, now),
            meters: meters.collect(),
            attribution: self.rules.attribution,
            steps: steps.collect(),
            jobs: jobs.collect(),
            unattributed: self.is_shared().then_some(self.sharing.unattributed_peak),
            idle_power: self.rules.idle.or(self.sharing.learned_idle).filter(|_| self.is_shared()),
        }
    }
}

/// Whether a meter's last power may still be shown as its power.
fn is_current(book: &MeterState, now: Moment) -> bool {
    book.health.status() != Status::Failing
        || book.health.last_good.is_some_and(|good| now.since(good) < RECENT)
}
