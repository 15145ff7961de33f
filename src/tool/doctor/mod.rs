//! `sjoule doctor`: why a figure is zero or wrong, and what to do about it.

mod accelerators;
mod finding;
mod keys;
mod meters;
mod plugin;
mod release;
mod slurm_conf;

use std::io;
use std::path::Path;

use serde_json::json;

use self::finding::{Finding, Findings, Severity};
use super::output::{self, cell, counted};
use super::setup;
use super::{FAILURE, Outcome, SUCCESS};
use crate::config::Settings;
use crate::config::syntax::Conf;
use crate::energy::{Attribution, GpuPolicy};
use crate::gpu::nvml;
use crate::slurm::version::Version;

/// Before this release, Slurm gave each job whole nodes by default.
const SHARES_BY_DEFAULT: Version = Version::new(23, 11, 0);

const EXAMPLES: &str = "\
Examples:
  sjoule doctor
  sjoule doctor --config new/slurm.conf  try a change before it is rolled out
  sjoule doctor --strict --json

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
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    files: setup::Files,
    #[command(flatten)]
    state: setup::State,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let Findings(mut findings) = examine(arguments)?;
    findings.sort_by_key(|finding| finding.severity);
    let passed = findings.iter().all(|finding| finding.severity == Severity::Warning && !arguments.strict);
    let path = arguments.files.slurm_conf();
    if arguments.json {
        output::json(
            &json!({ "passed": passed, "slurm_conf": path.to_string_lossy(), "findings": findings }),
        )?;
    } else {
        output::print(describe(&findings, &path))?;
    }
    Ok(if passed { SUCCESS } else { FAILURE })
}

fn examine(Arguments { files, state, .. }: &Arguments) -> anyhow::Result<Findings> {
    let mut findings = Findings::default();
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
    let version = release::check(program.as_deref(), &mut findings);
    let settings = read_beside("acct_gather.conf", &mut findings)
        .map(|conf| keys::check(&conf, slurm.as_ref(), &mut findings));
    let is_known = settings.is_some();
    let mut settings = settings.unwrap_or_default();
    crate::config::node_file::apply(&crate::config::node_file::read(), &mut settings);
    let attribution = is_known.then_some(settings.attribution);

    if let Some(slurm) = &slurm {
        if let Some(name) = slurm_conf::check_energy_type(slurm, &mut findings) {
            settings.expects_bmc |= name == "xcc" && !settings.names_meters();
            plugin::check(name, slurm, program.as_deref(), &mut findings);
        }
        slurm_conf::check_accounting(slurm, &mut findings);
        match attribution {
            Some(Attribution::Node) => {
                let is_old = version.is_some_and(|version| version < SHARES_BY_DEFAULT);
                slurm_conf::check_exclusive(
                    slurm,
                    if is_old { "linear" } else { "cons_tres" },
                    &mut findings,
                );
            }
            Some(Attribution::Share) if counts_gpus(slurm, &settings) => {
                if let Some(cgroup) = read_beside("cgroup.conf", &mut findings) {
                    slurm_conf::check_devices_are_confined(slurm, &cgroup, &mut findings);
                }
            }
            _ => {}
        }
    }
    let slurmd_runs = slurm.as_ref().is_some_and(slurmd_runs);
    meters::check(&settings, state.folder(&settings)?.as_ref(), slurmd_runs, &mut findings);
    accelerators::check(&settings, &mut findings);
    Ok(findings)
}

fn counts_gpus(slurm: &Conf, settings: &Settings) -> bool {
    settings.gpus != GpuPolicy::Ignore
        && (slurm.lists("GresTypes", "gpu") || nvml::has_device_files(Path::new("/dev")))
}

fn slurmd_runs(slurm: &Conf) -> bool {
    let pid_file = slurm.value("SlurmdPidFile").unwrap_or("/var/run/slurmd.pid");
    let text = crate::config::files::open(Path::new(pid_file))
        .and_then(|file| io::read_to_string(io::Read::take(file, 32)));
    let pid = text.ok().and_then(|text| text.trim().parse::<u32>().ok());
    pid.and_then(|pid| std::fs::read(format!("/proc/{pid}/comm")).ok())
        .is_some_and(|name| name == b"slurmd\n")
}

fn describe(findings: &[Finding], path: &Path) -> String {
    let rows = findings.iter().flat_map(|finding| {
        let severity = match finding.severity {
            Severity::Error => output::bad("error"),
            Severity::Warning => output::doubtful("warning"),
        };
        [[severity, cell(&finding.message)], [cell("  remedy"), cell(&finding.remedy)], [cell(""), cell("")]]
    });
    let errors = findings.iter().filter(|finding| finding.severity == Severity::Error).count();
    let verdict = format!(
        "Checked {} and this node: {}, {}.",
        output::printable(&path.to_string_lossy()),
        counted(errors, "error"),
        counted(findings.len() - errors, "warning")
    );
    if findings.is_empty() { verdict } else { format!("{}\n{verdict}", output::table(&[""; 2], rows)) }
}
