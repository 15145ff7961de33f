//! Checks that Slurm will find our plugin, and not another file first.

use std::fs;
use std::path::{Path, PathBuf};

use sjoule_node::config::syntax::Conf;

use super::slurm_conf::{ENERGY_TYPE, check_energy_type};
use crate::findings::Findings;

/// Where builds of Slurm keep their plugins, below the prefix that holds sbin/slurmd.
const USUAL_FOLDERS: [&str; 2] = ["lib64/slurm", "lib/slurm"];

/// Our `plugin_type`. It identifies our plugin, whatever the file's name is.
const OUR_TYPE: &[u8] = b"acct_gather_energy/sjoule\0";

/// A file in PluginDir that has the plugin's name.
struct Library {
    path: PathBuf,
    content: Vec<u8>,
    is_ours: bool,
}

/// Returns the name of the energy plugin that Slurm would load, if that is not sjoule. `slurmd` is that program's
/// path, if it is installed.
pub fn check(slurm: &Conf, slurmd: Option<&Path>, findings: &mut Findings) -> Option<String> {
    let Some(name) = check_energy_type(slurm, findings) else {
        return Some(
            slurm.get(ENERGY_TYPE).and_then(|setting| setting.items().pop()).unwrap_or("none".into()),
        );
    };
    let folders = folders(slurm, slurmd);
    if folders.is_empty() {
        findings.warning(
            "plugin",
            "PluginDir is not set and Slurm's own folder was not found, so the plugin was not checked",
            "run this on a compute node, with slurmd on PATH",
        );
        return None;
    }
    let file = format!("acct_gather_energy_{name}.so");
    let libraries = read_libraries(&folders, &file, findings)?;
    match libraries.split_first() {
        Some((used, hidden)) => check_order(used, hidden, findings),
        None => report_missing(&folders, &file, findings),
    }
    (name != "sjoule" && libraries.first().is_none_or(|used| !used.is_ours)).then(|| name.into())
}

/// Where Slurm looks for plugins.
pub fn folders(slurm: &Conf, slurmd: Option<&Path>) -> Vec<PathBuf> {
    match slurm.value("PluginDir") {
        Some(list) => std::env::split_paths(list).collect(),
        None => slurmd.and_then(default_folder).into_iter().collect(),
    }
}

/// The undamaged libraries called `file`, in the order of `folders`. `None` if one cannot be read.
fn read_libraries(folders: &[PathBuf], file: &str, findings: &mut Findings) -> Option<Vec<Library>> {
    let mut libraries = Vec::new();
    for path in folders.iter().map(|folder| folder.join(file)) {
        match path.metadata().and_then(|found| if found.is_file() { fs::read(&path) } else { Ok(Vec::new()) })
        {
            Ok(content) if is_whole_library(&content) => {
                let is_ours = content.windows(OUR_TYPE.len()).any(|word| word == OUR_TYPE);
                libraries.push(Library { path, content, is_ours });
            }
            Ok(_) => findings.error(
                "plugin",
                format_args!("{} is not a whole shared library", path.display()),
                "install the plugin again",
            ),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => {
                findings.unreadable(format_args!("cannot read {}", path.display()), &error);
                return None;
            }
        }
    }
    Some(libraries)
}

/// Slurm loads `used`, and never those that are `hidden` behind it.
fn check_order(used: &Library, hidden: &[Library], findings: &mut Findings) {
    let other_build = hidden.iter().find(|other| other.is_ours && other.content != used.content);
    let path = used.path.display();
    match (used.is_ours, other_build.map(|other| other.path.display())) {
        (true, None) => {}
        (true, Some(other)) => findings.warning(
            "plugin-shadowed",
            format_args!("Slurm uses {path}, which hides another build at {other}"),
            "remove the one that you do not want",
        ),
        (false, Some(other)) => findings.error(
            "plugin-shadowed",
            format_args!("{path} is not sjoule, and Slurm finds it before {other}"),
            "put the folder that has sjoule first in PluginDir",
        ),
        (false, None) => findings.error(
            "plugin",
            format_args!("{path} is not sjoule"),
            "set AcctGatherEnergyType=acct_gather_energy/sjoule, or install sjoule under this name earlier in PluginDir",
        ),
    }
}

fn report_missing(folders: &[PathBuf], file: &str, findings: &mut Findings) {
    let misnamed = folders.iter().map(|folder| folder.join(format!("lib{file}"))).find(|path| path.exists());
    let remedy = match misnamed {
        Some(path) => format!("rename {} to {file}", path.display()),
        None => format!("install it as {}, or add its folder to PluginDir", folders[0].join(file).display()),
    };
    let listed = Vec::from_iter(folders.iter().map(|folder| folder.to_string_lossy())).join(":");
    let message = format!("{file} is missing from PluginDir ({listed}), so slurmd will not start");
    findings.error("plugin", message, remedy);
}

/// The folder that `slurmd` was built to use: the one with Slurm's own library in it.
fn default_folder(slurmd: &Path) -> Option<PathBuf> {
    let slurmd = slurmd.canonicalize().ok()?;
    let prefix = slurmd.parent()?.parent()?;
    let multiarch = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let debian = multiarch.flat_map(|entry| ["slurm-wlm", "slurm"].map(|name| entry.path().join(name)));
    USUAL_FOLDERS
        .map(|folder| prefix.join(folder))
        .into_iter()
        .chain(debian)
        .find(|folder| folder.join("libslurmfull.so").exists())
}

/// Whether `content` is a 64-bit ELF file that reaches to the end of its section headers, which come last.
fn is_whole_library(content: &[u8]) -> bool {
    let end = || {
        let start = u64::from_ne_bytes(*content.get(0x28..)?.first_chunk()?);
        let [size, count] =
            [0x3a, 0x3c].map(|at| Some(u16::from_ne_bytes(*content.get(at..)?.first_chunk()?)));
        start.checked_add(u64::from(size?) * u64::from(count?))
    };
    content.starts_with(b"\x7fELF\x02") && end().is_some_and(|end| end <= content.len() as u64)
}
