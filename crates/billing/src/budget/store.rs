//! The folder in which the stops are saved, and the lock that lets one process at a time change them.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, Flock, FlockArg, fcntl};
use serde::{Deserialize, Serialize};
use sjoule_node::config::files::resolve_trusted;

use super::stops::{Site, Stops};
use crate::slurm::job_limits::{self, Associations, JobLimit};

pub const FOLDER: &str = "/var/lib/sjoule";
const STOPS: &str = "budget-stops.json";
const LOCK: &str = "budget-stops.lock";
/// Every later release reads this format. It changes only if this release would misread the file.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved<S> {
    format: u32,
    stops: S,
}

pub struct Store {
    folder: PathBuf,
    _lock: Flock<File>,
}

impl Store {
    /// Whether budgets have ever been enforced with `folder`.
    pub fn exists(folder: &Path) -> bool {
        [LOCK, STOPS].iter().any(|name| folder.join(name).try_exists().unwrap_or(true))
    }

    /// Makes `folder` if need be, and locks it. If another process has the lock, it calls `before_wait` and waits.
    pub fn open(folder: &Path, before_wait: impl FnOnce()) -> anyhow::Result<Self> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
            let folder = resolve_trusted(folder)?;
            File::open(folder.parent().unwrap_or(&folder))?.sync_all()?;
            let file = File::options().create(true).append(true).mode(0o600).open(folder.join(LOCK))?;
            // sacctmgr inherits the lock. If we are killed, the next run then waits until its change has been made.
            fcntl(&file, FcntlArg::F_SETFD(FdFlag::empty()))?;
            let lock = Flock::lock(file, FlockArg::LockExclusiveNonblock).or_else(|(file, error)| {
                if error != Errno::EWOULDBLOCK {
                    return Err(error);
                }
                before_wait();
                Flock::lock(file, FlockArg::LockExclusive).map_err(|(_, error)| error)
            });
            io::Result::Ok(Self { folder, _lock: lock? })
        };
        open().with_context(|| format!("cannot keep the accounts' old limits in {}", folder.display()))
    }

    pub fn load(&self) -> anyhow::Result<Stops> {
        let path = self.folder.join(STOPS);
        let bytes = match resolve_trusted(&path).and_then(fs::read) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Stops::default()),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let damaged = || {
            format!(
                "{} is damaged; mend it, or set each stopped account's GrpJobs by hand and remove it",
                path.display()
            )
        };
        let Saved { format, stops } =
            serde_json::from_slice::<Saved<serde_json::Value>>(&bytes).with_context(damaged)?;
        ensure!(
            format == FORMAT,
            "{} is in format {format}, from a later release; upgrade sjoule",
            path.display()
        );
        serde_json::from_value(stops).with_context(damaged)
    }
}

impl Site for Store {
    fn limits(&mut self, cluster: &str) -> anyhow::Result<BTreeMap<String, JobLimit>> {
        Ok(Associations::read(Some(cluster))?.limits)
    }

    fn set_limit(&mut self, cluster: &str, account: &str, limit: JobLimit) -> anyhow::Result<()> {
        job_limits::set(cluster, account, limit)
    }

    fn save(&mut self, stops: &Stops) -> anyhow::Result<()> {
        let (path, text) =
            (self.folder.join(STOPS), serde_json::to_string_pretty(&Saved { format: FORMAT, stops })?);
        let write = || {
            let new = path.with_extension("new");
            let mut file = File::options().create(true).write(true).truncate(true).mode(0o600).open(&new)?;
            writeln!(file, "{text}")?;
            file.sync_all()?;
            fs::rename(new, &path)?;
            File::open(&self.folder)?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
