// Reads the settings, counts events and keeps the log.
#include "faults.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct {
    bool active, kills, lasts, holds;
    const char *folder, *threads;
    long at;
    int log;
} settings;

static atomic_long events;

static const char *setting(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value ? value : fallback;
}

__attribute__((constructor)) static void read_settings(void) {
    const char *rank = getenv("FAULT_RANK");
    if (rank && strcmp(rank, setting("OMPI_COMM_WORLD_RANK", setting("PMI_RANK", ""))) != 0)
        return;
    if (getenv("FAULT_ALONE"))
        unsetenv("LD_PRELOAD");
    settings.folder = getenv("FAULT_FOLDER");
    settings.at = strtol(setting("FAULT_AT", "0"), NULL, 10);
    settings.kills = strcmp(setting("FAULT_EFFECT", ""), "kill") == 0;
    settings.lasts = strcmp(setting("FAULT_EFFECT", ""), "later") == 0;
    settings.holds = strcmp(setting("FAULT_EFFECT", ""), "hold") == 0;
    settings.threads = getenv("FAULT_THREADS");
    settings.log = open(setting("FAULT_LOG", ""), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    settings.active = true;
}

const char *fault_folder(void) {
    bool is_first = gettid() == getpid();
    bool watched = !settings.threads || is_first == (strcmp(settings.threads, "first") == 0);
    return settings.active && watched ? settings.folder : NULL;
}

bool fault_counts_allocations(void) {
    return settings.active && !settings.folder;
}

bool fault_lists_events(void) {
    return settings.at == 0;
}

bool fault_is_next(void) {
    return events + 1 == settings.at;
}

void fault_log(const char *kind, const char *detail) {
    char line[PATH_MAX + 64];
    int length = snprintf(line, sizeof line, "%s %s\n", kind, detail);
    syscall(SYS_write, settings.log, line, length); // write() is one of the interposed
}

bool fault_strikes(const char *kind, const char *detail) {
    long event = ++events;
    if (fault_lists_events()) {
        fault_log(kind, detail);
        return false;
    }
    if (event != settings.at)
        return settings.lasts && event > settings.at;
    fault_log("fault", kind);
    if (settings.kills)
        raise(SIGKILL);
    while (settings.holds && access(setting("FAULT_LOG", ""), F_OK) == 0)
        usleep(10000);
    return !settings.holds;
}
