/* A stand-in for slurmd, slurmstepd or slurmctld, which loads and calls the plugin as they do.
 *
 * It reads one command a line, and answers each with one line. `run` lists the commands.
 * DAEMON_SYMBOL, from the compiler's command line, is the symbol that only this daemon has. */
#include "libslurm.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <pthread.h>
#include <string.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

int DAEMON_SYMBOL;

static void *handle;
static struct table table;
static struct {
    __typeof__(&init) init;
    __typeof__(&fini) fini;
    __typeof__(&acct_gather_energy_p_update_node_energy) update_node_energy;
    __typeof__(&acct_gather_energy_p_get_data) get_data;
    __typeof__(&acct_gather_energy_p_set_data) set_data;
    __typeof__(&acct_gather_energy_p_conf_options) conf_options;
    __typeof__(&acct_gather_energy_p_conf_set) conf_set;
    __typeof__(&acct_gather_energy_p_conf_values) conf_values;
} plugin;

#define FIND(prefix, name) REQUIRE((plugin.name = dlsym(handle, prefix #name)))

/* Answers with the plugin's type, or with why it was refused. */
static void load(const char *path)
{
    if (!(handle = dlopen(path, RTLD_LAZY))) {
        printf("refused: %s", dlerror());
        return;
    }
    const char *name = dlsym(handle, "plugin_name"), *type = dlsym(handle, "plugin_type");
    const uint32_t *version = dlsym(handle, "plugin_version");
    REQUIRE(name && *name && type && version);
    FIND("", init);
    FIND("", fini);
    if (*version != slurm_version || plugin.init() != SJ_SUCCESS) {
        printf("refused: version %#" PRIx32, *version);
        dlclose(handle);
        return;
    }
    FIND("acct_gather_energy_p_", update_node_energy);
    FIND("acct_gather_energy_p_", get_data);
    FIND("acct_gather_energy_p_", set_data);
    FIND("acct_gather_energy_p_", conf_options);
    FIND("acct_gather_energy_p_", conf_set);
    FIND("acct_gather_energy_p_", conf_values);
    printf("%s", type);
}

/* Starts a table, and answers with its keys. */
static void conf_options(void)
{
    void *options = NULL;
    plugin.conf_options(&options, &table.count);
    for (int i = 0; i < table.count; i++) {
        const char *option = (char *)options + (size_t)i * option_size();
        REQUIRE(*(const int32_t *)(option + offsetof(sj_option_t, type)) == SJ_OPTION_STRING);
        for (size_t at = offsetof(sj_option_t, zeroed); at < option_size(); at++)
            REQUIRE(option[at] == 0);
        printf("%s\t", table.keys[i] = *(char *const *)option);
    }
    slurm_xfree(&options);
}

/* Hands the table over and frees it. Answers with what slurmd would pass on to its steps. */
static void conf_set(void)
{
    plugin.conf_set(0, &table);
    for (int i = 0; i < table.count; i++) {
        if (table.values[i])
            printf("%s=%s\t", table.keys[i], table.values[i]);
        slurm_xfree(&table.keys[i]);
        slurm_xfree(&table.values[i]);
    }
    table.count = 0;
    REQUIRE(live_blocks == 0);
}

static void conf_values(void)
{
    struct list list = {0};
    plugin.conf_values(&(void *){&list});
    for (int i = 0; i < list.count; i++) {
        printf("%s=%s\t", list.items[i]->name, list.items[i]->value ? list.items[i]->value : "(null)");
        slurm_xfree(&list.items[i]->name);
        slurm_xfree(&list.items[i]->value);
        slurm_xfree(&list.items[i]);
    }
    REQUIRE(live_blocks == 0);
}

/* The buffer of a get starts as rubbish, and so do the bytes on either side of it. */
enum { GUARD = 64, RUBBISH = 0xA5 };

static void *get_guarded(int type, size_t size)
{
    static _Alignas(8) unsigned char bytes[GUARD + sizeof(sj_energy_24114_t) + GUARD];
    memset(bytes, RUBBISH, sizeof bytes);
    printf("%d", plugin.get_data(type, bytes + GUARD));
    for (size_t at = 0; at < sizeof bytes; at++)
        REQUIRE((at >= GUARD && at < GUARD + size) || bytes[at] == RUBBISH);
    return bytes + GUARD;
}

#define GET_ENERGY(layout)                                                                          \
    const layout *energy = get_guarded(type, sizeof *energy);                                       \
    printf(" %" PRIu64 " %" PRIu32 " %" PRIu32 " %" PRId64 " %" PRIu64 " %" PRIu64,                 \
           energy->consumed_energy, energy->current_watts, energy->ave_watts, energy->poll_time,    \
           energy->base_consumed_energy, energy->previous_consumed_energy)

/* Answers with the status and the fields. */
static void get(int type)
{
    if (type == SJ_ENERGY_DATA_LAST_POLL) {
        printf(" %lld", (long long)*(time_t *)get_guarded(type, sizeof(time_t)));
    } else if (type == SJ_ENERGY_DATA_SENSOR_CNT) {
        printf(" %u", *(uint16_t *)get_guarded(type, sizeof(uint16_t)));
    } else if (!is_known_series) {
        /* Nobody knows this record's layout, so every write is out of bounds. */
        get_guarded(type, 0);
    } else if (slurm_version < VERSION(24, 11, 0)) {
        GET_ENERGY(sj_energy_2011_t);
    } else if (slurm_version < VERSION(24, 11, 4)) {
        GET_ENERGY(sj_energy_2411_t);
        printf(" %" PRId64, energy->slurmd_start_time);
    } else {
        GET_ENERGY(sj_energy_24114_t);
        printf(" %" PRId64 " %" PRIu64, energy->slurmd_start_time, energy->last_adjustment);
    }
}

static void *sample_profile(void *unused)
{
    int period_less_one = 0;
    printf("%d", plugin.set_data(SJ_ENERGY_DATA_PROFILE, &period_less_one));
    return unused;
}

static void set(int type)
{
    if (type == SJ_ENERGY_DATA_PROFILE) {
        pthread_t thread;
        REQUIRE(pthread_create(&thread, NULL, sample_profile, NULL) == 0 && pthread_join(thread, NULL) == 0);
    } else if (type == SJ_ENERGY_DATA_STEP_PTR) {
        /* The step's record is private, so reading it is made fatal. */
        void *record = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        printf("%d", plugin.set_data(type, record));
    } else {
        printf("%d", plugin.set_data(type, NULL));
    }
}

static void run(char *line);

/* Runs a command in a forked child, which has the plugin's memory but none of its threads. */
static void run_in_child(char *line)
{
    pid_t child = fork();
    if (child == 0) {
        run(line);
        fflush(stdout);
        _exit(0);
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static void run(char *line)
{
    const char *command = strsep(&line, " ");
#define IS(name) (strcmp(command, name) == 0)
    if (IS("ping")) {
        printf("ready");
    } else if (IS("load_stock")) {
        REQUIRE(dlopen(line, RTLD_LAZY | RTLD_GLOBAL));
    } else if (IS("load")) {
        load(line);
    } else if (IS("conf_options")) {
        conf_options();
    } else if (IS("conf_line")) {
        const char *key = strsep(&line, "=");
        slurm_s_p_parse_pair(&table, key, line);
    } else if (IS("conf_set")) {
        conf_set();
    } else if (IS("conf_set_without_file")) {
        plugin.conf_set(0, NULL);
    } else if (IS("conf_values")) {
        conf_values();
    } else if (IS("get")) {
        get(atoi(line));
    } else if (IS("get_into_null")) {
        printf("%d", plugin.get_data(atoi(line), NULL));
    } else if (IS("set")) {
        set(atoi(line));
    } else if (IS("update")) {
        printf("%d", plugin.update_node_energy());
    } else if (IS("profile_energy")) {
        profiled = SJ_PROFILE_ENERGY;
    } else if (IS("fork")) {
        run_in_child(line);
    } else if (IS("fork_and_stay")) {
        pid_t child = fork();
        if (child == 0) {
            sleep(120);
            _exit(0);
        }
        printf("%d", child);
    } else if (IS("exec")) {
        /* As `slurmd -D` does on a reconfigure: there is no `fini`. The new program answers. */
        execl("/proc/self/exe", "slurmd", "--answer", NULL);
        abort();
    } else if (IS("reap_children")) {
        signal(SIGCHLD, SIG_IGN);
    } else if (IS("open_sockets")) {
        /* Without close-on-exec, and more than one read of /proc/self/fd lists. */
        for (int i = 0; i < 300; i++)
            REQUIRE(socket(AF_UNIX, SOCK_STREAM, 0) >= 0);
    } else if (IS("fini")) {
        plugin.fini();
    } else if (IS("unload")) {
        REQUIRE(dlclose(handle) == 0);
    } else {
        fprintf(stderr, "unknown command %s\n", command);
        exit(2);
    }
}

int main(int count, char **arguments)
{
    char line[4096];
    if (count == 2 && strcmp(arguments[1], "--answer") == 0) {
        putchar('\n');
        fflush(stdout);
    }
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = '\0';
        run(line);
        putchar('\n');
        fflush(stdout);
    }
    return 0;
}
