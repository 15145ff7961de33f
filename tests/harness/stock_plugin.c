/* One of Slurm's own plugins: the only place where ours can learn the host's full version. */
#include <stdint.h>
#include <stdlib.h>

const char plugin_name[] = "A stock plugin";
const char plugin_type[] = "auth/munge";
const uint32_t plugin_version = SLURM_VERSION;

/* Our plugin has symbols of the same names, and must never bind to these. */
int init(void)
{
    abort();
}

void fini(void)
{
    abort();
}
