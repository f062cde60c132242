#include "base/host.h"

#include "base/c_locale.h"
#include "base/common.h"
#include "base/path.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* What follows `prefix` on the first line of a /proc or /sys file that starts with it, or "". */
static mu_path find_line(const char *path, const char *prefix)
{
    mu_path line, found = {""};
    FILE *file = fopen(path, "re");
    while (file && !found.text[0] && fgets(line.text, sizeof line.text, file)) {
        line.text[strcspn(line.text, "\n")] = '\0';
        if (strncmp(line.text, prefix, strlen(prefix)) == 0)
            found = mu_path_of("%s", line.text + strlen(prefix));
    }
    if (file)
        fclose(file);
    return found;
}

/* The tightest "AMOUNT [PERIOD]" under `name` in our cgroup and those above it. */
static double cgroup_limit(const char *name)
{
    MU_USE_C_LOCALE();
    double limit = INFINITY;
    mu_path cgroup = find_line("/proc/self/cgroup", "0::");
    for (; cgroup.text[0] == '/'; cgroup = mu_path_parent(cgroup.text)) {
        mu_path line = find_line(mu_path_of("/sys/fs/cgroup%s/%s", cgroup.text, name).text, "");
        char *rest;
        double amount = strtod(line.text, &rest);
        if (amount > 0)
            limit = fmin(limit, amount / fmax(strtod(rest, NULL), 1));
        if (!cgroup.text[1])
            break;
    }
    return limit;
}

/* With cgroup v1, a container sees its own limit at the root, where -1 means none. */
double mu_host_cpu_quota(void)
{
    long quota = strtol(find_line("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "").text, NULL, 10);
    long period = strtol(find_line("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "").text, NULL, 10);
    return quota > 0 && period > 0 ? (double)quota / (double)period : cgroup_limit("cpu.max");
}

int mu_host_cpu_limit(void)
{
    return (int)fmax(fmin((double)sysconf(_SC_NPROCESSORS_ONLN), ceil(mu_host_cpu_quota())), 1);
}

int mu_host_cpus(void)
{
    cpu_set_t mask;
    int limit = mu_host_cpu_limit();
    return sched_getaffinity(0, sizeof mask, &mask) == 0 ? (int)mu_min(CPU_COUNT(&mask), limit)
                                                         : limit;
}

int64_t mu_host_memory(void)
{
    double physical = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (int64_t)fmin(physical, cgroup_limit("memory.max"));
}

int64_t mu_host_peak_memory(void)
{
    return strtoll(find_line("/proc/self/status", "VmHWM:").text, NULL, 10) * MU_KIB;
}

mu_text mu_host_identity(void)
{
    struct stat pids = {0};
    stat("/proc/self/ns/pid", &pids);
    return mu_text_of("%s/%ju", find_line("/proc/sys/kernel/random/boot_id", "").text,
                      (uintmax_t)pids.st_ino);
}

bool mu_host_process_ended(int pid)
{
    struct pollfd process = {.fd = (int)syscall(SYS_pidfd_open, pid, 0), .events = POLLIN};
    if (process.fd < 0)
        return errno == ESRCH;
    bool ended = poll(&process, 1, 0) > 0;
    close(process.fd);
    return ended;
}
