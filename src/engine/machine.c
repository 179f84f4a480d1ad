// Reads the host's limits from Linux's /proc and /sys.
#include "engine/machine.h"

#include "base/cores.h"
#include "base/size.h"
#include "comm/launcher.h"

#include <errno.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

// Files in /proc and /sys have no size, so file_read cannot read them.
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
    if (path_join(path, folder, name, IGNORED_ERROR) != STATUS_OK ||
        !machine_read_after(path, key, text))
        return 0;
    return size_max(0, strtoll(text, NULL, 10));
}

// Reads one cgroup of either version, and gives 0 for no limit. Above memory.high the kernel
// throttles a process nearly to a halt.
static int64_t memory_limit_in(const char *group) {
    int64_t hard = size_max(read_number(group, "memory.max", ""),
                            read_number(group, "memory.limit_in_bytes", ""));
    int64_t high = read_number(group, "memory.high", "");
    return hard > 0 && high > 0 ? size_min(hard, high) : size_max(hard, high);
}

// Reads one cgroup of either version, and gives 0 for no limit.
static int64_t core_limit_in(const char *group) {
    int64_t quota =
        size_max(read_number(group, "cpu.max", ""), read_number(group, "cpu.cfs_quota_us", ""));
    int64_t period =
        size_max(read_number(group, "cpu.max", " "), read_number(group, "cpu.cfs_period_us", ""));
    return quota > 0 && period > 0 ? size_max(1, quota / period) : 0;
}

// Lowers `limit` to the least that the cgroup `own`, or any above it, sets.
static int64_t limit_by_hierarchy(int64_t limit, const char *controller, const char *own,
                                  int64_t (*limit_in)(const char *group)) {
    char group[PATH_MAX];
    int mount_length =
        snprintf(group, sizeof group, "/sys/fs/cgroup%s%s", *controller ? "/" : "", controller);
    snprintf(group + mount_length, sizeof group - (size_t)mount_length, "%s", own);
    for (; strlen(group) >= (size_t)mount_length; *strrchr(group, '/') = '\0') {
        int64_t found = limit_in(group);
        limit = found > 0 ? size_min(limit, found) : limit;
    }
    return limit;
}

// A line of /proc/self/cgroup is "number:controllers:path". Version 1 lists controllers in any
// order, as in "cpuacct,cpu", and mounts each under its name. Version 2 lists none.
static int64_t limit_by_cgroups(int64_t limit, const char *controller,
                                int64_t (*limit_in)(const char *group)) {
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file)
        return limit;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *names = strsep(&rest, ":");
        const char *own = strsep(&rest, "\n");
        for (const char *name = NULL; own && (name = strsep(&names, ","));)
            if (!*name || strcmp(name, controller) == 0)
                limit = limit_by_hierarchy(limit, name, own, limit_in);
    }
    fclose(file);
    return limit;
}

// The first of OMP_NUM_THREADS's list, or 0.
static int32_t threads_asked_for(void) {
    enum { MOST_THREADS = 1024 }; // as for --threads
    const char *text = getenv("OMP_NUM_THREADS");
    return text ? (int32_t)size_min(size_max(0, strtoll(text, NULL, 10)), MOST_THREADS) : 0;
}

int32_t machine_rank_threads(int32_t local_ranks, bool bound_apart) {
    if (threads_asked_for() > 0 && !launcher_chose_one_thread())
        return threads_asked_for();
    int64_t cores = limit_by_cgroups(sysconf(_SC_NPROCESSORS_ONLN), "cpu", core_limit_in);
    int64_t threads = cores / local_ranks;
    cpu_set_t allowed;
    if (cores_allowed(&allowed))
        threads = size_min(threads, CPU_COUNT(&allowed) / (bound_apart ? 1 : local_ranks));
    return (int32_t)size_max(1, threads);
}

int32_t machine_first_core(void) {
    cpu_set_t allowed;
    if (cores_allowed(&allowed))
        for (size_t core = 0; core < CPU_SETSIZE; core++)
            if (CPU_ISSET(core, &allowed))
                return (int32_t)core;
    return 0;
}

int64_t machine_rank_memory(int32_t local_ranks) {
    int64_t total = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    total = limit_by_cgroups(total, "memory", memory_limit_in);
    int64_t margin = size_min(total / 10, 8 * GIB);
    return size_max(1, (total - margin) / local_ranks);
}

void machine_return_memory(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void machine_allow_files(int64_t count) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= (rlim_t)count)
        return;
    limit.rlim_cur = limit.rlim_max < (rlim_t)count ? limit.rlim_max : (rlim_t)count;
    setrlimit(RLIMIT_NOFILE, &limit);
}

int64_t machine_peak_memory(void) {
    return read_number("/proc/self", "status", "VmHWM:") * KIB;
}

// The cache holds the user's data, so only the user may enter what is made for it.
static bool find_user_cache(char out[PATH_MAX]) {
    char base[PATH_MAX];
    const char *chosen = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    bool named = chosen && chosen[0] == '/'
                     ? path_copy(base, chosen, IGNORED_ERROR) == STATUS_OK
                     : home && *home && path_join(base, home, ".cache", IGNORED_ERROR) == STATUS_OK;
    if (!named || path_join(out, base, "shardline", IGNORED_ERROR) != STATUS_OK)
        return false;
    folder_create_parent(base, IGNORED_ERROR);
    mkdir(base, 0700);
    mkdir(out, 0700);
    return path_is_folder(out) && access(out, W_OK | X_OK) == 0;
}

// The name is predictable, so that all ranks find it; hence the check that it is ours.
static Status find_temporary_cache(char out[PATH_MAX], Error *error) {
    const char *base = getenv("TMPDIR");
    TRY(path_format(out, error, "%s/shardline-%u", base && *base ? base : "/tmp", geteuid()));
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
    if (!find_user_cache(cache))
        TRY(fallback ? path_copy(cache, fallback, error) : find_temporary_cache(cache, error));
    return path_join(out, cache, name, error);
}
