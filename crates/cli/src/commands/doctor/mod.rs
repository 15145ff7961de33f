//! `sjoule doctor`: why a figure is zero or wrong, and what to do about it.

mod accelerators;
mod billing;
mod finding;
mod folders;
mod keys;
mod meters;
mod model;
mod plugin;
mod release;
mod settings;
mod slurm_conf;

use std::io::{self, Read};
use std::path::Path;

use serde_json::json;

use self::finding::{Finding, Findings, Severity};
use self::meters::ActiveMeter;
pub use self::settings::{Observed, check as check_settings};
use super::learned::Learned;
use super::output::{self, cell, counted};
use super::setup;
use super::{FAILURE, Outcome, SUCCESS, probe};
use crate::config::syntax::Conf;
use crate::config::{Settings, files};
use crate::energy::{Attribution, GpuPolicy};
use crate::slurm::version::Version;

/// Before this release, Slurm gave each job whole nodes by default.
const SHARES_BY_DEFAULT: Version = Version::new(23, 11, 0);

const EXAMPLES: &str = "\
Examples:
  sjoule doctor
  sjoule doctor --config new/slurm.conf  try a change before it is rolled out
  sjoule doctor --local --json           as a node health check

The exit status is 1 if it finds an error, and with --strict also if it finds a warning.";

/// Check Slurm's configuration, the plugin and the meters, and say what to do
///
/// An error means that jobs get no energy or a wrong one, or that slurmd will not start. A warning
/// means that the figures may not be what you expect, or that something could not be checked.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// Do not ask slurmdbd for its limits, as when this runs on every node
    #[arg(long)]
    local: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    files: setup::Files,
    #[command(flatten)]
    state: setup::State,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let mut findings = Findings::default();
    let (meter, learned) = examine(arguments, &mut findings)?;
    let Findings(mut findings) = findings;
    findings.sort_by_key(|finding| finding.severity);
    let passed = findings.iter().all(|finding| finding.severity == Severity::Warning && !arguments.strict);
    let path = arguments.files.slurm_conf();
    if arguments.json {
        output::json(
            &json!({ "passed": passed, "slurm_conf": path.to_string_lossy(), "meter": meter, "learned": learned, "findings": findings }),
        )?;
    } else {
        output::print(describe(&findings, meter.as_ref(), learned.as_ref(), &path))?;
    }
    Ok(if passed { SUCCESS } else { FAILURE })
}

/// Returns the meter that gives the node's total, and what was learned of the node, if they are known.
fn examine(
    arguments: &Arguments,
    findings: &mut Findings,
) -> anyhow::Result<(Option<ActiveMeter>, Option<Learned>)> {
    let Arguments { files, state, .. } = arguments;
    let path = files.slurm_conf();
    let slurm = match files.read_slurm_conf() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let remedy =
                "name it with --config or SLURM_CONF; a configless node has it only once slurmd has started";
            findings.error("file", format_args!("there is no {}", path.display()), remedy);
            None
        }
        read => findings.read(&path, read),
    };
    let read_beside = |name, findings: &mut Findings| {
        findings.read(
            &path.with_file_name(name),
            files.read_beside(name, slurm.as_ref().unwrap_or(&Conf::default())),
        )
    };
    let program = release::find_program();
    let version = release::check(program.as_deref(), findings);

    let mut settings = Settings::default();
    let stock = slurm.as_ref().and_then(|slurm| check_plugin(slurm, program.as_deref(), findings));
    let cluster_file = read_beside("acct_gather.conf", findings);
    if let Some(conf) = &cluster_file {
        keys::check_cluster_file(conf, slurm.as_ref(), stock.as_deref(), &mut settings, findings);
    }
    // If a file cannot be read, `settings` has defaults that the site may not use.
    let knows_settings = keys::check_node_file(&mut settings, findings) && cluster_file.is_some();
    settings::check_alone(&settings, findings);
    if knows_settings {
        folders::check(&settings, findings);
    }

    if let Some(slurm) = &slurm {
        let replaces_bmc_plugin =
            ["xcc", "ipmi"].iter().any(|name| slurm.lists(slurm_conf::ENERGY_TYPE, name));
        settings.expects_bmc |= replaces_bmc_plugin && !settings.names_meters();
        slurm_conf::check_accounting(slurm, findings);
        billing::check_weights(slurm, findings);
        if !arguments.local && slurm.lists("AccountingStorageType", "slurmdbd") {
            billing::check_limits(&path, findings);
        }
        match settings.attribution {
            Attribution::Node if knows_settings => {
                let is_old = version.is_some_and(|version| version < SHARES_BY_DEFAULT);
                slurm_conf::check_exclusive(slurm, if is_old { "linear" } else { "cons_tres" }, findings);
            }
            Attribution::Share if counts_gpus(slurm, &settings) => {
                if let Some(cgroup) = read_beside("cgroup.conf", findings) {
                    slurm_conf::check_devices_are_confined(slurm, &cgroup, findings);
                }
            }
            _ => {}
        }
    }
    accelerators::check(&settings, findings);
    let slurmd_runs = slurm.as_ref().is_some_and(slurmd_runs);
    let folder = state.folder(&settings)?;
    let meter = meters::check(&settings, folder.as_ref(), slurmd_runs, findings);
    let learned = folder.and_then(|folder| Learned::of(&folder.summary().ok()?));
    if let Some(learned) = &learned {
        model::check(learned, findings);
    }
    Ok((meter, learned))
}

/// Returns the name of the energy plugin that Slurm would load, if that is not sjoule.
fn check_plugin(slurm: &Conf, program: Option<&Path>, findings: &mut Findings) -> Option<String> {
    match slurm_conf::check_energy_type(slurm, findings) {
        Some(name) => plugin::check(name, slurm, program, findings).then(|| name.into()),
        None => Some(
            slurm
                .get(slurm_conf::ENERGY_TYPE)
                .and_then(|setting| setting.items().pop())
                .unwrap_or("none".into()),
        ),
    }
}

fn counts_gpus(slurm: &Conf, settings: &Settings) -> bool {
    settings.gpus != GpuPolicy::Ignore && (slurm.lists("GresTypes", "gpu") || probe::has_gpus())
}

fn slurmd_runs(slurm: &Conf) -> bool {
    let pid_file = slurm.value("SlurmdPidFile").unwrap_or("/var/run/slurmd.pid");
    let text = files::open(Path::new(pid_file)).and_then(|file| io::read_to_string(file.take(32)));
    let pid = text.ok().and_then(|text| text.trim().parse::<u32>().ok());
    pid.and_then(|pid| std::fs::read(format!("/proc/{pid}/comm")).ok())
        .is_some_and(|name| name == b"slurmd\n")
}

fn describe(
    findings: &[Finding],
    meter: Option<&ActiveMeter>,
    learned: Option<&Learned>,
    path: &Path,
) -> String {
    let rows = findings.iter().flat_map(|finding| {
        let severity = match finding.severity {
            Severity::Error => output::bad("error"),
            Severity::Warning => output::doubtful("warning"),
        };
        [[severity, cell(&finding.message)], [cell("  remedy"), cell(&finding.remedy)], [cell(""), cell("")]]
    });
    let errors = findings.iter().filter(|finding| finding.severity == Severity::Error).count();
    let meter = meter.map(|meter| format!("{}\n", output::printable(&meter.to_string()))).unwrap_or_default();
    let learned = learned.map(|learned| learned.table() + "\n\n").unwrap_or_default();
    let verdict = format!(
        "{learned}{meter}Checked {} and this node: {}, {}.",
        output::printable(&path.to_string_lossy()),
        counted(errors, "error"),
        counted(findings.len() - errors, "warning")
    );
    if findings.is_empty() { verdict } else { format!("{}\n{verdict}", output::table(&[""; 2], rows)) }
}
