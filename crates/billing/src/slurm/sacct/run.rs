//! What the cells of one line mean.

use std::borrow::Cow;
use std::ops::Range;

use compact_str::CompactString;
use jiff::{SignedDuration, Timestamp};
use sjoule_node::text::shortened;

use super::layout::{Cells, Column, Layout};
use super::style::Style;
use super::{Needs, values};
use crate::input::{decode, is_total};
use crate::slurm::hostlist::{self, BadList};
use crate::time::TimeRange;

/// No run lasts ten years. A longer time is damage, and nothing is derived from it.
const LONGEST_RUN: u64 = 3650 * 86_400;

/// One run of a job, of an array's task, or of a heterogeneous job's component. Text that the input lacks is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Run {
    /// Such as `17`, `17_3` or `17+1`. If the input has no IDs, it is like `line 5`.
    pub id: CompactString,
    /// `JobIDRaw`, under which the nodes' records have the job.
    pub number: Option<u32>,
    pub name: CompactString,
    pub user: CompactString,
    pub account: CompactString,
    pub partition: CompactString,
    pub qos: CompactString,
    pub cluster: CompactString,
    pub node_list: CompactString,
    /// Its first word: `CANCELLED` for "CANCELLED by 1000".
    pub state: CompactString,
    pub submitted: Option<Timestamp>,
    /// Where the input has only one of `start` and `end`, the other follows from the elapsed time.
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
    /// If a time could not be read, the text of the start. It still tells two runs apart.
    pub unread_start: Option<CompactString>,
    /// `None` if the input has neither `End` nor `State`.
    pub is_running: Option<bool>,
    pub never_started: bool,
    /// Slurm leaves the time of a suspension out of this.
    pub seconds: Option<u64>,
    pub suspended_seconds: u64,
    pub nodes: Option<u64>,
    pub cpus: Option<u64>,
    /// How many GPUs it was given on all its nodes. That is 0 where the site's accounts do not count GPUs.
    pub gpus: Option<u64>,
    /// These two are kept only for a receipt. The models are as the site names them, such as `a100`.
    pub gpu_models: Vec<String>,
    pub step_rows: Vec<Run>,
    /// From its own row, or else from that of its extern step.
    pub joules: Option<u64>,
    /// Its other steps that have energy. They are kept only if its own row has none.
    pub steps: Vec<RunStep>,
    /// If the job changed its size, all its rows as sacct has them. `joules` is for all its time.
    pub resized_rows: Vec<Run>,
    /// Whether `joules` has lost digits.
    pub is_rounded: bool,
    /// Whether the energy is written like `7200000.0`.
    pub energy_has_decimals: bool,
    /// Whether `node_list` is malformed, as when sacct has cut it short.
    pub has_bad_list: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunStep {
    /// What its ID has after the dot: `batch`, or `0`.
    pub name: CompactString,
    pub seconds: Option<u64>,
    pub joules: u64,
}

impl Run {
    /// Reads as many `cells` as `layout` has columns. Gives `None` if they hold no job id, like a row of totals.
    pub(super) fn of(
        cells: &Cells,
        layout: &Layout,
        style: &mut Style,
        needs: &Needs,
    ) -> Result<Option<Self>, String> {
        let cell = |column| layout.place(column).map(|place| text_of(&cells[place]));
        let text = |column| cell(column).unwrap_or_default();
        let resources = cell(Column::AllocTres);
        let resource = |name| resources.as_ref().map(|list| values::resource(list, name).to_owned().into());
        let thousands = style.thousands;
        let count = |what: &str, text: &str| {
            values::count(text, thousands)
                .map_err(|_| unreadable(what, text, "a whole number, without separators or a unit"))
        };

        let id = cell(Column::JobId).unwrap_or_else(|| text(Column::JobIdRaw));
        let is_row = match layout.has_ids() {
            true => id.starts_with(|first: char| first.is_ascii_digit()),
            false => !is_total(&decode(&cells[0])),
        };
        if !is_row {
            return Ok(None);
        }
        let energy = cell(Column::ConsumedEnergyRaw).or_else(|| cell(Column::ConsumedEnergy));
        let energy = energy.or_else(|| resource("energy")).unwrap_or_default();
        let joules = count("energy", &energy)?;
        let nodes = cell(Column::NNodes).or_else(|| cell(Column::AllocNodes)).or_else(|| resource("node"));
        // Few bills need this, so a value that cannot be read is no error.
        let cpus = cell(Column::AllocCpus).or_else(|| cell(Column::NCpus)).or_else(|| resource("cpu"));
        let cpus = cpus.and_then(|cpus| values::count(&cpus, thousands).ok()?).map(|count| count.value);
        let seconds = match cell(Column::ElapsedRaw) {
            Some(raw) => count("elapsed time", &raw)?.map(|count| count.value),
            None => {
                let clock = text(Column::Elapsed);
                values::duration(&clock)
                    .map_err(|_| unreadable("elapsed time", &clock, "[days-]hours:minutes:seconds"))?
            }
        };
        let number = cell(Column::JobIdRaw)
            .and_then(|raw| values::count(&raw, thousands).ok()??.value.try_into().ok());
        let [name, user, account, partition, qos, cluster, node_list] = [
            Column::JobName,
            Column::User,
            Column::Account,
            Column::Partition,
            Column::Qos,
            Column::Cluster,
            Column::NodeList,
        ]
        .map(|column| CompactString::new(text(column)));
        let has_bad_list = match node_list.contains('[').then(|| hostlist::count(&node_list)) {
            Some(Err(why @ BadList::TooLong)) => {
                return Err(format!("the nodes are \"{}\"; {why}", shortened(&node_list, 40)));
            }
            counted => matches!(counted, Some(Err(BadList::Malformed))),
        };
        let mut run = Self {
            has_bad_list,
            id: id.into(),
            number,
            name,
            user,
            account,
            partition,
            qos,
            cluster,
            node_list,
            cpus,
            gpus: resources.as_deref().and_then(values::gpu_count),
            state: text(Column::State).split(' ').next().unwrap_or_default().into(),
            seconds,
            suspended_seconds: cell(Column::Suspended)
                .and_then(|clock| values::duration(&clock).ok()?)
                .unwrap_or(0),
            nodes: count("number of nodes", &nodes.unwrap_or_default())?.map(|count| count.value),
            joules: joules.map(|count| count.value),
            is_rounded: joules.is_some_and(|count| count.rounded),
            energy_has_decimals: energy.ends_with(".0"),
            ..Self::default()
        };
        let (start, end) = (cell(Column::Start), cell(Column::End));
        run.set_progress(start.as_deref(), end.as_deref());
        let is_step = run.user.is_empty() && run.id.contains('.') && !run.energy_has_decimals;
        if !is_step {
            run.set_times(&start.unwrap_or_default(), &end.unwrap_or_default(), style, needs)?;
            run.submitted =
                cell(Column::Submit).and_then(|time| Some(style.instants("submission", &time).ok()??[0]));
        } else if needs.details {
            run.set_times(&start.unwrap_or_default(), &end.unwrap_or_default(), style, &Needs::default())?;
        }
        if let Some(list) = resources.filter(|_| needs.details && !is_step) {
            let models = values::gpus(&list).map(|(model, _)| model).filter(|model| !model.is_empty());
            run.gpu_models = models.map(String::from).collect();
        }
        Ok(Some(run))
    }

    /// Sets whether it has started, and whether it still runs.
    fn set_progress(&mut self, start: Option<&str>, end: Option<&str>) {
        let is = |states: &[&str]| states.iter().any(|name| self.state.starts_with(name));
        self.is_running = match (&*self.state, end) {
            ("", end) => end.map(values::is_unknown),
            _ => Some(is(&["RUNNING", "SUSPEND", "PENDING"])),
        };
        // Older releases give a job that was cancelled in the queue a start, at its end.
        let ran = match &*self.node_list {
            "" => is(&["COMPLETED", "FAILED", "TIMEOUT", "OUT_OF", "RUNNING"]),
            nodes => !nodes.starts_with("None"),
        };
        self.never_started = !ran
            && self.seconds.map_or_else(|| start.is_some_and(values::is_unknown), |seconds| seconds == 0);
    }

    fn set_times(&mut self, start: &str, end: &str, style: &mut Style, needs: &Needs) -> Result<(), String> {
        let read = [style.instants("start", start), style.instants("end", end)];
        if let Some(why) = read.iter().find_map(|time| time.as_ref().err()) {
            if needs.start || needs.end {
                return Err(why.clone());
            }
            self.unread_start = Some(start.into());
        }
        let seconds = self.seconds.map(|seconds| seconds.saturating_add(self.suspended_seconds));
        let length = seconds
            .filter(|&seconds| seconds <= LONGEST_RUN)
            .map(|seconds| SignedDuration::from_secs(seconds as i64));
        (self.start, self.end) = match read.map(|time| time.ok().flatten()) {
            [Some([start, same_start]), Some([end, same_end])] if (start, end) == (same_start, same_end) => {
                (Some(start.min(end)), Some(end))
            }
            // In the hour that comes twice, the elapsed time shows which is meant.
            [Some(starts), Some(ends)] => {
                let pairs = starts.into_iter().flat_map(|start| ends.map(|end| (start, end)));
                let misfit = |&(start, end): &(Timestamp, Timestamp)| {
                    (start > end, (end.duration_since(start) - length.unwrap_or_default()).abs())
                };
                pairs.min_by_key(misfit).map(|(start, end)| (start.min(end), end)).unzip()
            }
            [Some([start, _]), None] => (Some(start), length.map(|length| start + length)),
            [None, Some([end, _])] => (length.map(|length| end - length), Some(end)),
            [None, None] => (None, None),
        };
        let lacks = needs.start && self.start.is_none() || needs.end && self.end.is_none();
        if lacks && !(self.never_started && self.joules <= Some(0)) && self.is_running != Some(true) {
            return Err("it is not known when the job ran; add Start and End to sacct's --format".to_owned());
        }
        Ok(())
    }

    /// Without an ID, a run cannot be told from another that looks the same.
    pub fn has_id(&self) -> bool {
        self.id.starts_with(|first: char| first.is_ascii_digit())
    }

    /// For the row of a step, what its ID has after the dot.
    pub(crate) fn step_name(&self) -> Option<&str> {
        self.id.split_once('.').map(|(_, name)| name)
    }

    /// Whether this row ended because the job changed its size. A later row has the job's energy.
    pub(crate) fn is_resizing(&self) -> bool {
        self.state.starts_with("RESIZ")
    }

    pub fn span(&self) -> Option<Range<Timestamp>> {
        Some(self.start?..self.end?)
    }

    /// From the start of the job's first row, if it changed its size.
    pub(crate) fn whole_span(&self) -> Option<Range<Timestamp>> {
        Some(self.first_row().start?..self.end?)
    }

    /// How long the job had its nodes, including any time in which it was suspended.
    pub(crate) fn held_seconds(&self) -> Option<u64> {
        let between = self.whole_span().map(|span| span.length().as_secs());
        between.max(self.seconds.map(|seconds| seconds.saturating_add(self.suspended_seconds)))
    }

    /// The time in which it was not suspended, in all its rows.
    pub(crate) fn elapsed_seconds(&self) -> Option<u64> {
        Some(
            self.earlier_rows().iter().filter_map(|row| row.seconds).fold(self.seconds?, u64::saturating_add),
        )
    }

    /// Whether it ended in a state after which Slurm may run the job again.
    pub(crate) fn was_interrupted(&self) -> bool {
        ["REQUEUED", "NODE_FAIL", "PREEMPTED"].contains(&self.state.as_str())
    }

    pub(crate) fn most_nodes(&self) -> Option<u64> {
        self.nodes.max(self.first_row().nodes)
    }

    /// Empty if they are unknown.
    pub(crate) fn node_names(&self) -> Vec<String> {
        hostlist::expand(&self.first_row().node_list).unwrap_or_default()
    }

    /// A job can only shrink, so this row has all its nodes.
    pub(crate) fn first_row(&self) -> &Self {
        self.resized_rows.first().unwrap_or(self)
    }

    /// The rows before its last change of size.
    pub(crate) fn earlier_rows(&self) -> &[Self] {
        self.resized_rows.split_last().map_or(&[], |(_, earlier)| earlier)
    }

    /// Whether both charge the same energy to the same people.
    pub(super) fn bills_like(&self, other: &Self) -> bool {
        (&self.id, &self.user, &self.account, &self.partition, self.joules)
            == (&other.id, &other.user, &other.account, &other.partition, other.joules)
    }
}

/// Not inlined, so that asking for a column that the input lacks costs no call.
#[inline(never)]
fn text_of(cell: &[u8]) -> Cow<'_, str> {
    decode(cell.trim_ascii())
}

fn unreadable(what: &str, text: &str, wanted: &str) -> String {
    format!("the {what} is \"{}\"; it should be {wanted}", shortened(text, 40))
}
