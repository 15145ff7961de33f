/* What an energy plugin needs of Slurm's binary interface, from 20.11 to 26.11.
 *
 * These are our own declarations, so that the plugin builds without Slurm's source. They are
 * bindgen's input and the C harness's header. Every name has a prefix, so that a test can include
 * this file beside <slurm/slurm.h> and compare the two.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef SJOULE_SLURM_ABI_H
#define SJOULE_SLURM_ABI_H

#include <stdint.h>

#define SJ_SUCCESS 0
#define SJ_ERROR (-1)
/* In slurmd, watts with this value show as "n/a". In slurmstepd it would be billed. */
#define SJ_NO_VAL 0xfffffffe

/* The first argument of get_data and set_data, and what the second points to. */
enum sj_energy_data {
    SJ_ENERGY_DATA_JOULES_TASK = 0,    /* get: a record for each sensor, fresh */
    SJ_ENERGY_DATA_STRUCT = 1,         /* get: a record for each sensor, cached */
    SJ_ENERGY_DATA_RECONFIG = 2,       /* set: NULL */
    SJ_ENERGY_DATA_PROFILE = 3,        /* set: int, the profile's period less 1 */
    SJ_ENERGY_DATA_LAST_POLL = 4,      /* get: time_t */
    SJ_ENERGY_DATA_SENSOR_CNT = 5,     /* get: uint16_t */
    SJ_ENERGY_DATA_NODE_ENERGY = 6,    /* get: one record, cached */
    SJ_ENERGY_DATA_NODE_ENERGY_UP = 7, /* get: one record, fresh */
    SJ_ENERGY_DATA_STEP_PTR = 8,       /* set: a private record; marks the step's start */
};

/* acct_gather_energy_t up to 24.05. Energies are joules, times are seconds since the epoch. */
typedef struct {
    uint32_t ave_watts;
    uint64_t base_consumed_energy;
    uint64_t consumed_energy;
    uint32_t current_watts;
    uint64_t previous_consumed_energy;
    int64_t poll_time;
} sj_energy_2011_t;

/* acct_gather_energy_t from 24.11.0 to 24.11.3. */
typedef struct {
    uint32_t ave_watts;
    uint64_t base_consumed_energy;
    uint64_t consumed_energy;
    uint32_t current_watts;
    uint64_t previous_consumed_energy;
    int64_t poll_time;
    int64_t slurmd_start_time;
} sj_energy_2411_t;

/* acct_gather_energy_t from 24.11.4. */
typedef struct {
    uint32_t ave_watts;
    uint64_t base_consumed_energy;
    uint64_t consumed_energy;
    uint32_t current_watts;
    uint64_t last_adjustment;
    uint64_t previous_consumed_energy;
    int64_t poll_time;
    int64_t slurmd_start_time;
} sj_energy_24114_t;

#define SJ_OPTION_STRING 1

/* A list of one s_p_options_t. Slurm's record is 40 bytes up to 22.05 and 56 after, and a list
 * ends at a zeroed record, so the zeroed tail serves both. */
typedef struct {
    const char *key;
    int32_t type;
    uint32_t zeroed[61];
} sj_option_t;

/* config_key_pair_t. The record and both strings come from Slurm's allocator. */
typedef struct {
    char *name;
    char *value;
} sj_key_pair_t;

#define SJ_PROFILE_RUNNING 2 /* acct_gather_profile_g_get: a uint32_t mask of what is profiled */
#define SJ_PROFILE_ENERGY 0x2
#define SJ_PROFILE_NO_PARENT (-1)
#define SJ_PROFILE_FIELD_END 0
#define SJ_PROFILE_FIELD_UINT64 1

/* acct_gather_profile_dataset_t: one column of a profile table. */
typedef struct {
    const char *name;
    int32_t type;
} sj_profile_field_t;

/* What slurm_get_log_level returns. */
enum sj_log_level {
    SJ_LOG_ERROR = 2,
    SJ_LOG_INFO = 3,
    SJ_LOG_VERBOSE = 4,
    SJ_LOG_DEBUG = 5,
    SJ_LOG_DEBUG2 = 6,
};

/* What spank_context returns. */
enum sj_spank_context {
    SJ_SPANK_CONTEXT_REMOTE = 2,    /* slurmstepd */
    SJ_SPANK_CONTEXT_ALLOCATOR = 3, /* sbatch and salloc */
    SJ_SPANK_CONTEXT_SLURMD = 4,
};

/* spank_get_item: an int, the task's number on this node. */
#define SJ_SPANK_TASK_ID 11

/* struct spank_option. */
typedef struct {
    const char *name;
    const char *arginfo;
    const char *usage;
    int has_arg;
    int val;
    int (*cb)(int val, const char *value, int is_remote);
} sj_spank_option_t;

/* The start of gres_device_t up to 21.08. It is private, and those series no longer change. */
typedef struct {
    int index;
    int alloc;
    int dev_num;
    const char *rule; /* such as "c 195:0 rwm", or NULL */
} sj_gres_device_2011_t;

/* The same from 22.05. Its pointers come later and have moved since, so only these numbers are read. */
typedef struct {
    int index;
    int alloc;
    uint32_t major;
    uint32_t minor;
    uint32_t type;
    int dev_num;
} sj_gres_device_2205_t;

#define SJ_GRES_DEVICE_CHAR 2

/* What the plugin exports, besides plugin_name, plugin_type (char arrays) and plugin_version
 * (uint32_t: major << 16 | minor << 8 | micro). */
int init(void);
void fini(void);
int acct_gather_energy_p_update_node_energy(void);
int acct_gather_energy_p_get_data(int type, void *data);
int acct_gather_energy_p_set_data(int type, void *data);
void acct_gather_energy_p_conf_options(void **options, int *count);
void acct_gather_energy_p_conf_set(int context_id, void *table);
void acct_gather_energy_p_conf_values(void **list);
/* It also exports these hooks, as <slurm/spank.h> declares them: slurm_spank_init, _init_post_opt,
 * _task_init, _exit, _job_prolog, _job_epilog and _slurmd_exit. */

#endif
