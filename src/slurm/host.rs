//! Slurm's own functions, behind safe wrappers.
//!
//! They are found at run time. A link-time reference would fail the whole load if one were missing, and
//! would keep the tool and the tests from linking without Slurm.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use sjoule_node::slurm::gpus::SlurmGpus;
use sjoule_node::slurm::version::Version;

use super::bindings::{self as abi, sj_key_pair_t, sj_option_t, sj_profile_field_t};
use super::loader::{self, symbol};
use crate::plugin::{Daemon, Host, SuspensionFlag, Table};

type Allocate =
    unsafe extern "C" fn(usize, usize, bool, bool, *const c_char, c_int, *const c_char) -> *mut c_void;

pub struct Slurm {
    pub version: Version,
    daemon: Daemon,
    xcalloc: Allocate,
    xstrdup: unsafe extern "C" fn(*const c_char) -> *mut c_char,
    xfree: unsafe extern "C" fn(*mut *mut c_char),
    get_string: unsafe extern "C" fn(*mut *mut c_char, *const c_char, *mut c_void) -> c_int,
    parse_pair: unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char) -> c_int,
    list_append: unsafe extern "C" fn(*mut c_void, *mut c_void),
    profile_get: unsafe extern "C" fn(c_int, *mut u32) -> c_int,
    create_dataset: unsafe extern "C" fn(*const c_char, i64, *mut sj_profile_field_t) -> c_int,
    add_sample: unsafe extern "C" fn(c_int, *mut u64, i64) -> c_int,
}

/// A C string, with any NUL in the text replaced.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Which daemon this process is, by a symbol that only it has. slurmstepd rewrites its name, and
/// `running_in_slurmd` is gone from 25.05.
pub fn daemon() -> Daemon {
    [(c"stepd_cleanup", Daemon::Slurmstepd), (c"slurmd_req", Daemon::Slurmd)]
        .into_iter()
        .find(|(name, _)| loader::has_symbol(name))
        .map_or(Daemon::Other, |(_, daemon)| daemon)
}

/// Registers the keys of acct_gather.conf. Each is a string, so that a bad value reaches us instead of
/// stopping slurmd.
///
/// A key that nobody registers stops the daemon too, so this must also work on a release that we do not
/// know. It needs one function, and passes one key at a time, so that the size of Slurm's record does not matter.
///
/// # Safety
/// `options` and `count` must be what Slurm passed to `conf_options`.
pub unsafe fn register_keys<'a>(
    keys: impl Iterator<Item = &'a str>,
    options: *mut *mut c_void,
    count: *mut c_int,
) -> Option<()> {
    type Transfer = unsafe extern "C" fn(*mut *mut c_void, *mut sj_option_t, *mut c_int);
    let names = [c"slurm_transfer_s_p_options", c"transfer_s_p_options"];
    // SAFETY: both are names of one function, which has had this signature in every release.
    let transfer: Transfer = names.into_iter().find_map(|name| unsafe { symbol(name) })?;
    for key in keys.map(c_string) {
        let mut option =
            sj_option_t { key: key.as_ptr(), type_: abi::SJ_OPTION_STRING as i32, ..Default::default() };
        // SAFETY: `option` is a list of one record, ended by zeros, and Slurm copies the key.
        unsafe { transfer(options, &raw mut option, count) };
    }
    Some(())
}

impl Slurm {
    /// The error is the name of a function that the host lacks.
    pub fn find(version: Version) -> Result<Self, &'static CStr> {
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: the field's type is the function's signature in every supported release.
                unsafe { symbol($name) }.ok_or($name)?
            };
        }
        Ok(Self {
            version,
            daemon: daemon(),
            xcalloc: function!(c"slurm_xcalloc"),
            xstrdup: function!(c"slurm_xstrdup"),
            xfree: function!(c"slurm_xfree"),
            get_string: function!(c"slurm_s_p_get_string"),
            parse_pair: function!(c"slurm_s_p_parse_pair"),
            list_append: function!(c"slurm_list_append"),
            profile_get: function!(c"acct_gather_profile_g_get"),
            create_dataset: function!(c"acct_gather_profile_g_create_dataset"),
            add_sample: function!(c"acct_gather_profile_g_add_sample_data"),
        })
    }

    /// # Safety
    /// `list` must be the list that Slurm passed to `conf_values`.
    pub unsafe fn show(&self, list: *mut c_void, name: &str, value: &str) {
        let (name, value, here) = (c_string(name), c_string(value), c"sjoule".as_ptr());
        // SAFETY: the allocation has the pair's size, and Slurm aborts rather than return null. The list
        // takes over the pair and both strings, which come from the allocator that it frees them with.
        unsafe {
            let pair = (self.xcalloc)(1, size_of::<sj_key_pair_t>(), true, false, here, 0, here)
                .cast::<sj_key_pair_t>();
            pair.write(sj_key_pair_t {
                name: (self.xstrdup)(name.as_ptr()),
                value: (self.xstrdup)(value.as_ptr()),
            });
            (self.list_append)(list, pair.cast());
        }
    }

    /// # Safety
    /// `table` must be null or what Slurm passed to `conf_set`, and the result must not outlive that call.
    pub unsafe fn table(&self, table: *mut c_void) -> impl Table {
        SlurmTable { slurm: self, table }
    }
}

impl Host for Slurm {
    fn daemon(&self) -> Daemon {
        self.daemon
    }

    fn replaces_bmc_plugin(&self) -> bool {
        let file = loader::file_of(c_string as *const c_void).unwrap_or_default();
        file.ends_with("acct_gather_energy_xcc.so") || file.ends_with("acct_gather_energy_ipmi.so")
    }

    fn gpus(&self) -> Arc<SlurmGpus> {
        Arc::new(super::spank::gpus())
    }

    fn is_profiling_energy(&self) -> bool {
        let mut mask = 0;
        // SAFETY: for this query, Slurm writes one u32.
        unsafe { (self.profile_get)(abi::SJ_PROFILE_RUNNING as c_int, &raw mut mask) };
        mask & abi::SJ_PROFILE_ENERGY != 0
    }

    fn suspension_flag(&self) -> Option<SuspensionFlag> {
        // SAFETY: this is its signature in every supported release. It only reads a flag under a mutex of
        // its own, so calling it is safe from any thread.
        unsafe { symbol(c"acct_gather_suspend_test") }
    }

    fn create_table(&self, name: &str, columns: &[String]) -> Option<i32> {
        let (name, columns) =
            (c_string(name), columns.iter().map(|column| c_string(column)).collect::<Vec<_>>());
        let field = |name: &CString| sj_profile_field_t {
            name: name.as_ptr(),
            type_: abi::SJ_PROFILE_FIELD_UINT64 as i32,
        };
        let mut fields: Vec<_> = columns.iter().map(field).chain([sj_profile_field_t::default()]).collect();
        // SAFETY: the list ends in a zeroed field, and Slurm copies the names before it returns.
        let id = unsafe {
            (self.create_dataset)(name.as_ptr(), abi::SJ_PROFILE_NO_PARENT.into(), fields.as_mut_ptr())
        };
        (id >= 0).then_some(id)
    }

    fn add_row(&self, table: i32, row: &mut [u64], wall_seconds: i64) {
        // SAFETY: Slurm reads a u64 for each of the table's columns, and `Profile` builds its rows from
        // the same list as its columns.
        unsafe { (self.add_sample)(table, row.as_mut_ptr(), wall_seconds) };
    }
}

struct SlurmTable<'a> {
    slurm: &'a Slurm,
    table: *mut c_void,
}

impl Table for SlurmTable<'_> {
    fn get(&self, key: &str) -> Option<String> {
        let mut value = ptr::null_mut();
        // SAFETY: the table is Slurm's. It gives a string of its own allocator, or leaves the pointer null.
        unsafe {
            if self.table.is_null()
                || (self.slurm.get_string)(&raw mut value, c_string(key).as_ptr(), self.table) == 0
                || value.is_null()
            {
                return None;
            }
            let text = CStr::from_ptr(value).to_string_lossy().into_owned();
            (self.slurm.xfree)(&raw mut value);
            Some(text)
        }
    }

    fn set(&self, key: &str, value: &str) {
        if !self.table.is_null() && self.get(key).as_deref() != Some(value) {
            // Slurm ends a value at the first space unless it is quoted.
            let value =
                if value.contains(char::is_whitespace) { format!("\"{value}\"") } else { value.into() };
            // SAFETY: the table is Slurm's, and it copies both strings.
            unsafe { (self.slurm.parse_pair)(self.table, c_string(key).as_ptr(), c_string(&value).as_ptr()) };
        }
    }
}
