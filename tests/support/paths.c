/* Preloaded: shows a test's files in place of the machine's meters, so that the product needs no
 * test switch and no test can reach real hardware. */
#include "settings.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <sys/stat.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

int bmc_attach(int fd);

static const char *const HARDWARE[] = {
    "/dev/ipmi", "/dev/nvidia", "/proc/driver/nvidia", "/sys/class/hwmon", "/sys/class/ipmi",
    "/sys/class/powercap", "/sys/cray", "/sys/devices/virtual/powercap", "/sys/module",
    "/sys/bus/acpi/devices", "/sys/firmware/dmi", "/etc/sjoule.conf",
    "/dev/dri", "/sys/bus/pci", "/sys/class/drm", "/sys/class/kfd", "/sys/kernel/debug",
    "/sys/fs/cgroup/cgroup.procs", "/var/lib/sjoule", "/run/sjoule",
};

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static const char *redirect(const char *path, char moved[PATH_MAX])
{
    /* Rust probes for `statx` with a null path, which the C library declares impossible. */
    const char *volatile maybe_null = path;
    if (!maybe_null)
        return path;
    bool hardware = strcmp(path, "/dev") == 0 || strcmp(path, "/dev/") == 0;
    for (size_t i = 0; i < sizeof HARDWARE / sizeof *HARDWARE; i++)
        hardware |= starts_with(path, HARDWARE[i]);
    if (!hardware)
        return path;
    /* A file system that is slow to answer. */
    if (strcmp(path, "/etc/sjoule.conf") == 0)
        await_setting("etc", "fault", (char[SETTING_MAX]){0});
    snprintf(moved, PATH_MAX, "%s%s", node_root(), path);
    return moved;
}

#define MOVED(path) redirect(path, (char[PATH_MAX]){0})

static int open_at(int folder, const char *path, int flags, va_list rest)
{
    bool has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
    int fd = (int)syscall(SYS_openat, folder, MOVED(path), flags, has_mode ? va_arg(rest, mode_t) : 0);
    return fd >= 0 && starts_with(path, "/dev/ipmi") ? bmc_attach(fd) : fd;
}

#define OPEN(name, folder, ...)                                                                     \
    int name(__VA_ARGS__, int flags, ...)                                                           \
    {                                                                                               \
        va_list rest;                                                                               \
        va_start(rest, flags);                                                                      \
        int fd = open_at(folder, path, flags, rest);                                                \
        va_end(rest);                                                                               \
        return fd;                                                                                  \
    }

OPEN(open, AT_FDCWD, const char *path)
OPEN(open64, AT_FDCWD, const char *path)
OPEN(openat, folder, int folder, const char *path)
OPEN(openat64, folder, int folder, const char *path)

int statx(int folder, const char *path, int flags, unsigned mask, struct statx *out)
{
    return REAL(statx)(folder, MOVED(path), flags, mask, out);
}

int stat(const char *path, struct stat *out)
{
    return fstatat(AT_FDCWD, MOVED(path), out, 0);
}

int stat64(const char *path, struct stat64 *out)
{
    return fstatat64(AT_FDCWD, MOVED(path), out, 0);
}

int lstat64(const char *path, struct stat64 *out)
{
    return fstatat64(AT_FDCWD, MOVED(path), out, AT_SYMLINK_NOFOLLOW);
}

int access(const char *path, int mode)
{
    return faccessat(AT_FDCWD, MOVED(path), mode, 0);
}

/* A file that holds "errno N" fails as a driver's can: it opens, and cannot be read. */
ssize_t pread64(int fd, void *buffer, size_t size, off64_t offset)
{
    ssize_t length = REAL(pread64)(fd, buffer, size, offset);
    char text[16] = "";
    if (offset == 0 && length > 0 && (size_t)length < sizeof text)
        memcpy(text, buffer, (size_t)length);
    return sscanf(text, "errno %d", &errno) == 1 ? -1 : length;
}

/* Runs the node's own copy of a program, if it has one. */
int execvp(const char *program, char *const arguments[])
{
    char own[PATH_MAX];
    snprintf(own, sizeof own, "%s/programs%s", node_root(), program);
    execv(own, arguments);
    return execvpe(program, arguments, environ);
}

int mkdir(const char *path, mode_t mode)
{
    return REAL(mkdir)(MOVED(path), mode);
}

int rename(const char *from, const char *to)
{
    return REAL(rename)(MOVED(from), MOVED(to));
}

DIR *opendir(const char *path)
{
    return REAL(opendir)(MOVED(path));
}

ssize_t readlink(const char *path, char *target, size_t size)
{
    return readlinkat(AT_FDCWD, MOVED(path), target, size);
}

char *realpath(const char *path, char *out)
{
    char moved[PATH_MAX], *found = canonicalize_file_name(redirect(path, moved));
    if (!found || !out)
        return found;
    strcpy(out, found);
    free(found);
    return out;
}
