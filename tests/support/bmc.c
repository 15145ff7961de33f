/* Preloaded with paths.c: the Linux IPMI driver, with a Lenovo BMC behind it.
 *
 * An open device is a timer descriptor that expires when the reply is due, so `poll` works as it is. */
#include "settings.h"

#include <errno.h>
#include <linux/ipmi.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/timerfd.h>

enum { BUSY = 0xC0, INVALID_COMMAND = 0xC1, INVALID_DATA = 0xCC, MAX_USERS = 1024 };

/* An open device, by descriptor, and the reply to its last request. */
static struct user {
    atomic_bool open;
    long id;
    uint8_t netfn, command, length, reply[64];
} users[MAX_USERS];

static struct user *user_of(int fd)
{
    return fd >= 0 && fd < MAX_USERS && users[fd].open ? &users[fd] : NULL;
}

/* Takes the opened device file, and gives the descriptor that stands for it. */
int bmc_attach(int fd)
{
    syscall(SYS_close, fd);
    fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (fd < 0 || fd >= MAX_USERS)
        abort();
    users[fd].open = true;
    return fd;
}

int close(int fd)
{
    if (user_of(fd))
        users[fd].open = false;
    return (int)syscall(SYS_close, fd);
}

/* Appends a little-endian number to the reply. */
static void put(struct user *user, uint64_t value, int bytes)
{
    for (; bytes > 0; bytes--, value >>= 8)
        user->reply[user->length++] = (uint8_t)value;
}

static uint8_t device_id(struct user *user)
{
    put(user, 0x20, 1);
    put(user, 0x01, 1);
    put(user, 0x0001, 2); /* firmware 1.00 */
    put(user, 0x02, 1);   /* IPMI 2.0 */
    put(user, 0x80, 1);   /* a chassis device */
    put(user, 19046, 3);  /* Lenovo */
    put(user, 0, 2);
    return 0;
}

static uint8_t xcc_counter(struct user *user, const struct ipmi_msg *request)
{
    if (!number_setting("bmc", "xcc", 1))
        return INVALID_COMMAND;
    if (request->data_len != 5 || memcmp(request->data, "\x04\x02\0\0\0", 5) != 0)
        return INVALID_DATA;
    struct load load = read_load("bmc");
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    put(user, 0, 2);
    put(user, load.millijoules / 1000, 4);
    put(user, load.millijoules % 1000, 2);
    put(user, (uint64_t)now.tv_sec, 4);
    put(user, (uint64_t)now.tv_nsec / 1000000, 2);
    return 0;
}

static uint8_t dcmi_power(struct user *user, const struct ipmi_msg *request)
{
    if (request->data_len != 4 || memcmp(request->data, "\xDC\x01", 2) != 0)
        return INVALID_DATA;
    struct load load = read_load("bmc");
    put(user, 0xDC, 1);
    for (int i = 0; i < 4; i++) /* current, minimum, maximum, average */
        put(user, load.watts, 2);
    put(user, (uint64_t)time(NULL), 4);
    put(user, 1000, 4);
    put(user, 0x40, 1);
    return 0;
}

static uint8_t chassis_status(struct user *user)
{
    put(user, (uint64_t)number_setting("bmc", "policy", 1) << 5 | 1, 1);
    put(user, 0, 2);
    return 0;
}

static uint8_t set_restore_policy(struct user *user, const struct ipmi_msg *request)
{
    enum { ONLY_ASK = 3 };
    long supported = number_setting("bmc", "supported_policies", 0x7);
    if (request->data_len != 1 || request->data[0] > ONLY_ASK)
        return INVALID_DATA;
    uint8_t policy = request->data[0];
    if (policy != ONLY_ASK && !(supported >> policy & 1))
        return INVALID_DATA;
    if (policy != ONLY_ASK && !number_setting("bmc", "forgets_policy", 0))
        write_setting("bmc", "policy", O_TRUNC, (char[]){(char)('0' + policy), '\0'});
    put(user, (uint64_t)supported, 1);
    return 0;
}

/* Appends the reply's data, and returns its completion code. */
static uint8_t answer(struct user *user, const struct ipmi_msg *request)
{
    switch (request->netfn << 8 | request->cmd) {
    case 0x0001: return chassis_status(user);
    case 0x0006: return set_restore_policy(user, request);
    case 0x0601: return device_id(user);
    case 0x2C02: return dcmi_power(user, request);
    case 0x3A32: return xcc_counter(user, request);
    default: return INVALID_COMMAND;
    }
}

static void record(const struct ipmi_msg *request)
{
    char line[128];
    int end = sprintf(line, "%02X %02X", request->netfn, request->cmd);
    for (int i = 0; i < request->data_len && i < 32; i++)
        end += sprintf(line + end, " %02X", request->data[i]);
    strcpy(line + end, "\n");
    write_setting("bmc", "requests", O_APPEND, line);
}

static int send_request(int fd, struct user *user, const struct ipmi_req *request)
{
    char fault[SETTING_MAX] = "";
    await_setting("bmc", "fault", fault);
    user->id = request->msgid;
    user->netfn = request->msg.netfn | 1;
    user->command = request->msg.cmd;
    user->length = 1;
    user->reply[0] = *fault ? BUSY : answer(user, &request->msg);
    /* Only now, because a busy disk can block a write, and that must not delay the reading of the counter. */
    record(&request->msg);
    if (strcmp(fault, "mute") == 0)
        return 0;

    long delay = number_setting("bmc", "delay_ms", 0);
    /* The extra nanosecond keeps a delay of 0 from disarming the timer. */
    struct itimerspec due = {.it_value = {delay / 1000, delay % 1000 * 1000000 + 1}};
    return timerfd_settime(fd, 0, &due, NULL);
}

static int receive_reply(int fd, const struct user *user, struct ipmi_recv *out)
{
    uint64_t expired;
    if (read(fd, &expired, sizeof expired) < 0)
        return -1;
    if (out->msg.data_len < user->length) {
        errno = EMSGSIZE;
        return -1;
    }
    out->recv_type = IPMI_RESPONSE_RECV_TYPE;
    out->msgid = user->id;
    out->msg.netfn = user->netfn;
    out->msg.cmd = user->command;
    out->msg.data_len = user->length;
    memcpy(out->msg.data, user->reply, user->length);
    return 0;
}

int ioctl(int fd, unsigned long request, ...)
{
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);

    struct user *user = user_of(fd);
    if (!user)
        return (int)syscall(SYS_ioctl, fd, request, argument);
    switch (request) {
    case IPMICTL_GET_MY_ADDRESS_CMD: *(unsigned *)argument = IPMI_BMC_SLAVE_ADDR; return 0;
    case IPMICTL_SEND_COMMAND: return send_request(fd, user, argument);
    case IPMICTL_RECEIVE_MSG:
    case IPMICTL_RECEIVE_MSG_TRUNC: return receive_reply(fd, user, argument);
    default: errno = ENOTTY; return -1;
    }
}
