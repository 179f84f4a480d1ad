// Locks a file in --out. Its random text also shows other hosts that they see that file.
#include "job/run_lock.h"

#include "base/file.h"
#include "base/pulse.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#define LOCK_FILE ".shardline-lock"

// A killed job takes a moment to die, and a network file system one to show a new file.
enum { ATTEMPTS = 20 };
static const double PAUSE_SECONDS = 0.05;

typedef struct {
    char text[HOST_NAME_MAX + 1];
} HostName;

static HostName host_name(void) {
    HostName name = {"unknown"};
    gethostname(name.text, sizeof name.text - 1);
    return name;
}

// Cuts off the last component, and returns the length that is left.
static size_t cut_to_parent(char *path) {
    char *slash = strrchr(path, '/');
    *(slash ? slash + (slash == path && slash[1]) : path) = '\0';
    return strlen(path);
}

static size_t existing_length(const char *path) {
    char part[PATH_MAX];
    snprintf(part, sizeof part, "%s", path);
    size_t length = cut_to_parent(part);
    while (length > 0 && !path_exists(part))
        length = cut_to_parent(part);
    return length;
}

static Status sign(RunLock *lock, Error *error) {
    uint64_t unique = 0;
    if (getrandom(&unique, sizeof unique, 0) < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", lock->file.path);
    int size = snprintf(lock->owner, sizeof lock->owner, "process %d on %s\n%016" PRIx64 "\n",
                        (int)getpid(), host_name().text, unique);
    if (ftruncate(lock->file.descriptor, 0) != 0 ||
        write(lock->file.descriptor, lock->owner, (size_t)size) != size ||
        fsync(lock->file.descriptor) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", lock->file.path);
    return STATUS_OK;
}

Status run_lock_take(RunLock *lock, const char *out, const Progress *progress, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, out, LOCK_FILE, error));
    TRY(path_copy(lock->file.path, path, error));
    lock->existing = existing_length(path);
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        TRY(folder_create(out, error));
        TRY(file_lock_try(&lock->file, path, error));
        if (!lock->file.enforced)
            progress_note(progress, "%s cannot be locked, so take care that no other job uses it",
                          out);
        if (lock->file.held)
            return sign(lock, error);
        pulse_sleep(PAUSE_SECONDS);
    }
    char owner[sizeof lock->owner] = "";
    file_read_start(path, owner, sizeof owner - 1, IGNORED_ERROR);
    return FAIL(error, STATUS_BAD_INPUT,
                "--out %s is in use by another job (%.*s); stop that job, or choose another folder",
                out, (int)strcspn(owner, "\n"), owner);
}

// Waits for the lock's file to hold the owner's text.
static bool shows_owner(const char *path, const char *owner) {
    for (int attempt = 0; attempt < 4 * ATTEMPTS; attempt++) {
        char seen[sizeof(RunLock){0}.owner] = "";
        file_read_start(path, seen, sizeof seen - 1, IGNORED_ERROR);
        if (strcmp(seen, owner) == 0)
            return true;
        pulse_sleep(PAUSE_SECONDS);
    }
    return false;
}

static Status find_owner(const char *out, const char *owner, int32_t rank, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, out, LOCK_FILE, error));
    if (!shows_owner(path, owner))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--out %s is not the same folder for rank %d on %s as for rank 0 (%.*s); "
                    "every rank writes checkpoints, so choose a file system that all hosts share",
                    out, rank, host_name().text, (int)strcspn(owner, "\n"), owner);
    if (access(out, W_OK | X_OK) != 0)
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "--out %s: rank %d on %s cannot write there",
                          out, rank, host_name().text);
    return STATUS_OK;
}

Status run_lock_check_shared(const RunLock *lock, const char *out, const World *world,
                             Error *error) {
    char owner[sizeof lock->owner];
    memcpy(owner, lock->owner, sizeof owner);
    Status status = world_broadcast(world, 0, owner, sizeof owner, error);
    if (status == STATUS_OK && world->rank != 0)
        status = find_owner(out, owner, world->rank, error);
    return world_agree(world, status, error);
}

void run_lock_release(RunLock *lock) {
    file_lock_release(&lock->file);
    while (cut_to_parent(lock->file.path) > lock->existing)
        rmdir(lock->file.path);
    *lock = (RunLock){0};
}
