// Reads the host's limits from Linux's /proc and /sys.
#include "train/machine.h"

#include "base/size.h"
#include "base/text.h"

#include <errno.h>
#include <linux/magic.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

// These files have no size, so not file_read.
bool machine_read_after(const char *path, const char *key, char out[PATH_MAX]) {
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    char line[PATH_MAX];
    const char *found = NULL;
    while (!found && fgets(line, sizeof line, file))
        found = strstr(line, key);
    fclose(file);
    if (found) {
        found += strlen(key);
        snprintf(out, PATH_MAX, "%.*s", (int)strcspn(found, "\n"), found);
    }
    return found != NULL;
}

// The number after `key`, or 0 where there is none, as for "max".
static int64_t read_number(const char *folder, const char *name, const char *key) {
    char path[PATH_MAX];
    char text[PATH_MAX];
    Error ignored;
    if (path_join(path, folder, name, &ignored) != STATUS_OK ||
        !machine_read_after(path, key, text))
        return 0;
    return size_max(0, strtoll(text, NULL, 10));
}

// These read one cgroup of either version, and give 0 for no limit.

static int64_t memory_limit_in(const char *group) {
    return size_max(read_number(group, "memory.max", ""),
                    read_number(group, "memory.limit_in_bytes", ""));
}

static int64_t core_limit_in(const char *group) {
    int64_t quota =
        size_max(read_number(group, "cpu.max", ""), read_number(group, "cpu.cfs_quota_us", ""));
    int64_t period =
        size_max(read_number(group, "cpu.max", " "), read_number(group, "cpu.cfs_period_us", ""));
    return quota > 0 && period > 0 ? size_max(1, quota / period) : 0;
}

// Lowers `limit` to the least that our cgroup or any above it sets. `key` finds the hierarchy's
// line in /proc/self/cgroup.
static int64_t limit_by_cgroups(int64_t limit, const char *mount, const char *key,
                                int64_t (*limit_in)(const char *group)) {
    char own[PATH_MAX];
    char group[PATH_MAX];
    if (!machine_read_after("/proc/self/cgroup", key, own) ||
        snprintf(group, sizeof group, "%s%s", mount, own) >= PATH_MAX)
        return limit;
    for (; text_starts_with(group, mount); *strrchr(group, '/') = '\0') {
        int64_t found = limit_in(group);
        limit = found > 0 ? size_min(limit, found) : limit;
    }
    return limit;
}

int32_t machine_thread_share(int32_t local_ranks, bool bound_apart) {
    int64_t cores = sysconf(_SC_NPROCESSORS_ONLN);
    cores = limit_by_cgroups(cores, "/sys/fs/cgroup", "0::", core_limit_in);
    cores = limit_by_cgroups(cores, "/sys/fs/cgroup/cpu", "cpuacct:", core_limit_in);
    int64_t share = cores / local_ranks;
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        share = size_min(share, CPU_COUNT(&allowed) / (bound_apart ? 1 : local_ranks));
    return (int32_t)size_max(1, share);
}

int32_t machine_first_core(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        for (size_t core = 0; core < CPU_SETSIZE; core++)
            if (CPU_ISSET(core, &allowed))
                return (int32_t)core;
    return 0;
}

int64_t machine_memory_share(int32_t local_ranks) {
    int64_t total = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    total = limit_by_cgroups(total, "/sys/fs/cgroup", "0::", memory_limit_in);
    total = limit_by_cgroups(total, "/sys/fs/cgroup/memory", ":memory:", memory_limit_in);
    int64_t margin = size_min(total / 10, 8 * GIB);
    return size_max(1, (total - margin) / local_ranks);
}

int64_t machine_peak_memory(void) {
    return read_number("/proc/self", "status", "VmHWM:") * KIB;
}

bool machine_folder_is_memory(const char *path) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s", path[0] == '/' ? "/" : "./", path);
    struct statfs facts;
    while (statfs(folder, &facts) != 0) {
        char *slash = strrchr(folder, '/');
        if (!slash)
            return false;
        *slash = '\0';
    }
    return facts.f_type == TMPFS_MAGIC || facts.f_type == RAMFS_MAGIC;
}

static bool find_user_cache(char out[PATH_MAX]) {
    const char *base = getenv("XDG_CACHE_HOME");
    const char *within = "shardline";
    if (!base || base[0] != '/') {
        base = getenv("HOME");
        within = ".cache/shardline";
    }
    Error ignored;
    return base && *base && path_join(out, base, within, &ignored) == STATUS_OK &&
           folder_create(out, &ignored) == STATUS_OK && access(out, W_OK | X_OK) == 0;
}

// The name is predictable, so that all ranks find it; hence the check that it is ours.
static Status find_temporary_cache(char out[PATH_MAX], Error *error) {
    const char *base = getenv("TMPDIR");
    char name[32];
    snprintf(name, sizeof name, "shardline-%u", geteuid());
    TRY(path_join(out, base && *base ? base : "/tmp", name, error));
    struct stat facts;
    if ((mkdir(out, 0700) != 0 && errno != EEXIST) || lstat(out, &facts) != 0 ||
        !S_ISDIR(facts.st_mode) || facts.st_uid != geteuid())
        return FAIL(error, STATUS_BAD_INPUT,
                    "neither the user's cache folder nor %s can be written; set XDG_CACHE_HOME to "
                    "a folder that can",
                    out);
    return STATUS_OK;
}

Status machine_cache_folder(const char *name, const char *fallback, char out[PATH_MAX],
                            Error *error) {
    char cache[PATH_MAX];
    if (find_user_cache(cache))
        return path_join(out, cache, name, error);
    if (fallback)
        return path_join(out, fallback, name, error);
    TRY(find_temporary_cache(cache, error));
    return path_join(out, cache, name, error);
}
