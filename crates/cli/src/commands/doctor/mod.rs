//! `sjoule doctor`: why a figure is zero or wrong, and what to do about it.

mod billing;
mod defaults;
mod drivers;
mod folders;
mod keys;
mod limits;
mod meters;
mod model;
mod plugin;
mod plugstack;
mod release;
mod sampler;
mod slurm_conf;

use std::io;
use std::path::Path;

use serde_json::json;
use sjoule_energy::{Attribution, GpuPolicy};
use sjoule_node::config::Settings;
use sjoule_node::config::syntax::Conf;
use sjoule_node::slurm::version::Version;
use sjoule_node::text::{counted, printable};

use self::meters::ActiveMeter;
use crate::findings::{Finding, Findings, Severity, settings};
use crate::ui::learned::LearnedFacts;
use crate::ui::output::{self, cell};
use crate::{FAILURE, Outcome, SUCCESS, hardware, setup};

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
/// An error means that jobs get no energy or a wrong one, that a GPU has a wrong power limit, or that
/// slurmd will not start. A warning means that the figures may not be what you expect, or that something could not be checked.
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
    state: setup::State,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let mut findings = Findings::default();
    let slurm = read_slurm_conf(&arguments.state.files, &mut findings);
    let (path, program) = (arguments.state.files.slurm_conf(), release::find_program());
    let has_spank_line =
        slurm.as_ref().and_then(|slurm| plugstack::check(slurm, &path, program.as_deref(), &mut findings));
    let settings =
        check_configuration(arguments, slurm.as_ref(), program.as_deref(), has_spank_line, &mut findings);
    drivers::check_accelerators(&settings, &mut findings);
    let folder = arguments.state.folder(&settings)?;
    let meter = meters::check(&settings, folder.as_ref(), slurm.as_ref(), &mut findings);
    folder.iter().for_each(|folder| limits::check_node(folder, has_spank_line, &mut findings));
    let learned = folder.and_then(|folder| LearnedFacts::of(&folder.summary().ok()?));
    learned.iter().for_each(|learned| model::check(learned, &mut findings));

    let Findings(mut findings) = findings;
    findings.sort_by_key(|finding| finding.severity);
    let passed = findings.iter().all(|finding| finding.severity == Severity::Warning && !arguments.strict);
    if arguments.json {
        output::json(&json!({
            "passed": passed,
            "slurm_conf": path.to_string_lossy(),
            "meter": meter,
            "learned": learned,
            "findings": findings,
        }))?;
    } else {
        output::print(describe(&findings, meter.as_ref(), learned.as_ref(), &path))?;
    }
    Ok(if passed { SUCCESS } else { FAILURE })
}

fn read_slurm_conf(files: &setup::Files, findings: &mut Findings) -> Option<Conf> {
    match files.read_slurm_conf() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let remedy =
                "name it with --config or SLURM_CONF; a configless node has it only once slurmd has started";
            findings.error("file", format_args!("there is no {}", files.slurm_conf().display()), remedy);
            None
        }
        read => findings.read(&files.slurm_conf(), read),
    }
}

/// Checks Slurm's release, the plugin's file and all configuration files. Returns the plugin's settings.
fn check_configuration(
    arguments: &Arguments,
    slurm: Option<&Conf>,
    program: Option<&Path>,
    has_spank_line: Option<bool>,
    findings: &mut Findings,
) -> Settings {
    let path = arguments.state.files.slurm_conf();
    let read_beside = |name, findings: &mut Findings| {
        let read = arguments.state.files.read_beside(name, slurm.unwrap_or(&Conf::default()));
        findings.read(&path.with_file_name(name), read)
    };
    let version = release::check(program, findings);

    let mut settings = Settings::default();
    let stock = slurm.and_then(|slurm| plugin::check(slurm, program, findings));
    let cluster_file = read_beside("acct_gather.conf", findings);
    if let Some(conf) = &cluster_file {
        keys::check_cluster_file(conf, slurm, stock.as_deref(), &mut settings, findings);
    }
    // If a file cannot be read, `settings` has defaults that the site may not use.
    let knows_settings = keys::check_node_file(&mut settings, findings) && cluster_file.is_some();
    settings::check_fake_meter(&settings, findings);
    if knows_settings {
        folders::check(&settings, findings);
        limits::check_settings(&settings, slurm, has_spank_line, findings);
    }

    let Some(slurm) = slurm else { return settings };
    let replaces_bmc_plugin = ["xcc", "ipmi"].iter().any(|name| slurm.lists(slurm_conf::ENERGY_TYPE, name));
    settings.expects_bmc |= replaces_bmc_plugin && !settings.names_meters();
    slurm_conf::check_accounting(slurm, findings);
    billing::check_weights(slurm, findings);
    let has_budgets = billing::has_budgets();
    if has_budgets {
        slurm_conf::check_limits_are_enforced(slurm, findings);
    }
    if !arguments.local && slurm.lists("AccountingStorageType", "slurmdbd") {
        billing::check_limits(&path, has_budgets, findings);
    }
    match settings.attribution {
        Attribution::Node if knows_settings => {
            let is_old = version.is_some_and(|version| version < SHARES_BY_DEFAULT);
            slurm_conf::check_exclusive(slurm, if is_old { "linear" } else { "cons_tres" }, findings);
        }
        Attribution::Share if counts_gpus(slurm, &settings) && has_spank_line != Some(true) => {
            if let Some(cgroup) = read_beside("cgroup.conf", findings) {
                slurm_conf::check_devices_are_confined(slurm, &cgroup, findings);
            }
        }
        _ => {}
    }
    settings
}

fn counts_gpus(slurm: &Conf, settings: &Settings) -> bool {
    settings.gpus != GpuPolicy::Ignore && (slurm.lists("GresTypes", "gpu") || hardware::has_gpus())
}

fn describe(
    findings: &[Finding],
    meter: Option<&ActiveMeter>,
    learned: Option<&LearnedFacts>,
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
    let meter = meter.map(|meter| format!("{}\n", printable(&meter.to_string()))).unwrap_or_default();
    let learned = learned.map(|learned| learned.table() + "\n\n").unwrap_or_default();
    let verdict = format!(
        "{learned}{meter}Checked {} and this node: {}, {}.",
        printable(&path.to_string_lossy()),
        counted(errors, "error"),
        counted(findings.len() - errors, "warning")
    );
    if findings.is_empty() { verdict } else { format!("{}\n{verdict}", output::table(&[""; 2], rows)) }
}
