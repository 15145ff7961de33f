/* How a test steers the stand-ins: one small file for each setting, under $STAND_IN_NODE. */
#ifndef STAND_IN_SETTINGS_H
#define STAND_IN_SETTINGS_H

#define _GNU_SOURCE
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SETTING_MAX = 512 };

/* From the environment, unless the compiler's command line fixes it. */
#ifndef STAND_IN_NODE
#define STAND_IN_NODE getenv("STAND_IN_NODE")
#endif

static inline const char *node_root(void)
{
    const char *root = STAND_IN_NODE;
    if (!root) {
        fputs("a stand-in was loaded without STAND_IN_NODE\n", stderr);
        abort();
    }
    return root;
}

/* A raw system call, because the stand-ins replace the C library's `open`. */
static inline int open_setting(const char *device, const char *name, int flags)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/%s", node_root(), device, name);
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, 0666);
}

static inline bool read_setting(const char *device, const char *name, char text[SETTING_MAX])
{
    int fd = open_setting(device, name, O_RDONLY);
    if (fd < 0)
        return false;
    ssize_t length = read(fd, text, SETTING_MAX - 1);
    syscall(SYS_close, fd);
    text[length < 0 ? 0 : length] = '\0';
    return true;
}

/* `how` is O_APPEND or O_TRUNC. */
static inline void write_setting(const char *device, const char *name, int how, const char *text)
{
    int fd = open_setting(device, name, O_WRONLY | O_CREAT | how);
    if (fd < 0 || write(fd, text, strlen(text)) < 0)
        abort();
    syscall(SYS_close, fd);
}

static inline long number_setting(const char *device, const char *name, long fallback)
{
    char text[SETTING_MAX];
    return read_setting(device, name, text) ? strtol(text, NULL, 0) : fallback;
}

/* Reads a setting, but blocks for as long as it says "stuck". */
static inline bool await_setting(const char *device, const char *name, char text[SETTING_MAX])
{
    bool found, told = false;
    while ((found = read_setting(device, name, text)) && strcmp(text, "stuck") == 0) {
        if (!told)
            write_setting(device, "stuck_calls", O_APPEND, ".");
        told = true;
        nanosleep(&(struct timespec){.tv_nsec = 20 * 1000 * 1000}, NULL);
    }
    return found;
}

struct load {
    uint64_t watts;
    uint64_t millijoules;
};

/* The `load` setting holds the watts, and the millijoules at a time in monotonic microseconds. */
static inline struct load read_load(const char *device)
{
    char text[SETTING_MAX];
    struct load load;
    uint64_t since;
    if (!read_setting(device, "load", text)
        || sscanf(text, "%" SCNu64 " %" SCNu64 " %" SCNu64, &load.watts, &load.millijoules, &since) != 3)
        abort();
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t micros = (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
    load.millijoules += load.watts * (micros - since) / 1000;
    return load;
}

#endif
