//! Reads a line that is spelt exactly as this release writes it, several times as fast as a JSON parser.
//!
//! A month of a large cluster has gigabytes of lines. Any other spelling is left to `serde_json`, which
//! gives the same result.

use jiff::Timestamp;
use sjoule_node::records::{Components, Covers, GpuEntry, JobEntry, LATEST, Line, MeterStatus, PhaseEntry};

/// Keeps the last line, because most of its memory and its strings serve for the next.
#[derive(Default)]
pub struct QuickReader(Line);

impl QuickReader {
    /// `None` if `text` is spelt in another way.
    pub fn read(&mut self, text: &[u8]) -> Option<&Line> {
        line(&mut Rest(text), &mut self.0).map(|()| &self.0)
    }
}

fn line(text: &mut Rest, line: &mut Line) -> Option<()> {
    line.format = text.after(r#"{"format":"#)?.whole()?;
    text.after(r#","node":"#)?.string(&mut line.node)?;
    line.start = text.after(r#","start":"#)?.time()?;
    line.end = text.after(r#","end":"#)?.time()?;
    text.after(r#","boot":"#)?.string(&mut line.boot)?;
    line.uptime_ms = text.after(r#","uptime_ms":"#)?.whole()?;
    text.after(r#","meter":"#)?.string(line.meter.get_or_insert_default())?;
    line.covers = Some(
        text.after(r#","covers":"#)?.one_of([(r#""node""#, Covers::Node), (r#""part""#, Covers::Part)])?,
    );
    line.status = text
        .after(r#","status":"#)?
        .one_of([(r#""ok""#, MeterStatus::Ok), (r#""failing""#, MeterStatus::Failing)])?;
    text.after(r#","attribution":"#)?.string(&mut line.attribution)?;
    line.calibration = text.optional(r#","calibration":"#, Rest::real)?;
    line.joules = text.after(r#","joules":"#)?.whole()?;
    line.estimated_joules = text.after(r#","estimated_joules":"#)?.whole()?;
    line.unallocated_joules = text.after(r#","unallocated_joules":"#)?.whole()?;
    text.after(r#","jobs":["#)?.list(&mut line.jobs, job)?;
    (text.0 == b"}").then_some(())
}

fn job(text: &mut Rest, job: &mut JobEntry) -> Option<()> {
    job.job = text.after(r#"{"job":"#)?.whole()?;
    job.start = text.after(r#","start":"#)?.time()?;
    job.end = text.after(r#","end":"#)?.time()?;
    job.ended = text.after(r#","ended":"#)?.boolean()?;
    job.joules = text.after(r#","joules":"#)?.whole()?;
    job.estimated_joules = text.after(r#","estimated_joules":"#)?.whole()?;
    job.components = Components {
        cpu: text.optional(r#","cpu":"#, Rest::whole)?,
        memory: text.optional(r#","memory":"#, Rest::whole)?,
        gpu: text.optional(r#","gpu":"#, Rest::whole)?,
        other: text.optional(r#","other":"#, Rest::whole)?,
    };
    text.after(r#","gpus":["#)?.list(&mut job.gpus, gpu)?;
    job.peak_watts = text.after(r#","peak_watts":"#)?.whole()?;
    job.interval = text.after(r#","interval":"#)?.whole()?;
    text.after(r#","watts":["#)?.list(&mut job.watts, Rest::whole_into)?;
    text.optional_list(r#","phases":["#, &mut job.phases, phase)?;
    text.after("}").map(drop)
}

fn phase(text: &mut Rest, phase: &mut PhaseEntry) -> Option<()> {
    let real = |text: &mut Rest, item: &mut f64| text.real().map(|read| *item = read);
    text.after(r#"{"name":"#)?.string(&mut phase.name)?;
    phase.seconds = text.after(r#","seconds":"#)?.real()?;
    let is_negative = text.after(r#","joules":"#)?.after("-").is_some();
    // JSON reads -0 as a real number.
    phase.joules = text
        .whole()
        .and_then(|size: i64| if is_negative { (size > 0).then_some(-size) } else { Some(size) })?;
    phase.cpu = text.optional(r#","cpu":"#, Rest::whole)?;
    phase.memory = text.optional(r#","memory":"#, Rest::whole)?;
    phase.gpu = text.optional(r#","gpu":"#, Rest::whole)?;
    text.optional_list(r#","idle_seconds":["#, &mut phase.idle_seconds, real)?;
    text.optional_list(r#","idle_joules":["#, &mut phase.idle_joules, Rest::whole_into)?;
    text.after(r#","starts":["#)?.list(&mut phase.starts, real)?;
    text.after("}").map(drop)
}

fn gpu(text: &mut Rest, gpu: &mut GpuEntry) -> Option<()> {
    text.after(r#"{"name":"#)?.string(&mut gpu.name)?;
    text.after(r#","uuid":"#)?.string(&mut gpu.uuid)?;
    gpu.joules = text.after(r#","joules":"#)?.whole()?;
    gpu.idle_seconds = text.after(r#","idle_seconds":"#)?.real()?;
    gpu.idle_joules = text.optional(r#","idle_joules":"#, Rest::whole)?;
    gpu.held = text.optional(r#","held":"#, Rest::boolean)?;
    gpu.power_limit_watts = text.optional(r#","power_limit_watts":"#, Rest::whole)?;
    text.after("}").map(drop)
}

/// The text that is still to be read.
struct Rest<'a>(&'a [u8]);

impl Rest<'_> {
    #[inline(always)]
    fn after(&mut self, start: &str) -> Option<&mut Self> {
        self.0 = self.0.strip_prefix(start.as_bytes())?;
        Some(self)
    }

    #[inline(always)]
    fn optional<T>(&mut self, key: &str, value: fn(&mut Self) -> Option<T>) -> Option<Option<T>> {
        self.after(key).map_or(Some(None), |rest| value(rest).map(Some))
    }

    /// Up to 15 digits. Returns their value and their number.
    #[inline(always)]
    fn digits(&mut self) -> Option<(u64, usize)> {
        let (mut value, mut count) = (0_u64, 0);
        while let Some(digit @ 0..10) = self.0.get(count).map(|byte| byte.wrapping_sub(b'0')) {
            (value, count) = (value.wrapping_mul(10).wrapping_add(digit.into()), count + 1);
        }
        self.0 = &self.0[count..];
        (1..=15).contains(&count).then_some((value, count))
    }

    #[inline(always)]
    fn whole<T: TryFrom<u64>>(&mut self) -> Option<T> {
        let has_zero_first = self.0.starts_with(b"0");
        self.digits().filter(|&(_, count)| count == 1 || !has_zero_first)?.0.try_into().ok()
    }

    #[inline(always)]
    fn whole_into<T: TryFrom<u64>>(&mut self, place: &mut T) -> Option<()> {
        self.whole().map(|read| *place = read)
    }

    /// The thousandths of a number with one to three decimals.
    #[inline(always)]
    fn thousandths(&mut self) -> Option<u64> {
        let whole = self.whole().filter(|&whole: &u64| whole < 1 << 40)?;
        let (fraction, decimals) = self.after(".")?.digits()?;
        Some(whole * 1000 + fraction * [100, 10, 1].get(decimals - 1)?)
    }

    fn boolean(&mut self) -> Option<bool> {
        self.one_of([("false", false), ("true", true)])
    }

    fn real(&mut self) -> Option<f64> {
        self.thousandths().map(|thousandths| thousandths as f64 / 1000.0)
    }

    fn time(&mut self) -> Option<Timestamp> {
        Timestamp::from_millisecond(self.thousandths()? as i64).ok().filter(|&time| time <= LATEST)
    }

    /// Reads a string that has no escape into `last`, which holds an earlier such string.
    #[inline(always)]
    fn string(&mut self, last: &mut String) -> Option<()> {
        let text = self.after("\"")?.0;
        if !(text.get(last.len()) == Some(&b'"') && text.starts_with(last.as_bytes())) {
            let length = text.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
            std::str::from_utf8(&text[..length]).ok()?.clone_into(last);
        }
        self.0 = text[last.len()..].strip_prefix(b"\"")?;
        Some(())
    }

    /// The value of the first of `words` that comes next.
    #[inline(always)]
    fn one_of<T>(&mut self, words: [(&str, T); 2]) -> Option<T> {
        words.into_iter().find(|(word, _)| self.after(word).is_some()).map(|(_, value)| value)
    }

    /// A list that is left out if it is empty.
    #[inline(always)]
    fn optional_list<T: Default>(
        &mut self,
        start: &str,
        items: &mut Vec<T>,
        item: impl Fn(&mut Self, &mut T) -> Option<()>,
    ) -> Option<()> {
        if self.after(start).is_some() {
            return self.list(items, item);
        }
        items.clear();
        Some(())
    }

    /// Reads a list, whose opening bracket has been read, into the places that `items` already has.
    #[inline(always)]
    fn list<T: Default>(
        &mut self,
        items: &mut Vec<T>,
        item: impl Fn(&mut Self, &mut T) -> Option<()>,
    ) -> Option<()> {
        let mut count = 0;
        while self.after("]").is_none() {
            if count > 0 {
                self.after(",")?;
            }
            if count == items.len() {
                items.push(T::default());
            }
            item(self, &mut items[count])?;
            count += 1;
        }
        items.truncate(count);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::{collection, option};
    use sjoule_node::records::from_unix_millis;

    use super::*;
    use crate::records::tests;

    fn any_phase() -> impl Strategy<Value = PhaseEntry> {
        let seconds = || (0..900_000_u32).prop_map(|millis| f64::from(millis) / 1000.0);
        let lists = (
            collection::vec(seconds(), 0..3),
            collection::vec(0..9999_u64, 0..3),
            collection::vec(seconds(), 0..3),
        );
        ("[a-c (<é]{1,9}", seconds(), -50..9999_i64, prop::array::uniform3(option::of(0..9999_u64)), lists)
            .prop_map(|(name, seconds, joules, [cpu, memory, gpu], (idle_seconds, idle_joules, starts))| {
                PhaseEntry { name, seconds, joules, cpu, memory, gpu, idle_seconds, idle_joules, starts }
            })
    }

    fn any_line() -> impl Strategy<Value = Line> {
        let (joules, time) =
            (|| prop_oneof![0..10_u64, 0..1_u64 << 45], || (0..1_i64 << 42).prop_map(from_unix_millis));
        let gpu = (
            "gpu[0-9]",
            "GPU-[a-fé]{0,9}",
            joules(),
            0..900_000_u32,
            option::of(joules()),
            any::<Option<bool>>(),
            option::of(joules()),
        )
            .prop_map(|(name, uuid, joules, millis, idle_joules, held, power_limit_watts)| {
                GpuEntry {
                    power_limit_watts,
                    held,
                    name,
                    uuid,
                    joules,
                    idle_seconds: f64::from(millis) / 1000.0,
                    idle_joules,
                }
            });
        let parts = prop::array::uniform4(option::of(joules()));
        let lists = (
            collection::vec(gpu, 0..3),
            collection::vec(any::<u32>(), 0..4),
            collection::vec(any_phase(), 0..3),
        );
        let job =
            (any::<[u32; 2]>(), time(), time(), any::<bool>(), [joules(), joules(), joules()], parts, lists)
                .prop_map(
                    |(
                        [job, interval],
                        start,
                        end,
                        ended,
                        [joules, estimated_joules, peak_watts],
                        [cpu, memory, gpu, other],
                        (gpus, watts, phases),
                    )| {
                        let components = Components { cpu, memory, gpu, other };
                        JobEntry {
                            job,
                            start,
                            end,
                            ended,
                            joules,
                            estimated_joules,
                            components,
                            gpus,
                            peak_watts,
                            interval,
                            watts,
                            phases,
                        }
                    },
                );
        let figures = [joules(), joules(), joules(), joules()];
        (time(), time(), figures, option::of(500..2000_u32), any::<bool>(), collection::vec(job, 0..3))
            .prop_map(
                |(
                    start,
                    end,
                    [uptime_ms, joules, estimated_joules, unallocated_joules],
                    calibration,
                    is_sound,
                    jobs,
                )| {
                    let (covers, status) = if is_sound {
                        (Covers::Node, MeterStatus::Ok)
                    } else {
                        (Covers::Part, MeterStatus::Failing)
                    };
                    let (covers, calibration) =
                        (Some(covers), calibration.map(|thousandths| f64::from(thousandths) / 1000.0));
                    Line {
                        start,
                        end,
                        uptime_ms,
                        covers,
                        status,
                        calibration,
                        joules,
                        estimated_joules,
                        unallocated_joules,
                        jobs,
                        ..tests::line(0, 1, None)
                    }
                },
            )
    }

    proptest! {
        #![proptest_config(sjoule_energy::testing::seeded())]

        #[test]
        fn what_a_node_writes_is_read_after_any_other_lines(lines in collection::vec(any_line(), 3)) {
            let mut reader = QuickReader::default();
            for line in lines {
                prop_assert_eq!(reader.read(&serde_json::to_vec(&line)?), Some(&line));
            }
        }

        #[test]
        fn a_changed_line_is_left_alone_or_read_as_json_is(
            line in any_line(),
            changes in collection::vec((any::<prop::sample::Index>(), 0..2_usize, r#"[0-9.e,:"\\\]} \x00-]?"#), 40),
        ) {
            let written = serde_json::to_string(&line)?.replace('é', "e");
            let mut reader = QuickReader::default();
            for (place, removed, added) in changes {
                let (mut text, at) = (written.clone(), place.index(written.len()));
                text.replace_range(at..at + removed, &added);
                if let Some(read) = reader.read(text.as_bytes()) {
                    prop_assert_eq!(&serde_json::from_str::<Line>(&text)?, read);
                }
            }
        }
    }
}
