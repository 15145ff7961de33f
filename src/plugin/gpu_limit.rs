//! What `--gpu-power-limit` does in sbatch and srun, in a job's prolog and epilog, and at a step's start.

use std::{env, io};

use sjoule_energy::Power;
use sjoule_node::limits::messages::{Asker, LimitRequest};
use sjoule_node::slurm::version::Version;
use sjoule_node::text::{printable, shortened};
use sjoule_node::{config, os};

pub fn parse(value: &str) -> Result<Power, String> {
    config::gpu_limit(value).ok_or_else(|| {
        let value = printable(&shortened(value, 40)).into_owned();
        format!("--gpu-power-limit={value} is not valid: it must be {}", config::GPU_LIMITS)
    })
}

/// Slurm makes this environment, and the user's own variables reach it only with `SPANK_` before their names.
pub fn prolog(value: Option<&str>, version: Version) -> Option<()> {
    let variable = if version < Version::new(21, 8, 0) { "CUDA_VISIBLE_DEVICES" } else { "SLURM_JOB_GPUS" };
    let gpus = env::var(variable).unwrap_or_default();
    let gpus = gpus.split_terminator(',').map(|name| name.parse().ok()).collect::<Option<_>>()?;
    let wish = value.and_then(|value| parse(value).ok());
    tell_sampler(LimitRequest { asker: Asker::Prolog, wish, gpus, ..LimitRequest::default() })
}

pub fn epilog() -> Option<()> {
    tell_sampler(LimitRequest { asker: Asker::Epilog, ..LimitRequest::default() })
}

/// If this fails, the sampler logs that at the job's first step, and a user who named a limit is told.
fn tell_sampler(request: LimitRequest) -> Option<()> {
    let job = env::var("SLURM_JOB_ID").ok()?.parse().ok()?;
    LimitRequest { job, ..request }.tell_sampler(env::var("SLURMD_NODENAME").ok()?)
}

/// What a step with this value of the option prints. `ask` gives `None` where the energy plugin does not run.
pub fn notice(
    value: Option<&str>,
    ask: impl FnOnce(Option<Power>) -> Option<io::Result<Vec<String>>>,
) -> String {
    let (wish, mut lines) = match value.map(parse).transpose() {
        Ok(wish) => (wish, Vec::new()),
        Err(why) => (None, vec![format!("{why}; it is ignored")]),
    };
    match ask(wish) {
        Some(Ok(told)) => lines.extend(told),
        _ if wish.is_none() => {}
        Some(Err(error)) => {
            lines.push(format!("the GPU power limit may not be set, because slurmd does not say: {error}"))
        }
        None => lines
            .push("no GPU power limit is set, because this node does not use sjoule's energy plugin".into()),
    }
    lines.iter().map(|line| format!("sjoule: {}: {}\n", os::short_host_name(), printable(line))).collect()
}
