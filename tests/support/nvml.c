/* A stand-in for libnvidia-ml.so.1.
 *
 * Each call answers with the setting that it names below, from the folder `nvml` or `gpuN`. A missing
 * setting is "not supported", "error N" is that status, and "stuck" blocks until the setting changes.
 * A GPU's `fault` setting does the same to every call on that GPU. */
#include "settings.h"

enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    INSUFFICIENT_SIZE = 7,
    MAX_GPUS = 16,
};

/* A handle points to the name of the GPU's folder. */
typedef const char *gpu_t;
static char folders[MAX_GPUS][16];
static _Atomic int sessions;

__attribute__((constructor)) static void loaded(void)
{
    for (int i = 0; i < MAX_GPUS; i++)
        snprintf(folders[i], sizeof *folders, "gpu%d", i);
    write_setting("nvml", "loads", O_APPEND, ".");
}

static int status_of(const char *device, const char *name, char text[SETTING_MAX], int if_missing)
{
    int status;
    if (!await_setting(device, name, text))
        return if_missing;
    return sscanf(text, "error %d", &status) == 1 ? status : SUCCESS;
}

static int ask(const char *device, const char *name, char text[SETTING_MAX])
{
    if (!sessions)
        return UNINITIALIZED;
    int status = status_of(device, "fault", text, SUCCESS);
    return status ? status : status_of(device, name, text, NOT_SUPPORTED);
}

static int ask_text(const char *device, const char *name, char *out, unsigned size)
{
    char text[SETTING_MAX];
    int status = ask(device, name, text);
    if (status)
        return status;
    return snprintf(out, size, "%s", text) < (int)size ? SUCCESS : INSUFFICIENT_SIZE;
}

/* Scans the setting, or returns its status from the calling function. */
#define SCAN(device, name, ...)                                                                     \
    do {                                                                                            \
        char text[SETTING_MAX];                                                                     \
        int status = ask(device, name, text);                                                       \
        if (status)                                                                                 \
            return status;                                                                          \
        if (sscanf(text, __VA_ARGS__) < 1)                                                          \
            abort();                                                                                \
    } while (0)

/* Defines a call that only scans a setting into its arguments. */
#define CALL(signature, device, name, ...)                                                          \
    int signature                                                                                   \
    {                                                                                               \
        SCAN(device, name, __VA_ARGS__);                                                            \
        return SUCCESS;                                                                             \
    }

int nvmlInit_v2(void)
{
    char text[SETTING_MAX];
    int status = status_of("nvml", "init", text, SUCCESS);
    sessions += status == SUCCESS;
    return status;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size)
{
    return ask_text("nvml", "driver", out, size);
}

CALL(nvmlSystemGetCudaDriverVersion_v2(int *out), "nvml", "cuda", "%d", out)
CALL(nvmlDeviceGetCount_v2(unsigned *out), "nvml", "count", "%u", out)

int nvmlDeviceGetHandleByIndex_v2(unsigned index, gpu_t *out)
{
    unsigned count, found;
    SCAN("nvml", "count", "%u", &count);
    if (index >= count || index >= MAX_GPUS)
        return INVALID_ARGUMENT;
    SCAN(folders[index], "index", "%u", &found);
    *out = folders[index];
    return SUCCESS;
}

int nvmlDeviceGetUUID(gpu_t gpu, char *out, unsigned size)
{
    return ask_text(gpu, "uuid", out, size);
}

int nvmlDeviceGetName(gpu_t gpu, char *out, unsigned size)
{
    return ask_text(gpu, "name", out, size);
}

CALL(nvmlDeviceGetMinorNumber(gpu_t gpu, unsigned *out), gpu, "minor", "%u", out)
CALL(nvmlDeviceGetNumGpuCores(gpu_t gpu, unsigned *out), gpu, "cores", "%u", out)
CALL(nvmlDeviceGetComputeMode(gpu_t gpu, unsigned *out), gpu, "compute_mode", "%u", out)
CALL(nvmlDeviceGetEnforcedPowerLimit(gpu_t gpu, unsigned *out), gpu, "limit_milliwatts", "%u", out)
CALL(nvmlDeviceGetPowerManagementLimit(gpu_t gpu, unsigned *out), gpu, "limit_milliwatts", "%u", out)
CALL(nvmlDeviceGetPowerManagementLimitConstraints(gpu_t gpu, unsigned *least, unsigned *most), gpu, "limit_range", "%u %u", least, most)
CALL(nvmlDeviceGetPowerManagementDefaultLimit(gpu_t gpu, unsigned *out), gpu, "limit_range", "%*u %u", out)
CALL(nvmlDeviceGetCudaComputeCapability(gpu_t gpu, int *major, int *minor), gpu, "capability", "%d.%d", major, minor)
CALL(nvmlDeviceGetUtilizationRates(gpu_t gpu, unsigned *out), gpu, "utilization", "%u %u", out, out + 1)
CALL(nvmlDeviceGetEccMode(gpu_t gpu, unsigned *now, unsigned *pending), gpu, "ecc", "%u %u", now, pending)
CALL(nvmlDeviceGetMigMode(gpu_t gpu, unsigned *now, unsigned *pending), gpu, "mig", "%u %u", now, pending)

/* The setting `set_limit` makes only this call fail or block. Each value is also added to `limits_set`. */
int nvmlDeviceSetPowerManagementLimit(gpu_t gpu, unsigned milliwatts)
{
    unsigned least, most;
    SCAN(gpu, "limit_range", "%u %u", &least, &most);
    char line[SETTING_MAX], from[PATH_MAX], to[PATH_MAX];
    int refusal = status_of(gpu, "set_limit", line, SUCCESS);
    if (refusal || milliwatts < least || milliwatts > most)
        return refusal ? refusal : INVALID_ARGUMENT;
    snprintf(line, sizeof line, "%u\n", milliwatts);
    write_setting(gpu, "limits_set", O_APPEND, line);
    write_setting(gpu, "next_limit", O_TRUNC, line);
    snprintf(from, sizeof from, "%s/%s/next_limit", node_root(), gpu);
    snprintf(to, sizeof to, "%s/%s/limit_milliwatts", node_root(), gpu);
    if (rename(from, to))
        abort();
    return SUCCESS;
}

/* Clocks are listed as NVML numbers them: graphics, SM, memory, video. */
static int clock_of(gpu_t gpu, const char *name, unsigned kind, unsigned *out)
{
    unsigned megahertz[4];
    if (kind > 3)
        return INVALID_ARGUMENT;
    SCAN(gpu, name, "%u %u %u %u", megahertz, megahertz + 1, megahertz + 2, megahertz + 3);
    *out = megahertz[kind];
    return SUCCESS;
}

int nvmlDeviceGetClockInfo(gpu_t gpu, unsigned kind, unsigned *out)
{
    return clock_of(gpu, "clocks", kind, out);
}

int nvmlDeviceGetMaxClockInfo(gpu_t gpu, unsigned kind, unsigned *out)
{
    return clock_of(gpu, "max_clocks", kind, out);
}

int nvmlDeviceGetTotalEccErrors(gpu_t gpu, unsigned uncorrected, unsigned lifetime, uint64_t *out)
{
    (void)lifetime;
    SCAN(gpu, uncorrected ? "uncorrected_errors" : "corrected_errors", "%" SCNu64, out);
    return SUCCESS;
}

int nvmlDeviceGetP2PStatus(gpu_t gpu, gpu_t peer, unsigned capability, unsigned *out)
{
    (void)capability;
    unsigned peers;
    SCAN(peer, "peer_status", "%u", &peers);
    SCAN(gpu, "peer_status", "%u", out);
    *out = *out ? *out : peers;
    return SUCCESS;
}

struct pci {
    char legacy_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char id[32];
};

int nvmlDeviceGetPciInfo_v3(gpu_t gpu, struct pci *out)
{
    *out = (struct pci){.device_id = 0x20B010DE};
    SCAN(gpu, "pci", "%x:%x:%x", &out->domain, &out->bus, &out->device);
    snprintf(out->legacy_id, sizeof out->legacy_id, "%04hX:%02hhX:%02hhX.0", out->domain, out->bus, out->device);
    snprintf(out->id, sizeof out->id, "%08X:%02X:%02X.0", out->domain, out->bus, out->device);
    return SUCCESS;
}

struct memory {
    unsigned version;
    uint64_t total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(gpu_t gpu, struct memory *out)
{
    SCAN(gpu, "memory", "%" SCNu64 " %" SCNu64, &out->total, &out->used);
    out->reserved = 0;
    out->free = out->total - out->used;
    return SUCCESS;
}

int nvmlDeviceGetPowerUsage(gpu_t gpu, unsigned *milliwatts)
{
    char text[SETTING_MAX];
    int status = ask(gpu, "power", text);
    if (!status)
        *milliwatts = (unsigned)read_load(gpu).watts * 1000;
    return status;
}

/* A `counter_factor` makes the counter cover more than the GPU, as on a GH200. */
int nvmlDeviceGetTotalEnergyConsumption(gpu_t gpu, uint64_t *millijoules)
{
    char text[SETTING_MAX];
    int status = ask(gpu, "energy", text);
    if (!status)
        *millijoules = read_load(gpu).millijoules * (uint64_t)number_setting(gpu, "counter_factor", 1);
    return status;
}

struct process {
    unsigned pid;
    uint64_t memory;
    unsigned gpu_instance, compute_instance;
};

static int list_processes(gpu_t gpu, const char *name, unsigned *count, struct process *out)
{
    char text[SETTING_MAX], *rest = text;
    int status = ask(gpu, name, text);
    if (status)
        return status;
    unsigned found = 0, room = *count;
    for (unsigned pid; (pid = (unsigned)strtoul(rest, &rest, 10)); found++)
        if (found < room)
            out[found] = (struct process){pid, 1 << 30, UINT_MAX, UINT_MAX};
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : SUCCESS;
}

#define PROCESSES(function, name)                                                                   \
    int function(gpu_t gpu, unsigned *count, struct process *out)                                   \
    {                                                                                               \
        return list_processes(gpu, name, count, out);                                               \
    }

PROCESSES(nvmlDeviceGetComputeRunningProcesses_v2, "pids")
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, "pids")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v2, "graphics_pids")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3, "graphics_pids")
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v2, "mps_pids")
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3, "mps_pids")
