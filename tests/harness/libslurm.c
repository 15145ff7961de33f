/* A stand-in for libslurmfull.so: the functions that Slurm offers a plugin.
 * SLURM_VERSION, SLURM_RELEASE and SLURM_SERIES come from the compiler's command line.
 *
 * A series that the plugin does not know is as unlike the others as a later release might be: it has
 * larger records, and lacks every function that is not needed to report an error and register keys. */
#include "libslurm.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

#define IS_KNOWN_SERIES (SLURM_SERIES >= 36 && SLURM_SERIES <= 46)

const uint32_t slurm_version = SLURM_VERSION;
const char slurm_release[] = "\0" SLURM_RELEASE;
const bool is_known_series = IS_KNOWN_SERIES;
uint32_t profiled;
_Atomic int live_blocks;

long slurm_api_version(void)
{
    return (long)SLURM_SERIES << 16;
}

bool acct_gather_suspend_test(void)
{
    return false;
}

/* The log is stderr, one write for each line. */

static void write_line(const char *level, const char *text)
{
    char line[4200];
    int length = snprintf(line, sizeof line, "%s: %s\n", level, text);
    REQUIRE(write(STDERR_FILENO, line, (size_t)length) == length);
}

#define LOGGER(level)                                                                               \
    void slurm_##level(const char *format, ...)                                                     \
    {                                                                                               \
        /* Any other format would let a device's or a user's text be read as one. */                \
        REQUIRE(strcmp(format, "%s") == 0);                                                         \
        char text[4096];                                                                            \
        va_list arguments;                                                                          \
        va_start(arguments, format);                                                                \
        vsnprintf(text, sizeof text, format, arguments);                                            \
        va_end(arguments);                                                                          \
        write_line(#level, text);                                                                   \
    }

LOGGER(error)
#if IS_KNOWN_SERIES
LOGGER(info)
LOGGER(debug)
LOGGER(debug2)

int slurm_get_log_level(void)
{
    return SJ_LOG_DEBUG2;
}
#endif

/* Slurm's blocks have a header, so they cannot be exchanged with malloc's. */

enum { HEADER_WORDS = 2, BLOCK_MAGIC = 0x510c4b10 };

void *slurm_xcalloc(size_t count, size_t size, bool clear, bool try, const char *file, int line,
                    const char *function)
{
    (void)try, (void)line;
    REQUIRE(file && function);
    size_t bytes = HEADER_WORDS * sizeof(size_t) + count * size;
    size_t *header = clear ? calloc(1, bytes) : malloc(bytes);
    header[0] = BLOCK_MAGIC;
    header[1] = count * size;
    live_blocks++;
    return header + HEADER_WORDS;
}

#define XCALLOC(count, size) slurm_xcalloc(count, size, true, false, __FILE__, __LINE__, __func__)

void slurm_xfree(void *pointer_to_block)
{
    size_t **block = pointer_to_block;
    if (!*block)
        return;
    size_t *header = *block - HEADER_WORDS;
    REQUIRE(header[0] == BLOCK_MAGIC);
    free(header);
    live_blocks--;
    *block = NULL;
}

char *slurm_xstrdup(const char *text)
{
    return text ? strcpy(XCALLOC(strlen(text) + 1, 1), text) : NULL;
}

/* acct_gather.conf */

size_t option_size(void)
{
    return !is_known_series ? 96 : slurm_version < VERSION(23, 2, 0) ? 40 : 56;
}

void slurm_transfer_s_p_options(char **all, const char *option, int *count)
{
    if (!*all)
        *all = XCALLOC(MAX_KEYS, option_size());
    for (; *(char *const *)option; option += option_size()) {
        REQUIRE(*count < MAX_KEYS);
        char **copy = memcpy(*all + (size_t)(*count)++ * option_size(), option, option_size());
        *copy = slurm_xstrdup(*copy);
    }
}

static char **value_of(struct table *table, const char *key)
{
    for (int i = 0; i < table->count; i++)
        if (strcasecmp(table->keys[i], key) == 0)
            return &table->values[i];
    return NULL;
}

int slurm_s_p_get_string(char **out, const char *key, struct table *table)
{
    /* Slurm passes no table where there is no acct_gather.conf. */
    if (!table)
        return 0;
    char **registered = value_of(table, key);
    REQUIRE(registered);
    if (*registered)
        *out = slurm_xstrdup(*registered);
    return *registered != NULL;
}

int slurm_s_p_parse_pair(struct table *table, const char *key, const char *value)
{
    char **registered = value_of(table, key);
    REQUIRE(registered);
    slurm_xfree(registered);
    /* Slurm takes a quoted value whole, and any other up to its first space. */
    value += strspn(value, " \t");
    bool quoted = *value == '"';
    *registered = slurm_xstrdup(value + quoted);
    (*registered)[strcspn(*registered, quoted ? "\"" : " \t")] = '\0';
    return 1;
}

#if IS_KNOWN_SERIES
void slurm_list_append(struct list *list, sj_key_pair_t *item)
{
    REQUIRE(list->count < MAX_KEYS);
    list->items[list->count++] = item;
}

/* The profile goes to the log, as lines of `table:` and `row:`. */

enum { TABLE_ID = 7 };
static int columns;

int acct_gather_profile_g_get(int what, uint32_t *out)
{
    REQUIRE(what == SJ_PROFILE_RUNNING);
    *out = profiled;
    return SJ_SUCCESS;
}

int acct_gather_profile_g_create_dataset(const char *name, int64_t parent, const sj_profile_field_t *fields)
{
    REQUIRE(parent == SJ_PROFILE_NO_PARENT);
    char text[4096];
    int end = sprintf(text, "%.64s", name);
    for (columns = 0; fields[columns].type != SJ_PROFILE_FIELD_END; columns++) {
        REQUIRE(columns < 50 && fields[columns].type == SJ_PROFILE_FIELD_UINT64);
        end += sprintf(text + end, "\t%.64s", fields[columns].name);
    }
    write_line("table", text);
    return TABLE_ID;
}

int acct_gather_profile_g_add_sample_data(int table, const uint64_t *row, time_t when)
{
    REQUIRE(table == TABLE_ID);
    char text[4096];
    int end = sprintf(text, "%lld", (long long)when);
    for (int i = 0; i < columns; i++)
        end += sprintf(text + end, "\t%" PRIu64, row[i]);
    write_line("row", text);
    return SJ_SUCCESS;
}
#endif
