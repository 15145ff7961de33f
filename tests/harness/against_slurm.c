/* Compiles only if our header agrees with Slurm's own. Prints the release that it was checked against. */
#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>
#include <slurm/spank.h>
#include <stddef.h>
#include <stdio.h>

#include "slurm_abi.h"

#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(24, 11, 0)
typedef sj_energy_2011_t ours;
#elif SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(24, 11, 4)
typedef sj_energy_2411_t ours;
#else
typedef sj_energy_24114_t ours;
#endif

#define SAME(name) _Static_assert((long long)SJ_##name == (long long)name, #name)
#define SAME_FIELD(field)                                                                           \
    _Static_assert(offsetof(ours, field) == offsetof(acct_gather_energy_t, field)                   \
                       && __builtin_types_compatible_p(__typeof__(((ours *)0)->field),              \
                                                       __typeof__(((acct_gather_energy_t *)0)->field)), \
                   #field)

_Static_assert(sizeof(ours) == sizeof(acct_gather_energy_t), "size");
SAME_FIELD(ave_watts);
SAME_FIELD(base_consumed_energy);
SAME_FIELD(consumed_energy);
SAME_FIELD(current_watts);
SAME_FIELD(previous_consumed_energy);
SAME_FIELD(poll_time);
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(24, 11, 0)
SAME_FIELD(slurmd_start_time);
#endif
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(24, 11, 4)
SAME_FIELD(last_adjustment);
#endif

SAME(NO_VAL);
SAME(ENERGY_DATA_JOULES_TASK);
SAME(ENERGY_DATA_STRUCT);
SAME(ENERGY_DATA_RECONFIG);
SAME(ENERGY_DATA_PROFILE);
SAME(ENERGY_DATA_LAST_POLL);
SAME(ENERGY_DATA_SENSOR_CNT);
SAME(ENERGY_DATA_NODE_ENERGY);
SAME(ENERGY_DATA_NODE_ENERGY_UP);
SAME(ENERGY_DATA_STEP_PTR);
_Static_assert(SJ_SUCCESS == SLURM_SUCCESS && SJ_ERROR == SLURM_ERROR, "status");
_Static_assert(SJ_PROFILE_ENERGY == ACCT_GATHER_PROFILE_ENERGY, "profile mask");

_Static_assert((int)SJ_SPANK_CONTEXT_REMOTE == (int)S_CTX_REMOTE, "remote context");
_Static_assert((int)SJ_SPANK_CONTEXT_ALLOCATOR == (int)S_CTX_ALLOCATOR, "allocator context");
_Static_assert((int)SJ_SPANK_CONTEXT_SLURMD == (int)S_CTX_SLURMD, "slurmd context");
_Static_assert(SJ_SPANK_TASK_ID == S_TASK_ID, "task id");
#define SAME_PLACE(field) _Static_assert(offsetof(sj_spank_option_t, field) == offsetof(struct spank_option, field), #field)
SAME_PLACE(name);
SAME_PLACE(arginfo);
SAME_PLACE(usage);
SAME_PLACE(has_arg);
SAME_PLACE(val);
SAME_PLACE(cb);

int main(void)
{
    int version = SLURM_VERSION_NUMBER;
    printf("%d.%02d.%d\n", version >> 16, version >> 8 & 0xff, version & 0xff);
    return 0;
}
