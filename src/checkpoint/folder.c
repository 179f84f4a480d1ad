// How a checkpoint's folder comes and goes. It has a hidden name while it is written and while it
// is removed, so under its own name it is always whole.
#include "base/access.h"
#include "base/listing.h"
#include "base/pulse.h"
#include "base/text.h"
#include "checkpoint/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define SAVING_PREFIX ".shardline-saving-"
#define REMOVING_PREFIX ".shardline-removing-"
#define LOCK_PREFIX ".shardline-lock-"

static const double LOCK_PAUSE_SECONDS = 0.02;
static const double LOCK_PATIENCE_SECONDS = 3600;

// The last component of a path, which may end in slashes, by its place in the text.
static Range last_component(const char *path) {
    int64_t end = (int64_t)strlen(path);
    while (end > 1 && path[end - 1] == '/')
        end--;
    int64_t begin = end;
    while (begin > 0 && path[begin - 1] != '/')
        begin--;
    return (Range){begin, end};
}

static Status respell(char out[PATH_MAX], const char *folder, const char *prefix,
                      const char *suffix, Error *error) {
    Range name = last_component(folder);
    if (snprintf(out, PATH_MAX, "%.*s%s%.*s%s", (int)name.begin, folder, prefix,
                 (int)range_size(name), folder + name.begin, suffix) < PATH_MAX)
        return STATUS_OK;
    *out = '\0';
    return FAIL(error, STATUS_BAD_INPUT, "the path %.200s... is too long", folder);
}

static void parent_of(char out[PATH_MAX], const char *folder) {
    int length = (int)last_component(folder).begin;
    snprintf(out, PATH_MAX, "%.*s", length ? length : 1, length ? folder : ".");
}

static Status sync_parent(const char *folder, Error *error) {
    char parent[PATH_MAX];
    parent_of(parent, folder);
    return folder_sync(parent, error);
}

static bool is_true_folder(const char *path) {
    struct stat facts;
    return lstat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

static bool is_shard(const char *name) {
    if (!text_starts_with(name, SHARD_PREFIX))
        return false;
    const char *number = name + strlen(SHARD_PREFIX);
    size_t digits = strspn(number, "0123456789");
    return digits > 0 && strcmp(number + digits, SHARD_SUFFIX) == 0;
}

// `description` is NULL where there is no manifest to say which files were written.
static bool is_ours(const char *name, const SavedFiles *description) {
    const char *slash = strrchr(name, '/');
    bool ours = is_shard(name) || file_name_is_temporary(slash ? slash + 1 : name);
    for (int32_t i = 0; description && i < description->count; i++)
        ours |= strcmp(name, description->items[i].name) == 0;
    for (const char *const *usual = tokenizer_file_names; !description && *usual; usual++)
        ours |= strcmp(name, *usual) == 0;
    return ours ||
           (!description && (strcmp(name, CONFIG_FILE) == 0 || strcmp(name, GENERATION_FILE) == 0));
}

// A file of the description that was edited stays. Nobody edits a shard, and reading it takes long.
static bool was_edited(const char *folder, const char *name, const SavedFiles *description) {
    char path[PATH_MAX];
    Digest found;
    Error ignored;
    for (int32_t i = 0; description && i < description->count; i++)
        if (strcmp(name, description->items[i].name) == 0)
            return path_join(path, folder, name, &ignored) == STATUS_OK &&
                   digest_file(path, &found, &ignored) == STATUS_OK &&
                   found.checksum != description->items[i].digest.checksum;
    return false;
}

// The manifest goes last, for whoever has to finish the job.
static Status remove_files(const char *hidden, const SavedFiles *description, Error *error) {
    Pool pool = {0};
    Listing names;
    Status status = folder_list(&pool, hidden, &names, error);
    for (int32_t i = 0; status == STATUS_OK && i < names.count; i++)
        if (is_ours(names.items[i], description) &&
            !was_edited(hidden, names.items[i], description))
            status = listed_file_remove(hidden, names.items[i], error);
    pool_free(&pool);
    TRY(status);
    return listed_file_remove(hidden, MANIFEST_FILE, error);
}

// <folder>.<word>-N
static Status name_spare(char spare[PATH_MAX], const char *folder, const char *word, Error *error) {
    int32_t number = 0;
    do {
        char suffix[32];
        snprintf(suffix, sizeof suffix, ".%s-%d", word, ++number);
        TRY(respell(spare, folder, "", suffix, error));
    } while (path_exists(spare));
    return STATUS_OK;
}

static Status keep_the_rest(const char *hidden, const char *folder, const Progress *progress,
                            Error *error) {
    char kept[PATH_MAX];
    TRY(name_spare(kept, folder, "kept", error));
    if (rename(hidden, kept) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot rename %s", hidden);
    progress_note(progress, "Files that were added to %s, or edited, are kept in %s", folder, kept);
    return STATUS_OK;
}

// Ends `hidden`, if it exists, which stands for `folder`.
static Status dissolve(const char *hidden, const char *folder, const Progress *progress,
                       Error *error) {
    if (!is_true_folder(hidden))
        return STATUS_OK;
    World alone = world_alone();
    Checkpoint checkpoint;
    Status status = checkpoint_open(&checkpoint, &alone, hidden, error);
    if (status == STATUS_OK)
        status = remove_files(hidden, &checkpoint.manifest.description, error);
    else if (status == STATUS_BAD_INPUT)
        status = remove_files(hidden, NULL, error);
    checkpoint_close(&checkpoint);
    if (status != STATUS_OK || rmdir(hidden) == 0)
        return status;
    if (errno != ENOTEMPTY && errno != EEXIST)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot remove %s", hidden);
    return keep_the_rest(hidden, folder, progress, error);
}

Status draft_name(Draft *draft, const char *folder, Error *error) {
    *draft = (Draft){0};
    return respell(draft->path, folder, SAVING_PREFIX, "", error);
}

static Status try_lock(FileLock *lock, const char *folder, Error *error) {
    char path[PATH_MAX];
    TRY(respell(path, folder, LOCK_PREFIX, "", error));
    return file_lock_try(lock, path, error);
}

// To refuse at once would cost the caller its checkpoint.
static Status wait_for_lock(FileLock *lock, const char *folder, Error *error) {
    for (double start = clock_seconds(); clock_seconds() - start < LOCK_PATIENCE_SECONDS;) {
        TRY(try_lock(lock, folder, error));
        if (lock->held)
            return STATUS_OK;
        pulse_sleep(LOCK_PAUSE_SECONDS);
    }
    return FAIL(error, STATUS_FAILED, "another process is saving there; name another folder");
}

// Only a sound manifest shows that a folder is ours, and which of its files are.
static Status check_replaceable(const CheckpointRequest *request, bool *deletable, Error *error) {
    const char *folder = request->folder;
    *deletable = true;
    char name[PATH_MAX];
    TRY(respell(name, folder, "", "", error));
    if (!path_is_component(name + last_component(name).begin) || !is_true_folder(name))
        return FAIL(error, STATUS_BAD_INPUT, "it cannot be replaced; name a new folder");
    if (folder_is_empty(name))
        return STATUS_OK;
    World alone = world_alone();
    Checkpoint checkpoint;
    Status status = checkpoint_open(&checkpoint, &alone, name, error);
    *deletable = status == STATUS_OK &&
                 author_may_delete(&request->author, manifest_stamp(&checkpoint.manifest));
    checkpoint_close(&checkpoint);
    if (status == STATUS_BAD_INPUT)
        error_prefix(error, "it is neither empty nor a sound checkpoint, so name another folder");
    return status;
}

Status draft_create(Draft *draft, const CheckpointRequest *request, Error *error) {
    const char *folder = request->folder;
    char parent[PATH_MAX];
    parent_of(parent, folder);
    if (!path_is_folder(parent)) {
        TRY(folder_create(parent, error));
        TRY(sync_parent(parent, error));
    }
    TRY(wait_for_lock(&draft->lock, folder, error));
    if (path_exists(folder) && !request->replaces)
        return FAIL(error, STATUS_BAD_INPUT, "it exists already; move it away");
    bool deletable = false;
    if (path_exists(folder))
        TRY(check_replaceable(request, &deletable, error));
    TRY(dissolve(draft->path, folder, request->progress, error));
    if (mkdir(draft->path, 0777) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot create a folder in %s", parent);
    access_copy(folder, draft->path);
    return STATUS_OK;
}

// The earlier checkpoint never has a hidden name, so it outlives a kill.
static Status step_aside(const char *draft, const char *folder, const char *spare, Error *error) {
    if (rename(folder, spare) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot rename %s", folder);
    if (rename(draft, folder) == 0)
        return STATUS_OK;
    error_write_errno(error, "cannot rename %s", draft);
    rename(spare, folder);
    return STATUS_FAILED;
}

// NFS cannot exchange, so there the folder is absent for a moment.
static Status exchange(const char *draft, const char *folder, Error *error) {
    if (renameat2(AT_FDCWD, draft, AT_FDCWD, folder, RENAME_EXCHANGE) == 0)
        return STATUS_OK;
    char kept[PATH_MAX];
    TRY(name_spare(kept, folder, "kept", error));
    TRY(step_aside(draft, folder, kept, error));
    rename(kept, draft); // or else it stays
    return STATUS_OK;
}

// Moves what others added to the earlier checkpoint. What cannot move is left for `dissolve`.
static void hand_on(const char *earlier, const char *folder) {
    World alone = world_alone();
    Checkpoint checkpoint;
    Error ignored;
    bool opened = checkpoint_open(&checkpoint, &alone, earlier, &ignored) == STATUS_OK;
    DIR *listing = opened ? opendir(earlier) : NULL;
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        char moved[PATH_MAX];
        if (!is_ours(entry->d_name, &checkpoint.manifest.description) &&
            path_join(moved, folder, entry->d_name, &ignored) == STATUS_OK && !path_exists(moved))
            renameat(dirfd(listing), entry->d_name, AT_FDCWD, moved);
    }
    if (listing)
        closedir(listing);
    checkpoint_close(&checkpoint);
}

static Status replace(const char *draft, const CheckpointRequest *request, Error *error) {
    const char *folder = request->folder;
    bool deletable = false;
    TRY(check_replaceable(request, &deletable, error)); // again, since writing takes a while
    TRY(folder_inherit_access(draft, folder, MANIFEST_FILE, error));
    if (!deletable) {
        char previous[PATH_MAX];
        TRY(name_spare(previous, folder, "previous", error));
        TRY(step_aside(draft, folder, previous, error));
        return sync_parent(folder, error);
    }
    TRY(exchange(draft, folder, error));
    TRY(sync_parent(folder, error));
    hand_on(draft, folder);
    return dissolve(draft, folder, request->progress, error);
}

// Each file was synced as it was written, and the draft with it.
Status draft_publish(const Draft *draft, const CheckpointRequest *request, Error *error) {
    const char *folder = request->folder;
    if (request->replaces && path_exists(folder))
        return replace(draft->path, request, error);
    if (rename(draft->path, folder) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot rename %s", draft->path);
    return sync_parent(folder, error);
}

void draft_close(Draft *draft, const char *folder) {
    Error ignored;
    if (draft->lock.held)
        dissolve(draft->path, folder, NULL, &ignored);
    file_lock_release(&draft->lock);
}

// A manifest that cannot be read may be a later version's.
static Status check_removable(const char *folder, Error *error) {
    if (!is_true_folder(folder) || !(folder_has(folder, MANIFEST_FILE) ||
                                     folder_has(folder, SHARD_PREFIX "00000" SHARD_SUFFIX)))
        return FAIL(error, STATUS_BAD_INPUT, "%s is not a folder that Shardline wrote", folder);
    World alone = world_alone();
    Checkpoint checkpoint;
    Status status = checkpoint_open(&checkpoint, &alone, folder, error);
    bool damaged = checkpoint.fault == FAULT_DAMAGED;
    checkpoint_close(&checkpoint);
    return damaged ? STATUS_OK : status;
}

Status checkpoint_remove(const char *folder, const Progress *progress, Error *error) {
    char name[PATH_MAX]; // without the slashes that would make a link seem a folder
    char hidden[PATH_MAX];
    TRY(respell(name, folder, "", "", error));
    TRY(respell(hidden, folder, REMOVING_PREFIX, "", error));
    TRY(check_removable(name, error));
    TRY(dissolve(hidden, name, progress, error));
    if (rename(name, hidden) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot remove %s", name);
    TRY(sync_parent(name, error));
    return dissolve(hidden, name, progress, error);
}

// What a live process is saving is no leftover.
static Status sweep_entry(const char *parent, const char *name, const Progress *progress,
                          Error *error) {
    const char *prefix = text_starts_with(name, SAVING_PREFIX) ? SAVING_PREFIX
                         : text_starts_with(name, LOCK_PREFIX) ? LOCK_PREFIX
                                                               : REMOVING_PREFIX;
    if (!text_starts_with(name, prefix) || !path_is_component(name + strlen(prefix)))
        return STATUS_OK;
    char hidden[PATH_MAX];
    char folder[PATH_MAX];
    TRY(path_join(hidden, parent, name, error));
    TRY(path_join(folder, parent, name + strlen(prefix), error));
    FileLock lock;
    TRY(try_lock(&lock, folder, error));
    Status status = lock.held ? dissolve(hidden, folder, progress, error) : STATUS_OK;
    file_lock_release(&lock);
    return status;
}

Status checkpoint_sweep(const char *parent, const Progress *progress, Error *error) {
    DIR *listing = opendir(parent);
    if (!listing && errno == ENOENT)
        return STATUS_OK;
    if (!listing)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot read the folder %s", parent);
    Status status = STATUS_OK;
    for (const struct dirent *entry; status == STATUS_OK && (entry = readdir(listing));)
        status = sweep_entry(parent, entry->d_name, progress, error);
    closedir(listing);
    return status;
}
