//! `sjoule gpus --write-ecs-info`: the list of GPUs that the Amazon ECS agent offers to containers.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, ensure};
use serde::Serialize;
use sjoule_node::text::counted;

use super::inventory::Inventory;
use crate::ui::output;
use crate::{Outcome, SUCCESS};

pub const DEFAULT_PATH: &str = "/var/lib/ecs/gpu/nvidia-gpu-info.json";

/// The agent's own installer gives this mode to both the folder and the file.
const MODE: u32 = 0o700;

#[derive(Serialize)]
struct Info<'a> {
    #[serde(rename = "DriverVersion")]
    driver_version: &'a str,
    #[serde(rename = "GPUIDs")]
    uuids: Vec<&'a str>,
}

pub fn run(inventory: Option<&Inventory>, path: &Path) -> Outcome {
    let Some(inventory) = inventory else {
        output::note("there is no /dev/nvidia*, so nothing was written");
        return Ok(SUCCESS);
    };
    let mut uuids = Vec::new();
    for gpu in &inventory.gpus {
        match &gpu.error {
            Some(error) => output::note(format_args!("skipping GPU {}: {error}", gpu.index)),
            None => uuids.extend(gpu.uuid.as_deref()),
        }
    }
    ensure!(!uuids.is_empty(), "there are NVIDIA device files, but no usable GPU; nothing was written");
    let driver_version =
        inventory.driver_version.as_deref().context("the driver does not tell its version")?;
    let info = Info { driver_version, uuids };
    replace(path, &serde_json::to_vec(&info)?).with_context(|| format!("cannot write {}", path.display()))?;
    output::note(format_args!("wrote {} to {}", counted(info.uuids.len(), "GPU"), path.display()));
    Ok(SUCCESS)
}

/// Writes `path` so that a reader finds the whole old file or the whole new one, also after a crash.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    // A rename would put a plain file in the place of, say, /dev/stdout.
    if fs::symlink_metadata(path).is_ok_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a plain file"));
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Do not change the mode of an existing folder that the user named, such as /tmp.
    if !folder.exists() || path == Path::new(DEFAULT_PATH) {
        DirBuilder::new().recursive(true).mode(MODE).create(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(MODE))?;
    }
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.as_file().set_permissions(Permissions::from_mode(MODE))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
