// Copies the files that a checkpoint's manifest lists, through a draft like that of a save.
#include "base/listing.h"
#include "checkpoint/folder.h"
#include "checkpoint/frozen_shard.h"

static Status copy_file(const char *from, const char *to, const char *name, Error *error) {
    char source[PATH_MAX], target[PATH_MAX];
    TRY(path_join(source, from, name, error));
    TRY(listed_path_prepare(target, to, name, error));
    File original, copy = {0};
    TRY(file_open(&original, source, error));
    Status status = file_create(&copy, target, error);
    if (status == STATUS_OK)
        status = file_append_range(&copy, &original, 0, original.size, error);
    file_close(&original);
    return file_finish(&copy, status, error);
}

static Status share_file(const char *from, const char *to, const SavedFile *file, Error *error) {
    char source[PATH_MAX], target[PATH_MAX];
    TRY(path_join(source, from, file->name, error));
    TRY(path_join(target, to, file->name, error));
    LinkedFile linked = {0};
    Status status = linked_file_open(&linked, source, file->digest, error);
    if (status == STATUS_OK)
        status = linked_file_place(&linked, target, error);
    linked_file_close(&linked);
    return status;
}

static Status copy_files(const Checkpoint *checkpoint, Draft *draft,
                         const CheckpointRequest *request, Error *error) {
    const SavedFiles *description = &checkpoint->manifest.description;
    const SavedFiles *shards = &checkpoint->manifest.shards;
    TRY(draft_create(draft, request, error));
    for (int32_t i = 0; i < shards->count; i++) {
        const SavedFile *shard = &shards->items[i];
        TRY(shard == manifest_frozen_shard(&checkpoint->manifest)
                ? share_file(checkpoint->folder, draft->path, shard, error)
                : copy_file(checkpoint->folder, draft->path, shard->name, error));
        progress_advance(request->progress, "Copying a checkpoint", PROGRESS_ITEMS, i + 1,
                         shards->count);
    }
    for (int32_t i = 0; i < description->count; i++)
        TRY(copy_file(checkpoint->folder, draft->path, description->items[i].name, error));
    TRY(copy_file(checkpoint->folder, draft->path, MANIFEST_FILE, error));
    return draft_publish(draft, request, error);
}

Status checkpoint_copy(const Checkpoint *checkpoint, const char *folder, const Progress *progress,
                       Error *error) {
    CheckpointRequest request = {.folder = folder, .progress = progress};
    Draft draft;
    TRY(draft_name(&draft, folder, error));
    Status status = copy_files(checkpoint, &draft, &request, error);
    draft_close(&draft);
    if (status != STATUS_OK)
        error_prefix(error, "cannot copy %s to %s", checkpoint->folder, folder);
    return status;
}
