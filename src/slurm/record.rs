//! Writes figures into Slurm's `acct_gather_energy_t`, in the layout of the host's release.

use std::ffi::c_void;

use sjoule_energy::Power;
use sjoule_node::os;
use sjoule_node::slurm::version::Version;

use super::bindings::{SJ_NO_VAL, sj_energy_2011_t, sj_energy_2411_t, sj_energy_24114_t};
use crate::plugin::{Daemon, Figures};

/// # Safety
/// `out` must point to a record of Slurm `version`.
pub unsafe fn write(out: *mut c_void, version: Version, daemon: Daemon, figures: Figures) {
    // In slurmd NO_VAL shows as "n/a". In slurmstepd it would be billed as four gigawatts.
    let unknown = if daemon == Daemon::Slurmd { SJ_NO_VAL } else { 0 };
    let watts = |power: Option<Power>| {
        power.map_or(unknown, |power| power.whole().min((SJ_NO_VAL - 1).into()) as u32)
    };
    let slurmd_start_time = figures.began.map_or(0, os::wall_seconds);
    macro_rules! record {
        ($layout:ident $(, $field:ident: $value:expr)*) => {{
            let record = $layout {
                ave_watts: watts(figures.mean_power),
                base_consumed_energy: 0,
                consumed_energy: figures.energy.whole(),
                current_watts: watts(figures.power),
                previous_consumed_energy: figures.energy.whole(),
                poll_time: figures.read_at.map_or(0, os::wall_seconds),
                $($field: $value),*
            };
            // SAFETY: the layout is chosen by the version, for which the caller vouches.
            unsafe { out.cast::<$layout>().write(record) }
        }};
    }
    if version < Version::new(24, 11, 0) {
        record!(sj_energy_2011_t);
    } else if version < Version::new(24, 11, 4) {
        record!(sj_energy_2411_t, slurmd_start_time: slurmd_start_time);
    } else {
        record!(sj_energy_24114_t, slurmd_start_time: slurmd_start_time, last_adjustment: 0);
    }
}
