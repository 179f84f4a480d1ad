// Swaps folders with rename, and keeps the list of a folder's own files in a hidden JSON file.
#include "format/staged_folder.h"

#include "base/pulse.h"
#include "base/size.h"
#include "base/text.h"
#include "format/json.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#define LIST_FILE ".shardline-files.json" // {name: size in bytes, ...}
#define STAGING_PREFIX ".shardline-staging-"

static const struct dirent *next_entry(DIR *folder) {
    const struct dirent *entry = readdir(folder);
    while (entry && !path_is_component(entry->d_name))
        entry = readdir(folder);
    return entry;
}

// An absolute path without links, if the target exists; at least without trailing slashes.
static Status resolve(char out[PATH_MAX], const char *target, Error *error) {
    if (realpath(target, out))
        return STATUS_OK;
    if (errno != ENOENT || !*target)
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "cannot write a folder at \"%s\"", target);
    TRY(path_join(out, *target == '/' ? "" : ".", target, error));
    for (size_t length = strlen(out); out[length - 1] == '/'; length--)
        out[length - 1] = '\0';
    return STATUS_OK;
}

static bool is_mount_point(const char *path) {
    char parent[PATH_MAX];
    path_parent(parent, path);
    struct stat inner;
    struct stat outer;
    return stat(path, &inner) == 0 && stat(parent, &outer) == 0 && inner.st_dev != outer.st_dev;
}

Status staged_check(const char *target, Error *error) {
    char path[PATH_MAX];
    TRY(resolve(path, target, error));
    if (!path_exists(path))
        return STATUS_OK;
    DIR *folder = opendir(path);
    if (!folder)
        return FAIL_ERRNO(error, STATUS_BAD_INPUT, "cannot write a folder at %s", target);
    bool empty = !next_entry(folder);
    closedir(folder);
    if (!empty && !folder_has(path, LIST_FILE))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s holds files, and is not a model that Shardline exported; move it away, or "
                    "write elsewhere",
                    target);
    if (is_mount_point(path))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is a mount point, which cannot be replaced; name a folder inside it",
                    target);
    return STATUS_OK;
}

// Returns a descriptor that holds the lock, or -1.
static int try_lock(const char *folder) {
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (descriptor < 0 || flock(descriptor, LOCK_EX | LOCK_NB) == 0)
        return descriptor;
    close(descriptor);
    return -1;
}

static void sweep_abandoned(const char *parent, const char *prefix) {
    DIR *folder = opendir(parent);
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = next_entry(folder));) {
        char path[PATH_MAX];
        Error ignored;
        if (!text_starts_with(entry->d_name, prefix) ||
            path_join(path, parent, entry->d_name, &ignored) != STATUS_OK)
            continue;
        int lock = try_lock(path);
        if (lock < 0)
            continue;
        folder_discard(path);
        close(lock);
    }
    closedir(folder);
}

Status staged_open(StagedFolder *staged, const char *target, Error *error) {
    *staged = (StagedFolder){.lock = -1};
    TRY(staged_check(target, error));
    TRY(resolve(staged->target, target, error));
    char parent[PATH_MAX];
    path_parent(parent, staged->target);
    TRY(folder_create(parent, error));

    char name[NAME_MAX];
    int length =
        snprintf(name, sizeof name, STAGING_PREFIX "%.100s.", strrchr(staged->target, '/') + 1);
    sweep_abandoned(parent, name);
    uint64_t unique = 0;
    if (getrandom(&unique, sizeof unique, 0) < 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot name a folder in %s", parent);
    snprintf(name + length, sizeof name - (size_t)length, "%016" PRIx64, unique);
    TRY(path_join(staged->path, parent, name, error));
    if (mkdir(staged->path, 0777) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot create a folder in %s", parent);
    staged->unfinished = true;
    staged->lock = try_lock(staged->path);
    return STATUS_OK;
}

// -1 for anything but a regular file.
static int64_t entry_size(DIR *folder, const char *name) {
    struct stat facts;
    bool found = fstatat(dirfd(folder), name, &facts, AT_SYMLINK_NOFOLLOW) == 0;
    return found && S_ISREG(facts.st_mode) ? facts.st_size : -1;
}

static Status write_list(const char *path, Error *error) {
    char list_path[PATH_MAX];
    TRY(path_join(list_path, path, LIST_FILE, error));
    DIR *folder = opendir(path);
    if (!folder)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot read the folder %s", path);
    json_t *list = json_object();
    bool failed = !list;
    for (const struct dirent *entry; (entry = next_entry(folder));)
        failed |= json_object_set_new(list, entry->d_name,
                                      json_integer(entry_size(folder, entry->d_name))) != 0;
    closedir(folder);
    Status status = failed ? FAIL_NO_MEMORY(error) : json_write_file(list_path, list, error);
    json_decref(list);
    return status;
}

// Deletes the files on the list, and moves the rest to `heir`. One whose size has changed was
// edited, and stays. Returns whether only the list is left.
static bool empty_folder(const char *path, const json_t *list, const char *heir) {
    DIR *folder = opendir(path);
    if (!folder)
        return false;
    Error ignored;
    bool emptied = true;
    for (const struct dirent *entry; (entry = next_entry(folder)); pulse_beat()) {
        const char *name = entry->d_name;
        const json_t *size = json_object_get(list, name);
        char moved[PATH_MAX];
        if (json_is_integer(size) && json_integer_value(size) == entry_size(folder, name))
            emptied &= unlinkat(dirfd(folder), name, 0) == 0;
        else if (strcmp(name, LIST_FILE) != 0)
            emptied &= !size && path_join(moved, heir, name, &ignored) == STATUS_OK &&
                       !path_exists(moved) && renameat(dirfd(folder), name, AT_FDCWD, moved) == 0;
    }
    closedir(folder);
    return emptied;
}

// Returns whether the folder is gone.
static bool dissolve(const char *path, const char *heir) {
    char list_path[PATH_MAX];
    Error ignored;
    json_t *list = NULL;
    if (path_join(list_path, path, LIST_FILE, &ignored) != STATUS_OK ||
        json_read_object(list_path, 16 * MIB, &list, &ignored) != STATUS_OK)
        return false;
    bool emptied = empty_folder(path, list, heir);
    json_decref(list);
    return emptied && unlink(list_path) == 0 && rmdir(path) == 0;
}

static Status name_previous(char out[PATH_MAX], const char *target, Error *error) {
    int32_t number = 0;
    do {
        if (snprintf(out, PATH_MAX, "%s.previous-%d", target, ++number) >= PATH_MAX)
            return FAIL(error, STATUS_BAD_INPUT, "the path %.200s... is too long", target);
    } while (path_exists(out));
    return STATUS_OK;
}

// Puts the staged folder at the target, and what was there at `previous`. The earlier folder never
// has a hidden name, so whatever a killed process leaves under one can be thrown away.
static Status swap(StagedFolder *staged, const char *previous, Error *error) {
    if (rename(staged->path, previous) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot replace %s", staged->target);
    if (renameat2(AT_FDCWD, previous, AT_FDCWD, staged->target, RENAME_EXCHANGE) == 0) {
        staged->unfinished = false;
        return STATUS_OK;
    }
    // NFS cannot exchange, so there the target is absent for a moment.
    if (rename(previous, staged->path) != 0 || rename(staged->target, previous) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot replace %s", staged->target);
    if (rename(staged->path, staged->target) != 0) {
        error_write_errno(error, "cannot replace %s", staged->target);
        rename(previous, staged->target);
        return STATUS_FAILED;
    }
    staged->unfinished = false;
    return STATUS_OK;
}

Status staged_commit(StagedFolder *staged, bool keep_earlier, const Progress *progress,
                     Error *error) {
    char parent[PATH_MAX];
    path_parent(parent, staged->target);
    TRY(write_list(staged->path, error));
    if (!folder_has(staged->target, LIST_FILE)) {
        if (rename(staged->path, staged->target) != 0) // replaces nothing but an empty folder
            return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", staged->target);
        staged->unfinished = false;
        return folder_sync(parent, error);
    }
    char previous[PATH_MAX];
    TRY(name_previous(previous, staged->target, error));
    TRY(swap(staged, previous, error));
    TRY(folder_sync(parent, error));
    if (keep_earlier)
        progress_note(progress, "the earlier %s was an input, so it is kept as %s", staged->target,
                      previous);
    else if (!dissolve(previous, staged->target))
        progress_note(
            progress,
            "files of the earlier %s that were changed, or could not be removed, are kept in %s",
            staged->target, previous);
    return STATUS_OK;
}

void staged_close(StagedFolder *staged) {
    if (staged->unfinished)
        folder_discard(staged->path);
    if (staged->lock >= 0)
        close(staged->lock);
    *staged = (StagedFolder){.lock = -1};
}
