pub const SJ_SUCCESS: u32 = 0;
pub const SJ_ERROR: i32 = -1;
pub const SJ_NO_VAL: u32 = 4294967294;
pub const SJ_OPTION_STRING: u32 = 1;
pub const SJ_PROFILE_RUNNING: u32 = 2;
pub const SJ_PROFILE_ENERGY: u32 = 2;
pub const SJ_PROFILE_NO_PARENT: i32 = -1;
pub const SJ_PROFILE_FIELD_END: u32 = 0;
pub const SJ_PROFILE_FIELD_UINT64: u32 = 1;
pub const SJ_SPANK_TASK_ID: u32 = 11;
pub const SJ_GRES_DEVICE_CHAR: u32 = 2;
pub const SJ_ENERGY_DATA_JOULES_TASK: sj_energy_data = 0;
pub const SJ_ENERGY_DATA_STRUCT: sj_energy_data = 1;
pub const SJ_ENERGY_DATA_RECONFIG: sj_energy_data = 2;
pub const SJ_ENERGY_DATA_PROFILE: sj_energy_data = 3;
pub const SJ_ENERGY_DATA_LAST_POLL: sj_energy_data = 4;
pub const SJ_ENERGY_DATA_SENSOR_CNT: sj_energy_data = 5;
pub const SJ_ENERGY_DATA_NODE_ENERGY: sj_energy_data = 6;
pub const SJ_ENERGY_DATA_NODE_ENERGY_UP: sj_energy_data = 7;
pub const SJ_ENERGY_DATA_STEP_PTR: sj_energy_data = 8;
pub type sj_energy_data = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct sj_energy_2011_t {
    pub ave_watts: u32,
    pub base_consumed_energy: u64,
    pub consumed_energy: u64,
    pub current_watts: u32,
    pub previous_consumed_energy: u64,
    pub poll_time: i64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct sj_energy_2411_t {
    pub ave_watts: u32,
    pub base_consumed_energy: u64,
    pub consumed_energy: u64,
    pub current_watts: u32,
    pub previous_consumed_energy: u64,
    pub poll_time: i64,
    pub slurmd_start_time: i64,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct sj_energy_24114_t {
    pub ave_watts: u32,
    pub base_consumed_energy: u64,
    pub consumed_energy: u64,
    pub current_watts: u32,
    pub last_adjustment: u64,
    pub previous_consumed_energy: u64,
    pub poll_time: i64,
    pub slurmd_start_time: i64,
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct sj_option_t {
    pub key: *const ::std::os::raw::c_char,
    pub type_: i32,
    pub zeroed: [u32; 61usize],
}
impl Default for sj_option_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct sj_key_pair_t {
    pub name: *mut ::std::os::raw::c_char,
    pub value: *mut ::std::os::raw::c_char,
}
impl Default for sj_key_pair_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct sj_profile_field_t {
    pub name: *const ::std::os::raw::c_char,
    pub type_: i32,
}
impl Default for sj_profile_field_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const SJ_LOG_ERROR: sj_log_level = 2;
pub const SJ_LOG_INFO: sj_log_level = 3;
pub const SJ_LOG_VERBOSE: sj_log_level = 4;
pub const SJ_LOG_DEBUG: sj_log_level = 5;
pub const SJ_LOG_DEBUG2: sj_log_level = 6;
pub type sj_log_level = ::std::os::raw::c_uint;
pub const SJ_SPANK_CONTEXT_REMOTE: sj_spank_context = 2;
pub const SJ_SPANK_CONTEXT_ALLOCATOR: sj_spank_context = 3;
pub const SJ_SPANK_CONTEXT_SLURMD: sj_spank_context = 4;
pub type sj_spank_context = ::std::os::raw::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct sj_spank_option_t {
    pub name: *const ::std::os::raw::c_char,
    pub arginfo: *const ::std::os::raw::c_char,
    pub usage: *const ::std::os::raw::c_char,
    pub has_arg: ::std::os::raw::c_int,
    pub val: ::std::os::raw::c_int,
    pub cb: ::std::option::Option<
        unsafe extern "C" fn(
            val: ::std::os::raw::c_int,
            value: *const ::std::os::raw::c_char,
            is_remote: ::std::os::raw::c_int,
        ) -> ::std::os::raw::c_int,
    >,
}
impl Default for sj_spank_option_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct sj_gres_device_2011_t {
    pub index: ::std::os::raw::c_int,
    pub alloc: ::std::os::raw::c_int,
    pub dev_num: ::std::os::raw::c_int,
    pub rule: *const ::std::os::raw::c_char,
}
impl Default for sj_gres_device_2011_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct sj_gres_device_2205_t {
    pub index: ::std::os::raw::c_int,
    pub alloc: ::std::os::raw::c_int,
    pub major: u32,
    pub minor: u32,
    pub type_: u32,
    pub dev_num: ::std::os::raw::c_int,
}
