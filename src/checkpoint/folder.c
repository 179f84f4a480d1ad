// How a checkpoint's folder comes and goes. It has a hidden name while it is written and while it
// is removed, so under its own name it is always whole.
#include "checkpoint/folder.h"
#include "base/access.h"
#include "base/folder_swap.h"
#include "base/listing.h"
#include "base/pulse.h"
#include "base/text.h"
#include "checkpoint/frozen_shard.h"
#include "checkpoint/references.h"
#include "model/carried.h"
#include "model/file_layout.h"
#include "model/wrapper.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define SAVING_PREFIX ".shardline-saving-"
#define REMOVING_PREFIX ".shardline-removing-"
#define LOCK_PREFIX ".shardline-lock-"

static const double LOCK_PAUSE_SECONDS = 0.02;
static const double LOCK_PATIENCE_SECONDS = 3600;

// The path of the folder's sibling whose name has a prefix.
static Status name_hidden(char out[PATH_MAX], const char *folder, const char *prefix,
                          Error *error) {
    char path[PATH_MAX];
    TRY(path_trim(path, folder, error));
    const char *name = path_name(path);
    return path_format(out, error, "%.*s%s%s", (int)(name - path), path, prefix, name);
}

static bool is_shard(const char *name) {
    if (!text_starts_with(name, SHARD_PREFIX))
        return false;
    const char *number = name + strlen(SHARD_PREFIX);
    size_t digits = strspn(number, "0123456789");
    return digits > 0 && strcmp(number + digits, SHARD_SUFFIX) == 0;
}

static bool is_usual_in_description(const char *name) {
    bool usual = strcmp(name, CONFIG_FILE) == 0 || strcmp(name, GENERATION_FILE) == 0 ||
                 strcmp(name, REFERENCES_FILE) == 0 || strcmp(name, CARRIED_FILE) == 0 ||
                 strcmp(name, LAYOUT_FILE) == 0;
    return usual || text_is_among(name, tokenizer_file_names) ||
           text_is_among(name, processor_file_names);
}

// `list` is the manifest's description, or NULL if there is no valid manifest. Shards are not
// checked for edits: nobody edits one, and reading it takes long.
static FileOrigin origin_in_manifest(const void *list, const char *folder, const char *name) {
    const SavedFiles *description = list;
    for (int32_t i = 0; description && i < description->count; i++) {
        if (strcmp(name, description->items[i].name) != 0)
            continue;
        Digest found;
        bool edited = digest_listed(folder, name, &found, IGNORED_ERROR) == STATUS_OK &&
                      found.checksum != description->items[i].digest.checksum;
        return edited ? FILE_EDITED : FILE_OWN;
    }
    bool own = is_shard(name) || strcmp(name, FROZEN_SHARD) == 0 ||
               file_name_is_temporary(path_name(name)) ||
               (!description && is_usual_in_description(name));
    return own ? FILE_OWN : FILE_FOREIGN;
}

// Removes `hidden`, if it exists, which was or was to be the checkpoint `folder`. Files that others
// added go to `heir` if that is not NULL, and whatever is left stays as <folder>.kept-N.
static Status dissolve(const char *hidden, const char *folder, const char *heir,
                       const Progress *progress, Error *error) {
    if (!path_is_true_folder(hidden))
        return STATUS_OK;
    World alone = world_alone();
    Checkpoint checkpoint;
    Status status = checkpoint_open(&checkpoint, &alone, hidden, error);
    Inventory inventory = {MANIFEST_FILE, origin_in_manifest,
                           status == STATUS_OK ? &checkpoint.manifest.description : NULL};
    if (status == STATUS_OK || status == STATUS_BAD_INPUT)
        status = folder_clear(hidden, &inventory, heir, &(bool){false}, error);
    checkpoint_close(&checkpoint);
    TRY(status);
    TRY(listed_file_remove(hidden, MANIFEST_FILE, error));
    if (rmdir(hidden) == 0)
        return STATUS_OK;
    if (errno != ENOTEMPTY && errno != EEXIST)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot remove %s", hidden);
    char kept[PATH_MAX];
    TRY(folder_name_spare(kept, folder, "kept", error));
    if (rename(hidden, kept) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot rename %s", hidden);
    progress_note(progress, "Files that were added to %s, or edited, are kept in %s", folder, kept);
    return STATUS_OK;
}

Status draft_name(Draft *draft, const char *folder, Error *error) {
    *draft = (Draft){0};
    TRY(path_trim(draft->target, folder, error));
    return name_hidden(draft->path, folder, SAVING_PREFIX, error);
}

static Status try_lock(FileLock *lock, const char *folder, Error *error) {
    char path[PATH_MAX];
    TRY(name_hidden(path, folder, LOCK_PREFIX, error));
    return file_lock_try(lock, path, error);
}

// A save waits for another process, since to refuse at once would cost the caller its checkpoint.
static Status wait_for_lock(FileLock *lock, const char *folder, Error *error) {
    for (double start = clock_seconds(); clock_seconds() - start < LOCK_PATIENCE_SECONDS;) {
        TRY(try_lock(lock, folder, error));
        if (lock->held)
            return STATUS_OK;
        pulse_sleep(LOCK_PAUSE_SECONDS);
    }
    return FAIL(error, STATUS_FAILED, "another process is saving there; name another folder");
}

// Only a valid manifest shows that a folder is ours, and which of its files are.
static Status check_replaceable(const char *folder, const Author *author, bool *deletable,
                                Error *error) {
    if (!path_is_component(path_name(folder)) || !path_is_true_folder(folder))
        return FAIL(error, STATUS_BAD_INPUT, "it cannot be replaced; name a new folder");
    if (folder_is_empty(folder))
        return STATUS_OK;
    World alone = world_alone();
    Checkpoint checkpoint;
    Status status = checkpoint_open(&checkpoint, &alone, folder, error);
    *deletable =
        status == STATUS_OK && author_may_delete(author, manifest_stamp(&checkpoint.manifest));
    checkpoint_close(&checkpoint);
    if (status == STATUS_BAD_INPUT)
        error_prefix(error, "it is neither empty nor a valid checkpoint, so name another folder");
    return status;
}

Status draft_create(Draft *draft, const CheckpointRequest *request, Error *error) {
    const char *folder = draft->target;
    char parent[PATH_MAX];
    path_parent(parent, folder);
    if (!path_is_folder(parent)) {
        TRY(folder_create(parent, error));
        TRY(folder_sync_parent(parent, error));
    }
    TRY(wait_for_lock(&draft->lock, folder, error));
    if (path_exists(folder) && !request->replaces)
        return FAIL(error, STATUS_BAD_INPUT, "it exists already; move it away");
    if (path_exists(folder))
        TRY(check_replaceable(folder, &request->author, &(bool){false}, error));
    TRY(dissolve(draft->path, folder, NULL, request->progress, error));
    if (mkdir(draft->path, 0777) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot create a folder in %s", parent);
    access_copy(folder, draft->path);
    return STATUS_OK;
}

// The draft needs no sync here, since each of its files was synced with it when it was written.
Status draft_publish(const Draft *draft, const CheckpointRequest *request, Error *error) {
    const char *folder = draft->target;
    bool replaces = request->replaces && path_exists(folder), deletable = false;
    if (replaces) { // checked again, since writing takes a while
        TRY(check_replaceable(folder, &request->author, &deletable, error));
        TRY(folder_inherit_access(draft->path, folder, MANIFEST_FILE, error));
    }
    if (!replaces || folder_is_empty(folder))
        return folder_swap_in(draft->path, folder, NULL, error);
    char previous[PATH_MAX];
    TRY(folder_swap_in(draft->path, folder, previous, error));
    // Under the draft's name, a later sweep finishes the removal if this process is killed.
    if (!deletable || rename(previous, draft->path) != 0)
        return STATUS_OK;
    return dissolve(draft->path, folder, folder, request->progress, error);
}

void draft_close(Draft *draft) {
    if (draft->lock.held)
        dissolve(draft->path, draft->target, NULL, NULL, IGNORED_ERROR);
    file_lock_release(&draft->lock);
}

// A manifest that cannot be read may be a later version's.
static Status check_removable(const char *folder, Error *error) {
    if (!path_is_true_folder(folder) || !(folder_has(folder, MANIFEST_FILE) ||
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
    TRY(path_trim(name, folder, error));
    TRY(name_hidden(hidden, folder, REMOVING_PREFIX, error));
    TRY(check_removable(name, error));
    TRY(dissolve(hidden, name, NULL, progress, error));
    if (rename(name, hidden) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot remove %s", name);
    TRY(folder_sync_parent(name, error));
    return dissolve(hidden, name, NULL, progress, error);
}

// A draft whose lock is held belongs to a live process, and is left alone.
static Status sweep_entry(const FolderWalk *entry, const Progress *progress, Error *error) {
    const char *name = entry->name;
    const char *prefix = text_starts_with(name, SAVING_PREFIX) ? SAVING_PREFIX
                         : text_starts_with(name, LOCK_PREFIX) ? LOCK_PREFIX
                                                               : REMOVING_PREFIX;
    if (!text_starts_with(name, prefix) || !path_is_component(name + strlen(prefix)))
        return STATUS_OK;
    char folder[PATH_MAX];
    TRY(path_join(folder, entry->folder, name + strlen(prefix), error));
    FileLock lock;
    TRY(try_lock(&lock, folder, error));
    Status status = lock.held ? dissolve(entry->path, folder, NULL, progress, error) : STATUS_OK;
    file_lock_release(&lock);
    return status;
}

Status checkpoint_sweep(const char *parent, const Progress *progress, Error *error) {
    FolderWalk walk = {parent, .error = error};
    while (folder_next(&walk))
        walk.status = sweep_entry(&walk, progress, error);
    return walk.cause == ENOENT ? STATUS_OK : walk.status;
}
