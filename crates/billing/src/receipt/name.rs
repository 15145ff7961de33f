//! How a user names a job, some of its tasks, or one of its steps.

use std::fmt;
use std::ops::RangeInclusive;

use crate::slurm::sacct::Run;

const EXPECTED: &str =
    "give a job such as 17, tasks such as 17_3 or 17_[1-3], a component such as 17+1, or a step such as 17.2";

#[derive(Clone, Debug, PartialEq)]
pub struct JobName {
    /// What sacct is asked for: `17`, `17_3` or `17+1`.
    pub(super) job: String,
    /// As they were written, and each range with its stride.
    tasks: Option<(String, Vec<TaskRange>)>,
    /// What follows the dot.
    pub(super) step: Option<String>,
}

type TaskRange = (RangeInclusive<u32>, u32);

fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

/// Reads what sbatch's `--array` takes, in brackets: `[1-7:2,10%4]`.
fn task_ranges(text: &str) -> Option<Vec<TaskRange>> {
    let list = text.strip_prefix('[')?.strip_suffix(']')?;
    let range = |text: &str| {
        let (range, stride) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some((number(first)?..=number(last)?, number(stride)?))
            .filter(|(range, stride)| !range.is_empty() && *stride > 0)
    };
    list.split_once('%').map_or(list, |(list, _)| list).split(',').map(range).collect()
}

impl JobName {
    pub(super) fn of_number(job: u32) -> Self {
        Self { job: job.to_string(), tasks: None, step: None }
    }

    /// Reads names that are joined by commas.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, &'static str> {
        let mut is_in_brackets = false;
        let names = text.split(|letter| {
            is_in_brackets = letter == '[' || (is_in_brackets && letter != ']');
            letter == ',' && !is_in_brackets
        });
        names.map(|name| Self::parse(name).ok_or(EXPECTED)).collect()
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (job, step) = text.split_once('.').map_or((text, None), |(job, step)| (job, Some(step)));
        let step = match step {
            Some(name @ ("batch" | "extern" | "interactive")) => Some(name.into()),
            Some(step) => Some(number(step)?.to_string()),
            None => None,
        };
        let (job, tasks) =
            match job.find(['_', '+']).map(|at| (number(&job[..at]), &job[at..=at], &job[at + 1..])) {
                None => (number(job)?.to_string(), None),
                Some((array, "_", list)) if list.starts_with('[') => {
                    (array?.to_string(), Some((list.into(), task_ranges(list)?)))
                }
                Some((job, sign, part)) => (format!("{}{sign}{}", job?, number(part)?), None),
            };
        Some(Self { job, tasks, step })
    }

    /// Whether `run` is among the tasks that it names, if it names some. One row stands for all that are pending.
    pub(super) fn includes(&self, run: &Run) -> bool {
        let Some((_, wanted)) = &self.tasks else { return true };
        let Some(task) = run.id.strip_prefix(&self.job).and_then(|rest| rest.strip_prefix('_')) else {
            return false;
        };
        match number(task) {
            Some(task) => wanted
                .iter()
                .any(|(range, stride)| range.contains(&task) && (task - range.start()) % stride == 0),
            // sacct cuts a long list short.
            None => task_ranges(task).is_none_or(|pending| {
                let overlaps = |(one, _): &TaskRange| {
                    pending.iter().any(|(other, _)| one.start() <= other.end() && other.start() <= one.end())
                };
                wanted.iter().any(overlaps)
            }),
        }
    }

    /// The same without its step.
    pub fn of_job(&self) -> Self {
        Self { step: None, ..self.clone() }
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.job)?;
        self.tasks.iter().try_for_each(|(text, _)| write!(f, "_{text}"))?;
        self.step.iter().try_for_each(|step| write!(f, ".{step}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_slurm_writes_them() {
        let list = "17,017_3,17+1.0,17.batch,17_[1,3-9:2%4],18";
        let names = Vec::from_iter(JobName::parse_list(list).unwrap().iter().map(JobName::to_string));
        assert_eq!(names, ["17", "17_3", "17+1.0", "17.batch", "17_[1,3-9:2%4]", "18"]);
        for text in [
            "", "17,", "+17", "17_", "17.", "17.x", "17_[]", "17_[3-1]", "17_[1-3", "17+[1]", "17_[1:0]",
            "-a",
        ] {
            assert!(JobName::parse_list(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_list_includes_its_tasks_and_the_row_of_those_that_are_pending() {
        let name = JobName::parse("17_[1,4-8:2]").unwrap();
        let ids = ["17_1", "17_2", "17_5", "17_6", "17", "171_1", "17_[8-20%2]", "17_[9-20]"];
        let included = ids.into_iter().filter(|&id| name.includes(&Run { id: id.into(), ..Run::default() }));
        assert_eq!(Vec::from_iter(included), ["17_1", "17_6", "17_[8-20%2]"]);
    }
}
