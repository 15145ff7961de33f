/* What the stand-in libslurmfull.so offers its daemon, besides what it offers the plugin. */
#ifndef HARNESS_LIBSLURM_H
#define HARNESS_LIBSLURM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include "slurm_abi.h"

#define VERSION(major, minor, micro) ((major) << 16 | (minor) << 8 | (micro))

/* Ends the daemon where the plugin breaks a rule that real Slurm would crash on, or hide. */
#define REQUIRE(condition)                                                                          \
    do {                                                                                            \
        if (!(condition)) {                                                                         \
            fprintf(stderr, "%s:%d: the plugin broke `%s`\n", __FILE__, __LINE__, #condition);      \
            abort();                                                                                \
        }                                                                                           \
    } while (0)

enum { MAX_KEYS = 64 };

/* acct_gather.conf: the registered keys, and the values of those that are set. */
struct table {
    int count;
    char *keys[MAX_KEYS];
    char *values[MAX_KEYS];
};

struct list {
    int count;
    sj_key_pair_t *items[MAX_KEYS];
};

extern const uint32_t slurm_version;
extern const bool is_known_series;
extern uint32_t profiled;
/* Blocks from Slurm's allocator that have not been freed. */
extern _Atomic int live_blocks;

size_t option_size(void);
char *slurm_xstrdup(const char *text);
void slurm_xfree(void *pointer_to_block);
int slurm_s_p_parse_pair(struct table *table, const char *key, const char *value);

#endif
