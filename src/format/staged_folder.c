// Swaps folders with rename, and keeps the list of a folder's own files in a hidden JSON file.
#include "format/staged_folder.h"

#include "base/access.h"
#include "base/listing.h"
#include "base/size.h"
#include "base/text.h"
#include "format/digest.h"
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

#define LIST_FILE ".shardline-files.json" // {name: checksum, ...}
#define STAMP_KEY "."                     // in the list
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
static int lock_folder(const char *folder, int how) {
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (descriptor < 0 || flock(descriptor, how) == 0)
        return descriptor;
    close(descriptor);
    return -1;
}

static void unlock(StagedFolder *staged) {
    if (staged->lock >= 0)
        close(staged->lock);
    staged->lock = -1;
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
        int lock = lock_folder(path, LOCK_EX | LOCK_NB);
        if (lock < 0)
            continue;
        folder_discard(path);
        close(lock);
    }
    closedir(folder);
}

void staged_take_access(StagedFolder *staged, const char *precedent) {
    snprintf(staged->precedent, sizeof staged->precedent, "%s", precedent);
    access_copy(precedent, staged->path);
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
    // Another process may take the new folder for an abandoned one before it is locked.
    do {
        unlock(staged);
        uint64_t unique = 0;
        if (getrandom(&unique, sizeof unique, 0) < 0)
            return FAIL_ERRNO(error, STATUS_FAILED, "cannot name a folder in %s", parent);
        snprintf(name + length, sizeof name - (size_t)length, "%016" PRIx64, unique);
        TRY(path_join(staged->path, parent, name, error));
        if (mkdir(staged->path, 0777) != 0)
            return FAIL_ERRNO(error, STATUS_FAILED, "cannot create a folder in %s", parent);
        staged->lock = lock_folder(staged->path, LOCK_EX);
    } while (access(staged->path, F_OK) != 0 && errno == ENOENT);
    staged->unfinished = true;
    staged_take_access(staged, staged->target);
    return STATUS_OK;
}

// NULL for a folder without a list, or with a damaged one.
static Status read_list(const char *folder, json_t **list, Error *error) {
    char path[PATH_MAX];
    *list = NULL;
    TRY(path_join(path, folder, LIST_FILE, error));
    Status status = json_read_object(path, 16 * MIB, list, error);
    return status == STATUS_BAD_INPUT ? STATUS_OK : status;
}

static Stamp stamp_in(const json_t *list) {
    return stamp_from_json(json_object_get(list, STAMP_KEY));
}

Status staged_is_of_run(const char *target, uint64_t run, bool *own, Error *error) {
    json_t *list = NULL;
    TRY(read_list(target, &list, error));
    *own = !folder_has(target, LIST_FILE) || stamp_in(list).run == run;
    json_decref(list);
    return STATUS_OK;
}

static Status checksum_file(const char *folder, const char *name, uint64_t *checksum,
                            Error *error) {
    char path[PATH_MAX];
    Digest digest;
    TRY(path_join(path, folder, name, error));
    TRY(digest_file(path, &digest, error));
    *checksum = digest.checksum;
    return STATUS_OK;
}

static Status write_list(const char *folder, Stamp stamp, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, LIST_FILE, error));
    Pool pool = {0};
    Listing names;
    Status status = folder_list(&pool, folder, &names, error);
    json_t *list = json_with_member(json_object(), STAMP_KEY, stamp_to_json(stamp));
    for (int32_t index = 0; status == STATUS_OK && index < names.count; index++) {
        uint64_t checksum = 0;
        status = checksum_file(folder, names.items[index], &checksum, error);
        list = json_with_member(list, names.items[index], json_hash(checksum));
    }
    if (status == STATUS_OK)
        status = list ? json_write_file(path, list, error) : FAIL_NO_MEMORY(error);
    json_decref(list);
    pool_free(&pool);
    return status;
}

// A file that no longer has its checksum was edited, and stays.
static void remove_listed(const char *folder, const json_t *list) {
    Pool pool = {0};
    Listing names;
    Error ignored;
    bool listed = folder_list(&pool, folder, &names, &ignored) == STATUS_OK;
    for (int32_t index = 0; listed && index < names.count; index++) {
        const char *name = names.items[index];
        uint64_t written = json_hash_value(json_object_get(list, name));
        uint64_t found = 0;
        if (written != 0 && checksum_file(folder, name, &found, &ignored) == STATUS_OK &&
            found == written)
            listed_file_remove(folder, name, &ignored);
    }
    pool_free(&pool);
}

// Moves what is not on the list to `heir`. Returns whether only the list is left.
static bool hand_on(const char *path, const json_t *list, const char *heir) {
    DIR *folder = opendir(path);
    if (!folder)
        return false;
    Error ignored;
    bool emptied = true;
    for (const struct dirent *entry; (entry = next_entry(folder));) {
        const char *name = entry->d_name;
        char moved[PATH_MAX];
        if (strcmp(name, LIST_FILE) != 0)
            emptied &= !json_object_get(list, name) &&
                       path_join(moved, heir, name, &ignored) == STATUS_OK && !path_exists(moved) &&
                       renameat(dirfd(folder), name, AT_FDCWD, moved) == 0;
    }
    closedir(folder);
    return emptied;
}

// Returns whether the folder is gone.
static bool dissolve(const char *path, const json_t *list, const char *heir) {
    Error ignored;
    remove_listed(path, list);
    return list && hand_on(path, list, heir) &&
           listed_file_remove(path, LIST_FILE, &ignored) == STATUS_OK && rmdir(path) == 0;
}

// The list is read only now, since another process may have replaced the target meanwhile.
static void settle_earlier(const char *previous, const char *target, const Author *author,
                           const Progress *progress) {
    json_t *list = NULL;
    Error ignored;
    read_list(previous, &list, &ignored);
    if (!author_may_delete(author, stamp_in(list)))
        progress_note(progress, "the earlier %s is kept as %s", target, previous);
    else if (!dissolve(previous, list, target))
        progress_note(
            progress,
            "files of the earlier %s that were changed, or could not be removed, are kept in %s",
            target, previous);
    json_decref(list);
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

Status staged_commit(StagedFolder *staged, const Author *author, const Progress *progress,
                     Error *error) {
    char parent[PATH_MAX];
    path_parent(parent, staged->target);
    TRY(write_list(staged->path, author->stamp, error));
    TRY(folder_inherit_access(staged->path, staged->precedent, LIST_FILE, error));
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
    settle_earlier(previous, staged->target, author, progress);
    return STATUS_OK;
}

void staged_close(StagedFolder *staged) {
    if (staged->unfinished)
        folder_discard(staged->path);
    unlock(staged);
    *staged = (StagedFolder){.lock = -1};
}
