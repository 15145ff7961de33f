//! `sjoule gpus --check`: whether each GPU is fit for a job.

use serde::Serialize;
use sjoule_energy::Fault;
use sjoule_node::gpu::{Description, Vendor};
use sjoule_node::text::counted;

use super::inventory::Inventory;
use crate::ui::output::{self, cell};
use crate::{FAILURE, Outcome, SUCCESS};

#[derive(Serialize)]
struct Check {
    passed: bool,
    /// What is wrong with the node, rather than with one GPU.
    reason: Option<String>,
    gpus: Vec<GpuCheck>,
}

#[derive(Serialize)]
struct GpuCheck {
    index: u32,
    uuid: Option<String>,
    passed: bool,
    reason: String,
}

pub fn run(found: Result<Inventory, Fault>, expected: Option<usize>, json: bool) -> Outcome {
    let (gpus, reason) = match found {
        Err(error) => (Vec::new(), Some(error.to_string())),
        Ok(inventory) => {
            let gpus: Vec<_> = inventory.gpus.into_iter().map(check_gpu).collect();
            let reason = expected.filter(|&expected| expected != gpus.len()).map(|expected| {
                format!("expected {}, found {}; compare with `lspci`", counted(expected, "GPU"), gpus.len())
            });
            (gpus, reason)
        }
    };
    let check = Check { passed: reason.is_none() && gpus.iter().all(|gpu| gpu.passed), reason, gpus };
    if json {
        output::json(&check)?;
    } else if check.passed && check.gpus.is_empty() {
        output::note("this node has no NVIDIA GPU, and none of AMD or Intel; use --expect if it should");
    } else {
        let row = |passed, subject: String, reason: &str| {
            [if passed { output::good("PASS") } else { output::bad("FAIL") }, cell(subject), cell(reason)]
        };
        let gpus = check.gpus.iter().map(|gpu| row(gpu.passed, format!("GPU {}", gpu.index), &gpu.reason));
        let node = check.reason.iter().map(|reason| row(false, "node".to_owned(), reason));
        output::print(output::table(&[""; 3], gpus.chain(node)))?;
    }
    Ok(if check.passed { SUCCESS } else { FAILURE })
}

fn check_gpu(gpu: Description) -> GpuCheck {
    let fault = match (gpu.error, gpu.ecc_uncorrected_errors, gpu.compute_mode.as_deref()) {
        (Some(error), ..) => Some(error),
        (_, Some(errors @ 1..), _) => Some(format!(
            "{} since the driver was loaded; drain the GPU and run `{}`",
            counted(errors, "uncorrected memory error"),
            if gpu.vendor == Vendor::Amd { "amd-smi reset --gpureset" } else { "nvidia-smi --gpu-reset" }
        )),
        (.., Some("prohibited")) => {
            Some("its compute mode admits no process; run `nvidia-smi --compute-mode=DEFAULT`".to_owned())
        }
        _ => None,
    };
    let healthy = match gpu.ecc_uncorrected_errors {
        Some(_) => "answers, and has no uncorrected memory error",
        None => "answers, and does not count memory errors",
    };
    let passed = fault.is_none();
    GpuCheck { index: gpu.index, uuid: gpu.uuid, passed, reason: fault.unwrap_or_else(|| healthy.to_owned()) }
}
