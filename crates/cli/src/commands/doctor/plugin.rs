//! Checks that Slurm will find our plugin, and not another file first.

use std::fs;
use std::path::{Path, PathBuf};

use super::finding::Findings;
use crate::config::syntax::Conf;

/// Where builds of Slurm keep their plugins, below the prefix that holds sbin/slurmd.
const USUAL_FOLDERS: [&str; 2] = ["lib64/slurm", "lib/slurm"];

/// Our `plugin_type`, which is in the file under whatever name it is installed.
const OUR_TYPE: &[u8] = b"acct_gather_energy/sjoule\0";

/// Checks the plugin that Slurm knows as `name`. `slurmd` is that program's path, if it is installed.
///
/// Returns true if Slurm would load another plugin under that name.
pub fn check(name: &str, slurm: &Conf, slurmd: Option<&Path>, findings: &mut Findings) -> bool {
    let folders: Vec<PathBuf> = match slurm.value("PluginDir") {
        Some(list) => std::env::split_paths(list).collect(),
        None => slurmd.and_then(default_folder).into_iter().collect(),
    };
    let Some(first_folder) = folders.first() else {
        findings.warning(
            "plugin",
            "PluginDir is not set and Slurm's own folder was not found, so the plugin was not checked",
            "run this on a compute node, with slurmd on PATH",
        );
        return false;
    };
    let file = format!("acct_gather_energy_{name}.so");
    let mut copies = Vec::new();
    for path in folders.iter().map(|folder| folder.join(&file)) {
        match fs::metadata(&path)
            .and_then(|found| if found.is_file() { fs::read(&path) } else { Ok(Vec::new()) })
        {
            Ok(content) if is_whole_library(&content) => copies.push((path, content)),
            Ok(_) => findings.error(
                "plugin",
                format_args!("{} is not a whole shared library", path.display()),
                "install the plugin again",
            ),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => {
                findings.unreadable(format_args!("cannot read {}", path.display()), &error);
                return false;
            }
        }
    }
    let is_ours = |content: &[u8]| content.windows(OUR_TYPE.len()).any(|word| word == OUR_TYPE);
    let mut ours = copies.iter().filter(|(_, content)| is_ours(content));
    match (copies.first(), ours.next()) {
        (Some((used, _)), Some((shadowed, _))) if used != shadowed => findings.error(
            "plugin-shadowed",
            format_args!("{} is not sjoule, and Slurm finds it before {}", used.display(), shadowed.display()),
            "put the folder that has sjoule first in PluginDir",
        ),
        (Some(_), Some((used, content))) => {
            if let Some((shadowed, _)) = ours.find(|(_, other)| other != content) {
                findings.warning(
                    "plugin-shadowed",
                    format_args!("Slurm uses {}, which hides another build at {}", used.display(), shadowed.display()),
                    "remove the one that you do not want",
                );
            }
        }
        (Some((used, _)), None) => findings.error(
            "plugin",
            format_args!("{} is not sjoule", used.display()),
            "set AcctGatherEnergyType=acct_gather_energy/sjoule, or install sjoule under this name earlier in PluginDir",
        ),
        (None, _) => {
            let misnamed = folders.iter().map(|folder| folder.join(format!("lib{file}"))).find(|path| path.exists());
            let remedy = match misnamed {
                Some(path) => format!("rename {} to {file}", path.display()),
                None => format!("install it as {}, or add its folder to PluginDir", first_folder.join(&file).display()),
            };
            let listed: Vec<_> = folders.iter().map(|folder| folder.display().to_string()).collect();
            let message = format!("{file} is missing from PluginDir ({}), so slurmd will not start", listed.join(":"));
            findings.error("plugin", message, remedy);
        }
    }
    name != "sjoule" && copies.first().is_none_or(|(_, content)| !is_ours(content))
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
