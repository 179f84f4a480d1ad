// Opening a checkpoint, and comparing its manifest with its files and with a model. A file that the
// system will not let us read is not called damaged: it may be readable tomorrow.
#include "checkpoint/frozen_shard.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>

#define FAIL_DAMAGED(checkpoint, error, ...)                                                       \
    ((checkpoint)->fault = FAULT_DAMAGED, FAIL(error, STATUS_BAD_INPUT, __VA_ARGS__))

// Where ranks fail for different reasons, all hear the fault that comes last in CheckpointFault.
static Status agree(Checkpoint *checkpoint, const World *world, Status status, Error *error) {
    int64_t fault = checkpoint->fault;
    TRY(world_combine(world, COMBINE_MAX, &fault, 1, error));
    bool heard = fault == (int64_t)checkpoint->fault;
    checkpoint->fault = (CheckpointFault)fault;
    return world_agree(world, heard ? status : STATUS_OK, error);
}

static Status measure(Checkpoint *checkpoint, const char *path, int64_t *bytes, Error *error) {
    struct stat facts;
    if (stat(path, &facts) != 0)
        return errno == ENOENT ? FAIL_DAMAGED(checkpoint, error, "%s is missing", path)
                               : FAIL_ERRNO(error, STATUS_BAD_INPUT, "cannot open %s", path);
    if (!S_ISREG(facts.st_mode))
        return FAIL_DAMAGED(checkpoint, error, "%s is damaged: it is not a regular file", path);
    *bytes = facts.st_size;
    return STATUS_OK;
}

static Status read_manifest(Checkpoint *checkpoint, Pool *pool, const char *folder, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, MANIFEST_FILE, error));
    snprintf(checkpoint->folder, sizeof checkpoint->folder, "%s", folder);
    if (!path_is_folder(folder))
        return FAIL(error, STATUS_BAD_INPUT,
                    "there is no checkpoint at %s; give a folder such as run/checkpoints/step-100",
                    folder);
    int64_t size = 0;
    Status status = measure(checkpoint, path, &size, error);
    if (status != STATUS_OK && checkpoint->fault == FAULT_DAMAGED &&
        !folder_has(folder, CONFIG_FILE))
        error_prefix(error, "%s does not look like a checkpoint, such as run/checkpoints/step-100",
                     folder);
    TRY(status);
    if (size > MANIFEST_MAX_BYTES)
        return FAIL_DAMAGED(checkpoint, error,
                            "%s is damaged: it has %" PRId64 " bytes, more than the limit of %d",
                            path, size, MANIFEST_MAX_BYTES);
    char *text = NULL;
    TRY(file_read_whole(pool, path, MANIFEST_MAX_BYTES, &text, &size, error));
    return manifest_parse(&checkpoint->manifest, text, size, path, &checkpoint->fault, error);
}

Status checkpoint_open(Checkpoint *checkpoint, const World *world, const char *folder,
                       Error *error) {
    *checkpoint = (Checkpoint){0};
    Pool pool = {0};
    Status status = read_manifest(checkpoint, &pool, folder, error);
    pool_free(&pool);
    return agree(checkpoint, world, status, error);
}

void checkpoint_close(Checkpoint *checkpoint) {
    manifest_free(&checkpoint->manifest);
}

static Status check_file(Checkpoint *checkpoint, const SavedFile *file, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, checkpoint->folder, file->name, error));
    Digest found = {0};
    TRY(measure(checkpoint, path, &found.bytes, error));
    if (found.bytes != file->digest.bytes)
        return FAIL_DAMAGED(checkpoint, error, "%s is %s: it has %" PRId64 " bytes, not %" PRId64,
                            path, found.bytes < file->digest.bytes ? "cut off" : "damaged",
                            found.bytes, file->digest.bytes);
    TRY(digest_file(path, &found, error));
    if (found.checksum != file->digest.checksum)
        return FAIL_DAMAGED(checkpoint, error, "%s is damaged: it does not match its checksum",
                            path);
    return STATUS_OK;
}

static Status check_own_files(Checkpoint *checkpoint, const World *world, const Progress *progress,
                              Error *error) {
    const SavedFiles *shards = &checkpoint->manifest.shards;
    const SavedFiles *description = &checkpoint->manifest.description;
    int32_t count = shards->count + description->count;
    for (int32_t i = world->rank; i < count; i += world->size) {
        progress_advance(progress, "Checking the checkpoint", PROGRESS_ITEMS, i, count);
        const SavedFile *file =
            i < shards->count ? &shards->items[i] : &description->items[i - shards->count];
        if (file != manifest_frozen_shard(&checkpoint->manifest))
            TRY(check_file(checkpoint, file, error));
    }
    progress_advance(progress, "Checking the checkpoint", PROGRESS_ITEMS, count, count);
    return STATUS_OK;
}

Status checkpoint_check(Checkpoint *checkpoint, const World *world, const Progress *progress,
                        Error *error) {
    checkpoint->fault = FAULT_OTHER;
    checkpoint->lacks_only_frozen = false;
    TRY(agree(checkpoint, world, check_own_files(checkpoint, world, progress, error), error));
    const SavedFile *frozen = manifest_frozen_shard(&checkpoint->manifest);
    if (!frozen)
        return STATUS_OK;
    Status status = world->rank == 0 ? check_file(checkpoint, frozen, error) : STATUS_OK;
    status = agree(checkpoint, world, status, error);
    checkpoint->lacks_only_frozen = checkpoint->fault == FAULT_DAMAGED;
    return status;
}

Status checkpoint_match(const Checkpoint *checkpoint, const Graph *graph, Error *error) {
    for (int32_t i = 0; i < graph->parameters.count; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        const SavedParameter *saved = manifest_find(&checkpoint->manifest, parameter->name);
        if (!saved || !shapes_are_equal(saved->shape, parameter_shape(parameter)))
            return FAIL(error, STATUS_BAD_INPUT, "%s is of another model: %s %s",
                        checkpoint->folder, parameter->name,
                        saved ? "has another shape there" : "is not in it");
    }
    if (checkpoint->manifest.parameters.count != graph->parameters.count)
        return FAIL(error, STATUS_BAD_INPUT, "%s is of another model: it has %d parameters, not %d",
                    checkpoint->folder, checkpoint->manifest.parameters.count,
                    graph->parameters.count);
    return STATUS_OK;
}
