// Locks a file in --out. Its random text also shows other hosts that they see that file.
#include "job/run_lock.h"

#include "base/pulse.h"

#include <fcntl.h>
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

// Empty if it cannot be read.
static void read_owner(const char *path, char *owner, size_t capacity) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t size = descriptor < 0 ? 0 : read(descriptor, owner, capacity - 1);
    owner[size > 0 ? size : 0] = '\0';
    if (descriptor >= 0)
        close(descriptor);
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
    char owner[sizeof lock->owner];
    read_owner(lock->file.path, owner, sizeof owner);
    return FAIL(error, STATUS_BAD_INPUT,
                "--out %s is in use by another job (%.*s); stop that job, or choose another folder",
                out, (int)strcspn(owner, "\n"), owner);
}

static Status find_owner(const char *out, const char *owner, int32_t rank, Error *error) {
    char path[PATH_MAX];
    char seen[sizeof(RunLock){0}.owner] = "";
    TRY(path_join(path, out, LOCK_FILE, error));
    for (int attempt = 0; attempt < 4 * ATTEMPTS && strcmp(seen, owner) != 0; attempt++) {
        if (attempt > 0)
            pulse_sleep(PAUSE_SECONDS);
        read_owner(path, seen, sizeof seen);
    }
    if (strcmp(seen, owner) != 0)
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
